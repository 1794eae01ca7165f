"""softmax(scale * q @ k.T + mask) @ v, written out, as one FlashAttention kernel that never stores the scores."""

import math

import prims
from prims import symbolic
from prims.graph import Fusion, Node, Permute, Rewriter, Value

from .matching import Nodes, factors, is_plain, is_tuned, is_wide_float, operand_orders, source, uncast


class Attention(Fusion):
    name = "attention"
    kinds = ("matmul",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        probabilities = uncast(graph, node.inputs["src"])
        softmax = source(graph, probabilities, "softmax", log=False, axis=len(probabilities.dims) - 1)
        if not softmax or not is_plain(node) or "bias" in node.inputs:
            return
        scores = uncast(graph, softmax.inputs["src"])
        for unmasked, mask in _unmasked(graph, scores):
            scale, found = factors(graph, unmasked)
            product = source(graph, uncast(graph, found[0]), "matmul", bias=None) if len(found) == 1 else None
            if product and product.result.dims == scores.dims and math.isfinite(scale):
                kept = (probabilities, node.inputs["src"], softmax.inputs["src"], scores, unmasked, product.result)
                prims.require(all(map(graph.sole_consumer, kept)), "its scores or probabilities are needed elsewhere")
                return graph.replace([node], _sdpa(graph, product, softmax, node, scale, mask))


def _unmasked(graph: Rewriter, scores: Value) -> list[tuple[Value, Value | None]]:
    """Each way to see them as other scores under a mask."""
    if select := source(graph, scores, "binary", alg="select"):
        condition = select.inputs["src2"]
        is_hiding = graph.number(select.inputs["src1"]) == -math.inf and condition.dtype.kind == "bool"
        return [(uncast(graph, select.inputs["src0"]), condition)] if is_hiding else []
    added = operand_orders(source(graph, scores, "binary", alg="add"))
    return [(scores, None), *[(uncast(graph, each), mask) for each, mask in added if is_wide_float(mask.dtype)]]


def _sdpa(graph: Rewriter, product: Node, softmax: Node, node: Node, scale: float, mask: Value | None) -> Nodes:
    queries, keys, values, result = (
        product.inputs["src"],
        product.inputs["weights"],
        node.inputs["weights"],
        node.result,
    )
    types = {queries.dtype, keys.dtype, values.dtype}
    is_uniform = len(types) == 1 and is_wide_float(queries.dtype) and is_wide_float(result.dtype)
    prims.require(is_uniform, "its queries, keys and values are not of one float type")
    prims.require(node.inputs["src"].dtype.bits <= values.dtype.bits, "its probabilities are wider than its values")
    prims.require(
        softmax.result.dtype.bits <= max(32, values.dtype.bits), "its softmax is in f64, and its values are not"
    )
    prims.require(product.attr == node.attr, "its products have different math modes")
    prims.require(len(result.dims) <= 4 and result.desc.size, "its result has the dims {}", result.dims)

    new = Nodes()
    queries, keys, values = (new.reshape(each, _four(each.dims)) for each in (queries, keys, values))
    keys = new.add(Permute((0, 1, 3, 2)), src=keys)
    batch, heads = _four(result.dims)[:2]
    is_batched = queries.dims[:2] == (batch, heads) and keys.dims[:2] == values.dims[:2] and keys.dims[0] == batch
    prims.require(is_batched and keys.dims[2], "its batch dims broadcast")

    assert isinstance(softmax.op, prims.Softmax)
    tensors = {"queries": queries, "keys": keys, "values": values} | ({"mask": mask} if mask else {})
    descs = {name: value.desc for name, value in tensors.items()}
    op = prims.Sdpa(**descs, scale=scale, inf_as_zero=softmax.op.inf_as_zero, dst_dtype=result.dtype)  # type: ignore[arg-type]
    if graph.target.engine != "cpu":
        prims.require(symbolic.guarded(is_tuned, op, node.attr, graph.target), "no tuned kernel takes it as attention")

    new.give(new.add(op, node.attr, **tensors), result)
    return new


def _four(dims: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(dims)) + dims
