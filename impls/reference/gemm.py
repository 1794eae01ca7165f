"""The reference gemm."""

from numpy.typing import NDArray

import prims

from .base import Arguments, Reference, load_factors


class Gemm(Reference):
    name = "reference:gemm"
    kind = "gemm"

    def compute(self, op: prims.Gemm, args: Arguments) -> dict[str, NDArray]:
        a, b = load_factors(op, args)
        return {"dst": (a.swapaxes(-1, -2) if op.transa else a) @ (b.swapaxes(-1, -2) if op.transb else b)}
