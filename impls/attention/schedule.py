"""The tables of a ragged batch's work tiles, which "attention/schedule.cu" fills on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import prims
from prims import codegen
from prims.memory import dtypes

from ..common.integers import ceil_div, divisors, ints, power_of_two
from .arguments import Arguments

_THREADS, _BUCKET_BITS = 512, 8
_HEADER_BYTES, _ENTRY_BYTES = 64, 64
_SECTION_BYTES = 2**25  # of the tensors that a section's tiles sweep, which should stay in L2
_SECTION_ROUNDS = 8  # of a tile for each SM. With fewer, dealing back and forth no longer evens out the blocks' work

NO_SCHEDULE = prims.Struct((codegen.longs([0, 0]), ints([0] * 4)))


class Table(NamedTuple):
    """It starts `offset` bytes into the scratchpad. The other members are those of `Tiling`."""

    op: prims.Sdpa
    offset: int
    by_keys: bool
    rows: int
    step: int
    grain: int = 1
    packing: int = 1

    @property
    def capacity(self) -> int:
        """The most tiles that any lengths give."""
        op, batch = self.op, self.op.sizes.batch
        dims = (op.keys if self.by_keys else op.queries).dims
        if len(dims) == 3:
            return dims[0] * self.packing // self.rows + batch + 1
        return batch * ceil_div(dims[2] * self.packing, self.rows)

    @property
    def end(self) -> int:
        return self.offset + _HEADER_BYTES + _ENTRY_BYTES * self.capacity

    def schedule(self, units_per_group: int, target: prims.Target) -> prims.Struct:
        """The value of `Schedule`, for a kernel that has that many units for each key/value head."""
        op, kv_heads = self.op, self.op.sizes.kv_heads
        swept = (op.queries, op.dst) if self.by_keys else (op.keys, op.values)
        swept_bytes = sum([desc.size * desc.dtype.bits // 8 for desc in swept])
        rounds = self.capacity * kv_heads * units_per_group // target.sm_count
        sections = 1
        for count in [count for count in range(2, kv_heads + 1) if kv_heads % count == 0]:
            if swept_bytes > sections * _SECTION_BYTES and rounds >= count * _SECTION_ROUNDS:
                sections = count
        return prims.Struct((*self._places(), ints([*divisors(kv_heads // sections * units_per_group), sections])))

    def value(self) -> prims.Struct:
        """That of `Table`."""
        sizes = self.op.sizes
        team = min(power_of_two(ceil_div(2 * self.capacity, sizes.batch)), _THREADS)
        steps = (sizes.queries if self.by_keys else sizes.keys) // self.step
        shift = (steps >> _BUCKET_BITS).bit_length()
        tiling = [int(self.by_keys), self.rows, self.step, self.grain, *divisors(self.packing)]
        return prims.Struct((*self._places(), ints([*tiling, team, shift])))

    def _places(self) -> tuple[prims.Scratch, prims.Scratch]:
        return prims.Scratch(self.offset), prims.Scratch(self.offset + _HEADER_BYTES)


def fill(arguments: Arguments, tables: Sequence[Table], target: prims.Target) -> prims.Launch:
    constants = arguments.constants(dtypes.s32) | {"kThreads": _THREADS, "kTables": len(tables)}
    source = codegen.source("attention/schedule.cu", constants)
    values = [arguments.batch(dtypes.s32), prims.Struct([table.value() for table in tables])]
    return prims.Launch(source, "schedule", len(tables), _THREADS, values, early_start=target.starts_early)
