"""The first-use self-test, which guards an implementation on hardware that its authors could not run it on.

Both outcomes are kept in the disk cache. A pass holds for the exact kernels that passed, and a failure for that
implementation, target and version of prims.
"""

import functools
import importlib
import threading
import warnings
from typing import TYPE_CHECKING

import numpy

from prims.dispatch import registry
from prims.dispatch.impl import Impl, Trial
from prims.errors import CompileError, KernelFault, SelfTestWarning
from prims.memory import Memory
from prims.runtime import disk_cache
from prims.runtime.engine import Engine
from prims.runtime.target import Target

if TYPE_CHECKING:
    from prims.dispatch.primitive_desc import PrimitiveDesc

_lock = threading.RLock()
_tried: set[tuple[Trial, Engine]] = set()
_failed_here: dict[tuple[str, Target], str] = {}  # holds even if the disk cache is read-only


def failure(impl: Impl, target: Target) -> str | None:
    """How the implementation failed its self-test on `target`, if it did."""
    if type(impl).self_test is Impl.self_test:  # it has none, so the disk need not be asked
        return None
    return _failed_here.get((impl.name, target)) or _failure_on_disk(impl.name, target)


def passes(pd: "PrimitiveDesc", engine: Engine) -> bool:
    """Whether the implementations in `pd`'s plan, nested ones included, can be trusted. Runs any test that is due."""
    for each in (pd, *pd.plan.nested()):
        impl = registry.find(each.op.kind, each.op.prop, each.impl_name)
        if impl is None or (trial := impl.self_test(each)) is None:
            continue
        with _lock:
            if not failure(impl, engine.target) and (trial, engine) not in _tried:
                _tried.add((trial, engine))  # first, since the trial is a primitive too
                try:
                    complaint = _run(trial, engine)
                except BaseException:  # no verdict: out of memory, say, or an interrupt
                    _tried.remove((trial, engine))
                    raise
                if complaint:
                    _record_failure(impl.name, engine.target, complaint)
        if failure(impl, engine.target):
            return False
    return True


def _run(trial: Trial, engine: Engine) -> str | None:
    """What went wrong, or None."""
    from prims.dispatch.primitive import Primitive
    from prims.dispatch.primitive_desc import PrimitiveDesc
    from prims.dispatch.program import kernel_source

    pd = PrimitiveDesc(trial.op, engine, trial.attr, impl=trial.impl, tuned=False)
    sources = [kernel_source(launch) for launch in pd.plan.launches()]
    key = disk_cache.make_key("self-test passed", engine.description, [(s, s.headers()) for s in sources])
    if disk_cache.load(key) is not None:
        return None

    rng, cpu, arguments = numpy.random.default_rng(0), Engine("cpu"), {}
    for name, (desc, *_) in pd.parameters.items():
        arguments[name] = Memory.empty(desc, cpu)
        least = 0 if desc.dtype.name.startswith("u") else -3
        arguments[name].assign(rng.integers(least, 4, desc.dims).astype(desc.dtype.numpy))
    copies = {name: Memory.empty(memory.desc, engine) for name, memory in arguments.items()}
    for name, copy in copies.items():
        copy.assign(arguments[name].to_numpy())
    try:
        results = Primitive(pd).execute(**copies)
    except (CompileError, KernelFault) as error:
        return str(error).partition("\n")[0]

    for name, expected in Primitive(PrimitiveDesc(trial.op, cpu, trial.attr)).execute(**arguments).items():
        if wrong := numpy.count_nonzero(results[name].to_numpy() != expected.to_numpy()):
            return f"{pd.instance_name} got {wrong} of the {expected.desc.size} values of {name} wrong"
    disk_cache.store(key, b"")
    return None


def _record_failure(name: str, target: Target, complaint: str) -> None:
    _failed_here[name, target] = complaint
    disk_cache.store(_failure_key(name, target), complaint.encode())
    warnings.warn(
        f"{name} failed its self-test on {target}, so the next implementation runs in its place: {complaint}. "
        f"To try it again, empty {disk_cache.folder()}",
        SelfTestWarning,
        stacklevel=6,
    )


@functools.cache
def _failure_on_disk(name: str, target: Target) -> str | None:
    return (disk_cache.load(_failure_key(name, target)) or b"").decode() or None


def _failure_key(name: str, target: Target) -> str:
    return disk_cache.make_key("self-test failed", importlib.import_module("prims").__version__, name, target)
