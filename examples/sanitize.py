"""Runs every kernel file under NVIDIA's compute-sanitizer, checks the results, and prints a table by file.

    python examples/sanitize.py
    python examples/sanitize.py --tools racecheck --only 'hopper/*' --timeout 300

The problems come from sanitize.yaml and from seeded random ones. Of all the instances that accept them, it keeps each
that adds an implementation, an entry point, a header, a switch of a kernel or a variant such as a cluster launch.
Each tool must also find a fault that is planted for it. The exit status is 0 only if everything ran and was clean.
"""

import argparse
import fnmatch
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy

import prims
from prims import settings, testing
from prims.dispatch.program import kernel_source
from prims.files import read_text
from prims.kinds.cases import from_case
from prims.kinds.catalog import kind_class, kind_names
from prims.memory.libraries import HOST, default_library, import_cupy
from prims.plain_yaml import load_yaml
from prims.runtime.backend import LaunchShape
from prims.runtime.source import KernelSource, kernel_directory
from prims.tuning.workers import Workers, core_count

TOOLS = ("memcheck", "racecheck", "synccheck")
MOST_CATCH_ALL_OPERATIONS = 20_000_000  # those kernels are slow enough without a sanitizer
MOST_BARRIERS = 65536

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

PREFIX = "========="  # of every line that the sanitizer prints
SUMMARY = re.compile(rf"^{PREFIX} (?:ERROR|RACECHECK) SUMMARY: (\d+)", re.MULTILINE)
OVERFLOW = "overflow of tracked cuda::barrier"


# Choosing the problems


def file_of(launch: prims.Launch) -> str:
    return re.findall(r'#include "(.*\.cu)"', launch.source)[-1]


def files_of(pd: prims.PrimitiveDesc) -> set[str]:
    return set(map(file_of, pd.plan.launches()))


def kernel_files(target: prims.Target) -> list[str]:
    """Every file that can run on the target."""
    names = sorted(path.relative_to(kernel_directory()).as_posix() for path in kernel_directory().glob("*/*.cu"))
    return [name for name in names if target.arch == "sm_90a" or not name.startswith("hopper/")]


def problems() -> Iterator[tuple[prims.Operation, prims.Attr]]:
    cases = load_yaml(read_text(Path(__file__).with_suffix(".yaml")))["cases"]
    for case in cases:
        passes = [prop for prop in kind_class(case["kind"]).ARGUMENTS if prop != "forward_inference"]
        for prop in [case["prop"]] if "prop" in case else passes:
            yield from_case(case | {"prop": prop})
    for kind in kind_names():
        count = 2 if any(case["kind"] == kind for case in cases) else 6
        for plain in (True, False):
            yield from ((op, attr) for op, attr, _ in testing.problems(kind, count, plain=plain))


def features(pd: prims.PrimitiveDesc) -> set[tuple]:
    """What sets an instance's code apart from another's. A nested primitive counts for its entry points alone."""
    found: set[tuple] = {(file_of(launch), launch.entry) for launch in pd.plan.launches()}
    if own := [step for step in pd.plan.steps if isinstance(step, prims.Launch)]:
        variants = re.findall("[a-z]{4,}", re.sub(r"\+.*|.*:.*", "", pd.plan.name)) or ["plain"]
        if pd.impl_name.startswith("hopper:"):  # each combination has its own protocol of barriers
            variants = [" ".join(word for word in variants if word not in ("swapped", "unaligned"))]
        found |= {(pd.impl_name, pd.op.is_forward, variant) for variant in variants}
    for launch in own:
        switches = re.findall(r"constexpr bool (\w+) = true", launch.source) + ["cluster"] * (launch.cluster > 1)
        found |= {(pd.impl_name, file_of(launch), launch.entry)} | {(file_of(launch), switch) for switch in switches}
        found |= {(header,) for header in re.findall(r'#include "(.*)"', launch.source)}
    return found


def choose(target: prims.Target) -> list[prims.PrimitiveDesc]:
    chosen, seen = [], set[tuple]()
    for op, attr in problems():
        is_small = op.operation_count() <= MOST_CATCH_ALL_OPERATIONS
        pds = prims.PrimitiveDesc(op, target, attr).alternatives()
        candidates = [(pd, features(pd)) for pd in pds if is_small or pd.plan.name]
        while (best := max(candidates, key=lambda candidate: len(candidate[1] - seen)))[1] - seen:
            chosen.append(best[0])
            seen |= best[1]
    return chosen


