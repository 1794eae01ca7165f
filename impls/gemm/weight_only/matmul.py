"""Weight-only quantized GEMM (W4A16, W8A16): the weights are dequantized in registers, on their way to mma.sync."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy

import prims
from prims import MemoryDesc, Struct, codegen
from prims.dispatch.impl import Trial
from prims.kinds.attr import Quantization
from prims.memory import dtypes

from ...common import split_k
from ...common.hardware import VECTOR_BYTES
from ...common.instanced import Instanced
from ...common.integers import ceil_div, ints
from ..block_scaled import scales_exactly
from ..groups import GroupedProblem, layouts, problem_for, side_by_side
from ..mma.self_test import is_proven
from .cost import Choice, Work, grid, rank
from .operands import Operands, OperandSlice, Values, packed_tag, streamed
from .tiles import OperandTraits, all_tiles

LAYOUTS = ("kPacked", "kNMajor", "kKMajor")  # of "gemm/weight_only/weight_layout.cuh"

_KERNEL = "gemm/weight_only/matmul.cu"
_WEIGHT_TYPES = ("s4", "u4", "s8", "u8", "f8_e4m3", "f8_e5m2", "f4_e2m1")
_SIZE_LIMIT = 2**30 // VECTOR_BYTES  # so that a row's bytes fit 31 bits, even some tiles past its end
_MOST_GROUPED_ROWS = 2**20 - 16  # each may be a tile of its own
_MOST_GROUPED_ACCUMULATORS = 64  # more leave a thread no registers for its group
_VECTOR = 4
_REDUCE_THREADS = 128

# The arguments that each operand path copies whatever their layout, and so takes at any address.
_SMALL = ("src", "weights_scale", "weights_zero_point")
_PATHS = {"": (), "unaligned": _SMALL, "repack": (*_SMALL, "weights")}


class Quantized(Instanced):
    name = "mma:quantized"
    kind = "matmul"
    needs = ("mma_sync", "async_copies")
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dropout")

    def instances(
        self, op: prims.Matmul | prims.GroupedMatmul, attr: prims.Attr, target: prims.Target
    ) -> Iterator[prims.Plan]:
        """Every tile on the operands as they are, then the best whole one on each path that needs less alignment."""
        prims.require(op.src.dtype.name in ("f16", "bf16"), "src is {}, but needs f16 or bf16", op.src.dtype)
        require_narrow_weights(op, attr)
        packed = {"weights": op.weights.with_format(packed_tag(op.weights))} if op.weights.is_any else {}
        problem = problem_for(op, attr, packed)
        dst = problem.descs["dst"]
        prims.require(dst.padded_dims == dst.dims, "dst has padded blocks, which would need zeros")
        for name in _PATHS:
            path = _OperandPath(name, problem, target)
            choices = path.choices()
            prims.require(choices, "dst {} needs a larger grid than there is", op.dst.dims)
            yield from map(path.plan, [next(c for c in choices if c.splits == 1)] if name else choices)

    def self_test(self, pd: prims.PrimitiveDesc) -> Trial | None:
        """Several turns of the pipeline on a ragged tile, with the descriptor's own types."""
        if is_proven(pd.target):
            return None
        src = MemoryDesc((11, 2432), pd.desc("src").dtype)
        weights = MemoryDesc((2432, 48), pd.desc("weights").dtype)
        op = prims.Matmul(src, weights.with_format(packed_tag(weights)), dst_dtype="f32")
        return Trial(op, grouped(128), f"{self.name}/{all_tiles()[0].name}")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        """Every tile on one set of types, then each dequantizer and each layout on the smallest."""

        def matmul(tokens: int, src: str, weights: str, tag: str) -> prims.Matmul:
            return prims.Matmul(MemoryDesc((tokens, 4096), src), MemoryDesc((4096, 288), weights, tag))

        for tokens in (16, 72):
            yield matmul(tokens, "bf16", "s4", "any"), grouped(128)
        yield matmul(5, "f16", "u4", "ba"), grouped(32, "u4")
        yield matmul(5, "bf16", "u8", "ab"), grouped(64, "s32")
        yield matmul(5, "bf16", "f8_e4m3", "ba"), prims.Attr(scales={"weights": prims.Scale(axes=(1,))})
        yield matmul(5, "bf16", "f4_e2m1", "any"), grouped(32, scales="e8m0")
        yield matmul(5, "f16", "f4_e2m1", "ba"), grouped(16, scales="f8_e4m3")


