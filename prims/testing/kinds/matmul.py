"""Dense and sparse matmul, gemm and inner product: rules, random problems and hard cases."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds.gemm.gemm import Gemm, transposed
from prims.kinds.gemm.inner_product import InnerProduct
from prims.kinds.gemm.matmul import Matmul, MatrixProduct
from prims.kinds.gemm.sparse_matmul import ENCODINGS, INDICES, SparseMatmul
from prims.memory import MemoryDesc, dtypes
from prims.memory.tags import Tag
from prims.testing.estimate import Estimate
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import IGNORE_OLD, NOT_TF32, register_hard_cases
from prims.testing.kinds.products import ProductRule
from prims.testing.oracle import wide
from prims.testing.rule import register_rule
from prims.testing.sampling import Part, Picks


@register_rule
class MatmulRule(ProductRule):
    """A sample is some rows by some columns, of some batches."""

    kind = "matmul"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        if name == "dst":
            return {axis: axis for axis in range(self.op.dst.ndim)}
        return self.op.carried_axes(name) if name in self.op.factors else {}

    def resized(self, descs: Mapping[str, MemoryDesc]) -> MatrixProduct:
        return Matmul(descs["src"], descs["weights"])


@register_rule
class GemmRule(MatmulRule):
    kind = "gemm"

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Gemm:
        return Gemm(
            descs["a"], descs["b"], alpha=float(self.op.alpha != 0), transa=self.op.transa, transb=self.op.transb
        )


@register_rule
class InnerProductRule(ProductRule):
    """A sample is some indices on each axis of the result."""

    kind = "inner_product"

    def carried_axes(self, name: str) -> Mapping[int, int]:
        axes = {axis: axis for axis in range(self.descs[name].ndim)}
        if name not in self.op.factors:
            return {} if name == "bias" else axes
        positions = {} if self.op.is_forward else {axis: axis for axis in axes if axis >= 2}
        return {**self.op.carried_axes(name), **positions}

    def resized(self, descs: Mapping[str, MemoryDesc]) -> InnerProduct:
        tensors = {name.removeprefix("diff_"): desc for name, desc in descs.items()}
        diff_bias = wide(descs["diff_bias"].dims) if "diff_bias" in descs else None
        return InnerProduct(tensors["src"], tensors["weights"], prop=self.op.prop, diff_bias=diff_bias)


@register_generator("matmul")
def _matmul(dice: Dice) -> Matmul:
    batch = [dice.randint(1, 3) for _ in range(dice.choice([0, 0, 0, 1, 2]))]
    m, n = dice.size(264), dice.size(264)
    k = dice.size(max(8, 2**21 // (m * n * math.prod(batch))))

    def factor(rows: int, columns: int) -> MemoryDesc:
        dims = [*dice.broadcast(batch), rows, columns]
        if not dice.is_plain:
            return dice.tensor(dims)
        order = tuple(range(len(dims)))
        return MemoryDesc(dims, dice.dtype(), Tag(dice.choice([order, order[:-2] + order[:-3:-1]])))

    src, weights = factor(m, k), factor(k, n)
    op = Matmul(src, weights.with_format("any") if dice.chance(0.15) else weights)
    bias = dice.tensor(dice.choice([[n], dice.broadcast(op.dst.dims)])) if dice.chance(0.4) else None
    return op.replace(bias=bias, dst=op.dst.with_format(Tag(tuple(range(op.dst.ndim)))))


@register_generator("gemm")
def _gemm(dice: Dice) -> Gemm:
    op, transa, transb = _matmul(dice), dice.chance(0.5), dice.chance(0.5)
    a, b = (
        desc.permute(transposed(range(desc.ndim), flips)) for desc, flips in ((op.src, transa), (op.weights, transb))
    )
    alpha, beta = dice.choice([1, 1, 0.75, -2]), dice.choice([0, 0, 1, 0.5])
    return Gemm(a, b, op.bias, alpha=alpha, beta=beta, transa=transa, transb=transb, dst=op.dst)


@register_generator("inner_product")
def _inner_product(dice: Dice) -> InnerProduct:
    sizes = [dice.randint(1, 3) for _ in range(dice.choice([0, 0, 1, 2, 2, 3]))]
    features, outputs = [dice.size(264 // math.prod(sizes)), *sizes], dice.size(72)
    weights = dice.tensor([outputs, *features])
    op = InnerProduct(
        dice.tensor([dice.size(72), *features]),
        weights.with_format("any") if dice.chance(0.15) else weights,
        dice.tensor([outputs]) if dice.chance(0.4) else None,
        prop=dice.choice(["forward_inference", "forward_inference", "backward_data", "backward_weights"]),
    )
    return op if op.is_forward else op.replace(diff_dst=dice.tensor(op.dst.dims))


@register_hard_cases("matmul")
def _matmul_cases(dtype: str) -> Iterator[Problem]:
    for k, a, b in ((1, "ab", "ab"), (3, "ba", "ab"), (133, "ab", "ba"), (4097, "ba", "ba"), (0, "ab", "ab")):
        yield Problem(Matmul(MemoryDesc((5, k), dtype, a), MemoryDesc((k, 7), dtype, b), MemoryDesc((7,), dtype)))
    yield Problem(Matmul(*[MemoryDesc((BEYOND_GRID, 1, 1), dtype)] * 2))
    square = MemoryDesc((64, 64), dtype)
    yield Problem(Matmul(square, square, dst=MemoryDesc((72, 80), dtype).submemory((64, 64), (1, 8))))
    yield Problem(Matmul(MemoryDesc((2, 8192), dtype), MemoryDesc((8192, 8), dtype)), IGNORE_OLD)
    if dtype == "f32":
        yield Problem(Matmul(square, square), inputs={"src": NOT_TF32, "weights": numpy.eye(64)})
        for type, a_value, b_value in (("u8", 255, 127), ("s8", -128, -128)):
            op = Matmul(square.with_dtype(type), MemoryDesc((64, 64), "s8", "ba"))
            yield Problem(op, inputs={"src": a_value, "weights": b_value})


@register_hard_cases("gemm")
def _gemm_cases(dtype: str) -> Iterator[Problem]:
    for k, transa, transb in ((1, "N", "N"), (3, "T", "N"), (133, "N", "T"), (0, "T", "T")):
        yield Problem(Gemm.from_blas(transa, transb, 5, 7, k, dtype, lda=k + 8, ldc=9, alpha=2, beta=k % 3))
    if dtype == "f32":
        unread = Gemm.from_blas("N", "N", 64, 64, 64, dtype, alpha=0, beta=2)
        yield Problem(unread, inputs={"a": numpy.nan, "b": 1, "dst": 3})


@register_hard_cases("inner_product")
def _inner_product_cases(dtype: str) -> Iterator[Problem]:
    for prop in ("forward_inference", "backward_data", "backward_weights"):
        for rows, layout in ((0, "nchw"), (2, "nhwc"), (2, "nChw16c")):
            src, weights = MemoryDesc((rows, 3, 2, 2), dtype, layout), MemoryDesc((5, 3, 2, 2), dtype)
            yield Problem(InnerProduct(src, weights, MemoryDesc((5,), dtype), prop=prop))


@register_rule
class SparseMatmulRule(ProductRule):
    """A sample is every line, and some of the dense factor's own axis."""

    kind = "sparse_matmul"
    op: SparseMatmul
    _indices: Mapping[str, NDArray] = {}  # of the part at hand
    _longest: int | None = None

    @property
    def length(self) -> int:
        """That of the longest line, or before the indices are drawn, of a typical one."""
        return self.op.count // max(1, self.op.shape[self.op.axis]) if self._longest is None else self._longest

    def carried_axes(self, name: str) -> Mapping[int, int]:
        return self.op.carried_axes(self.op.dense) if name in (self.op.dense, "dst") else {}

    def cost(self, op: Any) -> float:
        return max(super().cost(op), op.operation_count() / 2**25)

    def resized(self, descs: Mapping[str, MemoryDesc]) -> SparseMatmul:
        return self.op.replace(bias=None).with_tensors(descs)

    def part(self, picks: Picks) -> Part:
        op, chosen = super().part(picks)
        return Part(op, {name: chosen[name] for name in op.tensors()})

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        self._indices = {name: inputs[name].value for name in INDICES}
        self._longest = int(numpy.bincount(op.coordinates(**self._indices)[op.axis]).max(initial=0))
        return super().estimate(op, inputs)

    def sums(self, op: Any, factors: Mapping[str, NDArray]) -> dict[str, NDArray]:
        return super().sums(op, {**factors, **self._indices})

    def may_round(self, name: str) -> bool:
        return False


