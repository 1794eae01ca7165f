"""The reference concat."""

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference


class Concat(Reference):
    name = "reference:concat"
    kind = "concat"

    def compute(self, op: prims.Concat, args: Arguments) -> dict[str, NDArray]:
        parts = [args.load_bits(name) for name in op.sources()]
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(numpy.float64) for part in parts]
        return {"dst": numpy.concatenate(parts, op.axis)}
