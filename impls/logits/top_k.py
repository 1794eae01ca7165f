"""Top-k: short rows in registers, long ones by a bound and a small sort, and the gradient in one launch."""

from collections.abc import Iterator

import prims
from prims import codegen
from prims.memory import dtypes

from ..common.catch_all import BLOCK, CatchAll
from ..common.integers import ceil_div, ints, power_of_two
from ..common.padding import zero_padding
from ..elementwise.planner import Vectorized
from ..elementwise.reorder import moved_type
from .search import RUN, Search, Unaligned, key_constants, row_space

_SHORT_ROW, _SMALL_K = 1024, 32  # up to which k maxima take less time than a block's histograms and its sort
_SHORT_BLOCK = 128
_MAX_TEAM = 32


class TopKCatchAll(CatchAll):
    name = "generic:top_k"
    kind = "top_k"

    def init(self, op: prims.TopK, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = Unaligned(op, attr)
        if not problem.descs[op.result].size:
            return prims.Plan([], problem.descs)
        plan = _search(op, problem, target, False) if op.is_forward else _gradient(op, problem, target)
        outputs = [row.name for row in op.table() if row.is_output]
        padding = [launch for name in outputs for launch in zero_padding(name, problem.descs[name], target)]
        return plan._replace(steps=[*plan.steps, *padding])


class TopK(Vectorized):
    name = "generic:top_k_vectorized"
    kind = "top_k"

    def plan(self, op: prims.TopK, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        problem = (codegen.Problem if has_vectors else Unaligned)(op, attr)
        prims.require(not any(desc.blocks for desc in problem.descs.values()), "a tensor has blocks")
        if not op.is_forward:
            return _gradient(op, problem, target)
        if op.row_length <= _SHORT_ROW and op.k <= _SMALL_K and _ordered(problem).bits == 32:
            return _in_registers(op, problem, target)
        return _search(op, problem, target, True)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dims, dtype, k in (((512, 128), "f32", 8), ((64, 4096), "f16", 64), ((8, 50257), "bf16", 50)):
            yield prims.TopK(prims.MemoryDesc(dims, dtype), k), prims.Attr()
        yield prims.TopK(prims.MemoryDesc((512, 128), "bf16"), 8, prop="backward_data"), prims.Attr()


def _ordered(problem: codegen.Problem) -> prims.DType:
    """The narrowest type in which the values of src compare as they should."""
    dtype, attr = problem.descs["src"].dtype, problem.attr
    if dtype == dtypes.s64 and "src" not in attr.scales:
        return dtype
    is_quantized = "src" in attr.scales or "src" in attr.zero_points
    return problem.op.real_dtype() if is_quantized or dtype in (dtypes.f64, dtypes.s32) else dtypes.f32


def _outputs(problem: codegen.Problem) -> dict[str, codegen.Parameter]:
    return {"Dst": problem.epilogue(), "Indices": problem.tensor("indices", problem.descs["indices"], is_output=True)}


def _search(op: prims.TopK, problem: codegen.Problem, target: prims.Target, is_tuned: bool) -> prims.Plan:
    search = Search(problem, "src", op.axis, _ordered(problem), target, is_tuned)
    return search.plan("top_k", _outputs(problem) | {"k": ints([op.k])}, k=op.k, Value=moved_type(problem, "src"))


def _in_registers(op: prims.TopK, problem: codegen.Problem, target: prims.Target) -> prims.Plan:
    runs = power_of_two(ceil_div(op.row_length, RUN))
    team = min(runs, _MAX_TEAM)
    parameters: dict[str, codegen.Parameter] = {
        "Src": problem.input("src", runs=codegen.Runs(op.axis, RUN)),
        "Rows": row_space(problem.descs["src"], op.axis),
        **_outputs(problem),
        "length": ints([op.row_length]),
        "k": ints([op.k]),
    }
    constants = key_constants(problem, "src", op.axis, dtypes.f32)
    constants |= {"Value": moved_type(problem, "src"), "kThreads": _SHORT_BLOCK, "kTeam": team, "kRuns": runs // team}
    grid, early = ceil_div(op.src.size // op.row_length * team, _SHORT_BLOCK), target.starts_early
    file = "logits/top_k_short.cu"
    launch = codegen.launch(file, "top_k_short", grid, _SHORT_BLOCK, parameters, constants, early_start=early)
    return prims.Plan([launch], problem.descs)


def _gradient(op: prims.TopK, problem: codegen.Problem, target: prims.Target) -> prims.Plan:
    length = op.row_length
    team = min(power_of_two(ceil_div(length, RUN)), BLOCK)
    stretches = ceil_div(length, team * RUN)
    parameters: dict[str, codegen.Parameter] = {
        "DiffDst": problem.input("diff_dst"),
        "Indices": problem.input("indices"),
        "Epilogue": problem.epilogue(runs=codegen.Runs(op.axis, RUN)),
        "Stretches": row_space(problem.descs["diff_src"], op.axis, stretches),
        "length": codegen.longs([length]),
        "k": ints([op.k]),
        "team": ints([team]),
    }
    constants: dict[str, codegen.Constant] = {"kAxis": op.axis, "kRun": RUN, "kThreads": BLOCK}
    constants["Value"] = moved_type(problem, "diff_dst")
    grid, early = ceil_div(op.src.size // length * stretches * team, BLOCK), target.starts_early
    file = "logits/top_k_backward.cu"
    launch = codegen.launch(file, "top_k_gradient", grid, BLOCK, parameters, constants, early_start=early)
    return prims.Plan([launch], problem.descs)
