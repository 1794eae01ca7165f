"""Batch-norm folding. After a product, inference batch norm is a gain and a shift for each output channel.

With constant weights they go into the weights and the bias. Otherwise they become nodes that the epilogue takes.
"""

import numpy
from numpy.typing import NDArray

import prims
from prims.graph import Fusion, Literal, Node, Rewriter, Value, View
from prims.memory.rounding import limits

from ..matching import Nodes, is_plain, is_wide_float, source, uncast, values_of

_PRODUCTS = ("convolution", "deconvolution", "inner_product", "matmul")
_VECTORS = {"scale": 1.0, "shift": 0.0, "mean": 0.0, "variance": 1.0, "bias": 0.0}  # each with what stands for none


class BatchNormFolding(Fusion):
    name = "batch_norm_folding"
    kinds = ("batch_normalization",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        norm, x = node.op, node.inputs["src"]
        assert isinstance(norm, prims.BatchNormalization)
        product = graph.producer(x)
        if product is None or product.op.kind not in _PRODUCTS or not norm.is_forward:
            return
        prims.require(norm.global_stats, "it takes its statistics from the whole of the product's result")
        prims.require(is_plain(node) and is_wide_float(x.dtype), "it is quantized, or has attributes")
        prims.require(graph.sole_consumer(x) and node.inputs.get("src1") is not x, "its input is needed elsewhere")

        new, real = Nodes(), norm.real_dtype()
        folded = _folded(graph, new, product, node, real) if is_plain(product) else None
        y = folded or _spelled_out(new, node, real)
        if "src1" in node.inputs:
            y = new.binary("add", y, node.inputs["src1"], real)
        if norm.relu:
            y = new.add(prims.Eltwise(y.desc, "relu"), src=y)
        new.give(y, node.result)
        graph.replace([product, node] if folded else [node], new)


def _spelled_out(new: Nodes, node: Node, real: prims.DType) -> Value:
    """(x - mean) * gain + shift. The gain is a vector, which costs a small kernel unless it is constant.

    If x has 16 bits, the mean goes into the shift. What that cancels in f32 is far less than the rounding of x.
    """
    assert isinstance(node.op, prims.BatchNormalization)
    x, variance = node.inputs["src"], node.inputs["variance"]
    padded = new.add(prims.Eltwise(variance.desc, "linear", 1.0, node.op.eps, dst_dtype=real), src=variance)
    gain = new.add(prims.Eltwise(padded.desc, "rsqrt"), src=padded)
    if "scale" in node.inputs:
        gain = new.binary("mul", gain, node.inputs["scale"], real)
    steps = [("sub", mean := node.inputs["mean"]), ("mul", gain), ("add", shift := node.inputs.get("shift"))]
    if x.dtype.bits == 16 and node.op.eps > 0:
        moved = new.binary("mul", mean, gain, real)
        steps = [("mul", gain), ("add", new.binary("sub", shift, moved, real)) if shift else ("sub", moved)]
    for alg, vector in [
        (alg, new.reshape(each, (*each.dims, *[1] * (len(x.dims) - 2)))) for alg, each in steps if each
    ]:
        x = new.binary(alg, x, vector, real)
    return x


def _folded(graph: Rewriter, new: Nodes, product: Node, node: Node, real: prims.DType) -> Value | None:
    """The product on scaled weights, or None if those are not constant, or their type could not hold them."""
    op, weights = product.op, product.inputs["weights"]
    assert isinstance(op, prims.Operation) and isinstance(node.op, prims.BatchNormalization)
    channels, given = node.op.channels, {**node.inputs, "bias": product.inputs.get("bias")}
    found = {name: values_of(graph, value) if (value := given.get(name)) else none for name, none in _VECTORS.items()}
    dims, largest = _gain_dims(op, weights.dims, channels), _largest(graph, weights)
    if dims is None or largest is None or op.real_dtype() != real or any(each is None for each in found.values()):
        return None
    if op.kind == "matmul" and (len(product.result.dims) != 2 or (given["bias"] and given["bias"].dims != (channels,))):
        return None
    scale, shift, mean, variance, bias = (numpy.asarray(each).astype(numpy.float64) for each in found.values())
    with numpy.errstate(all="ignore"):
        gain = scale / numpy.sqrt(variance + node.op.eps)
        bias = ((bias - mean) * gain + shift).astype(real.numpy)
    if not (_holds(weights.dtype, largest * abs(gain)) and numpy.isfinite(bias).all()):
        return None

    # Weights that were converted from a wider type are scaled before that, and so rounded once.
    wide = original if (original := uncast(graph, weights)).dtype.bits > weights.dtype.bits else weights
    scaled = new.binary("mul", wide, new.literal(gain.astype(real.numpy).reshape(dims)), weights.dtype)
    tensors = {"weights": scaled, "bias": new.literal(bias)}
    op = op.replace(**{name: value.desc for name, value in tensors.items()}, dst=None, dst_dtype=real)
    return new.add(op, product.attr, src=product.inputs["src"], **tensors)


def _gain_dims(op: prims.Operation, dims: tuple[int, ...], channels: int) -> tuple[int, ...] | None:
    """The dims under which one gain for each output channel broadcasts to the weights."""
    axes = [axis for axis, carried in op.carried_axes("weights").items() if carried == 1]
    if len(axes) != 1 or dims[axes[0]] != channels:
        return None
    return tuple(size if axis in axes else 1 for axis, size in enumerate(dims))


def _largest(graph: Rewriter, weights: Value) -> float | None:
    """A bound on their magnitudes, if they are floats from a literal."""
    value = weights
    while (node := graph.producer(value)) and (isinstance(node.op, View) or source(graph, value, "reorder")):
        value = node.inputs["src"]
    if node is None or not isinstance(node.op, Literal) or not all(map(is_wide_float, (value.dtype, weights.dtype))):
        return None
    return node.op.largest if node.op.largest <= limits(weights.dtype).highest else None


def _holds(dtype: prims.DType, peaks: NDArray) -> bool:
    """Whether no channel's weights overflow, or sink among the subnormals and lose their precision."""
    held = limits(dtype)
    return bool(((peaks == 0) | ((held.least / held.roundoff <= peaks) & (peaks <= held.highest))).all())
