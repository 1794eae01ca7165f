"""Times resnet50.py and gpt2.py against PyTorch, on seeded weights of the published models' shapes.

Both sides are CUDA graphs in f16, and the peers are PyTorch eager and torch.compile. The logits are
compared before anything is timed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gpt2
import numpy
import resnet50
import safetensors.numpy
import torch
import torch_models
from model_files import Weights, default_dtype
from PIL import Image

import prims
from prims import Memory, MemoryDesc
from prims.harness.peers.torch.formula import Formula
from prims.harness.peers.torch.peer import Peer
from prims.tuning.timer import Runnable, time_precisely

TOLERANCE = 0.01  # of the logits, by norm


class Match(NamedTuple):
    """One computation, in both libraries."""

    ours: Callable[[], Any]  # enqueues on the current stream, and gives the logits
    peer: Callable[[torch.Tensor], torch.Tensor]
    argument: torch.Tensor


def resnet_match(weights: Weights, batch: int, engine: prims.Engine, size: int = resnet50.SIZE) -> Match:
    images = Memory.empty(MemoryDesc((batch, 3, size, size), default_dtype(engine), "nhwc"), engine)
    classify, copy = resnet50.classifier(weights, engine), fill(images)
    return Match(lambda: classify(images), torch_models.resnet(weights, copy.device, copy.dtype), copy)


def gpt2_match(config: gpt2.Config, weights: Weights, slots: int, engine: prims.Engine) -> Match:
    """A token that attends to a full cache, from its embedding to its logits, and its entry in the cache."""
    model = gpt2.Gpt2(config, weights, engine, default_dtype(engine))
    cache, mask = model.new_cache(slots)
    mask.assign(numpy.ones(mask.desc.dims, bool))
    x = Memory.empty(MemoryDesc((1, config.n_embd), model.dtype), engine)
    peer, token = torch_models.gpt2_step(config, weights, fill(Memory.of(cache))), fill(x)

    def step() -> Any:
        logits = model.forward(x, cache, mask)
        prims.ops.reorder(cache[0], out=cache[1], engine=engine)
        return logits

    return Match(step, peer, token)


def fill(memory: Memory) -> torch.Tensor:
    """Stores random values, and returns a copy of them."""
    memory.assign(numpy.random.default_rng(0).standard_normal(memory.desc.dims, "f4").astype(memory.desc.dtype.numpy))
    return torch.from_dlpack(memory.to_array()).clone()


def times(match: Match, engine: prims.Engine, with_compile: bool) -> dict[str, float]:
    """Microseconds, ours first."""
    functions: dict[str, Any] = {"eager": match.peer}
    if with_compile:
        torch.compiler.reset()
        functions["torch.compile"] = torch.compile(match.peer, dynamic=False, fullgraph=True)
    logits = Memory.of(match.ours())
    result = MemoryDesc(logits.desc.dims, "f32")
    formulas = [Formula(name, lambda given, f=f: f(given["x"])) for name, f in functions.items()]
    peers = [Peer(each.name, each, [{"x": match.argument}], result, engine, lambda y, _: y) for each in formulas]
    for peer in peers:
        if not (difference := peer.difference(logits)) < TOLERANCE:
            sys.exit(f"error: our logits differ from those of {peer.name} by {difference:.2g} of their norm")
    ours = Runnable([lambda stream: match.ours()])  # the timer makes its stream the current one
    return dict(zip(["prims", *functions], time_precisely([ours, *peers], engine), strict=True))


def new_batch(weights: Weights, engine: prims.Engine, batches: range, size: int = resnet50.SIZE) -> float:
    """The median of the seconds that ResNet-50 takes to trace and plan a batch that it has not seen."""
    classify, marks = resnet50.classifier(weights, engine), []
    for batch in batches:
        images = Memory.empty(MemoryDesc((batch, 3, size, size), default_dtype(engine), "nhwc"), engine)
        began = time.perf_counter()
        classify.primitive_desc(images)
        marks.append(time.perf_counter() - began)
    return statistics.median(marks)


def first_results(weights: Weights, engine: prims.Engine) -> list[float]:
    """The seconds that resnet50.py runs for, from starting Python: with an empty kernel cache, and then again."""
    with tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(weights, Path(folder, "model.safetensors"))
        Image.new("RGB", (300, 300), "teal").save(image := Path(folder, "image.png"))
        command = [sys.executable, resnet50.__file__, image, "--model", folder, "--engine", engine.name]
        marks = [time.perf_counter()]
        for _ in range(2):
            subprocess.run(command, env=os.environ | {"PRIMS_CACHE_DIR": folder}, check=True, stdout=subprocess.DEVNULL)
            marks.append(time.perf_counter())
    return list(numpy.diff(marks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    options = parser.parse_args()
    if reason := prims.Engine.why_no_gpu():
        sys.exit(f"error: {reason}")
    engine, config = prims.Engine("gpu"), torch_models.GPT2
    torch.backends.cudnn.benchmark = True
    resnet, decoder = torch_models.resnet_weights(), torch_models.gpt2_weights(config)
    print(
        "ResNet-50's first result: {:.1f} s with an empty cache, then {:.1f} s".format(*first_results(resnet, engine))
    )
    print(f"ResNet-50 at a new batch: {new_batch(resnet, engine, range(2, 32)):.3f} s to trace and plan")

    matches = {f"ResNet-50, batch {batch}": resnet_match(resnet, batch, engine) for batch in (1, 64)}
    matches |= {f"GPT-2, token {slots}": gpt2_match(config, decoder, slots, engine) for slots in (128, 1024)}
    for name, match in matches.items():
        found = times(match, engine, not options.no_compile)
        ours, *peers = found.values()
        print(
            f"{name}: {', '.join(f'{who} {us:.0f} us' for who, us in found.items())}; speed-up {min(peers) / ours:.2f}"
        )


if __name__ == "__main__":
    main()
