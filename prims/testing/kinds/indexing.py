"""Gather, scatter and pad: rules, random problems and hard cases."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from prims.kinds import post_ops
from prims.kinds.attr import Attr
from prims.kinds.indexing.gather import Gather
from prims.kinds.indexing.pad import Pad
from prims.kinds.indexing.scatter import Scatter
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc, dtypes
from prims.testing.estimate import Estimate, is_whole, magnitude
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import LARGE, SPECIAL, register_hard_cases
from prims.testing.kinds.pointwise import PointwiseRule
from prims.testing.oracle import reference, wide
from prims.testing.rule import Data, register_rule


class MovingRule(PointwiseRule):
    """The result holds values of the first input, at other indices."""

    def data_up_to(self, limit: float) -> dict[str, Data]:
        size = self.fit(self.inputs[0], limit)
        return dict.fromkeys([self.inputs[0], self.op.result], Data(size / 64, size))

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Operation:
        forward = {"src": descs.get("diff_src"), "dst": descs.get("diff_dst"), "dst_dtype": None}
        return self.op.replace(**{**forward, **descs})


class IndexedRule(MovingRule):
    """A part has every index, and some of the other axes."""

    def carried_axes(self, name: str) -> Mapping[int, int]:
        op, slices = self.op, ("src", "diff_src") if self.kind == "scatter" else ("dst", "diff_dst")
        pairs = [(axis, op.axis_in_slices(axis)) for axis in range(op.indexed.ndim) if axis != op.axis]
        return {} if name == "indices" else {pair[name in slices]: pair[op.result in slices] for pair in pairs}

    def moved(self, op: Any, inputs: Mapping[str, Estimate], values: numpy.ndarray) -> numpy.ndarray:
        """What the operation makes of `values` in place of its first input."""
        name = self.inputs[0]
        arrays = {name: numpy.broadcast_to(values, inputs[name].value.shape), "indices": inputs["indices"].value}
        return reference(
            op, arrays | ({"dst": numpy.zeros(op.dst.dims)} if self.kind == "scatter" and op.is_forward else {})
        )[op.result]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        return {op.result: Estimate(*(self.moved(op, inputs, each) for each in inputs[self.inputs[0]]))}


@register_rule
class GatherRule(IndexedRule):
    kind = "gather"

    def datasets(self) -> list[dict[str, Data]]:
        if self.op.is_forward:
            return super().datasets()
        growth = math.sqrt(1 + self.op.indices.size / max(self.op.axis_size, 1))
        data = self.data_up_to(self.capacity() / (4 * growth))
        whole = dict.fromkeys(data, Data(1, 2, whole=True))  # these add exactly, so that one dropped term shows
        return [data | {"diff_src": Data(data["diff_dst"].low, data["diff_dst"].high * growth)}, whole]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        value, error = super().estimate(op, inputs)[op.result]
        if not op.is_forward:
            terms = inputs["diff_dst"].value
            sizes = self.moved(op, inputs, magnitude(terms))
            if error.any() or not is_whole(terms) or sizes.max(initial=0) > 2**24:
                length = int(self.moved(op, inputs, numpy.ones(())).max(initial=0))
                error = error + self.math.summation(length, sizes, value)
        return {op.result: Estimate(value, error)}


@register_rule
class ScatterRule(IndexedRule):
    kind = "scatter"

    def written(self, op: Any, inputs: Mapping[str, Estimate]) -> numpy.ndarray | None:
        return self.moved(op, inputs, numpy.ones(())) != 0 if op.is_forward else None


@register_rule
class PadRule(PointwiseRule):
    kind = "pad"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        return {axis: axis for axis in range(self.op.src.ndim) if axis not in self.op.padded_axes}

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        value, error = inputs["src"]
        border, shape = self.math.held(op.value), wide(value.shape)
        errors = Pad(shape, op.pad_width, op.mode, float(border.error))
        error = reference(errors, {"src": numpy.broadcast_to(error, shape.dims)})["dst"]
        return {"dst": Estimate(self.exact(op, inputs)["dst"], error)}


def _indexed(dice: Dice) -> tuple[list[int], MemoryDesc, int, list[int]]:
    """The dims of the indexed tensor, the indices, the axis, and the dims of the slices."""
    dims = dice.dims(most=3000)
    axis = dice.choice([0, dice.randrange(len(dims))])
    room = 20_000 * dims[axis] // math.prod(dims)
    own = [] if dice.chance(0.1) else dice.dims(most=min(room, 600))[: dice.choice([1, 2, 3])]
    indices = dice.tensor(own, dtype=dice.choice([dtypes.s32, dtypes.s64]))
    return dims, indices, axis, [*dims[:axis], *own, *dims[axis + 1 :]]


@register_generator("gather")
def _gather(dice: Dice) -> Gather:
    dims, indices, axis, slices = _indexed(dice)
    op = Gather(dice.tensor(dims), indices, axis)
    return op if dice.chance(0.5) else op.replace(prop="backward_data", diff_dst=dice.tensor(slices))


@register_generator("scatter")
def _scatter(dice: Dice) -> Scatter:
    dims, indices, axis, slices = _indexed(dice)
    op = Scatter(dice.tensor(slices), indices, axis, dst=dice.tensor(dims, is_output=True))
    return op if dice.chance(0.6) else op.replace(prop="backward_data", diff_dst=dice.tensor(dims))


@register_generator("pad")
def _pad(dice: Dice) -> Pad:
    dims, mode = dice.dims(most=3000), dice.choice(("constant", *Pad.MODES))
    widths = [(0, 0)] * len(dims)
    for axis in dice.sample(range(len(dims)), min(len(dims), dice.randint(1, 2))):
        crop = -1 if mode == "constant" and dims[axis] > 1 else 0
        widths[axis] = dice.choice([crop, 0, 1, 2, 4]), dice.choice([0, 1, 3, 4])
    return Pad(dice.tensor(dims), widths, mode, dice.choice([0, -1, 0.3]) if mode == "constant" else 0)


@register_hard_cases("gather")
def _gather_cases(dtype: str) -> Iterator[Problem]:
    inputs: dict[str, Any] = {"src": SPECIAL, "indices": [-8, 7, -1, 0, 1, 2, 3, 6]}
    yield Problem(Gather(MemoryDesc((8,), dtype), MemoryDesc((8,), "s32")), inputs=inputs)
    for prop in ("forward_inference", "backward_data"):
        yield Problem(Gather(MemoryDesc((5, 3), dtype), MemoryDesc((0,), "s64"), prop=prop))
        yield Problem(Gather(MemoryDesc((2, 5, 3, 3), dtype, "nChw4c"), MemoryDesc((7,), "s32"), 1, prop=prop))
    if dtype == "f32":
        yield Problem(Gather(MemoryDesc((BEYOND_GRID, 1), dtype), MemoryDesc((70,), "s32"), prop="backward_data"))
        yield Problem(Gather(MemoryDesc((8,), "s64"), MemoryDesc((), "s32")), inputs={"src": LARGE, "indices": 1})
    # A sum kept in a 16-bit type would stop growing long before these end, and segments span whole chunks.
    op = Gather(MemoryDesc((300, 8), dtype), MemoryDesc((6000,), "s64"), prop="backward_data")
    yield Problem(op, inputs={"diff_dst": 1, "indices": numpy.resize([7, -1, 7, 256, 7, 299, 7], 6000)})


@register_hard_cases("scatter")
def _scatter_cases(dtype: str) -> Iterator[Problem]:
    row = MemoryDesc((8,), dtype)
    inputs: dict[str, Any] = {"src": SPECIAL, "indices": [7, -1, 0, 7, -(2**31), 2, 0, 3], "dst": 5}
    yield Problem(Scatter(row, MemoryDesc((8,), "s32"), dst=row), inputs=inputs)
    yield Problem(Scatter(MemoryDesc((0,), dtype), MemoryDesc((0,), "s64"), dst=row))
    for count, n in ((20, 8), (700, 8), (70, 512)):  # the old value counts once, however often its index repeats
        op = Scatter(MemoryDesc((count, n), dtype), MemoryDesc((count,), "s64"), dst=MemoryDesc((count // 2, n), dtype))
        yield Problem(op, Attr([post_ops.Sum()]))


@register_hard_cases("pad")
def _pad_cases(dtype: str) -> Iterator[Problem]:
    yield Problem(Pad(MemoryDesc((8,), dtype), (-1, 9), value=-numpy.inf), inputs={"src": SPECIAL})
    yield Problem(Pad(MemoryDesc((0, 3), dtype), 1, value=2))
    yield Problem(Pad(MemoryDesc((2, 3, 3, 3), dtype, "nChw8c"), 1))
    if dtype == "f32":
        yield from (Problem(Pad(MemoryDesc((1, 2, 3), dtype), (7, 10), mode)) for mode in Pad.MODES)
        yield Problem(Pad(MemoryDesc(LARGE.shape, "s64"), 1, value=2**53 + 1), inputs={"src": LARGE})
