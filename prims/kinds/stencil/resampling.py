"""Resizing an image in one to three spatial dims."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.frozen import plain, real
from prims.kinds.operation import Argument, forward_table, tensor
from prims.kinds.stencil.spatial import Spatial
from prims.kinds.window import PerAxis, per_axis
from prims.memory import DTypeLike, MemoryDesc

ALGORITHMS = ("nearest", "linear")
COORDINATES = ("half_pixel", "align_corners", "asymmetric")


class Scaling(NamedTuple):
    """On this axis element i of src is centred at (2i + 1) * after, and element o of dst at 2o * before + origin."""

    before: int
    after: int
    origin: int


class Resampling(Spatial):
    """dst[n, c, o] = src[n, c] at x = (o + 0.5) * I / O - 0.5, on an axis that goes from I elements to O.

    "nearest" rounds x, halves upwards. "linear" blends its floor and ceiling, clamped to the image. O comes from
    `sizes`, from `factors` as trunc(I * factor), or from the dims of `dst`. The backward pass is the exact adjoint.

    With "align_corners" `coordinates`, x is o * (I - 1) / (O - 1). With "asymmetric" ones it is o * I / O, which
    "nearest" rounds down.
    """

    kind = "resampling"
    ARGUMENTS = forward_table(Argument("src"), Argument("dst", is_output=True)) | {
        "backward_data": (Argument("diff_dst"), Argument("diff_src", is_output=True))
    }

    alg: str
    coordinates: str

    def __init__(
        self,
        src: MemoryDesc,
        alg: str,
        sizes: PerAxis | None = None,
        *,
        factors: float | Sequence[float] | None = None,
        coordinates: str = "half_pixel",
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        diff_src: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
    ) -> None:
        before = self._image_sizes(src)
        if sizes is not None and factors is not None:
            raise InvalidArguments(f"sizes is {sizes} and factors is {factors}: give only one of them")
        if sizes is not None:
            after = per_axis("sizes", sizes, len(before))
        elif factors is not None:
            after = _scaled(before, factors)
        elif dst is None and diff_dst is None:
            raise InvalidArguments("resampling needs the size of its result: give sizes, factors or dst")
        else:
            after = (tensor("diff_dst", diff_dst) if dst is None else tensor("dst", dst)).dims[2:]
        if [size == 0 for size in before] != [size == 0 for size in after]:
            raise InvalidArguments(f"an image of spatial sizes {before} cannot be resampled to {after}")
        self._set(alg=choice("resampling algorithm", alg, ALGORITHMS))
        self._set(coordinates=choice("coordinates", coordinates, COORDINATES))
        self._set_tensors(prop, src, dst, dst_dtype, diff_src, diff_dst, (*src.dims[:2], *after))

    @property
    def is_integer_valued(self) -> bool:
        return self.alg == "nearest"

    @property
    def sizes(self) -> tuple[int, ...]:
        """The spatial sizes of dst."""
        return self.dst.dims[2:]

    @property
    def scalings(self) -> list[Scaling]:
        return [self._scaling(before, after) for before, after in zip(self.src.dims[2:], self.sizes, strict=True)]

    def _scaling(self, before: int, after: int) -> Scaling:
        if self.coordinates == "asymmetric":
            return Scaling(before, after, after if self.alg == "linear" else 0)
        if self.coordinates == "half_pixel" or before <= 1:
            return Scaling(before, after, before)
        return Scaling(before - 1, after - 1, after - 1) if after > 1 else Scaling(1, 1, 1)


def _scaled(sizes: Sequence[int], factors: Any) -> tuple[int, ...]:
    values = [real("factors", item) for item in (factors if isinstance(plain(factors), Iterable) else [factors])]
    if len(values) not in (1, len(sizes)):
        raise InvalidArguments(f"factors {factors} has {len(values)} entries, but there are {len(sizes)} spatial axes")
    if not all(0 < value < 2**63 for value in values):
        raise InvalidArguments(f"factors must be positive and finite, not {factors}")
    return tuple(math.trunc(size * values[axis % len(values)]) for axis, size in enumerate(sizes))
