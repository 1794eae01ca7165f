"""Attention's random problems and hard cases."""

from collections.abc import Iterator
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds import dropout
from prims.kinds.attr import Attr
from prims.kinds.sdpa import CORNERS, Sdpa
from prims.kinds.sequences import drawn_indices, put_rows, sequences, take_rows
from prims.memory import MemoryDesc, dtypes
from prims.memory.rounding import limits, nearest
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator
from prims.testing.hard_cases import register_hard_cases


@register_generator("sdpa")
def _random_sdpa(dice: Dice) -> Sdpa:
    batch, kv_heads, group = dice.randint(1, 2), dice.randint(1, 2), dice.choice([1, 1, 2, 3])
    queries, keys, head_size = dice.choice([1, dice.size(136), dice.size(136)]), dice.size(264), dice.size(72)
    value_size = head_size if dice.chance(0.7) else dice.size(72)
    layout = dice.choice(["abcd", "acbd"])

    def tensor(*dims: int) -> MemoryDesc:
        return (
            MemoryDesc(dims, dice.dtype(), layout if len(dims) == 4 else None) if dice.is_plain else dice.tensor(dims)
        )

    op = Sdpa(
        tensor(batch, kv_heads * group, queries, head_size),
        tensor(batch, kv_heads, keys, head_size),
        tensor(batch, kv_heads, keys, value_size),
        scale=dice.choice([None, None, None, 0.25, -0.125]),
        causal=dice.choice([None, *CORNERS]),
        prop=dice.choice(["forward_inference", "forward_training", "backward"]),
    )
    if dice.chance(0.5):
        op = _with_sequences(dice, op)
    if dice.chance(0.5):
        op = _with_modifiers(dice, op)
    if dice.chance(0.4):
        dtype = dice.choice([dtypes.boolean, dtypes.boolean, dtypes.f32, op.factor_dtype])
        dims = dice.broadcast(op.score_dims)
        op = op.replace(mask=MemoryDesc(dims, dtype) if dice.is_plain else dice.tensor(dims, dtype=dtype))
    return op if op.is_forward else op.replace(diff_dst=tensor(*op.dst.dims))


