"""Sparse matrices, and their product with a dense one."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from prims.errors import InvalidArguments
from prims.kinds.gemm.sparse_matmul import ENCODINGS, SparseMatmul
from prims.memory import DTypeLike
from prims.memory.desc import integers
from prims.ops._call import call, forward

_sparse_matmul = forward(SparseMatmul, "shape", "sparse", "encoding", "is_sorted")
_MODULES = ("scipy.sparse", "cupyx.scipy.sparse")
_families: dict[type, str] = {}  # every dense matmul asks


class SparseMatrix(NamedTuple):
    """The arrays of a sparse matrix, as `SparseMatmul` describes them. `prims.jit` takes it as an argument."""

    values: Any
    rows: Any
    columns: Any
    shape: Sequence[int]
    encoding: str = "csr"
    is_sorted: bool = False

    @staticmethod
    def of(matrix: Any) -> "SparseMatrix":
        """A CSR, CSC or COO matrix of SciPy, CuPy or PyTorch. Nothing is copied."""
        if isinstance(matrix, SparseMatrix):
            return matrix
        if not is_sparse(matrix):
            raise InvalidArguments(f"a {type(matrix).__name__} is no sparse matrix of SciPy, CuPy or PyTorch")
        encoding = getattr(matrix, "format", None) or str(matrix.layout).removeprefix("torch.sparse_")
        if encoding not in ENCODINGS:
            raise InvalidArguments(f"the sparse matrix is in the format {encoding}: convert it to CSR, CSC or COO")
        if len(shape := tuple(matrix.shape)) != 2:
            raise InvalidArguments(f"a sparse matrix has two dims, but this one has {shape}")
        *arrays, is_sorted = (_of_scipy if hasattr(matrix, "format") else _of_torch)(matrix, encoding)
        return SparseMatrix._make((*arrays, shape, encoding, is_sorted))

    @property
    def T(self) -> "SparseMatrix":
        """The transpose, on the same arrays."""
        encoding = {"csr": "csc", "csc": "csr"}.get(self.encoding, self.encoding)
        return SparseMatrix(self.values, self.columns, self.rows, tuple(self.shape)[::-1], encoding)


def sparse_matmul(
    src: Any, weights: Any, bias: Any = None, *, out: Any = None, dtype: DTypeLike = None, **options: Any
) -> Any:
    """src @ weights + bias, where one factor is a `SparseMatrix` or what `SparseMatrix.of` takes."""
    arrays = {"src": src, "weights": weights}
    if len(names := [name for name, factor in arrays.items() if is_sparse(factor)]) != 1:
        raise InvalidArguments(f"one of src and weights must be sparse, but {'both are' if names else 'neither is'}")
    matrix = SparseMatrix.of(arrays[names[0]])
    arrays |= {names[0]: matrix.values, "rows": matrix.rows, "columns": matrix.columns, "bias": bias, "dst": out}
    constants = dtype, integers("shape", matrix.shape), names[0], matrix.encoding, matrix.is_sorted
    return call(_sparse_matmul, constants, arrays, **options)


def is_sparse(value: Any) -> bool:
    kind: Any = type(value)
    family = _families.get(kind) or _families.setdefault(kind, _family(kind))
    return family == "sparse" or (family == "torch" and value.layout is not sys.modules["torch"].strided)


def _family(kind: type) -> str:
    modules = [base.__module__ for base in kind.__mro__]
    if kind is SparseMatrix or any(module.startswith(_MODULES) for module in modules):
        return "sparse"
    return "torch" if "torch" in modules and hasattr(kind, "is_sparse") else "dense"


def _of_scipy(matrix: Any, encoding: str) -> tuple:
    """CuPy's classes too. SciPy's canonical order has changed between its releases, so only CuPy's is trusted."""
    if encoding == "coo":
        is_sorted = type(matrix).__module__.startswith("cupyx") and bool(matrix.has_canonical_format)
        return matrix.data, matrix.row, matrix.col, is_sorted
    indices = matrix.indptr, matrix.indices
    return matrix.data, *(indices if encoding == "csr" else indices[::-1]), False


def _of_torch(matrix: Any, encoding: str) -> tuple:
    if matrix.dense_dim():
        raise InvalidArguments("the sparse tensor is hybrid, with a dense dim: both of its dims must be sparse")
    if encoding == "csr":
        return matrix.values(), matrix.crow_indices(), matrix.col_indices(), False
    if encoding == "csc":
        return matrix.values(), matrix.row_indices(), matrix.ccol_indices(), False
    if matrix.is_coalesced():
        return matrix.values(), *matrix.indices(), True
    if matrix.requires_grad:  # `_values` would hide that from the guard of every call
        return _of_torch(matrix.coalesce(), encoding)
    return matrix._values(), *matrix._indices(), False
