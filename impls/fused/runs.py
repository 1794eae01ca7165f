"""A fused expression with no reduction, on the vectorized elementwise loops."""

from collections.abc import Iterator

import prims
from prims import codegen
from prims.kinds.elementwise.expression import Step
from prims.kinds.elementwise.fused import Fused

from ..common.catch_all import Traversal
from ..elementwise.flat_problem import FlatProblem
from ..elementwise.planner import Vectorized, traverse
from .expression import resident


class FusedRuns(Vectorized):
    name = "generic:fused_vectorized"
    kind = "fused"

    def plan(self, op: Fused, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        expression, loop = on_runs(op, target, has_vectors)
        parameters = {"Expression": expression, "Outputs": loop.outputs}
        options = {"shared_bytes": loop.shared_bytes, "early_start": loop.early_start}
        launch = codegen.launch("fused/runs.cu", "fused_runs", loop.grid, loop.block, parameters, None, **options)
        return prims.Plan([launch], loop.problem.descs)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        steps = [Step("swish", [0], "bf16", "f32", [1, 0]), Step("mul", [2, 1], "bf16", "f32")]
        up = prims.MemoryDesc((2048, 1024), "bf16")
        for gate in (up, up.with_format("ba")):
            yield Fused([gate, up], steps, [3], [up]), prims.Attr()


def on_runs(op: Fused, target: prims.Target, has_vectors: bool) -> tuple[codegen.Piece, Traversal]:
    """The expression, and the loop that runs it."""
    prims.require(not op.axes, "it has a reduction")
    problem = FlatProblem(op, prims.Attr())
    dsts = {f"dst{index}": problem.descs[f"dst{index}"] for index in range(len(op.dsts))}
    prims.require(all(dst.blocks == problem.result.blocks for dst in dsts.values()), "its results differ in blocks")
    loop = traverse(problem, target, has_vectors)
    loads = {value: problem.input(name, len(op.dims)) for value, name in enumerate(problem.inputs)}
    outputs = [problem.tensor(name, dst, is_output=True) for name, dst in dsts.items()]
    return resident(op, loads, [*zip(op.results, outputs, strict=True)]), loop
