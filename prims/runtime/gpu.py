"""Finds a GPU through CuPy, and opens the back end that goes with CuPy's build."""

import dataclasses
import importlib
import re

from prims.errors import EngineError, InvalidArguments
from prims.memory.libraries import import_cupy
from prims.runtime.backend import Backend
from prims.runtime.features import capability
from prims.runtime.target import Target


def open_backend(argument: str) -> Backend:
    if not (parts := re.fullmatch(r"(\d*)(?:(?:^|:)(sm_\w+))?", argument)):
        raise InvalidArguments(
            f"a GPU is named by its index, as in 'gpu:0', and one that runs an earlier NVIDIA target's kernels as in "
            f"'gpu:0:sm_75', not 'gpu:{argument}'"
        )
    earlier = Target.named(parts[2]) if parts[2] else None
    index, runtime = int(parts[1] or 0), import_cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        driver = "ROCm and its amdgpu driver" if runtime.is_hip else "an NVIDIA driver that is as new as CuPy's CUDA"
        raise EngineError(f"CuPy finds no usable GPU ({error}). This needs a GPU and {driver}") from error
    if index >= count:
        raise EngineError(f"there is no gpu:{index}: this process sees {count} GPU{'' if count == 1 else 's'}")
    module = importlib.import_module("prims.runtime." + ("rocm" if runtime.is_hip else "cuda"))
    backend: Backend = module.open_device(index, count)
    if earlier and earlier.arch != backend.target.arch:
        backend.target = _through_ptx(earlier, backend)
        backend.name += f":{earlier.arch}"
        backend.description += f" as {earlier.arch}"
    return backend


def _through_ptx(earlier: Target, backend: Backend) -> Target:
    """`earlier`, with no more SMs or shared memory than the GPU has."""
    own = backend.target
    if own.vendor != "nvidia" or earlier.features.wgmma or capability(earlier.arch) > capability(own.arch):
        raise EngineError(
            f"{backend.name} is a {own.arch}, which cannot run the PTX of {earlier.arch}. Only a later NVIDIA GPU can, "
            f"and sm_90a's runs nowhere else. 'emulator:{earlier.arch}' runs those kernels on the host"
        )
    sm_count, shared_bytes = min(earlier.sm_count, own.sm_count), min(earlier.shared_bytes, own.shared_bytes)
    return dataclasses.replace(earlier, sm_count=sm_count, shared_bytes=shared_bytes, runs_on=own.arch)
