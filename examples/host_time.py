"""Measures the host's time to launch an f16 matmul, to replay a graph, to meet a new size, and to get a first result.

    python examples/host_time.py [--engine gpu] [--calls 300] [--rounds 9] [--size 1024]

The kernels are short, so the GPU keeps up and the clock sees only the host.
"""

import argparse
import contextlib
import functools
import itertools
import operator
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy

import prims

Zeros = Callable[..., Any]
"""`zeros(*shape)` makes an f16 array on the engine's device."""


def report(what: str, seconds: float, unit: str = "us") -> None:
    print(f"{what:52}{seconds * {'us': 1e6, 'ms': 1e3}[unit]:10.1f} {unit}", flush=True)


def describe(m: int, size: int, engine: prims.Engine) -> prims.PrimitiveDesc:
    op = prims.Matmul(prims.MemoryDesc((m, size), "f16"), prims.MemoryDesc((size, size), "f16"))
    return prims.PrimitiveDesc(op, engine)


def libraries(engine: prims.Engine) -> dict[str, Zeros]:
    """CuPy on a GPU or NumPy on the host, then PyTorch if it can use the same device."""
    if engine.kind == "gpu":
        import cupy

        cupy.cuda.Device(engine.device).use()
        found: dict[str, Zeros] = {"CuPy": lambda *shape: cupy.zeros(shape, "f2")}
    else:
        found = {"NumPy": lambda *shape: numpy.zeros(shape, "f2")}
    with contextlib.suppress(ImportError):
        import torch

        device = engine.device if engine.kind == "gpu" else "cpu"
        if device == "cpu" or torch.cuda.is_available():
            found["PyTorch"] = lambda *shape: torch.zeros(shape, dtype=torch.half, device=device)
    return found


def per_call(call: Callable[..., object], rounds: Sequence[Sequence[tuple]], engine: prims.Engine) -> float:
    """The median over rounds. Each starts with an idle GPU, and is too short to fill its launch queue."""
    times = []
    for calls in rounds:
        engine.synchronize()
        began = perf_counter()
        for a, b, c in calls:
            call(a, b, c)
        times.append((perf_counter() - began) / len(calls))
    return statistics.median(times)


def time_launches(library: str, zeros: Zeros, engine: prims.Engine, size: int, calls: int, rounds: int) -> None:
    execute = prims.Primitive(describe(size, size, engine)).execute
    arrays = list(zip(*[zeros(rounds * calls, size, size) for _ in range(3)], strict=True))
    seen, new = [[arrays[0]] * calls] * rounds, [arrays[start::rounds] for start in range(rounds)]
    rows = [
        ("execute, seen arrays", lambda a, b, c: execute(src=a, weights=b, dst=c), seen),
        ("execute, new pointers", lambda a, b, c: execute(src=a, weights=b, dst=c), new),
        ("prims.ops.matmul with out=", lambda a, b, c: prims.ops.matmul(a, b, out=c), seen),
    ]
    if library == "PyTorch":
        from torch import mm

        rows.append(("torch.mm with out=", lambda a, b, c: mm(a, b, out=c), seen))
    for name, call, arguments in rows:
        report(f"{library}: {name}", per_call(call, arguments, engine))


