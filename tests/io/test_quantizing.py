"""`--quantize` and `--pack-for`."""

import json
from pathlib import Path

import ml_dtypes
import numpy
import pytest
import safetensors

import prims
from prims import MemoryDesc, ops
from prims.cli import main
from prims.io.quantized import quantizing

RNG = numpy.random.default_rng(0)
SHAPES = {
    "embed_tokens.weight": (16, 128),
    "layers.0.input_layernorm.weight": (128,),
    "layers.0.q_proj.weight": (40, 256),
    "layers.0.q_proj.bias": (40,),
    "layers.0.mlp.gate.weight": (2, 128),
    "layers.0.mlp.experts.gate_up_proj": (2, 192, 64),  # [G, K, N]
    "layers.0.mlp.experts.down_proj": (2, 32, 192),
    "patches.weight": (8, 16, 3, 3),
    "lm_head.weight": (16, 128),
}
MODEL = {name: RNG.normal(0, 0.02, shape).astype(ml_dtypes.bfloat16) for name, shape in SHAPES.items()}
Q, GATE_UP, DOWN = (name for name in MODEL if name.endswith(("q_proj.weight", "_proj")))
# What rounding costs normal values in each, to within a tenth.
ERRORS = {"int8": 0.0064, "int4": 0.117, "fp8": 0.026, "mxfp4": 0.115, "mxfp8": 0.0265, "nvfp4": 0.095}


@pytest.fixture(autouse=True)
def model(here):
    prims.save("m.safetensors", MODEL)


def convert(line):
    assert main(["convert", *line.split()]) == 0


def values(array):
    return prims.Memory.of(array).to_numpy().astype("f8")


def stored(path):
    return {name: (it.desc, it.host_bytes().tobytes()) for name, it in prims.load(path).items()}


@pytest.mark.parametrize("scheme", ERRORS)
def test_linear_layers_are_quantized_with_the_error_that_is_reported(scheme, capsys, monkeypatch):
    monkeypatch.setattr(quantizing, "_HOST_PIECE", 3000)
    convert(f"m.safetensors out --quantize {scheme} --engine cpu --json report.json --shard-size 1kB")
    reported = {each["name"]: each["error"] for each in json.loads(Path("report.json").read_text())["tensors"]}
    assert f"{scheme}, relative error {reported[Q]:.3g}" in capsys.readouterr().out
    before, after = prims.Checkpoint("m.safetensors"), prims.Checkpoint("out")
    assert sorted(after) == sorted(MODEL)
    for name in MODEL:
        if name not in (Q, GATE_UP, DOWN):
            assert after[name].to_numpy().tobytes() == MODEL[name].tobytes() and reported[name] is None
            continue
        exact = values(before.weights(name))
        error = numpy.linalg.norm(after[name].dequantize() - exact) / numpy.linalg.norm(exact)
        assert reported[name] == pytest.approx(error, 1e-4)
    assert reported[Q] == pytest.approx(ERRORS[scheme], 0.1)
    assert after[GATE_UP].shape == SHAPES[GATE_UP] and after[Q].shape == SHAPES[Q][::-1]
    x = RNG.normal(size=(3, 256)).astype("f4")
    numpy.testing.assert_allclose(ops.matmul(x, after[Q]), x @ after[Q].dequantize(), atol=1e-5)


def test_int4_is_the_nearest_multiple_of_each_groups_scale():
    convert("m.safetensors out --quantize int4 --group 32 --engine cpu")
    groups = values(MODEL[Q]).reshape(40, -1, 32)
    scales = values((abs(groups).max(-1) / 7).astype("f4").astype(ml_dtypes.bfloat16))
    tensors = prims.load("out")
    assert numpy.array_equal(values(tensors[f"{Q}_scale"]), scales)
    assert numpy.array_equal(values(tensors[Q]), numpy.rint(groups / scales[..., None]).reshape(40, -1))


@pytest.mark.parametrize("scheme", ERRORS)
def test_the_cpu_quantizes_as_the_reorder_does_on_each_engine(scheme, engine, monkeypatch, exhaustive):
    if engine.kind == "emulator" and scheme != "int4" and not exhaustive:
        pytest.skip("each scheme compiles kernels of its own")
    for name, where in (("cpu", "cpu"), ("kernels", engine)):
        convert(f"m.safetensors {name} --quantize {scheme} --select {Q} --engine {where} --json {name}.json")
        monkeypatch.setattr(quantizing.Quantizer, "_on_cpu", quantizing.Quantizer._on_engine)
    expected, found = (prims.Checkpoint(name)[Q] for name in ("cpu", "kernels"))
    assert numpy.array_equal(values(found.scales), values(expected.scales))
    assert (values(found.values) != values(expected.values)).mean() < 0.01  # a quotient in f32 may cross a tie
    errors = [
        [it["error"] or 0 for it in json.loads(Path(f"{name}.json").read_text())["tensors"]]
        for name in ("cpu", "kernels")
    ]
    assert errors[0] == pytest.approx(errors[1], 1e-4)


@pytest.mark.parametrize("scheme", ERRORS)
@pytest.mark.parametrize("size", [0, 1e-30, 1e15])
def test_weights_of_any_size(scheme, size):
    weights = (size * values(MODEL[Q])).astype("f4")
    numpy.save("w.npy", weights)
    convert(f"w.npy w.safetensors --quantize {scheme} --engine cpu")
    error = values(prims.Checkpoint("w.safetensors")["w"].dequantize().T) - weights
    assert numpy.linalg.norm(error) <= 1.1 * ERRORS[scheme] * numpy.linalg.norm(values(weights))


