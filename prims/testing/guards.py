"""Executing a primitive so that any byte it should have written and did not, or wrote and should not have, shows.

No implementation takes part in checking another. A buffer is filled on the host and moved with plain copies, unless it
is large and on a GPU: then it is filled and screened there, and comes to the host only if it looks wrong.
"""

import functools
from collections.abc import Mapping

import numpy
from numpy.typing import NDArray

from prims.dispatch.primitive import Primitive
from prims.dispatch.program import SCRATCHPAD
from prims.errors import KernelFault
from prims.memory import HOST, DType, Memory, MemoryDesc, dtypes, host
from prims.memory.libraries import default_library
from prims.runtime.engine import Engine
from prims.testing import screening
from prims.testing.data import Repeating
from prims.testing.sampling import LazyTensor, Tensor
from prims.testing.screening import Resident, Screen

_GUARD_BYTES = 4096
_ALIGNMENT = 256
_OUTPUT_GUARD = 0xC3  # unlike any poison, so that copying an input's guard over an output's shows too
_SECOND_POISON = 0x6A

Uploads = dict[tuple, Memory]
"""What one set of inputs has on the devices already, for the next implementation that runs on it."""


class Fault(AssertionError):
    """A primitive touched the wrong memory, or left part of an output unwritten."""


def execute_guarded(
    primitive: Primitive, inputs: Mapping[str, Tensor], in_place: str | None = None, uploads: Uploads | None = None
) -> dict[str, Tensor]:
    """The outputs in logical order. `in_place` names an input that shares its output's memory. Raises `Fault`."""
    parameters, uploads = primitive.pd.parameters, {} if uploads is None else uploads
    if in_place is not None:
        inputs = {**inputs, str(parameters[in_place].may_alias): inputs[in_place]}
    outputs = _execute(primitive, inputs, in_place, None, uploads)
    # The poison may be the right value. Only an element that also keeps another poison was never written.
    again = functools.cache(lambda: _execute(primitive, inputs, in_place, _SECOND_POISON, uploads))
    for name in [name for name in outputs if name not in inputs]:
        output, dtype = outputs[name], parameters[name].desc.dtype
        if isinstance(output, Resident) and (not output.holds(_poison(dtype)) or output.equals(again()[name])):
            continue
        outputs[name] = output = numpy.asarray(output)
        if (suspects := _holds(output, dtype, _poison(dtype))).any():
            unwritten = suspects & _holds(numpy.asarray(again()[name]), dtype, _SECOND_POISON)
            if unwritten.any():
                count = f"{numpy.count_nonzero(unwritten)} of {unwritten.size} elements"
                raise Fault(f"{name}{first_index(unwritten)} was never written ({count})")
    return outputs


def first_index(mask: NDArray) -> list[int]:
    return [int(index) for index in numpy.unravel_index(mask.argmax(), mask.shape)]


