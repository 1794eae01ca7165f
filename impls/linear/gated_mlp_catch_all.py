"""The catch-alls of the gated MLP and of the mixture of experts."""

import math

import prims
from prims import codegen
from prims.codegen import longs
from prims.kinds.gemm.projection import Projection
from prims.memory import dtypes

from ..common.catch_all import BLOCK, CatchAll, grid_size
from ..common.integers import ceil_div

_COLUMNS_PER_THREAD = 8


class GatedMlp(CatchAll):
    name = "generic:gated_mlp"
    kind = "gated_mlp"

    def init(self, op: prims.GatedMlp | prims.Moe, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        dst, (_, channels, hidden) = problem.descs["dst"], op.sizes
        spans = [*dst.padded_dims[:-1], ceil_div(dst.padded_dims[-1], BLOCK * _COLUMNS_PER_THREAD)]
        weights = {"Gate": "weights_gate", "Up": "weights_up", "Down": "weights_down"}
        experts, top_k = (op.experts, op.top_k) if isinstance(op, prims.Moe) else (1, 1)
        parameters: dict[str, codegen.Parameter] = {
            "Src": problem.input("src"),
            **{type: problem.input(name, max(dst.ndim, 3)) for type, name in weights.items()},
            "Ids": problem.input("expert_ids") if op.kind == "moe" else codegen.ABSENT,
            "Shares": problem.input("expert_weights") if op.kind == "moe" else codegen.ABSENT,
            "Activation": activation(op, _gated_type(op)),
            "Epilogue": problem.epilogue(),
            "Outputs": codegen.space(dst),
            "Spans": codegen.space(prims.MemoryDesc(spans, "u8")),
            "sizes": longs([channels, hidden, experts, top_k]),
        }
        constants: dict[str, codegen.Constant] = {
            "Gated": _gated_type(op),
            "Intermediate": op.intermediate_dtype,
            "kThreads": BLOCK,
            "kColumns": _COLUMNS_PER_THREAD,
        }
        grid = grid_size(math.prod(spans) * BLOCK, target)
        launch = codegen.launch("linear/gated_mlp_catch_all.cu", "gated_mlp", grid, BLOCK, parameters, constants)
        return prims.Plan([launch], problem.descs)


class Moe(GatedMlp):
    name = "generic:moe"
    kind = "moe"


def activation(op: prims.GatedMlp | prims.Moe | Projection, dtype: prims.DType) -> codegen.Piece:
    """The gate's, as a function object on values of `dtype`."""
    call = f"eltwise::{op.gate.alg}(x, {dtype}({op.gate.alpha}), {dtype}({op.gate.beta}))"
    text = f"{{ PRIMS_INLINE {dtype} operator()({dtype} x) const {{ return {call}; }} }}"
    return codegen.Piece(text, prims.Struct(()), ("common/eltwise.cuh",))


def _gated_type(op: prims.GatedMlp | prims.Moe) -> prims.DType:
    """The accumulators of the gate and up projections, and their product. f64 also keeps a sum of integers exact."""
    src, *weights = op.src.dtype, op.weights_gate.dtype, op.weights_up.dtype
    sums_integers = not src.is_float and not all(dtype.is_float for dtype in weights)
    return dtypes.f64 if sums_integers or {src, *weights} & {dtypes.f64, dtypes.s32} else op.gate_dtype
