"""Elementwise operators: casts, arithmetic, comparisons, activations and dropout."""

import functools
import math
from typing import Any

import torch

from prims import ops
from prims.dispatch.impl import require
from prims.graph.tensors import Traced
from prims.kinds.attr import Attr
from prims.memory import DType, as_dtype, dtypes
from prims.torch.backend.lowering.table import LOWERINGS, Context, aten, cast, lowers, paired

_SMALL = 2**31
_DROPOUT, _DROPOUT_WITH_MASK = Attr(dropout=True), Attr(dropout="with_mask")


def converted(x: Traced, dtype: DType) -> Any:
    """As PyTorch converts. It truncates floats and wraps integers, where a reorder rounds and saturates."""
    if dtype == dtypes.boolean:
        return x if x.dtype == dtype else x != 0
    require(dtype.is_float or dtypes.promote(x.dtype, dtype) == dtype, "{} to {} truncates or wraps", x.dtype, dtype)
    return cast(x, dtype)


def _operand(x: Any, dtype: DType) -> Any:
    """For arithmetic in `dtype`. An f64 or a wide integer would bring f64 arithmetic with it."""
    if not isinstance(x, Traced):
        require(not isinstance(x, complex), "a number is complex")
        return x
    if dtype.is_float and dtype.bits < 64:
        return x if x.dtype.is_float and x.dtype.bits < 64 else cast(x, dtypes.f32)
    return converted(x, dtype)


def _float(ctx: Context, x: Any) -> Any:
    require(ctx.dtype.is_float, "PyTorch's integers wrap, and ours saturate")
    return _operand(x, ctx.dtype)


def _unrounded(ctx: Context) -> DType:
    return dtypes.promote(ctx.dtype, dtypes.f32)


