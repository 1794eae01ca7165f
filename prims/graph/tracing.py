"""Tracing: running a function on tensors that have no values, and recording its calls of `prims.ops` as nodes."""

import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from prims.dispatch.execution.arguments import as_argument, is_number
from prims.dispatch.execution.checks import check_number
from prims.dispatch.selection import patterns
from prims.errors import InvalidArguments, unknown
from prims.graph import captures, trees
from prims.graph.graph import KEYWORDS, MAX_NODES, Graph, too_many_nodes
from prims.graph.nodes import Literal, Node, Origin, Update, Value
from prims.graph.tensors import Constant, Storage, Tensor, Traced, tracer_of
from prims.graph.views import Broadcast, Reshape, Strided, View, anchored
from prims.kinds.attr import NO_ATTR, Attr
from prims.kinds.operation import require_broadcasts
from prims.kinds.signature import Parameter, resolve_layouts, signature
from prims.memory import Memory, MemoryDesc
from prims.ops._call import Describe, described, tracing
from prims.runtime.engine import Engine

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass
class Output:
    """Stands for a graph's output in the function's results."""

    name: str


class Capture(NamedTuple):
    """An array that the function closes over."""

    memory: Memory  # what the graph takes: the array, or the whole allocation that it is a view of
    storage: "_Argument"


class Trace(NamedTuple):
    graph: Graph
    names: list[str]  # of the arguments' arrays, in order
    captures: dict[str, Memory]
    results: Any  # as the function returned them, with an `Output` for each tensor
    engine: Engine | None  # that its calls asked for


