"""Pooling, resampling and lrn as PyTorch computes them."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from prims.dispatch.impl import require
from prims.harness.peers.torch.formula import (
    EAGER,
    Descs,
    Formula,
    Function,
    Prepare,
    Tensors,
    require_one_float_type,
    with_post_ops,
)
from prims.kinds.attr import Attr
from prims.memory import MemoryDesc

_IMAGES = ("src", "diff_dst", "indices")


def formulas(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require_one_float_type(op)
    has_one_output = op.kind != "pooling" or not op.is_forward or op.workspace is None
    require(has_one_output or not attr.post_ops, "a compiler would drop the workspace from a fused formula")
    if op.kind == "pooling":
        function, prepare = _pooling(op, descs[op.result])
    else:
        function, prepare = _resampling(op) if op.kind == "resampling" else _lrn(op), dict
    yield with_post_ops(Formula(EAGER, function, has_one_output, prepare), attr)


def _pooling(op: Any, result: MemoryDesc) -> tuple[Function, Prepare]:
    """PyTorch has no gradient function for one spatial axis, which it takes for two."""
    lows, ceil_mode, margins = _pooling_padding(op)
    require(op.alg == "max" or max(op.dilation) == 1, "PyTorch's average pooling has no dilation")
    extra, rank = len(op.kernel) == 1, max(2, len(op.kernel))
    window = ([1] * extra + [*op.kernel], [1] * extra + [*op.stride], [0] * extra + lows)
    if op.alg == "max":
        name, options = f"max_pool{rank}d_with_indices", ([1] * extra + [*op.dilation], ceil_mode)
    else:
        includes = op.alg == "avg_include_padding"
        divisor = math.prod(op.kernel) if includes and ceil_mode and not op.ceil_mode else None
        name, options = f"avg_pool{rank}d", (ceil_mode, includes, divisor)  # type: ignore[assignment]
    function = getattr(torch.ops.aten, name if op.is_forward else f"{name}_backward")
    if op.is_forward and op.alg == "max" and op.workspace is None:
        function = getattr(torch, f"max_pool{rank}d")

    fill = -math.inf if op.alg == "max" else 0

    def compute(t: Tensors) -> Any:
        t = {**t, "src": functional.pad(t["src"], margins, value=fill)} if margins else t
        images = {name: tensor.unsqueeze(2) if extra else tensor for name, tensor in t.items() if name in _IMAGES}
        if op.is_forward:
            values = function(images["src"], *window, *options)
            values = values if op.workspace is None else values[0]
        else:
            indices = [images["indices"]] if "indices" in images else []
            values = function(images["diff_dst"], images["src"], *window, *options, *indices)
        return values.squeeze(2) if extra else values

    def with_saved_tensors(t: Tensors) -> Tensors:
        """The gradient takes its shape and layout from src, which is not read."""
        saved = {"src": t["diff_dst"].new_empty_strided(result.dims, result.strides)}
        return {**t, **saved, **({} if op.workspace is None else {"indices": _indices(op, t["workspace"])})}

    return compute, dict if op.is_forward else with_saved_tensors


def _pooling_padding(op: Any) -> tuple[list[int], bool, list[int]]:
    """PyTorch's padding and `ceil_mode`, or where no such pair gives our windows, the argument of a `pad` before."""
    lows, sizes, counts = [low for low, _ in op.padding], op.src.dims[2:], op.dst.dims[2:]
    if all(low <= taps // 2 for low, taps in zip(lows, op.kernel, strict=True)):
        pool = getattr(torch, f"max_pool{len(sizes)}d")
        image = torch.empty(1, 1, *sizes, device="meta")
        for ceil_mode in (op.ceil_mode, not op.ceil_mode):
            with contextlib.suppress(RuntimeError):  # no window fits
                if pool(image, op.kernel, op.stride, lows, op.dilation, ceil_mode).shape[2:] == counts:
                    return lows, ceil_mode, []
    can_pad = op.is_forward and op.alg != "avg_exclude_padding" and not op.ceil_mode
    require(can_pad, "PyTorch pads both ends alike, by at most half of the window, not by {}", op.padding)
    return [0] * len(sizes), False, [amount for pair in reversed(op.padding) for amount in pair]


def _indices(op: Any, workspace: Any) -> Any:
    """PyTorch records a position in the image where we record a tap. -1 stands for one that does not exist."""
    taps = workspace.long()
    indices, exists = torch.zeros_like(taps), taps < math.prod(op.kernel)
    for axis, size in enumerate(op.src.dims[2:]):
        windows = torch.arange(op.dst.dims[2 + axis], device=taps.device).view(-1, *[1] * (len(op.kernel) - 1 - axis))
        tap = taps // math.prod(op.kernel[axis + 1 :]) % op.kernel[axis]
        positions = tap * op.dilation[axis] + windows * op.stride[axis] - op.padding[axis][0]
        indices.mul_(size).add_(positions)
        exists &= (positions >= 0) & (positions < size)
    return indices.masked_fill_(~exists, -1)


def _resampling(op: Any) -> Function:
    rank = len(op.sizes)
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    rules = {
        ("linear", "half_pixel"): (linear, f"upsample_{linear}", [False]),
        ("linear", "align_corners"): (linear, f"upsample_{linear}", [True]),
        ("nearest", "half_pixel"): ("nearest-exact", "_upsample_nearest_exact", []),
        ("nearest", "asymmetric"): ("nearest", "upsample_nearest", []),
    }
    require((op.alg, op.coordinates) in rules, "PyTorch has no {} with {} coordinates", op.alg, op.coordinates)
    mode, name, options = rules[op.alg, op.coordinates]
    if op.is_forward:
        return lambda t: functional.interpolate(t["src"], op.sizes, None, mode, *options)
    function, sizes, dims = getattr(torch.ops.aten, f"{name}{rank}d_backward"), op.sizes, op.src.dims
    return lambda t: function(t["diff_dst"], sizes, dims, *options)


def _lrn(op: Any) -> Function:
    """The gradient is written out, since autograd would need the tensors that its forward pass had saved."""
    require(op.src.ndim > 2, "PyTorch's lrn needs a spatial axis")
    size, radius, coefficient, beta, k = op.local_size, op.radius, op.coefficient, op.beta, op.k
    if op.is_forward and op.alg == "across_channels" and size % 2:
        normalize = functools.partial(functional.local_response_norm, size=size, alpha=op.alpha, beta=beta, k=k)
        return lambda t: normalize(t["src"])
    axes, is_forward = list(op.axes), op.is_forward

    def window_sums(values: Any) -> Any:
        for axis in axes:
            padded = functional.pad(values, [0, 0] * (values.ndim - 1 - axis) + [radius, radius])
            values = padded.unfold(axis, 2 * radius + 1, 1).sum(-1)
        return values

    def compute(t: Tensors) -> Any:
        x = t["src"]
        base = k + coefficient * window_sums(x * x)
        if is_forward:
            return x * base**-beta
        direct = t["diff_dst"] * base**-beta
        return direct - 2 * coefficient * beta * x * window_sums(direct * x / base)

    return compute
