"""The catch-all grouped matmul."""

import numpy

import prims
from prims import codegen

from ...common.catch_all import CatchAll, launch_per_output, sum_type
from ..groups import GroupedProblem


class GroupedMatmul(CatchAll):
    name = "generic:grouped_matmul"
    kind = "grouped_matmul"

    def init(self, op: prims.GroupedMatmul, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = GroupedProblem(op, attr)
        dst = problem.layouts["dst"]
        parameters: dict[str, codegen.Parameter] = {
            "Src": problem.input("src"),
            "Weights": problem.input("weights", rank=3),
            "Offsets": problem.groups(),
            "Epilogue": problem.epilogue(),
            "Outputs": codegen.space(dst),
            "length": numpy.int64(op.sum_length),
        }
        file, acc = "gemm/grouped_catch_all.cu", sum_type(problem)
        return prims.Plan(
            [launch_per_output(file, "grouped_matmul", dst, target, parameters, Acc=acc)], problem.layouts
        )
