"""Grouping elementwise operations and row reductions, greedily, in one pass over a graph.

A group is *open* until a node outside it reads one of its values. No path leaves an open group, so merging open groups
cannot make a cycle, and no search is needed to see that.
"""

import contextlib
import heapq
import math
from collections.abc import Iterator, Mapping

import prims
from prims.dispatch.impl import Declined
from prims.graph import Fusion, Literal, Node, Rewriter, Value, View
from prims.kinds.operation import Product

from ..graph.matching import unviewed
from .group import Group
from .lowering import KINDS, Lowered


class Elementwise(Fusion):
    name = "elementwise"

    def run(self, graph: Rewriter) -> None:
        groups: dict[Value, Group] = {}  # the open ones, by each of their values
        closed: list[tuple[Group, str]] = []
        for node in _fusible_first(graph):
            feeders = list(dict.fromkeys(groups[value] for value in node.inputs.values() if value in groups))
            grown, reasons = _grow(graph, node, feeders)
            reasons |= {
                each: "" for feeder in reasons for each in _partners(graph, feeder, groups) if each not in feeders
            }
            for feeder in reasons:
                for value in feeder.placed:
                    del groups[value]
            closed += _with_siblings({each: why and f"{node} stays out: {why}" for each, why in reasons.items()})
            if grown:
                groups |= dict.fromkeys(grown.placed, grown)

        for group, reason in [*closed, *_with_siblings(dict.fromkeys(groups.values(), ""))]:
            node = group.fuse() if len(group.members) > 1 else next(iter(group.members))
            if reason:
                graph.note(node, self.name, reason)


def _fusible_first(graph: Rewriter) -> Iterator[Node]:
    """An order in which a node that would close a group comes only after those that could still join it.

    So the gradient of a bias joins what computes the layer's gradient, even if the two products on that come first.
    """
    nodes = graph.nodes()
    places = {node: (_turn(node), index) for index, node in enumerate(nodes)}
    waits = {node: len({value for value in node.inputs.values() if graph.producer(value)}) for node in nodes}
    heapq.heapify(ready := [places[node] for node in nodes if not waits[node]])
    while ready:
        yield (node := nodes[heapq.heappop(ready)[1]])
        for reader in [reader for value in node.outputs.values() for reader in graph.consumers(value)]:
            waits[reader] -= 1
            if not waits[reader]:
                heapq.heappush(ready, places[reader])


def _turn(node: Node) -> int:
    """Sums of columns come after the reductions of rows, which a group has more use for."""
    if isinstance(node.op, prims.Reduction):
        return int(not set(node.op.src.axis_order[-1:]) & set(node.op.axis))
    return 0 if node.op.kind in KINDS or isinstance(node.op, View | Literal) else 2


def _partners(graph: Rewriter, group: Group, groups: Mapping[Value, Group]) -> list[Group]:
    """The open groups that alone share a product's result with one that closes. They close with it, to be merged."""
    found = []
    for source in group.whole_sources():
        producer = graph.producer(unviewed(graph, source))
        readers = [groups.get(reader.result) for reader in graph.consumers(source)]
        if producer and isinstance(producer.op, Product) and all(readers):
            found += [each for each in readers if each and each is not group and each.reduced == group.reduced == ()]
    return found


def _with_siblings(closing: Mapping[Group, str]) -> list[tuple[Group, str]]:
    """Merges groups that close together and read one source. That waits until then, so that it prevents no other."""
    found, readers = list[tuple[Group, str]](), dict[Value, int]()
    for group, reason in closing.items():
        sources, place = group.whole_sources() if len(closing) > 1 else {}, len(found)
        for source in [source for source in sources if source in readers]:
            with contextlib.suppress(Declined):
                sibling, _ = found[readers[source]]
                prims.require(sibling.is_constant == group.is_constant, "constants are computed once")
                found[readers[source]], place = (sibling.with_sibling(group, source), reason), readers[source]
                break
        else:
            found.append((group, reason))
        readers |= dict.fromkeys(sources, place)
    return found


def _grow(graph: Rewriter, node: Node, feeders: list[Group]) -> tuple[Group | None, dict[Group, str]]:
    """The group that `node` ends up in, if any, and why each of the groups that it reads from is not part of that.

    It joins the largest that takes it, or starts one. Then the others try to join too.
    """
    is_constant = graph.is_constant(node.result)
    reasons = {each: "" for each in feeders if each.is_constant != is_constant}
    left = sorted([each for each in feeders if each not in reasons], key=lambda each: (-each.size, not each.reduced))
    try:
        if isinstance(node.op, View):
            return left[0].with_view(node) if left else None, reasons
        prims.require(node.op.kind in KINDS, "it is neither elementwise nor a row reduction")
        lowered = Lowered(node)
        size = math.prod(lowered.dims)
        for feeder in [each for each in left if each.size >= size]:
            try:
                group = feeder.with_node(node, lowered)
                left.remove(feeder)
                break
            except Declined as refusal:
                reasons[feeder] = str(refusal)
        else:
            group = Group(graph, size).with_node(node, lowered)
    except Declined as refusal:
        if node.op.kind in KINDS and not left and _has_elementwise_reader(graph, node):
            graph.note(node, Elementwise.name, f"it joins no reader: {refusal}")
        return None, reasons | dict.fromkeys(left, str(refusal))

    for feeder in [each for each in left if each not in reasons]:
        try:
            group = group.with_feeder(feeder, node)
        except Declined as refusal:
            reasons[feeder] = str(refusal)
    return group, reasons


def _has_elementwise_reader(graph: Rewriter, node: Node) -> bool:
    return any(reader.op.kind in KINDS for reader in graph.consumers(node.result))
