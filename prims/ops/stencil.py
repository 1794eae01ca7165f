"""The operations on the neighbourhoods of an image: pooling, resampling and lrn."""

from collections.abc import Sequence
from typing import Any

from prims.errors import InvalidArguments
from prims.kinds.operation import given_or
from prims.kinds.stencil.lrn import Lrn
from prims.kinds.stencil.pooling import Pooling
from prims.kinds.stencil.resampling import Resampling
from prims.kinds.window import Padding, PerAxis
from prims.memory import DTypeLike, MemoryDesc
from prims.memory.desc import integers
from prims.ops._call import Descs, call, forward, forward_prop, gradients, outputs

_WINDOW = ("alg", "kernel", "stride", "padding", "dilation", "ceil_mode")
_pooling = forward(Pooling, "prop", *_WINDOW)
_resampling = forward(Resampling, "alg", "sizes", "factors", "coordinates")
_lrn = forward(Lrn, "alg", "local_size", "alpha", "beta", "k")


def pooling(
    src: Any,
    alg: str,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    training: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The "max", "avg_include_padding" or "avg_exclude_padding" of each window of src [N, C, ...].

    `stride` defaults to `kernel`. With `training`, "max" returns (dst, workspace), for `pooling_backward`.
    """
    arrays = {"src": src, "dst": out} if out is None else {"src": src} | outputs(out, "dst", "workspace")
    constants = (dtype, forward_prop(training), alg, kernel, stride, padding, dilation, ceil_mode)
    return call(_pooling, constants, arrays, **options)


def pooling_backward(
    diff_dst: Any,
    src_shape: Sequence[int],
    alg: str,
    kernel: PerAxis,
    *,
    workspace: Any = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `pooling`. For "max" it needs the workspace that `pooling(..., training=True)` returned."""
    constants = (dtype, integers("src_shape", src_shape), alg, kernel, stride, padding, dilation, ceil_mode)
    arrays = {"diff_dst": diff_dst, "workspace": workspace, "diff_src": out}
    return call(_pooling_backward, constants, arrays, **options)


def resampling(
    src: Any,
    alg: str,
    sizes: PerAxis | None = None,
    *,
    factors: float | Sequence[float] | None = None,
    coordinates: str = "half_pixel",
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """src [N, C, ...] resized by "nearest" or "linear": to the spatial `sizes`, by `factors`, or to fill `out`."""
    return call(_resampling, (dtype, alg, sizes, factors, coordinates), {"src": src, "dst": out}, **options)


def resampling_backward(
    diff_dst: Any,
    src_shape: Sequence[int],
    alg: str,
    *,
    coordinates: str = "half_pixel",
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `resampling`."""
    constants = (dtype, integers("src_shape", src_shape), alg, coordinates)
    return call(_resampling_backward, constants, {"diff_dst": diff_dst, "diff_src": out}, **options)


def lrn(
    src: Any,
    alg: str = "across_channels",
    local_size: int = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """src * (k + alpha * the mean of src^2 nearby) ^ -beta, where nearby is "across_channels" or "within_channel"."""
    return call(_lrn, (dtype, alg, local_size, alpha, beta, k), {"src": src, "dst": out}, **options)


def lrn_backward(
    diff_dst: Any,
    src: Any,
    alg: str = "across_channels",
    local_size: int = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `lrn`, from its input."""
    arrays = {"diff_dst": diff_dst, "src": src, "diff_src": out}
    return call(_lrn_backward, (dtype, alg, local_size, alpha, beta, k), arrays, **options)


def _pooling_backward(descs: Descs, dtype: DTypeLike, shape: tuple[int, ...], *window: Any) -> Pooling:
    tensors = _resized_gradients(descs, dtype, shape)
    op = Pooling(workspace=descs.get("workspace"), **tensors, **dict(zip(_WINDOW, window, strict=True)))
    if op.workspace is not None and "workspace" not in descs:
        raise InvalidArguments("the gradient of max pooling needs workspace=, from pooling(..., training=True)")
    return op


def _resampling_backward(
    descs: Descs, dtype: DTypeLike, shape: tuple[int, ...], alg: str, coordinates: str
) -> Resampling:
    return Resampling(alg=alg, coordinates=coordinates, **_resized_gradients(descs, dtype, shape))


def _resized_gradients(descs: Descs, dtype: DTypeLike, shape: tuple[int, ...]) -> dict[str, Any]:
    """`gradients`, and src, for a pass whose diff_src has dims of its own."""
    diff_dst: MemoryDesc = descs["diff_dst"]
    if len(shape) != diff_dst.ndim:
        raise InvalidArguments(f"src_shape {shape} must have the rank of diff_dst {diff_dst.dims}, N and C included")
    diff_src = given_or("out", descs.get("diff_src"), diff_dst.like(shape), dtype)
    is_given = dtype is not None or "diff_src" in descs
    return {"src": diff_src, "prop": "backward_data", "diff_dst": diff_dst, "diff_src": diff_src if is_given else None}


def _lrn_backward(descs: Descs, dtype: DTypeLike, alg: str, size: int, alpha: float, beta: float, k: float) -> Lrn:
    return Lrn(descs["src"], alg, size, alpha=alpha, beta=beta, k=k, **gradients(descs, dtype))
