"""wgrad at stride 1 with src and diff_dst in each other's roles, so that im2col reads the one with fewer channels.

The sum over p of diff_dst[p] * src[p + tap] is the sum over q of src[q] * diff_dst[q - tap]. An implicit GEMM loads
one side again for every tap, and has the other's channels as its M, which a wgmma tile wants to be 128.
"""

import math
from collections.abc import Iterator, Sequence

import prims

from ..compose.builder import PlanBuilder
from ..compose.nesting import Decomposition, Nesting
from ..compose.views import View
from .deconv_nested import bias_gradient, nested_convolution, reversed_padding

_OUTPUTS = range(32, 65)
_MIN_OPERATIONS = 2**32  # below them, the transposed stores of the result cost what the loads gain


class Convolution(Nesting):
    name = "nested:conv_wgrad"
    kind = "convolution"
    needs = ("wgmma",)

    def decompositions(self, op: prims.Convolution) -> Sequence[Decomposition]:
        prims.require(op.prop == "backward_weights" and op.groups == 1, "needs wgrad without groups")
        prims.require(set(op.stride) == {1} and math.prod(op.filter) > 1, "needs stride 1 and several taps")
        inputs, outputs = op.src.dims[1], op.dst.dims[1]
        prims.require(outputs in _OUTPUTS and inputs >= 2 * outputs, "{} to {} channels gain nothing", inputs, outputs)
        prims.require(op.operation_count() >= _MIN_OPERATIONS, "{} operations are too few", op.operation_count())
        return [_as_exchanged]

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((8, 128, 64, 64), "bf16", "nhwc"), prims.MemoryDesc((64, 128, 3, 3), "bf16")
        yield prims.Convolution(src, weights, padding=1, prop="backward_weights"), prims.Attr()


def _as_exchanged(builder: PlanBuilder, op: prims.Convolution) -> None:
    outer, lead = builder.outer, int(op.has_group_axis)
    order = [*range(lead), lead + 1, lead, *range(lead + 2, op.weights.ndim)]
    views = {"src": outer.whole("diff_dst"), "diff_dst": outer.whole("src")}
    views["diff_weights"] = View.permuted("diff_weights", order)
    builder.run(nested_convolution(outer, op, views, prop=op.prop, padding=reversed_padding(op), flip=not op.flip))
    if op.diff_bias is not None:
        builder.run(bias_gradient(outer, op))
