"""Grouped matmul on the SIMT GEMM, for strict f32 and whatever else the matrix cores do not take."""

from collections.abc import Iterator

import prims
from prims import MemoryDesc

from ...common.instanced import Instanced
from ..groups import GroupedProblem, typical
from ..simt import launches, work_of
from ..simt_tiles import rank

_SPILLS = "64x64"  # the tile whose loaders leave no register for the bounds of a group


class GroupedMatmul(Instanced):
    name = "generic:grouped_matmul_tiled"
    kind = "grouped_matmul"
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def instances(self, op: prims.GroupedMatmul, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        problem = GroupedProblem(op, attr)
        (count, size), work = typical(op), work_of(problem)
        work = work._replace(k=size) if op.groups_k else work._replace(batch=count, m=size)
        choices = [choice for choice in rank(work, target, "matmul") if choice.splits == 1 and choice.name != _SPILLS]
        for choice in choices:
            yield prims.Plan(launches(problem, target, choice), problem.layouts, name=choice.name)
        unaligned = launches(problem, target, choices[0], aligned=False)
        yield prims.Plan(unaligned, problem.layouts, name=f"{choices[0].name}_unaligned")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        offsets, src = MemoryDesc((4,), "s32"), MemoryDesc((300, 256), "f32")
        yield prims.GroupedMatmul(src, MemoryDesc((4, 256, 512), "f32", "acb"), offsets), prims.Attr()
        yield prims.GroupedMatmul(src.permute(), src, offsets), prims.Attr()
