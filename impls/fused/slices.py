"""Hoisting slices above the elementwise operations that they cut, so that both sides can share a kernel.

A gated activation takes the two halves of one tensor. If that is `x + bias`, each half becomes a sum of halves.
"""

import prims
from prims.graph import Fusion, Node, Reshape, Rewriter, Slice, Value

from .lowering import KINDS

_POINTWISE = ("binary", "eltwise", "reorder", "sum")
_MAX_PARTS = 4  # each is a copy of the operation


class SliceHoisting(Fusion):
    name = "slices"

    def run(self, graph: Rewriter) -> None:
        """From the last node to the first, so that slices pass through a whole chain."""
        for node in reversed(graph.nodes()):
            if node in graph and (parts := _parts(graph, node)):
                copies = [each for ranges, results in parts.items() for each in _on_part(node, ranges, results)]
                graph.replace([node, *graph.consumers(node.result)], copies)


def _parts(graph: Rewriter, node: Node) -> dict[tuple[range, ...], list[Value]]:
    """The slices of its result, if nothing else reads that, they repeat no work, and fusible nodes read them."""
    op, parts = node.op, dict[tuple[range, ...], list[Value]]()
    if not (isinstance(op, prims.Operation) and op.kind in _POINTWISE and op.is_forward):
        return {}
    if node.attr.demands or node.impl or graph.is_output(node.result) or graph.is_constant(node.result):
        return {}
    for reader in graph.consumers(node.result):
        if not isinstance(reader.op, Slice) or graph.is_output(reader.result):
            return {}
        if any(each.op.kind not in KINDS for each in graph.consumers(reader.result)):
            return {}
        parts.setdefault(reader.op.ranges, []).append(reader.result)
    size = sum(results[0].desc.size for results in parts.values())
    return parts if len(parts) <= _MAX_PARTS and size <= node.result.desc.size else {}


def _on_part(node: Node, ranges: tuple[range, ...], results: list[Value]) -> list[Node]:
    assert isinstance(node.op, prims.Operation)
    slices = {}
    for value in node.inputs.values():
        lead = len(ranges) - len(value.dims)
        axes = zip(ranges[lead:], results[0].dims[lead:], value.dims, strict=True)
        own = Slice(tuple([taken if size != 1 else range(min(count, 1)) for taken, count, size in axes]))
        if own.dims != value.dims or any(each.step < 0 for each in own.ranges):
            slices[value] = Node.of(own, src=value)
    tensors = {name: slices[value].result if value in slices else value for name, value in node.inputs.items()}
    first, *equals = results
    op = node.op.with_tensors({name: value.desc for name, value in tensors.items()} | {"dst": first.desc.like()})
    aliases = [Node.of(Reshape(first.dims), src=first, dst=value) for value in equals]
    return [*slices.values(), Node.of(op, node.attr, **tensors, dst=first), *aliases]
