"""Epilogue fusion: what follows a product or a normalization element by element becomes its bias and its post-ops."""

from collections.abc import Sequence
from typing import NamedTuple

import prims
from prims import post_ops
from prims.dispatch.impl import Declined
from prims.graph import Broadcast, Fusion, Node, Permute, Reshape, Rewriter, Value, View
from prims.kinds.attr import MAX_POST_OPS
from prims.kinds.operation import Product

from ..matching import ELEMENTWISE, JOINABLE, Nodes, is_wide_float, readers_of, scalar

_SWAPPED = {"add": "add", "mul": "mul", "max": "max", "min": "min", "eq": "eq", "ne": "ne"}
_SWAPPED |= {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_STEPS = ("eq", "ne", "lt", "gt", "le", "ge", "round", "floor")  # a last place of the input can change the whole result


class Link(NamedTuple):
    """A post-op, and the operand of a binary one."""

    alg: post_ops.Eltwise | str
    operand: Value | None = None


class Epilogue(Fusion):
    name = "epilogue"
    kinds = (
        *("convolution", "deconvolution", "gated_mlp", "gemm", "inner_product", "matmul", "moe"),
        *("batch_normalization", "group_normalization", "layer_normalization"),
        *("cross_entropy", "rope"),
    )

    def run(self, graph: Rewriter) -> None:
        for node in sorted(graph.nodes(), key=_scatters):
            anchor: Node | None = node if node.op.kind in self.kinds and node in graph else None
            while anchor is not None:
                try:
                    anchor = _extended(graph, anchor)
                except Declined as refusal:
                    graph.note(anchor, self.name, str(refusal))  # type: ignore[arg-type]
                    break


def _scatters(node: Node) -> bool:
    """A strided convolution's gradient has the slowest stores, so a sum of two gradients joins the other one."""
    return node.op.kind == "convolution" and node.op.prop == "backward_data" and max(node.op.stride) > 1  # type: ignore[union-attr]


def _extended(graph: Rewriter, anchor: Node) -> Node | None:
    """Fuses the next elementwise node, which may lie behind views, and returns what now stands for `anchor`."""
    op, attr, x = anchor.op, anchor.attr, anchor.result
    assert isinstance(op, prims.Operation)
    views: list[Node] = []
    while (node := graph.sole_consumer(x)) and isinstance(node.op, Reshape | Permute):
        views, x = [*views, node], node.result
    if node is None:
        follower = next((each for each in graph.consumers(x) if each.op.kind in ELEMENTWISE), None)
        prims.require(follower is None, "{} stays out, since something else needs the result too", follower)
        return None
    if node.op.kind not in ELEMENTWISE or graph.is_constant(x) != graph.is_constant(node.result):
        return None
    _require_fusable(anchor, node, x)
    if isinstance(op, Product) and x.dtype.bits == 16 < node.result.dtype.bits:
        reader = _widens_for(graph, node)
        prims.require(not reader, "{} is left to the kernel of {}, which reads the narrow result", node, reader)
    links, new = _links(graph, node, x), Nodes()
    links = [link._replace(operand=link.operand and _before(new, link.operand, views)) for link in links]
    is_stepped = any(getattr(link.alg, "alg", link.alg) in _STEPS for link in links)
    is_exact = x.dtype == op.real_dtype() or (node.result.dtype.is_float and not is_stepped)
    prims.require(is_exact, "{} would see values that are not rounded to {}", node, x.dtype)

    inputs, chain = dict(anchor.inputs), list(attr.post_ops)
    if links and (bias := _as_bias(new, anchor, links[0])):
        op, inputs["bias"], links = op.replace(bias=bias.desc), bias, links[1:]
    for alg, operand in links:
        if operand is None:
            chain.append(alg)  # type: ignore[arg-type]
            continue
        name = f"operand{len(chain)}"
        prims.require(name not in inputs, "one of its post-ops is named {}", name)
        inputs[name] = operand
        chain.append(post_ops.Prelu(operand.desc, name) if alg == "prelu" else post_ops.Binary(alg, operand.desc, name))  # type: ignore[arg-type]
    prims.require(len(chain) <= MAX_POST_OPS, "it would have more than {} post-ops", MAX_POST_OPS)

    forms = {field: dict(getattr(attr, field)) for field in ("scales", "zero_points")}
    for field, found in forms.items():
        if form := getattr(node.attr, field).get("dst"):
            prims.require(not (views and form.axes), "{} quantizes along an axis of a view", node)
            found[op.result] = form
            if "dst" + form.SUFFIX in node.inputs:
                inputs[op.result + form.SUFFIX] = node.inputs["dst" + form.SUFFIX]
    fused = op.with_tensors({op.result: anchor.result.desc.like(dtype=node.result.dtype)})
    assert isinstance(node.op, prims.Operation)
    is_same_type = fused.real_dtype() == op.real_dtype() == node.op.real_dtype()
    prims.require(is_same_type, "it computes in {}, and {} in {}", op.real_dtype(), node, node.op.real_dtype())

    outputs = {name: value for name, value in anchor.outputs.items() if name != op.result}
    outputs |= {name: value for name, value in node.outputs.items() if name == "dst_scale"}
    y = new.add(
        fused, attr.replace(post_ops=chain, **forms), **inputs, **outputs, **({} if views else {op.result: node.result})
    )
    position = len(new) - 1
    for view in views:
        y = new.add(view.op, src=y, **({"dst": node.result} if view is views[-1] else {}))
    result = new[position].result
    graph.replace([anchor, *views, node], new)
    return graph.producer(result)


def _widens_for(graph: Rewriter, node: Node) -> Node | None:
    """The node that needs a kernel of its own after a chain that stays wide, if that kernel could take the chain."""
    while node.result.dtype.bits > 16:
        readers = readers_of(graph, node.result)
        if len(readers) != 1 or graph.is_output(node.result) or readers[0].op.kind not in ELEMENTWISE:
            joinable = (each for each in readers if each.op.kind in JOINABLE)
            return next((each for each in joinable if each.op.kind in ELEMENTWISE or each.op.is_forward), None)  # type: ignore[union-attr]
        node = readers[0]
    return None


def _require_fusable(anchor: Node, node: Node, x: Value) -> None:
    op, follower, dtype = anchor.op, node.op, node.result.dtype
    assert isinstance(op, prims.Operation) and isinstance(follower, prims.Operation)
    prims.require(follower.is_forward, "{} is a backward pass", node)
    prims.require(op.prop != "backward_weights", "{} follows a gradient of parameters", node)
    is_quantized = op.result in anchor.attr.scales or op.result in anchor.attr.zero_points
    prims.require(is_wide_float(x.dtype) and not is_quantized, "{} must see the result saturated to {}", node, x.dtype)
    prims.require(op.result not in anchor.inputs and "dst" not in node.inputs, "{} or it adds to its output", node)
    prims.require(node.result.dims == x.dims, "{} broadcasts the result", node)
    is_dynamic = "dynamic_scales" in node.attr.demands
    holds_rows = op.kind == "layer_normalization" and op.is_forward
    prims.require(holds_rows or not is_dynamic, "{} computes scales, for which it would store the result anyway", node)
    has_bytes = dtype.bits >= 8 or is_dynamic
    prims.require(dtype in op.DTYPES and has_bytes and dtype.kind != "bool", "{} gives {}", node, dtype)
    prims.require(anchor.attr.rounding == node.attr.rounding == "nearest", "{} or it rounds stochastically", node)
    has_more = node.attr.post_ops or node.attr.dropout or {*node.attr.scales, *node.attr.zero_points} - {"dst"}
    prims.require(not has_more, "{} has attributes of its own", node)
    prims.require([*node.inputs.values()].count(x) == 1, "{} reads the result twice", node)
    prims.require(all(each.dtype in op.DTYPES for each in node.inputs.values()), "{} reads wide integers", node)


def _links(graph: Rewriter, node: Node, x: Value) -> list[Link]:
    """The node, as post-ops on `x`."""
    op, role = node.op, next(name for name, value in node.inputs.items() if value is x)
    prims.require(role.startswith("src") and "_" not in role, "the result is the {} of {}", role, node)
    if isinstance(op, prims.Eltwise):
        return [Link(post_ops.Eltwise(op.alg, op.alpha, op.beta))]
    if isinstance(op, prims.Prelu):
        return [Link("prelu", node.inputs["weights"])]
    if isinstance(op, prims.Sum):
        scales = dict(zip(op.sources(), op.scales, strict=True))
        gain = scales.pop(role)
        prims.require(all(abs(scale) == 1 for scale in scales.values()), "{} scales its other terms", node)
        terms = [Link("add" if scale == 1 else "sub", node.inputs[name]) for name, scale in scales.items()]
        return terms if gain == 1 else [_linear(gain), *terms]
    if not isinstance(op, prims.Binary):
        return []

    prims.require(op.alg != "select", "{} has a condition", node)
    other, alg, first = node.inputs["src1" if role == "src0" else "src0"], op.alg, list[Link]()
    if role == "src1":
        prims.require(alg != "div", "the result is the divisor of {}", node)
        alg, first = ("add", [_linear(-1.0)]) if alg == "sub" else (_SWAPPED[alg], [])
    if alg in ("add", "sub", "mul") and (number := scalar(graph, other, x)) is not None:
        return [*first, _linear(number) if alg == "mul" else _linear(1.0, number if alg == "add" else -number)]
    return [*first, Link(alg, other)]


def _linear(gain: float, shift: float = -0.0) -> Link:
    """Adding -0 changes no value, not even a zero's sign."""
    return Link(post_ops.Eltwise("linear", gain, shift))


def _before(new: Nodes, operand: Value, views: Sequence[Node]) -> Value:
    """The operand of a node that lies behind `views`, as one of a node in front of them."""
    for node in reversed(views):
        assert isinstance(node.op, View)
        inverse = node.op.inverse(node.inputs["src"].dims)
        operand = new.reshape(operand, (1,) * (len(node.result.dims) - len(operand.dims)) + operand.dims)
        if isinstance(inverse, Reshape):
            spread = inverse.of(Broadcast(node.result.dims).hint(prims.MemoryDesc(operand.dims, operand.dtype)))
            prims.require(spread, "an operand broadcasts along only some of the axes that a reshape splits")
            assert spread is not None
            inverse = Reshape(tuple(n if stride else 1 for n, stride in zip(spread.dims, spread.strides, strict=True)))
            prims.require(inverse.of(operand.desc), "an operand's strides cannot follow a reshape")
        operand = new.add(inverse, src=operand)
    return operand


def _as_bias(new: Nodes, anchor: Node, link: Link) -> Value | None:
    """The operand as the product's bias, if it is a vector along the output channels and comes first of all."""
    op, operand, dims = anchor.op, link.operand, anchor.result.dims
    if link.alg != "add" or operand is None or not is_wide_float(operand.dtype) or not isinstance(op, Product):
        return None
    if (
        not op.is_forward
        or "bias" in anchor.inputs
        or anchor.attr.post_ops
        or anchor.attr.dropout
        or op.blend != (1, 0)
    ):
        return None
    axis = len(dims) - 1 if op.kind in ("matmul", "gemm") else 1
    is_vector = operand.desc.size == dims[axis] and (1,) * (len(dims) - len(operand.dims)) + operand.dims == tuple(
        size if index == axis else 1 for index, size in enumerate(dims)
    )
    return new.reshape(operand, (dims[axis],)) if is_vector else None
