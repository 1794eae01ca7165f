"""Refitting the cost models to the GPU that is present, within a time limit.

Every instance of seeded layers is timed, and each model is fitted to two thirds of its layers. Then dispatch decides
all of them again, and each layer that it gives to another instance is timed afresh on both.
Only a gain is kept.
"""

import collections
import contextlib
import dataclasses
import itertools
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from prims.dispatch.cost_model import fitted_names
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import CompileError
from prims.runtime.engine import Engine
from prims.runtime.target import Fitted, Target
from prims.testing import Checker
from prims.tuning import fitting, subjects
from prims.tuning.fitting import Sample, Timing
from prims.tuning.timer import time_precisely, time_roughly
from prims.tuning.workers import Workers, core_count
from prims.tuning.workload import Workload

_TIMING_SHARE = 0.65  # of the time. The rest is for fitting, and for trying the fits
_MIN_LAYERS, _MAX_LAYERS = 6, 48  # of a model; of an implementation
_MAX_DRAWS = 4 * _MAX_LAYERS
_MAX_INSTANCES = 24  # of a layer
_LAYERS_IN_A_TURN = 12
_KERNELS_PER_CORE, _MAX_QUEUED = 6, 8  # that compile, and the layers that wait, while another is timed
_HELD_OUT = 3  # one layer in so many
_LEAST_GAIN = 1.005  # a smaller one is noise
_CHECKED = 3  # of the instances that a fit turns to


class Refit(NamedTuple):
    """What became of one model. The errors are the root mean square of log(estimate / time)."""

    model: str
    layers: int
    verdict: str
    old_error: float | None = None
    new_error: float | None = None
    gain: float | None = None  # the geometric mean of the old dispatch's time over the new one's
    least_gain: float | None = None
    fitted: Fitted | None = None  # only if it is kept
    is_wrong: bool = False  # an instance that it turned to failed its check


class _Layer(NamedTuple):
    pds: list[PrimitiveDesc]
    kernels: list[Future]


def refit(engine: Engine, target: Target, deadline: float, seed: int, barred: Collection[str] = ()) -> Iterator[Refit]:
    """`target` has the constants to beat. `deadline` is on `time.monotonic`'s clock. `barred` is not timed."""
    timed_until = time.monotonic() + _TIMING_SHARE * (deadline - time.monotonic())
    with Workers() as workers:
        impls = [impl for impl in subjects.SUBJECTS if impl not in barred]
        timings = _time_layers(impls, engine, target, workers, timed_until, seed)
    with Workers() as workers:  # the first pool had a queue of kernels that nothing waits for now
        models = sorted(fitting.samples_by_model(timings, target).values(), key=len)
        for left, samples in zip(range(len(models), 0, -1), models, strict=True):
            outcome = _refit(samples, engine, target, workers, (deadline - time.monotonic()) / left, deadline)
            target = _with(target, outcome.fitted) if outcome.fitted else target
            yield outcome


