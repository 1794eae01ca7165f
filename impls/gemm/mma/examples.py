"""What the examples of the implementations on this GEMM share."""

from collections.abc import Iterator

import prims
from prims.kinds.operation import Operation

Example = tuple[Operation, prims.Attr]


def operand_types(target: prims.Target) -> Iterator[tuple[str, str, prims.Attr]]:
    """One pair of operand types from each set that the target has."""
    for names in target.features.mma_types:
        yield ("f32", "f32", prims.Attr(fpmath="tf32")) if names == ("tf32",) else (names[-1], names[0], prims.Attr())
