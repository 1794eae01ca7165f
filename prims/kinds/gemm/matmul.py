"""Matrix multiplication."""

from collections.abc import Mapping

from prims.errors import InvalidArguments
from prims.kinds.operation import Product, broadcast_dims, product_dtype, product_table, require_broadcasts, tensor
from prims.memory import DTypeLike, MemoryDesc, dtypes
from prims.memory.tags import Tag


class MatrixProduct(Product):
    """What matmul and gemm have in common."""

    def _infer(
        self, shapes: Mapping[str, tuple[int, ...]], bias: MemoryDesc | None, dst: MemoryDesc | None, dtype: DTypeLike
    ) -> None:
        """Sets the bias and dst. `shapes` has the factors' dims as they are multiplied, by their names in messages."""
        (first, a), (second, b) = shapes.items()
        if len(a) < 2 or len(b) < 2:
            raise InvalidArguments(
                f"{self.kind} needs two or more dims on each side, but {first} has {a} and {second} {b}"
            )
        if a[-1] != b[-2]:
            raise InvalidArguments(f"K differs: {first} {a} has {a[-1]} columns, but {second} {b} has {b[-2]} rows")
        batches = {name + ("' batch" if name[-1] == "s" else "'s batch"): dims[:-2] for name, dims in shapes.items()}
        dims = (*(broadcast_dims(**batches) if len(a) + len(b) > 4 else ()), a[-2], b[-1])
        if bias is not None:
            require_broadcasts("bias", tensor("bias", bias).dims, "dst", dims)

        left, right, *_ = (getattr(self, name) for name in self.factors)
        self._set(bias=bias)
        self._set_dst(dst, dtype, left.expand_rank(len(dims)).like(dims), product_dtype(left.dtype, right.dtype))

    def carried_axes(self, name: str) -> Mapping[int, int]:
        rank, result_rank = self.tensors()[name].ndim, self.tensors()["dst"].ndim
        summed = rank - 1 if name == self.factors[0] else rank - 2
        return {axis: axis + result_rank - rank for axis in range(rank) if axis != summed}

    def operation_count(self) -> int:
        return 2 * self.tensors()["dst"].size * self.sum_length


class Matmul(MatrixProduct):
    """dst[..., M, N] = src[..., M, K] @ weights[..., K, N] + bias.

    Batch dims and the bias broadcast by NumPy's rules. A transposed operand is one with the layout "ba".
    """

    kind = "matmul"
    takes_complex = True
    DTYPES = dtypes.IN_MATMULS
    ARGUMENTS = product_table("src", "weights")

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
        self._set(prop=self._prop(prop), src=tensor("src", src), weights=tensor("weights", weights))
        self._infer({"src": src.dims, "weights": weights.dims}, bias, dst, dst_dtype)

    @property
    def parameter_dims(self) -> tuple:
        return self.weights.dims if len(self.weights.dims) == 2 else ()  # a batch of them is an activation

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.dst.dims[-2], self.dst.dims[-1], self.src.dims[-1]

    @property
    def sum_length(self) -> int:
        return self.src.dims[-1]

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        desc = self.tensors()[name]
        return k_major(desc) if name == "weights" else MemoryDesc(desc.dims, desc.dtype)


def k_major(weights: MemoryDesc) -> MemoryDesc:
    """[..., K, N] with K innermost, as it is in src. That is the one order that matrix cores take for every type."""
    order = tuple(range(weights.ndim))
    return weights.with_format(Tag(order[:-2] + order[:-3:-1]))
