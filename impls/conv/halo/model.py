"""The model problem of a size class, on which the halo kernels search for a tile."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import prims
from prims import codegen, symbolic
from prims.memory.tags import Tag

from ..size_class import SizeClass, size_class
from . import cost
from .fprop_dgrad import FpropDgradPlanner
from .geometry import PIECE
from .tile_search import AnyTile, HaloPlanner, Variant
from .wgrad import WgradPlanner

_INSTANCES = 8


class Activation(NamedTuple):
    channels: int
    dtype: prims.DType
    tag: Tag


class Choice(NamedTuple):
    tile: AnyTile
    max_outputs: int


class Model(NamedTuple):
    """All that the search knows of a problem."""

    prop: str
    src: Activation
    dst: Activation
    weights: prims.MemoryDesc
    has_bias: bool
    groups: int
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # the low ones
    sizes: SizeClass
    variant: Variant

    @staticmethod
    def of(problem: codegen.Problem, target: prims.Target) -> "Model":
        op, attr = problem.op, problem.attr
        assert isinstance(op, prims.Convolution)
        descs = {name.removeprefix("diff_"): problem.descs[name] for name in op.tensors()}
        src, dst = [Activation(d.dims[1], d.dtype, Tag(d.axis_order, d.blocks)) for d in (descs["src"], descs["dst"])]
        result, columns = problem.descs[op.result], 1
        stores_rows = op.prop != "backward_weights" and not result.blocks and result.axis_order[-1] != 1
        sizes = size_class(op, target, has_row_vectors=stores_rows)
        if stores_rows:
            columns = next(
                n for n in ((PIECE, 4, 2, 1) if sizes.is_exact else (PIECE, 2, 1)) if result.dims[-1] % n == 0
            )
        has_steps = bool(attr.post_ops or attr.scales or attr.zero_points or "bias" in descs or op.blend != (1, 0))
        weights = prims.MemoryDesc(op.weights.dims, descs["weights"].dtype)
        window = op.groups, op.stride, op.dilation, tuple([low for low, _ in op.padding])
        variant = Variant(sizes.is_exact, columns, has_steps)
        return Model(op.prop, src, dst, weights, "bias" in descs, *window, sizes, variant)

    @property
    def planner_type(self) -> type[HaloPlanner]:
        return WgradPlanner if self.prop == "backward_weights" else FpropDgradPlanner

    def planner(self, problem: codegen.Problem, target: prims.Target, max_outputs: int) -> HaloPlanner:
        """For any problem of the class."""
        return self.planner_type(problem, target, self.variant, max_outputs)

    def problem(self) -> codegen.Problem:
        (batch, positions, _), sizes, padding = self.sizes, [], []
        taps = self.weights.dims[-len(positions) :]
        for count, size, stride, gap, low in zip(
            positions, taps, self.stride, self.dilation, self.padding, strict=True
        ):
            sizes.append(count * stride)
            padding.append((low, max(0, (size - 1) * gap + 1 - stride - low)))
        src = prims.MemoryDesc((batch, self.src.channels, *sizes), self.src.dtype, self.src.tag)
        bias = prims.MemoryDesc((self.dst.channels,), "f32") if self.has_bias else None
        window = {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}
        describe = functools.partial(prims.Convolution, src, self.weights, bias, **window)  # type: ignore[arg-type]
        dst = prims.MemoryDesc(describe().dst.dims, self.dst.dtype, self.dst.tag)
        return codegen.Problem(describe(dst=dst, prop=self.prop), prims.Attr())


@symbolic.pure
def best_tile(model: Model, target: prims.Target, place: int) -> Choice | None:
    """The fastest, or the one at this `place` behind it."""
    planner, max_outputs, tiles = _shortlist(model, target)
    return (
        Choice(cost.MODEL.on(target).rank(tiles, planner.estimate_us)[place], max_outputs)
        if place < len(tiles)
        else None
    )


@functools.lru_cache(maxsize=256)
def _shortlist(model: Model, target: prims.Target) -> tuple[HaloPlanner, int, Sequence[AnyTile]]:
    problem = model.problem()
    for max_outputs in model.planner_type.OUTPUTS:
        if tiles := model.planner(problem, target, max_outputs).search():
            break
    return model.planner(problem, target, max_outputs), max_outputs, tiles[:_INSTANCES]
