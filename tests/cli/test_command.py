import json
import os
import subprocess
import sys

import pytest
import torch

import prims
from prims.cli import main
from prims.dispatch import registry
from prims.harness.peers.torch import formula
from prims.tuning import timer

SUITE = """version: 1
cases:
  - {name: "[bold]relu[/] $\\\\oops$ {n}", form: "n{n}", kind: eltwise, src: "{n}:f32", alg: relu, vary: {n: [3, 4]}}
  - {name: bad, kind: matmul, src: "2x3:f32", weights: "4x5:f32"}
  - {name: future, kind: fourier, src: "8:f32"}
"""
RELU = "{kind: eltwise, src: '8:f32', alg: relu}"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds my.yaml. Gives the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timer, "_BUDGET_US", 0)
    (tmp_path / "my.yaml").write_text(SUITE)
    return lambda line, *words: (main([*line.split(), *words]), *capsys.readouterr())


@pytest.fixture
def planted():
    """A CPU relu, first in its list, that notes each size it runs on and then does what `faults` says for that size."""

    class Planted(prims.Impl):
        name, kind, engines = "t:planted", "eltwise", ("cpu",)
        sizes, faults = set(), {}

        def init(self, op, attr, target):
            def relu(args, stream):
                self.sizes.add(op.src.size)
                args["dst"].assign(args["src"].to_numpy().clip(0))
                self.faults.get(op.src.size, lambda dst: None)(args["dst"].to_numpy())

            return prims.Plan([prims.Call(relu)])

    yield prims.register(Planted)
    prims.unregister(Planted)


def saved(*keys):
    with open("out.json") as file:
        return [tuple(case[key] for key in keys) for case in json.load(file)["cases"]]


def raising(error):
    def fault(dst):
        raise error

    return fault


def test_info(run):
    status, out, _ = run("info --json out.json")
    assert status == 0 and "generic:matmul, reference:matmul" in out and prims.__version__ in out
    with open("out.json") as file:
        assert json.load(file)["lists"]["matmul"] == [
            c.name for c in registry.candidates("matmul", "forward_inference")
        ]


def test_explain_for_a_gpu_that_is_not_there(run):
    status, out, err = run("explain gemm_llm --target sm_80 --sample 2 my.yaml --filter bf16 --json out.json")
    assert (status, err) == (0, "") and "needs wgmma, which sm_80 lacks" in out
    assert len(saved("case")) == 2
    assert run("explain my.yaml --target gfx942 --skip generic:* --json out.json")[0] == 2
    assert saved("status") == [("unsupported",), ("unsupported",), ("invalid",), ("invalid",)]


def test_check_reports_every_case_and_prints_names_as_they_are(run, engine):
    status, out, err = run(f"check my.yaml --engine {engine} --json out.json")
    assert (status, err) == (0, "")
    assert "[bold]relu[/] $\\oops$ 3" in out and "K differs" in out and "2 passed, 2 invalid" in out
    assert saved("suite", "status") == [("my", status) for status in ("passed", "passed", "invalid", "invalid")]
    assert sorted(os.listdir()) == ["my.yaml", "out.json"]


@pytest.mark.parametrize("fault", [lambda dst: dst.fill(-1), raising(KeyError("lost"))])
@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_failure_is_not_timed_and_the_run_goes_on(run, planted, command, fault):
    planted.faults[3] = fault
    assert run(f"{command} my.yaml --engine cpu --filter relu --all-impls --json out.json")[0] == 1
    rows = saved("impl", "status", "reason", "us")
    assert [row[:2] for row in rows] == [
        *[("t:planted", "failed"), ("reference:eltwise", "passed")],
        *[("t:planted", "passed"), ("reference:eltwise", "passed")],
    ]
    assert rows[0][2] and [row[3] is not None for row in rows] == [False] + [command == "bench"] * 3
    assert run(f"{command} my.yaml --engine cpu --skip t:*")[0] == 0


def test_bench_writes_times_means_and_a_plot(run):
    status, out, _ = run("bench my.yaml --engine cpu --json out.json --plot out.png")
    (us, peer, peer_us, floor), *_ = saved("us", "peer", "peer_us", "floor_us")
    assert (status, peer, floor) == (0, "PyTorch eager", None)
    lines = [line.split() for line in out.splitlines()]
    assert ["n3", f"{peer_us / us:.3f}", "(1", "of", "1", "cases)"] in lines and "(2 of 4 cases)" in out
    with open("out.png", "rb") as file:
        assert file.read(4) == b"\x89PNG"


def test_bench_fails_where_the_peer_computes_something_else(run, monkeypatch):
    monkeypatch.setitem(formula._WITH_DEFAULTS, "relu", torch.abs)
    status, out, _ = run("bench --engine cpu", RELU)
    assert status == 1 and "do not compute the same thing" in out
    assert run("bench --engine cpu --no-peer", RELU)[0] == 0


def test_resume_runs_only_what_is_missing_or_changed(run, planted, tmp_path):
    line = "check my.yaml --engine cpu --json out.json --resume"
    planted.faults[4] = raising(KeyboardInterrupt())
    assert run(line)[0] == 130 and saved("status") == [("passed",)]
    planted.faults.clear(), planted.sizes.clear()
    assert run(line)[0] == 0 and planted.sizes == {4} and len(saved("case")) == 4

    planted.sizes.clear()
    (tmp_path / "my.yaml").write_text(SUITE.replace('"{n}:f32"', '"2x{n}:f32"'))
    assert run(line)[0] == 0 and planted.sizes == {6, 8} and len(saved("case")) == 4

    before = (tmp_path / "out.json").read_text()
    for other in (line.replace("check", "bench"), line + " --skip t:*", line.replace("cpu", "emulator")):
        status, _, err = run(other)
        assert status == 2 and "cannot resume" in err
    assert (tmp_path / "out.json").read_text() == before


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "cases": [{"suite": 1}]}'])
def test_resume_leaves_a_foreign_file_alone(run, tmp_path, text):
    (tmp_path / "out.json").write_text(text)
    status, _, err = run("check my.yaml --engine cpu --json out.json --resume")
    assert status == 2 and "cannot resume" in err and (tmp_path / "out.json").read_text() == text


