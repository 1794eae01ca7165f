"""The reference eltwise."""

from numpy.typing import NDArray

import prims

from .base import Arguments, Reference
from .pointwise import eltwise_backward, eltwise_forward


class Eltwise(Reference):
    name = "reference:eltwise"
    kind = "eltwise"

    def compute(self, op: prims.Eltwise, args: Arguments) -> dict[str, NDArray]:
        alpha, beta = float(op.constant(op.alpha)), float(op.constant(op.beta))
        if op.is_forward:
            return {"dst": eltwise_forward(op.alg, args.load("src"), alpha, beta)}
        return {"diff_src": eltwise_backward(op.alg, args.load("diff_dst"), args.load(op.saved), alpha, beta)}
