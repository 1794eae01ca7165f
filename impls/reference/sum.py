"""The reference sum."""

import numpy
from numpy.typing import NDArray

import prims
from prims.memory.rounding import nearest

from .base import Arguments, Reference


class Sum(Reference):
    name = "reference:sum"
    kind = "sum"

    def compute(self, op: prims.Sum, args: Arguments) -> dict[str, NDArray]:
        total = numpy.zeros(op.dst.dims)
        for name, scale in zip(op.sources(), nearest(op.scales, op.real_dtype()), strict=True):
            total += scale * args.load(name)
        return {"dst": total}
