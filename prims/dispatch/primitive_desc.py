"""`PrimitiveDesc`: an operation together with the implementation chosen for it."""

import dataclasses
import functools
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from prims import log, symbolic
from prims.dispatch import layers, registry, tuning_table
from prims.dispatch.cache import primitive_cache
from prims.dispatch.plan import Nested, Plan
from prims.dispatch.program import Program, lower
from prims.dispatch.selection import Request, Verdict, offer, patterns
from prims.errors import InvalidArguments, Unimplemented, unknown
from prims.kinds.attr import NO_ATTR, Attr
from prims.kinds.operation import Operation
from prims.kinds.signature import Parameter, signature
from prims.memory import MemoryDesc
from prims.memory.derived import derived
from prims.runtime.engine import Engine
from prims.runtime.target import Fitted, Target


class PrimitiveDesc:
    """Walks the kind's list and keeps the plan of the first implementation that accepts. It compiles nothing.

    `engine` may be a `Target`, to ask about a GPU that is not there or to nest this primitive in another's plan.
    `impl` admits only the names that match and `skip` excludes them. Both are patterns such as "hopper:*", and
    "hopper:matmul/NAME" means one instance. A winner in the engine's tuning table goes first, and its refitted
    cost models rank the rest, unless `tuned` is False.
    """

    op: Operation
    attr: Attr
    engine: Engine | None  # None if only a target was given
    target: Target
    impl_name: str
    instance_name: str  # what `impl=` takes to force exactly this plan
    plan: Plan
    scratchpad_bytes: int
    parameters: Mapping[str, Parameter]  # the keywords of `execute`, with every layout resolved
    refusals: Sequence[Verdict]  # the candidates that came before the chosen one
    tuning: tuning_table.Entry | None = None  # set where the tuning table decided
    model: "PrimitiveDesc | None" = None  # of a replayed problem: the one that its path was recorded on
    loaded_on: Engine | None = None  # of a model: where its kernels have passed any self-test, and are loaded
    layer: layers.Layer | None = None
    _is_rival = False  # it runs on the layouts that another implementation resolved

    def __init__(
        self,
        op: Operation,
        engine: Engine | Target | str | None = None,
        attr: Attr | None = None,
        *,
        impl: str | Iterable[str] | None = None,
        skip: str | Iterable[str] | None = None,
        tuned: bool = True,
    ) -> None:
        attr = NO_ATTR if attr is None else attr
        if not isinstance(op, Operation) or not isinstance(attr, Attr):
            raise InvalidArguments(
                f"PrimitiveDesc takes an operation such as prims.Matmul, an engine and a prims.Attr, but got a "
                f"{type(op).__name__} and a {type(attr).__name__}"
            )
        opened, target = (None, engine) if isinstance(engine, Target) else (named := Engine(engine), named.target)
        target = tuning_table.calibrated(opened) if tuned and opened else target
        self.op, self.attr, self.engine, self.target = op.for_attr(attr), attr, opened, target
        self._patterns = patterns("impl", impl), patterns("skip", skip)
        table = tuning_table.entries(opened.description) if tuned and opened else None
        entered = tuning_table.outlines(opened.description) if table and opened else frozenset()
        if opened and op.kind != "graph" and self._replay(entered):
            return
        self._plan()
        if table and opened:
            self._obey(table, opened)

    @derived
    def program(self) -> Program:
        return lower(self, self.target)

    @derived
    def conventions(self) -> dict[Hashable, Any]:
        """Of a model: how its replays have been called."""
        return {}

    def __getattr__(self, name: str) -> Any:
        """A replayed problem has its program, and is planned only if someone asks for more."""
        if name not in ("plan", "refusals", "_request", "_verdict") or "model" not in self.__dict__:
            raise AttributeError(f"'PrimitiveDesc' object has no attribute {name!r}")
        self._plan()
        return self.__dict__[name]

    def desc(self, name: str) -> MemoryDesc:
        """The layout that the argument must have."""
        if name not in self.parameters:
            raise unknown("argument", name, self.parameters)
        return self.parameters[name].desc

    def next_impl(self) -> "PrimitiveDesc | None":
        """The same problem on the next implementation that accepts it, or None. Layouts given as `any` may differ."""
        following = object.__new__(PrimitiveDesc)
        try:
            following._choose(self._request, self.engine, passed=(*self.refusals, self._verdict))
        except Unimplemented:
            return None
        return following

    def alternatives(self) -> Iterator["PrimitiveDesc"]:
        """Every instance of every implementation that accepts the problem, in the order of the list."""
        for candidate in registry.candidates(self.op.kind, self.op.prop):
            for verdict in offer(candidate, self._request, every_instance=True):
                if verdict.plan is not None:
                    other = object.__new__(PrimitiveDesc)
                    other._adopt(self._request._replace(impl=(verdict.instance_name,)), self.engine, verdict, ())
                    yield other

    def pinned(self) -> tuple[Operation, Attr]:
        """The problem with every `any` as it was resolved."""
        descs = {name: parameter.desc for name, parameter in self.parameters.items()}
        return self.op.with_tensors(descs), self.attr.with_operands(descs)

    def rivals(
        self, impl: str | Iterable[str] | None = None, skip: str | Iterable[str] | None = None
    ) -> Iterator["PrimitiveDesc"]:
        """Every instance that accepts the problem on this one's layouts, among those that the patterns admit."""
        request = self._request._replace(impl=patterns("impl", impl), skip=patterns("skip", skip))
        for verdict in self._offers_on_own_layouts(request, registry.candidates(self.op.kind, self.op.prop)):
            rival = object.__new__(PrimitiveDesc)
            rival._adopt(self._request, self.engine, verdict, ())
            rival._is_rival = True
            yield rival

    def verdicts(self) -> list[Verdict]:
        """Every candidate's answer, in the order of the list. The status of this one is "chosen"."""
        found = []
        for candidate in registry.candidates(self.op.kind, self.op.prop):
            (verdict,) = offer(candidate, self._request)
            if verdict.name == self.impl_name and (self.tuning or self._is_rival):
                verdict = self._verdict._replace(reason=f"{self.plan.name} {_decision(self.tuning)}".strip())
            if verdict.plan is not None:
                verdict = verdict._replace(status="chosen" if verdict.name == self.impl_name else "also accepts")
            found.append(verdict)
        return found + _broken_plugins(self.op.kind)

    def explain(self) -> str:
        """A table of every candidate: chosen, also accepts, or declined with the reason and the values.

        For a graph: each fused group, its implementation, and why a neighbour stayed out.
        """
        title = f"{self.op.kind} ({self.op.prop}) on {self.target}"
        if self.plan.schedule:
            return f"{_report(title, self._request, [])}\n{self.plan.schedule.explain()}"
        return _report(title, self._request, self.verdicts())

    def for_addresses(self, addresses: Mapping[str, int]) -> "PrimitiveDesc":
        """Dispatches again for misaligned pointers, with every layout pinned and no more scratchpad."""
        op, attr = self.pinned()
        attr = attr.replace(max_scratchpad=self.scratchpad_bytes)
        request = Request(op, attr, self.target, self.parameters, (), self._request.skip, addresses)
        fallback = object.__new__(PrimitiveDesc)
        fallback._choose(request, self.engine)
        return fallback

    def on_target(self, op: Operation, attr: Attr) -> "PrimitiveDesc":
        """Plans another problem for the same target, among the same implementations."""
        return PrimitiveDesc(op, self.target, attr, impl=self._patterns[0], skip=self._patterns[1])

    def on_engine(self, engine: Engine) -> "PrimitiveDesc":
        """The same plan, which was made for a target, on an engine that has that target."""
        other = object.__new__(PrimitiveDesc)
        other._adopt(self._request, engine, self._verdict, self.refusals)
        return other

    def replacement(self) -> "PrimitiveDesc":
        """Dispatches again on the same layouts, once this plan has failed its self-test."""
        return self.for_addresses(self._request.addresses or {})

    def case_line(self) -> str:
        """The problem as one line of a YAML suite, which `prims check` and `prims bench` replay."""
        return _case_line(self._request)

    def __repr__(self) -> str:
        return f"<prims.PrimitiveDesc {self.op.kind} on {self.engine or self.target}: {self.instance_name}>"

    def __reduce__(self) -> tuple:
        return _restore, (
            self.op,
            self.engine or self.target,
            self.attr,
            self._request.impl,
            self._request.skip,
            self.instance_name,
            self._is_rival,
            self.target.costs,
        )

    def _plan(self) -> None:
        request = Request(self.op, self.attr, self.target, signature(self.op, self.attr), *self._patterns)
        self._choose(request, self.engine)

    def _obey(self, table: Mapping[tuning_table.Problem, tuning_table.Entry], engine: Engine) -> None:
        """Takes the problem's own winner. With none, the primitives that it nests take theirs."""
        if self.plan.schedule:
            verdict = self._verdict._replace(plan=self.plan.schedule.replan(engine))
            self._adopt(self._request, engine, verdict, self.refusals)
        elif (entry := table.get(self.pinned())) is not None:
            self.tuning = entry if self._prefer(entry.impl) else None
        else:
            nested = [cast(PrimitiveDesc, step.pd) for step in self.plan.steps if isinstance(step, Nested)]
            winners = [table[key].impl if (key := pd.pinned()) in table else pd.instance_name for pd in nested]
            if self.plan.name == "+".join(pd.instance_name for pd in nested) != "+".join(winners):
                self._prefer(f"{self.impl_name}/{'+'.join(winners)}")

    def _replay(self, entered: frozenset[tuning_table.Outline]) -> bool:
        """Whether a path recorded for its layer gave the program. A problem that may have a winner is planned."""
        is_watched = log.dispatch.isEnabledFor(logging.DEBUG) or not primitive_cache.capacity
        if self.target.engine == "cpu" or is_watched or symbolic.is_tracing():
            return False
        if entered and tuning_table.outline(self.op) in entered:
            return False
        context, traced = (self.target, self._patterns, not entered), functools.partial(self._traced, bool(entered))
        self.layer, replayed = layers.find(self.op, self.attr, context, traced)
        if replayed is None or not entered.isdisjoint(replayed.nested):
            return False
        model, self.scratchpad_bytes, self.parameters, self.__dict__["program"], _ = replayed
        self.model, self.impl_name, self.instance_name = model, model.impl_name, model.instance_name
        return True

    def _traced(self, has_winners: bool, op: Operation, attr: Attr) -> layers.Replayed:
        pd = self.on_target(op, attr)
        if pd.program.has_calls:
            raise symbolic.Untraceable("a Call step may hold on to sizes")
        nested = [
            tuning_table.outline(step.pd.op) for step in pd.plan.steps if has_winners and isinstance(step, Nested)
        ]
        return layers.Replayed(pd, pd.scratchpad_bytes, pd.parameters, pd.program, tuple(nested))

    def _offers_on_own_layouts(self, request: Request, candidates: Iterable[registry.Candidate]) -> Iterator[Verdict]:
        (op, attr), descs = self.pinned(), {name: parameter.desc for name, parameter in self.parameters.items()}
        request = request._replace(op=op, attr=attr, parameters=self.parameters)
        for candidate in candidates:
            for verdict in offer(candidate, request, every_instance=True):
                if verdict.plan is not None:
                    yield verdict._replace(plan=verdict.plan._replace(descs=descs))

    def _prefer(self, name: str) -> bool:
        """Changes to that instance and keeps the layouts, if it exists, accepts them and is not excluded."""
        if name == self.instance_name:
            return True
        named = [c for c in registry.candidates(self.op.kind, self.op.prop) if c.name == name.partition("/")[0]]
        for verdict in self._offers_on_own_layouts(self._request, named):
            if verdict.plan is not None and verdict.plan.name == name.partition("/")[2]:
                self._adopt(self._request, self.engine, verdict, ())
                self._is_rival = True
                return True
        return False

    def _choose(self, request: Request, engine: Engine | None, passed: Sequence[Verdict] = ()) -> None:
        refusals = list(passed)
        for candidate in registry.candidates(request.op.kind, request.op.prop):
            if passed and any(verdict.name == candidate.name for verdict in passed):
                continue
            (verdict,) = offer(candidate, request)
            if log.dispatch.isEnabledFor(logging.DEBUG):
                answer = f"{verdict.status} ({verdict.reason})" if verdict.reason else verdict.status
                log.dispatch.debug("%s %s %s" + log.CASE, request.target, verdict.name, answer, _case_line(request))
            if verdict.plan is not None:
                return self._adopt(request, engine, verdict, refusals)
            refusals.append(verdict)
        title = f"no implementation accepts this {request.op.kind} ({request.op.prop}) on {request.target}"
        if not passed and request.addresses is None and (least := _least_scratchpad(request)) is not None:
            title += f" within max_scratchpad={request.attr.max_scratchpad}: raise that to {least} bytes or more"
        raise Unimplemented(_report(title, request, refusals + _broken_plugins(request.op.kind)))

    def _adopt(self, request: Request, engine: Engine | None, verdict: Verdict, refusals: Sequence[Verdict]) -> None:
        assert verdict.plan is not None
        self._request, self._verdict, self.engine, self.refusals = request, verdict, engine, tuple(refusals)
        self.op, self.attr, self.target = request[:3]
        self.impl_name, self.plan = verdict.name, verdict.plan
        self.parameters = {
            name: parameter._replace(desc=self.plan.descs[name]) if parameter.desc.is_any else parameter
            for name, parameter in request.parameters.items()
        }
        if not any(parameter.is_output and parameter.desc.size for parameter in self.parameters.values()):
            self.plan = self.plan._replace(steps=(), scratchpad_bytes=0)
        self.instance_name, self.scratchpad_bytes = verdict.instance_name, self.plan.total_scratchpad_bytes


