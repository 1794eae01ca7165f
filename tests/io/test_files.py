import errno
import json
import os
import sys
import tracemalloc
from pathlib import Path

import numpy
import pytest
import safetensors
import safetensors.numpy

import prims
from prims.cli import main
from prims.memory import dtypes, rounding

X = numpy.random.default_rng(0).normal(0, 3, (2, 5, 3, 3)).astype("f4")
MODEL = {"conv.bias": X[0, :, 0, 0].astype("f2"), "conv.weight": X, "other.weight": -X, "ids": numpy.arange(3)}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numpy.save("x.npy", X)
    safetensors.numpy.save_file(MODEL, "m.safetensors", {"format": "pt"})


def convert(line):
    assert main(["convert", *line.split()]) == 0


@pytest.fixture
def refused(capsys):
    """Checks that a command gives one line with the cause, and changes no file."""

    def check(line, cause):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        assert main(["convert", *line.split()]) == 2
        (message,) = capsys.readouterr().err.splitlines()
        assert cause in message
        assert {path: path.read_bytes() for path in Path().iterdir()} == before

    return check


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type_goes_through_a_blocked_layout_and_back(dtype, suffix):
    convert(f"x.npy a.npy --dtype {dtype}")
    convert(f"a.npy b.{suffix} --format nChw4c")
    convert(f"b.{suffix} c.npy --format nchw")
    assert Path("c.npy").read_bytes() == Path("a.npy").read_bytes()
    memory = prims.load(f"b.{suffix}")["x"]
    assert memory.desc == prims.MemoryDesc(X.shape, dtype, "nChw4c")
    assert memory.to_numpy().tobytes() == rounding.convert(X, dtype).tobytes()


def test_a_npy_is_in_physical_order_with_its_record_beside_it():
    convert("x.npy y.npy --format channels_last --dtype double")
    assert numpy.array_equal(numpy.load("y.npy"), X.transpose(0, 2, 3, 1))
    record = {"dims": [2, 5, 3, 3], "tag": "acdb", "dtype": "f64"}
    assert json.loads(Path("y.npy.json").read_text()) == {"version": 1, "tensors": {"x": record}}
    convert("y.npy z.npy --format NCHW --dtype float32")
    assert Path("z.npy").read_bytes() == Path("x.npy").read_bytes()


