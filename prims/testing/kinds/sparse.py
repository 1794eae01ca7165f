"""Sparse matmul. A sample is every line, and some of the dense factor's own axis."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds.gemm.sparse_matmul import ENCODINGS, INDICES, SparseMatmul
from prims.memory import MemoryDesc, dtypes
from prims.testing.estimate import Estimate
from prims.testing.generators import Dice, Problem, register_generator
from prims.testing.hard_cases import IGNORE_OLD, register_hard_cases
from prims.testing.kinds.products import ProductRule
from prims.testing.rule import register_rule
from prims.testing.sampling import Part, Picks


@register_rule
class SparseMatmulRule(ProductRule):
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


def _described(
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
    op = _described(dice.tensor([count]), dice.tensor(dense), shape, sparse, encoding, is_sorted=dice.chance(0.5))
    dtype = dice.choice([dtypes.s32, dtypes.s32, dtypes.s64])
    op = op.with_tensors({name: dice.tensor(op.tensors()[name].dims, True, dtype) for name in INDICES})
    return op.replace(bias=dice.tensor(dice.broadcast(op.dst.dims)), dst=None) if dice.chance(0.4) else op


@register_hard_cases("sparse_matmul")
def _sparse_matmul_cases(dtype: str) -> Iterator[Problem]:
    def product(count: int, lines: int, k: int, width: int, encoding: str = "csr") -> SparseMatmul:
        return _described(MemoryDesc((count,), dtype), MemoryDesc((k, width), dtype), (lines, k), "src", encoding)

    for sizes in ((0, 3, 4, 8), (0, 0, 4, 8), (0, 3, 0, 8), (5, 3, 4, 0), (1500, 1, 2000, 8)):
        yield Problem(product(*sizes), IGNORE_OLD)

    # What no entry multiplies may be NaN, and one line is far longer than the others.
    dense = numpy.ones((4, 8))
    dense[0] = numpy.nan
    inputs: dict[str, Any] = {"src": 1, "weights": dense, "columns": 1 + numpy.arange(1000) % 3}
    yield Problem(product(1000, 70, 4, 8), inputs=inputs | {"rows": [*range(40), *range(970, 1001)]})
