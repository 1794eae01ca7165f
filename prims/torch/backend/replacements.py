"""Rewrites of Dynamo's graph, for the functions that AOTAutograd could decompose before we see them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional

from prims.torch._tensors import FLOATS
from prims.torch.attention import scaled_dot_product_attention
from prims.torch.backend.interpolation import interpolation_for
from prims.torch.backend.layouts import is_strided

Replacement = tuple[Callable[..., Tensor], Sequence[Any], dict[str, Any]]


def keep_whole(module: fx.GraphModule) -> None:
    """Edits the graph in place, and those of its checkpoints."""
    finders = {functional.interpolate: interpolation_for, functional.scaled_dot_product_attention: _attention_for}
    for each in [each for each in module.modules() if isinstance(each, fx.GraphModule)]:
        for target, find in finders.items():
            for node in each.graph.find_nodes(op="call_function", target=target):
                if _is_plain(node) and (found := find(node)):
                    function, args, kwargs = found
                    node.target = _giving(node.meta["example_value"], function)
                    node.args, node.kwargs = tuple(args), kwargs
        each.recompile()


def _is_plain(node: fx.Node) -> bool:
    values = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not all(type(x) is FakeTensor and is_strided(x) and x.device.type in ("cpu", "cuda") for x in tensors):
        return False
    return isinstance(values[0], Tensor) and values[0].dtype in FLOATS and not free_unbacked_symbols(tensors)


def _attention_for(node: fx.Node) -> Replacement | None:
    """PyTorch spells attention out, in f32, wherever none of its own kernels would take the strides or the mask."""
    return scaled_dot_product_attention, node.args, dict(node.kwargs)


def _giving(traced: Tensor, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Its result has the axis order that later views were traced for, and is a copy if the model writes it."""
    order, is_written = traced.dim_order(), traced.requires_grad and traced._version > 0

    def replacement(*args: Any, **kwargs: Any) -> Tensor:
        result = function(*args, **kwargs).permute(order).contiguous().permute([*map(order.index, range(len(order)))])
        return result.clone() if is_written else result

    return replacement
