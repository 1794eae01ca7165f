"""Weight-only quantized GEMM on wgmma: the warp-specialized mainloop, with the weights dequantized as its operand A."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import prims
from prims import MemoryDesc, codegen
from prims.memory import dtypes
from prims.runtime.tensor_map import ADDRESS_ALIGNMENT, MapLayout

from ...common.integers import ceil_div, ints, round_up
from ..grouped.sm90 import grouped_rows
from ..groups import GroupedProblem, problem_for
from ..sm90 import launches
from ..sm90.cost import Choice, GemmShape
from ..sm90.matmul import only_row_axis, result_constants
from ..sm90.mma_types import ROW_BYTES, DequantizedStage, MmaConfig
from ..sm90.store import Output, result_output
from ..sm90.tma_operand import axes_of, merged
from ..zero_points import K_AXES, largest_magnitude
from . import sm90_cost
from .matmul import LAYOUTS, grouped, require_narrow_weights, weight_operands
from .operands import Operands, OperandSlice, Values, packed_tag, strip_columns

_HEADERS = ("gemm/weight_only/sm90_mainloop.cuh",)
_BYTE_TYPES = ("s8", "u8", "f8_e4m3", "f8_e5m2")
_BOX_K = 64  # of packed weights
_MOST_ON_MMA_SYNC = 16  # rows of 16 bits, up to which mma:quantized runs at the speed of memory
_EXACT_INTEGERS = {"f16": 2**11, "bf16": 2**8, "f32": 2**24}


class Streamed(NamedTuple):
    """An array with a row for each group along K, which comes with every stage."""

    form: Values
    slice: OperandSlice

    def box(self, extent: int, stage_k: int) -> tuple[int, int]:
        """The bytes of a row that a stage takes, and how many rows."""
        return extent * self.form.dtype.bits // 8, ceil_div(stage_k, self.form.group) if self.form.group else 0


class HopperQuantized(launches.HopperImpl):
    name = "hopper:quantized"
    kind = "matmul"

    def instances(self, op: prims.Matmul, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        require_narrow_weights(op, attr)
        rows = math.prod(op.src.dims[:-1])
        prims.require(op.sum_length, "K is 0, which no tensor map has")
        require_many_rows(op.src, rows)
        gemm = QuantizedGemm(op, attr, target)
        work = sm90_cost.Work(round_up(rows, 16), op.dst.dims[-1], op.sum_length, op.weights.dtype.bits, gemm.row)
        return map(gemm.plan, sm90_cost.rank(work, target))

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Matmul, prims.Attr]]:
        """Every tile of each arithmetic, between them in every layout."""

        def matmul(src: str, weights: str, tag: str) -> prims.Matmul:
            return prims.Matmul(MemoryDesc((40, 1024), src), MemoryDesc((1024, 288), weights, tag), dst_dtype="bf16")

        by_groups = {"src": prims.Scale((0, 1), (1, 128)), **grouped(64).scales}
        yield matmul("bf16", "s4", "any"), grouped(128)
        yield matmul("s8", "u4", "ba"), grouped(64, "u8").replace(scales=by_groups)
        by_column = {"weights": prims.ZeroPoint((1,), dtype="u8")}
        yield matmul("s8", "u8", "ba"), prims.Attr(scales={"src": by_groups["src"]}, zero_points=by_column)
        yield matmul("f16", "u8", "ab"), grouped(32, "s32")
        yield matmul("bf16", "f4_e2m1", "any"), grouped(16, scales="f8_e4m3")


def require_many_rows(src: MemoryDesc, rows: int) -> None:
    is_many = rows > _MOST_ON_MMA_SYNC or src.dtype.bits != 16
    prims.require(is_many, "src has {} rows for each matrix, for which mma.sync is as fast", rows)


class QuantizedGemm:
    """The operands of a problem as TMA takes them, and its plan for any tile."""

    def __init__(self, op: prims.Matmul | prims.GroupedMatmul, attr: prims.Attr, target: prims.Target) -> None:
        self._token, scales_weights, self.row = _arithmetic(op, attr)
        self._zero_is_exact = _zero_is_exact(op, attr, self._token)
        packed = {"weights": op.weights.with_format(packed_tag(op.weights))} if op.weights.is_any else {}
        problem, operands = codegen.Problem(op, attr, packed), Operands(target, (), ADDRESS_ALIGNMENT)
        self._descs, self._operands, self._target = problem.descs, operands, target
        found = weight_operands(problem, operands, scales_weights, self.row == "rounded")
        self._traits, self._weights, self._single_zero = found.traits, found.weights, found.single_zero
        self._scales = Streamed(found.traits.scales, found.scales)
        self._zeros = Streamed(found.traits.zeros, found.zeros)
        if op.src.dtype.bits == 8:
            self._tokens, form, scales = operands.byte_tokens(problem, self._token != op.src.dtype)
            self._token_scales = Streamed(form, scales)
        else:
            self._tokens = operands.tokens(problem.descs["src"])
            self._token_scales = Streamed(Values(dtypes.f32), OperandSlice())
        for name, each in (("src", self._tokens), ("weights", self._weights)):
            prims.require(each.rows == 1 or each.pitch > 0, "{} has a stride that TMA does not take", name)
        for (dtype, group), _ in (self._scales, self._zeros, self._token_scales):
            prims.require(group % 128 in (0, group) and group != 96, "groups of {} along K straddle k-tiles", group)
            prims.require(dtype.bits <= 32, "the scales are {}, but are applied in f32", dtype)

        rest = problem_for(op, _left_to_the_epilogue(attr, scales_weights), packed)
        self._grouping, self._groups = None, 0
        if isinstance(rest, GroupedProblem):
            self._output, self._grouping = grouped_rows(rest)
            self._result, self._groups = result_constants(3, False, False), rest.op.groups
        else:
            self._output, self._result = _output(rest)

    def plan(self, choice: Choice) -> prims.Plan:
        tile, traits, tokens = choice.tile, self._traits, self._tokens
        stage_k, (k, columns) = sm90_cost.stage_k(tile), self._descs["weights"].dims[-2:]
        itemsize, box = self._token.itemsize, (ROW_BYTES, tile.n // 2 if tile.multicast else tile.n)
        token_map = _map(tokens._replace(length=itemsize * k), itemsize, box, True)
        rows = codegen.Piece(
            "TokenLoader", prims.Struct((token_map, self._values(self._token_scales, tile.n, stage_k))), _HEADERS
        )
        values = [self._values(each, tile.m, stage_k, self._groups) for each in (self._scales, self._zeros)]
        loader = prims.Struct((prims.Struct((self._weight_map(tile.m, stage_k), *values)), self._single_zero.value))
        weights = codegen.Piece(f"DequantizingLoader<{self._single_zero.type}>", loader, _HEADERS)

        constants: tuple[tuple[str, int | prims.DType], ...] = (
            *self._result,
            ("Token", self._token),
            ("Weight", traits.weights),
            ("Scale", traits.scales.dtype),
            ("Zero", traits.zeros.dtype),
            ("kLayout", LAYOUTS.index(traits.layout)),
            ("kStageK", stage_k),
            ("kScaleGroup", traits.scales.group),
            ("kZeroGroup", traits.zeros.group),
            ("kTokenGroup", self._token_scales.form.group),
            ("kZeroIsExact", self._zero_is_exact),
        )
        stage = self._stage(tile.m, tile.n, stage_k)
        operands = self._token.name, "s8" if self._token.is_integer else self._token.name
        mma = MmaConfig(operands, itemsize, promotes=tile.promotes, dequantized=stage)
        shape = GemmShape(1, tokens.rows, columns, (ceil_div(k, stage_k),), 0, 0)
        gemm = launches.GemmProblem(
            "matmul", mma, (), shape, lambda *_: rows, lambda *_: weights, self._output, constants
        )
        name, steps, scratchpad_bytes = launches.instance(
            gemm._replace(scratchpad_bytes=self._operands.scratch_bytes, grouping=self._grouping), choice, self._target
        )
        return prims.Plan([*self._operands.steps, *steps], self._descs, scratchpad_bytes, name)

    def _stage(self, m: int, n: int, stage_k: int) -> DequantizedStage:
        """Each copy starts on 128 bytes, and each side on the 1024 that a swizzle needs."""
        weights = self._traits.weights
        m_side = [m * stage_k * weights.bits // 8, *[math.prod(v.box(m, stage_k)) for v in (self._scales, self._zeros)]]
        n_side = [self._token.itemsize * n * stage_k, math.prod(self._token_scales.box(n, stage_k))]
        m_bytes, n_bytes = [round_up(sum([round_up(size, 128) for size in side]), 1024) for side in (m_side, n_side)]
        interleave = 1 if self._traits.layout == "kKMajor" else strip_columns(weights) // 8
        return DequantizedStage(m_bytes, n_bytes, m_bytes + n_bytes - sum(m_side + n_side), interleave)

    def _weight_map(self, m: int, stage_k: int) -> prims.TensorMap:
        dtype, layout = self._traits.weights, self._traits.layout
        if layout == "kPacked":
            return _map(self._weights, 4, (16 * _BOX_K, m // strip_columns(dtype)), False, self._groups)
        along, down = (stage_k, m) if layout == "kKMajor" else (m, stage_k)
        return _map(self._weights, 1, (along * dtype.bits // 8, down), True, self._groups)

    @staticmethod
    def _values(values: Streamed, extent: int, stage_k: int, groups: int = 0) -> prims.Struct:
        if not values.form.group:
            return prims.Struct((codegen.ABSENT.value,))
        return prims.Struct(
            (_map(values.slice, values.form.dtype.itemsize, values.box(extent, stage_k), False, groups),)
        )


def _left_to_the_epilogue(attr: prims.Attr, scales_weights: bool) -> prims.Attr:
    scales = {name: form for name, form in attr.scales.items() if name != "weights" or not scales_weights}
    zeros = {name: form for name, form in attr.zero_points.items() if name not in K_AXES}
    return attr.replace(scales=scales, zero_points=zeros)


def _output(problem: codegen.Problem) -> tuple[Output, tuple[tuple[str, int], ...]]:
    """dst with all its batches folded into the rows, and the constants of its `Result`."""
    dst = problem.descs["dst"]
    (columns, *outer), last, is_folded = axes_of(dst), dst.ndim - 1, dst.ndim > 2
    rows, row_axis = merged(outer), only_row_axis(problem, last) if is_folded else -1
    cheap_axes = frozenset([last] if is_folded and row_axis < 0 else range(dst.ndim))
    fields = ints([dst.dims[-2], *(dst.dims[-3::-1] or [1])])
    output = result_output(problem, last, [columns, rows] if rows else None, cheap_axes, fields)
    return output, result_constants(dst.ndim, False, is_folded, row_axis)


def _map(
    rows: OperandSlice, itemsize: int, box: tuple[int, int], is_swizzled: bool, groups: int = 0
) -> prims.TensorMap:
    """A tensor map of words of `itemsize` bytes. `box` is in bytes by rows. Any `groups` are a third axis."""
    assert isinstance(rows.place, prims.Arg | prims.Scratch)
    dims, pitch = (rows.length // itemsize, rows.rows), rows.pitch if rows.rows > 1 else ADDRESS_ALIGNMENT
    layout = MapLayout(itemsize, dims, (pitch,), (box[0] // itemsize, box[1]), box[0] if is_swizzled else 0)
    if groups:
        strides = pitch, rows.group_pitch
        layout = layout._replace(dims=(*dims, groups), byte_strides=strides, box=(*layout.box, 1))
    return prims.TensorMap(rows.place, layout)


def _arithmetic(op: prims.Matmul | prims.GroupedMatmul, attr: prims.Attr) -> tuple[prims.DType, bool, str]:
    """The tokens' type in wgmma, whether the mainloop applies the weights' scale, and the row of sm90.yaml."""
    src, weights, zero = op.src.dtype, op.weights.dtype, attr.zero_points.get("weights")
    scales_weights = op.scales_on_load("weights", attr)
    if src.bits == 16:
        is_exact = _zero_is_exact(op, attr, src)
        may_round = is_exact or (zero and zero.dtype.bits > 8)
        prims.require(may_round, "{} less a zero point of {} does not fit {}", weights, zero and zero.dtype, src)
        # A difference that has to be rounded is scaled first, lest it leave the range of f16.
        return src, scales_weights or (not is_exact and "weights" in attr.scales), "rounded"

    prims.require(src.name in _BYTE_TYPES, "src is {}, but needs 16 bits or {}", src, "/".join(_BYTE_TYPES))
    promotes = scales_weights or op.scales_on_load("src", attr)
    if promotes and src.is_integer and weights.is_integer and weights.bits == 4 and "src" not in attr.zero_points:
        return src, scales_weights, "integer"

    is_native = weights.bits == 8 and src.is_float == weights.is_float and not promotes
    prims.require(not is_native, "{} x {} with no scale along K runs faster in 8 bits", src, weights)
    for name in [name for name in op.factors if name in attr.zero_points]:
        dtype = op.tensors()[name].dtype
        is_exact = dtype.is_integer and largest_magnitude(op, attr, name) <= _EXACT_INTEGERS["f16"]
        prims.require(is_exact, "{} less a zero point of {} does not fit f16", dtype, attr.zero_points[name].dtype)
    if src.is_integer and weights.is_integer and not promotes:
        most = _EXACT_INTEGERS["f32"] // math.prod([largest_magnitude(op, attr, name) for name in op.factors])
        reason = "f32 adds only {} such integer products exactly, not {}"
        prims.require(op.sum_length <= most, reason, most, op.sum_length)
    return dtypes.f16, scales_weights, "promoted" if promotes else "rounded"


def _zero_is_exact(op: prims.Operation, attr: prims.Attr, token: prims.DType) -> bool:
    """The integer wgmma makes up for any zero point."""
    has_room = token.is_integer or "weights" not in attr.zero_points
    return has_room or largest_magnitude(op, attr, "weights") <= _EXACT_INTEGERS[token.name]
