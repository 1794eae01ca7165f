"""Continues a batch of prompts with a Llama, Mistral or Mixtral, and prints the tokens as they come.

The prompts are packed into one batch with no padding, and keys and values go to a paged cache. A decode step is one
CUDA graph, from the last tokens to the next: positions, lengths and random offsets live on the device and advance
there. Weights may be quantized, as `prims convert` writes them.
"""

import argparse
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
from model_files import BadInput, add_model_options, default_dtype, load_tokenizer, model_folder
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

import prims
from prims import Memory, MemoryDesc, QuantizedWeights, ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = 16  # tokens


class Config(NamedTuple):
    """What matters here of a model's config.json."""

    vocabulary: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    positions: int
    eps: float
    rope: dict[str, Any]
    window: int | None = None
    experts: int = 0
    experts_per_token: int = 0
    stop_tokens: Sequence[int] = ()

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Config":
        if (family := fields.get("model_type")) not in ("llama", "mistral", "mixtral"):
            raise BadInput(f"the model_type in config.json is {family!r}, and not llama, mistral or mixtral")
        if fields.get("attention_bias") or fields.get("mlp_bias") or fields.get("hidden_act", "silu") != "silu":
            raise BadInput("the model has biases, or another activation than silu")
        rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
        stop = fields.get("eos_token_id")
        try:
            heads = fields["num_attention_heads"]
            return cls(
                fields["vocab_size"],
                fields["num_hidden_layers"],
                heads,
                fields.get("num_key_value_heads") or heads,
                fields.get("head_dim") or fields["hidden_size"] // heads,
                fields["max_position_embeddings"],
                fields["rms_norm_eps"],
                {"rope_theta": fields.get("rope_theta", 10_000), **rope},
                fields.get("sliding_window"),
                fields.get("num_local_experts", 0),
                fields.get("num_experts_per_tok", 0),
                stop if isinstance(stop, list) else [stop],
            )
        except KeyError as error:
            raise BadInput(f"config.json has no {error}") from None

    def frequencies(self) -> NDArray:
        """The angle by which each pair of a head turns from one position to the next."""
        rope = self.rope
        plain = rope["rope_theta"] ** -(numpy.arange(0, self.head_size, 2) / self.head_size)
        if (scaling := rope.get("rope_type", rope.get("type", "default"))) in ("default", "linear"):
            return plain / rope.get("factor", 1)
        if scaling != "llama3":
            raise BadInput(f"the model scales its rotary embedding by {scaling!r}, and not by linear or llama3")
        turns = rope["original_max_position_embeddings"] * plain / math.tau
        kept = numpy.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return plain * (kept + (1 - kept) / rope["factor"])


class Layer(NamedTuple):
    """Matrices are [inputs, outputs], or with a router those of the MLP are [experts, inputs, outputs]."""

    attention_norm: Any
    qkv: Any
    output: Any
    mlp_norm: Any
    gate: Any
    up: Any
    down: Any
    router: Any = None


class Weights(NamedTuple):
    embedding: Any
    layers: list[Layer]
    norm: Any
    head: Any

    @classmethod
    def load(cls, checkpoint: prims.Checkpoint, config: Config, dtype: str) -> "Weights":
        def read(name: str, is_linear: bool = True) -> Any:
            if (name := f"{name}.weight") not in checkpoint:
                raise BadInput(f"the weights have no tensor {name}, so they are for another architecture")
            stored = checkpoint.weights(name) if is_linear else checkpoint[name]
            if isinstance(stored, QuantizedWeights):
                return stored if is_linear else stored.dequantize(dtype).T
            return ops.reorder(stored.to_array(), dtype=dtype)

        def joined(parts: list[Any]) -> Any:
            return QuantizedWeights.concat(parts) if isinstance(parts[0], QuantizedWeights) else ops.concat(parts, 1)

        def stacked(parts: list[Any]) -> Any:
            is_quantized = isinstance(parts[0], QuantizedWeights)
            return (
                QuantizedWeights.stack(parts) if is_quantized else ops.concat([w.T[None] for w in parts]).swapaxes(1, 2)
            )

        def layer(name: str) -> Layer:
            if config.experts:
                moe = f"{name}.block_sparse_moe"
                experts = [[read(f"{moe}.experts.{i}.{w}") for i in range(config.experts)] for w in ("w1", "w3", "w2")]
                mlp = [*map(stacked, experts), read(f"{moe}.gate")]
            else:
                mlp = [read(f"{name}.mlp.{part}_proj") for part in ("gate", "up", "down")]
            *qkv, output = (read(f"{name}.self_attn.{part}_proj") for part in "qkvo")
            first, second = (read(f"{name}.{part}_layernorm", False) for part in ("input", "post_attention"))
            return Layer(first, joined(qkv), output, second, *mlp)

        embedding = read("model.embed_tokens", False)
        head = embedding.T if checkpoint.config.get("tie_word_embeddings") else read("lm_head")
        return cls(
            embedding, [layer(f"model.layers.{i}") for i in range(config.layers)], read("model.norm", False), head
        )


