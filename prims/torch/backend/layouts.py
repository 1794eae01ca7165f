"""What PyTorch's tracing recorded of each node's result, at the sizes of one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from prims.memory import MemoryDesc, as_dtype
from prims.memory.tags import MAX_RANK
from prims.torch._tensors import FLOATS

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DTYPES = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def matches(self, other: "Layout") -> bool:
        """For the same shape. The stride of an axis of one element means nothing."""
        strides = zip(self.shape, self.strides, other.strides, strict=True)
        return (self.dtype, self.device) == (other.dtype, other.device) and all(n == 1 or a == b for n, a, b in strides)

    @property
    def desc(self) -> MemoryDesc:
        return MemoryDesc(self.shape, as_dtype(self.dtype), strides=self.strides)


class UnknownSize(Exception):
    """A size that depends on a tensor's values."""


class Sizes:
    """The values that a call gives to the symbols of a graph with dynamic shapes."""

    def __init__(self, placeholders: Sequence[Node], args: Sequence[Any]) -> None:
        pairs = [(node.meta.get("val"), arg) for node, arg in zip(placeholders, args, strict=True)]
        tensors = [(fake, arg) for fake, arg in pairs if isinstance(arg, torch.Tensor) and is_strided(arg)]
        # Strides come last, since a saved tensor's may differ from the traced ones.
        for read in (torch.Tensor.size, torch.Tensor.stride, lambda tensor: [tensor.storage_offset()]):
            pairs += [pair for fake, arg in tensors for pair in zip(read(fake), read(arg), strict=True)]
        self._symbols: dict[Any, Any] = {}
        for size, value in pairs:
            if is_symbolic(size) and size.node.expr.is_Symbol:
                self._symbols.setdefault(size.node.expr, value)
        self._values = dict(self._symbols)

    def number(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        if (expression := size.node.expr) not in self._values:
            if not expression.free_symbols <= self._symbols.keys():
                raise UnknownSize
            self._values[expression] = size.node.pytype(expression.xreplace(self._symbols))
        return self._values[expression]

    def layout(self, fake: torch.Tensor) -> Layout:
        shape, strides = (tuple(map(self.number, sizes)) for sizes in (fake.shape, fake.stride()))
        return Layout(shape, strides, fake.dtype, fake.device, self.number(fake.storage_offset()))


def unexpanded(strides: Sequence[int]) -> tuple[slice, ...]:
    """The index that keeps one element along each axis that is broadcast."""
    return tuple([slice(None) if stride else slice(1) for stride in strides])


def is_symbolic(size: Any) -> bool:
    """A jagged tensor's ragged size is a `SymInt` too, but no call gives it a value."""
    return isinstance(size, SYMBOLIC) and not size.node.is_nested_int()


def is_describable(fake: torch.Tensor) -> bool:
    """Whether a `MemoryDesc` can say what it holds."""
    return is_strided(fake) and not fake.is_neg() and fake.ndim <= MAX_RANK


def is_strided(fake: torch.Tensor) -> bool:
    return fake.layout == torch.strided and not fake.is_nested


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The fake tensors among its results."""
    value = node.meta.get("val")
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, torch.Tensor)]
