"""`ProgramWriter`: the generated function that calls the segments, and the operators that PyTorch runs between them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from prims.torch.backend.constants import FILLS, Constants, full
from prims.torch.backend.edits import base_of
from prims.torch.backend.layouts import Layout, Sizes, tensors_of, unexpanded

aten = torch.ops.aten


class ProgramWriter:
    """It copies a node of the ATen graph only when something needs it, so views and constants cost nothing unless used.

    The function empties its list of arguments, and FX drops each value after its last use. So a backward pass frees
    what was saved for it, segment by segment.
    """

    def __init__(self, module: fx.GraphModule, args: Sequence[Any], sizes: Sizes, constants: Constants) -> None:
        self._module, self._sizes, self._constants, self._graph = module, sizes, constants, fx.Graph()
        self.layouts: dict[fx.Node, Layout] = {}  # of arguments and of segments' results, which may not be those traced
        self._values: dict[fx.Node, Any] = {}
        given = self._graph.placeholder("args")
        for position, (node, arg) in enumerate(zip(module.graph.find_nodes(op="placeholder"), args, strict=True)):
            if node.users:
                self._values[node] = self._graph.call_function(operator.getitem, (given, position))
            if isinstance(arg, Tensor) and arg.layout == torch.strided and not arg.is_nested:
                self.layouts[node] = Layout.of(arg)
        self._graph.call_method("clear", (given,))

    def finish(self, results: Sequence[Any]) -> fx.GraphModule:
        self._graph.output([*fx.node.map_arg(results, self.value)])
        return fx.GraphModule(self._module, self._graph)

    def value(self, node: fx.Node) -> Any:
        if node in self._constants and not tensors_of(node):
            return self._constants.value(node)
        if node.target == aten.copy_.default:  # the write has been made, and must not be again
            return self.value(node.all_input_nodes[0])
        if node not in self._values:
            is_fill = node.target in FILLS and node in self._constants
            self._values[node] = self.full(*self._constants.fill(node)) if is_fill else self._copy(node, {})
        return self._values[node]

    def operand(self, node: fx.Node, device: torch.device) -> tuple[fx.Node, Layout]:
        """For a segment, whose kernels rely on its layout. An operator's strides need not be the traced ones."""
        if (layout := self.layouts.get(node)) and layout.device == device:
            return self.value(node), layout
        layout = self._sizes.layout(node.meta["val"])._replace(device=device)
        return self.call("laid_out", _laying_out(layout), self.value(node)), layout

    def add(self, node: fx.Node, blanks: Sequence[fx.Node] = ()) -> None:
        """Runs it at this point. It needs only the shapes of `blanks`."""
        self._values[node] = self._copy(node, {each: self.blank(each) for each in blanks})

    def add_segment(self, run: Callable[..., Any], operands: Sequence[fx.Node], results: dict[fx.Node, Layout]) -> None:
        called = self.call("replay", run, *operands)
        for position, node in enumerate(results):
            self._values[node] = self._graph.call_function(operator.getitem, (called, position))
        self.layouts |= results

    def add_blank(self, node: fx.Node) -> None:
        """For a result that is empty or None."""
        self._values[node] = self.blank(node) if tensors_of(node) else None

    def blank(self, node: fx.Node) -> fx.Node:
        return self.full(self._sizes.layout(node.meta["val"]), 0)

    def full(self, layout: Layout, value: Any) -> fx.Node:
        return self.call("full", lambda: full(layout, value))

    def call(self, name: str, function: Callable[..., Any], *args: Any) -> fx.Node:
        def named(*values: Any) -> Any:  # FX's code refers to a target by its name
            return function(*values)

        named.__name__ = named.__qualname__ = name
        return self._graph.call_function(named, args)

    def _copy(self, node: fx.Node, replaced: dict[fx.Node, Any]) -> fx.Node:
        """What relies on the traced strides is given them, or made not to."""
        if node.target in (aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default):
            replaced = replaced | self._as_traced(node.all_input_nodes[0])
        operands = {each: replaced.get(each) or self.value(each) for each in node.all_input_nodes}
        copy = self._graph.node_copy(node, operands.__getitem__)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            copy.target = aten.reshape.default
        return copy

    def _as_traced(self, node: fx.Node) -> dict[fx.Node, fx.Node]:
        if (base := base_of(node)) not in self.layouts:
            return {}
        if (traced := self._sizes.layout(base.meta["val"])).matches(self.layouts[base]):
            return {}
        whole, view = self.call("laid_out", _laying_out(traced), self.value(base)), self._sizes.layout(node.meta["val"])
        return {
            node: self._graph.call_method("as_strided", (whole, view.shape, view.strides, view.offset - traced.offset))
        }


def _laying_out(layout: Layout) -> Callable[[Tensor], Tensor]:
    strides, device, dtype = layout.strides, layout.device, layout.dtype

    def lay_out(tensor: Tensor) -> Tensor:
        if (tensor.stride(), tensor.device, tensor.dtype) == (strides, device, dtype) or layout.matches(
            Layout.of(tensor)
        ):
            return tensor
        result, part = (
            torch.empty_strided(layout.shape, strides, dtype=dtype, device=device),
            unexpanded(strides),
        )
        result[part].copy_(tensor[part], non_blocking=device.type != "cpu")
        return result

    return lay_out
