"""An expression on whole rows with the sums of its columns, as in a normalization's gradient, in one pass."""

from collections.abc import Iterator, Mapping

import prims
from prims import codegen
from prims.kinds.composite import Composite, Stage
from prims.kinds.elementwise.expression import Step
from prims.kinds.elementwise.fused import Fused
from prims.memory import dtypes

from ..fused import expression
from ..fused.rows import row_kernel
from ..reduce.launch import Operand
from ..reduce.planner import Planner
from .stages import as_fused, relocated, stage_by_stage, summed

MAX_SUMS = 4


class ColumnSums(prims.Impl):
    name = "generic:column_sums"
    kind = "composite"
    attrs = ("deterministic",)

    def init(self, op: Composite, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        rows, names = op.stages[0].op, op.names[0]
        prims.require(isinstance(rows, Fused) and rows.axes, "its first stage is no expression on rows")
        assert isinstance(rows, Fused)
        prims.require(1 < len(op.stages) <= 1 + MAX_SUMS, "it has no sums, or over {}", MAX_SUMS)
        problem = codegen.Problem(rows, prims.Attr())
        is_plain = all(desc.is_plain and desc.dtype.bits >= 8 for desc in problem.descs.values())
        prims.require(is_plain and rows.real_dtype() == dtypes.f32, "it has blocks or nibbles, or is not in f32")
        operands = [Operand(name, desc.expand_rank(len(rows.dims))) for name, desc in problem.descs.items()]
        results = {
            names[str(each.place)]: (value, each)
            for value, each in zip(rows.results, operands[len(rows.srcs) :], strict=True)
        }
        totals = [_total(stage, op.names[index], rows, results) for index, stage in enumerate(op.stages) if index]

        def write(loads: Mapping[int, codegen.Piece], pieces: list[expression.Store]) -> codegen.Piece:
            sums = [
                (value, codegen.Piece(f"fused::ColumnSum<{i}>", prims.Struct(())))
                for i, (value, *_) in enumerate(totals)
            ]
            return expression.resident(rows, loads, [*pieces, *sums])

        stores = [each for name, each in results.items() if name not in op.hidden]
        kernel = row_kernel(rows.dims, rows.axes, dict(enumerate(operands[: len(rows.srcs)])), stores, write)
        keys, bind = [f"Sums{index}" for index in range(MAX_SUMS)], kernel.bind

        def with_sums(parameters: dict[str, codegen.Parameter]) -> dict[str, codegen.Parameter]:
            bound = bind(parameters)
            return {"Expression": bound["Expression"], **{key: parameters[key] for key in keys}, "rows": bound["rows"]}

        # The budget of a persistent kernel has room for two accumulators beside two values.
        held = max(2, (expression.held_across_reductions(rows) + len(totals) + 1) // 2)
        kernel = kernel.writing(dict.fromkeys(keys))._replace(name="column_sums", folder="composite", bind=with_sums)
        planner = Planner(problem, target, "", clusters=False)
        partials = kernel.view().is_inner and planner.persistent(
            kernel._replace(held=held, is_fixed=True), keys[: len(totals)]
        )
        prims.require(partials, "its rows do not lie innermost, or do not fit in registers")
        assert partials

        plan, sums = planner.plan(), [each.desc.reshape(-1, rows.sum_length) for each in partials.values()]
        steps = [Step("reduce_sum", [value], "f32", "f32") for value in range(len(sums))]
        steps += [Step("copy", [len(sums) + i], desc.dtype, "f32") for i, (_, _, desc) in enumerate(totals)]
        dsts = [desc.reshape(1, -1) for _, _, desc in totals]
        finish = Fused(sums, steps, range(2 * len(sums), 3 * len(sums)), dsts, [0])
        places = [*[each.place for each in partials.values()], *[prims.Arg(name) for _, name, _ in totals]]
        nested = prims.Nested(prims.PrimitiveDesc(finish, target), dict(zip(finish.tensors(), places, strict=True)))  # type: ignore[arg-type]
        room = max(plan.scratchpad_bytes, stage_by_stage(op, target).total_scratchpad_bytes)  # if misaligned
        return prims.Plan([*[relocated(launch, names) for launch in plan.steps], nested], op.tensors(), room)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        x = prims.MemoryDesc((3000, 768), "bf16")
        steps = [Step("mul", [0, 1], "bf16", "f32"), Step("reduce_sum", [2], "f32", "f32")]
        rows = Fused([x, x], [*steps, Step("sub", [0, 3], "bf16", "f32")], [4, 2], [x, x], [1])
        sums = [Stage(prims.Reduction(x, "sum", 0), links={"src": name}) for name in ("dst0_0", "dst1_0")]
        yield Composite([Stage(rows), *sums], ["dst1_0"]), prims.Attr()


def _total(
    stage: Stage, names: Mapping[str, str], rows: Fused, results: Mapping[str, tuple[int, Operand]]
) -> tuple[int, str, prims.MemoryDesc]:
    """The value of `rows` that the stage sums the columns of, and its result with that one's descriptor."""
    fused, roles = as_fused(stage)
    is_single = len(fused.srcs) == len(fused.dsts) == 1 and names[roles["src0"]] in results and fused.axes
    prims.require(is_single and summed(fused, fused.results[0]) == 0, "a later stage is not just a sum of a result")
    (value, stored), link, dst = results[names[roles["src0"]]], fused.srcs[0], fused.dsts[0]
    kept = [axis for axis, size in enumerate(link.dims) if size > 1 and axis not in fused.axes]
    is_whole = stored.desc.dims == rows.dims and len(kept) == len(rows.axes) == 1 and dst.size == rows.sum_length
    is_inner = is_whole and link.strides[kept[0]] == stored.desc.strides[rows.axes[0]] == 1
    prims.require(is_inner and dst.is_plain and dst.dtype.is_float, "a sum is not over all of the rows")
    return value, names[roles["dst0"]], dst
