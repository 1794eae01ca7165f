"""Bringing factors into a layout that the copy engine can address, in the scratchpad."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import prims
from prims import codegen
from prims.codegen.accessor import ABSENT, longs
from prims.memory import dtypes
from prims.memory.tags import Tag

from .arithmetic import Arithmetic
from .factor import Factor

_THREADS, _BLOCKS_PER_SM = 512, 4
_LINE_BYTES = 128  # of a cache line. Longer rows start on one, so that no copy straddles two


class Repacked(NamedTuple):
    factors: Mapping[str, Factor]  # with planes, those are one more batch axis
    launch: prims.Launch
    scratchpad_bytes: int
    flags: tuple[prims.Scratch, int]  # with planes: nonzero where a value could not be cut


def repack(
    sources: Mapping[str, tuple[prims.MemoryDesc, int]], arithmetic: Arithmetic, target: prims.Target
) -> Repacked:
    """One launch for one or two arguments, each given with the axis that is summed, -1 or -2."""
    planes = 3 if arithmetic.planes else 1
    factors, jobs, offset, most_runs = {}, [], 0, 0
    for name, (desc, depth_axis) in sources.items():
        # Where the tensor cores take either order, a factor keeps its own, and nothing is transposed.
        matrix_order = [axis - desc.ndim for axis in desc.axis_order if axis >= desc.ndim - 2]
        inner = (matrix_order[-1] if arithmetic.can_transpose else depth_axis) + desc.ndim
        runs = codegen.Runs(inner, 16 // arithmetic.itemsize)
        packed = _packed(desc, dtypes.bf16 if arithmetic.planes else desc.dtype, runs)
        place = prims.Scratch(offset)

        exact = packed.submemory(desc.dims, (0,) * desc.ndim)
        factor = Factor.of(place, exact, depth_axis)
        factors[name] = factor._replace(batch=[*factor.batch, (planes, packed.size)]) if planes > 1 else factor
        counts = [-(-size // runs.length) if axis == inner else size for axis, size in enumerate(desc.dims)]
        parts = [
            codegen.tensor(name, desc, runs),
            codegen.tensor(place, packed, runs),
            codegen.space(desc, counts, counts),
        ]
        value = prims.Struct([*[part.value for part in parts], longs([desc.dims[inner], packed.size])])
        jobs.append(codegen.Piece(f"hopper::Job<{', '.join(part.type for part in parts)}, {runs.length}>", value))
        offset += -(-planes * packed.nbytes // _LINE_BYTES) * _LINE_BYTES
        most_runs = max(most_runs, math.prod(counts))

    blocks = min(-(-most_runs // _THREADS), _BLOCKS_PER_SM * target.sm_count)
    first, second = [*jobs, ABSENT][:2]
    lines = ['#include "hopper/repack.cuh"', f"using First = {first.type};", f"using Second = {second.type};"]
    source = codegen.source(
        "\n".join([*lines, '#include "hopper/repack.cu"', ""]), {"kPlanes": planes, "kThreads": _THREADS}
    )
    launch = prims.Launch(
        source, "repack", blocks, _THREADS, [first.value, second.value, prims.Scratch(offset)], early_start=True
    )
    return Repacked(factors, launch, offset + 4 * blocks, (prims.Scratch(offset), blocks))


def _packed(desc: prims.MemoryDesc, dtype: prims.DType, runs: codegen.Runs) -> prims.MemoryDesc:
    """A dense tensor with `runs.axis` innermost, and rounded up."""
    line = _LINE_BYTES // dtype.itemsize
    multiple = line if desc.dims[runs.axis] > 4 * line else runs.length
    dims = [-(-size // multiple) * multiple if axis == runs.axis else size for axis, size in enumerate(desc.dims)]
    return prims.MemoryDesc(dims, dtype, Tag((*(axis for axis in range(desc.ndim) if axis != runs.axis), runs.axis)))
