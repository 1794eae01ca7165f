"""The catch-all softmax, normalizations and reduction, whose kernels are in "reduce/catch_all"."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy

import prims
from prims import codegen
from prims.codegen import ABSENT, WIDE_INT, longs
from prims.kinds.reduce.normalization import Normalization
from prims.kinds.reduce.reduction import NORMS
from prims.memory import dtypes

from ..common.catch_all import CatchAll
from ..common.padding import zero_padding
from ..common.row_loop import innermost_axis, launch_per_row

_STATISTICS = {"Means": "mean", "Variances": "variance"}
_SAVED = {"DiffDst": "diff_dst", "Src": "src", "Workspace": "workspace"}
_COMBINES = {"max": "Max", "min": "Min", "mul": "Mul"}
_HEADERS = ("reduce/reduction.cuh",)


class Softmax(CatchAll):
    name = "generic:softmax"
    kind = "softmax"

    def init(self, op: prims.Softmax, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        file, entry = ("softmax", "softmax_forward") if op.is_forward else ("softmax_backward", "softmax_gradient")
        inputs = {"Src": "src"} if op.is_forward else {"DiffDst": "diff_dst", "Dst": "dst"}
        output = problem.descs[op.result]
        dims, padded_dims = list(output.dims), list(output.padded_dims)
        dims[op.axis] = padded_dims[op.axis] = 1
        parameters: dict[str, codegen.Parameter] = {
            **{type: problem.input(name) for type, name in inputs.items()},
            "Epilogue": problem.epilogue(),
            "padded_length": numpy.int64(output.padded_dims[op.axis]),
            "Rows": codegen.space(output, dims, padded_dims),
        }
        rows, is_contiguous = math.prod(padded_dims), innermost_axis(output) == op.axis
        constants = {"kAxis": op.axis, "kLog": op.log} | ({"kInfAsZero": op.inf_as_zero} if op.is_forward else {})
        file = f"reduce/catch_all/{file}.cu"
        launch = launch_per_row(file, entry, rows, op.sum_length, is_contiguous, target, parameters, **constants)
        return prims.Plan([launch], problem.descs)


class Normalizations(CatchAll):
    name = "generic:normalization"

    def init(self, op: Normalization, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        descs = problem.descs
        problem.descs = descs | {name: op.against_src(name, descs[name]) for name in op.tensors()}
        launches = list(_normalization_launches(op, problem, target))
        for row in op.table():
            launches += zero_padding(row.name, descs[row.name], target) if row.is_output else ()
        return prims.Plan(launches, descs)


class BatchNormalization(Normalizations):
    kind = "batch_normalization"

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, scale = prims.MemoryDesc((8, 3, 32, 32), "f32", "nChw16c"), prims.MemoryDesc((3,), "f32")
        yield prims.BatchNormalization(src, scale, scale, prop="backward"), prims.Attr()


def _normalization_launches(
    op: Normalization, problem: codegen.Problem, target: prims.Target
) -> Iterator[prims.Launch]:
    src, is_output = problem.descs["src"], {row.name: row.is_output for row in op.table()}
    has_groups = op.group_size != 1

    def launch(
        file: str, entry: str, inputs: Mapping[str, str], outputs: Mapping[str, str], per_channel: bool = False
    ) -> prims.Launch:
        """A row for each statistic, or for each channel."""
        own = (
            {op.channel_axis: op.channels}
            if per_channel
            else dict(zip(op.statistics_axes, op.statistics_dims, strict=True))
        )
        dims = [own.get(axis, 1) for axis in range(src.ndim)]
        sizes = {axis: size for axis, size in enumerate(src.dims) if axis not in own}
        sizes |= {op.channel_axis: op.group_size} if has_groups and not per_channel else {}
        parameters: dict[str, codegen.Parameter] = {
            **{key: problem.input(name) if is_output.get(name) is False else ABSENT for key, name in inputs.items()},
            **{key: problem.epilogue(name) if is_output.get(name) else ABSENT for key, name in outputs.items()},
            "eps": op.constant(op.eps),
            "Members": spanned(src, sizes),
            "channels": numpy.int64(op.group_size),
            "Rows": codegen.space(src, dims, dims),
        }
        counts, is_contiguous = (math.prod(dims), math.prod(sizes.values())), innermost_axis(src) in sizes
        flags = {"kHasGroups": has_groups, "kRms": op.rms, "kRelu": op.relu, "kGlobalStats": op.global_stats}
        file = f"reduce/catch_all/{file}.cu"
        return launch_per_row(file, entry, *counts, is_contiguous, target, parameters, Real=op.real_dtype(), **flags)

    if op.is_forward:
        inputs = {"Src": "src", "Src1": "src1", "Scale": "scale", "Shift": "shift", **_STATISTICS}
        outputs = {"Dst": "dst", "Workspace": "workspace", "NewMeans": "mean", "NewVariances": "variance"}
        yield launch("normalization", "normalize", inputs, outputs)
        return
    if op.diff_scale or op.diff_shift:  # first, since diff_src may be diff_dst
        outputs = {"DiffScale": "diff_scale", "DiffShift": "diff_shift"}
        yield launch("normalization_parameters", "parameter_gradients", _SAVED | _STATISTICS, outputs, per_channel=True)
    inputs, outputs = {**_SAVED, "Scale": "scale", **_STATISTICS}, {"DiffSrc": "diff_src", "DiffSrc1": "diff_src1"}
    yield launch("normalization_backward", "normalization_gradient", inputs, outputs)


class Reduction(CatchAll):
    name = "generic:reduction"
    kind = "reduction"

    def init(self, op: prims.Reduction, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        src, dst, total = problem.descs["src"], problem.descs["dst"], total_type(op, attr)
        parameters: dict[str, codegen.Parameter] = {
            "Src": problem.input("src"),
            "Reduced": spanned(src, {axis: src.dims[axis] for axis in op.axis}),
            "Epilogue": problem.epilogue(),
            "Norm": norm(op, total) if op.alg in NORMS and isinstance(total, prims.DType) else ABSENT,
            "Rows": codegen.space(dst),
        }
        file = "reduce/catch_all/reduction.cu"
        rows, is_inner = math.prod(dst.padded_dims), innermost_axis(src) in op.axis
        constants = {**plain(op.alg), "Kept": codegen.Type(_axis_list("Kept", op.kept_axes)), "Total": total}
        launch = launch_per_row(file, "reduce_rows", rows, op.sum_length, is_inner, target, parameters, **constants)
        return prims.Plan([launch], problem.descs)


def spanned(src: prims.MemoryDesc, sizes: Mapping[int, int]) -> codegen.Piece:
    """The positions of a row that has these sizes on some axes of src, numbered in the order of memory."""
    innermost = innermost_axis(src)
    axes = sorted([axis for axis in reversed(src.axis_order) if axis in sizes], key=lambda axis: axis != innermost)
    fields = longs([sizes[axis] for axis in axes] or [1])
    return codegen.Piece(_axis_list("Reduced", axes), fields, _HEADERS)


def plain(alg: str) -> dict[str, codegen.Constant]:
    """The constants of an algorithm that is no norm."""
    combine = codegen.Piece(f"reduce::{_COMBINES.get(alg, 'Add')}", prims.Struct(()), ("common/reduce.cuh",))
    return {"Combine": combine, "kIsMean": alg == "mean"}


def norm(op: prims.Reduction, real: prims.DType) -> codegen.Piece:
    """The parameter `Norm` of "reduce/reduction.cuh"."""
    p, eps = op.constant(op.p), op.constant(op.eps)
    limit, has_root = "Max" if op.alg.endswith("max") else "Add", "power_p" not in op.alg
    type = f"reduction::Norm<{real}, reduce::{limit}, {str(has_root).lower()}, {int(p) if p in (1, 2) else 0}>"
    return codegen.Piece(type, numpy.array([p, eps], real.numpy), _HEADERS)


def _axis_list(template: str, axes: Sequence[int]) -> str:
    return f"reduction::{template}<{', '.join(map(str, axes))}>"


def total_type(op: prims.Reduction, attr: prims.Attr) -> prims.DType | codegen.Type:
    """Sums of integers are exact. With no s64 about, their products and powers get f64, since they outgrow f32."""
    is_extremum, sum_fits = op.alg in ("max", "min"), op.sum_length << op.src.dtype.bits <= 2**63
    if op.is_exact(attr):
        fits = "src" not in attr.zero_points and (is_extremum or (op.alg == "sum" and sum_fits))
        return dtypes.s64 if fits else WIDE_INT
    if op.src.dtype.is_float or "src" in attr.scales or is_extremum:
        return op.real_dtype()
    return dtypes.s64 if op.alg in ("sum", "mean") and sum_fits else dtypes.f64
