"""Files that NumPy, PyTorch and the gguf package wrote."""

import json
import os
import sys
from pathlib import Path

import numpy
import pytest

import prims
from prims.cli import main
from prims.io import streaming
from prims.io.formats import torch_file

W = numpy.random.default_rng(0).normal(size=(6, 256)).astype("f4")

pytestmark = pytest.mark.usefixtures("here")


def converted(source, *options):
    assert main(["convert", source, "out.safetensors", *options]) == 0
    return {name: it.to_numpy() for name, it in prims.load("out.safetensors").items()}


@pytest.mark.parametrize("save", [numpy.savez, numpy.savez_compressed])
def test_npz(save):
    arrays = {"a/w": W, "fortran": W.T, "big": W.astype(">f8"), "scalar": numpy.int64(3), "empty": W[:0]}
    save("m.npz", **arrays)
    numpy.testing.assert_equal(converted("m.npz"), arrays)


def test_a_bad_npz(refused):
    numpy.savez("m.npz", w=W, code=numpy.array([{}]))
    refused("m.npz out", "'code.npy': it holds pickled objects")
    numpy.savez("m.npz", w=W)
    with open("m.npz", "r+b") as file:
        file.seek(5000)
        file.write(b"flip")
    refused("m.npz out", "Bad CRC")
    os.truncate("m.npz", 3000)
    refused("m.npz out", "truncated")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_training_checkpoint(torch, is_zip, monkeypatch):
    monkeypatch.setattr(torch_file, "_RESIDENT_BYTES", 100)
    w = torch.nn.Parameter(torch.from_numpy(W))
    state = {"w": w, "tied": w, "view": w.T[1::2], "half": w.bfloat16(), "steps": torch.tensor(7), "mask": w[0] > 0}
    torch.save({"model": state, "epoch": 3, "moments": [w[2]]}, "m.pt", _use_new_zipfile_serialization=is_zip)
    found = converted("m.pt")
    assert found.pop("model.half").tobytes() == w.detach().bfloat16().view(torch.int16).numpy().tobytes()
    expected = {"model.w": W, "model.tied": W, "model.view": W.T[1::2], "model.steps": 7, "model.mask": W[0] > 0}
    numpy.testing.assert_equal(found, expected | {"moments.0": W[2]})
    assert b'"epoch":"3"' in Path("out.safetensors").read_bytes()


def test_shards_of_pytorch_become_shards_of_safetensors(torch):
    os.mkdir("in")
    places = {name: f"pytorch_model-0000{number}-of-00002.bin" for number, name in enumerate("ab", 1)}
    for name, shard in places.items():
        torch.save({name: torch.from_numpy(W)}, f"in/{shard}")
    Path("in/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    Path("in/training_args.bin").touch()
    assert main(["convert", "in", "out"]) == 0
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert sorted(os.listdir("out")) == [*shards, "model.safetensors.index.json", "training_args.bin"]
    assert numpy.array_equal(prims.Checkpoint("out")["b"].to_numpy(), W)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_with_code_in_it_is_not_run(torch, refused, is_zip):
    torch.save({"w": torch.ones(2), "hook": MakesAFolder()}, "m.bin", _use_new_zipfile_serialization=is_zip)
    refused("m.bin out", "a pickle with code in it (")
    refused("m.bin", "mkdir", "inspect")
    torch.save(torch.nn.Linear(2, 2), "m.pt", _use_new_zipfile_serialization=is_zip)
    refused("m.pt out", "state_dict()")


def test_other_bad_files_of_pytorch(torch, refused, monkeypatch):
    for saved, cause in (
        ({"w": torch.eye(2).to_sparse()}, "sparse"),
        ({"w": torch.empty(2, device="meta")}, "has no data"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "same dotted name"),
        ({"epoch": 1}, "no tensors"),
    ):
        torch.save(saved, "m.pt")
        refused("m.pt out", cause)
    torch.save({"w": torch.from_numpy(W)}, "m.pt")
    for length in (5000, 10, 0):
        os.truncate("m.pt", length)
        refused("m.pt out", "truncated")
    monkeypatch.setitem(sys.modules, "torch", None)
    refused("m.pt out", "pip install 'prims[torch]'")


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


def write_gguf(gguf, kinds, **options):
    """Returns what the package decodes each tensor to. It cannot make every type, so those get random blocks."""
    writer, decoded = gguf.GGUFWriter("m.gguf", "llama", **options), {}
    writer.add_block_count(2)
    for name, kind in kinds.items():
        kind = gguf.GGMLQuantizationType[kind]
        try:
            data = gguf.quantize(W, kind)
        except NotImplementedError:
            data = numpy.random.default_rng(0).integers(0, 64, gguf.quant_shape_to_byte_shape(W.shape, kind), "u1")
        writer.add_tensor(name, data, raw_dtype=kind)
        decoded[name] = gguf.dequantize(data, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


def test_gguf_is_what_its_package_decodes(gguf, capsys, monkeypatch):
    kinds = {
        f"blk.{kind}.weight": kind for kind in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "MXFP4", "Q4_1", "Q4_K", "Q6_K")
    }
    decoded = write_gguf(gguf, kinds | {"token_embd.weight": "Q8_0"})
    monkeypatch.setattr(streaming.spans, "__defaults__", (1000,))  # pieces that cut through blocks
    numpy.testing.assert_equal(converted("m.gguf", "--dtype", "f32"), decoded)
    checkpoint = prims.Checkpoint("m.gguf")
    assert checkpoint.config["llama.block_count"] == 2
    for name, expected in decoded.items():
        is_kept = kinds.get(name) in ("Q8_0", "Q4_0", "MXFP4")
        found = checkpoint[name].dequantize().T if is_kept else checkpoint[name].to_numpy().astype("f4")
        assert numpy.array_equal(found, expected), name
    capsys.readouterr()
    assert main(["inspect", "m.gguf", "--json"]) == 0
    listed = {each["name"]: each for each in json.loads(capsys.readouterr().out)["tensors"]}["blk.Q4_K.weight"]
    assert (listed["shape"], listed["quantization"]["scheme"], listed["bytes"]) == ([6, 256], "Q4_K", 6 * 144)


def test_a_split_gguf(gguf, refused):
    decoded = write_gguf(gguf, {"a": "F32", "b": "Q8_0"}, split_max_tensors=1)
    numpy.testing.assert_equal(converted("m-00001-of-00002.gguf"), decoded)
    os.remove("m-00002-of-00002.gguf")
    refused("m-00001-of-00002.gguf out", "m-00002-of-00002.gguf: No such file")


def test_a_bad_gguf(gguf, refused):
    write_gguf(gguf, {"a": "Q8_0"})
    for length in (1500, 100, 30, 2, 0):
        os.truncate("m.gguf", length)
        refused("m.gguf out", "truncated")
    Path("m.gguf").write_bytes(b"lmgg" * 10)
    refused("m.gguf out", "not a GGUF file")
