"""Copies that only move whole rows, as when an image is cut into windows: fewer of them, or none of their own."""

import functools
import math

import numpy
from numpy.typing import NDArray

import prims
from prims.graph import Fusion, Node, Permute, Reshape, Rewriter, Slice, Value, View

from ..matching import JOINABLE, Nodes, is_plain, readers_of, unviewed

_MIN_ROW_BITS, _MAX_ROWS = 512, 2**24  # so that the indices are small beside the rows


class Rolls(Fusion):
    """Concats of a tensor's own slices, with the views around them, as one gather of its rows."""

    name = "rolls"
    kinds = ("concat",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        if not _moves_rows(graph, node) or graph.is_constant(node.result):
            return
        path = [node]
        while earlier := _before(graph, path[0]):
            path.insert(0, earlier)
        while later := _after(graph, path[-1].result):
            path.append(later)
        source, result = _source(graph, path[0]), path[-1].result
        rows, length = math.prod(source.dims[:-1]), source.dims[-1]
        is_matrix = source.desc.strides[-1] == 1 and Reshape((rows, length)).of(source.desc)
        is_small = length * source.dtype.bits >= _MIN_ROW_BITS and 0 < result.desc.size <= _MAX_ROWS * length
        if sum(map(_copies, path)) < 2 or not (is_matrix and is_small and rows <= _MAX_ROWS):
            return

        numbers = numpy.arange(rows, dtype=numpy.int32).reshape(*source.dims[:-1], 1)
        numbers, new = functools.reduce(functools.partial(_moved, graph), path, numbers), Nodes()
        matrix, indices = new.reshape(source, (rows, length)), new.literal(numbers.ravel())
        new.give(new.add(prims.Gather(matrix.desc, indices.desc), src=matrix, indices=indices), result)
        graph.replace(path[-1:], new)


class Windows(Fusion):
    """The copy between a transposition of regrouped axes and a reshape becomes a node, which may join a neighbour.

    No layout of the tensor before them could save it, since that has fewer axes.
    """

    name = "window_copies"
    kinds = ("reshape",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        turned = node.inputs["src"]
        turn = graph.producer(turned)
        if not (_copies(node) and turn and isinstance(turn.op, Permute)) or graph.is_constant(turned):
            return
        split, maker = graph.producer(turn.inputs["src"]), graph.producer(unviewed(graph, turned))
        neighbours = [each for each in (maker, *readers_of(graph, node.result)) if each and each.op.kind in JOINABLE]
        if split and isinstance(split.op, Reshape) and turned.desc.strides[-1] == 1 and neighbours:
            new = Nodes()
            copy = new.add(prims.Reorder(turned.desc, prims.MemoryDesc(turned.dims, turned.dtype)), src=turned)
            new.add(node.op, src=copy, dst=node.result)
            graph.replace([node], new)


def _copies(node: Node) -> bool:
    return not isinstance(node.op, View) or node.op.of(node.inputs["src"].desc) is None


def _moves_rows(graph: Rewriter, node: Node) -> bool:
    """A reshape, a transposition, or a concat of slices of one tensor, that leaves the last axis alone."""
    op, dims = node.op, node.result.dims
    if isinstance(op, Reshape):
        return bool(dims) and node.inputs["src"].dims[-1:] == dims[-1:]
    if isinstance(op, Permute):
        return op.axes[-1:] == (len(dims) - 1,)
    if not (isinstance(op, prims.Concat) and is_plain(node) and op.axis < len(dims) - 1):
        return False
    slices = [each for each in map(graph.producer, node.inputs.values()) if each and isinstance(each.op, Slice)]
    wholes = {each.inputs["src"] for each in slices}
    if len(slices) != len(node.inputs) or len(wholes) != 1 or (whole := wholes.pop()).dtype != node.result.dtype:
        return False
    return whole.dims[-1] == dims[-1] and all(each.op.ranges[-1].step == 1 for each in slices)  # type: ignore[union-attr]


def _source(graph: Rewriter, node: Node) -> Value:
    first = next(iter(node.inputs.values()))
    return first if isinstance(node.op, View) else graph.producer(first).inputs["src"]  # type: ignore[union-attr]


def _before(graph: Rewriter, node: Node) -> Node | None:
    earlier = graph.producer(_source(graph, node))
    return earlier if earlier and _after(graph, earlier.result) is node and _moves_rows(graph, earlier) else None


def _after(graph: Rewriter, value: Value) -> Node | None:
    """The one node that reads it, or its slices, if that moves rows."""
    readers = {
        graph.sole_consumer(each.result) if isinstance(each.op, Slice) else each for each in graph.consumers(value)
    }
    later = readers.pop() if len(readers) == 1 and not graph.is_output(value) else None
    return later if later and _moves_rows(graph, later) and _source(graph, later) is value else None


def _moved(graph: Rewriter, numbers: NDArray, node: Node) -> NDArray:
    """The numbers of the rows after the node. Their last axis has one element."""
    if isinstance(node.op, prims.Concat):
        ranges = [graph.producer(value).op.ranges[:-1] for value in node.inputs.values()]  # type: ignore[union-attr]
        return numpy.concatenate([numbers[numpy.ix_(*each)] for each in ranges], node.op.axis)
    return (
        numbers.transpose(node.op.axes) if isinstance(node.op, Permute) else numbers.reshape(*node.result.dims[:-1], 1)
    )
