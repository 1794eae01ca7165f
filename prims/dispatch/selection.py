"""Offering a problem to one candidate, and judging its answer."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy

from prims import symbolic
from prims.dispatch import blocklist
from prims.dispatch.impl import Declined, Impl, require
from prims.dispatch.plan import Arg, Call, Launch, Nested, Number, Plan, Scratch, TensorMap, Words, leaves
from prims.dispatch.registry import Candidate
from prims.errors import InvalidArguments, PluginWarning, Unimplemented
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.kinds.signature import Parameter
from prims.runtime.target import Target

_warned: set[object] = set()


class Request(NamedTuple):
    """A problem, and the limits on who may run it."""

    op: Operation
    attr: Attr
    target: Target
    parameters: Mapping[str, Parameter]
    impl: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    addresses: Mapping[str, int] | None = None  # known only when an execution's pointers ruled out the first choice


class Verdict(NamedTuple):
    """A candidate's answer."""

    name: str
    status: str  # "accepts", "declined", "not offered", "excluded" or "failed"
    reason: str = ""
    plan: Plan | None = None

    @property
    def instance_name(self) -> str:
        return f"{self.name}/{self.plan.name}" if self.plan and self.plan.name else self.name


def patterns(name: str, value: str | Iterable[str] | None) -> tuple[str, ...]:
    """`impl=` or `skip=` as a tuple of patterns. One string may hold several, separated by commas."""
    if value is None:
        return ()
    items = value.split(",") if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(item, str) for item in items):
        raise InvalidArguments(f"{name} must be a name pattern such as 'hopper:*', or a list of them, not {value!r}")
    return tuple([item.strip() for item in items if item.strip()])


def offer(candidate: Candidate, request: Request, every_instance: bool = False) -> Iterator[Verdict]:
    """One verdict, or with `every_instance` one for each plan that the candidate has and the request allows."""
    name = candidate.name
    if request.impl and not any(fnmatchcase(name, pattern.partition("/")[0]) for pattern in request.impl):
        yield Verdict(name, "excluded", f"impl={','.join(request.impl)!r}")
    elif request.skip and any(fnmatchcase(name, pattern) for pattern in request.skip):
        yield Verdict(name, "excluded", f"skip={','.join(request.skip)!r}")
    else:
        try:
            impl = candidate.load()
            if reason := impl.why_not_on(request.target):
                yield Verdict(name, "not offered", reason)
                return
            if candidate.is_plugin and not impl.symbolic and symbolic.is_tracing():
                raise symbolic.Untraceable(f"{name} does not take symbolic sizes")
            for plan in _usable_plans(impl, candidate, request, every_instance):
                yield Verdict(name, "accepts", plan.name, plan)
        except (Declined, Unimplemented) as refusal:
            yield Verdict(name, "declined", str(refusal).partition("\n")[0])
        except OverflowError as error:
            yield Verdict(name, "declined", f"a size is too large for its kernel's parameters ({error})")
        except Exception as error:
            if not candidate.is_plugin or symbolic.is_tracing():
                raise
            yield _plugin_failed(candidate, error)


def _usable_plans(impl: Impl, candidate: Candidate, request: Request, every_instance: bool) -> Iterator[Plan]:
    op, attr, target, parameters = request[:4]
    if failure := blocklist.failure(impl, target):
        raise Declined(f"failed its self-test: {failure}")
    demands = attr.demands if impl.catch_all else attr.demands + op.demands
    if demands and (unmet := [demand for demand in demands if demand not in impl.attrs]):
        raise Declined(f"does not handle {' or '.join(unmet)}")
    for name, parameter in parameters.items():
        if 0 in parameter.desc.dims and not impl.catch_all:
            raise Declined(f"{name} is empty")

    if not every_instance:  # the usual case asks for no plan but the default
        plan = impl.init(op, attr, target)
        if _why_unusable(plan, candidate, request) is None:
            yield plan
            return

    reasons, found = [], False
    for plan in impl.instances(op, attr, target):
        if reason := _why_unusable(plan, candidate, request):
            reasons.append(reason)
            continue
        found = True
        yield plan
        if not every_instance:
            return
    require(found, "{}", next((reason for reason in reasons if reason != _OTHER_INSTANCE), _OTHER_INSTANCE))


_OTHER_INSTANCE = "no instance of it that fits the problem has the name asked for"


def _why_unusable(plan: Plan, candidate: Candidate, request: Request) -> str | None:
    if candidate.is_plugin:
        _validate(plan, request)
    full_name = f"{candidate.name}/{plan.name}"
    wanted = not request.impl or any(fnmatchcase(full_name if "/" in p else candidate.name, p) for p in request.impl)
    if not wanted or (request.skip and any(fnmatchcase(full_name, pattern) for pattern in request.skip)):
        return _OTHER_INSTANCE
    for inner in plan.nested() if request.skip else ():
        if any(fnmatchcase(name, p) for name in (inner.impl_name, inner.instance_name) for p in request.skip):
            return f"it nests {inner.instance_name}, which skip= excludes"
    if (limit := request.attr.max_scratchpad) is not None and plan.total_scratchpad_bytes > limit:
        return f"needs {plan.total_scratchpad_bytes} bytes of scratchpad, but the limit is {limit}"
    if request.addresses:
        for name, align in plan.alignments().items():
            if request.addresses[name] % align:
                return f"needs {name} aligned to {align} bytes"
    return None


def _validate(plan: Plan, request: Request) -> None:
    """Finds a plugin's mistakes while it can still be skipped."""
    if not isinstance(plan, Plan):
        raise TypeError(f"init returned {plan!r}, not a prims.Plan")
    for name, parameter in request.parameters.items():
        asked, chosen = parameter.desc, plan.descs.get(name, parameter.desc)
        if chosen.is_any:
            raise Declined(f"its plan gives no layout to {name}, which is 'any'")
        if (chosen.like() if asked.is_any else chosen) != (
            chosen.like(asked.dims, asked.dtype) if asked.is_any else asked
        ):
            raise ValueError(f"its plan changes {name} from {asked} to {chosen}")
    for step in plan.flat():
        if not isinstance(step, Launch | Nested | Call):
            raise TypeError(f"a step must be a Launch, Nested or Call, or a Repeat of those, not {step!r}")
        if isinstance(step, Nested) and step.args.keys() != step.pd.parameters.keys():
            raise ValueError(f"a nested primitive takes {list(step.pd.parameters)}, but was given {list(step.args)}")
        values = step.aligned if isinstance(step, Call) else step.args
        for value in leaves([*values.values()] if isinstance(values, Mapping) else values):
            place = value.base if isinstance(value, TensorMap) else value
            if not isinstance(place, Arg | Scratch | Number | Words | numpy.generic | numpy.ndarray):
                raise TypeError(
                    f"the kernel argument {value!r} has no fixed width: write it as numpy.int64(...) or alike"
                )
            if isinstance(place, Arg | Number) and place.name not in request.parameters:
                raise ValueError(f"its plan names {place.name!r}, but the arguments are {list(request.parameters)}")


def _plugin_failed(candidate: Candidate, error: Exception) -> Verdict:
    reason = f"{type(error).__name__}: {error}"
    if (plugin := getattr(candidate.load, "__wrapped__", candidate.name)) not in _warned:
        _warned.add(plugin)
        warnings.warn(f"skipping the prims plugin {candidate.name!r}: {reason}", PluginWarning, stacklevel=2)
    return Verdict(candidate.name, "failed", reason)
