"""Compiling many kernels at once, and finding the problems that reach them all."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

from prims.dispatch import registry
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import kernel_source
from prims.harness import suites
from prims.harness.case import Case, summary
from prims.harness.problems import with_distinct_names
from prims.kinds.cases import to_case
from prims.runtime.compilers import compile_kernel
from prims.runtime.target import Target


def compile_ahead(
    pds: Iterable[PrimitiveDesc], target: Target, on_progress: Callable[[int, int], None] = lambda done, total: None
) -> None:
    """Compiles each distinct source into the disk cache, on every core. An error is left for its user to report."""
    sources = {kernel_source(launch): None for pd in pds for launch in pd.plan.launches()}
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    try:
        for done, _ in enumerate(as_completed([pool.submit(compile_kernel, source, target) for source in sources]), 1):
            on_progress(done, len(sources))
    finally:
        pool.shutdown(cancel_futures=True)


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
