"""A seeded sample of small problems that between them reach every implementation of every kind on a target."""

import contextlib
import itertools
from collections.abc import Iterator

from prims import testing
from prims.dispatch import registry
from prims.dispatch.impl import Impl
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import InvalidArguments, Unimplemented
from prims.harness.case import Case, summary
from prims.harness.readers.problems import with_distinct_names
from prims.kinds.cases import to_case
from prims.kinds.catalog import kind_names
from prims.runtime.target import Target
from prims.tuning.subjects import SUBJECTS, draws

_PER_IMPL = 3
_DRAWS = 400  # an implementation may accept only one algorithm, of one type, in one layout
_LAYERS = 20


def survey_cases(target: Target, seed: int = 0) -> list[Case]:
    """For a run that is cut short, each implementation's first case comes before any second one, and the generic
    ones, which are alike on every GPU, come last."""
    impls = [impl for kind in kind_names() for impl in _implementations(kind, target)]
    columns = [_cases(impl, target, seed) for impl in sorted(impls, key=lambda impl: impl.name.startswith("generic:"))]
    return with_distinct_names([case for row in itertools.zip_longest(*columns) for case in row if case])


def _implementations(kind: str, target: Target) -> list[Impl]:
    listed = {each.name: each for (own, _), entries in registry.all_lists().items() if own == kind for each in entries}
    return [impl for each in listed.values() if (impl := each.load()).why_not_on(target) is None]


def _cases(impl: Impl, target: Target, seed: int) -> list[Case]:
    found: list[Case] = []
    for problem in _problems(impl, target, seed):
        if _has_work(impl, problem, target):
            fields = to_case(problem.op, problem.attr)
            found.append(Case("survey", summary(fields), fields, impl=impl.name))
        if len(found) == _PER_IMPL:
            break
    return found


def _has_work(impl: Impl, problem: testing.Problem, target: Target) -> bool:
    try:
        return bool(PrimitiveDesc(problem.op, target, problem.attr, impl=impl.name).plan.steps)
    except Exception as error:  # a planner's fault comes up again as the case's result
        return not isinstance(error, Unimplemented)


def _problems(impl: Impl, target: Target, seed: int) -> Iterator[testing.Problem]:
    """The checker's small ones first. Some implementations take only what is larger, or rarer."""
    with contextlib.suppress(InvalidArguments):  # a plugin's kind need have no generator
        yield from testing.problems(impl.kind, _DRAWS, seed=seed)
    layers = itertools.islice(draws(impl.name, seed), _LAYERS) if impl.name in SUBJECTS else ()
    others = (problem for other in _implementations(impl.kind, target) for problem in other.examples(target))
    yield from itertools.starmap(testing.Problem, itertools.chain(impl.examples(target), layers, others))
