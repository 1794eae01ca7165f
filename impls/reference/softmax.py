"""The reference softmax."""

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference


class Softmax(Reference):
    name = "reference:softmax"
    kind = "softmax"

    def compute(self, op: prims.Softmax, args: Arguments) -> dict[str, NDArray]:
        def row_sum(values: NDArray) -> NDArray:
            return values.sum(op.axis, keepdims=True)

        if op.is_forward:
            x = args.load("src")
            largest = x.max(op.axis, keepdims=True)
            is_masked = op.inf_as_zero & (largest == -numpy.inf)
            x = x - numpy.where(is_masked, 0, largest)
            powers = numpy.exp(x)
            total = numpy.where(is_masked, 1, row_sum(powers))
            return {"dst": x - numpy.log(total) if op.log else powers / total}
        dy, y = args.load("diff_dst"), args.load("dst")
        return {"diff_src": dy - numpy.exp(y) * row_sum(dy) if op.log else y * (dy - row_sum(dy * y))}
