"""`Memory`: a descriptor and the buffer that it describes."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy
from numpy.typing import ArrayLike, NDArray

from prims.errors import InvalidArguments
from prims.memory import dtypes, foreign, host
from prims.memory.desc import MemoryDesc
from prims.memory.libraries import (
    HOST,
    ArrayInfo,
    Lender,
    Library,
    as_bits,
    default_library,
    desc_of_pairs,
    device_name,
    library_of,
    stream_handle,
)


class _HasDevice(Protocol):
    @property
    def device(self) -> int: ...


class Memory:
    """A tensor in any layout. `buffer` is a dense array of any type, or a host buffer such as a `bytearray`; its
    bytes are used as they are, with no copy."""

    __slots__ = ("address", "buffer", "desc", "device", "lender", "library", "owner", "token", "writable")

    desc: MemoryDesc
    buffer: Any
    address: int  # of the byte that holds the element at index 0
    device: int
    library: Library  # whose allocator and stream go with it
    writable: bool
    owner: Any  # what keeps it alive
    lender: Lender | None
    token: Hashable  # as in `Library.probe`

    def __init__(self, desc: MemoryDesc, buffer: Any) -> None:
        _require_concrete(desc)
        is_bytes = isinstance(buffer, bytes | bytearray | memoryview)
        if is_bytes and not memoryview(buffer).c_contiguous:
            raise InvalidArguments("a buffer must be contiguous, but this memoryview is not")
        whole = Memory.of(numpy.frombuffer(buffer, numpy.uint8) if is_bytes else as_bits(buffer))
        if whole.desc.reach != (0, whole.desc.size) or whole.desc.may_overlap_itself:
            raise InvalidArguments(f"a buffer must be contiguous, but this one is {whole.desc}")
        available = whole.desc.byte_reach[1]
        if desc.nbytes > available:
            raise InvalidArguments(f"{desc} needs {desc.nbytes} bytes, but the buffer has {available}")
        if desc.offset + desc.reach[0] < 0:
            raise InvalidArguments(f"{desc} reaches before its buffer: it needs an offset of {-desc.reach[0]}")
        address = whole.address + _start(desc)
        self._hold(
            ArrayInfo(desc, address, whole.device, whole.writable, whole.lender), buffer, whole.library, whole.owner
        )

    @staticmethod
    def of(array: Any, stream: Any = None, likely: MemoryDesc | None = None) -> "Memory":
        """`array` with its own shape as dims and its own strides as layout.

        `stream` is the one that will use it, and `likely` a guess at its descriptor.
        """
        if isinstance(array, Memory):
            return array
        if library := library_of(array):
            return Memory._make(library.inspect(array, likely), array, library, array)
        info, owner = foreign.import_array(array, None if stream is None else stream_handle(stream))
        return Memory._make(info, array, default_library(info.device), owner)

    @staticmethod
    def empty(desc: MemoryDesc, engine: _HasDevice) -> "Memory":
        """Allocates on `engine`. The values are arbitrary, and any padding is zero."""
        device = _device_of(engine)
        memory = Memory.allocate(desc, default_library(device), device)
        if desc.padded_dims != desc.dims:
            with memory.library.on_stream(device, None):
                memory.buffer.fill(0)
        return memory

    @staticmethod
    def allocate(desc: MemoryDesc, library: Library, device: int, stream: int | None = None) -> "Memory":
        """Uninitialized memory from `library`'s allocator, for use on `stream`."""
        _require_concrete(desc)
        lead = max(0, -(desc.offset + desc.reach[0]) * desc.dtype.bits + 7) // 8  # negative strides reach back
        tail = (
            -(lead + desc.nbytes) % 4 if desc.dtype.bits < 8 and device != HOST else 0
        )  # a GPU stores a nibble by word
        buffer = library.empty((lead + desc.nbytes + tail,), (1,), dtypes.u8, device, stream)
        address = library.probe(buffer)[0] + lead + _start(desc)
        return Memory._make(ArrayInfo(desc, address, device), buffer, library, buffer)

    @staticmethod
    def constant(value: NDArray, library: Library, device: int, stream: int) -> "Memory":
        """One element, for work on `stream`. A kernel writes it, since a graph cannot capture a copy from the host."""
        desc = MemoryDesc(value.shape, value.dtype)
        memory, bits = (
            Memory(desc, library.scratch_allocator(value.nbytes, device)(stream)),
            _integers_like(desc.dtype.component),
        )
        with library.on_stream(device, stream):
            for index, word in enumerate(value.reshape(1).view(bits.numpy).tolist()):
                library.fill(memory._array(memory.address + index * bits.itemsize, (1,), (1,), bits), word)
        return memory

    @property
    def shape(self) -> tuple[int, ...]:
        """`desc.dims`."""
        return self.desc.dims

    def view(self, desc: MemoryDesc) -> "Memory":
        """The same memory under another descriptor, such as `self.desc` permuted, reshaped or cut to a submemory.

        Both descriptors count their offsets from the same byte. The new one must not reach beyond this one.
        """
        _require_concrete(desc)
        shift = _start(desc) - _start(self.desc)
        (low, high), (own_low, own_high) = desc.byte_reach, self.desc.byte_reach
        if desc.size and not own_low <= shift + low < shift + high <= own_high:
            raise InvalidArguments(
                f"{desc} is no view of {self.desc}: it reaches the bytes from {_start(desc) + low} to "
                f"{_start(desc) + high}, outside {_start(self.desc) + own_low} to {_start(self.desc) + own_high}"
            )
        return self.reinterpret(desc, shift)

    def reinterpret(self, desc: MemoryDesc, byte_offset: int = 0) -> "Memory":
        """Another descriptor for the same memory, with its index 0 at `byte_offset` from this one's. Unchecked."""
        info = ArrayInfo(desc, self.address + byte_offset, self.device, self.writable, self.lender)
        return Memory._make(info, self.buffer, self.library, self.owner)

    def read_only(self) -> "Memory":
        """The same memory, which no call takes as an output."""
        info = ArrayInfo(self.desc, self.address, self.device, False, self.lender)
        return Memory._make(info, self.buffer, self.library, self.owner)

    def owned_by(self, owner: Any) -> "Memory":
        """The same memory, kept alive by `owner` alone."""
        info = ArrayInfo(self.desc, self.address, self.device, self.writable, self.lender)
        return Memory._make(info, owner, self.library, owner)

    def borrowed(self, library: Library | None = None) -> "Memory":
        """The same memory with no `buffer`, so it keeps nothing alive. `library` is the kind of array that it gives."""
        info = ArrayInfo(self.desc, self.address, self.device, self.writable)
        return Memory._make(info, None, library or self.library, None)

    def to(self, device: _HasDevice | int, stream: Any = None) -> "Memory":
        """This memory if it is on `device`, which is an engine or its `device`, or else a byte-for-byte copy there.

        `stream` is the one that will use the copy.
        """
        device = device if isinstance(device, int) else _device_of(device)
        if device == self.device:
            return self
        stream = None if stream is None else stream_handle(stream)
        copy = Memory.allocate(self.desc, default_library(device), device, stream)
        raw = self.host_bytes()
        if device == HOST:
            copy.raw()[:] = raw
        else:
            with copy.library.on_stream(device, stream):
                copy.raw().set(raw)
        return copy

    def to_numpy(self) -> NDArray:
        """The values in logical order. Plain host memory gives a view, and anything else a copy."""
        values = host.read(self.host_bytes(), self.desc)
        values.flags.writeable = self.writable
        return values

    def to_array(self) -> Any:
        """A view in logical order as its library's array, or this `Memory` if no such array can express it."""
        if not self.library.can_express(self.desc):
            return self
        return self._array(self.address, self.desc.dims, self.desc.strides, self.desc.dtype)

    def physical(self) -> Any:
        """A view whose axes are in physical order, blocks last. A type that the library lacks shows as u8, and a
        4-bit type as bytes that each hold two values of the last axis."""
        desc = self.desc
        shape = [size for _, size, _ in host.physical_axes(desc)]
        strides = [stride for _, _, stride in host.physical_axes(desc)]
        if desc.dtype.bits == 4:
            if not shape or strides[-1] != 1 or any(n % 2 for n in (desc.offset, shape[-1], *strides[:-1])):
                return self.raw()
            shape, strides = [*shape[:-1], shape[-1] // 2], [*(stride // 2 for stride in strides[:-1]), 1]
        dtype = desc.dtype if self.library.can_express(MemoryDesc((), desc.dtype)) else dtypes.u8
        return self._array(self.address, tuple(shape), tuple(strides), dtype)

    def raw(self) -> Any:
        """A 1-D u8 view from the lowest byte that it touches to the highest, gaps included."""
        low, high = self.desc.byte_reach
        return self._array(self.address + low, (high - low,), (1,), dtypes.u8)

    def host_bytes(self) -> NDArray[numpy.uint8]:
        """`raw()` as a NumPy array: a view of host memory, or a copy of a GPU's."""
        low, high = self.desc.byte_reach
        if self.device == HOST or low == high:
            return host.array_at(self.address + low, (high - low,), (1,), numpy.dtype(numpy.uint8), self.owner)
        return self.library.to_host(self.raw())

    def assign(self, values: ArrayLike) -> None:
        """Stores host `values`, given in logical order and of the NumPy type `desc.dtype.numpy`. Padding becomes 0."""
        values = numpy.asarray(values)
        if values.shape != self.desc.dims or values.dtype != self.desc.dtype.numpy:
            raise InvalidArguments(f"cannot assign {values.dtype} values of shape {values.shape} to {self.desc}")
        if not self.writable:
            raise InvalidArguments("cannot assign to read-only memory")
        is_replaced = self.device != HOST and self.desc.is_dense and self.desc.dtype.bits > 4  # it has no gaps to keep
        low, high = self.desc.byte_reach
        raw = numpy.empty(high - low, numpy.uint8) if is_replaced else self.host_bytes()
        host.write(raw, self.desc, values)
        if self.device != HOST and raw.size:
            cupy = default_library(self.device)
            with cupy.on_stream(self.device, self.library.current_stream(self.device)):
                cupy.view(self.owner, self.address + low, raw.shape, (1,), dtypes.u8, self.device).set(raw)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        """NumPy would otherwise wrap this in an array of objects, which compares unequal to everything."""
        raise TypeError(f"{self!r} is no NumPy array: use its .to_numpy(), .to_array() or .physical()")

    def __dlpack__(self, **options: Any) -> object:
        """Its library exports the bits, which orders the consumer's stream and keeps them alive, whatever the type."""
        dims, strides = self.desc.dims, self.desc.strides
        if self.desc.dtype == dtypes.f4_e2m1 and 1 in strides and not self.desc.offset % 2:
            paired = max(range(len(dims)), key=lambda axis: (strides[axis] == 1, dims[axis]))
            dims = tuple(size // 2 if axis == paired else size for axis, size in enumerate(dims))
            strides = tuple(1 if axis == paired else step // 2 for axis, step in enumerate(strides))
            is_whole = desc_of_pairs(dims, strides, dtypes.f4_e2m1) == MemoryDesc(
                self.desc.dims, dtypes.f4_e2m1, strides=self.desc.strides
            )
        else:
            is_whole = self.desc.dtype.bits >= 8
        if not (self.desc.is_plain and is_whole):
            raise BufferError(f"DLPack cannot express {self.desc}: reorder it to a plain layout of whole bytes")
        carrier = self.desc.dtype if self.desc.dtype.is_complex else _integers_like(self.desc.dtype)
        bits = self._array(self.address, dims, strides, carrier)
        with default_library(self.device).on_stream(self.device, None):
            return foreign.retyped(bits.__dlpack__(**options), self.desc.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.raw().__dlpack_device__()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device == HOST or not self.desc.is_plain or self.desc.dtype.bits < 8:
            raise AttributeError(f"{self!r} is not a plain array on a GPU")
        info = ArrayInfo(self.desc, self.address, self.device, self.writable)
        return foreign.cuda_interface(info, self.library.current_stream(self.device))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        """PyTorch's functions, such as the `copy_` of `load_state_dict`, take it as a tensor."""
        torch = sys.modules["torch"]
        args, kwargs = torch.utils._pytree.tree_map_only(Memory, torch.from_dlpack, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<prims.Memory {self.desc} on {device_name(self.device)}>"

    def __reduce__(self) -> tuple:
        return _restore, (self.desc, self.host_bytes().tobytes(), self.device)

    def _array(self, address: int, dims: tuple[int, ...], strides: tuple[int, ...], dtype: dtypes.DType) -> Any:
        if 0 in dims:
            return self.library.empty(dims, MemoryDesc(dims, dtype).strides, dtype, self.device)
        view = self.library.view(self.owner, address, dims, strides, dtype, self.device)
        if not self.writable and isinstance(view, numpy.ndarray):
            view.flags.writeable = False
        return view

    @staticmethod
    def _make(info: ArrayInfo, buffer: Any, library: Library, owner: Any) -> "Memory":
        memory = object.__new__(Memory)
        memory._hold(info, buffer, library, owner)
        return memory

    def _hold(self, info: ArrayInfo, buffer: Any, library: Library, owner: Any) -> None:
        self.desc, self.address, self.device, self.writable, self.lender = info
        self.buffer, self.library, self.owner = buffer, library, owner
        desc, is_tracked = self.desc, getattr(owner, "requires_grad", False)
        origin = self.device, self.writable, library, self.lender is None, is_tracked
        self.token = desc.dims, desc.strides, desc.offset, desc.form, origin


Probe = Callable[[Any], tuple[Any, Hashable]]


class _Probes(dict[type, Probe]):
    """`PROBES[type(x)](x)` is `Library.probe` for whatever `x` is. A foreign array raises KeyError."""

    def learn(self, value: object) -> bool:
        """Adds the type of `value`, if it is an array of one of the libraries."""
        if (library := library_of(value)) and library.is_plain_type(type(value)):
            self[type(value)] = library.probe
        return type(value) in self


PROBES = _Probes({Memory: lambda m: (m.address, m.token)})


def _require_concrete(desc: object) -> None:
    if not isinstance(desc, MemoryDesc):
        raise InvalidArguments(f"desc must be a prims.MemoryDesc, not {desc!r}")
    if desc.is_any:
        raise InvalidArguments(f"memory cannot have the layout {desc}: ask the PrimitiveDesc with pd.desc(name)")


def _integers_like(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.as_dtype(f"s{8 * dtype.itemsize}")


def _start(desc: MemoryDesc) -> int:
    """The byte of its buffer that holds the element at index 0."""
    return desc.offset * desc.dtype.bits // 8


def _device_of(engine: _HasDevice) -> int:
    if not isinstance(getattr(engine, "device", None), int):
        raise InvalidArguments(f"engine must be a prims.Engine, such as prims.Engine('cpu'), not {engine!r}")
    return engine.device


def _restore(desc: MemoryDesc, data: bytes, device: int) -> Memory:
    memory = Memory.allocate(desc, default_library(HOST), HOST)
    memory.raw()[:] = numpy.frombuffer(data, numpy.uint8)
    return memory.to(device)
