"""`Group`: nodes that can run as one fused operation, each placed in the group's index space."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import prims
from prims.graph import Broadcast, Node, Permute, Reshape, Rewriter, Value, View
from prims.kinds.elementwise.expression import Step
from prims.kinds.elementwise.fused import Fused
from prims.memory import dtypes

from . import digits
from .digits import Axis, Digit, Placement
from .lowering import Lowered

_MAX_RANK = 8  # of the row skeleton

# A broadcast value is computed again for each element. That is free if it takes a few quick steps, or if the whole
# group takes less time than a launch.
_QUICK = {"abs", "add", "cast", "clip", "copy", "linear", "max", "min", "mul", "relu", "select", "square", "sub"}
_QUICK |= {"constant", "eq", "ge", "gt", "le", "lt", "ne"}
_MAX_QUICK_STEPS = 6
_WORTH_A_LAUNCH = 2**18  # elements


class _Member(NamedTuple):
    lowered: Lowered
    placement: Placement  # of its own index space
    numbers: Mapping[Value, float]  # the inputs that become launch arguments

    def tensors(self) -> Iterator[tuple[Value, Placement]]:
        """Its other inputs, as they broadcast."""
        for value in self.lowered.inputs:
            if value not in self.numbers:
                axes = self.placement[len(self.placement) - len(value.dims) :]
                yield value, tuple([axis if size > 1 else () for axis, size in zip(axes, value.dims, strict=True)])


class Group:
    """A method that adds to it returns a new group, or declines. A group is bounded, and so is the time of each."""

    def __init__(self, graph: Rewriter, size: int) -> None:
        self._graph, self.size = graph, size
        self.reduced: Axis = ()
        self.members: dict[Node, _Member] = {}
        self.placed: dict[Value, Placement] = {}  # the members' results, and views of them
        self._views: list[Node] = []
        self._sources: set[tuple[Value, Placement]] = set()
        self._readers: dict[Value, int] = {}  # how many are not in the group, of the placed values that have any
        self._cuts, self._steps, self._has_s64 = {size}, 0, False

    @property
    def is_constant(self) -> bool:
        return self._graph.is_constant(next(iter(self.placed)))

    def with_node(self, node: Node, lowered: Lowered) -> Self:
        other, placement = self._copy(), self._placement_of(lowered)
        kept = [axis for index, axis in enumerate(placement) if index not in lowered.axes]
        if lowered.axes:
            prims.require(digits.size_of(digits.joined(placement)) == self.size, "it reduces the group's totals")
            other._reduce_over(digits.complement(kept, self.size))
        numbers = {value: number for value in lowered.inputs if (number := self._graph.number(value)) is not None}
        member = _Member(lowered, placement, numbers if numbers.keys() < set(lowered.inputs) else {})
        other.members[node] = member
        other._sources.update(each for each in member.tensors() if each[0] not in self.placed)
        other._steps += len(lowered.steps) + len(member.numbers)
        other._has_s64 |= any(step.math == dtypes.s64 for step in lowered.steps)
        other._cuts |= digits.cuts_of(placement)
        other._count_reader(node.inputs.values())
        for value in lowered.results:
            other._place(value, placement if value.dims == lowered.dims else digits.reshaped(kept, value.dims))
        return other._checked()

    def with_view(self, node: Node) -> Self:
        view, placement = node.op, self.placed[node.inputs["src"]]
        if isinstance(view, Reshape):
            placement = digits.reshaped(placement, view.dims)
        elif isinstance(view, Permute):
            placement = tuple([placement[axis] for axis in view.axes])
        else:
            prims.require(isinstance(view, Broadcast), "it takes only a part of a value that the group computes")
            placement = ((),) * (len(node.result.dims) - len(placement)) + placement
        other = self._copy()
        other._views.append(node)
        other._count_reader(node.inputs.values())
        other._place(node.result, placement)
        return other._checked()

    def with_feeder(self, feeder: "Group", node: Node) -> Self:
        """With another group, some of whose values the member `node` reads."""
        links = {value: placement for value, placement in self.members[node].tensors() if value in feeder.placed}
        widest = max(links, key=lambda value: digits.size_of(digits.joined(feeder.placed[value])))
        moves = feeder._moves(feeder.placed[widest], links[widest], self.size)
        for value, wanted in links.items():
            _require_aligned(digits.moved(feeder.placed[value], moves), wanted)
        if feeder.size != self.size:
            prims.require(not feeder.reduced, "it broadcasts the result of a reduction over fewer elements")
            is_last = all(value in links and count == 1 for value, count in feeder._readers.items())
            is_row = (
                self._is_per_row(moves) and feeder.size * digits.size_of(self.reduced) == self.size
            )  # it can be stored
            prims.require(is_last or is_row, "it broadcasts a value that is needed elsewhere too")
            prims.require(self._may_repeat(feeder, moves), "it would compute a costly value again for each element")
        other = self._merged(feeder, moves)
        other._sources = {each for each in other._sources if each[0] not in links}
        other._count_reader(links)
        return other._checked()

    def with_sibling(self, sibling: "Group", source: Value) -> Self:
        """With a group that reads the same whole source, which is then read once."""
        moves = sibling._moves(sibling.whole_sources()[source], self.whole_sources()[source], self.size)
        return self._merged(sibling, moves)._checked()

    def whole_sources(self) -> dict[Value, Placement]:
        """Those that have an element for each index."""
        return {value: placement for value, placement in self._ordered_sources() if value.desc.size == self.size}

    def fuse(self) -> Node:
        """Replaces its nodes in the graph. Views that others read stay, after the fused node, which it returns."""
        old, wanted, kept = self._graph.ordered([*self.members, *self._views]), set(self._readers), list[Node]()
        for node in reversed(old):
            if node not in self.members and node.result in wanted:
                kept.insert(0, node)
                wanted.add(node.inputs["src"])
        members = {node: self.members[node] for node in old if node in self.members}
        results = [value for node in reversed(members) for value in node.outputs.values() if value in wanted]
        results.sort(key=lambda value: value.desc.size < self.size)
        sources = self._ordered_sources()

        space = next(each.placement for each in reversed(members.values()) if math.prod(each.lowered.dims) == self.size)
        used = [self.reduced, *[axis for value in results for axis in self.placed[value]]]
        frame = _Frame(space, [*used, *[axis for _, placement in sources for axis in placement]])
        before, after, tensors = list[Node](), list[Node](), dict[str, Value]()
        for index, (value, placement) in enumerate(sources):
            for view in frame.views(value.dims, placement, may_broadcast=True):
                before.append(Node.of(view, src=value))
                value = before[-1].result
            tensors[f"src{index}"] = value
        for index, value in enumerate(results):
            for view in frame.views(value.dims, self.placed[value], may_broadcast=False):
                seen, inverse = Value(view.hint(value.desc)), view.inverse(value.dims)
                assert inverse
                after.insert(0, Node.of(inverse, src=seen, dst=value))
                value = seen
            tensors[f"dst{index}"] = value

        steps, numbers = self._expression(members, sources)
        descs = [value.desc if name.startswith("src") else value.desc.like() for name, value in tensors.items()]
        srcs, dsts, axes = descs[: len(sources)], descs[len(sources) :], frame.axes(self.reduced)
        op = Fused(srcs, steps, [numbers[value] for value in results], dsts, axes, space=frame.dims)
        self._graph.replace(old, [*before, Node.of(op, **tensors), *after, *kept])
        fused = self._graph.producer(tensors["dst0"])
        assert fused
        return fused

    def _expression(
        self, members: Mapping[Node, _Member], sources: Sequence[tuple[Value, Placement]]
    ) -> tuple[list[Step], dict[Value, int]]:
        """The steps, and the number of each member's result."""
        steps, numbers, viewed = list[Step](), dict[Value, int](), {n.result: n.inputs["src"] for n in self._views}

        def add(step: Step) -> int:
            steps.append(step)
            return len(sources) + len(steps) - 1

        for member in members.values():
            known = {value: add(Step("constant", (), value.dtype, "f32", [x])) for value, x in member.numbers.items()}
            for value, placement in member.tensors():
                root = value
                while root in viewed:
                    root = viewed[root]
                known[value] = numbers[root] if root in numbers else sources.index((value, placement))
            local = [known[value] for value in member.lowered.inputs]
            for step in member.lowered.steps:
                local.append(add(step.replace(operands=[local[operand] for operand in step.operands])))
            numbers |= {value: local[number] for value, number in member.lowered.results.items()}
        return steps, numbers

    def _placement_of(self, lowered: Lowered) -> Placement:
        """Its operands in the group place its axes. Those along which none varies take the digits that are left."""
        found: list[Axis] = [()] * len(lowered.dims)
        for value in lowered.inputs:
            for index, axis in enumerate(self.placed.get(value, ()), len(found) - len(value.dims)):
                found[index] = found[index] or axis
                _require_aligned([axis], [found[index]])
        taken = digits.split(found, digits.atoms(self._cuts))
        prims.require(len(set(taken)) == len(taken), "it pairs one axis of the group with another")
        if open_axes := [index for index, size in enumerate(lowered.dims) if size > 1 and not found[index]]:
            left = digits.reshaped([digits.complement(found, self.size)], [lowered.dims[index] for index in open_axes])
            for index, axis in zip(open_axes, left, strict=True):
                found[index] = axis
        return tuple(found)

    def _ordered_sources(self) -> list[tuple[Value, Placement]]:
        tensors = [each for node in self._graph.ordered(self.members) for each in self.members[node].tensors()]
        return [each for each in dict.fromkeys(tensors) if each in self._sources]

    def _moves(self, here: Placement, there: Placement, size: int) -> dict[Digit, Axis]:
        """Where each of its atoms lies in a space of `size`, given where one tensor lies in both."""
        pairs = [(own, axis) for own, axis in zip(here, there, strict=True) if own]
        ours, theirs, finest = [own for own, _ in pairs], [axis for _, axis in pairs], digits.atoms(self._cuts)
        if rest := digits.complement(ours, self.size):
            ours, theirs = [*ours, rest], [*theirs, digits.complement(theirs, size)]
        order = digits.split(ours, finest)
        moves = dict(zip(order, digits.reshaped(theirs, [atom.size for atom in order]), strict=True))
        return {atom: moves[atom] for atom in finest}

    def _merged(self, part: "Group", moves: Mapping[Digit, Axis]) -> Self:
        other = self._copy()
        if part.reduced:
            kept = digits.complement(digits.moved([part.reduced], moves), self.size)
            other._reduce_over(digits.complement([kept], self.size))
        for node, member in part.members.items():
            other.members[node] = member._replace(placement=digits.moved(member.placement, moves))
        other.placed |= {value: digits.moved(placement, moves) for value, placement in part.placed.items()}
        other._sources.update((value, digits.moved(placement, moves)) for value, placement in part._sources)
        other._views += part._views
        other._readers |= part._readers
        other._cuts |= digits.cuts_of(moves.values())
        other._steps += part._steps
        other._has_s64 |= part._has_s64
        return other

    def _is_per_row(self, moves: Mapping[Digit, Axis]) -> bool:
        """Whether a feeder that lies there has one value for a whole row."""
        finest = digits.atoms(self._cuts | digits.cuts_of(moves.values()))
        return bool(self.reduced) and {*digits.split(moves.values(), finest)}.isdisjoint(
            digits.split([self.reduced], finest)
        )

    def _may_repeat(self, feeder: "Group", moves: Mapping[Digit, Axis]) -> bool:
        steps = [step.op for member in feeder.members.values() for step in member.lowered.steps]
        is_quick = len(steps) <= _MAX_QUICK_STEPS and _QUICK.issuperset(steps)
        return self._is_per_row(moves) or is_quick or self.size < _WORTH_A_LAUNCH

    def _reduce_over(self, reduced: Axis) -> None:
        prims.require(self.reduced in ((), reduced), "it reduces over other axes than the group does")
        self.reduced = reduced

    def _place(self, value: Value, placement: Placement) -> None:
        self.placed[value] = placement
        self._cuts |= digits.cuts_of(placement)
        if readers := len(self._graph.consumers(value)) + self._graph.is_output(value):
            self._readers[value] = readers

    def _count_reader(self, values: Iterable[Value]) -> None:
        """A node that reads these is now in the group."""
        for value in self._readers.keys() & values:
            self._readers[value] -= 1
            if not self._readers[value]:
                del self._readers[value]

    def _checked(self) -> Self:
        prims.require(len(digits.atoms(self._cuts)) <= _MAX_RANK, "the group would have over {} axes", _MAX_RANK)
        prims.require(
            self._steps + len(self._views) <= Fused.MAX_STEPS, "the group is full, at {} steps", Fused.MAX_STEPS
        )
        tensors = len(self._sources) + len(self._readers)
        prims.require(tensors <= Fused.MAX_TENSORS, "the group is full, at {} tensors", Fused.MAX_TENSORS)
        prims.require(not (self.reduced and self._has_s64), "a group with a reduction has no arithmetic in s64")
        return self

    def _copy(self) -> Self:
        other = copy.copy(self)
        other.members, other.placed, other._readers = self.members.copy(), self.placed.copy(), self._readers.copy()
        other._views, other._sources, other._cuts = self._views.copy(), self._sources.copy(), self._cuts.copy()
        return other


