"""The reference of sparse matmul. Only stored entries are multiplied."""

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference, load_factors

_TERMS = 2**22  # that are held at a time


class SparseMatmul(Reference):
    name = "reference:sparse_matmul"
    kind = "sparse_matmul"

    def compute(self, op: prims.SparseMatmul, args: Arguments) -> dict[str, NDArray]:
        (src, weights), (rows, columns) = load_factors(op, args), op.coordinates(*map(args.stored, ("rows", "columns")))
        if op.sparse == "src":
            return {"dst": _product(src, rows, columns, weights, op.shape[0])}
        return {"dst": _product(weights, columns, rows, src.T, op.shape[1]).T}


def _product(values: NDArray, lines: NDArray, ks: NDArray, dense: NDArray, height: int) -> NDArray:
    result, order = numpy.zeros((height, dense.shape[1]), dense.dtype), numpy.argsort(lines, kind="stable")
    step = max(1, _TERMS // max(1, dense.shape[1]))
    for first in range(0, len(order), step):
        part = order[first : first + step]
        touched, starts = numpy.unique(lines[part], return_index=True)
        result[touched] += numpy.add.reduceat(values[part, None] * dense[ks[part]], starts)
    return result
