"""Elementwise functions of two tensors."""

from prims.errors import InvalidArguments
from prims.kinds.algorithms import BINARY, choice
from prims.kinds.operation import Argument, Operation, broadcast_dims, forward_table, result_dtype, tensor
from prims.memory import DType, DTypeLike, MemoryDesc


class Binary(Operation):
    """dst = src0 `alg` src1, broadcast by NumPy's rules. "select" takes src0 where src2 is not zero, else src1.

    dst has `torch.result_type` of src0 and src1, also for a comparison, or f32 for a quotient of integers. It has the
    layout of the first source that is not broadcast.
    """

    kind = "binary"
    takes_complex = True
    ARGUMENTS = forward_table(
        Argument("src0", may_alias="dst"),
        Argument("src1", may_alias="dst"),
        Argument("src2", optional=True, quantizable=False),
        Argument("dst", is_output=True),
    )

    src0: MemoryDesc
    src1: MemoryDesc
    alg: str
    src2: MemoryDesc | None
    dst: MemoryDesc
    dst_dtype: DType | None

    def __init__(
        self,
        src0: MemoryDesc,
        src1: MemoryDesc,
        alg: str,
        *,
        src2: MemoryDesc | None = None,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        alg = choice("binary algorithm", alg, BINARY)
        if (alg == "select") != (src2 is not None):
            raise InvalidArguments(f"select, and only select, takes a condition: alg is {alg}, src2 is {src2}")
        sources = {"src0": src0, "src1": src1} | ({} if src2 is None else {"src2": src2})
        dims = broadcast_dims(**{name: tensor(name, desc).dims for name, desc in sources.items()})
        model = next((desc for desc in sources.values() if desc.dims == dims), src0)
        layout = (src0 if src0.is_any or model.is_any else model).expand_rank(len(dims)).like(dims, src0.dtype)
        self._set(prop=self._prop(prop), src0=src0, src1=src1, alg=alg, src2=src2)
        self._set_dst(dst, dst_dtype, layout, result_dtype(src0, src1))

    @property
    def is_integer_valued(self) -> bool:
        return self.alg != "div"
