"""The problems of the first-use self-test: one small tile, ragged on every side, with the descriptor's own atom."""

import functools

import prims
from prims import DType, MemoryDesc
from prims.dispatch.impl import Trial
from prims.kinds.operation import Product

from .preshuffle_layouts import packed_tag
from .tiles import MmaTile, all_tiles, tiles_for

_K_BYTES = 784  # several turns of the pipeline's stages, and a ragged end


def is_proven(target: prims.Target) -> bool:
    """The emulator checks every access itself, and needs no guard against hardware."""
    return target.engine == "emulator" or target.features.proven


def trial_for(pd: prims.PrimitiveDesc) -> Trial | None:
    if is_proven(pd.target):
        return None
    assert isinstance(pd.op, Product)
    a, b = [pd.desc(name).dtype for name in pd.op.factors]
    tile = next(tile for tile in all_tiles() if pd.plan.name.startswith(tile.name(a.itemsize)))
    attr = prims.Attr(fpmath=pd.attr.fpmath, accumulation=pd.attr.accumulation)
    return _trial(pd.impl_name, pd.op.kind, a, b, attr, pd.target, tile.family, tile.size, tile.packed)


@functools.cache
def _trial(
    impl: str,
    kind: str,
    a: DType,
    b: DType,
    attr: prims.Attr,
    target: prims.Target,
    family: str,
    size: int,
    packed: bool,
) -> Trial:
    """A is K-major and, unless it is packed, B is N-major, so that both ways into a fragment are tried."""
    tiles = [tile for tile in tiles_for(family, target, size if packed else None) if tile.size == size]
    tile: MmaTile = min(tiles, key=lambda tile: (tile.m * tile.n, tile.k_bytes))
    m, n, k, acc = (
        tile.m + 3,
        tile.n + 16,
        _K_BYTES // a.itemsize,
        "s32" if a.is_integer else "f64" if a.bits == 64 else "f32",
    )
    op: prims.Operation
    if kind == "matmul":
        weights = MemoryDesc((k, n), b, packed_tag(b, size) if packed else "ab")
        op = prims.Matmul(MemoryDesc((m, k), a), weights, dst_dtype=acc)
    elif kind == "grouped_matmul":
        offsets = MemoryDesc((3,), "s32")
        op = prims.GroupedMatmul(MemoryDesc((m, k), a), MemoryDesc((3, k, n), b), offsets, dst_dtype=acc)
    else:
        channels = 80 // a.itemsize
        src, weights = MemoryDesc((1, channels, m), a, "nwc"), MemoryDesc((n, channels, 5), b, "cba")
        op = prims.Convolution(src, weights, padding=2, dst_dtype=acc)
    return Trial(op, attr, f"{impl}/{tile.name(a.itemsize)}*")
