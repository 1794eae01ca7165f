"""Bufferization: which memory each value lives in. A value is written where it is next needed, if that is safe.

So a result goes straight to the caller's array, the sources of a concat into their slices of it, and what is stored
through `out=` into its part of the updated tensor. Where a value that is still live would be overwritten, it is not.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import prims
from prims import symbolic
from prims.graph import Node, Rewriter, Slice, Update, Value, View, anchored, at_origin, view_through
from prims.memory import host

from .layouts import Layouts

_ANY_ADDRESS = 2**12  # but not null


@dataclass(eq=False)
class Buffer:
    """An argument or a constant, which have names, or a piece of the arena."""

    desc: prims.MemoryDesc
    name: str | None = None
    is_writable: bool = True
    is_updated: bool = False  # an argument that is both read and written
    tenants: dict[Value, prims.MemoryDesc] = field(default_factory=dict)  # the values in it that may still be live


class Place(NamedTuple):
    """A tensor in a buffer. Its offset counts from the same element as that of the buffer's own descriptor."""

    buffer: Buffer
    desc: prims.MemoryDesc

    @staticmethod
    def new(desc: prims.MemoryDesc, name: str | None = None, **flags: bool) -> "Place":
        return Place(Buffer(desc := anchored(desc), name, **flags), desc)  # type: ignore[arg-type]

    @property
    def layout(self) -> prims.MemoryDesc:
        """As a primitive sees it."""
        return at_origin(self.desc)

    @property
    def offset(self) -> int:
        """In bytes, from the address of an argument or from the start of a piece of the arena."""
        return _start(self.desc) - (_start(self.buffer.desc) if self.buffer.name else 0)

    def viewed(self, *views: View) -> "Place | None":
        desc = view_through(views, self.desc)
        return None if desc is None else Place(self.buffer, desc)

    def overlaps(self, other: "Place") -> bool:
        if self.buffer is not other.buffer or not (self.desc.size and other.desc.size):
            return False
        first, second = (_ANY_ADDRESS + _start(place.desc) for place in (self, other))
        return self.desc == other.desc or symbolic.guarded(host.shares_bytes, self.desc, first, other.desc, second)