def _sparse_product(
    values: MemoryDesc, dense: MemoryDesc, shape: tuple[int, int], sparse: str, encoding: str, **fields: Any
) -> SparseMatmul:
    for name, size in zip(INDICES, shape, strict=True):
        fields.setdefault(name, MemoryDesc((size + 1 if name == ENCODINGS[encoding] else values.size,), "s32"))
    factors = (values, dense) if sparse == "src" else (dense, values)
    return SparseMatmul(*factors, shape=shape, sparse=sparse, encoding=encoding, **fields)


@register_generator("sparse_matmul")
def _sparse_matmul(dice: Dice) -> SparseMatmul:
    lines, k, width, count = dice.size(72), dice.size(264), dice.size(72), dice.choice([1, 9, 100, 700])
    sparse, encoding = dice.choice(["src", "weights"]), dice.choice(["csr", *ENCODINGS])
    shape, dense = ((lines, k), [k, width]) if sparse == "src" else ((k, lines), [width, k])
    op = _sparse_product(dice.tensor([count]), dice.tensor(dense), shape, sparse, encoding, is_sorted=dice.chance(0.5))
    dtype = dice.choice([dtypes.s32, dtypes.s32, dtypes.s64])
    op = op.with_tensors({name: dice.tensor(op.tensors()[name].dims, True, dtype) for name in INDICES})
    return op.replace(bias=dice.tensor(dice.broadcast(op.dst.dims)), dst=None) if dice.chance(0.4) else op


@register_hard_cases("sparse_matmul")
def _sparse_matmul_cases(dtype: str) -> Iterator[Problem]:
    def product(count: int, lines: int, k: int, width: int, encoding: str = "csr") -> SparseMatmul:
        return _sparse_product(MemoryDesc((count,), dtype), MemoryDesc((k, width), dtype), (lines, k), "src", encoding)

    for sizes in ((0, 3, 4, 8), (0, 0, 4, 8), (0, 3, 0, 8), (5, 3, 4, 0), (1500, 1, 2000, 8)):
        yield Problem(product(*sizes), IGNORE_OLD)

    # What no entry multiplies may be NaN, and one line is far longer than the others.
    dense = numpy.ones((4, 8))
    dense[0] = numpy.nan
    inputs: dict[str, Any] = {"src": 1, "weights": dense, "columns": 1 + numpy.arange(1000) % 3}
    yield Problem(product(1000, 70, 4, 8), inputs=inputs | {"rows": [*range(40), *range(970, 1001)]})
