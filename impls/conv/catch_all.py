"""The catch-all convolution and deconvolution, for fprop, dgrad and wgrad."""

import math
from collections.abc import Mapping

import numpy

import prims
from prims import codegen
from prims.codegen import longs
from prims.kinds.conv.convolution import Filtering
from prims.kinds.window import BORDERS

from ..common.catch_all import BLOCK, CatchAll, grid_size, launch_per_output, sum_type
from .geometry import padded_range

_TERMS_PER_THREAD = 16  # fewer would cost less than the reduction across threads does


class Convolution(CatchAll):
    name = "generic:conv"
    kind = "convolution"

    def init(self, op: Filtering, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        first, second = map(problem.input, op.factors)
        if op.prop == "backward_weights":
            inputs = {"Src": first, "DiffDst": second, "Geometry": geometry_piece(op)}
            steps = [_sum_over_positions("conv_wgrad", problem, "diff_weights", inputs, target)]
            if op.diff_bias is not None:
                steps.append(_sum_over_positions("conv_bias", problem, "diff_bias", {"DiffDst": second}, target))
            return prims.Plan(steps, problem.descs)

        output = problem.descs[op.result]
        parameters: dict[str, codegen.Parameter] = {
            "Input": first,
            "Weights": second,
            "Epilogue": problem.epilogue(),
            "Outputs": codegen.space(output),
            "Geometry": geometry_piece(op),
            "padded": longs(padded_range(op)),
        }
        launch = launch_per_output(
            "conv/catch_all_fprop_dgrad.cu",
            "conv_fprop_dgrad",
            output,
            target,
            parameters,
            Acc=sum_type(problem),
            kIsFprop=op.is_forward,
        )
        return prims.Plan([launch], problem.descs)


class Deconvolution(Convolution):
    name = "generic:deconv"
    kind = "deconvolution"


def _sum_over_positions(
    entry: str, problem: codegen.Problem, output: str, inputs: Mapping[str, codegen.Piece], target: prims.Target
) -> prims.Launch:
    """A launch in which a team of threads, up to a whole block, sums each output over one channel of diff_dst."""
    images, _, *sizes = problem.descs["diff_dst"].dims
    positions = prims.MemoryDesc((images, 1, *sizes), "u8")
    team = min(BLOCK, 1 << (positions.size // _TERMS_PER_THREAD // 2).bit_length())
    threads = math.prod(problem.descs[output].padded_dims) * team
    parameters: dict[str, codegen.Parameter] = {
        **inputs,
        "Epilogue": problem.epilogue(output),
        "Outputs": codegen.space(problem.descs[output]),
        "Positions": codegen.space(positions),
        "team": numpy.int32(team),
    }
    blocks = grid_size(threads, target)
    file = "conv/bias_gradient.cu" if output == "diff_bias" else "conv/catch_all_wgrad.cu"
    return codegen.launch(file, entry, blocks, BLOCK, parameters, {"Acc": sum_type(problem)})


def geometry_piece(op: Filtering) -> codegen.Piece:
    steps = [-gap if op.flip else gap for gap in op.dilation]
    shifts = [
        (taps - 1) * gap * op.flip - low for taps, gap, (low, _) in zip(op.filter, op.dilation, op.padding, strict=True)
    ]
    channels = op.src.dims[1] // op.groups, op.dst.dims[1] // op.groups
    fields = longs([*channels, *op.image_sizes, *op.window_counts, *op.filter, *op.stride, *steps, *shifts])
    type = f"ConvGeometry<{op.spatial_rank}, {op.has_group_axis:d}, {op.is_transposed:d}, {BORDERS.index(op.border)}>"
    return codegen.Piece(type, fields, ("conv/catch_all.cuh",))
