"""The catch-all concat."""

import prims
from prims import codegen

from .catch_all import CatchAll
from .reorder import launch_copy


class Concat(CatchAll):
    """One launch for each source, so there can be any number. Those of one type and blocking share a kernel."""

    name = "generic:concat"
    kind = "concat"

    def init(self, op: prims.Concat, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        epilogue, corner, launches = problem.epilogue(), [0] * op.dst.ndim, []
        for name, src in op.sources().items():
            if src.size:
                launches.append(launch_copy(problem, name, epilogue, corner, target))
            corner[op.axis] += src.dims[op.axis]
        return prims.Plan(launches, problem.descs)
