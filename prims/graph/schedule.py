"""`Schedule`: what a graph's plan knows beyond its steps. That is where they came from, and the constants they read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from prims.dispatch.plan import Arg, Nested, Plan
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import SCRATCHPAD
from prims.errors import InvalidArguments
from prims.graph.nodes import Node, Origin, Value
from prims.memory import MemoryDesc
from prims.runtime.engine import Engine

_NAMED_CALLS = 8  # of a step, in its title


class Access(NamedTuple):
    """The bytes that a step may touch as one of its arguments, counted from the address of `owner`."""

    name: str
    owner: str  # an argument of the graph, a constant, or the scratchpad
    offset: int
    begin: int
    end: int
    is_written: bool


class Step(NamedTuple):
    nested: Nested
    buffers: Mapping[str, str | int]  # that each argument is in: a name, or the number of a piece of the arena
    origins: Sequence[Origin]  # the calls that it stands for
    note: str  # why it is there, if it is a copy that no call asked for
    reasons: Mapping[str, str]  # why a neighbour stayed out, by the fusion's name

    @property
    def pd(self) -> PrimitiveDesc:
        return cast(PrimitiveDesc, self.nested.pd)

    @property
    def title(self) -> str:
        names = [origin.what for origin in self.origins] or ["copy" if self.note else self.pd.op.kind]
        more = f" + {len(names) - _NAMED_CALLS} more" if len(names) > _NAMED_CALLS else ""
        return " + ".join(names[:_NAMED_CALLS]) + more

    def accesses(self) -> Iterator[Access]:
        for name, place in self.nested.args.items():
            parameter = self.pd.parameters.get(name)
            low, high = parameter.desc.byte_reach if parameter else (0, self.pd.scratchpad_bytes)
            owner, offset = place.name if isinstance(place, Arg) else SCRATCHPAD, place.offset
            yield Access(name, owner, offset, offset + low, offset + high, parameter is None or parameter.is_output)


class Stored(NamedTuple):
    """A constant that steps read, in the layout that they read it in."""

    value: Value
    desc: MemoryDesc


@dataclass(frozen=True, eq=False)
class Schedule:
    steps: Sequence[Step]
    constants: Mapping[str, Stored]  # by the names that the steps' `Arg`s have for them
    folded: Sequence[Node]  # the nodes that give the constants
    arena_bytes: int
    peak_bytes: int  # the most intermediates and scratchpads that are live at once
    replan: Callable[[Engine], Plan]  # again, with the engine's tuning table
    reword: Callable[[], Plan] | None = None  # if it was replayed: the same, with its notes and reasons for these sizes

    def load(self, pd: PrimitiveDesc, engine: Engine) -> Any:
        from prims.graph.executable import GraphExecutable

        return GraphExecutable(pd.program, self, engine)

    def explain(self) -> str:
        if self.reword and (worded := self.reword().schedule):
            return worded.explain()
        launches = sum(1 for step in self.steps for _ in step.pd.plan.launches())
        stored = sum(constant.desc.nbytes for constant in self.constants.values())
        lines = [
            f"steps: {len(self.steps)}, launches: {launches}, constants: {stored:,} bytes, "
            f"arena: {self.arena_bytes:,} bytes for a peak of {self.peak_bytes:,}"
        ]
        for number, step in enumerate(self.steps, 1):
            where = step.note or ", ".join(dict.fromkeys(origin.where for origin in step.origins[:_NAMED_CALLS]))
            tuned = ", by the tuning table" if step.pd.tuning else ""
            lines.append(f"{number:4}  {step.title}  ({where})" if where else f"{number:4}  {step.title}")
            lines.append(f"        {step.pd.desc(step.pd.op.result)} by {step.pd.instance_name}{tuned}")
            lines += [f"        not fused by {fusion}: {reason}" for fusion, reason in step.reasons.items()]
        return "\n".join(lines)


def schedule_of(pd: PrimitiveDesc) -> Schedule:
    if not isinstance(pd, PrimitiveDesc) or not isinstance(pd.plan.schedule, Schedule):
        raise InvalidArguments(f"this takes the PrimitiveDesc of a prims.Graph on nested:graph, not {pd!r}")
    return pd.plan.schedule
