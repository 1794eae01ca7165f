"""The reference binary."""

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference
from .pointwise import binary


class Binary(Reference):
    name = "reference:binary"
    kind = "binary"

    def compute(self, op: prims.Binary, args: Arguments) -> dict[str, NDArray]:
        src0, src1 = args.load("src0"), args.load("src1")
        if op.alg == "select":
            return {"dst": numpy.where(args.load("src2") != 0, src0, src1)}
        return {"dst": binary(op.alg, src0, src1)}
