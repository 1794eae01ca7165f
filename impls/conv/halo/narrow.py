"""Halo-tile convolution on narrow MMA atoms, for first layers and groups of a few channels."""

import itertools
import math
from collections.abc import Iterator

import prims
from prims import MemoryDesc, codegen
from prims.dispatch.impl import Trial
from prims.memory import dtypes
from prims.memory.rounding import limits

from ...common.instanced import Instanced
from ...common.mma_atoms import require_atom
from ...gemm.mma import self_test as trials
from ...gemm.mma.examples import Example
from ...gemm.mma.planner import require_plain_operands
from ..geometry import PASSES
from ..zero_point import fold_zero_point
from . import geometry
from .input_tile import require_addressable
from .model import Model, best_tile

_MAX_CHANNELS = 32  # of a group; wider ones fill the tiles of an implicit GEMM
_MAX_REACH = 2**12  # of a window, its stride and its padding, so that no coordinate overflows
_MIN_PIXELS = 2**13
_EXACT_SUM = 2**24  # up to which f32 holds every integer


class NarrowConvolution(Instanced):
    name = "mma:narrow_conv"
    kind = "convolution"
    needs = ("matrix_cores",)
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def instances(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        _require_types(op, target)
        _require_narrow(op)
        problem = codegen.Problem(op, attr)
        require_plain_operands(fold_zero_point(problem, target).problem)
        for name in op.tensors():
            if name.endswith(("src", "dst")):
                require_addressable(name, problem.descs[name])

        model, found = Model.of(problem, target), False
        for place in itertools.count():
            if not (choice := best_tile(model, target, place)):
                break
            planner = model.planner(problem, target, choice.max_outputs)
            if planner.fits(choice.tile, planner.footprint(choice.tile)):
                found = True
                yield planner.plan(choice.tile)
        prims.require(found, "no tile has room for filter {} on these channels", op.filter)

    def examples(self, target: prims.Target) -> Iterator[Example]:
        """A first layer, whose taps are folded; groups that share pieces; and strided groups, channels first."""
        layers = [
            (MemoryDesc((8, 3, 64, 64), "f16", "nhwc"), (64, 3, 7, 7), 2),
            (MemoryDesc((8, 128, 28, 28), "bf16", "nhwc"), (128, 4, 3, 3), 1),
            (MemoryDesc((2, 128, 8, 16, 16), "f16"), (128, 16, 3, 3, 3), 2),
        ]
        for (src, dims, stride), prop in itertools.product(layers, PASSES):
            weights, bias = MemoryDesc(dims, src.dtype), MemoryDesc(dims[:1], "f32")
            groups, padding = src.dims[1] // dims[1], dims[2] // 2
            op = prims.Convolution(src, weights, bias, stride=stride, padding=padding, groups=groups, prop=prop)
            yield op, prims.Attr()
        for src, dims, stride in layers if target.features.matrix_cores != "wmma" else ():
            src, weights, groups = src.with_dtype("u8"), MemoryDesc(dims, "s8"), src.dims[1] // dims[1]
            yield prims.Convolution(src, weights, stride=stride, groups=groups, dst_dtype="u8"), prims.Attr()

    def self_test(self, pd: prims.PrimitiveDesc) -> Trial | None:
        """Two ragged groups, in the same pass."""
        if trials.is_proven(pd.target):
            return None
        assert isinstance(pd.op, prims.Convolution)
        a, b = [pd.desc(name).dtype for name in pd.op.factors]
        src, weights = MemoryDesc((2, 16, 5, 9), a, "nhwc"), MemoryDesc((16, 8, 3, 3), b)
        op = prims.Convolution(src, weights, padding=1, groups=2, prop=pd.op.prop)
        result = op.tensors()[op.result].like(dtype="f32")
        first = op.tensors()[op.factors[0]].like(dtype=a)
        return Trial(op.with_tensors({op.factors[0]: first, op.result: result}), prims.Attr(), self.name)


def _require_types(op: prims.Convolution, target: prims.Target) -> None:
    a, b = [op.tensors()[name].dtype for name in op.factors]
    if {a, b} <= {dtypes.s8, dtypes.u8} and op.prop != "backward_weights":
        prims.require(target.features.matrix_cores != "wmma", "WMMA does not promise exact sums of integers in f16")
        largest = op.sum_length * math.prod([max(-limits(dtype).lowest, limits(dtype).highest) for dtype in (a, b)])
        prims.require(largest <= _EXACT_SUM, "f32 cannot sum {} products of {} x {} exactly", op.sum_length, a, b)
    else:
        reason = "the operands are {} and {}, needs f16 or bf16, or 8-bit integers outside wgrad"
        prims.require(a == b and a in (dtypes.f16, dtypes.bf16), reason, a, b)
        require_atom(a, b, target)


def _require_narrow(op: prims.Convolution) -> None:
    """A layer without groups is narrow if either side has less than 16 bytes, or if both are small.

    A small 1 x 1 layer shares no halo, and so needs many pixels to make up for the launch that packs its weights.
    """
    few, many = sorted([op.src.dims[1] // op.groups, op.dst.dims[1] // op.groups])
    if op.groups > 1:
        is_narrow = few <= _MAX_CHANNELS and many <= 2 * _MAX_CHANNELS
    else:
        is_worth_it = math.prod(op.filter) > 1 or op.dst.size >= _MIN_PIXELS * op.dst.dims[1]
        is_thin = few * op.tensors()[op.factors[0]].dtype.itemsize < geometry.PIECE_BYTES
        is_narrow = is_thin or (many <= _MAX_CHANNELS and is_worth_it)
    prims.require(is_narrow, "a group has {} and {} channels, which is not narrow", few, many)
    spans = [taps * gap for taps, gap in zip(op.filter, op.dilation, strict=True)]
    reach = max(*spans, *op.stride, *itertools.chain(*op.padding))
    prims.require(reach <= _MAX_REACH, "its window, stride or padding reaches {} pixels", reach)
