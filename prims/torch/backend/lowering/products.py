"""Matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from prims import ops
from prims.dispatch.impl import require
from prims.graph.tensors import Traced
from prims.memory import MemoryDesc
from prims.memory.tags import channels_last
from prims.torch.backend.lowering.table import Context, aten, blank, lowers


def _matmul(ctx: Context, a: Traced, b: Traced, bias: Traced | None = None) -> Any:
    require(ctx.dtype.is_float, "PyTorch's integers wrap, and ours saturate")
    return ops.matmul(a, b, bias, dtype=ctx.dtype, attr=ctx.product_attr())


lowers(aten.mm.default, aten.bmm.default)(_matmul)


@lowers(aten.addmm.default, aten.baddbmm.default)
def _addmm(ctx: Context, addend: Traced, a: Traced, b: Traced, *, beta: float = 1, alpha: float = 1) -> Any:
    if alpha == beta == 1 and addend.ndim == 1:
        return _matmul(ctx, a, b, addend)
    product = _matmul(ctx, a, b) if alpha == 1 else _matmul(ctx, a, b) * alpha
    return product if beta == 0 else product + (addend if beta == 1 else addend * beta)


def _grouped(ctx: Context, a: Traced, b: Traced, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    if offs is None:
        return _matmul(ctx, a, b, None if bias is None else bias[:, None])
    if a.ndim == 3:  # the groups divide the columns
        require(bias is None, "it has a bias")
        return _grouped(ctx, b.mT, a.mT, offs).mT
    return ops.grouped_matmul(a, b, offs, bias, dtype=ctx.dtype, attr=ctx.product_attr())


if hasattr(aten, "_grouped_mm"):  # from PyTorch 2.8
    lowers(aten._grouped_mm.default)(_grouped)


class _Convolution:
    """ATen's arguments as those of a convolution or a deconvolution, whose weights have their output channels first."""

    def __init__(self, ctx: Context, rank: int, *window: Any) -> None:
        stride, padding, dilation, self.is_transposed, extra, self.groups = window
        require(ctx.dtype.is_float, "PyTorch's integers wrap, and ours saturate")
        stride, padding, dilation, extra = (
            list(each) * (rank // len(each)) for each in (stride, padding, dilation, extra)
        )
        pairs = [(low, low - more * self.is_transposed) for low, more in zip(padding, extra, strict=True)]
        self.name = "deconvolution" if self.is_transposed else "convolution"
        self._options = {"stride": stride, "padding": pairs, "dilation": dilation, "groups": self.groups}
        self._options["attr"] = ctx.product_attr(is_convolution=True)

    def run(self, suffix: str, *args: Any, **options: Any) -> Any:
        return getattr(ops, self.name + suffix)(*args, **self._options, **options)

    def swapped(self, weights: Traced) -> Traced:
        """From PyTorch's order to ours, or back."""
        if not self.is_transposed:
            return weights
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:]).swapaxes(1, 2)
        return grouped.reshape(-1, *grouped.shape[2:])


def _image(shape: Sequence[int], model: Traced) -> Traced:
    """Channels last, as the next convolution wants them. A result that the user sees still gets PyTorch's layout."""
    return blank(MemoryDesc(shape, model.dtype, channels_last(len(shape))))


@lowers(aten.convolution.default)
def _convolution(ctx: Context, x: Traced, weights: Traced, bias: Traced | None, *window: Any) -> Any:
    require(x.ndim == weights.ndim, "its input has no batch axis")
    layer = _Convolution(ctx, x.ndim - 2, *window)
    return layer.run("", x, layer.swapped(weights), bias, out=_image(ctx.shape, x))


@lowers(aten.convolution_backward.default)
def _convolution_backward(ctx: Context, gradient: Traced, x: Traced, weights: Traced, _: Any, *rest: Any) -> Any:
    *window, (for_input, for_weights, for_bias) = rest
    layer = _Convolution(ctx, x.ndim - 2, *window)
    ours, diff_x, diff_weights, diff_bias = layer.swapped(weights), None, None, None
    if for_input:
        diff_x = layer.run("_backward_data", gradient, ours, x.shape, out=_image(x.shape, x))
    if for_weights:
        found = layer.run("_backward_weights", x, gradient, ours.shape, bias=for_bias, out=blank(ours.desc.like()))
        diff_weights, diff_bias = found if for_bias else (found, None)
        diff_weights = layer.swapped(diff_weights)
    elif for_bias:
        diff_bias = ops.reduction(gradient, "sum", [0, *range(2, x.ndim)])
    return diff_x, diff_weights, diff_bias
