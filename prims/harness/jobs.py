"""What `explain`, `check`, `bench`, `tune` and `compile` do with one case."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prims import testing
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import kernel_source
from prims.errors import Error, InvalidArguments, Unimplemented
from prims.harness import host_memory
from prims.harness.case import Case
from prims.harness.measurement import allowed_difference, measure, release_memory
from prims.harness.report.results import Result
from prims.runtime.compilers import compile_kernel
from prims.runtime.engine import Engine
from prims.runtime.target import Target
from prims.testing.checker import aliases
from prims.tuning import tuner


class Options(NamedTuple):
    where: Engine | Target
    impl: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    all_impls: bool = False
    peer: bool = True
    tuned: bool = True  # whether dispatch reads the tuning table
    candidates: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())  # `impl` and `skip` for `tune`'s other instances
    with_relu: bool = False  # whether `bench` puts a PyTorch relu after every launch
    compiled_peers: bool = True  # whether torch.compile is among them
    checker: testing.Checker | bytes | None = None  # the current case's, pickled if a worker process sent it

    def dispatch(self, case: Case) -> PrimitiveDesc:
        return case.describe(self.where, self.impl, self.skip, self.tuned)

    def choices(self, case: Case) -> list[PrimitiveDesc]:
        """The dispatcher's choice, or with `all_impls` every instance that accepts, in the order of the list."""
        pd = self.dispatch(case)
        return list(pd.alternatives()) if self.all_impls else [pd]

    def checker_for(self, pd: PrimitiveDesc, case: Case) -> testing.Checker:
        if isinstance(self.checker, bytes):
            return pickle.loads(self.checker)
        return self.checker or host_memory.prepared_checker(pd, case.pinned)


class Job(NamedTuple):
    """`run` yields a result for each choice. A failure comes at once, before anything more runs on the device."""

    run: Callable[[Case, list[PrimitiveDesc], Options], Iterator[Result]]
    to_compile: Callable[[list[PrimitiveDesc], Options], list[PrimitiveDesc]] | None = None
    measures: bool = False
    has_peers: bool = False


def explain(case: Case, pds: list[PrimitiveDesc], options: Options) -> Iterator[Result]:
    for pd in pds:
        candidates = [{"name": v.name, "status": v.status, "reason": v.reason} for v in pd.verdicts()]
        yield Result.of(case, pd.instance_name, "passed", candidates=candidates, explanation=pd.explain())


def check(case: Case, pds: list[PrimitiveDesc], options: Options) -> Iterator[Result]:
    checker = options.checker_for(pds[0], case)
    for pd in pds:
        try:
            with host_memory.within_free_memory() if pd.target.engine == "cpu" else contextlib.nullcontext():
                report = checker.check(pd, in_place=next(iter(aliases(pd)), None) if case.in_place else None)
            reason = "" if report.passed else report.message
        except Exception as error:
            reason = describe_error(error)
        yield Result.of(case, pd.instance_name, "failed" if reason else "passed", reason)


def bench(case: Case, pds: list[PrimitiveDesc], options: Options) -> Iterator[Result]:
    correct = []
    for pd, result in zip(pds, check(case, pds, options), strict=True):
        if result.status == "passed":
            correct.append((pd, result))
        else:
            yield result
    if not correct:
        return
    assert isinstance(options.where, Engine)
    how = {"peer": options.peer, "with_relu": options.with_relu, "compiled": options.compiled_peers}
    times = measure(case, options.where, [pd for pd, _ in correct], **how)
    for index, (pd, result) in enumerate(correct):
        result.us, result.floor_us = times.us[index], times.floor_us
        result.peer, result.peer_us = times.peer, times.peer_us
        result.copy_share = times.copy_us and times.copy_us / result.us
        result.details["peers"] = times.peers
        if times.differences and not times.differences[index] <= allowed_difference(pd):
            result.status = "failed"
            result.reason = (
                f"it passed the check, but its result is {times.differences[index]:.2g} from the peer's, and "
                f"the limit is {allowed_difference(pd):g}: they do not compute the same thing"
            )
        yield result


def tune(case: Case, pds: list[PrimitiveDesc], options: Options) -> Iterator[Result]:
    assert isinstance(options.where, Engine)
    found = tuner.pick_fastest(_candidates(pds, options), options.checker_for(pds[0], case))
    release_memory(options.where)
    reason = "\n".join(f"{name}: {failure}" for name, failure in found.failures.items())
    details = {name: getattr(found, name) for name in ("default_impl", "default_us", "times", "recorded")}
    result = Result.of(case, found.pd.instance_name, "failed" if reason else "passed", reason, **details)
    result.us = found.us
    yield result


def _candidates(pds: list[PrimitiveDesc], options: Options) -> list[PrimitiveDesc]:
    return tuner.candidates(pds[0], *options.candidates)


def compile_kernels(case: Case, pds: list[PrimitiveDesc], options: Options) -> Iterator[Result]:
    for pd in pds:
        kernels = []
        try:
            for launch in pd.plan.launches():
                resources = compile_kernel(kernel_source(launch), pd.target).resources(launch.entry)
                kernels.append({"entry": launch.entry, **resources._asdict()})
        except Error as error:
            yield Result.of(case, pd.instance_name, "failed", describe_error(error))
        else:
            yield Result.of(case, pd.instance_name, "passed", kernels=kernels)


def not_dispatched(case: Case, error: Exception) -> Result:
    """The result of a case for which there is no `PrimitiveDesc`."""
    statuses: dict[type, str] = {InvalidArguments: "invalid", Unimplemented: "unsupported"}
    return Result.of(case, None, statuses.get(type(error), "failed"), describe_error(error))


def describe_error(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return f"{host_memory.TOO_LARGE}: {error}".removesuffix(": ")
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


JOBS = {
    "explain": Job(explain),
    "check": Job(check, lambda pds, options: pds),
    "bench": Job(bench, lambda pds, options: pds, measures=True, has_peers=True),
    "tune": Job(tune, _candidates, measures=True),
    "compile": Job(compile_kernels, lambda pds, options: pds),
}
