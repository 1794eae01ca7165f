"""Fusions of several products: a gated MLP as one primitive, and siblings on one input as one wider product."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, cast

import prims
from prims.graph import Fusion, Node, Reshape, Rewriter, Slice, Update, Value, span

from ..matching import Nodes, is_plain, is_wide_float, operand_orders, paths_from, readers_of, source, unviewed

_GATES = {("swish", 1.0), ("gelu_erf", 0.0), ("gelu_tanh", 0.0)}  # each with its alpha
_SLICE_BYTES = 16  # a slice that starts on these suits every vectorized load and tensor map


class GatedMlp(Fusion):
    """(activation(x @ gate) * (x @ up)) @ down."""

    name = "gated_mlp"
    kinds = ("matmul",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        def before(value: Value, kind: str, **fields: str) -> Any:
            return source(graph, unviewed(graph, value, Reshape), kind, **fields)

        gating = before(node.inputs["src"], "binary", alg="mul")
        if gating and is_plain(node) and _split_halves(graph, gating):
            return self.rewrite(graph, node)
        for gated, raised in operand_orders(gating) if is_plain(node) else ():
            activation, up = before(gated, "eltwise"), before(raised, "matmul")
            gate = activation and before(activation.inputs["src"], "matmul")
            if gate and up and gate is not up and gate.inputs["src"] is up.inputs["src"] and gated.dims == raised.dims:
                return self._merge(graph, gate, activation, up, gating, node)

    def _merge(self, graph: Rewriter, gate: Node, activation: Node, up: Node, gating: Node, down: Node) -> None:
        assert isinstance(activation.op, prims.Eltwise)
        x, inner, products = gate.inputs["src"], [gate, activation, up, gating], (gate, up, down)
        weights = {
            f"weights_{name}": each.inputs["weights"]
            for name, each in zip(("gate", "up", "down"), products, strict=True)
        }
        prims.require((activation.op.alg, activation.op.alpha) in _GATES, "gated_mlp has no {}", activation.op.alg)
        prims.require(not any("bias" in each.inputs for each in products), "gated_mlp has no biases")
        inner += [view for each in inner for path in paths_from(graph, each.result) for view in path[:-1]]
        prims.require(all(graph.sole_consumer(each.result) for each in inner), "a value inside it is needed elsewhere")
        prims.require(gate.attr == up.attr == down.attr, "its products have different math modes")
        types = {value.dtype for value in (x, gating.result, *weights.values())}
        prims.require(len(types) == 1 and is_wide_float(down.result.dtype), "its tensors are not of one float type")
        is_matrices = all(len(value.dims) == 2 for value in weights.values()) and gate.result.dims == up.result.dims
        is_matrices = is_matrices and down.inputs["src"].dims == up.result.dims
        prims.require(is_matrices and down.result.dims == x.dims, "its weights are not matrices that lead back to x")
        descs = [value.desc for value in (x, *weights.values())]
        op = prims.GatedMlp(*descs, activation=activation.op.alg, dst_dtype=down.result.dtype)
        graph.replace([*inner, down], [Node.of(op, down.attr, src=x, **weights, dst=down.result)])


def _split_halves(graph: Rewriter, gating: Node) -> bool:
    """If the gate and the up projection are slices of one product, gives each its own, on a slice of the weights."""
    for gated, raised in operand_orders(gating):
        activation = source(graph, gated, "eltwise")
        if not activation or (activation.op.alg, activation.op.alpha) not in _GATES:
            continue
        halves = [graph.producer(each) for each in (activation.inputs["src"], raised)]
        slices = [each for each in halves if each and isinstance(each.op, Slice)]
        if len(set(slices)) == 2 and (product := _sliced_product(graph, slices)):
            for each in slices:
                new, columns, x = Nodes(), cast(Slice, each.op).ranges[-1], product.inputs["src"]
                parts = {
                    name: new.add(Slice((*[span(0, size) for size in value.dims[:-1]], columns)), src=value)
                    for name, value in product.inputs.items()
                    if name != "src"
                }
                op = prims.Matmul(
                    x.desc, parts["weights"].desc, parts["bias"].desc if "bias" in parts else None, dst_dtype=x.dtype
                )
                new.give(new.add(op, product.attr, src=x, **parts), each.result)
                graph.replace([each], [dataclasses.replace(node, origins=product.origins) for node in new])
            return True
    return False


def _sliced_product(graph: Rewriter, slices: Sequence[Node]) -> Node | None:
    """The matmul that only they read, if each takes a run of its columns."""
    whole = slices[0].inputs["src"]
    product = source(graph, unviewed(graph, whole, Reshape), "matmul")
    if not product or readers_of(graph, product.result) != graph.ordered(slices) or graph.is_output(whole):
        return None
    is_columns = all(each.inputs["src"] is whole and each.result.dims[:-1] == whole.dims[:-1] for each in slices)
    is_columns = is_columns and all(part.step == 1 for each in slices for part in cast(Slice, each.op).ranges)
    ends = {value.dims[-1:] for name, value in product.inputs.items() if name != "src"}
    is_dense = len(product.inputs["weights"].dims) == 2 and product.inputs["src"].dtype == whole.dtype
    return product if is_columns and is_dense and ends == {whole.dims[-1:]} else None


class Siblings(Fusion):
    """Horizontal fusion: q, k and v read their input once, in one launch. Each is then a slice of the result."""

    name = "sibling_products"

    def run(self, graph: Rewriter) -> None:
        families: dict[Hashable, list[Node]] = {}
        for node in graph.nodes():
            if (key := _family(graph, node)) is not None:
                families.setdefault(key, []).append(node)
        for family in [family for family in families.values() if len(family) > 1]:
            reasons = {node: _why_apart(graph, node) for node in family}
            for node in [node for node in family if reasons[node]]:
                graph.note(node, self.name, str(reasons[node]))
            if len(members := [node for node in family if not reasons[node] and node in graph]) > 1:
                graph.replace(members, _merged(members))


def _family(graph: Rewriter, node: Node) -> Hashable | None:
    """Equal for the products that differ only in their weights and biases."""
    op = node.op
    if op.kind not in ("matmul", "inner_product", "convolution") or graph.is_constant(node.result) or node.impl:
        return None
    assert isinstance(op, prims.Matmul | prims.InnerProduct | prims.Convolution)
    if not op.is_forward or node.inputs.keys() - {"src", "weights", "bias"} or node.attr.scales or node.attr.dropout:
        return None
    weights, bias = node.inputs["weights"], node.inputs.get("bias")
    if isinstance(op, prims.Matmul):
        if len(weights.dims) != 2 or (bias and bias.dims != weights.dims[1:]):
            return None
        geometry: Hashable = ()
    else:
        if getattr(op, "groups", 1) != 1 or len(weights.dims) != len(op.src.dims):
            return None
        fields = [
            getattr(op, name, None) for name in ("stride", "padding", "padding_mode", "dilation", "flip", "alpha")
        ]
        geometry = (weights.dims[1:], *fields)
    return op.kind, node.inputs["src"], node.attr, weights.dtype, bias and bias.dtype, node.result.dtype, geometry


def _why_apart(graph: Rewriter, node: Node) -> str | None:
    if not all(graph.is_constant(value) for name, value in node.inputs.items() if name != "src"):
        return "its weights are read at each call. As a prims.constant, they could be concatenated with its siblings'"
    if graph.is_output(node.result) or any(isinstance(each.op, Update) for each in graph.consumers(node.result)):
        return "it writes straight to its destination, which a slice of a wider result would be copied to"
    if node.result.dims[_axes(node)[1]] * node.result.dtype.bits % (8 * _SLICE_BYTES):
        return f"its channels do not fill whole {_SLICE_BYTES} bytes"
    return None


def _axes(node: Node) -> tuple[int, int]:
    """That of the output channels, in the weights and in the result."""
    return (1, len(node.result.dims) - 1) if node.op.kind == "matmul" else (0, 1)


def _merged(members: Sequence[Node]) -> Nodes:
    first, new = members[0], Nodes()
    assert isinstance(first.op, prims.Operation)
    weights_axis, axis = _axes(first)

    def joined(name: str, along: int) -> Value:
        parts = {f"src{index}": member.inputs[name] for index, member in enumerate(members)}
        return new.add(prims.Concat([part.desc for part in parts.values()], along), **parts)

    tensors = {"weights": joined("weights", weights_axis)} | (
        {"bias": joined("bias", 0)} if "bias" in first.inputs else {}
    )
    op = first.op.replace(
        **{name: value.desc for name, value in tensors.items()}, dst=None, dst_dtype=first.result.dtype
    )
    whole = new.add(op, first.attr, src=first.inputs["src"], **tensors)
    start = 0
    for member in members:
        new.add(Slice.along(whole.dims, axis, start, member.result.dims[axis]), src=whole, dst=member.result)
        start += member.result.dims[axis]
    return new
