"""The table of lowerings. Each states one ATen operator as calls of `prims.ops` on traced tensors.

A lowering takes a `Context` and then the operator's own arguments. It declines through `require`, and then the
operator runs on PyTorch. Its results need only have the right values and dims: the caller gives them their types.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch.fx import Node

from prims import ops
from prims.graph.tensors import Storage, Traced
from prims.kinds.attr import Attr
from prims.memory import DType, DTypeLike, MemoryDesc, as_dtype
from prims.ops._call import tracing
from prims.torch._tensors import product_attributes
from prims.torch.backend.layouts import Layout, Sizes, tensors_of

aten = torch.ops.aten

Lowering = Callable[..., Any]
LOWERINGS: dict[Any, Lowering] = {}
PAIRED: set[Any] = set()


class Context(NamedTuple):
    node: Node
    sizes: Sizes

    @property
    def result(self) -> Layout:
        """The first, if there are several."""
        return self.sizes.layout(tensors_of(self.node)[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.result.shape

    @property
    def dtype(self) -> DType:
        return as_dtype(tensors_of(self.node)[0].dtype)

    def argument(self, position: int) -> Layout:
        """Its layout in eager PyTorch, which the traced tensor need not have."""
        return self.sizes.layout(self.node.args[position].meta["val"])  # type: ignore[union-attr]

    def product_attr(self, is_convolution: bool = False) -> Attr:
        return product_attributes(tensors_of(self.node)[0], is_convolution)


def lowers(*targets: Any) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(targets, lowering))
        return lowering

    return register


def paired(lowering: Lowering) -> Any:
    """An FX target for one pass of a layer whose other pass is lowered too, so that they may share what ATen's do not.

    PyTorch cannot run it, so it never declines. The partitioner may call it to count operations, and finds none.
    """

    def target(*args: Any, **kwargs: Any) -> None: ...

    target.__name__ = target.__qualname__ = lowering.__name__.strip("_")
    LOWERINGS[target] = lowering
    PAIRED.add(target)
    return target


def filled(value: Any, dtype: DTypeLike, shape: Sequence[int] = ()) -> Traced:
    """One element, broadcast."""
    with numpy.errstate(over="ignore"):
        element = numpy.array(value).astype(as_dtype(dtype).numpy)
    return tracing.tracer.lift("a number", tracing.tracer.number(element)).broadcast_to(shape)


def blank(desc: MemoryDesc) -> Traced:
    """Zeros, for `out=` to give a result this layout."""
    storage = Storage(tracing.tracer, tracing.tracer.read(filled(0, desc.dtype, desc.dims)))
    storage.desc = desc
    return Traced(storage)


def copy_of(x: Traced) -> Traced:
    """A tensor that may be written. It costs a copy only if `x` is read afterwards."""
    if x.desc.may_overlap_itself:
        return ops.reorder(x, out=blank(MemoryDesc(x.shape, x.dtype)))
    return Traced(Storage(tracing.tracer, tracing.tracer.read(x)))


def cast(x: Any, dtype: DTypeLike) -> Any:
    """Numbers and None stay as they are."""
    return x.astype(dtype) if isinstance(x, Traced) and x.dtype != as_dtype(dtype) else x


def index(x: Traced, axis: int, key: Any) -> Any:
    """The index that applies `key` to one axis."""
    return (*[slice(None)] * (axis % x.ndim), key)
