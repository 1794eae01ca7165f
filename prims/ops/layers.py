"""The operations that are matrix products under another description: gemm, inner product and the gated MLP."""

from typing import Any

from prims.kinds.gated_mlp import GatedMlp
from prims.memory import DTypeLike
from prims.ops._call import Descs, call


def gated_mlp(
    src: Any,
    weights_gate: Any,
    weights_up: Any,
    weights_down: Any,
    *,
    activation: str = "swish",
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """(activation(src @ weights_gate) * (src @ weights_up)) @ weights_down, with swish, gelu_erf or gelu_tanh."""
    weights = {"weights_gate": weights_gate, "weights_up": weights_up, "weights_down": weights_down}
    return call(_gated_mlp, (dtype, activation), {"src": src, **weights, "dst": out}, **options)


def _gated_mlp(descs: Descs, dtype: DTypeLike, activation: str) -> GatedMlp:
    inputs = [descs[name] for name in ("src", "weights_gate", "weights_up", "weights_down")]
    return GatedMlp(*inputs, activation=activation, dst=descs.get("dst"), dst_dtype=dtype)
