"""Graphs of operations, and what a fusion or a front end needs of them. docs/guide/graphs.md is the guide."""

from prims.graph.composites import graph_of
from prims.graph.foreign import Foreign
from prims.graph.fusion import Fusion, fusions
from prims.graph.graph import MAX_NODES, Graph
from prims.graph.nodes import Literal, Node, Origin, Update, Value
from prims.graph.picture import svg
from prims.graph.reference import evaluate
from prims.graph.rewriter import Rewriter
from prims.graph.schedule import Schedule, Step, Stored
from prims.graph.sizes import Flat, replayed
from prims.graph.views import Broadcast, Permute, Reshape, Slice, Strided, View, anchored, at_origin, span, view_through

__all__ = [
    "MAX_NODES",
    "Broadcast",
    "Flat",
    "Foreign",
    "Fusion",
    "Graph",
    "Literal",
    "Node",
    "Origin",
    "Permute",
    "Reshape",
    "Rewriter",
    "Schedule",
    "Slice",
    "Step",
    "Stored",
    "Strided",
    "Update",
    "Value",
    "View",
    "anchored",
    "at_origin",
    "evaluate",
    "fusions",
    "graph_of",
    "replayed",
    "span",
    "svg",
    "view_through",
]
