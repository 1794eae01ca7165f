"""Joining tensors along an axis."""

from collections.abc import Sequence

from prims.errors import InvalidArguments
from prims.kinds.elementwise.variadic import Variadic, source_descs
from prims.kinds.operation import Argument, axis_index, forward_table, result_dtype
from prims.memory import DTypeLike, MemoryDesc


class Concat(Variadic):
    """dst holds the sources one after another along `axis`.

    It has their `torch.result_type`, and the layout of the first source that is not empty.
    """

    kind = "concat"
    takes_complex = True
    is_integer_valued = True
    ARGUMENTS = forward_table(Argument("srcs"), Argument("dst", is_output=True))

    axis: int

    def __init__(
        self,
        srcs: Sequence[MemoryDesc],
        axis: int = 0,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        srcs = source_descs(srcs)
        first = srcs[0]
        axis = axis_index("axis", axis, first.dims)
        before, after = first.dims[:axis], first.dims[axis + 1 :]
        for index, src in enumerate(srcs):
            if src.ndim != first.ndim or src.dims[:axis] != before or src.dims[axis + 1 :] != after:
                raise InvalidArguments(
                    f"src{index} has dims {src.dims} and src0 has {first.dims}, but they may differ only on axis {axis}"
                )
        dims = (*before, sum(src.dims[axis] for src in srcs), *after)
        model = next((src for src in srcs if src.size), first)
        self._set(prop=self._prop(prop), srcs=srcs, axis=axis)
        self._set_dst(dst, dst_dtype, model.like(dims, first.dtype), result_dtype(*srcs))
