"""A process that is killed while it writes leaves a cache and a tuning table that work, and no lasting litter."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import prims
from prims.dispatch import tuning_table
from prims.runtime import disk_cache

# It stops for good at the named call, when its draft is open or whole. Where a kill lands is then no matter of luck.
WRITER = """
import os, sys, time, numpy, prims
from prims.dispatch import tuning_table
from prims.runtime import disk_cache

def stop(*_):
    print("stopped", flush=True)
    time.sleep(600)

{stop} = stop
{write}
"""
RELU = "print(prims.ops.eltwise(numpy.float32([-1, 2]), 'relu', engine='{}').tolist())"
RECORD = "tuning_table.record('device', (prims.Softmax(prims.MemoryDesc((2,), 'f32')), prims.Attr()), {!r})"

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMS_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("PRIMS_TUNING_TABLE", raising=False)
    yield tmp_path
    tuning_table.reload()


def kill_during(write, stop):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER.format(stop=stop, write=write)], stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline() == b"stopped\n"
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL


def drafts(folder):
    return sorted(Path(folder).rglob("*.draft"))


def age(*paths):
    for path in paths:
        os.utime(path, (time.time() - 3600,) * 2)


def test_the_cache_keeps_its_old_entry_and_only_recent_drafts(folder):
    key = disk_cache.make_key("a")
    disk_cache.store(key, b"old")
    kill_during(f"disk_cache.store({key!r}, b'new')", "disk_cache._checksum")
    (first,) = drafts(folder)
    kill_during(f"disk_cache.store({key!r}, b'new')", "os.replace")
    (second,) = set(drafts(folder)) - {first}
    assert first.exists()  # for all that the second writer knew, the first was alive
    age(*folder.rglob("*.bin"), first)
    kill_during(f"disk_cache.store({key!r}, b'new')", "os.replace")
    assert not first.exists() and second.exists() and len(drafts(folder)) == 2
    assert disk_cache.load(key) == b"old" and disk_cache.usage().entries == 1


def test_the_next_process_compiles_the_kernel_again(folder, kernel_engine):
    kill_during(RELU.format(kernel_engine), "os.replace")
    age(*(left := drafts(folder)))
    script = WRITER.format(stop="_", write=RELU.format(kernel_engine))
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout == b"[0.0, 2.0]\n"
    assert left and not drafts(folder)


def test_the_tuning_table_keeps_its_entries_and_frees_its_lock(folder):
    def problem(size):
        return prims.Softmax(prims.MemoryDesc((size,), "f32")), prims.Attr()

    entry, mine = tuning_table.Entry("reference:softmax", 1, 2), folder / "notes.draft"
    write = "from prims.dispatch.tuning_table import Entry; " + RECORD.format(entry)
    assert tuning_table.record("device", problem(3), entry)
    kill_during(write, "os.fsync")
    (first,) = drafts(folder)
    mine.write_text("not a draft of prims")
    age(first, mine)
    kill_during(write, "os.fsync")
    assert not first.exists() and mine.exists() and len(drafts(folder)) == 2
    assert tuning_table.record("device", problem(4), entry)
    assert list(tuning_table.entries("device")) == [problem(3), problem(4)]
