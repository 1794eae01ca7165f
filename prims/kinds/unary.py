"""The base of the kinds that turn one tensor into another, by default of the same dims, and have a gradient."""

from prims.kinds.operation import FORWARD, Argument, Operation, forward_table, given_or, not_in_pass, tensor
from prims.memory import DType, DTypeLike, MemoryDesc

FORWARD_ARGUMENTS = forward_table(Argument("src", may_alias="dst"), Argument("dst", is_output=True))


def backward_arguments(saved: str) -> tuple[Argument, ...]:
    """The table of a backward pass that reads the forward tensor named `saved`."""
    return Argument("diff_dst", may_alias="diff_src"), Argument(saved), Argument("diff_src", is_output=True)


class Unary(Operation):
    src: MemoryDesc
    dst: MemoryDesc
    dst_dtype: DType
    diff_src: MemoryDesc | None
    diff_dst: MemoryDesc | None

    def _set_tensors(
        self,
        prop: str,
        src: MemoryDesc,
        dst: MemoryDesc | None,
        dst_dtype: DTypeLike,
        diff_src: MemoryDesc | None,
        diff_dst: MemoryDesc | None,
        dst_dims: tuple[int, ...] | None = None,
    ) -> None:
        prop, dst = self._prop(prop), given_or("dst", dst, tensor("src", src).like(dst_dims), dst_dtype)
        self._set(prop=prop, src=src, dst=dst, dst_dtype=dst.dtype)
        for name, given, model in (("diff_dst", diff_dst, dst), ("diff_src", diff_src, src)):
            if prop in FORWARD and given is not None:
                raise not_in_pass(name, prop)
            self._set(**{name: None if prop in FORWARD else given_or(name, given, model.like())})
