"""Matrix multiplication with one sparse factor."""

from collections.abc import Mapping, Sequence

import numpy
from numpy.typing import NDArray

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.attr import Attr
from prims.kinds.frozen import flag
from prims.kinds.indexing.indexed import index_tensor
from prims.kinds.operation import Argument, Product, forward_table, product_dtype, require_broadcasts, tensor
from prims.memory import DTypeLike, MemoryDesc
from prims.memory.desc import integers

INDICES = ("rows", "columns")
ENCODINGS = {"csr": "rows", "csc": "columns", "coo": None}  # and which of the indices are pointers


class SparseMatmul(Product):
    """dst[M, N] = src[M, K] @ weights[K, N] + bias, where the factor named `sparse` is a vector of a matrix's entries.

    That matrix has the dims `shape`, and `rows` and `columns` say where each entry lies. In "csr", `rows` has instead
    where each row's entries start, and then their count; in "csc", `columns` has. Entries may come in any order, and
    those in one place add up. `is_sorted` promises that a "coo" matrix has its rows in order.
    """

    kind = "sparse_matmul"
    _ANY_PRECISION = ("bias", *INDICES)
    ARGUMENTS = forward_table(
        Argument("src"),
        Argument("weights"),
        *[Argument(name, quantizable=False) for name in INDICES],
        Argument("bias", optional=True, quantizable=False),
        Argument("dst", is_output=True),
    )

    src: MemoryDesc
    weights: MemoryDesc
    rows: MemoryDesc
    columns: MemoryDesc
    bias: MemoryDesc | None
    shape: tuple[int, ...]
    sparse: str
    encoding: str
    is_sorted: bool
    dst: MemoryDesc

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        rows: MemoryDesc,
        columns: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        shape: Sequence[int],
        sparse: str = "src",
        encoding: str = "csr",
        is_sorted: bool = False,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        self._set(prop=self._prop(prop), src=tensor("src", src), weights=tensor("weights", weights), bias=bias)
        self._set(rows=index_tensor("rows", rows), columns=index_tensor("columns", columns))
        self._set(shape=integers("shape", shape), sparse=choice("sparse factor", sparse, self.factors))
        self._set(encoding=choice("encoding", encoding, ENCODINGS))
        self._set(is_sorted=flag("is_sorted", is_sorted) and self.encoding == "coo")
        dims = self._checked_dims()
        if bias is not None:
            require_broadcasts("bias", tensor("bias", bias).dims, "dst", dims)
        dtype = product_dtype(src.dtype, weights.dtype)
        self._set_dst(dst, dst_dtype, MemoryDesc(dims, dtype), dtype)

    @property
    def axis(self) -> int:
        """The axis that the sparse matrix shares with dst. Each index of it is a *line*, which one sum runs along."""
        return self.factors.index(self.sparse)

    @property
    def dense(self) -> str:
        """The name of the other factor."""
        return self.factors[1 - self.axis]

    @property
    def count(self) -> int:
        """Of the entries."""
        return getattr(self, self.sparse).size

    @property
    def pointers(self) -> str | None:
        """Which of `rows` and `columns` is compressed."""
        return ENCODINGS[self.encoding]

    @property
    def sum_length(self) -> int:
        return self.count

    def carried_axes(self, name: str) -> Mapping[int, int]:
        return {1 - self.axis: 1 - self.axis} if name == self.dense else {}

    def is_exact(self, attr: Attr) -> bool:
        return False  # only the indices can be s64

    def operation_count(self) -> int:
        return 2 * self.count * self.dst.dims[1 - self.axis]

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        """An entry multiplies a whole row of dense weights, or a column of a dense src, so those are contiguous."""
        desc = self.tensors()[name]
        return MemoryDesc(desc.dims, desc.dtype, "ba" if name == self.dense == "src" else None)

    def coordinates(self, rows: NDArray, columns: NDArray) -> list[NDArray]:
        """The row and the column of each entry. Raises `InvalidArguments` at the first bad index."""
        found = []
        for name, given, size in zip(INDICES, (rows, columns), self.shape, strict=True):
            values = numpy.asarray(given, numpy.int64)
            if name == self.pointers:
                is_bad = (numpy.diff(values, prepend=0) < 0) | (values > self.count)
                is_bad[0] |= values[0] != 0
                is_bad[-1] |= values[-1] != self.count
                _refuse(name, values, is_bad, f"these pointers must rise from 0 to {self.count}, the number of entries")
                values = numpy.repeat(numpy.arange(size), numpy.diff(values))
            _refuse(name, values, (values < 0) | (values >= size), f"the sparse matrix has {size} {name}")
            if name == "rows" and self.is_sorted:
                _refuse(name, values, numpy.diff(values, prepend=0) < 0, "is_sorted promises that they never fall")
            found.append(values)
        return found

    def index_range(self, name: str) -> range | None:
        if name not in INDICES:
            return None
        return range(self.count + 1 if name == self.pointers else self.shape[INDICES.index(name)])

    def draw_indices(self, name: str, rng: numpy.random.Generator, is_typical: bool) -> numpy.ndarray | None:
        """Typically the entries are uniform, distinct and in order. Otherwise a few rows have most, and some none."""
        if name not in INDICES:
            return None
        size = self.shape[axis := INDICES.index(name)]
        if is_typical and self.count:  # the other indices are drawn by another call, so both have one seed
            area, major = self.shape[0] * self.shape[1], int(self.encoding == "csc")
            places = numpy.sort(numpy.random.default_rng(0).choice(area, self.count, replace=self.count > area))
            indices = numpy.divmod(places, self.shape[1 - major])[axis != major]
        elif self.count:
            shares = rng.exponential(size=size) ** 3 * (rng.random(size) < 0.75)
            shares[rng.integers(size)] += 1 + shares.sum() * rng.random()
            indices = rng.choice(size, self.count, p=shares / shares.sum())
        else:
            indices = numpy.zeros(0, int)
        if name == self.pointers:
            return numpy.bincount(indices + 1, minlength=size + 1).cumsum()
        return numpy.sort(indices) if name == "rows" and self.is_sorted else indices

    def _checked_dims(self) -> tuple[int, int]:
        """Those of dst."""
        values, dense = (getattr(self, name).dims for name in (self.sparse, self.dense))
        if len(self.shape) != 2 or min(self.shape) < 0 or len(dense) != 2:
            raise InvalidArguments(
                f"{self.kind} multiplies two matrices, but the sparse one has dims {self.shape} and the other {dense}"
            )
        if len(values) != 1 or (self.count and 0 in self.shape):
            raise InvalidArguments(
                f"{self.sparse} has dims {values}, but is the vector of the entries of a matrix of dims {self.shape}"
            )
        for name, size in zip(INDICES, self.shape, strict=True):
            needed, what = (size + 1, f"its {name} and one") if name == self.pointers else (self.count, "one each")
            if getattr(self, name).dims != (needed,):
                raise InvalidArguments(
                    f"{name} has dims {getattr(self, name).dims}, but a {self.encoding} matrix of dims {self.shape} "
                    f"with {self.count} entries needs {needed}: {what}"
                )
        a, b = (dense, self.shape) if self.axis else (self.shape, dense)
        if a[1] != b[0]:
            raise InvalidArguments(f"K differs: src {a} has {a[1]} columns, but weights {b} has {b[0]} rows")
        return a[0], b[1]


def _refuse(name: str, values: NDArray, is_bad: NDArray, rule: str) -> None:
    if is_bad.any():
        raise InvalidArguments(f"{name}[{is_bad.argmax()}] is {values[is_bad.argmax()]}, but {rule}")
