"""Random problems and hard cases of attention."""

from collections.abc import Iterator
from typing import Any

import numpy

from prims.kinds.attr import Attr
from prims.kinds.sdpa import CORNERS, Sdpa
from prims.memory import MemoryDesc as Desc
from prims.memory import dtypes
from prims.testing.generators import BEYOND_GRID, Dice, Problem, register_generator


@register_generator("sdpa")
def _random_sdpa(dice: Dice) -> Sdpa:
    batch, kv_heads, group = dice.randint(1, 2), dice.randint(1, 2), dice.choice([1, 1, 2, 3])
    queries, keys, head_size = dice.choice([1, dice.size(136), dice.size(136)]), dice.size(264), dice.size(72)
    value_size = head_size if dice.chance(0.7) else dice.size(72)
    layout = dice.choice(["abcd", "acbd"])

    def tensor(*dims: int) -> Desc:
        return Desc(dims, dice.dtype(), layout) if dice.is_plain else dice.tensor(dims)

    op = Sdpa(
        tensor(batch, kv_heads * group, queries, head_size),
        tensor(batch, kv_heads, keys, head_size),
        tensor(batch, kv_heads, keys, value_size),
        scale=dice.choice([None, None, None, 0.25, -0.125]),
        causal=dice.choice([None, *CORNERS]),
        prop=dice.choice(["forward_inference", "forward_training", "backward"]),
    )
    if dice.chance(0.4):
        dtype = dice.choice([dtypes.boolean, dtypes.boolean, dtypes.f32, op.factor_dtype])
        dims = dice.broadcast(op.score_dims)
        op = op.replace(mask=Desc(dims, dtype) if dice.is_plain else dice.tensor(dims, dtype=dtype))
    return op if op.is_forward else op.replace(diff_dst=tensor(*op.dst.dims))


def sdpa_cases(dtype: str) -> Iterator[Problem]:
    def problem(queries: int, keys: int, heads: tuple[int, int] = (1, 1), **fields: Any) -> Sdpa:
        return Sdpa(Desc((*heads, queries, 8), dtype), *[Desc((*heads, keys, 8), dtype)] * 2, **fields)

    def rows(*values: float) -> numpy.ndarray:
        return numpy.array(values)[:, None]

    for heads in ((BEYOND_GRID, 1), (1, BEYOND_GRID)):
        yield Problem(problem(2, 2, heads))
    for prop in ("forward_training", "backward"):
        yield Problem(problem(3, 0, prop=prop))
        yield Problem(problem(0, 3, prop=prop))

    # Rows with no key, whole tiles with none, and a NaN behind the mask.
    level, keep = {"queries": 0, "keys": 0}, [[1, 1], [0, 0]]
    hidden = problem(2, 2, mask=Desc((2, 2), "bool"), prop="forward_training")
    yield Problem(hidden, inputs=level | {"values": rows(2, 4), "mask": keep})
    saved: dict[str, Any] = {"dst": rows(3, 0), "workspace": [numpy.log(2), -numpy.inf], "diff_dst": 1}
    yield Problem(hidden.replace(prop="backward"), inputs=level | saved | {"values": rows(2, 4), "mask": keep})
    last = numpy.arange(300) == 299
    for mask, values in ((Desc((300,), "bool"), last), (Desc((300,), dtype), numpy.where(last, 0, -numpy.inf))):
        yield Problem(problem(2, 300, mask=mask), inputs=level | {"values": rows(*range(300)), "mask": values})
    poisoned: dict[str, Any] = {"queries": 1, "keys": rows(1, numpy.nan), "values": rows(5, 9)}
    yield Problem(problem(1, 2, mask=Desc((2,), "bool")), inputs=poisoned | {"mask": [1, 0]})
    yield Problem(problem(1, 2, causal="top_left"), inputs=poisoned)

    for corner in CORNERS:
        for queries, keys in ((2, 4), (3, 2), (200, 3)):
            yield Problem(problem(queries, keys, causal=corner), inputs=level | {"values": rows(*range(1, keys + 1))})

    # The strides of the side tensors: a gradient that is one element, and head-last statistics.
    broadcast = problem(4, 2, prop="backward", diff_dst=Desc((1, 1, 4, 8), dtype, strides=(0, 0, 0, 0)))
    yield Problem(broadcast, inputs=level | {"values": 1, "dst": 1, "workspace": numpy.log(2), "diff_dst": 1})
    for prop in ("forward_training", "backward"):
        yield Problem(problem(5, 7, (2, 2), prop=prop, workspace=Desc((2, 2, 5), "f32", "acb")))
        yield Problem(problem(5, 7, (2, 2), prop=prop), Attr(dropout=True))  # rows start inside a draw of four
