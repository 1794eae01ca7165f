"""The catch-all reorder."""

import math
from collections.abc import Sequence

import prims
from prims import codegen
from prims.codegen.accessor import longs

from .catch_all import BLOCK, CatchAll, grid_size


class Reorder(CatchAll):
    name = "generic:reorder"
    kind = "reorder"

    def init(self, op: prims.Reorder, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        launch = launch_copy(problem, "src", problem.epilogue(), corner=[0] * op.dst.ndim, target=target)
        return prims.Plan([launch], problem.descs)


def launch_copy(
    problem: codegen.Problem, name: str, epilogue: codegen.Piece, corner: Sequence[int], target: prims.Target
) -> prims.Launch:
    """Copies an input to the box of dst that begins at `corner`. Where that reaches an edge it zeroes the padding."""
    src, dst, attr = problem.descs[name], problem.descs["dst"], problem.attr
    padded_dims = [
        padded - start if start + size == whole else size
        for start, size, whole, padded in zip(corner, src.dims, dst.dims, dst.padded_dims, strict=True)
    ]
    parameters: dict[str, codegen.Parameter] = {
        "Src": problem.input(name),
        "Epilogue": epilogue,
        "Box": codegen.space(dst, src.dims, padded_dims),
        "corner": longs(corner or [0]),
    }
    value = problem.op.real_dtype() if name in attr.scales or name in attr.zero_points else src.dtype
    grid = grid_size(math.prod(padded_dims), target)
    return codegen.launch("generic/copy.cu", "copy_box", grid, BLOCK, parameters, {"Value": value})
