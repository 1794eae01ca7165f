"""Problems that between them reach every instance. Most are large, so that every tile suits them."""

import itertools
from collections.abc import Iterator

import prims
from prims import MemoryDesc
from prims.kinds.operation import Operation

from .preshuffle_layouts import SIZES, packed_tag

Example = tuple[Operation, prims.Attr]

_ORDERS = (("ab", "ba"), ("ba", "ab"), ("ab", "ab"), ("ba", "ba"))


def operand_types(target: prims.Target) -> Iterator[tuple[str, str, prims.Attr]]:
    """One pair of operand types from each set that the target has."""
    for names in target.features.mma_types:
        yield ("f32", "f32", prims.Attr(fpmath="tf32")) if names == ("tf32",) else (names[-1], names[0], prims.Attr())


def matmuls(target: prims.Target) -> Iterator[Example]:
    for a, b, attr in operand_types(target):
        for first, second in _ORDERS[: {"f16": 4, "bf16": 1}.get(a, 2)]:
            op = prims.Matmul(MemoryDesc((8192, 256), a, first), MemoryDesc((256, 8192), b, second))
            yield op.replace(dst=op.dst.with_format("ab")), attr
    yield prims.Matmul(MemoryDesc((40, 4096), "f16"), MemoryDesc((4096, 40), "f16", "ba")), prims.Attr()  # split-K
    yield prims.Matmul(MemoryDesc((33, 77), "f16"), MemoryDesc((77, 35), "f16")), prims.Attr()  # odd pitches
    zero_points = prims.Attr(zero_points={"src": prims.ZeroPoint(), "weights": prims.ZeroPoint((1,), dtype="s8")})
    yield prims.Matmul(MemoryDesc((40, 256), "s8"), MemoryDesc((256, 40), "s8")), zero_points


def preshuffled(target: prims.Target) -> Iterator[Example]:
    """Whole and ragged tiles for both widths of MFMA, with a scale for each row and each column."""
    attr = prims.Attr(scales={"src": prims.Scale(axes=(0,)), "weights": prims.Scale(axes=(1,))})
    for name in [names[0] for names in target.features.mma_types if names[0] not in ("f32", "f64", "s8")]:
        for size, (n, k) in itertools.product(SIZES, [(256, 512), (264, 528)]):
            src = MemoryDesc((2**17, k), name)
            yield prims.Matmul(src, MemoryDesc((k, n), name, packed_tag(src.dtype, size))), attr
