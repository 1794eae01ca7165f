"""Rewrites of AOTAutograd's joint graph, made while a layer's two passes can still be seen together.

A pair saves what our kernels want, which is not what ATen's do. Its dropout is a function of a saved seed, so a
checkpoint that repeats the forward pass drops the same elements.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from prims.torch._tensors import FLOATS
from prims.torch.backend.constants import Constants
from prims.torch.backend.edits import (
    before,
    chain_from,
    insert,
    is_cast,
    is_widening,
    items_of,
    readers_of,
    retype,
    sole_user,
    statistics_dtype,
)
from prims.torch.backend.layouts import Sizes, is_describable, tensors_of
from prims.torch.backend.lowering import normalizations, pointwise, reductions, stencils, views
from prims.torch.backend.pairing_attention import ATTENTIONS, pair_attention

aten = torch.ops.aten

_NORMS = {
    aten.native_layer_norm.default: (normalizations.layer_norm, normalizations.layer_norm_backward),
    aten.native_group_norm.default: (normalizations.group_norm, normalizations.group_norm_backward),
    aten._native_batch_norm_legit_functional.default: (normalizations.batch_norm, normalizations.batch_norm_backward),
    aten._native_batch_norm_legit.no_stats: (normalizations.batch_norm, normalizations.batch_norm_backward),
}
_NORM_GRADIENTS = [getattr(aten, f"native_{name}_norm_backward").default for name in ("layer", "group", "batch")]
_TAPS_IN_A_BYTE = 256


def pair(module: GraphModule, device: torch.device) -> None:
    """Edits the graph in place. A graph for inference has forward passes alone."""
    pairing = _Pairing(module)
    rewrites: dict[Any, Callable[[Node], None]] = {
        **dict.fromkeys(_NORMS, pairing.normalization),
        **dict.fromkeys(ATTENTIONS, lambda node: pair_attention(node, pairing.constants, pairing.draw)),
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
        or not is_describable(fake)
        or free_unbacked_symbols(fake)
        or statically_known_true(fake.numel() == 0)
        for fake in fakes
    )


def _mask_before(backward: Node, pool: Node) -> None:
    """A maximum is one of its inputs. So a ReLU's mask can go on the small gradient, and its result is not saved."""
    x, mask, pooled = pool.args[1], sole_user(backward), items_of(pool, 0)
    if mask and pooled and mask.target == aten.threshold_backward.default and mask.args == (backward, x, 0):
        masked = insert(backward.prev, mask.target, backward.args[1], pooled[0], 0)
        masked.meta = {**mask.meta, "val": masked.meta["val"]}
        backward.update_arg(1, masked)
        mask.replace_all_uses_with(backward)


class _Pairing:
    def __init__(self, module: GraphModule) -> None:
        self._module, self._graph, self.constants = module, module.graph, Constants(Sizes((), ()))
        self._seed: Node | None = None
        self._dropouts = 0
        for node in list(self._graph.nodes):
            if node.target in views.ALIASES:  # autograd's, around what it saves
                node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        self._graph.eliminate_dead_code()
        for node in self._graph.nodes:
            self.constants.visit(node)

    def finish(self) -> None:
        if self._seed is not None:
            fake = self._seed.meta["val"]
            self._seed.args = (2**31 - 1, [self._dropouts, 2])
            self._seed.meta["val"] = fake.new_empty(self._dropouts, 2)
        self._graph.eliminate_dead_code()
        self._module.recompile()

    def normalization(self, node: Node) -> None:
        readers = readers_of(node, 1, 2)
        is_batch_norm = _NORMS[node.target][0] is normalizations.batch_norm
        if not readers or any(each.target not in _NORM_GRADIENTS for each in readers) or node.args[-1] < 0:
            return
        if is_batch_norm and not node.args[-3]:  # not in training
            return
        node.target, backward = _NORMS[node.target]
        for position in (1, 2):
            retype(node, position, statistics_dtype(node))
        for reader in readers:
            reader.target, reader.kwargs = backward, {"eps": node.args[-1]}
            reader.update_arg(1, before(reader.args[1], is_widening))  # so that the narrow input is what is saved
            for position in (3, 4) if is_batch_norm else ():  # the running statistics
                reader.update_arg(position, None)

    def max_pool(self, node: Node) -> None:
        rank, backward = stencils.MAX_POOLS[node.target]
        if not (readers := readers_of(node, 1)) or any(each.target != backward for each in readers):
            return
        if any(isinstance(size, Node) for size in node.args[1]):  # type: ignore[union-attr]
            return
        retype(node, 1, torch.uint8 if stencils.tap_count(rank, node.args[1]) <= _TAPS_IN_A_BYTE else torch.int32)
        node.target, node.args = stencils.max_pool, (rank, *node.args)
        for reader in readers:
            gradient, _, *window, taps = reader.args
            reader.target, reader.args = stencils.max_pool_backward, (rank, gradient, taps, *window)
            _mask_before(reader, node)

    def dropout(self, node: Node) -> None:
        x, probability, is_training = node.args
        if is_training is False or isinstance(probability, Node):
            return
        readers, drawn = readers_of(node, 1), self.draw(node, probability)
        if any(each.target != aten.native_dropout_backward.default for each in readers):
            node.target, node.args = pointwise.dropout_with_mask, (x, *drawn)
            return
        for reader in readers:
            reader.target, reader.args = pointwise.dropout, (reader.args[0], *drawn)
        for item in items_of(node, 0):
            item.target, item.args = pointwise.dropout, (x, *drawn)
        self._graph.eliminate_dead_code(lambda each: each is not node and each not in node.users)

    def cross_entropy(self, node: Node) -> None:
        """The log-probabilities are never stored, nor the logits in a wider type."""
        probabilities, labels, weights, reduction, ignore_index = node.args
        softmax = before(probabilities, is_widening)
        if (
            softmax.target != aten._log_softmax.default
            or weights is not None
            or labels.meta["val"].dtype != torch.int64
        ):
            return
        if softmax.meta["val"].ndim != 2 or softmax.args[1] not in (1, -1):
            return
        chains = [chain_from(reader, is_cast) for reader in readers_of(node, 1)]
        ends = [sole_user(chain[-1]) for chain in chains]
        if any(chain[0].target != aten.nll_loss_backward.default for chain in chains):
            return
        if any(end is None or end.target != aten._log_softmax_backward_data.default for end in ends):
            return

        logits = before(softmax.args[0], lambda each: is_widening(each) or each.target in views.RESHAPES)
        node.target, node.args = reductions.cross_entropy, (logits, labels, reduction, ignore_index)
        row = labels.meta["val"].new_empty(labels.meta["val"].shape, dtype=statistics_dtype(node))
        node.meta["val"] = node.meta["val"][0], row.new_empty(()), row, torch.empty_like(row)
        saved = [insert(node, operator.getitem, node, position) for position in (1, 2, 3)]
        for chain, end in zip(chains, ends, strict=True):
            end.target, end.args = reductions.cross_entropy_backward, (chain[0].args[0], *node.args, *saved)
            reshapes = chain_from(end, lambda each: each.target in views.RESHAPES)
            if (last := sole_user(reshapes[-1])) is not None and is_cast(last):
                for each in reshapes:
                    each.meta["val"] = each.meta["val"].to(last.meta["val"].dtype)

    def draw(self, node: Node, probability: Any) -> tuple[Node, int, float]:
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