@lowers(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def _to_copy(ctx: Context, x: Traced, *_: Any, **__: Any) -> Any:
    return converted(x, ctx.dtype)


def _add(alg: str, ctx: Context, a: Any, b: Any, alpha: float = 1) -> Any:
    numbers = [x for x in (a, b) if not isinstance(x, Traced)]
    if ctx.dtype == dtypes.s64 and alpha == 1 and numbers and abs(numbers[0]) < _SMALL:  # a counter or a position
        return ops.binary(a, b, alg, dtype=ctx.dtype)
    a, b = _float(ctx, a), _float(ctx, b)
    if alpha != 1:
        b = ops.binary(b, alpha, "mul", dtype=_unrounded(ctx)) if isinstance(b, Traced) else b * alpha
    return ops.binary(a, b, alg, dtype=ctx.dtype)


lowers(aten.add.Tensor, aten.add.Scalar)(functools.partial(_add, "add"))
lowers(aten.sub.Tensor, aten.sub.Scalar)(functools.partial(_add, "sub"))


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def _mul(ctx: Context, a: Any, b: Any) -> Any:
    return ops.binary(_float(ctx, a), _float(ctx, b), "mul", dtype=ctx.dtype)


@lowers(aten.div.Tensor, aten.div.Scalar)
def _div(ctx: Context, a: Any, b: Any) -> Any:
    return ops.binary(_float(ctx, a), _float(ctx, b), "div", dtype=ctx.dtype)


def _extreme(alg: str, ctx: Context, a: Any, b: Any) -> Any:
    return ops.binary(_operand(a, ctx.dtype), _operand(b, ctx.dtype), alg, dtype=ctx.dtype)


lowers(aten.maximum.default)(functools.partial(_extreme, "max"))
lowers(aten.minimum.default)(functools.partial(_extreme, "min"))


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def _clamp(ctx: Context, x: Traced, low: Any = None, high: Any = None) -> Any:
    if ctx.node.target == aten.hardtanh.default:
        low, high = -1 if low is None else low, 1 if high is None else high
    if ctx.dtype.is_float and isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
        return ops.eltwise(_float(ctx, x), "clip_v2", low, high, dtype=ctx.dtype)
    x = x if low is None else _extreme("max", ctx, x, low)
    return x if high is None else _extreme("min", ctx, x, high)


def _compare(alg: str, ctx: Context, a: Traced, b: Any) -> Any:
    common = as_dtype(torch.result_type(*[_example(ctx, position, x) for position, x in enumerate((a, b))]))
    if isinstance(b, Traced):
        return ops.binary(converted(a, common), converted(b, common), alg, dtype="bool")
    require(common.is_float or common == dtypes.s64 or 0 <= b < 128, "PyTorch wraps {} to {}", b, common)
    return ops.binary(converted(a, common), _operand(b, common), alg, dtype="bool")


def _example(ctx: Context, position: int, x: Any) -> Any:
    """What promotes as that argument does."""
    return torch.empty([0] * x.ndim, dtype=ctx.argument(position).dtype) if isinstance(x, Traced) else x


for _alg in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(getattr(aten, _alg).Tensor, getattr(aten, _alg).Scalar)(functools.partial(_compare, _alg))


def _logical(alg: str, ctx: Context, a: Traced, b: Traced) -> Any:
    require(ctx.dtype == dtypes.boolean, "it works on the bits of integers")
    return ops.binary(converted(a, ctx.dtype), converted(b, ctx.dtype), alg, dtype="bool")


lowers(aten.logical_and.default, aten.bitwise_and.Tensor)(functools.partial(_logical, "min"))
lowers(aten.logical_or.default, aten.bitwise_or.Tensor)(functools.partial(_logical, "max"))
lowers(aten.logical_xor.default, aten.bitwise_xor.Tensor)(functools.partial(_logical, "ne"))


@lowers(aten.logical_not.default, aten.bitwise_not.default)
def _not(ctx: Context, x: Traced) -> Any:
    require(ctx.dtype == dtypes.boolean, "it works on the bits of integers")
    return x == 0


@lowers(aten.isnan.default)
def _isnan(ctx: Context, x: Traced) -> Any:
    return ops.binary(x, x, "ne", dtype="bool")


@lowers(aten.where.self)
def _where(ctx: Context, condition: Traced, a: Traced, b: Traced) -> Any:
    return ops.where(condition, converted(a, ctx.dtype), converted(b, ctx.dtype), dtype=ctx.dtype)


def _eltwise(alg: str, ctx: Context, x: Traced, *constants: float) -> Any:
    return ops.eltwise(_float(ctx, x), alg, *constants, dtype=ctx.dtype)


def _eltwise_backward(alg: str, ctx: Context, gradient: Traced, x: Traced, *constants: float) -> Any:
    gradient, x = (_float(ctx, each).broadcast_to(ctx.shape) for each in (gradient, x))
    return ops.eltwise_backward(gradient, x, alg, *constants, dtype=ctx.dtype)


_SAME_NAMES = ("abs", "cos", "erf", "exp", "floor", "hardsigmoid", "hardswish", "log", "mish", "relu", "round", "rsqrt")
for _name in (*_SAME_NAMES, "sigmoid", "silu", "sin", "sqrt", "tanh"):
    LOWERINGS[getattr(aten, _name).default] = functools.partial(_eltwise, _name)
for _name in ("hardsigmoid", "hardswish", "mish", "silu"):
    LOWERINGS[getattr(aten, f"{_name}_backward").default] = functools.partial(_eltwise_backward, _name)
lowers(aten.sigmoid_backward.default)(functools.partial(_eltwise_backward, "logistic_use_dst_for_bwd"))
lowers(aten.tanh_backward.default)(functools.partial(_eltwise_backward, "tanh_use_dst_for_bwd"))


@lowers(aten.neg.default)
def _neg(ctx: Context, x: Traced) -> Any:
    return -_float(ctx, x)


@lowers(aten.reciprocal.default)
def _reciprocal(ctx: Context, x: Traced) -> Any:
    return _div(ctx, 1.0, x)


@lowers(aten.ceil.default)
def _ceil(ctx: Context, x: Traced) -> Any:
    return -ops.eltwise(_neg(ctx, x), "floor")


@lowers(aten.pow.Tensor_Scalar)
def _pow(ctx: Context, x: Traced, exponent: float) -> Any:
    if alg := {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(_operand(exponent, ctx.dtype)):
        return _eltwise(alg, ctx, x)
    if exponent == 3:
        return _mul(ctx, ops.eltwise(_float(ctx, x), "square", dtype=_unrounded(ctx)), x)
    return _float(ctx, x) if exponent == 1 else _eltwise("pow", ctx, x, 1.0, exponent)


def _gelu_name(approximate: str) -> str:
    return "gelu_tanh" if approximate == "tanh" else "gelu_erf"


@lowers(aten.gelu.default)
def _gelu(ctx: Context, x: Traced, approximate: str = "none") -> Any:
    return _eltwise(_gelu_name(approximate), ctx, x)


@lowers(aten.gelu_backward.default)
def _gelu_backward(ctx: Context, gradient: Traced, x: Traced, approximate: str = "none") -> Any:
    return _eltwise_backward(_gelu_name(approximate), ctx, gradient, x)


@lowers(aten.leaky_relu.default)
def _leaky_relu(ctx: Context, x: Traced, slope: float = 0.01) -> Any:
    return _eltwise("relu", ctx, x, slope)


@lowers(aten.leaky_relu_backward.default)
def _leaky_relu_backward(ctx: Context, gradient: Traced, x: Traced, slope: float, is_result: bool) -> Any:
    return _eltwise_backward("relu", ctx, gradient, x, slope)


@lowers(aten.threshold_backward.default)
def _threshold_backward(ctx: Context, gradient: Traced, x: Traced, threshold: float) -> Any:
    if threshold == 0:
        return _eltwise_backward("relu", ctx, gradient, x)
    return ops.where(x <= threshold, 0.0, gradient)


@lowers(aten.hardtanh_backward.default)
def _hardtanh_backward(ctx: Context, gradient: Traced, x: Traced, low: float, high: float) -> Any:
    return _eltwise_backward("clip_v2", ctx, gradient, x, low, high)


@lowers(aten.elu.default)
def _elu(ctx: Context, x: Traced, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    require(input_scale == 1, "it scales its negative inputs")
    y = _eltwise("elu", ctx, x, alpha)
    return y if scale == 1 else y * scale


@lowers(aten.softplus.default)
def _softplus(ctx: Context, x: Traced, beta: float = 1, threshold: float = 20) -> Any:
    y = _eltwise("soft_relu", ctx, x, beta)
    is_unnoticed = math.exp(-threshold) < 2.0**-ctx.dtype.bits * 16  # where it turns linear, the two round alike
    return y if is_unnoticed else ops.where(x * beta > threshold, x, y)


def seeded(seed: Traced, number: int, probability: float, attr: Attr = _DROPOUT) -> dict[str, Any]:
    """The keywords of a graph's dropout of this number. `seed` has a seed and an offset for each."""
    operands = {"dropout_seed": seed[number, 0], "dropout_offset": seed[number, 1]}
    return {"attr": attr, "dropout_probability": probability, **operands}


@paired
def dropout(ctx: Context, x: Traced, seed: Traced, number: int, probability: float) -> Any:
    """Both passes: the backward one draws the same mask again, and so none is stored."""
    return ops.eltwise(x, "linear", 1.0, -0.0, **seeded(seed, number, probability))


@paired
def dropout_with_mask(ctx: Context, x: Traced, seed: Traced, number: int, probability: float) -> Any:
    y, mask = ops.eltwise(x, "linear", 1.0, -0.0, **seeded(seed, number, probability, _DROPOUT_WITH_MASK))
    return y, mask != 0


@lowers(aten.native_dropout_backward.default)
def _dropout_backward(ctx: Context, gradient: Traced, mask: Traced, scale: float) -> Any:
    return _mul(ctx, gradient, cast(mask, _unrounded(ctx)) * scale)
