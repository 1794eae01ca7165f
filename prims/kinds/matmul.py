"""Matrix multiplication."""

from collections.abc import Mapping

from prims.errors import InvalidArguments
from prims.kinds.operation import (
    Argument,
    Product,
    broadcast_dims,
    forward_table,
    given_or,
    product_dtype,
    require_broadcasts,
    tensor,
)
from prims.memory import DTypeLike, MemoryDesc, dtypes
from prims.memory.tags import Tag


class Matmul(Product):
    """dst[..., M, N] = src[..., M, K] @ weights[..., K, N] + bias.

    Batch dims and the bias broadcast by NumPy's rules. A transposed operand is one with the layout "ba".
    """

    kind = "matmul"
    ARGUMENTS = forward_table(
        Argument("src"),
        Argument("weights"),
        Argument("bias", optional=True, quantizable=False),
        Argument("dst", is_output=True),
    )

    src: MemoryDesc
    weights: MemoryDesc
    bias: MemoryDesc | None
    dst: MemoryDesc

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        a, b = tensor("src", src).dims, tensor("weights", weights).dims
        if len(a) < 2 or len(b) < 2:
            raise InvalidArguments(f"matmul needs two or more dims on each side, but src has {a} and weights {b}")
        if a[-1] != b[-2]:
            raise InvalidArguments(f"K differs: src {a} has {a[-1]} columns, but weights {b} has {b[-2]} rows")
        batch = broadcast_dims(**{"src's batch": a[:-2], "weights' batch": b[:-2]}) if len(a) + len(b) > 4 else ()
        dims = (*batch, a[-2], b[-1])
        if bias is not None:
            require_broadcasts("bias", tensor("bias", bias).dims, "dst", dims)

        dtype = product_dtype(src.dtype, weights.dtype)
        undecided = dst is None and dst_dtype is None and dtype == dtypes.s32
        dst = given_or("dst", dst, src.expand_rank(len(dims)).like(dims, dtype), dst_dtype)
        self._set(prop=self._prop(prop), src=src, weights=weights, bias=bias, dst=dst)
        self._set(dst_dtype=None if undecided else dst.dtype)

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.dst.dims[-2], self.dst.dims[-1], self.src.dims[-1]

    @property
    def sum_length(self) -> int:
        return self.src.dims[-1]

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        desc = self.tensors()[name]
        return k_major(desc) if name == "weights" else MemoryDesc(desc.dims, desc.dtype)

    def carried_axes(self, name: str) -> Mapping[int, int]:
        rank = self.tensors()[name].ndim
        summed = rank - 1 if name == "src" else rank - 2
        return {axis: axis + self.dst.ndim - rank for axis in range(rank) if axis != summed}

    def operation_count(self) -> int:
        return 2 * self.dst.size * self.sum_length


def k_major(weights: MemoryDesc) -> MemoryDesc:
    """[..., K, N] with K innermost, as it is in src. That is the one order that matrix cores take for every type."""
    order = tuple(range(weights.ndim))
    return weights.with_format(Tag(order[:-2] + order[:-3:-1]))
