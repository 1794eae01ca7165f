"""Deciding once for a family of graphs: those that differ only in their sizes, such as a batch or a length.

As for a layer, the planner runs on symbolic sizes, which records a path: the guards under which its decisions hold,
and the arithmetic from the sizes to its result. A graph has thousands of sizes, but those that vary are multiples of
a few, and only these few are symbols.
"""

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from prims import symbolic
from prims.dispatch.cache import primitive_cache
from prims.graph.graph import Graph
from prims.graph.nodes import Literal, Node, Value
from prims.graph.views import span
from prims.kinds.frozen import exact_key
from prims.memory import MemoryDesc

Result = TypeVar("Result")

_PLANNED_FIRST = 2  # graphs of a family, before it counts as varying
_CREDIT, _RECORDING_COST = 16, 2  # in replays
_OPERATIONS_PER_NODE = 1000


class Flat(NamedTuple):
    """Nodes as plain data, in which a value is its number."""

    descs: tuple[MemoryDesc, ...]
    steps: tuple[tuple[Any, Any], ...]  # each node's op and attr
    links: tuple[tuple, ...]  # and the rest of it, which holds no size

    @staticmethod
    def of(nodes: Sequence[Node], numbers: dict[Value, int]) -> "Flat":
        """Adds the nodes' outputs to `numbers`."""
        links = []
        for node in nodes:
            inputs = tuple([(name, numbers[value]) for name, value in node.inputs.items()])
            outputs = tuple([(name, numbers.setdefault(value, len(numbers))) for name, value in node.outputs.items()])
            links.append((inputs, outputs, node.origins, node.impl))
        return Flat(tuple([value.desc for value in numbers]), tuple([(n.op, n.attr) for n in nodes]), tuple(links))

    def rebuilt(self) -> tuple[list[Node], list[Value]]:
        values = [*map(Value, self.descs)]
        nodes = [
            Node(op, attr, {n: values[i] for n, i in inputs}, {n: values[i] for n, i in outputs}, *rest)
            for (op, attr), (inputs, outputs, *rest) in zip(self.steps, self.links, strict=True)
        ]
        return nodes, values


def replayed(graph: Graph, context: Hashable, helper: object, decide: Callable[[Graph], Result]) -> Result | None:
    """What `decide(graph)` would give, or None if it has to be called.

    `decide` depends on the graph and `context` alone, and gives plain data. It may hand `helper` to `symbolic.guarded`.
    """
    if not primitive_cache.capacity or symbolic.is_tracing():
        return None
    numbers = {value: number for number, value in enumerate(graph.inputs.values())}
    flat, parts = Flat.of(graph.nodes, numbers), _Parts()
    parts.add(tree := (flat.descs, flat.steps, tuple(graph.descs.values())))
    outputs = tuple([(name, numbers[value]) for name, value in graph.outputs.items()])
    key = (_Family, context, tuple(graph.inputs), outputs, flat.links, tuple(parts.shared))
    if (family := primitive_cache.get(key)) is None:
        primitive_cache.put(key, _Family(parts.sizes))
        return None

    def on_symbols(sizes: list[Any]) -> Result:
        descs, steps, layouts = _with_sizes(tree, iter(sizes))
        nodes, values = Flat(descs, steps, flat.links).rebuilt()
        other = object.__new__(Graph)
        other._set(inputs=dict(zip(graph.inputs, values, strict=False)), nodes=tuple(nodes), prop=graph.prop)
        other._set(outputs={n: values[i] for n, i in outputs}, descs=dict(zip(graph.descs, layouts, strict=True)))
        return decide(other)

    objects = [helper, *parts.literals]
    if (found := family.replay(parts.sizes, objects)) is None:
        family.record(parts.sizes, objects, on_symbols, _OPERATIONS_PER_NODE * (len(graph.nodes) + 10))
        found = family.replay(parts.sizes, objects)
    return found