# Under the sanitizer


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


# Running the sanitizer and reading its output


class Finding(NamedTuple):
    pd: prims.PrimitiveDesc
    files: set[str]
    text: str


def read_output(output: str, pds: Sequence[prims.PrimitiveDesc]) -> tuple[list[Finding], int]:
    """What was wrong in one process, and how many of `pds` it began."""
    findings, begun, finished = [], 0, 0
    for match in re.finditer(rf"(?m)^(BEGIN|RIGHT|WRONG) \d+ (.*)|^{PREFIX} (\S.*)((?:\n{PREFIX}  .*)*)", output):
        marker, message, title, details = match.groups()
        begun, finished = begun + (marker == "BEGIN"), finished + (marker in ("RIGHT", "WRONG"))
        current = pds[max(begun - 1, 0)]
        if marker == "WRONG":
            findings.append(Finding(current, files_of(current), message))
        elif title and not re.match(r"COMPUTE-SANITIZER|\w+ SUMMARY", title):
            # A report can be printed late, so it goes to the last problem that has the kernel which it names.
            named = re.findall(r"(\w+)\+0x", title + details)
            suspects = [(pd, {file_of(at) for at in pd.plan.launches() if at.entry in named}) for pd in pds[:begun]]
            pd, files = next((each for each in reversed(suspects) if each[1]), (current, files_of(current)))
            findings.append(Finding(pd, files, title))

    summary, last_line = SUMMARY.search(output), (re.findall(r"(?m)^(?!=)\S.*", output) or ["no output"])[-1]
    if begun > finished:
        findings.append(Finding(pds[begun - 1], files_of(pds[begun - 1]), f"did not finish: {last_line}"))
    elif not begun or not summary or (int(summary[1]) and not findings):
        text = summary[0] if begun and summary else f"the sanitizer did not run to its summary: {last_line}"
        findings += [Finding(pd, files_of(pd), text) for pd in pds[:begun] or pds]
    return findings, begun


class Sanitizer:
    """One tool, on any number of processes at once."""

    def __init__(self, tool: str, arguments: argparse.Namespace, log: TextIO) -> None:
        self._tool, self._arguments, self._log = tool, arguments, log

    def finds_planted_fault(self) -> bool:
        output, _ = self._run([{"planted": self._tool}], self._arguments.barriers)
        return bool(re.search(rf"(?m)^{PREFIX} .*\b{self._tool}\+0x", output))

    def findings(self, pds: Sequence[prims.PrimitiveDesc]) -> list[Finding]:
        """After a fault, a new process takes the problems that are left."""
        found, barriers = list[Finding](), self._arguments.barriers
        while pds:
            tasks = [{"impl": pd.instance_name, "case": json.loads(pd.case_line())} for pd in pds]
            output, is_late = self._run(tasks, barriers)
            if OVERFLOW in output and barriers < MOST_BARRIERS and not is_late:  # nothing in that output can be trusted
                barriers = min(8 * barriers, MOST_BARRIERS)
                continue
            findings, begun = read_output(output, pds)
            found, pds = found + findings, pds[begun:] if begun else []
            if is_late:
                return found + [Finding(pd, files_of(pd), "not run: the process ran out of time") for pd in pds]
        return found

    def _run(self, tasks: Sequence[dict], barriers: int) -> tuple[str, bool]:
        """A process's output, and whether it ran out of time."""
        arguments, is_late = self._arguments, False
        # The driver's errors reach Python anyway, and prims tries some calls before it knows that they can succeed.
        options = ["--report-api-errors", "no", "--padding", "4096"]
        options = options if self._tool == "memcheck" else ["--num-cuda-barriers", str(barriers)]
        command = [arguments.sanitizer, "--tool", self._tool, *options, "--show-backtrace", "device"]
        command += ["--print-limit", "1000", "--max-connections", str(arguments.processes + 16)]  # each needs a port
        with tempfile.NamedTemporaryFile("w") as listed, tempfile.TemporaryFile("w+", errors="replace") as printed:
            print(*map(json.dumps, tasks), sep="\n", file=listed, flush=True)
            command += [sys.executable, __file__, "--serve", listed.name, "--engine", arguments.engine]
            command += ["--timeout", str(arguments.timeout)]
            environment = settings.worker_environment()
            with subprocess.Popen(command, stdout=printed, stderr=printed, env=environment, process_group=0) as process:
                try:
                    process.wait(arguments.timeout)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    is_late = True
            printed.seek(0)
            output = printed.read() + f"\nkilled after {arguments.timeout} s" * is_late
        self._log.write(f"$ {' '.join(command)}\n{output}\n\n")
        self._log.flush()
        return output, is_late


