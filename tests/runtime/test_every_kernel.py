"""Every kernel file compiles with the compilers that users have: NVRTC, and ROCm's own hiprtc."""

import functools
from fnmatch import fnmatchcase

import pytest

import prims
from prims.dispatch.program import kernel_source
from prims.harness.compilation import covering_cases
from prims.runtime import source as source_module
from prims.runtime.compilers import amd, compile_kernel, elf
from prims.runtime.source import kernel_directory
from prims.testing import screening

AMD = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
STAND_INS = ("emulator/*", "prelude/*")  # only zig reads them
HOPPER_ONLY = ("*sm90*", "arch/cluster_reduce.cuh", "arch/tma_pipeline.cuh", "composite/squeeze_excite.*")
NVIDIA_ONLY = (
    *HOPPER_ONLY,
    "gemm/weight_only/*",
    "rnn/cooperative.cu",
    "common/polling.cuh",
)


def files_for(arch):
    others = (*STAND_INS, *(NVIDIA_ONLY if arch in AMD else () if arch == "sm_90a" else HOPPER_ONLY))
    names = (path.relative_to(kernel_directory()).as_posix() for path in kernel_directory().rglob("*.cu*"))
    return {name for name in names if not any(fnmatchcase(name, pattern) for pattern in others)}


@functools.cache
def covering_sources(arch):
    """A greedy set cover: few sources that include every file that any instance does, each with the files it adds."""
    target, files = prims.Target.named(arch), {screening.SOURCE: set(screening.SOURCE.headers())}
    for case in covering_cases(target):
        for pd in case.describe(target).alternatives():
            for source in map(kernel_source, pd.plan.launches()):
                if source not in files:
                    files[source] = set(source.headers())
    cover, left = {}, set().union(*files.values())
    while left:
        source = max(files, key=lambda source: len(files[source] & left))
        cover[source], left = files[source] & left, left - files[source]
    return cover


def assert_compiles(sources, arch):
    target = prims.Target.named(arch)
    if arch in AMD and not isinstance(amd.compiler_for(target), amd.Hiprtc):
        pytest.skip("needs hiprtc: set ROCM_PATH")
    for source in sources:
        binary = compile_kernel(source, target)
        assert "wgmma.mma_async instructions are serialized" not in binary.log, covering_sources(arch)[source]
        assert elf.functions(binary.image) and not (arch in AMD and elf.undefined_symbols(binary.image))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", *AMD])
def test_every_file_is_reached(arch):
    unreached = files_for(arch).difference(*covering_sources(arch).values())
    assert not unreached, "no problem reaches them: add one to their implementation's `examples`"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", *(pytest.param(arch, marks=pytest.mark.slow) for arch in AMD)])
def test_every_file_compiles(arch, sample):
    """One CDNA and one RDNA target take every source, and their siblings a sample."""
    sources = covering_sources(arch)
    assert_compiles(sample(sources, 12) if arch in ("gfx90a", "gfx1201") else sources, arch)


def test_a_cuda_only_keyword_is_caught(monkeypatch):
    file, read = "elementwise/copy.cu", source_module._read
    sources = {
        arch: [s for s, files in covering_sources(arch).items() if file in files] for arch in ("sm_80", "gfx942")
    }
    planted = 'extern "C" __global__ void planted(const __grid_constant__ int x) {}'
    monkeypatch.setattr(source_module, "_read", lambda name: read(name) + planted if name == file else read(name))
    assert_compiles(sources["sm_80"], "sm_80")
    with pytest.raises(prims.CompileError, match=r"(?s)hiprtc.*__grid_constant__"):
        assert_compiles(sources["gfx942"], "gfx942")
