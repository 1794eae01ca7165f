"""A filter over an array of any rank, with the arithmetic of SciPy's."""

import math
from collections.abc import Mapping
from typing import Self

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.attr import Attr
from prims.kinds.frozen import flag, real
from prims.kinds.operation import Argument, Operation, forward_table, tensor
from prims.kinds.window import BORDERS, Padding, output_sizes, padding_pairs
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes


class Filter(Operation):
    """dst[o] = the sum over taps k of src[o + k - low] * weights[k], where all three have one rank.

    `mode` fills the padding as it does for `Pad`, and "constant" with value + i * value_imag. `flip` reverses the
    weights and `conjugate` conjugates them. With `sparse`, a weight of at most 2^-52 takes no part, even against a NaN.
    The sum reaches an integer dst as by a cast in C: truncated, and wrapped around.
    """

    kind = "filter"
    takes_complex = True
    ARGUMENTS = forward_table(
        Argument("src", quantizable=False),
        Argument("weights", quantizable=False),
        Argument("dst", is_output=True, quantizable=False),
    )

    src: MemoryDesc
    weights: MemoryDesc
    padding: tuple[tuple[int, int], ...]
    mode: str
    value: float
    value_imag: float
    flip: bool
    conjugate: bool
    sparse: bool
    dst: MemoryDesc
    dst_dtype: DType | None

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        *,
        padding: Padding = 0,
        mode: str = "constant",
        value: float = 0.0,
        value_imag: float = 0.0,
        flip: bool = False,
        conjugate: bool = False,
        sparse: bool = False,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        sizes, taps = tensor("src", src).dims, tensor("weights", weights).dims
        if len(sizes) != len(taps) or not taps or 0 in taps:
            raise InvalidArguments(f"weights {taps} must have the rank of src {sizes}, an axis at least, and a tap")
        mode, steps = choice("filter mode", mode, BORDERS), [1] * len(taps)
        pairs = padding_pairs(padding, sizes, taps, steps)
        if mode != "constant":  # an empty axis has nothing to repeat
            pairs = tuple([pair if size else (0, 0) for size, pair in zip(sizes, pairs, strict=True)])
        self._set(prop=self._prop(prop), src=src, weights=weights, padding=pairs, mode=mode)
        self._set(value=real("value", value), value_imag=real("value_imag", value_imag))
        if mode != "constant" and self.fill:
            raise InvalidArguments(f"value is {self.fill}, but mode {mode!r} takes its border from src")
        if self.value_imag and not src.dtype.is_complex:
            raise InvalidArguments(f"value is {self.fill}, which is complex, but src is {src.dtype}")
        self._set(flip=flag("flip", flip), conjugate=flag("conjugate", conjugate), sparse=flag("sparse", sparse))
        layout = src.like(output_sizes(sizes, taps, steps, pairs))
        dtype = dtypes.promote(src.dtype, weights.dtype) if dst is None and dst_dtype is None else dst_dtype
        self._set_dst(dst, dtype, layout, layout.dtype)

    @property
    def fill(self) -> complex:
        return complex(self.value, self.value_imag) if self.value_imag else self.value

    @property
    def is_modular(self) -> bool:
        """Whether it sums integers into an integer, which is exact but for the wrapping."""
        is_whole = self.value.is_integer() and abs(self.value) < 2**53
        return is_whole and not any(desc.dtype.is_float for desc in self.tensors().values())

    @property
    def parameter_dims(self) -> tuple:
        return self.weights.dims

    def real_dtype(self) -> DType:
        """f64 also for a sum that is truncated."""
        return super().real_dtype() if self.dst.dtype.is_float else dtypes.f64

    def conjugates(self, name: str) -> bool:
        return name == "weights" and self.conjugate and self.weights.dtype.is_complex

    def for_attr(self, attr: Attr) -> Self:
        return self._without_attributes(attr, "apply them to its result")

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        return super().default_layout(name, {other: desc for other, desc in known.items() if other != "weights"})

    def operation_count(self) -> int:
        return 2 * self.dst.size * math.prod(self.weights.dims)