def sanitize(pds: Sequence[prims.PrimitiveDesc], files: Sequence[str], arguments: argparse.Namespace) -> bool:
    """Prints the findings and the table. Returns whether all was well."""
    flawed, is_well = dict[str, set[str]](), True
    shards = [pds[start :: arguments.processes] for start in range(arguments.processes)]
    with open(arguments.log, "w") as log, ThreadPoolExecutor(len(shards) + 1) as pool:
        for tool in arguments.tools:
            sanitizer, began = Sanitizer(tool, arguments, log), time.monotonic()
            is_alert = pool.submit(sanitizer.finds_planted_fault)
            findings = [finding for found in pool.map(sanitizer.findings, shards) for finding in found]
            for pd, text in {finding.pd: finding.text for finding in reversed(findings)}.items():
                print(f"FAILED {tool} {pd.instance_name}: {text}\n  case: {pd.case_line()}")
            if not is_alert.result():
                print(f"FAILED {tool} missed the fault that was planted for it, so its silence proves nothing")
            flawed[tool] = {file for finding in findings for file in finding.files}
            is_well &= is_alert.result() and not findings
            print(f"{tool}: {len(findings)} findings in {time.monotonic() - began:.0f} s", flush=True)

    print(f"\n| File | Kernels | {' | '.join(flawed)} |\n|---|---|{'---|' * len(flawed)}")
    for file in files:
        kernels = {(kernel_source(at), at.entry) for pd in pds for at in pd.plan.launches() if file_of(at) == file}
        cells = ["NOT REACHED" if not kernels else "FAILED" if file in found else "clean" for found in flawed.values()]
        print(f"| {file} | {len(kernels)} | {' | '.join(cells)} |")
        is_well &= bool(kernels)
    print(f"\n{'Passed' if is_well else 'FAILED'}. The log is {arguments.log}")
    return is_well


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="kernel files, such as 'hopper/sdpa*'")
    parser.add_argument("--log", default="sanitize.log", metavar="FILE", help="for the whole output of every process")
    parser.add_argument("--timeout", type=positive, default=120, metavar="SECONDS", help="for each process")
    parser.add_argument("--processes", type=positive, default=core_count(), metavar="N")
    parser.add_argument("--barriers", type=positive, default=1024, metavar="N", help="the first --num-cuda-barriers")
    parser.add_argument("--sanitizer", default="compute-sanitizer", metavar="PATH")
    parser.add_argument("--engine", default="gpu")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    try:
        engine = prims.Engine(arguments.engine)
    except prims.Error as error:
        parser.error(str(error))
    if arguments.serve:
        signal.alarm(arguments.timeout)  # a kernel that hangs must not outlive a sanitizer that was killed
        serve(engine, arguments.serve.read_text().splitlines())
        return 0
    if not shutil.which(arguments.sanitizer):
        parser.error(f"{arguments.sanitizer} was not found: it comes with the CUDA toolkit, and --sanitizer names it")
    if not (files := fnmatch.filter(kernel_files(engine.target), arguments.only)):
        parser.error(f"no kernel file matches {arguments.only!r}")

    began, pds = time.monotonic(), [pd for pd in choose(engine.target) if files_of(pd) & set(files)]
    with Workers() as workers:  # under the sanitizer, every process would compile for itself and keep the GPU waiting
        compiles = wait([*workers.compile_plans(pds), workers.compile(PLANTED, engine.target)]).done
    print(f"{len(pds)} problems, {len(compiles) - 1} sources, ready in {time.monotonic() - began:.0f} s", flush=True)
    return 0 if sanitize(pds, files, arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
