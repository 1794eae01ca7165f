"""The process that runs under the sanitizer. It prints a line before and after each task."""

import json
import signal
import struct
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy

import prims
from prims import testing
from prims.kinds.cases import from_case
from prims.memory.libraries import HOST, default_library, import_cupy
from prims.runtime.backend import LaunchShape
from prims.runtime.source import KernelSource

PLANTED = KernelSource("""
extern "C" __global__ void memcheck(int* word) { word[1] = 1; }
extern "C" __global__ void racecheck(int* word) {
    volatile __shared__ int slots[64];
    slots[threadIdx.x] = threadIdx.x;
    *word = slots[63 - threadIdx.x];
}
extern "C" __global__ void synccheck(int* word) {
    const unsigned first_half = __ballot_sync(~0u, threadIdx.x % 32 < 16);
    if (threadIdx.x % 32 <= 16) {
        atomicAdd(word, 1);
        __syncwarp(first_half);
        atomicAdd(word, 1);
    }
}""")


def execute_exactly(primitive: prims.Primitive, inputs: Mapping[str, Any]) -> dict[str, numpy.ndarray]:
    """Gives each tensor and the scratchpad an allocation of its own, with no guards for an overrun to land in."""
    pd, memories = primitive.pd, {}
    descs = {name: parameter.desc for name, parameter in pd.parameters.items()}
    if pd.scratchpad_bytes:
        descs["scratchpad"] = prims.MemoryDesc((pd.scratchpad_bytes,), "u8")
    for name, desc in descs.items():
        memory = prims.Memory.allocate(desc, default_library(HOST), HOST)
        memory.buffer.fill(0xFF)
        if name in inputs:
            memory.assign(numpy.asarray(inputs[name]))
        memories[name] = memory.to(primitive.engine.device)
    return {name: memory.to_numpy() for name, memory in primitive.execute(**memories).items()}


def serve(engine: prims.Engine, tasks: Sequence[str]) -> None:
    """Runs tasks, which are JSON. An error ends the process, since a GPU fault leaves the device unusable to it."""
    if engine.kind == "gpu":
        import_cupy().cuda.set_allocator(None)  # a pool's blocks would hide an overrun from memcheck
    for number, task in enumerate(map(json.loads, tasks)):
        print(f"\nBEGIN {number} {json.dumps(task)}", flush=True)
        if "planted" in task:
            word = prims.Memory.empty(prims.MemoryDesc((1,), "s32"), engine)
            launch = engine.load(PLANTED, task["planted"]).launcher(LaunchShape((1, 1, 1), (64, 1, 1), 0, (0,), 8))
            launch(struct.pack("=Q", word.address), 0, ())
            engine.synchronize()
            continue
        op, attr = from_case(task["case"])
        pd = prims.PrimitiveDesc(op, engine, attr, impl=task["impl"], tuned=False)
        report = testing.Checker(pd, inputs=testing.make_inputs(pd)).check(pd, execute=execute_exactly)
        print(f"\n{'RIGHT' if report else 'WRONG'} {number} {report.message}", flush=True)


if __name__ == "__main__":
    tasks, engine, seconds = sys.argv[1:]
    signal.alarm(int(seconds))  # a kernel that hangs must not outlive a sanitizer that was killed
    serve(prims.Engine(engine), Path(tasks).read_text().splitlines())
