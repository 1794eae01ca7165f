"""Checking the arrays of an execution against a primitive's parameters."""

import functools
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy

from prims.errors import InvalidArguments
from prims.kinds.frozen import real
from prims.kinds.signature import Parameter
from prims.memory import Memory, MemoryDesc, foreign
from prims.memory.libraries import HOST, device_name, library_of
from prims.memory.memory import PROBES
from prims.runtime.engine import Engine

NUMBER = "number"
PROBES[type(None)] = lambda _: (0, None)
PROBES[int] = lambda number: (number, NUMBER)  # it may be too large for a float


def is_number(value: object) -> bool:
    return _is_number_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_number_type(kind: type) -> bool:
    is_other_scalar = issubclass(kind, (numpy.flexible, numpy.complexfloating, numpy.datetime64, numpy.timedelta64))
    return issubclass(kind, (numbers.Real, numpy.generic)) and not is_other_scalar


def probe_all(values: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Hashable, ...]] | None:
    """The addresses of `values` and their layout tokens, or None if one is a foreign array, or no array at all.

    Executions with equal tokens pass the same checks. A number has its exact value in place of an address.
    """
    try:
        probes: tuple = ()
        for value in values:
            probes += PROBES[type(value)](value)
        return probes[::2], probes[1::2]
    except KeyError:
        for value in values:
            if type(value) not in PROBES and is_number(value):
                PROBES[type(value)] = lambda number: (float(number).hex(), NUMBER)
        return probe_all(values) if all(map(PROBES.learn, values)) else None
    except RuntimeError:  # a sparse tensor has no address; describing it gives the real error
        return None


def as_argument(name: str, value: Any, stream: int | None = None, likely: MemoryDesc | None = None) -> Memory:
    """`Memory.of`, with the argument's name in any error."""
    try:
        return Memory.of(value, stream, likely)
    except InvalidArguments as error:
        raise InvalidArguments(f"{name}: {error}") from None


def adopt_foreign(
    arguments: Mapping[str, Any], first: Any, stream: int | None, device: int | None = None
) -> tuple[dict[str, Any], int | None]:
    """The arguments with every array as a `Memory`, and the stream that was made to wait for their producers.

    With a `device`, the stream is one of that device's. An array that lives elsewhere will be copied on the current
    stream of its own device, so that is the one that waits for it.
    """
    if stream is None and _is_native(first):
        memory = as_argument("the first input", first)
        stream = memory.library.current_stream(memory.device) if device in (None, memory.device) else None
    adopted = dict(arguments)
    for name, value in arguments.items():
        if value is not None and not is_number(value):
            is_elsewhere = device is not None and not _is_native(value) and foreign.device_of(value) != device
            adopted[name] = as_argument(name, value, None if is_elsewhere else stream)
    return adopted, stream


def check_array(name: str, memory: Memory, parameter: Parameter, engine: Engine) -> None:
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
        raise InvalidArguments(f"{name} is an output, but the array is read-only: pass a writable one")


def check_number(name: str, value: Any, parameter: Parameter) -> numpy.ndarray:
    """A scale or zero point given as a number, as an array of the declared type."""
    dtype = parameter.desc.dtype
    real(name, value)
    if not parameter.is_quantization or parameter.desc.size != 1:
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


_NEW_PRIMITIVE = "descriptors are static, so other sizes need another PrimitiveDesc"


def _is_native(value: Any) -> bool:
    return isinstance(value, Memory) or library_of(value) is not None


def _reorder(name: str) -> str:
    return f"convert it with prims.ops.reorder(x, pd.desc({name!r})), or describe the array as it is"


def _squeezed(dims: tuple[int, ...]) -> list[int]:
    return [size for size in dims if size != 1]
