"""Partitioning: one call's FX graph becomes segments, and between them the nodes that PyTorch must run by itself.

The nodes are lowered in order into one trace. Only a node that cannot be captured ends the segment, and only if it
reads what the segment computes; otherwise it is hoisted ahead. A view that is needed outside is taken there, from its
base, so results alias each other as they do in eager PyTorch.
"""

import contextlib
import operator
import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from prims.dispatch.impl import Declined, require
from prims.errors import InvalidArguments
from prims.graph import Graph, Origin, Value, anchored
from prims.graph.tensors import Storage, Traced, constant
from prims.graph.tracing import Tracer
from prims.memory import MemoryDesc, as_dtype
from prims.ops._call import tracing
from prims.runtime.engine import Engine
from prims.torch._operator import OPERATORS
from prims.torch.backend import fallback
from prims.torch.backend.constants import FILLS, Constants, full, is_pure
from prims.torch.backend.layouts import DTYPES, Layout, Sizes, UnknownSize, is_strided, tensors_of
from prims.torch.backend.lowering import LOWERINGS, PAIRED, Context
from prims.torch.backend.lowering.operators import inline
from prims.torch.backend.lowering.table import cast, filled
from prims.torch.backend.lowering.views import RESHAPES
from prims.torch.backend.segment import Segment

aten = torch.ops.aten

_DRAW_LIKE = (  # their tensor lends only its shape
    *(aten.bernoulli.p, aten.uniform.default, aten.normal_functional.default),
    *(aten.rand_like.default, aten.randn_like.default),
)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


class Left(NamedTuple):
    """A node that runs on PyTorch."""

    target: str
    reason: str
    is_replayed: bool


class Program(NamedTuple):
    module: fx.GraphModule  # takes the list of arguments
    segments: Sequence[Segment]
    lowered: int  # nodes
    left: Sequence[Left]


class _Tracer(Tracer):
    node: fx.Node

    def _origin(self, what: str) -> Origin:
        """The model's own line, and not ours."""
        frames = [
            each for each in _FRAME.findall(self.node.stack_trace or "") if f"{os.sep}torch{os.sep}" not in each[0]
        ]
        self._calls += 1
        where = f"{os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else self.node.name
        return Origin(self._calls, self.node.target.overloadpacket.__name__ if what == "foreign" else what, where)  # type: ignore[union-attr]


