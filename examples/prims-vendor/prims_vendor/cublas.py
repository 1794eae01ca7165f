"""Products where there is no PyTorch, on the cuBLAS that CuPy loads.

CuPy's own functions refuse a stream that is being captured, and let cuBLAS add partial sums in 16 bits. So this calls
the library itself, on handles of its own, with the scratchpad as its workspace.
"""

import contextlib
import ctypes
import functools
import threading
from ctypes import byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

import prims
from prims import MemoryDesc, require
from prims_vendor.product import Blas

_TYPES = {"f32": 0, "f64": 1, "f16": 2, "bf16": 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_WORKSPACE_BYTES, _WORKSPACE_ALIGNMENT = 4 * 2**20, 256

_lock = threading.Lock()  # a handle has one stream and one workspace at a time


class _Matrix(NamedTuple):
    name: str
    dtype: str
    is_transposed: bool  # it is not stored as dst is
    leading: int
    batch_stride: int


class _Bound(NamedTuple):
    device: Any
    handle: c_void_p
    workspace: c_void_p
    arguments: tuple


def why_missing() -> str | None:
    return library if isinstance(library := _library(), str) else None


def plan(blas: Blas, target: prims.Target) -> prims.Plan:
    views, output, dtype = blas.views, blas.output, blas.views["src"].dtype
    require(dtype.name != "bf16" or target.features.async_copies, "cuBLAS has no bf16 on {}", target.arch)
    is_row_major = _leading(views[output], True) is not None
    # cuBLAS is column-major, so a row-major dst is the transpose: the product of the transposed factors, swapped.
    names = ("weights", "src", output) if is_row_major else ("src", "weights", output)
    matrices = [_matrix(name, views[name], is_row_major) for name in names]
    *batch, m, n = views[output].dims
    sizes = (*((n, m) if is_row_major else (m, n)), views["src"].dims[-1], batch[0] if batch else 1)
    require(max(*sizes, *(matrix.leading for matrix in matrices)) < 2**31, "cuBLAS takes 32-bit sizes")

    bind = functools.partial(_bind, matrices, sizes, blas.output_bytes)
    return blas.plan(prims.Call(_run, _no_pool, bind), "cublas", _WORKSPACE_BYTES + _WORKSPACE_ALIGNMENT)


def _leading(desc: MemoryDesc, by_rows: bool) -> int | None:
    """The leading dimension, if it is stored so."""
    (outer, step), (inner, unit) = [*zip(desc.dims[-2:], desc.strides[-2:], strict=True)][:: 1 if by_rows else -1]
    if (unit != 1 and inner > 1) or (step < inner and outer > 1):
        return None
    return step if outer > 1 else inner


def _matrix(name: str, desc: MemoryDesc, by_rows: bool) -> _Matrix:
    alike = _leading(desc, by_rows)
    leading = alike or _leading(desc, not by_rows) or 0
    require(leading, "{} is {}, which is neither row- nor column-major", name, desc)
    return _Matrix(name, desc.dtype.name, not alike, leading, desc.strides[0] if desc.ndim == 3 else 0)


def _bind(matrices: list[_Matrix], sizes: tuple[int, ...], taken: int, args: dict[str, prims.Memory]) -> _Bound:
    """The workspace starts after the `taken` bytes of the scratchpad."""
    import cupy

    real, compute = (c_double, _COMPUTE_64F) if matrices[0].dtype == "f64" else (c_float, _COMPUTE_32F)
    a, b, c = (
        (c_void_p(args[each.name].address), _TYPES[each.dtype], each.leading, c_longlong(each.batch_stride))
        for each in matrices
    )
    forms, (m, n, k, batch) = [int(each.is_transposed) for each in matrices[:2]], sizes
    arguments = (*forms, m, n, k, byref(real(1)), *a, *b, byref(real(0)), *c, batch, compute, _DEFAULT_ALGORITHM)
    device, scratchpad = args["src"].device, args["scratchpad"].address + taken
    with cupy.cuda.Device(device):
        workspace = c_void_p(scratchpad + -scratchpad % _WORKSPACE_ALIGNMENT)
        return _Bound(functools.partial(cupy.cuda.Device, device), _handle(device), workspace, arguments)


def _run(bound: _Bound, stream: int) -> None:
    library, (device, handle, workspace, arguments) = _library(), bound
    with _lock, device():
        _check(library.cublasSetStream_v2(handle, c_void_p(stream)))
        _check(library.cublasSetWorkspace_v2(handle, workspace, c_size_t(_WORKSPACE_BYTES)))
        _check(library.cublasGemmStridedBatchedEx(handle, *arguments))


def _no_pool() -> Any:
    """It allocates nothing, so a replay may capture it as it is."""
    return contextlib.nullcontext


@functools.cache
def _handle(device: int) -> c_void_p:
    _check(_library().cublasCreate_v2(byref(handle := c_void_p())))
    _check(_library().cublasSetMathMode(handle, c_int(_DISALLOW_REDUCED_PRECISION_REDUCTION)))
    return handle


def _check(status: int) -> None:
    if status:
        describe = _library().cublasGetStatusString
        describe.restype = ctypes.c_char_p
        raise prims.EngineError(f"cuBLAS failed: {describe(status).decode()}. Pass skip='vendor:*' to do without it")


@functools.cache
def _library() -> Any:
    """The library, or why there is none. CuPy's binding links it, so its symbols resolve through that module."""
    try:
        from cupy.cuda import cublas

        return ctypes.CDLL(cublas.__file__)
    except (ImportError, OSError) as error:
        return f"CuPy's cuBLAS did not load ({error})"
