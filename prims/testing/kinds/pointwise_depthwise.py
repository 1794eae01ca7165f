"""A 1 x 1 convolution and a depthwise one. The second's tolerance grows by what the first's allows of the middle."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds import post_ops
from prims.kinds.attr import Attr
from prims.kinds.conv.pointwise_depthwise import MIDDLE, Layer, PointwiseDepthwise
from prims.memory import MemoryDesc, dtypes
from prims.memory.rounding import limits, nearest
from prims.testing.estimate import Estimate
from prims.testing.expected import Expectations, Expected
from prims.testing.generators import Dice, Problem, register_generator
from prims.testing.hard_cases import register_hard_cases
from prims.testing.kinds.convolution import ConvolutionRule
from prims.testing.rule import Data, Rule, register_rule
from prims.testing.sampling import Part, Picks, Tensor, everything, gather, stretch


@register_rule
class PointwiseDepthwiseRule(Rule):
    """A sample is a few whole planes."""

    kind = "pointwise_depthwise"
    op: PointwiseDepthwise

    def datasets(self) -> list[dict[str, Data]]:
        op, first = self.op, self.op.layers(self.attr)[0]
        data = ConvolutionRule(first.op, first.attr).datasets()[0]
        middle, taps = data["dst"], math.prod(op.depthwise_weights.dims[2:])
        size = self.fit("depthwise_weights", self.capacity() / (middle.high * math.sqrt(taps)), 1)
        result = Data(middle.low * size, middle.high * size * math.sqrt(taps))
        step = middle.high / min(limits(op.middle_dtype).highest, 256)
        data |= {"depthwise_weights": Data(size / 4, size), "middle_scale": Data(step, 2 * step, sign=1)}
        data |= dict.fromkeys(Attr(op.between).operands(), Data(0.5, 2))
        return [data | {"dst": result, "depthwise_bias": result._replace(high=result.high / 2)}]

    def samples(self, rng: numpy.random.Generator) -> list[Picks]:
        images, channels, *sizes = self.op.dst.dims
        return [
            [stretch(images, 1, rng, where), stretch(channels, min(channels, 4), rng, where), *everything(sizes)]
            for where in ("low", "inside", "high")
        ]

    def in_pieces(self, inputs: Mapping[str, Tensor], picks: Picks) -> list[Expected]:
        first, second = self.op.layers(self.attr)
        middle, spread = (numpy.zeros(first.op.dst.dims) for _ in range(2))  # only the picked planes are ever touched
        planes = [*picks[:2], *everything(middle.shape[2:])]
        for part in Expectations(ConvolutionRule(first.op, first.attr), _own(first, inputs)).at(planes):
            at = numpy.ix_(*part.picks)
            middle[at] = stored = nearest(part.estimate.value, self.op.middle_dtype)
            with numpy.errstate(invalid="ignore"):
                width = numpy.where(part.low == part.high, 0, numpy.maximum(part.high - stored, stored - part.low))
            spread[at] = numpy.where(numpy.isfinite(part.estimate.error), width, numpy.inf)
        step = abs(numpy.asarray(inputs["middle_scale"]).item()) if self.op.middle_scale else 1
        return Expectations(_DepthwiseRule(second, spread, step), _own(second, {**inputs, MIDDLE: middle})).at(picks)


class _DepthwiseRule(ConvolutionRule):
    """Each element of its src may be `spread` times `step` away."""

    def __init__(self, layer: Layer, spread: NDArray, step: float) -> None:
        super().__init__(layer.op, layer.attr)
        self._spread, self._step = spread, step

    def part(self, picks: Picks) -> Part:
        self._part = super().part(picks)
        return self._part

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        value, error = super().estimate(op, inputs)["dst"]
        spread = gather(self._spread, self._part.picks["src"]) * self._step
        moved = self.sums(op, {"src": spread, "weights": abs(inputs["weights"].value)})["dst"]
        return {"dst": Estimate(value, error + moved)}


def _own(layer: Layer, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = {own: inputs[name] for own, name in layer.names.items() if name in inputs}
    return found | {own: numpy.reshape(found[own], ()) for own, name in layer.names.items() if name == "middle_scale"}


@register_generator("pointwise_depthwise")
def _pointwise_depthwise(dice: Dice) -> PointwiseDepthwise:
    inputs, channels, filter = dice.size(72), dice.size(72), [dice.choice([1, 2, 3, 3, 3, 5]) for _ in "hw"]
    sizes = [taps + dice.choice([0, 2, 7, 17]) for taps in filter]
    src, weights = dice.tensor([dice.randint(1, 2), inputs, *sizes]), dice.tensor([channels, inputs, 1, 1])
    biases = [dice.tensor([channels]) if dice.chance(0.6) else None for _ in range(2)]
    operand = dice.tensor(dice.broadcast([1, channels, *sizes]))
    choices: list[post_ops.PostOp] = [
        post_ops.Eltwise("relu"),
        post_ops.Binary("add", operand),
        post_ops.Prelu(operand),
    ]
    middle = dice.choice([dtypes.s8, dtypes.u8, dtypes.f32]) if src.dtype.is_integer else None
    return PointwiseDepthwise(
        src,
        weights,
        dice.tensor([channels, 1, *filter]),
        *biases,
        stride=dice.choice([1, 1, 2, 2, 3, (1, 2)]),
        padding=dice.choice([0, 1, "same"]),
        between=dice.sample(choices, dice.randint(0, 2)),
        middle_dtype=middle,
        middle_scale=MemoryDesc((), "f32") if dice.chance(0.7 if middle else 0.1) else None,
    )


@register_hard_cases("pointwise_depthwise")
def _pointwise_depthwise_cases(dtype: str) -> Iterator[Problem]:
    """The padding is 0, and not the first bias."""
    for images, inputs in ((0, 8), (1, 0), (1, 8)):
        dims = (images, inputs, 5, 4), (8, inputs, 1, 1), (8, 1, 3, 3)
        src, weights, taps = (MemoryDesc(each, dtype, "nhwc") for each in dims)
        yield Problem(PointwiseDepthwise(src, weights, taps, MemoryDesc((8,), dtype), padding=2))
