"""The nodes that depend on no input of the graph, such as positions and causal masks. PyTorch evaluates them once."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from prims.ops._call import tracing
from prims.torch.backend.layouts import SYMBOLIC, Layout, Sizes, UnknownSize, is_strided, tensors_of

aten = torch.ops.aten

_ZEROS = (
    *(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default),
    *(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, aten.empty_permuted.default),
    *(aten.empty_strided.default, aten.new_empty_strided.default),
)
FILLS: dict[Any, Callable[[tuple], Any]] = {
    **dict.fromkeys(_ZEROS, lambda args: 0),
    **dict.fromkeys((aten.ones.default, aten.ones_like.default, aten.new_ones.default), lambda args: 1),
    **dict.fromkeys((aten.full.default, aten.full_like.default, aten.fill.Scalar), operator.itemgetter(1)),
    aten.new_full.default: operator.itemgetter(2),
    aten.scalar_tensor.default: operator.itemgetter(0),
}
"""The operators whose elements all have one value, and where to find it. A tensor argument lends only its shape."""


def is_random(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def is_pure(node: Node) -> bool:
    """An operator of ATen's own whose results are a function of its arguments, and which does nothing else."""
    if not isinstance(target := node.target, torch._ops.OpOverload):
        return target is operator.getitem
    return target.namespace in ("aten", "prims") and not is_random(node) and not target._schema.is_mutable


def full(layout: Layout, value: Any) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device).fill_(value)


class Constants:
    """A size counts as a constant wherever `sizes` knows it."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self._known, self._values = sizes, set[Node](), dict[Node, Any]()

    def visit(self, node: Node) -> bool:
        """Whether it is a constant. The nodes that it reads must have been visited."""
        value = node.meta.get("val")
        try:
            if isinstance(value, (*SYMBOLIC, int, float)):
                self._values[node] = self._sizes.number(value)
            elif not self._is_constant_tensor(node):
                return False
        except UnknownSize:
            return False
        self._known.add(node)
        return True

    def __contains__(self, node: object) -> bool:
        return node in self._known

    def fill(self, node: Node) -> tuple[Layout, Any]:
        """The layout and the value of a node of `FILLS`."""
        return self._sizes.layout(node.meta["val"]), map_arg(FILLS[node.target](node.args), self.value)

    def value(self, node: Node) -> Any:
        if node not in self._values:
            if node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(node.graph.owning_module)
            elif node.target in FILLS:
                self._values[node] = full(*self.fill(node))
            else:
                args, kwargs = map_arg((node.args, node.kwargs), self.value)
                outer, tracing.tracer = tracing.tracer, None  # or an operator of ours would be traced, and not run
                try:
                    self._values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
                finally:
                    tracing.tracer = outer
        return self._values[node]

    def _is_constant_tensor(self, node: Node) -> bool:
        fakes = tensors_of(node)
        if not fakes or not all(map(is_strided, fakes)):
            return False
        for fake in fakes:
            self._sizes.layout(fake)
        if node.target in FILLS:
            return not isinstance(value := FILLS[node.target](node.args), Node) or value in self
        return (node.op == "get_attr" or is_pure(node)) and self._known.issuperset(node.all_input_nodes)
