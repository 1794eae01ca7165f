"""A graph's plan: fuse its nodes, lower them to nested primitives, and lay out one arena for all that they share."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import prims
from prims.graph import Flat, Origin, Rewriter, Schedule, Step, Stored, Value, fusions, replayed

from ..common.instanced import Instanced
from .arena import Use, plan_arena
from .buffers import Buffer
from .dispatcher import Dispatcher, Problem
from .merging import merged
from .scheduler import Scheduler

_SCRATCHPAD = "scratchpad"
_SKIPS = {"no_hopper": ("hopper:*",), "no_mma": ("hopper:*", "mma:*")}  # so that `skip=` of a family leaves a plan


class GraphPlanner(Instanced):
    name = "nested:graph"
    kind = "graph"
    engines = ("gpu", "emulator", "cpu")
    attrs = ("deterministic",)
    catch_all = True

    def instances(self, op: prims.Graph, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        yield (plan := _plan(op, attr, target, "fused", (), target))
        for name, skip in _SKIPS.items():
            if any(pd.impl_name.startswith(skip[-1][:-1]) for pd in plan.nested()):
                yield (plan := _plan(op, attr, target, name, skip, target))
        yield _plan(op, attr, target, "unfused", (), target)


class _Step(NamedTuple):
    problem: Problem
    places: Mapping[str, tuple[int, int]]  # the number of each argument's buffer, and its offset in that
    origins: Sequence[Origin]
    note: str
    reasons: Mapping[str, str]


class _Decisions(NamedTuple):
    """What fusion, layouts and bufferization have decided, as plain data that a new size can replay."""

    steps: list[_Step]
    buffers: list[str | int]  # a name, or the bytes of a piece of the arena
    folded: Flat
    constants: dict[str, tuple[int, prims.MemoryDesc]]  # each with the number of its value in `folded`
    descs: dict[str, prims.MemoryDesc]


def _plan(
    op: prims.Graph,
    attr: prims.Attr,
    target: prims.Target,
    name: str,
    skip: Sequence[str],
    where: prims.Engine | prims.Target,
    may_replay: bool = True,
) -> prims.Plan:
    dispatcher = Dispatcher(where, skip)
    decide = functools.partial(_decide, attr, target, name != "unfused", dispatcher)
    may_replay &= name != "unfused" and not any(fusion.is_plugin for fusion in fusions())
    found = replayed(op, (attr, where, skip), dispatcher, decide) if may_replay else None
    decisions = found or decide(op)

    pds = [dispatcher.primitive_desc(step.problem) for step in decisions.steps]
    buffers, located, uses = [*decisions.buffers], [dict(step.places) for step in decisions.steps], []
    for pd, places in zip(pds, located, strict=True):
        if pd.scratchpad_bytes:
            places[_SCRATCHPAD] = len(buffers), 0
            buffers.append(pd.scratchpad_bytes)
        uses.append(use := Use([], []))
        for role, (number, _) in places.items():
            (use.writes if role == _SCRATCHPAD or pd.parameters[role].is_output else use.reads).append(number)
    arena = plan_arena([None if isinstance(buffer, str) else buffer for buffer in buffers], uses)
    owners = [buffer if isinstance(buffer, str) else number for number, buffer in enumerate(buffers)]

    def address(owner: str | int, offset: int) -> prims.Arg | prims.Scratch:
        return (
            prims.Arg(owner, offset=offset) if isinstance(owner, str) else prims.Scratch(arena.offsets[owner] + offset)
        )

    steps = []
    for step, pd, places in zip(decisions.steps, pds, located, strict=True):
        nested = prims.Nested(pd, {role: address(owners[number], offset) for role, (number, offset) in places.items()})
        steps.append(Step(nested, {role: owners[number] for role, (number, _) in places.items()}, *step[2:]))
    folded, values = decisions.folded.rebuilt()
    stored = {each: Stored(values[number], desc) for each, (number, desc) in decisions.constants.items()}
    replan = functools.partial(_plan, op, attr, target, name, skip)
    reword = functools.partial(replan, where, may_replay=False) if found else None
    schedule = Schedule(steps, stored, folded, arena.nbytes, arena.peak, replan, reword)
    return prims.Plan([step.nested for step in steps], decisions.descs, arena.nbytes, name, schedule)


def _decide(attr: prims.Attr, target: prims.Target, fuses: bool, dispatcher: Dispatcher, op: prims.Graph) -> _Decisions:
    graph = Rewriter(op.nodes, op.outputs, target, attr)
    for fusion in fusions() if fuses else ():
        fusion.run(graph)
    (scheduler := Scheduler(op, graph, dispatcher)).run()

    steps, buffers, values = [], dict[Buffer, int](), dict[Value, int]()
    for problem, places, nodes, note in merged(scheduler.steps, graph, dispatcher):
        located = {role: (buffers.setdefault(each.buffer, len(buffers)), each.offset) for role, each in places.items()}
        reasons = graph.reasons.get(nodes[-1].result, {}) if nodes else {}
        steps.append(
            _Step(problem, located, tuple([origin for node in nodes for origin in node.origins]), note, reasons)
        )
    folded = Flat.of([node for node in graph.nodes() if graph.is_constant(node.result)], values)
    stored = {str(place.buffer.name): (values[value], desc) for (value, desc), place in scheduler.constants.items()}
    descs = {name: place.layout for name, place in scheduler.arguments.items()}
    return _Decisions(steps, [buffer.name or buffer.desc.nbytes for buffer in buffers], folded, stored, descs)
