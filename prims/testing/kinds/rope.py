"""Rotary position embeddings: the rule, random problems and hard cases."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from prims.kinds.indexing.rope import Rope
from prims.kinds.indexing.rope_qkv import PARTS, RopeQkv
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc, dtypes
from prims.testing.estimate import Estimate, magnitude
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import register_hard_cases
from prims.testing.kinds.indexing import MovingRule
from prims.testing.oracle import reference
from prims.testing.rule import Data, Rule, register_rule


@register_rule
class RopeRule(MovingRule):
    """A part has some of the tokens and heads."""

    kind = "rope"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        rank, tokens = self.descs[name].ndim, self.op.src.ndim - 2
        if name == "positions":
            return {axis: axis + tokens - rank for axis in range(rank)}
        if name in ("cos", "sin"):
            return {} if self.op.positions else {axis: axis + tokens + 1 - rank for axis in range(rank - 1)}
        return {axis: axis for axis in range(rank - 1)}

    def data_up_to(self, limit: float) -> dict[str, Data]:
        return super().data_up_to(limit / 2) | dict.fromkeys(("cos", "sin"), Data(1 / 64, 1))

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        name, values = self.inputs[0], {name: x.value for name, x in inputs.items()}
        cos, sin = magnitude(values["cos"]), magnitude(values["sin"])
        blur = {name: inputs[name].error + 4 * self.math.unit * magnitude(values[name])}
        terms = [reference(op, values | blur | {"cos": a, "sin": b}) for a, b in ((cos, 0 * sin), (0 * cos, sin))]
        error = sum(abs(term[op.result]) for term in terms)
        return {op.result: self.math.blurred(Estimate(self.exact(op, inputs)[op.result], numpy.asarray(error)), 2)}


@register_generator("rope")
def _rope(dice: Dice) -> Operation:
    size, tokens = max(2, dice.size(136)), dice.dims(most=40)[:2]
    width = dice.choice([size // 2, size // 2, size // 4, size if size % 2 == 0 else 1])
    dims, own = [*tokens, dice.choice([1, 3, 4]), size], dice.broadcast(tokens)
    src = MemoryDesc(dims, dice.dtype()) if dice.is_plain else dice.tensor(dims)
    positions = dice.tensor(own, dtype=dice.choice([dtypes.s32, dtypes.s64])) if dice.chance(0.6) else None
    dtype = dice.choice([dtypes.f32, src.dtype if src.dtype.is_float else dtypes.f16])
    cos, sin = (dice.tensor([*([50] if positions else own), max(width, 1)], dtype=dtype) for _ in range(2))
    op = Rope(src, cos, sin, positions=positions, interleaved=dice.chance(0.4))
    return op if dice.chance(0.65) else op.replace(prop="backward_data", diff_dst=dice.tensor(dims))


@register_rule
class RopeQkvRule(Rule):
    kind = "rope_qkv"

    def datasets(self) -> list[dict[str, Data]]:
        return [super().datasets()[0] | dict.fromkeys(("cos", "sin"), Data(1 / 64, 1))]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        """A slot that is not written keeps its value, as in the reference."""
        largest = {name: magnitude(x.value).max(initial=0) for name, x in inputs.items()}
        unit = 4 * self.math.unit * (largest["cos"] + largest["sin"])
        outputs = self.exact(op, inputs)
        return {name: Estimate(x, numpy.asarray(unit * largest[PARTS[name]])) for name, x in outputs.items()}


@register_generator("rope_qkv")
def _rope_qkv(dice: Dice) -> Operation:
    tokens, size = dice.dims(most=80)[:2], dice.choice([6, 16, 64, 128])
    dtype, index = dice.choice([dtypes.f32, dtypes.f16, dtypes.bf16]), dice.choice([dtypes.s32, dtypes.s64])
    table = dice.tensor([50, dice.choice([size // 2, size // 4, size])], dtype=dtypes.f32)
    descs: dict[str, Any] = {"positions": dice.tensor(tokens, dtype=index), "slots": dice.tensor(tokens, dtype=index)}
    for output in ["key_cache", *dice.sample(["dst_queries", "dst_keys", "value_cache"], dice.randint(0, 3))]:
        heads = 5 if output == "dst_queries" else 4
        descs[PARTS[output]] = dice.tensor([*tokens, heads, size], dtype=dtype)
        descs[output] = MemoryDesc([*([40] if output.endswith("cache") else tokens), heads, size], dtype)
    return RopeQkv(cos=table, sin=table, interleaved=dice.chance(0.4), **descs)


@register_hard_cases("rope")
def _rope_cases(dtype: str) -> Iterator[Problem]:
    for dims, width in (
        ((0, 2, 8), 4),
        ((3, 2, 8), 0),
        ((BEYOND_GRID, 1, 2), 1),
        ((2, 3, 40), 8),
        ((130, 127, 64), 64),
    ):
        table = MemoryDesc((dims[0], width), "f32")
        for prop in ("forward_inference", "backward_data"):
            yield Problem(Rope(MemoryDesc(dims, dtype), table, table, interleaved=width == 64, prop=prop))
