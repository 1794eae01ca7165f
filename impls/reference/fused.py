"""The reference of a fused expression: its steps one by one, by the references of their algorithms."""

from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from prims.kinds.elementwise.expression import BACKWARD, Step
from prims.kinds.elementwise.fused import Fused
from prims.memory import dtypes
from prims.memory.rounding import as_float, convert, nearest

from .base import Arguments, Reference
from .pointwise import binary, eltwise_backward, eltwise_forward

_COMBINES: dict[str, numpy.ufunc] = {"reduce_sum": numpy.add, "reduce_mul": numpy.multiply}
_COMBINES |= {"reduce_max": numpy.maximum, "reduce_min": numpy.minimum}
_SHRINK = {dtypes.f32: 2.0**-80, dtypes.f64: 2.0**-560}  # kShrink of "reduce/normalization.cuh"


class FusedReference(Reference):
    name = "reference:fused"

    def compute(self, op: Fused, args: Arguments) -> dict[str, NDArray]:
        values = {index: args.stored(f"src{index}") for index in range(len(op.srcs))}
        last_uses = {operand: value for value, step in op.numbered.items() for operand in step.operands}
        for value, step in op.numbered.items():
            x = _evaluate(op, step, [values[operand] for operand in step.operands])
            values[value] = convert(x, step.dtype) if value in op.rounded else numpy.asarray(x)
            for operand in set(step.operands) - set(op.results):  # a long chain would fill the memory
                if last_uses[operand] == value:
                    del values[operand]
        return {f"dst{index}": values[value] for index, value in enumerate(op.results)}


def _evaluate(op: Fused, step: Step, operands: Sequence[NDArray]) -> NDArray:
    if step.op in ("cast", "copy"):
        return operands[0]
    if step.op in ("constant", "count"):
        return numpy.array(step.constants[0] if step.constants else op.sum_length)
    if step.math == dtypes.s64:
        x, constants = [numpy.asarray(each, object) for each in operands], list(step.constants)
    else:
        x, constants = [as_float(each) for each in operands], nearest(step.constants, step.math).tolist()

    if step.is_reduction:
        return _COMBINES[step.op].reduce(numpy.broadcast_to(x[0], op.dims), op.axes, keepdims=True)
    if step.op == "select":
        return numpy.where(x[2] != 0, x[0], x[1])
    if step.op == "prelu":
        return numpy.where(x[0] > 0, x[0], binary("mul", *x))
    if step.op == "shrunk_square":
        return (x[0] * _SHRINK[step.math]) ** 2
    if step.op == "variance":
        return numpy.where(x[0] < numpy.inf, x[0], x[1] / _SHRINK[step.math] / _SHRINK[step.math])
    if step.op == "rstd":
        variance, scale = (
            numpy.where(x[0] < numpy.inf, x[0], x[1]),
            numpy.where(x[0] < numpy.inf, 1, _SHRINK[step.math]),
        )
        return scale / numpy.sqrt(variance + constants[0] * scale * scale + 0 * variance)
    if step.op.endswith(BACKWARD):
        diff_dst, saved = numpy.broadcast_arrays(*x)
        return eltwise_backward(step.op.removesuffix(BACKWARD), diff_dst, saved, *constants)
    return eltwise_forward(step.op.removeprefix("fast_"), x[0], *constants) if constants else binary(step.op, *x)
