"""A 1 x 1 convolution of channels-first images as a batch of matmuls, which needs no transposition."""

import math
from collections.abc import Iterator, Sequence

import prims
from prims import post_ops
from prims.runtime.tensor_map import ADDRESS_ALIGNMENT

from ..compose.builder import PlanBuilder
from ..compose.nesting import Decomposition, Nesting
from ..compose.views import Outer, View

_MIN_PIXELS = 256  # of an image; a tile cannot span two, so with fewer too much of the last one is empty


class Convolution(Nesting):
    name = "nested:conv"
    kind = "convolution"

    def decompositions(self, op: prims.Convolution) -> Sequence[Decomposition]:
        return [_as_matmul]

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((2, 64, 16, 16), "f16"), prims.MemoryDesc((64, 64, 1, 1), "f16")
        yield prims.Convolution(src, weights), prims.Attr()


def _as_matmul(builder: PlanBuilder, op: prims.Convolution) -> None:
    outer = builder.outer
    is_pointwise = {*op.filter, *op.stride, op.groups} == {1} and set(op.padding) == {(0, 0)}
    prims.require(is_pointwise, "needs a 1 x 1 filter with no stride, padding or groups")
    prims.require(op.prop != "backward_weights", "wgrad's K would run over the images too")
    image, result, pixels = op.factors[0], op.result, math.prod(op.image_sizes)
    for name in (image, result):
        desc = outer.descs[name]
        is_first = not desc.blocks and desc.strides[-1] == 1 and desc.dtype.bits == 16
        prims.require(is_first, "{} is {}, needs 16-bit values and channels first", name, desc)
    is_aligned = pixels * 2 % ADDRESS_ALIGNMENT == 0 and pixels >= _MIN_PIXELS
    prims.require(is_aligned, "an image has {} pixels, needs a multiple of 8 from {}", pixels, _MIN_PIXELS)

    matrices, lead = [[0], [1], list(range(2, op.src.ndim))], op.has_group_axis
    outputs, inputs = list(range(lead + 1)), list(range(lead + 1, op.weights.ndim))
    weights = View("weights", [outputs, inputs] if op.is_forward else [inputs, outputs])
    views = {"src": weights, "weights": View(image, matrices), "dst": View(result, matrices)}
    first = [post_ops.Binary("add", outer.descs["bias"].reshape(-1, 1), "shift")] if "bias" in op.tensors() else []
    stage = Outer(op.with_tensors(outer.descs), outer.attr).stage(prims.Matmul, views, first)
    builder.run(stage._replace(args={**stage.args, "shift": prims.Arg("bias")}) if first else stage)
