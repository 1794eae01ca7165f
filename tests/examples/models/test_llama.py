"""examples/llama.py against `transformers`."""

import json
import shutil

import numpy
import pytest
import tokenizers
import torch

import prims
from prims import cli

PROMPTS = [[5, 17, 3], list(range(20, 49)), [60]]  # the second crosses into its third page while it is decoded
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 101}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 80, "eos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "Llama": {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "Mistral": {"sliding_window": 9, "tie_word_embeddings": True},
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


@pytest.fixture(autouse=True)
def small_models_are_fused_as_large_ones(monkeypatch):
    monkeypatch.setattr("prims.impls.graph.fusions.decode._MANY_WEIGHTS", 0)


@pytest.fixture(scope="module")
def example(script):
    return script("llama")


@pytest.fixture(scope="module")
def seeded(transformers, tmp_path_factory):
    def make(family):
        config = getattr(transformers, f"{family}Config")(**SIZES, **FAMILIES[family])
        peer = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        torch.manual_seed(0)
        for name, values in peer.named_parameters():
            values.normal_(1 if "norm" in name else 0, 0.1)
        peer.save_pretrained(folder := tmp_path_factory.mktemp(family))
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(101)}, "w0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))
        return peer, folder

    return make


def on_host(array):
    return prims.Memory.of(array).to_numpy().copy()


def compare(example, model, peer, tolerance, prompts=PROMPTS, count=5):
    """The peer is given our tokens, so that a near tie cannot send the two down different texts."""
    steps = [
        (on_host(batch.tokens), on_host(logits)) for batch, logits in model.steps(prompts, count, example.Sampling())
    ]
    tokens, logits = (numpy.stack(each, 1) for each in zip(*steps, strict=True))
    assert (tokens == logits.argmax(-1)).all()
    arrays = (batch.tokens for batch, _ in model.steps(prompts, count, example.Sampling()))
    assert list(example.on_host(arrays)) == tokens.T.tolist()
    for prompt, drawn, ours in zip(prompts, tokens.tolist(), logits, strict=True):
        routed = {"output_router_logits": True} if model.config.experts else {}
        result = peer(torch.tensor([prompt + drawn[:-1]]), **routed)
        expected, clear = result.logits[0, -count:].numpy(), numpy.ones(count, bool)
        for scores in result.router_logits if routed else ():  # rounding may decide a near tie for another expert
            second, third = scores[-count:].topk(3).values[:, 1:].T
            clear &= (second - third > tolerance / 2).numpy()
        assert numpy.linalg.norm((ours - expected)[clear]) < tolerance * numpy.linalg.norm(expected[clear])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers(example, seeded, engine, family):
    peer, folder = seeded(family)
    for dtype, tolerance in (("f32", 1e-5), ("f16", 1e-2))[: 1 + (engine.kind != "cpu")]:
        compare(example, example.Llama.load(folder, engine, dtype), peer, tolerance)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_it_runs_what_convert_has_quantized(example, seeded, engine, family, tmp_path, transformers):
    _, folder = seeded(family)
    assert not cli.main(["convert", str(folder), str(tmp_path / "int4"), "--quantize", "int4", "--group", "128"])
    checkpoint, plain = prims.Checkpoint(tmp_path / "int4"), shutil.copytree(folder, tmp_path / "plain")
    quantized = {name: w for name, w in checkpoint.items() if isinstance(w, prims.QuantizedWeights)}
    assert len(quantized) >= 14 and all(each.dtype.bits == 4 for each in quantized.values())
    widened = {name: each.dequantize().T.copy() for name, each in quantized.items()}
    prims.save(plain / "model.safetensors", dict(checkpoint) | widened)
    peer = transformers.AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)
    dtype, tolerance = ("f32", 1e-5) if engine.kind == "cpu" else ("f16", 1e-2)
    compare(example, example.Llama.load(tmp_path / "int4", engine, dtype), peer, tolerance)


@pytest.mark.slow
def test_the_published_model_gives_the_greedy_tokens_of_transformers(example, transformers):
    try:
        folder, tokenizer = example.model_folder(example.MODEL), example.load_tokenizer(example.MODEL)
    except example.BadInput as error:
        pytest.skip(str(error))
    prompts = [
        tokenizer.encode(text).ids for text in ("The capital of France is", "Once upon a time, in a small town,")
    ]
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    steps = list(example.Llama.load(folder, prims.Engine(None), "f32").generate(prompts, 4, example.Sampling()))
    for index, prompt in enumerate(prompts):
        expected = peer.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
        assert [step[index] for step in steps] == expected.tolist()


def test_texts_are_printed_in_order_and_end_at_a_stop_token(example, seeded, capsys):
    _, folder = seeded("Llama")

    def texts(*options):
        example.main(["w5 w17", "w60", "--model", str(folder), "--tokens", "6", "--dtype", "f32", *options])
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    first, second = greedy = texts()
    assert (first[:2], len(first), second[0], len(second)) == (["w5", "w17"], 8, "w60", 7)
    assert greedy != texts(*(options := ["--temperature", "2", "--top-p", "0.9"])) == texts(*options)
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": int(first[3][1:])}
    (folder / "config.json").write_text(json.dumps(config))
    assert texts() == [first[:4], second]


def test_bad_input_gets_one_line(example, seeded, error_of, tmp_path):
    _, folder = seeded("Mistral")
    assert "more than the model's 80 positions" in error_of(example, "w1", "--model", folder, "--tokens", 80)
    assert "each must be 1 or more" in error_of(example, "w1", "", "--model", folder)
    assert "top_p must be from 0 to 1" in error_of(example, "w1", "--model", folder, "--top-p", 2)
    assert "has no tokenizer.json" in error_of(example, "w1", "--model", tmp_path)
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    assert "is 'gpt2', and not llama" in error_of(example, "w1", "--model", folder)