class Partitioner:
    def __init__(
        self,
        module: fx.GraphModule,
        args: Sequence[Any],
        engine: Engine,
        device: torch.device,
        frozen: Collection[int] = (),
        saved: Collection[int] = (),
    ) -> None:
        """`frozen` are arguments to take as constants, and `saved` the results that only the backward pass reads."""
        self._module, self._engine, self._device = module, engine, device
        placeholders = module.graph.find_nodes(op="placeholder")
        self._given = dict(zip(placeholders, args, strict=True))
        self._positions = {node: position for position, node in enumerate(placeholders)}
        self._frozen = {placeholders[position] for position in frozen}
        self._results = list(module.graph.find_nodes(op="output")[0].args[0])
        self._visible = {node for position, node in enumerate(self._results) if position not in saved}
        self._sizes = Sizes(placeholders, args)
        self._constants = Constants(self._sizes)
        for node, given in self._given.items():
            with contextlib.suppress(UnknownSize):
                _check_traced_for(given, node.meta.get("val"), self._sizes)

        self._program = fx.Graph()
        self._arguments = self._program.placeholder("args")
        self._outside: dict[fx.Node, fx.Node] = {}  # as nodes of the program
        self._layouts: dict[fx.Node, Layout] = {}  # of those that earlier segments gave
        self._done: set[fx.Node] = set()
        self._absent: set[fx.Node] = set()  # results that are empty or None
        self._segments: list[Segment] = []
        self._left: list[Left] = []
        self._lowered = 0

    def run(self) -> Program:
        outer = tracing.tracer
        try:
            self._open()
            for node in self._module.graph.nodes:
                if node.op == "call_function" and node not in self._done:
                    self._visit(node)
                elif node.op in ("placeholder", "get_attr"):
                    self._constants.visit(node)
            self._close()
        finally:
            tracing.tracer = outer
        self._program.output([*map_arg(self._results, self._export)])
        return Program(fx.GraphModule(self._module, self._program), self._segments, self._lowered, self._left)

    def _visit(self, node: fx.Node) -> None:
        if not (self._constants.visit(node) or node.target == aten._assert_tensor_metadata.default):
            try:
                self._lower(node)
            except Declined as refusal:
                if node.target in PAIRED:
                    raise InvalidArguments(f"{node.name} cannot be lowered: {refusal}") from None
                self._leave(node, str(refusal))
        self._done.add(node)

    # Inside a segment

    def _open(self) -> None:
        tracing.tracer = self._tracer = _Tracer()
        self._traced: dict[fx.Node, Any] = {}
        self._computed: dict[fx.Node, None] = {}  # those that have memory of their own
        self._inputs: dict[fx.Node, tuple[Storage, Value]] = {}
        self._operands: list[fx.Node] = []

    def _lower(self, node: fx.Node) -> None:
        lowering = inline if node.target in OPERATORS else LOWERINGS.get(node.target)
        require(lowering or fallback.can_capture(node), "it has no lowering, and may wait for the GPU")
        self._require_supported(node)
        self._tracer.node, has_several = node, isinstance(node.meta["val"], tuple | list)
        args, kwargs = map_arg((node.args, node.kwargs), self._import)
        try:
            if lowering is None:
                raise Declined("it has no lowering")
            results = lowering(Context(node, self._sizes), *args, **kwargs)
            self._lowered += 1
        except (Declined, InvalidArguments) as refusal:
            require(fallback.can_capture(node) and any(map(tensors_of, node.all_input_nodes)), "{}", refusal)
            fakes = node.meta["val"] if has_several else [node.meta["val"]]
            layouts = [None if fake is None else self._sizes.layout(fake) for fake in fakes]
            results = fallback.on_pytorch(node.target, args, kwargs, layouts)
            results = results if has_several else results[0]
            self._left.append(Left(str(node.target), str(refusal), is_replayed=True))

        if not has_several:
            return self._define(node, results)
        for item in node.users:
            if item.users and tensors_of(item) and 0 not in self._sizes.layout(item.meta["val"]).shape:
                self._define(item, results[item.args[1]])
            else:
                self._absent.add(item)
            self._done.add(item)

    def _define(self, node: fx.Node, result: Traced) -> None:
        layout = self._sizes.layout(node.meta["val"])
        assert result.shape == layout.shape, f"{node.name} has the shape {layout.shape}, but its lowering gave {result}"
        self._traced[node] = cast(result, as_dtype(layout.dtype))
        if _parent(node) is None:  # later writes to an input must not reach it, as they would through a view
            self._traced[node] = _detached(self._traced[node])
            self._computed[node] = None

    def _require_supported(self, node: fx.Node) -> None:
        results, operands = tensors_of(node), [fake for each in node.all_input_nodes for fake in tensors_of(each)]
        require(results, "it gives no tensor")
        for fake in (*results, *operands):
            require(is_strided(fake) and not fake.is_neg(), "a tensor is sparse, nested or lazily negated")
            require(fake.dtype in DTYPES, "a tensor is {}", fake.dtype)
        is_scalar = [fake.device.type == "cpu" and fake.ndim == 0 for fake in operands]
        placed = [*results, *[fake for fake, scalar in zip(operands, is_scalar, strict=True) if not scalar]]
        require(all(fake.device == self._device for fake in placed), "a tensor is not on {}", self._device)
        try:
            layouts = [*map(self._sizes.layout, results)]
            counted = [layouts[0], *[self._sizes.layout(fake) for fake in operands if node.target != aten.cat.default]]
        except UnknownSize:
            raise Declined("a size depends on a tensor's values") from None
        require(
            all(each in self._constants or tensors_of(each) for each in node.all_input_nodes), "a number is unknown"
        )
        require(node.target in PAIRED or all(0 not in each.shape for each in counted), "a tensor is empty")

    def _import(self, node: fx.Node) -> Any:
        """Its value in the trace."""
        if node not in self._traced:
            self._traced[node] = self._imported(node)
        return self._traced[node]

    def _imported(self, node: fx.Node) -> Any:
        if node in self._constants and not tensors_of(node):
            return self._constants.value(node)
        try:
            layout = self._layouts.get(node) or self._sizes.layout(node.meta["val"])
        except UnknownSize:
            raise Declined("a size depends on a tensor's values") from None
        if node in self._constants and node.target in FILLS:
            value = self._constants.fill(node)[1]
            return filled(full(layout._replace(shape=(), strides=()), value).item(), layout.dtype, layout.shape)
        if 0 in layout.shape:
            return filled(0, layout.dtype, layout.shape)
        if node in self._constants or node in self._frozen:
            return self._literal(self._given[node] if node in self._frozen else self._constants.value(node))

        operand = self._export(node)
        if node in self._given and layout.device == self._device:
            layout = layout._replace(strides=self._given[node].stride())
        elif node not in self._layouts:
            operand = self._program.call_function(_coerced(layout._replace(device=self._device)), (operand,))
        storage = Storage(self._tracer, Value(anchored(layout.desc)))
        self._inputs[node] = storage, storage.value
        self._operands.append(operand)
        return Traced(storage)

    def _literal(self, tensor: Tensor) -> Traced:
        unexpanded = tensor.detach()[tuple([slice(None) if stride else slice(1) for stride in tensor.stride()])]
        return self._tracer.lift("a constant", constant(unexpanded)).broadcast_to(tensor.shape)

    def _close(self) -> None:
        needed = [node for node in self._computed if self._is_needed_later(node)]
        layouts = [self._result_layout(node) for node in needed]
        names = [f"src{position}" for position in range(len(self._inputs))]
        inputs = {name: first for name, (_, first) in zip(names, self._inputs.values(), strict=True)}
        outputs = {f"dst{position}": self._tracer.read(self._traced[node]) for position, node in enumerate(needed)}
        descs = {name: layout.desc for name, layout in zip(outputs, layouts, strict=True)}
        outputs |= {
            name: each.value for name, (each, _) in zip(names, self._inputs.values(), strict=True) if each.is_written
        }
        if outputs:
            if not inputs:  # all are frozen, and an argument must say where it runs
                inputs = {"src0": Value(MemoryDesc((), "f32"))}
                self._operands.append(self._program.call_function(torch.zeros, ((),), {"device": self._device}))
            segment = Segment(Graph(inputs, self._tracer.nodes, outputs, descs), self._engine, self._device, layouts)
            results = self._program.call_function(_named(segment.run, "replay"), tuple(self._operands))
            for position, (node, layout) in enumerate(zip(needed, layouts, strict=True)):
                self._outside[node] = self._program.call_function(operator.getitem, (results, position))
                self._layouts[node] = layout
            self._segments.append(segment)
        self._open()

    def _is_needed_later(self, node: fx.Node) -> bool:
        return any(
            user not in self._done or (_parent(user) is node and self._is_needed_later(user)) for user in node.users
        )

    def _result_layout(self, node: fx.Node) -> Layout:
        """Eager PyTorch's, unless only our backward pass reads it."""
        layout, desc = self._sizes.layout(node.meta["val"]), self._traced[node].desc
        others = [user for user in node.users if user.op != "output"]
        if node in self._visible or any(user not in self._done for user in others):
            return layout
        if any(_parent(user) is node and self._is_needed_later(user) for user in others) or not desc.is_dense:
            return layout
        return layout._replace(strides=desc.like().strides, offset=0)

    # Outside

    def _leave(self, node: fx.Node, reason: str) -> None:
        if (parent := _parent(node)) is not None and self._base(parent) not in self._computed:
            return  # it is taken when something needs it
        read = node.all_input_nodes[node.target in _DRAW_LIKE :]
        is_written = any(storage.is_written for storage, _ in self._inputs.values())
        may_write = not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable
        may_write = may_write and not is_pure(node) and any(map(tensors_of, read))
        if is_written or may_write or any(self._base(each) in self._computed for each in read):
            self._close()
        self._outside[node] = self._copied(node)
        if tensors_of(node) and parent is None and node.target is not operator.getitem:
            self._left.append(Left(str(node.target), reason, is_replayed=False))

    def _base(self, node: fx.Node) -> fx.Node:
        while (parent := _parent(node)) is not None:
            node = parent
        return node

    def _export(self, node: fx.Node) -> Any:
        """Its value in the program."""
        if node in self._constants and not tensors_of(node):
            return self._constants.value(node)
        if node not in self._outside:
            if node.op == "placeholder":
                found = self._program.call_function(operator.getitem, (self._arguments, self._positions[node]))
            elif node in self._absent:
                found = self._filled(self._sizes.layout(node.meta["val"]), 0) if tensors_of(node) else None
            elif node.target in FILLS and node in self._constants:
                found = self._filled(*self._constants.fill(node))
            else:
                found = self._copied(node)
            self._outside[node] = found
        return self._outside[node]

    def _filled(self, layout: Layout, value: Any) -> fx.Node:
        return self._program.call_function(_named(lambda: full(layout, value), "full"))

    def _copied(self, node: fx.Node) -> fx.Node:
        """An argument's strides may differ from the traced ones, so whatever relies on those is changed."""
        replaced: dict[Any, Any] = {}
        source: Any = node.args[0] if node.args else None
        if node.target in _DRAW_LIKE and source not in self._outside and self._base(source) in self._computed:
            replaced[source] = self._filled(self._sizes.layout(source.meta["val"]), 0)
        elif node.target == aten.as_strided.default and self._base(source) in self._given:
            fake, given = self._base(source).meta["val"], self._given[self._base(source)]
            if (layout := self._sizes.layout(fake)).strides != given.stride():
                self._outside[self._base(source)] = self._program.call_function(
                    _coerced(layout), (self._export(self._base(source)),)
                )
        operands = {each: replaced.get(each) or self._export(each) for each in node.all_input_nodes}
        copy = self._program.node_copy(node, operands.__getitem__)
        if node.target in RESHAPES[:2]:
            copy.target = aten.reshape.default
        return copy


