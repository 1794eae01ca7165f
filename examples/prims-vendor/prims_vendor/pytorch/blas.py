"""A product that PyTorch's BLAS writes in place, with no temporary."""

import functools
from typing import Any

import torch

import prims
from prims_vendor.product import Blas
from prims_vendor.pytorch import step


def plan(blas: Blas, target: prims.Target) -> prims.Plan:
    is_widened = blas.views[blas.output].dtype != blas.views["src"].dtype
    prims.require(not is_widened or target.vendor == "nvidia", "only cuBLAS gives 16-bit products in f32")
    return blas.plan(step.call("matmul", blas.views, target, functools.partial(_bound, blas.output)), "blas")


def _bound(output: str, t: dict[str, Any]) -> step.Work:
    src, weights, bias, out = t["src"], t["weights"], t.get("bias"), t[output]
    if bias is None:
        types = [out.dtype] * (out.dtype != src.dtype)
        return functools.partial(torch.mm if out.ndim == 2 else torch.bmm, src, weights, *types, out=out)
    if out.ndim == 2 and bias.stride(0) == 0:  # cuBLASLt adds a vector in its epilogue
        bias = bias[0]
    return functools.partial(torch.addmm if out.ndim == 2 else torch.baddbmm, bias, src, weights, out=out)
