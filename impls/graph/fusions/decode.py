"""The fusions that shorten a decode step, whose time between products is mostly that of its launches."""

import math
from collections.abc import Mapping
from typing import Any

import prims
from prims import post_ops
from prims.graph import Fusion, Node, Permute, Reshape, Rewriter, Slice, Value
from prims.kinds.gemm.gated_mlp import ACTIVATIONS
from prims.kinds.gemm.projection import Projection
from prims.kinds.indexing.rope_qkv import RopeQkv

from ..matching import Nodes, is_plain, is_tuned, is_wide_float, source, unviewed

_FEW_ROWS = 8
_MANY_WEIGHTS = 2**22  # Fewer take about as long as a launch, and `gemv` spreads them over more SMs.
_PRODUCTS = ("matmul", "gated_mlp", "projection")
_DEMANDS = {"post_ops", "scales", "zero_points", "deterministic"}


class Projections(Fusion):
    """For a few rows: an RMS norm goes into the prologue of the products that read it, and a gate into the epilogue."""

    name = "projections"

    def run(self, graph: Rewriter) -> None:
        """A projection that is not settled lets no kernel start until all before it have ended. So whatever wrote an
        argument has ended when a node that depends on such a one starts."""
        later: set[Value] = set()
        for node in graph.nodes() if graph.target.features.pdl else ():
            is_later = not later.isdisjoint(node.inputs.values())
            is_product = node.op.kind in ("matmul", "gated_mlp") and node in graph
            if (is_product and _project(graph, node, is_later)) or is_later:
                later.update(node.outputs.values())
        _bridge_gaps(graph)


def _bridge_gaps(graph: Rewriter) -> None:
    """DRAM would idle during the attention that follows a projection, so that one fetches weights for a later one."""
    projections = [node for node in graph.nodes() if isinstance(node.op, Projection)]
    for node, *later in zip(projections, projections[1:], projections[2:], strict=False):
        weights = unviewed(graph, max((each.inputs["weights"] for each in later), key=lambda v: v.desc.size), Permute)
        feeder = graph.producer(unviewed(graph, later[0].inputs["src"], Reshape))
        if feeder and feeder.op.kind == "sdpa" and not (graph.producer(weights) or graph.is_constant(weights)):
            assert isinstance(node.op, Projection)
            op = node.op.replace(upcoming=weights.desc)
            graph.replace([node], [Node(op, node.attr, {**node.inputs, "upcoming": weights}, node.outputs)])


def _project(graph: Rewriter, node: Node, is_later: bool) -> bool:
    assert isinstance(node.op, prims.Matmul | prims.GatedMlp)
    src, matrices = node.inputs["src"], [node.inputs[name] for name in node.op.factors[1:]]
    if node.impl or graph.is_constant(node.result) or not 0 < math.prod(src.dims[:-1]) <= _FEW_ROWS:
        return False
    if src.dtype.name not in ("f16", "bf16") or any(len(value.dims) != 2 or not value.desc.size for value in matrices):
        return False
    if math.prod(matrices[0].dims) < _MANY_WEIGHTS:
        return False
    if node.op.demands or not _DEMANDS.issuperset(node.attr.demands) or node.attr.precomputed_reductions:
        return False
    new = Nodes()
    inputs, eps = _normalized(graph, src, new)
    are_stored = all(
        _is_stored(graph, name, value) for name, value in node.inputs.items() if name.startswith("weights")
    )
    if isinstance(node.op, prims.GatedMlp):
        gated, fields = Value(node.op.intermediate), {"eps": eps, "activation": node.op.activation}
        attr, values = _part(node, src="src", weights="weights_up", weights_gate="weights_gate")
        new.append(_projection(attr, values | inputs, {"dst": gated}, is_settled=are_stored and is_later, **fields))
        attr, values = _part(node, weights="weights_down", dst="dst", **{name: name for name in node.attr.operands()})
        attr = attr.replace(post_ops=node.attr.post_ops)
        new.append(_projection(attr, values | {"src": gated}, node.outputs, is_settled=are_stored))
    else:
        is_settled = are_stored and is_later
        new.append(_projection(node.attr, {**node.inputs, **inputs}, node.outputs, eps=eps, is_settled=is_settled))
    is_alone = len(new) == 1 and eps is None and sum(each.op.kind in _PRODUCTS for each in graph.nodes()) == 1
    if is_alone or not all(_is_fast(graph, each) for each in new if isinstance(each.op, Projection)):
        return False
    graph.replace([node], new)
    _join_gate(graph, node.result)
    return True


