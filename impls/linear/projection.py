"""A decode step's product with its norm and its gate: one persistent kernel that streams the weights by TMA."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

import prims
from prims import codegen
from prims.codegen import ABSENT, holds_vectors
from prims.kinds.attr import Quantization
from prims.kinds.gemm.projection import Projection
from prims.memory import dtypes
from prims.runtime.tensor_map import MapLayout

from ..common.catch_all import CatchAll
from ..common.hardware import KIB, VECTOR_BYTES, shared_bytes_per_block
from ..common.integers import ceil_div, ints, power_of_two, round_up
from ..common.row_loop import launch_per_row
from ..gemm.weight_only.operands import packed_tag
from .gated_mlp_catch_all import activation

MAX_ROWS = 8  # mma.sync's narrow side
_NARROW_TYPES = ("s4", "u4", "f4_e2m1", "s8", "u8", "f8_e4m3", "f8_e5m2")
_WARPS, _WARP_BYTES = 8, 2048  # the consumers, and the share of each in a stage
_ATOM_BYTES = 128  # of one column, in a swizzle atom
_MIN_GROUP = 32  # weights, which one piece of 16 bytes may hold
_MIN_STAGES = 3
_LEAN_BYTES = 15 * KIB
_UPCOMING_BYTES, _PIECE_BYTES = 12 * KIB * KIB, 8 * KIB
_PACING = {"interval": 1200, "ahead": 12, "last": 4}  # the kernel's struct `Pacing`


class StreamedProjection(prims.Impl):
    name = "hopper:projection"
    kind = "projection"
    needs = ("wgmma",)
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def init(self, op: Projection, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        (k, columns), rows, dtype = op.weights.dims, math.prod(op.src.dims[:-1]), op.weights.dtype
        prims.require(op.src.dtype.name in ("f16", "bf16"), "src is {}, but needs f16 or bf16", op.src.dtype)
        is_narrow = dtype.name in _NARROW_TYPES
        prims.require(is_narrow or dtype == op.src.dtype, "weights is {} and src {}", dtype, op.src.dtype)
        prims.require(rows <= MAX_ROWS and columns < 2**30, "{} rows by {} columns pay for a tile", rows, columns)
        prims.require(k * dtype.bits % (8 * _ATOM_BYTES) == 0, "a column of {} is no multiple of 128 bytes", k)
        prims.require("src" not in attr.scales and "src" not in attr.zero_points, "src is quantized")
        given = [desc for desc in (op.weights, op.weights_gate) if desc and not desc.is_any]
        layout = op.weights.with_format(packed_tag(op.weights)) if is_narrow and all(d.blocks for d in given) else None
        problem = codegen.Problem(op, attr, dict.fromkeys(op.matrices, layout) if layout else None)
        descs, src = problem.descs, problem.descs["src"]
        prims.require(op.real_dtype() == dtypes.f32 and not descs["dst"].blocks, "dst is {}", descs["dst"])
        tokens = {"Src": _in_vectors(problem, "src"), "NormScale": _in_vectors(problem, "norm_scale")}
        tokens["TokenSpace"] = codegen.space(src, *[(*src.dims[:-1], 1)] * 2)
        maps, (form, *others) = zip(*[_matrix(problem, name) for name in reversed(op.matrices)], strict=True)
        prims.require(
            all(other == form for other in others), "the gate is stored in another way than the other weights"
        )

        # Two blocks share an SM: this kernel's, and the next one's. Static memory is padded to the stages' alignment.
        held_rows = power_of_two(rows)
        static = round_up(2 * _WARPS * held_rows * form.tile * 4 + 256, KIB)
        token_bytes = rows * (2 * k + 4 * VECTOR_BYTES) + (dtype.bits == 4) * k // form.span * 4 * held_rows
        stage_bytes = _WARPS * _WARP_BYTES + 2 * (form.panel_bytes(form.scale) + form.panel_bytes(form.zero)) + 16
        stages = _stages(op, target, static + token_bytes, stage_bytes)
        prims.require(stages >= _MIN_STAGES, "{} rows of {} leave too little shared memory", rows, k)

        tiles, chunks = ceil_div(columns, form.tile), ceil_div(k * len(maps), 2 * form.half_k)
        is_parallel = 2 * tiles >= target.sm_count or chunks <= 2 * stages
        prims.require(is_parallel, "{} columns with a K of {} fill the GPU only with split-K", columns, k)
        parameters: dict[str, codegen.Parameter] = {
            "weights": prims.Struct((*maps, ints([tiles, columns, chunks, (form.group - 1).bit_length()]))),
            "tokens": prims.Struct([*[each.value for each in tokens.values()], ints([k]), numpy.float32(op.eps or 0)]),
            "Activation": _activation(op),
            "Epilogue": problem.epilogue(),
            "pacing": ints(list(_PACING.values())),
            "upcoming": _upcoming(descs.get("upcoming"), min(tiles, target.sm_count)),
        }
        constants: dict[str, codegen.Constant] = {**tokens, **form.constants(), "Token": src.dtype, "kRows": held_rows}
        constants |= {"kNormalizes": op.eps is not None, "kStages": stages, "kIsSettled": op.is_settled}
        threads = _WARPS * target.lanes
        constants["kHeld"] = min(ceil_div(k * held_rows, 8 * threads), 4 if op.norm_scale else 8)
        options: dict[str, Any] = {"shared_bytes": stages * stage_bytes + token_bytes}
        options["early_start"] = target.starts_early
        shape = min(tiles, target.sm_count), threads + target.lanes
        launch = codegen.launch("linear/sm90_projection.cu", "projection", *shape, parameters, constants, **options)
        return prims.Plan([launch], descs, name=f"columns{form.tile}")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, gains = prims.MemoryDesc((1, 4096), "bf16"), prims.MemoryDesc((4096,), "bf16")
        for dtype in ("bf16", "s4"):
            weights, scale = prims.MemoryDesc((4096, 1024), dtype, "ba"), prims.Scale((0, 1), (128, 1), "bf16")
            plain = Projection(src, weights)
            for op in (plain, plain.replace(weights_gate=weights, norm_scale=gains, eps=0, is_settled=True)):
                yield op, prims.Attr(scales=dict.fromkeys(op.matrices, scale) if dtype == "s4" else {})


class _Form(NamedTuple):
    """How a matrix is stored. The scales and zero points are those that the main loop applies."""

    dtype: prims.DType
    is_packed: bool
    scale: prims.DType | None
    zero: prims.DType | None
    group: int  # along K
    is_one_group: bool

    @property
    def tile(self) -> int:
        """Its columns."""
        return 8 * VECTOR_BYTES // self.dtype.bits if self.is_packed else 16

    @property
    def half_k(self) -> int:
        return _WARPS // 2 * 8 * _WARP_BYTES // self.tile // self.dtype.bits

    @property
    def group_k(self) -> int:
        return self.half_k if self.is_one_group else min(self.group, self.half_k)

    @property
    def span(self) -> int:
        return min(self.group_k, self.half_k // (_WARPS // 2))

    def panel(self, dtype: prims.DType) -> tuple[int, int]:
        """The box of scales or zero points for half a stage: bytes, then groups."""
        return max(self.tile * dtype.bits // 8, VECTOR_BYTES), self.half_k // self.group_k

    def panel_bytes(self, dtype: prims.DType | None) -> int:
        return round_up(math.prod(self.panel(dtype)), 128) if dtype else 0

    def constants(self) -> dict[str, codegen.Constant]:
        return {
            "Weight": self.dtype,
            "Scale": self.scale or dtypes.f32,
            "Zero": self.zero or dtypes.u8,
            "kHasScales": self.scale is not None,
            "kHasZeros": self.zero is not None,
            "kIsPacked": self.is_packed,
            "kGroupK": self.group_k,
            "kSpan": self.span,
        }


def _stages(op: Projection, target: prims.Target, other_bytes: int, stage_bytes: int) -> int:
    """Two blocks of 4-bit weights on one SM fall behind DRAM. So those with a norm take more than half of it, and leave
    the rest to those without, with which they alternate in a transformer."""
    half = shared_bytes_per_block(target, 2) - other_bytes
    lean = (op.weights.dtype.bits == 4) * (-_LEAN_BYTES if op.eps is None else _LEAN_BYTES)
    return max((half + lean) // stage_bytes, min(half // stage_bytes, _MIN_STAGES))


def _upcoming(desc: prims.MemoryDesc | None, blocks: int) -> prims.Struct:
    """The struct `Upcoming`: the last columns, which their own kernel has no time to fetch ahead."""
    size = 0
    if desc and desc.ndim == 2 and desc in [prims.MemoryDesc(desc.dims, desc.dtype, tag) for tag in ("ab", "ba")]:
        size = desc.size * desc.dtype.bits // 8
    pieces = min(size, _UPCOMING_BYTES) // (blocks * _PIECE_BYTES)
    start = (size - pieces * blocks * _PIECE_BYTES) // VECTOR_BYTES * VECTOR_BYTES
    first = prims.Arg("upcoming", VECTOR_BYTES, start) if pieces else numpy.int64(0)
    return prims.Struct((first, ints([pieces, _PIECE_BYTES])))


def _in_vectors(problem: codegen.Problem, name: str) -> codegen.Piece:
    if (desc := problem.descs.get(name)) is None:
        return ABSENT
    prims.require(holds_vectors(desc, runs := codegen.Runs(desc.ndim - 1, 8)), "{} has no vectors: {}", name, desc)
    return codegen.tensor(name, desc, runs)


def _matrix(problem: codegen.Problem, name: str) -> tuple[prims.Struct, _Form]:
    """The struct `Matrix`."""
    desc, attr = problem.descs[name], problem.attr
    (k, columns), bits = desc.dims, desc.dtype.bits
    scale, zero = attr.scales.get(name) if problem.scales_on_load(name) else None, attr.zero_points.get(name)
    groups = [each.groups_by_axis(name, desc) for each in (scale, zero) if each]
    group = groups[0].get(0, k) if groups else k
    is_even = all(each.get(1) == 1 and each.get(0, k) == group for each in groups)
    is_even &= group == k or (group >= _MIN_GROUP and group == power_of_two(group))
    prims.require(is_even, "the groups of {} need one column, and a power of two from {} along K", name, _MIN_GROUP)
    is_exact = not zero or (zero.dtype.bits <= 8 and desc.dtype.name in ("s4", "u4", zero.dtype.name))
    prims.require(is_exact and (not scale or scale.dtype.bits <= 32), "{} has too wide a scale or zero point", name)
    is_packed = bits < 16 and desc == desc.with_format(packed_tag(desc))
    scale_type, zero_type = (each.dtype if each else None for each in (scale, zero))
    form = _Form(desc.dtype, is_packed, scale_type, zero_type, group, group == k)

    pitch, half_bytes = desc.strides[1] * bits // 8, _WARPS // 2 * _WARP_BYTES
    if is_packed:
        dims = _ATOM_BYTES, k * VECTOR_BYTES // _ATOM_BYTES, ceil_div(columns, form.tile)
        layout = MapLayout(1, dims, (_ATOM_BYTES, pitch), (_ATOM_BYTES, half_bytes // _ATOM_BYTES, 1), swizzle_bytes=0)
    else:
        is_k_major = desc.is_plain and desc.strides[0] == 1 and pitch > 0 and not desc.offset * bits % 8
        is_aligned = desc.strides[1] * bits % (8 * VECTOR_BYTES) == 0
        prims.require(is_k_major and is_aligned, "{} is {}, but needs to be packed, or aligned columns", name, desc)
        dims = _ATOM_BYTES, columns, k * bits // (8 * _ATOM_BYTES)
        layout = MapLayout(1, dims, (pitch, _ATOM_BYTES), (_ATOM_BYTES, form.tile, _WARPS // 2))
    weights = prims.TensorMap(prims.Arg(name), layout)

    def panel(values: Quantization | None) -> prims.TensorMap:
        if values is None:
            return weights  # which the kernel does not read in its place
        argument, row_bits = name + values.SUFFIX, columns * values.dtype.bits
        prims.require(row_bits % (8 * VECTOR_BYTES) == 0, "a row of {} is no multiple of 16 bytes", argument)
        rows = MapLayout(1, (row_bits // 8, k // group), (row_bits // 8,), form.panel(values.dtype), swizzle_bytes=0)
        return prims.TensorMap(prims.Arg(argument), rows)

    return prims.Struct((weights, panel(scale), panel(zero))), form


class ProjectionCatchAll(CatchAll):
    name = "generic:projection"
    kind = "projection"

    def init(self, op: Projection, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        dst = problem.descs["dst"]
        names = {"Src": "src", "NormScale": "norm_scale", "Weights": "weights", "Gate": "weights_gate"}
        parameters: dict[str, codegen.Parameter] = {
            **{key: problem.input(name) if getattr(op, name) else ABSENT for key, name in names.items()},
            "Activation": _activation(op),
            "Epilogue": problem.epilogue(),
            "Outputs": codegen.space(dst),
            "eps": numpy.float64(op.eps or 0),
        }
        file, rows, normalizes = "linear/projection_catch_all.cu", math.prod(dst.padded_dims), op.eps is not None
        launch = launch_per_row(
            file, "projection", rows, op.sum_length, True, target, parameters, kNormalizes=normalizes
        )
        return prims.Plan([launch], problem.descs)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        yield next(StreamedProjection().examples(target))


def _activation(op: Projection) -> codegen.Piece:
    return activation(op, op.real_dtype()) if op.weights_gate else ABSENT
