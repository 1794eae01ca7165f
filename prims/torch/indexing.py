"""`gather`, `scatter` and `rope`. Each is linear, so its gradient is its adjoint."""

from typing import Any

import torch
from torch import Tensor

from prims import ops
from prims.errors import InvalidArguments, Unimplemented
from prims.torch._operator import is_watched, operator
from prims.torch._tensors import check_floats, check_tensor, is_integer, materialized


def gather(input: Tensor, indices: Tensor, dim: int = 0) -> Tensor:
    """The slices of `input` at `indices` along `dim`, as an embedding reads them. Its gradient is deterministic."""
    check_tensor("input", input)
    check_tensor("indices", indices)
    return _gather(input, indices, dim_index(dim, input))


def scatter(input: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor) -> Tensor:
    """Writes `out[indices] = input` along `dim`. A negative index skips its slice, and of equal ones the last wins.

    If a gradient is needed, it writes through a copy of `out`.
    """
    for name, tensor in (("input", input), ("indices", indices), ("out", out)):
        check_tensor(name, tensor)
    dim = dim_index(dim, out)
    if torch.is_grad_enabled() and (input.requires_grad or out.requires_grad):
        return out.copy_(_scattered(input, indices, out, dim))
    (_scatter_into if torch.compiler.is_compiling() or is_watched() else _write)(input, indices, out, dim)
    return out


def rope(
    input: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """`prims.ops.rope` of [..., tokens, heads, head size]. The result has the layout of `input`."""
    check_floats(1, input=input)
    check_floats(2, cos=cos, sin=sin)
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise Unimplemented("rope has no gradient for cos and sin: detach them")
    return _rope(input, cos, sin, positions, interleaved)


def dim_index(dim: Any, tensor: Tensor) -> int:
    if not is_integer(dim) or not -tensor.ndim <= dim < tensor.ndim:
        raise InvalidArguments(f"dim is {dim!r}, which is out of range for shape {tuple(tensor.shape)}")
    return dim % tensor.ndim


def _new_slices(src: Tensor, indices: Tensor, dim: int) -> Tensor:
    return src.new_empty((*src.shape[:dim], *indices.shape, *src.shape[dim + 1 :]))


@operator("gather", _new_slices, ["dst"])
def _gather(out: Tensor, *args: Any, **options: Any) -> None:
    ops.gather(*args, out=out, **options)


def _new_table(diff_dst: Tensor, indices: Tensor, dim: int, size: int) -> Tensor:
    return diff_dst.new_empty((*diff_dst.shape[:dim], size, *diff_dst.shape[dim + indices.ndim :]))


@operator("gather_backward", _new_table, ["diff_src"])
def _gather_backward(out: Tensor, diff_dst: Tensor, indices: Tensor, dim: int, size: int, **options: Any) -> None:
    ops.gather_backward(materialized(diff_dst), indices, out.shape, dim, out=out, **options)


def _write(src: Tensor, indices: Tensor, dst: Tensor, dim: int) -> None:
    ops.scatter(src, indices, dim, out=dst)


# PyTorch takes the namespace prims for its own, and does not functionalize what mutates there.
_scatter_into = torch.library.custom_op("prims_in_place::scatter", _write, mutates_args=["dst"])
_scatter_into.register_fake(lambda *args: None)


def _new_copy(src: Tensor, indices: Tensor, base: Tensor, dim: int) -> Tensor:
    return torch.empty_like(base)


@operator("scatter", _new_copy, ["dst"])
def _scattered(out: Tensor, src: Tensor, indices: Tensor, base: Tensor, dim: int, **options: Any) -> None:
    ops.reorder(base, out=out, **options)
    ops.scatter(src, indices, dim, out=out, **options)


def _new_written(diff_dst: Tensor, indices: Tensor, dim: int) -> Tensor:
    return _new_slices(diff_dst, indices, dim)


@operator("scatter_backward", _new_written, ["diff_src"])
def _scatter_backward(out: Tensor, *args: Any, **options: Any) -> None:
    ops.scatter_backward(*args, out=out, **options)


def _new_rotated(src: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool) -> Tensor:
    return torch.empty_like(src)


@operator("rope", _new_rotated, ["dst"])
def _rope(out: Tensor, *args: Any, **options: Any) -> None:
    ops.rope(*args[:3], positions=args[3], interleaved=args[4], out=out, **options)


def _new_unrotated(diff_dst: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool) -> Tensor:
    return torch.empty_like(diff_dst)


@operator("rope_backward", _new_unrotated, ["diff_src"])
def _rope_backward(out: Tensor, *args: Any, **options: Any) -> None:
    ops.rope_backward(*args[:3], positions=args[3], interleaved=args[4], out=out, **options)


def _save_indices(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.shape, ctx.dim = inputs[0].shape, next(each for each in inputs if not isinstance(each, Tensor))


def _differentiate_scatter(ctx: Any, diff_dst: Tensor) -> tuple:
    (indices,), (for_src, _, for_base) = ctx.saved_tensors, ctx.needs_input_grad[:3]
    diff_src = _scatter_backward(diff_dst, indices, ctx.dim) if for_src else None
    return diff_src, None, _scattered(diff_dst.new_zeros(ctx.shape), indices, diff_dst, ctx.dim) if for_base else None


def _save_tables(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.interleaved = inputs[4]


_gather.set_gradient(
    _save_indices, lambda ctx, x: [_gather_backward(x, *ctx.saved_tensors, ctx.dim, ctx.shape[ctx.dim])]
)
_gather_backward.set_gradient(_save_indices, lambda ctx, x: [_gather(x, *ctx.saved_tensors, ctx.dim)])
_scattered.set_gradient(_save_indices, _differentiate_scatter)
_rope.set_gradient(_save_tables, lambda ctx, x: [_rope_backward(materialized(x), *ctx.saved_tensors, ctx.interleaved)])
_rope_backward.set_gradient(_save_tables, lambda ctx, x: [_rope(x, *ctx.saved_tensors, ctx.interleaved)])
