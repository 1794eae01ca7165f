"""The reference reduction."""

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference

_PLAIN: dict[str, numpy.ufunc] = {"max": numpy.maximum, "min": numpy.minimum, "mul": numpy.multiply}


class Reduction(Reference):
    name = "reference:reduction"
    kind = "reduction"

    def compute(self, op: prims.Reduction, args: Arguments) -> dict[str, NDArray]:
        x = args.load("src")
        if op.alg in ("sum", "mean"):
            is_whole = not (op.src.dtype.is_float or "src" in args.attr.scales)
            total = (x.astype(numpy.int64) if is_whole else x).sum(op.axis)
            result = total / op.sum_length if op.alg == "mean" else total
        elif op.alg in _PLAIN:
            result = _PLAIN[op.alg].reduce(x, op.axis)
        else:
            p, eps = float(op.constant(op.p)), float(op.constant(op.eps))
            total = (abs(x) ** p).sum(op.axis)
            power = numpy.maximum(total, eps) if op.alg.endswith("max") else total + eps
            result = power if "power_p" in op.alg else power ** (1 / p)
        return {"dst": numpy.reshape(result, op.dst.dims)}
