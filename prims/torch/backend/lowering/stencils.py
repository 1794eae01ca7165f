"""Pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from prims import ops
from prims.dispatch.impl import require
from prims.graph.tensors import Traced
from prims.torch.backend.lowering.table import Context, aten, lowers, paired

MAX_POOLS = {
    aten.max_pool2d_with_indices.default: (2, aten.max_pool2d_with_indices_backward.default),
    aten.max_pool3d_with_indices.default: (3, aten.max_pool3d_with_indices_backward.default),
}


def _batched(x: Traced, rank: int) -> Traced:
    return x if x.ndim == rank + 2 else x[None]


def per_axis(values: int | Sequence[int], rank: int) -> list[int]:
    return [values] * rank if isinstance(values, int) else list(values) * (rank // len(values))


def _window(
    rank: int, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: Any = False
) -> Any:
    named = {"kernel": kernel, "stride": stride or kernel, "padding": padding, "dilation": dilation}
    return {name: per_axis(values, rank) for name, values in named.items()} | {"ceil_mode": bool(ceil_mode)}


def _max_pool(rank: int, ctx: Context, x: Traced, *window: Any) -> Any:
    require(not any(user.args[1] == 1 and user.users for user in ctx.node.users), "its indices are used")
    return ops.pooling(_batched(x, rank), "max", **_window(rank, *window)).reshape(ctx.shape), None


@paired
def max_pool(ctx: Context, rank: int, x: Traced, *window: Any) -> Any:
    """In place of ATen's s64 indices, it saves each maximum's tap, which takes a byte."""
    found = ops.pooling(_batched(x, rank), "max", **_window(rank, *window), training=True)
    return [each.reshape(ctx.shape) for each in found]


@paired
def max_pool_backward(ctx: Context, rank: int, gradient: Traced, taps: Traced, *window: Any) -> Any:
    shape, taps = (1, *ctx.shape)[-rank - 2 :], _batched(taps, rank)
    found = ops.pooling_backward(_batched(gradient, rank), shape, "max", **_window(rank, *window), workspace=taps)
    return found.reshape(ctx.shape)


def _average(
    rank: int,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> dict[str, Any]:
    require(divisor is None, "it has a divisor of its own")
    alg = "avg_include_padding" if counts_padding else "avg_exclude_padding"
    return {"alg": alg, **_window(rank, kernel, stride, padding, 1, ceil_mode)}


def _avg_pool(rank: int, ctx: Context, x: Traced, *window: Any) -> Any:
    require(x.dtype.is_float, "PyTorch truncates the mean of integers")
    return ops.pooling(_batched(x, rank), **_average(rank, *window)).reshape(ctx.shape)


def _avg_pool_backward(rank: int, ctx: Context, gradient: Traced, x: Traced, *window: Any) -> Any:
    shape = _batched(x, rank).shape
    return ops.pooling_backward(_batched(gradient, rank), shape, **_average(rank, *window)).reshape(ctx.shape)


def _even_window(before: Sequence[int], after: Sequence[int]) -> list[int]:
    require(not any(map(int.__mod__, before, after)), "its windows differ in size")
    return [size // count for size, count in zip(before, after, strict=True)]


def _adaptive(rank: int, ctx: Context, x: Traced, sizes: Sequence[int]) -> Any:
    return _avg_pool(rank, ctx, x, _even_window(x.shape[-rank:], ctx.shape[-rank:]))


def _adaptive_backward(rank: int, ctx: Context, gradient: Traced, x: Traced) -> Any:
    return _avg_pool_backward(rank, ctx, gradient, x, _even_window(x.shape[-rank:], gradient.shape[-rank:]))


def tap_count(rank: int, kernel: Any) -> int:
    return math.prod(per_axis(kernel, rank))


for _target, (_rank, _) in MAX_POOLS.items():
    lowers(_target)(functools.partial(_max_pool, _rank))
    for _name, _lowering in (
        ("avg_pool{}d", _avg_pool),
        ("avg_pool{}d_backward", _avg_pool_backward),
        ("_adaptive_avg_pool{}d", _adaptive),
        ("_adaptive_avg_pool{}d_backward", _adaptive_backward),
    ):
        lowers(getattr(aten, _name.format(_rank)).default)(functools.partial(_lowering, _rank))
