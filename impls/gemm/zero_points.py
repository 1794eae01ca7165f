"""Zero-point compensation for an 8-bit integer matmul, so that kernels multiply the stored values as they are.

A small kernel sums each factor along K if the other has a zero point, and the epilogue subtracts the products exactly.
"""

import math
from typing import NamedTuple

import prims
from prims import DType, MemoryDesc, codegen
from prims.codegen import ABSENT
from prims.memory import dtypes
from prims.memory.rounding import limits

from ..common.hardware import CACHE_LINE_BYTES, VECTOR_BYTES
from ..common.integers import ceil_div, ints, round_up

K_AXES = {"src": -1, "weights": -2}

_HEADERS = ("gemm/zero_points.cuh",)
_THREADS = 256  # kSumThreads
_VECTORS_EACH = 4  # that a thread has in flight
_STRIDED_TEAM = 16


class Compensated(NamedTuple):
    problem: codegen.Problem  # without the factors' zero points, but with an epilogue that makes up for them
    steps: list[prims.Launch]
    scratchpad_bytes: int  # of the sums, which are at its start


def compensate(problem: codegen.Problem, target: prims.Target) -> Compensated:
    """A problem without such zero points comes back as it is."""
    op, attr = problem.op, problem.attr
    assert isinstance(op, prims.Matmul)
    zeroed = [name for name in K_AXES if name in attr.zero_points]
    if not zeroed or any(problem.descs[name].dtype.is_float or problem.scales_on_load(name) for name in K_AXES):
        return Compensated(problem, [], 0)
    for name in zeroed:
        desc = problem.descs[name]
        varying = attr.zero_points[name].varying_axes(name, desc)
        prims.require(desc.ndim + K_AXES[name] not in varying, "{}_zero_point varies along K", name)

    rank, jobs, used = op.dst.ndim, [], 0
    tables: dict[str, tuple[prims.Arg | prims.Scratch, MemoryDesc]] = {}
    for name in [name for name, other in zip(K_AXES, reversed(K_AXES), strict=True) if other in zeroed]:
        desc, k_axis = problem.descs[name].expand_rank(rank), rank + K_AXES[name]
        table = MemoryDesc([1 if axis == k_axis else size for axis, size in enumerate(desc.dims)], dtypes.s32)
        if name == "src" and attr.precomputed_reductions == op.sum_length:
            tables[name] = prims.Arg("src_reductions"), table
            continue
        tables[name] = prims.Scratch(used), table
        jobs.append(_line_sums(name, desc, k_axis, prims.Scratch(used), table, target))
        used += round_up(table.nbytes, CACHE_LINE_BYTES)

    def compensation(runs: codegen.Runs | None) -> codegen.Piece:
        parts = [problem.input_parts(name, rank, runs)[2] for name in K_AXES]
        parts += [codegen.tensor(*tables[name], runs) if name in tables else ABSENT for name in K_AXES]
        value = prims.Struct([*[part.value for part in parts], ints([op.sum_length])])
        reads = tuple([axes for part in parts for axes in part.reads])
        return codegen.Piece(f"Compensation<{', '.join(part.type for part in parts)}>", value, _HEADERS, reads)

    compensated = problem
    for name in zeroed:
        compensated = compensated.with_offsets(name, compensation, sum_type(op, attr))
    return Compensated(compensated, [_launch_sums(jobs, target)] if jobs else [], used)


def _launch_sums(jobs: list[tuple[codegen.Piece, int]], target: prims.Target) -> prims.Launch:
    (first, first_blocks), (second, second_blocks) = [*jobs, (ABSENT, 0)][:2]
    parameters: dict[str, codegen.Parameter] = {"First": first, "Second": second, "first_blocks": ints([first_blocks])}
    blocks = first_blocks + second_blocks
    prims.require(blocks < 2**31, "the sums for the zero points would take {} blocks", blocks)
    options = {"shared_bytes": 4 * _THREADS, "early_start": target.starts_early}
    return codegen.launch("gemm/zero_point_sums.cu", "zero_point_sums", blocks, _THREADS, parameters, None, **options)


def largest_magnitude(op: prims.Operation, attr: prims.Attr, name: str) -> int:
    """Of an integer factor's value less its zero point, as their types bound it."""
    lowest, highest, *_ = limits(op.tensors()[name].dtype)
    least, most, *_ = limits(attr.zero_points[name].dtype) if name in attr.zero_points else (0, 0)
    return int(max(highest - least, most - lowest))


def sum_type(op: prims.Matmul | prims.GroupedMatmul, attr: prims.Attr) -> DType:
    """The cheapest type that holds any sum of the products of two integer factors less their zero points."""
    term = math.prod([largest_magnitude(op, attr, name) for name in K_AXES])
    return next((t for t in (dtypes.s32, dtypes.s64) if op.sum_length <= (2 ** (t.bits - 1) - 1) // term), dtypes.f64)


def _line_sums(
    name: str, desc: MemoryDesc, k_axis: int, place: prims.Scratch, table: MemoryDesc, target: prims.Target
) -> tuple[codegen.Piece, int]:
    """The `LineSums` of a factor, and its blocks."""
    k, is_contiguous, team = desc.dims[k_axis], not desc.blocks and desc.strides[k_axis] == 1, _STRIDED_TEAM
    if is_contiguous:
        team = target.lanes
        while team < _THREADS and team * _VECTORS_EACH * VECTOR_BYTES < k:
            team *= 2
    parts = [codegen.tensor(name, desc), codegen.tensor(place, table, is_output=True), codegen.space(table)]
    type = f"LineSums<{', '.join(part.type for part in parts)}, {k_axis}, {is_contiguous:d}>"
    value = prims.Struct([*[part.value for part in parts], ints([k, team])])
    return codegen.Piece(type, value, _HEADERS), ceil_div(table.size, _THREADS // team)