def _check_traced_for(given: Any, fake: Any, sizes: Sizes) -> None:
    if isinstance(fake, Tensor) and is_strided(fake):
        traced = tuple(map(sizes.number, fake.shape)), fake.dtype, fake.device
        if (found := (tuple(given.shape), given.dtype, given.device)) != traced:
            raise InvalidArguments(
                f"the model was compiled with a tensor of {traced}, which is now {found}: call torch.compiler.reset()"
            )


def _parent(node: fx.Node) -> Any:
    """What it is a view of, or None."""
    if node.target is operator.getitem:
        return node.args[0] if _parent(node.args[0]) is not None else None  # type: ignore[arg-type]
    is_view = getattr(node.target, "is_view", False) or node.target in (aten._unsafe_view.default, aten.copy_.default)
    return node.args[0] if is_view else None


def _detached(x: Traced) -> Traced:
    return Traced(Storage(x.storage.tracer, x.storage.value), x.views, x.located)


def _coerced(layout: Layout) -> Any:
    """A function that gives a tensor this layout and device. An operator's strides need not be the traced ones."""
    strides, device, desc = layout.strides, layout.device, layout.desc

    def coerce(tensor: Tensor) -> Tensor:
        if tensor.device == device and (tensor.stride() == strides or _desc_of(tensor) == desc):
            return tensor
        rows = tuple([slice(None) if stride else slice(1) for stride in strides])
        result = torch.empty_strided(layout.shape, strides, dtype=layout.dtype, device=device)
        result[rows].copy_(tensor[rows], non_blocking=device.type != "cpu")
        return result

    return coerce


def _desc_of(tensor: Tensor) -> MemoryDesc:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device).desc


def _named(function: Any, name: str) -> Any:
    """FX's generated code refers to a target by its name."""

    def named(*args: Any) -> Any:
        return function(*args)

    named.__name__ = named.__qualname__ = name
    return named
