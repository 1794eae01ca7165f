"""Rewrites of AOTAutograd's joint graph, made while a layer's two passes can still be seen together.

A pair saves what our kernels want, which is not what ATen's do. Its dropout is a function of a saved seed, so a
checkpoint that repeats the forward pass drops the same elements.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from prims.torch.backend.constants import Constants
from prims.torch.backend.layouts import FLOATS, Sizes, tensors_of
from prims.torch.backend.lowering import attention, normalizations, pointwise, reductions, stencils, views

aten = torch.ops.aten

_NORMS = {
    aten.native_layer_norm.default: (normalizations.layer_norm, normalizations.layer_norm_backward),
    aten.native_group_norm.default: (normalizations.group_norm, normalizations.group_norm_backward),
    aten._native_batch_norm_legit_functional.default: (normalizations.batch_norm, normalizations.batch_norm_backward),
    aten._native_batch_norm_legit.no_stats: (normalizations.batch_norm, normalizations.batch_norm_backward),
}
_NORM_GRADIENTS = [getattr(aten, f"native_{name}_norm_backward").default for name in ("layer", "group", "batch")]
_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
_ATTENTIONS = {
    getattr(aten, f"_scaled_dot_product_{name}").default: getattr(aten, f"_scaled_dot_product_{name}_backward").default
    for name in _KERNELS
}
_TAPS_IN_A_BYTE = 256


def pair(module: GraphModule, device: torch.device) -> None:
    """Edits the graph in place. A graph for inference has forward passes alone."""
    pairing = _Pairing(module)
    rewrites: dict[Any, Callable[[Node], None]] = {
        **dict.fromkeys(_NORMS, pairing.normalization),
        **dict.fromkeys(_ATTENTIONS, pairing.attention),
        **dict.fromkeys(stencils.MAX_POOLS, pairing.max_pool),
        aten.native_dropout.default: pairing.dropout,
        aten.nll_loss_forward.default: pairing.cross_entropy,
    }
    for node in list(module.graph.nodes):
        if node.target in rewrites and _is_eligible(node, device):
            rewrites[node.target](node)
    pairing.finish()


def _is_eligible(node: Node, device: torch.device) -> bool:
    """Nothing could run a pair that failed to lower, so whatever would make it fail is ruled out here."""
    fakes = [tensors_of(node)[0], *[fake for each in node.all_input_nodes for fake in tensors_of(each)]]
    return fakes[0].dtype in FLOATS and not any(
        fake.device != device
        or fake.is_neg()
        or free_unbacked_symbols(fake)
        or statically_known_true(fake.numel() == 0)
        for fake in fakes
    )


class _Pairing:
    def __init__(self, module: GraphModule) -> None:
        self._module, self._graph, self._constants = module, module.graph, Constants(Sizes((), ()))
        self._seed: Node | None = None
        self._dropouts = 0
        for node in list(self._graph.nodes):
            if node.target in views.ALIASES:  # autograd's, around what it saves
                node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        self._graph.eliminate_dead_code()
        for node in self._graph.nodes:
            self._constants.visit(node)

    def finish(self) -> None:
        if self._seed is not None:
            fake = self._seed.meta["val"]
            self._seed.args = (2**31 - 1, [self._dropouts, 2])
            self._seed.meta["val"] = fake.new_empty(self._dropouts, 2)
        self._graph.eliminate_dead_code()
        self._module.recompile()

    def normalization(self, node: Node) -> None:
        readers = _readers(node, 1, 2)
        is_batch_norm = _NORMS[node.target][0] is normalizations.batch_norm
        if not readers or any(each.target not in _NORM_GRADIENTS for each in readers):
            return
        if is_batch_norm and not node.args[-3]:  # not in training
            return
        node.target, backward = _NORMS[node.target]
        for position in (1, 2):
            _retype(node, position, _statistics_dtype(node))
        for reader in readers:
            reader.target, reader.kwargs = backward, {"eps": node.args[-1]}

    def max_pool(self, node: Node) -> None:
        rank, backward = stencils.MAX_POOLS[node.target]
        if not (readers := _readers(node, 1)) or any(each.target != backward for each in readers):
            return
        if any(isinstance(size, Node) for size in node.args[1]):  # type: ignore[union-attr]
            return
        _retype(node, 1, torch.uint8 if stencils.tap_count(rank, node.args[1]) <= _TAPS_IN_A_BYTE else torch.int32)
        node.target, node.args = stencils.max_pool, (rank, *node.args)
        for reader in readers:
            gradient, _, *window, taps = reader.args
            reader.target, reader.args = stencils.max_pool_backward, (rank, gradient, taps, *window)

    def dropout(self, node: Node) -> None:
        x, probability, is_training = node.args
        if is_training is False or isinstance(probability, Node):
            return
        readers, drawn = _readers(node, 1), self._draw(node, probability)
        if any(each.target != aten.native_dropout_backward.default for each in readers):
            node.target, node.args = pointwise.dropout_with_mask, (x, *drawn)
            return
        for reader in readers:
            reader.target, reader.args = pointwise.dropout, (reader.args[0], *drawn)
        for item in _items(node, 0):
            item.target, item.args = pointwise.dropout, (x, *drawn)
        self._graph.eliminate_dead_code(lambda each: each is not node and each not in node.users)

    def attention(self, node: Node) -> None:
        given, backward = _arguments(node), _ATTENTIONS[node.target]
        readers = _readers(node, *range(1, len(node.meta["val"])))
        if any(each.target != backward for each in readers) or given.get("return_debug_mask"):
            return
        q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_bias", given.get("attn_mask"))
        is_causal, for_mask = given["is_causal"], any(_readers(each, 3) for each in readers)
        if (for_mask and is_causal) or isinstance(given["dropout_p"], Node):
            return
        if mask is not None and not for_mask:
            mask, is_triangle = self._simplest_mask(mask, q, k)
            is_causal = is_causal or is_triangle
        inputs = q, k, v, mask, *(self._draw(node, given["dropout_p"]) if given["dropout_p"] else (None, 0, 0.0))
        options = {"scale": given["scale"], "causal": "top_left" if is_causal else None}

        y = node.meta["val"][0]
        node.target, node.args, node.kwargs = attention.attention, inputs, {**options, "is_training": bool(readers)}
        node.meta["val"] = y, y.new_empty(y.shape[:3], dtype=_statistics_dtype(node))
        for item in _items(node, 1):
            item.meta["val"] = node.meta["val"][1]
        for reader in readers:
            saved = _arguments(reader)
            reader.args = reader.args[0], saved["out"], saved["logsumexp"], *inputs
            reader.target, reader.kwargs = attention.attention_backward, {**options, "for_mask": for_mask}

    def cross_entropy(self, node: Node) -> None:
        """The log-probabilities are never stored, nor the logits in a wider type."""
        probabilities, labels, weights, reduction, ignore_index = node.args
        softmax = _before(probabilities, _is_widening)
        if (
            softmax.target != aten._log_softmax.default
            or weights is not None
            or labels.meta["val"].dtype != torch.int64
        ):
            return
        if softmax.meta["val"].ndim != 2 or softmax.args[1] not in (1, -1):
            return
        chains = [_chain(reader, _is_cast) for reader in _readers(node, 1)]
        ends = [_sole_user(chain[-1]) for chain in chains]
        if any(chain[0].target != aten.nll_loss_backward.default for chain in chains):
            return
        if any(end is None or end.target != aten._log_softmax_backward_data.default for end in ends):
            return

        logits = _before(softmax.args[0], lambda each: _is_widening(each) or each.target in views.RESHAPES)
        node.target, node.args = reductions.cross_entropy, (logits, labels, reduction, ignore_index)
        row = labels.meta["val"].new_empty(labels.meta["val"].shape, dtype=_statistics_dtype(node))
        node.meta["val"] = node.meta["val"][0], row.new_empty(()), row, torch.empty_like(row)
        saved = [self._item(node, position) for position in (1, 2, 3)]
        for chain, end in zip(chains, ends, strict=True):
            end.target, end.args = reductions.cross_entropy_backward, (chain[0].args[0], *node.args, *saved)
            reshapes = _chain(end, lambda each: each.target in views.RESHAPES)
            if (last := _sole_user(reshapes[-1])) is not None and _is_cast(last):
                for each in reshapes:
                    each.meta["val"] = each.meta["val"].to(last.meta["val"].dtype)

    def _simplest_mask(self, mask: Node, q: Node, k: Node) -> tuple[Node | None, bool]:
        """No mask in place of a constant one that hides nothing, or just the future. The flag says which."""
        if mask not in self._constants:
            return mask, False
        with unset_fake_temporarily(), _disable_current_modes():
            values = self._constants.value(mask)
            values = values[tuple([slice(None) if stride else slice(1) for stride in values.stride()])]
            if not values.any():
                return None, False
            rows, columns = q.meta["val"].shape[2], k.meta["val"].shape[2]
            is_square = statically_known_true(rows == columns) and statically_known_true(rows == values.shape[-1])
            if is_square and (values == values.new_full([values.shape[-1]] * 2, -torch.inf).triu(1)).all():
                return None, True
        return mask, False

    def _draw(self, node: Node, probability: Any) -> tuple[Node, int, float]:
        """The arguments of one more dropout. One call of the generator serves the whole graph."""
        if self._seed is None:
            fake = tensors_of(node)[0].new_empty((), dtype=torch.int32)
            with self._graph.inserting_before(next(each for each in self._graph.nodes if each.op != "placeholder")):
                self._seed = self._graph.call_function(
                    aten.randint.default, (), {"dtype": fake.dtype, "device": fake.device}
                )
            self._seed.meta |= {"val": fake, "recompute": CheckpointPolicy.MUST_SAVE, "ac_graph_id": 0}
        self._dropouts += 1
        return self._seed, self._dropouts - 1, float(probability)

    def _item(self, node: Node, position: int) -> Node:
        with self._graph.inserting_after(node):
            item = self._graph.call_function(operator.getitem, (node, position))
        item.meta = {**node.meta, "val": node.meta["val"][position]}
        return item


def _arguments(node: Node) -> dict[str, Any]:
    """By their names in the schema, with the defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    positional = dict(zip([each.name for each in schema], node.args, strict=False))
    return {each.name: each.default_value for each in schema} | positional | dict(node.kwargs)


