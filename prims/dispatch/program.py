"""`Program`: a plan lowered to one flat list of launches, each with its parameters laid out as C would."""

import operator
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy

from prims import symbolic
from prims.dispatch.plan import (
    Arg,
    Call,
    Launch,
    Nested,
    Number,
    Plan,
    Planned,
    Repeat,
    Scratch,
    Step,
    Struct,
    TensorMap,
    Words,
)
from prims.errors import InvalidArguments
from prims.memory import MemoryDesc, dtypes
from prims.runtime import tensor_map
from prims.runtime.backend import MAX_GRID, LaunchShape
from prims.runtime.source import KernelSource
from prims.runtime.target import Target

SCRATCHPAD = "scratchpad"
_ALIGNMENTS = {Arg: 8, Scratch: 8, Number: 8, TensorMap: tensor_map.ALIGNMENT}
_ZEROS = [bytes(count) for count in range(tensor_map.BYTES + 1)]
_WORD_FORMATS = {"i4": "i", "u4": "I", "i8": "q", "u8": "Q", "f4": "f", "f8": "d"}

Item = TypeVar("Item")
Location = tuple[str, int]
"""Where an argument of a step lives: an argument of the outermost primitive, or its scratchpad, and a byte offset."""


class LoweredLaunch(NamedTuple):
    """A kernel, and its parameter image with holes for what depends on the arguments."""

    source: KernelSource
    entry: str
    shape: LaunchShape
    image: bytes
    pointers: tuple[tuple[int, str, int], ...]  # a position in the image, and a location
    maps: tuple[tuple[int, str, int], ...]
    layouts: tuple[tensor_map.MapLayout, ...]  # of the maps
    numbers: tuple[tuple[int, str], ...]

    def takes_number(self, name: str) -> bool:
        return sum(n == name for _, n in self.numbers) >= sum(n == name for _, n, _ in self.pointers)


class LoweredCall(NamedTuple):
    """A Python step, and where each of its arguments lives."""

    call: Call
    arguments: Mapping[str, tuple[Location, MemoryDesc]]

    def takes_number(self, name: str) -> bool:
        return all(owner != name for (owner, _), _ in self.arguments.values())


class LoweredRepeat(NamedTuple):
    """Each part is what one step of the `Repeat` became, and whether that takes the iteration's number."""

    times: int
    parts: tuple[tuple[Sequence["Lowered"], bool], ...]


Lowered = LoweredLaunch | LoweredCall | LoweredRepeat


class Program(NamedTuple):
    """The steps of a plan and of the plans nested in it. One that repeats is listed once."""

    steps: tuple[LoweredLaunch | LoweredCall, ...]
    alignments: Mapping[str, int]  # that each argument needs
    reach: Mapping[str, tuple[int, int]]  # the bytes that each argument spans, unless it is empty
    has_calls: bool  # that need the arrays themselves, as those that a replay captures do not
    order: Sequence[Lowered] = ()  # the steps inside their loops, if there are any

    def unroll(self, items: list[Item], numbered: Callable[[Item, int], Item]) -> list[Item]:
        """An item for each of `steps`, as often as it runs. `numbered` gives a launch's item its iteration."""
        return _unroll(self.order, iter(items), numbered) if self.order else items

    def takes_number(self, name: str) -> bool:
        """Whether every step can do without a device copy of this single scale or zero point."""
        return all(step.takes_number(name) for step in self.steps)


def lower(pd: Planned, target: Target) -> Program:
    alignments = {name: element_alignment(each.desc, target) for name, each in pd.parameters.items()}
    reach = {name: each.desc.byte_reach for name, each in pd.parameters.items() if 0 not in each.desc.dims}
    if pd.scratchpad_bytes:
        reach[SCRATCHPAD] = 0, pd.scratchpad_bytes
    if pd.plan.schedule:  # each of its steps has a program of its own
        calls = [step for inner in pd.plan.nested() for step in inner.plan.flat() if isinstance(step, Call)]
        is_cuda = target.engine == "gpu" and target.vendor == "nvidia"
        return Program((), alignments, reach, any(not (is_cuda and call.pool) for call in calls))
    order = _lower_steps(pd, pd.plan.steps, {name: (name, 0) for name in (*pd.parameters, SCRATCHPAD)}, alignments)
    steps, repeats = tuple(_once(order)), any(isinstance(step, LoweredRepeat) for step in order)
    return Program(steps, alignments, reach, any(isinstance(step, LoweredCall) for step in steps), order * repeats)


def _once(order: Sequence[Lowered]) -> Iterator[LoweredLaunch | LoweredCall]:
    for step in order:
        if isinstance(step, LoweredRepeat):
            yield from _once([each for part, _ in step.parts for each in part])
        else:
            yield step


def _unroll(order: Sequence[Lowered], items: Iterator[Item], numbered: Callable[[Item, int], Item]) -> list[Item]:
    found = []
    for step in order:
        if isinstance(step, LoweredRepeat):
            body = [(item, counts) for part, counts in step.parts for item in _unroll(part, items, numbered)]
            found += [numbered(item, i) if counts else item for i in range(step.times) for item, counts in body]
        else:
            found.append(next(items))
    return found


def element_alignment(desc: MemoryDesc, target: Target) -> int:
    """What every plan needs of an address. NumPy needs nothing, and a memory-mapped checkpoint may offer no more."""
    return 1 if target.engine == "cpu" else desc.dtype.itemsize


def kernel_source(launch: Launch) -> KernelSource:
    """What the compiler gets for a launch."""
    defines = [(name, str(int(value) if isinstance(value, bool) else value)) for name, value in launch.defines.items()]
    return KernelSource(launch.source, tuple(sorted(defines)), tuple(launch.options))


