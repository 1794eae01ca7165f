"""Files that prims 0.1.0 wrote or read, which every later release must open. Never change or regenerate those in v1/.

suite.yaml                    written as a user would, with every key of the format
results.json                  prims bench suite.yaml --engine cpu --no-peer --filter f16 --filter fused --json ...
tuning.yaml                   prims tune suite.yaml, on some cases, with --engine cpu and emulator:gfx942
tuning_costs.yaml             a tuning table with a refitted cost model, as prims calibrate writes it
verbose.log                   one prims.ops.eltwise under PRIMS_VERBOSE=all
weights.safetensors           prims.save
image.npy, image.npy.json     prims convert IN image.npy --format nChw4c --dtype bf16
"""

import json
import math
import shutil
from pathlib import Path

import numpy
import pytest

import prims
from prims import Attr, MemoryDesc, Scale, post_ops
from prims.cli import main
from prims.dispatch import cost_model, tuning_table
from prims.harness import read_problems

CPU = "NumPy on x86_64"
RESUME = "bench suite.yaml --engine cpu --no-peer --json results.json --resume"
SOFTMAX = "softmax backward_data 3x5:bf16:strides=8,1:offset=2"


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    """Works on copies, on a CPU engine that has the name of the one that made them."""
    with monkeypatch.context() as patch:
        patch.chdir(shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1"))
        patch.setattr(type(prims.Engine("cpu").backend), "description", CPU)
        patch.setenv("PRIMS_TUNING_TABLE", "tuning.yaml")
        tuning_table.reload()
        yield
    tuning_table.reload()


def matmul(m, k, dtype):
    return prims.Matmul(MemoryDesc((m, k), dtype), MemoryDesc((k, 8), dtype, "ba")), Attr()


def fused(weights_tag):
    src, weights = MemoryDesc((1, 4, 6, 6), "u8", "nhwc"), MemoryDesc((8, 2, 3, 3), "s8", weights_tag)
    settings = {"stride": 2, "padding": ((1, 0), (1, 1)), "groups": 2, "dst_dtype": "s8"}
    chain = [
        post_ops.Binary("add", MemoryDesc((1, 8, 1, 1), "f32"), "skip"),
        post_ops.Sum(0.5),
        post_ops.Prelu(MemoryDesc((8, 1, 1), "f32")),
        post_ops.Eltwise("clip", 0, math.inf),
    ]
    scales, zero_points = {"weights": Scale(axes=(0,)), "dst": Scale()}, {"src": prims.ZeroPoint(dtype="u8")}
    attr = Attr(chain, scales, zero_points, deterministic=True)
    return prims.Convolution(src, weights, MemoryDesc((8,), "f32"), **settings), attr


def test_suite():
    rows = MemoryDesc((3, 5), "bf16", strides=(8, 1), offset=2)
    assert [(case.name, case.form, case.problem()) for case in read_problems(["suite.yaml"])] == [
        ("f16 m1", "f16", matmul(1, 16, "f16")),
        ("f16 m4", "f16", matmul(4, 32, "f16")),
        ("f32 m1", "f32", matmul(1, 16, "f32")),
        ("f32 m4", "f32", matmul(4, 32, "f32")),
        ("fused", "", fused("any")),
        (SOFTMAX, "", (prims.Softmax(rows, log=True, prop="backward_data"), Attr())),
    ]


def test_results_are_kept_whole_and_the_rest_runs():
    before = json.loads(Path("results.json").read_text())
    assert main(RESUME.split()) == 0
    after = json.loads(Path("results.json").read_text())

    assert [(row["case"], row["impl"], row["status"], row["us"]) for row in after["cases"][:4]] == [
        ("f16 m1", "reference:matmul", "passed", 181.5599996916717),
        ("f16 m4", "reference:matmul", "passed", 175.98616674755854),
        ("fused", "reference:conv", "passed", 689.8349990175726),
        (SOFTMAX, "reference:softmax", "passed", 166.7155832668262),
    ]
    assert [(row["case"], row["status"]) for row in after["cases"][4:]] == [("f32 m1", "passed"), ("f32 m4", "passed")]
    assert all(old.items() <= new.items() for old, new in zip(before["cases"], after["cases"], strict=False))
    assert after.keys() >= {"version", "device", "command", "options", "cases"}


def test_refitted_cost_models(monkeypatch):
    monkeypatch.setenv("PRIMS_TUNING_TABLE", "tuning_costs.yaml")
    monkeypatch.setattr(cost_model, "revision", lambda table, row: "0a1b2c3d")
    tuning_table.reload()
    (fitted,) = tuning_table.calibrated(prims.Engine("emulator:sm_75")).costs
    assert fitted == ("gemm/mma/costs.yaml", "sync_staged", (("multiply", 980), ("l2", 17.2), ("launch", 4100)))


def test_tuning_table():
    assert tuning_table.entries(CPU) == {
        matmul(4, 32, "f16"): ("reference:matmul", 202.33, 202.33),
        fused("ohwi"): ("reference:conv", 725.04, 725.04),
    }
    emulated = tuning_table.entries("gfx942 emulated on the host, 64 lanes")
    assert emulated == {matmul(1, 16, "f32"): ("generic:matmul", 29.44, 681.75)}
    op, attr = fused("ohwi")
    assert "by the tuning table: 725.04 us" in prims.PrimitiveDesc(op, "cpu", attr).explain()


def test_log_as_a_file_and_line_by_line():
    op = prims.Eltwise(MemoryDesc((3, 2), "f16", "ba"), "gelu_erf")
    attr = Attr([post_ops.Eltwise("relu", 0.25)], scales={"src": Scale()})
    lines = Path("verbose.log").read_text().splitlines()
    assert {line.split()[0] for line in lines} == {"prims.dispatch", "prims.create", "prims.exec"}
    for word in ("verbose.log", *lines):
        assert [case.problem() for case in read_problems([word])] == [(op, attr)]


def test_safetensors():
    loaded = prims.load("weights.safetensors")
    assert {name: (memory.desc, memory.to_numpy().astype("f8").tolist()) for name, memory in loaded.items()} == {
        "blocked": (MemoryDesc((2, 3), "bf16", "aB2b"), [[1, -2, 0.5], [4, 5, -6]]),
        "nibbles": (MemoryDesc((4, 2), "s4", "ba"), [[-8, 7], [1, -1], [2, 3], [0, -4]]),
        "fp8": (MemoryDesc((3,), "f8_e4m3"), [448, -0.5, 2]),
        "fnuz": (MemoryDesc((2,), "f8_e4m3fnuz"), [240, -1.5]),
        "steps": (MemoryDesc((1,), "s64"), [2**40]),
        "plain": (MemoryDesc((2, 2), "f32"), [[1.5, 2], [3, 4]]),
    }


def test_npy_with_its_record():
    values = [[[[0, 1], [2, 3]], [[4, 5], [6, 7]], [[8, 9], [10, 11]]]]
    ((name, image),) = prims.load("image.npy").items()
    assert (name, image.desc) == ("image", MemoryDesc((1, 3, 2, 2), "bf16", "nChw4c"))
    assert image.to_numpy().astype("f8").tolist() == values
    assert main(["convert", "image.npy", "back.npy", "--format", "nchw", "--dtype", "f32"]) == 0
    assert numpy.load("back.npy").tolist() == values


def from_the_future(name, version):
    """Rewrites a sample's version, which is spelled `version`, as 9. Returns the new bytes."""
    stored = Path(name).read_bytes()
    assert version.encode() in stored
    Path(name).write_bytes(newer := stored.replace(version.encode(), version.replace("1", "9").encode()))
    return newer


@pytest.mark.parametrize(
    ("name", "version", "command"),
    [
        ("suite.yaml", "version: 1", "explain suite.yaml --engine cpu"),
        ("results.json", '"version": 1', RESUME),
        ("verbose.log", " v1 ", "explain verbose.log --engine cpu"),
        ("weights.safetensors", r"\"version\": 1", "convert weights.safetensors out.safetensors"),
        ("image.npy.json", '"version": 1', "convert image.npy out.npy"),
    ],
)
def test_a_newer_version_is_refused_in_one_line(name, version, command, capsys):
    newer = from_the_future(name, version)
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "version 9, but this prims reads" in line and name.removesuffix(".json") in line and "Nor does" not in line
    assert Path(name).read_bytes() == newer


def test_a_newer_log_line_is_refused():
    line = from_the_future("verbose.log", " v1 ").decode().splitlines()[0]
    with pytest.raises(prims.InvalidArguments, match="the log has version 9, but this prims reads version 1"):
        read_problems([line])


def test_a_newer_tuning_table_is_ignored_and_kept():
    newer = from_the_future("tuning.yaml", "version: 1")
    op, _ = matmul(4, 32, "f16")
    with pytest.warns(prims.TuningWarning, match="version 9, but this prims reads version 1"):
        assert "tuning table" not in prims.PrimitiveDesc(op, "cpu").explain()
    assert not prims.tune(op, "cpu").recorded and Path("tuning.yaml").read_bytes() == newer


def test_todays_log_lines_carry_the_version(caplog):
    with caplog.at_level("DEBUG", "prims"):
        prims.ops.eltwise(numpy.ones(3, "f4"), "relu")
    assert {record.name for record in caplog.records} == {"prims.dispatch", "prims.create", "prims.exec"}
    assert all(' v1 case: {"kind": "eltwise"' in message for message in caplog.messages)
