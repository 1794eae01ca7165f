"""Rebinding: a copy of a function in which the names of PyTorch's layers mean ours.

A `TorchFunctionMode` could redirect the same calls, but it would slow every other call of PyTorch too.
"""

import dis
import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from prims.errors import InvalidArguments
from prims.torch import convolutions, normalizations, recurrent
from prims.torch.attention import scaled_dot_product_attention
from prims.torch.inner_product import linear

Function = Callable[..., Any]

_DEPTH = 2  # of the helper functions that are followed
_GLOBAL_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")


class ConversionWarning(UserWarning):
    """Some layers run on PyTorch. From `convert`, `skipped` has the reason for each, by its name in the model."""

    skipped: dict[str, str]


def _or_else(ours: Function, theirs: Function) -> Function:
    """PyTorch takes more than we do, such as complex and nested tensors, and has its own words for bad input."""

    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except InvalidArguments as refusal:
            reason = str(refusal)
        result = theirs(*args, **kwargs)
        warnings.warn(f"this {ours.__name__} runs on PyTorch, since {reason}", ConversionWarning, stacklevel=2)
        return result

    return call


def _replaced(owner: Any, *functions: Function) -> dict[str, Function]:
    return {each.__name__: _or_else(each, getattr(owner, each.__name__)) for each in functions}


def _proxy(module: Any, **changes: Any) -> types.ModuleType:
    proxy = types.ModuleType(module.__name__)
    vars(proxy).update(changes, __getattr__=functools.partial(getattr, module))
    return proxy


LAYERS = _replaced(
    functional,
    *[getattr(convolutions, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)],
    *[getattr(normalizations, f"{kind}_norm") for kind in ("batch", "group", "layer", "rms")],
    linear,
    scaled_dot_product_attention,
)
_CELLS = _replaced(torch._VF, recurrent.gru, recurrent.lstm, recurrent.rnn_relu, recurrent.rnn_tanh)
_FUNCTIONAL = _proxy(functional, **LAYERS)
_NN = _proxy(torch.nn, functional=_FUNCTIONAL)
# A transformer's fast path is one operator of PyTorch's, which reads the layers' weights and never calls them.
_BACKENDS = _proxy(torch.backends, mha=_proxy(torch.backends.mha, get_fastpath_enabled=lambda: False))
_PROXIES = {
    id(torch): _proxy(torch, nn=_NN, backends=_BACKENDS),
    id(torch.nn): _NN,
    id(functional): _FUNCTIONAL,
    id(torch._VF): _proxy(torch._VF, **_CELLS),
}
_FUNCTIONS = {id(getattr(functional, name)): ours for name, ours in LAYERS.items()}
_ATTRIBUTES = {*LAYERS, *_CELLS, "multi_head_attention_forward", "get_fastpath_enabled"}


@functools.cache
def rebound(function: Any, depth: int = _DEPTH) -> Any:
    """The copy, or None if the function calls no such layer, or assigns a global, which only the copy would see."""
    if not isinstance(function, types.FunctionType) or (function.__module__ or "").startswith("prims."):
        return None
    scope, names = function.__globals__, {name for code in _codes(function.__code__) for name in code.co_names}
    changes = {name: found for name in names & scope.keys() if (found := _substitute(scope[name], names, depth))}
    cells = function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) and (copy := rebound(inner, depth)):  # a decorator's wrapper
        cells = tuple([types.CellType(copy) if cell == types.CellType(inner) else cell for cell in cells])
    if not changes and cells is (function.__closure__ or ()):
        return None
    if any(each.opname in _GLOBAL_WRITES for code in _codes(function.__code__) for each in dis.get_instructions(code)):
        return None
    copy = types.FunctionType(function.__code__, _overlay(scope, changes), None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _codes(code: types.CodeType) -> list[types.CodeType]:
    """With those of the functions in it."""
    return [code, *[inner for each in code.co_consts if isinstance(each, types.CodeType) for inner in _codes(each)]]


def _overlay(scope: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Globals whose other names are looked up in `scope` at each use. Imports read the dunders directly."""
    overlay = type("Globals", (dict,), {"__missing__": staticmethod(scope.__getitem__)})
    return overlay({name: value for name, value in scope.items() if name.startswith("__")} | changes)


def _substitute(value: Any, names: set[str], depth: int) -> Any:
    if id(value) in _PROXIES:
        called = names & _ATTRIBUTES - (set() if "_VF" in names else _CELLS.keys())
        is_reached = value not in (torch, torch.nn) or not names.isdisjoint(("functional", "mha"))
        return _PROXIES[id(value)] if called and is_reached else None
    if type(value) is getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None):
        interface = type(value)()
        interface["sdpa"] = rebound(value["sdpa"]) or value["sdpa"]
        return interface
    return _FUNCTIONS.get(id(value)) or (depth and isinstance(value, types.FunctionType) and rebound(value, depth - 1))


vars(_FUNCTIONAL)["multi_head_attention_forward"] = rebound(functional.multi_head_attention_forward)
