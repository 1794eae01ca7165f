"""The array libraries whose arrays prims reads, allocates and returns: NumPy, CuPy and PyTorch."""

import contextlib
import functools
import math
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from prims.errors import EngineError, InvalidArguments
from prims.memory import host
from prims.memory.desc import MemoryDesc
from prims.memory.dtypes import DType, as_dtype, u8

HOST = -1
"""The device number of host memory. GPUs count from 0."""

Dims = tuple[int, ...]


Allocator = Callable[[int | None], Any]
"""Given a stream, or None for the current one, it returns a new array."""


class ArrayInfo(NamedTuple):
    """What an array says about itself."""

    desc: MemoryDesc
    address: int  # of the element at index 0
    device: int
    writable: bool = True
    lender: "Lender | None" = None


class Lender(NamedTuple):
    """The producer of an array that came through DLPack or `__cuda_array_interface__`. Its allocator is unknown."""

    stream: int | None = None  # where it works on the array, if it has said


class Library(ABC):
    """How to work with one library's arrays. Strides count elements."""

    name: str
    # `probe` as expressions in an array `x`: the address, and then the token without the device.
    EXPRESSIONS: tuple[str, ...] = ()

    @staticmethod
    @abstractmethod
    def probe(array: Any, /) -> tuple[int, Hashable]:
        """The address, and a token that is equal for arrays whose `inspect` differs in nothing else: a tuple that
        starts with the shape and the strides. Runs for every argument of every execution, so it must be cheap."""

    def expressions(self, array: Any) -> tuple[str, ...]:
        """Those of `EXPRESSIONS` that can tell another array from this one."""
        return self.EXPRESSIONS

    def address(self, array: Any) -> int:
        return self.probe(array)[0]

    def is_plain_type(self, kind: type) -> bool:
        """Whether `probe` can be trusted with arrays of this subclass."""
        return True

    @abstractmethod
    def inspect(self, array: Any, likely: MemoryDesc | None = None) -> ArrayInfo:
        """`likely` is a guess at its descriptor, which is quicker to confirm than to build."""

    @abstractmethod
    def _maker(self, dims: Dims, strides: Dims, dtype: DType, device: int) -> Callable[[], Any]:
        """A function that allocates such an array on the current stream."""

    @abstractmethod
    def view(self, owner: Any, address: int, dims: Dims, strides: Dims, dtype: DType, device: int) -> Any:
        """An array over part of `owner`'s memory. With None for that, it keeps nothing alive."""

    @abstractmethod
    def to_host(self, array: Any) -> NDArray:
        """The bytes of a 1-D u8 array, once the work queued on the current stream is done."""

    def fill(self, array: Any, value: int) -> None:
        array.fill(value)

    def current_stream(self, device: int) -> int:
        return 0

    def stream_finder(self, device: int) -> Callable[[int], int]:
        """The quickest function that does what `current_stream` does for this device."""
        return self.current_stream

    def on_stream(self, device: int, stream: int | None) -> AbstractContextManager:
        """Makes `device` and `stream` (None: the one that is current) those of the library's allocations."""
        return contextlib.nullcontext()

    def can_express(self, desc: MemoryDesc) -> bool:
        """Whether one of its arrays can have this type and layout."""
        return desc.is_plain and desc.dtype.bits >= 8

    def empty(self, dims: Dims, strides: Dims, dtype: DType, device: int, stream: int | None = None) -> Any:
        """A dense, uninitialized array from the library's allocator, ready for use on `stream`."""
        return self.allocator(dims, strides, dtype, device)(stream)

    def allocator(self, dims: Dims, strides: Dims, dtype: DType, device: int) -> Allocator:
        """`empty`, prepared for many arrays of one layout."""
        make = self._maker(dims, strides, dtype, device)

        def allocate(stream: int | None) -> Any:
            try:
                if self._is_current(device, stream):
                    return make()
                with self.on_stream(device, stream):
                    return make()
            except Exception as error:
                nbytes = math.prod(dims) * dtype.itemsize
                is_unaddressable = nbytes >= 2**63  # each library refuses that in its own way
                is_exhausted = isinstance(error, MemoryError) or (
                    isinstance(error, RuntimeError) and "memory" in str(error)
                )
                if not (is_unaddressable or is_exhausted):
                    raise
                raise EngineError(
                    f"out of memory on {device_name(device)}: {self.name} could not allocate {nbytes:,} bytes. "
                    "Free some arrays, or split the problem"
                ) from error

        return allocate

    def scratch_allocator(self, nbytes: int, device: int) -> Allocator:
        """For bytes that work on the stream may go on using after the array is dropped."""
        return self.allocator((nbytes,), (1,), u8, device)

    def _is_current(self, device: int, stream: int | None) -> bool:
        """Whether `on_stream` has nothing to change."""
        return device == HOST or stream is None or stream == self.current_stream(device)


