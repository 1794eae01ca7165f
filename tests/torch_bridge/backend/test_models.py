"""Stock models of transformers: small forms of the benchmark's, and three with their published weights."""

import copy

import pytest

torch = pytest.importorskip("torch")

from prims.torch.backend.explanation import trace_passes  # noqa: E402

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
TWO_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 50, "use_cache": False}
WHISPER |= {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 64))}
WHISPER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "pad_token_id": 0, "decoder_start_token_id": 1}
EFFICIENTNET = {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320, "dropout_rate": 0}
EFFICIENTNET |= {"in_channels": [32, 16], "out_channels": [16, 24], "kernel_sizes": [3, 5], "strides": [1, 2]}
EFFICIENTNET |= {"num_block_repeats": [1, 1], "expand_ratios": [1, 6]}
SEGFORMER = {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 16}
SMALL = {
    "ResNetForImageClassification": {"embedding_size": 8, **TWO_STAGES},
    "ConvNextForImageClassification": {"num_stages": 2, "layer_scale_init_value": 0.5, **TWO_STAGES},
    "EfficientNetForImageClassification": {**EFFICIENTNET, "drop_connect_rate": 0, "initializer_range": 0.5},
    "RegNetForImageClassification": {"embedding_size": 8, "groups_width": 8, **TWO_STAGES},
    "ViTForImageClassification": {"image_size": 32, "patch_size": 8, **ENCODER},
    "SwinForImageClassification": {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4},
    "SegformerForSemanticSegmentation": {**SEGFORMER, **TWO_STAGES, "classifier_dropout_prob": 0},
    "BertForMaskedLM": {"vocab_size": 50, **ENCODER, **NO_DROPOUT},
    "LlamaForCausalLM": {"vocab_size": 50, **ENCODER, "num_key_value_heads": 1, "use_cache": False},
    "WhisperForConditionalGeneration": WHISPER,
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def small(transformers, name, device):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SMALL[name], drop_path_rate=0)).to(device)
    tokens, labels = torch.randint(50, (4, 8), device=device), torch.tensor([0, 1, 1, 0], device=device)
    if model.main_input_name == "input_ids":
        return model, {"input_ids": tokens, "labels": tokens}
    if model.main_input_name == "input_features":
        return model, {"input_features": torch.randn(4, 8, 20, device=device), "labels": tokens}
    labels = torch.randint(2, (4, 32, 32), device=device) if "Segmentation" in name else labels
    return model, {"pixel_values": torch.randn(4, 3, 32, 32, device=device), "labels": labels}


def typed(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def step(model, run, inputs, device, autocast):
    """The logits, and all gradients as one vector."""
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        result = run(**inputs)
    result.loss.backward()
    return result.logits, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_as_close_as_eager(ours, eager, exact):
    errors = [(found.double() - exact).norm().item() for found in (ours, eager)]
    assert ours.dtype == eager.dtype and errors[0] <= 2 * errors[1] and errors[1] < exact.norm()


@pytest.mark.sampled(7)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_training_under_autocast_is_as_close_to_f64_as_eager_is(transformers, name, device):
    eager, inputs = small(transformers, name, device)
    exact, ours = copy.deepcopy(eager).double(), copy.deepcopy(eager)
    found = step(ours, torch.compile(ours, backend="prims"), inputs, device, True)
    others = step(eager, eager, inputs, device, True), step(exact, exact, typed(inputs, torch.float64), device, False)
    for results in zip(found, *others, strict=True):
        assert_as_close_as_eager(*results)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", SMALL)
@torch.no_grad()
def test_inference_is_one_replay_and_as_close_to_f64_as_eager_is(transformers, name, freeze, device):
    model, inputs = small(transformers, name, device)
    inputs["decoder_input_ids"] = inputs.pop("labels")
    inputs = typed({key: x for key, x in inputs.items() if "Whisper" in name or "decoder" not in key}, torch.bfloat16)
    exact = copy.deepcopy(model.eval().bfloat16()).double()(**typed(inputs, torch.float64)).logits
    found = []
    passes = trace_passes(lambda: found.append(model(**inputs).logits), (), {}, {"freeze": freeze})
    assert_as_close_as_eager(found[0], model(**inputs).logits, exact)
    assert passes  # more than one where the model breaks Dynamo's graph
    assert all(len(each.segments) <= 1 and all(left.is_replayed for left in each.left) for _, each in passes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForImageClassification", "microsoft/resnet-50"),
        ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        ("AutoModel", "distilbert/distilgpt2"),
    ],
)
@torch.no_grad()
def test_published_weights(transformers, kind, name, device):
    try:
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.bfloat16).to(device)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    x = (torch.randn(1, 3, 64, 64).bfloat16() if "resnet" in name else torch.arange(1000, 1016)[None]).to(device)
    ours, eager = torch.compile(model, backend="prims")(x)[0], model(x)[0]
    assert_as_close_as_eager(ours, eager, model.double()(x.double() if x.is_floating_point() else x)[0])