class _Frame:
    """The axes of the fused operation: those of `space`, split wherever one of `others` starts or ends."""

    def __init__(self, space: Placement, others: Sequence[Axis]) -> None:
        self._finest = digits.atoms(digits.cuts_of([*space, *others]))
        self._atoms = [atom for axis in space for atom in digits.split([axis], self._finest) or [Digit(0, 1)]]
        if len(self._atoms) > _MAX_RANK:
            self._atoms = [atom for atom in self._atoms if atom.size > 1]
        self.dims = tuple([atom.size for atom in self._atoms])

    def axes(self, axis: Axis) -> list[int]:
        return [self._atoms.index(atom) for atom in digits.split([axis], self._finest)]

    def views(self, dims: tuple[int, ...], placement: Placement, may_broadcast: bool) -> list[View]:
        """From a tensor to these axes. They only split and permute its own, so strides can express them."""
        own, views = digits.split(placement, self._finest), list[View]()
        order = tuple([own.index(atom) for atom in self._atoms if atom in own])
        if order != tuple(sorted(order)):
            sizes = tuple([atom.size for atom in own])
            views += [*[Reshape(sizes)] * (sizes != dims), Permute(order)]
            dims = tuple([sizes[index] for index in order])
        target = tuple([atom.size if atom in own else 1 for atom in self._atoms])
        leading = (1,) * (len(target) - len(dims)) if may_broadcast else ()
        return views if leading + dims == target else [*views, Reshape(target)]


def _require_aligned(placement: Sequence[Axis], wanted: Sequence[Axis]) -> None:
    is_aligned = all(axis in ((), other) for axis, other in zip(placement, wanted, strict=True))
    prims.require(is_aligned, "it pairs one axis of the group with another")
