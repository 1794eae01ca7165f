"""Graphs: their rule. The tolerance is from stochastic arithmetic, since a worst-case bound grows with each product.

The nodes run in f64, once as they are and several times with noise of the size that each node's own rule allows. How
far the outputs then stray is how far a correct run's may.
"""

from collections.abc import Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.graph import Graph, Node, evaluate, graph_of
from prims.kinds.attr import Attr
from prims.kinds.composite import Composite, Stage
from prims.kinds.elementwise.eltwise import Eltwise
from prims.kinds.gemm.matmul import Matmul
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc, dtypes
from prims.memory.rounding import limits, nearest
from prims.testing.estimate import Estimate, magnitude
from prims.testing.expected import Expectations
from prims.testing.generators import Dice, register_generator
from prims.testing.rule import TYPICAL, Data, Rule, register_rule, rule_for
from prims.testing.sampling import everything

_PAIRS = 4  # of runs with opposite noise: where two values nearly tie in a comparison, one run of a pair flips it
_NOISE = (1, 2)  # the range of its magnitude, in error bounds
_MARGIN = 3


@register_rule
class GraphRule(Rule):
    kind = "graph"
    op: Graph

    def datasets(self) -> list[dict[str, Data]]:
        return [{name: self._data(name) for name in self.descs}]

    def cost(self, op: Any) -> float:
        return 0  # no part of a graph stands alone

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Operation:
        return self.op

    def estimate(self, op: Graph, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        given = {value: inputs[name].value for name, value in op.inputs.items()}

        def outputs(seed: int, sign: int) -> dict[str, NDArray]:
            rng = numpy.random.default_rng(seed)
            values = evaluate(op.nodes, given, lambda node, operands: self._run(node, operands, rng, sign))
            return {name: numpy.asarray(values[value], numpy.float64) for name, value in op.outputs.items()}

        exact = outputs(0, 0)
        errors = {name: numpy.zeros(value.shape) for name, value in exact.items()}
        for noisy in (outputs(seed, sign) for seed in range(_PAIRS) for sign in (1, -1)):
            for name, value in noisy.items():
                is_same = (value == exact[name]) | (numpy.isnan(value) & numpy.isnan(exact[name]))
                errors[name] = numpy.maximum(errors[name], numpy.where(is_same, 0, abs(value - exact[name])))
        return {name: Estimate(exact[name], _MARGIN * _smoothed(errors[name], exact[name])) for name in exact}

    def _run(self, node: Node, inputs: Mapping[str, NDArray], rng: Any, sign: int) -> dict[str, NDArray]:
        assert isinstance(node.op, Operation)
        modes = {name: getattr(self.attr, name) for name in ("fpmath", "accumulation")}
        attr = node.attr.replace(**{name: mode for name, mode in modes.items() if getattr(node.attr, name) == "strict"})
        found = {}
        for expected in Expectations(rule_for(node.op, attr), inputs).at(everything(node.result.dims)):
            (value, error), dtype = expected.estimate, node.outputs[expected.name].dtype
            stored, is_wide = nearest(value, dtype), dtype.is_float and dtype.bits >= 16
            if is_wide:  # its rounding may be skipped, also where that would overflow
                rounding = numpy.maximum(limits(dtype).roundoff * magnitude(value), limits(dtype).least)
                error = error + numpy.where((stored == value) & (error == 0), 0, rounding)
            noise = sign * rng.choice([-1, 1], value.shape) * rng.uniform(*_NOISE, value.shape)
            noisy = value + numpy.where(noise == 0, 0, noise * error)
            overflows = numpy.isinf(stored) & (sign > 0)
            found[expected.name] = numpy.where(overflows, stored, noisy) if is_wide else nearest(noisy, dtype)
        return found

    def _data(self, name: str) -> Data:
        """What its first reader's own rule asks for, at the size that keeps a deep graph in range."""
        node, role = self.op.reader(name) or (None, "")
        data = Data(TYPICAL / 64, TYPICAL / 2)
        if node is not None and isinstance(node.op, Operation):
            own = rule_for(node.op, node.attr).datasets()[0].get(role, data)
            if not self.descs[name].dtype.is_float or role == "mask":
                return own
            data = data._replace(sign=1 if role.endswith("_scale") else own.sign)
        size = self.op.typical_size(name)
        return data._replace(low=data.low * size, high=data.high * size)


@register_rule
class CompositeRule(GraphRule):
    kind = "composite"

    def __init__(self, op: Composite, attr: Attr) -> None:
        super().__init__(graph_of(op), attr)


@register_generator("composite")
def _composite(dice: Dice) -> Composite:
    """Independent activations, or a product with an activation of its result."""
    dtype, alg = dice.choice([dtypes.f32, dtypes.f16, dtypes.bf16]), dice.choice(["relu", "swish", "gelu_erf"])
    if dice.chance(0.5):
        sources = [dice.tensor(dice.dims(), dtype=dtype) for _ in range(dice.randint(2, 4))]
        return Composite([Stage(Eltwise(source, alg)) for source in sources])
    m, k, n = (dice.size(300) for _ in "mkn")
    product = Matmul(dice.tensor((m, k), dtype=dtype), dice.tensor((k, n), dtype=dtype), dst=MemoryDesc((m, n), dtype))
    stages = [Stage(product), Stage(Eltwise(product.dst, alg), links={"src": "dst_0"})]
    return Composite(stages, ["dst_0"] * dice.chance(0.3))


def _smoothed(errors: NDArray, values: NDArray) -> NDArray:
    """So few runs may all come near the exact value by chance. An element that moved gets at least the usual error."""
    moved = (errors > 0) & numpy.isfinite(errors) & (magnitude(values) > 0)
    if not moved.any():
        return errors
    relative = numpy.median(errors[moved] / abs(values[moved]))
    usual = numpy.maximum(numpy.median(errors[moved]), relative * magnitude(values))
    return numpy.where(errors == 0, 0, numpy.maximum(errors, usual))
