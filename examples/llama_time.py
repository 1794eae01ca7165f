"""Times a decode step of examples/llama.py, sampling included, on random weights of a published model's shape."""

import argparse
import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
from llama import Config, Layer, Llama, Sampling, Weights

import prims
from prims import Memory, MemoryDesc, QuantizedWeights
from prims.memory.libraries import import_cupy

GROUP = 128  # weights along K that share a scale
SAMPLING = Sampling(temperature=0.8, top_k=50, top_p=0.9)
_ROPE = {"rope_theta": 500_000}


class Shape(NamedTuple):
    config: Config
    hidden: int
    is_quantized: bool = False  # to int4, but for the embedding and the head


SHAPES = {
    "llama-3.2-1b": Shape(Config(128_256, 16, 32, 8, 64, 131_072, 1e-5, _ROPE), 8192),
    "llama-3.2-3b": Shape(Config(128_256, 28, 24, 8, 128, 131_072, 1e-5, _ROPE), 8192),
    "llama-3-8b-int4": Shape(Config(128_256, 32, 32, 8, 128, 8192, 1e-5, _ROPE), 14_336, True),
    "mistral-7b-int4": Shape(Config(32_768, 32, 32, 8, 128, 32_768, 1e-5, _ROPE), 14_336, True),
}


def random_weights(shape: Shape) -> Weights:
    cupy, config = import_cupy(), shape.config
    rng, width = cupy.random.default_rng(0), config.heads * config.head_size
    bf16 = functools.partial(prims.ops.reorder, dtype="bf16")

    def dense(inputs: int, outputs: int) -> Any:
        values = rng.standard_normal((outputs, inputs), "f4")
        values *= 2 / inputs**0.5
        return bf16(values).T

    def linear(inputs: int, outputs: int) -> Any:
        if not shape.is_quantized:
            return dense(inputs, outputs)
        nibbles = (256 * rng.random(outputs * inputs // 2, "f4")).astype("u1")
        scales = bf16(cupy.full((inputs // GROUP, outputs), 0.2 / inputs**0.5, "f4"))
        return QuantizedWeights(Memory(MemoryDesc((inputs, outputs), "s4", "ba"), nibbles), scales)

    def norm() -> Any:
        return bf16(cupy.sign(rng.standard_normal(width, "f4")))

    def layer() -> Layer:
        qkv = linear(width, (config.heads + 2 * config.kv_heads) * config.head_size)
        mlp = linear(width, shape.hidden), linear(width, shape.hidden), linear(shape.hidden, width)
        return Layer(norm(), qkv, linear(width, width), norm(), *mlp)

    head = dense(width, config.vocabulary)
    return Weights(head.T, [layer() for _ in range(config.layers)], norm(), head)


def weight_bytes(weights: Weights) -> int:
    """Those that a step reads."""
    tensors = [weights.head, *[each for layer in weights.layers for each in layer if each is not None]]
    parts = [part for each in tensors for part in (each if isinstance(each, QuantizedWeights) else [each])]
    return sum(Memory.of(part).desc.nbytes for part in parts if part is not None)


def seconds_per_step(steps: Iterator[Any], engine: prims.Engine, count: int) -> float:
    engine.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    engine.synchronize()
    return (time.perf_counter() - start) / count


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shapes", nargs="*", metavar="shape", help=f"among {', '.join(SHAPES)}; the default is all")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=128, help="its tokens (%(default)s)")
    parser.add_argument("--tokens", type=int, default=128, help="how many steps to time (%(default)s)")
    options = parser.parse_args(arguments)
    if unknown := set(options.shapes) - SHAPES.keys():
        parser.error(f"there is no shape {min(unknown)}")
    engine = prims.Engine("gpu")
    for name in options.shapes or SHAPES:
        weights, config = random_weights(SHAPES[name]), SHAPES[name].config
        model = Llama(config, weights, engine)
        prompts = numpy.random.default_rng(0).integers(config.vocabulary, size=(options.batch, options.prompt)).tolist()
        times = []
        for method in (model.steps, model.generate):
            seconds_per_step(steps := method(prompts, 4 + options.tokens, SAMPLING), engine, 4)
            times.append(1e3 * seconds_per_step(steps, engine, options.tokens))
        rate = weight_bytes(weights) / times[0] / 1e9
        print(f"{name}: {times[0]:.3f} ms a step, {rate:.2f} TB/s of weights; {times[1]:.3f} ms with each token read")


if __name__ == "__main__":
    main()
