"""Mixed-input GEMM on mma.sync, MFMA or WMMA: any factors of up to 16 bits, with zero points and scales along K."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import prims
from prims import DType, MemoryDesc, codegen
from prims.dispatch.impl import Trial
from prims.memory import dtypes

from ..common import split_k
from ..common.hardware import VECTOR_BYTES
from ..common.instanced import Instanced
from ..common.integers import ceil_div, ints, round_up
from ..common.mma_atoms import Atom, require_atom
from .block_scaled import scales_exactly
from .groups import GroupedProblem, layouts, problem_for, typical
from .mma.self_test import is_proven
from .zero_points import K_AXES, sum_type

_KERNEL = "gemm/mixed_input/matmul.cu"
_ATOM = 16  # its rows and columns
_LEAST_GROUP = 32  # along K: a step of the longest 16-bit atom
_LEAST_NATIVE_GROUP = 64  # and of the longest 8-bit one
_SIZE_LIMIT = 2**30
_VECTOR, _SHORT_RUN = 4, 8
_REDUCE_THREADS = 128
_BLOCKS_PER_SM = 3  # that split-K aims for, since a block has only one k-tile in flight
_SPLITS, _LEAST_K_TILES = (16, 8, 4, 2, 1), 4  # of a split


class MixedTile(NamedTuple):
    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


_TILES = (MixedTile(16, 64, 128, 1, 4), MixedTile(64, 64, 64, 2, 2), MixedTile(128, 128, 64, 4, 2))


class MixedInput(Instanced):
    name = "mma:mixed_input"
    kind = "matmul"
    needs = ("matrix_cores",)
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dropout")

    def instances(
        self, op: prims.Matmul | prims.GroupedMatmul, attr: prims.Attr, target: prims.Target
    ) -> Iterator[prims.Plan]:
        """Every tile, the best first, and then that one for any address."""
        gemm = _Gemm(op, attr, target)
        tiles = [tile for tile in _TILES if tile.m < 128 or gemm.total != dtypes.f64]  # for want of registers
        fills = [
            tile for tile in tiles if gemm.typical_rows > 2 * tile.m // 3 and gemm.blocks(tile) >= target.sm_count // 2
        ]
        best = fills[-1] if fills and fills[-1].m > 64 else tiles[gemm.typical_rows > 32]
        for tile in [best, *[tile for tile in tiles if tile != best]]:
            most = min(
                _BLOCKS_PER_SM * target.sm_count // gemm.blocks(tile), op.sum_length // (_LEAST_K_TILES * tile.k)
            )
            splits = next(count for count in _SPLITS if count == 1 or (count <= most and not gemm.grouped))
            yield from [gemm.plan(tile, splits)] if splits > 1 else []
            yield gemm.plan(tile, 1)
        yield gemm.plan(best, 1, is_aligned=False)

    def self_test(self, pd: prims.PrimitiveDesc) -> Trial | None:
        """A few k-tiles of a ragged tile, with the descriptor's own types and scales along K."""
        if is_proven(pd.target):
            return None
        src, weights = (
            MemoryDesc((11, 384), pd.desc("src").dtype),
            MemoryDesc((384, 48), pd.desc("weights").dtype, "ba"),
        )
        zeros = {name: prims.ZeroPoint() for name in K_AXES if name in pd.attr.zero_points}
        attr = prims.Attr(scales={"weights": prims.Scale((0, 1), (64, 1))}, zero_points=zeros)
        return Trial(prims.Matmul(src, weights, dst_dtype="f32"), attr, f"{MixedInput.name}/{_TILES[0].name}")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        """Weight-only, scales on both factors, block-scaled fp8, and an exact integer sum."""

        def matmul(src: str, weights: str, tag: str = "ba") -> prims.Matmul:
            return prims.Matmul(MemoryDesc((72, 1024), src), MemoryDesc((1024, 256), weights, tag), dst_dtype="f16")

        by_token, groups = prims.Scale((0, 1), (1, 128), "f16"), prims.Scale((0, 1), (64, 1), "f16")
        zeros = {"weights": prims.ZeroPoint((0, 1), (64, 1), "u8")}
        yield matmul("f16", "u4"), prims.Attr(scales={"weights": groups}, zero_points=zeros)
        yield matmul("s8", "u4"), prims.Attr(scales={"src": by_token, "weights": groups}, zero_points=zeros)
        yield (
            matmul("f8_e4m3", "f8_e4m3"),
            prims.Attr(scales={"src": by_token, "weights": prims.Scale((0, 1), (128, 128))}),
        )
        yield matmul("bf16", "f4_e2m1"), prims.Attr(scales={"weights": prims.Scale((0, 1), (16, 1), "f8_e4m3")})
        yield matmul("u8", "s4", "ab"), prims.Attr(zero_points={"src": prims.ZeroPoint()})


