"""The catch-all of fused expressions."""

import math
from collections.abc import Iterator

import prims
from prims import codegen
from prims.kinds.elementwise.expression import Step
from prims.kinds.elementwise.fused import Fused
from prims.memory.tags import Tag

from ..common.catch_all import CatchAll
from ..common.padding import zero_padding
from ..common.row_loop import innermost_axis, launch_per_row
from ..reduce.catch_all import spanned
from . import expression


class FusedCatchAll(CatchAll):
    name = "generic:fused"
    kind = "fused"

    def init(self, op: Fused, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem, rank = codegen.Problem(op, attr), len(op.dims)
        model = next(
            (desc for desc in problem.descs.values() if desc.dims == op.dims), prims.MemoryDesc(op.dims, "f32")
        )
        loads = {value: problem.input(f"src{value}", rank) for value in range(len(op.srcs))}
        per_element, per_row, launches = list[expression.Store](), list[expression.Store](), list[prims.Launch]()
        for index, value in enumerate(op.results):
            dst = problem.descs[name := f"dst{index}"]
            (per_element if op.varies(dst) else per_row).append((value, problem.tensor(name, dst, is_output=True)))
            launches += zero_padding(name, dst, target)
        parameters = {
            "Expression": expression.streaming(op, loads, per_element, per_row),
            "Reduced": spanned(model, {axis: op.dims[axis] for axis in op.axes}),
            "Rows": codegen.space(prims.MemoryDesc(op.row_dims, "f32", Tag(model.axis_order))),
        }
        rows, is_inner = math.prod(op.row_dims), innermost_axis(model) in op.axes
        launch = launch_per_row(
            "fused/catch_all.cu", "fused_rows", rows, op.sum_length, is_inner, target, parameters, Real=op.real_dtype()
        )
        return prims.Plan([launch, *launches], problem.descs)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        x = prims.MemoryDesc((8, 3, 5), "f16", "aBc8b")
        steps = [Step("reduce_sum", [0], "f32", "f32"), Step("div", [0, 1], "f16", "f32")]
        yield Fused([x], steps, [2], [x], [1]), prims.Attr()
