"""FlashAttention-3 and flash-decoding on Hopper, forward and backward."""

from collections.abc import Iterator

import prims

from ...common.instanced import Instanced
from ..arguments import ATTRS
from ..flash import Attention, ragged_examples
from . import backward, forward
from .common import as_pairs, is_mappable


class Sdpa(Instanced):
    name = "hopper:sdpa"
    kind = "sdpa"
    needs = ("wgmma",)
    attrs = ATTRS

    def instances(self, op: prims.Sdpa, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        attention = Attention(op, attr)
        prims.require(op.factor_dtype.bits == 16, "queries is {}, needs f16 or bf16", op.queries.dtype)
        if has_codes := op.keys.dtype in forward.CODES:
            _require_codes(attention)
        if op.page_table:
            prims.require(op.keys.dims[2] % 8 == 0, "its pages of {} keys are no multiple of 8", op.keys.dims[2])
        for name in ["queries", *["keys", "values"] * (not has_codes), *["diff_dst"] * (not op.is_forward)]:
            desc = attention.descs[name]
            prims.require(
                attention.is_plain(name), "{} is {}, needs plain {} without scales", name, desc, op.factor_dtype
            )
            prims.require(
                is_mappable(attention.views[name]), "{} is {}, needs contiguous heads, 16 bytes apart", name, desc
            )
        yield from (forward if op.is_forward else backward).plans(attention, target)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for size in (64, 128, 256, 320, 576):
            tensor = prims.MemoryDesc((1, 2, 512, size), "bf16")
            for prop in ("forward_training", "backward"):
                yield prims.Sdpa(tensor, tensor, tensor, prop=prop), prims.Attr()
        yield from ragged_examples()


def _require_codes(attention: Attention) -> None:
    """What the converters take."""
    op, attr, sizes = attention.op, attention.attr, attention.sizes
    prims.require(op.is_forward and not attention.is_wide, "fp8 keys need the forward pass, and heads of up to 256")
    prims.require(op.values.dtype == op.keys.dtype, "keys is {}, but values is {}", op.keys.dtype, op.values.dtype)
    prims.require(sizes.head_size % 32 == sizes.value_size % 32 == 0, "fp8 heads must be multiples of 32 wide")
    allowed = {1} if op.page_table or op.cu_seqlens_k else {0, 1}
    for name in ("keys", "values"):
        desc, form = attention.descs[name], attr.scales.get(name)
        is_by_head = form is None or form.varying_axes(name, desc).keys() <= allowed
        prims.require(is_by_head and name not in attr.zero_points, "{} may have only a scale, one for a head", name)
        is_paired = desc.is_plain and desc.strides[-1] == 1 and all(stride % 2 == 0 for stride in desc.strides[:-1])
        fits = is_paired and is_mappable(as_pairs(attention.views[name]))
        prims.require(fits, "{} is {}, needs contiguous heads, 16 bytes apart", name, desc)
