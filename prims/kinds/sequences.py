"""The sequences of an attention problem, given the values of its offsets, lengths and page table.

The reference, the checker and the peers read those values through `sequences`. Checks and timings draw them here.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy
from numpy.typing import NDArray

from prims.errors import InvalidArguments

if TYPE_CHECKING:
    from prims.kinds.sdpa import Sdpa

INDICES = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "page_table")

_ANY_LENGTH = 2**31

Indices = NDArray[numpy.int64]


class Band(NamedTuple):
    """Query q stands at key q + centre, and sees the keys from q + lower to q + upper."""

    lower: int
    centre: int
    upper: int

    def sees(self, queries: NDArray, keys: NDArray) -> NDArray[numpy.bool_]:
        return (keys >= queries + self.lower) & (keys <= queries + self.upper)


class Sequence(NamedTuple):
    """Where a sequence's rows lie. Its keys before `first_key` are outside every window, and are not read."""

    batch: int
    queries: int
    keys: int
    first_key: int
    query_rows: tuple[Indices, ...]  # each query's indices along the axes that are neither heads nor columns
    key_rows: tuple[Indices, ...]  # likewise, from `first_key` on


def sequences(op: "Sdpa", indices: Mapping[str, NDArray]) -> list[Sequence]:
    """Raises `InvalidArguments`, naming the entry, for a value that is out of range."""
    batch, _, _, max_queries, max_keys, *_ = op.sizes
    query_starts, queries = _spans(op, indices, "cu_seqlens_q", "queries", max_queries)
    key_starts, keys = _spans(op, indices, "cu_seqlens_k", "keys", max_keys)
    if "seqlens_k" in indices:
        lengths = indices["seqlens_k"].astype(numpy.int64)
        _require("seqlens_k", lengths, (lengths >= 0) & (lengths <= keys), "a sequence has room for {} keys", keys)
        keys = lengths

    found = []
    for index, query_count, key_count in zip(range(batch), queries.tolist(), keys.tolist(), strict=True):
        first_key = min(max(op.band(query_count, key_count).lower, 0), key_count) if query_count else key_count
        query_rows = _rows(index, query_starts, numpy.arange(query_count))
        key_rows = _rows(index, key_starts, numpy.arange(first_key, key_count))
        if "page_table" in indices:
            key_rows = _in_pages(op, indices["page_table"], *key_rows)
        found.append(Sequence(index, query_count, key_count, first_key, query_rows, key_rows))
    return found


def take_rows(tensor: NDArray, rows: tuple[Indices, ...]) -> NDArray:
    """[heads, rows, columns] of a tensor that is packed, paged or dense."""
    return tensor.swapaxes(0, 1)[_in_every_head(rows)]


def put_rows(tensor: NDArray, rows: tuple[Indices, ...], values: NDArray) -> None:
    tensor.swapaxes(0, 1)[_in_every_head(rows)] = values


def by_rows(op: "Sdpa", workspace: NDArray) -> NDArray:
    """A view of the workspace with the axes of dst, and one column."""
    return (workspace.T if op.cu_seqlens_q else workspace)[..., None]


