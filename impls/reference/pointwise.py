"""The eltwise and binary algorithms for the kinds and the post-ops alike.

Arrays are float64 or complex128, or for the integer-valued algorithms may hold Python integers.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy
from numpy import exp, where

from prims.kinds.algorithms import USE_DST

Values = numpy.ndarray

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def constant(value: float, like: Values) -> float:
    """`value` for arithmetic with `like`: an integer beside Python integers, which a float would round."""
    return int(value) if like.dtype == object and math.isfinite(value) else value


def eltwise_forward(alg: str, x: Values, alpha: float, beta: float) -> Values:
    with numpy.errstate(all="ignore"):
        return numpy.asarray(_FORWARD[alg.removesuffix(USE_DST)](x, constant(alpha, x), constant(beta, x)), x.dtype)


def eltwise_backward(alg: str, diff_dst: Values, x: Values, alpha: float, beta: float) -> Values:
    """The gradient of src. `x` is src, or dst for the algorithms whose names say so."""
    with numpy.errstate(all="ignore"):
        return numpy.asarray(_BACKWARD[alg](diff_dst, x, constant(alpha, x), constant(beta, x)), x.dtype)


def binary(alg: str, a: Values, b: Values) -> Values:
    """Any algorithm but select, which has a third operand."""
    with numpy.errstate(all="ignore"):
        return numpy.asarray(_BINARY[alg](a, b)).astype(a.dtype, copy=False)


def _leak(x: Values, alpha: float) -> Values:
    """A leak of 0 gives +0, also for a negative or infinite x."""
    return numpy.asarray(x * alpha, x.dtype) if alpha else numpy.zeros_like(x)


def _power(x: Values, exponent: float) -> Values:
    """NumPy turns a scalar exponent of 0.5 into sqrt, which differs from pow at -0 and -inf."""
    return x**exponent if x.dtype == object else numpy.float_power(x, exponent)


def _sigmoid(x: Values) -> Values:
    if x.dtype.kind == "c":  # a complex infinity has no reciprocal
        return where(x.real < 0, exp(x) / (1 + exp(x)), 1 / (1 + exp(-x)))
    return 1 / (1 + exp(-x))


def _sigmoid_slope(x: Values) -> Values:
    return _sigmoid(x) * _sigmoid(-x)


def _tanh_slope(x: Values) -> Values:
    return numpy.cosh(x) ** -2


def _softplus(x: Values) -> Values:
    return numpy.logaddexp(0, x)


def _each(function: Callable[[float], float], x: Values) -> Values:
    """For the error functions, which NumPy lacks."""
    return numpy.fromiter(map(function, numpy.ravel(x).data), numpy.float64, x.size).reshape(x.shape)


def _normal_cdf(x: Values) -> Values:
    return 0.5 * _each(math.erfc, x * -math.sqrt(0.5))


def _gelu_logit(x: Values) -> Values:
    """(1 + tanh(u)) / 2 is the sigmoid of this, which does not cancel where x is negative."""
    return x * (_GELU_LINEAR + _GELU_CUBIC * x * x)


def _gelu_tanh_slope(x: Values) -> Values:
    x = numpy.clip(x, -30, 30)  # beyond this the slope is 0 or 1 exactly, and the cube could overflow
    return _sigmoid(_gelu_logit(x)) + x * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x) * _sigmoid_slope(_gelu_logit(x))


_FORWARD: dict[str, Callable[[Values, float, float], Values]] = {
    "abs": lambda x, a, b: numpy.abs(x),
    "angle": lambda x, a, b: numpy.angle(x),
    "clip": numpy.clip,
    "clip_v2": numpy.clip,
    "conj": lambda x, a, b: numpy.conj(x),
    "cos": lambda x, a, b: numpy.cos(x),
    "elu": lambda x, a, b: where(x > 0, x, a * numpy.expm1(x)),
    "erf": lambda x, a, b: _each(math.erf, x),
    "exp": lambda x, a, b: exp(x),
    "floor": lambda x, a, b: x if x.dtype == object else numpy.floor(x),
    "gelu_erf": lambda x, a, b: x * _normal_cdf(x),
    "gelu_tanh": lambda x, a, b: x * _sigmoid(_gelu_logit(x)),
    "hardsigmoid": lambda x, a, b: numpy.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: x * numpy.clip(a * x + b, 0, 1),
    "imag": lambda x, a, b: x.imag,
    "linear": lambda x, a, b: a * x + b,
    "log": lambda x, a, b: numpy.log(x),
    "logistic": lambda x, a, b: _sigmoid(x),
    "mish": lambda x, a, b: x * numpy.tanh(_softplus(x)),
    "pow": lambda x, a, b: a * _power(x, b),
    "real": lambda x, a, b: x.real,
    "relu": lambda x, a, b: where(x <= 0, _leak(x, a), x),
    "round": lambda x, a, b: x if x.dtype == object else numpy.rint(x),
    "rsqrt": lambda x, a, b: 1 / numpy.sqrt(x),
    "sin": lambda x, a, b: numpy.sin(x),
    "soft_relu": lambda x, a, b: _softplus(a * x) / a,
    "sqrt": lambda x, a, b: numpy.sqrt(x),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: x * _sigmoid(a * x),
    "tanh": lambda x, a, b: numpy.tanh(x),
}

_BACKWARD: dict[str, Callable[[Values, Values, float, float], Values]] = {
    "abs": lambda dd, x, a, b: where(x > 0, dd, where(x < 0, _leak(dd, -1), 0)),
    "clip": lambda dd, x, a, b: where((a < x) & (x <= b), dd, 0),
    "clip_v2": lambda dd, x, a, b: where((a < x) & (x < b), dd, 0),
    "cos": lambda dd, x, a, b: dd * -numpy.sin(x),
    "elu": lambda dd, x, a, b: where(x > 0, dd, dd * a * exp(x)),
    "erf": lambda dd, x, a, b: dd * (2 / math.sqrt(math.pi) * exp(-x * x)),
    "exp": lambda dd, x, a, b: dd * exp(x),
    "floor": lambda dd, x, a, b: numpy.zeros_like(dd),
    "gelu_erf": lambda dd, x, a, b: dd * (_normal_cdf(x) + x * exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": lambda dd, x, a, b: dd * _gelu_tanh_slope(x),
    "hardsigmoid": lambda dd, x, a, b: where((-b < a * x) & (a * x < 1 - b), dd * a, 0),
    "hardswish": lambda dd, x, a, b: where(a * x <= -b, 0, where(a * x >= 1 - b, dd, dd * (2 * a * x + b))),
    "linear": lambda dd, x, a, b: dd * a,
    "log": lambda dd, x, a, b: dd / x,
    "logistic": lambda dd, x, a, b: dd * _sigmoid_slope(x),
    "mish": lambda dd, x, a, b: dd * (numpy.tanh(_softplus(x)) + x * _sigmoid(x) * _tanh_slope(_softplus(x))),
    "pow": lambda dd, x, a, b: dd * a * b * _power(x, b - 1) if b else numpy.zeros_like(dd),
    "relu": lambda dd, x, a, b: where(x > 0, dd, _leak(dd, a)),
    "rsqrt": lambda dd, x, a, b: dd * (-0.5 / numpy.sqrt(x) / x),
    "sin": lambda dd, x, a, b: dd * numpy.cos(x),
    "soft_relu": lambda dd, x, a, b: dd * _sigmoid(a * x),
    "sqrt": lambda dd, x, a, b: dd / (2 * numpy.sqrt(x)),
    "square": lambda dd, x, a, b: dd * 2 * x,
    "swish": lambda dd, x, a, b: dd * (_sigmoid(a * x) + a * x * _sigmoid_slope(a * x)),
    "tanh": lambda dd, x, a, b: dd * _tanh_slope(x),
    "elu" + USE_DST: lambda dd, y, a, b: where(y > 0, dd, dd * (y + a)),
    "exp" + USE_DST: lambda dd, y, a, b: dd * y,
    "logistic" + USE_DST: lambda dd, y, a, b: dd * y * (1 - y),
    "sqrt" + USE_DST: lambda dd, y, a, b: dd / (2 * y),
    "tanh" + USE_DST: lambda dd, y, a, b: dd * (1 - y) * (1 + y),
}
_BACKWARD |= {alg + USE_DST: _BACKWARD[alg] for alg in ("clip_v2", "relu")}

_BINARY: dict[str, Callable[[Values, Values], Any]] = {
    "add": numpy.add,
    "sub": numpy.subtract,
    "mul": numpy.multiply,
    "div": numpy.divide,
    "max": numpy.maximum,
    "min": numpy.minimum,
    "ge": numpy.greater_equal,
    "gt": numpy.greater,
    "le": numpy.less_equal,
    "lt": numpy.less,
    "eq": numpy.equal,
    "ne": numpy.not_equal,
}
