"""Batch, group and layer normalization. ATen saves 1 / sqrt(variance + eps), and a pair of ours the variance itself."""

from collections.abc import Callable, Sequence
from typing import Any

from prims import ops
from prims.dispatch.impl import require
from prims.graph.tensors import Traced
from prims.torch.backend.lowering.table import LOWERINGS, Context, aten, cast, lowers, paired

Optional = Traced | None


def _flat(*parameters: Optional) -> list[Optional]:
    return [None if each is None else each.reshape(-1) for each in parameters]


def _rows(x: Traced, shape: Sequence[int]) -> Traced:
    """With the normalized axes as one."""
    return x.reshape(*x.shape[: x.ndim - len(shape)], -1)


def _gradients(backward: Callable[..., Any], wanted: Sequence[bool], *tensors: Any, **options: Any) -> tuple:
    """Those of the input, the scale and the shift."""
    if not any(wanted[1:]):
        return getattr(ops, f"{backward.__name__}_data")(*tensors, **options), None, None
    found = backward(*tensors, shift=wanted[2], **options)
    return found.diff_src, getattr(found, "diff_scale", None), getattr(found, "diff_shift", None)


@paired
def layer_norm(ctx: Context, x: Traced, shape: Sequence[int], scale: Optional, shift: Optional, eps: float) -> Any:
    arguments = _rows(x, shape), *_flat(scale, shift)
    if not _keeps_statistics(ctx):
        return ops.layer_normalization(*arguments, eps=eps).reshape(x.shape), None, None
    y, mean, variance = ops.layer_normalization(*arguments, eps=eps, training=True)
    kept = (*mean.shape, *[1] * len(shape))
    return y.reshape(x.shape), mean.reshape(kept), variance.reshape(kept)


@paired
def layer_norm_backward(ctx: Context, gradient: Traced, x: Traced, shape: Sequence[int], *rest: Any, eps: float) -> Any:
    mean, variance, scale, _, wanted = rest
    statistics = [each.reshape(x.shape[: x.ndim - len(shape)]) for each in (mean, variance)]
    tensors = _rows(gradient, shape), _rows(cast(x, gradient.dtype), shape), *statistics, *_flat(scale)
    diff_x, *others = _gradients(ops.layer_normalization_backward, wanted, *tensors, eps=eps)
    return diff_x.reshape(x.shape), *[None if each is None else each.reshape(shape) for each in others]


@paired
def group_norm(ctx: Context, x: Traced, scale: Optional, shift: Optional, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    found = ops.group_normalization(x, scale, shift, groups=groups, eps=eps, training=(kept := _keeps_statistics(ctx)))
    return found if kept else (found, None, None)


@paired
def group_norm_backward(ctx: Context, gradient: Traced, x: Traced, *rest: Any, eps: float) -> Any:
    *others, _, _, _, groups, wanted = rest
    tensors = gradient, cast(x, gradient.dtype), *others
    return _gradients(ops.group_normalization_backward, wanted, *tensors, groups=groups, eps=eps)


@paired
def batch_norm(ctx: Context, x: Traced, scale: Optional, shift: Optional, *rest: Any) -> Any:
    """In training. Any running statistics follow the batch's among the results."""
    *running, _, momentum, eps = rest
    y, mean, variance = ops.batch_normalization(x, scale, shift, eps=eps, training=True)
    count = x.size // x.shape[1]
    gains = momentum, momentum * count / (count - 1) if count > 1 else float("nan")  # the running variance is unbiased
    updates = zip(running, (mean, variance), gains, strict=False)
    return y, mean, variance, *[cast(old, new.dtype) * (1 - momentum) + new * gain for old, new, gain in updates]


@paired
def batch_norm_backward(ctx: Context, gradient: Traced, x: Traced, scale: Optional, *rest: Any, eps: float) -> Any:
    _, _, mean, variance, *_, wanted = rest
    tensors = gradient, cast(x, gradient.dtype), mean, variance, scale
    return _gradients(ops.batch_normalization_backward, wanted, *tensors, eps=eps)


def _keeps_statistics(ctx: Context) -> bool:
    return any(user.args[1] != 0 and user.users for user in ctx.node.users)


def _unpaired(target: Any) -> Callable[..., Any]:
    def forward(ctx: Context, *args: Any) -> Any:
        y, mean, variance, *running = LOWERINGS[target](ctx, *args)
        return y, mean, None if variance is None else ops.eltwise(variance + args[-1], "rsqrt"), *running

    return forward


lowers(aten.native_layer_norm.default)(_unpaired(layer_norm))
lowers(aten.native_group_norm.default)(_unpaired(group_norm))


@lowers(aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)
def _batch_norm(ctx: Context, x: Traced, scale: Optional, shift: Optional, *rest: Any) -> Any:
    *running, is_training, momentum, eps = rest
    if is_training:
        return _unpaired(batch_norm)(ctx, x, scale, shift, *rest)
    require(running, "it has no statistics")
    return *_inference(ctx, x, scale, shift, *running, momentum, eps), *running


@lowers(aten._native_batch_norm_legit_no_training.default)
def _inference(ctx: Context, x: Traced, scale: Optional, shift: Optional, *rest: Any) -> Any:
    mean, variance, _, eps = rest
    y = ops.batch_normalization(x, scale, shift, mean=mean, variance=variance, eps=eps)
    return y, mean, ops.eltwise(cast(variance, "f64" if y.dtype.bits == 64 else "f32") + eps, "rsqrt")


@lowers(aten.native_batch_norm_backward.default)
def _frozen_backward(ctx: Context, gradient: Traced, x: Traced, scale: Optional, *rest: Any) -> Any:
    mean, variance, _, _, is_training, eps, wanted = rest
    require(not is_training, "its statistics are not those of a forward pass of ours")
    tensors = gradient, x, mean, variance, scale
    return _gradients(ops.batch_normalization_backward, wanted, *tensors, eps=eps, global_stats=True)
