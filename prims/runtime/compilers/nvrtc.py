"""NVRTC, which makes cubins for NVIDIA's targets."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from prims.errors import EngineError
from prims.locks import fork_safe_lock
from prims.runtime.compilers.compiler import (
    MAIN_FILE,
    Job,
    Output,
    Rejected,
    compile_in_worker,
    fingerprint,
    loaded_libraries,
)
from prims.runtime.features import capability
from prims.runtime.target import Target

_WHEEL_LIBRARIES = ("nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
_loading = fork_safe_lock()


class Nvrtc:
    name = "NVRTC"
    prelude = ""

    def __init__(self, target: Target, in_worker: bool = False) -> None:
        self._arch, self._runs_on, self._in_worker = target.arch, target.runs_on, in_worker

    def options(self, requested: tuple[str, ...]) -> tuple[str, ...]:
        # Subnormals are kept and division is exact unless a source asks otherwise: those are NVRTC's defaults.
        standard = () if any(option.startswith(("-std", "--std")) for option in requested) else ("-std=c++17",)
        # ptxas takes the last architecture that it is given. Left to the driver, this would happen at each load.
        assembly = (f"--ptxas-options=-arch={_supported_arch(self._runs_on)}",) if self._runs_on else ()
        return (f"-arch={self._arch}", *standard, "-default-device", "--ptxas-options=-v", *assembly, *requested)

    def identities(self) -> Iterator[str]:
        # Loading NVRTC takes longer than the rest of a cache hit, so that waits wherever only one could be loaded.
        yield from _sole_identity()
        yield _loaded_identity()

    def compile(self, job: Job) -> Output:
        nvrtc = _bindings()
        options = [f"-arch={_supported_arch(self._arch)}", *job.options[1:]]
        if nvrtc.nvrtcVersion()[1:] >= (12, 9):
            # NVRTC's own cache would start the driver, which a later fork cannot survive, and omit ptxas's report.
            options.append("--no-cache")
        if self._in_worker:
            libraries = [*loaded_libraries("libnvrtc-builtins"), _loaded_path()]  # 13.0's wheel cannot find its own
            return compile_in_worker("nvrtc", libraries, job._replace(options=tuple(options)))
        names, texts = [name.encode() for name in job.headers], [text.encode() for text in job.headers.values()]
        program = _check(nvrtc.nvrtcCreateProgram(job.text.encode(), MAIN_FILE.encode(), len(names), texts, names))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace")
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise Rejected(text or status.name)
            return Output(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _supported_arch(arch: str) -> str:
    """`arch`, or else the first of its generation: a cubin for sm_X0 runs on every sm_XY."""
    supported, number = _check(_bindings().nvrtcGetSupportedArchs()), capability(arch)
    if number in supported:
        return arch
    if number // 10 * 10 in supported:
        return f"sm_{number // 10}0"
    _, major, minor = _bindings().nvrtcVersion()
    extra = "cuda12" if number < min(supported) else "cuda13"
    raise EngineError(
        f"NVRTC {major}.{minor} cannot compile for {arch}. In the prims checkout, run `pip install '.[{extra}]'` "
        "in an environment with no other CUDA release"
    )


def _wheel_libraries() -> set[str]:
    paths = (os.path.join(folder, library) for folder in sys.path for library in _WHEEL_LIBRARIES)
    return {os.path.realpath(path) for path in paths if os.path.isfile(path)}


@functools.cache
def _sole_identity() -> tuple[str, ...]:
    """cuda-bindings takes an NVRTC that the process has loaded, and failing that a wheel's."""
    wheels = _wheel_libraries()
    candidates = wheels and (loaded_libraries("libnvrtc.so") or wheels)
    return tuple(map(fingerprint, candidates)) if len(candidates) == 1 else ()


@functools.cache
def _loaded_identity() -> str:
    return fingerprint(_loaded_path())


def _loaded_path() -> str:
    _bindings()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return load_nvidia_dynamic_lib("nvrtc").abs_path


def _bindings() -> Any:
    with _loading:  # a thread that compiles while another is still loading NVRTC finds no builtins
        return _load()


@functools.cache
def _load() -> Any:
    try:
        from cuda.bindings import __version__, nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # Of two wheels, even CUDA 12's bindings would take CUDA 13's, whose cubins a CUDA 12 driver cannot load.
        if __version__.startswith("12.") and (own := [path for path in _wheel_libraries() if path.endswith(".12")]):
            ctypes.CDLL(min(loaded_libraries("libnvrtc.so.12") or own))
        load_nvidia_dynamic_lib("nvrtc")
    except (ImportError, OSError, RuntimeError) as error:
        raise EngineError(
            f"compiling for NVIDIA GPUs needs NVRTC and cuda-bindings ({error}). In the prims checkout, run "
            "`pip install '.[cuda13]'`, or '.[cuda12]' for a driver before version 580 or a GPU before sm_75"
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
