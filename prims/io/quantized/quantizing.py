"""`--quantize`: a few rows at a time through the quantizing reorder, on any engine."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from prims import ops
from prims.errors import InvalidArguments
from prims.io import streaming
from prims.io.casting import cast_into
from prims.io.entry import SUFFIXES, Bytes, Entry, Piece, Quantized
from prims.io.quantized.stored import swapped
from prims.io.reordering import join_nibbles, reordered
from prims.kinds import quantizing
from prims.kinds.attr import Attr, Scale
from prims.locks import fork_safe_lock
from prims.memory import HOST, DType, Memory, MemoryDesc, dtypes, rounding
from prims.runtime.engine import Engine

WHOLE_K = -1  # as a group size
_HOST_PIECE, _GPU_PIECE = 1 << 17, 1 << 22  # elements. The host's temporaries should stay in its cache
_launching = fork_safe_lock()  # the threads share a stream anyway, and would otherwise each compile the same kernels


class Scheme(NamedTuple):
    name: str
    dtype: DType
    groups: tuple[int, ...]  # the first that divides K is the default
    block_scale: DType | None = None  # which a block format fixes, with its group
    rule: str = "amax"
    has_global_scale: bool = False

    def checked(self, group: int | None) -> int | None:
        if self.block_scale and group not in (None, *self.groups):
            raise InvalidArguments(f"{self.name} has groups of {self.groups[0]}, so leave out --group")
        return group

    def group_for(self, k: int, asked: int | None) -> int:
        choices = [k if size == WHOLE_K else size for size in ((asked,) if asked else self.groups)]
        if group := next((size for size in choices if k % size == 0), None):
            return group
        fitting = next((size for size in (128, 64, 32, 16) if k % size == 0), "all")
        advice = "" if self.block_scale else f"pass --group {fitting}, or "
        raise InvalidArguments(
            f"the group size {choices[-1]} does not divide its {k} inputs: {advice}leave it out with --exclude"
        )


# A few large weights would cost a whole row of integers its precision, where fp8 has an exponent.
# Rounding an MX scale down clips a block's largest values. That costs e4m3 more than it gains, and e2m1 less.
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8", dtypes.s8, (128, 64, 32, WHOLE_K)),
        Scheme("int4", dtypes.s4, (128, 64, 32)),
        Scheme("fp8", dtypes.f8_e4m3, (WHOLE_K,)),
        Scheme("mxfp4", dtypes.f4_e2m1, (32,), dtypes.e8m0, "floor"),
        Scheme("mxfp8", dtypes.f8_e4m3, (32,), dtypes.e8m0, "ceil"),
        Scheme("nvfp4", dtypes.f4_e2m1, (16,), dtypes.f8_e4m3, has_global_scale=True),
    )
}


class _Result(NamedTuple):
    values: Bytes
    scales: Bytes
    squares: list[Any]  # their sums, of what was lost and of the weights


class Quantizer:
    """One tensor. `entries` has its values first; its scales and its `error` are known once those are fetched."""

    def __init__(self, entry: Entry, scheme: Scheme, group: int | None, is_k_first: bool, engine: Engine) -> None:
        desc = entry.desc
        if desc is None or not desc.dtype.is_float or desc.dtype.bits < 16 or desc.ndim not in (2, 3) or not desc.size:
            raise InvalidArguments("only matrices of floats of 16 bits or more, and stacks of them, can be quantized")
        self._scheme, self._engine, self._dtype = scheme, engine, desc.dtype
        *batch, self._k = dims = (swapped(desc) if is_k_first else desc).dims
        self._group = scheme.group_for(self._k, group)
        self._scale_type = scheme.block_scale or (dtypes.f32 if self._group == self._k else dtypes.bf16)
        self._form = Scale((0, 1), (1, self._group), self._scale_type, scheme.rule)
        self._scales, self._squares = dict[int, Bytes](), dict[int, list[float]]()
        self._global_scale = numpy.ones((), numpy.float32)

        rows = MemoryDesc(dims, desc.dtype)
        self._source = reordered(entry, swapped(rows).like() if is_k_first else rows)
        values = streaming.computed(entry.name, MemoryDesc(dims, scheme.dtype), self._pieces)
        scales = MemoryDesc((*batch, self._k // self._group), self._scale_type)
        parts = {"scales": Entry.of(entry.name + SUFFIXES["scales"], scales, self._take_scales)}
        if scheme.has_global_scale:
            single = MemoryDesc((), dtypes.f32)
            parts["global_scale"] = Entry.of(
                entry.name + SUFFIXES["global_scale"], single, lambda: self._global_scale.reshape(1).view("u1")
            )
        record = Quantized(scheme.name, is_k_first, {role: part.name for role, part in parts.items()})
        self.entries = [
            replace(each, file=entry.file) for each in (replace(values, quantization=record), *parts.values())
        ]

    @property
    def error(self) -> float:
        """The norm of what was lost, over that of the weights."""
        lost, whole = (math.fsum(column) for column in zip(*self._squares.values(), strict=True))
        return math.sqrt(lost / whole) if whole else 0.0

    def _pieces(self) -> Iterator[Piece]:
        size = _HOST_PIECE if self._engine.device == HOST else _GPU_PIECE
        rows = 2 * max(1, size // (2 * self._k))  # an even number, so that 4-bit values fill whole bytes
        spans = list(streaming.spans(self._source, rows * self._k * self._dtype.itemsize))
        if self._scheme.has_global_scale:
            largest = max(_finite(float(_magnitudes(read().view(self._dtype.numpy)))) for _, read in spans)
            ceiling = rounding.limits(self._scheme.dtype).highest * rounding.limits(self._scale_type).highest
            self._global_scale[()] = max(largest / ceiling, float(numpy.finfo(numpy.float32).tiny))
        return (functools.partial(self._quantize, start, read) for start, read in spans)

    def _quantize(self, start: int, read: Piece) -> Bytes:
        raw = read()
        src = Memory(MemoryDesc((raw.size // self._dtype.itemsize // self._k, self._k), self._dtype), raw)
        values, self._scales[start], squares = (self._on_cpu if self._engine.kind == "cpu" else self._on_engine)(src)
        self._squares[start] = [_finite(float(each)) for each in squares]
        return values

    def _on_engine(self, weights: Memory) -> _Result:
        src, engine = weights.to(self._engine), self._engine
        with _launching:
            if self._scheme.has_global_scale:
                src = ops.binary(src, float(self._global_scale), "div", dtype="f32", engine=engine)
            values, scales = ops.reorder(
                src, dtype=self._scheme.dtype, attr=Attr(scales={"dst": self._form}), engine=engine
            )
            decoding = Attr(scales={"src": self._form.replace(dynamic=None)})
            back = ops.reorder(values, dtype="f32", attr=decoding, src_scale=scales, engine=engine)
            lost = ops.binary(back, src, "sub", engine=engine)
            norms = [ops.reduction(each, "norm_lp_sum", 1, dtype="f32", engine=engine) for each in (lost, src)]
        squares = [numpy.square(Memory.of(each).to_numpy(), dtype=numpy.float64).sum() for each in norms]
        return _Result(Memory.of(values).host_bytes(), Memory.of(scales).host_bytes(), squares)

    def _on_cpu(self, weights: Memory) -> _Result:
        """The reorder's own rule for the scales, and casts in f32. Its reference, in f64, takes ten times as long."""
        dtype, f32 = self._scheme.dtype, dtypes.f32
        with numpy.errstate(all="ignore"):
            src = weights.to_numpy().astype(numpy.float32).reshape(-1, self._group)
            if self._scheme.has_global_scale:
                src /= self._global_scale
            scales = quantizing.dynamic_scales(_magnitudes(src), self._form, dtype).astype(numpy.float32)[:, None]
            back = src / scales
            cast_into(values := numpy.empty(src.shape, dtype.numpy), back, f32, dtype, allow_loss=True)
            cast_into(back, values, dtype, f32, allow_loss=True)
            back *= scales
            back -= src
            squares = [numpy.einsum("ij,ij->i", each, each).sum(dtype=numpy.float64) for each in (back, src)]
            raw, stored = values.ravel().view(numpy.uint8), scales.astype(self._scale_type.numpy).ravel()
        packed = join_nibbles(numpy.pad(raw & 15, (0, raw.size % 2))) if dtype.bits == 4 else raw
        return _Result(packed, stored.view(numpy.uint8), squares)

    def _take_scales(self) -> Bytes:
        return numpy.concatenate([self._scales.pop(start) for start in sorted(self._scales)])


def _magnitudes(values: NDArray) -> NDArray:
    """The largest along the last axis, or NaN. Their bits are in the same order, which NumPy compares much faster."""
    doubled = values.view(f"u{values.itemsize}") << 1
    return numpy.asarray(doubled.max(-1) >> 1).view(values.dtype)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise InvalidArguments("it holds NaN or infinity, or values whose squares overflow: it cannot be quantized")
    return value
