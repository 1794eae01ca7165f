"""A weighted sum of tensors."""

from collections.abc import Sequence
from typing import Any

from prims.errors import InvalidArguments
from prims.kinds.elementwise.variadic import Variadic, source_descs
from prims.kinds.frozen import plain, real
from prims.kinds.operation import Argument, forward_table, result_dtype
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes


class Sum(Variadic):
    """dst = scales[0] * src0 + scales[1] * src1 + ..., rounded to dst's type once. Nothing broadcasts."""

    kind = "sum"
    takes_complex = True
    ARGUMENTS = forward_table(Argument("srcs", may_alias="dst"), Argument("dst", is_output=True))

    scales: tuple[float, ...]

    def __init__(
        self,
        srcs: Sequence[MemoryDesc],
        scales: Sequence[float] | None = None,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        srcs = source_descs(srcs)
        for index, src in enumerate(srcs):
            if src.dims != srcs[0].dims:
                raise InvalidArguments(f"src{index} has dims {src.dims}, but src0 has {srcs[0].dims}")
        self._set(prop=self._prop(prop), srcs=srcs, scales=_scales(scales, len(srcs)))
        self._set_dst(dst, dst_dtype, srcs[0].like(), result_dtype(*srcs))

    @property
    def is_integer_valued(self) -> bool:
        return all(scale.is_integer() for scale in self.scales)

    @property
    def sum_length(self) -> int:
        """The number of terms in one element of dst."""
        return len(self.srcs)

    def real_dtype(self) -> DType:
        """f64 also where a partial sum of 16-bit integers could pass what f32 holds exactly."""
        is_large = sum(map(abs, self.scales)) > 2**8 and any(src.dtype.name in ("s16", "u16") for src in self.srcs)
        return dtypes.promote(super().real_dtype(), dtypes.f64 if is_large else dtypes.f32)


def _scales(scales: Any, count: int) -> tuple[float, ...]:
    if scales is None:
        return (1.0,) * count
    values = plain(scales)
    if not isinstance(values, list | tuple | range) or len(values) != count:
        raise InvalidArguments(f"scales must have one number for each of the {count} sources, not {values!r:.80}")
    return tuple([real(f"scales[{index}]", value) for index, value in enumerate(values)])