class NumPy(Library):
    name = "NumPy"
    _ALIGNMENT = 64  # as much as any kernel asks of a pointer, so that the emulator takes the paths that a GPU takes

    @staticmethod
    def probe(array: Any) -> tuple[int, Hashable]:
        return array.ctypes.data, (array.shape, array.strides, array.dtype, array.flags.writeable, array.__class__)

    def inspect(self, array: Any, likely: MemoryDesc | None = None) -> ArrayInfo:
        if hasattr(array, "mask"):
            raise InvalidArguments("the array has a mask, which prims would ignore: pass its .filled() or .data")
        desc = _numpy_like_desc(array, likely)
        return ArrayInfo(desc, array.ctypes.data, HOST, array.flags.writeable)

    def _maker(self, dims: Dims, strides: Dims, dtype: DType, device: int) -> Callable[[], Any]:
        def make() -> NDArray:
            raw = numpy.empty(math.prod(dims) * dtype.itemsize + self._ALIGNMENT, numpy.uint8)
            return numpy.ndarray(dims, dtype.numpy, raw, -raw.ctypes.data % self._ALIGNMENT, _bytes(strides, dtype))

        return make

    def view(self, owner: Any, address: int, dims: Dims, strides: Dims, dtype: DType, device: int) -> Any:
        return host.array_at(address, dims, _bytes(strides, dtype), dtype.numpy, owner)

    def to_host(self, array: Any) -> NDArray:
        return array


class CuPy(Library):
    name = "CuPy"
    EXPRESSIONS = "x.data.ptr", "x.shape", "x.strides", "x.dtype"

    def __init__(self) -> None:
        self.cupy = import_cupy()
        self._get_stream = self.cupy.cuda.get_current_stream
        self._captured: list[Any] = []

    @staticmethod
    def probe(array: Any) -> tuple[int, Hashable]:
        data = array.data
        return data.ptr, (array.shape, array.strides, array.dtype, data.device_id)

    def address(self, array: Any) -> int:
        return array.data.ptr

    def inspect(self, array: Any, likely: MemoryDesc | None = None) -> ArrayInfo:
        desc = _numpy_like_desc(array, likely)
        return ArrayInfo(desc, array.data.ptr, array.data.device_id)

    def _maker(self, dims: Dims, strides: Dims, dtype: DType, device: int) -> Callable[[], Any]:
        ndarray, alloc = self.cupy.ndarray, self.cupy.cuda.alloc
        item, nbytes, byte_strides = dtype.numpy, math.prod(dims) * dtype.itemsize, _bytes(strides, dtype)
        return lambda: ndarray(dims, item, alloc(nbytes), byte_strides)

    def _is_current(self, device: int, stream: int | None) -> bool:
        return self.cupy.cuda.runtime.getDevice() == device and stream in (None, self._get_stream(device).ptr)

    def view(self, owner: Any, address: int, dims: Dims, strides: Dims, dtype: DType, device: int) -> Any:
        low, high = MemoryDesc(dims, dtype, strides=strides).byte_reach
        memory = self.cupy.cuda.UnownedMemory(address + low, high - low, owner, device)
        return self.cupy.ndarray(dims, dtype.numpy, self.cupy.cuda.MemoryPointer(memory, -low), _bytes(strides, dtype))

    def to_host(self, array: Any) -> NDArray:
        with array.device:  # the copy goes on the current device's stream
            return array.get()

    def current_stream(self, device: int) -> int:
        return self._get_stream(device).ptr

    def on_stream(self, device: int, stream: int | None) -> AbstractContextManager:
        cuda = self.cupy.cuda
        if self._is_current(device, stream):
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        stack.enter_context(cuda.Device(device))
        if stream is not None:
            stack.enter_context(cuda.Stream.from_external(_StreamHandle(stream)) if stream else cuda.Stream.null)
        return stack

    def scratch_allocator(self, nbytes: int, device: int) -> Allocator:
        allocate, runtime = super().scratch_allocator(nbytes, device), self.cupy.cuda.runtime

        def allocate_and_keep(stream: int | None) -> Any:
            array = allocate(stream)
            if stream and runtime.streamIsCapturing(stream):
                self._captured.append(array)  # CuPy's pool would hand it out again while the graph still writes to it
            return array

        return allocate_and_keep

    def can_express(self, desc: MemoryDesc) -> bool:
        return super().can_express(desc) and not desc.dtype.long_name.startswith("float8")


