"""What surrounds the gradient kernels of FlashAttention's backward pass: its scratchpad, schedule and preprocess."""

import math
from collections.abc import Mapping, Sequence

import prims
from prims import codegen
from prims.codegen import ABSENT, longs
from prims.memory import dtypes

from ..common.integers import ceil_div, power_of_two, round_up
from . import schedule
from .flash import Attention, Pass

STAT_PLANES = 3  # LSE, delta and row_max

_MARGIN = 1024  # on both sides of the planes of packed queries, whose tensor map reaches beyond them
_THREADS, _VECTOR = 256, 8
_SINK_THREADS = 1024


class Backward:
    """`tiles` has the rows and the step of each gradient kernel. By keys, steps start at multiples of `grain`.

    The scratchpad holds the planes, where each group's coarse rows end, any terms of the sinks, and any tables.
    """

    def __init__(self, attention: Attention, tiles: Mapping[Pass, tuple[int, int]], grain: int = 1) -> None:
        op, sizes = attention.op, attention.sizes
        self._attention, self._head_rows = attention, math.prod(op.queries.dims[:-1]) // attention.heads
        self.heads = attention.views["queries"].dims[0] * attention.heads  # of a plane
        self.plane_bytes = 4 * self.heads * attention.pitch
        self.planes_at = _MARGIN if op.cu_seqlens_q else 0
        self._ends_at = 2 * self.planes_at + STAT_PLANES * self.plane_bytes
        self._terms_at = self._ends_at + 4 * sizes.batch * sizes.kv_heads
        self._bytes = self._terms_at + 4 * attention.heads * self._head_rows * bool(op.sinks)
        self.tables: dict[Pass, schedule.Table] = {}
        for which, (rows, step) in tiles.items() if op.is_ragged else ():
            table = schedule.Table(
                op, round_up(self._bytes, 64), which.by_keys, rows, step, grain if which.by_keys else 1
            )
            self.tables[which], self._bytes = table, table.end

    def row_stats(self) -> prims.Struct:
        """The value of `RowStats`."""
        places = prims.Scratch(self.planes_at), prims.Scratch(self._ends_at)
        return prims.Struct((*places, longs([self.plane_bytes // 4, self._attention.pitch])))

    def schedule(self, which: Pass, slices: int, target: prims.Target) -> prims.Struct:
        """The value of a gradient kernel's `Schedule`."""
        units = slices * (1 if which.by_keys else self._attention.sizes.group)
        return self.tables[which].schedule(units, target) if self.tables else schedule.NO_SCHEDULE

    def plan(self, gradients: Sequence[prims.Launch], name: str, target: prims.Target) -> prims.Plan:
        attention, tables = self._attention, list(self.tables.values())
        first = [schedule.fill(attention.arguments, tables, target)] if tables else []
        return prims.Plan([*first, *self._preprocess(target), *gradients], attention.descs, self._bytes, name)

    def _preprocess(self, target: prims.Target) -> list[prims.Launch]:
        attention, op, sizes = self._attention, self._attention.op, self._attention.sizes
        arguments, by_queries = attention.arguments, next(iter(self.tables.values()), None)
        runs = codegen.Runs(3, _VECTOR if attention.is_aligned else 1)
        lanes = min(8, power_of_two(ceil_div(sizes.value_size, runs.length)))
        inputs = {"DiffDst": arguments.input("diff_dst", runs), "Dst": arguments.input("dst", runs)}
        inputs["Workspace"] = arguments.input("workspace")
        sink_epilogue = arguments.epilogue("diff_sinks") if op.sinks else ABSENT

        places = prims.Scratch(self.planes_at), prims.Scratch(self._terms_at), prims.Scratch(self._ends_at)
        numbers = [sizes.kv_heads, sizes.group, self.plane_bytes // 4, attention.pitch, sizes.value_size]
        numbers += [self._head_rows, by_queries.rows if by_queries else 0]
        listed = by_queries.schedule(1, target) if by_queries else schedule.NO_SCHEDULE
        work = prims.Struct((arguments.batch(dtypes.s32), arguments.per_head(), listed, *places, longs(numbers)))

        constants = arguments.constants(dtypes.s32) | inputs | {"SinkEpilogue": sink_epilogue}
        constants |= {"kScalesFirst": attention.scales_first, "kCoarseLse": op.COARSE_LSE}
        constants |= {"kLanesPerRow": lanes, "kPerLoad": runs.length}
        rows = by_queries.capacity * by_queries.rows * attention.heads if by_queries else self.plane_bytes // 4
        main = prims.Launch(
            codegen.source("attention/backward_preprocess.cu", constants),
            "preprocess",
            sizes.batch * sizes.kv_heads + ceil_div(rows * lanes, _THREADS),
            _THREADS,
            [*[piece.value for piece in inputs.values()], work],
            defines={"PRIMS_HAS_SINKS": op.sinks is not None},
            early_start=target.starts_early,
        )
        if not op.sinks:
            return [main]
        args = [sink_epilogue.value, work]
        return [main, main._replace(entry="diff_sinks", grid=attention.heads, block=_SINK_THREADS, args=args)]
