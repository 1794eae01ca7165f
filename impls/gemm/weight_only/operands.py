"""The operands of the weight-only GEMM: in place if cp.async can stream them, else a copy in the scratchpad."""

import math
from typing import NamedTuple

import numpy

import prims
from prims import DType, MemoryDesc, codegen
from prims.codegen import ABSENT
from prims.dispatch.plan import SCRATCH_ALIGNMENT, Struct
from prims.kinds.attr import Quantization
from prims.memory import dtypes
from prims.memory.tags import Block, Tag

from ...common.hardware import VECTOR_BYTES
from ...common.integers import ceil_div, ints, round_up

STEP = 32  # the least stretch of K that has one zero point, and one scale unless that multiplies the weights
WHOLE_K = 2**30  # the group size of values that do not vary along K
_WIDEN = "gemm/weight_only/sm90_widen.cu"
_WIDEN_THREADS, _WIDEN_VECTOR, _WIDEN_BLOCKS_PER_SM = 256, 8, 8


class OperandSlice(NamedTuple):
    """Rows of bytes, as in "gemm/weight_only/loaders.cuh"."""

    place: prims.Arg | prims.Scratch | numpy.uint64 = numpy.uint64(0)
    pitch: int = 0
    rows: int = 0
    length: int = 0
    group_pitch: int = 0  # from one group's matrix to the next's

    @property
    def value(self) -> Struct:
        return Struct((self.place, codegen.longs([self.pitch]), ints([self.rows, self.length])))


class Values(NamedTuple):
    """The form of scales or zero points that are streamed, as a row for each group. A group of 0 means none."""

    dtype: DType
    group: int = 0


def strip_columns(weights: DType) -> int:
    return 8 * VECTOR_BYTES // weights.bits


def packed_tag(weights: MemoryDesc) -> Tag:
    """Strips of 16 bytes' worth of columns, each with the whole of K in one piece."""
    last = weights.ndim - 1
    return Tag((*range(last - 1), last, last - 1), (Block(last, strip_columns(weights.dtype)),))


