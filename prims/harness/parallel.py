"""A benchmark with peers on a process for each core, which take turns on the GPU.

Most of a case is the host's work: our compiler, the reference and torch.compile, whose result cannot be sent to another
process. So each process takes a whole case, and holds the GPU only to check, autotune and time.
"""

import collections
import contextlib
import functools
import gc
import itertools
import queue
import tempfile
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from prims.harness import host_memory, runner
from prims.harness.case import Case
from prims.harness.jobs import Job, Options
from prims.harness.measurement import load_peers, release_memory
from prims.harness.preparation import prepared
from prims.harness.report.results import Result
from prims.memory.libraries import import_cupy
from prims.runtime.compilers import compile_kernel
from prims.runtime.engine import Engine
from prims.testing import screening
from prims.tuning import gpu_lock
from prims.tuning.workers import Workers, compile_plan, core_count
from prims.tuning.workload import bytes_moved

_MIN_CASES = 8  # fewer are done before the processes have loaded PyTorch
_PROCESS_BYTES = 4 * 2**30  # of the host's memory and of the GPU's
_CASES_AHEAD = 8  # for each process, so that one slow case does not stall the rest

Outcomes = Generator[list[Result], None, None]


def run(job: Job, cases: Iterable[Case], options: Options) -> Outcomes:
    """The results of each case in turn. Where several processes would not pay, or cannot start, this one runs all."""
    count = _process_count(options.where) if job.has_peers and options.peer else 0
    first = list(itertools.islice(cases := iter(cases), max(count, _MIN_CASES) if count > 1 else 0))
    cases = itertools.chain(first, cases)
    with contextlib.ExitStack() as stack:
        if len(first) >= _MIN_CASES and (processes := _start(min(count, len(first)), options, stack)):
            yield from _run_on(processes, job, cases, options)
        else:
            yield from runner.run(job, stack.enter_context(contextlib.closing(prepared(job, cases, options))))


def _process_count(where: object) -> int:
    """Only a CUDA graph's time is independent of a busy host."""
    if not isinstance(where, Engine) or where.kind != "gpu" or where.target.vendor != "nvidia":
        return 0
    return min(core_count(), int(min(host_memory.free_bytes(), _gpu_bytes(where))) // _PROCESS_BYTES)


def _gpu_bytes(engine: Engine) -> int:
    return import_cupy().cuda.Device(engine.device).mem_info[1]


class _Process:
    """A worker, which a new one replaces once it has left the device unusable."""

    def __init__(self, lock: Path, share: int) -> None:
        self._workers, self._lock, self._share = Workers(1), lock, share
        self._task: Future | None = None

    def load(self, engine: Engine) -> Future:
        return self._submit(_load, engine)

    def attempt(self, job: Job, case: Case, options: Options, earlier: dict[int, Result]) -> runner.Attempt:
        return self._submit(_attempt, job.run, case, options, earlier, self._lock, self._share).result()

    def restart(self) -> None:
        self._workers.close()
        self._workers = Workers(1)

    def close(self) -> None:
        """An idle worker exits by itself, so that PyTorch's semaphores are not reported as leaked."""
        self._workers.close(kill=self._task is not None and not self._task.done())

    def _submit(self, function: Callable[..., object], *arguments: object) -> Future:
        self._task = self._workers.submit(function, *arguments)
        return self._task


def _start(count: int, options: Options, stack: contextlib.ExitStack) -> list[_Process]:
    """Those that could load the peers. All have done so before anything is timed, since it runs kernels."""
    assert isinstance(options.where, Engine)
    lock = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prims-")), "gpu.lock")
    share = _gpu_bytes(options.where) // count
    processes = [_Process(lock, share) for _ in range(count)]
    stack.callback(_close, processes)
    loads = [process.load(options.where) for process in processes]
    return [process for process, load in zip(processes, loads, strict=True) if load.exception() is None]


def _close(processes: list[_Process]) -> None:
    """All at once, since each takes a second."""
    with ThreadPoolExecutor(len(processes)) as threads:
        list(threads.map(_Process.close, processes))


def _run_on(processes: list[_Process], job: Job, cases: Iterable[Case], options: Options) -> Outcomes:
    idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
    for process in processes:
        idle.put(process)

    def results_of(case: Case) -> list[Result]:
        process = idle.get()
        try:
            return runner.results_of(case, functools.partial(process.attempt, job, case, options), process.restart)
        finally:
            idle.put(process)

    threads = ThreadPoolExecutor(len(processes))
    try:
        upcoming = (threads.submit(results_of, case) for case in cases)
        started: collections.deque[Future] = collections.deque()
        started.extend(itertools.islice(upcoming, _CASES_AHEAD * len(processes)))
        while started:
            started.extend(itertools.islice(upcoming, 1))
            yield started.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _load(engine: Engine) -> None:
    compile_kernel(screening.SOURCE, engine.target)
    load_peers(engine)
    gc.freeze()


def _attempt(
    run: runner.Run, case: Case, options: Options, earlier: dict[int, Result], lock: Path, share: int
) -> runner.Attempt:
    """In a worker, which has `share` bytes of the GPU's memory to itself. A larger case keeps the GPU throughout."""
    engine, is_small = options.where, True
    assert isinstance(engine, Engine)
    gpu_lock.share(lock, engine)
    gc.disable()  # with PyTorch loaded a collection is long, and the others would wait for it
    with contextlib.suppress(Exception):  # it comes up again as the case's result
        pds = options.choices(case)
        is_small = 2 * bytes_moved(pds[0].op, pds[0].attr) <= share
        for pd in pds:
            compile_plan(pd)
        options = options._replace(checker=host_memory.prepared_checker(pds[0], case.pinned))
    with gpu_lock.held(may_release=is_small):
        attempt = runner.attempt(run, case, options, earlier)
    del options
    gc.collect()
    if attempt.is_healthy:
        release_memory(engine, keep=share // 4)
    return attempt
