"""The workloads of model_benchmark.py: stock timm and transformers models, built from their configurations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as tf
from torch import nn
from torch.nn import functional

Inputs = dict[str, torch.Tensor]


class Built(NamedTuple):
    model: nn.Module
    inputs: Inputs
    loss: Callable[[Any], torch.Tensor]  # of the model's result


def _images(batch: int, size: int = 224, channels: int = 3) -> torch.Tensor:
    return torch.randn(batch, channels, size, size).contiguous(memory_format=torch.channels_last)


def _timm(name: str) -> Callable[[int, bool], Built]:
    def build(batch: int, is_training: bool) -> Built:
        import timm

        model, labels = timm.create_model(name).to(memory_format=torch.channels_last), torch.randint(1000, [batch])
        return Built(model, {"x": _images(batch)}, lambda logits: functional.cross_entropy(logits, labels))

    return build


def _text(model: nn.Module, batch: int, length: int, has_labels: bool) -> Built:
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return Built(model, {"input_ids": tokens} | ({"labels": tokens} if has_labels else {}), lambda result: result.loss)


def _bert(batch: int, is_training: bool) -> Built:
    return _text((tf.BertForMaskedLM if is_training else tf.BertModel)(tf.BertConfig()), batch, 128, is_training)


def _llama(batch: int, is_training: bool) -> Built:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = tf.LlamaConfig(num_hidden_layers=4, use_cache=False, **sizes)
    return _text(tf.LlamaForCausalLM(config), batch, 1024, is_training)


def _gpt2(batch: int, is_training: bool) -> Built:
    return _text(tf.GPT2LMHeadModel(tf.GPT2Config(use_cache=False)), batch, 512, is_training)


def _whisper(batch: int, is_training: bool) -> Built:
    model = tf.WhisperForConditionalGeneration(tf.WhisperConfig(use_cache=False))
    inputs = {"input_features": torch.randn(batch, 80, 3000), "decoder_input_ids": torch.randint(50000, (batch, 64))}
    return Built(model, inputs, lambda result: result.logits.mean())


def _segformer(batch: int, is_training: bool) -> Built:
    model = tf.SegformerForSemanticSegmentation(tf.SegformerConfig(num_labels=150))
    inputs = {"pixel_values": _images(batch, 512)}
    return Built(model.to(memory_format=torch.channels_last), inputs, lambda result: result.logits.mean())


MODELS = {
    **{name: _timm(name) for name in ("resnet50", "convnext_tiny", "efficientnet_b0", "regnety_032", "densenet121")},
    "vit": _timm("vit_base_patch16_224"),
    "swin": _timm("swin_tiny_patch4_window7_224"),
    "bert": _bert,
    "llama": _llama,
    "gpt2": _gpt2,
    "whisper": _whisper,
    "segformer": _segformer,
}

# A workload is MODEL:BATCH, or MODEL:BATCH:train.
WORKLOADS = (
    *("resnet50:1", "resnet50:64", "convnext_tiny:64", "efficientnet_b0:64", "regnety_032:64", "vit:64", "bert:1"),
    *("llama:4", "whisper:8", "swin:64", "segformer:8", "densenet121:64", "gpt2:8"),
    *("resnet50:64:train", "convnext_tiny:64:train", "vit:64:train", "bert:32:train", "llama:4:train"),
)


def build(workload: str, device: str) -> Built:
    """Inference is in bf16. Training keeps f32 parameters, and is to run under autocast."""
    name, batch, *is_training = workload.split(":")
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs, loss = MODELS[name](int(batch), bool(is_training))
    if is_training:
        return Built(model.train(), inputs, loss)
    inputs = {name: each.bfloat16() if each.is_floating_point() else each for name, each in inputs.items()}
    return Built(model.eval().bfloat16(), inputs, loss)
