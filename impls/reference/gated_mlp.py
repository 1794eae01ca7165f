"""The reference gated MLP."""

from numpy.typing import NDArray

import prims
from prims.memory.rounding import nearest

from .base import Arguments, Reference
from .pointwise import eltwise_forward


class GatedMlp(Reference):
    name = "reference:gated_mlp"
    kind = "gated_mlp"

    def compute(self, op: prims.GatedMlp, args: Arguments) -> dict[str, NDArray]:
        src = args.load("src")
        gate = eltwise_forward(op.gate.alg, src @ args.load("weights_gate"), op.gate.alpha, op.gate.beta)
        gated = nearest(gate * (src @ args.load("weights_up")), op.intermediate_dtype)
        return {"dst": gated @ args.load("weights_down")}
