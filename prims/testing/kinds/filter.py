"""Filter: its rule, random problems and hard cases."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from prims.kinds.conv.filter import Filter
from prims.kinds.window import BORDERS
from prims.memory import MemoryDesc
from prims.testing.estimate import Estimate, is_whole, magnitude
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import register_hard_cases
from prims.testing.oracle import reference, wide
from prims.testing.rule import TYPICAL, Data, Rule, register_rule


@register_rule
class FilterRule(Rule):
    """An integer result must be the reference's to the bit, since both add the same rounded products in one order."""

    kind = "filter"

    def datasets(self) -> list[dict[str, Data]]:
        size = min(TYPICAL, math.sqrt(self.capacity() / math.sqrt(self.op.weights.size)))
        reals = {name: Data(size / 4, size if self.descs[name].dtype.is_float else 200) for name in self.inputs}
        whole = {"src": Data(1, 3, whole=True), "weights": Data(1, 2, whole=True, zeros=True)}
        return [data | {"dst": Data(1, TYPICAL)} for data in (reals, whole)]

    def carried_axes(self, name: str) -> Mapping[int, int]:
        free = [axis for axis, taps in enumerate(self.op.weights.dims) if taps == 1 and not any(self.op.padding[axis])]
        return {axis: axis for axis in free}

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Filter:
        widest = {name: wide(desc.dims, self.descs[name].dtype.is_complex) for name, desc in descs.items()}
        return self.op.with_tensors(widest)

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        values = {name: x.value for name, x in inputs.items()}
        if not self.op.dst.dtype.is_float:
            types = {name: desc.with_dtype(self.descs[name].dtype) for name, desc in op.tensors().items()}
            bytewise = {name: desc for name, desc in types.items() if name == "dst" or desc.dtype.name[0] in "su"}
            return {"dst": Estimate(_exact(op.with_tensors(bytewise), values))}
        total = reference(op, values)["dst"]
        sizes = op.replace(value=abs(op.fill), value_imag=0)
        terms = reference(sizes, {name: magnitude(x) for name, x in values.items()})["dst"].real
        if all(map(is_whole, (*values.values(), numpy.array([op.fill])))) and terms.max(initial=0) < 2**24:
            return {"dst": Estimate(total)}
        error = self.math.summation(op.weights.size, terms, total) + op.weights.size * self.math.underflow
        return {"dst": Estimate(total, error)}


def _exact(op: Filter, values: Mapping[str, numpy.ndarray]) -> numpy.ndarray:
    """The reference on the problem's own integer types. A 4-bit one has no array, so it is widened and wrapped here."""
    widened = {name: desc.with_dtype("s8") for name, desc in op.tensors().items() if desc.dtype.bits == 4}
    result = reference(op.with_tensors(widened), values)["dst"]
    if op.dst.dtype.bits != 4:
        return result
    return result << 4 >> 4 if op.dst.dtype.name == "s4" else result & 15


@register_generator("filter")
def _filter(dice: Dice) -> Filter:
    dims, mode = dice.dims(most=6000), dice.choice(("constant", *BORDERS))
    taps, padding = [1] * len(dims), [(0, 0)] * len(dims)
    for axis in dice.sample(range(len(dims)), min(len(dims), dice.choice([1, 2, 2, 3, 4]))):
        taps[axis] = dice.choice([count for count in (1, 2, 3, 5, 12, 37) if count * math.prod(taps) <= 200])
        low = dice.randint(0, taps[axis] - 1)
        padding[axis] = low, max(dice.choice([0, taps[axis] - 1 - low, taps[axis] - 1]), taps[axis] - dims[axis] - low)
    flags = {name: dice.chance(0.5) for name in ("flip", "conjugate", "sparse")}
    value = dice.choice([0, 0, -1, 0.3]) if mode == "constant" else 0
    return Filter(dice.tensor(dims), dice.tensor(taps), padding=padding, mode=mode, value=value, **flags)  # type: ignore[arg-type]


@register_hard_cases("filter")
def _filter_cases(dtype: str) -> Iterator[Problem]:
    row, taps = MemoryDesc((8,), dtype), MemoryDesc((3,), dtype)
    inputs: dict[str, Any] = {"src": [1, 2, numpy.nan, 4, 5, numpy.inf, 7, 8], "weights": [1, 0, 1]}
    yield from (Problem(Filter(row, taps, padding=1, sparse=sparse), inputs=inputs) for sparse in (False, True))
    yield Problem(Filter(MemoryDesc((0, 8), dtype), MemoryDesc((3, 3), dtype), padding="same", mode="reflect"))
    if dtype == "f32":
        yield Problem(Filter(MemoryDesc((BEYOND_GRID, 2), dtype), MemoryDesc((1, 2), dtype)))
        for mode in BORDERS:
            yield Problem(Filter(MemoryDesc((1, 2, 3), dtype), MemoryDesc((2, 7, 9), dtype), padding="full", mode=mode))
        flat: dict[str, Any] = {
            "src": numpy.arange(256).repeat(3),
            "weights": 1 / 3,
        }  # where the last bit of a sum shows
        yield Problem(Filter(MemoryDesc((768,), "u8"), MemoryDesc((3,), "f64"), dst_dtype="u8"), inputs=flat)
