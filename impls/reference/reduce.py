"""The references of softmax, the normalizations and reduction."""

import numpy
from numpy.typing import NDArray

import prims
from prims.kinds.reduce.normalization import Normalization

from .base import Arguments, Reference
from .pointwise import eltwise_forward

_PLAIN: dict[str, numpy.ufunc] = {"max": numpy.maximum, "min": numpy.minimum, "mul": numpy.multiply}


class Softmax(Reference):
    name = "reference:softmax"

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


class Normalizations(Reference):
    name = "reference:normalization"

    def compute(self, op: Normalization, args: Arguments) -> dict[str, NDArray]:
        def load(name: str, absent: float) -> NDArray:
            return op.spread(name, args.load(name)) if name in op.tensors() else numpy.array(absent)

        def average(values: NDArray) -> NDArray:
            return op.spread("mean", op.average(values))

        x, scale, results = args.load("src"), load("scale", 1), dict[str, NDArray]()
        if op.is_forward and not op.global_stats:
            results["mean"] = op.average(numpy.zeros_like(x) if op.rms else x)
            if not op.rms:  # the correction makes the mean of a constant row exact
                results["mean"] += op.average(x - op.spread("mean", results["mean"]))
            mean = op.spread("mean", results["mean"])
            unit = numpy.where(op.average(abs(x - mean)) > 2.0**400, 2.0**560, 1.0)  # so that no square overflows
            variance = op.average(((x - mean) / op.spread("mean", unit)) ** 2)
            results["variance"] = variance * unit * unit
            variance, unit = op.spread("variance", variance), op.spread("variance", unit)
        else:
            mean, variance, unit = load("mean", 0), load("variance", 1), numpy.ones(())
        # A variance that has overflowed gives NaN, not 0.
        factor = 1 / numpy.sqrt(variance + float(op.constant(op.eps)) / unit / unit + 0 * variance) / unit
        normal = (x - mean) * factor

        if op.is_forward:
            y = normal * scale + load("shift", 0) + load("src1", 0)
            results |= {"dst": eltwise_forward("relu", y, 0, 0) if op.relu else y, "workspace": y > 0}
        else:
            dy = numpy.where(load("workspace", 1) != 0, args.load("diff_dst"), 0)
            g = dy * scale
            if not op.global_stats:
                g = g - (0 if op.rms else average(g)) - normal * average(g * normal)
            results |= {"diff_src": g * factor, "diff_src1": dy}
            results |= {"diff_scale": op.channel_sums(dy * normal), "diff_shift": op.channel_sums(dy)}
        return {row.name: results[row.name] for row in op.table() if row.is_output}


class Reduction(Reference):
    name = "reference:reduction"

    def compute(self, op: prims.Reduction, args: Arguments) -> dict[str, NDArray]:
        x = args.load("src")
        if op.alg in ("sum", "mean"):
            is_whole = not (op.src.dtype.is_float or "src" in args.attr.scales) and op.src.dtype.bits < 64
            total = (x.astype(numpy.int64) if is_whole else x).sum(op.axis, keepdims=True)
            result = total / op.sum_length if op.alg == "mean" else total
        elif op.alg in _PLAIN:
            result = _PLAIN[op.alg].reduce(x, op.axis, keepdims=True)
        else:
            result = _norm(op, abs(x), float(op.constant(op.p)), float(op.constant(op.eps)))
        return {"dst": numpy.asarray(result, object if args.is_exact else None).reshape(op.dst.dims)}


def _norm(op: prims.Reduction, x: NDArray, p: float, eps: float) -> NDArray:
    """Powers are relative to the largest, so that none overflows. For the usual p that is rounded, to scale exactly."""
    unit = x.max(op.axis, keepdims=True, initial=0).clip(2.0**-1023, 2.0**1023)
    unit = numpy.ldexp(0.5, numpy.frexp(unit)[1]) if p in (1, 2) else unit
    total = ((x / unit) ** p).sum(op.axis, keepdims=True)
    power = (numpy.maximum if op.alg.endswith("max") else numpy.add)(total * unit**p, eps)
    if "power_p" in op.alg:
        return power
    return numpy.where((eps == 0) | (power == numpy.inf), unit * total ** (1 / p), power ** (1 / p))
