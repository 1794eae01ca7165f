"""Runs oneDNN's own test files, and prints a table of what became of their cases.

    python examples/conformance.py INPUTS --engine cpu --per-file 2000
    python examples/conformance.py INPUTS --engine gpu --per-driver 300 --all-impls
    python examples/conformance.py INPUTS --engine emulator:gfx942 --per-driver 50 --small --drivers conv pool
    python examples/conformance.py INPUTS --read

INPUTS is oneDNN's tests/benchdnn/inputs. The files are every test_*_smoke, test_*_ci, test_*_fp4 and test_*_int4,
and harness_matmul_* and harness_conv_fused_*.
--read runs nothing: it describes every case, and says why any is refused.
Samples have seed 0. A failure is printed as the arguments of `prims check` that repeat it.
"""

import argparse
import contextlib
import itertools
import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import prims
from prims.harness import Case, jobs, read_problems, runner
from prims.harness.preparation import prepared
from prims.harness.readers.benchdnn import DRIVERS
from prims.harness.readers.problems import Problems
from prims.harness.report.results import STATUSES

SMALL_OPERATIONS, SMALL_TENSOR = 4_000_000, 100_000


def files(folder: Path) -> list[Path]:
    patterns = "test_*_smoke", "test_*_ci", "test_*_fp4", "test_*_int4", "harness_matmul_*", "harness_conv_fused_*"
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def shuffled(driver: str, paths: Iterable[Path]) -> Iterator[Case]:
    """A case's name states it in full, so only those that are drawn need to be built."""
    names = list(dict.fromkeys(case.name for path in paths for case in Problems([f"--batch={path}"]).outlines()))
    random.Random(0).shuffle(names)
    for name in names:
        yield from read_problems([f"--{driver}", *name.split()])


def is_small(case: Case) -> bool:
    with contextlib.suppress(prims.Error):
        op, _ = case.problem()
        return op.operation_count() <= SMALL_OPERATIONS and max(d.size for d in op.tensors().values()) <= SMALL_TENSOR
    return True


def cases_of(driver: str, arguments: argparse.Namespace) -> Iterator[Case]:
    def drawn(paths: Iterable[Path], count: int | None) -> Iterator[Case]:
        return itertools.islice(filter(is_small if arguments.small else None, shuffled(driver, paths)), count)

    if arguments.per_driver:
        yield from drawn(files(arguments.inputs / driver), arguments.per_driver)
        return
    for path in files(arguments.inputs / driver):
        yield from drawn([path], None if path.name.endswith("smoke") else arguments.per_file)


def read(arguments: argparse.Namespace) -> None:
    print("| Driver | Cases | Status | Why |\n|---|---|---|---|")
    for driver in arguments.drivers:
        outcomes = Counter[str]()
        for case in cases_of(driver, arguments):
            try:
                case.problem()
                outcomes["described |"] += 1
            except prims.Unimplemented as error:
                outcomes[f"unsupported | {error}"] += 1
            except prims.InvalidArguments:
                outcomes["invalid |"] += 1
        for outcome, count in sorted(outcomes.items()):
            print(f"| {driver} | {count:,} | {outcome} |", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", type=Path, metavar="INPUTS")
    parser.add_argument("--engine", help="gpu, cpu or emulator:ARCH")
    parser.add_argument("--drivers", nargs="+", choices=sorted(DRIVERS), default=sorted(DRIVERS), metavar="DRIVER")
    parser.add_argument("--per-file", type=int, metavar="N", help="N cases of each file, but all of a smoke file")
    parser.add_argument("--per-driver", type=int, metavar="N", help="N cases of all of a driver's files together")
    parser.add_argument("--small", action="store_true", help="only cases that the emulator runs quickly")
    parser.add_argument("--all-impls", action="store_true", help="every instance that accepts a case")
    parser.add_argument("--read", action="store_true", help="count the cases that are refused, and run none")
    arguments = parser.parse_args(argv)
    if not any(files(arguments.inputs / driver) for driver in arguments.drivers):
        parser.error(f"{arguments.inputs} has no test file of those drivers, such as conv/test_conv_smoke")
    if arguments.read:
        read(arguments)
        return 0
    try:
        options = jobs.Options(prims.Engine(arguments.engine), all_impls=arguments.all_impls)
    except prims.Error as error:
        parser.error(str(error))

    job, rows = jobs.JOBS["check"], {driver: Counter[str]() for driver in arguments.drivers}
    cases = (case for driver in rows for case in cases_of(driver, arguments))
    for results in runner.run(job, prepared(job, cases, options)):
        driver, failures = results[0].suite.removeprefix("benchdnn_"), [r for r in results if r.status == "failed"]
        rows[driver]["failed" if failures else results[0].status] += 1
        for result in failures:
            print(f"FAILED --{driver} {result.case}\n  {result.impl}: {result.reason}", flush=True)
    print(f"| Driver | {' | '.join(status.title() for status in STATUSES)} |\n|---|---|---|---|---|")
    for driver, counts in (rows | {"all": sum(rows.values(), Counter())}).items():
        print(f"| {driver} | {' | '.join(f'{counts[status]:,}' for status in STATUSES)} |")
    return 1 if any(counts["failed"] for counts in rows.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
