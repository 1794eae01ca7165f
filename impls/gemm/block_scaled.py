"""Block formats, such as MXFP4, MXFP8 and NVFP4: a value times its scale is exact in 16 bits.

No GPU before Blackwell and CDNA4 has instructions for them. A scale for every 16 or 32 of K would cost more on the
accumulators than the products do, so it multiplies the values on their way to the 16-bit matrix cores.
"""

from collections.abc import Iterator, Sequence

import prims
from prims import DType
from prims.memory import dtypes
from prims.memory.rounding import limits

from ..compose.builder import PlanBuilder, Policy
from ..compose.nesting import Decomposition, Nesting


def scales_exactly(op: prims.Operation, attr: prims.Attr, name: str, wide: DType) -> bool:
    """Whether a factor has 8-bit scales along K, and `wide` holds each of its values times any of those.

    bf16 has f32's range, so it counts as holding what f32 does. Only products below 2^-126 can lose a bit.
    """
    dtype = op.tensors()[name].dtype
    if (
        not op.scales_on_load(name, attr)
        or name in attr.zero_points
        or max(dtype.bits, attr.scales[name].dtype.bits) > 8
    ):
        return False
    values, scales, room = limits(dtype), limits(attr.scales[name].dtype), limits(wide)
    digits = values.digits + (scales.digits if scales.digits > 1 else 0)
    is_in_range = values.highest * scales.highest <= room.highest and values.least * scales.least >= room.least
    return digits <= room.digits and (wide == dtypes.bf16 or is_in_range)


class BlockScaled(Nesting):
    """src becomes bf16 once, and not in every block that reads it. A weight-only GEMM follows."""

    name = "nested:block_scaled"
    kind = "matmul"

    def decompositions(self, op: prims.Matmul | prims.GroupedMatmul) -> Sequence[Decomposition]:
        return [_widened]

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((72, 1024), "f4_e2m1"), prims.MemoryDesc((1024, 256), "f4_e2m1", "ba")
        scales = {"src": prims.Scale((0, 1), (1, 32), "e8m0"), "weights": prims.Scale((0, 1), (32, 1), "e8m0")}
        yield prims.Matmul(src, weights, dst_dtype="bf16"), prims.Attr(scales=scales)


def _widened(builder: PlanBuilder, op: prims.Matmul | prims.GroupedMatmul) -> None:
    outer, attr = builder.outer, builder.outer.attr
    exact = [name for name in op.factors if scales_exactly(op, attr, name, dtypes.bf16)]
    prims.require(exact or op.src.dtype == dtypes.f4_e2m1, "no factor is in a block format")
    prims.require(op.src.dtype.bits <= 8, "src is {}, which needs no widening", op.src.dtype)
    prims.require(op.weights.dtype.bits <= 8 or op.weights.dtype == dtypes.bf16, "weights is {}", op.weights.dtype)
    for name in op.factors:
        is_plain = not op.scales_on_load(name, attr) and name not in attr.zero_points
        prims.require(name in exact or is_plain, "bf16 would round {} with its scale or zero point", name)

    # Under PDL, a wave of blocks that fit in pairs would start while the reorder holds an SM, and two would share one.
    if builder.target.starts_early:
        builder.policy = Policy(skip=("mma:quantized/*_b2*",))
    tokens = builder.rows("tokens", op.src.dims, dtypes.bf16)
    widen = outer.stage(prims.Reorder, {"src": outer.whole("src"), "dst": tokens})
    others = {name: outer.whole(name) for name in op.tensors() if name != "src"}
    multiply = outer.stage(type(op), {"src": tokens, **others})
    if "src" in attr.scales and "src" not in exact:  # that one waits for the epilogue
        multiply = multiply._replace(
            attr=multiply.attr.replace(scales={**multiply.attr.scales, "src": attr.scales["src"]}),
            args={**multiply.args, "src_scale": prims.Arg("src_scale")},
        )
        widen = widen._replace(attr=widen.attr.replace(scales={}), args={"src": prims.Arg("src"), "dst": tokens.place})
    builder.run(widen, multiply)
