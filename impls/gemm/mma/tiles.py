"""`MmaTile`: the tiles of the multistage tensor-core GEMM, with their shared memory, registers and occupancy."""

import functools
from typing import NamedTuple

import prims
from prims.dispatch.registry import read_table

from ...common import hardware

STRIP_PADDING = 8  # accumulators after each row of the epilogue's strips, which spread the atom's stores over the banks

_COLUMNS = ("m", "n", "k_bytes", "warps_m", "warps_n", "stages")
_WIDEST_STRIP = 64
_MAX_BLOCKS_PER_SM = 4


class MmaTile(NamedTuple):
    """A row of tiles.yaml: the only source of the kernel's tile, stage and shared-memory numbers."""

    table: str
    family: str
    m: int
    n: int
    k_bytes: int
    warps_m: int
    warps_n: int
    stages: int
    size: int
    packed: bool = False
    prefetch: int = 1
    min_vector: int = 1
    plain: bool = False
    options: tuple[str, ...] = ()

    def name(self, itemsize: int) -> str:
        return f"{self.table}_{self.m}x{self.n}x{self.k_bytes // itemsize}_w{self.warps}s{self.stages}"

    def transposed(self) -> "MmaTile":
        return self._replace(m=self.n, n=self.m, warps_m=self.warps_n, warps_n=self.warps_m)

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def acc_bytes(self) -> int:
        return 8 if self.family.endswith("f64") else 4

    @property
    def copies_async(self) -> bool:
        return self.family in ("sync", "sync_f64")

    @property
    def strip_n(self) -> int:
        """The columns that a warp's epilogue passes through shared memory at a time."""
        columns = self.n // self.warps_n
        return columns if columns % _WIDEST_STRIP else _WIDEST_STRIP

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (self.m + (0 if self.packed else self.n)) * self.k_bytes
        return max(stages, self.warps * self.size * (self.strip_n + STRIP_PADDING) * self.acc_bytes)

    def registers(self, lanes: int) -> int:
        """For one thread in the plainest case: accumulators, two steps of fragments, k-tiles in flight, addresses."""
        m, n = self.m // self.warps_m, self.n // self.warps_n
        waiting = (self.m + self.n) * self.k_bytes * self.prefetch // (4 * self.warps * lanes)
        acc = m * n * self.acc_bytes // (4 * lanes)
        return acc + 8 * (m + n) // self.size + (0 if self.copies_async else waiting) + 48

    @functools.cache  # noqa: B019 - tiles live for ever
    def blocks_per_sm(self, target: prims.Target) -> int:
        registers = min(self.registers(target.lanes), 255) if self.plain else self.registers(target.lanes)
        blocks = hardware.blocks_per_sm(target, shared_bytes=self.shared_bytes, warps=self.warps, registers=registers)
        return max(1, min(blocks, _MAX_BLOCKS_PER_SM))


@functools.cache
def all_tiles() -> tuple[MmaTile, ...]:
    found = []
    for name, table in read_table("gemm/mma/tiles.yaml").items():
        fields = {key: value for key, value in table.items() if key != "tiles"}
        fields["options"] = tuple(fields.get("options", ()))
        found += [MmaTile(name, **dict(zip(_COLUMNS, row, strict=True)) | fields) for row in table["tiles"]]
    return tuple(found)


@functools.cache
def tiles_for(family: str, target: prims.Target, packed_size: int | None = None) -> list[MmaTile]:
    """The tiles that fit the target: those for weights packed in MMA tiles of `packed_size`, or else for plain ones."""
    tiles = [tile for tile in all_tiles() if tile.family == family and tile.shared_bytes <= target.shared_bytes]
    return [tile for tile in tiles if (tile.size if tile.packed else None) == packed_size]
