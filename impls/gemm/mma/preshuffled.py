"""Matmul on preshuffled weights, which are stored as MFMA fragments and go straight to registers."""

import itertools
from collections.abc import Iterator

import prims

from .contraction import Contraction, OperandView, Phase
from .examples import Example
from .launches import OperandPath, is_ragged
from .layout import UNIT, Mode, Operand, SubMode
from .matmul import matmul_contraction
from .planner import ContractionImpl
from .preshuffle_layouts import SIZES, packed_size, packed_tag
from .tiles import MmaTile


class Preshuffled(ContractionImpl):
    name = "mma:preshuffled"
    kind = "matmul"
    needs = ("mfma",)

    def contraction(self, op: prims.Matmul, attr: prims.Attr, target: prims.Target) -> Contraction:
        dtype = op.weights.dtype
        prims.require(dtype.is_float and dtype.bits <= 16, "weights is {}, but needs fp8, f16 or bf16", dtype)
        prims.require(op.weights.ndim == 2, "weights {} has batch dims", op.weights.dims)
        weights = op.weights.with_format(packed_tag(dtype, SIZES[0])) if op.weights.is_any else op.weights
        size, plain = packed_size(weights), matmul_contraction(op, attr, target, {"weights": weights})
        steps, mma_tiles = [
            Mode(weights.dims[axis], (SubMode(weights.outer_dims[axis], weights.strides[axis]),)) for axis in (0, 1)
        ]

        def describe(a: Operand, b: Operand) -> list[Phase]:
            return [phase._replace(b=OperandView(UNIT, mma_tiles, steps)) for phase in plain.describe(a, b)]

        return plain._replace(describe=describe, b_loader="PreshuffledLoader", packed_size=size)

    def variant(self, contraction: Contraction, path: OperandPath, tile: MmaTile) -> str:
        tile_k = tile.k_bytes // contraction.a.dtype.itemsize
        return "padding" if is_ragged(path.phases[0], tile, tile_k) else "default"

    def examples(self, target: prims.Target) -> Iterator[Example]:
        """Whole and ragged tiles for both widths of MFMA, with a scale for each row and each column."""
        attr = prims.Attr(scales={"src": prims.Scale(axes=(0,)), "weights": prims.Scale(axes=(1,))})
        for name in [names[0] for names in target.features.mma_types if names[0] not in ("f32", "f64", "s8")]:
            for size, (n, k) in itertools.product(SIZES, [(256, 512), (264, 528)]):
                src = prims.MemoryDesc((2**17, k), name)
                yield prims.Matmul(src, prims.MemoryDesc((k, n), name, packed_tag(src.dtype, size))), attr
