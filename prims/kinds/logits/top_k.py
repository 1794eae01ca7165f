"""The largest elements of each row."""

from prims.errors import InvalidArguments
from prims.kinds.frozen import integer
from prims.kinds.indexing.indexed import INDICES, index_tensor
from prims.kinds.operation import Argument, axis_index, forward_table, given_or, tensor
from prims.kinds.unary import Unary
from prims.memory import DTypeLike, MemoryDesc, dtypes


class TopK(Unary):
    """The `k` largest elements along `axis`, in descending order, and their `indices`.

    NaN is the largest, and of equal elements the one with the lowest index comes first. The backward pass puts
    diff_dst at `indices`, and zeros elsewhere.
    """

    kind = "top_k"
    is_integer_valued = True
    FIXED_TYPES = _ANY_PRECISION = ("indices",)
    ARGUMENTS = forward_table(Argument("src"), Argument("dst", is_output=True), INDICES._replace(is_output=True)) | {
        "backward_data": (Argument("diff_dst"), INDICES, Argument("diff_src", is_output=True))
    }

    k: int
    axis: int
    indices: MemoryDesc

    def __init__(
        self,
        src: MemoryDesc,
        k: int,
        axis: int = -1,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        indices: MemoryDesc | None = None,
        diff_src: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
    ) -> None:
        self._set(k=integer("k", k, 0), axis=axis_index("axis", axis, tensor("src", src).dims))
        if not self.k <= src.dims[self.axis] < 2**31:
            raise InvalidArguments(f"axis {self.axis} of src {src.dims} needs from k = {k} to 2**31 - 1 elements")
        dims = (*src.dims[: self.axis], self.k, *src.dims[self.axis + 1 :])
        self._set_tensors(prop, src, dst, dst_dtype, diff_src, diff_dst, dims)
        self._set(indices=index_tensor("indices", given_or("indices", indices, src.like(dims, dtypes.s64))))

    @property
    def row_length(self) -> int:
        return self.src.dims[self.axis]

    def index_range(self, name: str) -> range | None:
        return range(self.row_length) if name == "indices" and not self.is_forward else None