def typical_lengths(op: "Sdpa") -> tuple[Indices, Indices]:
    """Each sequence's queries and keys in a timing, longest first.

    They fall geometrically from the longest allowed, at the rate that fills a packed tensor or the pages. A padded
    tensor is half full.
    """
    batch, _, _, queries, keys, *_ = map(int, op.sizes)
    query_counts = _falling(batch, queries, int(op.queries.dims[0]) if op.cu_seqlens_q else batch * queries)
    if op.page_table:
        pages, _, size, _ = map(int, op.keys.dims)
        key_counts = numpy.minimum(_falling(batch, -(-keys // size), pages) * size, keys) if size else 0 * query_counts
        if op.seqlens_k:  # last pages are partly full
            key_counts = numpy.maximum(key_counts - numpy.arange(batch) * 7 % max(size, 1), 0)
    else:
        total = int(op.keys.dims[0]) if op.cu_seqlens_k else max(batch * keys // 2, keys)
        key_counts = _falling(batch, keys, total)
    return query_counts, key_counts if op.seqlens_k or op.cu_seqlens_k else numpy.full(batch, keys)


def drawn_indices(op: "Sdpa", is_typical: bool) -> dict[str, Indices]:
    """For `typical_lengths`, or else with some sequences empty, shorter or of one row. The order is shuffled."""
    rng = numpy.random.default_rng(op.sizes)
    lengths, order = numpy.array(typical_lengths(op)), rng.permutation(op.sizes.batch)
    if not is_typical:
        others = rng.choice([0, 1, *rng.integers(op.sizes.keys + 1, size=4), *[_ANY_LENGTH] * 6], lengths.shape)
        lengths[:, 1:] = numpy.minimum(lengths, others)[:, 1:]
        lengths[:, :1] -= numpy.minimum(lengths[:, :1] // 4, rng.integers(3))
    found = _indices(op, lengths[:, order], rng)
    if op.cu_seqlens_k and op.seqlens_k and not is_typical:
        found["seqlens_k"] = found["seqlens_k"] * 7 // 8
    return found


def _indices(op: "Sdpa", lengths: Indices, rng: numpy.random.Generator) -> dict[str, Indices]:
    """Those that `op` has, for these lengths. Pages are scattered, and shared only if there are too few."""
    queries, keys = lengths
    found = {"cu_seqlens_q": numpy.cumsum([0, *queries]), "cu_seqlens_k": numpy.cumsum([0, *keys]), "seqlens_k": keys}
    if op.page_table:
        pages, _, size, _ = op.keys.dims
        is_used = (
            numpy.arange(op.page_table.dims[1]) * size < (keys if op.seqlens_k else 0 * keys + _ANY_LENGTH)[:, None]
        )
        found["page_table"] = numpy.full(op.page_table.dims, -1)
        found["page_table"][is_used] = numpy.resize(rng.permutation(pages), is_used.sum())
    return {name: values for name, values in found.items() if getattr(op, name)}


def _in_every_head(rows: tuple[Indices, ...]) -> tuple:
    return slice(None), *rows


def _falling(count: int, longest: int, total: int) -> Indices:
    """`count` numbers up to `longest` that add up to `total`, or as nearly as that bound allows."""
    total, low, high = min(total, count * longest), 0.0, 1.0
    for _ in range(50):
        ratio = (low + high) / 2
        low, high = (ratio, high) if (longest * ratio ** numpy.arange(count)).sum() < total else (low, ratio)
    ends = numpy.rint(numpy.cumsum(longest * high ** numpy.arange(count))).astype(numpy.int64)
    return numpy.minimum(numpy.diff(numpy.minimum(ends, total), prepend=0), longest)


def _spans(
    op: "Sdpa", indices: Mapping[str, NDArray], name: str, tensor: str, longest: int
) -> tuple[Indices | None, Indices]:
    """The first row of each sequence, or None if they are not packed, and its number of rows."""
    if name not in indices:
        return None, numpy.full(op.sizes.batch, longest)
    offsets, total = indices[name].astype(numpy.int64), op.tensors()[tensor].dims[0]
    _require(name, offsets, offsets[:1] == 0, "offsets start at {}", 0)
    _require(name, offsets, offsets <= total, f"{tensor} has {{}} rows", total)
    lengths = numpy.diff(offsets, prepend=0)
    _require(name, offsets, lengths >= 0, "the offset before it is {}", offsets - lengths)
    limit = f"that is more than max_seqlen_{name[-1]}, {longest}, after {{}}"
    _require(name, offsets, lengths <= longest, limit, offsets - lengths)
    return offsets[:-1], lengths[1:]


def _rows(batch: int, starts: Indices | None, positions: Indices) -> tuple[Indices, ...]:
    return (numpy.full_like(positions, batch), positions) if starts is None else (starts[batch] + positions,)


def _in_pages(op: "Sdpa", table: NDArray, batches: Indices, positions: Indices) -> tuple[Indices, Indices]:
    count, _, size, _ = op.keys.dims
    entries, slots = numpy.divmod(positions, max(size, 1))
    pages = table[batches, entries].astype(numpy.int64)
    for at in numpy.flatnonzero((pages < 0) | (pages >= count))[:1]:
        raise InvalidArguments(f"page_table[{batches[at]}, {entries[at]}] is {pages[at]}, but there are {count} pages")
    return pages, slots


def _require(name: str, values: Indices, holds: NDArray, rule: str, bounds: Indices | int) -> None:
    for at in numpy.flatnonzero(~holds)[:1]:
        bound = numpy.broadcast_to(bounds, values.shape)[at]
        raise InvalidArguments(f"{name}[{at}] is {values[at]}, but {rule.format(bound)}")
