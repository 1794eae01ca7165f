"""The first-use self-test, which guards an implementation on hardware that its authors could not run it on.

A pass holds for the exact kernels that passed, and is kept in the disk cache. A failure goes on the blocklist.
"""

import numpy

from prims.dispatch import blocklist, registry
from prims.dispatch.execution.convention import Convention
from prims.dispatch.execution.executable import Executable
from prims.dispatch.execution.invocation import Invocation
from prims.dispatch.impl import Trial
from prims.dispatch.plan import Planned
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import kernel_source
from prims.errors import CompileError, KernelFault
from prims.locks import fork_safe_lock
from prims.memory import Memory
from prims.runtime import disk_cache
from prims.runtime.engine import Engine

_lock = fork_safe_lock()
_passed: set[tuple[Trial, Engine]] = set()


def passes(pd: Planned, engine: Engine) -> bool:
    """Whether the implementations in `pd`'s plan, nested ones included, can be trusted. Runs any test that is due."""
    for each in (pd, *pd.plan.nested()):
        impl = registry.find(each.op.kind, each.op.prop, each.impl_name)
        if impl is None or (trial := impl.self_test(each)) is None:
            continue
        with _lock:
            if blocklist.failure(impl, engine.target):
                return False
            if (trial, engine) not in _passed and (complaint := _run(trial, engine)):
                blocklist.add(impl.name, engine.target, complaint)
                return False
            _passed.add((trial, engine))
    return True


def _run(trial: Trial, engine: Engine) -> str | None:
    """What went wrong, or None."""
    pd = PrimitiveDesc(trial.op, engine, trial.attr, impl=trial.impl, tuned=False)
    sources = [kernel_source(launch) for launch in pd.plan.launches()]
    key = disk_cache.make_key("self-test passed", engine.description, [(s, s.headers()) for s in sources])
    if disk_cache.load(key) is not None:
        return None

    rng, cpu, arguments = numpy.random.default_rng(0), Engine("cpu"), {}
    for name, (desc, *_) in pd.parameters.items():
        arguments[name] = Memory.empty(desc, cpu)
        least = 0 if desc.dtype.name.startswith("u") else -3
        if (values := pd.op.draw_indices(name, rng, True)) is None:
            values = rng.integers(least, 4, desc.dims)
        arguments[name].assign(values.astype(desc.dtype.numpy))
    copies = {name: Memory.empty(memory.desc, engine) for name, memory in arguments.items()}
    for name, copy in copies.items():
        copy.assign(arguments[name].to_numpy())
    try:
        results = _execute(pd, engine, copies)
    except (CompileError, KernelFault) as error:
        return str(error).partition("\n")[0]

    op, attr = pd.pinned()  # the reference would resolve `any` in its own way
    for name, expected in _execute(PrimitiveDesc(op, cpu, attr), cpu, arguments).items():
        if wrong := numpy.count_nonzero(results[name].to_numpy() != expected.to_numpy()):
            return f"{pd.instance_name} got {wrong} of the {expected.desc.size} values of {name} wrong"
    disk_cache.store(key, b"")
    return None


def _execute(pd: PrimitiveDesc, engine: Engine, arguments: dict[str, Memory]) -> dict[str, Memory]:
    executable, convention = Executable(pd.program, engine), Convention(pd, engine, arguments, arguments)
    invocation = Invocation(pd, engine.device, lambda addresses: executable, convention)
    return invocation.run([*arguments.values()], tuple(memory.address for memory in arguments.values()), None)