class _Symbols(NamedTuple):
    """Each size is a multiple of one symbol. Symbol 0 is the number 1."""

    terms: list[tuple[int, int]]  # for each size: the symbol, and the factor
    witnesses: list[int]  # for each other symbol: the position of a size that has it

    @staticmethod
    def of(samples: Sequence[Sequence[int]]) -> "_Symbols":
        """Sizes share a symbol if they have been in proportion in every sample."""
        columns = [*zip(*samples, strict=True)]
        ones = (1,) * len(samples)
        numbers, units, found = {ones: 0}, dict[int, int](), {}
        for column in dict.fromkeys(columns):
            factor = math.gcd(*column) * (-1 if min(column) < 0 else 1)
            symbol = numbers.setdefault(tuple([size // factor for size in column]) if factor else ones, len(numbers))
            found[column], units[symbol] = (symbol, factor), math.gcd(factor, units.get(symbol, 0)) if symbol else 1
        terms = [(symbol, factor // units[symbol]) for symbol, factor in map(found.__getitem__, columns)]
        positions = {symbol: position for position, (symbol, _) in enumerate(terms)}
        return _Symbols(terms, [positions[symbol] for symbol in range(1, len(numbers))])

    def sizes(self, values: Sequence[Any]) -> list[Any]:
        values = [1, *values]
        return [values[symbol] * factor for symbol, factor in self.terms]

    def values(self, sizes: list[int]) -> list[int] | None:
        """Those that give these sizes, if any do."""
        values = [sizes[position] // self.terms[position][1] for position in self.witnesses]
        return values if min(values, default=0) >= 0 and self.sizes(values) == sizes else None


class _Family:
    def __init__(self, sizes: list[int]) -> None:
        self._samples, self._last, self._graphs = [sizes], sizes, 1
        self._state: tuple[_Symbols, symbolic.Tree] | None = None
        self._credit, self._recording = _CREDIT, threading.Lock()
        self.failure: BaseException | None = None  # why it could not be traced

    def replay(self, sizes: list[int], objects: list[Any]) -> Any:
        if (state := self._state) is None or (values := state[0].values(sizes)) is None:
            return None
        try:
            found = state[1].run([*values, *objects])
        except Exception:  # planning on numbers reports any real error
            return None
        self._credit += found is not None
        return found

    def record(self, sizes: list[int], objects: list[Any], decide: Callable[[list[Any]], Any], limit: int) -> None:
        """Adds the graph's path, unless that has stopped paying for this family."""
        if self._credit <= 0 or not self._recording.acquire(blocking=False):
            return
        try:
            self._graphs, self._last = self._graphs + (sizes != self._last), sizes
            if (is_new := not self._state or self._state[0].values(sizes) is None) and sizes not in self._samples:
                self._samples.append(sizes)
            if self._graphs <= _PLANNED_FIRST:
                return
            self._credit -= _RECORDING_COST + 1  # the replay that follows has saved nothing
            if is_new or not self._state:
                symbols = _Symbols.of(self._samples)
                self._state = symbols, symbolic.Tree(len(symbols.witnesses) + len(objects))
            symbols, tree = self._state
            with symbolic.Trace(tree, limit, is_loose=True) as trace:
                values = [trace.size(*each, (0, math.inf)) for each in enumerate(symbols.values(sizes) or ())]
                for register, each in enumerate(objects, len(values)):
                    trace.know(each, register)
                trace.finish(decide(symbols.sizes(values)))
        except (Exception, symbolic.Untraceable) as error:
            self._credit, self.failure = self._credit - _CREDIT // 2, error
        finally:
            self._recording.release()


class _Parts:
    """A graph taken apart. A literal's bytes are no part of `shared`, which outlives it."""

    def __init__(self) -> None:
        self.shared: list[Any] = []
        self.sizes: list[int] = []
        self.literals: list[Literal] = []

    def add(self, members: Iterable[Any]) -> None:
        shared, sizes = self.shared, self.sizes
        for member in members:
            if (kind := type(member)) is MemoryDesc:
                shared.append(member.form)
                sizes += (*member.dims, *member.strides, member.offset)
            elif kind is int:
                shared.append(int)
                sizes.append(member)
            elif member is None or kind is str:
                shared.append(member)
            elif kind is Literal:
                shared.append((member.desc, member.digest))
                self.literals.append(member)
            elif (parts := _parts(member)) is not None:
                shared.append(kind)
                self.add(parts[1])
                shared.append(...)
            else:
                shared.append(exact_key(member))


def _parts(value: Any) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """A function, and the members from which it builds a value that may hold sizes."""
    if type(value) is tuple:
        return (lambda *members: members), value
    if type(value) is range:
        return span, (value.start, value.stop, value.step)
    return value.__symbolic__() if hasattr(value, "__symbolic__") and type(value) is not Graph else None


def _with_sizes(value: Any, sizes: Iterator[Any]) -> Any:
    """A copy, unvalidated, that has these sizes in the order of `_Parts`."""
    if type(value) is MemoryDesc:
        return value.with_sizes(sizes)
    if (parts := _parts(value)) is None:
        return next(sizes) if type(value) is int else value
    return parts[0](*[_with_sizes(member, sizes) for member in parts[1]])
