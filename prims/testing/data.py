"""Random inputs for a problem, at the sizes that its kind's rule asks for."""

import math
from collections.abc import Mapping

import numpy
from numpy.typing import NDArray

from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.kinds import dropout, post_ops, quantizing
from prims.memory import MemoryDesc, dtypes, host
from prims.memory.rounding import convert, limits
from prims.testing.rule import TYPICAL, Data
from prims.testing.sampling import LazyTensor, Tensor

_POOL = 2**18  # a larger tensor repeats about this many values, with an odd period that no tile shares


class Repeating(LazyTensor):
    """`values` over and over, in physical order."""

    def __init__(self, desc: MemoryDesc, values: NDArray) -> None:
        super().__init__(desc)
        self._values = values

    def take(self, offsets: NDArray[numpy.int64]) -> NDArray:
        return self._values[offsets % self._values.size]

    def raw(self) -> NDArray[numpy.uint8]:
        return numpy.resize(self.period(), self.desc.nbytes)

    def period(self) -> NDArray[numpy.uint8]:
        """The bytes that repeat. They hold the values twice, since an odd number of 4-bit ones ends inside a byte."""
        desc = MemoryDesc((2 * self._values.size,), self.desc.dtype)
        host.write(raw := numpy.zeros(desc.nbytes, numpy.uint8), desc, numpy.tile(self._values, 2))
        return raw


def draw_inputs(pd: PrimitiveDesc, dataset: Mapping[str, Data], rng: numpy.random.Generator) -> dict[str, Tensor]:
    """Every input and accumulated output. The operands of post-ops, scales and zero points follow from `dataset`."""
    result, inputs = dataset[pd.op.result], {}
    operands = _operand_data(pd, result)
    for name in (*pd.op.tensors(), *operands):
        parameter, data = pd.parameters[name], operands.get(name) or dataset.get(name, result)
        dtype, stored, middle = parameter.desc.dtype, data, 0.0
        has_zero_point = name in pd.attr.zero_points
        if has_zero_point:  # near the middle of the type's range, so that values lie on both sides of it
            room = limits(pd.desc(f"{name}_zero_point").dtype).highest
            middle = 0 if limits(dtype).lowest < 0 else min(limits(dtype).highest + 1, room + 1) // 2
        if name == "src" and pd.op.has_late_scale(pd.attr):
            inputs["src_scale"] = draw(pd.desc("src_scale"), Data(0.25, 0.75, sign=1), rng)
        elif name in pd.attr.scales and not pd.attr.scales[name].dynamic:
            scale = Data(1, 2, sign=1, whole=True)
            if parameter.is_output or not data.whole:  # the stored values fill their type, and the scale does the rest
                size = data.high / (TYPICAL if dtype.is_float else min(limits(dtype).highest - middle, 2**20))
                stored, scale = data._replace(low=data.low / size, high=data.high / size), Data(size, 1.5 * size, 1)
                if pd.desc(f"{name}_scale").dtype == dtypes.e8m0 and not parameter.is_output:
                    scale = scale._replace(low=size / 8)  # so that there are several powers of two
            inputs[f"{name}_scale"] = draw(pd.desc(f"{name}_scale"), scale, rng)
        if has_zero_point:
            jitter = max(1, min(stored.high, limits(dtype).highest - middle, 128) // 8)
            inputs[f"{name}_zero_point"] = draw(pd.desc(f"{name}_zero_point"), Data(1, jitter), rng, middle)
            stored = stored._replace(low=max(stored.low, jitter + 1), high=max(stored.high, jitter + 2))
        if parameter.accumulates:  # an old value is used as it is stored
            inputs[name] = draw(parameter.desc, result._replace(sign=0), rng)
        elif (related := pd.op.draw_indices(name, rng, False)) is not None:
            inputs[name] = as_stored(related.astype(dtype.numpy), parameter.desc)
        elif (valid := pd.op.index_range(name)) is not None:
            indices = rng.integers(valid.start, max(valid.stop, 1), parameter.desc.dims, dtype.numpy)
            inputs[name] = as_stored(indices, parameter.desc)
        elif not parameter.is_output:
            inputs[name] = draw(parameter.desc, stored, rng, middle)
    if pd.attr.dropout:
        drawn = {dropout.PROBABILITY: rng.uniform(0.1, 0.5)}
        for name, desc in dropout.SCALARS.items():
            inputs[name] = convert(drawn.get(name, rng.integers(-(2**31), 2**31)), desc.dtype)
    if quantizing.SEED in pd.parameters:
        inputs[quantizing.SEED] = convert(rng.integers(-(2**31), 2**31), dtypes.s32)
    if group := pd.attr.precomputed_reductions:
        groups = numpy.asarray(inputs["src"]).reshape(*pd.desc(quantizing.REDUCTIONS).dims, group)
        inputs[quantizing.REDUCTIONS] = groups.sum(-1, numpy.int32)
    return inputs


def draw(desc: MemoryDesc, data: Data, rng: numpy.random.Generator, middle: float = 0) -> Tensor:
    """Values of `desc`'s type around `middle`, laid out in its axis order so that storing them is a plain copy."""
    lowest, highest, _, least = limits(desc.dtype)
    count = min(desc.size, _POOL + 2 * int(rng.integers(4096)) + 1)
    high = min(max(data.high, least), max(highest - middle, middle - lowest))
    if data.whole or not desc.dtype.is_float:
        high = max(1, min(math.floor(high), 2**63 - 1))
        low = min(high, max(1, math.ceil(data.low))) if data.whole or middle else 1
        values: NDArray = rng.integers(low, high + (high == highest and lowest < 0), count, endpoint=True)
        values = values if desc.dtype == dtypes.s64 else values.astype(numpy.float64)
    else:
        values = rng.uniform(min(max(data.low, least), high), high, count)
    if lowest < 0 or middle:
        values *= data.sign or rng.integers(2, size=count) * 2 - 1
    if data.zeros or desc.dtype.kind == "bool":
        values *= rng.integers(2, size=count)
    if data.masked:
        values[rng.random(count) < data.masked] = -numpy.inf

    if desc.dtype.is_complex:
        values = values + 1j * rng.permutation(values) * (rng.integers(2, size=count) * 2 - 1) * (values != 0)

    stored, order = convert(values + int(middle), desc.dtype), desc.axis_order
    if count < desc.size and Repeating.can_have(desc):
        return Repeating(desc, stored)
    physical = numpy.resize(stored, [desc.dims[axis] for axis in order])
    return as_stored(physical.transpose(numpy.argsort(order).tolist()), desc)


def as_stored(values: NDArray, desc: MemoryDesc) -> NDArray:
    """What `desc` holds once `values` are written to it. They differ where indices share an element."""
    if not desc.may_overlap_itself:
        return values
    low, high = desc.byte_reach
    raw = numpy.zeros(high - low, numpy.uint8)
    host.write(raw, desc, values)
    return host.read(raw, desc)


def _operand_data(pd: PrimitiveDesc, result: Data) -> dict[str, Data]:
    found = {}
    for post_op in pd.attr.post_ops:
        if isinstance(post_op, post_ops.Binary | post_ops.Prelu):
            is_factor = isinstance(post_op, post_ops.Prelu) or post_op.alg in ("mul", "div")
            found[str(post_op.name)] = Data(0.5, 2) if is_factor else Data(result.low, result.high / 2, 0, result.whole)
        if isinstance(post_op, post_ops.Binary) and post_op.condition is not None:
            found[f"{post_op.name}_condition"] = Data(1, TYPICAL, zeros=True)
    return found
