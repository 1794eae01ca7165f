import errno
import json
import os
import stat
import sys
import tracemalloc
import zlib
from pathlib import Path

import ml_dtypes
import numpy
import pytest
import safetensors
import safetensors.numpy

import prims
from prims.cli import main
from prims.memory import dtypes, rounding

X = numpy.random.default_rng(0).normal(0, 3, (2, 5, 3, 3)).astype("f4")
MODEL = {"conv.bias": X[0, :, 0, 0].astype("f2"), "conv.weight": X, "other.weight": -X, "ids": numpy.arange(3)}
MODEL["hashes"] = numpy.arange(3, dtype="u4")  # a type that prims lacks


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numpy.save("x.npy", X)
    safetensors.numpy.save_file(MODEL, "m.safetensors", {"format": "pt"})


def convert(line):
    assert main(["convert", *line.split()]) == 0


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type_goes_through_a_blocked_layout_and_back(dtype, suffix):
    convert(f"x.npy a.npy --dtype {dtype} --allow-loss")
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
    record["crc32"] = f"{zlib.crc32(numpy.load('y.npy')):08x}"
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
    convert(f"x.npy y.npy --format nChw4c --dtype {dtype} --allow-loss")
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
    assert str(loaded["ids"].desc) == "3:s64:a" and loaded["hashes"].tolist() == [0, 1, 2]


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
        ("m.safetensors y.npy", "holds one tensor, not 5"),
        ("m.safetensors y.safetensors --select fc*", "no tensor matches"),
        ("m.safetensors y.safetensors --select conv* --format nhwc", "'conv.bias'"),
        ("m.safetensors y.safetensors --select hashes --dtype s32", "no such type"),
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


def test_a_type_that_safetensors_lacks(refused):
    numpy.save("x.npy", numpy.zeros(3, "c16"))
    refused("x.npy y.safetensors", "a type that .safetensors lacks")


def test_pickles(refused):
    numpy.save("x.npy", numpy.array([{}]))
    refused("x.npy y.npy", "pickled")
    X.dump("x.npy")
    refused("x.npy y.npy", "pickle")


def test_a_record_that_is_newer_damaged_or_stale(refused):
    safetensors.numpy.save_file(MODEL, "m.safetensors", {"prims": '{"version": 3}'})
    refused("m.safetensors y.safetensors", "format version 3")
    convert("x.npy y.npy --format nhwc")
    refused("y.npy z.npy --from-format nchw", "records its layout")
    numpy.save("y.npy", X)
    refused("y.npy z.npy", "does not fit")
    for text, cause in (('{"version": 3}', "format version 3"), ("[]", "damaged"), ("{", "damaged")):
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
    convert("y.safetensors z.safetensors --dtype s4 --allow-loss")
    assert prims.load("z.safetensors")["scalar"].to_numpy() == 2


@pytest.mark.parametrize("tensors", [X, {1: X}, {"__metadata__": X}, {"a": X, "b": "text"}])
def test_save_refuses_what_is_no_mapping_of_tensors(tensors):
    with pytest.raises(prims.InvalidArguments):
        prims.save("y.safetensors", tensors)
    assert sorted(os.listdir()) == ["m.safetensors", "x.npy"]


@pytest.mark.parametrize("dtype", ["i2", "u2", "i8"])
def test_integers_keep_every_bit(dtype):
    limits = numpy.iinfo(dtype)
    values = numpy.array([[limits.min, limits.max, 1], [limits.max - 1, limits.min + 1, 0]], dtype)
    prims.save("i.safetensors", {"i": values})
    convert("i.safetensors y.npy --format ba --dtype s64")
    assert numpy.load("y.npy").tolist() == values.T.tolist()
    assert prims.load("y.npy")["i"].to_numpy().tolist() == values.tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_state_dict_loads_back_into_its_model(dtype, engine):
    torch = pytest.importorskip("torch")

    def model():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4)).to(getattr(torch, dtype))

    trained = model().to(memory_format=torch.channels_last)
    trained(torch.randn(2, 3, 5, 5, dtype=getattr(torch, dtype)))
    prims.save("s.safetensors", trained.state_dict())
    convert("s.safetensors ohwi.safetensors --format ohwi")
    for name in ("s", "ohwi"):
        (fresh := model()).load_state_dict(prims.load(f"{name}.safetensors", engine))
        torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0, check_stride=False)
        assert fresh[1].num_batches_tracked == 1


def test_save_takes_block_formats_and_types_that_prims_lacks():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("safetensors.torch")
    raw = torch.tensor([[0x21, 0x7F, 0x80], [0x03, 0xA4, 0x65]], dtype=torch.uint8)
    tensors = {"scales": raw.clone().view(torch.float8_e8m0fnu), "weights": raw.view(torch.float4_e2m1fn_x2)}
    theirs.save_file(tensors, "theirs.safetensors")
    prims.save("ours.safetensors", tensors | {"column": tensors["scales"][:, 1], "z": torch.tensor(1j).conj()})
    prims.save("again.safetensors", prims.load("theirs.safetensors"))
    prims.save("mixed.safetensors", tensors | {"x": X})
    convert("mixed.safetensors copied.safetensors --dtype f16")
    for name in ("theirs", "ours", "again", "copied"):
        loaded = prims.load(f"{name}.safetensors")
        assert numpy.log2(loaded["scales"].to_numpy().astype("f8")).tolist() == (raw.int() - 127).tolist()
        assert loaded["weights"].to_numpy().astype("f4").tolist() == [[0.5, 1, -6, 6, 0, 0], [1.5, 0, 2, -1, 3, 4]]
        for key, tensor in tensors.items():
            back = theirs.load_file(f"{name}.safetensors")[key]
            assert back.dtype == tensor.dtype and torch.equal(back.view(torch.uint8), raw)
    loaded = prims.load("ours.safetensors")
    assert loaded["column"].to_numpy().view("u1").tolist() == [0x7F, 0xA4] and loaded["z"].to_numpy() == -1j
    with pytest.raises(prims.InvalidArguments, match="odd number"):
        prims.save("y.safetensors", {"odd": numpy.zeros(3, ml_dtypes.float4_e2m1fn)})