class _Gemm:
    """A problem as the kernel sees it, and its plan for any tile."""

    def __init__(self, op: prims.Matmul | prims.GroupedMatmul, attr: prims.Attr, target: prims.Target) -> None:
        self._problem, self._target, self._k = problem_for(op, attr), target, op.sum_length
        self.grouped = self._problem if isinstance(self._problem, GroupedProblem) else None
        prims.require(not (self.grouped and self.grouped.op.groups_k), "the groups divide K")
        dst, types = self._problem.descs["dst"], [op.src.dtype, op.weights.dtype]
        for name, dtype in zip(K_AXES, types, strict=True):
            is_narrow = dtype.bits <= 8 and dtype != dtypes.boolean
            prims.require(
                is_narrow or dtype in (dtypes.f16, dtypes.bf16), "{} is {}, but needs 4, 8 or 16 bits", name, dtype
            )
            prims.require(not (dtype.is_float and name in attr.zero_points), "{} is {} with a zero point", name, dtype)
        wide = {dtype for dtype in types if dtype.bits == 16}
        prims.require(len(wide) < 2, "no instruction multiplies {} by {}", *types)
        prims.require(dst.dtype != dtypes.f64, "dst is f64, but the accumulators have 32 bits")
        prims.require(dst.padded_dims == dst.dims, "dst has padded blocks, which would need zeros")

        operand = next(iter(wide), dtypes.bf16)
        self._folded = [name for name in K_AXES if scales_exactly(op, attr, name, operand)]
        self._promoted = [name for name in K_AXES if self._problem.scales_on_load(name) and name not in self._folded]
        self._groups = [self._scale_group(name) for name in self._promoted]
        prims.require(self._groups or any(dtype.bits < 16 for dtype in types), "neither factor is quantized")
        is_integer = not (self._groups or self._folded or any(dtype.is_float for dtype in types))
        self.total = dtypes.f32 if not is_integer else dtypes.s32 if sum_type(op, attr) == dtypes.s32 else dtypes.f64
        self._operands = types if self._is_native(types) else [operand] * 2
        require_atom(self._operands[0], self._operands[1], target)

        weights = op.weights.expand_rank(dst.ndim)
        self._row_axes = [axis for axis in range(dst.ndim - 1) if axis == dst.ndim - 2 or weights.dims[axis] == 1]
        self._row_axes = [1] if self.grouped else self._row_axes
        self.rows, self._batches = math.prod([dst.dims[axis] for axis in self._row_axes]), math.prod(weights.dims[:-2])
        sizes = self._batches, self.rows, dst.dims[-1], self._k
        prims.require(
            self._k and max(sizes) < _SIZE_LIMIT, "the batch, M, N and K are {}, but must be 1 to 2^30", sizes
        )
        prims.require(self.blocks(_TILES[0]) < 2**31, "dst {} needs a larger grid than there is", dst.dims)
        self.typical_rows = typical(self.grouped.op)[1] if self.grouped else self.rows

    def blocks(self, tile: MixedTile) -> int:
        column_tiles = ceil_div(self._problem.descs["dst"].dims[-1], tile.n)
        if self.grouped:
            return self.grouped.row_tiles(self.rows, tile.m) * column_tiles
        return self._batches * ceil_div(self.rows, tile.m) * column_tiles

    def plan(self, tile: MixedTile, splits: int, is_aligned: bool = True) -> prims.Plan:
        problem, (a, b), vector = self._problem, self._operands, _VECTOR if is_aligned else 1
        dims, span = problem.descs["dst"].dims, math.gcd(tile.k, *self._groups)
        ways = ceil_div(self._k, round_up(ceil_div(self._k, splits), tile.k))  # so that no split is empty
        scaled = sum([size for name, size in zip(K_AXES, tile, strict=False) if name in self._promoted])
        stage = (tile.m + tile.n) * (tile.k * a.itemsize + VECTOR_BYTES) + 4 * scaled * tile.k // span
        shared_bytes = max(stage, tile.warps_m * _ATOM * (tile.n + 4) * self.total.itemsize) + VECTOR_BYTES
        constants: dict[str, codegen.Constant] = {
            **dict(zip(("kTileM", "kTileN", "kTileK", "kWarpsM", "kWarpsN"), tile, strict=True)),
            "A": a,
            "B": b,
            "Total": self.total,
            "kSpan": span,
            "kPromotes": bool(self._groups) or self.total != dtypes.f32 or a.bits == 8,
            "kSharedBytes": shared_bytes,
            "kRank": len(dims),
            "kRowAxes": sum([1 << axis for axis in self._row_axes]),
            "kVectorSize": vector,
            "Atom": codegen.Type(Atom(self._target.features.matrix_cores).spelling(a, b, _ATOM)),
        }
        parameters: dict[str, codegen.Parameter] = {
            "Src": self._factor("src", is_aligned),
            "Weights": self._factor("weights", is_aligned),
            "shape": ints([self._batches, self.rows, dims[-1], self._k, ways, *dims[:-1]]),
            "partials": split_k.partials(splits),
            "Epilogue": problem.epilogue(runs=codegen.Runs(len(dims) - 1, vector)),
            "Offsets": self.grouped.groups() if self.grouped else codegen.ABSENT,
        }
        blocks, threads = self.blocks(tile) * ways, tile.warps_m * tile.warps_n * self._target.lanes
        launch = codegen.launch(
            _KERNEL, "mixed_input", blocks, threads, parameters, constants, shared_bytes=shared_bytes
        )
        name = split_k.instance_name(tile.name, "" if is_aligned else "unaligned", splits=splits)
        if splits == 1:
            return prims.Plan([launch], layouts(problem), 0, name)
        vectors = self._batches * self.rows * ceil_div(dims[-1], vector)
        blocks = ceil_div(vectors, _REDUCE_THREADS)
        reduce = prims.Launch(launch.source, "split_k_reduce", blocks, _REDUCE_THREADS, launch.args[2:5])
        return prims.Plan([launch, reduce], problem.descs, ways * vectors * vector * self.total.itemsize, name)

    def _scale_group(self, name: str) -> int:
        desc, form = self._problem.descs[name], self._problem.attr.scales[name]
        group = form.varying_axes(name, desc)[desc.ndim + K_AXES[name]]
        reason = "{}_scale has groups of {} along K, not a multiple of {}"
        prims.require(group % _LEAST_GROUP == 0, reason, name, group, _LEAST_GROUP)
        prims.require(form.dtype != dtypes.f64, "{}_scale is f64, but the accumulators have 32 bits", name)
        return group

    def _is_native(self, types: list[DType]) -> bool:
        """Whether one instruction multiplies the stored values. MFMA takes several for u8."""
        has_atom = any(all(dtype.name in names for dtype in types) for names in self._target.features.mma_types)
        is_emulated = self._target.features.matrix_cores == "xdl" and dtypes.u8 in types
        has_zero_point = any(name in self._problem.attr.zero_points for name in K_AXES)
        fills_steps = all(group % _LEAST_NATIVE_GROUP == 0 for group in self._groups)
        return has_atom and fills_steps and not (is_emulated or has_zero_point or self._folded)

    def _factor(self, name: str, is_aligned: bool) -> codegen.Piece:
        """Its runs lie along whichever of its two axes is contiguous, if they are whole and aligned."""
        problem, rank = self._problem, self._problem.descs["dst"].ndim
        own, desc = problem.descs[name], problem.descs[name].expand_rank(rank)
        lengths = (
            (8 * VECTOR_BYTES // desc.dtype.bits, *[_ATOM] * (name in self._folded), _SHORT_RUN) if is_aligned else ()
        )
        k_axis, across = rank + K_AXES[name], 1 if self.grouped else _ATOM  # a group starts on any row
        options = [(axis, run) for run in lengths for axis in (k_axis, 2 * rank - 3 - k_axis)]
        options = [(axis, run) for axis, run in options if run <= across or (name, axis) != ("src", rank - 2)]
        # A scale that multiplies the values is loaded once for a run along K, so such a run lies within a group.
        group = (
            problem.attr.scales[name].varying_axes(name, own)[own.ndim + K_AXES[name]] if name in self._folded else 0
        )
        options = [(axis, run) for axis, run in options if axis != k_axis or group % run == 0]
        axis, run = next((option for option in options if _holds_runs(desc, *option)), (k_axis, 1))

        zero = problem.attr.zero_points.get(name)
        shares_zero = not zero or zero.varying_axes(name, own).get(axis - rank + own.ndim, run) % run == 0
        values = codegen.tensor(prims.Arg(name, max(1, run * desc.dtype.bits // 8)), desc)
        parts = [values, *problem.input_parts(name, rank)[1:]]
        flags = f"{axis == k_axis:d}, {shares_zero:d}, {name in self._folded:d}"
        type = f"mma::Factor<{', '.join(part.type for part in parts)}, {run}, {flags}>"
        return codegen.Piece(type, prims.Struct([part.value for part in parts]), ("gemm/mixed_input/factor.cuh",))


def _holds_runs(desc: MemoryDesc, axis: int, run: int) -> bool:
    """`codegen.holds_vectors`, for 4-bit types too."""
    if desc.dtype.bits >= 8:
        return codegen.holds_vectors(desc, codegen.Runs(axis, run))
    others = [stride for other, stride in enumerate(desc.strides) if desc.blocks or other != axis]
    sizes = [size for other, size in enumerate(desc.outer_dims) if desc.blocks or other != axis]
    is_aligned = desc.offset % 2 == 0 and all(
        size == 1 or stride % run == 0 for size, stride in zip(sizes, others, strict=True)
    )
    return is_aligned and codegen.holds_vectors(desc.with_dtype(dtypes.u8), codegen.Runs(axis, run))
