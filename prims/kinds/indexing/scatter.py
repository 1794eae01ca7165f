"""Writing slices at indices, as appending to a KV cache does."""

from prims.errors import InvalidArguments
from prims.kinds.indexing.indexed import INDICES, Indexed
from prims.kinds.operation import Argument, forward_table, given_or, gradient_like, tensor
from prims.memory import DType, DTypeLike, MemoryDesc


class Scatter(Indexed):
    """dst[indices] = src along `axis`, in place. A negative index skips its slice, and of equal ones the last wins.

    Attributes apply to the elements that are written. The backward pass gives the gradient of src, which is 0 for a
    slice that was skipped or overwritten.
    """

    kind = "scatter"
    _INDEXED, _SLICES = "dst", "src"
    ARGUMENTS = forward_table(Argument("src"), INDICES, Argument("dst", is_output=True, accumulates=True)) | {
        "backward_data": (Argument("diff_dst"), INDICES, Argument("diff_src", is_output=True))
    }

    src: MemoryDesc
    dst: MemoryDesc
    dst_dtype: DType
    diff_src: MemoryDesc | None
    diff_dst: MemoryDesc | None

    def __init__(
        self,
        src: MemoryDesc,
        indices: MemoryDesc,
        axis: int = 0,
        *,
        dst: MemoryDesc,
        prop: str = "forward_inference",
        dst_dtype: DTypeLike = None,
        diff_src: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
    ) -> None:
        dims = self._set_indices(tensor("dst", dst), indices, axis)
        if tensor("src", src).dims != dims:
            raise InvalidArguments(
                f"src has dims {src.dims}, but indices {indices.dims} on axis {self.axis} of {dst.dims} need {dims}"
            )
        self._set(prop=self._prop(prop), src=src, dst=given_or("dst", dst, dst, dst_dtype), dst_dtype=dst.dtype)
        self._set_optional("diff_dst", diff_dst, dst.like())
        self._set_gradient("diff_src", diff_src, gradient_like(src, (self.diff_dst or src).dtype))

    def index_range(self, name: str) -> range | None:
        return range(-1, self.axis_size) if name == "indices" else None
