"""What pattern matching needs: reading arithmetic back from nodes, however it was spelled or associated."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

import prims
from prims.dispatch import registry
from prims.graph import Literal, Node, Permute, Reshape, Rewriter, Value, View, evaluate

ELEMENTWISE = ("binary", "eltwise", "prelu", "reorder", "sum")
JOINABLE = (*ELEMENTWISE, "layer_normalization", "reduction", "softmax")  # the kinds that one generated kernel takes
_DEPTH = 6  # of the nodes that one expression may have above its leaves, so that matching takes constant time


def is_wide_float(dtype: prims.DType) -> bool:
    """Rounding to such a type is all that storing it does: nothing saturates, and so a fusion may skip it."""
    return dtype.kind == "float" and dtype.bits >= 16


def is_plain(node: Node) -> bool:
    """A forward operation with nothing fused into it, and no wishes of its own."""
    is_forward = isinstance(node.op, prims.Operation) and node.op.is_forward and node.op.blend == (1, 0)
    is_forward = is_forward and not any(value.dtype.is_complex for value in node.inputs.values())
    return is_forward and not node.impl and not node.attr.demands and len(node.outputs) == 1


def is_tuned(op: prims.Operation, attr: prims.Attr, target: prims.Target) -> bool:
    """Whether something better than a catch-all takes the problem."""
    return not registry.is_catch_all(op.kind, op.prop, prims.PrimitiveDesc(op, target, attr).impl_name)


def source(graph: Rewriter, value: Value, kind: str, /, **fields: Any) -> Any:
    """The node that gives `value`, if it is a plain one of that kind with those fields, and rounds to a wide float."""
    node = graph.producer(value)
    if node is None or node.op.kind != kind or not is_plain(node) or not is_wide_float(value.dtype):
        return None
    return node if all(getattr(node.op, name) == field for name, field in fields.items()) else None


def uncast(graph: Rewriter, value: Value) -> Value:
    """What it was before any conversions between wide floats."""
    while (cast := source(graph, value, "reorder")) and is_wide_float(cast.inputs["src"].dtype):
        value = cast.inputs["src"]
    return value


def unviewed(graph: Rewriter, value: Value, views: type = View) -> Value:
    """What it is a view of, through any number of them."""
    while (node := graph.producer(value)) and isinstance(node.op, views):
        value = node.inputs["src"]
    return value


def paths_from(graph: Rewriter, value: Value) -> Iterator[list[Node]]:
    """To each node that reads it, through any reshapes and transposes."""
    for node in graph.ordered(graph.consumers(value)):
        if isinstance(node.op, Reshape | Permute):
            yield from ([node, *rest] for rest in paths_from(graph, node.result))
        else:
            yield [node]


def readers_of(graph: Rewriter, value: Value) -> list[Node]:
    return [path[-1] for path in paths_from(graph, value)]


def scalar(graph: Rewriter, value: Value, beside: Value) -> float | None:
    """The number that it is, unless broadcasting it would add axes to `beside`."""
    return graph.number(value) if len(value.dims) <= len(beside.dims) else None


def factors(graph: Rewriter, value: Value, depth: int = _DEPTH) -> tuple[float, list[Value]]:
    """`value` as a number times a product of values."""
    if (number := graph.number(value)) is not None:
        return number, []
    if depth and (node := source(graph, value, "binary")) and node.op.alg in ("mul", "div"):
        left, right = node.inputs["src0"], node.inputs["src1"]
        if node.op.alg == "mul":
            (a, first), (b, second) = factors(graph, left, depth - 1), factors(graph, right, depth - 1)
            return a * b, first + second
        if divisor := graph.number(right):
            a, first = factors(graph, left, depth - 1)
            return a / divisor, first
    if depth and (node := source(graph, value, "eltwise")):
        powers = {"square": (1, 2), "pow": (node.op.alpha, node.op.beta), "linear": (node.op.alpha, 1)}
        gain, power = powers.get(node.op.alg, (1, 0))
        if power in (1, 2, 3) and not (node.op.alg == "linear" and node.op.beta):
            a, found = factors(graph, node.inputs["src"], depth - 1)
            return gain * math.prod([a] * int(power)), found * int(power)
    return 1.0, [value]


def offset(graph: Rewriter, value: Value) -> tuple[float, float, Value] | None:
    """`value` as (a, b, x) of a * x + b, if it is a sum with a number."""
    if node := source(graph, value, "eltwise", alg="linear"):
        return node.op.alpha, node.op.beta, node.inputs["src"]
    for x, other in operand_orders(source(graph, value, "binary", alg="add")):
        if (number := graph.number(other)) is not None:
            return 1.0, number, x
    return None


def polynomial(graph: Rewriter, value: Value, x: Value, depth: int = 3) -> NDArray | None:
    """The coefficients of `value` in `x`, the lowest first, or None if it is no polynomial in that alone."""
    if uncast(graph, value) is x:
        return numpy.array([0.0, 1.0])
    gain, found = factors(graph, value)
    if len(found) == 1 and found[0] is value:
        if depth and (node := source(graph, value, "binary", alg="add")):
            a, b = (polynomial(graph, term, x, depth - 1) for term in node.inputs.values())
            return None if a is None or b is None else numpy.polynomial.polynomial.polyadd(a, b)
        return None
    product = numpy.array([gain])
    for factor in found if depth and len(found) <= 4 else [None] * len(found):
        if factor is None or (coefficients := polynomial(graph, factor, x, depth - 1)) is None:
            return None
        product = numpy.convolve(product, coefficients)
    return product


def are_close(found: Any, wanted: Sequence[float], dtype: prims.DType) -> bool:
    """Whether constants in the source are `wanted`, to the few last places of the arithmetic on that type."""
    tolerance = 2.0 ** (-50 if dtype.bits == 64 else -21)
    return found is not None and len(found) == len(wanted) and numpy.allclose(found, wanted, tolerance, 0)


def operand_orders(node: Node | None) -> list[tuple[Value, Value]]:
    """The operands of a commutative binary node, both ways round."""
    return [] if node is None else [(a := node.inputs["src0"], b := node.inputs["src1"]), (b, a)]


def values_of(graph: Rewriter, value: Value) -> NDArray | None:
    """The elements of a literal, seen through any views and conversions."""
    nodes: list[Node] = []
    while (node := graph.producer(nodes[-1].inputs["src"] if nodes else value)) and not isinstance(node.op, Literal):
        if not (isinstance(node.op, View) or (node.op.kind == "reorder" and is_plain(node))):
            return None
        nodes.append(node)
    return None if node is None else evaluate([node, *reversed(nodes)], {})[value]


class Nodes(list[Node]):
    """The nodes that a fusion puts in."""

    def add(self, op: Any, attr: prims.Attr | None = None, /, **values: Value) -> Value:
        self.append(Node.of(op, attr or prims.Attr(), **values))
        return self[-1].result

    def reshape(self, value: Value, dims: Sequence[int]) -> Value:
        return value if value.dims == tuple(dims) else self.add(Reshape(tuple(dims)), src=value)

    def literal(self, array: NDArray) -> Value:
        return self.add(Literal.of(prims.Memory.of(array)))

    def binary(self, alg: str, a: Value, b: Value, dtype: prims.DType, **result: Value) -> Value:
        return self.add(prims.Binary(a.desc, b.desc, alg, dst_dtype=dtype), src0=a, src1=b, **result)

    def give(self, value: Value, result: Value) -> None:
        """Makes the last node, whose output is `value`, give `result`: the same elements, reshaped or converted."""
        last = self[-1]
        if value.dims != result.dims:
            self.add(Reshape(result.dims), src=value, dst=result)
            return
        assert isinstance(last.op, prims.Operation) and last.result is value
        self[-1] = Node.of(last.op.with_tensors({"dst": result.desc.like()}), last.attr, **last.inputs, dst=result)
