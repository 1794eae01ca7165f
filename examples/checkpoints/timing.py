"""Times `prims convert` on a seeded, sharded model beside a copy of its files, and gives its peak memory.

    python examples/checkpoints/timing.py SCRATCH --gigabytes 10 "--dtype f16" "--quantize int4"

Each command is a process of its own, so its time includes starting Python. `convert` ends with its files on the disk,
so the copy is timed both until `cp` returns and until its files are there too. SCRATCH needs three times the room.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy

import prims

HIDDEN, KEYS, INNER, WORDS = 4096, 1024, 14336, 32768  # Mistral 7B's, with fewer layers
SHARD_BYTES = 2 * 10**9
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
# A child's peak counts that of the process that started it, so a small one does.
LAUNCHER = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)"""


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: float


def shapes(elements: float) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "model.embed_tokens.weight", (WORDS, HIDDEN)
    per_layer = sum(numpy.prod(shape) for shape in LAYER.values())
    for layer in range(max(1, round((elements - 2 * WORDS * HIDDEN) / per_layer))):
        yield from ((f"model.layers.{layer}.{name}.weight", shape) for name, shape in LAYER.items())
    yield "lm_head.weight", (WORDS, HIDDEN)


def make_model(folder: Path, nbytes: float, dtype: prims.DType) -> tuple[int, int]:
    """Returns its size and that of its largest tensor. Tensors are windows on one repeated run of normal values."""
    rng, period = numpy.random.default_rng(0), 4_000_037
    values = numpy.resize(rng.normal(0, 0.02, period).astype(dtype.numpy), WORDS * HIDDEN + period)
    shards: list[dict[str, numpy.ndarray]] = [{}]
    for name, shape in shapes(nbytes / dtype.itemsize):
        if sum(tensor.nbytes for tensor in shards[-1].values()) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = values[rng.integers(period) :][: numpy.prod(shape)].reshape(shape)
    folder.mkdir()
    places = {}
    for number, shard in enumerate(shards, 1):
        prims.save(folder / (file := f"model-{number:05}-of-{len(shards):05}.safetensors"), shard)
        places |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    sizes = [tensor.nbytes for shard in shards for tensor in shard.values()]
    return sum(sizes), max(sizes)


def measured(*command: object) -> Usage:
    output = subprocess.check_output([sys.executable, "-S", "-c", LAUNCHER, *map(str, command)])
    return Usage(*map(float, output.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("options", nargs="+", help="of one conversion, in quotes")
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--type", default="bf16", help="of the model")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        model, out = Path(scratch, "model"), Path(scratch, "out")
        total, largest = make_model(model, arguments.gigabytes * 1e9, prims.MemoryDesc((), arguments.type).dtype)
        print(f"{total / 1e9:.1f} GB of {arguments.type}; the largest tensor has {largest / 1e6:.0f} MB", flush=True)
        copy, start = measured("cp", "-r", "--reflink=never", model, out), time.perf_counter()
        for path in out.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        flushed = copy.seconds + time.perf_counter() - start
        print(f"cp: {copy.seconds:.1f} s, {flushed:.1f} s to the disk, {copy.cpu_seconds:.1f} s of CPU", flush=True)
        for options in arguments.options:
            shutil.rmtree(out)
            ours = measured(sys.executable, "-m", "prims", "convert", model, out, *options.split())
            print(
                f"{options}: {ours.seconds:.1f} s, {ours.seconds / copy.seconds:.2f} of cp,",
                f"{ours.seconds / flushed:.2f} of cp to the disk; {ours.cpu_seconds:.1f} s of CPU;",
                f"peak {ours.peak_bytes / 1e6:.0f} MB, {ours.peak_bytes / largest:.2f} of the largest tensor",
                flush=True,
            )


if __name__ == "__main__":
    main()