def _join_gate(graph: Rewriter, result: Value) -> None:
    """Makes one projection of two on the same input, if the second gates with the first through its post-ops."""
    second = graph.producer(result)
    assert second is not None
    *own, product = second.attr.post_ops or [None]
    if not isinstance(product, post_ops.Binary) or product.alg != "mul" or product.desc.dims != result.dims:
        return
    first = graph.producer(operand := second.inputs[str(product.name)])
    if not (first and isinstance(first.op, Projection) and isinstance(second.op, Projection)):
        return
    gate, up = (second, first) if own else (first, second)
    steps = [*first.attr.post_ops, *own]
    name = next((name for name in ACTIVATIONS if steps == [post_ops.Eltwise(name)]), None)

    def source_of(node: Node) -> tuple:
        assert isinstance(node.op, Projection)
        src, modes = unviewed(graph, node.inputs["src"], Reshape), node.attr.for_arguments({})
        return src, node.inputs.get("norm_scale"), node.op.eps, node.op.weights.dims, modes

    others = (first.inputs.keys() | second.inputs.keys()) - {"src", "norm_scale", product.name}
    is_bare = others <= {"weights", "weights_scale", "weights_zero_point"} and is_wide_float(operand.dtype)
    if name and is_bare and graph.sole_consumer(operand) and source_of(first) == source_of(second):
        (attr, inputs), (gate_attr, gate_inputs) = _part(up, weights="weights"), _part(gate, weights_gate="weights")
        scales, zero_points = {**attr.scales, **gate_attr.scales}, {**attr.zero_points, **gate_attr.zero_points}
        inputs |= gate_inputs | {key: second.inputs[key] for key in ("src", "norm_scale") if key in second.inputs}
        fields = {"eps": second.op.eps, "activation": name, "is_settled": first.op.is_settled and second.op.is_settled}
        joined = _projection(attr.replace(scales=scales, zero_points=zero_points), inputs, second.outputs, **fields)
        if _is_fast(graph, joined):
            graph.replace([first, second], [joined])


def _is_fast(graph: Rewriter, node: Node) -> bool:
    """Constant weights will have whichever layout it asks for."""
    assert isinstance(node.op, Projection)
    constants = [name for name in node.op.matrices if graph.is_constant(node.inputs[name])]
    op = node.op.with_tensors({name: node.inputs[name].desc.with_format("any") for name in constants})
    return is_tuned(op, node.attr, graph.target)


def _is_stored(graph: Rewriter, name: str, value: Value) -> bool:
    """Whether no step of the graph gives these weights or their scales, not even a copy."""
    if graph.is_constant(value):
        return True
    if name.endswith(("_scale", "_zero_point")):
        return graph.producer(value) is None and value.desc == prims.MemoryDesc(value.dims, value.dtype)
    while (view := graph.producer(value)) and isinstance(view.op, Permute | Slice):
        value = view.inputs["src"]
    return view is None and value.desc.is_plain


def _normalized(graph: Rewriter, src: Value, new: Nodes) -> tuple[dict[str, Value], float | None]:
    """The inputs and the eps of a projection that normalizes for itself, if `src` is an RMS norm."""
    value = unviewed(graph, src, Reshape)
    norm = source(graph, value, "layer_normalization", rms=True)
    if not norm or norm.inputs.keys() - {"src", "scale"} or norm.inputs["src"].dtype != src.dtype:
        return {"src": src}, None
    if value.dims[-1] != src.dims[-1] or ("scale" in norm.inputs and norm.inputs["scale"].dims != src.dims[-1:]):
        return {"src": src}, None
    scale = {"norm_scale": norm.inputs["scale"]} if "scale" in norm.inputs else {}
    return {"src": new.reshape(norm.inputs["src"], src.dims), **scale}, norm.op.eps


def _projection(attr: prims.Attr, inputs: Mapping[str, Value], outputs: Mapping[str, Value], **fields: Any) -> Node:
    fields |= {name: value.desc for name, value in {**inputs, **outputs}.items() if name in Projection.FIELDS}
    return Node(Projection(**fields), attr, inputs, outputs)


def _part(node: Node, **names: str) -> tuple[prims.Attr, dict[str, Value]]:
    """Some arguments of a node under new names, with their scales and zero points."""
    pairs = [(new + suffix, old + suffix) for new, old in names.items() for suffix in ("", "_scale", "_zero_point")]
    return node.attr.for_arguments(names), {new: node.inputs[old] for new, old in pairs if old in node.inputs}


