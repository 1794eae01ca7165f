"""`Plan`: what an implementation answers with. A plan is data; it holds no pointer and compiles nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy

from prims import symbolic
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.kinds.signature import Parameter
from prims.memory import Memory, MemoryDesc
from prims.runtime.tensor_map import ADDRESS_ALIGNMENT, MapLayout

SCRATCH_ALIGNMENT = 64
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Arg(NamedTuple):
    """The address of an argument's element at index 0, plus `offset` bytes.

    The plan is used only if that argument's own address is a multiple of `align`, and of its element size.
    """

    name: str
    align: int = 1
    offset: int = 0


class Scratch(NamedTuple):
    """The address `offset` bytes into the scratchpad, whose start is aligned to 64 bytes."""

    offset: int = 0


class Number(NamedTuple):
    """A scale or zero point that the caller passed as a Python number, as an f64. Its `Arg` is then null.

    If a plan has the `Arg` alone, the number is copied to the device instead.
    """

    name: str


class TensorMap(NamedTuple):
    """A CUDA tensor map over an argument or the scratchpad, passed by value."""

    base: Arg | Scratch
    layout: MapLayout


class Struct(NamedTuple):
    """A C struct of these members, passed by value. A NumPy array stands for a C array."""

    members: Sequence["Value"]


class Words(NamedTuple):
    """What `words` gives in place of an array while some of the values are symbolic."""

    values: tuple[float, ...]
    dtype: numpy.dtype

    @property
    def nbytes(self) -> int:
        return len(self.values) * self.dtype.itemsize


def words(values: Sequence[float], dtype: Any) -> Any:
    """Consecutive members of a struct, of one 32- or 64-bit type. Unlike `numpy.array`, it keeps a size symbolic."""
    if not symbolic.is_tracing() or not any(map(symbolic.is_symbolic, values)):
        return numpy.array(values, dtype)
    if (dtype := numpy.dtype(dtype)).kind != "f":
        least = -(2 ** (8 * dtype.itemsize - 1)) if dtype.kind == "i" else 0
        if not all(least <= value < least + 2 ** (8 * dtype.itemsize) for value in values):
            raise OverflowError(f"a size does not fit {dtype}")
    return Words(tuple(values), dtype)


Value: TypeAlias = Arg | Scratch | Number | TensorMap | Struct | Words | numpy.generic | numpy.ndarray


class Launch(NamedTuple):
    """One kernel launch. `source` may `#include "common/tensor.cuh"` or any other file of `prims.kernels`."""

    source: str
    entry: str
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    args: Sequence[Value]
    shared_bytes: int = 0
    defines: Mapping[str, object] = _NOTHING
    options: Sequence[str] = ()
    cluster: int = 1  # blocks in a cluster, along x; sm_90 and later
    early_start: bool = False  # programmatic dependent launch (PDL): the kernel itself waits for its predecessor
    cooperative: bool = False  # all blocks are resident together, so they may wait for each other; NVIDIA only


class Planned(Protocol):
    """What a plan knows of a `PrimitiveDesc` that it nests."""

    op: Operation
    attr: Attr
    impl_name: str
    instance_name: str
    plan: "Plan"
    parameters: Mapping[str, Parameter]
    scratchpad_bytes: int

    def desc(self, name: str) -> MemoryDesc: ...

    def for_addresses(self, addresses: Mapping[str, int]) -> "Planned": ...


class Nested(NamedTuple):
    """Another primitive. `args` gives each of its arguments a place; its own scratchpad is added for it."""

    pd: Planned
    args: Mapping[str, Arg | Scratch]


class Call(NamedTuple):
    """A Python function, `fn(args, stream)`. It gets each argument as a `Memory`, with any scratchpad as
    `args["scratchpad"]`, and the handle of the stream that its work must go on. The views are made once for each set
    of addresses, and keep no array alive.

    With `bind`, `fn` gets `bind(args)` in place of `args`, also made once, and makes the stream current itself.

    With `pool`, a graph's replay captures that work, so `fn` must not wait for the GPU. `pool()` is called once for
    each CUDA graph. It gives a function for a context, inside which `fn` allocates memory that this graph alone uses.
    Steps with the same `pool` share that memory, and so run in turn.
    """

    fn: Callable[[Any, int], None]
    pool: Callable[[], Callable[[], AbstractContextManager]] | None = None
    bind: Callable[[dict[str, Memory]], Any] | None = None
    aligned: Sequence[Arg] = ()  # the arguments whose alignment matters to it


class Repeat(NamedTuple):
    """Runs its steps `times` times. Each `Launch` among them gets one more argument, an i64 that counts from 0."""

    times: int
    steps: Sequence[Launch | Nested | Call]


Step: TypeAlias = Launch | Nested | Call | Repeat


class Schedule(Protocol):
    """The rest of a graph's plan. Its steps are all nested, each with a place for its scratchpad in its `args`."""

    def replan(self, engine: Any, /) -> "Plan":
        """The same plan, with the engine's tuning table applied to its steps."""

    def load(self, pd: Any, engine: Any) -> Any:
        """What stands in for its `Executable`."""

    def explain(self) -> str: ...