def _execute(
    primitive: Primitive, inputs: Mapping[str, Tensor], in_place: str | None, poison: int | None, uploads: Uploads
) -> dict[str, Tensor]:
    pd, engine = primitive.pd, primitive.engine
    make = _DirtyBuffer if pd.op.kind == "zero_pad" else _Buffer
    buffers = {
        name: make(name, parameter.desc, parameter.is_output, inputs.get(name), poison, engine, uploads)
        for name, parameter in pd.parameters.items()
        if name != in_place
    }
    if pd.scratchpad_bytes:
        scratchpad, poison = MemoryDesc((pd.scratchpad_bytes,), dtypes.u8), poison or _poison(dtypes.f32)
        buffers[SCRATCHPAD] = _Buffer(SCRATCHPAD, scratchpad, True, None, poison, engine, uploads)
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
        self,
        name: str,
        desc: MemoryDesc,
        is_output: bool,
        values: Tensor | None,
        poison: int | None,
        engine: Engine,
        uploads: Uploads,
    ) -> None:
        self._name, self._desc, self._is_output, self._values = name, desc, is_output, values
        self._guard, self._poison = _OUTPUT_GUARD if is_output else _poison(desc.dtype), poison or _poison(desc.dtype)
        tag = desc.tag if desc.blocks else None
        self._padded = MemoryDesc(desc.padded_dims, desc.dtype, tag, strides=desc.strides, offset=desc.offset)
        self._has_gaps = not self._padded.is_dense or desc.dtype.bits < 8

        # The tensor is as misaligned as its offset would make it in an allocation of its own.
        low, high = desc.byte_reach
        origin = _GUARD_BYTES - low // _ALIGNMENT * _ALIGNMENT + desc.offset * desc.dtype.bits // 8 % _ALIGNMENT
        self._span = slice(origin + low, origin + high)
        self._size = (self._span.stop + _GUARD_BYTES) // 8 * 8

        self._screen: Screen | None = None
        is_one_run = LazyTensor.can_have(desc) and not self._has_gaps
        if screening.is_worthwhile(desc, engine) and (is_one_run or not is_output):
            self._screen = Screen(engine)
            self._live = self._screen.allocate(self._size)
            self._fixed_runs = self._fill_on_device(self._screen, uploads)
        elif engine.device == HOST:
            self._live = Memory.allocate(MemoryDesc((self._size,), dtypes.u8), default_library(HOST), HOST)
            self._live.raw()[:] = self._image
        else:
            self._live = Memory.of(self._image).to(engine.device)
        self.memory = self._live.reinterpret(desc, origin)

    @functools.cached_property
    def _image(self) -> NDArray[numpy.uint8]:
        image, desc, span = numpy.empty(self._size, numpy.uint8), self._desc, self._span
        image[: None if self._has_gaps else span.start] = image[span.stop :] = self._guard
        if self._values is not None:
            self._write_values(image[span])
        elif self._has_gaps:
            host.write(image[span], self._padded, numpy.full(desc.padded_dims, _element(desc.dtype, self._poison)))
        else:
            image[span] = self._poison
        return image

    def _write_values(self, raw: NDArray[numpy.uint8]) -> None:
        host.write(raw, self._desc, numpy.asarray(self._values))

    def _fill_on_device(self, screen: Screen, uploads: Uploads) -> list[tuple[Memory, Memory]]:
        """Gives the live buffer the bytes of `_image`. Returns the runs that must keep them, each with its pattern."""
        values, span = self._values, self._span
        content = self._poison if values is None else ("values", id(values), self._desc)
        if (key := (self._live.device, content)) not in uploads:
            if values is None:
                uploads[key] = screen.upload(numpy.array([self._poison], numpy.uint8))
            elif isinstance(values, Repeating) and values.desc == self._desc:
                uploads[key] = screen.upload(values.period())
            else:
                uploads[key] = screen.upload(self._image[span])
        guard = screen.upload(numpy.array([self._guard], numpy.uint8))
        parts = ((0, span.start, guard), (span.stop, self._size, guard), (span.start, span.stop, uploads[key]))
        runs = [(self._live.reinterpret(MemoryDesc((b - a,), dtypes.u8), a), pattern) for a, b, pattern in parts]
        for run in runs:
            screen.repeat(*run)
        return runs[:2] if self._is_output else runs

    def inspect(self) -> Tensor | None:
        """Checks every byte that had to stay as it was, and returns an output's values."""
        if self._screen is not None and not self._screen.differs(self._fixed_runs):
            return Resident(self.memory, self._screen) if self._is_output else None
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


class _DirtyBuffer(_Buffer):
    """Its padding starts as poison, although it has values."""

    def _write_values(self, raw: NDArray[numpy.uint8]) -> None:
        padded = numpy.full(self._desc.padded_dims, _element(self._desc.dtype, self._poison))
        padded[tuple(slice(size) for size in self._desc.dims)] = numpy.asarray(self._values)
        host.write(raw, self._padded, padded)


def _poison(dtype: DType) -> int:
    """A byte that makes NaN of a float type, and an unlikely integer."""
    return 0x55 if not dtype.is_float else 0x80 if dtype.name.endswith("fnuz") else 0xFF


def _element(dtype: DType, byte: int) -> NDArray:
    """The value that memory full of `byte` holds."""
    byte = byte if dtype.bits > 4 else (byte & 15) * 0x11
    return host.read(numpy.full(dtype.itemsize, byte, numpy.uint8), MemoryDesc((), dtype))


def _holds(values: NDArray, dtype: DType, byte: int) -> NDArray:
    """Where `values` have exactly the bits of `_element`."""
    bits = f"u{dtype.itemsize}" if dtype.itemsize <= 8 else f"V{dtype.itemsize}"
    return numpy.asarray(values.view(bits) == _element(dtype, byte).view(bits))
