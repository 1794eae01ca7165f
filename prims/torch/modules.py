"""The classes that `convert` gives to modules. Each differs from its base in the function that it calls, only."""

# mypy: allow-subclassing-any

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prims.torch.rebinding import LAYERS

linear, group_norm, layer_norm, rms_norm = [LAYERS[name] for name in ("linear", "group_norm", "layer_norm", "rms_norm")]


class Marked:
    def _get_name(self) -> str:
        """What `print(model)` shows."""
        return f"prims.{type(self).__name__}"


class _Convolution(Marked):
    _function: Callable[..., Tensor]

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return self._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _TransposedConvolution(Marked):
    _function: Callable[..., Tensor]

    def forward(self: Any, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        stride, padding, taps, dilation = self.stride, self.padding, self.kernel_size, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, taps, len(taps), dilation)
        return self._function(input, self.weight, self.bias, stride, padding, extra, self.groups, dilation)


class Conv1d(_Convolution, nn.Conv1d):
    _function = staticmethod(LAYERS["conv1d"])


class Conv2d(_Convolution, nn.Conv2d):
    _function = staticmethod(LAYERS["conv2d"])


class Conv3d(_Convolution, nn.Conv3d):
    _function = staticmethod(LAYERS["conv3d"])


class ConvTranspose1d(_TransposedConvolution, nn.ConvTranspose1d):
    _function = staticmethod(LAYERS["conv_transpose1d"])


class ConvTranspose2d(_TransposedConvolution, nn.ConvTranspose2d):
    _function = staticmethod(LAYERS["conv_transpose2d"])


class ConvTranspose3d(_TransposedConvolution, nn.ConvTranspose3d):
    _function = staticmethod(LAYERS["conv_transpose3d"])


class Linear(Marked, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class LayerNorm(Marked, nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(Marked, nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def projection(self: Any, x: Tensor) -> Tensor:
    """The `forward` of transformers' `Conv1D`, which is a linear layer with transposed weights."""
    return linear(x, self.weight.T, self.bias)


def llama_norm(self: Any, hidden_states: Tensor) -> Tensor:
    """That of `LlamaRMSNorm`, but it does not round before the weight."""
    if hidden_states.dtype != self.weight.dtype:
        return rms_norm(hidden_states, self.weight.shape, None, self.variance_epsilon) * self.weight
    return rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


def derived(base: type, methods: Mapping[str, Callable[..., Any]]) -> type:
    """A subclass with these methods. Dynamo traces the original ones, whose globals it can guard."""

    def guarded(ours: Any, theirs: Any) -> Any:
        @functools.wraps(theirs)
        def method(*args: Any, **kwargs: Any) -> Any:
            return (theirs if torch.compiler.is_dynamo_compiling() else ours)(*args, **kwargs)

        return method

    members = {name: guarded(method, getattr(base, name)) for name, method in methods.items()}
    return type(base)(base.__name__, (Marked, base), {**members, "__module__": base.__module__})


REPLACEMENTS: dict[type, type] = {
    getattr(nn, cls.__name__): cls
    for cls in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Linear, LayerNorm, GroupNorm)
}
