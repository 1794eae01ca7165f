"""The reference filter: one pass over the result for each tap, in row-major order."""

import numpy
from numpy.typing import NDArray

import prims
from prims.kinds.window import border_indices
from prims.memory import dtypes
from prims.memory.rounding import convert

from .base import Arguments, Reference


class Filter(Reference):
    name = "reference:filter"
    kind = "filter"

    def compute(self, op: prims.Filter, args: Arguments) -> dict[str, NDArray]:
        src, weights = (
            args.stored(n).astype(numpy.int64) if op.is_modular else args.load(n) for n in ("src", "weights")
        )
        total = numpy.zeros(op.dst.dims, src.dtype)
        if op.mode == "constant":
            src = numpy.pad(src, op.padding, constant_values=op.fill)
        else:
            src = src[
                numpy.ix_(*[border_indices(op.mode, n, *pair) for n, pair in zip(src.shape, op.padding, strict=True)])
            ]
        weights = numpy.flip(weights) if op.flip else weights
        for tap, weight in numpy.ndenumerate(weights.conj() if op.conjugate else weights):
            if op.sparse:
                weight = _significant(weight)
            if total.size and (weight != 0 or not op.sparse):
                total += src[tuple(map(slice, tap, numpy.add(tap, total.shape)))] * weight
        return {"dst": total if op.dst.dtype.is_float else _cast(total, op.dst.dtype)}


def _significant(weight: numpy.number) -> numpy.number:
    if isinstance(weight, numpy.complexfloating):
        return numpy.complex128(_significant(weight.real), _significant(weight.imag))
    return weight if abs(weight) > 2.0**-52 else type(weight)(0)


def _cast(total: NDArray, dtype: prims.DType) -> NDArray:
    whole, spare = convert(total if total.dtype.kind == "i" else numpy.trunc(total), dtypes.s64), 64 - dtype.bits
    if dtype == dtypes.boolean:
        return whole != 0
    return whole << spare >> spare if dtype.name.startswith("s") else whole & (2**dtype.bits - 1)
