import functools

import pytest

import prims
from prims.dispatch import registry
from prims.dispatch.program import kernel_source
from prims.harness.compilation import covering_cases
from prims.kinds.catalog import kind_names
from prims.runtime.compilers import compile_kernel
from prims.runtime.source import kernel_directory

FILES = sorted(path.relative_to(kernel_directory()).as_posix() for path in kernel_directory().glob("*/*.cu"))


@functools.cache
def reached(arch):
    """The implementations that `prims compile` reaches, and a launch of each kernel file."""
    target, names, launches = prims.Target.named(arch), set(), {}
    for case in covering_cases(target):
        if case.fields["kind"] in kind_names():
            for pd in case.describe(target).alternatives():
                names.add(pd.impl_name)
                for launch in pd.plan.launches():
                    launches |= {
                        file: launch for file in FILES if file not in launches and f'"{file}"' in launch.source
                    }
    return names, launches


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_every_implementation_is_reached(arch):
    entries = [entry for entries in registry.all_lists().values() for entry in entries if not entry.is_plugin]
    assert reached(arch)[0] >= {e.name for e in entries if e.load().why_not_on(prims.Target.named(arch)) is None}


@pytest.mark.parametrize(
    ("file", "arch"),
    [
        (file, arch)
        for file in FILES
        for arch in ("sm_80", "sm_90a")
        if arch == "sm_90a" or not file.startswith("hopper")
    ],
)
def test_every_kernel_file_compiles(file, arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    assert file in reached(arch)[1], "no problem reaches it: add one to its implementation's `examples`"
    launch = reached(arch)[1][file]
    assert compile_kernel(kernel_source(launch), prims.Target.named(arch)).resources(launch.entry).registers > 0