def test_compile_reports_resources_errors_and_examples(run):
    class Tiles(prims.Impl):
        name, kind = "t:tiles", "eltwise"

        def init(self, op, attr, target):
            return next(self.instances(op, attr, target))

        def instances(self, op, attr, target):
            prims.require(op.src.size == 77, "needs 77 elements")
            for name, body in (("good", "*y = 1;"), ("bad", "*y = nothing;")):
                source = f'extern "C" __global__ void k(float* y) {{ {body} }}'
                yield prims.Plan([prims.Launch(source, "k", 1, 1, [prims.Arg("dst")])], name=name)

        def examples(self, target):
            yield prims.Eltwise(prims.MemoryDesc((77,), "f32"), "relu"), prims.Attr()

    pytest.importorskip("cuda.bindings.nvrtc")
    prims.register(Tiles)
    try:
        status, out, _ = run("compile --target sm_80 --impl t:tiles --json out.json")
    finally:
        prims.unregister(Tiles)
    good, bad = saved("impl", "status", "details")
    assert status == 1 and "t:tiles/good  k" in out and '"nothing" is undefined' in out
    assert good[2]["kernels"][0]["registers"] > 0 and bad[:2] == ("t:tiles/bad", "failed")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("tunes gemm", "invalid choice"),
        ("check --matmul --dt=f16", "there is no problem in"),
        ("info gemm", "unrecognized"),
        ("bench", "required: PROBLEM"),
        ("check gem", "Did you mean 'gemm'"),
        ("check absent.yaml", "absent.yaml: cannot read it"),
        ("check ./", "cannot read it"),
        ("check {kind:", "not valid YAML"),
        ("check gemm --fast", "unknown option --fast"),
        ("check gemm --engine tpu", "unknown engine"),
        ("check gemm --engine gpu:99", "CuPy|no gpu:99"),
        ("check gemm --sample 0", "positive count"),
        ("check gemm --engine cpu --filter zzz", "no case matches 'zzz'"),
        ("check gemm --impl hoper:matmul", "Did you mean 'hopper:matmul'"),
        ("check gemm --resume", "needs the --json"),
        ("check gemm --json nowhere/out.json", "not a writable folder"),
        ("check gemm --json .", "not a regular file"),
        ("check my.yaml --json ./my.yaml", "would overwrite"),
        ("check my.yaml --engine cpu --filter bad", "nothing ran: every case is invalid"),
        ("check my.yaml --engine cpu --filter future", "nothing ran: every case is invalid"),
        ("check my.yaml --engine cpu --filter relu --skip *", "nothing ran: every case is unsupported"),
        ("bench gemm --json out.svg --plot out.svg", "would overwrite"),
        ("bench gemm --plot out.bmp", "unknown plot format"),
        ("explain gemm --target sm_91", "unknown target"),
        ("explain gemm --target sm_80 --engine cpu", "not both"),
        ("compile --target cpu", "nothing to compile"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(run, line, message):
    status, _, err = run(line)
    assert status == 2 and err.startswith("prims: error: ") and err.count("\n") == 1
    assert any(text in err for text in message.split("|"))


def test_help_and_version(run):
    assert run("--version")[:2] == (0, f"prims {prims.__version__}\n")
    assert "--all-impls" in run("bench --help")[1]


def test_progress_shows_only_on_a_terminal(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = run("check my.yaml --engine cpu --filter relu")
    assert "[bold]relu[/]" in err and "passed" not in err and "\x1b" not in out


FAULTY_PLUGIN = """
import multiprocessing, numpy, os, prims

def poison(args, stream):
    def fail():
        raise prims.EngineError("illegal address")
    prims.Engine("cpu").backend.synchronize = fail

def crash(args, stream):
    assert multiprocessing.parent_process()
    os._exit(1)

class Faulty(prims.Impl):
    name, kind, engines = "t:faulty", "eltwise", ("cpu", "gpu")

    def init(self, op, attr, target):
        prims.require(op.src.size in (3, 5), "not its size")
        if op.src.size == 3 and target.engine == "gpu":
            source = 'extern "C" __global__ void k(float* y) { *y = 1; }'
            return prims.Plan([prims.Launch(source, "k", 1, 1, [numpy.uint64(0)])])
        return prims.Plan([prims.Call(poison if op.src.size == 3 else crash)])
"""


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_fault_that_poisons_the_device_fails_only_its_own_result(run, tmp_path, name):
    (tmp_path / "faulty.py").write_text(FAULTY_PLUGIN)
    (metadata := tmp_path / "faulty-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[prims.impls]\nfaulty = faulty:Faulty\n")
    (tmp_path / "my.yaml").write_text(SUITE.replace("[3, 4]", "[2, 3, 4, 5, 6]"))
    line = f"-m prims check my.yaml --engine {name} --filter relu --all-impls --json out.json"
    path = os.pathsep.join([str(tmp_path), *map(os.path.abspath, sys.path)])
    done = subprocess.run([sys.executable, *line.split()], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 1 and (name == "gpu" or not done.stderr), done.stderr
    rows = {(case[-1], impl == "t:faulty", status) for case, impl, status in saved("case", "impl", "status")}
    assert rows == {("3", True, "failed"), ("5", False, "failed"), *[(size, False, "passed") for size in "2346"]}
