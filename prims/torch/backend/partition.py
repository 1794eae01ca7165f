"""Partitioning: one call's ATen graph becomes segments, and between them the nodes that PyTorch must run by itself.

The nodes are lowered in order into one trace. A node that cannot be captured ends the segment only if it reads what
the segment computes; otherwise it is hoisted ahead. A view that is needed outside is taken there, from its base, so
results alias each other as they do in eager PyTorch.
"""

import contextlib
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from prims.dispatch.impl import Declined
from prims.errors import InvalidArguments
from prims.ops._call import tracing
from prims.runtime.engine import Engine
from prims.torch.backend.constants import FILLS, Constants, is_pure
from prims.torch.backend.edits import base_of, parent_of
from prims.torch.backend.layouts import Layout, Sizes, UnknownSize, is_strided, tensors_of
from prims.torch.backend.lowering import PAIRED
from prims.torch.backend.program import ProgramWriter
from prims.torch.backend.segment import Segment
from prims.torch.backend.tracer import SegmentTracer

aten = torch.ops.aten

_DRAW_LIKE = (  # their tensor lends only its shape
    *(aten.bernoulli.p, aten.uniform.default, aten.normal_functional.default),
    *(aten.rand_like.default, aten.randn_like.default),
)
_PRODUCTS = (aten.mm.default, aten.convolution_backward.default)
_GRADIENT_SHARE, _LEAST_GRADIENT_BYTES = 1 / 16, 2**25  # of what a backward pass is given, for one segment to allocate


class Left(NamedTuple):
    """A node that runs on PyTorch."""

    target: str
    reason: str
    is_replayed: bool


class Program(NamedTuple):
    module: fx.GraphModule  # takes the list of arguments, and empties it
    segments: Sequence[Segment]
    lowered: int  # nodes
    left: Sequence[Left]


class Pass(NamedTuple):
    """One of AOTAutograd's graphs."""

    module: fx.GraphModule
    engine: Engine
    device: torch.device
    frozen: Sequence[int] = ()  # the arguments to take as constants
    saved: Collection[int] = ()  # the results that only the backward pass reads
    is_backward: bool = False


