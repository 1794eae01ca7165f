"""Shows that a change to the source leaves plans and machine code as they were. It needs no GPU.

    python examples/fingerprint.py record before.json      in a checkout of the parent commit
    python examples/fingerprint.py record after.json
    python examples/fingerprint.py compare before.json after.json

A plan is every instance that accepts a problem, in order, with its layouts, scratchpad, launch shapes and argument
bytes. Machine code is a kernel's instructions, registers, spills and shared memory. No name inside a kernel enters
either, so renaming and moving are free. The problems are the built-in suites, every implementation's examples and
seeded problems of `prims.testing`.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import numpy

import prims
from prims import testing
from prims.dispatch.program import kernel_source
from prims.harness.compilation import covering_cases
from prims.kinds.catalog import kind_names
from prims.runtime.compilers import elf
from prims.runtime.compilers.driver import compile_kernel
from prims.runtime.target import TARGETS

GPU_TARGETS = [name for name, target in TARGETS.items() if target.engine == "gpu"]
SHOWN_DIFFERENCES = 20


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def problems(target: prims.Target, kinds: list[str], seeded: int) -> Iterator[prims.PrimitiveDesc]:
    found = [case.problem() for case in covering_cases(target) if case.fields["kind"] in kinds]
    found += [problem for kind in kinds for problem in testing.problems(kind, seeded, seed=0)]
    for op, attr, *_ in found:
        yield prims.PrimitiveDesc(op, target, attr)


def plain(value: object) -> object:
    """A step, or one of its arguments, as values that print the same in every process."""
    match value:
        case prims.Plan(steps, descs, scratchpad_bytes, name):
            return name, scratchpad_bytes, sorted(descs.items()), [plain(step) for step in steps]
        case prims.Nested(pd, args):
            return pd.instance_name, sorted(args.items()), plain(pd.plan)
        case prims.Launch():
            shape = [numpy.ravel(sizes).tolist() for sizes in (value.grid, value.block, value.shared_bytes)]
            return shape, value.cluster, value.early_start, [plain(argument) for argument in value.args]
        case prims.Struct(members):
            return [plain(member) for member in members]
        case numpy.ndarray() | numpy.generic():
            return value.tobytes()
    return value


def machine_code(launch: prims.Launch, target: prims.Target) -> str:
    binary = compile_kernel(kernel_source(launch), target)
    return digest(
        elf.functions(binary.image)[kernel_source(launch).symbol(launch.entry)], binary.resources(launch.entry)
    )


def record(options: argparse.Namespace) -> int:
    prints: dict[str, str] = {}
    for target in map(prims.Target.named, options.target or GPU_TARGETS):
        kernels: dict[str, prims.Launch] = {}
        sources, taken = set(), Counter[tuple[str, int]]()
        for pd in problems(target, options.kind or list(kind_names()), options.seeded):
            instances = [each for each in pd.alternatives() if fnmatchcase(each.impl_name, options.impl)]
            problem = f"{target} {pd.case_line()}"
            prints[f"plan {problem}"] = digest([(each.impl_name, plain(each.plan)) for each in instances])
            for each in instances:
                for index, launch in enumerate(each.plan.launches()):
                    group, source = (f"{each.impl_name} {pd.op.prop}", index), (kernel_source(launch), launch.entry)
                    if source not in sources and taken[group] < options.kernels:
                        sources.add(source)
                        taken[group] += 1
                        kernels[f"code {each.instance_name} launch {index} of {problem}"] = launch
        with ThreadPoolExecutor(options.jobs) as pool:
            prints |= zip(kernels, pool.map(machine_code, kernels.values(), [target] * len(kernels)), strict=True)
        print(f"{target}: {len(kernels)} kernels", flush=True)
    options.file.write_text(json.dumps(prints, indent=0))
    return 0


def compare(options: argparse.Namespace) -> int:
    before, after = (json.loads(path.read_text()) for path in (options.before, options.after))
    different = [key for key in before | after if before.get(key) != after.get(key)]
    for key in different[:SHOWN_DIFFERENCES]:
        print("only before:" if key not in after else "only after:" if key not in before else "differs:", key)
    for part in ("plan", "code"):
        total, changed = (sum(key.startswith(part) for key in keys) for keys in (before | after, different))
        print(f"{part}: {changed} of {total} differ")
    return int(bool(different))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record")
    recording.set_defaults(run=record)
    recording.add_argument("file", type=Path)
    recording.add_argument("--target", action="append", help="may be repeated; the default is every GPU target")
    recording.add_argument("--kind", action="append", help="may be repeated; the default is every kind")
    recording.add_argument("--impl", default="*", help="a pattern for the implementations' names")
    recording.add_argument("--seeded", type=int, default=20, help="seeded problems of each kind")
    recording.add_argument(
        "--kernels", type=int, default=3, help="the most kernels to compile for each implementation, pass and launch"
    )
    recording.add_argument("--jobs", type=int, help="kernels to compile at once")
    comparing = commands.add_parser("compare")
    comparing.set_defaults(run=compare)
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    options = parser.parse_args()
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
