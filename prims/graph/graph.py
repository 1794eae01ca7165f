"""`Graph`: operations on one another's results, as one more operation."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy

from prims.errors import InvalidArguments
from prims.graph.nodes import Node, Value
from prims.graph.views import at_origin
from prims.kinds.attr import Attr
from prims.kinds.operation import Argument, Operation, given_or, tensor
from prims.memory import MemoryDesc, dtypes
from prims.memory.derived import derived

MAX_NODES = 100_000
KEYWORDS = ("self", "stream", "scratchpad", "srcs")  # of `execute`


class Graph(Operation):
    """Nodes, each of which reads only `inputs` and the outputs of the nodes before it.

    The keys of `inputs` and `outputs` are the arguments of `execute`. A name in both is updated in place. An argument
    has its value's layout, unless `descs` gives another. Graphs are equal if they compute the same in the same steps.
    """

    kind = "graph"
    DTYPES = dtypes.ALL
    ARGUMENTS = {"forward_inference": ()}  # noqa: RUF012 (the base class declares it a ClassVar)

    inputs: Mapping[str, Value]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Value]
    descs: Mapping[str, MemoryDesc]

    def __init__(
        self,
        inputs: Mapping[str, Value],
        nodes: Iterable[Node],
        outputs: Mapping[str, Value],
        descs: Mapping[str, MemoryDesc] | None = None,
        *,
        prop: str = "forward_inference",
    ) -> None:
        if not outputs:
            raise InvalidArguments("the graph has no output: return a tensor, or update an argument through out=")
        if taken := [name for name in (*inputs, *outputs) if name in KEYWORDS or not name.isidentifier()]:
            raise InvalidArguments(f"a graph's argument is a keyword of execute, so it cannot be named {taken[0]!r}")
        own = {name: value.desc.like() for name, value in outputs.items()} | {n: v.desc for n, v in inputs.items()}
        layouts = {name: at_origin(given_or(name, (descs or {}).get(name), own[name])) for name in (*inputs, *outputs)}
        for name, value in (*inputs.items(), *outputs.items()):
            if (value.dims, value.dtype) != (layouts[name].dims, layouts[name].dtype):
                raise InvalidArguments(f"{name} is {layouts[name]}, but the graph was traced for {value.desc}")
        self._set(prop=self._prop(prop), inputs=dict(inputs), nodes=tuple(nodes), outputs=dict(outputs), descs=layouts)
        if len(self.nodes) > MAX_NODES:
            raise too_many_nodes()
        hash(self)  # which checks the order of the nodes

    @staticmethod
    def trace(function: Callable[..., Any], /, **arguments: Any) -> "Graph":
        """The graph of `function(**arguments)`, in which each `MemoryDesc` or array stands for a tensor like it.

        The outputs are dst, or dst0, dst1 and so on. The tensors in a list or a dict `w` are w_0 or w_key.
        """
        from prims.graph.tracing import trace_descs

        return trace_descs(function, arguments)

    def table(self) -> Sequence[Argument]:
        return self._table

    def tensors(self) -> dict[str, MemoryDesc]:
        return dict(self.descs)

    def with_tensors(self, descs: Mapping[str, MemoryDesc]) -> Self:
        given = {name: tensor(name, descs.get(name, desc)) for name, desc in self.descs.items()}
        return self if given == self.descs else self.replace(descs=given)

    def for_attr(self, attr: Attr) -> Self:
        if unmet := [demand for demand in attr.demands if demand != "deterministic"]:
            raise InvalidArguments(f"a graph takes no {' or '.join(unmet)}: give them to the calls in it")
        return self

    def operation_count(self) -> int:
        return sum(node.op.operation_count() for node in self.nodes if isinstance(node.op, Operation))

    def typical_size(self, name: str) -> float:
        """A product's weights are as small as training leaves them, or a deep graph would overflow."""
        node, role = self.reader(name) or (None, "")
        if node is None or not isinstance(node.op, Operation):
            return 1.0
        if role in getattr(node.op, "factors", ())[1:] and node.op.kind != "rnn":
            return max(1, getattr(node.op, "sum_length", 0) or node.inputs[role].dims[-2]) ** -0.5
        return node.op.typical_size(role)

    def index_range(self, name: str) -> range | None:
        node, role = self.reader(name) or (None, "")
        return node.op.index_range(role) if node and isinstance(node.op, Operation) else None

    def draw_indices(self, name: str, rng: numpy.random.Generator, is_typical: bool) -> numpy.ndarray | None:
        node, role = self.reader(name) or (None, "")
        if node and isinstance(node.op, Operation) and node.inputs[role] is self.inputs[name]:
            return node.op.draw_indices(role, rng, is_typical)
        return None

    def reader(self, name: str) -> tuple[Node, str] | None:
        """The first operation that reads an argument or a view of it, and as which of its own arguments."""
        seen = {self.inputs.get(name)}
        for node in self.nodes:
            for role, value in node.inputs.items():
                if value in seen and isinstance(node.op, Operation):
                    return node, role
                if value in seen:
                    seen.add(node.result)
        return None

    def __repr__(self) -> str:
        tensors = ", ".join(f"{name}={desc}" for name, desc in self.descs.items())
        return f"<prims.Graph of {len(self.nodes)} nodes: {tensors}>"

    @derived
    def _table(self) -> Sequence[Argument]:
        rows = [Argument(n, n in self.outputs, accumulates=n in self.inputs and n in self.outputs) for n in self.descs]
        return [row._replace(quantizable=False) for row in rows]

    @derived
    def _identity(self) -> tuple[int, tuple]:
        numbers = {value: number for number, value in enumerate(self.inputs.values())}

        def numbered(values: Mapping[str, Value], reader: object) -> Hashable:
            if missing := [name for name, value in values.items() if value not in numbers]:
                raise InvalidArguments(f"{missing[0]} of {reader} is neither an input nor given by an earlier node")
            return tuple([(name, numbers[value]) for name, value in values.items()])

        steps = []
        for node in self.nodes:
            steps.append((node.op, node.attr, node.impl, numbered(node.inputs, node)))
            for value in node.outputs.values():
                if value in numbers:
                    raise InvalidArguments(f"{node} gives a value that the graph already has")
                numbers[value] = len(numbers)
        key = (tuple(self.inputs), tuple(steps), numbered(self.outputs, "the graph"), tuple(self.descs.items()))
        return hash(key), key


def too_many_nodes() -> InvalidArguments:
    return InvalidArguments(
        f"a graph has at most {MAX_NODES:,} nodes. Tracing unrolls every loop: put the loop's body under prims.jit"
    )
