"""Several operations as one, for a kernel that does them together. A graph's planner makes it; users do not."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from prims.errors import InvalidArguments
from prims.kinds.attr import NO_ATTR, Attr
from prims.kinds.frozen import Frozen, FrozenMap
from prims.kinds.operation import Argument, Operation, forward_table
from prims.kinds.signature import Parameter, signature
from prims.memory import DType, MemoryDesc, dtypes
from prims.memory.derived import derived


class Stage(Frozen):
    """`links` gives the inputs that are outputs of earlier stages, by those names. Such a pair is the same bytes, which
    both sides see as a dense tensor."""

    op: Operation
    attr: Attr
    links: Mapping[str, str]

    def __init__(self, op: Operation, attr: Attr = NO_ATTR, links: Mapping[str, str] | None = None) -> None:
        self._set(op=op.for_attr(attr), attr=attr, links=FrozenMap(links or {}))

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return signature(self.op, self.attr)


class Composite(Operation):
    """Stages that run in order. The argument `src` of stage 1 is `src_1`, unless it is a link.

    The outputs in `hidden` are no arguments, since only later stages need them. An output may be an input of its own
    stage, where that stage allows it. No other two arguments overlap, if either is written.
    """

    kind = "composite"
    ARGUMENTS = forward_table()

    stages: tuple[Stage, ...]
    hidden: tuple[str, ...]

    def __init__(self, stages: Iterable[Stage], hidden: Iterable[str] = (), *, prop: str = "forward_inference") -> None:
        self._set(prop=self._prop(prop), stages=tuple(stages), hidden=tuple(hidden))
        written: dict[str, MemoryDesc] = {}
        for stage, names in zip(self.stages, self.names, strict=True):
            for role, name in stage.links.items():
                if (
                    name not in written
                    or role not in names
                    or not are_same_bytes(written[name], stage.parameters[role].desc)
                ):
                    raise InvalidArguments(f"{role} of a {stage.op.kind} cannot be the earlier output {name!r}")
            if open_layouts := [role for role, each in stage.parameters.items() if each.desc.is_any]:
                raise InvalidArguments(f"{open_layouts[0]} of a {stage.op.kind} needs a layout")
            written |= {names[role]: each.desc for role, each in stage.parameters.items() if each.is_output}
        if not written.keys() > set(self.hidden):
            raise InvalidArguments(f"hidden is {self.hidden}, but must be only some of the outputs {list(written)}")

    @derived
    def names(self) -> list[dict[str, str]]:
        """For each stage, what its arguments are called here."""
        return [
            {role: stage.links.get(role) or f"{role}_{index}" for role in stage.parameters}
            for index, stage in enumerate(self.stages)
        ]

    @derived
    def everything(self) -> dict[str, Parameter]:
        """The arguments and the hidden outputs, each as its own stage has it."""
        return {
            names[role]: parameter
            for stage, names in zip(self.stages, self.names, strict=True)
            for role, parameter in stage.parameters.items()
            if role not in stage.links
        }

    def table(self) -> Sequence[Argument]:
        return [
            Argument(name, each.is_output, quantizable=False, accumulates=each.accumulates)
            for name, each in self.everything.items()
            if name not in self.hidden
        ]

    def tensors(self) -> dict[str, MemoryDesc]:
        return {name: each.desc for name, each in self.everything.items() if name not in self.hidden}

    def with_tensors(self, descs: Mapping[str, MemoryDesc]) -> Self:
        stages = []
        for stage, names in zip(self.stages, self.names, strict=True):
            own = {role: descs[name] for role, name in names.items() if name in descs and role not in stage.links}
            attr = stage.attr.with_operands(stage.attr.operands() | own)
            stages.append(Stage(stage.op.with_tensors(own), attr, stage.links))
        return self.replace(stages=stages)

    def for_attr(self, attr: Attr) -> Self:
        if unmet := [demand for demand in attr.demands if demand != "deterministic"]:
            raise InvalidArguments(f"a composite takes no {' or '.join(unmet)}: give them to its stages")
        return self

    def _demands(self) -> list[str]:
        return sorted({demand for stage in self.stages for demand in stage.op.demands})

    def real_dtype(self) -> DType:
        return dtypes.promote(*[stage.op.real_dtype() for stage in self.stages])

    def operation_count(self) -> int:
        return sum(stage.op.operation_count() for stage in self.stages)


def are_same_bytes(a: MemoryDesc, b: MemoryDesc) -> bool:
    """Whether two tensors at one address may be linked."""
    return all(each.is_plain and each.is_dense for each in (a, b)) and (a.dtype, a.size) == (b.dtype, b.size)
