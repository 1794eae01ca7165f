"""Exchanging arrays with any other library, through DLPack or `__cuda_array_interface__`."""

import ctypes
from typing import Any

import numpy

from prims.errors import InvalidArguments
from prims.memory import dtypes
from prims.memory.desc import MemoryDesc
from prims.memory.libraries import (
    HOST,
    ArrayInfo,
    Lender,
    default_library,
    desc_from_byte_strides,
    desc_of_pairs,
    import_cupy,
)

_DL_CPU, _DL_CUDA, _DL_CUDA_HOST, _DL_ROCM, _DL_ROCM_HOST, _DL_CUDA_MANAGED = 1, 2, 3, 10, 11, 13
_DL_READ_ONLY, _DL_IS_COPIED, _DL_IS_PADDED = 1, 2, 4
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")  # their capsules have no flag that says so
_DL_TYPES = {  # (type code, bits)
    (0, 8): dtypes.s8,
    (0, 16): dtypes.s16,
    (0, 32): dtypes.s32,
    (0, 64): dtypes.s64,
    (1, 8): dtypes.u8,
    (1, 16): dtypes.u16,
    (2, 16): dtypes.f16,
    (2, 32): dtypes.f32,
    (2, 64): dtypes.f64,
    (4, 16): dtypes.bf16,
    (5, 64): dtypes.c64,
    (5, 128): dtypes.c128,
    (6, 8): dtypes.boolean,
    (10, 8): dtypes.f8_e4m3,
    (11, 8): dtypes.f8_e4m3fnuz,
    (12, 8): dtypes.f8_e5m2,
    (13, 8): dtypes.f8_e5m2fnuz,
    (14, 8): dtypes.e8m0,
    (17, 4): dtypes.f4_e2m1,
}
_LEGACY_STREAM = 1  # both protocols write CUDA's null stream as 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def import_array(array: Any, stream: int | None) -> tuple[ArrayInfo, object]:
    """Describes `array` and orders `stream` (None: CuPy's current one) after the work that produces it.

    The second result keeps the memory alive.
    """
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_cuda_interface(array.__cuda_array_interface__, stream), array
    raise InvalidArguments(
        f"a {type(array).__name__} is not an array: pass a prims.Memory, a NumPy, CuPy or PyTorch array, or an object "
        "with DLPack or __cuda_array_interface__"
    )


def device_of(array: Any) -> int | None:
    """Where `import_array` will find `array`, or None if it is no array."""
    if hasattr(array, "__dlpack__"):
        return _dlpack_device(array)[1]
    if hasattr(array, "__cuda_array_interface__"):
        return _device_at(array.__cuda_array_interface__["data"][0])
    return None


def retyped(capsule: object, dtype: dtypes.DType) -> object:
    """A DLPack capsule of integers, changed to say that they are elements of `dtype`, or pairs of 4-bit ones."""
    tensor = _contents(capsule)[0]
    tensor.code, tensor.bits = next(key for key, each in _DL_TYPES.items() if each == dtype)
    tensor.lanes = 2 if dtype.bits == 4 else 1
    return capsule


def cuda_interface(info: ArrayInfo, stream: int) -> dict[str, Any]:
    """`__cuda_array_interface__` for plain GPU memory whose pending work is on `stream`."""
    desc = info.desc
    return {
        "version": 3,
        "shape": desc.dims,
        "strides": tuple(stride * desc.dtype.itemsize for stride in desc.strides),
        "typestr": desc.dtype.numpy.str,
        "data": (info.address if desc.size else 0, not info.writable),
        "stream": stream or _LEGACY_STREAM,
    }


def _dlpack_device(array: Any) -> tuple[int, int]:
    """DLPack's type for the device, and our number."""
    device_type, device = array.__dlpack_device__()
    if device_type in (_DL_CPU, _DL_CUDA_HOST, _DL_ROCM_HOST):
        return device_type, HOST
    if device_type not in (_DL_CUDA, _DL_CUDA_MANAGED, _DL_ROCM):
        raise InvalidArguments(f"the array is on DLPack device type {int(device_type)}, not on a CPU, CUDA or ROCm")
    if device_type == _DL_CUDA_MANAGED:  # its number is always 0. The stream -1 asks for no ordering
        capsule = _capsule(array, stream=-1)
        device = _device_at(_contents(capsule)[0].data)
    return device_type, device


def _device_at(address: int) -> int:
    runtime = import_cupy().cuda.runtime
    return runtime.pointerGetAttributes(address).device if address else runtime.getDevice()


def _from_dlpack(array: Any, stream: int | None) -> tuple[ArrayInfo, object]:
    device_type, device = _dlpack_device(array)
    options: dict[str, int] = {}
    if device != HOST:
        stream = default_library(device).current_stream(device) if stream is None else stream
        options["stream"] = stream if device_type == _DL_ROCM else stream or _LEGACY_STREAM
    with default_library(device).on_stream(device, None):  # a producer waits for the current device's stream
        capsule = _capsule(array, **options)  # left unconsumed, so that its own destructor releases the array

    tensor, flags = _contents(capsule)
    writable = not flags & (_DL_READ_ONLY | _DL_IS_COPIED) and type(array).__module__.split(".")[0] not in _IMMUTABLE
    dtype = _DL_TYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes not in (1, 8 // dtype.bits) or (dtype.bits < 8 and flags & _DL_IS_PADDED):
        raise InvalidArguments(f"the array's DLPack type (code {tensor.code}, {tensor.bits} bits) is not a prims dtype")
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    desc = MemoryDesc(tensor.shape[: tensor.ndim], dtype, strides=strides)
    if tensor.lanes == 2:
        desc = desc_of_pairs(desc.dims, desc.strides, dtype)
    return ArrayInfo(desc, tensor.data + tensor.byte_offset, device, writable, Lender()), capsule


def _capsule(array: Any, **options: int) -> object:
    try:
        return array.__dlpack__(**options, max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options)
    except BufferError as error:
        raise InvalidArguments(f"the array cannot be shared through DLPack: {error}") from None


def _contents(capsule: object) -> tuple[_Tensor, int]:
    """The tensor, which lives as long as the capsule, and its flags."""
    address = _capsule_pointer(capsule, name := _capsule_name(capsule))
    if name != b"dltensor_versioned":
        return _Tensor.from_address(address), 0
    managed = _VersionedTensor.from_address(address)
    return managed.tensor, managed.flags


def _from_cuda_interface(interface: dict[str, Any], stream: int | None) -> ArrayInfo:
    if interface.get("mask") is not None:
        raise InvalidArguments("the array has a mask, which prims would ignore")
    cuda = import_cupy().cuda
    address, read_only = interface["data"]
    device = _device_at(address)
    stream = default_library(device).current_stream(device) if stream is None else stream
    if (producer := interface.get("stream")) not in (None, stream or _LEGACY_STREAM):
        with cuda.Device(device):
            event = cuda.Event(disable_timing=True)
            cuda.runtime.eventRecord(event.ptr, producer)
            cuda.runtime.streamWaitEvent(stream, event.ptr)
    strides = None if interface.get("strides") is None else tuple(interface["strides"])
    desc = desc_from_byte_strides(tuple(interface["shape"]), strides, numpy.dtype(interface["typestr"]))
    return ArrayInfo(desc, address, device, not read_only, Lender(producer))