CHECKPOINT = {"packed": numpy.int32([0x12345678]), "positions": numpy.int64([511, 513]), "mask": numpy.array([True])}


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_float_type_applies_to_floats_unless_others_are_named(refused, dtype):
    safetensors.numpy.save_file(CHECKPOINT | {"x": X}, "m.safetensors")
    convert(f"m.safetensors y.safetensors --dtype {dtype}")
    loaded = prims.load("y.safetensors")
    assert loaded.pop("x").desc.dtype.name == dtype
    assert {name: (it.to_numpy().dtype, it.to_numpy().tolist()) for name, it in loaded.items()} == {
        name: (it.dtype, it.tolist()) for name, it in CHECKPOINT.items()
    }
    refused(f"m.safetensors y.safetensors --dtype {dtype} --select packed", "tensor 'packed': 305419896 would become")
    convert("m.safetensors y.safetensors --dtype f32 --select positions")
    assert prims.load("y.safetensors")["positions"].to_numpy().tobytes() == numpy.float32([511, 513]).tobytes()
    safetensors.numpy.save_file(CHECKPOINT, "m.safetensors")
    refused(f"m.safetensors y.safetensors --dtype {dtype}", "applies to floats")


@pytest.mark.parametrize(
    "value, dtype, becomes",
    [
        (numpy.float32(1e5), "f16", numpy.inf),
        (numpy.float32(-3.4e38), "bf16", -numpy.inf),
        (numpy.float64(1e39), "f32", numpy.inf),
        (numpy.float32(500), "f8_e4m3", 448),
        (numpy.float32(numpy.inf), "f8_e4m3", 448),
        (numpy.float32(0.02), "s4", 0),
        (numpy.float32(numpy.nan), "s32", 0),
        (numpy.float32(2**31), "s32", 2**31 - 1),
        (numpy.float64(2**63), "s64", 2**63 - 1),
        (numpy.int8(-1), "u8", 0),
        (numpy.int8(2), "bool", True),
        (numpy.int32(513), "bf16", 512),
        (numpy.int64(2**53 + 1), "f64", 2**53),
        (numpy.int64(2**63 - 1), "f64", 2**63),
    ],
    ids=str,
)
def test_a_loss_is_refused_unless_allowed(refused, value, dtype, becomes):
    numpy.save("x.npy", numpy.array([0, 1, value], value.dtype))
    refused(f"x.npy y.npy --dtype {dtype}", f"tensor 'x': {value!s} would become")
    convert(f"x.npy y.npy --dtype {dtype} --allow-loss")
    assert prims.load("y.npy")["x"].to_numpy().tolist() == [0, 1, becomes]


@pytest.mark.parametrize(
    "values, dtype",
    [
        (numpy.float32([65519, 1e-9, -numpy.inf, numpy.nan]), "f16"),
        (numpy.float32([460, numpy.nan]), "f8_e4m3"),
        (numpy.float32([-8, 7, -0.0]), "s4"),
        (numpy.int64([-(2**63), 2**53]), "f64"),
        (numpy.uint8([0, 255]), "bf16"),
    ],
    ids=str,
)
def test_rounding_between_floats_and_exact_casts_are_no_loss(values, dtype):
    numpy.save("x.npy", values)
    convert(f"x.npy y.npy --dtype {dtype}")
    expected = rounding.nearest(values, dtypes.as_dtype(dtype))
    numpy.testing.assert_array_equal(prims.load("y.npy")["x"].to_numpy().astype("f8"), expected)


def test_a_record_is_tied_to_its_data(refused):
    square = numpy.arange(9, dtype="f4").reshape(3, 3)
    numpy.save("x.npy", square)
    convert("x.npy y.npy --format ba")
    convert("x.npy y.safetensors --format ba")
    convert("x.npy plain.npy")
    for name in ("y.npy", "plain.npy"):
        numpy.save(name, -square)
    metadata = safetensors.safe_open("y.safetensors", "numpy").metadata()
    safetensors.numpy.save_file({"x": -square}, "y.safetensors", metadata)
    for name in ("y.npy", "y.safetensors"):
        refused(f"{name} z.npy", "its data has changed")
        with pytest.raises(prims.InvalidArguments, match="its data has changed"):
            prims.load(name)
    os.remove("y.npy.json")
    for name in ("y.npy", "plain.npy"):
        assert [it.to_numpy().tolist() for it in prims.load(name).values()] == [(-square).tolist()]


def test_a_json_file_that_is_no_record_is_not_replaced(refused):
    Path("z.npy.json").write_text('{"labels": ["cat"]}')
    refused("x.npy z.npy", "would destroy z.npy.json")


def test_a_new_record_is_as_private_as_its_data():
    Path("y.npy").touch(0o600)
    convert("x.npy y.npy")
    assert stat.S_IMODE(os.stat("y.npy.json").st_mode) == 0o600
