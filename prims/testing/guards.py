"""Executing a primitive so that any byte it should have written and did not, or wrote and should not have, shows.

Buffers are filled on the host and moved with plain copies, so no kernel of ours takes part in checking another.
"""

from collections.abc import Mapping

import numpy
from numpy.typing import NDArray

from prims.dispatch.primitive import Primitive
from prims.dispatch.program import SCRATCHPAD
from prims.errors import KernelFault
from prims.memory import HOST, DType, Memory, MemoryDesc, dtypes, host
from prims.memory.libraries import default_library

_GUARD_BYTES = 4096
_ALIGNMENT = 256
_OUTPUT_GUARD = 0xC3  # unlike any poison, so that copying an input's guard over an output's shows too
_SECOND_POISON = 0x6A


class Fault(AssertionError):
    """A primitive touched the wrong memory, or left part of an output unwritten."""


def execute_guarded(
    primitive: Primitive, inputs: Mapping[str, NDArray], in_place: str | None = None
) -> dict[str, NDArray]:
    """The outputs in logical order. `in_place` names an input that shares its output's memory. Raises `Fault`."""
    parameters = primitive.pd.parameters
    if in_place is not None:
        inputs = {**inputs, str(parameters[in_place].may_alias): inputs[in_place]}
    outputs = _execute(primitive, inputs, in_place, None)
    fresh = {name: parameters[name].desc.dtype for name in outputs if name not in inputs}
    suspects = {name: _holds(outputs[name], dtype, _poison(dtype)) for name, dtype in fresh.items()}
    if any(mask.any() for mask in suspects.values()):
        # The poison may be the right value. Only an element that also keeps another poison was never written.
        again = _execute(primitive, inputs, in_place, _SECOND_POISON)
        for name, dtype in fresh.items():
            if (unwritten := suspects[name] & _holds(again[name], dtype, _SECOND_POISON)).any():
                count = f"{numpy.count_nonzero(unwritten)} of {unwritten.size} elements"
                raise Fault(f"{name}{first_index(unwritten)} was never written ({count})")
    return outputs


def first_index(mask: NDArray) -> list[int]:
    return [int(index) for index in numpy.unravel_index(mask.argmax(), mask.shape)]


def _execute(
    primitive: Primitive, inputs: Mapping[str, NDArray], in_place: str | None, poison: int | None
) -> dict[str, NDArray]:
    pd, device = primitive.pd, primitive.engine.device
    buffers = {
        name: _Buffer(name, parameter.desc, parameter.is_output, inputs.get(name), poison, device)
        for name, parameter in pd.parameters.items()
        if name != in_place
    }
    if pd.scratchpad_bytes:
        scratchpad = MemoryDesc((pd.scratchpad_bytes,), dtypes.u8)
        buffers[SCRATCHPAD] = _Buffer(SCRATCHPAD, scratchpad, True, None, poison or _poison(dtypes.f32), device)
    memories = {name: buffer.memory for name, buffer in buffers.items()}
    if in_place is not None:
        memories[in_place] = memories[str(pd.parameters[in_place].may_alias)]
    try:
        primitive.execute(stream=None, **memories)
    except KernelFault as fault:
        raise Fault(str(fault)) from None
    primitive.engine.synchronize()
    results = {name: buffer.inspect() for name, buffer in buffers.items()}
    return {name: values for name, values in results.items() if values is not None and name != SCRATCHPAD}


class _Buffer:
    """A tensor between guards, with a host image of the bytes that it started with.

    An input's guards and gaps hold NaN where its type has one, so that reading them spoils the result.
    """

    def __init__(
        self, name: str, desc: MemoryDesc, is_output: bool, values: NDArray | None, poison: int | None, device: int
    ) -> None:
        self._name, self._desc, self._is_output = name, desc, is_output
        tag = desc.tag if desc.blocks else None
        self._padded = MemoryDesc(desc.padded_dims, desc.dtype, tag, strides=desc.strides, offset=desc.offset)
        self._has_gaps = not self._padded.is_dense or desc.dtype.bits < 8

        # The tensor is as misaligned as its offset would make it in an allocation of its own.
        low, high = desc.byte_reach
        origin = _GUARD_BYTES - low // _ALIGNMENT * _ALIGNMENT + desc.offset * desc.dtype.bits // 8 % _ALIGNMENT
        self._span = slice(origin + low, origin + high)
        image = self._image = numpy.empty((self._span.stop + _GUARD_BYTES) // 8 * 8, numpy.uint8)
        guard, poison = _OUTPUT_GUARD if is_output else _poison(desc.dtype), poison or _poison(desc.dtype)
        image[: None if self._has_gaps else self._span.start] = image[self._span.stop :] = guard
        if values is not None:
            host.write(image[self._span], desc, values)
        elif self._has_gaps:
            host.write(image[self._span], self._padded, numpy.full(desc.padded_dims, _element(desc.dtype, poison)))
        else:
            image[self._span] = poison

        self._live = Memory.of(image).to(device)
        if device == HOST:
            self._live = Memory.allocate(self._live.desc, default_library(HOST), HOST)
            self._live.raw()[:] = image
        self.memory = self._live.reinterpret(desc, origin)

    def inspect(self) -> NDArray | None:
        """Checks every byte that had to stay as it was, and returns an output's values."""
        now, span = self._live.host_bytes(), self._span
        self._require_unchanged(now, slice(0, span.start))
        self._require_unchanged(now, slice(span.stop, now.size))
        if not self._is_output:
            if not numpy.array_equal(now.view(numpy.uint64), self._image.view(numpy.uint64)):
                self._require_unchanged(now, span)
            return None

        padded = host.read(now[span], self._padded)
        if self._has_gaps:
            restored = now.copy()
            host.write(restored[span], self._padded, host.read(self._image[span], self._padded))
            self._require_unchanged(restored, span)
        if padded.shape == self._desc.dims:
            return padded
        values = tuple(slice(size) for size in self._desc.dims)
        is_dirty = ~_holds(padded, self._desc.dtype, 0)
        is_dirty[values] = False
        if is_dirty.any():
            raise Fault(f"{self._name}{first_index(is_dirty)} is padding and must be 0, but is {padded[is_dirty][0]}")
        return padded[values]

    def _require_unchanged(self, now: NDArray, part: slice) -> None:
        if not (changed := now[part] != self._image[part]).any():
            return
        position, span = part.start + int(changed.argmax()), self._span
        if position < span.start:
            where = f"{span.start - position} bytes before the start of {self._name}"
        elif position >= span.stop:
            where = f"{position - span.stop} bytes past the end of {self._name}"
        else:
            where = f"byte {position - span.start} of {self._name}, {'a gap' if self._is_output else 'an input'}"
        raise Fault(f"stray write: {where} ({numpy.count_nonzero(changed)} bytes changed)")


def _poison(dtype: DType) -> int:
    """A byte that makes NaN of a float type, and an unlikely integer."""
    return 0x55 if not dtype.is_float else 0x80 if dtype.name.endswith("fnuz") else 0xFF


def _element(dtype: DType, byte: int) -> NDArray:
    """The value that memory full of `byte` holds."""
    byte = byte if dtype.bits > 4 else (byte & 15) * 0x11
    return host.read(numpy.full(dtype.itemsize, byte, numpy.uint8), MemoryDesc((), dtype))


def _holds(values: NDArray, dtype: DType, byte: int) -> NDArray:
    """Where `values` have exactly the bits of `_element`."""
    bits = f"u{dtype.itemsize}"
    return numpy.asarray(values.view(bits) == _element(dtype, byte).view(bits))
