"""Compiling many kernels at once, and finding the problems that reach them all."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from prims.dispatch import registry
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import kernel_source
from prims.harness import suites
from prims.harness.case import Case, summary
from prims.harness.problems import with_distinct_names
from prims.kinds.cases import to_case
from prims.runtime.compilers import Binary, compile_kernel
from prims.runtime.source import KernelSource
from prims.runtime.target import Target


class Compilations(ThreadPoolExecutor):
    """Compiles each distinct source once, into the disk cache, on every core."""

    def __init__(self, target: Target) -> None:
        super().__init__(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
        self._target = target
        self._started: dict[KernelSource, Future[Binary]] = {}

    def start(self, pd: PrimitiveDesc) -> list[tuple[str, Future[Binary]]]:
        """The entry point and the coming binary of each launch."""
        launches = [(launch.entry, kernel_source(launch)) for launch in pd.plan.launches()]
        for _, source in launches:
            if source not in self._started:
                self._started[source] = self.submit(compile_kernel, source, self._target)
        return [(entry, self._started[source]) for entry, source in launches]

    @property
    def futures(self) -> list[Future[Binary]]:
        return list(self._started.values())

    def __exit__(self, *error: object) -> None:
        self.shutdown(cancel_futures=error[0] is not None)


def compile_ahead(pds: Iterable[PrimitiveDesc], target: Target) -> None:
    """Fills the disk cache, so that making each `Primitive` is quick. An error is left for that step to report."""
    with Compilations(target) as compilations:
        for pd in pds:
            compilations.start(pd)


def covering_cases(target: Target) -> list[Case]:
    """The built-in suites, the passes that they leave out, and the examples of every implementation."""
    cases = [case for name in suites.BUILT_IN for case in suites.built_in(name)]
    return with_distinct_names([*cases, *suites.packaged("other_passes"), *_examples(target)])


def _examples(target: Target) -> Iterator[Case]:
    candidates = {(kind, c.name): c for (kind, _), entries in registry.all_lists().items() for c in entries}
    for candidate in candidates.values():
        impl = candidate.load()
        if impl.why_not_on(target) is None:
            for op, attr in impl.examples(target):
                fields = to_case(op, attr)
                yield Case(candidate.name, summary(fields), fields)