class Plan(NamedTuple):
    """Steps that run in order on one stream. `descs` gives a layout to each argument that was `any`."""

    steps: Sequence[Step]
    descs: Mapping[str, MemoryDesc] = _NOTHING
    scratchpad_bytes: int = 0
    name: str = ""  # which of an implementation's instances this is
    schedule: Schedule | None = None  # a graph's

    @property
    def nested_scratch_offset(self) -> int:
        """Where the scratchpad of a nested primitive starts: after the plan's own."""
        return -(-self.scratchpad_bytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT

    @property
    def total_scratchpad_bytes(self) -> int:
        nested = max([step.pd.scratchpad_bytes for step in self.flat() if isinstance(step, Nested)], default=0)
        return self.nested_scratch_offset + nested if nested and not self.schedule else self.scratchpad_bytes

    def flat(self) -> list[Launch | Nested | Call]:
        """Its steps, with those of each `Repeat` once in its place."""
        return [each for step in self.steps for each in (step.steps if isinstance(step, Repeat) else (step,))]

    def launches(self) -> Iterator[Launch]:
        """Every launch, nested ones included. One that repeats comes once."""
        for step in self.flat():
            if isinstance(step, Launch):
                yield step
            elif isinstance(step, Nested):
                yield from step.pd.plan.launches()

    def nested(self) -> Iterator[Planned]:
        """Every nested primitive, at any depth."""
        for step in self.flat():
            if isinstance(step, Nested):
                yield step.pd
                yield from step.pd.plan.nested()

    def alignments(self) -> dict[str, int]:
        """The alignment in bytes that it needs of each argument that it names."""
        needs: dict[str, int] = {}
        for step in self.flat():
            for name, align in _alignments(step):
                needs[name] = max(align, needs.get(name, 1))
        return needs


def leaves(values: Sequence[Value]) -> list[Value]:
    """`values`, with each struct replaced by its members, in no special order."""
    found = list(values)
    for value in found:  # it grows as we go
        if isinstance(value, Struct):
            found += value.members
    return [value for value in found if not isinstance(value, Struct)]


def _alignments(step: Step) -> Iterator[tuple[str, int]]:
    if isinstance(step, Nested):
        inner = step.pd.plan.alignments()
        for name, place in step.args.items():
            if isinstance(place, Arg):
                yield place.name, max(place.align, inner.get(name, 1))
    elif isinstance(step, Launch | Call):
        for value in leaves(step.args if isinstance(step, Launch) else step.aligned):
            if isinstance(value, Arg):
                yield value.name, value.align
            elif isinstance(value, TensorMap) and isinstance(value.base, Arg):
                yield value.base.name, max(value.base.align, ADDRESS_ALIGNMENT)
