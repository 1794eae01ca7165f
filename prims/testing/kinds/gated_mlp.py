"""The gated MLP. Its rule is matmul's bound for each of the three GEMMs, carried from one to the next."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds.attr import Attr
from prims.kinds.gemm.gated_mlp import ACTIVATIONS, GatedBlock, GatedMlp
from prims.kinds.gemm.matmul import Matmul
from prims.memory import MemoryDesc
from prims.memory.rounding import limits, nearest
from prims.testing.estimate import Arithmetic, Estimate, magnitude
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import IGNORE_OLD, register_hard_cases
from prims.testing.kinds.matmul import MatmulRule
from prims.testing.rule import TYPICAL, Data, Rule, register_rule
from prims.testing.sampling import Part, Picks, everything, scattered

_ROWS, _COLUMNS = 32, 512  # of a sample. It needs all of the gate and up weights, whose reading is most of its cost
_DEVIATIONS = 6  # a sum of independent errors exceeds this many times their root sum of squares once in 3e7


@register_rule
class GatedMlpRule(Rule):
    """A sample is some rows by some columns."""

    kind = "gated_mlp"
    op: GatedBlock

    def datasets(self) -> list[dict[str, Data]]:
        """The gate's sums span the bend of the activation."""

        def growth(name: str) -> float:
            can_cancel = limits(self.descs[name].dtype).lowest < 0 or name in self.attr.zero_points
            return max(self.descs[name].dims[-2], 1) ** (0.5 if can_cancel else 1)

        sizes = {"src": self.fit("src", math.sqrt(TYPICAL / growth("weights_gate")))}
        gated = 1 / 4  # the product of two sums is typically this far below the product of their sizes
        for name in ("weights_gate", "weights_up"):
            sizes[name] = self.fit(name, TYPICAL / growth(name) / sizes["src"])
            gated *= sizes["src"] * sizes[name] * growth(name)
        reach = gated * growth("weights_down")
        sizes["weights_down"] = self.fit("weights_down", self.capacity() / reach, TYPICAL / reach)
        sizes["dst"] = reach * sizes["weights_down"]
        return [{name: Data(size / 4, size) for name, size in sizes.items()}]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        value, error = self.block(*[_matrix(inputs[name].value) for name in self.inputs])
        dims = (*inputs["src"].value.shape[:-1], value.shape[1])
        return {"dst": Estimate(value.reshape(dims), error.reshape(dims))}

    def block(self, src: NDArray, gate: NDArray, up: NDArray, down: NDArray) -> Estimate:
        """The result for these four matrices."""
        gated = self._gated(self._product("weights_gate", src, gate), self._product("weights_up", src, up))
        value, error = self._product("weights_down", gated.value, down)

        # The intermediate's errors add as a random walk, or where its values repeat, as the terms themselves do.
        finite, sizes = magnitude(gated.error), magnitude(down)
        walk = _DEVIATIONS * numpy.sqrt(finite**2 @ sizes**2) + magnitude((finite * numpy.sign(gated.value)) @ down)
        error = error + numpy.minimum(walk, finite @ sizes)
        error[~numpy.isfinite(gated.error).all(axis=1)] = numpy.inf
        return Estimate(value, error)

    def matmul(self, name: str, weights: MemoryDesc) -> Matmul:
        """The product that takes the argument `name`."""
        return Matmul(
            self.op.intermediate if name == "weights_down" else self.op.src, weights, dst_dtype=self.op.gate_dtype
        )

    def matmul_attr(self, name: str) -> Attr:
        return self.attr.for_arguments({"weights": name} | ({} if name == "weights_down" else {"src": "src"}))

    def matmul_rule(self, name: str) -> MatmulRule:
        return MatmulRule(self.matmul(name, self.descs[name]), self.matmul_attr(name))

    def _product(self, name: str, rows: NDArray, weights: NDArray) -> Estimate:
        """rows @ weights. The product of their norms bounds the terms' magnitudes without a copy of the weights."""
        rule = self.matmul_rule(name)
        squares = numpy.outer(numpy.einsum("mk,mk->m", rows, rows), numpy.einsum("kn,kn->n", weights, weights))
        total = rows @ weights
        moved = magnitude(rows @ rule.rounding("weights", weights)) if rule.may_round("weights") else 0
        return Estimate(total, moved + rule.sum_error(magnitude(numpy.sqrt(squares)), magnitude(total)))

    def _gated(self, gate: Estimate, up: Estimate) -> Estimate:
        """Once it is rounded it is exact, unless its bounds round to different values."""
        math, activation = Arithmetic(self.op.gate_dtype), self.op.gate
        value, error = math.binary("mul", math.eltwise(activation.alg, gate, activation.alpha, activation.beta), up)
        low, value, high = (nearest(x, self.op.intermediate_dtype) for x in (value - error, value, value + error))
        return Estimate(
            value, numpy.where((low == high) | numpy.isnan(value), 0, numpy.maximum(high - value, value - low))
        )

    def samples(self, rng: numpy.random.Generator) -> list[Picks]:
        *dims, channels = self.op.dst.dims
        counts = list(dims)
        while math.prod(counts) > _ROWS:
            counts[counts.index(max(counts))] = math.ceil(max(counts) / 2)
        rows = [scattered(size, count, rng, "high") for size, count in zip(dims, counts, strict=True)]
        return [[*rows, scattered(channels, _COLUMNS, rng)]]

    def part(self, picks: Picks) -> Part:
        """No descriptor has fewer columns in dst than in src, so `estimate` takes the sizes from its inputs."""
        chosen = {name: everything(desc.dims) for name, desc in self.descs.items()}
        chosen["src"] = [*picks[:-1], chosen["src"][-1]]
        chosen["weights_down"] = [*chosen["weights_down"][:-1], picks[-1]]
        return Part(self.op, chosen | {"dst": picks})


def _matrix(values: NDArray) -> NDArray:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


@register_generator("gated_mlp")
def _gated_mlp(dice: Dice) -> GatedMlp:
    batch = [dice.randint(1, 3) for _ in range(dice.choice([0, 0, 1]))]
    rows, channels, hidden = dice.size(40), dice.size(72), dice.size(136)
    layout, leading = dice.choice(["ab", "ba", "ba", "any"]), [1] * len(batch) * dice.chance(0.3)

    def weights(*dims: int) -> MemoryDesc:
        return MemoryDesc(dims, dice.dtype(), layout) if dice.is_plain else dice.tensor([*leading, *dims])

    dims = [*batch, rows, channels]
    src = MemoryDesc(dims, dice.dtype()) if dice.is_plain else dice.tensor(dims)
    gate, up, down = weights(channels, hidden), weights(channels, hidden), weights(hidden, channels)
    return GatedMlp(src, gate, up, down, activation=dice.choice(ACTIVATIONS))


@register_hard_cases("gated_mlp")
def _gated_mlp_cases(dtype: str) -> Iterator[Problem]:
    for rows, hidden in ((BEYOND_GRID, 1), (3, 0), (3, 133)):
        gate, down = MemoryDesc((2, hidden), dtype), MemoryDesc((hidden, 2), dtype)
        yield Problem(GatedMlp(MemoryDesc((rows, 2), dtype), gate, gate, down), IGNORE_OLD)