def time_replays(library: str, zeros: Zeros, engine: prims.Engine, size: int, calls: int, rounds: int) -> None:
    """A graph of 50 layers, on new inputs. Its results are kept, so each is at a new address too."""
    weights, kept = [zeros(size, size) for _ in range(50)], list[Any]()
    constants = [*map(prims.constant, weights)]
    forward = prims.jit(lambda x: functools.reduce(operator.matmul, constants, x))
    inputs = [[(x, None, None) for x in zeros(calls // 10 + 1, size, size)] for _ in range(rounds)]
    kept += [zeros(size, size) for _ in itertools.chain(*inputs)]
    kept.clear()  # The library's pool now holds the results' memory, as it would after a program's first steps.
    seconds = per_call(lambda x, *_: kept.append(forward(x)), inputs, engine)
    report(f"{library}: a graph's replay, new input and output", seconds)

    # As in training: 500 launches, of which most have a result of their own, while the last step's are still alive.
    saving = prims.jit(lambda x: [*itertools.accumulate(weights * 10, operator.matmul, initial=x)][1:])

    def step(x: Any, *_: None) -> None:
        kept[:] = saving(x)

    report(f"{library}: a replay with 500 results", per_call(step, [inputs[0][:1] * 2] * 2 * rounds, engine))


def time_new_sizes(library: str, zeros: Zeros, engine: prims.Engine, size: int, count: int) -> None:
    """From descriptor to launch. Every M is new to the process, and they come in shuffled order."""
    values = random.Random(0).sample(range(size, size + 3 * count), 2 * count)
    src, weights, dst = zeros(max(values), size), zeros(size, size), zeros(max(values), size)

    # The first half of the sizes only finds the kernels, so that the second half compiles nothing.
    compiled = {pd.instance_name: pd for pd in [describe(m, size, engine) for m in values[:count]]}
    with ThreadPoolExecutor() as pool:
        list(pool.map(prims.Primitive, compiled.values()))

    times = []
    for m in values[count:]:
        a, c = src[:m], dst[:m]
        began = perf_counter()
        pd = describe(m, size, engine)
        if pd.instance_name in compiled:
            prims.Primitive(pd).execute(src=a, weights=weights, dst=c)
            times.append(perf_counter() - began)
    engine.synchronize()
    report(f"{library}: a new M on compiled kernels, median", statistics.median(times))
    report(f"{library}: a new M on compiled kernels, mean", statistics.mean(times))


def time_new_images(library: str, zeros: Zeros, engine: prims.Engine, count: int) -> None:
    """As for a new M, on a channels-last 3 x 3 convolution of 64 channels."""
    sizes = random.Random(0).sample([(h, w) for h in range(16, 16 + count) for w in range(16, 16 + count)], 2 * count)
    pixels = (16 + count) ** 2
    src, dst = zeros(pixels, 64), zeros(pixels, 64)
    for form, groups in (("dense", 1), ("depthwise", 64)):
        weights, compiled, times = prims.as_memory(zeros(64, 3, 3, 64 // groups), "ohwi"), set(), []
        for h, w in sizes:
            x, y = (prims.as_memory(each[: h * w].reshape(1, h, w, 64), "nhwc") for each in (src, dst))
            began = perf_counter()
            op = prims.Convolution(
                prims.MemoryDesc((1, 64, h, w), "f16", "nhwc"), weights.desc, padding=1, groups=groups
            )
            pd = prims.PrimitiveDesc(op, engine)
            prims.Primitive(pd).execute(src=x, weights=weights, dst=y)
            if (kernels := tuple(step.source for step in pd.program.steps)) in compiled:
                times.append(perf_counter() - began)
            compiled.add(kernels)
        report(f"{library}: a new image size, {form}, mean", statistics.mean(times[-count:]))


def time_first_results(engine: prims.Engine, size: int) -> None:
    """Two new processes in turn share a cache folder of their own."""
    command = [sys.executable, __file__, "--engine", engine.name, "--size", str(size), "--first-result"]
    with tempfile.TemporaryDirectory() as folder:
        for state in ("empty", "warm"):
            seconds = subprocess.check_output(command, env=os.environ | {"PRIMS_CACHE_DIR": folder})
            report(f"first result in a new process, {state} disk cache", float(seconds), "ms")


def first_result(engine_name: str, size: int) -> float:
    """The clock starts once the GPU has started and prims is imported. Opening the engine is part of the time."""
    a, b, c = (numpy.ones((size, size), "f2") for _ in range(3))
    if engine_name.startswith("gpu:"):
        import cupy

        device = cupy.cuda.Device(int(engine_name.removeprefix("gpu:")))
        device.use()
        a, b, c = map(cupy.asarray, (a, b, c))
        device.synchronize()
    began = perf_counter()
    prims.ops.matmul(a, b, out=c, engine=engine_name)
    prims.Engine(engine_name).synchronize()
    seconds = perf_counter() - began
    if not (prims.Memory.of(c).to_numpy() == numpy.float16(size)).all():
        sys.exit("the first result is wrong")
    return seconds


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", help="the default is the first GPU, else the CPU")
    parser.add_argument("--calls", type=positive, default=300, help="in each round")
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--size", type=positive, default=1024, help="N and K. Launches are timed at an eighth of it")
    parser.add_argument("--first-result", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_result:
        print(first_result(options.engine, options.size))
        return

    engine, small = prims.Engine(options.engine), -(-options.size // 8)
    print(f"{engine.description}: {describe(small, small, engine).instance_name}")
    if engine.kind != "gpu":
        print("This engine computes on the host, so these times include the arithmetic. A small --size is quicker.")
    found = libraries(engine)
    for library, zeros in found.items():
        time_launches(library, zeros, engine, small, options.calls, options.rounds)
        if engine.kind == "gpu":
            time_replays(library, zeros, engine, small, options.calls, options.rounds)
    time_new_sizes(library, zeros, engine, options.size, 4 * options.calls)
    if engine.kind == "gpu":
        time_new_images(library, zeros, engine, options.calls)
    time_first_results(engine, options.size)


if __name__ == "__main__":
    main()
