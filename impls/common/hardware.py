"""Occupancy, and the sizes of the hardware that tiles and cost models depend on."""

import prims

from .integers import round_up

KIB = 1024
VECTOR_BYTES = 16  # a thread's widest access
SECTOR_BYTES = 32
CACHE_LINE_BYTES = 128
SCHEDULERS = 4  # of an SM. Each has a quarter of the register file


def blocks_per_sm(target: prims.Target, *, shared_bytes: int = 0, warps: int = 1, registers: int = 0) -> int:
    """Occupancy as shared memory and a thread's registers limit it, which may be 0. What is left out sets no limit."""
    reserved = target.features.reserved_shared_bytes
    by_memory = (target.shared_bytes + reserved) // max(shared_bytes + reserved, 1)
    per_scheduler = target.features.registers_per_sm // SCHEDULERS // max(round_up(registers, 8) * target.lanes, 1)
    return min(by_memory, SCHEDULERS * per_scheduler // warps)


def shared_bytes_per_block(target: prims.Target, blocks: int) -> int:
    """The most shared memory with which this many blocks still fit on an SM."""
    reserved = target.features.reserved_shared_bytes
    return (target.shared_bytes + reserved) // blocks - reserved


def max_active_clusters(size: int, sm_count: int) -> int:
    """For blocks that have an SM each. It is 0 on a slice of a GPU that is too small for one cluster.

    A cluster lies within one GPC of about 16 SMs. GPCs vary in size, which costs all but pairs a tenth.
    """
    if size <= 2 or size > sm_count:
        return sm_count // size
    return max(1, sm_count * 10 // 11 * (16 // size) // 16)
