"""Running a job on many cases, whatever any one of them does to the device.

After a fault such as an illegal address, every later call on that GPU fails until the process ends. So the cases run
in this process until that happens, and from then on in a child process, which is replaced after each further fault.
"""

import functools
import multiprocessing
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import PerformanceWarning
from prims.harness.case import Case
from prims.harness.jobs import Job, Options, describe_error, not_dispatched
from prims.harness.report.results import Result
from prims.runtime.engine import Engine

Run = Callable[[Case, list[PrimitiveDesc], Options], Iterator[Result]]


class Attempt(NamedTuple):
    results: dict[int, Result]  # by position among the case's choices
    is_complete: bool
    is_healthy: bool = True


def run(job: Job, cases: Iterable[tuple[Case, Options]]) -> Generator[list[Result], None, None]:
    """The results of each case in turn."""
    child: ProcessPoolExecutor | None = None

    def attempt_here_or_in_child(*arguments: Any) -> Attempt:
        return attempt(*arguments) if child is None else child.submit(attempt, *arguments).result()

    def restart() -> None:
        nonlocal child
        if child is not None:
            child.shutdown()
        child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))  # it starts on first use

    try:
        for case, options in cases:
            yield results_of(case, functools.partial(attempt_here_or_in_child, job.run, case, options), restart)
    finally:
        if child is not None:
            child.shutdown(cancel_futures=True)


def results_of(case: Case, go_on: Callable[[dict[int, Result]], Attempt], restart: Callable[[], None]) -> list[Result]:
    """Makes attempts until the case is complete. `restart` gives the next one a new process."""
    last = Attempt({}, is_complete=False)
    while not last.is_complete:
        try:
            last = go_on(last.results)
        except BrokenProcessPool:
            crash = Result.of(case, None, "failed", "the process that ran it crashed")
            last = Attempt(last.results | {-1: crash}, is_complete=True, is_healthy=False)
        if not last.is_healthy:
            restart()
    return [result for _, result in sorted(last.results.items())]


def attempt(job: Run, case: Case, options: Options, earlier: dict[int, Result]) -> Attempt:
    """Runs the choices that have no result yet, and stops at the first that leaves the device unusable."""
    try:
        pds = options.choices(case)
    except Exception as error:
        return Attempt({0: not_dispatched(case, error)}, is_complete=True)
    results = dict(earlier)
    waiting = [index for index in range(len(pds)) if index not in results]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PerformanceWarning)  # the result names the implementation
            for result in job(case, [pds[index] for index in waiting], options):
                index = next((index for index in waiting if pds[index].instance_name == result.impl), waiting[0])
                waiting.remove(index)
                results[index] = result
                if result.status == "failed" and not is_healthy(options):
                    return Attempt(results, is_complete=not waiting, is_healthy=False)
    except Exception as error:
        for index in waiting:
            results[index] = Result.of(case, pds[index].instance_name, "failed", describe_error(error))
        return Attempt(results, is_complete=True, is_healthy=is_healthy(options))
    return Attempt(results, is_complete=True)


def is_healthy(options: Options) -> bool:
    try:
        if isinstance(options.where, Engine):
            options.where.synchronize()
    except Exception:
        return False
    return True
