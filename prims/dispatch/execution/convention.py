"""`Convention`: what is passed to a primitive, by whom and in what order. It holds for every size of a layer."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from prims.dispatch.execution.arguments import as_memories
from prims.dispatch.execution.checks import check_arguments
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import SCRATCHPAD
from prims.memory import HOST, Memory
from prims.memory.libraries import PyTorch
from prims.runtime.engine import Engine

_FEW_PAIRS = 64  # are quicker to test one by one than by sorting the addresses

Guard = Callable[[Iterable[Any], dict[str, Any]], None]
"""Follows a call on PyTorch tensors, given its values and its results."""


class Convention:
    """A call's values are the caller's, then the outputs that it left out, then any scratchpad that it left out."""

    def __init__(
        self, pd: PrimitiveDesc, engine: Engine, arguments: Mapping[str, Any], memories: Mapping[str, Memory]
    ) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        check_arguments(pd, engine, given, memories)
        outputs = [name for name, parameter in pd.parameters.items() if parameter.is_output]
        self.allocated = [name for name in outputs if name not in given]
        self.allocates_scratchpad = pd.scratchpad_bytes > 0 and SCRATCHPAD not in given
        names = [*arguments, *self.allocated, *[SCRATCHPAD] * self.allocates_scratchpad]
        self.index = {name: i for i, name in enumerate(names) if name in given or i >= len(arguments)}
        self.outputs = [(name, self.index[name]) for name in outputs]
        self.numbers = [name for name, each in pd.parameters.items() if name not in memories and not each.is_output]

        self.arrays = [name for name in pd.program.reach if name not in self.numbers]  # those that are not empty
        self.written = {*outputs, SCRATCHPAD}.intersection(self.arrays)
        self._given = [name for name in self.arrays if name in given]
        targets = [name for name in self._given if name in self.written]
        self._pairs: list[tuple[str, str]] | None = None  # that must not overlap, if they are few
        if len(targets) * len(self._given) <= _FEW_PAIRS:
            self._pairs = [(a, b) for i, a in enumerate(targets) for b in self._given if b not in targets[: i + 1]]

        self.library = next(memories[name] for name in pd.parameters if name in memories).library
        self.libraries = [*dict.fromkeys([self.library, *[memory.library for memory in memories.values()]])]
        self.current_stream = self.library.stream_finder(engine.device)
        is_mixed = len(self.libraries) > 1 or any(memory.lender is not None for memory in memories.values())
        self.crosses_streams = is_mixed and engine.device != HOST
        self.guard = autograd_guard(pd, arguments, memories)
        self._stride_units = [
            (self.index[name], name, _stride_unit(given[name], memory)) for name, memory in memories.items()
        ]

    def conflicts(self, addresses: Mapping[str, int], reach: Mapping[str, tuple[int, int]]) -> list[tuple[str, str]]:
        """Pairs of an output and another of the caller's arrays, among which are all whose ranges of bytes meet."""
        if self._pairs is not None:
            return self._pairs
        found, begun = list[tuple[str, str]](), list[tuple[int, str]]()
        for begin, name in sorted([(addresses[name] + reach[name][0], name) for name in self._given]):
            if begun := [each for each in begun if each[0] > begin]:
                pairs = [(name, other) if name in self.written else (other, name) for _, other in begun]
                found += [pair for pair in pairs if pair[0] in self.written]
            begun.append((addresses[name] + reach[name][1], name))
        return found

    def fits(self, pd: PrimitiveDesc, tokens: Sequence[Any]) -> bool:
        """Whether arrays that differ from the first call's in sizes alone have exactly those of `pd`."""
        for index, name, unit in self._stride_units:
            if name == SCRATCHPAD:
                return False
            token, desc = tokens[index], pd.parameters[name].desc
            strides = desc.strides if unit == 1 else tuple([stride * unit for stride in desc.strides])
            if token[0] != desc.dims or token[1] != strides or desc.offset:
                return False
        return True


def convention_for(
    pd: PrimitiveDesc, engine: Engine, arguments: Mapping[str, Any], tokens: Sequence[Hashable]
) -> Convention:
    """Checks the arguments. A replayed problem takes the convention of an earlier size, if that fits."""
    if pd.model is None:
        return Convention(pd, engine, arguments, as_memories(arguments, pd.parameters))
    forms = [token[2:] if type(token) is tuple else token for token in tokens]
    convention = pd.model.conventions.get(key := (engine, *arguments, *map(type, arguments.values()), *forms))
    if convention is None or not convention.fits(pd, tokens):
        convention = Convention(pd, engine, arguments, as_memories(arguments, pd.parameters))
        pd.model.conventions[key] = convention
    return convention


def autograd_guard(pd: PrimitiveDesc, arguments: Mapping[str, Any], memories: Mapping[str, Memory]) -> Guard | None:
    """The guard for calls like this one, if it has a PyTorch tensor."""
    if not any(isinstance(memory.library, PyTorch) for memory in memories.values()):
        return None
    from prims.dispatch.execution import autograd

    outputs = {name: parameter for name, parameter in pd.parameters.items() if parameter.is_output}
    read = [name for name, parameter in outputs.items() if parameter.accumulates]
    return autograd.Guard(pd.op.kind, arguments, outputs, read).follow


def _stride_unit(value: Any, memory: Memory) -> int:
    counts_elements = isinstance(value, Memory) or isinstance(memory.library, PyTorch)
    return 1 if counts_elements else memory.desc.dtype.itemsize
