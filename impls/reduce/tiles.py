"""Tile heuristics for "reduce/skeleton.cuh": how threads share the rows. Pure functions of a few sizes.

The threads of a row are launch arguments, so a kernel has compiled in only the vectors that each of them holds. Those
come from a short list, which is what keeps a layer to a few kernels.
"""

import enum
import math
from typing import NamedTuple

import prims
from prims import symbolic

from ..common.hardware import CACHE_LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, blocks_per_sm, max_active_clusters
from ..common.integers import ceil_div, power_of_two, round_up
from .view import View

_CLUSTERS = (8, 4, 2, 1)  # 8 is the portable limit, but a slice of a GPU may have fewer SMs

# These were chosen on an H100, with the suites bandwidth and backward. Every target gets its register budgets.
_H100 = prims.Target.named("sm_90a")
MIN_VECTOR_BYTES = 8  # shorter accesses do not keep up with memory
_BLOCK = 256
_SINGLE_PASS_BLOCK = 128
_SMALL_BLOCK = 64  # spreads a small problem over more SMs
_LARGE_BLOCK = 512  # two on an SM still overlap one's loads with the other's stores
_MAX_VECTORS = 16
_MAX_WIDTH = 16  # kMaxWidth of a single pass, whose sums have to fit in static shared memory
_MIN_WIDTH_BYTES = 32
_OUTER_VECTOR_SIZE = 4  # of a single-pass outer reduction, where each row of a vector costs its own shuffles
_STATISTICS_BYTES = 128  # that a thread has in flight
_EARLY_VALUES = 16  # with no more, "reduce/normalization.cu" loads scale and shift together with src
_APPLY_VALUES = 32  # that a thread holds
_INTERLEAVED_VALUES = 32  # likewise
_WAVES = 4  # of blocks, after which it matters little how full the last one is
_FEW_TILES = 4  # a second launch takes longer than these do
_MAX_TILES = 1024  # for one thread, whose running sum would otherwise accumulate rounding errors
_OUTER_REGISTERS = 128  # of two passes, which keep sums or constants for each row of a vector
_IN_L1, _IN_L2 = 2**15, 2**17  # the bytes that each keeps for a block that reads them again
_SMALL_BYTES = 2**21  # which take about as long as a launch
_MEDIUM_BYTES = 2**24  # up to which latency counts for more than idle threads


class Footprint(enum.IntEnum):
    """What a single-pass kernel has to hold beside its tile."""

    PLAIN = 0
    AFFINE = 1  # a scale and a shift for each element
    SEGMENTED = 2  # the sums of each vector
    PERSISTENT = 3  # two sums for each position


# The values of a tile that a thread holds, its registers, and the bytes across a block's rows in an outer reduction.
_BUDGETS = {
    Footprint.PLAIN: (32, 64, 256),
    Footprint.AFFINE: (32, 80, 256),
    Footprint.SEGMENTED: (48, 80, 256),
    Footprint.PERSISTENT: (32, 128, 128),
}


class Pass(enum.IntEnum):
    """As in "reduce/skeleton.cuh"."""

    SINGLE, STATISTICS, APPLY = range(3)


class Vector(NamedTuple):
    """What a thread moves at a time."""

    size: int = 1
    is_peeled: bool = False
    interleaved: int = 0  # the elements of one access, if a vector's rows lie one after another


