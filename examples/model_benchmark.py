"""Times stock PyTorch models on the prims back end, on Inductor with CUDA graphs, in eager mode and converted.

    python examples/model_benchmark.py                          # every workload, on prims and on Inductor
    python examples/model_benchmark.py vit:64 bert:32:train --runners prims eager convert --jobs 4

A step is a forward pass in bf16, or both passes under bf16 autocast. Its wall time includes the host's. Each run is a
process of its own, with empty caches. `--jobs` of them compile side by side, and are then timed one at a time.
"""

import argparse
import collections
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import model_zoo
import torch
from torch._inductor import config as inductor_config

RUNNERS = ("prims", "inductor", "frozen", "eager", "convert")
CACHES = ("PRIMS_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
READY = "ready"
REPEATS, SECONDS = 5, 0.06  # of each repeat


def prepared(model: Any, runner: str, is_training: bool) -> Any:
    if runner == "inductor":
        return torch.compile(model, options={"triton.cudagraphs": True, "freezing": not is_training})
    if runner == "convert":
        import prims.torch

        return prims.torch.convert(model)
    return model if runner == "eager" else torch.compile(model, backend="prims", options={"freeze": runner == "frozen"})


def stepper(built: model_zoo.Built, runner: str) -> Callable[[], torch.Tensor]:
    """A step returns its first result, or its loss."""
    model, device = prepared(built.model, runner, built.model.training), next(built.model.parameters()).device.type

    def infer() -> torch.Tensor:
        with torch.no_grad():
            result = model(**built.inputs)
        return result if isinstance(result, torch.Tensor) else result[0]

    def train() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        built.model.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = built.loss(model(**built.inputs))
        loss.backward()
        return loss.detach()

    return train if built.model.training else infer


def wall_time(step: Callable[[], Any], count: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def kernel_times(step: Callable[[], Any]) -> dict[str, float]:
    """Microseconds on the GPU, by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_time(step, 1)
    times = collections.Counter[str]()
    for event in profile.events():
        times[event.name] += event.device_time if event.device_type == torch.autograd.DeviceType.CUDA else 0
    return {name: total for name, total in times.most_common() if total}


def measure(workload: str, runner: str) -> dict[str, Any]:
    """In a child, which says when it is ready and then waits for its turn."""
    torch.backends.cudnn.benchmark = True
    inductor_config.freezing = runner == "inductor" and not workload.endswith("train")  # Dynamo reads it too
    built = model_zoo.build(workload, "cuda")
    step, began = stepper(built, runner), time.perf_counter()
    first = step().float().norm().item()
    first_result = time.perf_counter() - began
    wall_time(step, 4)
    print(READY, flush=True)
    input()
    count = max(3, round(SECONDS / wall_time(step, 2)))
    seconds = min(wall_time(step, count) for _ in range(REPEATS))

    # A CUDA graph's pool counts as reserved, but not as allocated.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    wall_time(step, 3)
    found = {"us": seconds * 1e6, "first_s": first_result, "peak_mb": torch.cuda.max_memory_reserved() / 2**20}
    if runner == "prims":
        times = kernel_times(step)
        found["share"] = sum(each for name, each in times.items() if name.startswith("prims_")) / sum(times.values())
    return {"workload": workload, "runner": runner, "norm": first, **found}


def run_together(runs: Sequence[tuple[str, str]], keeps_caches: bool) -> Iterator[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        children: list[Any] = []
        for workload, runner in runs:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            empty = {} if keeps_caches else {name: os.path.join(folder, name) for name in CACHES}
            command = [sys.executable, __file__, workload, "--runners", runner, "--child"]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            children.append(stack.enter_context(subprocess.Popen(command, env=os.environ | empty, **pipes)))
        ready = [f"{READY}\n" in child.stdout for child in children]
        for run, child, is_ready in zip(runs, children, ready, strict=True):
            if is_ready:
                print(file=child.stdin, flush=True)
            if line := child.stdout.readline():
                print(line, end="", flush=True)
                yield json.loads(line)
            else:
                print("{} failed on {}".format(*run), flush=True)


def report(results: list[dict[str, Any]]) -> None:
    runs = {(each["workload"], each["runner"]): each for each in results}
    for ours, peer in (("prims", "inductor"), ("frozen", "inductor"), ("convert", "eager")):
        pairs = [
            (run, runs[name, peer]) for (name, runner), run in runs.items() if runner == ours and (name, peer) in runs
        ]
        if pairs:
            print(f"\n{ours + ' against ' + peer:26}{'us':>9}{'peer us':>9}{'speed':>7}{'first':>7}{'memory':>7}")
        for a, b in pairs:
            ratios = b["us"] / a["us"], b["first_s"] / a["first_s"], a["peak_mb"] / b["peak_mb"]
            print(f"{a['workload']:26}{a['us']:9.0f}{b['us']:9.0f}" + "".join(f"{each:7.2f}" for each in ratios))
        for name, is_training in (("inference", False), ("training", True)):
            if speeds := [b["us"] / a["us"] for a, b in pairs if a["workload"].endswith("train") == is_training]:
                print(f"{name}: geometric mean {statistics.geometric_mean(speeds):.2f}, lowest {min(speeds):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=model_zoo.WORKLOADS, help="MODEL:BATCH or MODEL:BATCH:train")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS[:2])
    parser.add_argument("--jobs", type=int, default=1, help="processes at once, which slows each one's compiling")
    parser.add_argument("--keep-caches", action="store_true", help="use the compiled kernels of earlier runs")
    parser.add_argument("--json", type=Path, help="write the results here too")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and PyTorch finds none")
    if args.child:
        print(json.dumps(measure(args.workloads[0], args.runners[0])), flush=True)
        return 0

    runs = [(workload, runner) for runner in args.runners for workload in args.workloads]
    waves = [runs[first : first + args.jobs] for first in range(0, len(runs), args.jobs)]
    report(measured := [result for wave in waves for result in run_together(wave, args.keep_caches)])
    if args.json:
        args.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "runs": measured}, indent=1))
    return int(len(measured) < len(runs))


if __name__ == "__main__":
    sys.exit(main())
