"""The rule that matmul, gemm, inner product, convolution and deconvolution share.

Random reals show lost precision, but the rounding of a long sum can hide one wrong term. So a second pass uses small
integers, for which every partial sum is exact in any order, and the sum must be too.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.memory import DType, dtypes
from prims.memory.rounding import limits, nearest
from prims.testing.estimate import EXACT, Arithmetic, Estimate, is_whole, magnitude
from prims.testing.oracle import reference
from prims.testing.rule import TYPICAL, Data, Rule

# Hopper's fp8 tensor cores keep 13 bits of a running sum, which strict accumulation moves to f32 this often.
_FP8_DIGITS, _FP8_PROMOTION = 13, 128
_FPMATH_DIGITS = {"tf32": 11, "f16": 11, "bf16": 8, "any": 8}


class ProductRule(Rule):
    @property
    def length(self) -> int:
        """The most products in one sum."""
        return self.op.sum_length

    def datasets(self) -> list[dict[str, Data]]:
        first, second = self.op.factors
        length = max(self.length, 1)
        can_cancel = any(limits(self.descs[n].dtype).lowest < 0 or n in self.attr.zero_points for n in self.op.factors)
        growth = math.sqrt(length) if can_cancel else length / 2
        budget, typical = self.capacity() / growth, math.sqrt(TYPICAL / growth)
        a = self.fit(first, math.sqrt(budget), typical)
        b = self.fit(second, budget / a, typical)

        def dataset(a: Data, b: Data) -> dict[str, Data]:
            size = a.high * b.high * growth
            result = Data(size / 8, size, whole=a.whole)
            return {first: a, second: b, self.op.result: result, "bias": result._replace(high=size / 2)}

        reals = dataset(Data(a / 4, a), Data(b / 4, b))
        small = Data(1, 3 if length <= 256 else 1, whole=True)  # so that even bf16 holds most sums exactly
        return [reals] if self._sums_integers() else [reals, dataset(small, small)]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        factors = {name: inputs[name].value for name in op.factors}
        sums = self.sums(op, factors)
        moved = dict.fromkeys(sums, EXACT)
        for name in filter(self.may_round, op.factors):
            shifts = self.sums(op, factors | {name: self.rounding(name, factors[name])})
            moved[op.result] = magnitude(shifts[op.result])
        if self._sums_exactly(*factors.values()):
            return {name: Estimate(total, moved[name]) for name, total in sums.items()}
        magnitudes = self.sums(op, {name: abs(values) for name, values in factors.items()})
        return {
            name: Estimate(x, moved[name] + self.sum_error(magnitude(magnitudes[name]), magnitude(x)))
            for name, x in sums.items()
        }

    def sums(self, op: Any, factors: Mapping[str, NDArray]) -> dict[str, NDArray]:
        return reference(op, factors)

    def may_round(self, name: str) -> bool:
        """Whether this factor is narrow weights that may be rounded, once scaled, to the other's 16-bit type.

        The tolerance then grows by exactly as much as that rounding moves each sum. It is for a product of matrices,
        with scales that vary along K or with zero points of more than 8 bits.
        """
        is_weights = name == self.op.factors[1] or not self.op.is_forward
        is_matmul = math.prod(getattr(self.op, "filter", ())) == 1
        is_weight_only = self.descs[name].dtype.bits <= 8 and self._other_type(name) in (dtypes.f16, dtypes.bf16)
        has_wide_zero = name in self.attr.zero_points and self.attr.zero_points[name].dtype.bits > 8
        return (
            is_weights and is_matmul and is_weight_only and (has_wide_zero or self.op.scales_on_load(name, self.attr))
        )

    def rounding(self, name: str, values: NDArray) -> NDArray:
        """What that adds to each value. The scale multiplies in f32."""
        return numpy.nan_to_num(nearest(nearest(values, dtypes.f32), self._other_type(name)) - values)

    def _other_type(self, name: str) -> DType:
        return next(self.descs[other].dtype for other in self.op.factors if other != name)

    def sum_error(self, terms: NDArray, total: NDArray) -> NDArray:
        """The bound for sums of `total` whose terms' magnitudes add up to `terms`."""
        length, types = max(self.length, 1), [self.descs[name].dtype for name in self.op.factors]
        if self._sums_integers():  # what is left is the scales' rounding, and the reference's own
            return 4 * self.math.unit * total + 2.0**-48 * terms

        def accumulated(unit: float, length: int, runs: float = 1) -> NDArray:
            # Errors of either sign add as a random walk. Where the terms share a sign, the errors may too.
            return unit * ((6 + math.sqrt(length)) / math.sqrt(runs) * terms + length / 2 * total)

        accumulator = Arithmetic(dtypes.f64 if dtypes.f64 in types else dtypes.f32)
        accumulator = self.math if self.math.real.is_complex else accumulator
        may_truncate = self._operand_digits() or all(dtype.bits <= 16 for dtype in types)  # as tensor cores do
        error = accumulated(accumulator.unit * (2 if may_truncate else 1), length) + length * accumulator.underflow
        if run := self._fp8_run():
            error = error + accumulated(2.0**-_FP8_DIGITS, run, length / run)
        if digits := self._operand_digits():
            error = error + 4 * 2.0**-digits * (min(1, 8 / math.sqrt(length)) * terms + total)
        if digits := self._partial_sum_digits():
            error = error + 2.0**-digits * (4 * terms + 2 * math.sqrt(length) * total)
        return error

    def _sums_exactly(self, first: NDArray, second: NDArray) -> bool:
        """Whether the terms are integers, small enough for every type that they or their sums may pass through."""
        if not (is_whole(first) and is_whole(second)):
            return False
        largest = [abs(values).max(initial=1) for values in (first, second)]
        term, length = math.prod(largest), self.length
        if self._sums_integers() and not self.attr.scales.keys() & set(self.op.factors):
            return bool(term * length < 2**53)
        return bool(
            max(largest) <= 2 ** (self._operand_digits() or 24)
            and term * length <= 2 ** (self._partial_sum_digits() or 24)
            and term * self._fp8_run() <= 2**_FP8_DIGITS
        )

    def _sums_integers(self) -> bool:
        """Both factors are integers, and any scale can wait until after the sum."""
        return not self.math.real.is_complex and not any(
            self.descs[name].dtype.is_float or self.op.scales_on_load(name, self.attr) for name in self.op.factors
        )

    def _fp8_run(self) -> int:
        """How many products may be summed at an fp8 tensor core's precision."""
        if not all(self.descs[name].dtype.name.startswith("f8") for name in self.op.factors):
            return 0
        is_promoted = self.attr.accumulation not in ("relaxed", "any")
        return min(self.length, _FP8_PROMOTION) if is_promoted else self.length

    def _operand_digits(self) -> int | None:
        """The precision to which `fpmath` lets a factor be cut, if it has more than its stored type's 16 bits."""
        is_wide = any(self.descs[n].dtype.bits == 32 or self.op.scales_on_load(n, self.attr) for n in self.op.factors)
        return _FPMATH_DIGITS.get(self.attr.fpmath) if is_wide else None

    def _partial_sum_digits(self) -> int | None:
        """The precision to which `accumulation` lets partial sums be rounded."""
        if self.attr.accumulation == "f16":
            return limits(dtypes.f16).digits
        types = [self.descs[name].dtype for name in (*self.op.factors, self.op.result)]
        digits = [limits(dtype).digits for dtype in types if dtype.is_float and dtype.bits == 16]
        return min(digits, default=None) if self.attr.accumulation in ("relaxed", "any") else None
