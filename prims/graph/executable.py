"""`GraphExecutable`: a schedule with its kernels and constants loaded, and its replay as a CUDA graph."""

import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy

from prims.dispatch import prefetch
from prims.dispatch.execution.executable import Work
from prims.dispatch.execution.invocation import remember
from prims.dispatch.primitive import Executables
from prims.dispatch.program import LoweredCall, LoweredLaunch, Program
from prims.graph.constants import Folding
from prims.graph.schedule import Access, Schedule, Step
from prims.memory import HOST, Memory, MemoryDesc, dtypes
from prims.memory.libraries import Library, default_library
from prims.runtime.backend import Region
from prims.runtime.cuda_graph import Addresses, BoundCall, BoundLaunch, CudaGraph, Hole
from prims.runtime.engine import Engine

_VECTOR_BYTES = 16
_MOST_BRANCHED = 2048  # steps. Finding their dependencies takes quadratic time, so a longer graph stays one chain


class Bound(NamedTuple):
    """A step at known addresses."""

    program: Program  # its own, or the one that misaligned pointers have put it on
    work: list[Work]
    regions: Sequence[Region]


class GraphExecutable:
    """To an `Invocation` it is an `Executable` of one step."""

    def __init__(self, program: Program, schedule: Schedule, engine: Engine) -> None:
        self.program, self._engine = program, engine
        folding, pds = Folding(schedule, engine), {id(step.pd): step.pd for step in schedule.steps}
        if pds:
            prefetch.start([*pds.values(), *folding.steps()], engine)
        loaded = {key: Executables(pd, engine) for key, pd in pds.items()}
        self.constants = folding.run()
        memories = {name: constant.memory for name, constant in self.constants.items()}
        self._steps = [_LoadedStep(step, loaded[id(step.pd)], memories, engine.device) for step in schedule.steps]
        users: dict[str, set[int]] = {}  # of each argument, and of the arena
        masks: dict[str, int] = {}  # the bits of its address that decide which kernels run
        for index, step in enumerate(self._steps):
            for name, owner, _ in step.moving:
                users.setdefault(owner, set()).add(index)
                masks[owner] = masks.get(owner, 0) | step.alignment(name) - 1
        self._owners, self._users, self._masks = [*users], [*users.values()], [*masks.values()]

        launches = sum(len(step.pd.program.steps) for step in schedule.steps)
        is_cuda = engine.kind == "gpu" and engine.target.vendor == "nvidia"
        self._replays = is_cuda and launches > 1 and not program.has_calls
        self._has_run = False
        self._last: tuple[Addresses, list[Library], list[Bound]] | None = None
        self._graphs: dict[tuple, CudaGraph] = {}

    def bind(self, addresses: Mapping[str, int], numbers: object, memories: Mapping[str, Memory]) -> list[Work]:
        """A replay patches its own parameters, so it binds no step."""
        given = tuple(map(addresses.__getitem__, self._owners))
        if not self._replays:
            return [(_launch_each, self._bound(given, memories))]
        is_misaligned = any(map(operator.and_, given, self._masks))
        return [(self._replay, (given, is_misaligned and tuple(map(operator.and_, given, self._masks))))]

    def _bound(self, given: Addresses, memories: Mapping[str, Memory]) -> list[Bound]:
        """New addresses rebind only the steps that use them."""
        addresses = dict(zip(self._owners, given, strict=True))
        libraries = [memory.library for memory in memories.values()]  # a `Call` gets the caller's kind of array
        if (last := self._last) is None or last[1] != libraries:
            steps = [step.bind(addresses, memories) for step in self._steps]
        else:
            steps = last[2].copy()
            for index in set[int]().union(*itertools.compress(self._users, map(operator.ne, given, last[0]))):
                steps[index] = self._steps[index].bind(addresses, memories)
        self._last = given, libraries, steps
        return steps

    def _replay(self, binding: tuple[Addresses, Hashable], stream: int, regions: object) -> None:
        """Launches of one instantiated graph run in turn, so each stream has its own."""
        given, misalignment = binding
        if (graph := self._graphs.get(key := (stream, misalignment))) is None and self._has_run:
            graph = remember(self._graphs, key, self._cuda_graph(given))
        if graph is None or not graph.launch(given, stream):
            self._has_run = True
            _launch_each(self._bound(given, {}), stream, regions)

    def _cuda_graph(self, given: Addresses) -> CudaGraph:
        numbers = {owner: number for number, owner in enumerate(self._owners)}
        contexts = {pool: pool() for pool in set().union(*(step.pools for step in self._steps))}
        groups = [
            [step.call(numbers, contexts)] if step.preferred.program.has_calls else step.launches(bound, numbers)
            for step, bound in zip(self._steps, self._bound(given, {}), strict=True)
        ]
        accesses = [
            [*step.accesses, *(Access("", f"pool {id(contexts[pool])}", 0, 0, 1, True) for pool in step.pools)]
            for step in self._steps
        ]
        return CudaGraph(self._engine.device, groups, given, lambda: dependencies(accesses))