@pytest.mark.parametrize("order, dtype", [("F", "<f4"), ("C", ">f4"), ("F", ">f4")])
def test_fortran_order_and_big_endian(order, dtype):
    numpy.save("f.npy", X.astype(dtype, order=order))
    convert("f.npy y.npy --format nhwc")
    assert numpy.array_equal(numpy.load("y.npy"), X.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f8_e4m3", "s4"])
def test_the_from_options_stand_in_for_a_record(dtype):
    convert(f"x.npy y.npy --format nChw4c --dtype {dtype}")
    os.remove("y.npy.json")
    convert(f"y.npy z.npy --from-format nChw4c --from-dtype {dtype} --from-dims 2x5x3x3 --format nchw --dtype f32")
    assert numpy.array_equal(numpy.load("z.npy"), rounding.nearest(X, dtypes.as_dtype(dtype)))


def test_selection_leaves_the_other_tensors_and_the_metadata(capsys):
    convert("m.safetensors y.safetensors --select conv*.weight --format nhwc")
    assert "conv.weight  2x5x3x3:f32:abcd  -> 2x5x3x3:f32:acdb" in capsys.readouterr().out
    expected = MODEL | {"conv.weight": X.transpose(0, 2, 3, 1)}
    numpy.testing.assert_equal(safetensors.numpy.load_file("y.safetensors"), expected)
    assert safetensors.safe_open("y.safetensors", "numpy").metadata()["format"] == "pt"
    convert("y.safetensors one.npy --select other.weight")
    assert numpy.array_equal(numpy.load("one.npy"), -X)


def test_with_no_pattern_a_tag_takes_the_tensors_of_its_rank():
    convert("m.safetensors y.safetensors --format ohwi --dtype f64")
    loaded = prims.load("y.safetensors")
    assert [str(loaded[name].desc) for name in ("conv.bias", "conv.weight")] == ["5:f64:a", "2x5x3x3:f64:acdb"]
    assert loaded["ids"].tolist() == [0, 1, 2]


def test_a_terminal_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    convert("x.npy y.npy")
    assert "/360 bytes" in capsys.readouterr().err


def test_memory_follows_the_largest_tensor():
    tensor = numpy.zeros((1000, 1000), "f4")
    prims.save("big.safetensors", {str(index): tensor for index in range(8)})
    convert("x.npy y.npy")  # imports
    tracemalloc.start()
    convert("big.safetensors y.safetensors --format ba")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.2 * tensor.nbytes


@pytest.mark.parametrize(
    "line, cause",
    [
        ("x.npy x.npy", "would overwrite the input"),
        ("x.npy y.npy --format ncw", "has 3 axes, but the tensor has 4"),
        ("x.npy y.npy --from-format ncw", "has 3 axes, but the tensor has 4"),
        ("x.npy y.npy --format nhcc", "Did you mean"),
        ("x.npy y.npy --dtype bf61", "Did you mean"),
        ("x.npy y.bin", "must end in"),
        ("x.npy no/y.npy", "not a writable folder"),
        ("no.npy y.npy", "No such file"),
        ("m.safetensors y.npy", "holds one tensor, not 4"),
        ("m.safetensors y.safetensors --select fc*", "no tensor matches"),
        ("m.safetensors y.safetensors --select conv* --format nhwc", "'conv.bias'"),
        ("m.safetensors y.safetensors --select ids --dtype s32", "no such type"),
    ],
)
def test_a_bad_request(refused, line, cause):
    refused(line, cause)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_to_the_input_is_the_input(refused, link):
    link("x.npy", "y.npy")
    refused("x.npy y.npy", "would overwrite the input")


@pytest.mark.parametrize("name", ["x.npy", "m.safetensors"])
@pytest.mark.parametrize("length", [0, 4, 40, -1])
def test_a_truncated_file(refused, name, length):
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    refused(f"{name} y.safetensors", "truncated")


def test_pickles(refused):
    numpy.save("x.npy", numpy.array([{}]))
    refused("x.npy y.npy", "pickled")
    X.dump("x.npy")
    refused("x.npy y.npy", "pickle")


def test_a_record_that_is_newer_damaged_or_stale(refused):
    safetensors.numpy.save_file(MODEL, "m.safetensors", {"prims": '{"version": 2}'})
    refused("m.safetensors y.safetensors", "format version 2")
    convert("x.npy y.npy --format nhwc")
    refused("y.npy z.npy --from-format nchw", "records its layout")
    numpy.save("y.npy", X)
    refused("y.npy z.npy", "does not fit")
    for text, cause in (('{"version": 2}', "format version 2"), ("[]", "damaged"), ("{", "damaged")):
        Path("y.npy.json").write_text(text)
        refused("y.npy z.npy", cause)


def test_a_disk_that_fills_at_the_second_file_keeps_both_old_ones(refused, monkeypatch):
    convert("x.npy y.npy")
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    refused("x.npy y.npy --format nhwc", "No space left")


def test_save_and_load(engine):
    packed = prims.Memory.empty(prims.MemoryDesc(X.shape, "s4", "aBcd4b"), engine)
    packed.assign(rounding.convert(X, dtypes.s4))
    odd = prims.Memory(prims.MemoryDesc((3,), "u4", offset=1), bytes([0x21, 0x43]))
    arrays = {
        "view": X[::-1, 1::2].T,
        "scalar": numpy.array(2.5),
        "empty": X[:0],
        "b": numpy.broadcast_to(X, (2, *X.shape)),
    }
    prims.save("y.safetensors", {"packed": packed, "odd": odd, "ids": MODEL["ids"], **arrays})
    loaded = prims.load("y.safetensors", engine)
    assert list(loaded) == ["packed", "odd", "ids", *arrays]
    assert (loaded["packed"].desc, loaded["packed"].device) == (packed.desc, engine.device)
    assert loaded["packed"].host_bytes().tobytes() == packed.host_bytes().tobytes()
    assert loaded["odd"].to_numpy().tolist() == [2, 3, 4]
    for name, array in arrays.items():
        assert numpy.array_equal(loaded[name].to_numpy(), array)
        assert numpy.array_equal(safetensors.numpy.load_file("y.safetensors")[name], array)
    convert("y.safetensors z.safetensors --dtype s4")
    assert prims.load("z.safetensors")["scalar"].to_numpy() == 2


@pytest.mark.parametrize("tensors", [X, {1: X}, {"__metadata__": X}, {"a": X, "b": "text"}])
def test_save_refuses_what_is_no_mapping_of_tensors(tensors):
    with pytest.raises(prims.InvalidArguments):
        prims.save("y.safetensors", tensors)
    assert sorted(os.listdir()) == ["m.safetensors", "x.npy"]


def test_save_takes_a_state_dict_with_types_that_prims_lacks():
    torch = pytest.importorskip("torch")
    prims.save("s.safetensors", torch.nn.BatchNorm2d(3).state_dict() | {"ids": torch.arange(6).view(2, 3).T})
    loaded = prims.load("s.safetensors")
    assert loaded["ids"].tolist() == [[0, 3], [1, 4], [2, 5]] and loaded["num_batches_tracked"].dtype == "int64"
    assert loaded["running_var"].to_numpy().tolist() == [1, 1, 1]
