"""Fitting a cost model's constants to timings, by least squares on log(estimate / time).

A constant that is 0 switches its term off, and stays 0.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from prims.dispatch import registry
from prims.dispatch.cost_model import Ranking, fitted_names, watching
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.runtime.target import Target
from prims.tuning.subjects import SUBJECTS

_PRIOR = 1e-4  # how hard each constant is drawn to its old value, which settles those that no timing depends on
_MAX_ITERATIONS = 60


class Timing(NamedTuple):
    """The times of one implementation's instances on a problem, by their plans' names."""

    impl: str
    op: Operation
    attr: Attr
    us: Mapping[str, float]


class Sample(NamedTuple):
    """Those of a timing's times that the model estimates, and their candidates in each ranking."""

    timing: Timing
    times: NDArray
    candidates: list[tuple[Ranking, list[int]]]

    def estimates(self, constants: Any) -> NDArray:
        return numpy.concatenate([ranking.estimate_us(constants, indices) for ranking, indices in self.candidates])


def modelled_instances(pd: PrimitiveDesc, impl: str) -> Iterator[PrimitiveDesc]:
    """Those of `impl` for the problem, the default first."""
    own = PrimitiveDesc(pd.op, pd.engine or pd.target, pd.attr, impl=impl, tuned=False)
    return (each for each in own.alternatives() if _is_modelled(each.plan.name))


def match(impl: str, op: Operation, attr: Attr, target: Target) -> list[tuple[Ranking, dict[int, str]]]:
    """The instance that each ranked candidate became: the first whose name has its words, and no longer candidate's."""
    implementation = next(each for each in registry.candidates(op.kind, op.prop) if each.name == impl).load()
    with watching() as seen:
        names = [plan.name for plan in implementation.instances(op, attr, target) if _is_modelled(plan.name)]
    matched = [(ranking, dict[int, str]()) for ranking in seen if ranking.model.table == SUBJECTS[impl][0]]
    candidates = [(_words(name), found, i) for ranking, found in matched for i, name in enumerate(ranking.names)]
    for name in names:
        if fitting := [candidate for candidate in candidates if candidate[0] <= _words(name)]:
            _, found, index = max(fitting, key=lambda candidate: len(candidate[0]))
            found.setdefault(index, name)
    return [(ranking, found) for ranking, found in matched if found]


def samples_by_model(timings: Iterable[Timing], target: Target) -> dict[tuple[str, str], list[Sample]]:
    """By table and row."""
    samples = defaultdict(list)
    for timing in timings:
        rankings, us = match(timing.impl, timing.op.for_attr(timing.attr), timing.attr, target), timing.us
        timed = [(ranking, {i: us[name] for i, name in found.items() if name in us}) for ranking, found in rankings]
        if timed := [(ranking, times) for ranking, times in timed if times]:
            times, first = numpy.array([each for _, times in timed for each in times.values()]), timed[0][0]
            sample = Sample(timing, times, [(ranking, list(found)) for ranking, found in timed])
            samples[first.model.table, first.row].append(sample)
    return samples


def scaled(constants: Any, factors: NDArray) -> Any:
    """Each float among the constants times the next of `factors`."""
    left, changes = iter(factors.tolist()), {}
    for name in fitted_names(constants):
        value = getattr(constants, name)
        changes[name] = tuple([each * next(left) for each in value]) if isinstance(value, tuple) else value * next(left)
    return constants._replace(**changes)


def least_squares(residuals: Callable[[NDArray], NDArray], count: int, deadline: float = math.inf) -> NDArray:
    """Levenberg-Marquardt from the origin, with differences for derivatives. It takes one step at least."""
    point, damping, step = numpy.zeros(count), 1e-3, 1e-4
    errors = residuals(point)
    for _ in range(_MAX_ITERATIONS):
        jacobian = numpy.array([(residuals(point + step * unit) - errors) / step for unit in numpy.eye(count)]).T
        while damping < 1e3:
            move = numpy.linalg.solve(jacobian.T @ jacobian + damping * numpy.eye(count), -jacobian.T @ errors)
            trial = residuals(point + (move := move / max(1, abs(move).max())))
            if trial @ trial < errors @ errors:
                break
            damping *= 4
        else:
            break
        gain = 1 - trial @ trial / (errors @ errors)
        point, errors, damping = point + move, trial, damping / 4
        if gain < 1e-4 or time.monotonic() > deadline:
            break
    return point


def log_errors(samples: Sequence[Sample], constants: Any, launch_us: float) -> NDArray:
    """Weighted so that every problem counts alike, and their squares add up to the mean."""
    errors = [
        numpy.log((each.estimates(constants) + launch_us) / each.times) / len(each.times) ** 0.5 for each in samples
    ]
    return numpy.concatenate(errors) / len(samples) ** 0.5


def fit_constants(samples: Sequence[Sample], start: Any, deadline: float = math.inf) -> Any:
    """A model leaves out what all instances pay alike, such as the launch, so one more constant stands for that."""
    count = sum([numpy.size(getattr(start, name)) for name in fitted_names(start)])

    def residuals(logs: NDArray) -> NDArray:
        errors = log_errors(samples, scaled(start, numpy.exp(logs[1:])), numpy.exp(logs[0]))
        return numpy.concatenate([errors, _PRIOR**0.5 * logs[1:]])

    found = scaled(start, numpy.exp(least_squares(residuals, 1 + count, deadline)[1:]))
    digits = {name: numpy.vectorize(lambda x: float(f"{x:.3g}"))(getattr(found, name)) for name in fitted_names(found)}
    return found._replace(**{name: tuple(x.tolist()) if x.ndim else x.item() for name, x in digits.items()})


def quality(samples: Sequence[Sample], constants: Any) -> tuple[float, float, float]:
    """The error, and the mean and the worst regret."""
    launch_us = numpy.exp(least_squares(lambda logs: log_errors(samples, constants, numpy.exp(logs[0])), 1)[0])
    regrets = [each.times[each.estimates(constants).argmin()] / each.times.min() - 1 for each in samples]
    return float(numpy.linalg.norm(log_errors(samples, constants, launch_us))), float(numpy.mean(regrets)), max(regrets)


def _is_modelled(instance: str) -> bool:
    return "unaligned" not in instance


def _words(name: str) -> frozenset[str]:
    return frozenset(re.split("[_+]", name))
