"""A matmul in the form that every BLAS takes, and a kernel of prims for whatever follows the product."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import prims
from prims import Arg, MemoryDesc, require
from prims.kinds.attr import MAX_POST_OPS

FLOATS = ("f16", "bf16", "f32", "f64")


class Blas(NamedTuple):
    """output = src @ weights, and any bias that `views` has."""

    views: Mapping[str, MemoryDesc]  # by argument: [M, K], [K, N] and [M, N], or each with a batch axis first
    output: str  # "dst", or "scratchpad" if an epilogue follows
    epilogue: prims.Nested | None
    layouts: Mapping[str, MemoryDesc]  # of the arguments as the caller has them

    @property
    def output_bytes(self) -> int:
        """What the product takes at the start of the scratchpad."""
        return self.views[self.output].nbytes if self.epilogue else 0

    def plan(self, call: prims.Call, name: str, workspace_bytes: int = 0) -> prims.Plan:
        steps: list[prims.Call | prims.Nested] = [call, self.epilogue] if self.epilogue else [call]
        return prims.Plan(steps, self.layouts, self.output_bytes + workspace_bytes, name)


def is_bare(op: prims.Matmul, attr: prims.Attr) -> bool:
    """Whether a BLAS does it all. Some of cuBLAS's kernels round a 16-bit product before they add to it."""
    types = {desc.dtype for desc in op.tensors().values()}
    return len(types) == 1 and not attr.post_ops and (op.bias is None or op.dst.dtype.bits >= 32)


def as_blas(op: prims.Matmul, attr: prims.Attr, target: prims.Target, takes_bias: bool = True) -> Blas:
    """Or it declines."""
    layouts, dtype, dims = prims.resolve_layouts(op, attr), op.src.dtype, op.dst.dims
    is_float = dtype == op.weights.dtype and dtype.name in FLOATS
    require(is_float, "a BLAS has no product of {} and {}", dtype, op.weights.dtype)
    require(op.real_dtype().bits <= max(dtype.bits, 32), "a BLAS does not add products of {} in f64", dtype)
    require(min(op.src.ndim, op.weights.ndim) >= 2, "a factor is a vector")
    if is_bare(op, attr) and (takes_bias or op.bias is None):
        return Blas(_as_matrices(layouts, dims), "dst", None, layouts)

    product = MemoryDesc(dims, op.real_dtype())
    views = _as_matrices({"src": layouts["src"], "weights": layouts["weights"], "scratchpad": product}, dims)
    bias = [prims.post_ops.Binary("add", layouts["bias"], name="bias")] if op.bias is not None else []
    post_ops = [*bias, *attr.with_operands(layouts).post_ops]
    require(len(post_ops) <= MAX_POST_OPS, "there is no room for the bias among the post-ops")
    pd = prims.PrimitiveDesc(prims.Reorder(product, dst=layouts["dst"]), target, prims.Attr(post_ops))
    places = {name: prims.Scratch() if name == "src" else Arg(name) for name in pd.parameters}
    return Blas(views, "scratchpad", prims.Nested(pd, places), layouts)


def _as_matrices(descs: Mapping[str, MemoryDesc], dims: tuple[int, ...]) -> dict[str, MemoryDesc]:
    require_strided(descs)
    (m, n), k, batch = dims[-2:], descs["src"].dims[-1], math.prod(dims[:-2])
    factors = {"src": (*dims[:-1], k), "weights": (*dims[:-2], k, n)}
    spread = {name: _broadcast(desc, factors.get(name, dims)) for name, desc in descs.items()}
    if descs["weights"].size == k * n:  # the batch joins the rows, if the strides allow
        folded = {name: _reshaped(desc, batch * m, desc.dims[-1]) for name, desc in spread.items() if name != "weights"}
        if views := _all({**folded, "weights": _reshaped(descs["weights"], k, n)}):
            return views
    views = _all({name: _reshaped(desc, batch, *desc.dims[-2:]) for name, desc in spread.items()})
    require(views, "the batch axes do not merge into one")
    return views


def require_strided(descs: Mapping[str, MemoryDesc]) -> None:
    for name, desc in descs.items():
        is_strided = desc.is_plain and min(desc.strides, default=0) >= 0
        require(is_strided, "{} is {}, which has blocks or negative strides", name, desc)


def _broadcast(desc: MemoryDesc, dims: tuple[int, ...]) -> MemoryDesc:
    desc = desc.expand_rank(len(dims))
    strides = [step if own == size else 0 for step, own, size in zip(desc.strides, desc.dims, dims, strict=True)]
    return MemoryDesc(dims, desc.dtype, strides=strides)


def _reshaped(desc: MemoryDesc, *dims: int) -> MemoryDesc | None:
    try:
        return desc.reshape(dims)
    except prims.InvalidArguments:
        return None


def _all(views: Mapping[str, MemoryDesc | None]) -> dict[str, MemoryDesc]:
    """All of them, or none."""
    found = {name: view for name, view in views.items() if view is not None}
    return found if len(found) == len(views) else {}
