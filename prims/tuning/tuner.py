"""`tune`: finding the fastest way to run a problem, and recording it."""

import warnings
from collections.abc import Iterable
from concurrent.futures import wait
from typing import NamedTuple

from prims.dispatch import tuning_table
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import CompileError, EngineError, Error, InvalidArguments, PerformanceWarning
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.runtime.engine import Engine
from prims.testing import Checker
from prims.tuning.timer import heats, race
from prims.tuning.workers import Workers
from prims.tuning.workload import Workload

_FINALISTS = 4  # beside the default
_NEAR = 1.1  # a time from the heats may be off by several percent


class Tuning(NamedTuple):
    """What `tune` found. Times are in microseconds, and names are those that `impl=` takes."""

    pd: PrimitiveDesc  # the winner, on the layouts of default dispatch
    us: float
    default_impl: str
    default_us: float
    times: dict[str, float]  # of everything that ran, fastest first; only the leaders' are precise
    failures: dict[str, str]  # why an instance did not run, or was fast but wrong
    recorded: bool


def tune(
    op: Operation | PrimitiveDesc,
    engine: Engine | str | None = None,
    attr: Attr | None = None,
    *,
    impl: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
) -> Tuning:
    """Times every instance of every implementation that accepts the problem, checks the fastest and records it.

    `impl` and `skip` narrow the field. The choice of default dispatch always takes part, so that tuning never makes
    a problem slower, and it alone resolves the layouts given as `any`.
    """
    if isinstance(op, PrimitiveDesc):
        if engine is not None or attr is not None:
            raise InvalidArguments("a PrimitiveDesc has its own engine and attr: pass it alone, or pass its op")
        op, engine, attr = op.op, op.engine or op.target, op.attr  # type: ignore[assignment]
    default = PrimitiveDesc(op, engine, attr, tuned=False)
    if default.engine is None:
        raise InvalidArguments(f"tuning runs kernels, so it needs an Engine and not the target {default.target}")
    field = entrants(default, impl, skip)
    tuning_table.require_recordable()
    with Workers() as workers:
        wait(workers.compile_plans(field))
    return contest(field, Checker(default))


def entrants(
    default: PrimitiveDesc, impl: str | Iterable[str] | None, skip: str | Iterable[str] | None
) -> list[PrimitiveDesc]:
    """`default`, then every other instance that runs on its layouts."""
    return [default, *(pd for pd in default.rivals(impl, skip) if pd.instance_name != default.instance_name)]


def contest(field: list[PrimitiveDesc], checker: Checker) -> Tuning:
    """Races what `entrants` gave, and records the fastest that passes its check."""
    default, engine, failures = field[0], field[0].engine, dict[str, str]()
    assert engine is not None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PerformanceWarning)
        times = _times(field, engine, failures)
        for name, us in times.items():
            winner = next(pd for pd in field if pd.instance_name == name)
            if report := checker.check(winner):
                default_us = times[default.instance_name]
                entry = tuning_table.Entry(name, round(us, 2), round(default_us, 2))
                recorded = tuning_table.record(engine.description, default.pinned(), entry)
                return Tuning(winner, us, default.instance_name, default_us, times, failures, recorded)
            failures[name] = report.message
    raise Error("\n".join(["nothing that runs this problem passes its check", *map(": ".join, failures.items())]))


def _times(field: list[PrimitiveDesc], engine: Engine, failures: dict[str, str]) -> dict[str, float]:
    """Short heats for all, then a full race of the leaders and the default. The finalists come first in the result."""
    workload, default = Workload(field[0], engine), field[0].instance_name
    contenders = {default: workload.contender(field[0])}
    for pd in field[1:]:
        try:
            contenders[pd.instance_name] = workload.contender(pd)
        except (CompileError, EngineError) as error:
            failures[pd.instance_name] = str(error).partition("\n")[0]

    rough = _ranked(contenders, heats(list(contenders.values()), engine))
    leaders = [name for name, us in rough.items() if us <= _NEAR * min(rough.values())][:_FINALISTS]
    if len(finalists := list(dict.fromkeys([default, *leaders]))) == 1:
        return rough
    final = _ranked(finalists, race([contenders[name] for name in finalists], engine))
    return final | {name: us for name, us in rough.items() if name not in final}


def _ranked(names: Iterable[str], times: list[float]) -> dict[str, float]:
    return dict(sorted(zip(names, times, strict=True), key=lambda item: item[1]))
