"""The operators of `prims.torch`, as a converted model has them. Each is inlined: its own calls are traced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from prims.dispatch.impl import require
from prims.graph.tensors import Traced
from prims.ops._call import tracing
from prims.torch._operator import OPERATORS
from prims.torch.backend.layouts import Layout, tensors_of
from prims.torch.backend.lowering.table import Context, blank
from prims.torch.backend.lowering.views import restrided


class _ViewsOnly(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        require(function.is_view, "it calls {}", function)
        return function(*args, **kwargs or {})


class _StandIns:
    """Meta tensors, which the operator can take views of. The tracer gets the same views of the traced ones."""

    def __init__(self, lift: Callable[[str, Any], Traced]) -> None:
        self._lift, self._known = lift, dict[int, tuple[Traced, Layout]]()

    def make(self, x: Any) -> Any:
        if not isinstance(x, Traced):
            return x
        layout = Layout(x.shape, x.desc.strides, getattr(torch, x.dtype.long_name), torch.device("meta"))
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
        self._known[tensor.untyped_storage()._cdata] = x, layout
        return tensor

    def lift(self, name: str, value: Any) -> Traced:
        if not isinstance(value, Tensor):
            return self._lift(name, value)
        x, layout = self._known[value.untyped_storage()._cdata]
        require(value.dtype == layout.dtype, "it reinterprets a tensor")
        return restrided(x, layout, value.shape, value.stride(), value.storage_offset())


def inline(ctx: Context, *args: Any) -> Any:
    routine, tracer = OPERATORS[ctx.node.target].routine, tracing.tracer
    results = [blank(ctx.sizes.layout(fake).desc) for fake in tensors_of(ctx.node)]
    is_single, attr = (
        isinstance(ctx.node.meta["val"], Tensor),
        routine.attributes(tensors_of(ctx.node.all_input_nodes[0])[0]),
    )
    stand_ins = _StandIns(tracer.lift)
    outputs, arguments = map_aggregate((results, args), stand_ins.make)
    arguments = [tuple(each) if isinstance(each, list) else each for each in arguments]
    tracer.lift = stand_ins.lift
    try:
        with _ViewsOnly():
            routine.compute(outputs[0] if is_single else tuple(outputs), *arguments, attr=attr)
    finally:
        del tracer.lift
    require(all(each.storage.is_written or not each.size for each in results), "it leaves a result unwritten")
    return results[0] if is_single else results
