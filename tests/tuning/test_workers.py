import os
import time
from concurrent.futures import wait
from pathlib import Path

import pytest

import prims
from prims.cli import main
from prims.dispatch.program import kernel_source
from prims.harness import preparation
from prims.runtime.compilers import compile_count, compile_kernel
from prims.runtime.source import KernelSource
from prims.testing import checker
from prims.tuning import workers


def test_work_goes_on_after_an_error_or_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "core_count", lambda: 1)
    with workers.Workers() as pool:
        tasks = [(int, "x"), (print, "noise"), (os._exit, 1), (Path.touch, tmp_path / "done")]
        wait([pool.submit(*task) for task in tasks])
        assert (tmp_path / "done").exists()
        began = time.monotonic()
        pool.submit(time.sleep, 60)
    assert time.monotonic() - began < 30


def test_a_compile_lands_in_the_disk_cache():
    pytest.importorskip("cuda.bindings.nvrtc")
    source, target = KernelSource(f"// {os.urandom(8).hex()}"), prims.Target.named("sm_80")
    with workers.Workers() as pool:
        assert pool.compile(source, target) is pool.compile(source, target)
        pool.compile(source, target).result()
    assert compile_kernel(source, target).from_cache


def test_precompile_leaves_nothing_to_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMS_CACHE_DIR", str(tmp_path))
    pytest.importorskip("cuda.bindings.nvrtc")
    src, target = prims.MemoryDesc((100,), "f32"), prims.Target.named("sm_80")
    pds = [prims.PrimitiveDesc(prims.Eltwise(src, alg), target) for alg in ("relu", "abs", "relu")]
    before = compile_count()
    prims.precompile(iter(pds))
    assert all(compile_kernel(kernel_source(each), target).from_cache for pd in pds for each in pd.plan.launches())
    assert compile_count() == before
    monkeypatch.setattr(workers.subprocess, "Popen", None)  # with a warm cache, it starts no process
    prims.precompile(pds[0])
    with pytest.raises(prims.InvalidArguments, match="takes PrimitiveDescs, not a Eltwise"):
        prims.precompile([pds[0].op])


def test_references_run_in_the_workers(monkeypatch, capsys):
    monkeypatch.setattr(preparation, "_runs_references_ahead", lambda engine: True)
    monkeypatch.setattr(preparation, "core_count", lambda: 1)
    monkeypatch.setattr(checker.Expectations, "at", lambda *_: pytest.fail("the reference ran in this process"))
    problems = [f"{rows}x8:8x4" for rows in range(1, 6)]
    assert main(["check", "--matmul", *problems, "2x3:4x5", "--engine", "cpu"]) == 0
    assert "5 passed, 1 invalid" in capsys.readouterr().out


def test_explain_gives_the_workers_nothing_to_do(monkeypatch):
    tasks = []
    monkeypatch.setattr(preparation, "_runs_references_ahead", lambda engine: True)  # as on a GPU
    monkeypatch.setattr(workers.Workers, "_run", lambda self, task: tasks.append(task))
    assert main(["explain", "--engine", "cpu", "--matmul", "4x8:8x4"]) == 0
    assert not tasks