def _lower_steps(
    pd: Planned, planned: Sequence[Step], locations: Mapping[str, Location], alignments: dict[str, int]
) -> list[Lowered]:
    steps: list[Lowered] = []
    for step in planned:
        if isinstance(step, Nested):
            bases = {**step.args, SCRATCHPAD: Scratch(pd.plan.nested_scratch_offset)}
            inner = {name: _locate(base, locations, alignments) for name, base in bases.items()}
            offsets = {name: offset for name, (_, offset) in inner.items()}
            own = Plan([each for each in step.pd.plan.flat() if not isinstance(each, Nested)])
            is_aligned = not any(offsets[name] % align for name, align in own.alignments().items())
            nested = step.pd if is_aligned else step.pd.for_addresses(offsets)
            steps += _lower_steps(nested, nested.plan.steps, inner, alignments)
        elif isinstance(step, Repeat):
            body = [s._replace(args=[*s.args, numpy.int64(0)]) if isinstance(s, Launch) else s for s in step.steps]
            parts = [(_lower_steps(pd, [each], locations, alignments), isinstance(each, Launch)) for each in body]
            steps.append(LoweredRepeat(step.times, tuple(parts)))
        elif isinstance(step, Call):
            arguments = {name: (locations[name], parameter.desc) for name, parameter in pd.parameters.items()}
            if pd.plan.scratchpad_bytes:
                arguments[SCRATCHPAD] = locations[SCRATCHPAD], MemoryDesc((pd.plan.scratchpad_bytes,), dtypes.u8)
            for base in step.aligned:
                _locate(base, locations, alignments)
            steps.append(LoweredCall(step, arguments))
        elif 0 not in _three(step.grid):
            steps.append(_Parameters(locations, alignments).lower(step))
    return steps


class _Parameters:
    """Lays out the parameters of one launch."""

    def __init__(self, locations: Mapping[str, Location], alignments: dict[str, int]) -> None:
        self._locations, self._alignments, self._image = locations, alignments, bytearray()
        self._pointers: list[tuple[int, str, int]] = []
        self._maps: list[tuple[int, str, int]] = []
        self._layouts: list[tensor_map.MapLayout] = []
        self._numbers: list[tuple[int, str]] = []
        self._words: list[tuple[int, Words]] = []

    def lower(self, launch: Launch) -> LoweredLaunch:
        offsets, grid, block = tuple(self._append(launch.args)), _three(launch.grid), _three(launch.block)
        if any(map(operator.gt, grid, MAX_GRID)):
            raise InvalidArguments(f"the grid {grid} of kernel {launch.entry!r} exceeds the limits {MAX_GRID}")
        options = launch.cluster, launch.early_start, launch.cooperative
        shape = LaunchShape(grid, block, launch.shared_bytes, offsets, len(self._image), *options)
        holes = tuple(self._pointers), tuple(self._maps), tuple(self._layouts), tuple(self._numbers)
        image = self._deferred_image() if self._words else bytes(self._image)
        return LoweredLaunch(kernel_source(launch), launch.entry, shape, image, *holes)

    def _append(self, values: Sequence[Any]) -> list[int]:
        """Returns their positions."""
        image, positions = self._image, []
        for value in values:
            kind, align = type(value), _alignment(value)
            image += _ZEROS[-len(image) % align]
            positions.append(position := len(image))
            if kind is Struct:
                self._append(value.members)
                image += _ZEROS[-len(image) % align if value.members else 1]
            elif kind is TensorMap:
                location = _locate(value.base, self._locations, self._alignments, tensor_map.ADDRESS_ALIGNMENT)
                self._maps.append((position, *location))
                self._layouts.append(value.layout)
                image += _ZEROS[tensor_map.BYTES]
            elif kind is Number:
                self._numbers.append((position, self._locations[value.name][0]))
                image += _ZEROS[8]
            elif kind is Arg or kind is Scratch:
                self._pointers.append((position, *_locate(value, self._locations, self._alignments)))
                image += _ZEROS[8]
            elif kind is Words:
                self._words.append((position, value))
                image += bytes(value.nbytes)
            elif value.dtype.hasobject:
                raise TypeError(f"a kernel's argument is an array of Python objects: {value!r}")
            else:
                image += value.tobytes()
        return positions

    def _deferred_image(self) -> Any:
        """One call that packs the symbolic words among the constant bytes."""
        layout, fields, end = "=", list[Any](), 0
        for position, words in self._words:
            layout += f"{position - end}s{len(words.values)}{_WORD_FORMATS[words.dtype.str[1:]]}"
            fields += [bytes(self._image[end:position]), *words.values]
            end = position + words.nbytes
        pack = struct.Struct(f"{layout}{len(self._image) - end}s").pack
        return symbolic.Deferred(pack, (*fields, bytes(self._image[end:])))


def _locate(
    base: Arg | Scratch, locations: Mapping[str, Location], alignments: dict[str, int], align: int = 1
) -> Location:
    """Also raises the alignment that the outermost argument needs to what `base` and `align` ask."""
    name, offset = locations[base.name if isinstance(base, Arg) else SCRATCHPAD]
    if name != SCRATCHPAD and isinstance(base, Arg):
        alignments[name] = max(alignments[name], base.align, align)
    return name, offset + base.offset


def _alignment(value: Any) -> int:
    if type(value) is Struct:
        return max(map(_alignment, value.members), default=1)
    return _ALIGNMENTS.get(type(value)) or value.dtype.alignment


def _three(size: Any) -> Any:
    sizes = (*size, 1, 1)[:3] if isinstance(size, (tuple, list)) else (size, 1, 1)
    return tuple([each if symbolic.is_symbolic(each) else int(each) for each in sizes])
