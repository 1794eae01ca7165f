"""`Executable`: a program with its kernels loaded, waiting only for addresses."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from prims.dispatch.program import LoweredCall, LoweredLaunch, Program
from prims.memory import Memory
from prims.runtime import tensor_map
from prims.runtime.engine import Engine

_pack_address, _pack_number = struct.Struct("=Q").pack_into, struct.Struct("=d").pack_into
_pack_iteration = struct.Struct("=q").pack

Work = tuple[Callable[[Any, int, Any], None], Any]
"""A step with its arguments bound: `function(payload, stream, regions)` runs it."""


class Executable:
    def __init__(self, program: Program, engine: Engine) -> None:
        self.program = program
        self.steps = [
            LoadedLaunch(step, engine) if isinstance(step, LoweredLaunch) else LoadedCall(step)
            for step in program.steps
        ]

    def bind(self, addresses: Mapping[str, int], numbers: Mapping[str, float], memories: Any) -> list[Work]:
        return self.program.unroll([step.bind(addresses, numbers, memories) for step in self.steps], _numbered)


def _numbered(work: Work, iteration: int) -> Work:
    """The number is the last parameter."""
    launcher, image = work
    return launcher, image[:-8] + _pack_iteration(iteration)


class LoadedLaunch:
    __slots__ = ("_device", "_encoders", "_launch", "_launcher")

    def __init__(self, launch: LoweredLaunch, engine: Engine) -> None:
        self._launch, self._device = launch, engine.device
        self._encoders = [*map(tensor_map.encoder_for, launch.layouts)]
        self._launcher = engine.load(launch.source, launch.entry).launcher(launch.shape)

    def bind(self, addresses: Mapping[str, int], numbers: Mapping[str, float], memories: object) -> Work:
        launch = self._launch
        image = bytearray(launch.image)
        for position, name, offset in launch.pointers:
            _pack_address(image, position, addresses[name] + offset)
        for (position, name, offset), encode in zip(launch.maps, self._encoders, strict=False):
            image[position : position + tensor_map.BYTES] = encode(addresses[name] + offset, self._device)
        for position, name in launch.numbers:
            _pack_number(image, position, numbers.get(name, 0.0))
        return self._launcher, bytes(image)


class LoadedCall:
    def __init__(self, lowered: LoweredCall) -> None:
        self._function, self._bind, self._arguments = lowered.call.fn, lowered.call.bind, lowered.arguments

    def bind(self, addresses: object, numbers: object, memories: Mapping[str, Memory]) -> Work:
        arguments = self._arguments.items()
        views = {name: memories[owner].reinterpret(desc, offset) for name, ((owner, offset), desc) in arguments}
        return (self._run, views) if self._bind is None else (self._run_bound, self._bind(views))

    def _run_bound(self, bound: Any, stream: int, regions: object) -> None:
        self._function(bound, stream)

    def _run(self, arguments: dict[str, Memory], stream: int, regions: object) -> None:
        first = next(iter(arguments.values()))
        with first.library.on_stream(first.device, stream):  # or its library's work would race with the other steps
            self._function(arguments.copy(), stream)