class PyTorch(Library):
    name = "PyTorch"
    EXPRESSIONS = "x.data_ptr()", "x.shape", "x.stride()", "x.dtype", "x.is_neg()", "x.requires_grad", "x.is_conj()"

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]

    @staticmethod
    def probe(x: Any) -> tuple[int, Hashable]:
        return x.data_ptr(), (x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg(), x.is_conj(), x.requires_grad)

    def expressions(self, array: Any) -> tuple[str, ...]:
        return self.EXPRESSIONS if array.is_complex() else self.EXPRESSIONS[:-1]

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def is_plain_type(self, kind: Any) -> bool:
        return kind.__torch_dispatch__ is self.torch.Tensor.__torch_dispatch__

    def inspect(self, array: Any, likely: MemoryDesc | None = None) -> ArrayInfo:
        if not self.is_plain_type(type(array)):
            raise InvalidArguments(
                f"a {type(array).__name__} only stands for data: pass the tensor that it wraps, or use prims.torch"
            )
        if not (array.is_cuda or array.is_cpu) or array.layout != self.torch.strided or array.is_nested:
            form = "nested" if array.is_nested else array.layout
            raise InvalidArguments(f"a {form} tensor on {array.device} is not a dense CPU or GPU array")
        try:
            has_memory = array.untyped_storage().data_ptr()
        except RuntimeError:
            raise InvalidArguments(
                "the tensor belongs to vmap or another torch.func transform: use prims.torch"
            ) from None
        if not has_memory and array.numel():
            raise InvalidArguments("the tensor has no memory: its storage is empty")
        if array.is_neg():
            raise InvalidArguments("the tensor is lazily negated: call .resolve_neg() on it")
        if array.is_conj():
            raise InvalidArguments("the tensor is lazily conjugated: call .resolve_conj() on it")
        dims, strides = array.shape, array.stride()
        if not (likely and _is_exactly(likely, dims, array.dtype) and likely.strides == strides):
            likely = _strided(dims, array.dtype, strides)
        return ArrayInfo(likely, array.data_ptr(), array.get_device())

    def _maker(self, dims: Dims, strides: Dims, dtype: DType, device: int) -> Callable[[], Any]:
        where, item = "cpu" if device == HOST else device, getattr(self.torch, dtype.long_name)
        return functools.partial(self.torch.empty_strided, dims, strides, dtype=item, device=where)

    def view(self, owner: Any, address: int, dims: Dims, strides: Dims, dtype: DType, device: int) -> Any:
        storage = self._unowned(address, dims, strides, dtype, device) if owner is None else owner.untyped_storage()
        first, misaligned = divmod(address - storage.data_ptr(), dtype.itemsize)
        if misaligned or min(strides, default=0) < 0:
            raise InvalidArguments(f"PyTorch cannot view {dtype} data with strides {strides} at {address:#x}")
        return self._maker((0,), (1,), dtype, device)().set_(storage, first, dims, strides)

    def _unowned(self, address: int, dims: Dims, strides: Dims, dtype: DType, device: int) -> Any:
        count = 1 + sum(map(operator.mul, dims, strides)) - sum(strides)
        where = self.torch.device("cpu" if device == HOST else device)
        return self.torch._C._construct_storage_from_data_pointer(address, where, count * dtype.itemsize)

    def to_host(self, array: Any) -> NDArray:
        return array.cpu().numpy()

    def fill(self, array: Any, value: int) -> None:
        array.fill_(value)

    def current_stream(self, device: int) -> int:
        return self.stream_finder(device)(device)

    def stream_finder(self, device: int) -> Callable[[int], int]:
        # The public torch.cuda.current_stream() builds a Stream object, which costs half as much as a launch.
        return super().current_stream if device == HOST else self.torch._C._cuda_getCurrentRawStream

    def on_stream(self, device: int, stream: int | None) -> AbstractContextManager:
        if self._is_current(device, stream):
            return contextlib.nullcontext()
        cuda = self.torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device))

    def can_express(self, desc: MemoryDesc) -> bool:
        return super().can_express(desc) and min(desc.strides, default=0) >= 0


class _StreamHandle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache
def _instance(cls: type[Library]) -> Library:
    return cls()


def library_of(value: object) -> Library | None:
    """The library that `value` is an array of."""
    return _library_of_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _library_of_type(kind: type) -> Library | None:
    # This imports nothing: an array's library is already loaded.
    for module, name, cls in (("numpy", "ndarray", NumPy), ("cupy", "ndarray", CuPy), ("torch", "Tensor", PyTorch)):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return _instance(cls)
    return None