class _OperandPath:
    """One operand path, and the plan of any tile on it."""

    def __init__(self, name: str, problem: codegen.Problem, target: prims.Target) -> None:
        self._name, self._problem, self._target = name, problem, target
        self._operands = operands = Operands(target, _PATHS[name])
        dst = problem.descs["dst"]
        self.tokens = math.prod(layouts(problem)["dst"].dims[:-1])

        is_exact = scales_exactly(problem.op, problem.attr, "weights", problem.descs["src"].dtype)
        found = weight_operands(problem, operands, problem.scales_on_load("weights"), is_exact)
        slices = found.weights, operands.tokens(problem.descs["src"]), found.scales, found.zeros
        self.traits, self._single_zero = found.traits, found.single_zero
        self.work = Work(self.traits, self.tokens, dst.dims[-1], problem.descs["src"].dims[-1])
        self._inputs = Struct([each.value for each in slices])
        self._offsets = problem.groups() if isinstance(problem, GroupedProblem) else codegen.ABSENT
        pitches = [each.group_pitch for each in (found.weights, found.scales, found.zeros)]
        self._grouping = Struct((self._offsets.value, codegen.longs(pitches)))
        self._vector = 1 if name else _VECTOR
        self._epilogue = problem.epilogue(runs=codegen.Runs(dst.ndim - 1, self._vector))

    def choices(self) -> list[Choice]:
        """The fastest first. Groups do not split K."""
        if not isinstance(self._problem, GroupedProblem):
            return rank(self.work, self._target)
        prims.require(self.tokens < _MOST_GROUPED_ROWS, "{} rows need a larger grid than there is", self.tokens)
        rows, columns = side_by_side(self._problem.op)
        ranked = rank(self.work._replace(m=rows, n=columns), self._target)
        whole = [each for each in ranked if each.splits == 1 and each.tile.accumulators <= _MOST_GROUPED_ACCUMULATORS]
        # A tile that leaves room for a second block has shorter stages, for nothing if there is no such block.
        return sorted(whole, key=lambda each: each.tile.blocks > 1 and columns <= each.tile.n * self._target.sm_count)

    def plan(self, choice: Choice) -> prims.Plan:
        (tile, splits, pipeline), work = choice, self.work
        if isinstance(self._problem, GroupedProblem):
            work = work._replace(m=self._problem.row_tiles(self.tokens, tile.m) * tile.m)
        blocks = grid(work, choice, self._target)
        descs, dims, scratch_bytes = self._problem.descs, self._problem.descs["dst"].dims, self._operands.scratch_bytes
        partials, vectors = split_k.partials(splits, scratch_bytes), self.tokens * ceil_div(dims[-1], self._vector)
        if splits > 1:
            scratch_bytes += 4 * splits * vectors * self._vector
        outputs = Struct((partials, ints([splits, self.tokens, dims[-1], *dims[:-1]])))
        tiles = numpy.uint32(ceil_div(descs["src"].dims[-1], tile.k))

        source = codegen.source(_KERNEL, self._constants(choice))
        early = self._target.starts_early
        args = [self._inputs, self._single_zero.value, tiles, outputs, self._epilogue.value, self._grouping]
        steps = [
            prims.Launch(source, "quantized", blocks, 32 * tile.warps, args, pipeline.shared_bytes, early_start=early)
        ]
        if splits > 1:
            count = ceil_div(vectors, _REDUCE_THREADS)
            steps.append(prims.Launch(source, "split_k_reduce", count, _REDUCE_THREADS, args[3:5], early_start=early))
        name = split_k.instance_name(tile.name, self._name, splits=splits)
        return prims.Plan([*self._operands.steps, *steps], layouts(self._problem), scratch_bytes, name)

    def _constants(self, choice: Choice) -> dict[str, codegen.Constant]:
        tile, traits, descs = choice.tile, self.traits, self._problem.descs
        panels = tile.panels(traits)
        prefetched = 0 if isinstance(self._problem, GroupedProblem) else 1024 * tile.prefetch
        return {
            "Token": descs["src"].dtype,
            "Weight": traits.weights,
            "Scale": traits.scales.dtype,
            "Zero": traits.zeros.dtype,
            "kLayout": LAYOUTS.index(traits.layout),
            "kScaleGroup": traits.scales.group,
            "kZeroGroup": traits.zeros.group,
            "kScalesWeights": traits.scales_weights,
            "kSpan": tile.span(traits),
            "kTileM": tile.m,
            "kTileN": tile.n,
            "kTileK": tile.k,
            "kWarpsN": tile.warps_n,
            "kWarpsK": tile.warps_k,
            "kStages": choice.pipeline.stages,
            "kSharedBytes": choice.pipeline.shared_bytes,
            "kBlocksPerSm": tile.blocks,
            "kPrefetchTiles": prefetched // panels["WeightPanel"].nbytes,
            "kRank": descs["dst"].ndim,
            "kVectorSize": self._vector,
            **{name: panel.type for name, panel in panels.items()},
            "SingleZero": self._single_zero,
            "Epilogue": self._epilogue,
            "Offsets": self._offsets,
        }


