"""The projection that a fusion makes: matmul's bound for each product, carried through the gate."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from prims.kinds.attr import Attr, Scale, ZeroPoint
from prims.kinds.gemm.gated_mlp import ACTIVATIONS
from prims.kinds.gemm.matmul import Matmul
from prims.kinds.gemm.projection import Projection
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc
from prims.memory.rounding import nearest
from prims.testing.estimate import Estimate, magnitude
from prims.testing.generators import Dice, Problem, register_generator
from prims.testing.hard_cases import register_hard_cases
from prims.testing.kinds.matmul import MatmulRule
from prims.testing.rule import Data, register_rule


@register_rule
class ProjectionRule(MatmulRule):
    kind = "projection"

    def datasets(self) -> list[dict[str, Data]]:
        data = MatmulRule(Matmul(self.op.src, self.op.weights, dst=self.op.dst), self.attr).datasets()[0]
        return [data | {"weights_gate": data["weights"], "upcoming": data["weights"], "norm_scale": data["src"]}]

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Any:
        return self.op.replace(**{**descs, "bias": None, "dst_dtype": None})

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        x, unsure = inputs["src"].value, 0 * inputs["src"].value
        if op.eps is not None:
            x = x / numpy.sqrt((x * x).mean(-1, keepdims=True) + op.eps)
            x = x * inputs["norm_scale"].value if op.norm_scale else x
            # An element within the norm's own error of a tie may round either way.
            blur = (16 + math.sqrt(self.length)) * self.math.unit
            low, x, high = (nearest(x * (1 + sign * blur), self.descs["src"].dtype) for sign in (-1, 0, 1))
            unsure = magnitude(high - low)

        def product(name: str) -> Estimate:
            total, sizes = x @ inputs[name].value, magnitude(inputs[name].value)
            return Estimate(total, self.sum_error(magnitude(x) @ sizes, magnitude(total)) + unsure @ sizes)

        if not op.weights_gate:
            return {"dst": product("weights")}
        gate = op.gate
        gain = self.math.eltwise(gate.alg, product("weights_gate"), gate.alpha, gate.beta)
        return {"dst": self.math.binary("mul", gain, product("weights"))}


@register_generator("projection")
def _projection(dice: Dice) -> Operation:
    k, columns = dice.choice([64, 136, 1088, 2176]), dice.size(300)
    src = dice.tensor([*dice.choice([(1,), (3,), (2, 4)]), k])
    weights = MemoryDesc((k, columns), src.dtype, "ba") if dice.is_plain else dice.tensor((k, columns))
    op = Projection(src, weights, dice.tensor([columns]) if dice.chance(0.3) else None, is_settled=dice.chance(0.5))
    if dice.chance(0.5):
        op = op.replace(weights_gate=weights, activation=dice.choice(ACTIVATIONS))
    if src.dtype.is_float and dice.chance(0.6):
        op = op.replace(eps=1e-5, norm_scale=dice.tensor([k]) if dice.chance(0.8) else None)
    return op


@register_hard_cases("projection")
def _projection_cases(dtype: str) -> Iterator[Problem]:
    src, weights = MemoryDesc((3, 64), dtype), MemoryDesc((64, 5), dtype, "ba")
    rows = numpy.array([[1e4 if dtype == "f16" else 1e30], [0], [numpy.inf]]) * numpy.sin(numpy.arange(64) + 1)
    yield Problem(Projection(src, weights, eps=1e-5), inputs={"src": rows, "weights": 0.5})
    forms = ("s4", 128, 1, 2200), ("u4", 256, 5, 32), ("u8", 64, 2, 48), ("u4", 32, 1, 16), ("f8_e4m3", 4352, 4, 24)
    for narrow, group, count, columns in (*forms, ("f4_e2m1", 32, 3, 48)) if dtype != "f32" else ():
        for tag in ("ba", "Ba16b" if "8" in narrow else "Ba32b"):
            weights, form = MemoryDesc((4352, columns), narrow, tag), ((0, 1), (group, 1))
            op = Projection(MemoryDesc((count, 4352), dtype), weights)
            scale, zero = Scale(*form, dtype), ZeroPoint(*form, "u4" if group == 256 else "u8")
            for each in (op, op.replace(weights_gate=weights, eps=0))[: 1 + (columns < 100)]:
                zero_points = dict.fromkeys(each.matrices if narrow.startswith("u") else (), zero)
                yield Problem(each, Attr(scales=dict.fromkeys(each.matrices, scale), zero_points=zero_points))
    # 4-bit weights meet tokens that are scaled to the top of their type's range, whatever their own size.
    rows = numpy.array([[1e4 if dtype == "f16" else 1e30], [1e-4 if dtype == "f16" else 1e-20]]) * (
        numpy.arange(256) % 5
    )
    op = Projection(MemoryDesc((2, 256), dtype), MemoryDesc((256, 16), "s4", "ba"), dst_dtype="f32")
    yield Problem(op, inputs={"src": rows, "weights": numpy.arange(16) - 8})
