"""`Invocation`: one way of calling a primitive, checked once and then run many times.

An execution pays only for what is new. Arrays of a known shape, type and layout skip the checks; arrays at known
addresses also skip the overlap test and the patching of parameters.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from prims import log
from prims.dispatch.arguments import as_argument, check_array, check_number, is_number, same_layout
from prims.dispatch.plan import SCRATCH_ALIGNMENT
from prims.dispatch.program import SCRATCHPAD, Work
from prims.errors import InvalidArguments, unknown
from prims.memory import HOST, Memory, MemoryDesc, dtypes, host
from prims.memory.libraries import default_library, device_name
from prims.runtime.backend import Region

if TYPE_CHECKING:
    from prims.dispatch.primitive import Programs

T = TypeVar("T")

_KEPT = 64

Binding = tuple[list[Work], Sequence[Region]]
Replay = tuple[list[Work], Sequence[Region], list[str], Callable[[int], int]]
"""A binding, the names of the outputs, and how to find the current stream."""


class Invocation:
    """A primitive with the names, kinds and layouts of its arguments fixed. It holds no reference to any array."""

    def __init__(self, programs: "Programs", arguments: Mapping[str, Any]) -> None:
        pd, scratchpad_bytes = programs.pd, programs.pd.scratchpad_bytes
        self._programs, self._parameters, self._device = programs, pd.parameters, programs.engine.device
        given = {name: value for name, value in arguments.items() if value is not None}
        memories = self._check(given)
        self._library = next(memories[name] for name in pd.parameters if name in memories).library
        self._current_stream = self._library.stream_finder(self._device)
        self.scratch_bytes = 0 if SCRATCHPAD in given else scratchpad_bytes

        # What the caller left out is allocated, and follows the caller's values in every sequence below.
        self._index = {name: index for index, name in enumerate(arguments) if name in given}
        self._allocated: list[tuple[MemoryDesc, bool]] = []
        self._numbers: list[str] = []
        self._outputs: list[tuple[str, int]] = []
        self._descs: dict[str, MemoryDesc] = {}
        for name, (desc, is_output, *_) in pd.parameters.items():
            if is_output:
                if name not in given:
                    self._index[name] = len(arguments) + len(self._allocated)
                    self._allocated.append((desc, desc.is_dense and self._library.can_express(desc)))
                self._outputs.append((name, self._index[name]))
            if is_output or name in memories:
                self._descs[name] = desc
            else:
                self._numbers.append(name)
        if self.scratch_bytes:
            self._index[SCRATCHPAD] = len(arguments) + len(self._allocated)
        if scratchpad_bytes:
            self._descs[SCRATCHPAD] = MemoryDesc((scratchpad_bytes,), dtypes.u8)

        self._reach = {name: desc.byte_reach for name, desc in self._descs.items() if 0 not in desc.dims}
        self._written = [name for name in self._reach if name == SCRATCHPAD or pd.parameters[name].is_output]
        self._conflicts = [  # pairs that must not overlap, and the range of address differences at which they would
            (a, b, self._reach[a][0] - self._reach[b][1], self._reach[a][1] - self._reach[b][0])
            for position, a in enumerate(self._written)
            for b in self._reach
            if b not in self._written[: position + 1] and a in given and b in given
        ]
        self._bindings: dict[tuple, Binding] = {}

    def run(self, values: Sequence[Any], addresses: tuple, stream: int | None) -> dict[str, Any]:
        """Executes on `values`, whose tokens are those of the arguments that this was made from."""
        if stream is None:
            stream = self._current_stream(self._device)
        if self._allocated or self.scratch_bytes:
            values, addresses = self._allocate(values, addresses, stream)
        self.enqueue(values, addresses, stream)
        return {name: values[index] for name, index in self._outputs}

    def enqueue(self, values: Sequence[Any], addresses: tuple, stream: int | None = None) -> None:
        """`run`, once the outputs that were left out and then any scratchpad have been added to both sequences."""
        if stream is None:
            stream = self._current_stream(self._device)
        work, regions = self._bindings.get(addresses) or self._bind(values, addresses, stream)
        began = time.perf_counter() if log.execute.isEnabledFor(logging.DEBUG) else 0
        for step, payload in work:
            step(payload, stream, regions)
        if began:
            pd, elapsed = self._programs.pd, (time.perf_counter() - began) * 1e6
            log.execute.debug("%s %s host %.1f us" + log.CASE, pd.target, pd.instance_name, elapsed, pd.case_line())

    def replay(self, addresses: tuple) -> Replay | None:
        """All that `run` would do for these addresses, if it has seen them and has nothing to allocate."""
        if (binding := self._bindings.get(addresses)) is None:
            return None
        return *binding, [name for name, _ in self._outputs], self._current_stream

    def _check(self, given: Mapping[str, Any]) -> dict[str, Memory]:
        memories = {}
        for name, value in given.items():
            if name != SCRATCHPAD and name not in self._parameters:
                op = self._programs.pd.op
                if any(row.name == name for row in op.ARGUMENTS[op.prop] if row.optional):
                    if is_number(value):
                        raise InvalidArguments(f"{name} must be an array, not the number {value}")
                    raise InvalidArguments(f"{name} is given, but this {op.kind} was described without it")
                raise unknown("argument", name, self._parameters)
            if name == SCRATCHPAD:
                memories[name] = self._check_scratchpad(as_argument(name, value))
            elif is_number(value):
                check_number(name, value, self._parameters[name])
            else:
                memories[name] = as_argument(name, value, likely=self._parameters[name].desc)
                check_array(name, memories[name], self._parameters[name], self._programs.engine)
        for name, parameter in self._parameters.items():
            if name not in given and parameter.default is None and (parameter.accumulates or not parameter.is_output):
                why = "its old value is read (beta, or a Sum post-op), so pass" if parameter.accumulates else "pass"
                raise InvalidArguments(f"{name} is missing: {why} an array of {parameter.desc}")
        return memories

    def _check_scratchpad(self, memory: Memory) -> Memory:
        needed, size = self._programs.pd.scratchpad_bytes, memory.desc.byte_reach[1]
        if memory.device != self._device or not memory.writable or not memory.desc.is_dense or size < needed:
            raise InvalidArguments(
                f"scratchpad must be a dense, writable array of {needed} bytes or more on {device_name(self._device)}, "
                f"but is {memory.desc} ({size} bytes) on {device_name(memory.device)}"
            )
        return memory

    def _allocate(self, values: Sequence[Any], addresses: tuple, stream: int) -> tuple[Sequence[Any], tuple]:
        library, device, made = self._library, self._device, []
        for desc, is_array in self._allocated:
            if is_array:
                made.append(library.empty(desc.dims, desc.strides, desc.dtype, device, stream))
            else:
                made.append(Memory.allocate(desc, library, device, stream).to_array())
        if self.scratch_bytes:
            made.append(library.scratch(self.scratch_bytes, device, stream))
        new = [array.address if isinstance(array, Memory) else library.probe(array)[0] for array in made]
        return (*values, *made), (*addresses, *new)

    def _bind(self, values: Sequence[Any], key: tuple, stream: int) -> Binding:
        addresses = {name: key[index] for name, index in self._index.items()}
        if 0 in addresses.values() and (absent := [name for name in self._reach if not addresses[name]]):
            raise InvalidArguments(f"{absent[0]} has no memory: its address is null")
        for a, b, low, high in self._conflicts:
            if low < addresses[b] - addresses[a] < high:
                self._check_overlap(a, b, addresses)
        if SCRATCHPAD in self._reach and addresses[SCRATCHPAD] % SCRATCH_ALIGNMENT:
            raise InvalidArguments(f"scratchpad must be aligned to {SCRATCH_ALIGNMENT} bytes: pass a whole allocation")

        numbers, copies, stored = {}, {}, {}
        for name in self._numbers:
            value = values[self._index[name]] if name in self._index else self._parameters[name].default
            stored[name] = check_number(name, value, self._parameters[name])
            numbers[name], addresses[name] = float(stored[name].item()), 0
        program = self._programs.for_addresses(addresses)
        for name in self._numbers:
            if not program.takes_number(name):
                copies[name] = Memory.allocate(self._parameters[name].desc, default_library(HOST), HOST)
                copies[name].assign(stored[name])
                copies[name] = copies[name].to(self._device, stream)
                addresses[name] = copies[name].address

        memories = copies
        if program.has_calls:
            memories = copies | {name: Memory.of(values[self._index[name]]) for name in self._descs}
        work = [step.bind(addresses, numbers, memories) for step in program.steps]
        binding = work, self._regions(addresses, copies) if self._device == HOST else ()
        if memories:  # they must outlive the steps, and the cache must not keep them alive
            work.append((_keep_alive, memories))
        else:
            remember(self._bindings, key, binding)
        return binding

    def _check_overlap(self, output: str, other: str, addresses: Mapping[str, int]) -> None:
        a, b = self._descs[output], self._descs[other]
        may_alias = other in self._parameters and self._parameters[other].may_alias == output
        if may_alias and addresses[output] == addresses[other] and same_layout(a, b):
            return
        if host.shares_bytes(a, addresses[output], b, addresses[other]):
            allowed = ", or exactly the same array" if may_alias else ""
            raise InvalidArguments(f"{output} overlaps {other} in memory: pass a separate array{allowed}")

    def _regions(self, addresses: Mapping[str, int], copies: Mapping[str, Memory]) -> list[Region]:
        reach = self._reach | {name: copy.desc.byte_reach for name, copy in copies.items()}
        return [
            Region(name, addresses[name] + low, addresses[name] + high, name in self._written)
            for name, (low, high) in reach.items()
        ]


def remember(memo: dict[Any, T], key: tuple, value: T) -> T:
    """Adds to a small memo, which starts afresh when it is full. Safe from any thread without a lock."""
    if len(memo) >= _KEPT:
        memo.clear()
    memo[key] = value
    return value


def _keep_alive(memories: object, stream: int, regions: object) -> None:
    """The last step of a binding that owns memory."""