def _time_layers(
    impls: Sequence[str], engine: Engine, target: Target, workers: Workers, deadline: float, seed: int
) -> list[Timing]:
    """With few cores there is time to compile for only some models. So the implementations get enough layers for a fit
    one after the other, and only then share the time that is left."""

    def layers(impl: str) -> Iterator[_Layer]:
        drawn = (
            PrimitiveDesc(op, target, attr) for op, attr in itertools.islice(subjects.draws(impl, seed), _MAX_DRAWS)
        )
        for pd in itertools.islice((pd for pd in drawn if pd.impl_name == impl), _MAX_LAYERS):
            pds = list(itertools.islice(fitting.modelled_instances(pd, impl), _MAX_INSTANCES))
            yield _Layer(pds, workers.compile_plans(pds))

    upcoming = {impl: layers(impl) for impl in impls if subjects.is_offered(impl, target)}
    backlog = _KERNELS_PER_CORE * core_count()
    queue, timings, drawn = list[_Layer](), list[Timing](), collections.Counter[str]()
    while (queue or upcoming) and (left := deadline - time.monotonic()) > 0:
        compiling = {kernel for layer in queue for kernel in layer.kernels if not kernel.done()}
        if upcoming and len(compiling) < backlog and len(queue) < _MAX_QUEUED:
            impl = min(upcoming, key=lambda impl: drawn[impl] // _LAYERS_IN_A_TURN)
            drawn[impl] += 1
            if layer := next(upcoming[impl], None):
                queue.append(layer)
            else:
                del upcoming[impl]
            continue
        if not (layer := next((each for each in queue if compiling.isdisjoint(each.kernels)), None)):
            wait(compiling, left, FIRST_COMPLETED)
            continue
        queue.remove(layer)
        impl, workload = layer.pds[0].impl_name, Workload(layer.pds[0], engine)
        runnables = {}
        for pd in layer.pds:
            with contextlib.suppress(CompileError):  # the model need not know it
                runnables[pd.plan.name] = workload.runnable(pd.on_engine(engine))
        times = dict(zip(runnables, time_roughly(list(runnables.values()), engine), strict=True))
        timings.append(Timing(impl, layer.pds[0].op, layer.pds[0].attr, times))
    return timings


def _refit(
    samples: Sequence[Sample], engine: Engine, target: Target, workers: Workers, seconds: float, deadline: float
) -> Refit:
    """The fit takes half of `seconds` at most."""
    ranking = samples[0].candidates[0][0]
    fitted = Fitted(ranking.model.table, ranking.row, ())
    outcome = Refit(fitted.name, len(samples), "too few layers were timed")
    if len(samples) < _MIN_LAYERS:
        return outcome
    old = ranking.model.constants(ranking.row)
    training = [sample for index, sample in enumerate(samples, 1) if index % _HELD_OUT]
    new = fitting.fit_constants(training, old, time.monotonic() + seconds / 2)
    fitted = fitted._replace(constants=tuple([(name, getattr(new, name)) for name in fitted_names(new)]))
    outcome = outcome._replace(old_error=fitting.quality(samples, old)[0], new_error=fitting.quality(samples, new)[0])

    rivals = target, _with(target, fitted)
    pairs = [[PrimitiveDesc(each.timing.op, rival, each.timing.attr) for rival in rivals] for each in samples]
    changed = [pair for pair in pairs if pair[0].instance_name != pair[1].instance_name]
    wait(workers.compile_plans(pd for pair in changed for pd in pair), max(0, deadline - time.monotonic()))
    gains = []
    for pair in pairs:
        if pair in changed and time.monotonic() > deadline:
            return outcome._replace(verdict="there was no time to try the fit")
        gains.append(_gain(pair, engine) if pair in changed else 1.0)
    outcome = outcome._replace(gain=(gain := statistics.geometric_mean(gains)), least_gain=min(gains))
    if gain < _LEAST_GAIN:
        return outcome._replace(verdict="the fit is no faster")
    if statistics.geometric_mean(gains[_HELD_OUT - 1 :: _HELD_OUT]) < 1:
        return outcome._replace(verdict="the fit is slower on the layers that it has not seen")
    for pd in sorted((after for _, after in changed), key=lambda pd: pd.op.operation_count())[:_CHECKED]:
        if not (report := Checker(pd := pd.on_engine(engine)).check(pd)):
            return outcome._replace(verdict=f"{pd.instance_name}: {report.message}. {pd.case_line()}", is_wrong=True)
    return outcome._replace(verdict="refitted", fitted=fitted)


def _gain(pair: Sequence[PrimitiveDesc], engine: Engine) -> float:
    workload = Workload(pair[0], engine)
    before, after = time_precisely([workload.runnable(pd.on_engine(engine)) for pd in pair], engine)
    return before / after


def _with(target: Target, fitted: Fitted) -> Target:
    others = [each for each in target.costs if each.name != fitted.name]
    return dataclasses.replace(target, costs=frozenset([*others, fitted]))