class RopeAndCache(Fusion):
    """The rotations of queries and keys by one table, and the writes of keys and values to one set of slots."""

    name = "rope_and_cache"

    def run(self, graph: Rewriter) -> None:
        pending: dict[tuple, Node] = {}  # the last rotation by each table that found no partner
        for node in [node for node in graph.nodes() if node.op.kind == "rope" and is_plain(node)]:
            assert isinstance(node.op, prims.Rope)
            src = node.inputs["src"]
            if graph.is_constant(node.result) or not is_wide_float(src.dtype) or node.result.dtype != src.dtype:
                continue
            tables = [node.inputs.get(name) for name in ("cos", "sin", "positions")]
            key = *tables, node.op.interleaved, src.dims[:-2], src.dims[-1], src.dtype
            if (other := pending.pop(key, None)) and graph.can_merge([other, node]) and _are_independent(other, node):
                _merge(graph, *sorted([other, node], key=lambda each: _write_of(graph, each) is not None))
                continue
            if other:
                _merge(graph, None, other)
            pending[key] = node
        for node in pending.values():
            _merge(graph, None, node)


def _are_independent(*nodes: Node) -> bool:
    return not {value for node in nodes for value in node.inputs.values()} & {node.result for node in nodes}


def _is_cache_write(node: Node, rope: Node) -> bool:
    """A scatter of whole tokens, which at most quantizes them by one scale."""
    if not isinstance(node.op, prims.Scatter) or not node.op.is_forward or node.impl or node.op.axis:
        return False
    src, attr = node.inputs["src"], node.attr
    is_single = all(name == "dst" and not form.axes for name, form in attr.scales.items())
    is_alike = src.dims[:-2] == node.op.indices.dims == rope.result.dims[:-2] and src.dtype == rope.result.dtype
    return is_alike and is_single and not (attr.post_ops or attr.zero_points) and node.result.dtype.is_float


def _write_of(graph: Rewriter, rope: Node) -> Node | None:
    writes = (node for node in graph.consumers(rope.result) if node.inputs.get("src") is rope.result)
    return next((node for node in writes if _is_cache_write(node, rope)), None)


def _merge(graph: Rewriter, queries: Node | None, keys: Node) -> None:
    def fits(*nodes: Node | None) -> bool:
        others = [node for node in nodes if node is not key_write]
        return graph.can_merge([*filter(None, nodes)]) and _are_independent(*filter(None, others))

    key_write, value_write = _write_of(graph, keys), None
    if key_write and not (fits(queries, keys, key_write) and _are_independent(key_write, queries or key_write)):
        key_write = None
    if key_write:
        slots = key_write.inputs["indices"]
        later = [node for node in graph.ordered(graph.consumers(slots)) if node.op.kind == "scatter"]
        at = later.index(key_write)
        for node in later[at + 1 : at + 2] + later[max(at - 1, 0) : at]:
            is_beside = _is_cache_write(node, keys) and node.result.dims[0] == key_write.result.dims[0]
            if is_beside and _are_independent(node, key_write) and fits(queries, keys, key_write, node):
                value_write = node
                break
    if not (queries or key_write):
        return

    inputs = {"keys" if name == "src" else name: value for name, value in keys.inputs.items()}
    outputs, scales = {}, {}
    if queries:
        inputs["queries"], outputs["dst_queries"] = queries.inputs["src"], queries.result
    if not key_write or not graph.sole_consumer(keys.result):
        outputs["dst_keys"] = keys.result
    for name, write in (("key_cache", key_write), ("value_cache", value_write)):
        if write:
            inputs |= {"slots": write.inputs["indices"], name: write.inputs["dst"]}
            outputs[name] = write.result
            if write.attr.scales:
                scales[name], inputs[f"{name}_scale"] = write.attr.scales["dst"], write.inputs["dst_scale"]
    if value_write:
        inputs["values"] = value_write.inputs["src"]
    assert isinstance(keys.op, prims.Rope)
    descs: dict[str, Any] = {name: value.desc for name, value in (inputs | outputs).items() if name in RopeQkv.FIELDS}
    node = Node(RopeQkv(**descs, interleaved=keys.op.interleaved), keys.attr.replace(scales=scales), inputs, outputs)
    graph.replace([*filter(None, (queries, keys, key_write, value_write))], [node])