def test_gpt2s_layers_have_their_inputs_first():
    square = MODEL[Q][:32, :32]
    prims.save("g.safetensors", {"h.0.attn.c_attn.weight": MODEL[Q][:32, :96], "h.0.attn.c_proj.weight": square})
    convert("g.safetensors out --quantize int8")
    assert numpy.array_equal(prims.Checkpoint("g.safetensors").weights("h.0.attn.c_proj.weight").to_numpy(), square)
    numpy.testing.assert_allclose(
        prims.Checkpoint("out")["h.0.attn.c_proj.weight"].dequantize(), values(square), atol=1e-3
    )


def test_patterns_choose_what_is_quantized_and_a_cast_takes_the_rest(capsys):
    convert("m.safetensors out --quantize int4 --select lm_head* --select *_proj --exclude *down* --dtype f16")
    capsys.readouterr()
    assert main(["inspect", "out", "--json"]) == 0
    listed = {each["name"]: each for each in json.loads(capsys.readouterr().out)["tensors"]}
    groups = {name: each["quantization"]["group"] for name, each in listed.items() if each["dtype"] != "f16"}
    assert groups == {"lm_head.weight": 128, GATE_UP: 64}
    assert {name: tuple(each["shape"]) for name, each in listed.items()} == SHAPES
    assert listed["lm_head.weight"]["bytes"] == 16 * 128 // 2 + 16 * 4


@pytest.mark.parametrize(
    "options, k, groups",
    [("int8", 192, 3), ("int8", 75, 1), ("int8 --group all", 256, 1), ("fp8", 256, 1), ("int4 --group all", 75, 1)],
)
def test_groups(options, k, groups):
    weights = values(MODEL[Q][:5, :k])
    numpy.save("w.npy", weights)
    convert(f"w.npy out --quantize {options}")
    found = prims.Checkpoint("out")["w"]
    assert found.scales.shape == (groups, 5)
    assert numpy.linalg.norm(found.dequantize().T - weights) < 1.2 * ERRORS[options.split()[0]] * numpy.linalg.norm(
        weights
    )


def test_only_a_file_with_quantized_weights_has_the_new_version():
    convert("m.safetensors q.safetensors --quantize int8")
    convert("m.safetensors p.safetensors --pack-for sm_90a")
    convert("q.safetensors cast.safetensors --dtype f16")
    records = [safetensors.safe_open(f"{name}.safetensors", "numpy").metadata()["prims"] for name in ("q", "p", "cast")]
    assert [json.loads(text)["version"] for text in records] == [2, 1, 2]
    assert all(stored("cast.safetensors")[name] == stored("q.safetensors")[name] for name in (Q, f"{Q}_scale"))


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("gfx942", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("scheme", [None, "int4", "fp8", "mxfp4", "nvfp4"])
def test_packing_gives_the_layout_of_any_and_converts_back(scheme, target):
    options = f"--quantize {scheme}" if scheme else ""
    convert(f"m.safetensors plain {options}")
    convert(f"plain packed --pack-for {target}")
    convert(f"m.safetensors at_once {options} --pack-for {target}")
    convert("packed back --format row_major")
    assert stored("at_once") == stored("packed") != stored("plain")
    assert Path("back/model.safetensors").read_bytes() == Path("plain/model.safetensors").read_bytes()

    def layer(x, w):
        return ops.matmul(x, w)

    weights, src = prims.Checkpoint("packed").weights(Q), MemoryDesc((7, 256), "bf16")
    (node,) = [it for it in prims.Graph.trace(layer, x=src, w=weights).nodes if it.op.kind == "matmul"]
    op = node.op.replace(weights=node.op.weights.with_format("any"))
    found = weights.values if scheme else weights
    assert found.desc == prims.PrimitiveDesc(op, prims.Target.named(target), node.attr).desc("weights")
    x = RNG.normal(size=(3, 256)).astype("f4")
    assert numpy.array_equal(layer(x, weights), layer(x, prims.Checkpoint("plain").weights(Q)))


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--quantize int4 --group 48", f"{Q}' (40x256:bf16:ab): the group size 48 does not divide its 256 inputs"),
        ("--quantize int4 --group 128", "its 192 inputs: pass --group 64, or leave it out with --exclude"),
        ("--quantize mxfp4 --group 64", "mxfp4 has groups of 32"),
        ("--quantize int3", "invalid choice"),
        ("--quantize int4 --group 0", "not a positive count"),
        ("--group 32", "an option of --quantize"),
        ("--quantize int8 --select *bias", "only matrices"),
        ("--quantize int8 --exclude *proj*", "no tensor to quantize"),
        ("--quantize int8 --exclude nothing", "no tensor matches"),
        ("--quantize int8 --format ba", "two steps"),
        ("--pack-for sm_90a --format ba", "leave one out"),
        ("--pack-for sm90", "sm_90a"),
        ("--pack-for sm_90a --select *bias", "no weights of"),
    ],
)
def test_a_bad_request(refused, options, cause):
    refused(f"m.safetensors out {options}", cause)


def test_quantized_weights_are_not_taken_apart(refused):
    convert("m.safetensors q --quantize fp8")
    refused("q out --quantize int4", "quantized already")
    refused(f"q out --dtype f16 --select {Q}", "part of quantized weights")
    refused(f"q w.npy --select {Q}", "no room for the scales")
    prims.save("m.safetensors", MODEL | {f"{Q}_scale": MODEL[Q]})
    refused("m.safetensors out --quantize int8", "would replace the tensor")


@pytest.mark.parametrize("scheme", ["int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("value", [numpy.nan, -numpy.inf])
def test_weights_that_are_not_finite(refused, scheme, value):
    (weights := MODEL[Q].copy())[-1, -1] = value
    prims.save("m.safetensors", MODEL | {Q: weights})
    refused(f"m.safetensors out --quantize {scheme}", f"tensor {Q!r}: it holds NaN or infinity")
