"""Common subexpression elimination (CSE), copy elision, and views that would take a copy.

The rewriter itself drops dead nodes.
"""

from collections.abc import Hashable

import prims
from prims.graph import Fusion, Node, Reshape, Rewriter, Update, Value

from ..matching import Nodes, is_plain


class Simplify(Fusion):
    name = "simplify"

    def run(self, graph: Rewriter) -> None:
        seen: dict[Hashable, Node] = {}
        for value in [node.result for node in graph.nodes()]:
            if (node := graph.producer(value)) is None:
                continue
            if _is_idle_copy(graph, node):
                graph.substitute(value, node.inputs["src"])
                continue
            first = seen.setdefault((node.op, node.attr, node.impl, *node.inputs.items()), node)
            if first is not node and first in graph:
                for name, output in node.outputs.items():
                    graph.substitute(output, first.outputs[name])


class Stacks(Fusion):
    """A concat whose axis is split again between its sources becomes one along a new axis, which has its own stride.

    So the sources can be written straight into whatever transposition of the stack is wanted.
    """

    name = "stacks"
    kinds = ("concat",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        assert isinstance(node.op, prims.Concat)
        view, sources, axis = graph.sole_consumer(node.result), [*node.inputs.values()], node.op.axis
        if not view or not isinstance(view.op, Reshape) or not is_plain(node):
            return
        before, after = sources[0].dims[:axis], sources[0].dims[axis:]
        if view.result.dims == (*before, len(sources), *after) and all(
            each.dims == sources[0].dims for each in sources
        ):
            new = Nodes()
            parts = {name: new.reshape(value, (*before, 1, *after)) for name, value in node.inputs.items()}
            op = prims.Concat([part.desc for part in parts.values()], axis, dst=view.result.desc.like())
            new.add(op, node.attr, **parts, dst=view.result)
            graph.replace([node, view], new)


class BatchAxes(Fusion):
    """A matmul takes back the batch axes that were flattened for it, as for `torch.bmm`. Those of heads take a copy."""

    name = "batch_axes"
    kinds = ("matmul",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        view, dims = graph.sole_consumer(node.result), node.result.dims
        if not view or not isinstance(view.op, Reshape) or not is_plain(node) or "bias" in node.inputs:
            return
        batch = view.result.dims[:-2]
        is_split = len(dims) == 3 and len(batch) > 1 and view.result.dims[-2:] == dims[1:]
        if not is_split or any(value.dims[:-2] != dims[:1] for value in node.inputs.values()):
            return
        new, operands = Nodes(), dict[str, Value]()
        for name, value in node.inputs.items():
            flattening, wanted = graph.producer(value), (*batch, *value.dims[1:])
            is_flattened = flattening and isinstance(flattening.op, Reshape) and flattening.inputs["src"].dims == wanted
            operands[name] = flattening.inputs["src"] if flattening and is_flattened else new.reshape(value, wanted)
        if len(new) < len(operands):
            assert isinstance(node.op, prims.Matmul)
            descs = {name: value.desc for name, value in operands.items()} | {"dst": view.result.desc.like()}
            new.add(node.op.replace(**descs), node.attr, **operands, dst=view.result)
            graph.replace([node, view], new)


def _is_idle_copy(graph: Rewriter, node: Node) -> bool:
    """A copy that changes neither type nor layout, or that is only copied again to where it is stored."""
    if node.op.kind != "reorder" or not is_plain(node) or (src := node.inputs["src"]).dtype != node.result.dtype:
        return False
    is_stored = all(isinstance(reader.op, Update) for reader in graph.consumers(node.result))
    return is_stored or (src.desc.is_dense and src.desc.like() == node.result.desc.like())
