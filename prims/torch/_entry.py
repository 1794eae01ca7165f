"""`Entry`: takes a repeated call of `linear`, a convolution or a norm straight to its launch.

On small tensors the host's time is all that counts, and checking the arguments takes as long as launching. So the first
call with a signature is watched. If it came to one operator on the caller's own tensors, later ones skip to that.
"""

import marshal
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prims.dispatch.cache import primitive_cache
from prims.kinds.attr import Attr
from prims.kinds.frozen import exact_key
from prims.memory.libraries import PyTorch
from prims.torch._layer import LAYERS, LayerCall, PrimsLayer
from prims.torch._operator import PLAIN, Operator, is_watched, recording
from prims.torch._routine import Shortcut

_probe, _is_compiling = PyTorch.probe, torch.compiler.is_dynamo_compiling
_is_grad_enabled, _is_autocast_enabled = torch.is_grad_enabled, torch._C._is_any_autocast_enabled
_apply_layer = super(torch.autograd.Function, PrimsLayer).apply  # type: ignore[misc]
_ABSENT, _TYPES = (0, None), frozenset({*PLAIN, type(None)})


class _Known(NamedTuple):
    shortcut: Shortcut
    node: Callable[..., Any] | None  # applies the operator's autograd node, if a gradient is needed
    constants: tuple  # the operator's


class Entry:
    """Wraps `function(input, weight, bias, *constants)`. `attributes(input)` reads PyTorch's switches."""

    def __init__(self, function: Callable[..., Tensor], attributes: Callable[[Tensor], Attr]) -> None:
        self._function, self._attributes = function, attributes

    def call(self, x: Any, weight: Any, bias: Any, *constants: Any) -> Tensor:
        if _is_compiling() or type(x) not in PLAIN or type(weight) not in _TYPES or type(bias) not in _TYPES:
            return self._function(x, weight, bias, *constants)
        try:
            a, x_token = _probe(x)
            b, weight_token = _ABSENT if weight is None else _probe(weight)
            c, bias_token = _ABSENT if bias is None else _probe(bias)
            modes = _is_grad_enabled(), _is_autocast_enabled() and _autocast_modes(), id(self._attributes(x))
            key = self, x.is_meta, x_token, weight_token, bias_token, modes, constants and _exact(constants)
            known = primitive_cache.get(key)
        except (RuntimeError, TypeError):  # a tensor with no address, or a constant with no hash
            return self._function(x, weight, bias, *constants)
        if known is False or is_watched():
            return self._function(x, weight, bias, *constants)
        if known is None:
            return self._learn(key, (x, weight, bias), constants)

        if type(known) is torch.dtype:  # that autocast gives the input
            return self.call(x.to(known), weight, bias, *constants)
        if type(known) is LayerCall:
            return _apply_layer(x, weight, bias, known)
        shortcut, node, constants = known
        if node is None:
            return shortcut.run((None, x, weight, bias), (0, a, b, c))
        result = node(x, weight, bias, *constants, (shortcut, (0, a, b, c)))
        return result[0] if type(result) is tuple else result

    def _learn(self, key: tuple, tensors: tuple, constants: tuple) -> Tensor:
        with recording() as calls:
            result = self._function(*tensors, *constants)
        if len(calls) != 1 or not result.numel() or any(isinstance(each, Tensor) for each in calls[0][1][3:]):
            primitive_cache.put(key, False)
        elif known := _known(*calls[0], tensors, result):
            primitive_cache.put(key, known)
        else:
            primitive_cache.put(key, layer := _layer_call(*calls[0], tensors, result) or False)
            if layer and primitive_cache.get(key):  # it rounds less, and every call must give the same bits
                return self.call(*tensors, *constants)
        return result


def _known(operator: Operator, args: tuple, output: Any, tensors: Sequence[Any], result: Tensor) -> _Known | None:
    output = output[0] if isinstance(output, tuple) else output
    if output.requires_grad:
        is_direct = result is output and all(a is b for a, b in zip(args, tensors, strict=False))
        shortcut = operator.routine.shortcut_for(args) if is_direct else None
        return None if shortcut is None else _Known(shortcut, operator.apply_shortcut, args[3:])

    # Views of the arguments and of the result cost nothing here.
    pairs = [*zip(args, tensors, strict=False), (output, result)]
    if not all(a is b or (a is not None and b is not None and a.data_ptr() == b.data_ptr()) for a, b in pairs):
        return None
    if (shortcut := operator.inference.shortcut_for(args)) is None:
        return None
    layout = tuple(result.shape), result.stride(), result.dtype
    return _Known(shortcut._replace(layouts=[layout, *shortcut.layouts[1:]], output_count=1), None, ())


def _layer_call(operator: Operator, args: tuple, output: Any, tensors: Sequence[Any], result: Tensor) -> Any:
    """For training, where all that lay between the function and its operator were reshapes and autocast's casts."""
    (x, weight, bias), (src, weights, given) = tensors, args[:3]
    if operator not in LAYERS or not result.requires_grad or result.data_ptr() != output.data_ptr():
        return None
    if src.dtype != x.dtype:
        return src.dtype
    is_same = (weights.shape, weights.stride()) == (weight.shape, weight.stride()) and (bias is None) == (given is None)
    if not is_same or (bias is not None and (bias.shape, bias.dtype) != (given.shape, weight.dtype)):
        return None
    if src is x and result is output:
        return LayerCall(operator, args[3:], None)
    is_reshaped = src.data_ptr() == x.data_ptr() and all(each.is_contiguous() for each in (x, src, output, result))
    return LayerCall(operator, args[3:], (src.shape, output.shape, result.shape)) if is_reshaped else None


def _exact(constants: tuple) -> Any:
    """A key that tells True from 1. Marshalling plain values takes a fifth of the time that `exact_key` does."""
    try:
        return marshal.dumps(constants, 2)
    except ValueError:
        return exact_key(constants)


def _autocast_modes() -> tuple:
    return tuple([torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cuda", "cpu")])
