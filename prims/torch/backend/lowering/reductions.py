"""Reductions, top-k, softmax and cross-entropy."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from prims import ops
from prims.dispatch.impl import require
from prims.graph.tensors import Traced
from prims.memory import dtypes
from prims.torch.backend.lowering.pointwise import converted
from prims.torch.backend.lowering.table import Context, aten, cast, lowers, paired

Axes = int | Sequence[int] | None

_NONE, _MEAN = 0, 1  # a loss's reductions; 2 is the sum


def _axes(x: Traced, axes: Axes) -> list[int]:
    """To ATen, no axes are all of them."""
    axes = [axes] if isinstance(axes, int) else axes
    return [axis % x.ndim for axis in axes] if axes and x.ndim else [*range(x.ndim)]


def _reduce(alg: str, ctx: Context, x: Traced, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Any:
    is_exact = ctx.dtype.is_float or alg in ("max", "min") or (alg == "sum" and x.dtype.bits < ctx.dtype.bits == 64)
    require(is_exact, "PyTorch's integers wrap, and ours saturate")
    if dtypes.promote(x.dtype, ctx.dtype) != ctx.dtype or ctx.dtype == dtypes.boolean:
        x = converted(x, ctx.dtype)
    if all(x.shape[axis] == 1 for axis in _axes(x, axes)):
        return x.reshape(ctx.shape)
    return ops.reduction(x, alg, _axes(x, axes), keepdims=keepdim, dtype=ctx.dtype)


def _quantifier(alg: str, ctx: Context, x: Traced, axes: Axes = None, keepdim: bool = False) -> Any:
    require(ctx.dtype == dtypes.boolean and axes != [], "it keeps the type or the axes of its input")
    return _reduce(alg, ctx, x, axes, keepdim)


lowers(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_reduce, "sum"))
lowers(aten.mean.default, aten.mean.dim)(functools.partial(_reduce, "mean"))
lowers(aten.prod.default, aten.prod.dim_int)(functools.partial(_reduce, "mul"))
lowers(aten.amax.default, aten.max.default)(functools.partial(_reduce, "max"))
lowers(aten.amin.default, aten.min.default)(functools.partial(_reduce, "min"))
lowers(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_quantifier, "max"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_quantifier, "min"))


@lowers(aten.var_mean.correction)
def _var_mean(ctx: Context, x: Traced, axes: Axes = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes, x = _axes(x, axes), cast(x, dtypes.promote(x.dtype, dtypes.f32))
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    require(freedom > 0 and axes, "it has no degrees of freedom")
    mean = ops.reduction(x, "mean", axes, keepdims=True)
    return ops.reduction((x - mean) ** 2, "sum", axes, keepdims=keepdim) / freedom, mean.reshape(ctx.shape)


@lowers(aten.var.correction)
def _var(ctx: Context, *args: Any, **kwargs: Any) -> Any:
    return _var_mean(ctx, *args, **kwargs)[0]


@lowers(aten.linalg_vector_norm.default)
def _norm(
    ctx: Context, x: Traced, order: float = 2, axes: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    require(order in (1, 2) and x.ndim, "its order is {}", order)
    x = cast(x, dtypes.promote(ctx.dtype, dtypes.f32))
    total = ops.reduction(abs(x) if order == 1 else x**2, "sum", _axes(x, axes), keepdims=keepdim)
    return total if order == 1 else ops.eltwise(total, "sqrt")


@lowers(aten.topk.default)
def _top_k(ctx: Context, x: Traced, k: int, axis: int = -1, is_largest: bool = True, is_sorted: bool = True) -> Any:
    require(x.dtype.is_float and is_largest, "it takes the smallest, or integers")
    return ops.top_k(x, k, axis)


@lowers(aten.max.dim)
def _max_with_index(ctx: Context, x: Traced, axis: int, keepdim: bool = False) -> Any:
    return [each.reshape(ctx.shape) for each in _top_k(ctx, x, 1, axis)]


@lowers(aten.argmax.default)
def _argmax(ctx: Context, x: Traced, axis: int | None = None, keepdim: bool = False) -> Any:
    return _max_with_index(ctx, x.reshape(-1) if axis is None else x, axis or 0)[1]


def _softmax(ctx: Context, x: Traced, axis: int, _: Any = None, **options: bool) -> Any:
    x = x if dtypes.promote(x.dtype, ctx.dtype) == ctx.dtype else cast(x, ctx.dtype)
    return ops.softmax(x, axis, dtype=ctx.dtype, **options)


def _softmax_backward(ctx: Context, gradient: Traced, y: Traced, axis: int, _: Any, log: bool = False) -> Any:
    return ops.softmax_backward(gradient, y, axis, log=log, dtype=ctx.dtype)


lowers(aten._softmax.default)(_softmax)
lowers(aten._log_softmax.default)(functools.partial(_softmax, log=True))
lowers(aten._safe_softmax.default)(functools.partial(_softmax, inf_as_zero=True))
lowers(aten._softmax_backward_data.default)(_softmax_backward)
lowers(aten._log_softmax_backward_data.default)(functools.partial(_softmax_backward, log=True))


@paired
def cross_entropy(ctx: Context, logits: Traced, labels: Traced, reduction: int, ignore_index: int) -> Any:
    """The loss and the count of labels, as `nll_loss_forward` gives them, and then each row's statistics."""
    rows = ops.cross_entropy(logits.reshape(*labels.shape, -1), labels, ignore_index=ignore_index, training=True)
    count = ops.reduction(cast(labels != ignore_index, rows.dst.dtype), "sum")
    loss = rows.dst if reduction == _NONE else ops.reduction(rows.dst, "sum")
    return loss / count if reduction == _MEAN else loss, count, rows.row_max, rows.row_sum


@paired
def cross_entropy_backward(
    ctx: Context, gradient: Traced, logits: Traced, labels: Traced, reduction: int, ignore_index: int, *saved: Traced
) -> Any:
    count, *statistics = saved
    gradient = cast(gradient, statistics[0].dtype)
    gradient = gradient / count if reduction == _MEAN else gradient
    logits = logits.reshape(ctx.shape)
    return ops.cross_entropy_backward(gradient, logits, labels, *statistics, ignore_index=ignore_index, dtype=ctx.dtype)
