"""softmax(scale * q @ k.T + mask) @ v, written out, as one FlashAttention kernel that never stores the scores."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

import prims
from prims import symbolic
from prims.graph import Broadcast, Fusion, Node, Permute, Reshape, Rewriter, Slice, Value, span

from ..matching import Nodes, factors, is_plain, is_tuned, is_wide_float, operand_orders, source, uncast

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
    hides: bool = False  # where it is true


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
        for kept, other in operand_orders(select) if condition.dtype.kind == "bool" and most == _MAX_MASKS else ():
            if graph.number(other) == -math.inf:
                mask = _Mask(condition, scores.dims, hides=other is select.inputs["src0"])
                yield [*path, *_matrices(graph, kept)], [mask]
        return
    yield path, []
    for each, added in operand_orders(source(graph, scores, "binary", alg="add")) if most else ():
        for rest, masks in _unmasked(graph, each, most - 1) if is_wide_float(added.dtype) else ():
            yield [*path, *rest], [*masks, _Mask(added, scores.dims)]


def _sdpa(graph: Rewriter, product: Node, softmax: Node, node: Node, scale: float, masks: Sequence[_Mask]) -> Nodes:
    operands, result = [product.inputs["src"], product.inputs["weights"], node.inputs["weights"]], node.result
    # In their own four dims they need no copy, as they may for one batch dim.
    paths = [_matrices(graph, each, is_cast_skipped=False) for each in operands]
    unmerged = [next((each for each in path if len(each.dims) == 4), path[0]) for path in paths]
    if len({each.dims[:-2] for each in unmerged}) == 1 and len(unmerged[0].dims) == 4:
        operands = unmerged
    queries, keys, values = operands
    gain, found = factors(graph, queries)  # such as 1 / sqrt(D). A far smaller one may be there to prevent an overflow
    if len(found) == 1 and (found[0].dims, found[0].dtype) == (queries.dims, queries.dtype) and 2**-8 <= gain <= 1:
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
    if masks:
        total = _total(new, masks, softmax.inputs["src"].dtype)
        tensors["mask"] = _regrouped(new, total, (batch, heads, *total.dims[-2:]))
    descs = {name: value.desc for name, value in tensors.items()}
    op = prims.Sdpa(**descs, scale=scale, inf_as_zero=softmax.op.inf_as_zero, dst_dtype=result.dtype)  # type: ignore[arg-type]
    if graph.target.engine != "cpu":
        prims.require(symbolic.guarded(is_tuned, op, node.attr, graph.target), "no tuned kernel takes it as attention")

    new.give(new.add(op, node.attr, **tensors), result)
    return new


def _total(new: Nodes, masks: Sequence[_Mask], dtype: prims.DType) -> _Mask:
    """One mask that does what these do. They are added while they are small."""
    total, *others = masks
    if total.hides:
        return _Mask(new.binary("eq", total.value, new.literal(numpy.zeros((), bool)), total.value.dtype), total.dims)
    for other in others:
        a, b = _regrouped(new, total, other.dims), other.value
        dst = prims.MemoryDesc(prims.Binary(a.desc, b.desc, "add").dst.dims, dtype)
        total = _Mask(new.add(prims.Binary(a.desc, b.desc, "add", dst=dst), src0=a, src1=b), other.dims)
    return total


def _regrouped(new: Nodes, mask: _Mask, dims: tuple[int, ...]) -> Value:
    """As one that broadcasts to `dims`."""
    if _four(mask.dims) == _four(dims) or len(mask.value.dims) <= 2:
        return mask.value
    whole = new.reshape(new.add(Broadcast(mask.dims), src=mask.value), dims)
    sizes = [size if stride else 1 for size, stride in zip(dims, whole.desc.strides, strict=True)]
    return new.add(Slice(tuple([span(0, size) for size in sizes])), src=whole)


def _four(dims: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(dims)) + dims
