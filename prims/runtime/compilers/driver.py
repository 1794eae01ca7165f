"""The JIT driver: picks a target's compiler, and runs it unless the disk cache has the result."""

import msgpack

from prims.errors import CompileError, InvalidArguments
from prims.runtime import disk_cache
from prims.runtime.compilers.binary import Binary
from prims.runtime.compilers.compiler import Compiler, Job, Output, Rejected
from prims.runtime.features import capability
from prims.runtime.source import KernelSource
from prims.runtime.target import Target

_LOG_LINES_IN_MESSAGE = 40

_compiles = bytearray()  # a byte for each: appending is atomic, and a lock could be inherited, held, by a fork


def compile_count() -> int:
    """How many times this process has run a compiler. Cache hits do not count."""
    return len(_compiles)


def compile_kernel(source: KernelSource, target: Target, in_worker: bool = False) -> Binary:
    """A cubin, an AMD code object or the emulator's shared library. `in_worker` keeps NVRTC out of this process."""
    return compile_with(_compiler_for(target, in_worker), source, target)


def is_cached(source: KernelSource, target: Target) -> bool:
    """Whether `compile_kernel` would find it on disk."""
    compiler = _compiler_for(target)
    return _look_up(compiler, _job(compiler, source, target), target)[1] is not None


def compile_with(compiler: Compiler, source: KernelSource, target: Target) -> Binary:
    """`compile_kernel` with a compiler of the caller's choice."""
    job = _job(compiler, source, target)
    key, entry = _look_up(compiler, job, target)
    if entry is not None:
        return Binary(target, *Output(*msgpack.unpackb(entry)), from_cache=True)

    _compiles.append(1)
    try:
        output = compiler.compile(job)
    except Rejected as rejection:
        raise _compile_error(f"{compiler.name} could not compile for {target}", str(rejection), job, key) from None
    disk_cache.store(key, msgpack.packb(output))
    return Binary(target, *output, from_cache=False)


def _job(compiler: Compiler, source: KernelSource, target: Target) -> Job:
    headers = source.headers()
    if compiler.prelude:
        headers |= KernelSource(f'#include "{compiler.prelude}"').headers()
    macros = (f"-D{name}={value}" for name, value in _target_macros(target).items())
    return Job(_with_defines(source), headers, compiler.options((*macros, *source.options)))


def _look_up(compiler: Compiler, job: Job, target: Target) -> tuple[str, bytes | None]:
    """The disk cache's entry, if there is one, and its key."""
    for identity in compiler.identities():
        key = disk_cache.make_key(compiler.name, identity, target.arch, job)
        if (entry := disk_cache.load(key)) is not None:
            break
    return key, entry


def _compiler_for(target: Target, in_worker: bool = False) -> Compiler:
    if target.engine == "emulator":
        from prims.runtime.compilers.host import EmulatorCompiler

        return EmulatorCompiler()
    if target.vendor == "nvidia":
        from prims.runtime.compilers.nvrtc import Nvrtc

        return Nvrtc(target, in_worker)
    if target.vendor == "amd":
        from prims.runtime.compilers.amd import compiler_for

        return compiler_for(target)
    raise InvalidArguments(f"target {target} runs no kernels, so there is nothing to compile for it")


def _with_defines(source: KernelSource) -> str:
    # As options they would reach the compiler's prelude too, where a name such as T or N does damage.
    lines = [f"#define {name} {value}".replace("\n", " ") for name, value in source.defines]
    return "\n".join([*lines, "#line 1", source.text]) if lines else source.text


def _target_macros(target: Target) -> dict[str, object]:
    """What kernels/common/platform.cuh expects."""
    emulated, nvidia = target.engine == "emulator", target.vendor == "nvidia"
    return {
        "PRIMS_CUDA": int(nvidia and not emulated),
        "PRIMS_ROCM": int(not nvidia and not emulated),
        "PRIMS_EMULATOR": int(emulated),
        "PRIMS_LANES": target.lanes,
        "PRIMS_SM": capability(target.arch) if nvidia else 0,
        "PRIMS_GFX": 0 if nvidia else target.arch.replace("gfx", "0x"),
    }


def _compile_error(summary: str, log: str, job: Job, key: str) -> CompileError:
    path = _save_source(job, key)
    lines = log.strip().splitlines()
    if len(lines) > _LOG_LINES_IN_MESSAGE:
        lines[_LOG_LINES_IN_MESSAGE:] = ["... (the whole log is in this error's `log`)"]
    where = f" The source is saved as {path}" if path else ""
    return CompileError("\n".join([f"{summary}.{where}", *lines]), log, path)


def _save_source(job: Job, key: str) -> str | None:
    import shlex

    # The options go last, so that the log's line numbers hold.
    saved = job._replace(text=f"{job.text}\n// Compiled with: {shlex.join(job.options)}\n")
    try:
        return str(saved.write(disk_cache.folder_for_failed_source(key)))
    except OSError:
        return None
