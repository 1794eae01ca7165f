"""`Foreign`: a node that another library computes. A front end makes one for an operation that we lack."""

from collections.abc import Mapping, Sequence
from typing import Self

from prims.dispatch.plan import Call
from prims.kinds.operation import Argument, Operation
from prims.memory import MemoryDesc


class Foreign(Operation):
    """`call` reads src0, src1... and writes dst0, dst1..., in any plain layouts. Nothing is fused into it.

    Equal calls must compute the same, since a graph runs only one of them on the same sources.
    """

    kind = "foreign"
    ARGUMENTS = {"forward_inference": ()}  # noqa: RUF012 (the base class declares it a ClassVar)

    name: str
    call: Call
    descs: tuple[tuple[str, MemoryDesc], ...]

    def __init__(
        self, name: str, call: Call, descs: Sequence[tuple[str, MemoryDesc]], prop: str = "forward_inference"
    ) -> None:
        self._set(name=name, call=call, descs=tuple(descs), prop=self._prop(prop))

    def table(self) -> Sequence[Argument]:
        return [Argument(name, name.startswith("dst"), quantizable=False) for name, _ in self.descs]

    def tensors(self) -> dict[str, MemoryDesc]:
        return dict(self.descs)

    def with_tensors(self, descs: Mapping[str, MemoryDesc]) -> Self:
        return self.replace(descs=[(name, descs.get(name, desc)) for name, desc in self.descs])
