"""Pooling, resampling and lrn: rules, random problems and hard cases.

A sample is some of the images and channels, each of them whole.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds.operation import FORWARD, Operation
from prims.kinds.stencil import lrn, pooling, resampling
from prims.kinds.stencil.lrn import Lrn
from prims.kinds.stencil.pooling import Pooling
from prims.kinds.stencil.resampling import Resampling
from prims.memory import MemoryDesc
from prims.memory.rounding import limits
from prims.testing.estimate import Estimate, is_whole, magnitude
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import register_hard_cases
from prims.testing.kinds.pointwise import UnaryRule
from prims.testing.oracle import reference, wide
from prims.testing.rule import TYPICAL, Data, Rule, register_rule

_PROPS = (*FORWARD, "backward_data", "backward_data")


class PlaneRule(Rule):
    """Each channel of each image is a problem of its own, whose outputs are weighted sums of its inputs."""

    def carried_axes(self, name: str) -> Mapping[int, int]:
        return {0: 0, 1: 1}

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Operation:
        planes = descs[self.op.result].dims[:2]
        forward = {name: wide(planes + getattr(self.op, name).dims[2:]) for name in ("src", "dst")}
        return self.op.replace(**forward | {"dst_dtype": None, **descs})

    def data_for(self, growth: float) -> dict[str, Data]:
        """For a result that can be `growth` times as large as the input."""
        size = self.fit(self.op.input, self.capacity() / growth)
        return {self.op.input: Data(size / 16, size), self.op.result: Data(size / 16, size * growth)}

    def summed(self, op: Any, inputs: Mapping[str, Estimate], terms: int, roundings: int) -> Estimate:
        """The result, for sums of up to so many `terms`, each of which is rounded that often."""
        value = self.exact(op, inputs)[op.result]
        sizes = self.exact(op, {**inputs, op.input: Estimate(magnitude(inputs[op.input].value))})[op.result]
        error = self.math.summation(terms, sizes, value) + roundings * self.math.unit * sizes
        return self.math.blurred(Estimate(value, error), 0)

    def selected(self, values: NDArray, among: Estimate) -> Estimate:
        """Values that are copies of some inputs."""
        return self.math.blurred(Estimate(values), 4) if among.error.any() else Estimate(values)


@register_rule
class PoolingRule(PlaneRule):
    kind = "pooling"

    @property
    def overlap(self) -> int:
        """The most windows that one element is in."""
        axes = zip(self.op.kernel, self.op.extents, self.op.stride, strict=True)
        return math.prod(min(taps, -(-extent // stride)) for taps, extent, stride in axes)

    def datasets(self) -> list[dict[str, Data]]:
        op = self.op
        data = self.data_for(1 if op.is_forward else math.sqrt(self.overlap))
        if op.workspace is None:
            return [data]
        if op.is_forward:  # few values make ties, which the first tap must win
            return [data, data | {"src": Data(1, 2, whole=True)}]
        taps = Data(1, math.prod(op.kernel) - 1, sign=1, whole=True)
        return [data | {"workspace": taps}, data | {"workspace": taps._replace(zeros=True)}]

    def cost(self, op: Any) -> float:
        return max(super().cost(op), op.operation_count() / 2**25)

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        if op.is_forward and op.alg == "max":
            outputs = self.exact(op, inputs)
            return {"dst": self.selected(outputs.pop("dst"), inputs["src"])} | {
                name: Estimate(values) for name, values in outputs.items()
            }
        terms = math.prod(op.kernel) if op.is_forward else self.overlap
        x = inputs[op.input]
        if op.alg == "max" and not x.error.any() and is_whole(x.value) and abs(x.value).max(initial=0) * terms < 2**24:
            return {op.result: Estimate(self.exact(op, inputs)[op.result])}
        return {op.result: self.summed(op, inputs, terms, 2 + 3 * len(op.kernel))}


@register_rule
class ResamplingRule(PlaneRule):
    kind = "resampling"

    def datasets(self) -> list[dict[str, Data]]:
        return [self.data_for(1 if self.op.is_forward else math.sqrt(self._terms()))]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        if op.is_forward and op.alg == "nearest":
            return {"dst": self.selected(self.exact(op, inputs)["dst"], inputs["src"])}
        return {op.result: self.summed(op, inputs, self._terms(), 2 + 4 * len(op.sizes))}

    def _terms(self) -> int:
        """The most inputs that one output sums."""
        op, taps = self.op, 2 if self.op.alg == "linear" else 1
        spans = [max(1, -(-after // max(before, 1))) for before, after, _ in op.scalings]
        return math.prod(taps * (1 if op.is_forward else span) for span in spans)


@register_rule
class LrnRule(UnaryRule):
    kind = "lrn"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        return {axis: axis for axis in range(self.op.src.ndim) if axis not in self.op.axes}

    def datasets(self) -> list[dict[str, Data]]:
        """The usual alpha is so small that the window shows only on large values, which get a pass of their own."""
        op, data = self.op, self.data_up_to(self.capacity())
        size = math.sqrt(abs(op.k / op.alpha)) * 2 if op.alpha else 0
        if not (4 * TYPICAL < size < min(self.capacity(), 256) and op.src.dtype.is_float):
            return [data]
        large = Data(size / 16, size)
        return [data, data | dict.fromkeys(("src", "dst") if op.is_forward else ("src",), large)]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        x, terms = inputs["src"].value, min(op.local_size, max(op.src.dims)) ** len(op.axes)
        forward = op.replace(prop="forward_inference", diff_src=None, diff_dst=None)
        # The base b, and how many roundings b^-beta is off by: those of a sum of squares, and of exp(-beta log b).
        base = reference(forward.replace(beta=-1), {"src": x})["dst"] / x
        cancellation = (abs(op.k) + abs(base - op.k)) / abs(base)
        roundings = 8 + (abs(op.beta) + (not op.is_forward)) * (
            (8 + 3 * math.sqrt(terms)) * cancellation + 8 * abs(numpy.log(abs(base))) + 4
        )
        worst = magnitude(roundings).max(initial=8)
        value = self.exact(op, inputs)[op.result]
        if op.is_forward:
            return {"dst": self.math.blurred(Estimate(value), magnitude(roundings))}
        # With positive inputs no term of the window's sum cancels another, and the two parts can be told apart.
        x, gradient = magnitude(x), magnitude(inputs["diff_dst"].value)
        direct = magnitude(gradient * base**-op.beta)
        crossed = magnitude(reference(op, {"src": x, "diff_dst": gradient})["diff_src"] - direct) * (x != 0)
        error = self.math.unit * worst * (direct + crossed * (2 + 1 / max(abs(op.beta), 1 / 16)))
        return {"diff_src": self.math.blurred(Estimate(value, error), 4)}

    def may_overflow(self, op: Any, inputs: Mapping[str, Estimate]) -> bool:
        squares = magnitude(inputs["src"].value).max(initial=0) ** 2 * op.local_size ** len(op.axes)
        return bool(squares * max(1, abs(op.coefficient)) > limits(self.math.real).highest / 4)


def _image(dice: Dice, sizes: list[int]) -> MemoryDesc:
    return dice.tensor([dice.randint(1, 3), dice.size(max(8, min(40, 4000 // math.prod(sizes)))), *sizes])


def _with_gradient(dice: Dice, op: Pooling | Resampling | Lrn) -> Operation:
    return op if op.is_forward else op.replace(diff_dst=dice.tensor(op.dst.dims))


@register_generator("pooling")
def _pooling(dice: Dice) -> Operation:
    rank, alg = dice.choice([1, 2, 2, 2, 3]), dice.choice(("max", *pooling.ALGORITHMS))
    axes = []
    for _ in range(rank):
        taps, stride = dice.choice([1, 2, 2, 3, 3] + [5] * (rank < 3)), dice.choice([1, 2, 2, 3])
        dilation = dice.choice([1, 1, 1, 2])
        most = taps - (dice.is_plain or alg == "avg_exclude_padding")
        low = dice.randint(0, most)
        high = low if dice.is_plain else dice.randint(1 - stride, most)
        size = max((taps - 1) * dilation + 1 - low - high, dice.size((72, 24, 8)[rank - 1]))
        axes.append((size, taps, stride, dilation, (low, high)))
    sizes, kernel, strides, dilations, padding = zip(*axes, strict=True)
    op = Pooling(
        _image(dice, list(sizes)),
        alg,
        kernel,
        stride=strides,
        padding=padding,
        dilation=dilations,
        ceil_mode=dice.chance(0.3),
        prop=dice.choice(_PROPS),
    )
    return _with_gradient(dice, op)


@register_generator("resampling")
def _resampling(dice: Dice) -> Operation:
    rank = dice.choice([1, 2, 2, 2, 3])
    most = (40, 16, 4)[rank - 1]
    ratios = [(1, 2), (1, 2), (2, 1), (1, 1), (2, 3), (3, 1)] + [(1, 4), (4, 3), (1, 3)] * (rank < 3)
    if dice.chance(0.6):
        pairs = [numpy.multiply(dice.choice(ratios), dice.size(most // 2 + 1)).tolist() for _ in range(rank)]
    else:
        pairs = [[dice.randint(1, most), dice.randint(1, 2 * most)] for _ in range(rank)]
    before, after = zip(*pairs, strict=True)
    op = Resampling(_image(dice, list(before)), dice.choice(resampling.ALGORITHMS), after, prop=dice.choice(_PROPS))
    if dice.chance(0.3):
        op = op.replace(coordinates=dice.choice(resampling.COORDINATES[1:]))
    return _with_gradient(dice, op)


@register_generator("lrn")
def _lrn(dice: Dice) -> Operation:
    alg = dice.choice(("across_channels", *lrn.ALGORITHMS))
    rank = dice.choice([1, 2, 2, 3] + [0] * (alg == "across_channels"))
    op = Lrn(
        _image(dice, [dice.size((72, 17, 5)[rank - 1]) for _ in range(rank)]),
        alg,
        dice.choice([1, 2, 3, 3, 4] + [5, 5, 5, 7] * (rank < 3 or alg == "across_channels")),
        alpha=dice.choice([1e-4, 0.1, 0.5, 2]),
        beta=dice.choice([0.75, 0.75, 0.5, 1.25, -0.5]),
        k=dice.choice([1, 2, 0.5]),
        prop=dice.choice(_PROPS),
    )
    return _with_gradient(dice, op)


@register_hard_cases("pooling")
def _pooling_cases(dtype: str) -> Iterator[Problem]:
    def row(*values: float) -> numpy.ndarray:
        return numpy.array(values).reshape(1, 1, -1)

    nan, inf = numpy.nan, numpy.inf
    for prop in FORWARD:
        pairs = row(nan, 1, 1, nan, 3, 4, -inf, -inf, -3, -1, nan, nan)
        yield Problem(Pooling(MemoryDesc(pairs.shape, dtype), "max", 2, prop=prop), inputs={"src": pairs})
        padded = Pooling(MemoryDesc((1, 8, 3, 3), dtype, "nhwc"), "max", 3, stride=1, padding=1, prop=prop)
        for values in (row(-3, -1, -2), -inf):  # padding is not zero, and never wins
            yield Problem(padded, inputs={"src": values})
    # A window with nothing but padding, and one with over 256 taps.
    yield Problem(Pooling(MemoryDesc((1, 1, 4), dtype), "max", 2, padding=2, prop="forward_training"))
    yield Problem(Pooling(MemoryDesc((1, 2, 20, 20), dtype), "max", 17, stride=3, prop="forward_training"))
    unused = Pooling(MemoryDesc((1, 1, 4), dtype), "max", 2, prop="backward_data")  # a gradient reaches only the winner
    yield Problem(unused, inputs={"diff_dst": row(inf, nan), "workspace": row(0, 1)})
    for prop in ("forward_inference", "backward_data"):
        for padding in (0, [(0, 2)]):  # the overhang does not count, but explicit padding does
            src = MemoryDesc((1, 1, 7), dtype)
            yield Problem(Pooling(src, "avg_include_padding", 3, padding=padding, ceil_mode=True, prop=prop))
        yield Problem(Pooling(MemoryDesc((1, 1, 1), dtype), "avg_exclude_padding", 2, padding=1, dilation=2, prop=prop))
        yield Problem(Pooling(MemoryDesc((2, 8, 7, 7), dtype, "nhwc"), "avg_exclude_padding", 7, prop=prop))
        yield Problem(Pooling(MemoryDesc((1, 3, 4, 4), dtype, "nChw16c"), "avg_include_padding", 2, prop=prop))
    for prop in ("forward_training", "backward_data"):
        for dims in ((BEYOND_GRID, 1, 2), (1, BEYOND_GRID, 2), (0, 3, 2)):
            yield Problem(Pooling(MemoryDesc(dims, dtype), "max", 2, prop=prop))
    if dtype == "f32":
        for type, large in (("s32", 2**24), ("s64", 2**53)):
            yield Problem(Pooling(MemoryDesc((1, 1, 4), type), "max", 2), inputs={"src": large + numpy.arange(4)})
        lowest = Pooling(MemoryDesc((1, 1, 3), "s8"), "max", 3, stride=1, padding=1, prop="forward_training")
        yield Problem(lowest, inputs={"src": -128})


@register_hard_cases("resampling")
def _resampling_cases(dtype: str) -> Iterator[Problem]:
    for alg in resampling.ALGORITHMS:
        for prop in ("forward_inference", "backward_data"):
            for before, after in ((4, 2), (1, 4), (7, 1), (3, 9), (4099, 4100)):  # ties, lone elements, exact centres
                yield Problem(Resampling(MemoryDesc((1, 2, before), dtype), alg, after, prop=prop))
            yield Problem(Resampling(MemoryDesc((BEYOND_GRID, 1, 1), dtype), alg, 2, prop=prop))
            yield Problem(Resampling(MemoryDesc((1, 3, 2, 2), dtype, "nChw16c"), alg, 4, prop=prop))
        for after in (4, 12):  # a neighbour with no weight is not read
            op = Resampling(MemoryDesc((1, 1, 4), dtype), alg, after)
            yield Problem(op, inputs={"src": [numpy.inf, 1, numpy.nan, 2]})
    if dtype == "f32":
        yield Problem(Resampling(MemoryDesc((1, 1, 2), "s64"), "nearest", 4), inputs={"src": 2**53 + 1})


@register_hard_cases("lrn")
def _lrn_cases(dtype: str) -> Iterator[Problem]:
    for prop in ("forward_inference", "backward_data"):
        for alg in lrn.ALGORITHMS:
            for size in (4, 101):  # an even window covers one element fewer; this one is larger than the tensor
                yield Problem(Lrn(MemoryDesc((2, 3, 3, 3), dtype), alg, size, alpha=1, prop=prop))
        yield Problem(Lrn(MemoryDesc((BEYOND_GRID, 2), dtype), alpha=1, prop=prop))
        yield Problem(Lrn(MemoryDesc((1, 3, 2, 2), dtype, "nChw16c"), alpha=1, prop=prop))
    spike = numpy.array([1, 3e4, 1, 1, 1, 1, 1, 1, numpy.nan, 1, 1, 1, 1, 1, 1, 1])  # a running sum would not recover
    yield Problem(Lrn(MemoryDesc((1, 16), dtype), alpha=1), inputs={"src": spike})
    if dtype != "f16":  # squares that overflow do not give 0
        yield Problem(Lrn(MemoryDesc((1, 8), dtype), alpha=1, beta=0.5), inputs={"src": 3e19})
