"""Idiom recognition: rotary position embeddings written with `rotate_half`, and the gradient that autograd gives them.

forward     x * cos + concat(-high(x), low(x)) * sin
backward    g * cos + pad(-low(g * sin)) + pad(high(g * sin))
"""

import itertools

import prims
from prims.graph import Fusion, Node, Permute, Rewriter, Slice, Value

from ..matching import Nodes, factors, is_wide_float, operand_orders, source, uncast

_Half = tuple[Value, bool]  # a tensor, and whether it is the high half of its last axis


class Rotary(Fusion):
    name = "rotary_formulas"

    def run(self, graph: Rewriter) -> None:
        tables: dict[Value, Value] = {}  # their row-major copies
        for node in graph.nodes():
            if node not in graph or not source(graph, node.result, "binary", alg="add") or len(node.result.dims) < 3:
                continue
            terms = [each for value in node.inputs.values() for each in _terms(graph, value)]
            for straight, *turned in itertools.permutations(terms) if len(terms) <= 3 else ():
                if found := _match(graph, straight, turned):
                    graph.replace([node], _rope(graph, node, *found, tables, is_forward=len(turned) == 1))
                    break


def _terms(graph: Rewriter, value: Value) -> list[Value]:
    inner = source(graph, value, "binary", alg="add")
    return [*inner.inputs.values()] if inner and graph.sole_consumer(value) else [value]


def _match(graph: Rewriter, straight: Value, turned: list[Value]) -> tuple[Value, Value, Value] | None:
    """x, cos and sin."""
    for x, cos in _products(graph, straight):
        if len(turned) == 1:
            sines = [sin for rotated, sin in _products(graph, turned[0]) if _is_rotated(graph, rotated, x)]
        else:
            halves = _padded(graph, turned[0], is_high=True), _padded(graph, turned[1], is_high=False)
            low, high = _half(graph, halves[0], -1), _half(graph, halves[1], 1)
            is_split = low and high and low == (high[0], False) and high[1]
            sines = [sin for other, sin in _products(graph, low[0]) if other is x] if low and is_split else []
        for sin in sines:
            is_table = cos.dims == sin.dims and cos.dims[-1:] == x.dims[-1:] and x.dims == straight.dims
            if is_table and all(is_wide_float(each.dtype) for each in (x, cos, sin)):
                return x, cos, sin
    return None


def _products(graph: Rewriter, value: Value) -> list[tuple[Value, Value]]:
    return operand_orders(source(graph, uncast(graph, value), "binary", alg="mul"))


def _is_rotated(graph: Rewriter, value: Value, x: Value) -> bool:
    concat = source(graph, value, "concat", axis=len(value.dims) - 1)
    if not concat or len(concat.inputs) != 2:
        return False
    return [_half(graph, part, sign) for part, sign in zip(concat.inputs.values(), (-1, 1), strict=True)] == [
        (x, True),
        (x, False),
    ]


def _half(graph: Rewriter, value: Value | None, sign: int) -> _Half | None:
    """What `sign` times it is a half of."""
    gain, found = factors(graph, value, depth=1) if value else (0, [])
    if gain != sign or len(found) != 1 or not (node := graph.producer(found[0])) or not isinstance(node.op, Slice):
        return None
    whole, dims = node.inputs["src"], found[0].dims
    is_half = whole.dims == (*dims[:-1], 2 * dims[-1]) and all(each.step == 1 for each in node.op.ranges)
    start = node.op.ranges[-1].start
    return (whole, start != 0) if is_half and (start == 0 or start == dims[-1]) else None


def _padded(graph: Rewriter, value: Value, is_high: bool) -> Value | None:
    """What it has in that half of its last axis, if the other is zeros."""
    pad = source(graph, value, "pad", mode="constant", value=0)
    half = pad and pad.inputs["src"].dims[-1]
    widths = (*[(0, 0)] * (len(value.dims) - 1), (half, 0) if is_high else (0, half))
    return pad.inputs["src"] if pad and pad.op.pad_width == widths else None


def _rope(
    graph: Rewriter, node: Node, x: Value, cos: Value, sin: Value, tables: dict[Value, Value], is_forward: bool
) -> Nodes:
    """The heads are an axis along which the tables do not vary, or else a new one."""
    new, result = Nodes(), node.result
    dims = (1,) * (len(x.dims) - len(cos.dims)) + cos.dims
    shared = [axis for axis, size in enumerate(dims[:-1]) if size == 1]
    if not shared:
        x, dims, shared = new.reshape(x, (1, *x.dims)), (1, *dims), [0]
    tokens = [axis for axis in range(len(dims) - 1) if axis != shared[-1]]
    order = Permute((*tokens, shared[-1], len(dims) - 1))

    def table(value: Value) -> Value:
        if value.desc.strides[-1] != 1 and not (value in tables and graph.producer(tables[value])):
            tables[value] = new.add(prims.Reorder(value.desc, prims.MemoryDesc(value.dims, value.dtype)), src=value)
        return new.reshape(tables.get(value, value), [*[dims[axis] for axis in tokens], dims[-1]])

    tensors, src = {"cos": table(cos), "sin": table(sin)}, new.add(order, src=x)
    descs, dst = (src.desc, tensors["cos"].desc, tensors["sin"].desc), src.desc.like(dtype=result.dtype)
    if is_forward:
        y = new.add(prims.Rope(*descs, dst=dst), src=src, **tensors)
    else:
        y = new.add(prims.Rope(*descs, prop="backward_data", diff_dst=src.desc, diff_src=dst), diff_dst=src, **tensors)
    if x.dims == result.dims:
        new.add(order.inverse(x.dims), src=y, dst=result)
    else:
        new.give(new.add(order.inverse(x.dims), src=y), result)
    return new
