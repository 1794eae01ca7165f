"""Checking the arguments of an execution against a primitive's parameters."""

from collections.abc import Mapping
from typing import Any

import numpy

from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import SCRATCHPAD
from prims.errors import InvalidArguments, unknown
from prims.kinds.frozen import real
from prims.kinds.signature import Parameter
from prims.memory import Memory, MemoryDesc
from prims.memory.libraries import HOST, device_name
from prims.runtime.engine import Engine

_NEW_PRIMITIVE = "descriptors are static, so other sizes need another PrimitiveDesc"


def check_arguments(pd: PrimitiveDesc, engine: Engine, given: Mapping[str, Any], arrays: Mapping[str, Memory]) -> None:
    """Raises unless `given` is what `pd` takes. Those that are not among `arrays` are numbers."""
    for name, value in given.items():
        if name == SCRATCHPAD and name in arrays:
            _check_scratchpad(arrays[name], pd.scratchpad_bytes, engine.device)
        elif name in pd.parameters and name in arrays:
            _check_array(name, arrays[name], pd.parameters[name], engine)
        elif name in pd.parameters:
            check_number(name, value, pd.parameters[name])
        elif name != SCRATCHPAD and not any(row.name == name and row.optional for row in pd.op.ARGUMENTS[pd.op.prop]):
            raise unknown("argument", name, pd.parameters)
        elif name in arrays:
            raise InvalidArguments(f"{name} is given, but this {pd.op.kind} was described without it")
        else:
            raise InvalidArguments(f"{name} must be an array, not the number {value}")
    for name, parameter in pd.parameters.items():
        if name not in given and parameter.default is None and (parameter.accumulates or not parameter.is_output):
            why = "its old value is read (beta, or a Sum post-op), so pass" if parameter.accumulates else "pass"
            raise InvalidArguments(f"{name} is missing: {why} an array of {parameter.desc}")


def _check_scratchpad(memory: Memory, needed: int, device: int) -> None:
    size = memory.desc.byte_reach[1]
    if memory.device != device or not memory.writable or not memory.desc.is_dense or size < needed:
        raise InvalidArguments(
            f"scratchpad must be a dense, writable array of {needed} bytes or more on {device_name(device)}, "
            f"but is {memory.desc} ({size} bytes) on {device_name(memory.device)}"
        )


def _check_array(name: str, memory: Memory, parameter: Parameter, engine: Engine) -> None:
    """Raises unless `memory` is what the primitive takes as `name`, saying what was expected, what came and the fix."""
    wanted, given = parameter.desc, memory.desc
    if memory.device != engine.device:
        fix = "cupy.asarray(x) or x.cuda()" if memory.device == HOST else "a copy, or an engine for that device"
        where = device_name(memory.device)
        raise InvalidArguments(f"{name} is on {where}, but the primitive runs on {engine}: use {fix}")
    if parameter.is_output:
        check_writable(name, memory)
    if parameter.is_quantization and _squeezed(given.dims) == _squeezed(wanted.dims) and given.is_plain:
        given = given.reshape(wanted.dims)
    if given == wanted:
        return

    if given.dims != wanted.dims:
        permuted = sorted(given.dims) == sorted(wanted.dims)
        fix = "wrap an array whose axes are in physical order with prims.as_memory" if permuted else _NEW_PRIMITIVE
        if parameter.is_quantization:
            fix = "it has one value for each index or group of the axes that the Attr lists, in the tensor's order"
        raise InvalidArguments(f"{name} must have shape {wanted.dims}, but has {given.dims}: {fix}")
    if given.dtype != wanted.dtype:
        raise InvalidArguments(f"{name} must be {wanted.dtype}, but is {given.dtype}: {_reorder(name)}")
    if not same_layout(given, wanted):
        raise InvalidArguments(f"{name} must have the layout {wanted}, but has {given}: {_reorder(name)}")


def check_writable(name: str, memory: Memory) -> None:
    if not memory.writable:
        raise InvalidArguments(f"{name} is an output, but the array is read-only, immutable or a copy: pass another")


def check_number(name: str, value: Any, parameter: Parameter) -> numpy.ndarray:
    """A scale or zero point given as a number, as an array of the declared type."""
    dtype = parameter.desc.dtype
    real(name, value)
    if not parameter.is_quantization or parameter.desc.size != 1 or parameter.is_output:
        raise InvalidArguments(f"{name} must be an array of shape {parameter.desc.dims}, not the number {value}")
    if parameter.limits and not parameter.limits[0] <= value <= parameter.limits[1]:
        raise InvalidArguments(f"{name} must be from {parameter.limits[0]} to {parameter.limits[1]}, not {value}")
    if dtype.is_integer:
        low = 0 if dtype.name.startswith("u") else -(2 ** (dtype.bits - 1))
        if not (float(value).is_integer() and low <= value < low + 2**dtype.bits):
            raise InvalidArguments(f"{name} is {value}, which is not a value of type {dtype}")
    with numpy.errstate(over="ignore"):
        stored = numpy.full(parameter.desc.dims, value, dtype.numpy)
    if numpy.isfinite(float(value)) and not numpy.isfinite(float(stored.item())):
        raise InvalidArguments(f"{name} is {value}, which is beyond the range of {dtype}")
    return stored


def same_layout(a: MemoryDesc, b: MemoryDesc) -> bool:
    """Equal but for the offset, which is part of the address. A 4-bit tensor must start on the same half of a byte."""
    strides_agree = all(n <= 1 or s == t for n, s, t in zip(a.outer_dims, a.strides, b.strides, strict=False))
    starts_agree = a.offset * a.dtype.bits % 8 == b.offset * b.dtype.bits % 8
    return (a.dims, a.dtype) == (b.dims, b.dtype) and (
        a.size == 0 or (a.blocks == b.blocks and strides_agree and starts_agree)
    )


def _reorder(name: str) -> str:
    return f"convert it with prims.ops.reorder(x, pd.desc({name!r})), or describe the array as it is"


def _squeezed(dims: tuple[int, ...]) -> list[int]:
    return [size for size in dims if size != 1]
