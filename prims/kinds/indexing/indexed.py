"""What gather and scatter have in common."""

from typing import ClassVar

from prims.errors import InvalidArguments
from prims.kinds.operation import Argument, Operation, axis_index, tensor
from prims.memory import MemoryDesc, dtypes

INDICES = Argument("indices", quantizable=False)


def index_tensor(name: str, desc: MemoryDesc) -> MemoryDesc:
    """`desc`, which must be a descriptor of s32 or s64."""
    if tensor(name, desc).dtype not in (dtypes.s32, dtypes.s64):
        raise InvalidArguments(f"{name} must be s32 or s64, not {desc.dtype}")
    return desc


class Indexed(Operation):
    """`indices` choose slices of the tensor `indexed` along `axis`. In `slices`, their axes stand in place of it."""

    is_integer_valued = True
    _ANY_PRECISION = ("indices",)
    _INDEXED: ClassVar[str]
    _SLICES: ClassVar[str]

    indices: MemoryDesc
    axis: int

    @property
    def indexed(self) -> MemoryDesc:
        return getattr(self, self._INDEXED)

    @property
    def slices(self) -> MemoryDesc:
        return getattr(self, self._SLICES)

    @property
    def axis_size(self) -> int:
        return self.indexed.dims[self.axis]

    def axis_in_indexed(self, axis: int) -> int | None:
        """Which axis of `indexed` an axis of `slices` is, or None for one of the indices'."""
        if self.axis <= axis < self.axis + self.indices.ndim:
            return None
        return axis if axis < self.axis else axis + 1 - self.indices.ndim

    def axis_in_slices(self, axis: int) -> int | None:
        """The inverse, which is None for `self.axis`."""
        return None if axis == self.axis else axis if axis < self.axis else axis + self.indices.ndim - 1

    def operation_count(self) -> int:
        return self.slices.size

    def _set_indices(self, indexed: MemoryDesc, indices: MemoryDesc, axis: int) -> tuple[int, ...]:
        """Returns the dims of `slices`."""
        self._set(indices=index_tensor("indices", indices), axis=axis_index("axis", axis, indexed.dims))
        return (*indexed.dims[: self.axis], *indices.dims, *indexed.dims[self.axis + 1 :])
