"""Grouped matmul and the mixture of experts, which the checker judges as the matmuls and gated MLPs that they hold."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from prims.kinds import post_ops
from prims.kinds.attr import Attr, Quantization, Scale
from prims.kinds.gemm.gated_mlp import ACTIVATIONS
from prims.kinds.gemm.grouped_matmul import GroupedMatmul
from prims.kinds.gemm.matmul import Matmul
from prims.kinds.gemm.moe import Moe
from prims.memory import MemoryDesc, dtypes
from prims.memory.rounding import limits
from prims.testing.estimate import Estimate, magnitude
from prims.testing.expected import Expectations, Expected
from prims.testing.generators import Dice, Problem, register_generator
from prims.testing.hard_cases import IGNORE_OLD, register_hard_cases
from prims.testing.kinds.gated_mlp import GatedMlpRule
from prims.testing.kinds.matmul import MatmulRule
from prims.testing.kinds.products import ProductRule
from prims.testing.oracle import wide
from prims.testing.rule import Data, register_rule
from prims.testing.sampling import Indices, Part, Picks, Tensor, everything, gather, scattered

_SAMPLES = {2: (192, 48), 3: (6, 48, 48)}  # of a grouped matmul's dst, by its rank
_SAMPLED_WEIGHTS = 2**26  # that the sampled tokens of a mixture read between them


@register_rule
class GroupedMatmulRule(ProductRule):
    """A sample is some rows by some columns, and where the groups divide K, some of them."""

    kind = "grouped_matmul"
    op: GroupedMatmul

    def samples(self, rng: numpy.random.Generator) -> list[Picks]:
        dims = self.op.dst.dims
        return [[scattered(size, count, rng) for size, count in zip(dims, _SAMPLES[len(dims)], strict=True)]]

    def in_pieces(self, inputs: Mapping[str, Tensor], picks: Picks) -> list[Expected]:
        """What no group has is 0."""
        op, (*_, rows, columns) = self.op, picks
        bounds = [0, *op.checked_ends(numpy.asarray(inputs["offsets"]))]
        if "dst" in inputs:
            inputs = {**inputs, "dst": numpy.broadcast_to(numpy.asarray(inputs["dst"]), op.epilogue_dims)}
        value, error, low, high = whole = numpy.zeros((4, *map(len, picks)))
        for group, (begin, end) in enumerate(itertools.pairwise(bounds)):
            own = slice(*numpy.searchsorted(picks[0], [group, group + 1] if op.groups_k else [begin, end]))
            if own.start < own.stop:
                rule = _GroupRule(op, self.attr, range(begin, end) if op.groups_k else range(op.sum_length))
                (part,) = Expectations(rule, inputs).at(
                    [range(group, group + 1), rows if op.groups_k else rows[own], columns]
                )
                for into, values in zip(whole, (*part.estimate, part.low, part.high), strict=True):
                    into[own] = values
        return [Expected("dst", picks, Estimate(value, error), low, high)]


class _GroupRule(ProductRule):
    """For one group, whose picks are in the operation's `epilogue_dims`, and whose sums run over `k`."""

    def __init__(self, op: GroupedMatmul, attr: Attr, k: range) -> None:
        super().__init__(op, op.by_group(attr))
        self.descs, self._k = {**self.descs, "dst": MemoryDesc(op.epilogue_dims, op.dst.dtype)}, k

    @property
    def length(self) -> int:
        return len(self._k)

    def part(self, picks: Picks) -> Part:
        group, rows, columns = picks
        chosen = {"src": [rows, self._k], "weights": [group, self._k, columns][-self.op.weights.ndim :]}
        return Part(Matmul(*[wide(tuple(map(len, each))) for each in chosen.values()]), chosen | {"dst": picks})


