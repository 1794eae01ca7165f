"""The reference reorder."""

from numpy.typing import NDArray

import prims

from .base import Arguments, Reference


class Reorder(Reference):
    name = "reference:reorder"
    kind = "reorder"

    def compute(self, op: prims.Reorder, args: Arguments) -> dict[str, NDArray]:
        return {"dst": args.load_bits("src")}
