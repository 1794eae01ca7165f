"""Cross-entropy as row reductions. The loss is a statistics pass, and the gradient an apply pass or its tail."""

import math
from collections.abc import Iterator

import numpy

import prims
from prims import codegen
from prims.codegen import ABSENT

from ..common.catch_all import CatchAll
from ..common.padding import zero_padding
from ..common.row_loop import innermost_axis, launch_per_row
from ..reduce.launch import Kernel, Operand
from ..reduce.planner import ClusterRowReduction, Planner, RowReduction

_FEEDS = {"RowMax": "Src", "RowSum": "Sums", "RowPicked": "Picked", "RowMean": "Means"}


class CrossEntropy(RowReduction):
    name = "generic:cross_entropy_lines"
    kind = "cross_entropy"

    def add_passes(self, op: prims.CrossEntropy, planner: Planner) -> None:
        prims.require(not any(desc.blocks for desc in planner.problem.descs.values()), "a tensor has blocks")
        logits, axes = planner.argument("logits"), {op.labels.ndim}
        assert logits

        def per_row(name: str) -> Operand | None:
            operand = planner.argument(name)
            return operand and operand.viewed(lambda desc: desc.reshape(*desc.expand_rank(op.labels.ndim).dims, 1))

        def kernel(name: str, inputs: dict[str, Operand | None], outputs: dict[str, Operand | None]) -> Kernel:
            inputs = inputs | {"Labels": per_row("labels")}
            scalars, constants = {"Criterion": _criterion(op)}, {"kSmooths": op.label_smoothing > 0}
            return Kernel(name, inputs, outputs, axes, scalars, constants, folder="logits", keeps=["Labels"])

        def statistics(diff_dst: Operand | None = None, **outputs: Operand | None) -> Kernel:
            inputs = dict.fromkeys(_FEEDS.values()) | {"Src": logits, "DiffDst": diff_dst}
            return kernel("cross_entropy", inputs, dict.fromkeys([*_FEEDS, "Dst", "DiffLogits"]) | outputs)._replace(
                held=1
            )

        row_max, row_sum, diff_dst = map(per_row, ("row_max", "row_sum", "diff_dst"))
        if op.is_forward:
            planner.statistics(statistics(RowMax=row_max, RowSum=row_sum, Dst=per_row("dst")), _FEEDS)
            return
        diff_logits = planner.argument("diff_logits")
        if not row_max:
            if planner.revisiting(statistics(diff_dst, Dst=per_row("loss"), DiffLogits=diff_logits)):
                return
            row_max, row_sum = (planner.temporary(logits.desc, axes) for _ in range(2))
            planner.statistics(statistics(RowMax=row_max, RowSum=row_sum, Dst=per_row("loss")), _FEEDS)
        inputs = {"Logits": logits, "DiffDst": diff_dst, "RowMax": row_max, "RowSum": row_sum}
        planner.apply(kernel("cross_entropy_backward", inputs, {"DiffLogits": diff_logits})._replace(held=2))

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for rows, classes in ((4096, 1000), (64, 50257)):
            logits, labels = prims.MemoryDesc((rows, classes), "bf16"), prims.MemoryDesc((rows,), "s64")
            op = prims.CrossEntropy(logits, labels, label_smoothing=0.1, prop="forward_training")
            yield op, prims.Attr()
            yield op.replace(prop="backward_data"), prims.Attr()
            yield op.replace(prop="backward_data", row_max=None, row_sum=None, loss=op.dst), prims.Attr()


class ClusterCrossEntropy(ClusterRowReduction, CrossEntropy):
    name = "hopper:cross_entropy"


class CrossEntropyCatchAll(CatchAll):
    name = "generic:cross_entropy"
    kind = "cross_entropy"

    def init(self, op: prims.CrossEntropy, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem, axis, tensors = codegen.Problem(op, attr), op.labels.ndim, op.tensors()

        def read(name: str, is_read: bool = True) -> codegen.Piece:
            return problem.input(name, axis) if name in tensors and is_read else ABSENT

        def written(name: str, is_written: bool = True) -> codegen.Piece:
            return problem.epilogue(name) if name in tensors and is_written else ABSENT

        whole = problem.descs["logits" if op.is_forward else "diff_logits"]
        padded_dims = whole.dims if op.is_forward else whole.padded_dims
        parameters: dict[str, codegen.Parameter] = {
            "Logits": problem.input("logits"),
            "Labels": read("labels"),
            "DiffDst": read("diff_dst"),
            "SavedMax": read("row_max", not op.is_forward),
            "SavedSum": read("row_sum", not op.is_forward),
            "RowMax": written("row_max", op.is_forward),
            "RowSum": written("row_sum", op.is_forward),
            "Loss": written("dst" if op.is_forward else "loss"),
            "DiffLogits": written("diff_logits"),
            "Criterion": _criterion(op),
            "padded_length": numpy.int64(padded_dims[-1]),
            "Rows": codegen.space(whole, (*op.labels.dims, 1), (*padded_dims[:-1], 1)),
        }
        rows, is_contiguous = math.prod(padded_dims[:-1]), innermost_axis(whole) == axis
        constants: dict[str, codegen.Constant] = {"Real": op.real_dtype(), "kSmooths": op.label_smoothing > 0}
        file = "logits/cross_entropy_catch_all.cu"
        launches = [
            launch_per_row(file, "cross_entropy", rows, op.sum_length, is_contiguous, target, parameters, **constants)
        ]
        for row in op.table():
            if row.is_output and row.name != "diff_logits":
                launches += zero_padding(row.name, problem.descs[row.name], target)
        return prims.Plan(launches, problem.descs)


def _criterion(op: prims.CrossEntropy) -> codegen.Piece:
    real, smooths = op.real_dtype(), str(op.label_smoothing > 0).lower()
    reals = codegen.words([op.label_smoothing, 1 / op.sum_length], real.numpy)
    value = prims.Struct((codegen.longs([op.sum_length, op.ignore_index]), reals))
    return codegen.Piece(f"CrossEntropy<{real}, {op.labels.ndim}, {smooths}>", value, ("logits/criterion.cuh",))
