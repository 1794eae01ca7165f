"""`CostModel`: ranking an implementation's candidates by estimated microseconds, with shipped or refitted constants."""

import contextlib
import contextvars
import functools
import math
import operator
import re
import typing
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy

from prims.dispatch.registry import read_table
from prims.runtime.target import Fitted, Target


class Named(Protocol):
    @property
    def name(self) -> str: ...


Candidate = TypeVar("Candidate", bound=Named)
Constants = TypeVar("Constants")


class Ranking(NamedTuple):
    """One call of a model. `estimate_us(constants, indices)` gives the estimates of some of its candidates."""

    model: "CostModel"
    row: str
    names: list[str]
    estimate_us: Callable[[Any, Sequence[int]], list[float]]


_watched: contextvars.ContextVar[list[Ranking] | None] = contextvars.ContextVar("rankings", default=None)


class CostModel(Generic[Constants]):
    """A table in `prims.impls`, by its path there. It holds one set of constants, or a named `row` for each."""

    def __init__(self, table: str, schema: Callable[..., Constants]) -> None:
        self.table, self.schema = table, schema
        self._rows: dict[str, Constants] = {}

    def on(self, target: Target) -> "CostModel[Constants]":
        """With the constants that were refitted to this GPU, if any were."""
        return _refitted(self, target.costs) if target.costs else self

    def constants(self, row: str = "") -> Constants:
        if row not in self._rows:
            values = _shipped(self.table, row)
            self._rows[row] = self.schema(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})
        return self._rows[row]

    def rank(
        self, candidates: Iterable[Candidate], estimate_us: Callable[[Candidate, Constants], float], row: str = ""
    ) -> list[Candidate]:
        """The fastest first, and equals in the given order. Those whose estimate is infinite are left out."""
        listed, constants = list(candidates), self.constants(row)
        self._show(row, listed, lambda costs, some: [estimate_us(listed[index], costs) for index in some])
        return [candidate for _, candidate in _sorted([estimate_us(each, constants) for each in listed], listed)]

    def rank_together(
        self, candidates: Sequence[Candidate], estimate_us: Callable[[Constants], Sequence[float]], row: str = ""
    ) -> list[tuple[float, Candidate]]:
        """`rank` for a model that estimates all the candidates at once. Each comes with its estimate."""
        self._show(row, candidates, lambda costs, some: numpy.take(estimate_us(costs), some).tolist())
        return _sorted(estimate_us(self.constants(row)), candidates)

    def _show(self, row: str, candidates: Sequence[Named], estimate_us: Callable[..., list[float]]) -> None:
        if (rankings := _watched.get()) is not None:
            rankings.append(Ranking(self, row, [each.name for each in candidates], estimate_us))


@contextlib.contextmanager
def watching() -> Iterator[list[Ranking]]:
    """Collects the rankings that implementations make meanwhile, in this thread."""
    token = _watched.set(rankings := list[Ranking]())
    try:
        yield rankings
    finally:
        _watched.reset(token)


def fitted_names(constants: Any) -> list[str]:
    """The constants that a fit varies. The others are counts and choices."""
    hints = typing.get_type_hints(type(constants))
    return [name for name in constants._fields if hints[name] in (float, tuple[float, ...])]


def revision(table: str, row: str) -> str | None:
    """A checksum of the shipped constants, or None if there is no such model. A fit of another revision is stale."""
    if not re.fullmatch(r"(\w+/)*\w+\.yaml", table):
        return None
    try:
        return f"{zlib.crc32(repr(sorted(_shipped(table, row).items())).encode()):08x}"
    except (OSError, KeyError, AttributeError, TypeError):
        return None


def why_not_applicable(fitted: Fitted) -> str | None:
    shipped = _shipped(fitted.table, fitted.row)
    for name, value in fitted.constants:
        if name not in shipped or numpy.shape(value) != numpy.shape(shipped[name]):
            return f"{fitted.name} has no constant like {name}: {value}"
        if not numpy.array_equal(numpy.sign(value), numpy.sign(shipped[name])) or not numpy.isfinite(value).all():
            return f"{fitted.name} cannot have {name}: {value}"
    return None


def _shipped(table: str, row: str) -> dict[str, Any]:
    return read_table(table)[row] if row else read_table(table)


@functools.lru_cache(maxsize=256)
def _refitted(shipped: CostModel, costs: frozenset[Fitted]) -> CostModel:
    if not (own := [fitted for fitted in costs if fitted.table == shipped.table]):
        return shipped
    model = CostModel(shipped.table, shipped.schema)
    for fitted in own:
        constants, values = shipped.constants(fitted.row), dict(fitted.constants)
        changes = {name: values[name] for name in fitted_names(constants) if name in values}
        model._rows[fitted.row] = constants._replace(**changes)
    return model


def _sorted(times: Sequence[float], candidates: Sequence[Candidate]) -> list[tuple[float, Candidate]]:
    pairs = zip(times, candidates, strict=True)
    return sorted([pair for pair in pairs if pair[0] < math.inf], key=operator.itemgetter(0))