def _with_sequences(dice: Dice, op: Sdpa) -> Sdpa:
    """With more sequences, whose queries may be packed, and whose keys are packed, padded or paged."""
    batch, (_, kv_heads, group, queries, keys, head_size, value_size) = dice.randint(1, 4), op.sizes
    storage = dice.choice(["packed", "padded", *["paged"] * 2 * op.is_forward])
    index_type = dice.choice([dtypes.s32, dtypes.s32, dtypes.s64])

    def indices(*dims: int) -> MemoryDesc:
        return dice.tensor(dims, is_output=True, dtype=index_type)

    def resized(desc: MemoryDesc, *dims: int) -> MemoryDesc:
        if not dice.is_plain:
            return dice.tensor(dims, dtype=desc.dtype)
        return desc.like(dims) if len(dims) == 4 else MemoryDesc(dims, desc.dtype)

    fields: dict[str, Any] = {"scale": op.scale, "causal": op.causal, "prop": op.prop}
    query_dims: tuple[int, ...] = (batch, kv_heads * group, queries)
    key_dims: tuple[int, ...] = (batch, kv_heads, keys)
    if dice.chance(0.6):
        query_dims = (queries + dice.randint(0, batch * queries // 2), kv_heads * group)
        fields |= {"cu_seqlens_q": indices(batch + 1), "max_seqlen_q": dice.choice([None, queries])}
    if storage == "packed":
        key_dims = (keys + dice.randint(0, batch * keys // 2), kv_heads)
        fields |= {"cu_seqlens_k": indices(batch + 1), "max_seqlen_k": dice.choice([None, keys])}
    elif storage == "paged":
        size = dice.choice([1, 5, 8, 16, 16, 48, 256])
        entries = -(-keys // size)
        key_dims, fields["page_table"] = (
            (dice.randint(entries, batch * entries), kv_heads, size),
            indices(batch, entries),
        )
    if dice.chance({"packed": 0.3, "padded": 1, "paged": 0.9}[storage]):
        fields["seqlens_k"] = indices(batch)
    return Sdpa(
        resized(op.queries, *query_dims, head_size),
        resized(op.keys, *key_dims, head_size),
        resized(op.values, *key_dims, value_size),
        **fields,
    )


def _with_modifiers(dice: Dice, op: Sdpa) -> Sdpa:
    batch, heads, *_ = op.score_dims
    sinks, slopes = (
        dice.tensor(dims, dtype=dice.choice([dtypes.f32, op.factor_dtype])) if dice.chance(0.4) else None
        for dims in ((heads,), dice.choice([(heads,), (batch, heads)]))
    )
    window = dice.choice([0, 7, 70, 130, -1]), dice.choice([0, 0, 9, -1])
    return op.replace(
        window_size=dice.choice([None, window]), softcap=dice.choice([0, 0, 2, 30]), sinks=sinks, alibi_slopes=slopes
    )


@register_hard_cases("sdpa")
def _sdpa_cases(dtype: str) -> Iterator[Problem]:
    def problem(queries: int, keys: int, heads: tuple[int, int] = (1, 1), **fields: Any) -> Sdpa:
        return Sdpa(MemoryDesc((*heads, queries, 8), dtype), *[MemoryDesc((*heads, keys, 8), dtype)] * 2, **fields)

    def rows(*values: float) -> numpy.ndarray:
        return numpy.array(values)[:, None]

    for heads in ((BEYOND_GRID, 1), (1, BEYOND_GRID)):
        yield Problem(problem(2, 2, heads))
    for prop in ("forward_training", "backward"):
        yield Problem(problem(3, 0, prop=prop))
        yield Problem(problem(0, 3, prop=prop))

    # Rows with no key, whole tiles with none, and a NaN behind the mask.
    level, keep = {"queries": 0, "keys": 0}, [[1, 1], [0, 0]]
    hidden = problem(2, 2, mask=MemoryDesc((2, 2), "bool"), prop="forward_training")
    yield Problem(hidden, inputs=level | {"values": rows(2, 4), "mask": keep})
    saved: dict[str, Any] = {"dst": rows(3, 0), "workspace": [numpy.log(2), -numpy.inf], "diff_dst": 1}
    yield Problem(hidden.replace(prop="backward"), inputs=level | saved | {"values": rows(2, 4), "mask": keep})
    last = numpy.arange(300) == 299
    for mask, values in (
        (MemoryDesc((300,), "bool"), last),
        (MemoryDesc((300,), dtype), numpy.where(last, 0, -numpy.inf)),
    ):
        yield Problem(problem(2, 300, mask=mask), inputs=level | {"values": rows(*range(300)), "mask": values})
    poisoned: dict[str, Any] = {"queries": 1, "keys": rows(1, numpy.nan), "values": rows(5, 9)}
    yield Problem(problem(1, 2, mask=MemoryDesc((2,), "bool")), inputs=poisoned | {"mask": [1, 0]})
    yield Problem(problem(1, 2, causal="top_left"), inputs=poisoned)

    for corner in CORNERS:
        for queries, keys in ((2, 4), (3, 2), (200, 3)):
            yield Problem(problem(queries, keys, causal=corner), inputs=level | {"values": rows(*range(1, keys + 1))})

    # The strides of the side tensors: a gradient that is one element, and head-last statistics.
    broadcast = problem(4, 2, prop="backward", diff_dst=MemoryDesc((1, 1, 4, 8), dtype, strides=(0, 0, 0, 0)))
    yield Problem(broadcast, inputs=level | {"values": 1, "dst": 1, "workspace": numpy.log(2), "diff_dst": 1})
    for prop in ("forward_training", "backward"):
        yield Problem(problem(5, 7, (2, 2), prop=prop, workspace=MemoryDesc((2, 2, 5), "f32", "acb")))
        yield Problem(problem(5, 7, (2, 2), prop=prop), Attr(dropout=True))  # rows start inside a draw of four
    yield from _coarse_cases(dtype)
    yield from _unused_cases(dtype)


def _coarse_cases(dtype: str) -> Iterator[Problem]:
    """Backward passes whose LSE is too large to carry the row sum."""
    rng = numpy.random.default_rng(0)

    def problem(heads: int, length: int, size: int, spread: float, mask: NDArray | None = None) -> Problem:
        descs = [MemoryDesc((1, count, length, size), dtype) for count in (heads, 1, 1)]
        op = Sdpa(
            descs[0], descs[1], descs[2], None if mask is None else MemoryDesc(mask.shape, "f32"), prop="backward"
        )
        queries, keys, values = (
            nearest((scale * rng.standard_normal(desc.dims)).clip(-6e4, 6e4), desc.dtype)
            for scale, desc in zip((spread, spread, 1), descs, strict=True)
        )
        scores = op.scale * queries @ keys.swapaxes(-1, -2) + (0 if mask is None else mask)
        row_max = scores.max(-1, keepdims=True)
        row_sum = (p := numpy.exp(scores - row_max)).sum(-1, keepdims=True)
        saved = {"dst": p / row_sum @ values, "workspace": (row_max + numpy.log(row_sum))[..., 0], "diff_dst": 1}
        inputs: dict[str, Any] = {"queries": queries, "keys": keys, "values": values, **saved}
        return Problem(op, inputs=inputs if mask is None else inputs | {"mask": mask})

    lowest = limits(dtypes.f32).lowest
    yield problem(1, 8, 8, 0, numpy.full((8, 8), lowest))
    yield problem(1, 16, 64, 3e4)
    # Left padding under a causal mask, as language models add it: a padded query has the lowest float for every key.
    positions = numpy.arange(200)
    mask = numpy.where((positions >= 140) & (positions <= positions[:, None]), 0, lowest)
    yield problem(2, 200, 8, 1, mask)
    op, _, inputs = problem(2, 200, 8, 1, mask)
    yield Problem(op, Attr(dropout=True), {**(inputs or {}), **dict(zip(dropout.SCALARS, (0.25, 1, 0), strict=True))})


def _unused_cases(dtype: str) -> Iterator[Problem]:
    """Whatever belongs to no sequence holds NaN."""

    def tensors(*dims: int) -> tuple[MemoryDesc, MemoryDesc]:
        return (desc := MemoryDesc((*dims, 8), dtype)), desc

    queries, offsets, lengths = MemoryDesc((90, 2, 8), dtype), MemoryDesc((6,), "s32"), MemoryDesc((5,), "s32")
    packed: dict[str, Any] = {"cu_seqlens_q": offsets, "max_seqlen_q": 40, "causal": "bottom_right"}
    for prop in ("forward_training", "backward"):
        yield with_nan_unused(
            Sdpa(queries, *tensors(300, 1), cu_seqlens_k=offsets, max_seqlen_k=140, prop=prop, **packed)
        )
        yield with_nan_unused(Sdpa(queries, *tensors(5, 1, 140), seqlens_k=lengths, prop=prop, **packed))
    for size, window in ((16, None), (3, None), (8, (20, 0))):
        paged: dict[str, Any] = {"seqlens_k": lengths, "page_table": MemoryDesc((5, 150 // size), "s32")}
        keys, values = tensors(400 // size, 1, size)
        yield with_nan_unused(Sdpa(queries, keys, values, window_size=window, **paged, **packed))


def with_nan_unused(op: Sdpa, seed: int = 0) -> Problem:
    """A ragged problem with random inputs, which are NaN in the rows and pages that no sequence reads."""
    rng, inputs = numpy.random.default_rng(seed), drawn_indices(op, is_typical=False)
    found = sequences(op if op.page_table else op.replace(window_size=None), inputs)
    for row in op.table():
        if row.is_output or row.name in inputs:
            continue
        dims, is_key = op.tensors()[row.name].dims, row.name in ("keys", "values")
        values: Any = rng.standard_normal(dims) + (6 if row.name == "workspace" else 0)
        values = abs(values) / 16 if row.name == "alibi_slopes" else values
        if row.name in ("queries", "keys", "values", "dst", "diff_dst"):
            values, random = numpy.full(dims, numpy.nan), values
            for sequence in found:
                rows = sequence.key_rows if is_key else sequence.query_rows
                put_rows(values, rows, take_rows(random, rows))
                if is_key and op.page_table and sequence.first_key < sequence.keys:
                    values[rows[0][0], :, : rows[1][0]] = 1  # only whole pages before a window are unused
        inputs[row.name] = values
    return Problem(op, inputs=inputs)
