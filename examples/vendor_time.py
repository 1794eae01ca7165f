"""Times the plugin prims-vendor, which must be installed, against PyTorch itself.

On a GPU it gives the host time of a product. On the CPU it gives the time of ResNet-50, against a PyTorch model that
has its batch norms folded and its channels last.
"""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import resnet50
import torch
import torch_models

import prims


def least_seconds(
    calls: Sequence[Callable[[], Any]], repeats: int, rounds: int, wait: Callable[[], Any]
) -> list[float]:
    """Of one call of each. They take turns, and `wait` is not timed."""
    least = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            wait()
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            least[index] = min(least[index], (time.perf_counter() - began) / repeats)
    return least


def product(dtype: torch.dtype, has_bias: bool, size: int = 192) -> None:
    src, weights, dst = (torch.randn(size, size, dtype=dtype, device="cuda") for _ in range(3))
    inputs = {"src": src, "weights": weights} | ({"bias": src[0].clone()} if has_bias else {})
    op = prims.Matmul(*(prims.Memory.of(each).desc for each in inputs.values()))
    primitive = prims.Primitive(prims.PrimitiveDesc(op, "gpu", impl="vendor:matmul"))
    peer = functools.partial(torch.addmm, inputs["bias"]) if has_bias else torch.mm
    calls = [
        functools.partial(primitive.execute, **inputs, dst=dst),
        functools.partial(peer, src, weights, out=dst),
        functools.partial(prims.ops.matmul, *inputs.values(), impl="vendor:matmul"),
        functools.partial(peer, src, weights),
    ]
    seconds = least_seconds(calls, 100, 20, torch.cuda.synchronize)
    for name, ours, theirs in (("execute", *seconds[:2]), ("prims.ops", *seconds[2:])):
        title = f"{op.src.dtype} product{' with a bias' * has_bias}, {name}"
        print(f"{title}: {ours * 1e6:.1f} us on the host, PyTorch {theirs * 1e6:.1f}: {ours / theirs:.2f}x", flush=True)


def resnet(batches: Sequence[int], rounds: int) -> None:
    weights = torch_models.resnet_weights()
    classify = resnet50.classifier(weights, prims.Engine("cpu"))
    peer = torch_models.resnet(weights, torch.device("cpu"), torch.float32)
    for batch in batches:
        pixels = numpy.random.default_rng(0).standard_normal((batch, resnet50.SIZE, resnet50.SIZE, 3), "f4")
        images = pixels.transpose(0, 3, 1, 2)
        calls = [functools.partial(classify, images), functools.partial(peer, torch.from_numpy(images))]
        logits, expected = (numpy.asarray(call()) for call in calls)
        error = numpy.linalg.norm(logits - expected) / numpy.linalg.norm(expected)
        ours, theirs = least_seconds(calls, 2, rounds, contextlib.nullcontext)
        times = f"{ours * 1e3:.1f} ms, PyTorch {theirs * 1e3:.1f}: {ours / theirs:.2f}x"
        print(
            f"ResNet-50 at batch {batch} on {torch.get_num_threads()} threads: {times}, error {error:.0e}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("cpu", "gpu"))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8], help="of ResNet-50")
    parser.add_argument("--rounds", type=int, default=6, help="of ResNet-50")
    options = parser.parse_args()
    square = prims.MemoryDesc((8, 8), "f32")
    try:
        prims.PrimitiveDesc(prims.Matmul(square, square), options.engine, impl="vendor:matmul")
    except prims.Error as error:
        parser.exit(1, f"error: this needs `pip install examples/prims-vendor`, and PyTorch for the engine. {error}\n")
    if options.engine == "cpu":
        return resnet(options.batches, options.rounds)
    for dtype in (torch.float16, torch.float32):
        for has_bias in (False, True):
            product(dtype, has_bias)


if __name__ == "__main__":
    main()
