"""NVRTC, which makes cubins for NVIDIA's targets."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from prims.errors import EngineError
from prims.runtime.compilers.compiler import MAIN_FILE, Job, Output, Rejected, fingerprint
from prims.runtime.target import Target

_WHEEL_LIBRARIES = ("nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")


class Nvrtc:
    name = "NVRTC"
    prelude = ""

    def __init__(self, target: Target) -> None:
        self._arch = target.arch

    def options(self, requested: tuple[str, ...]) -> tuple[str, ...]:
        # Subnormals are kept and division is exact unless a source asks otherwise: those are NVRTC's defaults.
        standard = () if any(option.startswith(("-std", "--std")) for option in requested) else ("-std=c++17",)
        return (f"-arch={self._arch}", *standard, "-default-device", "--ptxas-options=-v", *requested)

    def identities(self) -> Iterator[str]:
        # Loading NVRTC takes far longer than the rest of a cache hit, so first try the library that pip installed.
        yield from _wheel_identities()
        yield _loaded_identity()

    def compile(self, job: Job) -> Output:
        nvrtc = _bindings()
        options = [option.encode() for option in job.options]
        if nvrtc.nvrtcVersion()[1:] >= (12, 9):
            # NVRTC's own cache would start the driver, which a later fork cannot survive, and omit ptxas's report.
            options.append(b"--no-cache")
        names, texts = [name.encode() for name in job.headers], [text.encode() for text in job.headers.values()]
        program = _check(nvrtc.nvrtcCreateProgram(job.text.encode(), MAIN_FILE.encode(), len(names), texts, names))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace")
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise Rejected(text or status.name)
            return Output(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _wheel_identities() -> tuple[str, ...]:
    paths = (os.path.join(folder, library) for folder in sys.path for library in _WHEEL_LIBRARIES)
    return tuple(fingerprint(path) for path in paths if os.path.isfile(path))


@functools.cache
def _loaded_identity() -> str:
    version = _bindings().nvrtcVersion()[1:]
    with contextlib.suppress(ImportError, OSError):  # older bindings find the library themselves, and do not say where
        from cuda.pathfinder import load_nvidia_dynamic_lib

        if path := load_nvidia_dynamic_lib("nvrtc").abs_path:
            return fingerprint(path)
    return f"version {version}"


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise EngineError(
            f"compiling for NVIDIA GPUs needs NVRTC and cuda-bindings ({error}). "
            "In the prims checkout, run `pip install '.[cuda13]'`, or '.[cuda12]' for a CUDA 12 driver"
        ) from error
    return nvrtc


def _check(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != _bindings().nvrtcResult.NVRTC_SUCCESS:
        raise EngineError(f"NVRTC failed with {status.name}")
    return values[0] if values else None


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(_check(get_size(program)))
    _check(get_bytes(program, buffer))
    return bytes(buffer)