def as_bits(array: Any) -> Any:
    """For an array whose bytes alone matter: a view under a type that prims has, if it is of a wide integer type."""
    name = str(getattr(array, "dtype", "")).removeprefix("torch.")
    if name not in ("uint32", "uint64") or not (library := library_of(array)):
        return array
    floating = "float" + name[-2:]
    return array.view(getattr(library.torch, floating) if isinstance(library, PyTorch) else floating)


def default_library(device: int) -> Library:
    """NumPy on the host, CuPy on a GPU."""
    return _instance(NumPy if device == HOST else CuPy)


def import_cupy() -> Any:
    """The `cupy` module, or an error that says how to get it."""
    try:
        import cupy
    except ImportError as error:
        cause = "CuPy is not installed" if error.name == "cupy" else f"CuPy failed to import ({str(error).strip()})"
        raise EngineError(
            f"{cause}. In the prims checkout, run `pip install '.[cuda13]'` for an NVIDIA driver of version 580 or "
            "later, '.[cuda12]' for an older one or a GPU before sm_75, or '.[rocm]' for AMD"
        ) from error
    return cupy


def stream_handle(stream: Any) -> int:
    """The driver's handle for a CuPy or PyTorch stream, an object with `__cuda_stream__`, or an integer."""
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    for attribute in ("ptr", "cuda_stream"):
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InvalidArguments(f"stream must be a CuPy or PyTorch stream, or a handle, not {stream!r}")


def is_traced() -> bool:
    """Whether `torch.compile` is tracing the caller. It must have been imported."""
    return sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a graph break, within which `torch.compile` traces nothing."""
    return sys.modules["torch"].compiler.disable(function)


def device_name(device: int) -> str:
    return "the host" if device == HOST else f"gpu:{device}"


def _is_exactly(desc: MemoryDesc, dims: Dims, dtype: Any) -> bool:
    """Whether `desc` is that of an array of these dims and this type, if the strides agree too."""
    return (
        desc.dims == dims
        and desc.dtype == as_dtype(dtype)
        and desc.dtype.bits >= 8
        and desc.is_plain
        and not desc.offset
    )


def _numpy_like_desc(array: Any, likely: MemoryDesc | None) -> MemoryDesc:
    if (
        likely
        and _is_exactly(likely, array.shape, array.dtype)
        and _bytes(likely.strides, likely.dtype) == array.strides
    ):
        return likely
    return desc_from_byte_strides(array.shape, array.strides, array.dtype)


@functools.lru_cache(maxsize=1024)
def _strided(dims: Dims, dtype: Any, strides: Dims) -> MemoryDesc:
    if str(dtype).endswith("_x2"):
        return desc_of_pairs(dims, strides, as_dtype(dtype))
    return MemoryDesc(dims, dtype, strides=strides)


def desc_of_pairs(shape: Dims, strides: Dims, dtype: DType) -> MemoryDesc:
    """The descriptor of an array whose every element is two 4-bit values, neighbours along its contiguous axis."""
    contiguous = [axis for axis, stride in enumerate(strides) if stride == 1]
    if not contiguous:
        raise InvalidArguments(f"an array of {dtype} pairs needs an axis with stride 1, but has strides {strides}")
    paired = max(contiguous, key=lambda axis: (shape[axis] > 1, axis))
    dims = [2 * size if axis == paired else size for axis, size in enumerate(shape)]
    return MemoryDesc(dims, dtype, strides=[1 if axis == paired else 2 * step for axis, step in enumerate(strides)])


@functools.lru_cache(maxsize=1024)
def desc_from_byte_strides(shape: Dims, strides: Dims | None, dtype: Any) -> MemoryDesc:
    """The descriptor of an array that counts its strides in bytes. None means row-major."""
    element = as_dtype(dtype)
    if element.bits < 8:
        raise InvalidArguments(f"an array of {dtype} is not packed: convert it to 8 bits, then reorder to {element}")
    if strides is None:
        return MemoryDesc(shape, element)
    if any(stride % element.itemsize and n > 1 for stride, n in zip(strides, shape, strict=True)):
        raise InvalidArguments(f"byte strides {strides} are not whole {element} elements: copy the array")
    return MemoryDesc(shape, element, strides=[stride // element.itemsize for stride in strides])


def _bytes(strides: Dims, dtype: DType) -> Dims:
    return tuple([stride * dtype.itemsize for stride in strides])
