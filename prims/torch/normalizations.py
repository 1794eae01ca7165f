"""`batch_norm`, `group_norm`, `layer_norm` and `rms_norm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prims.errors import InvalidArguments
from prims.torch._entry import Entry
from prims.torch._normalization import Normalization, check_parameters, check_per_channel
from prims.torch._tensors import (
    FLOATS,
    attributes,
    autocast_dtype,
    check_floats,
    is_channels_last,
    is_integer,
    sum_dtype,
)

_forward = Normalization("normalization", "layer").forward
_rms = Normalization("rms_norm", "layer", rms=True).forward
_batch = Normalization("batch_norm", "batch").forward
_frozen_batch = Normalization("frozen_batch_norm", "batch", global_stats=True).forward


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    return _layer_entry(input, weight, bias, normalized_shape, eps)


def _layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, normalized_shape: Any, eps: float) -> Tensor:
    return _by_rows(_forward, input, weight, bias, normalized_shape, eps)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`."""
    return _rms_entry(input, weight, None, normalized_shape, eps)


def _rms_norm(input: Tensor, weight: Tensor | None, _: None, normalized_shape: Any, eps: float | None) -> Tensor:
    check_floats(1, input=input)
    return _by_rows(
        _rms, input, weight, None, normalized_shape, torch.finfo(sum_dtype(input)).eps if eps is None else eps
    )


def _by_rows(forward: Any, input: Tensor, weight: Any, bias: Any, normalized_shape: Any, eps: float) -> Tensor:
    check_floats(1, input=input)
    if not isinstance(normalized_shape, (tuple, list, torch.Size)):
        raise InvalidArguments(f"normalized_shape must be a sequence of sizes, not {normalized_shape!r}")
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise InvalidArguments(f"normalized_shape {shape} must be the last dims of input {tuple(input.shape)}")
    dtype = _result_dtype(input, weight, bias, shape)
    dtype = dtype if forward is _forward else input.dtype
    if len(shape) == 1:
        return forward(input.contiguous(), weight, bias, None, eps, dtype, False)[0]
    scale, shift = [None if parameter is None else parameter.flatten() for parameter in (weight, bias)]
    return forward(input.contiguous().flatten(-len(shape)), scale, shift, None, eps, dtype, False)[0].view_as(input)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`torch.nn.functional.group_norm`. A channels-last input gives a channels-last result."""
    return _group_entry(input, weight, bias, num_groups, eps)


def _group_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, num_groups: int, eps: float) -> Tensor:
    check_floats(1, input=input)
    if input.ndim < 2:
        raise InvalidArguments(f"input has shape {tuple(input.shape)}, but needs a batch and a channel dim")
    if not is_integer(num_groups) or num_groups < 1 or input.shape[1] % num_groups:
        raise InvalidArguments(f"num_groups is {num_groups!r}, but must divide the channels of {tuple(input.shape)}")
    dtype = _result_dtype(input, weight, bias, (input.shape[1],))
    return _forward(input, weight, bias, num_groups, eps, dtype, is_channels_last(input))[0]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`. A channels-last input gives a channels-last result."""
    check_floats(1, input=input)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise InvalidArguments("give both running_mean and running_var, or in training neither")
    if not training:
        return _frozen_batch(input, weight, bias, running_mean, running_var, eps, is_channels_last(input))

    check_per_channel(input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    if (count := input.numel() // max(input.shape[1], 1)) == 1:
        raise InvalidArguments(
            f"training needs more than one value for each channel, but input is {tuple(input.shape)}"
        )
    dst, mean, variance = _batch(input, weight, bias, None, eps, input.dtype, is_channels_last(input))
    if running_mean is not None and running_var is not None and count:
        running_mean.lerp_(mean if mean.dtype is running_mean.dtype else mean.to(running_mean.dtype), momentum)
        running_var.mul_(1 - momentum).add_(variance, alpha=momentum * count / (count - 1))
    return dst


_layer_entry, _group_entry, _rms_entry = (
    Entry(each, attributes).call for each in (_layer_norm, _group_norm, _rms_norm)
)


def _result_dtype(input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: tuple[int, ...]) -> torch.dtype:
    """Checks the parameters, too. On a GPU autocast asks for f32, which the kernel writes with no cast before it."""
    widens = input.is_cuda and input.dtype != torch.float64 and autocast_dtype(input) is not None
    allowed = FLOATS[:3] if widens else (input.dtype, sum_dtype(input))
    check_parameters(input, shape, allowed, weight=weight, bias=bias)
    return torch.float32 if widens else input.dtype
