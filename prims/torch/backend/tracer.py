"""`SegmentTracer`: lowers ATen nodes into one `prims.Graph`, and takes in whatever they read from outside it."""

import operator
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from prims.dispatch.impl import Declined, require
from prims.errors import InvalidArguments
from prims.graph import Graph, Origin, Value, anchored
from prims.graph.tensors import Storage, Traced, constant
from prims.graph.tracing import Tracer
from prims.memory import MemoryDesc, as_dtype
from prims.torch._operator import OPERATORS
from prims.torch.backend import fallback
from prims.torch.backend.constants import FILLS, Constants, full
from prims.torch.backend.edits import base_of, parent_of
from prims.torch.backend.layouts import DTYPES, Layout, Sizes, UnknownSize, is_describable, tensors_of, unexpanded
from prims.torch.backend.lowering import LOWERINGS, PAIRED, Context
from prims.torch.backend.lowering.operators import inline
from prims.torch.backend.lowering.table import cast, filled
from prims.torch.backend.program import ProgramWriter

aten = torch.ops.aten

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_IN_PYTORCH = f"{os.sep}torch{os.sep}"


class SegmentTracer(Tracer):
    def __init__(
        self,
        writer: ProgramWriter,
        sizes: Sizes,
        constants: Constants,
        frozen: Mapping[fx.Node, Tensor],
        device: torch.device,
    ) -> None:
        super().__init__()
        self._writer, self._sizes, self._constants, self._frozen, self._device = (
            writer,
            sizes,
            constants,
            frozen,
            device,
        )
        self.computed: dict[fx.Node, None] = {}  # the nodes that have memory of their own here
        self.aliased: set[fx.Node] = set()  # the bases of the operands that are views, which PyTorch has taken
        self._values: dict[fx.Node, Any] = {}
        self._inputs: list[tuple[fx.Node, Storage, Value]] = []  # each operand, with its value on entry

    @property
    def writes_inputs(self) -> bool:
        return any(storage.is_written for _, storage, _ in self._inputs)

    def lower(self, node: fx.Node) -> str | None:
        """Returns why it became a foreign node, if it did. Declines if it can be neither that nor ours."""
        lowering = inline if node.target in OPERATORS else LOWERINGS.get(node.target)
        require(lowering or fallback.can_capture(node), "it has no lowering, and may wait for the GPU")
        self._require_supported(node)
        args, kwargs = map_arg((node.args, node.kwargs), self.value)
        self._node, has_several, reason = node, isinstance(node.meta["val"], tuple | list), None
        try:
            if lowering is None:
                raise Declined("it has no lowering")
            results = lowering(Context(node, self._sizes), *args, **kwargs)
            results = results if has_several else [results]
        except (Declined, InvalidArguments) as refusal:
            require(fallback.can_capture(node) and any(map(tensors_of, node.all_input_nodes)), "{}", refusal)
            fakes = node.meta["val"] if has_several else [node.meta["val"]]
            layouts = [None if fake is None else self._sizes.layout(fake) for fake in fakes]
            results, reason = fallback.on_pytorch(node.target, args, kwargs, layouts), str(refusal)

        for each in [item for item in node.users if item.users] if has_several else [node]:
            if tensors_of(each) and 0 not in self._sizes.layout(each.meta["val"]).shape:
                self._define(each, results[each.args[1] if has_several else 0])
            else:
                self._writer.add_blank(each)
        return reason

    def copy_constant(self, node: fx.Node) -> None:
        """For one that is a result, which must be new at every call."""
        (fake,) = tensors_of(node)
        require(fake.device == self._device and fake.dtype in DTYPES and is_describable(fake), "")
        require(self._constants.value(node).numel(), "")
        self._define(node, self.value(node))

    def value(self, node: fx.Node) -> Any:
        if node not in self._values:
            try:
                self._values[node] = self._imported(node)
            except UnknownSize:
                raise Declined("a size depends on a tensor's values") from None
        return self._values[node]

    def finish(self, results: Mapping[fx.Node, Layout]) -> tuple[Graph, Sequence[fx.Node]]:
        """The graph, and its operands in the program."""
        if not self._inputs:  # all are constants, and an argument must say where it runs
            self._take(self._writer.full(Layout((), (), torch.float32, self._device), 0), MemoryDesc((), "f32"))
        named = {f"src{position}": each for position, each in enumerate(self._inputs)}
        outputs = {f"dst{position}": self.read(self._values[node]) for position, node in enumerate(results)}
        descs = {name: layout.desc for name, layout in zip(outputs, results.values(), strict=True)}
        outputs |= {name: storage.value for name, (_, storage, _) in named.items() if storage.is_written}
        graph = Graph({name: first for name, (_, _, first) in named.items()}, self.nodes, outputs, descs)
        return graph, [operand for operand, _, _ in self._inputs]

    def _define(self, node: fx.Node, result: Traced) -> None:
        layout = self._sizes.layout(node.meta["val"])
        assert result.shape == layout.shape, f"{node.name} has the shape {layout.shape}, but its lowering gave {result}"
        self._values[node] = result = cast(result, as_dtype(layout.dtype))
        if parent_of(node) is None:  # later writes to an input must not reach it, as they would through a view
            self._values[node] = Traced(Storage(self, result.storage.value), result.views, result.located)
            self.computed[node] = None

    def _require_supported(self, node: fx.Node) -> None:
        results, operands = tensors_of(node), [fake for each in node.all_input_nodes for fake in tensors_of(each)]
        require(results, "it gives no tensor")
        for fake in (*results, *operands):
            require(is_describable(fake), "a tensor is sparse, nested, lazily negated or of too many axes")
            require(fake.dtype in DTYPES, "a tensor is {}", fake.dtype)
        placed = [*results, *[fake for fake in operands if fake.ndim or fake.device.type != "cpu"]]  # but for numbers
        require(all(fake.device == self._device for fake in placed), "a tensor is not on {}", self._device)
        require(
            all(each in self._constants or tensors_of(each) for each in node.all_input_nodes), "a number is unknown"
        )
        try:
            shapes = [self._sizes.layout(fake).shape for fake in (*results, *operands)]
        except UnknownSize:
            raise Declined("a size depends on a tensor's values") from None
        counted = shapes[:1] if node.target == aten.cat.default else [shapes[0], *shapes[len(results) :]]
        require(node.target in PAIRED or not any(0 in shape for shape in counted), "a tensor is empty")

    def _imported(self, node: fx.Node) -> Any:
        if node in self._constants and not tensors_of(node):
            return self._constants.value(node)
        layout = self._sizes.layout(node.meta["val"])
        if node in self._constants and node.target in FILLS:
            element = full(Layout((), (), layout.dtype, torch.device("cpu")), self._constants.fill(node)[1])
            return filled(element.item(), layout.dtype, layout.shape)
        if 0 in layout.shape:
            return filled(0, layout.dtype, layout.shape)
        if node in self._constants or node in self._frozen:
            tensor = (self._frozen[node] if node in self._frozen else self._constants.value(node)).detach()
            return self.lift(node.name, constant(tensor[unexpanded(tensor.stride())])).broadcast_to(tensor.shape)
        if parent_of(node) is not None and node.target != aten.copy_.default:
            view: Any = node.args[0] if node.target is operator.getitem else node
            if view.target in LOWERINGS and self._lowers(view):  # again here, since its base may have any layout
                return self._values[node]
            self.aliased.add(base_of(node))
        operand, layout = self._writer.operand(node, self._device)
        return self._take(operand, layout.desc)

    def _lowers(self, node: fx.Node) -> bool:
        try:
            self.lower(node)
        except Declined:
            return False
        return True

    def _take(self, operand: fx.Node, desc: MemoryDesc) -> Traced:
        storage = Storage(self, Value(anchored(desc)))
        self._inputs.append((operand, storage, storage.value))
        return Traced(storage)

    def _origin(self, what: str) -> Origin:
        """The model's own line, and not ours."""
        node: Any = self._node
        frames = [(path, line) for path, line in _FRAME.findall(node.stack_trace or "") if _IN_PYTORCH not in path]
        where = f"{os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else node.name
        self._calls += 1
        return Origin(self._calls, node.target.overloadpacket.__name__ if what == "foreign" else what, where)
