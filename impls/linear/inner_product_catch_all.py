"""The catch-all inner product, which is the catch-all convolution."""

import prims
from prims.kinds.quantizing import SEED

from ..common.catch_all import CatchAll
from ..compose.views import Outer
from .inner_product_nested import as_convolution


class InnerProduct(CatchAll):
    name = "generic:inner_product"
    kind = "inner_product"

    def init(self, op: prims.InnerProduct, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        descs = prims.resolve_layouts(op, attr)
        pinned = op.with_tensors(descs)
        stage = as_convolution(Outer(pinned, attr), pinned)
        pd = prims.PrimitiveDesc(stage.op, target, stage.attr, impl="generic:conv")
        # Axes of size 1 leave each element's logical index, and so its random number, as it is.
        seed = {SEED: prims.Arg(SEED)} if SEED in pd.parameters else {}
        return prims.Plan([prims.Nested(pd, {**stage.args, **seed})], descs)
