"""What resnet50.py, gpt2.py and llama.py share: their options, and reading a model's files."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

import prims

NUMPY_TYPES = {"f16": "float16", "f32": "float32"}


class BadInput(Exception):
    """Something that the user can put right. Its message is one line."""


def add_model_options(parser: argparse.ArgumentParser, model: str, half: str = "f16") -> None:
    parser.add_argument("--model", default=model, help="a folder, or a repository on Hugging Face (%(default)s)")
    parser.add_argument("--engine", help="the default is the first GPU, else the CPU")
    parser.add_argument(
        "--dtype", choices=sorted({half, *NUMPY_TYPES}), help=f"the default is {half} on a GPU, else f32"
    )


def default_dtype(engine: prims.Engine, half: str = "f16") -> str:
    return half if engine.kind == "gpu" else "f32"


def model_file(model: str, name: str) -> Path:
    """A file of `model`, which is a folder or a repository on Hugging Face."""
    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise BadInput(f"the folder {model} has no {name}")
        return path
    return _download(model, name, lambda hub: hub.hf_hub_download(model, name))


def model_folder(model: str) -> Path:
    """One with the configuration and the weights of `model`, however many files those are."""
    patterns = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
    if Path(model).is_dir():
        return Path(model)
    return _download(model, "weights", lambda hub: hub.snapshot_download(model, allow_patterns=patterns))


def load_tokenizer(model: str) -> Any:
    from tokenizers import Tokenizer

    path = model_file(model, "tokenizer.json")
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise BadInput(f"cannot read {path}: {error}") from None


def _download(model: str, name: str, fetch: Callable[[Any], str]) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise BadInput(f"{model} is no folder, and to download it needs `pip install huggingface_hub`") from None
    try:
        return Path(fetch(huggingface_hub))
    except Exception as error:  # the hub's client lets through those of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BadInput(f"{model} is no folder, and its {name} did not download: {reason}") from None


class Weights(dict[str, NDArray]):
    """A model's tensors by name."""

    @classmethod
    def load(cls, model: str) -> "Weights":
        path = model_file(model, "model.safetensors")
        try:
            return cls(safetensors.numpy.load_file(path))
        except (OSError, safetensors.SafetensorError) as error:
            raise BadInput(f"cannot read {path}: {error}") from None

    def __missing__(self, name: str) -> NDArray:
        raise BadInput(f"the weights have no tensor {name}, so they are for another architecture")


class Constants(dict[str, Any]):
    """The same, each as a `prims.constant`, which `prims.jit` folds and packs once."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, prims.constant(self.weights[name]))