@register_rule
class MoeRule(GatedMlpRule):
    """A sample is some columns of one token, and reads only that token's experts."""

    kind = "moe"
    op: Moe
    _experts: Indices | None = None  # those that the part at hand has

    def datasets(self) -> list[dict[str, Data]]:
        size = 1 / math.sqrt(max(self.op.top_k, 1))
        return [dataset | {"expert_weights": Data(size / 4, size)} for dataset in super().datasets()]

    def capacity(self) -> float:
        return min(super().capacity(), limits(self.op.intermediate_dtype).highest / 4)

    def samples(self, rng: numpy.random.Generator) -> list[Picks]:
        (*dims, channels), (tokens, _, hidden) = self.op.dst.dims, self.op.sizes
        count = min(16, max(2, _SAMPLED_WEIGHTS // max(1, 2 * self.op.top_k * channels * hidden)))
        chosen = zip(*numpy.unravel_index(numpy.asarray(scattered(tokens, count, rng, "high")), dims), strict=True)
        return [[*[range(i, i + 1) for i in token], scattered(channels, 256, rng)] for token in chosen]

    def in_pieces(self, inputs: Mapping[str, Tensor], picks: Picks) -> list[Expected] | None:
        if self._experts is not None:
            return None
        rule = copy.copy(self)
        rule._experts = numpy.unique(gather(inputs["expert_ids"], [*picks[:-1], range(self.op.top_k)])).astype(int)
        return Expectations(rule, inputs).at(picks)

    def part(self, picks: Picks) -> Part:
        assert self._experts is not None
        chosen = dict(super().part(picks).picks)
        chosen |= {name: [self._experts, *chosen[name][1:]] for name in self.op.factors[1:]}
        chosen |= dict.fromkeys(("expert_ids", "expert_weights"), (*picks[:-1], *everything([self.op.top_k])))
        return Part(self.op, chosen)

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        assert self._experts is not None
        src, gate, up, down, ids, shares = (inputs[name].value for name in self.inputs)
        value, error = numpy.zeros((2, *ids.shape, down.shape[-1]))
        for position, expert in enumerate(self._experts):
            chosen = numpy.nonzero(ids == expert)
            value[chosen], error[chosen] = self.block(src[chosen[:-1]], gate[position], up[position], down[position])
        stored = limits(op.intermediate_dtype)
        error += stored.roundoff * (magnitude(value) + error) + stored.least
        terms, error = shares[..., None] * value, (magnitude(shares)[..., None] * error).sum(axis=-2)
        total = terms.sum(axis=-2)
        return {"dst": Estimate(total, error + self.math.summation(op.top_k, magnitude(terms).sum(axis=-2), total))}

    def matmul_rule(self, name: str) -> MatmulRule:
        """Of an expert's scales and zero points, only how they vary along K counts."""
        desc, whole = self.descs[name], self.matmul_attr(name)

        def along_k(form: Quantization) -> Quantization:
            size = form.varying_axes(name, desc).get(1)
            return form.replace(axes=[0] if size else [], groups=[size] if size else [])

        forms = {
            field: {key: along_k(form) if key == "weights" else form for key, form in getattr(whole, field).items()}
            for field in ("scales", "zero_points")
        }
        return MatmulRule(self.matmul(name, MemoryDesc(desc.dims[1:], desc.dtype)), whole.replace(**forms))


def _index_tensor(dice: Dice, dims: list[int]) -> MemoryDesc:
    """Indices that depend on each other cannot share an element."""
    return dice.tensor(dims, True, dice.choice([dtypes.s32, dtypes.s32, dtypes.s64]))


def _matrices(dice: Dice, dims: list[int]) -> MemoryDesc:
    orders = ("ab", "ba") if len(dims) == 2 else ("abc", "acb", "acb", "any")
    return MemoryDesc(dims, dice.dtype(), dice.choice(orders)) if dice.is_plain else dice.tensor(dims)


@register_generator("grouped_matmul")
def _grouped_matmul(dice: Dice) -> GroupedMatmul:
    groups, total, n = dice.choice([1, 2, 3, 5, 9, 70]), dice.choice([1, 7, 40, 133, 300]), dice.size(136)
    k = dice.size(max(8, min(264, 2**21 // (max(total, 16 * groups) * n))))
    offsets, bias = _index_tensor(dice, [groups]), dice.tensor(dice.broadcast([groups, n]))
    if dice.chance(0.35):
        src, weights = _matrices(dice, [k, total]), _matrices(dice, [total, n])
    else:
        src = MemoryDesc((total, k), dice.dtype()) if dice.is_plain else dice.tensor([total, k])
        weights = _matrices(dice, [groups, k, n])
    return GroupedMatmul(src, weights, offsets, bias if dice.chance(0.4) else None)


@register_generator("moe")
def _moe(dice: Dice) -> Moe:
    tokens = [*[dice.randint(1, 3) for _ in range(dice.choice([0, 0, 1]))], dice.choice([1, 3, 8, 21, 40])]
    experts, top_k, channels, hidden = dice.choice([1, 3, 8, 35]), dice.randint(1, 3), dice.size(72), dice.size(72)
    src = MemoryDesc([*tokens, channels], dice.dtype()) if dice.is_plain else dice.tensor([*tokens, channels])
    gate, down = _matrices(dice, [experts, channels, hidden]), _matrices(dice, [experts, hidden, channels])
    up = gate if dice.is_plain else _matrices(dice, [experts, channels, hidden])
    shares = dice.tensor([*tokens, top_k], dtype=dice.choice([dtypes.f32, dtypes.bf16]))
    return Moe(src, gate, up, down, _index_tensor(dice, [*tokens, top_k]), shares, activation=dice.choice(ACTIVATIONS))


@register_hard_cases("grouped_matmul")
def _grouped_matmul_cases(dtype: str) -> Iterator[Problem]:
    def rows(total: int, groups: int, k: int = 24) -> GroupedMatmul:
        weights, offsets = MemoryDesc((groups, k, 16), dtype, "acb"), MemoryDesc((groups,), "s32")
        return GroupedMatmul(MemoryDesc((total, k), dtype), weights, offsets, MemoryDesc((groups, 16), dtype))

    yield from (Problem(rows(*sizes), IGNORE_OLD) for sizes in ((0, 3), (5, 0), (5, 3, 0), (3, 130)))
    by_group = Attr([post_ops.Binary("mul", MemoryDesc((4, 1, 1), "f32"))], {"weights": Scale((0, 2))})
    yield Problem(rows(21, 4), by_group)

    # A group must not see its neighbour's NaN, nor one that lies after the last group.
    values = numpy.ones((70, 16))
    values[3:5] = values[69] = numpy.nan
    inputs: dict[str, Any] = {"src": values.T, "weights": values, "offsets": [3, 3, 5, 69]}
    op = GroupedMatmul(MemoryDesc((16, 70), dtype, "ba"), MemoryDesc((70, 16), dtype), MemoryDesc((4,), "s64"))
    yield Problem(op, inputs=inputs)
    yield Problem(rows(70, 4, 16), inputs=inputs | {"src": values, "weights": 1, "bias": 2})


@register_hard_cases("moe")
def _moe_cases(dtype: str) -> Iterator[Problem]:
    for tokens, experts, top_k, hidden in ((0, 2, 1, 8), (3, 2, 0, 8), (3, 2, 2, 0), (1, 130, 4, 8), (700, 2, 2, 8)):
        gate, down = MemoryDesc((experts, 16, hidden), dtype), MemoryDesc((experts, hidden, 16), dtype)
        routing = MemoryDesc((tokens, top_k), "s64"), MemoryDesc((tokens, top_k), "f32")
        yield Problem(Moe(MemoryDesc((tokens, 16), dtype), gate, gate, down, *routing), IGNORE_OLD)
