"""`Invocation`: one way of calling a primitive, checked once and then run many times.

An execution pays only for what is new. Arrays of a known shape, type and layout skip the checks; arrays at known
addresses also skip the overlap test and the patching of parameters.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from prims import log
from prims.dispatch.execution.arguments import as_argument
from prims.dispatch.execution.checks import check_number, same_layout
from prims.dispatch.execution.convention import Convention, Guard
from prims.dispatch.execution.executable import Executable, Work
from prims.dispatch.plan import SCRATCH_ALIGNMENT
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import SCRATCHPAD
from prims.errors import InvalidArguments
from prims.memory import HOST, Memory, MemoryDesc, dtypes, host
from prims.memory.libraries import Allocator
from prims.runtime.backend import Region

T = TypeVar("T")

_KEPT = 64
_LOW_ADDRESS = 2**40  # a tensor without storage gives its offset as its address, and a GPU's memory lies above this

Binding = tuple[list[Work], Sequence[Region]]
Replay = tuple[dict[tuple, Binding], list[str], Callable[[int], int], Guard | None]
"""The bindings by their addresses, the names of the outputs, how to find the current stream, and the guard."""


class Invocation:
    """A primitive with the names, kinds and layouts of its arguments fixed. It holds no reference to any array."""

    def __init__(
        self,
        pd: PrimitiveDesc,
        device: int,
        executable_for: Callable[[Mapping[str, int]], Executable],
        convention: Convention,
    ) -> None:
        """`executable_for` takes the arguments' addresses."""
        self._pd, self._device, self._executable_for, self._convention = pd, device, executable_for, convention
        self._current_stream, self._bindings = convention.current_stream, dict[tuple, Binding]()
        self._views: dict[str, Memory] = {}
        self.scratch_bytes = pd.scratchpad_bytes if convention.allocates_scratchpad else 0
        self._allocators = [self._allocator(pd.parameters[name].desc) for name in convention.allocated]
        if self.scratch_bytes:
            self._allocators.append(convention.library.scratch_allocator(self.scratch_bytes, device))

    def run(self, values: Sequence[Any], addresses: tuple, stream: int | None) -> dict[str, Any]:
        """Executes on `values`, whose tokens are those of the arguments that this was made from."""
        convention = self._convention
        current = self._current_stream(self._device) if stream is None or self._device != HOST else stream
        if convention.crosses_streams or (stream is not None and stream != current):
            from prims.dispatch.execution import streams

            with streams.ordered(convention.libraries, values, self._device, stream) as stream:
                extended = self._allocate_and_enqueue(values, addresses, stream)
        elif self._allocators:
            extended = self._allocate_and_enqueue(values, addresses, current)
        else:
            self.enqueue(extended := values, addresses, current)
        results = {}
        for name, index in convention.outputs:
            results[name] = extended[index]
        if convention.guard:
            convention.guard(values, results)
        return results

    def enqueue(self, values: Sequence[Any], addresses: tuple, stream: int | None = None) -> None:
        """The launches alone. Both sequences end in the outputs that were left out, and then any scratchpad."""
        if stream is None:
            stream = self._current_stream(self._device)
        work, regions = self._bindings.get(addresses) or self._bind(values, addresses, stream)
        began = time.perf_counter() if log.execute.isEnabledFor(logging.DEBUG) else 0
        for step, payload in work:
            step(payload, stream, regions)
        if began:
            pd, elapsed = self._pd, (time.perf_counter() - began) * 1e6
            log.execute.debug("%s %s host %.1f us" + log.CASE, pd.target, pd.instance_name, elapsed, pd.case_line())

    def replay(self, addresses: tuple, stream: int | None) -> Replay | None:
        """All that `run` needs, if it has seen these addresses, has nothing to allocate and stays on one stream."""
        is_current = stream is None or stream == self._current_stream(self._device)
        if addresses not in self._bindings or self._convention.crosses_streams or not is_current:
            return None
        return self._bindings, [*dict(self._convention.outputs)], self._current_stream, self._convention.guard

    def _allocator(self, desc: MemoryDesc) -> Allocator:
        library, device = self._convention.library, self._device
        if desc.is_dense and library.can_express(desc):
            return library.allocator(desc.dims, desc.strides, desc.dtype, device)
        return lambda stream: Memory.allocate(desc, library, device, stream).to_array()

    def _allocate_and_enqueue(self, values: Sequence[Any], addresses: tuple, stream: int) -> Sequence[Any]:
        """The scratchpad comes first. A result would take a part of its last block, and so move it at each call."""
        arrays, address_of = [allocate(stream) for allocate in self._allocators[::-1]], self._convention.library.address
        arrays.reverse()
        addresses += tuple([array.address if type(array) is Memory else address_of(array) for array in arrays])
        self.enqueue(values := [*values, *arrays], addresses, stream)
        return values

    def _bind(self, values: Sequence[Any], key: tuple, stream: int) -> Binding:
        convention, reach = self._convention, self._pd.program.reach
        addresses = {name: key[index] for name, index in convention.index.items()}
        for name in convention.arrays:
            if addresses[name] < _LOW_ADDRESS and not as_argument(name, values[convention.index[name]]).address:
                raise InvalidArguments(f"{name} has no memory: its address is null")
        for a, b in convention.conflicts(addresses, reach):
            if reach[a][0] - reach[b][1] < addresses[b] - addresses[a] < reach[a][1] - reach[b][0]:
                self._check_overlap(a, b, addresses)
        if SCRATCHPAD in reach and addresses[SCRATCHPAD] % SCRATCH_ALIGNMENT:
            raise InvalidArguments(f"scratchpad must be aligned to {SCRATCH_ALIGNMENT} bytes: pass a whole allocation")

        numbers, memories, stored = {}, {}, {}
        for name in convention.numbers:
            parameter = self._pd.parameters[name]
            value = values[convention.index[name]] if name in convention.index else parameter.default
            stored[name] = check_number(name, value, parameter)
            numbers[name], addresses[name] = float(stored[name].item()), 0
        executable = self._executable_for(addresses)
        for name in convention.numbers:
            if not executable.program.takes_number(name):
                memories[name] = Memory.constant(stored[name], convention.library, self._device, stream)
                addresses[name] = memories[name].address
        regions = self._regions([*convention.arrays, *memories], addresses) if self._device == HOST else ()

        arrays = convention.index.items() if executable.program.has_calls else ()
        views = {name: self._borrowed(name, values[i], key[i]) for name, i in arrays if name not in numbers}
        work = executable.bind(addresses, numbers, memories | views)
        if memories:  # they must outlive the steps, and the cache must not keep them alive
            return [*work, (_keep_alive, memories)], regions
        return remember(self._bindings, key, (work, regions))

    def _borrowed(self, name: str, value: Any, address: int) -> Memory:
        """Only its address can differ from the first call's."""
        first = self._views.get(name) or self._views.setdefault(name, Memory.of(value).borrowed())
        return first.reinterpret(first.desc, address - first.address)

    def _check_overlap(self, output: str, other: str, addresses: Mapping[str, int]) -> None:
        parameters, scratchpad = self._pd.parameters, MemoryDesc((self._pd.scratchpad_bytes,), dtypes.u8)
        a, b = (scratchpad if name == SCRATCHPAD else parameters[name].desc for name in (output, other))
        may_alias = other in parameters and parameters[other].may_alias == output
        if may_alias and addresses[output] == addresses[other] and same_layout(a, b):
            return
        if host.shares_bytes(a, addresses[output], b, addresses[other]):
            allowed = ", or exactly the same array" if may_alias else ""
            raise InvalidArguments(f"{output} overlaps {other} in memory: pass a separate array{allowed}")

    def _regions(self, names: Sequence[str], addresses: Mapping[str, int]) -> list[Region]:
        reach, written = self._pd.program.reach, self._convention.written
        return [Region(n, addresses[n] + reach[n][0], addresses[n] + reach[n][1], n in written) for n in names]


def remember(memo: dict[Any, T], key: tuple, value: T) -> T:
    """Adds to a small memo, which starts afresh when it is full. Safe from any thread without a lock."""
    if len(memo) >= _KEPT:
        memo.clear()
    memo[key] = value
    return value


def _keep_alive(memories: object, stream: int, regions: object) -> None:
    """The last step of a binding that owns memory."""
