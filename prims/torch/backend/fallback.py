"""An operator that we lack, as a foreign node of a graph. PyTorch runs it, and a replay includes it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from prims.dispatch.plan import Call
from prims.graph import Foreign
from prims.graph.tensors import Traced
from prims.kinds.frozen import Frozen
from prims.memory import HOST, Memory, MemoryDesc
from prims.memory.libraries import library_of
from prims.ops._call import Descs, call
from prims.torch._operator import OPERATORS
from prims.torch.backend.constants import is_pure
from prims.torch.backend.layouts import Layout, tensors_of

aten = torch.ops.aten

# A capture allows no wait for the GPU. Tags do not say which operators wait, so only those known not to are taken.
_CAPTURED_TAGS = {torch.Tag.core, torch.Tag.pointwise}
_CAPTURED = {
    *(aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.sort, aten.searchsorted, aten.bucketize),
    *(aten.nll_loss_forward, aten.nll_loss_backward, aten.grid_sampler_2d_backward, aten.adaptive_max_pool2d),
    *(aten._unsafe_index, aten._unsafe_index_put, aten._adaptive_avg_pool2d_backward, aten.softplus_backward),
}
_MASKABLE = {aten.index, aten._unsafe_index, aten.index_put, aten._unsafe_index_put}
_READS_SIZES_OR_STRIDES = {aten.nonzero, aten._local_scalar_dense, aten.as_strided, aten.masked_scatter, aten.resize_}


def can_capture(node: Node) -> bool:
    if not is_pure(node) or not isinstance(target := node.target, torch._ops.OpOverload):
        return False
    if (
        target.is_view
        or target.overloadpacket in _READS_SIZES_OR_STRIDES
        or torch.are_deterministic_algorithms_enabled()
    ):
        return False
    if target.overloadpacket in _MASKABLE:
        indices = [fake for each in node.args[1] if each for fake in tensors_of(each)]  # type: ignore[union-attr]
        return not any(fake.dtype in (torch.bool, torch.uint8) for fake in indices)
    return target in OPERATORS or target.overloadpacket in _CAPTURED or not _CAPTURED_TAGS.isdisjoint(target.tags)


class _Source(NamedTuple):
    """Stands for a tensor among an operator's arguments."""

    name: str


class _Operator(Frozen):
    """An operator with its arguments, as the function of a `Call`."""

    target: Any
    args: tuple
    kwargs: tuple[tuple[str, Any], ...]

    def __init__(self, target: Any, args: tuple, kwargs: tuple[tuple[str, Any], ...]) -> None:
        self._set(target=target, args=args, kwargs=kwargs)

    def __call__(self, memories: Mapping[str, Memory], stream: int) -> None:
        def filled(value: Any) -> Any:
            if isinstance(value, _Source):
                return tensors[value.name]
            return [*map(filled, value)] if isinstance(value, list | tuple) else value

        tensors = {name: _tensor(memory) for name, memory in memories.items()}
        library: Any = library_of(tensors["src0"])
        with library.on_stream(memories["src0"].device, stream), torch._C._DisableAutocast(), torch.no_grad():
            results = self.target(*filled(self.args), **{name: filled(value) for name, value in self.kwargs})
            for position, result in enumerate(results if isinstance(results, list | tuple) else [results]):
                if f"dst{position}" in tensors:
                    tensors[f"dst{position}"].copy_(result)


def on_pytorch(target: Any, args: tuple, kwargs: Mapping[str, Any], results: Sequence[Layout | None]) -> list:
    """Traces the call. A result that is None or empty stays None."""
    sources: dict[str, Traced] = {}

    def hidden(value: Any) -> Any:
        if not isinstance(value, Traced):
            return value
        sources[name := f"src{len(sources)}"] = value
        return _Source(name)

    args, kwargs = map_aggregate((args, kwargs), hidden)
    step = Call(_Operator(target, args, tuple(kwargs.items())), _private_pool)
    outputs = {f"dst{i}": each.desc.like() for i, each in enumerate(results) if each and 0 not in each.shape}
    found = call(_describe, (None, target.overloadpacket.__name__, step, [*outputs.items()]), dict(sources))
    named = dict(zip(outputs, found if len(outputs) > 1 else [found], strict=True))
    return [named.get(f"dst{position}") for position in range(len(results))]


def _describe(descs: Descs, dtype: None, name: str, step: Call, outputs: Sequence[tuple[str, MemoryDesc]]) -> Foreign:
    return Foreign(name, step, [*descs.items(), *outputs])


def _tensor(memory: Memory) -> torch.Tensor:
    desc, raw = memory.desc, memory.raw()
    elements = torch.as_tensor(raw, device="cpu" if memory.device == HOST else memory.device)
    return elements.view(getattr(torch, desc.dtype.long_name)).as_strided(desc.dims, desc.strides)


def _private_pool() -> Callable[[], AbstractContextManager]:
    """Memory that a captured operator allocates is written at each replay, so nothing else may get it."""
    return functools.partial(torch.cuda.use_mem_pool, torch.cuda.MemPool())