class Sampling(NamedTuple):
    """The keywords of `prims.ops.sample`."""

    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0


class Batch(NamedTuple):
    """The device's arrays for some sequences. They keep their addresses from step to step."""

    tokens: Any  # [sequences]: the latest of each
    counters: Any  # [3, sequences]: that token's position, the sequence's length with it, and its index in `slots`
    slots: Any  # [sequences * positions]: where in the cache each token goes
    page_table: Any  # [sequences, pages]
    cache: list[tuple[Any, Any]]  # each layer's keys and values: [slots, heads, head size]
    cos: Any  # [positions, head size / 2]
    sin: Any


def transformer(
    config: Config, w: Weights, batch: Batch, tokens: Any, positions: Any, slots: Any, **packed: Any
) -> Any:
    """The last hidden states of `tokens`: one for each sequence, or with `packed` their prompts end to end."""

    def normalize(x: Any, scale: Any) -> Any:
        return ops.layer_normalization(x, scale, rms=True, eps=config.eps)

    def attend(queries: Any, *cache: Any) -> Any:
        pages = [each.reshape(-1, PAGE, config.kv_heads, config.head_size).swapaxes(1, 2) for each in cache]
        window = config.window and (config.window - 1, 0)
        paged = {"page_table": batch.page_table, "seqlens_k": batch.counters[1], "window_size": window}
        return ops.sdpa(queries if packed else queries[:, :, None], *pages, **paged, **packed)

    x, first_key, first_value = ops.gather(w.embedding, tokens), config.heads, config.heads + config.kv_heads
    for layer, (keys, values) in zip(w.layers, batch.cache, strict=True):
        qkv = (normalize(x, layer.attention_norm) @ layer.qkv).reshape(len(x), -1, config.head_size)
        queries = ops.rope(qkv[:, :first_key], batch.cos, batch.sin, positions=positions)
        ops.scatter(ops.rope(qkv[:, first_key:first_value], batch.cos, batch.sin, positions=positions), slots, out=keys)
        ops.scatter(qkv[:, first_value:], slots, out=values)
        x = x + attend(queries, keys, values).reshape(len(x), -1) @ layer.output

        y = normalize(x, layer.mlp_norm)
        if layer.router is None:
            x = x + (ops.eltwise(y @ layer.gate, "swish") * (y @ layer.up)) @ layer.down
        else:
            scores, experts = ops.top_k(ops.matmul(y, layer.router, dtype="f32"), config.experts_per_token)
            x = x + ops.moe(y, layer.gate, layer.up, layer.down, experts, ops.softmax(scores))
    return x


def choose_tokens(config: Config, w: Weights, batch: Batch, x: Any, sampling: Sampling) -> Any:
    """Draws the token that follows each row of `x`, and moves on to it. Returns the logits."""
    logits = ops.matmul(ops.layer_normalization(x, w.norm, rms=True, eps=config.eps), w.head, dtype="f32")
    ops.sample(logits, **sampling._asdict(), offset=batch.counters[0], out=batch.tokens)
    ops.binary(batch.counters, 1, "add", out=batch.counters)
    return logits


def prefill(
    config: Config, w: Weights, batch: Batch, prompts: Any, starts: Any, longest: int, sampling: Sampling
) -> Any:
    """`prompts` is the tokens, their positions and their slots. Sequence i has those from `starts[i]` on."""
    packed = {"cu_seqlens_q": starts, "max_seqlen_q": longest, "causal": "bottom_right"}
    x = transformer(config, w, batch, prompts[0], prompts[1], prompts[2], **packed)
    return choose_tokens(config, w, batch, ops.gather(x, starts[1:] - 1), sampling)


def decode(config: Config, w: Weights, batch: Batch, sampling: Sampling) -> Any:
    x = transformer(config, w, batch, batch.tokens, batch.counters[0], ops.gather(batch.slots, batch.counters[2]))
    return choose_tokens(config, w, batch, x, sampling)


