"""`prims calibrate`: on a new GPU, check every implementation, refit the cost models, and time beside the vendor."""

import contextlib
import dataclasses
import itertools
import random
import time
import warnings
from collections.abc import Iterator, Sequence

from prims.dispatch import tuning_table
from prims.errors import PerformanceWarning
from prims.harness import jobs, parallel, runner
from prims.harness.case import Case
from prims.harness.measurement import release_memory
from prims.harness.readers import suites
from prims.harness.report.results import Result
from prims.harness.survey import survey_cases
from prims.runtime.engine import Engine
from prims.tuning.refit import Refit, refit
from prims.tuning.workload import bytes_moved

_CHECK_SHARE, _REFIT_SHARE = 0.3, 0.65  # of the time that is left when each starts
_MAX_BYTES, _MAX_OPERATIONS = 2**28, 2**38  # of a timed case, so that any card has the room and the time for it
_CASES_PER_SUITE = 4


@dataclasses.dataclass
class Calibration:
    """The three phases, to be called in order, and what they have found so far. Each yields as it goes."""

    engine: Engine
    seconds: float
    seed: int = 0
    started: float = dataclasses.field(default_factory=time.monotonic)
    sample: list[Case] = dataclasses.field(default_factory=list)
    checks: list[Result] = dataclasses.field(default_factory=list)
    refits: list[Refit] = dataclasses.field(default_factory=list)
    timings: list[Result] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)  # that ended a phase
    recorded: bool = False

    @property
    def failures(self) -> list[Result]:
        return [result for result in (*self.checks, *self.timings) if result.status == "failed"]

    @property
    def passed(self) -> bool:
        return not (self.failures or self.errors or any(each.is_wrong for each in self.refits))

    def check(self) -> Iterator[Result]:
        deadline, self.sample = self._deadline(_CHECK_SHARE), survey_cases(self.engine.target, self.seed)
        for result in _until(deadline, jobs.JOBS["check"], self.sample, jobs.Options(self.engine, tuned=False)):
            self.checks.append(result)
            yield result

    def refit(self) -> Iterator[Refit]:
        """An implementation that failed a check is left alone. The table is written once, at the end."""
        barred = {(result.impl or "").partition("/")[0] for result in self.failures}
        target, deadline = tuning_table.calibrated(self.engine), self._deadline(_REFIT_SHARE)
        try:
            with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
                for outcome in refit(self.engine, target, deadline, self.seed, barred):
                    self.refits.append(outcome)
                    yield outcome
            release_memory(self.engine)
        except Exception as error:  # such as a fault, which the report is there to tell of
            self.errors.append(f"The refit stopped: {jobs.describe_error(error)}")
        if kept := [each.fitted for each in self.refits if each.fitted]:
            self.recorded = tuning_table.record_costs(self.engine.description, kept)

    def time(self) -> Iterator[Result]:
        """With the table. The peers are the vendor's libraries alone, since torch.compile would take all the time."""
        options = jobs.Options(self.engine, compiled_peers=False)
        if not runner.is_healthy(options):
            self.errors.append("Nothing was timed beside the vendor, because a fault has left the GPU unusable")
            return
        job = jobs.JOBS["bench"]._replace(has_peers=False)  # so one process loads PyTorch, and the others compile
        for result in _until(self._deadline(1), job, benchmark_cases(self.seed), options):
            self.timings.append(result)
            yield result

    def _deadline(self, share: float) -> float:
        now = time.monotonic()
        return now + share * (self.started + self.seconds - now)


def benchmark_cases(seed: int) -> list[Case]:
    """A few from each built-in suite, in turns."""

    def is_modest(case: Case) -> bool:
        op, attr = case.problem()
        return bytes_moved(op, attr) <= _MAX_BYTES and op.operation_count() <= _MAX_OPERATIONS

    dice, columns = random.Random(seed), []
    for cases in map(suites.built_in, suites.BUILT_IN):
        columns.append(list(itertools.islice(filter(is_modest, dice.sample(cases, len(cases))), _CASES_PER_SUITE)))
    dice.shuffle(columns)
    return [case for row in itertools.zip_longest(*columns) for case in row if case]


def _until(deadline: float, job: jobs.Job, cases: Sequence[Case], options: jobs.Options) -> Iterator[Result]:
    """No case starts after the deadline."""
    with contextlib.closing(parallel.run(job, cases, options)) as outcomes:
        while time.monotonic() < deadline and (results := next(outcomes, None)) is not None:
            yield from results
