"""Planning once for a layer: the problems that differ only in their batch, length or image size.

Once a layer's sizes are seen to vary, dispatch runs on symbolic sizes. The result is a path: the guards under which it
holds, and the arithmetic from the sizes to the lowered program. A later problem only walks the recorded paths, and gets
exactly the program that dispatch would have made.
"""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from prims import symbolic
from prims.dispatch.cache import primitive_cache
from prims.dispatch.program import Program
from prims.kinds.attr import Attr
from prims.kinds.frozen import exact_key
from prims.kinds.operation import Operation
from prims.kinds.post_ops import PostOp
from prims.kinds.signature import Parameter
from prims.memory import DType, MemoryDesc

_MAX_LAYERS = 256
_PLAIN = frozenset({int, bool, str, type(None), DType})
_SIZE_LIMIT = 2**31  # knowing it settles most checks for overflow without a guard
_PLANNED_FIRST = 2  # problems of a layer, before it counts as varying
_CREDIT, _TRACE_COST, _MAX_PATHS = 32, 2, 512  # in replays, each of which saves a plan


class Replayed(NamedTuple):
    """What a path gives."""

    model: Any  # the `PrimitiveDesc` that it was recorded on, which has the same instance
    scratchpad_bytes: int
    parameters: Mapping[str, Parameter]
    program: Program
    nested: tuple[Hashable, ...]  # the outlines of the problems that it nests, if there is a tuning table


Planner = Callable[[Operation, Attr], Replayed]


class Layer:
    """A problem's sizes are the dims, strides and offsets of all its tensors, in one list."""

    def __init__(self, sizes: list[int]) -> None:
        self._first = self._last = sizes
        self._problems = 1
        self._state: tuple[list[int], list[Any], symbolic.Tree] = [], sizes, symbolic.Tree(0)
        """The positions of the sizes that vary, the sizes with None at those, and the paths."""
        self._credit, self.paths, self._recording = _CREDIT, 0, threading.Lock()
        self.kernels: set[Hashable] = set()  # that have been compiled for it, or are about to be
        self.failure: BaseException | None = None  # why it could not be traced

    @property
    def varies(self) -> bool:
        return self._problems > 1

    def varying_dims(self, op: Operation) -> dict[int, int]:
        """Those of the problem's dims that have been seen to vary, each with a power of two that has divided it."""
        descs: list[MemoryDesc] = []
        _take_apart(op, [], descs)
        fixed, grains, start = self._state[1], {}, 0
        for desc in descs:
            for position, size in enumerate(desc.dims, start):
                if fixed[position] is None and size > 1:
                    grains[size] = math.gcd(size, self._first[position], self._last[position], 64)
            start += 2 * desc.ndim + 1
        return grains

    def replay(self, sizes: list[int], descs: list[MemoryDesc]) -> Replayed | None:
        varying, fixed, tree = self._state
        inputs: list[Any] = []
        others: list[Any] = sizes.copy()
        for position in varying:
            inputs.append(size := sizes[position])
            others[position] = None
            if not 0 <= size < _SIZE_LIMIT:
                return None
        try:
            replayed = tree.run(inputs + descs) if others == fixed else None
        except Exception:  # a pure function declines these sizes, or another thread is adding this path
            return None
        self._credit += replayed is not None
        return replayed

    def record(self, op: Operation, attr: Attr, sizes: list[int], descs: list[MemoryDesc], plan: Planner) -> None:
        """Adds the problem's path, unless that has stopped paying for this layer."""
        if not self._recording.acquire(blocking=False):
            return
        try:
            self._problems, self._last = self._problems + (sizes != self._last), sizes
            fixed = [size if size == known else None for size, known in zip(sizes, self._state[1], strict=True)]
            if fixed != self._state[1]:
                varying = [position for position, size in enumerate(fixed) if size is None]
                self._state = varying, fixed, symbolic.Tree(len(varying) + len(descs))
            is_due = self._problems > _PLANNED_FIRST and self._credit > 0 and self.paths < _MAX_PATHS
            if is_due and all(0 <= sizes[position] < _SIZE_LIMIT for position in self._state[0]):
                self._credit, self.paths = self._credit - _TRACE_COST, self.paths + 1
                self._trace(op, attr, sizes.copy(), descs, plan)
        except (Exception, symbolic.Untraceable) as error:  # planning again, on numbers, reports any real error
            self._credit, self.failure = self._credit - _CREDIT // 4, error
        finally:
            self._recording.release()

    def _trace(self, op: Operation, attr: Attr, sizes: list[Any], descs: list[MemoryDesc], plan: Planner) -> None:
        varying, _, tree = self._state
        with symbolic.Trace(tree) as trace:
            for register, position in enumerate(varying):
                sizes[position] = trace.size(register, sizes[position], (0, _SIZE_LIMIT - 1))
            remaining = iter(sizes)
            descs = [desc.with_sizes(remaining) for desc in descs]
            for register, desc in enumerate(descs, len(varying)):
                trace.know(desc, register)
            tensors = iter(descs)
            trace.finish(plan(_with_tensors(op, tensors), _with_tensors(attr, tensors) if attr.post_ops else attr))


def find(op: Operation, attr: Attr, context: Hashable, plan: Planner) -> tuple[Layer, Replayed | None]:
    """The problem's layer, and its program unless it has to be planned. `plan` depends on it and `context` alone."""
    shared: list[Any] = [context, op.parameter_dims]
    descs: list[MemoryDesc] = []
    _take_apart(op, shared, descs)
    if attr.post_ops:
        _take_apart(attr, shared, descs)
    else:
        shared.append(attr)
    sizes: list[int] = []
    for desc in descs:
        sizes += desc.dims
        sizes += desc.strides
        sizes.append(desc.offset)

    layers = primitive_cache.layers
    if (layer := layers.get(key := tuple(shared))) is None:
        if len(layers) >= _MAX_LAYERS:
            layers.clear()
        return layers.setdefault(key, Layer(sizes)), None
    if replayed := layer.replay(sizes, descs):
        return layer, replayed
    layer.record(op, attr, sizes, descs, plan)
    return layer, layer.replay(sizes, descs)


def _take_apart(value: Any, shared: list[Any], descs: list[MemoryDesc]) -> None:
    """Lists the tensors of an operation, an `Attr` or a sequence in one, and all else that it says."""
    shared.append(type(value))
    for member in value if type(value) is tuple else map(value.__dict__.__getitem__, value.FIELDS):
        if (kind := type(member)) is MemoryDesc:
            shared.append(member.form)
            descs.append(member)
        elif kind in _PLAIN:
            shared.append(member)
        elif _has_tensors(member):
            _take_apart(member, shared, descs)
            shared.append(...)
        else:
            shared.append(exact_key(member))


def _with_tensors(value: Any, descs: Iterator[MemoryDesc]) -> Any:
    """A copy, unvalidated, that has these tensors in the order of `_take_apart`."""

    def replaced(member: Any) -> Any:
        is_tensor = type(member) is MemoryDesc
        return next(descs) if is_tensor else _with_tensors(member, descs) if _has_tensors(member) else member

    if type(value) is tuple:
        return tuple(map(replaced, value))
    copy = object.__new__(type(value))
    copy.__dict__.update({name: replaced(value.__dict__[name]) for name in value.FIELDS})
    return copy


def _has_tensors(member: Any) -> bool:
    if type(member) is tuple:
        return len(member) > 0 and isinstance(member[0], MemoryDesc | PostOp)
    return isinstance(member, PostOp)