class Llama:
    def __init__(self, config: Config, weights: Weights, engine: prims.Engine) -> None:
        self.config, self.engine, self.dtype = config, engine, Memory.of(weights.embedding).desc.dtype
        self.prefill = prims.jit(functools.partial(prefill, config, weights), engine=engine)
        self.decode = prims.jit(functools.partial(decode, config, weights), engine=engine)

    @classmethod
    def load(cls, folder: Any, engine: prims.Engine, dtype: str) -> "Llama":
        checkpoint = prims.Checkpoint(folder, engine)
        config = Config.of(checkpoint.config)
        return cls(config, Weights.load(checkpoint, config, dtype), engine)

    def new_batch(self, lengths: Sequence[int], count: int) -> tuple[Batch, NDArray]:
        """Room for `count` tokens after prompts of these lengths, and the slots on the host: [sequences, positions].

        The sequences take their pages in turn, as they would from a server's pool.
        """
        config, needs = self.config, [math.ceil((length + count) / PAGE) for length in lengths]
        is_used = numpy.arange(max(needs))[:, None] < needs
        page_table = numpy.where(is_used, is_used.cumsum().reshape(is_used.shape) - 1, -1).T
        slots = (page_table[..., None] * PAGE + numpy.arange(PAGE)).reshape(len(lengths), -1)
        last = numpy.array(lengths) - 1
        counters = [last, last + 1, last + numpy.arange(len(lengths)) * slots.shape[1]]
        desc = MemoryDesc((sum(needs) * PAGE, config.kv_heads, config.head_size), self.dtype)
        cache = [(self._empty(desc), self._empty(desc)) for _ in range(config.layers)]
        angles = numpy.arange(slots.shape[1])[:, None] * config.frequencies()
        tables = [self._upload(function(angles), "f4") for function in (numpy.cos, numpy.sin)]
        return Batch(*map(self._upload, (0 * last, counters, slots.ravel(), page_table)), cache, *tables), slots

    def steps(self, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling) -> Iterator[tuple[Batch, Any]]:
        """Enqueues each of `count` steps when it is asked for. The batch then has its tokens, beside these logits."""
        config, lengths = self.config, [len(prompt) for prompt in prompts]
        if min(lengths, default=0) < 1 or count < 1:
            raise BadInput(f"the prompts have {lengths} tokens and {count} more are wanted, but each must be 1 or more")
        if max(lengths) + count > config.positions:
            raise BadInput(f"{max(lengths)} + {count} tokens are more than the model's {config.positions} positions")
        tokens = numpy.concatenate(prompts)
        if not 0 <= tokens.min() <= tokens.max() < config.vocabulary:
            raise BadInput(f"a prompt has a token outside the model's vocabulary of {config.vocabulary}")

        batch, slots = self.new_batch(lengths, count)
        sequences, positions = numpy.nonzero(numpy.arange(slots.shape[1]) < numpy.array(lengths)[:, None])
        packed, starts = self._upload([tokens, positions, slots[sequences, positions]]), numpy.cumsum([0, *lengths])
        yield batch, self.prefill(batch, packed, self._upload(starts), max(lengths), sampling)
        for _ in range(count - 1):
            yield batch, self.decode(batch, sampling)

    def generate(self, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling) -> Iterator[dict[int, int]]:
        """For up to `count` steps, the next token of each sequence that has not yet given its stop token."""
        running = set(range(len(prompts)))
        for tokens in on_host(batch.tokens for batch, _ in self.steps(prompts, count, sampling)):
            yield {index: tokens[index] for index in sorted(running)}
            if not (running := {index for index in running if tokens[index] not in self.config.stop_tokens}):
                return

    def _empty(self, desc: MemoryDesc) -> Any:
        return Memory.empty(desc, self.engine).to_array()

    def _upload(self, values: Any, dtype: str = "i4") -> Any:
        return Memory.of(numpy.array(values, dtype, order="C")).to(self.engine).to_array()


def on_host(arrays: Iterator[Any]) -> Iterator[list[int]]:
    """The values of each. On a GPU it first asks for the next array, whose step then runs while the host is busy."""
    copies = []
    for array in arrays:
        if not hasattr(array, "get"):
            yield Memory.of(array).to_numpy().tolist()
            continue
        import cupy
        import cupyx

        values = array.get(out=cupyx.empty_pinned(array.shape, array.dtype), blocking=False)
        copies.append((values, cupy.cuda.get_current_stream().record()))
        if len(copies) == 2:
            yield _when_copied(*copies.pop(0))
    yield from (_when_copied(*copy) for copy in copies)


def _when_copied(values: NDArray, event: Any) -> list[int]:
    event.synchronize()
    return values.tolist()


def print_texts(tokenizer: Any, prompts: Sequence[str], steps: Iterator[dict[int, int]]) -> None:
    """One text after another, each as far as it is known. A token may be part of a character, which then waits."""
    streams = [DecodeStream(tokenizer.encode(prompt).ids, skip_special_tokens=True) for prompt in prompts]
    unprinted, current = list(prompts), 0
    for tokens in steps:
        for index, token in tokens.items():
            unprinted[index] += streams[index].step(tokenizer, token) or ""
        while current not in tokens:
            print(unprinted[current])
            current += 1
        print(unprinted[current], end="", flush=True)
        unprinted[current] = ""
    print(*unprinted[current:], sep="\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate (%(default)s)")
    parser.add_argument("--temperature", type=float, default=0, help="the default, 0, takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="draw from this many of the likeliest tokens")
    parser.add_argument("--top-p", type=float, help="draw from the likeliest tokens that have this share")
    parser.add_argument("--seed", type=int, default=0)
    add_model_options(parser, MODEL, "bf16")
    options = parser.parse_args(arguments)
    try:
        engine, tokenizer = prims.Engine(options.engine), load_tokenizer(options.model)
        model = Llama.load(model_folder(options.model), engine, options.dtype or default_dtype(engine, "bf16"))
        sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
        prompts = [tokenizer.encode(prompt).ids for prompt in options.prompts]
        print_texts(tokenizer, options.prompts, model.generate(prompts, options.tokens, sampling))
    except (BadInput, prims.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
