"""Other libraries' quantized layers against their own decoding, and the object that they become."""

import functools
import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy
import pytest

import prims
from prims import QuantizedWeights, ops
from prims.cli import main

SAMPLES = Path(__file__).with_name("samples")
SETTINGS = json.loads((SAMPLES / "settings.json").read_text())
X = numpy.random.default_rng(0).normal(size=(5, 96)).astype("f4")
FORMS = ("gptq_desc_act", "awq", "nvfp4", "fp8_blocks")  # one with each optional part

pytestmark = pytest.mark.usefixtures("here")


@functools.cache
def samples():
    return prims.load(SAMPLES / "layers.safetensors")


def tensors_of(sample):
    return {name.split("/")[1]: it.to_numpy() for name, it in samples().items() if name.startswith(f"{sample}/")}


def written(sample, settings=None, **changes):
    """A folder with the sample as its one layer, and what its library decodes. None removes a tensor."""
    tensors = tensors_of(sample) | changes
    decoded = tensors.pop("decoded")
    Path(sample).mkdir(exist_ok=True)
    prims.save(f"{sample}/model.safetensors", {f"fc.{leaf}": it for leaf, it in tensors.items() if it is not None})
    Path(sample, "config.json").write_text(json.dumps({"quantization_config": SETTINGS[sample] | (settings or {})}))
    return decoded


def layer(sample, engine=None):
    written(sample)
    return prims.Checkpoint(sample, engine)["fc.weight"]


def values(array):
    return prims.Memory.of(array).to_numpy().astype("f8")