class _LoadedStep:
    def __init__(self, step: Step, executables: Executables, constants: Mapping[str, Memory], device: int) -> None:
        self.accesses, self.preferred = list(step.accesses()), executables.preferred
        self.moving = [access[:3] for access in self.accesses if access.owner not in constants]
        self._executables, self._constants, self._device = executables, constants, device
        self._descs = {name: parameter.desc for name, parameter in step.pd.parameters.items()}
        self._fixed = {a.name: constants[a.owner].address + a.offset for a in self.accesses if a.owner in constants}

    @property
    def pools(self) -> set[Any]:
        calls = [step.call for step in self.preferred.program.steps if isinstance(step, LoweredCall)]
        return {call.pool for call in calls if call.pool}

    def alignment(self, name: str) -> int:
        """Another library picks its kernels by the alignment that vector loads need."""
        program = self.preferred.program
        return max(program.alignments.get(name, 1), _VECTOR_BYTES if program.has_calls else 1)

    def bind(self, given: Mapping[str, int], memories: Mapping[str, Memory]) -> Bound:
        addresses = self._fixed.copy()
        for name, owner, offset in self.moving:
            addresses[name] = given[owner] + offset
        executable = self._executables.for_addresses(addresses)
        work = executable.bind(addresses, {}, self._views(given, memories) if executable.program.has_calls else {})
        return Bound(executable.program, work, self._regions(addresses) if self._device == HOST else ())

    def call(self, numbers: Mapping[str, int], contexts: Mapping[Any, Any]) -> BoundCall:
        owners = {owner: numbers[owner] for _, owner, _ in self.moving}

        def run(addresses: Addresses, stream: int) -> None:
            _launch_each([self.bind({owner: addresses[number] for owner, number in owners.items()}, {})], stream, ())

        return BoundCall(run, [contexts[pool] for pool in self.pools], [*owners.values()])

    def launches(self, bound: Bound, numbers: Mapping[str, int]) -> list[BoundLaunch]:
        """With the holes that depend on the graph's arguments, which have these numbers."""
        places = {name: (numbers[owner], offset) for name, owner, offset in self.moving}
        lowered = bound.program.unroll(cast(list[LoweredLaunch], list(bound.program.steps)), lambda step, _: step)
        found = []
        for (launch, image), step in zip(bound.work, lowered, strict=True):
            holes = [
                Hole(position, places[name][0], places[name][1] + offset, is_map)
                for is_map, located in ((False, step.pointers), (True, step.maps))
                for position, name, offset in located
                if name in places
            ]
            found.append(BoundLaunch(launch, image, step.shape, holes))
        return found

    def _regions(self, addresses: Mapping[str, int]) -> list[Region]:
        return [
            Region(name, addresses[name] + begin - offset, addresses[name] + end - offset, is_written)
            for name, _, offset, begin, end, is_written in self.accesses
            if begin < end
        ]

    def _views(self, given: Mapping[str, int], memories: Mapping[str, Memory]) -> dict[str, Memory]:
        views = {}
        for name, owner, offset, begin, end, _ in self.accesses:
            desc = self._descs.get(name) or MemoryDesc((end - begin,), "u8")
            if (whole := self._constants.get(owner) or memories.get(owner)) is None:
                whole, offset = _unowned(given[owner] + begin, end - begin, self._device), offset - begin
            views[name] = whole.reinterpret(desc, offset)
        return views


def _unowned(address: int, nbytes: int, device: int) -> Memory:
    return Memory.of(default_library(device).view(None, address, (nbytes,), (1,), dtypes.u8, device))


def dependencies(steps: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each step, the fewest earlier ones that it must follow: those whose bytes it shares, where either writes."""
    if len(steps) > _MOST_BRANCHED:
        return [[index - 1] if index else [] for index in range(len(steps))]
    owners = {owner: index for index, owner in enumerate({access.owner for step in steps for access in step})}
    rows = [(i, owners[a.owner], a.begin, a.end, a.is_written) for i, step in enumerate(steps) for a in step]
    numbers, owner_of, begins, ends, writes = numpy.array(rows, numpy.int64).reshape(-1, 5).T
    found: list[list[int]] = []
    ancestors: list[int] = []  # as bit sets, each with the step itself
    for index, (step, seen) in enumerate(zip(steps, itertools.accumulate(map(len, steps), initial=0), strict=False)):
        conflicts = numpy.zeros(index, bool)
        for access in step:
            overlaps = (owner_of[:seen] == owners[access.owner]) & (begins[:seen] < access.end)
            overlaps &= (ends[:seen] > access.begin) & (access.is_written | (writes[:seen] != 0))
            conflicts[numbers[:seen][overlaps]] = True
        pending = int.from_bytes(numpy.packbits(conflicts, bitorder="little").tobytes(), "little")
        found.append([])
        ancestors.append(1 << index)
        while pending:
            found[index].append(latest := pending.bit_length() - 1)
            ancestors[index] |= ancestors[latest]
            pending &= ~ancestors[latest]
    return found


def _launch_each(steps: Sequence[Bound], stream: int, regions: object) -> None:
    for step in steps:
        for launch, payload in step.work:
            launch(payload, stream, step.regions)