class Partitioner:
    def __init__(self, graph: Pass, args: Sequence[Any]) -> None:
        self._pass, placeholders = graph, graph.module.graph.find_nodes(op="placeholder")
        self._sizes = Sizes(placeholders, args)
        if not graph.is_backward:  # what PyTorch's kernels save for each other need not be as it was traced
            for node, given in zip(placeholders, args, strict=True):
                with contextlib.suppress(UnknownSize):
                    _check_traced_for(given, node.meta.get("val"), self._sizes)
        self._constants = Constants(self._sizes)
        self._frozen = {placeholders[position]: args[position] for position in graph.frozen}
        self._writer = ProgramWriter(graph.module, args, self._sizes, self._constants)

        self._results = list(graph.module.graph.find_nodes(op="output")[0].args[0])
        nodes = {i: node for i, node in enumerate(self._results) if isinstance(node, fx.Node) and tensors_of(node)}
        self._returned = dict.fromkeys(map(base_of, nodes.values()))
        # A saved tensor may have any layout, unless what is saved is a view of it.
        self._pinned = {base_of(node) for i, node in nodes.items() if i not in graph.saved or parent_of(node)}
        given_bytes = sum(arg.nbytes for arg in args if isinstance(arg, Tensor) and is_strided(arg))
        self._most_bytes = max(given_bytes * _GRADIENT_SHARE, _LEAST_GRADIENT_BYTES)

        self._done: set[fx.Node] = set()
        self._segments: list[Segment] = []
        self._left: list[Left] = []
        self._lowered = 0

    def run(self) -> Program:
        outer = tracing.tracer
        try:
            self._open()
            for node in self._pass.module.graph.nodes:
                if node.op != "output" and node not in self._done:
                    self._visit(node)
            for node in [each for each in self._returned if each in self._constants and each.target not in FILLS]:
                with contextlib.suppress(Declined):
                    self._tracer.copy_constant(node)
            self._close()
        finally:
            tracing.tracer = outer
        return Program(self._writer.finish(self._results), self._segments, self._lowered, self._left)

    def _visit(self, node: fx.Node) -> None:
        is_needed = node.op == "call_function" and node.target != aten._assert_tensor_metadata.default
        if not self._constants.visit(node) and is_needed:
            # A segment allocates all its gradients before it frees any saved tensor.
            if self._pass.is_backward and node.target in _PRODUCTS and self._returned_bytes > self._most_bytes:
                self._close()
            if node.target == aten.copy_.default and node.args[0] in self._tracer.aliased:
                self._close()  # what a graph writes may overlap none of its other arguments
            try:
                self._lower(node)
            except Declined as refusal:
                if node.target in PAIRED:
                    raise InvalidArguments(f"{node.name} cannot be lowered: {refusal}") from None
                self._leave(node, str(refusal))
        self._done.add(node)

    def _lower(self, node: fx.Node) -> None:
        if reason := self._tracer.lower(node):
            self._left.append(Left(str(node.target), reason, is_replayed=True))
        else:
            self._lowered += 1
        for each in list(node.users) if isinstance(node.meta["val"], tuple | list) else [node]:
            self._done.add(each)
            if each in self._returned and each in self._tracer.computed:
                self._returned_bytes += self._sizes.layout(each.meta["val"]).desc.nbytes

    def _leave(self, node: fx.Node, reason: str) -> None:
        computed = self._tracer.computed
        is_view = parent_of(node) is not None and node.target != aten.copy_.default
        if is_view and base_of(node) not in computed:
            return  # it is taken when something needs it
        blanks = [each for each in node.all_input_nodes[: node.target in _DRAW_LIKE] if base_of(each) in computed]
        read = [each for each in node.all_input_nodes if each not in blanks]
        may_write = not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable
        may_write = may_write and not is_pure(node) and any(map(tensors_of, read))
        if may_write or self._tracer.writes_inputs or any(base_of(each) in computed for each in read):
            self._close()
        self._writer.add(node, blanks)
        if tensors_of(node) and not is_view and node.target is not operator.getitem:
            self._left.append(Left(str(node.target), reason, is_replayed=False))

    def _open(self) -> None:
        tracer = SegmentTracer(self._writer, self._sizes, self._constants, self._frozen, self._pass.device)
        tracing.tracer, self._tracer, self._returned_bytes = tracer, tracer, 0

    def _close(self) -> None:
        results = {node: self._layout(node) for node in self._tracer.computed if self._is_needed_later(node)}
        if results or self._tracer.writes_inputs:
            graph, operands = self._tracer.finish(results)
            self._segments.append(Segment(graph, self._pass.engine, self._pass.device, [*results.values()]))
            self._writer.add_segment(self._segments[-1].run, operands, results)
        self._open()

    def _is_needed_later(self, node: fx.Node) -> bool:
        return any(
            user not in self._done or (parent_of(user) is node and self._is_needed_later(user)) for user in node.users
        )

    def _layout(self, node: fx.Node) -> Layout:
        """Eager PyTorch's for what the user sees, and elsewhere the one that suited its producer."""
        layout, desc = self._sizes.layout(node.meta["val"]), self._tracer.value(node).desc
        return layout if node in self._pinned or not desc.is_dense else layout._replace(strides=desc.like().strides)


def _check_traced_for(given: Any, fake: Any, sizes: Sizes) -> None:
    if isinstance(given, Tensor) and is_strided(given):
        traced = tuple(map(sizes.number, fake.shape)), fake.dtype, fake.device
        if (found := (tuple(given.shape), given.dtype, given.device)) != traced:
            raise InvalidArguments(
                f"the model was compiled with a tensor of {traced}, which is now {found}: call torch.compiler.reset()"
            )