class Buffers:
    """The places of the values so far. `now` is the index of the node that is being planned."""

    def __init__(
        self, graph: Rewriter, nodes: Sequence[Node], layouts: Layouts, arguments: Mapping[str, Place]
    ) -> None:
        self.places: dict[Value, Place] = {}
        self.now = 0
        self._graph, self._layouts, self._arguments = graph, layouts, arguments
        self._times = {node: time for time, node in enumerate(nodes)}
        self._uses: dict[Value, list[float]] = {}
        for node, time in self._times.items():
            for value in set(node.inputs.values()):
                self._uses.setdefault(value, []).append(time)
        for value in set(graph.outputs.values()):
            self._uses.setdefault(value, []).append(math.inf)

        self.concats: dict[Value, Place] = {}  # those that were given a place ahead of their turn
        self._slices: dict[Node, dict[str, Slice]] = {}
        self._next: dict[Value, str | Node] = {value: name for name, value in graph.outputs.items()}
        for node in reversed(nodes):
            for value in self._passed_on(node):
                self._next.setdefault(value, node)

    def settle(self, value: Value, place: Place) -> None:
        self.places[value] = place
        if place.buffer.is_writable:
            place.buffer.tenants[value] = place.desc

    def can_write(self, place: Place, read: Iterable[Place], spared: Collection[Value] = ()) -> bool:
        """Whether a step that reads `read` may write there. It need not preserve the values in `spared`."""
        buffer = place.buffer
        if not buffer.is_writable or place.desc.may_overlap_itself or any(map(place.overlaps, read)):
            return False
        buffer.tenants = {value: desc for value, desc in buffer.tenants.items() if self._is_live(value)}
        return not any(place.overlaps(Place(buffer, d)) for value, d in buffer.tenants.items() if value not in spared)

    def destination(
        self, value: Value, layout: prims.MemoryDesc, read: Collection[Place], aliased: Collection[Place] = ()
    ) -> Place | None:
        """Where it is needed next, if a step may write it there now. That may be exactly one of `aliased`.

        `layout` is the one that it would have otherwise.
        """
        place, base, is_reserved = self._follow(value, layout)
        if place is None or (place.desc.dtype.bits < 8 and place.desc != place.buffer.desc):
            return None
        if is_reserved:
            return place
        others = [*read, *[each for each in aliased if each != place]]
        return place if self.can_write(place, others, [base] if base else ()) else None

    def slices(self, concat: Node) -> dict[str, Slice]:
        """The part of the result that each source is."""
        op = concat.op
        assert isinstance(op, prims.Concat)
        if concat not in self._slices:
            self._slices[concat], start = {}, 0
            for name, desc in op.sources().items():
                self._slices[concat][name] = Slice.along(op.dst.dims, op.axis, start, desc.dims[op.axis])
                start += desc.dims[op.axis]
        return self._slices[concat]

    def joined(self, concat: Node) -> Place | None:
        """The view that it is, if its sources already lie side by side in a larger concat, as in a DenseNet."""
        places, result = [self.places.get(value) for value in concat.inputs.values()], concat.result
        first = places[0]
        if result in self._next or concat.attr.demands or concat.impl or not first or not first.desc.is_plain:
            return None
        if first.buffer.name or not all(place and place.buffer is first.buffer for place in places):
            return None
        desc = prims.MemoryDesc(result.dims, result.dtype, strides=first.desc.strides, offset=first.desc.offset)
        parts = [Place(first.buffer, desc).viewed(self.slices(concat)[name]) for name in concat.inputs]
        return Place(first.buffer, desc) if parts == places else None

    def _is_live(self, value: Value) -> bool:
        return value in self._uses and self._uses[value][-1] > self.now

    def _passed_on(self, node: Node) -> list[Value]:
        """The inputs that the node would not have to copy if they were in the right place."""
        if isinstance(node.op, View):
            source = node.inputs["src"]
            return [source] if node.result in self._next and node.op.inverse(source.dims) else []
        if isinstance(node.op, prims.Concat):
            sources = {value for value in node.inputs.values() if self._is_computed(value, node.result.dtype)}
            is_plain = not (node.attr.demands or node.impl) and node.result.dtype.bits >= 8
            return list(sources) if is_plain and len(node.inputs) - len(sources) <= 1 else []
        kept = {"base": node.result} if isinstance(node.op, Update) else node.outputs
        olds = [node.inputs[name] for name, value in kept.items() if name in node.inputs and value in self._next]
        passed = [old for old in olds if self._graph.sole_consumer(old) and [*node.inputs.values()].count(old) == 1]
        is_update = isinstance(node.op, Update) and node.inputs["src"] is not node.inputs["base"]
        return [*passed, node.inputs["src"]] if is_update else passed

    def _is_computed(self, value: Value, dtype: prims.DType) -> bool:
        return self._graph.producer(value) in self._times and value.dtype == dtype and value not in self._next

    def _follow(self, value: Value, layout: prims.MemoryDesc) -> tuple[Place | None, Value | None, bool]:
        """The place; the value that it is a part of, if an update is what needs it; and whether it is a concat's."""
        path: list[tuple[Value, Node]] = []
        while isinstance(node := self._next.get(value), Node) and value not in self.concats:
            if isinstance(node.op, Update) and node.inputs["src"] is value:
                break
            path.append((value, node))
            kept = [node.outputs[name] for name, old in node.inputs.items() if old is value and name in node.outputs]
            value = kept[0] if kept else node.result

        base, is_reserved = None, value in self.concats
        place = self.concats.get(value) or (self._arguments[node] if isinstance(node, str) else None)
        if isinstance(node, Node) and not is_reserved:
            place = self._region(node, base := node.inputs["base"])
        for value, node in reversed(path):
            if isinstance(node.op, prims.Concat):
                if place is None or base or place.buffer.is_updated or place.desc.blocks:
                    hint = node.result.desc
                    like = layout.like(hint.dims) if layout.ndim == hint.ndim else hint.like()
                    like = like if like.is_plain else prims.MemoryDesc(hint.dims, hint.dtype)
                    place, base = Place.new(self._layouts.preferred(node.result, like)), None
                self.concats[node.result], is_reserved = place, True
                place = place.viewed(next(s for name, s in self.slices(node).items() if node.inputs[name] is value))
            elif isinstance(node.op, View) and place and (inverse := node.op.inverse(value.dims)):
                place = place.viewed(inverse)
        return place, base, is_reserved

    def _region(self, update: Node, base: Value) -> Place | None:
        """What the update writes, if nothing else will read the old tensor."""
        assert isinstance(update.op, Update)
        later = [time for time in self._uses[base][-2:] if time > self.now]
        if base not in self.places or later != [self._times[update]]:
            return None
        return self.places[base].viewed(*update.op.views)


def _start(desc: prims.MemoryDesc) -> int:
    return desc.offset * desc.dtype.bits // 8