def _items(node: Node, *positions: int) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem and user.args[1] in positions]


def _readers(node: Node, *positions: int) -> Sequence[Node]:
    """The nodes that read any of these results."""
    return list(dict.fromkeys(reader for item in _items(node, *positions) for reader in item.users))


def _statistics_dtype(node: Node) -> torch.dtype:
    return torch.promote_types(tensors_of(node)[0].dtype, torch.float32)


def _retype(node: Node, position: int, dtype: torch.dtype) -> None:
    values = list(node.meta["val"])
    values[position] = torch.empty_like(values[position], dtype=dtype)
    node.meta["val"] = tuple(values)
    for item in _items(node, position):
        item.meta["val"] = values[position]


def _is_cast(node: Any) -> bool:
    if node.target != aten._to_copy.default:
        return False
    before, after = node.args[0].meta["val"], node.meta["val"]
    return before.device == after.device and before.dtype in FLOATS and after.dtype in FLOATS


def _is_widening(node: Any) -> bool:
    return _is_cast(node) and node.args[0].meta["val"].itemsize < node.meta["val"].itemsize


def _before(node: Any, is_skipped: Callable[[Node], bool]) -> Any:
    while is_skipped(node):
        node = node.args[0]
    return node


def _sole_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _chain(node: Node, is_link: Callable[[Node], bool]) -> list[Node]:
    """The node, and then each sole user for as long as it is a link."""
    chain = [node]
    while (user := _sole_user(chain[-1])) is not None and is_link(user):
        chain.append(user)
    return chain
