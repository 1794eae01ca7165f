"""Exact values, with bounds on how far a correct implementation's arithmetic can stray from them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy
from numpy.typing import ArrayLike, NDArray

from prims.kinds.algorithms import USE_DST
from prims.kinds.elementwise.binary import Binary
from prims.kinds.elementwise.eltwise import Eltwise
from prims.memory import DType, dtypes
from prims.memory.rounding import as_float, limits, nearest
from prims.testing.oracle import reference, wide

EXACT = numpy.zeros(())


class Estimate(NamedTuple):
    """A correct implementation has `value`, give or take `error`, which broadcasts against it.

    An error that is not finite allows anything. That is for the rare element whose bound straddles a pole or the edge
    of a function's domain.
    """

    value: NDArray
    error: NDArray = EXACT


def magnitude(values: ArrayLike) -> NDArray:
    """|values|, with 0 for NaN and infinity: those must match exactly, so they earn no tolerance."""
    return numpy.where(numpy.isfinite(values), numpy.abs(values), 0.0)


def is_whole(values: NDArray) -> bool:
    head = values.flat[:64]  # usually enough to say no
    return bool((numpy.rint(head) == head).all() and (numpy.rint(values) == values).all())


def propagate(function: Callable[[NDArray], NDArray], x: Estimate) -> Estimate:
    """`function(x)`, with the error that x's own causes. Within a bound, a function turns sharply only at 0."""
    value, error = function(x.value), 0 * x.error
    if x.error.any():
        low, high = x.value - x.error, x.value + x.error
        for probe in map(function, (low, high, numpy.clip(0, low.real, high.real) + (x.value - x.value.real))):
            same = (probe == value) | (numpy.isnan(probe) & numpy.isnan(value))
            error = numpy.maximum(error, numpy.where(same, 0, abs(probe - value)))
    return Estimate(value, error)


