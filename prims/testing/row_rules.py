"""The rules for the kinds that combine whole rows: softmax and reduction. A sample is some of the rows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy

from prims.memory.rounding import limits
from prims.testing.estimate import Estimate, is_whole, magnitude
from prims.testing.pointwise_rules import UnaryRule
from prims.testing.rule import TYPICAL, Data, Rule, register_rule


@register_rule
class SoftmaxRule(UnaryRule):
    kind = "softmax"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        return {axis: axis for axis in range(self.op.src.ndim) if axis != self.op.axis}

    def datasets(self) -> list[dict[str, Data]]:
        length, spread = max(self.op.sum_length, 1), Data(TYPICAL / 64, TYPICAL)
        share = min(1, 2 / length)
        dst = Data(-math.log(share) + 0.1, -math.log(share) + 2, -1) if self.op.log else Data(share / 8, share, 1)
        if self.op.is_forward:
            datasets = [{"src": spread, "dst": dst._replace(high=dst.high + 6 if self.op.log else min(1, 4 * share))}]
            if self.op.inf_as_zero and self.op.src.dtype.is_float:  # so many that half of the rows have nothing else
                datasets.append({"src": spread._replace(masked=0.5 ** (1 / length)), "dst": Data(1 / 8, 1, dst.sign)})
            return datasets
        return [{"dst": dst, "diff_dst": spread, "diff_src": spread if self.op.log else Data(share, TYPICAL * share)}]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        value, unit = self.exact(op, inputs)[op.result], self.math.unit
        if op.is_forward:
            # An exponent is off by a few roundings of x and of the maximum, and the row's sum by its terms' average.
            x = inputs["src"].value
            exponent = 4 * unit * (magnitude(x) + magnitude(x.max(op.axis, keepdims=True, initial=-numpy.inf)) + 2)
            shares, one = magnitude(numpy.exp(value) if op.log else value), numpy.ones(())
            error = exponent + (shares * exponent).sum(op.axis, keepdims=True)
            error += self.math.summation(op.sum_length, one, one)
            return {"dst": self.math.blurred(Estimate(value, error if op.log else error * shares), 4)}

        y, gradient = inputs["dst"].value, inputs["diff_dst"].value
        terms, shares = (gradient, magnitude(numpy.exp(y))) if op.log else (gradient * y, magnitude(y))
        total = terms.sum(op.axis, keepdims=True)
        error = self.math.summation(op.sum_length, abs(terms).sum(op.axis, keepdims=True), total)
        error = shares * (error + 4 * unit * (2 + magnitude(y)) * magnitude(total)) + 4 * unit * magnitude(terms)
        return {"diff_src": self.math.blurred(Estimate(value, error), 4)}


@register_rule
class ReductionRule(Rule):
    kind = "reduction"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        kept = [(axis, position) for position, axis in enumerate(self.op.kept_axes) if axis not in self.op.axis]
        return {axis if name == "src" else position: position for axis, position in kept}

    def datasets(self) -> list[dict[str, Data]]:
        op, length = self.op, max(self.op.sum_length, 1)
        if op.alg == "mul":  # near 1, so that the product stays in range
            spread = min(0.5, 1 / math.sqrt(length))
            factors = Data(1, 2) if self.is_plain_integer("src") and length < 8 else Data(1 - spread, 1 + spread)
            return [{"src": factors, "dst": Data(1 / 4, TYPICAL)}]

        is_signed = limits(op.src.dtype).lowest < 0 or "src" in self.attr.zero_points
        power, growth = 1.0, math.sqrt(length) if is_signed else length / 2
        if op.alg in ("max", "min", "mean"):
            growth = growth / length * 2 if op.alg == "mean" else 1
        elif op.alg != "sum":
            power, growth = (op.p, length / 2) if "power" in op.alg else (1, length ** (1 / op.p))
        size = self.fit("src", (self.capacity() / growth) ** (1 / power))
        datasets = [{"src": Data(size / 16, size), "dst": Data(size / 16, size**power * growth)}]
        if op.alg in ("sum", "mean"):  # integers add exactly, so that one dropped term shows in any sum
            datasets.append({"src": Data(1, 2, whole=True), "dst": Data(growth / 8, 2 * growth, whole=True)})
        return datasets

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        x, length = inputs["src"], op.sum_length
        result = Estimate(self.exact(op, inputs)["dst"])
        if op.alg in ("max", "min"):
            return {"dst": self.math.blurred(result, 4) if x.error.any() else result}
        if op.alg == "mul":
            return {"dst": self.math.blurred(result, length * (4 if x.error.any() else 1))}
        if op.alg in ("sum", "mean"):
            terms, divisor = abs(x.value).sum(op.axis, keepdims=op.keepdims), length if op.alg == "mean" else 1
            if x.error.any() or not is_whole(x.value) or terms.max(initial=0) > 2 ** limits(self.math.real).digits:
                result = Estimate(result.value, self.math.summation(length, terms / divisor, result.value))
            return {"dst": self.math.blurred(result, 4) if op.alg == "mean" else result}
        roundings = 3 * math.sqrt(length) + 16 + 8 * op.p + 2 * magnitude(numpy.log(result.value))
        return {"dst": self.math.blurred(result, roundings)}
