"""The catch-all matmul."""

import numpy

import prims
from prims import codegen

from .catch_all import CatchAll, launch_per_output, sum_type


class Matmul(CatchAll):
    name = "generic:matmul"
    kind = "matmul"

    def init(self, op: prims.Matmul, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        parameters: dict[str, codegen.Parameter] = {
            "Src": problem.input("src", rank=op.dst.ndim),
            "Weights": problem.input("weights", rank=op.dst.ndim),
            "Epilogue": problem.epilogue(),
            "Outputs": codegen.space(problem.descs["dst"]),
            "length": numpy.int64(op.sum_length),
        }
        launch = launch_per_output(
            "generic/matmul.cu", "matmul", problem.descs["dst"], target, parameters, Sum=sum_type(problem)
        )
        return prims.Plan([launch], problem.descs)
