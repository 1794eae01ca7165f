"""Grouped matmul on the multistage tensor-core GEMM, in which each block finds the group of its tile."""

from collections.abc import Iterator

import prims
from prims import MemoryDesc

from ..groups import GroupedProblem
from ..mma.contraction import Contraction, OperandView, OutputMode, Phase, output_layout
from ..mma.examples import Example, operand_types
from ..mma.layout import Operand, axis_mode, chain, linear
from ..mma.planner import ContractionImpl


class GroupedMatmul(ContractionImpl):
    name = "mma:grouped_matmul"
    kind = "grouped_matmul"

    def contraction(self, op: prims.GroupedMatmul, attr: prims.Attr, target: prims.Target) -> Contraction:
        return grouped_contraction(GroupedProblem(op, attr))

    def examples(self, target: prims.Target) -> Iterator[Example]:
        offsets = MemoryDesc((4,), "s32")
        for a, b, attr in operand_types(target):
            yield prims.GroupedMatmul(MemoryDesc((2048, 256), a), MemoryDesc((4, 256, 512), b, "acb"), offsets), attr
        factors = MemoryDesc((512, 300), "f16", "ba"), MemoryDesc((300, 512), "f16")
        yield prims.GroupedMatmul(*factors, offsets), prims.Attr()


def grouped_contraction(problem: GroupedProblem) -> Contraction:
    op, dims = problem.op, problem.op.epilogue_dims

    def operand(name: str, mn_axis: int, k_axis: int) -> Operand:
        desc = problem.descs[name].expand_rank(3)
        is_sliceable = not op.groups_k or desc.block_size(k_axis) == 1
        prims.require(is_sliceable, "{} has blocks along K, inside which a group may start", name)
        group = axis_mode(desc, 0) if desc.dims[0] == op.groups else linear(op.groups, 0)
        modes = {"group": group, "mn": axis_mode(desc, mn_axis), "k": axis_mode(desc, k_axis)}
        return Operand(problem.place(name), desc.dtype, modes, "mn" if op.groups_k else "k")

    def describe(a: Operand, b: Operand) -> list[Phase]:
        views = [OperandView(chain([x.modes["group"]]), chain([x.modes["mn"]]), chain([x.modes["k"]])) for x in (a, b)]
        batches, rows, columns = [output_layout(OutputMode(axis, size)) for axis, size in enumerate(dims)]
        return [Phase(views[0], views[1], batches, rows, columns, (0, 0, 0))]

    return Contraction(problem, "dst", operand("src", 1, 2), operand("weights", 2, 1), describe)
