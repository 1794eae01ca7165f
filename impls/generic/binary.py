"""The catch-all binary."""

from collections.abc import Iterator

import prims
from prims import codegen

from .catch_all import CatchAll, launch_per_output


class Binary(CatchAll):
    name = "generic:binary"
    kind = "binary"

    def init(self, op: prims.Binary, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        dst = problem.descs["dst"]
        parameters = {name.title(): problem.input(name, rank=dst.ndim) for name in op.tensors() if name != "dst"}
        parameters |= {"Epilogue": problem.epilogue(), "Outputs": codegen.space(dst)}
        entry, defines = ("binary_select", {}) if op.alg == "select" else ("binary_op", {"ALGORITHM": op.alg})
        launch = launch_per_output("generic/binary.cu", entry, dst, target, parameters)
        return prims.Plan([launch._replace(defines=defines)], problem.descs)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        values, condition = prims.MemoryDesc((64, 64), "f16"), prims.MemoryDesc((64,), "bool")
        yield prims.Binary(values, values, "add"), prims.Attr()
        yield prims.Binary(values, values, "select", src2=condition), prims.Attr()
