"""Grouped matmul with narrow weights, on the quantized GEMMs."""

from collections.abc import Iterator

import prims
from prims import MemoryDesc
from prims.dispatch.impl import Trial

from ...common.integers import round_up
from .. import block_scaled, mixed_input
from ..groups import side_by_side
from ..mma.self_test import is_proven
from ..sm90.launches import HopperImpl
from ..weight_only import matmul, sm90_cost
from ..weight_only.sm90 import QuantizedGemm, require_many_rows


class HopperQuantized(HopperImpl):
    name = "hopper:grouped_quantized"
    kind = "grouped_matmul"

    def instances(self, op: prims.GroupedMatmul, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        matmul.require_narrow_weights(op, attr)
        # TMA would load those along the rows, and a box must start on 16 bytes.
        prims.require(not op.scales_on_load("src", attr), "src's scale varies along K")
        rows, columns = side_by_side(op)
        require_many_rows(op.src, rows)
        gemm = QuantizedGemm(op, attr, target)
        work = sm90_cost.Work(round_up(rows, 16), columns, op.sum_length, op.weights.dtype.bits, gemm.row)
        whole = [choice for choice in sm90_cost.rank(work, target) if not choice.tile.splits_k]
        # A tile narrows to a group's rows in steps of 64.
        return (gemm.plan(choice) for choice in whole if choice.tile.n < 64 or choice.tile.n % 64 == 0)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        return _examples()


class Quantized(matmul.Quantized):
    name = "mma:grouped_quantized"
    kind = "grouped_matmul"

    def self_test(self, pd: prims.PrimitiveDesc) -> Trial | None:
        if is_proven(pd.target):
            return None
        op = _problem(pd.desc("src").dtype.name, pd.desc("weights").dtype.name, "any")
        return Trial(op, prims.Attr(scales={"weights": prims.Scale((0, 1, 2), (1, 128, 1), "bf16")}), self.name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        return _examples()


class MixedInput(mixed_input.MixedInput):
    name = "mma:grouped_mixed_input"
    kind = "grouped_matmul"

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        return _examples()


class BlockScaled(block_scaled.BlockScaled):
    name = "nested:grouped_block_scaled"
    kind = "grouped_matmul"

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        scales = {"src": prims.Scale((0, 1), (1, 32), "e8m0"), "weights": prims.Scale((0, 1, 2), (1, 32, 1), "e8m0")}
        yield _problem("f4_e2m1", "f4_e2m1", "acb"), prims.Attr(scales=scales)


def _problem(src: str, weights: str, layout: str) -> prims.GroupedMatmul:
    offsets = MemoryDesc((3,), "s32")
    return prims.GroupedMatmul(MemoryDesc((72, 256), src), MemoryDesc((3, 256, 160), weights, layout), offsets)


def _examples() -> Iterator[tuple[prims.Operation, prims.Attr]]:
    """int4 with zero points, and MXFP4."""
    axes = 0, 1, 2
    scales, zeros = prims.Scale(axes, (1, 128, 1), "f16"), prims.ZeroPoint(axes, (1, 128, 1), "u4")
    yield _problem("f16", "u4", "any"), prims.Attr(scales={"weights": scales}, zero_points={"weights": zeros})
    yield _problem("bf16", "f4_e2m1", "acb"), prims.Attr(scales={"weights": prims.Scale(axes, (1, 32, 1), "e8m0")})
