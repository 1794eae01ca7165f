"""Lowering a fused graph: a nested primitive for each node, and the copies that its layouts and updates need."""

from collections.abc import Mapping
from typing import NamedTuple

import prims
from prims.graph import Broadcast, Node, Rewriter, Update, Value, View
from prims.kinds.operation import Product
from prims.kinds.signature import signature
from prims.memory.tags import channels_last

from . import layouts
from .buffers import Buffers, Place
from .dispatcher import Dispatcher, Problem

_WORTH_COPIES = 2**22  # operations: below this, a catch-all is over before the copies for a tuned kernel would be
_ALIGNMENT = 64  # the most that a kernel asks of a pointer

Descs = Mapping[str, prims.MemoryDesc]


class Placed(NamedTuple):
    """A step, whose places in the arena have no offsets yet."""

    problem: Problem
    places: Mapping[str, Place]
    nodes: tuple[Node, ...]  # none for a copy
    note: str = ""


class Scheduler:
    """Walks the nodes in order."""

    def __init__(self, op: prims.Graph, graph: Rewriter, dispatcher: Dispatcher) -> None:
        self.steps: list[Placed] = []
        self.constants: dict[tuple[Value, prims.MemoryDesc], Place] = {}
        self.arguments = {
            name: Place.new(desc, name, is_writable=name in op.outputs, is_updated=name in op.inputs)
            for name, desc in op.descs.items()
        }
        self._graph, self._dispatcher = graph, dispatcher
        self._nodes = [node for node in graph.nodes() if not graph.is_constant(node.result)]
        self._layouts = layouts.Layouts(graph, self._nodes)
        self._reordered: dict[Value, Place] = {}
        self._problems: dict[tuple, Problem] = {}
        self._choose_open_layouts(op)
        self._buffers = Buffers(graph, self._nodes, self._layouts, self.arguments)
        for name, value in op.inputs.items():
            self._buffers.settle(value, self.arguments[name])

    def run(self) -> None:
        for time, node in enumerate(self._nodes):
            self._buffers.now = time
            if isinstance(node.op, View):
                self._view(node, node.op)
            elif isinstance(node.op, Update):
                self._update(node, node.op)
            elif isinstance(node.op, prims.Concat) and (place := self._buffers.joined(node)):
                self._buffers.settle(node.result, place)
            elif node.result not in self._buffers.concats or not self._concat(node):
                self._operation(node)
        self._deliver()

    # Nodes

    def _view(self, node: Node, view: View) -> None:
        source = self._read(value := node.inputs["src"])
        if (place := source.viewed(view)) is None:
            layout = self._layouts.pitched(value, prims.MemoryDesc(value.dims, value.dtype))
            home = self._buffers.destination(node.result, view.hint(layout), [source])
            copy = home.viewed(inverse) if home and (inverse := view.inverse(value.dims)) else None
            copy = self._copy(source, copy or Place.new(layout), f"strides cannot express this {view.kind}")
            place = copy.viewed(view) or home
        assert place is not None
        self._buffers.settle(node.result, place)

    def _update(self, node: Node, update: Update) -> None:
        buffers, base, src = self._buffers, self._read(node.inputs["base"]), self._read(node.inputs["src"])
        region = base.viewed(*update.views)
        if region != src:
            if region is None or not buffers.can_write(region, [src]):
                hint = node.result.desc
                homes = (
                    buffers.destination(node.result, hint.like(), [base, src]),
                    *map(Place.new, (hint.like(), hint)),
                )
                home = next(each for each in homes if each and each.viewed(*update.views))
                base = self._copy(base, home, f"{node} must leave the old values as they are")
                region = base.viewed(*update.views)
            assert region is not None
            self._copy(src, region, f"for the {node}")
        buffers.settle(node.result, base)

    def _concat(self, node: Node) -> bool:
        """Fills the slices that their producers did not write. False if they wrote none."""
        whole, slices = self._buffers.concats[node.result], self._buffers.slices(node)
        parts = [(self._read(node.inputs[name]), whole.viewed(part)) for name, part in slices.items()]
        if not any(source.buffer is whole.buffer for source, _ in parts):
            return False
        for source, part in parts:
            assert part is not None
            if source != part:
                self._copy(source, part, f"for the {node}")
        self._buffers.settle(node.result, whole)
        return True

    def _operation(self, node: Node) -> None:
        assert isinstance(node.op, prims.Operation)
        parameters, buffers = signature(node.op, node.attr), self._buffers
        inputs = self._inputs(node)
        descs = {name: place.layout for name, place in inputs.items()}
        natural = {name: layouts.natural(node, name, descs) for name in node.outputs}
        constants = {
            name: parameters[name].desc if parameters[name].is_quantization else self._packed(node, name, natural)
            for name in node.inputs.keys() - inputs.keys() - node.outputs.keys()
        }

        fixed, homes, wanted = dict(inputs), {}, {}
        for name, value in node.outputs.items():
            aliased = [place for each, place in inputs.items() if parameters[each].may_alias == name]
            read = [place for each, place in inputs.items() if parameters[each].may_alias != name]
            if name in node.inputs:
                fixed[name] = self._accumulator(node, name, read, aliased)
            else:
                homes[name] = buffers.destination(value, natural[name], read, aliased)
                place = homes[name] or Place.new(self._layouts.preferred(value, natural[name]))
                wanted[name] = place if layouts.can_store(node, natural[name], place.desc) else Place.new(natural[name])

        # A layout that saves a copy later is not worth a slower implementation now.
        dispatcher, problem = self._dispatcher, self._problem(node, places := fixed | wanted, constants)
        if any(place.layout != natural[name] or place.offset % _ALIGNMENT for name, place in wanted.items()):
            others = fixed | {name: Place.new(natural[name]) for name in wanted}
            if dispatcher.is_better(other := self._problem(node, others, constants), problem):
                problem, places = other, others
        may_copy = isinstance(node.op, Product) and not node.impl and self._graph.target.engine != "cpu"
        if may_copy and dispatcher.is_slow(problem) and node.op.operation_count() >= _WORTH_COPIES:
            problem, places = self._on_default_layouts(node, problem, places, constants)

        for name in [name for name in wanted if places[name] != homes[name] and not self._graph.bundle_of(node)]:
            may_alias = [each for each in inputs if parameters[each].may_alias == name]
            places[name] = self._in_place(name, places, may_alias)
        places |= {name: self._constant(node.inputs[name], dispatcher.layout(problem, name)) for name in constants}
        self.steps.append(Placed(problem, places, (node,)))
        for name, value in node.outputs.items():
            buffers.settle(value, places[name])

    def _deliver(self) -> None:
        """Copies the outputs that are not yet in their arguments. A source that one of those would overwrite moves."""
        sources = {name: self._read(value) for name, value in self._graph.outputs.items()}
        moves = {name: source for name, source in sources.items() if source != self.arguments[name]}
        moves = {name: self._stage(source) if source.buffer.name in moves else source for name, source in moves.items()}
        for name, source in moves.items():
            self._copy(source, self.arguments[name], f"{name} must be {self.arguments[name].layout}")

    # Operands

    def _inputs(self, node: Node) -> dict[str, Place]:
        """The places of those that are not constants, nor the old values of outputs."""
        assert isinstance(node.op, prims.Operation)
        parameters, inputs = signature(node.op, node.attr), {}
        for name, value in node.inputs.items():
            if name in node.outputs or (self._graph.is_constant(value) and not self._is_broadcast(node, name)):
                continue
            inputs[name] = place = self._read(value)
            if parameters[name].is_quantization and place.layout != parameters[name].desc:
                inputs[name] = self._copy(place, Place.new(parameters[name].desc), f"{name} must be row-major")
            elif name in layouts.filtered(node) and self._layouts.shares_a_reorder(value, place.desc):
                layout = place.desc.with_format(channels_last(place.desc.ndim))
                inputs[name] = self._shared_copy(value, layout, "several convolutions want channels last")
            elif name == "mask" and layouts.is_mask(node, value) and layouts.is_across_keys(place.desc):
                layout = prims.MemoryDesc(value.dims, value.dtype)
                inputs[name] = self._shared_copy(value, layout, "attention reads its mask along the keys")
        return inputs

    def _shared_copy(self, value: Value, layout: prims.MemoryDesc, why: str) -> Place:
        if value not in self._reordered:
            self._reordered[value] = self._copy(self._read(value), Place.new(layout), why)
        return self._reordered[value]

    def _accumulator(self, node: Node, name: str, read: list[Place], aliased: list[Place]) -> Place:
        """The place of an output whose old value counts, holding that value."""
        buffers, old, value = self._buffers, self._read(node.inputs[name]), node.outputs[name]
        home = buffers.destination(value, old.desc.like(), read, [old, *aliased])
        if home == old or (home is None and buffers.can_write(old, [*read, *[p for p in aliased if p != old]])):
            return old
        place = home if home and home not in aliased else Place.new(old.desc.like())
        return self._copy(old, place, f"{node} adds to it")

    def _in_place(self, name: str, places: Mapping[str, Place], may_alias: list[str]) -> Place:
        """In place of a new piece of the arena, an input that dies here and is likely to be in the cache."""
        place = places[name]
        for candidate in map(places.__getitem__, may_alias):
            if candidate.buffer.name is None and candidate.desc == candidate.buffer.desc == place.desc:
                others = [other for each, other in places.items() if each not in may_alias or other != candidate]
                if self._buffers.can_write(candidate, others):
                    return candidate
        return place

    def _on_default_layouts(
        self, node: Node, problem: Problem, places: dict[str, Place], constants: Descs
    ) -> tuple[Problem, dict[str, Place]]:
        """The same product on copies in the layouts that its kernels like, if a tuned one takes those."""
        op, attr = problem[:2]
        names = [name for name in (*getattr(op, "factors", ()), op.result) if name in places]
        names = [name for name in names if not signature(op, attr)[name].accumulates]
        opened = op.with_tensors({name: places[name].desc.with_format("any") for name in names})
        defaults = prims.resolve_layouts(opened, attr)
        moved = {name: Place.new(defaults[name]) for name in names if defaults[name] != places[name].layout}
        if self._dispatcher.is_slow(tuned := self._problem(node, places | moved, constants)):
            return problem, places
        for name in moved.keys() - node.outputs.keys():
            self._copy(places[name], moved[name], f"no tuned kernel takes {places[name].layout} as {name}")
        return tuned, places | moved

    def _choose_open_layouts(self, op: prims.Graph) -> None:
        """Gives each `any` among the arguments the layout that its reader likes."""
        for name, desc in op.descs.items():
            if not desc.is_any:
                continue
            value = op.inputs.get(name) or self._graph.outputs[name]
            chosen = self._layouts.preferred(value, value.desc.like())
            for node in list(self._graph.consumers(value))[:1] if name in op.inputs else ():
                for role in [role for role in getattr(node.op, "factors", ())[1:] if node.inputs[role] is value]:
                    chosen = self._dispatcher.layout(self._problem(node, {}, {role: desc}), role)
            old = self.arguments[name].buffer
            self.arguments[name] = Place.new(chosen, name, is_writable=old.is_writable, is_updated=old.is_updated)

    # Constants

    def _read(self, value: Value) -> Place:
        if not self._graph.is_constant(value):
            return self._buffers.places[value]
        source, views = self._unviewed(value)
        if any(isinstance(view, Broadcast) for view in views):  # it is stored once, not repeated
            return self._constant(source, prims.MemoryDesc(source.dims, source.dtype)).viewed(*views) or self._whole(
                value
            )
        return self._whole(value)

    def _whole(self, value: Value) -> Place:
        return self._constant(value, value.desc.like())

    def _unviewed(self, value: Value) -> tuple[Value, list[View]]:
        views: list[View] = []
        while (node := self._graph.producer(value)) and isinstance(node.op, View):
            value, views = node.inputs["src"], [node.op, *views]
        return value, views

    def _is_broadcast(self, node: Node, name: str) -> bool:
        return node.inputs[name].desc.may_overlap_itself and name not in getattr(node.op, "factors", ())

    def _packed(self, node: Node, name: str, natural: Descs) -> prims.MemoryDesc:
        assert isinstance(node.op, prims.Operation)
        return layouts.packed(node, name, natural[node.op.result])

    def _constant(self, value: Value, desc: prims.MemoryDesc) -> Place:
        if (value, desc) not in self.constants:
            self.constants[value, desc] = Place.new(desc, f"#{len(self.constants)}", is_writable=False)
        return self.constants[value, desc]

    # Steps

    def _stage(self, source: Place) -> Place:
        return self._copy(source, Place.new(source.desc.like()), "it is about to be overwritten")

    def _copy(self, source: Place, target: Place, why: str) -> Place:
        places = {"src": source, "dst": target}
        op = prims.Reorder(source.layout, target.layout)
        self.steps.append(Placed(self._problem(Node(op, prims.Attr(), {}, {}), places, {}), places, (), why))
        return target

    def _problem(self, node: Node, places: Mapping[str, Place], constants: Descs) -> Problem:
        descs = {name: place.layout for name, place in places.items()} | dict(constants)
        key = (node.op, node.attr, node.impl, frozenset(descs.items()), offsets := misaligned(places))
        if key not in self._problems:
            laid_out = node.laid_out(descs)
            assert isinstance(laid_out.op, prims.Operation)
            attr = _with_modes(laid_out.attr, self._graph.modes)
            self._problems[key] = Problem(laid_out.op.for_attr(attr), attr, node.impl, offsets)
        return self._problems[key]


def misaligned(places: Mapping[str, Place]) -> tuple[tuple[str, int], ...]:
    return tuple([(name, place.offset % _ALIGNMENT) for name, place in places.items() if place.offset % _ALIGNMENT])


def _with_modes(attr: prims.Attr, modes: prims.Attr) -> prims.Attr:
    """The graph's attributes hold for every call that has not set its own."""
    defaults = {"fpmath": "strict", "accumulation": "strict", "deterministic": False}
    changes = {name: getattr(modes, name) for name, default in defaults.items() if getattr(attr, name) == default}
    return attr if changes.items() <= defaults.items() else attr.replace(**changes)
