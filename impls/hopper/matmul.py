"""f16 and bf16 matmul on Hopper, with each of the three matrices row- or column-major."""

import math
from collections.abc import Iterator

import prims
from prims import codegen

from .choice import Shape
from .product import Axis, HopperProduct, Product, ints, matrix_loader
from .tile import TILE_K


class Matmul(HopperProduct):
    name = "hopper:matmul"
    kind = "matmul"

    def describe(self, op: prims.Matmul, problem: codegen.Problem) -> Product:
        rank = op.dst.ndim
        prims.require(rank <= 5, "dst has {} dims, but a tensor map has at most 5", rank)
        src, weights, dst = (_axes(problem.descs[name].expand_rank(rank)) for name in ("src", "weights", "dst"))
        batch_sizes = [size for size, _ in dst[2:]]
        rows = matrix_loader("src", src[1], src[0], src[2:], batch_sizes)
        columns = matrix_loader("weights", weights[0], weights[1], weights[2:], batch_sizes)

        # The kernel's columns are the ones that are adjacent in dst, so a column-major dst is computed transposed.
        order = problem.descs["dst"].axis_order
        is_column_major = order.index(rank - 2) > order.index(rank - 1)
        if is_column_major:
            rows, columns, dst[0], dst[1] = columns, rows, dst[1], dst[0]
        row_factor, column_factor = (op.weights, op.src) if is_column_major else (op.src, op.weights)
        traffic = 2 * (row_factor.size + op.dst.size) // dst[1][0], 2 * column_factor.size
        return Product(
            "matmul",
            problem,
            Shape(math.prod(batch_sizes), dst[1][0], dst[0][0], -(-op.sum_length // TILE_K), *traffic),
            rows,
            columns,
            column_axis=rank - 2 if is_column_major else rank - 1,
            dst_axes=None if problem.descs["dst"].blocks else dst,
            result_fields=ints(batch_sizes or [1]),
            constants=(("kBatchRank", rank - 2), ("kColumnMajor", is_column_major)),
        )

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dtype, src_tag, weights_tag in (("f16", "ab", "ba"), ("bf16", "ba", "ab")):
            src, weights = prims.MemoryDesc((64, 512), dtype, src_tag), prims.MemoryDesc((512, 64), dtype, weights_tag)
            yield prims.Matmul(src, weights), prims.Attr()


def _axes(desc: prims.MemoryDesc) -> list[Axis]:
    """The last axis first."""
    return list(zip(reversed(desc.dims), reversed(desc.strides), strict=True))
