"""Continues a text with GPT-2, greedily, with a key/value cache.

The cache is [slot, layer, 3 * width]. Each layer's projection writes its queries, keys and values straight into it,
and attention reads them as strided views. Token i ends up in slot i + 1, but while it is being decoded it is in slot 0,
and a mask hides the slots that are still empty. Attention does not depend on the order of its keys, so every step has
the same signature: it is traced once, and one CUDA graph serves them all.
"""

import argparse
import functools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
from model_files import (
    NUMPY_TYPES,
    BadInput,
    Constants,
    Weights,
    add_model_options,
    default_dtype,
    load_tokenizer,
    model_file,
)
from numpy.typing import NDArray

import prims
from prims import Memory, MemoryDesc, ops

MODEL = "openai-community/gpt2"


class Config(NamedTuple):
    """The fields of a model's config.json that matter here."""

    n_layer: int
    n_head: int
    n_embd: int
    n_positions: int
    layer_norm_epsilon: float
    eos_token_id: int | None

    @classmethod
    def load(cls, model: str) -> "Config":
        path = model_file(model, "config.json")
        try:
            fields = json.loads(path.read_bytes())
            return cls(*[fields[name] for name in cls._fields])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{path} is not the configuration of a GPT-2: {error!r}") from None


def transformer(config: Config, w: Constants, x: Any, cache: Any, mask: Any = None) -> Any:
    """The logits that follow the embedded tokens `x`, whose entries go into the cache's first slots.

    They attend to the slots that `mask` keeps, or without one causally.
    """

    def normalize(x: Any, name: str) -> Any:
        return ops.layer_normalization(x, w[f"{name}.weight"], w[f"{name}.bias"], eps=config.layer_norm_epsilon)

    def linear(x: Any, name: str) -> Any:
        return ops.matmul(x, w[f"{name}.weight"].astype(x.dtype), w[f"{name}.bias"])

    def heads(rows: Any, part: int) -> Any:
        """One part of [tokens, 3 * width], as [1, heads, tokens, head size]."""
        return rows.reshape(1, len(rows), 3, config.n_head, -1)[:, :, part].transpose(0, 2, 1, 3)

    for layer in range(config.n_layer):
        name, new, seen = f"h.{layer}", cache[: len(x), layer], cache[:, layer]
        new[...] = linear(normalize(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
        y = ops.sdpa(heads(new, 0), heads(seen, 1), heads(seen, 2), mask, causal="top_left" if mask is None else None)
        x = x + linear(y.transpose(0, 2, 1, 3).reshape(x.shape), f"{name}.attn.c_proj")
        y = ops.eltwise(linear(normalize(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"), "gelu_tanh")
        x = x + linear(y, f"{name}.mlp.c_proj")
    return ops.matmul(normalize(x[-1:], "ln_f"), w["wte.weight"].T.astype(x.dtype), dtype="f32")


class Gpt2:
    """The weights, which every text shares. Their packed layouts do not depend on the number of tokens."""

    def __init__(self, config: Config, weights: Weights, engine: prims.Engine, dtype: str) -> None:
        self.config, self.engine, self.dtype = config, engine, dtype
        self.weights = Weights({name.removeprefix("transformer."): values for name, values in weights.items()})
        self.forward = prims.jit(functools.partial(transformer, config, Constants(self.weights)), engine=engine)

    def new_cache(self, slots: int) -> tuple[Any, Memory]:
        """The cache as an array, and its mask."""
        desc = MemoryDesc((slots, self.config.n_layer, 3 * self.config.n_embd), self.dtype)
        cache = Memory.empty(desc, self.engine).to_array()
        cache.fill(0)  # a hidden value is still multiplied by 0, so it must be finite
        return cache, Memory.empty(MemoryDesc((1, 1, 1, slots), "bool"), self.engine)

    def logits(self, prompt: Sequence[int], count: int) -> Iterator[NDArray]:
        """The logits of each of the next `count` tokens, when the likeliest is always taken."""
        config, length = self.config, len(prompt)
        if length == 0 or count < 1:
            raise BadInput(f"the prompt has {length} tokens and {count} more are wanted, but each must be at least 1")
        if length + count > config.n_positions:
            raise BadInput(f"{length} + {count} tokens are more than the model's {config.n_positions} positions")
        if not 0 <= min(prompt) <= max(prompt) < (known := len(self.weights["wte.weight"])):
            raise BadInput(f"the prompt has a token outside the model's vocabulary of {known}")

        slots = numpy.arange(length + count)
        cache, mask = self.new_cache(len(slots))
        yield (logits := self._predict(prompt, 0, cache[1 : length + 1]))
        for position in range(length, length + count - 1):
            mask.assign((slots <= position).reshape(mask.desc.dims))
            logits = self._predict([int(logits.argmax())], position, cache, mask)
            ops.reorder(cache[0], out=cache[position + 1], engine=self.engine)
            yield logits

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Up to `count` tokens. The end-of-text token is the last."""
        for logits in self.logits(prompt, count):
            yield (token := int(logits.argmax()))
            if token == self.config.eos_token_id:
                return

    def _predict(self, tokens: Sequence[int], position: int, cache: Any, mask: Memory | None = None) -> NDArray:
        """The logits that follow `tokens`, the first of which is at `position`."""
        weights = self.weights
        embedded = weights["wte.weight"][list(tokens)] + weights["wpe.weight"][position : position + len(tokens)]
        x = Memory.of(embedded.astype(NUMPY_TYPES[self.dtype])).to(self.engine)
        return Memory.of(self.forward(x, cache, mask)).to_numpy()[0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate (%(default)s)")
    add_model_options(parser, MODEL)
    options = parser.parse_args(arguments)
    try:
        engine = prims.Engine(options.engine)
        config, tokenizer = Config.load(options.model), load_tokenizer(options.model)
        model = Gpt2(config, Weights.load(options.model), engine, options.dtype or default_dtype(engine))
        prompt = tokenizer.encode(options.prompt).ids
        print(tokenizer.decode([*prompt, *model.generate(prompt, options.tokens)]))
    except (BadInput, prims.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
