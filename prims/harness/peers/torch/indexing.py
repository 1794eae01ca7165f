"""Gather, scatter and pad, by PyTorch's indexing kernels; and rope, also by FlashInfer and Liger."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from prims.dispatch.impl import require
from prims.harness.peers.torch.formula import (
    EAGER,
    FLOATS,
    OLD,
    Descs,
    Formula,
    Tensors,
    require_one_float_type,
    torch_dtype,
    with_post_ops,
)
from prims.kinds.attr import Attr


def gather(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """PyTorch takes no negative index here, and timings draw none."""
    require_one_float_type(op, but="indices")

    def select(t: Tensors) -> Any:
        return t["src"].index_select(op.axis, t["indices"].flatten()).view(op.dst.dims)

    def embedding_gradient(t: Tensors) -> Any:
        return torch.ops.aten.embedding_dense_backward(t["diff_dst"], t["indices"], op.axis_size, -1, False)

    def add(t: Tensors) -> Any:
        slices = _as_rows(op, t["diff_dst"])
        return slices.new_zeros(op.src.dims).index_add_(op.axis, t["indices"].flatten(), slices)

    is_embedding = op.axis == 0 and op.src.ndim == 2
    yield with_post_ops(Formula(EAGER, select if op.is_forward else embedding_gradient if is_embedding else add), attr)


def scatter(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require_one_float_type(op, but="indices")
    require(not attr.post_ops, "none takes post-ops on a scatter")
    if not op.is_forward:
        yield Formula(EAGER, lambda t: t["diff_dst"].index_select(op.axis, t["indices"].flatten()).view(op.src.dims))
        return

    def copy(t: Tensors) -> Any:
        return t[OLD].index_copy_(op.axis, t["indices"].flatten(), _as_rows(op, t["src"]))

    def prepare(t: Tensors) -> Tensors:
        return {**t, "indices": t["indices"].long(), OLD: t[OLD].clone()}

    yield Formula(EAGER, copy, worth_compiling=False, prepare=prepare)


def rope(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require(op.src.dtype in FLOATS, "PyTorch has no arithmetic in {}", op.src.dtype)
    count, real = op.pair_count(op.src.dims[-1]), torch_dtype(op.real_dtype())

    def members(x: Any) -> Any:
        return x[..., : 2 * count].unflatten(-1, (count, 2) if op.interleaved else (2, count)).unbind(axis)

    def rotate(t: Tensors) -> Any:
        x = t["src" if op.is_forward else "diff_dst"]
        tables = [(t[name][t["positions"]] if op.positions else t[name]).unsqueeze(-2) for name in ("cos", "sin")]
        (cos_a, cos_b), (sin_a, sin_b) = [members(each) if each.shape[-1] > count else (each, each) for each in tables]
        (a, b), (sin_a, sin_b) = members(x.to(real)), (sin_a, sin_b) if op.is_forward else (-sin_b, -sin_a)
        rotated = torch.stack([a * cos_a - b * sin_a, b * cos_b + a * sin_b], axis).flatten(-2).to(x.dtype)
        return torch.cat([rotated, x[..., 2 * count :]], -1) if 2 * count < x.shape[-1] else rotated

    axis = -1 if op.interleaved else -2
    yield with_post_ops(Formula(EAGER, rotate), attr)
    if op.is_forward and op.src.dims[-2] > 1 and op.cos.ndim == 2 and not attr.post_ops and op.cos.dims[1] == count:
        yield from _rope_in_place(op)


def _rope_in_place(op: Any) -> Iterator[Formula]:
    """Both libraries take queries and keys, so a fifth of the heads count as keys."""
    heads, size = op.src.dims[-2:]
    split = [heads - max(1, heads // 5), max(1, heads // 5)]

    def prepare(t: Tensors) -> Tensors:
        queries, keys = (part.clone(memory_format=torch.contiguous_format) for part in t["src"].split(split, -2))
        tables = {name: torch.cat([t[name]] * 2, -1)[None] for name in ("cos", "sin")}
        return {**t, **tables, "queries": queries, "keys": keys, "both": torch.cat([t["cos"], t["sin"]], -1).float()}

    def flashinfer(t: Tensors) -> None:
        from flashinfer import apply_rope_with_cos_sin_cache_inplace as apply

        apply(t["positions"], t["queries"].flatten(1), t["keys"].flatten(1), size, t["both"], not op.interleaved)

    def liger(t: Tensors) -> None:
        from liger_kernel.ops.rope import rope_forward

        rope_forward(t["queries"].transpose(1, 2), t["keys"].transpose(1, 2), t["cos"], t["sin"])

    def joined(_: None, t: Tensors) -> Any:
        return torch.cat([t["queries"], t["keys"]], -2)

    if op.positions and op.src.ndim == 3 and op.positions.dims == op.src.dims[:1]:
        yield Formula("FlashInfer", flashinfer, False, prepare, joined)
    elif not op.positions and op.src.ndim == 4 and not op.interleaved:
        yield Formula("Liger", liger, False, prepare, joined)


def pad(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require_one_float_type(op)
    first = min(op.padded_axes, default=0)
    if op.mode != "constant":
        first = min(first, 2)
        takes_axes = op.mode != "symmetric" and first >= 1 and op.src.ndim - first <= 3
        is_narrow = all(max(pair) < size for pair, size in zip(op.pad_width, op.src.dims, strict=True))
        require(takes_axes and is_narrow, "PyTorch has no {} padding of {}", op.mode, op.pad_width)
    widths = [width for pair in reversed(op.pad_width[first:]) for width in pair]
    yield with_post_ops(Formula(EAGER, lambda t: functional.pad(t["src"], widths, op.mode, op.value)), attr)


def _as_rows(op: Any, slices: Any) -> Any:
    """With one axis for all the indices."""
    dims = op.indexed.dims
    return slices.reshape(*dims[: op.axis], op.indices.size, *dims[op.axis + 1 :])


def sparse_matmul(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """On a GPU this is cuSPARSE. Whatever the encoding, it gets the CSR matrix of the lines, made ahead of time."""
    types = {descs[name].dtype for name in (*op.factors, "dst")}
    require(len(types) == 1 and types <= FLOATS, "torch.sparse takes one floating-point type")

    def prepare(t: Tensors) -> Tensors:
        places = op.coordinates(t["rows"].cpu().numpy(), t["columns"].cpu().numpy())
        indices = torch.stack([torch.from_numpy(each) for each in places]).to(t[op.sparse].device)
        with warnings.catch_warnings(action="ignore"):  # that CSR is in beta
            matrix = torch.sparse_coo_tensor(indices, t[op.sparse], op.shape)
            matrix = (matrix.t() if op.axis else matrix).coalesce().to_sparse_csr()
            narrow = matrix.crow_indices().int(), matrix.col_indices().int()
            return {**t, "lines": torch.sparse_csr_tensor(*narrow, matrix.values(), matrix.shape)}

    def multiply(t: Tensors) -> Any:
        dense = t["src"].T if op.axis else t["weights"]
        if dense.shape[1] == 1:
            product = torch.mv(t["lines"], dense[:, 0])[:, None]
        else:  # `mm` would clear its result first
            product = dense.new_empty(t["lines"].shape[0], dense.shape[1]).addmm_(t["lines"], dense, beta=0)
        product = product.T if op.axis else product
        return product + t["bias"] if op.bias else product

    yield with_post_ops(Formula("torch.sparse", multiply, False, prepare), attr)
