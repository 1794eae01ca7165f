"""`tune`: finding the fastest way to run a problem, and recording it."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from prims.dispatch import tuning_table
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import CompileError, EngineError, Error, InvalidArguments, PerformanceWarning
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.runtime.engine import Engine
from prims.testing import Checker
from prims.tuning.timer import Contender, heats, race
from prims.tuning.workers import precompile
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
    if not isinstance(op, PrimitiveDesc):
        default = PrimitiveDesc(op, engine, attr, tuned=False)
    elif engine is None and attr is None:
        default = PrimitiveDesc(op.op, op.engine or op.target, op.attr, tuned=False)
    else:
        raise InvalidArguments("a PrimitiveDesc has its own engine and attr: pass it alone, or pass its op")
    if default.engine is None:
        raise InvalidArguments(f"tuning runs kernels, so it needs an Engine and not the target {default.target}")
    field = entrants(default, impl, skip)
    tuning_table.require_recordable()
    precompile(field)
    return contest(field, Checker(default))


def entrants(
    default: PrimitiveDesc, impl: str | Iterable[str] | None, skip: str | Iterable[str] | None
) -> list[PrimitiveDesc]:
    """`default`, then every other instance that runs on its layouts."""
    return [default, *(pd for pd in default.rivals(impl, skip) if pd.instance_name != default.instance_name)]


def contest(field: list[PrimitiveDesc], checker: Checker) -> Tuning:
    """Short heats for all that `entrants` gave, then a full race of the leaders and the default.

    The winner is recorded if it passes its check. Otherwise the next leaders race.
    """
    default, engine, failures = field[0].instance_name, field[0].engine, dict[str, str]()
    assert engine is not None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PerformanceWarning)
        contenders = _contenders(field, engine, failures)
        times = _ranked(contenders, heats(list(contenders.values()), engine))
        while standing := [name for name in times if name not in failures]:
            leaders = [name for name in standing if times[name] <= _NEAR * times[standing[0]]][:_FINALISTS]
            if len(finalists := list(dict.fromkeys([default, *leaders]))) > 1:
                times |= _ranked(finalists, race([contenders[name] for name in finalists], engine))
                times = _ranked(times, list(times.values()))
            name = min((name for name in finalists if name not in failures), key=times.__getitem__)
            winner = next(pd for pd in field if pd.instance_name == name)
            if report := checker.check(winner):
                entry = tuning_table.Entry(name, round(times[name], 2), round(times[default], 2))
                recorded = tuning_table.record(engine.description, field[0].pinned(), entry)
                return Tuning(winner, times[name], default, times[default], times, failures, recorded)
            failures[name] = report.message
    raise Error("\n".join(["nothing that runs this problem passes its check", *map(": ".join, failures.items())]))


def _contenders(field: list[PrimitiveDesc], engine: Engine, failures: dict[str, str]) -> dict[str, Contender]:
    """By name. A rival that does not load goes into `failures`, but there is no tuning without the default."""
    workload = Workload(field[0], engine)
    contenders = {field[0].instance_name: workload.contender(field[0])}
    for pd in field[1:]:
        try:
            contenders[pd.instance_name] = workload.contender(pd)
        except (CompileError, EngineError) as error:
            failures[pd.instance_name] = str(error).partition("\n")[0]
    return contenders


def _ranked(names: Iterable[str], times: list[float]) -> dict[str, float]:
    return dict(sorted(zip(names, times, strict=True), key=lambda item: item[1]))
