"""Telling the weights of linear layers from other tensors, by their names and shapes."""

import re
from collections.abc import Sequence

from prims.io.entry import Entry

# Tables that are gathered from, and the layers that keep their precision by custom: the output head, which is often
# the embedding itself, and a router, whose small errors would pick other experts.
_NOT_LINEAR = re.compile(
    r"emb|norm|(^|[._])(wte|wpe|shared|ln\w*|relative_attention_bias|attn_rel_b|lm_head|router|gate_inp)\.weight$"
    r"|\.router\.layer\.weight$|^output\.weight$"
)
_WEIGHTS = re.compile(r"(^|[._])weights?$")
_EXPERTS = re.compile(r"(^|\.)experts\.\w+(_proj|_weight)(\.weight)?$|_exps\.weight$|(in|out)put_linear\.weight$")


def is_linear(entry: Entry) -> bool:
    """A matrix of floats that is named as weights are, or a stack of experts."""
    pattern = {2: _WEIGHTS, 3: _EXPERTS}.get(_rank_of_floats(entry))
    return bool(pattern and pattern.search(entry.name) and not _NOT_LINEAR.search(entry.name.lower()))


def is_filter(entry: Entry) -> bool:
    """The weights of a convolution."""
    return _rank_of_floats(entry) in (3, 4, 5) and entry.name.endswith("weight") and not _EXPERTS.search(entry.name)


def names(entries: Sequence[Entry]) -> set[str]:
    """Of all that are linear. In a model with experts, a layer that is just called gate is their router."""
    has_experts = any("experts" in entry.name for entry in entries)
    return {
        each.name for each in entries if is_linear(each) and not (has_experts and each.name.endswith("gate.weight"))
    }


def k_first_names(entries: Sequence[Entry]) -> set[str]:
    """The weights that are stored [..., K, N]. PyTorch's Linear has [N, K].

    Those are GPT-2's layers, whose names other models give to Linear, and the experts of some models. One layer's
    shape may be square, but the fused projection beside it shows which axis is which.
    """
    dims = {entry.name: desc.dims for entry in entries if (desc := entry.desc)}
    found = set()
    if any(name.endswith("c_attn.weight") and len(it) == 2 and it[1] > it[0] for name, it in dims.items()):
        found |= {name for name in dims if re.search(r"(c_attn|q_attn|c_proj|c_fc)\.weight$", name)}
    for name, gate_up in dims.items():
        down = name.removesuffix("gate_up_proj") + "down_proj"
        if len(gate_up) == 3 and dims.get(down) == (gate_up[0], gate_up[2] // 2, gate_up[1]):
            found |= {name, down}
    return found


def _rank_of_floats(entry: Entry) -> int:
    desc = entry.desc
    return desc.ndim if desc and desc.dtype.kind == "float" and desc.dtype.bits >= 16 and desc.size else 0
