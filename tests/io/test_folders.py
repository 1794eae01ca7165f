"""Sharded models: reading them, writing them, and what a failure leaves."""

import errno
import json
import os
import signal
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

import prims
from prims import files
from prims.cli import main
from prims.io import streaming

RNG = numpy.random.default_rng(0)
SHAPES = {"embed.weight": (10, 64), "a.weight": (32, 64), "a.bias": (32,), "b.weight": (64, 32), "norm.weight": (64,)}
MODEL = {name: RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
PLACES = {name: FIRST if index < 3 else SECOND for index, name in enumerate(MODEL)}
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def model(here):
    os.makedirs("in/1_Pooling")
    for shard in (FIRST, SECOND):
        tensors = {name: tensor for name, tensor in MODEL.items() if PLACES[name] == shard}
        safetensors.numpy.save_file(tensors, f"in/{shard}", {"format": "pt"})
    write_index(PLACES)
    for name in ("config.json", "tokenizer.json", "1_Pooling/config.json"):
        Path("in", name).write_text(json.dumps({"name": name}))


def write_index(places):
    Path("in", INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def convert(line):
    assert main(["convert", *line.split()]) == 0


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.*")}


def assert_holds(path, dtype="f4"):
    found = {name: memory.to_numpy() for name, memory in prims.Checkpoint(path).items()}
    numpy.testing.assert_equal(found, {name: tensor.astype(dtype) for name, tensor in MODEL.items()})


@pytest.mark.parametrize("source", ["in", f"in/{INDEX}"])
def test_a_folder_comes_out_with_its_shards_index_and_other_files(source, capsys):
    others = {name: data for name, data in contents("in").items() if not name.startswith("model")}
    os.mkdir("in/.git")
    for name in ("pytorch_model.bin", ".git/HEAD"):
        Path("in", name).touch()
    convert(f"{source} Model-2.5 --dtype f16")
    assert "left out, as other copies of the weights: pytorch_model.bin" in capsys.readouterr().out
    written = contents("Model-2.5")
    index = json.loads(written.pop(INDEX))
    assert index["weight_map"] == PLACES
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in MODEL.values()) // 2
    for name, shard in PLACES.items():
        assert numpy.array_equal(safetensors.numpy.load(written[shard])[name], MODEL[name].astype("f2"))
    assert written.keys() - others.keys() == {FIRST, SECOND} and others.items() <= written.items()
    assert safetensors.safe_open(f"Model-2.5/{FIRST}", "numpy").metadata()["format"] == "pt"


def test_joining_and_splitting():
    convert("in one.safetensors")
    convert("one.safetensors split --shard-size 8.5kB")
    assert len(list(Path("split").glob("*-of-00003.safetensors"))) == 3
    convert("split split/again --shard-size 1GiB")
    convert("split split/again --shard-size 1GiB")
    assert sorted(os.listdir("split/again")) == ["model.safetensors", INDEX]
    for path in ("one.safetensors", "split", "split/again"):
        assert_holds(path)


def test_a_checkpoint_reads_only_what_is_asked_for(engine):
    checkpoint = prims.Checkpoint("in", engine)
    os.remove(f"in/{SECOND}")
    assert list(checkpoint) and "b.weight" in checkpoint and checkpoint.get("c") is None and len(checkpoint) == 5
    assert checkpoint.config == {"name": "config.json"} and checkpoint["a.bias"].device == engine.device
    assert numpy.array_equal(checkpoint.weights("a.weight").to_numpy(), MODEL["a.weight"].T)
    with pytest.raises(prims.InvalidArguments, match="no matrix"):
        checkpoint.weights("a.bias")
    with pytest.raises(prims.InvalidArguments, match=SECOND):
        checkpoint["b.weight"]


def test_a_download_cache_of_links_and_shards_with_no_index():
    os.mkdir("snapshot")
    for name in (FIRST, SECOND, INDEX, "config.json"):
        os.symlink(f"../in/{name}", f"snapshot/{name}")
    convert("snapshot out")
    assert not any(path.is_symlink() for path in Path("out").iterdir())
    os.remove(f"snapshot/{INDEX}")
    assert_holds("snapshot")


def test_inspect_lists_tensors_from_their_headers(capsys, monkeypatch):
    convert("in out --select b.weight --format ba --dtype bf16")
    capsys.readouterr()
    monkeypatch.setattr("prims.io.formats.safetensors_file.read_bytes", lambda *_: pytest.fail("it read data"))
    assert main(["inspect", "out", "--json", "list.json"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["b.weight", "64x32", "bf16", "ba", "4.1", "kB"] in lines
    assert " ".join(lines[-1]) == "5 tensors, 4,832 parameters, 2 files, 15.2 kB"
    assert main(["inspect", "--json", "out"]) == 0
    assert (report := json.loads(capsys.readouterr().out)) == json.loads(Path("list.json").read_text())
    expected = {"shape": [64, 32], "dtype": "bf16", "layout": "ba", "quantization": None, "bytes": 4096, "file": SECOND}
    assert {"name": "b.weight", **expected} in report["tensors"] and report["files"] == [FIRST, SECOND]


@pytest.mark.parametrize("name", [FIRST, INDEX, "config.json"])
def test_a_report_replaces_no_file_of_a_checkpoint(refused, name):
    refused(f"in --json in/{name}", name, "inspect")


def test_memory_is_below_that_of_one_tensor():
    tensor = numpy.zeros((8, 16 * streaming.PIECE_BYTES // 8 // 4), "f4")
    prims.save("big.safetensors", {"a": tensor})
    tracemalloc.start()
    convert("big.safetensors out --dtype f16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * tensor.nbytes and prims.Checkpoint("out")["a"].shape == tensor.shape


@pytest.mark.parametrize("command", ["convert", "inspect"])
@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda: os.remove(f"in/{SECOND}"), f"the shard {SECOND} is missing"),
        (lambda: [os.remove(f"in/{name}") for name in (INDEX, FIRST)], f"the shard {FIRST} is missing"),
        (lambda: os.truncate(f"in/{SECOND}", 1000), f"{SECOND}: it is truncated"),
        (lambda: os.truncate(f"in/{INDEX}", 50), f"{INDEX}: it is truncated"),
        (lambda: Path("in", SECOND).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: write_index(PLACES | {"a.bias": f"../in/{FIRST}"}), "outside its folder"),
        (lambda: write_index(PLACES | {"a.bias": os.path.abspath(f"in/{FIRST}")}), "outside its folder"),
        (lambda: write_index(PLACES | {"a.bias": f"..\\{FIRST}"}), "outside its folder"),
        (lambda: write_index(PLACES | {"a.bias": SECOND}), "which lacks it"),
        (lambda: write_index([]), "no weight_map"),
        (lambda: [os.remove(f"in/{name}") for name in (INDEX, FIRST, SECOND)], "holds no weights"),
        (
            lambda: Path("in/other.safetensors.index.json").touch() or os.rename(f"in/{INDEX}", f"in/a.{INDEX}"),
            "several",
        ),
    ],
)
def test_a_damaged_folder(refused, command, damage, cause):
    damage()
    refused("in out" if command == "convert" else "in", cause, command)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("in in", "would overwrite the input"),
        ("in .", "would overwrite the input"),
        (f"in in/{SECOND}", "would overwrite the input"),
        ("in mine", "would delete notes.txt"),
        ("in mine/notes.txt", "there is a file of that name"),
        ("in no/out", "not a writable folder"),
        ("in out.gguf", "must end in"),
        ("in out.safetensors --shard-size 1GB", "needs a folder"),
        ("in out --shard-size big", "not a size"),
    ],
)
def test_a_bad_output(refused, line, cause):
    os.mkdir("mine")
    Path("mine/notes.txt").write_text("keep")
    refused(line, cause)


def test_only_an_earlier_output_is_replaced(refused):
    convert("in other")
    refused("other in", "would delete")
    convert("in out --shard-size 1kB")
    os.chmod("out", 0o700)
    convert("in out --dtype f16")
    assert_holds("out", "f2")
    assert contents("out").keys() == contents("in").keys() and stat.S_IMODE(os.stat("out").st_mode) == 0o700
    os.chmod(f"out/{FIRST}", 0o444)
    refused("in out", "read-only")
    os.chmod(f"out/{FIRST}", 0o644)
    Path("out/results.txt").touch()
    refused("in out", "would delete results.txt")


def test_a_file_system_that_cannot_exchange_folders(monkeypatch):
    convert("in out")
    monkeypatch.setattr(files, "_RENAME_EXCHANGE", -1)
    convert("in out --dtype f16")
    assert_holds("out", "f2")
    assert sorted(os.listdir()) == ["in", "out"]


def test_a_full_disk_leaves_the_earlier_output(refused, monkeypatch):
    convert("in out")

    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    refused("in out --dtype f16", "No space left")


def test_a_loss_in_the_last_shard_leaves_the_earlier_output(refused):
    convert("in out")
    prims.save(f"in/{SECOND}", {"b.weight": MODEL["b.weight"], "norm.weight": numpy.full(1 << 15, 1e6, "f4")})
    refused("in out --dtype f16", "tensor 'norm.weight': 1e+06 would become inf")


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_leaves_the_earlier_output_and_the_next_clears_its_draft():
    convert("in out")
    before = contents("in"), contents("out")
    script = """import os, signal; from prims.cli import main
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
main(["convert", "in", "out", "--dtype", "f16"])"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert (contents("in"), contents("out")) == before and len(os.listdir()) == 3
    convert("in out --dtype f16")
    assert sorted(os.listdir()) == ["in", "out"]
