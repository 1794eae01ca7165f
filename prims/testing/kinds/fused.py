"""Fused expressions: the rule, which carries error bounds through the steps, and random problems."""

from collections.abc import Mapping
from typing import Any

import numpy

from prims.kinds.elementwise.eltwise import Eltwise
from prims.kinds.elementwise.expression import BACKWARD, Step
from prims.kinds.elementwise.fused import Fused
from prims.kinds.operation import Operation, real_dtype_for
from prims.memory import MemoryDesc, dtypes
from prims.memory.rounding import nearest
from prims.testing.estimate import Arithmetic, Estimate, is_whole, magnitude, propagate
from prims.testing.generators import Dice, register_generator
from prims.testing.kinds.pointwise import EltwiseRule, PointwiseRule
from prims.testing.oracle import wide
from prims.testing.rule import TYPICAL, Data, register_rule


@register_rule
class FusedRule(PointwiseRule):
    kind = "fused"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        """A part has whole rows, and all of an axis along which dst0 has one element."""
        return {axis: at for axis, at in super().carried_axes(name).items() if at not in self.op.axes}

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Operation:
        op, tensors = self.op, list(descs.values())
        dims = [op.dims[axis] if axis in op.axes else size for axis, size in enumerate(descs["dst0"].dims)]
        return op.replace(srcs=tensors[: len(op.srcs)], dsts=tensors[len(op.srcs) :], space=dims)

    def cost(self, op: Any) -> float:
        return op.operation_count() / 2**21

    def datasets(self) -> list[dict[str, Data]]:
        return [self.data_up_to(TYPICAL)]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        values, unrounded = [inputs[name] for name in self.inputs], {}
        for value, step in op.numbered.items():
            x = unrounded[value] = _estimate(op, step, [values[operand] for operand in step.operands])
            values.append(propagate(lambda each: nearest(each, step.dtype), x) if value in op.rounded else x)  # noqa: B023
        results = {}
        for index, value in enumerate(op.results):
            x = unrounded[value] if self.op.dsts[index].dtype == op.numbered[value].dtype else values[value]
            results[f"dst{index}"] = Estimate(*(numpy.broadcast_to(each, op.dsts[index].dims) for each in x))
        return results


def _estimate(op: Fused, step: Step, x: list[Estimate]) -> Estimate:
    """Before any rounding to a type of less than 32 bits."""
    real = Arithmetic(step.math if step.math.is_float else dtypes.f64)
    if step.op in ("constant", "count"):
        return Estimate(numpy.array(step.constants[0] if step.constants else op.sum_length, numpy.float64))
    if step.op in ("cast", "copy", "variance"):
        y = x[0]
    elif step.is_reduction:
        y = _total(op, step.op, real, Estimate(*(numpy.broadcast_to(each, op.dims) for each in x[0])))
    elif step.op in ("select", "prelu"):
        a, b, condition = x if step.op == "select" else (x[0], real.binary("mul", *x), x[0])
        y = real.select(condition.value if step.op == "select" else condition.value > 0, a, b)
        is_close = (condition.error > 0) & ~(abs(condition.value) > condition.error)
        y = Estimate(y.value, y.error + numpy.where(is_close, abs(a.value - b.value) + a.error + b.error, 0))
    elif step.op == "shrunk_square":
        shrunk = real.binary("mul", x[0], Estimate(numpy.array(2.0 ** (-80 if step.math == dtypes.f32 else -560))))
        y = real.binary("mul", shrunk, shrunk)
    elif step.op == "rstd":  # a variance that overflows allows anything
        y = real.eltwise("rsqrt", real.binary("add", x[0], real.held(step.constants[0])), 0, 0)
    elif step.op.endswith(BACKWARD):
        gradient, saved = (Estimate(*numpy.broadcast_arrays(*each, x[0].value, x[1].value)[:2]) for each in x)
        backward = Eltwise(wide(saved.value.shape), step.op.removesuffix(BACKWARD), *step.constants, prop="backward")
        ones = Estimate(numpy.ones(saved.value.shape))
        slope = EltwiseRule.gradient(real, backward, ones, saved)
        y = real.binary("mul", gradient, slope)
    else:
        y = (
            real.eltwise(step.op.removeprefix("fast_"), x[0], *step.constants)
            if step.constants
            else real.binary(step.op, *x)
        )
    return (
        Arithmetic(dtypes.f32).rounded(y)
        if step.math != dtypes.f32 and step.dtype.is_float and step.dtype.bits < 64
        else y
    )


