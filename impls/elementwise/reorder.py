"""Reorder, and the catch-all and vectorized copies that concat and shuffle share with it."""

import math
from collections.abc import Iterator, Sequence

import prims
from prims import codegen
from prims.codegen import longs

from ..common.catch_all import BLOCK, CatchAll, grid_size
from .flat_problem import FlatProblem, padded_box
from .planner import Vectorized, traverse


class ReorderCatchAll(CatchAll):
    name = "generic:reorder"
    kind = "reorder"
    attrs = (*CatchAll.attrs, "dynamic_scales")

    def init(self, op: prims.Reorder, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        scales = [_launch_scales(op, attr, target)] if "dynamic_scales" in attr.demands else []
        launch = launch_copy(problem, "src", problem.epilogue(), corner=[0] * op.dst.ndim, target=target)
        return prims.Plan([*scales, launch], problem.descs)


def _launch_scales(op: prims.Reorder, attr: prims.Attr, target: prims.Target) -> prims.Launch:
    problem, form = codegen.Problem(op, attr.without_quantization("dst")), attr.scales["dst"]
    src, scales = problem.descs["src"], form.values_by_axis("dst", op.dst)
    groups = form.groups_by_axis("dst", op.dst)
    group = prims.MemoryDesc([groups.get(axis, size) for axis, size in enumerate(src.dims)], src.dtype)
    parameters: dict[str, codegen.Parameter] = {
        "Src": problem.input("src"),
        "Epilogue": problem.epilogue(),
        "Scales": codegen.tensor("dst_scale", scales, is_output=True),
        "Groups": codegen.space(scales),
        "Group": codegen.space(group),
    }
    constants: dict[str, codegen.Constant] = {"Real": op.real_dtype(), "Rule": codegen.scale_rule(form, op.dst.dtype)}
    block = BLOCK if group.size > BLOCK else target.lanes
    grid = grid_size(scales.size * block, target, block)
    return codegen.launch("elementwise/scales_catch_all.cu", "find_scales", grid, block, parameters, constants)


def launch_copy(
    problem: codegen.Problem, name: str, epilogue: codegen.Piece, corner: Sequence[int], target: prims.Target
) -> prims.Launch:
    """Copies an input to the box of dst that begins at `corner`. Where that reaches an edge it zeroes the padding."""
    src, dst = problem.descs[name], problem.descs["dst"]
    padded_dims = padded_box(dst, corner, src.dims)
    parameters: dict[str, codegen.Parameter] = {
        "Src": problem.input(name),
        "Epilogue": epilogue,
        "Box": codegen.space(dst, src.dims, padded_dims),
        "corner": longs(corner or [0]),
    }
    grid = grid_size(math.prod(padded_dims), target)
    return codegen.launch(
        "elementwise/copy_catch_all.cu", "copy_box", grid, BLOCK, parameters, {"Value": moved_type(problem, name)}
    )


def moved_type(problem: codegen.Problem, name: str) -> prims.DType | codegen.Type:
    """The type in which a copy holds the values of an input: its own, unless they change on the way."""
    dtype, attr, real = problem.descs[name].dtype, problem.attr, problem.op.real_dtype()
    is_converted = dtype.is_float and dtype != problem.descs[problem.op.result].dtype and real.component.bits == 32
    return problem.value_type() if is_converted or name in attr.scales or name in attr.zero_points else dtype


class ReorderVectorized(Vectorized):
    name = "generic:reorder_streamed"
    kind = "reorder"

    def plan(self, op: prims.Reorder, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        problem = FlatProblem(op, attr)
        return prims.Plan([launch_move(problem, target, has_vectors)], problem.descs)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        yield prims.Reorder(prims.MemoryDesc((8, 3, 55, 55), "f16"), "nChw8c"), prims.Attr()
        yield prims.Reorder(prims.MemoryDesc((255, 511), "s8"), "ba", dst_dtype="s4"), prims.Attr()


def launch_move(problem: FlatProblem, target: prims.Target, has_vectors: bool) -> prims.Launch:
    """Copies the problem's one input."""
    (name,), traversal = problem.inputs, traverse(problem, target, has_vectors)
    return traversal.launch(
        "elementwise/copy.cu", "move", {"Src": problem.input(name)}, Value=moved_type(problem, name)
    )
