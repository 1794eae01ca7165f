"""Times stock PyTorch models on the prims back end, on Inductor with CUDA graphs, in eager mode and converted.

    python examples/model_benchmark.py                          # every workload, on prims and on Inductor
    python examples/model_benchmark.py vit:64 bert:32:train --runners prims eager convert --jobs 4

A step is a forward pass in bf16, or both passes under bf16 autocast. Its wall time includes the host's. Each run is a
process of its own, with empty caches. Processes compile side by side, and take turns on the GPU to be timed.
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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import model_zoo
import torch

RUNNERS = ("prims", "inductor", "frozen", "eager", "convert")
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


def measure(workload: str, runner: str, turn: contextlib.AbstractContextManager) -> dict[str, Any]:
    torch.backends.cudnn.benchmark = True
    torch._inductor.config.freezing = runner == "inductor" and not workload.endswith("train")  # Dynamo reads it too
    built = model_zoo.build(workload, "cuda")
    step, began = stepper(built, runner), time.perf_counter()
    first = step().float().norm().item()
    first_result = time.perf_counter() - began
    wall_time(step, 4)
    with turn:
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


def spawn(workload: str, runner: str, folder: Path, keeps_caches: bool) -> dict[str, Any] | None:
    caches = ("PRIMS_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    empty = {} if keeps_caches else {name: tempfile.mkdtemp(dir=folder) for name in caches}
    command = [sys.executable, __file__, workload, "--runners", runner, "--lock", str(folder / "gpu")]
    done = subprocess.run(command, env=os.environ | empty, capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"{workload} failed on {runner}:\n{done.stderr[-2000:]}", flush=True)
        return None
    print(line := done.stdout.splitlines()[-1], flush=True)
    return json.loads(line)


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
    parser.add_argument("--lock", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and PyTorch finds none")
    if args.lock:
        print(json.dumps(measure(args.workloads[0], args.runners[0], filelock.FileLock(args.lock))))
        return 0

    runs = [(workload, runner) for runner in args.runners for workload in args.workloads]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda run: spawn(*run, Path(folder), args.keep_caches), runs))
    report(measured := [each for each in results if each])
    if args.json:
        args.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "runs": measured}, indent=1))
    return int(None in results)


if __name__ == "__main__":
    sys.exit(main())
