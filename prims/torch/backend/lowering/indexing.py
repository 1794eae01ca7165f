"""Embeddings, and the indexing that takes or writes whole slices along one axis."""

from collections.abc import Sequence
from typing import Any

from prims import ops
from prims.dispatch.impl import require
from prims.graph.tensors import Traced
from prims.memory import dtypes
from prims.torch.backend.lowering.pointwise import converted
from prims.torch.backend.lowering.table import Context, aten, copy_of, lowers


@lowers(aten.embedding.default)
def _embedding(ctx: Context, table: Traced, indices: Traced, *_: Any) -> Any:
    return ops.gather(table, indices)


@lowers(aten.embedding_dense_backward.default)
def _embedding_backward(
    ctx: Context, gradient: Traced, indices: Traced, rows: int, padding: int, by_count: bool
) -> Any:
    require(not by_count, "it scales by frequency")
    table = ops.gather_backward(gradient, indices, ctx.shape, dtype=ctx.dtype)
    if padding >= 0:
        table[padding] = 0
    return table


@lowers(aten.index_select.default)
def _index_select(ctx: Context, x: Traced, axis: int, indices: Traced) -> Any:
    return ops.gather(x, indices, axis).reshape(ctx.shape)


def _only_index(indices: Sequence[Traced | None]) -> tuple[Traced, int]:
    found = [(each, axis) for axis, each in enumerate(indices) if each is not None]
    require(len(found) == 1, "it has {} index tensors", len(found))
    require(found[0][0].dtype in (dtypes.s32, dtypes.s64), "its index is a mask")
    return found[0]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(ctx: Context, x: Traced, indices: Sequence[Traced | None]) -> Any:
    return ops.gather(x, *_only_index(indices))


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(ctx: Context, x: Traced, indices: Sequence[Traced | None], values: Traced, adds: bool = False) -> Any:
    positions, axis = _only_index(indices)
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    values = converted(values, x.dtype).reshape(values.shape[-len(shape) :] if shape else ()).broadcast_to(shape)
    if adds:
        require(x.dtype.is_float, "PyTorch's integers wrap, and ours saturate")
        return x + ops.gather_backward(values, positions, x.shape, axis)
    from_start = ops.where(positions < 0, positions + x.shape[axis], positions)  # to a scatter, negative means none
    return ops.scatter(values, from_start, axis, out=copy_of(x))
