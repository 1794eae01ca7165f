"""Continues a text with GPT-2, greedily, with a key/value cache.

The cache is [slot, layer, 3 * width]. Each layer's projection writes its queries, keys and values straight into it,
and attention reads them as strided views. Token i ends up in slot i + 1, but while it is being decoded it is in slot 0,
and a mask hides the slots that are still empty. Attention does not depend on the order of its keys, so every step has
the same descriptors and pointers: it compiles nothing, and one CUDA graph serves them all.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
from network import BadInput, Constant, Network, Weights, add_model_options, default_dtype, model_file
from numpy.typing import NDArray
from tokenizers import Tokenizer

import prims
from prims import Memory, MemoryDesc, post_ops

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


class Gpt2:
    """The weights, which every text shares. Their packed layouts do not depend on the number of tokens."""

    def __init__(self, config: Config, weights: Weights, engine: prims.Engine, dtype: str) -> None:
        self.config, self.engine, self.dtype = config, engine, dtype
        self.weights = Weights({name.removeprefix("transformer."): values for name, values in weights.items()})
        self._constants: dict[str, Constant] = {}
        self.vocabulary = Constant(self.weights["wte.weight"].T, dtype, "any")

    def parameters(self, layer: str) -> tuple[Constant, Constant]:
        """A layer's weight and bias. Vectors stay in f32."""
        names = f"{layer}.weight", f"{layer}.bias"
        for name in names:
            if name not in self._constants:
                values = self.weights[name]
                self._constants[name] = Constant(values, *([self.dtype, "any"] if values.ndim == 2 else ["f32"]))
        return self._constants[names[0]], self._constants[names[1]]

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
        filled = cache[1 : length + 1]
        yield (logits := Pass(self, filled, filled)(prompt, 0))
        step = Pass(self, cache[:1], cache, mask)
        for position in range(length, length + count - 1):
            mask.assign((slots <= position).reshape(mask.desc.dims))
            logits = step([int(logits.argmax())], position)
            prims.ops.reorder(cache[0], out=cache[position + 1], engine=self.engine)
            yield logits

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Up to `count` tokens. The end-of-text token is the last."""
        for logits in self.logits(prompt, count):
            yield (token := int(logits.argmax()))
            if token == self.config.eos_token_id:
                return


class Pass:
    """The network for the tokens that go into the cache's slots `new`. They attend to the slots `seen`: to those
    that `mask` keeps, or without one causally."""

    def __init__(self, model: Gpt2, new: Any, seen: Any, mask: Memory | None = None) -> None:
        self.model, self.network = model, Network(model.engine)
        self.stream = x = Memory.empty(MemoryDesc((len(new), model.config.n_embd), model.dtype), model.engine)
        residual = post_ops.Binary("add", x.desc, name="skip")
        for index in range(model.config.n_layer):
            name = f"h.{index}"
            self._linear(self._normalize(x, f"{name}.ln_1"), f"{name}.attn.c_attn", dst=Memory.of(new[:, index]))
            y = self._attend(new[:, index], seen[:, index], mask)
            self._linear(y, f"{name}.attn.c_proj", residual, skip=x, dst=x)
            y = self._linear(self._normalize(x, f"{name}.ln_2"), f"{name}.mlp.c_fc", post_ops.Eltwise("gelu_tanh"))
            self._linear(y, f"{name}.mlp.c_proj", residual, skip=x, dst=x)
        last = self._normalize(Memory.of(x.to_array()[-1:]), "ln_f")
        head = prims.Matmul(last.desc, model.vocabulary.desc, dst_dtype="f32")
        self.logits = self.network.add(head, src=last, weights=model.vocabulary)

    def __call__(self, tokens: Sequence[int], position: int) -> NDArray:
        """The logits that follow `tokens`, the first of which is at `position`."""
        weights = self.model.weights
        embedded = weights["wte.weight"][list(tokens)] + weights["wpe.weight"][position : position + len(tokens)]
        self.stream.assign(embedded.astype(self.stream.desc.dtype.numpy))
        self.network.run()
        return self.logits.to_numpy()[0].copy()

    def _normalize(self, x: Memory, name: str) -> Memory:
        scale, shift = self.model.parameters(name)
        op = prims.LayerNormalization(x.desc, scale.desc, shift.desc, eps=self.model.config.layer_norm_epsilon)
        return self.network.add(op, src=x, scale=scale, shift=shift)

    def _linear(self, x: Memory, name: str, *fused: Any, **operands: Memory) -> Memory:
        matrix, bias = self.model.parameters(name)
        op = prims.Matmul(x.desc, matrix.desc, bias.desc, dst=operands["dst"].desc if "dst" in operands else None)
        return self.network.add(op, *fused, src=x, weights=matrix, bias=bias, **operands)

    def _attend(self, new: Any, seen: Any, mask: Memory | None) -> Memory:
        result = Memory.empty(self.stream.desc, self.model.engine)
        views = {
            "queries": self._heads(new, 0),
            "keys": self._heads(seen, 1),
            "values": self._heads(seen, 2),
            "dst": self._heads(result.to_array(), 0),
        } | ({"mask": mask} if mask else {})
        op = prims.Sdpa(**{name: view.desc for name, view in views.items()}, causal=None if mask else "top_left")
        self.network.add(op, **views)
        return result

    def _heads(self, rows: Any, part: int) -> Memory:
        """One part of an array [tokens, parts * width], viewed as [1, heads, tokens, head size]."""
        width, heads = self.model.config.n_embd, self.model.config.n_head
        memory = Memory.of(rows[:, part * width : (part + 1) * width])
        return memory.view(memory.desc.reshape((1, len(rows), heads, width // heads)).permute((0, 2, 1, 3)))


def load_tokenizer(model: str) -> Tokenizer:
    path = model_file(model, "tokenizer.json")
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise BadInput(f"cannot read {path}: {error}") from None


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
