"""Copying a tensor to another layout or type."""

from prims.errors import InvalidArguments
from prims.kinds.operation import Argument, Operation, forward_table, given_or, tensor
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes


class Reorder(Operation):
    """dst = src. Between tensors of one type, and with no attributes, every bit is kept.

    `to` is another way to give `dst`: a descriptor, or just a tag. With neither, only the type changes.
    """

    kind = "reorder"
    takes_complex = True
    is_integer_valued = True
    DTYPES = dtypes.ALL
    ARGUMENTS = forward_table(Argument("src"), Argument("dst", is_output=True))

    src: MemoryDesc
    dst: MemoryDesc
    dst_dtype: DType | None

    def __init__(
        self,
        src: MemoryDesc,
        to: MemoryDesc | str | None = None,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        layout = tensor("src", src).like()
        if to is not None and dst is not None:
            raise InvalidArguments(f"give to ({to}) or dst ({dst}), not both")
        if isinstance(to, MemoryDesc):
            dst = given_or("to", to, layout, dst_dtype)
        elif isinstance(to, str):
            layout = MemoryDesc(src.dims, src.dtype, to)
        elif to is not None:
            raise InvalidArguments(f"to must be a tag such as 'nhwc' or a prims.MemoryDesc, not a {type(to).__name__}")
        self._set(prop=self._prop(prop), src=src)
        self._set_dst(dst, dst_dtype, layout, src.dtype)
