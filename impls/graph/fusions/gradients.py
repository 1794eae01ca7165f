"""The gradient of a layer normalization, spelled out where what follows it can then share its pass over memory.

Under mixed precision that is a residual's gradient, a cast for the next product, and that product's bias's gradient.
"""

import prims
from prims.graph import Fusion, Node, Rewriter, Value
from prims.memory import dtypes

from ..matching import ELEMENTWISE, Nodes, is_wide_float, readers_of

_MAX_LENGTH, _LENGTH_MULTIPLE = 4096, 8  # of the rows that a persistent kernel holds as vectors


class NormalizationGradients(Fusion):
    name = "normalization_gradients"
    kinds = ("layer_normalization",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        op = node.op
        assert isinstance(op, prims.LayerNormalization)
        if op.is_forward or op.global_stats or node.attr.demands or not _has_second_result(graph, node.result):
            return
        tensors, length = [*node.inputs.values(), *node.outputs.values()], op.channels
        prims.require(op.real_dtype() == dtypes.f32 and all(is_wide_float(each.dtype) for each in tensors), "its types")
        is_short = length <= _MAX_LENGTH and length % _LENGTH_MULTIPLE == 0 and op.src.size > length > 0
        is_inner = all(node.inputs[name].desc.strides[-1] == 1 for name in ("src", "diff_dst"))
        prims.require(is_short and is_inner, "its rows are too long, or no vectors, to hold beside more sums")
        graph.replace([node], _spelled_out(node, op))


def _has_second_result(graph: Rewriter, value: Value) -> bool:
    """Whether an elementwise operation reads a value of the chain that follows it, which is needed elsewhere too."""
    while len(readers := readers_of(graph, value)) == 1 and readers[0].op.kind in ELEMENTWISE:
        if graph.is_output(value):
            return True
        value = readers[0].result
    return any(each.op.kind in ELEMENTWISE and each.result.desc.size == value.desc.size for each in readers)


def _spelled_out(node: Node, op: prims.LayerNormalization) -> Nodes:
    new, given, rank = Nodes(), node.inputs, op.src.ndim

    def apply(alg: str, a: Value, b: Value) -> Value:
        return new.binary(alg, a, b, dtypes.f32)

    def function(x: Value, alg: str, *constants: float) -> Value:
        return new.add(prims.Eltwise(x.desc, alg, *constants, dst_dtype="f32"), src=x)

    def mean(x: Value) -> Value:
        return new.add(prims.Reduction(x.desc, "mean", rank - 1, keepdims=True), src=x)

    def per_row(name: str) -> Value:
        return new.reshape(given[name], (*op.src.dims[:-1], 1))

    dy, variance = (
        new.add(prims.Reorder(given["diff_dst"].desc, dst_dtype="f32"), src=given["diff_dst"]),
        per_row("variance"),
    )
    # A variance that has overflowed gives NaN, as it does in the normalization's own kernels.
    rstd = function(apply("add", function(variance, "linear", 1, op.eps), function(variance, "linear", 0, 0)), "rsqrt")
    centred = given["src"] if op.rms else apply("sub", given["src"], per_row("mean"))
    g = apply("mul", dy, given["scale"]) if "scale" in given else dy
    moment, projected = mean(apply("mul", g, centred)), g if op.rms else apply("sub", g, mean(g))
    slope, normal = apply("mul", moment, rstd), apply("mul", centred, rstd)
    for name in [name for name in ("diff_scale", "diff_shift") if name in node.outputs]:
        terms, result = apply("mul", dy, normal) if name == "diff_scale" else dy, node.outputs[name]
        total = prims.Reduction(terms.desc, "sum", tuple(range(rank - 1)), dst=result.desc.like())
        new.add(total, src=terms, dst=result)
    new.binary("mul", apply("sub", projected, apply("mul", normal, slope)), rstd, node.result.dtype, dst=node.result)
    return new
