"""Repacking operands in the scratchpad: into a layout that TMA can address, and f32 into its bf16x6 components."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import prims
from prims import codegen
from prims.codegen import ABSENT, holds_vectors, longs
from prims.kinds.operation import Product
from prims.memory import dtypes
from prims.memory.tags import Tag

from ...common.cost import CostModel
from ...common.fallback import FallbackFlags
from ...common.hardware import CACHE_LINE_BYTES, VECTOR_BYTES
from ...common.integers import ceil_div, round_up
from .mma_types import MmaConfig
from .tma_operand import Axis

_THREADS, _BLOCKS_PER_SM = 512, 4
_MAX_PREFETCH_BYTES = 10 << 20  # of a source; more would push the previous kernel's own operands out of L2
_TRANSPOSING_TEAM = 4
_RAGGED_TEAM, _RAGGED_VECTORS = 32, 4  # of four bytes
# Operations. A small convolution gains little by declining, since the next kernel would mostly copy as well.
_MIN_TO_COPY = {"matmul": 2**24, "grouped_matmul": 2**24, "convolution": 2**20}


class Bf16x6Costs(NamedTuple):
    """The row of costs.yaml."""

    launches: float
    simt_launch: float
    dram_bytes: float
    bf16_operations: float
    simt_operations: float


class Tf32Costs(NamedTuple):
    """The row of costs.yaml."""

    launch: float
    dram_bytes: float
    mma_sync_operations: float
    wgmma_operations: float


_BF16X6_MODEL = CostModel("gemm/sm90/costs.yaml", Bf16x6Costs)
_TF32_MODEL = CostModel("gemm/sm90/costs.yaml", Tf32Costs)


class Stored(NamedTuple):
    """Where an operand is read from."""

    place: prims.Arg | prims.Scratch
    desc: prims.MemoryDesc
    components: tuple[Axis, ...] = ()  # one more axis, for bf16x6


class Repacked(NamedTuple):
    copies: Mapping[str, Stored]
    launch: prims.Launch
    scratchpad_bytes: int
    flags: FallbackFlags  # for bf16x6: set where a value has no exact components


def repack(
    sources: Mapping[str, tuple[prims.MemoryDesc, int]], mma: MmaConfig, target: prims.Target, offset: int = 0
) -> Repacked:
    """One launch for one or two arguments, each given with the axis that is to be innermost."""
    components = mma.component_count
    copies, jobs, threads = {}, [], 0
    for name, (desc, inner) in sources.items():
        runs = codegen.Runs(inner, VECTOR_BYTES // mma.itemsize)
        packed = padded(desc, dtypes.bf16 if mma.components else desc.dtype, runs)
        place, exact = prims.Scratch(offset), packed.submemory(desc.dims, (0,) * desc.ndim)
        copies[name] = Stored(place, exact, ((components, packed.size),) if components > 1 else ())
        job, count = _job(name, desc, Stored(place, packed), runs, target)
        jobs.append(job)
        offset, threads = offset + whole_cache_lines(components * packed.nbytes), threads + count

    blocks = min(ceil_div(threads, _THREADS), _BLOCKS_PER_SM * target.sm_count)
    first, second = [*jobs, ABSENT][:2]
    lines = ['#include "gemm/sm90/repack.cuh"', f"using First = {first.type};", f"using Second = {second.type};"]
    source = codegen.source(
        "\n".join([*lines, '#include "gemm/sm90/repack.cu"', ""]), {"kComponents": components, "kThreads": _THREADS}
    )
    args = [first.value, second.value, prims.Scratch(offset)]
    launch = prims.Launch(source, "repack", blocks, _THREADS, args, early_start=target.starts_early)
    return Repacked(copies, launch, offset + 4 * blocks, FallbackFlags(prims.Scratch(offset), blocks))


def _job(
    name: str, desc: prims.MemoryDesc, packed: Stored, runs: codegen.Runs, target: prims.Target
) -> tuple[codegen.Piece, int]:
    """The `Job` that copies an argument, and the threads that it has work for. `runs` are the copy's vectors."""
    inner, itemsize = runs.axis, packed.desc.dtype.itemsize
    team, each = (1 if desc.axis_order[-1] == inner else _TRANSPOSING_TEAM), 1
    is_long = desc.dims[inner] * itemsize >= 4 * _RAGGED_TEAM * _RAGGED_VECTORS
    if team == 1 and is_long and not holds_vectors(desc, runs):
        runs, team, each = codegen.Runs(inner, 4 // itemsize), _RAGGED_TEAM, _RAGGED_VECTORS
    counts = [ceil_div(n, runs.length * team * each) if axis == inner else n for axis, n in enumerate(desc.dims)]
    parts = [
        codegen.tensor(name, desc, runs),
        codegen.tensor(packed.place, packed.desc, runs),
        codegen.space(desc, counts, counts),
    ]
    threads, (low, high) = math.prod(counts) * team, desc.byte_reach
    prefetch_bytes = high if desc.is_dense and low == 0 and high <= _MAX_PREFETCH_BYTES else 0
    sizes = longs([desc.dims[inner], packed.desc.size, prefetch_bytes, min(threads, _THREADS * target.sm_count)])
    type = f"hopper::Job<{', '.join(part.type for part in parts)}, {inner}, {runs.length}, {team}, {each}>"
    return codegen.Piece(type, prims.Struct([*[part.value for part in parts], sizes])), threads


def require_worth_copying(op: Product, mma: MmaConfig, operands: Mapping[str, prims.MemoryDesc], name: str) -> None:
    """Declines if a slower kernel would be done sooner on the operands as they are. `name` is one that does not fit."""
    operations, values = op.operation_count(), sum([desc.size for desc in operands.values()])
    if not mma.components:
        reason = "{} is {}, which TMA cannot address, and {} operations do not pay for a copy"
        prims.require(operations >= _MIN_TO_COPY[op.kind], reason, name, operands[name], operations)
        return
    costs = _BF16X6_MODEL.constants("bf16x6")  # the repack reads 4 bytes of each value, and writes its components
    moved = values * (4 + 2 * mma.component_count)
    bf16x6_us = costs.launches + moved / costs.dram_bytes + mma.terms * operations / costs.bf16_operations
    simt_us = costs.simt_launch + max(operations / costs.simt_operations, values * 4 / costs.dram_bytes)
    prims.require(bf16x6_us < simt_us, "{} operations on {} values do not pay for bf16x6", operations, values)


def require_worth_transposing(op: Product, name: str, desc: prims.MemoryDesc) -> None:
    """Declines a tf32 operand that mma.sync would read in place at full speed, if wgmma cannot win back its copy."""
    costs = _TF32_MODEL.constants("tf32")
    gain_us = op.operation_count() * (1 / costs.mma_sync_operations - 1 / costs.wgmma_operations)
    pays = gain_us > costs.launch + 2 * desc.nbytes / costs.dram_bytes
    has_vectors = holds_vectors(desc, codegen.Runs(desc.axis_order[-1], VECTOR_BYTES // desc.dtype.itemsize))
    prims.require(pays or not has_vectors, "both operands are MN-major, and wgmma does not pay for a copy of {}", name)


def whole_cache_lines(size: int) -> int:
    """Bytes, rounded up so that the next tensor starts on a cache line."""
    return round_up(size, CACHE_LINE_BYTES)


def padded(desc: prims.MemoryDesc, dtype: prims.DType, runs: codegen.Runs) -> prims.MemoryDesc:
    """A dense tensor with `runs.axis` innermost. Long rows start on a cache line, so that no copy straddles two."""
    line = CACHE_LINE_BYTES // dtype.itemsize
    multiple = line if desc.dims[runs.axis] > 4 * line else runs.length
    dims = [round_up(size, multiple) if axis == runs.axis else size for axis, size in enumerate(desc.dims)]
    return prims.MemoryDesc(dims, dtype, Tag((*(axis for axis in range(desc.ndim) if axis != runs.axis), runs.axis)))
