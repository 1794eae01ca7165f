"""`Rewriter`: a graph's nodes with def-use chains, for fusions to edit. An edit costs what it touches, and no more."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy

from prims.dispatch.impl import require
from prims.graph.nodes import Literal, Node, Value
from prims.graph.views import View
from prims.kinds.attr import Attr
from prims.runtime.target import Target

Rank = tuple[int, ...]
"""A place in a topological order. The nodes that replace the one at (5,) get (5, 0), (5, 1) and so on."""


class Rewriter:
    """Nodes whose outputs nothing reads are dropped as soon as that is so."""

    def __init__(self, nodes: Iterable[Node], outputs: Mapping[str, Value], target: Target, modes: Attr) -> None:
        self.target, self.modes = target, modes
        self.outputs = dict(outputs)
        self.reasons: dict[Value, dict[str, str]] = {}  # by a node's result and a fusion's name
        self._results = set(outputs.values())
        self._ranks: dict[Node, Rank] = {}
        self._producers: dict[Value, Node] = {}
        self._consumers: dict[Value, dict[Node, None]] = {}
        self._constants: set[Value] = set()
        self._bundles: dict[Value, tuple[str, int]] = {}  # by a node's result
        for index, node in enumerate(nodes):
            self._link(node, (index,))
        self._drop_unused(list(self._ranks))

    # Queries

    def nodes(self) -> list[Node]:
        """In an order in which they can run."""
        return self.ordered(self._ranks)

    def ordered(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._ranks.__getitem__)

    def __contains__(self, node: Node) -> bool:
        return node in self._ranks

    def producer(self, value: Value) -> Node | None:
        """None for an argument of the graph."""
        return self._producers.get(value)

    def consumers(self, value: Value) -> Collection[Node]:
        """The nodes that read it, each once. It changes with the graph, so copy it to edit as you go."""
        return self._consumers.get(value, {}).keys()

    def is_output(self, value: Value) -> bool:
        return value in self._results

    def sole_consumer(self, value: Value) -> Node | None:
        """The node that reads it, if no other does and the graph does not return it."""
        consumers = self.consumers(value)
        return next(iter(consumers)) if len(consumers) == 1 and not self.is_output(value) else None

    def is_constant(self, value: Value) -> bool:
        """Whether it depends on no argument. The nodes that give such values run once, when the primitive is made."""
        return value in self._constants

    def number(self, value: Value) -> float | int | None:
        """Its elements' one value, if it is a literal of one element or a view of that."""
        while (node := self.producer(value)) and isinstance(node.op, View):
            value = node.inputs["src"]
        if node is None or not isinstance(node.op, Literal) or value.desc.size != 1 or value.dtype.is_complex:
            return None
        element = node.op.memory.to_numpy()
        return element.astype(numpy.float64 if value.dtype.is_float else numpy.int64).item()

    def can_merge(self, nodes: Collection[Node]) -> bool:
        """Whether they can become one node: no path leaves them and comes back, and none was given `impl=`."""
        if any(node.impl for node in nodes):
            return False
        group = set(nodes)
        return all(group.isdisjoint(self._successors(node)) for node in self._overtaken(group))

    def bundle_of(self, node: Node) -> tuple[str, int] | None:
        """The name of the fusion that bundled it, and a number that the nodes of its bundle share."""
        return self._bundles.get(node.result)

    # Edits

    def bundle(self, fusion: str, nodes: Sequence[Node]) -> None:
        """Moves these nodes, which are in order, next to each other, for the planner to offer them to one kernel."""
        self.replace(nodes, nodes)
        self._bundles |= dict.fromkeys([node.result for node in nodes], (fusion, len(self._bundles)))

    def replace(self, old: Collection[Node], new: Sequence[Node]) -> None:
        """Puts `new`, which are in order, in the place of `old`. Declines if `old` cannot merge.

        `new` must give each output of `old` that is read elsewhere, as the same `Value`. It may read whatever `old`
        or a node before them gives. An operation of `new` with no origins takes those of all the nodes that go.
        """
        group = set(old)
        require(not any(node.impl for node in old), "one of the calls has an impl= of its own")
        require(self.can_merge(group), "a node that must stay out reads one of them and feeds another")
        given = {value for node in new for value in node.outputs.values()}
        for value in (value for node in old for value in node.outputs.values() if value not in given):
            if self.is_output(value) or not group.issuperset(self.consumers(value)):
                raise ValueError(f"the new nodes do not give the {value.desc} of {self._producers[value]}")

        last, overtaken = max(map(self._ranks.__getitem__, old)), self.ordered(self._overtaken(group))
        for feeder in {feeder for node in new for feeder in self._predecessors(node)} - group:
            if self._ranks[feeder] > last or feeder in overtaken:
                raise ValueError(f"the new nodes read {feeder}, which comes after them")
        feeders = [feeder for node in old for feeder in self._predecessors(node)]
        for node in old:
            self._unlink(node)
        for index, node in enumerate(new):
            self._link(node, (*last, index))
        for index, node in enumerate(overtaken, len(new)):
            self._ranks[node] = (*last, index)
        dropped = [node for node in self._drop_unused([*feeders, *new]) if not self.is_constant(node.result)]
        origins = tuple(sorted({origin for node in (*old, *dropped) for origin in node.origins}))
        for node in [node for node in new if node in self and not node.origins and not isinstance(node.op, View)]:
            rank = self._ranks[node]
            self._unlink(node)
            self._link(dataclasses.replace(node, origins=origins), rank)

    def substitute(self, old: Value, new: Value) -> None:
        """Makes everything that reads `old` read `new`, which has the same elements and is given no later."""
        for node in list(self.consumers(old)):
            rank = self._ranks[node]
            self._unlink(node)
            self._link(node.reading(**{name: new for name, each in node.inputs.items() if each is old}), rank)
        if self.is_output(old):
            self.outputs = {name: new if each is old else each for name, each in self.outputs.items()}
            self._results = set(self.outputs.values())
        self._drop_unused([self._producers[old]] if old in self._producers else [])

    def note(self, node: Node, fusion: str, reason: str) -> None:
        """Records why a neighbour of `node` stayed out of it, for `explain`."""
        self.reasons.setdefault(node.result, {})[fusion] = reason

    def _link(self, node: Node, rank: Rank) -> None:
        self._ranks[node] = rank
        for value in node.inputs.values():
            self._consumers.setdefault(value, {})[node] = None
        self._producers.update(dict.fromkeys(node.outputs.values(), node))
        if self._constants.issuperset(node.inputs.values()):
            self._constants.update(node.outputs.values())

    def _unlink(self, node: Node) -> None:
        del self._ranks[node]
        for value in node.inputs.values():
            self._consumers[value].pop(node, None)
        for value in node.outputs.values():
            del self._producers[value]

    def _drop_unused(self, candidates: list[Node]) -> list[Node]:
        dropped = []
        while candidates:
            node = candidates.pop()
            if node in self and not any(self.consumers(each) or self.is_output(each) for each in node.outputs.values()):
                candidates += self._predecessors(node)
                self._unlink(node)
                dropped.append(node)
        return dropped

    def _predecessors(self, node: Node) -> Iterator[Node]:
        return filter(None, map(self.producer, node.inputs.values()))

    def _successors(self, node: Node) -> Iterator[Node]:
        return (consumer for value in node.outputs.values() for consumer in self.consumers(value))

    def _overtaken(self, group: set[Node]) -> set[Node]:
        """The other nodes that depend on the group, and come before its last."""
        last, found, stack = max(map(self._ranks.__getitem__, group)), set(), list(group)
        while stack:
            for node in self._successors(stack.pop()):
                if node not in group and node not in found and self._ranks[node] < last:
                    found.add(node)
                    stack.append(node)
        return found
