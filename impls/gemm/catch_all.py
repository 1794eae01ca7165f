"""The catch-all matmul and gemm."""

import numpy

import prims
from prims import codegen
from prims.kinds.operation import Product

from ..common.catch_all import CatchAll, launch_per_output, sum_type


class Matmul(CatchAll):
    name = "generic:matmul"
    kind = "matmul"

    def init(self, op: Product, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        dst, (src, weights) = problem.descs["dst"], op.factors
        parameters: dict[str, codegen.Parameter] = {
            "Src": problem.input(src, rank=dst.ndim),
            "Weights": problem.input(weights, rank=dst.ndim),
            "Epilogue": problem.epilogue(),
            "Outputs": codegen.space(dst),
            "length": numpy.int64(op.sum_length),
        }
        transa, transb = (op.transa, op.transb) if isinstance(op, prims.Gemm) else (False, False)
        constants = {"Acc": sum_type(problem), "kTransposesSrc": transa, "kTransposesWeights": transb}
        launch = launch_per_output("gemm/catch_all.cu", "matmul", dst, target, parameters, **constants)
        return prims.Plan([launch], problem.descs)


class Gemm(Matmul):
    name = "generic:gemm"
    kind = "gemm"
