"""A graph or a composite, node by node, each on its own kind's reference."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

import prims
from prims.graph import evaluate, graph_of

from .base import Arguments, Reference


class Graph(Reference):
    name = "reference:graph"

    def compute(self, op: prims.Graph, args: Arguments) -> Mapping[str, NDArray]:
        values = evaluate(op.nodes, {value: args.stored(name) for name, value in op.inputs.items()})
        return {name: values[value] for name, value in op.outputs.items()}


class Composite(Graph):
    name = "reference:composite"

    def compute(self, op: Any, args: Arguments) -> Mapping[str, NDArray]:
        return super().compute(graph_of(op), args)
