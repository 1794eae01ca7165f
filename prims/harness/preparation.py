"""Prefetching: worker processes compile and run the references of later cases while the device runs this one."""

import collections
import contextlib
import itertools
import pickle
from collections.abc import Generator, Iterable
from concurrent.futures import Future, wait
from typing import NamedTuple

from prims.harness.case import Case
from prims.harness.host_memory import prepared_checker
from prims.harness.jobs import Job, Options
from prims.runtime.engine import Engine
from prims.testing import screening
from prims.tuning.workers import Workers, core_count

_CASES_AHEAD, _MAX_AHEAD = 3, 48  # for each core, and in all. A reference's outputs take up to 70 MB while they wait


class _Started(NamedTuple):
    case: Case
    kernels: list[Future]
    checker: Future | None


def prepared(job: Job, cases: Iterable[Case], options: Options) -> Generator[tuple[Case, Options], None, None]:
    """Each case once its kernels are in the disk cache, with options that may hold its reference's outputs."""
    if (to_compile := job.to_compile) is None:  # it runs nothing, so it needs neither kernels nor references
        yield from ((case, options) for case in cases)
        return
    where = options.where
    target = where.target if isinstance(where, Engine) else where
    with Workers() as workers:

        def start(case: Case) -> _Started:
            kernels, checker = [], None
            with contextlib.suppress(Exception):  # it comes up again as the case's result
                kernels = workers.compile_plans(to_compile(options.choices(case), options))
                if isinstance(where, Engine) and _runs_references_ahead(where):
                    checker = workers.submit(_pickled_checker, case, options._replace(where=target))
                    kernels.append(workers.compile(screening.SOURCE, target))
            return _Started(case, kernels, checker)

        upcoming = map(start, cases)
        ahead = min(_CASES_AHEAD * core_count(), _MAX_AHEAD)
        started = collections.deque(itertools.islice(upcoming, ahead))
        while started:
            case, kernels, checker = started.popleft()
            started.extend(itertools.islice(upcoming, 1))
            wait(kernels)
            if job.measures and target.engine != "gpu":  # the host is what is being timed, so the workers must be idle
                wait([task for later in started for task in later.kernels])
            yield case, options._replace(checker=None if checker is None or checker.exception() else checker.result())


def _runs_references_ahead(engine: Engine) -> bool:
    """The other engines need the host's cores themselves, and take far longer than a reference."""
    return engine.kind == "gpu"


def _pickled_checker(case: Case, options: Options) -> bytes:
    return pickle.dumps(prepared_checker(options.dispatch(case), case.pinned), pickle.HIGHEST_PROTOCOL)
