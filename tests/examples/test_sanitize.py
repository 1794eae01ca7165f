"""examples/sanitize.py: what its problems reach on an H100, and what it makes of a sanitizer's output."""

import importlib
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import prims
from prims.dispatch.program import kernel_source
from prims.runtime.source import kernel_directory

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "examples")
    script, problems, tool = map(importlib.import_module, ("sanitize", "sanitizing.problems", "sanitizing.tool"))

H100 = prims.Target.named("sm_90a")
D = prims.MemoryDesc.parse

# It prints what the case asks for. Once given enough barriers, it runs the command that follows its options.
STAND_IN = """#!{python}
import subprocess, sys, time
case, tasks = {case!r}, open(sys.argv[-3]).read()
if "planted" in tasks:
    print("========= Race reported between Write access at racecheck+0x70" * (case != "blind"))
elif case == "hangs":
    print("BEGIN 0 x", flush=True), time.sleep(60)
elif case == "always overflows" or (case == "overflows" and "8192" not in sys.argv):
    print("BEGIN 0 x\\n========= Warning: Detected overflow of tracked cuda::barrier structures.")
elif case == "overflows":
    subprocess.run(sys.argv[-5:])
else:
    print("BEGIN 0 x\\nRIGHT 0 x")
print("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)" * (case != "absent"))
"""


def test_the_problems_reach_every_file_entry_point_and_variant():
    pds, folder = problems.choose(H100), kernel_directory()
    launches = [launch for pd in pds for launch in pd.plan.launches()]
    sources = set(map(kernel_source, launches))
    assert len(sources) <= 600

    files = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.cu*")}
    elsewhere = ("emulator/", "prelude/", "testing/")  # for other compilers, and the checker's own
    reached = {name for source in sources for name in source.headers()}
    assert {name for name in files.keys() - reached if not name.startswith(elsewhere)} == set()
    assert {problems.file_of(launch) for launch in launches} == set(problems.kernel_files(H100))

    entry = re.compile(r"(?:__global__ void|PRIMS_ROW_KERNEL)\s+(?:__launch_bounds__\(.*?\)\s|[A-Z_]+\s)?\s*(\w+)\(")
    entries = {(name, found) for name in problems.kernel_files(H100) for found in entry.findall(files[name])}
    assert len(entries) > 60 and entries <= {(problems.file_of(launch), f"prims_{launch.entry}") for launch in launches}

    names = " ".join(pd.instance_name for pd in pds if pd.impl_name.startswith(("hopper:", "generic:depthwise")))
    assert all(
        word in names for word in ("split", "sliced", "pingpong", "sliding", "sharem", "sharen", "decode", "strip")
    )
    clustered = {problems.file_of(launch) for launch in launches if launch.cluster > 1}
    assert clustered >= {
        "gemm/sm90/matmul.cu",
        "conv/implicit_gemm/sm90_fprop_dgrad.cu",
        "rnn/sm90_persistent.cu",
        "reduce/softmax.cu",
    }


SOFTMAX, RELU = (prims.PrimitiveDesc(op, H100) for op in (prims.Softmax(D("8:f32")), prims.Eltwise(D("8:f32"), "relu")))
FIRST, SECOND = "========= COMPUTE-SANITIZER\nBEGIN 0 x\nRIGHT 0 x\n", "BEGIN 1 x\nRIGHT 1 x\n"
REPORT = "========= Invalid __global__ read of size 4 bytes\n=========     at softmax_kernel+0x1f0\n=========\n"
CLEAN, ONE_ERROR = "========= ERROR SUMMARY: 0 errors\n", "========= ERROR SUMMARY: 1 error\n"


@pytest.mark.parametrize(
    ("output", "blamed"),
    [
        (FIRST + SECOND + CLEAN, []),
        (FIRST + SECOND + REPORT + ONE_ERROR, [SOFTMAX]),
        (FIRST + "BEGIN 1 x\nWRONG 1 dst[0] is 1\n" + CLEAN, [RELU]),
        (FIRST + "BEGIN 1 x\nEngineError: launching failed\n" + CLEAN, [RELU]),
        (FIRST + SECOND + "========= Warning: something new\n" + CLEAN, [RELU]),
        (FIRST + SECOND + ONE_ERROR, [SOFTMAX, RELU]),
        (FIRST + SECOND, [SOFTMAX, RELU]),
        (CLEAN, [SOFTMAX, RELU]),
    ],
    ids=["clean", "late report", "wrong", "failed launch", "warning", "only a count", "no summary", "nothing ran"],
)
def test_whom_an_output_blames(output, blamed):
    assert [finding.pd for finding in tool.read_output(output, [SOFTMAX, RELU])[0]] == blamed


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("overflows", "| elementwise/eltwise.cu | 1 | clean |\n\nPassed"),
        ("always overflows", "Detected overflow"),
        ("blind", "missed the fault"),
        ("absent", "did not run to its summary"),
        ("hangs", "killed after 1 s"),
        ("unreached", "| elementwise/sum.cu | 0 | NOT REACHED |"),
    ],
)
@pytest.mark.zig
def test_under_a_stand_in(case, words, tmp_path, capsys):
    (sanitizer := tmp_path / "sanitizer").write_text(STAND_IN.format(python=sys.executable, case=case))
    sanitizer.chmod(0o755)
    options = {"tools": ["racecheck"], "processes": 2, "barriers": 1024, "timeout": 1 if case == "hangs" else 100}
    arguments = SimpleNamespace(**options, sanitizer=str(sanitizer), engine="emulator", log=tmp_path / "log")
    pd, files = prims.PrimitiveDesc(RELU.op, "emulator"), ["elementwise/eltwise.cu", "elementwise/sum.cu"]
    assert script.sanitize([pd], files if case == "unreached" else files[:1], arguments) == (case == "overflows")
    assert words in capsys.readouterr().out and "BEGIN 0" in arguments.log.read_text()


def test_a_log_that_cannot_be_written_stops_it_before_anything_compiles(tmp_path, capsys):
    with pytest.raises(SystemExit):
        script.main(["--engine", "cpu", "--log", str(tmp_path / "nowhere" / "log")])
    assert "not a writable folder" in capsys.readouterr().err
