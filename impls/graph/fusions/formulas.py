"""Idiom recognition: GELU, swish, softmax, and layer and RMS normalization, written out as their formulas.

Only the last node of a formula is replaced. The others are dropped if nothing else reads them.
"""

import math

import prims
from prims.graph import Fusion, Node, Rewriter, Value

from ..matching import are_close, factors, is_plain, is_wide_float, offset, operand_orders, polynomial, source, uncast

_TANH_GAIN = math.sqrt(2 / math.pi)
_GELUS = {  # by the function in 0.5 * x * (1 + f(p(x))): the algorithm, and the coefficients of p
    "erf": ("gelu_erf", (0, math.sqrt(0.5))),
    "tanh": ("gelu_tanh", (0, _TANH_GAIN, 0, 0.044715 * _TANH_GAIN)),
}


class Activations(Fusion):
    name = "activation_formulas"
    kinds = ("binary", "eltwise")

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        gain, found = factors(graph, result := node.result)
        for x, gate in (found, found[::-1]) if len(found) == 2 else ():
            x = uncast(graph, x)
            if x.dims == result.dims and is_wide_float(x.dtype) and (named := _activation(graph, gain, x, gate)):
                op = prims.Eltwise(x.desc, *named, dst_dtype=result.dtype)
                return graph.replace([node], [Node.of(op, node.attr, src=x, dst=result)])


def _activation(graph: Rewriter, gain: float, x: Value, gate: Value) -> tuple[str, float | None] | None:
    """The algorithm that gain * x * gate is, and its alpha."""
    if (sigmoid := source(graph, gate, "eltwise", alg="logistic")) and gain == 1:
        slope = polynomial(graph, sigmoid.inputs["src"], x)
        return ("swish", float(slope[1])) if slope is not None and len(slope) == 2 and slope[0] == 0 else None
    if (shifted := offset(graph, gate)) is None:
        return None
    a, b, term = shifted
    inner_gain, found = factors(graph, term)
    if len(found) == 1 and (curve := source(graph, found[0], "eltwise")) and curve.op.alg in _GELUS:
        alg, coefficients = _GELUS[curve.op.alg]
        is_half = gain * b == 0.5 == gain * a * inner_gain
        if is_half and are_close(polynomial(graph, curve.inputs["src"], x), coefficients, x.dtype):
            return alg, None
    return None


class Normalizations(Fusion):
    name = "normalization_formulas"
    kinds = ("binary",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        if not is_plain(node) or not is_wide_float(node.result.dtype):
            return
        if new := _softmax(graph, node) or _layer_norm(graph, node) or _affine(graph, node):
            graph.replace([node], [new])


def _softmax(graph: Rewriter, node: Node) -> Node | None:
    """exp(x - max(x)) / sum(exp(x - max(x)))."""
    assert isinstance(node.op, prims.Binary)
    powers, total = node.inputs["src0"], source(graph, node.inputs["src1"], "reduction", alg="sum", keepdims=True)
    if node.op.alg != "div" or not total or total.inputs["src"] is not powers or len(total.op.axis) != 1:
        return None
    exp = source(graph, powers, "eltwise", alg="exp")
    shifted = exp and source(graph, exp.inputs["src"], "binary", alg="sub")
    peak = shifted and source(graph, shifted.inputs["src1"], "reduction", alg="max", keepdims=True, axis=total.op.axis)
    if not peak or (x := peak.inputs["src"]) is not shifted.inputs["src0"] or not is_wide_float(x.dtype):
        return None
    return Node.of(prims.Softmax(x.desc, total.op.axis[0], dst_dtype=node.result.dtype), src=x, dst=node.result)


def _layer_norm(graph: Rewriter, node: Node) -> Node | None:
    """centered / sqrt(mean(centered ** 2) + eps), where centered is x - mean(x), or for RMS normalization x."""
    assert isinstance(node.op, prims.Binary)
    for centered, spread in operand_orders(node)[: {"mul": 2, "div": 1}.get(node.op.alg, 0)]:
        if (root := source(graph, spread, "eltwise")) is None:
            continue
        power = {"sqrt": 0.5, "rsqrt": -0.5, "pow": root.op.beta * (root.op.alpha == 1)}.get(root.op.alg)
        gain, eps, variance = offset(graph, root.inputs["src"]) or (1, 0.0, root.inputs["src"])
        if power != (0.5 if node.op.alg == "div" else -0.5) or gain != 1 or not eps >= 0:
            continue
        gain, found = factors(graph, squares) if (squares := _row_mean(graph, variance)) else (0, [])
        centered = uncast(graph, centered)
        if gain != 1 or [uncast(graph, each) for each in found] != [centered, centered]:
            continue
        x, is_rms = centered, True
        if (sub := source(graph, centered, "binary", alg="sub")) and (mean := _row_mean(graph, sub.inputs["src1"])):
            x, is_rms = (own, False) if (own := uncast(graph, sub.inputs["src0"])) is uncast(graph, mean) else (x, True)
        if x.dims == node.result.dims and is_wide_float(x.dtype):
            op = prims.LayerNormalization(x.desc, rms=is_rms, eps=eps, dst_dtype=node.result.dtype)
            return Node.of(op, src=x, dst=node.result)
    return None


def _affine(graph: Rewriter, node: Node) -> Node | None:
    """A product with a vector, or a sum with one, as the scale or the shift of the normalization before it."""
    assert isinstance(node.op, prims.Binary)
    role = {"mul": "scale", "add": "shift"}.get(node.op.alg, "")
    for normalized, vector in operand_orders(node) if role else ():
        norm = source(graph, normalized, "layer_normalization", shift=None)
        is_free = norm and role not in norm.inputs and graph.sole_consumer(normalized)
        if is_free and vector.dims == normalized.dims[-1:] and is_wide_float(vector.dtype):
            op = norm.op.replace(**{role: vector.desc}, dst=None, dst_dtype=node.result.dtype)
            if op.real_dtype() == norm.op.real_dtype():
                return Node.of(op, norm.attr, **norm.inputs, **{role: vector}, dst=node.result)
    return None


def _row_mean(graph: Rewriter, value: Value) -> Value | None:
    """What it is the mean of, along the last axis."""
    mean = source(graph, value, "reduction", alg="mean", keepdims=True, axis=(len(value.dims) - 1,))
    return mean and mean.inputs["src"]
