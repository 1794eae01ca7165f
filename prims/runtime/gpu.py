"""Finds a GPU through CuPy, and opens the back end that goes with CuPy's build."""

import importlib

from prims.errors import EngineError, InvalidArguments
from prims.memory.libraries import import_cupy
from prims.runtime.backend import Backend


def open_backend(argument: str) -> Backend:
    if argument and not argument.isdecimal():
        raise InvalidArguments(f"a GPU is named by its index, as in 'gpu:0', not 'gpu:{argument}'")
    index, runtime = int(argument or 0), import_cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        driver = "ROCm and its amdgpu driver" if runtime.is_hip else "an NVIDIA driver that is as new as CuPy's CUDA"
        raise EngineError(f"CuPy finds no usable GPU ({error}). This needs a GPU and {driver}") from error
    if index >= count:
        raise EngineError(f"there is no gpu:{index}: this process sees {count} GPU{'' if count == 1 else 's'}")
    return importlib.import_module("prims.runtime." + ("rocm" if runtime.is_hip else "cuda")).open_device(index, count)