def _total(op: Fused, alg: str, real: Arithmetic, x: Estimate) -> Estimate:
    def over_rows(combine: numpy.ufunc, values: numpy.ndarray) -> numpy.ndarray:
        return combine.reduce(values, op.axes, keepdims=True)

    x = real.in_range(x)
    if alg in ("reduce_max", "reduce_min"):
        total = over_rows(numpy.maximum if alg == "reduce_max" else numpy.minimum, x.value)
        return Estimate(total, over_rows(numpy.maximum, x.error))
    if alg == "reduce_mul":
        total, largest = over_rows(numpy.multiply, x.value), over_rows(numpy.multiply, abs(x.value) + x.error)
        return real.blurred(Estimate(total, largest - abs(total)), op.sum_length)
    total, sizes, error = (over_rows(numpy.add, each) for each in (x.value, magnitude(x.value), x.error))
    is_exact = not error.any() and is_whole(x.value) and sizes.max(initial=0) <= 2**24
    return Estimate(total, error if is_exact else error + real.summation(op.sum_length, sizes, total))


@register_generator("fused")
def _fused(dice: Dice) -> Fused:
    """A chain, whose steps also read earlier values. Its reductions are followed by steps on whole rows."""
    dims = dice.dims(most=dice.choice([3000, 20_000]))
    long = [axis for axis, size in enumerate(dims) if size > 1]
    axes = dice.choice([[], long[-1:], dice.sample(long, dice.randint(0, len(long)))])
    srcs = [dice.tensor(dims if index == 0 else dice.broadcast(dims)) for index in range(dice.randint(1, 3))]
    types, steps, totals = [src.dtype for src in srcs], list[Step](), list[int]()

    def add(op: str, *operands: int, constants: tuple = ()) -> int:
        dtype = dice.dtype() if dice.chance(0.2) or op == "cast" else types[operands[0]]
        real = real_dtype_for([dtype, *[types[operand] for operand in operands]])
        steps.append(Step(op, operands, real if op.startswith("reduce_") else dtype, real, constants))
        types.append(steps[-1].dtype)
        return len(types) - 1

    x = 0
    for other in range(1, len(srcs)):
        x = add(dice.choice(["add", "sub", "mul", "max"]), x, other)
    for index in range(dice.randint(1, 4)):
        other, what = dice.randrange(len(types)), dice.choice(["eltwise", "eltwise", "binary", "select", "cast"])
        if axes and (index == 0 or dice.chance(0.3)):
            term = add("square", x, constants=(0, 0)) if dice.chance(0.5) else x
            totals.append(add("copy", add(dice.choice(["reduce_sum", "reduce_max", "reduce_min"]), term)))
            x = add(dice.choice(["add", "mul"]), x, totals[-1])
        elif what == "eltwise":
            alg = dice.choice(["abs", "erf", "floor", "gelu_tanh", "linear", "logistic", "relu", "swish", "tanh"])
            x = add(alg, x, constants=(dice.choice([0.5, 1]), 0.25))
        elif what == "select":
            x = add("select", x, other, add("gt", 0, other))
        else:
            x = add("cast", x) if what == "cast" else add(dice.choice(["add", "mul", "min", "prelu"]), x, other)

    results = [x, *dice.sample(range(len(srcs), x), min(x - len(srcs), dice.randint(0, 1)))]
    row_dims = [1 if axis in axes else size for axis, size in enumerate(dims)]
    shapes = dict.fromkeys(results, dims) | dict.fromkeys(totals[: dice.randint(0, 1)], row_dims)
    dsts = [dice.tensor(shape, True, types[value]) for value, shape in shapes.items()]
    return Fused(srcs, steps, list(shapes), dsts, axes)
