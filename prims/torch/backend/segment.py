"""`Segment`: the part of an FX graph that became one `prims.Graph`, and runs as one replay."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from prims.dispatch.execution.arguments import probe_all
from prims.dispatch.execution.invocation import Invocation
from prims.dispatch.primitive import Primitive
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.graph import Graph
from prims.runtime.engine import Engine
from prims.torch._routine import allocator
from prims.torch.backend.layouts import Layout

_address = Tensor.data_ptr


class Segment:
    """It takes tensors in the order of the graph's inputs, and returns new ones, which are the caller's to keep."""

    def __init__(self, graph: Graph, engine: Engine, device: torch.device, results: Sequence[Layout]) -> None:
        self.graph, self.engine, self._empty = graph, engine, allocator(device)
        self._layouts = [(result.shape, result.strides, result.dtype) for result in results]
        self._count, self._lock = len(results), threading.Lock()
        self._invocation: Invocation | None = None

    def run(self, *inputs: Tensor) -> list[Tensor]:
        """Guards have checked their shapes, strides and types, so only their addresses are read here."""
        invocation, empty = self._invocation or self._load(inputs), self._empty
        made = [empty(*layout) for layout in self._layouts]
        tensors = (*inputs, *made)
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function("prims::graph"):
                invocation.enqueue(tensors, tuple(map(_address, tensors)))
        else:
            invocation.enqueue(tensors, tuple(map(_address, tensors)))
        return made[: self._count]

    def _load(self, inputs: Sequence[Tensor]) -> Invocation:
        with self._lock:
            if self._invocation is None:
                self.primitive, probed = Primitive(PrimitiveDesc(self.graph, self.engine)), probe_all(inputs)
                assert probed is not None
                invocation = self.primitive.invocation(dict(zip(self.graph.inputs, inputs, strict=True)), probed[1])
                if invocation.scratch_bytes:
                    self._layouts.append(((invocation.scratch_bytes,), (1,), torch.uint8))
                self._invocation = invocation
            return self._invocation
