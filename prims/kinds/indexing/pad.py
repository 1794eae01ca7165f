"""Adding a border to a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.attr import Attr
from prims.kinds.frozen import integer, plain, real
from prims.kinds.operation import Argument, Operation, forward_table, tensor
from prims.kinds.window import BORDERS
from prims.memory import DType, DTypeLike, MemoryDesc


class Pad(Operation):
    """dst is src with `pad_width` elements before and after it on each axis, which `mode` fills.

    "constant" fills them with `value`, and crops where a width is negative. The others repeat src at any width.
    """

    kind = "pad"
    takes_complex = True
    ARGUMENTS = forward_table(Argument("src"), Argument("dst", is_output=True))
    MODES = BORDERS

    src: MemoryDesc
    pad_width: tuple[tuple[int, int], ...]
    mode: str
    value: float  # an int where a float would round it
    dst: MemoryDesc
    dst_dtype: DType | None

    def __init__(
        self,
        src: MemoryDesc,
        pad_width: int | Sequence[int] | Sequence[Sequence[int]],
        mode: str = "constant",
        value: float = 0.0,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        widths, mode = _widths(pad_width, tensor("src", src).ndim), choice("pad mode", mode, self.MODES)
        for axis, (size, pair) in enumerate(zip(src.dims, widths, strict=True)):
            if mode != "constant" and (min(pair) < 0 or (any(pair) and not size)):
                raise InvalidArguments(
                    f"only 'constant' crops, or pads an empty axis: axis {axis} has {size} and {pair}"
                )
            if size + min(pair[0], 0) + min(pair[1], 0) < 0:
                raise InvalidArguments(f"pad_width {pair} crops more than the {size} elements of axis {axis}")
        number = real("value", value)
        if number and mode != "constant":
            raise InvalidArguments(f"value is {value}, but mode {mode!r} takes its border from src")
        is_large_integer = isinstance(plain(value), int) and 2**53 < abs(number) <= 2**63
        self._set(prop=self._prop(prop), src=src, pad_width=widths, mode=mode)
        self._set(value=plain(value) if is_large_integer else number)
        dims = [size + sum(pair) for size, pair in zip(src.dims, widths, strict=True)]
        self._set_dst(dst, dst_dtype, src.like(dims), src.dtype)

    @property
    def is_integer_valued(self) -> bool:
        return float(self.value).is_integer()

    @property
    def padded_axes(self) -> list[int]:
        return [axis for axis, pair in enumerate(self.pad_width) if any(pair)]

    def keeps_bits(self, attr: Attr) -> bool:
        """Whether src's elements reach dst as they are, so that `value` is converted to their type."""
        return self.src.dtype == self.dst.dtype and not (attr.post_ops or attr.scales or attr.zero_points)


def _widths(pad_width: Any, rank: int) -> tuple[tuple[int, int], ...]:
    try:
        given = numpy.array(plain(pad_width), object)
        pairs = numpy.broadcast_to(given, (rank, 2)) if given.size or rank else ()
    except ValueError:
        forms = f"a number, (before, after), or such a pair for each of the {rank} axes"
        raise InvalidArguments(f"pad_width must be {forms}, not {pad_width!r:.80}") from None
    return tuple([(integer("pad_width", before), integer("pad_width", after)) for before, after in pairs])
