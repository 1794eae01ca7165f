"""The references of matmul, gemm, inner product and the gated MLP."""

from typing import Any

import numpy
from numpy.typing import NDArray

import prims
from prims.memory.rounding import nearest

from .base import Arguments, Reference, load_factors
from .pointwise import eltwise_forward


class Matmul(Reference):
    name = "reference:matmul"
    kind = "matmul"

    def compute(self, op: prims.Matmul, args: Arguments) -> dict[str, NDArray]:
        src, weights = load_factors(op, args)
        return {"dst": src @ weights}


class Gemm(Reference):
    name = "reference:gemm"
    kind = "gemm"

    def compute(self, op: prims.Gemm, args: Arguments) -> dict[str, NDArray]:
        if op.alpha == 0:
            return {"dst": numpy.zeros(op.dst.dims)}
        a, b = load_factors(op, args)
        return {"dst": (a.swapaxes(-1, -2) if op.transa else a) @ (b.swapaxes(-1, -2) if op.transb else b)}


class InnerProduct(Reference):
    name = "reference:inner_product"
    kind = "inner_product"

    def compute(self, op: prims.InnerProduct, args: Arguments) -> dict[str, NDArray]:
        first, second = load_factors(op, args)
        if op.is_forward:
            features = range(1, op.src.ndim)
            return {"dst": numpy.tensordot(first, second, (features, features))}
        if op.prop == "backward_data":
            return {"diff_src": numpy.tensordot(first, second, (1, 0))}
        gradients = {"diff_weights": numpy.tensordot(second, first, (0, 0))}
        return gradients if op.diff_bias is None else gradients | {"diff_bias": second.sum(axis=0)}


class GatedMlp(Reference):
    name = "reference:gated_mlp"
    kind = "gated_mlp"

    def compute(self, op: prims.GatedMlp, args: Arguments) -> dict[str, NDArray]:
        return {"dst": gated_mlp(op, *[args.load(name) for name in op.factors])}


def gated_mlp(op: prims.GatedMlp | prims.Moe, src: NDArray, gate: NDArray, up: NDArray, down: NDArray) -> NDArray:
    activated = eltwise_forward(op.gate.alg, src @ gate, op.gate.alpha, op.gate.beta)
    return nearest(activated * (src @ up), op.intermediate_dtype) @ down


class Projection(Reference):
    name = "reference:projection"
    kind = "projection"

    def compute(self, op: Any, args: Arguments) -> dict[str, NDArray]:
        x = args.load("src")
        if op.eps is not None:
            x = x / numpy.sqrt((x * x).mean(-1, keepdims=True) + op.eps)
            x = nearest(x * args.load("norm_scale") if op.norm_scale else x, op.src.dtype)
        gate = op.gate
        gain = eltwise_forward(gate.alg, x @ args.load("weights_gate"), gate.alpha, gate.beta) if op.weights_gate else 1
        return {"dst": gain * (x @ args.load("weights"))}