def assert_product(result, expected, tolerance=1e-5):
    numpy.testing.assert_allclose(values(result), expected, rtol=0, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize("sample", SETTINGS)
def test_a_layer_is_what_its_library_decodes(sample):
    decoded = written(sample)
    ((name, weights),) = prims.Checkpoint(sample).items()
    assert (name, weights.shape) == ("fc.weight", decoded.shape)
    # compressed-tensors multiplies NVFP4's two scales in bf16, where we round nothing.
    tolerance = 2**-7 if sample == "nvfp4" else 0
    numpy.testing.assert_allclose(weights.dequantize(), decoded.astype("f4"), rtol=tolerance)
    assert_product(ops.matmul(X, weights), X @ values(weights.dequantize()))


@pytest.mark.parametrize("sample", ["gptq_desc_act", "awq", "packed", "nvfp4", "mxfp4"])
def test_matmul_on_each_engine(sample, engine, exhaustive):
    if engine.kind == "emulator" and sample != "gptq_desc_act" and not exhaustive:
        pytest.skip("each form compiles kernels of its own")
    weights, x, bias = layer(sample, engine), X.astype(ml_dtypes.bfloat16), X[0, :32]
    result = ops.matmul(
        prims.Memory.of(x).to(engine), weights, prims.Memory.of(bias).to(engine), dtype="f32", engine=engine
    )
    assert_product(result, values(x) @ values(weights.dequantize()) + bias, 4e-3)


def test_forms_that_differ_from_a_sample_by_one_rule():
    def decoded(sample, settings=None, **changes):
        written(sample, settings, **changes)
        return prims.Checkpoint(sample)["fc.weight"].dequantize()

    gptq, nvfp4, fp8, packed = map(tensors_of, ("gptq", "nvfp4", "fp8_blocks", "packed_asymmetric"))
    zeros = (gptq["qzeros"].view("u4") + 0x11111111).view("i4")
    assert numpy.array_equal(decoded("gptq", {"checkpoint_format": "gptq_v2"}, qzeros=zeros), gptq["decoded"])
    assert main(["convert", "gptq", "alone.safetensors"]) == 0  # which has no config.json
    assert numpy.array_equal(prims.Checkpoint("alone.safetensors")["fc.weight"].dequantize(), gptq["decoded"])
    assert numpy.array_equal(decoded("gptq", g_idx=None), gptq["decoded"])
    modelopt = {"weight": nvfp4["weight_packed"], "weight_scale_2": 1 / nvfp4["weight_global_scale"]}
    assert numpy.array_equal(
        decoded("nvfp4", weight_packed=None, weight_global_scale=None, **modelopt), decoded("nvfp4")
    )
    settings = {"quant_method": "fp8", "config_groups": None, "weight_block_size": [24, 64]}
    found = decoded("fp8_blocks", settings, weight_scale=None, weight_scale_inv=fp8["weight_scale"])
    assert numpy.array_equal(found, fp8["decoded"])
    words = numpy.arange(12).reshape(3, 4).T.ravel()  # each holds 8 inputs
    inputs = (8 * words[:, None] + numpy.arange(8)).ravel()
    found = decoded("packed_asymmetric", weight_packed=packed["weight_packed"][:, words], weight_g_idx=inputs // 32)
    assert numpy.array_equal(found, packed["decoded"][inputs])


@pytest.mark.parametrize(
    "sample, settings, changes, cause",
    [
        ("gptq", {}, {"qzeros": None}, "qzeros is missing"),
        ("gptq", {}, {"scales": numpy.ones((2, 32), "f2")}, "do not fit"),
        ("gptq", {}, {"g_idx": numpy.full(96, 3, "i4")}, "has 3 groups"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "format marlin"),
        ("gptq_desc_act", {}, {"g_idx": None}, "no g_idx"),
        ("awq", {"version": "GEMV"}, {}, "layout gemv"),
        ("packed", {}, {"weight_shape": numpy.array([32, 200])}, "200 inputs"),
        ("fp8_blocks", {}, {"weight_scale": numpy.ones((5, 2), "f4")}, "5 groups do not divide"),
        ("gpt_oss", {}, {"weight_scales": numpy.ones((2, 32, 2), "u1")}, "do not fit"),
    ],
)
def test_a_layer_that_is_not_whole(sample, settings, changes, cause):
    written(sample, settings, **changes)
    with pytest.raises(prims.InvalidArguments, match=cause):
        prims.Checkpoint(sample)["fc.weight"]


@pytest.mark.parametrize("sample", ["gptq", "nvfp4", "fp8", "gpt_oss"])
def test_a_conversion_keeps_its_meaning(sample):
    written(sample, bias=X[0])
    assert main(["convert", sample, "out", "--dtype", "f16", "--format", "abdc" if sample == "gpt_oss" else "ba"]) == 0
    before, after = (prims.Checkpoint(path) for path in (sample, "out"))
    assert numpy.array_equal(after["fc.weight"].dequantize(), before["fc.weight"].dequantize())
    assert after["fc.bias"].desc.dtype.name == "f16"


@pytest.mark.parametrize("sample", FORMS)
def test_under_jit_as_an_argument_closed_over_and_constant(sample):
    weights = layer(sample)
    frozen, expected = prims.constant(weights), numpy.maximum(X @ values(weights.dequantize()), 0)
    block = prims.jit(lambda x, w: ops.eltwise(x @ w["fc"], "relu"))
    for result in (
        block(X, {"fc": weights}),
        block(X, {"fc": frozen}),
        prims.jit(lambda x: block(x, {"fc": weights}))(X),
        prims.jit(lambda x: block(x, {"fc": frozen}))(X),
        ops.eltwise(X @ frozen, "relu"),
        ops.eltwise(X @ pickle.loads(pickle.dumps(weights)), "relu"),
    ):
        assert_product(result, expected)


@pytest.mark.parametrize("sample", FORMS)
def test_slices_and_joins(sample):
    weights = layer(sample)
    dense, odd, even = weights.dequantize(), weights.columns(slice(1, None, 2)), weights.columns(slice(0, None, 2))
    assert numpy.array_equal(odd.dequantize(), dense[:, 1::2])
    if even.global_scale is not None:
        even = even._replace(global_scale=numpy.array(3, "f4"))
    for join, reference in ((QuantizedWeights.concat, numpy.hstack), (QuantizedWeights.stack, numpy.stack)):
        expected = reference([odd.dequantize(), even.dequantize()])
        numpy.testing.assert_allclose(join([odd, even]).dequantize(), expected, rtol=1e-6)


@pytest.mark.parametrize("sample", ["gpt_oss", *FORMS])
def test_saving_and_packing(sample):
    weights = layer(sample)
    prims.save("ours.safetensors", prims.Checkpoint(sample))
    assert main(["convert", "ours.safetensors", "packed", "--pack-for", "sm_90a"]) == 0
    for path in ("ours.safetensors", "packed"):
        ((name, found),) = prims.Checkpoint(path).items()
        assert name == "fc.weight" and numpy.array_equal(found.dequantize(), weights.dequantize())
    with pytest.raises(prims.InvalidArguments, match="names both"):
        prims.save("ours.safetensors", {"w": weights, "w_scale": X})


def test_pytorch_activations():
    torch, weights = pytest.importorskip("torch"), layer("gptq_desc_act")
    result = torch.from_numpy(X) @ weights
    assert isinstance(result, torch.Tensor)
    assert_product(result, X @ weights.dequantize())


def test_joining_layers_with_different_groups_and_orders():
    parts = [layer(sample) for sample in ("gptq", "gptq_desc_act", "gptq_short_group")]
    assert numpy.array_equal(
        QuantizedWeights.concat(parts).dequantize(), numpy.hstack([it.dequantize() for it in parts])
    )
    with pytest.raises(prims.InvalidArguments, match="types differ"):
        QuantizedWeights.stack([parts[0], layer("nvfp4")])


def test_the_callers_attributes_join_its_own():
    weights = layer("nvfp4")
    attr = prims.Attr([prims.post_ops.Eltwise("relu")], {"src": prims.Scale()})
    result = ops.matmul(X, weights, attr=attr, src_scale=2.0)
    assert_product(result, numpy.maximum(2 * X @ values(weights.dequantize()), 0))


def test_misuse_is_refused():
    weights, square = layer("gptq_desc_act"), layer("awq")
    square = QuantizedWeights.concat([square] * 3)
    for misuse, cause in (
        (lambda: weights.T, "no .T"),
        (lambda: ops.inner_product(X, square), "not for inner_product"),
        (lambda: ops.eltwise(weights, "relu"), "dequantize"),
        (lambda: ops.matmul(X[:, :64], weights), "K differs"),
        (lambda: ops.matmul(numpy.hstack([X, X]), weights), "K differs"),
        (lambda: ops.matmul(X, weights, attr=prims.Attr(scales={"weights": prims.Scale()})), "its own scales"),
        (lambda: ops.matmul(X, weights._replace(scales=X)), "equal blocks"),
    ):
        with pytest.raises(prims.InvalidArguments, match=cause):
            misuse()


@pytest.mark.parametrize("sample", ["gpt_oss", *FORMS])
@pytest.mark.parametrize("wrap", [lambda function: function, prims.jit], ids=["eager", "jit"])
def test_experts_with_offsets_and_in_moe(sample, wrap):
    experts = layer(sample)
    if len(experts.shape) == 2:
        experts = QuantizedWeights.stack([experts, experts.columns(slice(None, None, -1))])
    experts = QuantizedWeights.concat([experts] * 3)
    dense, offsets, bias = experts.dequantize(), numpy.int32([2, 5]), X[:2]
    result = wrap(lambda x, w: ops.matmul(x, w, bias, offsets=offsets))(X, experts)
    assert_product(result, numpy.vstack([X[:2] @ dense[0] + bias[0], X[2:] @ dense[1] + bias[1]]))

    ids, shares = numpy.int32([[0, 1], [1, 0], [1, 1], [0, 0], [1, 0]]), abs(X[:, :2])
    block = wrap(lambda x, gate, up, down: ops.moe(x, gate, up, down, ids, shares))
    up = experts.columns(slice(None, None, -1))
    assert_product(block(X, experts, up, experts), values(block(X, dense, up.dequantize(), dense)))


def test_mxfp4_experts_on_kernels(kernel_engine):
    experts, x = layer("gpt_oss", kernel_engine), X.astype(ml_dtypes.bfloat16)
    dense = layer("gpt_oss").dequantize()
    src, offsets = (prims.Memory.of(each).to(kernel_engine) for each in (x, numpy.int32([2, 5])))
    result = ops.matmul(src, experts, offsets=offsets, dtype="f32", engine=kernel_engine)
    assert_product(result, numpy.vstack([values(x[:2]) @ dense[0], values(x[2:]) @ dense[1]]))


def test_a_gated_mlp():
    square = QuantizedWeights.concat([layer("awq")] * 3)
    assert_product(ops.gated_mlp(X, *[square] * 3), values(ops.gated_mlp(X, *[square.dequantize()] * 3)))


def test_experts_with_a_global_scale_each():
    one, dense = tensors_of("nvfp4"), layer("nvfp4").dequantize()
    stacked = {leaf: numpy.stack([one[leaf]] * 2) for leaf in ("weight_packed", "weight_scale")}
    written("nvfp4", weight_global_scale=one["weight_global_scale"] * numpy.float32([1, 2]), **stacked)
    numpy.testing.assert_allclose(prims.Checkpoint("nvfp4")["fc.weight"].dequantize(), [dense, dense / 2], rtol=1e-6)
