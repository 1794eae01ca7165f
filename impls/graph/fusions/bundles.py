"""Bundles: nodes that are kept next to each other, so that their steps may become one composite.

Whether they do is decided once their layouts and buffers are known, so a bundle that no kernel takes costs nothing.
"""

from collections.abc import Hashable

import prims
from prims.graph import Fusion, Node, Rewriter, Value, View

from ..matching import paths_from, unviewed

_POINTWISE = ("binary", "eltwise", "fused", "reorder", "sum")
_DENSE = ("convolution", "inner_product", "matmul")
_MAX_ELEMENTS = 2**22  # beyond these, a launch is a small part of an elementwise kernel's time
MAX_MEMBERS = 256
_MAX_SUMS = _MAX_ALIKE = 4


class SqueezeExcite(Fusion):
    """The mean of each channel, two dense layers on those, and what gates the images with their result."""

    name = "squeeze_excite"
    kinds = ("pooling", "reduction")

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        chain = [node]
        for kinds in (_DENSE, _DENSE, _POINTWISE) if graph.target.features.clusters else ():
            paths = [*paths_from(graph, chain[-1].result)]
            if len(paths) != 1 or paths[0][-1].op.kind not in kinds or graph.is_constant(node.result):
                return
            chain += paths[0]
        is_gated = len(chain) > 1 and chain[-1].result.desc.size == node.inputs.get("src", node.result).desc.size
        if is_gated and not any(map(graph.bundle_of, chain)):
            graph.bundle(self.name, chain)


class Tails(Fusion):
    """A product with what post-ops cannot express: a gradient of an activation, a second result, a bias's gradient, or
    the sums over a batch that its normalization needs, forward or backward."""

    name = "product_tails"

    def run(self, graph: Rewriter) -> None:
        """From the last, since an operation on several products can wait for no earlier one."""
        for node in reversed(graph.nodes()) if graph.target.features.wgmma else ():
            is_product = (
                node.op.kind in ("matmul", "convolution") and getattr(node.op, "prop", "") != "backward_weights"
            )
            if not is_product or node not in graph or node.result.dtype.bits != 16 or graph.is_constant(node.result):
                continue
            for path in paths_from(graph, node.result) if not graph.bundle_of(node) else ():
                if (
                    _may_follow(path[-1], node.result)
                    and not graph.bundle_of(path[-1])
                    and graph.can_merge([node, *path])
                ):
                    longer = ([node, *path, norm] for norm in _norm_gradients(graph, path[-1].result))
                    graph.bundle(self.name, next(filter(graph.can_merge, longer), [node, *path]))
                    break


def _norm_gradients(graph: Rewriter, gradient: Value) -> list[Node]:
    readers = [node for node in graph.ordered(graph.consumers(gradient)) if not graph.bundle_of(node)]
    return [
        each for each in readers if each.op.kind == "batch_normalization" and each.inputs.get("diff_dst") is gradient
    ]


def _may_follow(node: Node, product: Value) -> bool:
    if isinstance(node.op, prims.BatchNormalization):
        return node.op.is_forward and not node.op.global_stats and node.inputs["src"].desc.size == product.desc.size
    whole = [value for value in (*node.inputs.values(), *node.outputs.values()) if value.desc.size >= product.desc.size]
    is_alike = all((value.dtype, value.desc.size) == (product.dtype, product.desc.size) for value in whole)
    return is_alike and node.op.kind in (*_POINTWISE, "reduction")


class AlikeProducts(Fusion):
    """Matmuls of one shape whose inputs come from one node: q, k and v on live weights, and their gradients."""

    name = "alike_products"

    def run(self, graph: Rewriter) -> None:
        families: dict[Hashable, list[Node]] = {}
        for node in graph.nodes() if graph.target.features.wgmma else ():
            if node.op.kind == "matmul" and not graph.bundle_of(node) and not graph.is_constant(node.result):
                shapes = [
                    (name, value.dims, value.dtype) for name, value in (*node.inputs.items(), *node.outputs.items())
                ]
                source = unviewed(graph, node.inputs["src"])
                families.setdefault((graph.producer(source) or source, node.attr, *shapes), []).append(node)
        for family in families.values():
            for start in range(0, len(family) - 1, _MAX_ALIKE):
                if graph.can_merge(part := graph.ordered(family[start : start + _MAX_ALIKE])):
                    graph.bundle(self.name, part)


class ColumnSums(Fusion):
    """An expression on whole rows with the sums of its results' columns, as in the gradient of a normalization."""

    name = "column_sums"
    kinds = ("fused",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        if not getattr(node.op, "axes", ()) or graph.bundle_of(node) or graph.is_constant(node.result):
            return
        paths = [path for value in node.outputs.values() for path in paths_from(graph, value)]
        sums = [path for path in paths if _is_sum(path[-1]) and not graph.bundle_of(path[-1])][:_MAX_SUMS]
        if sums:
            graph.bundle(self.name, graph.ordered({node, *[each for path in sums for each in path]}))


def _is_sum(node: Node) -> bool:
    is_reduction = getattr(node.op, "alg", "") == "sum" or (node.op.kind == "fused" and getattr(node.op, "axes", ()))
    return (
        bool(is_reduction)
        and len(node.inputs) == len(node.outputs) == 1
        and node.result.desc.size in node.inputs[next(iter(node.inputs))].dims
    )


class Foreach(Fusion):
    """The small elementwise operations on either side of a network's critical path: those that need only arguments,
    such as casts of weights, and those that give only results, such as running statistics."""

    name = "foreach"

    def run(self, graph: Rewriter) -> None:
        if graph.target.engine == "cpu":
            return
        depths: dict[Value, int | None] = {}  # how many such operations lie between the arguments and it, if no others
        levels: dict[int, list[Node]] = {}
        for node in graph.nodes():
            before = [depths.get(value, 0) for value in node.inputs.values()]
            depth = None if None in before else max(filter(None, before), default=0)
            if graph.is_constant(node.result) or isinstance(node.op, View) or node.op.kind == "concat":
                depths |= dict.fromkeys(node.outputs.values(), depth)
                continue
            is_small = _is_small(graph, node)
            if is_small and all(_only_returned(graph, value) for value in node.outputs.values()):
                levels.setdefault(-1, []).append(node)
            elif is_small and depth is not None:
                levels.setdefault(depth, []).append(node)
            depths |= dict.fromkeys(node.outputs.values(), depth + 1 if is_small and depth is not None else None)
        for members in levels.values():
            for start in range(0, len(members) - 1, MAX_MEMBERS):
                if graph.can_merge(part := graph.ordered(members[start : start + MAX_MEMBERS])):
                    graph.bundle(self.name, part)


def _is_small(graph: Rewriter, node: Node) -> bool:
    if (
        node.op.kind not in _POINTWISE
        or node.impl
        or node.attr.dropout
        or getattr(node.op, "axes", ())
        or graph.bundle_of(node)
    ):
        return False
    return 0 < node.result.desc.size <= _MAX_ELEMENTS


def _only_returned(graph: Rewriter, value: Value) -> bool:
    return all(isinstance(node.op, View) and _only_returned(graph, node.result) for node in graph.consumers(value))
