"""softmax(scale * q @ k.T + mask) @ v, written out, as one FlashAttention kernel that never stores the scores."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import prims
from prims import symbolic
from prims.graph import Broadcast, Fusion, Node, Permute, Reshape, Rewriter, Value

from .matching import Nodes, factors, is_plain, is_tuned, is_wide_float, operand_orders, source, uncast

_MAX_MASKS = 2  # that are added, such as a position bias and a window


class Attention(Fusion):
    name = "attention"
    kinds = ("matmul",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        probabilities = _matrices(graph, node.inputs["src"])
        softmax = source(graph, probabilities[-1], "softmax", log=False, axis=len(probabilities[-1].dims) - 1)
        if not softmax or not is_plain(node) or "bias" in node.inputs:
            return
        for path, masks in _unmasked(graph, softmax.inputs["src"]):
            scale, found = factors(graph, path[-1])
            if len(found) != 1 or not math.isfinite(scale):
                continue
            path = [*probabilities, *path, *_matrices(graph, found[0])]
            product = source(graph, path[-1], "matmul", bias=None)
            if product and all(_has_rows_of(each, node.inputs["src"]) for each in path):
                prims.require(all(map(graph.sole_consumer, path)), "its scores or probabilities are needed elsewhere")
                return graph.replace([node], _sdpa(graph, product, softmax, node, scale, masks))


class _Mask(NamedTuple):
    value: Value
    dims: tuple[int, ...]  # of the scores that it broadcasts to


def _has_rows_of(value: Value, other: Value) -> bool:
    return value.dims[-2:] == other.dims[-2:] and value.desc.size == other.desc.size


def _matrices(graph: Rewriter, value: Value, is_cast_skipped: bool = True) -> list[Value]:
    """The value, and what it was before each cast and each regrouping of its batch dims, as a `bmm` needs them."""
    path = [value]
    while node := graph.producer(path[-1]):
        is_regrouped = isinstance(node.op, Reshape) and _has_rows_of(node.inputs["src"], value)
        if not is_regrouped and not (is_cast_skipped and uncast(graph, path[-1]) is not path[-1]):
            break
        path.append(node.inputs["src"])
    return path


def _unmasked(graph: Rewriter, scores: Value, most: int = _MAX_MASKS) -> Iterator[tuple[list[Value], list[_Mask]]]:
    """Each way to see them as other scores under masks, with the values on the way there."""
    path = _matrices(graph, scores)
    if select := source(graph, scores := path[-1], "binary", alg="select"):
        condition = select.inputs["src2"]
        if graph.number(select.inputs["src1"]) == -math.inf and condition.dtype.kind == "bool" and most == _MAX_MASKS:
            yield [*path, *_matrices(graph, select.inputs["src0"])], [_Mask(condition, scores.dims)]
        return
    yield path, []
    for each, mask in operand_orders(source(graph, scores, "binary", alg="add")) if most else ():
        for rest, masks in _unmasked(graph, each, most - 1) if is_wide_float(mask.dtype) else ():
            yield [*path, *rest], [*masks, _Mask(mask, scores.dims)]


def _sdpa(graph: Rewriter, product: Node, softmax: Node, node: Node, scale: float, masks: Sequence[_Mask]) -> Nodes:
    operands, result = [product.inputs["src"], product.inputs["weights"], node.inputs["weights"]], node.result
    # In their own four dims they need no copy, as they may for one batch dim.
    unmerged = [_matrices(graph, each, is_cast_skipped=False)[-1] for each in operands]
    if len({each.dims[:-2] for each in unmerged}) == 1 and len(unmerged[0].dims) == 4:
        operands = unmerged
    queries, keys, values = operands
    gain, found = factors(graph, queries)
    if len(found) == 1 and (found[0].dims, found[0].dtype) == (queries.dims, queries.dtype) and math.isfinite(gain):
        queries, scale = found[0], scale * gain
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
    batch, heads = queries.dims[:2] if operands is unmerged else _four(result.dims)[:2]
    is_batched = queries.dims[:2] == (batch, heads) and keys.dims[:2] == values.dims[:2] and keys.dims[0] == batch
    prims.require(is_batched and keys.dims[2], "its batch dims broadcast")

    assert isinstance(softmax.op, prims.Softmax)
    tensors = {"queries": queries, "keys": keys, "values": values}
    for mask in [_regrouped(new, each, (batch, heads, *each.dims[-2:])) for each in masks]:
        tensors["mask"] = new.binary("add", tensors["mask"], mask, softmax.result.dtype) if "mask" in tensors else mask
    descs = {name: value.desc for name, value in tensors.items()}
    op = prims.Sdpa(**descs, scale=scale, inf_as_zero=softmax.op.inf_as_zero, dst_dtype=result.dtype)  # type: ignore[arg-type]
    if graph.target.engine != "cpu":
        prims.require(symbolic.guarded(is_tuned, op, node.attr, graph.target), "no tuned kernel takes it as attention")

    new.give(new.add(op, node.attr, **tensors), result)
    return new


def _regrouped(new: Nodes, mask: _Mask, dims: tuple[int, ...]) -> Value:
    """As one that broadcasts to `dims`."""
    if _four(mask.dims) == dims or len(mask.value.dims) <= 2:
        return mask.value
    return new.reshape(new.add(Broadcast(mask.dims), src=mask.value), dims)


def _four(dims: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(dims)) + dims
