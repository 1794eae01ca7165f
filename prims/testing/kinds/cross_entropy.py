"""Cross-entropy: its rule, random problems and hard cases. A sample is some of the rows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from prims.kinds.logits.cross_entropy import STATISTICS, CrossEntropy
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc, dtypes
from prims.testing.estimate import Estimate, magnitude
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import register_hard_cases
from prims.testing.rule import TYPICAL, Data, Rule, register_rule


@register_rule
class CrossEntropyRule(Rule):
    kind = "cross_entropy"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        rows = self.op.labels.ndim
        rank = min(self.descs[name].ndim, rows)
        return {axis: axis + rows - rank for axis in range(rank)}

    def datasets(self) -> list[dict[str, Data]]:
        spread, classes = Data(TYPICAL / 64, TYPICAL), self.op.sum_length
        saved = {"row_max": Data(TYPICAL, 2 * TYPICAL, 1), "row_sum": Data(1, 1 + classes / 16, 1)}
        loss = Data(1, 2 * TYPICAL + math.log(classes), 1)
        return [{"logits": spread, "diff_dst": spread, "diff_logits": spread, "dst": loss, **saved}]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        exact, unit, one = self.exact(op, inputs), self.math.unit, numpy.ones(())
        (x, x_error), counts = inputs["logits"], inputs["labels"].value != op.ignore_index
        is_saved = "row_max" in inputs
        row_max = inputs["row_max"].value[..., None] if is_saved else x.max(-1, keepdims=True)
        row_error = (x_error + 0 * magnitude(x)).max(-1, keepdims=True)
        # An exponent is off by a few roundings of itself, and the row's sum by its terms' average.
        exponent = 4 * unit * (magnitude(x - row_max) + 2) + x_error + row_error
        powers = magnitude(numpy.exp(x - row_max))
        shares = magnitude(powers / (inputs["row_sum"].value[..., None] if is_saved else powers.sum(-1, keepdims=True)))
        of_sum = 0 if is_saved else (shares * exponent).sum(-1) + self.math.summation(op.sum_length, one, one)

        sizes = magnitude(x).mean(-1)
        of_mean = self.math.summation(op.sum_length, sizes, sizes) + 4 * unit * magnitude(row_max[..., 0] - x.mean(-1))
        errors = dict.fromkeys(("dst", "loss"), of_sum + 2 * row_error[..., 0] + op.label_smoothing * of_mean)
        errors |= {"row_max": row_error[..., 0], "row_sum": of_sum * magnitude(exact.get("row_sum", 0))}
        if not op.is_forward:
            dy, dy_error = (each[..., None] for each in inputs["diff_dst"])
            is_label = inputs["labels"].value[..., None] == numpy.arange(op.sum_length)
            terms = shares + is_label + op.label_smoothing / op.sum_length
            error = shares * (exponent + numpy.asarray(of_sum)[..., None]) + 4 * unit * terms
            errors["diff_logits"] = error * magnitude(dy) + terms * dy_error
        return {
            name: self.math.blurred(Estimate(value, errors[name] * counts[(..., *[None] * (name == "diff_logits"))]), 8)
            for name, value in exact.items()
        }

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Operation:
        smoothing = float(self.op.constant(self.op.label_smoothing))
        return self.op.replace(**{"dst": None, "dst_dtype": None, "label_smoothing": smoothing, **descs})


@register_generator("cross_entropy")
def _cross_entropy(dice: Dice) -> Operation:
    *rows, classes = dims = dice.dims()
    logits = MemoryDesc(dims, dice.dtype()) if dice.is_plain and dice.chance(0.7) else dice.tensor(dims)
    labels = dice.tensor(rows, dtype=dice.choice([dtypes.s32, dtypes.s64]))
    options: dict[str, Any] = {
        "ignore_index": dice.choice([-100, 0, classes - 1]),
        "label_smoothing": dice.choice([0, 0, 0.125]),
    }
    op = CrossEntropy(logits, labels, **options)
    form = dice.choice(["inference", "training", "saved", "alone", "with loss"])
    if form in ("inference", "training"):
        return op.replace(prop=f"forward_{form}")
    extras = {"saved": STATISTICS, "with loss": ("loss",)}.get(form, ())
    tensors = {name: dice.tensor(rows, name == "loss", dtypes.f32) for name in extras}
    return op.replace(prop="backward_data", diff_dst=dice.tensor(dice.broadcast(rows)), **tensors)


@register_hard_cases("cross_entropy")
def _cross_entropy_cases(dtype: str) -> Iterator[Problem]:
    def passes(dims: tuple[int, int], inputs: dict[str, Any] | None = None, **options: Any) -> Iterator[Problem]:
        op = CrossEntropy(MemoryDesc(dims, dtype), MemoryDesc(dims[:1], "s64"), **options)
        yield Problem(op.replace(prop="forward_training"), inputs=inputs)
        yield Problem(op.replace(prop="backward_data", loss=op.dst), inputs=inputs and inputs | {"diff_dst": 0.5})

    for dims in ((3, 1), (0, 5), (3, 1023), (2, BEYOND_GRID + 2), (BEYOND_GRID, 2)):
        yield from passes(dims, label_smoothing=0.25)
    # Ignored rows may hold anything, masked classes are -inf, and equal logits are uniform however large they are.
    rows = numpy.full((5, 300), -numpy.inf)
    rows[0], rows[1, -1], rows[2], rows[3, :2] = numpy.nan, 1, 60_000, 0
    yield from passes(rows.shape, {"logits": rows, "labels": [-100, 299, 7, 2, 0]})
    # Each position of a row that starts and ends between vectors is some row's label.
    yield from passes((75, 75), {"logits": numpy.sin(numpy.arange(75)), "labels": numpy.arange(75)})
