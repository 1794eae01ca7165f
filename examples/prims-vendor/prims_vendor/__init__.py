"""The vendors' libraries as prims implementations: cuBLAS, cuDNN, hipBLASLt, MIOpen and oneDNN, through PyTorch.

This module says what is offered, and where in each list. It imports PyTorch only once a problem may need it.
"""

import contextlib
import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import prims
from prims import require
from prims.dispatch.impl import Declined
from prims_vendor import cublas
from prims_vendor.product import as_blas, is_bare

MEASURED = ("sm_90a",)  # where the built-in kernels are known to be the faster ones

_EVERYWHERE: Sequence[str] = ("gpu", "cpu")
_OLDEST_PYTORCH = "2.10"
_LARGE = 2**31  # operations: tens of microseconds on any GPU, which hides the library's host time
_WIDE = 256  # the least of M, N and K, at which every library has full tiles
_LONG_SUM = 4096  # terms, against which a second pass over the result is small


class Vendor(prims.Impl):
    """Behind the tuned kernels, and ahead of the catch-all and the reference."""

    engines: ClassVar[Sequence[str]] = ("cpu",)
    attrs: ClassVar[Sequence[str]] = ("post_ops", "deterministic")

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.name, cls.kind, cls.before = f"vendor:{kind}", kind, cls.before or "reference:*"

    def init(self, op: Any, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        return _through_pytorch("formulas", target).plan(op, attr, target)


class Matmul(Vendor, kind="matmul"):
    engines, before = _EVERYWHERE, "generic:matmul"

    def init(self, op: prims.Matmul, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        if (reason := why_no_pytorch(target)) and target.vendor == "nvidia":
            require(not (lack := cublas.why_missing()), "{}, and {}", reason, lack)
            return cublas.plan(as_blas(op, attr, target, takes_bias=False), target)
        blas = _through_pytorch("blas", target)
        if target.engine == "gpu":
            return blas.plan(as_blas(op, attr, target), target)
        if is_bare(op, attr) and op.dst.dtype.bits >= 32:
            with contextlib.suppress(Declined):
                return blas.plan(as_blas(op, attr, target), target)
        return super().init(op, attr, target)


class Convolution(Vendor, kind="convolution"):
    engines, before = _EVERYWHERE, "generic:conv"
    attrs: ClassVar[Sequence[str]] = (*Vendor.attrs, "padding_mode")


class Deconvolution(Vendor, kind="deconvolution"):
    """On a GPU, the built-in one nests a convolution."""


class Sdpa(Vendor, kind="sdpa"):
    engines, before = ("gpu",), "generic:sdpa"  # on the CPU, PyTorch turns a row of NaN into zeros


class Binary(Vendor, kind="binary"): ...


class Eltwise(Vendor, kind="eltwise"): ...


class Gemm(Vendor, kind="gemm"): ...


class InnerProduct(Vendor, kind="inner_product"): ...


class LayerNormalization(Vendor, kind="layer_normalization"): ...


class Pooling(Vendor, kind="pooling"): ...


class Reduction(Vendor, kind="reduction"): ...


class Softmax(Vendor, kind="softmax"): ...


class Ahead(Vendor):
    """At the front of the list, for large dense products on a GPU where the built-in kernels were never timed."""

    symbolic = True  # so that the problems which it declines still replay their plans at new sizes

    def why_not_on(self, target: prims.Target) -> str | None:
        if target.arch in MEASURED:
            return f"the built-in kernels are tuned on {target.arch}"
        return super().why_not_on(target)

    def init(self, op: Any, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        require(op.operation_count() >= _LARGE and self.is_wide(op, attr), "the product is small, narrow or short")
        is_strict = attr.fpmath == "strict" or op.real_dtype() != op.src.dtype
        require(is_strict, "the built-in kernels use fpmath={}, and it never loosens PyTorch's switch", attr.fpmath)
        return super().init(op, attr, target)

    def is_wide(self, op: Any, attr: prims.Attr) -> bool:
        raise NotImplementedError


class LargeMatmul(Ahead, Matmul):
    name, engines, before = "vendor:large_matmul", ("gpu",), "*"

    def is_wide(self, op: prims.Matmul, attr: prims.Attr) -> bool:
        return all(size >= _WIDE for size in op.mnk) and (is_bare(op, attr) or op.sum_length >= _LONG_SUM)


class LargeConvolution(Ahead, Convolution):
    name, engines, before = "vendor:large_convolution", ("gpu",), "*"
    attrs = Vendor.attrs

    def is_wide(self, op: prims.Convolution, attr: prims.Attr) -> bool:
        is_dense = op.groups == 1 and not op.flip and op.src.dims[1] >= _WIDE and op.dst.dims[1] >= _WIDE
        return is_dense and op.sum_length >= _LONG_SUM


def why_no_pytorch(target: prims.Target) -> str | None:
    """Why PyTorch cannot run on the target, or None if it can."""
    torch = _pytorch()
    if isinstance(torch, str):
        return torch
    if target.engine == "gpu" and not (torch.version.hip if target.vendor == "amd" else torch.version.cuda):
        return f"PyTorch {torch.__version__} is not built for {target.vendor.upper()} GPUs"
    return None if target.engine == "cpu" or torch.cuda.is_available() else "PyTorch finds no GPU"


@functools.cache
def _pytorch() -> Any:
    """The module, or why there is none."""
    try:
        import torch

        if torch.__version__ < _OLDEST_PYTORCH:  # it compares as a version
            return f"PyTorch {torch.__version__} is older than {_OLDEST_PYTORCH}"
        return torch
    except Exception as error:  # a missing shared library is an OSError, and a mismatched one anything at all
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        return (
            "PyTorch is not installed" if is_absent else f"PyTorch failed to import ({type(error).__name__}: {error})"
        )


def _through_pytorch(module: str, target: prims.Target) -> ModuleType:
    require(not (reason := why_no_pytorch(target)), "{}", reason)
    return importlib.import_module(f"prims_vendor.pytorch.{module}")
