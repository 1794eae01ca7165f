"""Convolution, deconvolution and the depthwise post-op: rules, random problems and hard cases."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds import post_ops
from prims.kinds.attr import Attr
from prims.kinds.conv.convolution import PADDING_MODES, Convolution, Filtering
from prims.kinds.conv.deconvolution import Deconvolution
from prims.kinds.conv.pointwise_depthwise import MIDDLE, Layer, PointwiseDepthwise
from prims.kinds.operation import FORWARD
from prims.kinds.window import border_indices, is_within_one_image
from prims.memory import MemoryDesc, dtypes
from prims.memory.rounding import limits, nearest
from prims.testing import oracle
from prims.testing.estimate import Estimate
from prims.testing.expected import Expectations, Expected
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import IGNORE_OLD, NOT_TF32, register_hard_cases
from prims.testing.kinds.products import ProductRule
from prims.testing.rule import Data, Rule, register_rule
from prims.testing.sampling import Indices, Part, Picks, Tensor, Where, everything, gather, scattered, stretch


@register_rule
class ConvolutionRule(ProductRule):
    """A sample is boxes of positions (or of taps) in some images and channels: two at the corners, and one inside."""

    kind = "convolution"
    op: Filtering

    def cost(self, op: Any) -> float:
        positions = op.src.dims[0] * min(math.prod(op.src.dims[2:]), math.prod(op.dst.dims[2:]))
        moved = math.prod(op.filter) * positions * (op.src.dims[1] + op.dst.dims[1])  # for the taps' products
        return max(super().cost(op), moved / 2**26)

    def samples(self, rng: numpy.random.Generator) -> list[Picks]:
        op = self.op
        inputs, outputs = op.src.dims[1] // op.groups, op.dst.dims[1] // op.groups
        box = self.descs[op.result].dims[-op.spatial_rank :]
        spatial = [(3 + axis, 2) for axis in range(op.spatial_rank)]
        # The sizes of the result's axes with the groups set apart, and in which order to thin them, how far.
        if op.prop == "backward_weights":
            sizes = [op.groups, outputs, inputs, *box]
            steps = [(0, 2), (1, 8), (2, 8), (1, 4), (2, 4), *spatial, (0, 1), (2, 2), (1, 2)]
        else:
            sizes = [op.src.dims[0], op.groups, outputs if op.is_forward else inputs, *box]
            steps = [(0, 4), (1, 32), (2, 128), (3, 4), (0, 2), (0, 1), *spatial, (1, 2), (2, 8)]

        def choose(counts: list[int], where: Where) -> Picks:
            first, second, third = (scattered(sizes[axis], counts[axis], rng, where) for axis in range(3))
            window = [stretch(size, count, rng, where) for size, count in zip(box, counts[3:], strict=True)]
            if op.prop != "backward_weights":
                return [first, _channels(second, third, sizes[2]), *window]
            return [*([first, second] if op.has_group_axis else [_channels(first, second, outputs)]), third, *window]

        def cost(counts: list[int]) -> float:
            return self.cost(self.part(choose(counts, "inside")).op)

        counts = list(sizes)
        for axis, least in steps * 2:  # an axis that saves little at first may matter once the others are thin
            while counts[axis] > least and (before := cost(counts)) > 1 / 4:
                fewer = [*counts[:axis], max(least, counts[axis] // 2), *counts[axis + 1 :]]
                if cost(fewer) > 0.9 * before:
                    break
                counts = fewer
        corners = [choose(counts, "low"), choose(counts, "high")]
        return corners if cost(counts) > 1 / 2 else [*corners, choose(counts, "inside")]

    def part(self, picks: Picks) -> Part:
        op, rank, wide = (
            self.op,
            self.op.spatial_rank,
            functools.partial(oracle.wide, is_complex=self.math.real.is_complex),
        )
        sizes = {"src": op.src.dims[1] // op.groups, "dst": op.dst.dims[1] // op.groups}
        within: dict[str, Indices] = {name: range(size) for name, size in sizes.items()}
        images: Indices = range(op.src.dims[0])
        if op.prop != "backward_weights":
            images, side = picks[0], "dst" if op.is_forward else "src"
            groups, within[side] = _split_channels(picks[1], sizes[side], op.groups)
        else:
            groups, within["dst"] = (
                picks[:2] if op.has_group_axis else _split_channels(picks[0], sizes["dst"], op.groups)
            )
            within["src"] = picks[-rank - 1]

        inputs, outputs, taps, padding = zip(*[self._window(a, picks[a - rank]) for a in range(rank)], strict=True)
        src = [images, _channels(groups, within["src"], sizes["src"]), *inputs]
        dst = [images, _channels(groups, within["dst"], sizes["dst"]), *outputs]
        weights = [*([groups, within["dst"]] if op.has_group_axis else [dst[1]]), within["src"], *taps]
        smaller = type(op)(
            wide(tuple(map(len, src))),
            wide(tuple(map(len, weights))),
            stride=op.stride,
            padding=padding,
            padding_mode=op.padding_mode if op.prop == "backward_data" and op.border != "constant" else "zeros",
            dilation=op.dilation,
            groups=len(groups),
            flip=op.flip,
            prop=op.prop,
            dst=wide(tuple(map(len, dst))),
            diff_bias=None if op.diff_bias is None else wide((len(dst[1]),)),
        )
        chosen: dict[str, Picks] = {"src": src, "weights": weights, "dst": dst, "bias": [dst[1]]}
        return Part(smaller, {name: chosen[name.removeprefix("diff_")] for name in smaller.tensors()})

    def _window(self, axis: int, wanted: Indices) -> tuple[Indices, range, range, tuple[int, int]]:
        """The inputs, outputs, taps and padding, on a spatial axis, that give the result's indices `wanted`."""
        op = self.op
        if op.border == "constant":
            return self._slide(axis, wanted, op.prop)
        size, (low, high) = op.image_sizes[axis], op.padding[axis]
        if op.prop == "backward_data":  # a pixel's images lie at both ends
            return self._slide(axis, range(size), op.prop)
        _, outputs, taps, _ = self._slide(axis, wanted, op.prop)
        begin = (
            outputs[0] * op.stride[axis] + (op.filter[axis] - taps.stop if op.flip else taps.start) * op.dilation[axis]
        )
        length = (len(outputs) - 1) * op.stride[axis] + (len(taps) - 1) * op.dilation[axis] + 1
        return border_indices(op.border, size, low, max(high, 0))[begin : begin + length], outputs, taps, (0, 0)

    def _slide(self, axis: int, wanted: Indices, prop: str) -> tuple[range, range, range, tuple[int, int]]:
        """`_window` for this pass of a convolution over the image."""
        op = self.op
        size, stride, gap, low = op.image_sizes[axis], op.stride[axis], op.dilation[axis], op.padding[axis][0]
        outputs, taps = range(op.window_counts[axis]), range(op.filter[axis])
        if len(wanted) == self.descs[op.result].dims[axis - op.spatial_rank]:
            return range(size), outputs, taps, op.padding[axis]

        span = range(wanted[0], wanted[-1] + 1)
        if prop in FORWARD:
            outputs = span
        elif prop == "backward_weights":
            taps = span
        else:  # the outputs that read the span, and at least one that starts no later than it does
            first = -((taps[-1] * gap - low - span[0]) // stride)
            first = max(0, min(first, (span[0] + low) // stride, outputs[-1]))
            outputs = outputs[first : (span[-1] + low) // stride + 1]

        begin = outputs[0] * stride - low + (op.filter[axis] - taps.stop if op.flip else taps.start) * gap
        length = (len(outputs) - 1) * stride + (len(taps) - 1) * gap + 1
        inputs = span if prop == "backward_data" else range(size)[max(begin, 0) : max(begin + length, 0)]
        before = inputs.start - begin if inputs else length
        return inputs, outputs, taps, (before, max(length - before - len(inputs), 1 - stride))


@register_rule
class DeconvolutionRule(ConvolutionRule):
    """Along a spatial axis, each pass is another pass of the convolution from dst to src."""

    kind = "deconvolution"

    def _window(self, axis: int, wanted: Indices) -> tuple[Indices, range, range, tuple[int, int]]:
        op = self.op
        if op.diff_bias is not None:  # it sums all of diff_dst, and fewer taps would crop that
            wanted = range(op.filter[axis])
        prop = "backward_data" if op.is_forward else FORWARD[0] if op.prop == "backward_data" else op.prop
        image, positions, taps, padding = self._slide(axis, wanted, prop)
        return positions, image, taps, padding


def _channels(groups: Indices, within: Indices, per_group: int) -> Indices:
    """The channels that have these positions in these groups."""
    if isinstance(groups, range) and len(within) == per_group:
        return range(groups.start * per_group, groups.stop * per_group)
    return numpy.add.outer(numpy.multiply(groups, per_group), within).ravel()


def _split_channels(channels: Indices, per_group: int, groups: int) -> tuple[Indices, Indices]:
    """The groups that the channels are in, and their positions there."""
    if len(channels) == per_group * groups:
        return range(groups), range(per_group)
    return numpy.unique(numpy.floor_divide(channels, per_group)), numpy.unique(numpy.remainder(channels, per_group))


@register_generator("convolution")
def _with_any_border(dice: Dice) -> Convolution:
    op = _convolution(dice)
    mode = dice.choice(PADDING_MODES[1:]) if dice.chance(0.2) else "zeros"
    return op.replace(padding_mode=mode) if is_within_one_image("reflect", op.image_sizes, op.padding) else op


def _convolution(dice: Dice) -> Convolution:
    rank, groups = dice.choice([1, 2, 2, 2, 3]), dice.choice([1, 1, 1, 1, 2, 3, 8])
    most = 72 // groups if rank < 3 else max(8, 32 // groups)
    inputs, outputs = (
        (1, dice.randint(1, 2)) if groups == 8 and dice.chance(0.6) else (dice.size(most), dice.size(most))
    )
    axes = []
    for _ in range(rank):
        taps, stride = dice.choice([1, 2, 3, 3] + [5] * (rank < 3)), dice.choice([1, 1, 2, 3])
        dilation, low = dice.choice([1, 1, 1, 2]), dice.randint(0, taps - dice.is_plain)
        high = low if dice.is_plain else dice.randint(1 - stride, taps)
        size = max(1, (taps - 1) * dilation + 1 - low - high) + dice.randint(0, (40, 9, 4)[rank - 1])
        axes.append((size, taps, stride, dilation, (low, high)))
    sizes, filter, strides, dilations, padding = zip(*axes, strict=True)

    leading = [groups, outputs] if groups > 1 and dice.chance(0.3) else [groups * outputs]
    weights = dice.tensor([*leading, inputs, *filter])
    prop = dice.choice(["forward_inference", "forward_inference", "backward_data", "backward_weights"])
    blend: dict[str, Any] = (
        {"alpha": dice.choice([1, 0.75]), "beta": dice.choice([0, 0.5])} if dice.chance(0.25) else {}
    )
    op = Convolution(
        dice.tensor([dice.randint(1, 3), groups * inputs, *sizes]),
        weights.with_format("any") if dice.chance(0.15) else weights,
        dice.tensor([groups * outputs]) if dice.chance(0.4) else None,
        stride=strides,
        padding=padding,
        dilation=dilations,
        groups=groups,
        flip=dice.chance(0.15),
        prop=prop,
        **blend,
    )
    return op if op.is_forward else op.replace(diff_dst=dice.tensor(op.dst.dims))


@register_generator("deconvolution")
def _deconvolution(dice: Dice) -> Deconvolution:
    """It has a random convolution's channels and window, and leads from that one's output sizes to its input sizes."""
    model = _convolution(dice)
    src = dice.tensor([*model.src.dims[:2], *model.window_counts])
    dst = src.like([*model.dst.dims[:2], *model.image_sizes])
    fields = ("weights", "bias", "stride", "padding", "dilation", "groups", "flip", "alpha", "beta", "prop")
    op = Deconvolution(src, dst=dst, **{name: getattr(model, name) for name in fields})
    return op if op.is_forward else op.replace(diff_dst=dice.tensor(dst.dims))


@register_hard_cases("convolution")
def _convolution_cases(dtype: str, kind: type[Filtering] = Convolution) -> Iterator[Problem]:
    def tensor(*dims: int) -> MemoryDesc:
        return MemoryDesc(dims, dtype, "nhwc")

    for prop in ("forward_inference", "backward_data", "backward_weights"):
        yield Problem(kind(tensor(BEYOND_GRID, 1, 1, 1), tensor(1, 1, 1, 1), prop=prop))
        yield Problem(kind(tensor(0, 8, 2, 2), tensor(8, 8, 1, 1), prop=prop))
        yield Problem(kind(tensor(2, 8, 5, 5), tensor(8, 8, 1, 1), stride=3, padding=2, prop=prop), IGNORE_OLD)
    yield Problem(kind(tensor(1, BEYOND_GRID, 1, 1), tensor(BEYOND_GRID, 1, 1, 1), groups=BEYOND_GRID))
    yield Problem(kind(MemoryDesc((1, 3, 4, 4), dtype, "nChw16c"), tensor(3, 3, 1, 1), MemoryDesc((3,), dtype)))
    for prop in ("forward_inference", "backward_data", "backward_weights") if kind is Convolution else ():
        for mode, padding in (("symmetric", 2), ("circular", 5)):  # pixels with three images, and with more
            yield Problem(kind(tensor(1, 8, 2, 3), tensor(8, 8, 3, 3), padding=padding, padding_mode=mode, prop=prop))
    if dtype == "f32":
        op = kind(tensor(1, 64, 4, 4), tensor(64, 64, 1, 1))
        yield Problem(op, inputs={"src": NOT_TF32, "weights": numpy.eye(64)[..., None, None]})


@register_hard_cases("deconvolution")
def _deconvolution_cases(dtype: str) -> Iterator[Problem]:
    return _convolution_cases(dtype, Deconvolution)


@register_rule
class PointwiseDepthwiseRule(Rule):
    """The second convolution's tolerance grows by what the first allows of the middle. A sample is a few planes."""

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
        stride=dice.choice([(1, 1), (1, 1), (2, 2), (2, 2), (3, 3), (1, 2)]),
        padding="same" if dice.chance(0.3) else dice.randint(0, 1),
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
