"""A `padding_mode` on the kernels of zero padding. Those are right away from the edges, which are then written again.

In dgrad a pixel also takes the gradient of each border element that stands for it. For each padded axis, two thin
dgrads give the gradient of the padded image near both ends, unrounded, and a kernel folds those onto the pixels there.

fprop does this only to reach TMA, which can fill a border with nothing but zeros.
"""

import math
import operator
from collections.abc import Iterator

import prims
from prims import codegen
from prims.codegen import longs
from prims.dispatch.impl import Declined
from prims.kinds.signature import signature
from prims.kinds.window import BORDERS
from prims.memory import dtypes

from ..common.catch_all import BLOCK, grid_size, sum_type
from ..common.instanced import Instanced
from ..common.integers import widest_dividing
from ..compose.builder import TUNED, PlanBuilder
from ..compose.views import Stage, TensorView
from .deconv_nested import nested_convolution
from .geometry import padded_range

_MIN_OPERATIONS = 2**36  # of a 16-bit fprop; with fewer, the edges' launches cost what Hopper's kernel gains
_RUN = 8  # channels that a thread folds
_MIN_OUTPUTS = 24  # on an axis, so that its two edges are a small part


class Border(Instanced):
    name = "nested:conv_border"
    kind = "convolution"
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "complex", "padding_mode", "16-bit integers")

    def instances(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require(op.border != "constant", "it has no padding_mode")
        prims.require(op.prop != "backward_weights", "wgrad sums over the edges")
        methods = {"edges": _fprop_edges} if op.is_forward else {"edges": _dgrad_edges, "whole": _dgrad_whole}
        refusals = []
        for policy in TUNED:
            for name, method in methods.items():
                try:
                    method(builder := PlanBuilder(op, attr, target, policy), op)
                except Declined as refusal:
                    refusals.append(str(refusal))
                    continue
                yield builder.plan(name)
        prims.require(len(refusals) < len(TUNED) * len(methods), "{}", "; ".join(dict.fromkeys(refusals)))

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((2, 64, 32, 32), "f16", "nhwc"), prims.MemoryDesc((64, 64, 3, 3), "f16", "any")
        yield prims.Convolution(src, weights, padding=1, padding_mode="reflect", prop="backward_data"), prims.Attr()


def _fprop_edges(builder: PlanBuilder, op: prims.Convolution) -> None:
    """Both edges of an axis are one convolution, whose stride leads from the first output to the last."""
    prims.require(builder.target.features.wgmma, "it gains only on Hopper")
    work = op.operation_count() * op.src.dtype.itemsize**2 // 4
    prims.require(work >= _MIN_OPERATIONS, "{} operations are too few", op.operation_count())
    attr, op = builder.outer.attr, op.with_tensors(builder.outer.descs)
    parameters, dst = signature(op, attr), op.dst
    is_bare = not (attr.operands() or parameters["dst"].accumulates)
    prims.require(
        is_bare, "a pixel is written twice, so its epilogue must not read dst or an operand, which may be dst"
    )
    forms = [form for each in (attr.scales, attr.zero_points) for name, form in each.items() if name == "dst"]
    prims.require(not any(form.axes for form in forms) and not dst.blocks, "dst has blocks, or several scales")

    args = {name: prims.Arg(name) for name in parameters}
    builder.run(Stage(op.replace(padding_mode="zeros"), attr, args, {}))
    (first,) = builder.steps
    assert isinstance(first, prims.Nested)
    prims.require(first.pd.impl_name.startswith("hopper:"), "with zeros it would run on {}", first.pd.impl_name)
    for axis, (count, stride, pair) in enumerate(zip(op.window_counts, op.stride, op.padding, strict=True)):
        if max(pair) > 0:
            prims.require(max(pair) <= stride and count >= _MIN_OUTPUTS, "its edges are more than a thin frame")
            steps = [count - 1 if own == 2 + axis else 1 for own in range(dst.ndim)]
            dims = [2 if own == 2 + axis else size for own, size in enumerate(dst.dims)]
            edges = prims.MemoryDesc(
                dims, dst.dtype, strides=[*map(operator.mul, dst.strides, steps)], offset=dst.offset
            )
            builder.run(Stage(op.replace(stride=[*map(operator.mul, op.stride, steps[2:])], dst=edges), attr, args, {}))


def _dgrad_edges(builder: PlanBuilder, op: prims.Convolution) -> None:
    outer, attr = builder.outer, builder.outer.attr
    is_bare = not (attr.post_ops or attr.scales or attr.zero_points or op.beta)
    prims.require(is_bare, "a pixel is written twice, so its epilogue must read nothing")
    prims.require(not any(outer.descs[name].blocks for name in ("diff_dst", "diff_src")), "an activation has blocks")
    prims.require(outer.descs["diff_dst"].dtype.bits >= 8, "diff_dst has a 4-bit type")
    builder.run(nested_convolution(outer, op, {name: outer.whole(name) for name in op.tensors()}, prop=op.prop))

    padded, diff_dst = op.padded(), TensorView(prims.Arg("diff_dst"), outer.descs["diff_dst"])
    for axis, (size, (low, high), stride) in enumerate(zip(op.image_sizes, op.padding, op.stride, strict=True)):
        if max(low, high) <= 0:
            continue
        margin = 1 if op.border == "replicate" else max(low, high) + (op.border == "reflect")
        prims.require(size >= 2 * (margin + max(low, high) + stride), "an axis of {} is all edge", size)
        skipped, windows, before = size - 2 * margin, op.window_counts[axis], (slice(None),) * (2 + axis)
        dims = [n - skipped * (own == 2 + axis) for own, n in enumerate(padded.src.dims)]
        gradient = _reserve(builder, op, dims)

        # The windows that reach the low end start at its first element, and those of the high end stop at its last.
        extent, cut = (op.filter[axis] - 1) * op.dilation[axis] + 1, low + margin
        last = min(windows - 1, (cut - 1) // stride)
        first = max(0, min(-((extent - 1 - cut - skipped) // stride), (cut + skipped) // stride, windows - 1))
        for own, used, pair in (
            (slice(cut), slice(last + 1), (0, last * stride + extent - cut)),
            (slice(cut, None), slice(first, None), (cut + skipped - first * stride, min(high, 0))),
        ):
            views = {"diff_dst": diff_dst[*before, used], "weights": outer.whole("weights")}
            padding = [*padded.padding[:axis], pair, *padded.padding[axis + 1 :]]
            _gradient(builder, op, views | {"diff_src": gradient[*before, own]}, padding)
        _fold(builder, op, gradient, axis, margin, skipped)


def _dgrad_whole(builder: PlanBuilder, op: prims.Convolution) -> None:
    """For a small image, or an epilogue with operands: the whole gradient of the padded image, folded once."""
    padded, views = op.padded(), {name: builder.outer.whole(name) for name in op.factors}
    gradient = _reserve(builder, op, list(padded.src.dims))
    _gradient(builder, op, views | {"diff_src": gradient}, list(padded.padding))
    _fold(builder, op, gradient)


def _reserve(builder: PlanBuilder, op: prims.Convolution, dims: list[int]) -> TensorView:
    outer = builder.outer
    is_integer = isinstance(sum_type(codegen.Problem(op, outer.attr)), codegen.Type)
    prims.require(not is_integer, "its sums are integers, which must be exact")
    layout = outer.descs["diff_src"]
    layout = prims.MemoryDesc(dims, dtypes.f32) if layout.blocks else layout
    return builder.reserve("gradient", layout.like(dims, op.real_dtype()))


def _gradient(builder: PlanBuilder, op: prims.Convolution, places: dict, padding: list[tuple[int, int]]) -> None:
    def describe(diff_dst: prims.MemoryDesc, weights: prims.MemoryDesc, diff_src: prims.MemoryDesc) -> prims.Operation:
        window = {
            "stride": op.stride,
            "padding": padding,
            "dilation": op.dilation,
            "groups": op.groups,
            "flip": op.flip,
        }
        return prims.Convolution(diff_src, weights, prop=op.prop, diff_dst=diff_dst, diff_src=diff_src, **window)  # type: ignore[arg-type]

    builder.run(builder.outer.stage(describe, places))


def _fold(
    builder: PlanBuilder, op: prims.Convolution, gradient: TensorView, axis: int = 0, margin: int = 0, skipped: int = 0
) -> None:
    attr, result = builder.outer.attr, builder.outer.descs["diff_src"]
    forms = {
        field: {name: form for name, form in getattr(attr, field).items() if name not in op.factors}
        for field in ("scales", "zero_points")
    }
    problem = codegen.Problem(op.with_tensors(builder.outer.descs), attr.replace(**forms))
    dims, padded_dims = (
        [n - skipped * (own == 2 + axis) for own, n in enumerate(each)] for each in (result.dims, result.padded_dims)
    )
    run = 1 if result.blocks or builder.policy.any_address else widest_dividing(_RUN, dims[1])
    dims[1], padded_dims[1], runs = dims[1] // run, padded_dims[1] // run, codegen.Runs(1, run)
    on_axis = [int(own == axis) for own in range(op.spatial_rank)]
    parameters: dict[str, codegen.Parameter] = {
        "Gradient": codegen.tensor(gradient.place, gradient.desc, runs),
        "Epilogue": problem.epilogue(runs=runs),
        "Outputs": codegen.space(result, dims, padded_dims),
        "geometry": longs(
            [*op.image_sizes, *padded_range(op), *[n * own for n in (margin, skipped) for own in on_axis]]
        ),
    }
    constants: dict[str, codegen.Constant] = {
        "Acc": op.real_dtype(),
        "kRun": run,
        "kAxes": op.spatial_rank,
        "kBorder": BORDERS.index(op.border),
    }
    blocks, early = grid_size(math.prod(padded_dims), builder.target), builder.target.starts_early
    launch = codegen.launch(
        "conv/fold_border.cu", "fold_border", blocks, BLOCK, parameters, constants, early_start=early
    )
    builder.steps.append(launch)
