"""`--quantize`: a few rows at a time through the quantizing reorder, on any engine."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy

from prims import ops
from prims.errors import InvalidArguments
from prims.io import streaming
from prims.io.entry import Bytes, Entry, Piece, Quantized
from prims.io.reordering import reordered
from prims.kinds.attr import Attr, Scale
from prims.memory import HOST, DType, Memory, MemoryDesc, dtypes, rounding
from prims.runtime.engine import Engine

_HOST_PIECE, _GPU_PIECE = 1 << 17, 1 << 22  # elements. The host's temporaries should stay in its cache


class Scheme(NamedTuple):
    name: str
    dtype: DType
    groups: tuple[int, ...] = ()  # the first that divides K is the default. With none, a scale serves all of K
    block_scale: DType | None = None  # which a block format fixes, with its group
    rule: str = "amax"
    has_global_scale: bool = False

    def checked(self, group: int | None) -> int | None:
        if self.block_scale and group not in (None, *self.groups):
            raise InvalidArguments(f"{self.name} has groups of {self.groups[0]}, so leave out --group {group}")
        return group

    def group_for(self, k: int, asked: int | None) -> int:
        choices = (asked,) if asked else self.groups or (k,)
        if group := next((size for size in choices if k % size == 0), None):
            return group
        fitting = [] if self.block_scale else [size for size in (128, 64, 32, 16) if k % size == 0] or [k]
        advice = f"pass --group {fitting[0]}, or " if fitting else ""
        raise InvalidArguments(
            f"the group size {choices[-1]} does not divide its {k} inputs: {advice}leave it out with --exclude"
        )


# Rounding an MX scale down clips a block's largest values. That costs e4m3 more than it gains, and e2m1 less.
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8", dtypes.s8),
        Scheme("int4", dtypes.s4, (128, 64, 32)),
        Scheme("fp8", dtypes.f8_e4m3),
        Scheme("mxfp4", dtypes.f4_e2m1, (32,), dtypes.e8m0, "floor"),
        Scheme("mxfp8", dtypes.f8_e4m3, (32,), dtypes.e8m0, "ceil"),
        Scheme("nvfp4", dtypes.f4_e2m1, (16,), dtypes.f8_e4m3, has_global_scale=True),
    )
}


class Quantizer:
    """One tensor. `entries` has its values first; its scales and its `error` are known once those are fetched."""

    def __init__(self, entry: Entry, scheme: Scheme, group: int | None, is_k_first: bool, engine: Engine) -> None:
        desc = entry.desc
        if desc is None or not desc.dtype.is_float or desc.dtype.bits < 16 or desc.ndim not in (2, 3) or not desc.size:
            raise InvalidArguments("only matrices of floats of 16 bits or more, and stacks of them, can be quantized")
        self._scheme, self._engine, self._dtype = scheme, engine, desc.dtype
        *batch, self._k = dims = (*desc.dims[:-2], *desc.dims[:-3:-1]) if is_k_first else desc.dims
        self._group = scheme.group_for(self._k, group)
        self._scale_type = scheme.block_scale or (dtypes.f32 if self._group == self._k else dtypes.bf16)
        self._scales, self._squares = dict[int, Bytes](), dict[int, tuple[float, float]]()
        self._global_scale = numpy.ones((), numpy.float32)

        def k_major(dims: tuple[int, ...], dtype: DType) -> MemoryDesc:
            """[..., N, K] in memory, with the dims in the source's order."""
            rows = MemoryDesc(dims, dtype)
            return rows.permute(*range(len(dims) - 2), -1, -2).like() if is_k_first else rows

        self._source = reordered(entry, k_major(dims, desc.dtype))
        values = streaming.computed(entry.name, k_major(dims, scheme.dtype), self._pieces)
        scales = k_major((*batch, self._k // self._group), self._scale_type)
        parts = {"scales": Entry.of(f"{entry.name}_scale", scales, self._take_scales)}
        if scheme.has_global_scale:
            single = MemoryDesc((), dtypes.f32)
            parts["global_scale"] = Entry.of(
                f"{entry.name}_scale_2", single, lambda: self._global_scale.reshape(1).view("u1")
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
            largest = max(self._largest(read()) for _, read in spans)
            ceiling = rounding.limits(self._scheme.dtype).highest * rounding.limits(self._scale_type).highest
            self._global_scale[()] = max(largest / ceiling, numpy.finfo(numpy.float32).tiny)
        return (functools.partial(self._quantize, start, read) for start, read in spans)

    def _largest(self, raw: Bytes) -> float:
        """Magnitudes are in the order of their bits, which NumPy compares much faster than 16-bit floats."""
        bits = raw.view(f"u{self._dtype.itemsize}")
        return _finite(float(((bits << 1).max(keepdims=True) >> 1).view(self._dtype.numpy)[0]))

    def _quantize(self, start: int, read: Piece) -> Bytes:
        raw, engine = read(), self._engine
        src = Memory(MemoryDesc((raw.size // self._dtype.itemsize // self._k, self._k), self._dtype), raw).to(engine)
        if self._scheme.has_global_scale:
            src = ops.binary(src, float(self._global_scale), "div", dtype="f32", engine=engine)
        form = functools.partial(Scale, (0, 1), (1, self._group), self._scale_type)
        attr = Attr(scales={"dst": form(dynamic=self._scheme.rule)})
        values, scales = ops.reorder(src, dtype=self._scheme.dtype, attr=attr, engine=engine)
        back = ops.reorder(values, dtype="f32", attr=Attr(scales={"src": form()}), src_scale=scales, engine=engine)
        lost = ops.binary(back, src, "sub", engine=engine)
        self._squares[start] = self._sum_of_squares(lost), self._sum_of_squares(src)
        self._scales[start] = Memory.of(scales).host_bytes()
        return Memory.of(values).host_bytes()

    def _sum_of_squares(self, array: Any) -> float:
        norms = ops.reduction(array, "norm_lp_sum", 1, p=2, dtype="f32", engine=self._engine)
        return _finite(float(numpy.square(Memory.of(norms).to_numpy(), dtype=numpy.float64).sum()))

    def _take_scales(self) -> Bytes:
        return numpy.concatenate([self._scales.pop(start) for start in sorted(self._scales)])


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise InvalidArguments("it holds NaN or infinity, or values whose squares overflow: it cannot be quantized")
    return value
