"""The catch-all eltwise, forward and backward."""

import prims
from prims import codegen
from prims.kinds.algorithms import USE_DST

from .catch_all import CatchAll, launch_per_output


class Eltwise(CatchAll):
    name = "generic:eltwise"
    kind = "eltwise"

    def init(self, op: prims.Eltwise, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        if op.is_forward:
            file, entry, alg = "generic/eltwise.cu", "eltwise_forward", op.alg.removesuffix(USE_DST)
            inputs = {"Src": problem.input("src")}
        else:
            file, entry, alg = "generic/eltwise_backward.cu", "eltwise_gradient", op.alg
            inputs = {"DiffDst": problem.input("diff_dst"), "Saved": problem.input(op.saved)}
        output = problem.descs[op.result]
        parameters: dict[str, codegen.Parameter] = {
            **inputs,
            "Epilogue": problem.epilogue(),
            "Outputs": codegen.space(output),
            "alpha": op.constant(op.alpha),
            "beta": op.constant(op.beta),
        }
        launch = launch_per_output(file, entry, output, target, parameters)
        return prims.Plan([launch._replace(defines={"ALGORITHM": alg})], problem.descs)