def piece_bytes(values: DType, weights: DType) -> int:
    """The size of one copy of scales or zero points, which may not straddle strips."""
    return min(VECTOR_BYTES, strip_columns(weights) * values.bits // 8)


def streamed(form: Quantization, weights: MemoryDesc, takes_half_steps: bool = False) -> Values:
    group = form.varying_axes("weights", weights).get(weights.ndim - 2, WHOLE_K)
    is_whole = group % STEP == 0 or (takes_half_steps and 2 * group == STEP)
    prims.require(is_whole, "weights{} has groups of {} along K, not a multiple of {}", form.SUFFIX, group, STEP)
    return Values(form.dtype, group)


class Operands:
    """Makes the slices, and collects the copies that they need. The arguments in `copied` may have any address.

    Rows of scales and zero points are whole pieces of `least_piece` bytes at least.
    """

    def __init__(self, target: prims.Target, copied: tuple[str, ...], least_piece: int = 1) -> None:
        self.steps: list[prims.Nested | prims.Launch] = []
        self.scratch_bytes = 0
        self._target, self._copied, self._least_piece = target, copied, least_piece

    def tokens(self, src: MemoryDesc) -> OperandSlice:
        """Every axis but the last counts tokens."""
        *outer, k = src.dims
        axes = [(size, stride) for size, stride in zip(outer, src.strides, strict=False) if size > 1]
        pitch = axes[-1][1] if axes else 0
        is_flat = all(stride == pitch * math.prod([n for n, _ in axes[i + 1 :]]) for i, (_, stride) in enumerate(axes))
        is_matrix = src.is_plain and is_flat and src.strides[-1] == 1
        if is_matrix and (found := self._in_place("src", src.dtype, pitch, math.prod(outer), k)):
            return found
        padded = src.with_format(
            Tag(tuple(range(src.ndim)), (Block(src.ndim - 1, VECTOR_BYTES // src.dtype.itemsize),))
        )
        length = src.dtype.itemsize * padded.padded_dims[-1]
        return OperandSlice(self._copy("src", src, padded), length, math.prod(outer), length)

    def byte_tokens(self, problem: codegen.Problem, widens: bool) -> tuple[OperandSlice, Values, OperandSlice]:
        """An 8-bit src, as it is or less its zero point in f16; and the form and slice of its scales along K."""
        src = problem.descs["src"]
        (*outer, k), last = src.dims, src.ndim - 1
        rows, form, scales, transposed = math.prod(outer), Values(dtypes.f32), OperandSlice(), ABSENT
        if problem.scales_on_load("src"):
            group, pitch = problem.attr.scales["src"].varying_axes("src", src)[last], round_up(rows, VECTOR_BYTES // 4)
            prims.require(group % STEP == 0, "src_scale has groups of {} along K, not a multiple of {}", group, STEP)
            form, place = Values(dtypes.f32, group), self.reserve(k // group * pitch * 4)
            scales = OperandSlice(place, 4 * pitch, k // group, 4 * rows)
            desc = MemoryDesc((*outer, k // group), dtypes.f32, strides=(*MemoryDesc(outer, "f32").strides, pitch))
            transposed = codegen.tensor(place, desc, groups={last: group}, is_output=True)
        if not widens and not form.group:
            return self.tokens(src), form, scales

        vector = _WIDEN_VECTOR if widens else form.group
        runs, padded = codegen.Runs(last, vector), MemoryDesc((*outer, round_up(k, vector)), dtypes.f16)
        if widens:
            place, length = self.reserve(padded.nbytes), 2 * padded.dims[-1]
            tokens, copy = (
                OperandSlice(place, length, rows, length),
                codegen.tensor(place, padded, runs, is_output=True),
            )
        else:
            tokens, copy = self.tokens(src), ABSENT
        counts = [*outer, ceil_div(k, vector)]
        parameters: dict[str, codegen.Parameter] = {
            **dict(
                zip(("Values", "Scale", "Zero"), problem.input_parts("src", runs=runs if widens else None), strict=True)
            ),
            "Tokens": copy,
            "TokenScales": transposed,
            "Vectors": codegen.space(padded, counts, counts),
            "length": codegen.longs([k]),
        }
        blocks = min(ceil_div(math.prod(counts), _WIDEN_THREADS), _WIDEN_BLOCKS_PER_SM * self._target.sm_count)
        constants, early = {"kVectorSize": vector, "kTokenGroup": form.group or 1}, self._target.starts_early
        launch = codegen.launch(_WIDEN, "widen", blocks, _WIDEN_THREADS, parameters, constants, early_start=early)
        self.steps.append(launch)
        return tokens, form, scales

    def weights(self, weights: MemoryDesc) -> tuple[str, OperandSlice]:
        """The kernel's `WeightLayout`, and the slice."""
        (k, columns), (down, along) = weights.dims[-2:], weights.strides[-2:]
        dtype, strip, packed = weights.dtype, strip_columns(weights.dtype), weights.with_format(packed_tag(weights))
        strips, forms = ceil_div(columns, strip), []
        if weights.blocks == packed.blocks and (down == strip or k == 1):
            forms.append(("kPacked", along, strips, k * strip))
        if weights.is_plain:
            forms += [("kKMajor", along, columns, k)] * (down == 1)
            forms += [("kNMajor", down, k, columns)] * (along == 1)
        apart = weights.strides[0] * dtype.bits if weights.size > k * columns else 8 * VECTOR_BYTES
        if weights.offset * dtype.bits % 8 == 0 and apart > 0 and apart % (8 * VECTOR_BYTES) == 0:
            for layout, pitch, rows, length in forms:
                if found := self._in_place("weights", dtype, pitch, rows, length):
                    return layout, found._replace(group_pitch=apart // 8)
        length = k * VECTOR_BYTES
        return "kPacked", OperandSlice(self._copy("weights", weights, packed), length, strips, length, strips * length)

    def values(self, form: Quantization, weights: MemoryDesc) -> OperandSlice:
        """A copy also repeats each value that several columns, or all the matrices of a grouped matmul, share."""
        name, dtype, (k, columns) = "weights" + form.SUFFIX, form.dtype, weights.dims[-2:]
        varying, piece = (
            form.varying_axes("weights", weights),
            max(piece_bytes(dtype, weights.dtype), self._least_piece),
        )
        rows, sharing = k // varying.get(weights.ndim - 2, k), varying.get(weights.ndim - 1, columns)
        count = math.prod(weights.dims[:-2])
        is_own = count == 1 or 0 in varying
        prims.require(count == 1 or varying.get(0, 1) == 1, "{} has blocks of several groups", name)
        if sharing == 1 and is_own and (found := self._in_place(name, dtype, columns, count * rows, columns, piece)):
            return found._replace(rows=rows, group_pitch=rows * found.length)
        dims, pitch = (rows, columns // sharing, sharing), ceil_div(columns * dtype.bits, 8 * piece) * piece
        given = MemoryDesc(dims, dtype, strides=(dims[1], 1, 0))
        copy = MemoryDesc(dims, dtype, strides=(8 * pitch // dtype.bits, sharing, 1))
        if count > 1:
            given = MemoryDesc((count, *dims), dtype, strides=(is_own * rows * dims[1], *given.strides))
            copy = MemoryDesc((count, *dims), dtype, strides=(rows * copy.strides[0], *copy.strides))
        return OperandSlice(self._copy(name, given, copy, count * rows * pitch), pitch, rows, pitch, rows * pitch)

    def reserve(self, nbytes: int) -> prims.Scratch:
        place = prims.Scratch(self.scratch_bytes)
        self.scratch_bytes += round_up(nbytes, SCRATCH_ALIGNMENT)
        return place

    def _copy(self, name: str, given: MemoryDesc, copy: MemoryDesc, nbytes: int = 0) -> prims.Scratch:
        place = self.reserve(nbytes or copy.nbytes)
        # A reorder that reads vectors would need the very alignment that is missing.
        impl = "generic:reorder" if name in self._copied else None
        reorder = prims.PrimitiveDesc(prims.Reorder(given, copy), self._target, impl=impl)
        self.steps.append(prims.Nested(reorder, {"src": prims.Arg(name), "dst": place}))
        return place

    def _in_place(
        self, name: str, dtype: DType, pitch: int, rows: int, length: int, piece: int = VECTOR_BYTES
    ) -> OperandSlice | None:
        """The argument itself, if its rows are whole, aligned pieces. `pitch` and `length` count elements."""
        pitch = pitch if rows > 1 else 0
        if name in self._copied or math.gcd(pitch, length) * dtype.bits % (8 * piece):
            return None
        return OperandSlice(prims.Arg(name, align=piece), pitch * dtype.bits // 8, rows, length * dtype.bits // 8)
