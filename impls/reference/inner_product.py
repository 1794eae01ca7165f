"""The reference inner product, in all three passes."""

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference, load_factors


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
