"""Layout propagation: a result follows its inputs, unless what reads it would then pay for a reorder."""

from collections.abc import Mapping, Sequence

import prims
from prims.graph import Node, Permute, Reshape, Rewriter, Slice, Value, View, view_through
from prims.kinds.operation import Product
from prims.memory.tags import channels_last

from ..common.hardware import VECTOR_BYTES
from ..common.integers import round_up
from .matching import paths_from

_LINE_BYTES, _LONG_ROW, _WORTH_A_GAP = 128, 8, 2**20  # a gap is under one part in the second. The last is in elements
_FILTERS = ("convolution", "deconvolution")
_TRANSPOSING = ("binary", "concat", "eltwise", "prelu", "reorder", "resampling", "sum")
_ACTIVATIONS = ("src", "diff_dst")


class Layouts:
    """Convolutions want channels last, and so does whatever only passes a tensor on to one."""

    def __init__(self, graph: Rewriter, nodes: Sequence[Node]) -> None:
        self._graph, self._channels_last = graph, set[Value]()
        for node in reversed(nodes):
            self._channels_last.update(filtered(node).values())
            if node.result in self._channels_last and isinstance(node.op, prims.Operation | Slice):
                names = node.attr.operands() if isinstance(node.op, Product) else node.inputs
                rank = len(node.result.dims)
                self._channels_last.update(node.inputs[name] for name in names if len(node.inputs[name].dims) == rank)

    def preferred(self, value: Value, natural: prims.MemoryDesc) -> prims.MemoryDesc:
        """What its readers would rather have than `natural`, which may be that itself."""
        if any(is_mask(node, value) for node in self._graph.consumers(value)):
            return prims.MemoryDesc(natural.dims, natural.dtype)
        if value in self._channels_last:
            return natural.with_format(channels_last(natural.ndim))
        return self.pitched(value, self._reshapable(value, natural) or natural)

    def shares_a_reorder(self, value: Value, desc: prims.MemoryDesc) -> bool:
        """Whether one copy with channels last would save several convolutions from each making its own."""
        if not desc.is_plain or desc.strides[1] == 1 or desc.dims[1] == 1:
            return False
        readers = (node for node in self._graph.consumers(value) if value in filtered(node).values())
        return next(readers, None) is not None and next(readers, None) is not None

    def pitched(self, value: Value, desc: prims.MemoryDesc) -> prims.MemoryDesc:
        """With a gap after each row, if a matmul would otherwise copy it to align them: the logits' gradient, say."""
        paths = [path for path in paths_from(self._graph, value) if path[-1].op.kind == "matmul"]
        if not paths or desc.ndim < 2 or desc != prims.MemoryDesc(desc.dims, desc.dtype):
            return desc
        *rows, length = desc.dims
        vector, line = (8 * nbytes // desc.dtype.bits for nbytes in (VECTOR_BYTES, _LINE_BYTES))
        if length % vector == 0 or length < _LONG_ROW * vector or desc.size < _WORTH_A_GAP:
            return desc
        pitch = round_up(length, vector if length < _LONG_ROW * line else line)
        pitched = prims.MemoryDesc((*rows, pitch), desc.dtype).submemory(desc.dims, [0] * desc.ndim)
        views = [[node.op for node in path[:-1]] for path in paths_from(self._graph, value)]
        return pitched if all(view_through(each, pitched) for each in views) else desc  # type: ignore[arg-type]

    def _reshapable(self, value: Value, desc: prims.MemoryDesc, depth: int = 2) -> prims.MemoryDesc | None:
        """A layout under which a later reshape is a view, if under `desc` it is not."""
        for node in self._graph.consumers(value):
            if isinstance(node.op, Reshape) and node.op.of(desc) is None:
                return prims.MemoryDesc(desc.dims, desc.dtype)
            if isinstance(node.op, Permute) and depth:
                inverse: View = node.op.inverse(desc.dims)
                if found := self._reshapable(node.result, node.op.hint(desc), depth - 1):
                    return inverse.hint(found)
        return None


def is_mask(node: Node, value: Value) -> bool:
    """Attention reads its mask along the keys, once for each query."""
    return node.op.kind == "sdpa" and node.inputs.get("mask") is value


def is_across_keys(mask: prims.MemoryDesc) -> bool:
    """As a table of relative positions gives it, with the heads innermost."""
    return (
        mask.is_plain and not mask.may_overlap_itself and mask.ndim > 1 and mask.dims[-1] > 1 and mask.strides[-1] > 1
    )


def filtered(node: Node) -> dict[str, Value]:
    """The activations that a convolution reads."""
    return {name: node.inputs[name] for name in _ACTIVATIONS if name in node.inputs} if node.op.kind in _FILTERS else {}


def natural(node: Node, name: str, inputs: Mapping[str, prims.MemoryDesc]) -> prims.MemoryDesc:
    """The layout of an output: that of the input which it followed in the trace, as that input is now."""
    hint = node.outputs[name].desc.like()
    if (
        node.op.kind in ("matmul", "gemm")
        or name == "dst_scale"
        or (node.op.kind == "inner_product" and hint.ndim == 2)
    ):
        return prims.MemoryDesc(hint.dims, hint.dtype)
    if node.op.kind in _FILTERS and name.endswith(("weights", "bias")):
        return hint
    candidates = filtered(node) or {each: node.inputs[each] for each in inputs}
    models = [each for each, value in candidates.items() if each in inputs and len(value.dims) == hint.ndim]
    if not models:
        return hint
    model = max(models, key=lambda each: (inputs[each].size, not inputs[each].may_overlap_itself))
    traced = node.inputs[model].desc
    # In the trace it may have followed a broadcast, such as the gradient of a mean, which has no layout worth keeping.
    peers = [each for each in models if inputs[each].size == inputs[model].size]
    is_as_traced = all(inputs[each].like() == node.inputs[each].desc.like() for each in peers)
    is_as_traced = is_as_traced and not any(inputs[each].may_overlap_itself for each in peers)
    is_followed = node.op.kind != "reorder" or traced.like(dtype=hint.dtype) == hint
    if is_as_traced or not is_followed or inputs[model].may_overlap_itself:
        return hint
    return inputs[model].like(hint.dims, hint.dtype)


def can_store(node: Node, natural: prims.MemoryDesc, other: prims.MemoryDesc) -> bool:
    """Whether its stores stay coalesced in another layout. Only some kernels transpose through shared memory."""
    return isinstance(node.op, Product) or node.op.kind in _TRANSPOSING or _innermost(natural) == _innermost(other)


def _innermost(desc: prims.MemoryDesc) -> list[int]:
    return [axis for axis in desc.axis_order if desc.dims[axis] > 1][-1:]


def packed(node: Node, name: str, result: prims.MemoryDesc) -> prims.MemoryDesc:
    """The layout in which to store a constant input. That of weights is their kernel's to choose."""
    hint = node.inputs[name].desc
    if name in getattr(node.op, "factors", ())[1:]:
        return hint.with_format("any")
    return result.like(dtype=hint.dtype) if hint.dims == result.dims else hint.like()
