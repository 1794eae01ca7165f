"""Batch, group and layer normalization, and reduction: rules, random problems and hard cases."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds.reduce.batch_normalization import BatchNormalization
from prims.kinds.reduce.group_normalization import GroupNormalization
from prims.kinds.reduce.layer_normalization import LayerNormalization
from prims.kinds.reduce.normalization import STATISTICS, Normalization
from prims.kinds.reduce.reduction import ALGORITHMS, Reduction
from prims.memory import MemoryDesc, dtypes
from prims.memory.rounding import limits
from prims.testing.estimate import Estimate, is_whole, magnitude, propagate
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import register_hard_cases
from prims.testing.rule import TYPICAL, Data, Rule, register_rule
from prims.testing.sampling import Indices, Part, Picks, everything, scattered

_GRADIENTS = ("diff_scale", "diff_shift")
_SAMPLED_ELEMENTS = 2**19
_PROPS = ("forward_inference", "forward_training", "forward_training", "backward_data", "backward", "backward")


class _Channels(list[Indices]):
    """Picks of whole channels, which give the parameters' gradients. They need not hold all that a statistic covers."""


class NormalizationRule(Rule):
    """A sample is some statistics, with all that they cover."""

    op: Normalization

    def datasets(self) -> list[dict[str, Data]]:
        """Either sign, and then one: only data with a mean far from 0 shows whether that was taken off."""
        size = self.fit(self.op.result, self.capacity() / 8, 1.0)
        spread, factor = Data(TYPICAL / 64, TYPICAL), Data(size / 2, 2 * size)
        data = dict.fromkeys(("src", "src1", "diff_dst"), spread) | {"scale": factor, "shift": factor}
        data |= {"mean": Data(1 / 4, 2), "variance": Data(1, TYPICAL, sign=1), "workspace": Data(1, 1, zeros=True)}
        data[self.op.result] = Data(size / 16, TYPICAL * size)
        one_sign = {"src" if self.op.is_forward else "diff_dst": spread._replace(sign=1)}
        return [data] if self.op.global_stats or self.op.rms else [data, data | one_sign]

    # Bounds

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        values, unit = self.exact(op, inputs), self.math.unit
        given = {name: op.spread(name, x.value) for name, x in inputs.items()}
        errors = {name: numpy.broadcast_to(x.error, x.value.shape) for name, x in inputs.items()}
        x, scale, bounds = given["src"], magnitude(given.get("scale", 1)), {}
        mean, variance = Estimate(given.get("mean", numpy.zeros(()))), Estimate(given.get("variance", numpy.zeros(())))
        if op.is_forward and not op.global_stats:
            statistics = self._statistics(op, Estimate(x, errors["src"]))
            bounds = {name: statistic.error for name, statistic in zip(STATISTICS, statistics, strict=True)}
            mean, variance = (Estimate(*[op.spread("mean", part) for part in each]) for each in statistics)

        eps, least = float(op.constant(op.eps)), numpy.minimum(variance.value, 0)
        factor = self.math.blurred(propagate(lambda v: 1 / numpy.sqrt(numpy.maximum(v, least) + eps), variance), 8)
        centred = x - mean.value
        error = magnitude(centred) * factor.error + (mean.error + errors["src"]) * (factor.value + factor.error)
        normal = self.math.blurred(Estimate(centred * factor.value, error), 4)

        if op.is_forward:
            terms = [normal.value * given.get("scale", 1), given.get("shift", 0), given.get("src1", 0)]
            bounds["dst"] = scale * normal.error + errors.get("src1", 0) + 4 * unit * sum(map(magnitude, terms))
            bounds["workspace"] = (abs(sum(terms)) <= bounds["dst"]).astype(numpy.float64)
        else:
            is_on = given.get("workspace", 1) != 0
            dy = Estimate(numpy.where(is_on, given["diff_dst"], 0), numpy.where(is_on, errors["diff_dst"], 0))
            bounds = self._gradient_bounds(op, dy, given.get("scale", 1), normal, factor)

        # A part of whole channels takes the statistics as given, which only the parameters' gradients allow.
        names = [name for name in values if op.global_stats == self.op.global_stats or name in _GRADIENTS]
        return {
            name: Estimate(values[name], _finite(values[name], bounds[name]) + self.math.underflow) for name in names
        }

    def may_overflow(self, op: Any, inputs: Mapping[str, Estimate]) -> bool:
        if op.global_stats or not op.is_forward:
            return False
        x = Estimate(*numpy.broadcast_arrays(*inputs["src"]))
        return bool((self._statistics(op, x)[1].value * op.sum_length > limits(self.math.real).highest / 4).any())

    def _statistics(self, op: Normalization, x: Estimate) -> tuple[Estimate, Estimate]:
        """An algorithm that takes deviations from a mean, be it a running one, loses no more than that mean's error.
        A constant row's mean must have none, since only eps would stand between it and the result."""
        mean = Estimate(numpy.zeros(op.statistics_dims), numpy.zeros(op.statistics_dims))
        if not op.rms:
            mean = self.math.blurred(self._average(op, x), 4)
            value = mean.value + op.average(x.value - op.spread("mean", mean.value))
            is_constant = op.average(abs(x.value - op.spread("mean", value))) == 0
            mean = Estimate(value, numpy.where(is_constant, 2 * op.average(x.error), mean.error))
        variance = op.average((x.value - op.spread("mean", mean.value)) ** 2)
        slip = mean.error + numpy.sqrt(op.average(x.error**2))
        error = (2 * numpy.sqrt(magnitude(variance)) + slip) * slip
        return mean, self.math.blurred(Estimate(variance, error), 3 * math.sqrt(op.sum_length) + 32)

    def _gradient_bounds(
        self, op: Normalization, dy: Estimate, scale: NDArray | int, normal: Estimate, factor: Estimate
    ) -> dict[str, NDArray]:
        g = self._product(dy, Estimate(numpy.asarray(scale, numpy.float64)))
        terms = [g]
        if not op.global_stats:
            offset, slope = (
                Estimate(*[op.spread("mean", part) for part in self._average(op, x)])
                for x in (g, self._product(g, normal))
            )
            terms += [self._product(slope, normal)] + [offset] * (not op.rms)
        size, error = sum(magnitude(term.value) for term in terms), sum(term.error for term in terms)
        bounds = {"diff_src": (error + 6 * self.math.unit * size) * factor.value + size * factor.error}
        for name, x in zip(_GRADIENTS, (self._product(dy, normal), dy), strict=True):
            sums = op.channel_sums(abs(x.value)), op.channel_sums(x.value)
            bounds[name] = self.math.summation(op.src.size // max(op.channels, 1), *sums) + op.channel_sums(x.error)
        return bounds | {"diff_src1": dy.error}

    def _average(self, op: Normalization, x: Estimate) -> Estimate:
        mean = op.average(x.value)
        return Estimate(mean, self.math.summation(op.sum_length, op.average(abs(x.value)), mean) + op.average(x.error))

    def _product(self, a: Estimate, b: Estimate) -> Estimate:
        error = a.error * (magnitude(b.value) + b.error) + b.error * magnitude(a.value)
        return self.math.blurred(Estimate(a.value * b.value, error), 2)

    # Sampling

    def samples(self, rng: numpy.random.Generator) -> list[Picks]:
        op, dims = self.op, self.op.src.dims
        counts = dict(zip(op.statistics_axes, op.statistics_dims, strict=True))
        totals = counts.copy()
        while math.prod(counts.values()) > max(4, _SAMPLED_ELEMENTS // op.sum_length):
            longest = max(counts, key=counts.__getitem__)
            counts[longest] = -(-counts[longest] // 2)
        picks = list(everything(dims))
        for axis, count in counts.items():
            indices = numpy.asarray(scattered(totals[axis], count, rng, "high"))
            picks[axis] = indices * (dims[axis] // totals[axis])
        if not (op.diff_scale or op.diff_shift) or op.statistics_axes == (op.channel_axis,):
            return [picks]
        channels = _Channels(everything(dims))
        channels[op.channel_axis] = scattered(op.channels, max(4, _SAMPLED_ELEMENTS * op.channels // op.src.size), rng)
        return [picks, channels]

    def part(self, picks: Picks) -> Part:
        op, axis, size = self.op, self.op.channel_axis, self.op.group_size
        changes: dict[str, Any] = {"dst_dtype": None}
        chosen = [picks[a] if a in op.statistics_axes else whole for a, whole in enumerate(everything(op.src.dims))]
        groups = numpy.asarray(picks[axis], numpy.int64) // max(size, 1)
        if isinstance(picks, _Channels):
            chosen, changes["global_stats"] = picks, True
        elif size != 1:
            groups = numpy.unique(groups) if size else numpy.arange(op.statistics_dims[1])
            chosen[axis] = (groups[:, None] * size + numpy.arange(size)).ravel()
        if "groups" in op.FIELDS:
            changes["groups"] = len(groups)
        if op.prop == "backward" and any(len(chosen[a]) < n for a, n in enumerate(op.src.dims) if a != axis):
            changes |= {"prop": "backward_data", **dict.fromkeys(_GRADIENTS)}

        places = {}
        for name in [name for name in op.FIELDS if isinstance(changes.get(name, getattr(op, name)), MemoryDesc)]:
            is_grouped = name in STATISTICS and size != 1
            places[name] = [groups if is_grouped and a == axis else chosen[a] for a in op.axes_in_src(name)]
            changes[name] = MemoryDesc(map(len, places[name]), dtypes.f64)
        return Part(op.replace(**changes), places)


def _finite(value: NDArray, error: NDArray) -> NDArray:
    """NaN and infinity must match exactly, whatever became of their bounds."""
    return numpy.where(numpy.isfinite(value), error, 0)


@register_rule
class BatchNormalizationRule(NormalizationRule):
    kind = "batch_normalization"


@register_rule
class GroupNormalizationRule(NormalizationRule):
    kind = "group_normalization"


@register_rule
class LayerNormalizationRule(NormalizationRule):
    kind = "layer_normalization"


@register_generator("batch_normalization")
def _batch(dice: Dice) -> Normalization:
    src = dice.tensor(dice.dims(least_rank=2))
    src1 = dice.tensor(src.dims) if dice.chance(0.25) else None
    return _completed(dice, BatchNormalization(src, relu=dice.chance(0.4), src1=src1))


@register_generator("group_normalization")
def _group(dice: Dice) -> Normalization:
    groups, channels = dice.choice([1, 2, 3, 8]), dice.size(24)
    batch, *sizes = dice.dims(most=20_000 // (groups * channels))[:4]
    return _completed(dice, GroupNormalization(dice.tensor([batch, groups * channels, *sizes]), groups=groups))


@register_generator("layer_normalization")
def _layer(dice: Dice) -> Normalization:
    dims = dice.dims()
    dims.append(dims.pop(dice.choice([-1, dims.index(max(dims))])))
    return _completed(dice, LayerNormalization(dice.tensor(dims), rms=dice.chance(0.35)))


def _completed(dice: Dice, op: Normalization) -> Normalization:
    """`op` in some pass, with parameters and statistics."""
    dtype = dice.choice([dtypes.f32, dice.dtype()])
    parameters = {name: dice.tensor([op.channels], dtype=dtype) for name in ("scale", "shift") if dice.chance(0.75)}
    eps, prop = dice.choice([1e-5, 1e-5, 0.25]), dice.choice(_PROPS)
    op = op.replace(**parameters, eps=eps, prop=prop, global_stats=dice.chance(0.25))
    types = {"diff_dst": None, "workspace": dtypes.boolean} | dict.fromkeys(("mean", "variance"), dtypes.f32)
    inputs = {row.name: op.tensors()[row.name] for row in op.table() if row.name in types and not row.is_output}
    return op if dice.is_plain else op.with_tensors({n: dice.tensor(d.dims, dtype=types[n]) for n, d in inputs.items()})


def _cases(describe: Callable[..., Normalization], dtype: str) -> Iterator[Problem]:
    """`describe(statistics, length, dtype, tag)` has that many statistics, each of that many elements."""
    for prop in ("forward_training", "backward"):
        for statistics, length, tag in ((BEYOND_GRID, 2, "abc"), (2, BEYOND_GRID, "abc"), (3, 33, "acb")):
            yield _with_parameters(describe(statistics, length, dtype, tag), prop)
        for statistics, length, tag in ((0, 4, "abc"), (3, 0, "abc"), (3, 1, "abc"), (3, 5, "aBc16b")):
            yield _with_parameters(describe(statistics, length, dtype, tag), prop)
    if dtype == "f32":  # the mean of the squares less the square of the mean is nowhere near these variances
        for values in ([9999, 10_000, 10_001, 10_000], [1000.1] * 64, 1000 + numpy.arange(70_000) % 7):
            op = describe(4, len(values), dtype, "abc").replace(prop="forward_training")
            yield Problem(op, inputs={"src": values})
    if dtype != "f16":
        yield from _extreme_cases(describe, dtype)


def _extreme_cases(describe: Callable[..., Normalization], dtype: str) -> Iterator[Problem]:
    """Constant rows give exactly 0, whatever their sums round to. Squares that overflow do not give 0."""
    constants = numpy.array([9876.543, 7654321, -3e38, 1e-30])[:, None]
    for length, tag in ((1369, "abc"), (1369, "acb"), (70_001, "abc")):
        op = describe(4, length, dtype, tag).replace(prop="forward_training")
        large = numpy.resize([1, -1, 2], length) * numpy.array([3e19, 5e18, 1e30, 1])[:, None]
        for values in (constants, large):
            yield Problem(op, inputs={"src": values.reshape(*op.src.dims[:2], -1)})
    if isinstance(op, LayerNormalization):
        yield Problem(LayerNormalization(op.src, rms=True), inputs={"src": large})
    overflowed: dict[str, Any] = {"src": [3e19, -3e19], "diff_dst": [1, 2], "mean": 0, "variance": numpy.inf}
    yield Problem(describe(4, 2, dtype, "abc").replace(prop="backward_data"), inputs=overflowed)


def _with_parameters(op: Normalization, prop: str) -> Problem:
    parameter = MemoryDesc((op.channels,), "f32")
    return Problem(op.replace(scale=parameter, shift=parameter, prop=prop))


def _describe(cls: type[Normalization], statistics: int, length: int, dtype: str, tag: str) -> Normalization:
    fields: dict[str, Any] = {"groups": 1} if cls is GroupNormalization else {}
    dims = (statistics, 1, length) if cls is GroupNormalization else (1, statistics, length)
    return cls(src=MemoryDesc(dims, dtype, tag), **fields)  # type: ignore[call-arg]


for _cls in (BatchNormalization, GroupNormalization, LayerNormalization):
    register_hard_cases(_cls.kind)(functools.partial(_cases, functools.partial(_describe, _cls)))


@register_rule
class ReductionRule(Rule):
    """A sample is some of the rows."""

    kind = "reduction"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        kept = [(axis, position) for position, axis in enumerate(self.op.kept_axes) if axis not in self.op.axis]
        return {axis if name == "src" else position: position for axis, position in kept}

    def datasets(self) -> list[dict[str, Data]]:
        op, length = self.op, max(self.op.sum_length, 1)
        if op.alg == "mul":  # near 1, so that the product stays in range
            spread = min(0.5, 1 / math.sqrt(length))
            factors = Data(1, 2) if self.is_plain_integer("src") and length < 8 else Data(1 - spread, 1 + spread)
            return [{"src": factors, "dst": Data(1 / 4, TYPICAL)}]

        is_signed = limits(op.src.dtype).lowest < 0 or "src" in self.attr.zero_points
        power, growth = 1.0, math.sqrt(length) if is_signed else length / 2
        if op.alg in ("max", "min", "mean"):
            growth = growth / length * 2 if op.alg == "mean" else 1
        elif op.alg != "sum":
            power, growth = (op.p, length / 2) if "power" in op.alg else (1, length ** (1 / op.p))
        size = self.fit("src", (self.capacity() / growth) ** (1 / power))
        datasets = [{"src": Data(size / 16, size), "dst": Data(size / 16, size**power * growth)}]
        if op.alg in ("sum", "mean"):  # integers add exactly, so that one dropped term shows in any sum
            datasets.append({"src": Data(1, 2, whole=True), "dst": Data(growth / 8, 2 * growth, whole=True)})
        return datasets

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        x, length = inputs["src"], op.sum_length
        result = Estimate(self.exact(op, inputs)["dst"])
        if op.alg in ("max", "min"):
            return {"dst": self.math.blurred(result, 4) if x.error.any() else result}
        if op.alg == "mul":
            return {"dst": self.math.blurred(result, length * (4 if x.error.any() else 1))}
        if op.alg in ("sum", "mean"):
            terms, divisor = abs(x.value).sum(op.axis, keepdims=op.keepdims), length if op.alg == "mean" else 1
            if x.error.any() or not is_whole(x.value) or terms.max(initial=0) > 2 ** limits(self.math.real).digits:
                result = Estimate(result.value, self.math.summation(length, terms / divisor, result.value))
            return {"dst": self.math.blurred(result, 4) if op.alg == "mean" else result}
        roundings = 3 * math.sqrt(length) + 16 + 8 * op.p + 2 * magnitude(numpy.log(result.value))
        return {"dst": self.math.blurred(result, roundings)}


@register_generator("reduction")
def _reduction(dice: Dice) -> Reduction:
    dims = dice.dims()
    axes = dice.sample(range(len(dims)), dice.choice([1, dice.randint(0, len(dims))]))
    constants: dict[str, Any] = {"p": dice.choice([1, 2, 2, 2.5]), "eps": dice.choice([0, 0.5])}
    return Reduction(dice.tensor(dims), dice.choice(ALGORITHMS), axes, keepdims=dice.chance(0.5), **constants)


@register_hard_cases("reduction")
def _reduction_cases(dtype: str) -> Iterator[Problem]:
    for dims in ((2, 33), (2, 64), (2, 65), (2, 129), (2, 0), (BEYOND_GRID, 2)):
        yield Problem(Reduction(MemoryDesc(dims, dtype), "sum", 1))
    for alg, sign in (("max", -1), ("min", 1)):
        rows = sign * numpy.array([[numpy.nan, 1], [1, numpy.nan], [3, 4], [numpy.inf, numpy.inf]])
        yield Problem(Reduction(MemoryDesc(rows.shape, dtype), alg, 1), inputs={"src": rows})
    for p in (2, 8) if dtype != "f16" else ():  # the powers overflow or vanish, but the norms do not
        rows = numpy.resize([3, -4, 0], 70_001) * numpy.array([1e19, 1e-25, 1e30, 0])[:, None]
        yield Problem(Reduction(MemoryDesc(rows.shape, dtype), "norm_lp_sum", 1, p=p), inputs={"src": rows})
    for alg in ("sum", "mul", "max", "min") if dtype == "f32" else ():  # exact, and saturating only at the end
        rows = numpy.array([[2**53 + 1, 1, 1, 1], [2**62, 2**62, -(2**62), 1], [-(2**63)] * 4, [2**63 - 1] * 4])
        yield Problem(Reduction(MemoryDesc(rows.shape, "s64"), alg, 1), inputs={"src": rows})
    if dtype == "f32":
        yield Problem(Reduction(MemoryDesc((300,), "u8"), "sum"), inputs={"src": 200})
