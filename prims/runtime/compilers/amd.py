"""The two compilers that make code objects for AMD's targets: ROCm's hiprtc, and failing that, zig's clang."""

import contextlib
import ctypes
import functools
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from prims import settings
from prims.errors import EngineError
from prims.runtime.compilers import elf, zig
from prims.runtime.compilers.compiler import (
    Compiler,
    Job,
    Output,
    compile_in_worker,
    fingerprint,
    loaded_libraries,
)
from prims.runtime.target import Target

_OPTIONS = ("-O3", "-std=c++17", "-fno-gpu-flush-denormals-to-zero")


def compiler_for(target: Target) -> Compiler:
    library = find_hiprtc()
    if library and (not target.features.first_rocm or _release(library) >= target.features.first_rocm):
        return Hiprtc(target, library)
    return ZigHip(target)


class Hiprtc:
    """The compiler that comes with ROCm. It runs in a process of its own, for the reasons that rtc_worker gives."""

    name = "hiprtc"
    prelude = ""

    def __init__(self, target: Target, library: str) -> None:
        self._arch = target.arch
        self._library = library

    def options(self, requested: tuple[str, ...]) -> tuple[str, ...]:
        return (f"--offload-arch={self._arch}", *_OPTIONS, *requested)

    def identities(self) -> Iterator[str]:
        yield _hiprtc_identity(self._library)

    def compile(self, job: Job) -> Output:
        comgr = _comgr_beside(self._library)  # hiprtc opens it by its SONAME, which no file of a PyTorch wheel has
        return compile_in_worker("hiprtc", [comgr, self._library] if comgr else [self._library], job)


class ZigHip:
    """Enough to check and inspect a kernel with nothing but pip. kernels/prelude/hip.cuh says what it lacks."""

    name = "zig clang (HIP)"
    prelude = "prelude/hip.cuh"

    def __init__(self, target: Target) -> None:
        self._arch = target.arch

    def options(self, requested: tuple[str, ...]) -> tuple[str, ...]:
        mode = ("-x", "hip", "--cuda-device-only", "-nogpuinc", "-nogpulib", "-fdeclspec", "-include", self.prelude)
        return (*mode, f"--offload-arch={self._arch}", *_OPTIONS, *requested)

    def identities(self) -> Iterator[str]:
        if (identity := zig.identity()) is None:
            raise EngineError(
                f"compiling for {self._arch} needs a ROCm that supports it (set ROCM_PATH if it is in an unusual "
                "place), or `pip install ziglang`"
            )
        yield identity

    def compile(self, job: Job) -> Output:
        with zig.workspace(job) as workspace:
            workspace.compile(*job.options, "-S", "-o", "kernel.s")
            workspace.run("clang", "--target=amdgcn-amd-amdhsa", f"-mcpu={self._arch}", "-c", "kernel.s")
            workspace.run("ld.lld", "-shared", "--threads=1", "kernel.o", "-o", "kernel.co")
            return Output(workspace.read("kernel.co"), workspace.log, workspace.read("kernel.s").decode())


def find_hiprtc() -> str | None:
    """The path of libhiprtc: in a ROCm that the environment names, else the loader's, else in a usual place."""
    return _find_hiprtc(settings.rocm_roots(), settings.usual_rocm_roots())


@functools.cache
def _find_hiprtc(named: tuple[str, ...], usual: tuple[str, ...]) -> str | None:
    def under(roots: tuple[str, ...]) -> str | None:
        paths = (path for root in roots for path in sorted(glob.glob(f"{glob.escape(root)}/lib*/libhiprtc.so*")))
        return next((os.path.realpath(path) for path in paths if os.path.isfile(path)), None)

    return under(named) or _from_loader() or under(usual)


def _from_loader() -> str | None:
    for name in ("libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name)
            return min(loaded_libraries("libhiprtc.so"), default=None)
    return None


@functools.cache
def _release(library: str) -> float:
    """ROCm's major version, or infinity if it is unknown. hiprtcVersion gives 9.0 whatever it is, and the files of a
    PyTorch wheel have it only in their SONAME."""
    name = elf.soname(Path(library).read_bytes()) if library.endswith(".so") else os.path.basename(library)
    return int(version[1]) if (version := re.search(r"\.so\.(\d+)", name)) else float("inf")


def _comgr_beside(library: str) -> str | None:
    return min(glob.glob(f"{glob.escape(os.path.dirname(library))}/libamd_comgr.so*"), default=None)


@functools.cache
def _hiprtc_identity(library: str) -> str:
    # hiprtc is a thin layer; the compiler itself is in comgr.
    return " ".join(fingerprint(path) for path in (library, _comgr_beside(library)) if path)
