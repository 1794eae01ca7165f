"""Top-k and sampling: rules, random problems and hard cases."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from prims.kinds.logits.sample import INTEGERS, SETTINGS, Draw, Sample
from prims.kinds.logits.top_k import TopK
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc, dtypes
from prims.testing.estimate import Estimate, magnitude
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import LARGE, SPECIAL, register_hard_cases
from prims.testing.kinds.indexing import MovingRule
from prims.testing.oracle import reference
from prims.testing.rule import TYPICAL, Data, Rule, register_rule


@register_rule
class TopKRule(MovingRule):
    kind = "top_k"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        return {axis: axis for axis in range(self.op.src.ndim) if axis != self.op.axis}

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        exact, (value, error) = self.exact(op, inputs), inputs[self.inputs[0]]
        error = numpy.broadcast_to(error, value.shape)
        if not op.is_forward:
            moved = reference(op, {"diff_dst": error, "indices": inputs["indices"].value})
            return {"diff_src": Estimate(exact["diff_src"], moved["diff_src"])}
        if not error.any():
            return {name: Estimate(each) for name, each in exact.items()}
        # Rounding a scaled element may change its place beside a close neighbour.
        error = error.max(op.axis, keepdims=True)
        ends = {"prepend": -numpy.inf, "append": -numpy.inf}
        gaps = abs(numpy.diff(numpy.flip(numpy.sort(value, op.axis), op.axis), 1, op.axis, **ends))
        nearest = numpy.fmin(*(gaps.take(range(first, first + op.k), op.axis) for first in (0, 1)))
        indices = Estimate(exact["indices"], numpy.where(nearest > 2 * error, 0, numpy.inf))
        return {"dst": Estimate(exact["dst"], error), "indices": indices}


@register_rule
class SampleRule(Rule):
    """A token is right if a rounding error in the running sum, or a token at the edge of a filter, could lead to it."""

    kind = "sample"

    def datasets(self) -> list[dict[str, Data]]:
        data = {"logits": Data(TYPICAL / 64, TYPICAL), "seed": Data(1, 2**40), "offset": Data(1, 2**40, 1)}
        data |= {"top_k": Data(1, 60, 1), "min_p": Data(1 / 256, 0.5, 1), "dst": Data(1, self.op.row_length)}
        return [data | {"temperature": Data(0.1, 2, 1, zeros=True), "top_p": Data(0.1, 1.1, 1)}]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        draw, unit = Draw(op, {name: x.value for name, x in inputs.items()}), self.math.unit
        # Top-p sums weights of 31 bits, and the running sum those of 32.
        slack = 64 * unit + op.row_length * 2.0**-31
        edge = draw.x.max(-1, keepdims=True) / draw.settings["temperature"]
        exponent_slack = 8 * unit * (magnitude(edge) + magnitude(numpy.log(draw.settings["min_p"])))
        loose, tight = draw.kept(slack, exponent_slack), draw.kept(-slack, -exponent_slack)
        unsure, total = ((draw.weights * kept).sum(-1, keepdims=True) for kept in (loose & ~tight, tight))
        low, token, high = (
            draw.tokens(loose, sign * (2 * unsure / total + 32 * unit + 2.0**-22)) for sign in (-1, 0, 1)
        )
        return {"dst": Estimate(token, 1.0 * numpy.maximum(high - token, token - low))}

    def cost(self, op: Any) -> float:
        return 0  # a row's random number depends on its place in the batch, so all are compared


@register_generator("top_k")
def _top_k(dice: Dice) -> Operation:
    dims = dice.dims()
    axis = dice.choice([len(dims) - 1, dims.index(max(dims))])
    op = TopK(dice.tensor(dims), min(dims[axis], dice.choice([1, 2, 8, 33, 600])), axis)
    indices = dice.tensor(op.dst.dims, True, dice.choice([dtypes.s32, dtypes.s64]))
    backward = {} if dice.chance(0.7) else {"prop": "backward_data", "diff_dst": dice.tensor(op.dst.dims)}
    return op.replace(indices=indices, **backward)


@register_generator("sample")
def _sample(dice: Dice) -> Operation:
    *rows, length = sorted(dice.dims())
    rows = [min(size, 5) for size in rows]
    settings: dict[str, Any] = {
        name: dice.tensor(dice.broadcast(rows), dtype=dice.choice([dtypes.s32, dtypes.s64]))
        if name in INTEGERS
        else dice.tensor(dice.broadcast(rows), dtype=dtypes.f32)
        for name in SETTINGS
        if name == "seed" or dice.chance(0.5)
    }
    return Sample(dice.tensor([*rows, length]), dst=dice.tensor(rows, True, dtypes.s32), **settings)


@register_hard_cases("top_k")
def _top_k_cases(dtype: str) -> Iterator[Problem]:
    def top(k: int, *dims: int) -> TopK:
        return TopK(MemoryDesc(dims, dtype), k)

    yield Problem(top(8, 8), inputs={"src": SPECIAL})
    yield Problem(top(40, 40), inputs={"src": numpy.resize(SPECIAL, 40)})
    yield from (Problem(op) for op in (top(0, 3, 5), top(2, 0, 5), top(2, 300, 3), top(50, 2, BEYOND_GRID)))
    # More ties than shared memory holds, a row in which the maxima of segments tell nothing, and several rounds.
    yield Problem(top(70, 2, 9000), inputs={"src": numpy.arange(9000) % 3 - numpy.array([[numpy.inf], [0]])})
    yield Problem(top(100, 16384), inputs={"src": numpy.arange(16384) / 64})
    yield Problem(top(4500, 5000))
    yield Problem(top(300, 2, 5000).replace(prop="backward_data"))
    if dtype == "f32":
        yield Problem(TopK(MemoryDesc(LARGE.shape, "s64"), 6), inputs={"src": LARGE})


@register_hard_cases("sample")
def _sample_cases(dtype: str) -> Iterator[Problem]:
    def draw(dims: tuple[int, ...], *names: str) -> Sample:
        descs: dict[str, Any] = {name: MemoryDesc(dims[:-1], "s64" if name in INTEGERS else "f32") for name in names}
        return Sample(MemoryDesc(dims, dtype), seed=MemoryDesc((), "s64"), **descs)

    yield from (Problem(draw(dims)) for dims in ((1,), (0, 5), (3, BEYOND_GRID)))
    yield Problem(draw((4, 20_000), "temperature", "top_k", "top_p", "min_p"))
    yield Problem(draw((24, 6000), "top_k", "top_p"))
    rows = numpy.full((6, 300), -numpy.inf)
    rows[1, -1], rows[2, 7:9], rows[3, 5:7], rows[4], rows[5, ::2] = 1, numpy.inf, numpy.nan, 60_000, -3
    for top_k, top_p, temperature in ((0, 1, 1), (3, 0.5, 1e-38), (-1, 0, numpy.inf), (2**40, 0.9, 0)):
        inputs: dict[str, Any] = {"logits": rows, "seed": 1, "top_k": top_k, "top_p": top_p, "temperature": temperature}
        yield Problem(draw(rows.shape, "temperature", "top_k", "top_p"), inputs=inputs)
