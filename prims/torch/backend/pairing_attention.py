"""Pairing attention's passes, and finding the causal masks and the grouped heads that a model has spelled out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

import prims.torch.attention  # noqa: F401 (for its operators)
from prims.torch.backend.constants import Constants
from prims.torch.backend.edits import (
    arguments,
    before,
    chain_from,
    insert,
    is_cast,
    items_of,
    readers_of,
    set_result,
    sole_user,
    statistics_dtype,
)
from prims.torch.backend.layouts import unexpanded
from prims.torch.backend.lowering import attention
from prims.torch.backend.lowering.views import RESHAPES

aten = torch.ops.aten

_SYNONYMS = {"queries": "query", "keys": "key", "values": "value", "mask": "attn_mask", "attn_bias": "attn_mask"}
_SYNONYMS |= {"dst": "out", "workspace": "logsumexp"}
_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
ATTENTIONS = {
    getattr(aten, f"_scaled_dot_product_{name}").default: getattr(aten, f"_scaled_dot_product_{name}_backward").default
    for name in _KERNELS
}
ATTENTIONS[torch.ops.prims.sdpa.default] = torch.ops.prims.sdpa_backward.default


def pair_attention(node: Node, constants: Constants, draw: Callable[[Node, float], tuple]) -> None:
    given, backward = _named(node), ATTENTIONS[node.target]
    readers = readers_of(node, *range(1, len(node.meta["val"])))
    if any(each.target != backward for each in readers) or given.get("return_debug_mask"):
        return
    q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
    is_causal, for_mask = given["is_causal"], any(readers_of(each, 3) for each in readers)
    is_grouped = not statically_known_true(q.meta["val"].shape[1] == k.meta["val"].shape[1])
    if (for_mask and (is_causal or is_grouped)) or any(
        isinstance(given[name], Node) for name in ("dropout_p", "scale")
    ):
        return
    if mask in constants and not for_mask:
        mask, is_triangle = _simplest_mask(constants, mask, q, k)
        is_causal = is_causal or is_triangle
    if not for_mask:
        k, v = _shared_heads(k, v, readers)
    inputs = q, k, v, mask, *(draw(node, given["dropout_p"]) if given["dropout_p"] else (None, 0, 0.0))
    options = {"scale": given["scale"], "causal": "top_left" if is_causal else None}

    y = node.meta["val"][0]
    node.target, node.args, node.kwargs = attention.attention, inputs, {**options, "is_training": bool(readers)}
    node.meta["val"] = y, y.new_empty(y.shape[:3], dtype=statistics_dtype(node))
    for item in items_of(node, 1):
        item.meta["val"] = node.meta["val"][1]
    for reader in readers:
        saved = _named(reader)
        reader.args = reader.args[0], saved["out"], saved["logsumexp"], *inputs
        reader.target, reader.kwargs = attention.attention_backward, {**options, "for_mask": for_mask}
    if (seed := given.get("seed")) is not None and not seed.users and seed.op == "call_function":
        node.graph.erase_node(seed)  # a random operator never counts as dead


def _named(node: Node) -> dict[str, Any]:
    return {_SYNONYMS.get(name, name): value for name, value in arguments(node).items()}


def _simplest_mask(constants: Constants, mask: Node, q: Node, k: Node) -> tuple[Node | None, bool]:
    """No mask in place of a constant one that hides nothing, or just the future. The flag says which."""
    with unset_fake_temporarily(), _disable_current_modes():
        values = constants.value(mask)
        values = values[unexpanded(values.stride())]
        values = torch.where(values, 0.0, -torch.inf) if values.dtype == torch.bool else values
        if not values.any():
            return None, False
        rows, columns = q.meta["val"].shape[2], k.meta["val"].shape[2]
        is_square = (
            values.ndim > 1
            and statically_known_true(rows == columns)
            and statically_known_true(rows == values.shape[-1])
        )
        if is_square and (values == values.new_full([values.shape[-1]] * 2, -torch.inf).triu(1)).all():
            return None, True
    return mask, False


def _shared_heads(k: Node, v: Node, readers: Sequence[Node]) -> Sequence[Node]:
    """Grouped-query attention, where the model has repeated each head. The kernel then sums their gradients itself."""
    sources = [_before_repeat(k), _before_repeat(v)]
    paths = [_to_sum_of_repeats(item) for reader in readers for item in items_of(reader, 1, 2) if item.users]
    if None in sources or None in paths:
        return k, v
    heads = [each.meta["val"].shape[1] for each in (*sources, *[path[-1] for path in paths])]
    if not all(isinstance(count, int) and count == heads[0] for count in heads):
        return k, v

    for item, *casts, _, total in paths:
        for each in (item, *casts):
            fake = each.meta["val"]
            each.meta["val"] = torch.empty_like(fake[:, : heads[0]])
        set_result(item.args[0], item.args[1], item.meta["val"])
        total.target, total.args = aten.unsqueeze.default, (each, 2)
        total.meta["val"] = each.meta["val"].unsqueeze(2)
    found = []
    for repeated, source in zip((k, v), sources, strict=True):
        found.append(insert(repeated, aten.squeeze.dim, source, 2))
        if (dtype := repeated.meta["val"].dtype) != source.meta["val"].dtype:
            found[-1] = insert(found[-1], aten._to_copy.default, found[-1], dtype=dtype)
    return found


def _before_repeat(node: Node) -> Any:
    """x[:, :, None], if the node is that expanded along the new axis, with the two axes of heads merged."""
    merged = before(node, is_cast)
    if merged.target not in RESHAPES:
        return None
    expanded = before(merged.args[0], lambda each: each.target == aten.clone.default)
    if expanded.target != aten.expand.default or not _splits_heads(merged, expanded):
        return None
    sizes = expanded.meta["val"].shape
    return expanded.args[0] if _has_shape(expanded.args[0], (*sizes[:2], 1, *sizes[3:])) else None


def _to_sum_of_repeats(item: Node) -> Any:
    """The nodes from a gradient to its sum over the repeats of each head."""
    path = chain_from(item, is_cast)
    if (split := sole_user(path[-1])) is None or split.target not in RESHAPES or not _splits_heads(item, split):
        return None
    total = sole_user(split)
    is_sum = total and total.target == aten.sum.dim_IntList and total.args[1:] == ([2], True) and not total.kwargs
    return [*path, split, total] if is_sum else None


def _splits_heads(merged: Node, split: Node) -> bool:
    sizes = split.meta["val"].shape
    return len(sizes) == 5 and _has_shape(merged, (sizes[0], sizes[1] * sizes[2], *sizes[3:]))


def _has_shape(node: Node, shape: Sequence[Any]) -> bool:
    sizes = node.meta["val"].shape
    return len(sizes) == len(shape) and all(statically_known_true(a == b) for a, b in zip(sizes, shape, strict=True))
