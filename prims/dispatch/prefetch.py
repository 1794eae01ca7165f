"""Compiling a primitive's kernels side by side, and ahead of time the other kernels of a layer whose sizes vary.

This only fills the disk cache. Which kernel runs never depends on it.
"""

import contextlib
import functools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prims.dispatch.layers import Layer
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import LoweredLaunch
from prims.errors import Error
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc
from prims.runtime.compilers import background, is_cached
from prims.runtime.engine import Engine

_NEIGHBOURS = 64  # problems that are planned around one that had to wait for a compile
_MAX_OCTAVES = 6  # by which a neighbour's sizes are smaller, or half as many by which they are larger
_MAX_KERNELS = 24  # that are compiled ahead for one layer


def start(pds: Sequence[PrimitiveDesc], engine: Engine) -> None:
    """Starts on all their kernels but the first, which the caller is about to compile itself."""
    launches = [step for pd in pds for step in pd.program.steps if isinstance(step, LoweredLaunch)]
    due = [step for step in launches if not engine.has_loaded(step.source, step.entry)]
    sources = [*dict.fromkeys([step.source.unit(step.entry, engine.target) for step in due])]
    layer = pds[0].layer if engine.kind == "gpu" and pds[0].layer and pds[0].layer.varies else None
    if len(sources) > 1 or (sources and layer):
        missing = [source for source in sources if not is_cached(source, engine.target)]
        for source in missing[1:]:
            background.compile_soon(source, engine.target)
        if missing and layer:
            layer.kernels.update(sources)
            background.run(functools.partial(_compile_neighbours, pds[0], layer))


def _compile_neighbours(pd: PrimitiveDesc, layer: Layer) -> None:
    for op, attr in neighbours(pd.op, pd.attr, layer.varying_dims(pd.op)):
        with contextlib.suppress(Error):
            for step in pd.on_target(op, attr).program.steps:
                if len(layer.kernels) >= _MAX_KERNELS:
                    return
                if isinstance(step, LoweredLaunch) and step.source not in layer.kernels:
                    layer.kernels.add(step.source)
                    background.compile_soon(step.source, pd.target.hardware)


def neighbours(op: Operation, attr: Attr, varying: Mapping[int, int]) -> Iterator[tuple[Operation, Attr]]:
    """The problem with other values for some dims, the nearest first. `varying` has the grain of each such value."""
    dice = random.Random(0)
    for count in range(1, _NEIGHBOURS + 1):
        octaves = _MAX_OCTAVES * (count / _NEIGHBOURS) * (0.5 if count % 3 == 0 else -1) / max(1, len(varying) - 1)
        sizes = {
            size: grain * math.ceil(size / grain * 2 ** (octaves + dice.uniform(-0.25, 0.25)))
            for size, grain in varying.items()
        }
        with contextlib.suppress(Error, TypeError):
            yield _resized(op, attr, sizes)


def _resized(op: Operation, attr: Attr, sizes: Mapping[int, int]) -> tuple[Operation, Attr]:
    """The forward pass's inputs take the new sizes, and the other tensors what follows from those."""

    def resized(value: Any, name: str = "") -> Any:
        if type(value) is tuple:
            return tuple(map(resized, value))
        is_fixed = not isinstance(value, MemoryDesc) or ("weights" in name and op.parameter_dims)
        return value if is_fixed else value.like([sizes.get(size, size) for size in value.dims])

    results = {row.name for table in op.ARGUMENTS.values() for row in table if row.is_output} | {"diff_dst"}
    fields = {name: None if name in results else resized(value, name) for name, value in op.__getstate__().items()}
    inferred = type(op)(**fields).tensors()
    for name, desc in op.tensors().items():
        if name in results and name in fields:
            fields[name] = desc.like(inferred.get(name, desc).dims)
    other = op.replace(**fields)
    dims = dict(zip(op.tensors()[op.result].dims, other.tensors()[op.result].dims, strict=True))
    operands = {name: desc.like([dims.get(n, n) for n in desc.dims]) for name, desc in attr.operands().items()}
    return other, attr.with_operands(operands)
