"""`Workers`: processes for the host's work, which is compiling kernels and running references.

NVRTC's threads wait for each other, and Python threads would stall the one that feeds the GPU while it is being timed.
`multiprocessing` is not used because it imports the caller's main script again in each child.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

from prims import settings
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import kernel_source
from prims.errors import InvalidArguments
from prims.runtime.compilers import compile_kernel, is_cached
from prims.runtime.source import KernelSource
from prims.runtime.target import Target

_COMMAND = (sys.executable, "-P", "-c", f"import {__name__} as workers; workers.serve()")


def precompile(pds: Iterable[PrimitiveDesc]) -> None:
    """Gets the kernels of all `pds` into the disk cache, on every core. A `Primitive` then only has to load them.

    It needs no GPU. A kernel that does not compile is reported when its `Primitive` is made.
    """
    kernels = {}
    for pd in pds if isinstance(pds, Iterable) else [pds]:
        if not isinstance(pd, PrimitiveDesc):
            raise InvalidArguments(f"precompile takes PrimitiveDescs, not a {type(pd).__name__}")
        kernels |= dict.fromkeys([(kernel_source(launch), pd.target) for launch in pd.plan.launches()])
    with Workers() as workers:
        wait([workers.compile(*kernel) for kernel in kernels if not is_cached(*kernel)])


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Runs tasks in the order given, on processes that start as they are needed.

    A task only saves its user time. So a failure is silent, and gives None: the user does the work again, and reports
    the error. A result comes back only if it is bytes.
    """

    def __init__(self) -> None:
        self._threads, self._own = ThreadPoolExecutor(core_count()), threading.local()
        self._processes: list[subprocess.Popen] = []
        self._compiles: dict[tuple[KernelSource, Target], Future] = {}
        self._is_closed, self._lock = False, threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.communicate()

    def submit(self, function: Callable[..., object], *arguments: Any) -> Future:
        return self._threads.submit(self._run, (function, arguments))

    def compile(self, source: KernelSource, target: Target) -> Future:
        """Gets a kernel into the disk cache, once however often it is asked for."""
        if (source, target) not in self._compiles:
            self._compiles[source, target] = self.submit(compile_kernel, source, target)
        return self._compiles[source, target]

    def compile_plans(self, pds: Iterable[PrimitiveDesc]) -> list[Future]:
        return [self.compile(kernel_source(launch), pd.target) for pd in pds for launch in pd.plan.launches()]

    def _run(self, task: tuple) -> bytes | None:
        message, process = pickle.dumps(task), getattr(self._own, "process", None)
        if process is None or process.poll() is not None:
            with self._lock:
                if self._is_closed:
                    return None
                process = self._own.process = subprocess.Popen(
                    _COMMAND,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=settings.worker_environment(),
                )
                self._processes.append(process)
        assert process.stdin and process.stdout
        try:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            process.wait()  # it crashed, and the next task must see that
            return None


def serve() -> None:
    """A worker's life: a task from stdin, a reply to stdout, until stdin closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a task prints is no reply
    if hasattr(os, "nice"):
        os.nice(10)
    while True:
        message, result = pickle.load(sys.stdin.buffer), None
        with contextlib.suppress(Exception):
            function, arguments = pickle.loads(message)
            result = function(*arguments)
        pickle.dump(result if isinstance(result, bytes) else None, replies)
        replies.flush()
