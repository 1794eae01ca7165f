"""The nested primitives of one graph, and what its scheduler asks about them.

The scheduler may run on symbolic sizes. It never sees a primitive, only answers, which are asked again for new sizes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import prims
from prims import symbolic
from prims.dispatch import registry

from ..compose.builder import is_slow


class Problem(NamedTuple):
    op: prims.Operation
    attr: prims.Attr
    impl: tuple[str, ...] = ()
    offsets: tuple[tuple[str, int], ...] = ()  # of the arguments that do not start on an aligned address


class Dispatcher:
    """`where` is an engine if its tuning table counts, and else a target. Layers that repeat are dispatched once."""

    def __init__(self, where: prims.Engine | prims.Target, skip: Sequence[str]) -> None:
        self._where, self._skip = where, skip
        self._pds: dict[Problem, prims.PrimitiveDesc] = {}

    def primitive_desc(self, problem: Problem) -> prims.PrimitiveDesc:
        if (pd := self._pds.get(problem)) is None:
            op, attr, impl, offsets = problem
            pd = prims.PrimitiveDesc(op, self._where, attr, impl=impl, skip=self._skip)
            if offsets and any(offset % pd.program.alignments[name] for name, offset in offsets):
                pd = pd.for_addresses(dict.fromkeys(pd.parameters, 0) | dict(offsets))
            self._pds[problem] = pd
        return pd

    def is_better(self, problem: Problem, other: Problem) -> bool:
        """Whether its implementation comes earlier in the kind's list than the other's."""
        return symbolic.guarded(_is_better, self, problem, other)

    def is_slow(self, problem: Problem) -> bool:
        return symbolic.guarded(_is_slow, self, problem)

    def is_tuned(self, problem: Problem) -> bool:
        """Whether something better than a catch-all takes it."""
        return symbolic.guarded(_is_tuned, self, problem)

    def layout(self, problem: Problem, name: str) -> prims.MemoryDesc:
        """That of an argument, which may have been given as `any`."""
        desc = (problem.op.tensors() | problem.attr.operands()).get(name)
        return desc if desc and not desc.is_any else symbolic.guarded(_layout, self, problem, name)


def _is_better(dispatcher: Dispatcher, problem: Problem, other: Problem) -> bool:
    names = [candidate.name for candidate in registry.candidates(problem.op.kind, problem.op.prop)]
    first, second = (names.index(dispatcher.primitive_desc(each).impl_name) for each in (problem, other))
    return first < second


def _is_slow(dispatcher: Dispatcher, problem: Problem) -> bool:
    return is_slow(dispatcher.primitive_desc(problem))


def _is_tuned(dispatcher: Dispatcher, problem: Problem) -> bool:
    return not registry.is_catch_all(problem.op.kind, problem.op.prop, dispatcher.primitive_desc(problem).impl_name)


def _layout(dispatcher: Dispatcher, problem: Problem, name: str) -> prims.MemoryDesc:
    return dispatcher.primitive_desc(problem).desc(name)
