"""The emulator's back end: GPU kernels compiled for the host and run there, with every memory access checked."""

import contextlib
import ctypes
import dataclasses
import math
import os
import threading
from collections.abc import Sequence

from prims.errors import EngineError, KernelFault, unknown
from prims.memory import HOST
from prims.runtime.backend import MAX_GRID, Launcher, LaunchShape, Region
from prims.runtime.compilers import Binary, compile_kernel, host
from prims.runtime.compilers.driver import compile_with
from prims.runtime.source import KernelSource
from prims.runtime.target import TARGETS, Target

EMULATED = {
    arch: dataclasses.replace(target, engine="emulator") for arch, target in TARGETS.items() if target.engine == "gpu"
}
_DEFAULT = "sm_80"

_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_CLUSTER = 8  # the portable size

# The runtime keeps a launch's state in globals. A fork waits for the running launch, so the child finds them at rest.
_runtime_lock = threading.Lock()
os.register_at_fork(
    before=_runtime_lock.acquire, after_in_parent=_runtime_lock.release, after_in_child=_runtime_lock.release
)
_runtime: ctypes.CDLL | None = None


# These mirror the structs of kernels/emulator/abi.h and launch.h.
class _Entry(ctypes.Structure):
    _fields_ = (("parameter_count", ctypes.c_int64), ("parameter_bytes", ctypes.POINTER(ctypes.c_int64)))


class _Region(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_uint64), ("end", ctypes.c_uint64), ("writable", ctypes.c_int64))


class _Fault(ctypes.Structure):
    _fields_ = (
        ("block", ctypes.c_uint32 * 3),
        ("thread", ctypes.c_uint32 * 3),
        ("address", ctypes.c_uint64),
        ("has_address", ctypes.c_int64),
        ("message", ctypes.c_char * 2048),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.POINTER(_Entry)),
        ("image", ctypes.c_char_p),
        ("offsets", ctypes.POINTER(ctypes.c_int64)),
        ("regions", ctypes.POINTER(_Region)),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("cluster", ctypes.c_int),
        ("region_count", ctypes.c_int),
        ("lanes", ctypes.c_int),
        ("dynamic_shared_bytes", ctypes.c_int),
        ("shared_limit", ctypes.c_int),
        ("has_clusters", ctypes.c_int),
        ("fault", _Fault),
    )


def open_backend(argument: str) -> "EmulatorBackend":
    """The emulator of the target named `argument`."""
    arch = {"": _DEFAULT, "sm_90": "sm_90a"}.get(argument.lower(), argument.lower())
    if arch not in EMULATED:
        raise unknown("emulator target", argument, EMULATED)
    host.identity()  # fails now, not at the first kernel, if there is no compiler
    return EmulatorBackend(EMULATED[arch])


class EmulatorBackend:
    device = HOST

    def __init__(self, target: Target) -> None:
        self.target = target
        self.name = str(target)
        self.description = f"{target.arch} emulated on the host, {target.lanes} lanes"

    def load(self, source: KernelSource, entry: str) -> "EmulatedKernel":
        runtime = _load_runtime()
        binary = compile_kernel(source.unit(entry, self.target), self.target)
        library = _load_library(binary, f"kernel {entry!r}", ctypes.RTLD_LOCAL)
        return EmulatedKernel(entry, self.target, runtime, _Entry.in_dll(library, "prims_emulator_entry"))

    def synchronize(self) -> None:
        """A launch has ended by the time that its launcher returns."""


