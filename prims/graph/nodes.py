"""The parts of a graph, in static single assignment (SSA) form: a value is written once, and aliases nothing.

An update in place is a node that gives a new value. Sharing memory is left to the planner.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy

from prims.errors import InvalidArguments
from prims.graph.views import View
from prims.kinds.attr import NO_ATTR, Attr
from prims.kinds.operation import Operation
from prims.kinds.signature import signature
from prims.memory import DType, DTypeLike, Memory, MemoryDesc


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor of a graph. Its layout binds only where it is an argument or a result; elsewhere it is a hint."""

    desc: MemoryDesc

    @property
    def dims(self) -> tuple[int, ...]:
        return self.desc.dims

    @property
    def dtype(self) -> DType:
        return self.desc.dtype


@dataclass(frozen=True)
class Literal:
    """dst = these bytes, laid out as `desc`: a number in the source, or a snapshot of an array."""

    kind: ClassVar[str] = "constant"

    desc: MemoryDesc
    digest: bytes = field(repr=False)
    data: numpy.ndarray = field(compare=False, repr=False)  # read-only bytes

    @staticmethod
    def of(memory: Memory) -> "Literal":
        """A snapshot, in the same axis order and blocks."""
        desc = memory.desc.like()
        data = numpy.zeros(desc.nbytes, numpy.uint8)  # a 4-bit tensor may end inside a byte
        Memory(desc, data).assign(memory.to_numpy())
        data.flags.writeable = False
        return Literal(desc, hashlib.sha256(data.data).digest(), data)

    @staticmethod
    def number(value: Any, dtype: DTypeLike, dims: Sequence[int] = ()) -> "Literal":
        return Literal.of(Memory.of(numpy.full(dims, value, MemoryDesc((), dtype).dtype.numpy)))

    @property
    def memory(self) -> Memory:
        return Memory(self.desc, self.data)

    @functools.cached_property
    def largest(self) -> float:
        """The greatest magnitude of a float type's values. Their bits are in the same order, and compare faster."""
        bits = self.data.view(f"u{self.desc.dtype.itemsize}")
        magnitudes = bits & bits.dtype.type(numpy.iinfo(bits.dtype).max >> 1)
        return float(numpy.asarray(magnitudes.max(initial=0)).view(self.desc.dtype.numpy))


@dataclass(frozen=True)
class Update:
    """dst = base, but for the part that `views` pick, one after another, which holds src."""

    kind: ClassVar[str] = "update"

    views: tuple[View, ...]

    def __symbolic__(self) -> tuple[Callable[..., Any], tuple]:
        return Update, (self.views,)


class Origin(NamedTuple):
    """A call in the traced source."""

    number: int  # its place among the calls
    what: str
    where: str  # "file.py:line"


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An operation on values, which are named as its arguments are. A `View` maps src to dst.

    Only the dims and types of the descriptors in `op` and `attr` count: the planner replaces their layouts. An output
    whose old value is read (beta, a Sum post-op) is among the inputs too, under the same name.
    """

    op: Operation | View | Update | Literal
    attr: Attr
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    origins: tuple[Origin, ...] = ()
    impl: tuple[str, ...] = ()  # the call's own `impl=`, which keeps it out of every fusion

    @staticmethod
    def of(op: Operation | View | Update | Literal, attr: Attr = NO_ATTR, /, **values: Value) -> "Node":
        """The node on these arguments. An output that is not among them is a new value."""
        if isinstance(op, Operation):
            op = op.for_attr(attr)
            descs = {name: each.desc for name, each in signature(op, attr).items() if each.is_output}
        elif isinstance(op, View):
            descs = {"dst": op.hint(values["src"].desc)}
        else:
            descs = {"dst": op.desc if isinstance(op, Literal) else values["base"].desc}
        outputs = {name: values.pop(name) if name in values else Value(desc) for name, desc in descs.items()}
        for name, value in outputs.items():
            if (value.dims, value.dtype) != (descs[name].dims, descs[name].dtype):
                raise InvalidArguments(f"{name} of this {op.kind} is {descs[name]}, so it cannot give {value.desc}")
        return Node(op, attr, values, outputs)

    @property
    def result(self) -> Value:
        """The main output."""
        return self.outputs[self.op.result if isinstance(self.op, Operation) else "dst"]

    def reading(self, **inputs: Value) -> "Node":
        """The same node on other inputs, which have the same dims and types."""
        return replace(self, inputs={**self.inputs, **inputs})

    def laid_out(self, descs: Mapping[str, MemoryDesc]) -> "Node":
        """The same operation, with these descriptors for some of its arguments."""
        assert isinstance(self.op, Operation)
        attr = self.attr.with_operands(self.attr.operands() | dict(descs)) if self.attr.post_ops else self.attr
        return replace(self, op=self.op.with_tensors(descs), attr=attr)

    def __str__(self) -> str:
        if not self.origins:
            return self.op.kind
        return f"{self.origins[0].what} ({self.origins[0].where})"