class Tracer:
    """The state of one run of the function."""

    def __init__(self, by_allocation: bool = False) -> None:
        """`by_allocation` takes a closed-over array as a view of its allocation, so that writes reach its aliases."""
        self.nodes: list[Node] = []
        self.engine: Engine | None = None
        self.captures: dict[Hashable, Capture] = {}
        self._by_allocation = by_allocation
        self._known: dict[Hashable, Value] = {}  # literals and views
        self._calls = 0

    def call(
        self,
        describe: Describe,
        constants: tuple,
        arrays: Mapping[str, Any],
        attr: Attr | None,
        engine: Engine | str | None,
        impl: Any,
        stream: Any,
    ) -> dict[str, Any]:
        """Records what `prims.ops` would run, and returns the outputs by name."""
        if stream is not None:
            raise InvalidArguments("a graph runs on one stream, so its calls take no stream=: make that one current")
        self._use(engine)
        given = {name: value for name, value in arrays.items() if value is not None}
        tensors = {name: self.lift(name, value) for name, value in given.items() if not is_number(value)}
        op, attr = described(describe, constants, next(iter(arrays)), {n: t.desc for n, t in tensors.items()}, attr)
        if not isinstance(attr := NO_ATTR if attr is None else attr, Attr):
            raise InvalidArguments(f"attr must be a prims.Attr, not a {type(attr).__name__}")
        parameters = signature(op := op.for_attr(attr), attr)
        for name in given.keys() - parameters.keys():
            raise unknown("argument", name, parameters)

        inputs = {
            name: self._input(name, tensors.get(name, given.get(name)), parameter)
            for name, parameter in parameters.items()
            if parameter.accumulates or not parameter.is_output
        }
        descs = resolve_layouts(op, attr)
        outputs = {name: Value(descs[name].like()) for name, parameter in parameters.items() if parameter.is_output}
        what = getattr(op, "alg", op.kind) if op.kind in ("binary", "eltwise") else op.kind
        origin = self._origin(what if op.is_forward else f"{what}_{op.prop}")
        self._add(Node(op, attr, inputs, outputs, (origin,), patterns("impl", impl)))

        results = {}
        for name, value in outputs.items():
            if name in tensors:
                self._write(name, tensors[name], value, origin)
            elif name in given:
                raise InvalidArguments(f"{name} must be an array, not the number {given[name]}")
            results[name] = tensors[name] if name in tensors else Traced(Storage(self, value))
        return results

    def lift(self, name: str, value: Any) -> Traced:
        """Any tensor or array, as a traced one."""
        if isinstance(value, Traced):
            tracer_of(value)
            return value
        if not isinstance(value, Constant):
            return self._capture(as_argument(name, value))
        tensor = Traced(Storage(self, self._literal(value.literal)))
        for view in value.views:
            tensor = self.view(tensor, view)
        tensor.storage.is_constant = True
        return tensor

    def number(self, value: numpy.ndarray) -> Constant:
        """A number among a call's operands."""
        return Constant(Literal.of(Memory.of(value)))

    def view(self, tensor: Traced, view: View) -> Traced:
        """As in NumPy, a view that strides cannot express is a copy, which later writes do not reach."""
        if (located := view.of(tensor.located)) is not None:
            return Traced(tensor.storage, (*tensor.views, view), located)
        return Traced(Storage(self, self._view(self.read(tensor), view)))

    def broadcast(self, tensor: Traced, dims: tuple[int, ...]) -> Traced:
        require_broadcasts("the tensor", tensor.shape, "the target", dims)
        return tensor if dims == tensor.shape else self.view(tensor, Broadcast(dims))

    def read(self, tensor: Traced) -> Value:
        """What it holds now."""
        value = tensor.storage.value
        for view in tensor.views:
            value = self._view(value, view)
        return value

    def require_unwritten(self, memory: Memory) -> None:
        written = [capture.memory for capture in self.captures.values() if capture.storage.is_written]
        if captures.overlaps(memory.reinterpret(memory.desc), written):
            raise InvalidArguments("the graph writes this array, so it is no constant: pass it as it is")

    def _input(self, name: str, given: Any, parameter: Parameter) -> Value:
        desc = parameter.desc
        if given is None and parameter.default is None:
            why = "its old value is read (beta, or a Sum post-op), so pass" if parameter.accumulates else "pass"
            raise InvalidArguments(f"{name} is missing: {why} an array of {desc}")
        if not isinstance(given, Traced):
            number = check_number(name, parameter.default if given is None else given, parameter)
            return self._literal(Literal.of(Memory.of(number)))
        value = self.read(given)
        if parameter.is_quantization and [n for n in value.dims if n != 1] == [n for n in desc.dims if n != 1]:
            value = value if value.dims == desc.dims else self._view(value, Reshape(desc.dims))
        if (value.dims, value.dtype) != (desc.dims, desc.dtype):
            raise InvalidArguments(f"{name} must be {desc.dtype} of shape {desc.dims}, but is {given.desc}")
        return value

    def _write(self, name: str, tensor: Traced, value: Value, origin: Origin) -> None:
        storage = tensor.storage
        if storage.is_constant:
            raise InvalidArguments(f"{name} is an output, but a constant cannot be written")
        dims = [desc.dims for desc in itertools.accumulate(tensor.views, lambda d, v: v.hint(d), initial=storage.desc)]
        inverses = [view.inverse(source) for view, source in zip(tensor.views, dims, strict=False)]
        if all(inverses):  # it writes every element, so the old value is not needed
            value = functools.reduce(self._view, filter(None, reversed(inverses)), value)
        else:
            update = Update(tensor.views)
            inputs, value = {"base": storage.value, "src": value}, Value(storage.desc)
            self._add(Node(update, NO_ATTR, inputs, {"dst": value}, (origin._replace(what="write"),)))
        storage.value, storage.is_written = value, True

    def _capture(self, memory: Memory) -> Traced:
        whole, views = memory, tuple[View, ...]()
        if self._by_allocation and memory.desc.is_plain and memory.desc.dtype.bits >= 8 and memory.desc.size:
            whole = captures.allocation(memory)
            offset = (memory.address - whole.address) // memory.desc.dtype.itemsize
            views = (Strided(memory.desc.dims, memory.desc.strides, offset),)
        if (key := (whole.device, whole.address, whole.desc)) not in self.captures:
            self.captures[key] = Capture(whole, _Argument(self, whole.desc))
        storage = self.captures[key].storage
        return Traced(storage, views, views[0].of(storage.desc) if views else None)

    def _literal(self, literal: Literal) -> Value:
        if literal not in self._known:
            self._known[literal] = self._add(Node.of(literal))
        return self._known[literal]

    def _view(self, value: Value, view: View) -> Value:
        if (value, view) not in self._known:
            self._known[value, view] = self._add(Node.of(view, src=value))
        return self._known[value, view]

    def _add(self, node: Node) -> Value:
        if len(self.nodes) == MAX_NODES:
            raise too_many_nodes()
        self.nodes.append(node)
        return node.result

    def _use(self, engine: Engine | str | None) -> None:
        if engine is not None and self.engine not in (None, Engine(engine)):
            raise InvalidArguments(f"a graph runs on one engine, but its calls ask for {self.engine} and {engine}")
        self.engine = self.engine if engine is None else Engine(engine)

    def _origin(self, what: str) -> Origin:
        frame, self._calls = sys._getframe(), self._calls + 1
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        return Origin(self._calls, what, f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")


class _Argument(Storage):
    """Memory that the graph is given. `first` is what it holds on entry."""

    def __init__(self, tracer: Tracer, desc: MemoryDesc) -> None:
        self.given, self.first = desc, Value(anchored(desc.with_format(desc.tag) if desc.is_any else desc))
        super().__init__(tracer, self.first)


def trace(run: Callable[[Any], Any], arguments: Any, describe: Callable[[str, Any], MemoryDesc | None]) -> Trace:
    """Traces `run(arguments)`. `describe(path, leaf)` gives the descriptor of each leaf that is a tensor.

    If it writes to a closed-over array that has aliases, it runs again, with each as a view of its allocation.
    """
    found = _Run(Tracer(), run, arguments, describe).finish()
    written = [memory for name, memory in found.captures.items() if name in found.graph.outputs]
    if any(captures.overlaps(memory, found.captures.values()) for memory in written):
        return _Run(Tracer(by_allocation=True), run, arguments, describe).finish()
    return found


def trace_descs(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Graph:
    def describe(path: str, leaf: Any) -> MemoryDesc | None:
        return leaf if isinstance(leaf, MemoryDesc) else as_argument(path, leaf).desc if trees.is_array(leaf) else None

    if taken := [name for name in arguments if name in KEYWORDS or re.fullmatch(r"dst\d*", name)]:
        raise InvalidArguments(f"an argument cannot be named {taken[0]!r}, which execute has another use for")
    found = trace(lambda keywords: function(**keywords), dict(arguments), describe)
    for memory in found.captures.values():
        raise InvalidArguments(
            f"the function uses an array of {memory.desc} that is not among its arguments, and a Graph holds "
            "no arrays: pass it, wrap it in prims.constant, or use prims.jit"
        )
    return found.graph


class _Run:
    """One run of the function: its arguments on the way in, and its results on the way out."""

    def __init__(self, tracer: Tracer, run: Callable[[Any], Any], arguments: Any, describe: Callable) -> None:
        self.tracer, self._describe = tracer, describe
        self._arguments: dict[str, _Argument] = {}
        self._names: dict[Storage, str] = {}
        self._outputs: dict[Value, Output] = {}
        outer, tracing.tracer = tracing.tracer, tracer
        try:
            self._results = trees.mapped(self._leave, run(trees.mapped(self._enter, arguments)))
        finally:
            tracing.tracer = outer

    def finish(self) -> Trace:
        for index, output in enumerate(self._outputs.values()):
            output.name = "dst" if len(self._outputs) == 1 else f"dst{index}"
        outputs = {output.name: value for value, output in self._outputs.items()}
        storages, captured = dict(self._arguments), dict[str, Memory]()
        for capture in self.tracer.captures.values():
            name = _free_name(f"captured{len(captured)}", storages)
            captured[name], storages[name] = capture
        self.tracer.captures.clear()  # the tracer is part of a cycle, which would keep them alive
        outputs |= {name: storage.value for name, storage in storages.items() if storage.is_written}
        inputs = {name: storage.first for name, storage in storages.items()}
        graph = Graph(inputs, self.tracer.nodes, outputs, {name: each.given for name, each in storages.items()})
        return Trace(graph, list(self._arguments), captured, self._results, self.tracer.engine)

    def _enter(self, path: str, leaf: Any) -> Any:
        if (desc := self._describe(path, leaf)) is None:
            return leaf
        name, storage = _free_name(path, self._arguments), _Argument(self.tracer, desc)
        self._arguments[name], self._names[storage] = storage, name
        return Traced(storage)

    def _leave(self, path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) and not trees.is_array(leaf):
            return leaf
        tensor = self.tracer.lift("a result", leaf)
        if tensor.storage in self._names and tensor.storage.is_written and not tensor.views:
            return Output(self._names[tensor.storage])
        return self._outputs.setdefault(self.tracer.read(tensor), Output(""))


def _free_name(path: str, taken: Mapping[str, Any]) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", path, flags=re.ASCII)
    while name in taken or name in KEYWORDS or re.fullmatch(r"dst\d*", name):
        name += "_"
    return name