def _restore(
    op: Operation,
    engine: Engine | Target,
    attr: Attr,
    impl: Sequence[str],
    skip: Sequence[str],
    chosen: str,
    is_rival: bool,
    costs: frozenset[Fitted],
) -> PrimitiveDesc:
    """Unpickles onto the same implementation, so that the layouts stay those that the data was packed for."""

    def described(**patterns: Any) -> PrimitiveDesc:
        if costs and isinstance(engine, Engine) and op.kind != "graph":
            return PrimitiveDesc(op, dataclasses.replace(engine.target, costs=costs), attr, **patterns).on_engine(
                engine
            )
        return PrimitiveDesc(op, engine, attr, tuned=op.kind == "graph", **patterns)

    first = described(impl=impl, skip=skip)
    if is_rival:
        first._prefer(chosen)
        return first
    pd: PrimitiveDesc | None = first
    while pd is not None and pd.instance_name != chosen:
        pd = pd.next_impl()
    return pd or described(impl=chosen)


def _least_scratchpad(request: Request) -> int | None:
    """What the most frugal plan needs, if the limit on that is all that keeps the problem from running."""
    if (limit := request.attr.max_scratchpad) is None:
        return None
    unlimited = request._replace(attr=request.attr.replace(max_scratchpad=None))
    candidates = registry.candidates(request.op.kind, request.op.prop)
    plans = [verdict.plan for candidate in candidates for verdict in offer(candidate, unlimited, every_instance=True)]
    needs = [plan.total_scratchpad_bytes for plan in plans if plan is not None]
    return min([need for need in needs if need > limit], default=None)


def _decision(entry: tuning_table.Entry | None) -> str:
    return f"by the tuning table: {entry.us:g} us, and the default took {entry.default_us:g}" if entry else ""


def _case_line(request: Request) -> str:
    from prims.kinds.cases import case_line

    return case_line(request.op, request.attr)


def _broken_plugins(kind: str) -> list[Verdict]:
    broken = [plugin for plugin in registry.entry_points(kind) if plugin.error]
    return [Verdict(plugin.name, "failed", f"plugin did not load: {plugin.error}") for plugin in broken]


def _report(title: str, request: Request, verdicts: Sequence[Verdict]) -> str:
    tensors = "  ".join(f"{name} {parameter.desc}" for name, parameter in request.parameters.items())
    width = max([len(verdict.name) for verdict in verdicts], default=0)
    rows = [f"  {v.name:<{width}}  {v.status:<12}  {v.reason}".rstrip() for v in verdicts]
    return "\n".join([title, f"  {tensors}", *rows])