class EmulatedKernel:
    def __init__(self, name: str, target: Target, runtime: ctypes.CDLL, entry: _Entry) -> None:
        self._name = name
        self._target = target
        self._run = runtime.prims_emulator_run
        self._entry = entry

    def launcher(self, shape: LaunchShape) -> Launcher:
        if problem := self._refusal(shape):
            raise EngineError(f"cannot launch kernel {self._name!r} on {self._target}: {problem}")
        offsets = (ctypes.c_int64 * len(shape.offsets))(*shape.offsets)

        def launch(image: bytes, stream: int, regions: Sequence[Region]) -> None:
            request = _Launch(
                entry=ctypes.pointer(self._entry),
                image=bytes(image),
                offsets=offsets,
                regions=(_Region * len(regions))(*(_Region(r.begin, r.end, r.writable) for r in regions)),
                grid=tuple(shape.grid),
                block=tuple(shape.block),
                cluster=shape.grid[0] if shape.cooperative else shape.cluster,  # the blocks that run together
                region_count=len(regions),
                lanes=self._target.lanes,
                dynamic_shared_bytes=shape.shared_bytes,
                shared_limit=self._target.shared_bytes,
                has_clusters=self._target.features.clusters,
            )
            with _runtime_lock:
                finished = self._run(ctypes.byref(request))
            if not finished:
                raise KernelFault(f"kernel {self._name!r} on {self._target}: {_describe(request.fault, regions)}")

        return launch

    def _refusal(self, shape: LaunchShape) -> str | None:
        """Why a GPU would refuse this launch, or hand the kernel garbage."""
        for what, sizes, limits in (("grid", shape.grid, MAX_GRID), ("block", shape.block, _MAX_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                return f"the {what} is {sizes}, and must lie between (1, 1, 1) and {limits}"
        if math.prod(shape.block) > _MAX_THREADS:
            return f"the block {shape.block} has more than {_MAX_THREADS} threads"
        if self._target.vendor == "amd" and (excess := shape.why_too_long_for_amd()):
            return excess
        if not 0 <= shape.shared_bytes <= self._target.shared_bytes:
            return f"it asks for {shape.shared_bytes} bytes of shared memory, of {self._target.shared_bytes}"
        if shape.cluster != 1 and not self._target.features.clusters:
            return "clusters need sm_90a or later"
        if not 1 <= shape.cluster <= _MAX_CLUSTER or shape.grid[0] % shape.cluster:
            return f"a cluster has {shape.cluster} blocks: it must have 1 to {_MAX_CLUSTER}, and divide {shape.grid[0]}"
        if shape.cooperative and (shape.grid[0] > self._target.cooperative_blocks or shape.grid[1:] != (1, 1)):
            return f"the cooperative grid {shape.grid} may have {self._target.cooperative_blocks} blocks, along x"
        if len(shape.offsets) != self._entry.parameter_count:
            return f"it takes {self._entry.parameter_count} arguments, and the launch has {len(shape.offsets)}"
        for index, offset in enumerate(shape.offsets):
            room = min(end for end in (*shape.offsets[index + 1 :], shape.image_bytes) if end >= offset) - offset
            if (needed := self._entry.parameter_bytes[index]) > room:
                return f"its parameter {index} has {needed} bytes, and the launch's argument at most {room}"
        return None


def _describe(fault: _Fault, regions: Sequence[Region]) -> str:
    text = f"thread {tuple(fault.thread)} of block {tuple(fault.block)} {fault.message.decode(errors='replace')}"
    if not fault.has_address:
        return text
    if not regions:
        return f"{text}, at {fault.address:#x}; the launch has no buffers"
    nearest = min(regions, key=lambda region: max(region.begin - fault.address, fault.address - region.end + 1, 0))
    size = nearest.end - nearest.begin
    return f"{text}, at offset {fault.address - nearest.begin} of {nearest.name!r}, which has {size} bytes"


def _load_runtime() -> ctypes.CDLL:
    global _runtime
    with _runtime_lock:
        if _runtime is None:
            with contextlib.suppress(OSError):  # musl has its math functions in libc
                ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
            source = KernelSource('#include "emulator/runtime.cpp"\n')
            binary = compile_with(host.HostCompiler(), source, EMULATED[_DEFAULT])  # one serves every target
            _runtime = _load_library(binary, "the emulator's runtime", ctypes.RTLD_GLOBAL)
            _runtime.prims_emulator_run.restype = ctypes.c_bool
        return _runtime


def _load_library(binary: Binary, what: str, mode: int) -> ctypes.CDLL:
    try:
        with binary.as_file() as path:
            return ctypes.CDLL(path, mode)
    except OSError as error:
        raise EngineError(f"cannot load {what}: {error}") from None