class Extents(NamedTuple):
    """All that the heuristics know of a problem and a GPU. The last axis is counted in vectors."""

    rows: int
    positions: int
    beside: int  # the vectors that lie side by side
    is_inner: bool
    vector: Vector
    vector_bytes: int
    lanes: int
    sm_count: int

    @staticmethod
    def of(view: View, vector: Vector, target: prims.Target) -> "Extents":
        beside = (view.dims[-1] if view.is_inner or view.is_reduced[-2] else view.count) // vector.size
        vector_bytes = vector.size * view.model.dtype.itemsize
        sizes = *view.sizes(vector.size), beside
        return Extents(*sizes, view.is_inner, vector, vector_bytes, target.lanes, target.sm_count)

    @property
    def elements(self) -> int:
        return self.rows * self.positions * self.vector.size

    @property
    def max_width(self) -> int:
        """A warp, or all the vectors that lie side by side. After those comes the next position of short rows."""
        return 1 if self.is_inner else min(self.lanes, power_of_two(self.beside))

    @property
    def min_group(self) -> int:
        """An inner row's threads cover two sectors with one access, if it is that long, and a peeled one's ends."""
        covering = min(16, 2 * SECTOR_BYTES // self.vector_bytes, power_of_two(self.positions + 1) // 2)
        return max(covering, self.vector.size * self.vector.is_peeled) if self.is_inner else 1

    def narrowed(self, width: int, blocks: int, min_bytes: int) -> int:
        """`width`, halved until there are so many teams, or it spans only `min_bytes`."""
        while width > 1 and width * self.vector_bytes > min_bytes and self.rows < width * blocks:
            width //= 2
        return width

    def group(self, vectors: int, width: int) -> int:
        """The fewest threads that cover a row: a power of two within a warp, and beyond that whole warps."""
        needed, in_warp = max(self.min_group, ceil_div(self.positions, vectors)), self.lanes // width
        return power_of_two(needed) if needed <= in_warp else round_up(needed, in_warp)

    def is_small(self, group: int) -> bool:
        """Whether so many threads for each row leave the GPU waiting for latency."""
        return self.rows * group < _BLOCK * self.sm_count

    def block(self, team: int, threads: int) -> int:
        """As many teams as fit in `threads`, and at least one."""
        return team * max(1, max(threads, self.lanes) // team)


class Variant(NamedTuple):
    """The constants of "reduce/skeleton.cuh"."""

    kind: Pass
    vector: Vector
    vectors: int
    max_threads: int
    registers: int  # the most that a thread may use
    max_cluster: int = 1
    width: int = 0  # these two are 0 if they are launch arguments
    group: int = 0

    @property
    def blocks_per_sm(self) -> int:
        return _blocks_per_sm(self.max_threads, self.registers)


class RowTile(NamedTuple):
    """A kernel, and the shape of its launch."""

    variant: Variant
    width: int
    group: int
    threads: int
    cluster: int = 1
    splits: int = 1

    @property
    def vector(self) -> Vector:
        return self.variant.vector

    @property
    def rows_per_block(self) -> int:
        return self.threads // self.group

    def blocks(self, rows: int) -> int:
        """The blocks, or the clusters, that it takes to cover the rows once."""
        return ceil_div(rows, self.rows_per_block)

    def tiles(self, positions: int) -> int:
        """Those of one row."""
        return ceil_div(positions, self.group * self.variant.vectors)

    def slots(self, sm_count: int) -> int:
        """The blocks, or the clusters, that run at once. Clusters larger than pairs leave about a tenth unused."""
        blocks = self.variant.blocks_per_sm * sm_count
        return max(1, (blocks if self.cluster <= 2 else blocks * 9 // 10) // self.cluster)


def vector_of(view: View, may_peel: bool = True, prefers_peeled: bool = False) -> Vector:
    """Aligned vectors if they are long enough, and else peeled rows where the layout allows them.

    With `prefers_peeled` only the longest are long enough, which spares a layer one set of kernels.
    """
    size = view.aligned_vector_size()
    is_short = size < view.max_vector_size and (prefers_peeled or size * view.model.dtype.itemsize < MIN_VECTOR_BYTES)
    return Vector(view.max_vector_size, True) if may_peel and is_short and view.can_peel() else Vector(size)


def single_pass(
    view: View, vector: Vector, target: prims.Target, words: int, footprint: Footprint, clusters: bool, is_fixed: bool
) -> RowTile | None:
    """A row in one tile, or None if it is too long. `words` is the registers that one element of a tile takes.

    `is_fixed` says that a layer's rows have one length, so that the kernel can be fitted to it.
    """
    vector = vector if view.is_inner else Vector(min(vector.size, _OUTER_VECTOR_SIZE))
    found = _single_pass(Extents.of(view, vector, target), words, footprint, clusters, is_fixed)
    return RowTile(*found) if found else None


def statistics(view: View, vector: Vector, target: prims.Target, element_bytes: int, is_first: bool) -> RowTile:
    """A pass that reads `element_bytes` for each element. One that is not the first reads partial results."""
    return RowTile(*_statistics(Extents.of(view, vector, target), element_bytes, is_first))


def revisiting(view: View, vector: Vector, target: prims.Target, real_bytes: int, clusters: bool) -> RowTile | None:
    """A statistics pass with no splits, in which a block's share of an inner row stays in L1 or else in L2."""
    element_bytes = real_bytes if vector.size > 1 else VECTOR_BYTES  # each load keeps an address for the store
    tile, nbytes = statistics(view, vector, target, element_bytes, True), view.length * view.model.dtype.itemsize
    most = next(size for size in _CLUSTERS if max_active_clusters(size, target.sm_count)) if clusters else 1
    if not view.is_inner or nbytes > most * _IN_L2:
        return None
    if (cluster := min(ceil_div(nbytes, _IN_L1), most)) == 1:
        return tile if tile.splits == 1 else None
    variant = Variant(
        Pass.STATISTICS, vector, max(1, _STATISTICS_BYTES // element_bytes // vector.size), _BLOCK, 64, most
    )
    return RowTile(variant, 1, _BLOCK, _BLOCK, cluster)


def apply(view: View, vector: Vector, target: prims.Target, words: int) -> RowTile:
    """A pass that reads and writes each element."""
    return RowTile(*_apply(Extents.of(view, vector, target), words))


def interleaved(kind: Pass, length: int, access: int, words: int, target: prims.Target) -> RowTile | None:
    """A thread takes as many whole rows as make up aligned accesses, of `access` elements or else half as many."""
    for size in (access, access // 2):
        rows = size // math.gcd(length, size)
        if rows > 1 and rows * length * words <= _INTERLEAVED_VALUES:
            variant = Variant(kind, Vector(rows, interleaved=size), length, _BLOCK, 64, width=target.lanes, group=1)
            return RowTile(variant, target.lanes, 1, _BLOCK)
    return None


@symbolic.pure
def _single_pass(extents: Extents, words: int, footprint: Footprint, clusters: bool, is_fixed: bool) -> tuple:
    values, registers, outer_bytes = _BUDGETS[footprint]
    if extents.is_inner:
        limit = _max_vectors(values // words, extents.vector)
    else:  # a vector takes one pair of accumulators, and a row that one thread holds needs no barrier
        values *= 2 if footprint == Footprint.PERSISTENT else 1
        limit = _max_vectors(values // words, extents.vector, 2 * _MAX_VECTORS)
    positions, vector_bytes = extents.positions, extents.vector_bytes
    if footprint == Footprint.AFFINE and is_fixed and (early := _early_vectors(extents, words)):
        limit, registers = early, _BUDGETS[Footprint.PLAIN][1]
    width, needed = min(outer_bytes // vector_bytes, extents.max_width), ceil_div(positions, limit)
    if not is_fixed:  # a batch's few channels would leave most SMs idle
        width = extents.narrowed(min(width, _MAX_WIDTH), extents.sm_count // 2, _MIN_WIDTH_BYTES)
    group = _fitted_group(extents, needed, width) if is_fixed else extents.group(limit, width)

    if footprint == Footprint.AFFINE and (width * group > _BLOCK or not is_fixed):
        registers = _BUDGETS[Footprint.PLAIN][1]  # a few spills cost less than a whole block
    min_threads = _BLOCK if footprint == Footprint.PERSISTENT else _SINGLE_PASS_BLOCK
    max_threads, cluster = _H100.features.registers_per_sm // power_of_two(registers), 1
    # Outer reductions narrow to two sectors to leave room for a second block, and to one to fit at all.
    for threads, min_bytes in ((max_threads // 2, 2 * SECTOR_BYTES), (max_threads, SECTOR_BYTES)):
        while width > 1 and width * group > threads and width * vector_bytes > min_bytes:
            width //= 2
            group = group if is_fixed else extents.group(limit, width)
    is_coalesced = vector_bytes >= MIN_VECTOR_BYTES and extents.beside * vector_bytes >= CACHE_LINE_BYTES
    max_cluster = next(size for size in _CLUSTERS if max_active_clusters(size, extents.sm_count))
    if clusters and extents.is_inner and is_coalesced and max_threads // 2 < needed <= max_cluster * _LARGE_BLOCK:
        group = max(min_threads, power_of_two(needed) // max_cluster)
        cluster = ceil_div(needed, group)
    if width * group > max_threads:
        return ()

    if is_fixed:
        threads, vectors = max(width * group, min_threads), _even_above_4(ceil_div(positions, group * cluster))
        variant = Variant(Pass.SINGLE, extents.vector, vectors, threads, registers, cluster, width, group)
        return variant, width, group, threads, cluster
    vectors, max_cluster = limit, max_cluster if cluster > 1 else 1
    resident = _H100.features.registers_per_sm // registers // _BLOCK * _BLOCK
    if cluster > 1:
        group = _cluster_group(needed, max_cluster, resident, extents.lanes)
        cluster = ceil_div(needed, group)
    else:
        vectors = limit if footprint == Footprint.SEGMENTED else _listed_vectors(extents, limit, width)
        group = extents.group(vectors, width)
    threads = group if cluster > 1 else extents.block(width * group, min_threads)
    return (
        Variant(Pass.SINGLE, extents.vector, vectors, resident, registers, max_cluster),
        width,
        group,
        threads,
        cluster,
    )


def _early_vectors(extents: Extents, words: int) -> int:
    """The vectors that leave room for scale and shift, or 0 if a row is too long or would leave many threads idle."""
    vectors = _max_vectors(_EARLY_VALUES // words, extents.vector)
    group = power_of_two(ceil_div(extents.positions, vectors))
    is_full = 8 * extents.positions > 7 * group * ceil_div(extents.positions, group)
    is_medium = extents.rows * extents.positions * extents.vector_bytes <= _MEDIUM_BYTES
    return vectors if extents.is_inner and group <= _SINGLE_PASS_BLOCK and (is_full or is_medium) else 0


def _cluster_group(needed: int, max_cluster: int, resident: int, lanes: int) -> int:
    """The smallest block with which an SM that holds `resident` threads has the most that are `needed`."""
    least = max(_SINGLE_PASS_BLOCK, round_up(ceil_div(needed, max_cluster), lanes))
    groups = range(least, min(_LARGE_BLOCK, needed - 1) + 1, lanes)
    return max(groups, key=lambda group: resident // group / ceil_div(needed, group))


def _fitted_group(extents: Extents, needed: int, width: int) -> int:
    group = max(extents.min_group, power_of_two(needed))
    while 2 * group <= extents.positions and width * group < _LARGE_BLOCK and extents.is_small(group):
        group *= 2
    return group


def _listed_vectors(extents: Extents, limit: int, width: int) -> int:
    """Of a single pass: `limit`, or the fewest for a small problem, or three quarters where that wastes less."""
    fewest, group = max(1, limit // 8), extents.group(limit, width)
    if extents.is_small(group) and width * extents.group(fewest, width) <= _LARGE_BLOCK:
        return fewest
    if width * group > 2 * extents.lanes:  # one warp more or less changes little
        return limit
    choices = (max(1, limit // 4), max(1, limit // 2), limit - limit // 4, limit)
    return next(vectors for vectors in choices if extents.group(vectors, width) == group)


@symbolic.pure
def _statistics(extents: Extents, element_bytes: int, is_first: bool) -> tuple:
    rows, positions, width = extents.rows, extents.positions, extents.max_width
    limit = _max_vectors(min(64, _STATISTICS_BYTES // element_bytes), extents.vector)
    if is_first:
        width = _unsplit_width(extents, limit, element_bytes)
    else:
        while width > SECTOR_BYTES // 4 and rows < 2 * width * extents.sm_count:
            width //= 2
    tile = _two_pass(Pass.STATISTICS, extents, width, limit, is_first)
    blocks, tiles, slots = tile.blocks(rows), tile.tiles(positions), tile.slots(extents.sm_count)
    # One full wave leaves the fewest partial results. Where whole splits cannot fill one, there are several.
    splits = slots // blocks if 4 * blocks <= slots else ceil_div(_WAVES * slots, blocks)
    few_tiles = _FEW_TILES - (is_first and not extents.is_inner and blocks < extents.sm_count)  # SMs would idle
    splits = 1 if tiles <= few_tiles else max(min(splits, tiles // 2), ceil_div(tiles, _MAX_TILES))
    return tuple(tile._replace(splits=splits))


def _unsplit_width(extents: Extents, vectors: int, element_bytes: int) -> int:
    """Narrower blocks are more, and each has more threads for a row. That spares the launch that combines splits if a
    small problem's rows then take one tile, or if a large one has waves of blocks that still read cache lines."""
    if extents.elements * element_bytes <= _SMALL_BYTES:
        width = extents.narrowed(extents.max_width, extents.sm_count // 2, SECTOR_BYTES)
        return width if extents.positions <= vectors * _BLOCK // width else extents.max_width
    blocks = _WAVES * _blocks_per_sm(_BLOCK, _OUTER_REGISTERS) * extents.sm_count
    width = extents.narrowed(extents.max_width, blocks, CACHE_LINE_BYTES)
    is_long = extents.positions >= 2 * vectors * _BLOCK // width  # else the block's sums take much of its time
    return width if is_long and extents.rows >= width * blocks else extents.max_width


@symbolic.pure
def _apply(extents: Extents, words: int) -> tuple:
    # An outer reduction loads constants for each row of a vector, so a thread takes more elements to use them on.
    values = min(_APPLY_VALUES, _APPLY_VALUES * (1 if extents.is_inner else 2) // words)
    if not extents.is_inner and extents.rows * extents.positions * extents.vector_bytes <= _SMALL_BYTES:
        values //= 2  # more blocks, so that PDL cannot crowd them onto a few SMs
    tile = _two_pass(Pass.APPLY, extents, extents.max_width, _max_vectors(values, extents.vector))
    return tuple(tile._replace(splits=tile.tiles(extents.positions)))


def _two_pass(kind: Pass, extents: Extents, width: int, vectors: int, reads_arguments: bool = True) -> RowTile:
    """Only rows that the fewest threads cover with half their vectors get a kernel with fewer."""
    registers = 64 if extents.is_inner else _OUTER_REGISTERS
    if reads_arguments:
        vectors = min(vectors, power_of_two(ceil_div(extents.positions, extents.min_group)))
    group = extents.group(vectors, width)
    threads = _SMALL_BLOCK if reads_arguments and extents.is_small(2 * group) else _BLOCK
    group = min(group, (threads if kind == Pass.APPLY else _BLOCK) // width)
    threads = extents.block(width * group, threads)
    return RowTile(Variant(kind, extents.vector, vectors, _BLOCK, registers), width, group, threads)


def _blocks_per_sm(threads: int, registers: int) -> int:
    return max(1, blocks_per_sm(_H100, warps=threads // _H100.lanes, registers=registers))


def _max_vectors(values: int, vector: Vector, limit: int = _MAX_VECTORS) -> int:
    return max(1, min(limit, values // vector.size))


def _even_above_4(vectors: int) -> int:
    """So that rows of about one length share a kernel."""
    return vectors if vectors <= 4 else vectors + vectors % 2
