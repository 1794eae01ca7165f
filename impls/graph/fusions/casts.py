"""Casts between floats, absorbed by a neighbour that reads or writes any type. Mixed precision has many."""

import prims
from prims.graph import Fusion, Node, Permute, Reshape, Rewriter, Value, View

from ..matching import Nodes, is_wide_float, source

_NORMALIZATIONS = ("batch_normalization", "group_normalization", "layer_normalization")
_WITHOUT_EPILOGUE = ("pooling", "reduction", "resampling")


class Widening(Fusion):
    """A kernel that computes in f32 reads the narrow tensor itself."""

    name = "widening_casts"
    kinds = (*_NORMALIZATIONS, "pooling", "reduction", "resampling", "rope")

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        op, new, narrow = node.op, Nodes(), {}
        assert isinstance(op, prims.Operation)
        for name in [name for name in ("src", "diff_dst") if name in node.inputs and not node.impl]:
            value, views = node.inputs[name], list[Node]()
            while (view := graph.producer(value)) and isinstance(view.op, Reshape | Permute):
                value, views = view.inputs["src"], [view, *views]
            if (cast := source(graph, value, "reorder")) and _widens(value := cast.inputs["src"], cast.result):
                for view in views:
                    value = new.add(view.op, src=value)
                narrow[name] = value
        if not narrow:
            return
        outputs = {name: value.desc.like() for name, value in node.outputs.items()}
        narrowed = op.with_tensors({name: value.desc for name, value in narrow.items()} | outputs)
        if narrowed.real_dtype() == op.real_dtype():
            new.append(Node(narrowed, node.attr, {**node.inputs, **narrow}, node.outputs))
            graph.replace([node], new)


class Results(Fusion):
    """An output that is only cast is stored in that type: a gradient of parameters, or one with no epilogue."""

    name = "result_casts"
    kinds = (*_NORMALIZATIONS, *_WITHOUT_EPILOGUE, "convolution", "deconvolution", "inner_product")

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        op, new, old, outputs = node.op, Nodes(), [node], dict(node.outputs)
        assert isinstance(op, prims.Operation)
        if node.impl or node.attr.demands or graph.is_constant(node.result):
            return
        for name, value in node.outputs.items():
            is_open = (name.startswith("diff_") and name != "diff_src") or op.kind in _WITHOUT_EPILOGUE
            path = _to_cast(graph, value) if is_open and name not in node.inputs and name != "workspace" else []
            if path:
                old, outputs[name] = [*old, *path], Value(value.desc.like(dtype=path[-1].result.dtype))
                views, cast = [each for each in path if isinstance(each.op, View)], path[-1]
                outputs[name] = seen = outputs[name] if views else cast.result
                for view in views:
                    seen = new.add(view.op, src=seen, **({"dst": cast.result} if view is views[-1] else {}))
        retyped = (
            op.with_tensors({name: value.desc.like() for name, value in outputs.items()}) if len(old) > 1 else None
        )
        if retyped and retyped.real_dtype() == op.real_dtype():
            graph.replace(old, [Node(retyped, node.attr, node.inputs, outputs), *new])


def _widens(narrow: Value, wide: Value) -> bool:
    return is_wide_float(narrow.dtype) and narrow.dtype.bits < wide.dtype.bits


def _to_cast(graph: Rewriter, value: Value) -> list[Node]:
    """The views and casts that alone read it, up to the last cast. Under autocast, a sum goes to 16 bits and back."""
    path: list[Node] = []
    while (node := graph.sole_consumer(path[-1].result if path else value)) and isinstance(node.op, Reshape | Permute):
        path.append(node)
    is_cast = node and source(graph, node.result, "reorder") and is_wide_float(value.dtype)
    return [*path, node, *_to_cast(graph, node.result)] if node and is_cast and node.result.dtype != value.dtype else []
