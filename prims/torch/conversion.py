"""`convert`, which moves a model's layers onto prims."""

import functools
import importlib
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from prims.errors import InvalidArguments
from prims.torch import modules
from prims.torch._tensors import FLOATS
from prims.torch.rebinding import ConversionWarning, rebound

_LAYERS: tuple[type[nn.Module], ...] = tuple(modules.REPLACEMENTS)
_LAYER_NAME = re.compile(r"(Norm(\dd)?|Cell|Bilinear)$")  # of the classes that one would expect to be converted


def convert(model: nn.Module) -> nn.Module:
    """Makes the convolutions, linear layers, norms, attention and RNNs of `model` run on prims, and returns it.

    Only classes change, so parameters, hooks, `state_dict` keys and an existing optimizer all stay valid. One
    `ConversionWarning` names the layers that cannot be served, and these are left as they are.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArguments(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    skipped: dict[str, str] = {}
    covered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in covered or isinstance(module, modules.Marked):
            continue
        if reason := _obstacle(module):
            skipped[name] = reason
            covered.update(module.modules() if issubclass(type(module), (*_LAYERS, torch.jit.ScriptModule)) else ())
        elif converted := _converted(module.__class__):
            module.__class__ = converted
            if (kernel := _other_attention(module)) is not None:
                skipped[name] = f'its attention is "{kernel}": load the model with attn_implementation="sdpa"'
    if skipped:
        lines = "".join(f"\n  {name or 'the model'}: {reason}" for name, reason in skipped.items())
        warning = ConversionWarning(f"these modules stay on PyTorch's kernels:{lines}")
        warning.skipped = skipped
        warnings.warn(warning, stacklevel=2)
    return model


@functools.cache
def _converted(cls: Any) -> type | None:
    """The class to give its instances, if any of its methods calls a layer that we have."""
    if cls in modules.REPLACEMENTS:
        return modules.REPLACEMENTS[cls]
    if issubclass(cls, _LAYERS) and _is_plain_subclass(cls):
        layer = next(modules.REPLACEMENTS[each] for each in cls.__mro__ if each in modules.REPLACEMENTS)
        methods = {name: getattr(layer, name) for name in ("forward", "_conv_forward") if hasattr(layer, name)}
    elif forward := _known_forward(cls):
        methods = {"forward": forward}
    else:
        members = {
            name: each for base in cls.__mro__[::-1] if base is not nn.Module for name, each in vars(base).items()
        }
        functions = {name: each for name, each in members.items() if callable(each) and not name.startswith("__")}
        methods = {name: copy for name, each in functions.items() if (copy := rebound(each))}
    if not methods:
        return None
    converted: Any = modules.derived(cls, methods)
    converted.__reduce_ex__ = lambda self, protocol: (_restore, (cls,), self.__getstate__())
    return converted


def _restore(cls: type) -> Any:
    """Pickle cannot find a derived class by its name."""
    return object.__new__(_converted(cls) or cls)


def _is_plain_subclass(cls: type) -> bool:
    """It computes as its base does, as the output projection of `MultiheadAttention` does."""
    own = [each for each in cls.__mro__ if issubclass(each, _LAYERS) and each not in _LAYERS]
    return not any(name in vars(each) for each in own for name in ("forward", "_conv_forward"))


def _known_forward(cls: Any) -> Callable[..., Any] | None:
    """For the layers that transformers spells out. Many of its models have their own copy of Llama's norm."""
    if "transformers" not in sys.modules:
        return None
    if cls is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        return modules.projection
    if cls.__name__.endswith("RMSNorm") and hasattr(cls.forward, "__code__"):
        llama = importlib.import_module("transformers.models.llama.modeling_llama").LlamaRMSNorm
        a, b = cls.forward.__code__, llama.forward.__code__
        return (
            modules.llama_norm if (a.co_code, a.co_names, a.co_consts) == (b.co_code, b.co_names, b.co_consts) else None
        )
    return None


def _other_attention(module: nn.Module) -> str | None:
    """The kernel of a layer that takes it from transformers' attention interface, unless that is the one we replace."""
    kernel = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
    return kernel if kernel != "sdpa" and "Attention" in type(module).__name__ else None


def _obstacle(module: nn.Module) -> str | None:
    """Why a module cannot be converted, if it is of a kind that one would expect to be."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled to TorchScript: convert the original"
    if isinstance(module, torch.fx.GraphModule):  # it rewrites its own class, which therefore can have no subclass
        return "FX generates its forward method, so only its submodules are converted"
    is_leaf = next(module.children(), None) is None
    is_layer = isinstance(module, _LAYERS) or (is_leaf and _LAYER_NAME.search(type(module).__name__))
    if not is_layer and not _converted(module.__class__):
        return None
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    if nn.utils.parametrize.is_parametrized(module):
        return "it is parametrized: convert it first, then add the parametrization"
    if not _converted(module.__class__):
        what = "a subclass that" if isinstance(module, _LAYERS) else "a layer that"
        return f"{type(module).__name__} is {what} calls none of the functions that we have"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) not in (nn.Parameter, torch.Tensor) or parameter.layout != torch.strided:
            return f"its {name} is a {type(parameter).__name__} of layout {parameter.layout}, not a plain dense tensor"
        if parameter.dtype not in FLOATS:
            return f"its {name} is {parameter.dtype}, not float16, bfloat16, float32 or float64"
        if parameter.device.type not in ("cpu", "cuda", "meta"):
            return f"its {name} is on {parameter.device}, where prims has no engine"
    return None
