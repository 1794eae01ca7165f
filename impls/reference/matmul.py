"""The reference matmul."""

from numpy.typing import NDArray

import prims

from .base import Arguments, Reference, load_factors


class Matmul(Reference):
    name = "reference:matmul"
    kind = "matmul"

    def compute(self, op: prims.Matmul, args: Arguments) -> dict[str, NDArray]:
        src, weights = load_factors(op, args)
        return {"dst": src @ weights}
