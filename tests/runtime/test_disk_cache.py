"""A damaged, shared or unwritable disk cache costs time, never a result."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from prims.runtime import disk_cache

KEY, OTHER = disk_cache.make_key("a"), disk_cache.make_key("b")

RELU_IN_A_NEW_PROCESS = """
import numpy, prims
from prims.runtime.backend import LaunchShape, Region
from prims.runtime.compilers import compile_count
from prims.runtime.source import KernelSource

source = KernelSource('extern "C" __global__ void k(float* x) { x[threadIdx.x] = max(x[threadIdx.x], 0.f); }')
x = numpy.float32([-1, 2])
launch = prims.Engine("emulator").load(source, "k").launcher(LaunchShape((1, 1, 1), (2, 1, 1), 0, (0,), 8))
launch(numpy.uint64(x.ctypes.data).tobytes(), 0, [Region("x", x.ctypes.data, x.ctypes.data + 8, True)])
assert x.tolist() == [0, 2]
print(compile_count())
"""
RELU_ON_A_GPU = """
import numpy, prims
from prims.runtime.compilers import compile_count

assert prims.ops.eltwise(numpy.float32([-1, 2]), "relu", engine="gpu").tolist() == [0, 2]
print(compile_count())
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMS_CACHE_DIR", str(tmp_path / "cache"))


def files():
    return sorted(Path(disk_cache.folder()).iterdir())


def compiles_in_new_processes(count, script=RELU_IN_A_NEW_PROCESS):
    command = [sys.executable, "-c", script]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    outputs = [child.communicate()[0] for child in children]
    assert [child.returncode for child in children] == [0] * count
    return sum(map(int, outputs))


def test_entries_come_back_and_are_counted(tmp_path):
    assert disk_cache.load(KEY) is None and disk_cache.usage()[1:] == (0, 0)
    assert disk_cache.store(KEY, b"first") and disk_cache.store(OTHER, b"") and disk_cache.store(KEY, b"second")
    assert (disk_cache.load(KEY), disk_cache.load(OTHER)) == (b"second", b"")
    usage = disk_cache.usage()
    assert Path(usage.folder).parent == tmp_path / "cache"
    assert usage[1:] == (2, sum(file.stat().st_size for file in files()))


def test_keys_keep_their_parts_apart():
    parts = [("ab", "c"), ("a", "bc"), ("abc",), (("ab", "c"),), (-1,), (-2,), (0.0,), (-0.0,), ("-1",)]
    assert len({disk_cache.make_key(*part) for part in parts}) == len(parts)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data + b"\0", lambda data: data[:-1] + b"?"],
    ids=["emptied", "truncated", "extended", "changed"],
)
def test_a_damaged_entry_is_a_miss(damage):
    disk_cache.store(KEY, b"payload")
    (file,) = files()
    file.write_bytes(damage(file.read_bytes()))
    assert disk_cache.load(KEY) is None


def test_an_entry_under_another_name_is_a_miss():
    disk_cache.store(KEY, b"payload")
    (file,) = files()
    file.rename(file.with_stem(OTHER))
    assert disk_cache.load(OTHER) is None


def test_another_format_is_not_read(monkeypatch):
    disk_cache.store(KEY, b"payload")
    monkeypatch.setattr(disk_cache, "FORMAT_VERSION", disk_cache.FORMAT_VERSION + 1)
    assert disk_cache.load(KEY) is None


def test_a_full_disk_keeps_the_old_entry_and_no_draft(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    disk_cache.store(KEY, b"old")
    monkeypatch.setattr(os, "replace", full)
    assert not disk_cache.store(KEY, b"new")
    assert disk_cache.load(KEY) == b"old" and len(files()) == 1


@pytest.mark.zig
def test_eight_processes_share_an_empty_cache():
    assert compiles_in_new_processes(8) >= 2
    assert len(files()) == 2  # the kernel and the emulator's runtime
    assert compiles_in_new_processes(1) == 0
    os.truncate(files()[0], 100)
    assert compiles_in_new_processes(1) == 1
    assert compiles_in_new_processes(1) == 0


@pytest.mark.zig
def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place stops root too, which permissions do not")
    assert compiles_in_new_processes(1) == 2
    assert disk_cache.usage()[1:] == (0, 0)


@pytest.mark.gpu
def test_processes_on_a_gpu_share_a_cache_that_is_then_damaged_and_read_only():
    assert compiles_in_new_processes(8, RELU_ON_A_GPU) >= 1
    assert compiles_in_new_processes(1, RELU_ON_A_GPU) == 0
    for file in files():  # the kernel, and the parsed lists of implementations
        os.truncate(file, 100)
    os.chmod(disk_cache.folder(), 0o555)
    try:
        assert compiles_in_new_processes(1, RELU_ON_A_GPU) == 1
    finally:
        os.chmod(disk_cache.folder(), 0o755)