class Arithmetic:
    """The steps of a kernel that computes in `real`: f32 or f64, or c64 or c128, whose errors are distances in the
    plane. Values come from the references."""

    def __init__(self, real: DType) -> None:
        self.real = real
        # The reference computes in f64 too, so there its own error counts as well. A complex step rounds twice.
        self.unit = limits(real).roundoff * (2 if real.component == dtypes.f64 else 1) * (2 if real.is_complex else 1)
        self.underflow = 4 * limits(real).least

    def held(self, values: ArrayLike) -> Estimate:
        """A constant or a stored value, once it is converted to `real`."""
        values = as_float(values)
        return Estimate(values, magnitude(nearest(values, self.real) - values))

    def rounded(self, x: Estimate) -> Estimate:
        """After one correctly rounded operation. An exact result that f32 holds stays exact."""
        is_exact = (x.error == 0) & (nearest(x.value, dtypes.c64 if self.real.is_complex else dtypes.f32) == x.value)
        return Estimate(x.value, numpy.where(is_exact, 0, self.blurred(x, 2).error))

    def blurred(self, x: Estimate, roundings: float | NDArray) -> Estimate:
        """After that many roundings, none of which need be exact."""
        return Estimate(x.value, x.error + roundings * self.unit * magnitude(x.value) + self.underflow)

    def in_range(self, x: Estimate) -> Estimate:
        """An intermediate value beyond the range of `real` may or may not have become infinite."""
        return Estimate(x.value, numpy.where(magnitude(x.value) > limits(self.real).highest, numpy.inf, x.error))

    def summation(self, length: int, magnitudes: NDArray, total: NDArray) -> NDArray:
        """The error of adding `length` terms in any order. Errors of rounding to nearest add as a random walk."""
        return self.unit * ((4 + math.sqrt(length)) * magnitude(magnitudes) + 2 * math.sqrt(length) * magnitude(total))

    def binary(self, alg: str, a: Estimate, b: Estimate) -> Estimate:
        """Any binary algorithm but select."""
        a, b = self.in_range(a), self.in_range(b)
        op = Binary(wide(a.value.shape, self.real.is_complex), wide(b.value.shape, self.real.is_complex), alg)
        value, either = reference(op, {"src0": a.value, "src1": b.value})["dst"], a.error + b.error
        if alg in ("add", "sub"):
            return self.rounded(Estimate(value, either))
        if alg == "mul":
            error = a.error * (magnitude(b.value) + b.error) + b.error * magnitude(a.value)
            return self.rounded(Estimate(value, error))
        if alg == "div":  # it may be a product with the reciprocal
            error = (a.error + magnitude(value) * b.error) * magnitude(1 / b.value)
            return self.blurred(Estimate(value, error), 4)
        if alg in ("max", "min"):
            return Estimate(value, numpy.maximum(a.error, b.error))
        too_close = (either > 0) & (abs(a.value - b.value) <= either)
        return Estimate(value, too_close + 0 * either)

    def select(self, condition: NDArray, a: Estimate, b: Estimate) -> Estimate:
        return Estimate(*(numpy.where(condition != 0, first, second) for first, second in zip(a, b, strict=True)))

    def eltwise(self, alg: str, x: Estimate, alpha: float, beta: float) -> Estimate:
        alg = alg.removesuffix(USE_DST)
        op = Eltwise(wide(x.value.shape, self.real.is_complex), alg, alpha, beta)
        y = propagate(lambda src: reference(op, {"src": src})["dst"], self.argument(op, self.in_range(x)))
        if alg in ("abs", "angle", "conj", "imag", "real") and self.real.is_complex:  # the probes miss their slope
            error = x.error * (magnitude(2 / x.value) if alg == "angle" else 1)
            is_near_cut = (x.value.real < 0) & (abs(x.value.imag) < x.error) & (alg == "angle")
            y = Estimate(y.value, numpy.where(is_near_cut, numpy.inf, error))
            return self.blurred(y, 4) if alg in ("abs", "angle") else y
        if alg in ("abs", "floor", "round") or (alg == "relu" and alpha == 0):
            return y
        if alg in ("cos", "sin"):  # they turn between the probes, but their slope is at most 1
            y = Estimate(y.value, numpy.maximum(y.error, x.error))
        roundings = 8 + (2 * magnitude(numpy.log(abs(y.value))) if alg == "pow" else 0)
        cancelled = _CANCELLING[alg](magnitude(x.value), abs(alpha), abs(beta)) if alg in _CANCELLING else 0
        return self.blurred(Estimate(y.value, y.error + 8 * self.unit * cancelled), roundings)

    def argument(self, op: Eltwise, x: Estimate) -> Estimate:
        """What an eltwise function sees of x, which most of them first multiply by a rounded constant."""
        has_exact_constants = not self.held([op.alpha, op.beta]).error.any()
        alg = op.alg.removesuffix(USE_DST)
        if alg in ("abs", "cos", "floor", "relu", "round", "sin") or (alg.startswith("clip") and has_exact_constants):
            return x
        return Estimate(x.value, x.error + 4 * self.unit * magnitude(x.value))


# Where the usual formula subtracts, its error follows the terms, not the result. Their size, from |x|, |alpha|, |beta|:
_CANCELLING: dict[str, Callable[[NDArray, float, float], NDArray | float]] = {
    "elu": lambda x, alpha, beta: alpha,
    "gelu_erf": lambda x, alpha, beta: x,
    "gelu_tanh": lambda x, alpha, beta: x,
    "hardsigmoid": lambda x, alpha, beta: beta,
    "hardswish": lambda x, alpha, beta: x * beta,
    "linear": lambda x, alpha, beta: beta,
    "log": lambda x, alpha, beta: 1,
    "logistic": lambda x, alpha, beta: 0.25,
    "mish": lambda x, alpha, beta: x,
    "soft_relu": lambda x, alpha, beta: 1 / alpha,
    "swish": lambda x, alpha, beta: x / 4,
    "tanh": lambda x, alpha, beta: 1,
}