class WeightOperands(NamedTuple):
    traits: OperandTraits
    weights: OperandSlice
    scales: OperandSlice
    zeros: OperandSlice
    single_zero: codegen.Piece


def weight_operands(
    problem: codegen.Problem, operands: Operands, streams_scales: bool, scales_weights: bool
) -> WeightOperands:
    """A scale that is not streamed waits for the epilogue, and a single zero point stays in a register.

    `scales_weights` says that a streamed scale multiplies the weights, and not the accumulators.
    """
    weights, scale = problem.descs["weights"], problem.attr.scales["weights"] if streams_scales else None
    zero, single_zero = problem.attr.zero_points.get("weights"), codegen.ABSENT
    zero_type = zero.dtype if zero else dtypes.s32
    if zero and problem.descs["weights_zero_point"].size == 1:
        zero, single_zero = None, codegen.single("weights_zero_point", problem.descs["weights_zero_point"])

    scales = streamed(scale, weights, scales_weights) if scale else Values(dtypes.f32)
    zeros = streamed(zero, weights) if zero else Values(zero_type)
    layout, found = operands.weights(weights)
    forms: list[Quantization | None] = [scale, zero]
    scale_rows, zero_rows = [operands.values(form, weights) if form else OperandSlice() for form in forms]
    return WeightOperands(
        OperandTraits(weights.dtype, layout, scales, zeros, scales_weights), found, scale_rows, zero_rows, single_zero
    )


def require_narrow_weights(op: prims.Matmul | prims.GroupedMatmul, attr: prims.Attr) -> None:
    """And a src of 16 bits with nothing to apply along K, or one of 8 bits."""
    src, weights = op.src, op.weights
    prims.require(src.dtype.bits in (8, 16), "src is {}, but needs 8 or 16 bits", src.dtype)
    prims.require(
        weights.dtype.name in _WEIGHT_TYPES, "weights is {}, but needs {}", weights.dtype, "/".join(_WEIGHT_TYPES)
    )
    prims.require(op.dst.dtype != dtypes.f64, "dst is f64, but the accumulators have 32 bits")
    if isinstance(op, prims.GroupedMatmul):
        prims.require(not op.groups_k, "the groups divide K")
    else:
        prims.require(math.prod(weights.dims[:-2]) == 1, "weights {} has batch dims", weights.dims)
    if src.dtype.bits == 16:
        prims.require("src" not in attr.zero_points, "src has a zero point")
        prims.require(not op.scales_on_load("src", attr), "src's scale varies along K")
    has_zero_point = "weights" in attr.zero_points
    prims.require(not (has_zero_point and weights.dtype.is_float), "weights is {} with a zero point", weights.dtype)
    sizes = math.prod(src.dims[:-1]), *weights.dims[-2:]
    prims.require(max(sizes) < _SIZE_LIMIT, "M, K and N are {}, but must be below {}", sizes, _SIZE_LIMIT)


def grouped(size: int, zero_points: str | None = None, scales: str = "bf16") -> prims.Attr:
    """For examples: the weights' scales, and zero points of that type, in groups along K."""
    zeros = {"weights": prims.ZeroPoint((0, 1), (size, 1), zero_points)} if zero_points else {}
    return prims.Attr(scales={"weights": prims.Scale((0, 1), (size, 1), scales)}, zero_points=zeros)
