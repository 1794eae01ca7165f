"""Vectorized elementwise kernels: choosing between the contiguous loop and the shared-memory transpose.

The constants are the best on an H100, for the suites `bandwidth` and `permutations`.
"""

from collections.abc import Iterator
from typing import Any

import prims
from prims import codegen

from ..common.catch_all import BLOCK, Traversal
from ..common.instanced import Instanced
from ..common.integers import ceil_div
from ..common.param_bytes import PARAMETER_BYTES, parameter_bytes
from .flat_problem import VECTOR_BITS, FlatProblem
from .transpose import TransposeTile

_LONG_ROW_BYTES = 512  # DRAM serves pieces of this length about as well in any order, and at any alignment
_MIN_TILE_BYTES, _TILE_BYTES, _MAX_TILE_BYTES = 2048, 16384, 32768
_TILES_PER_SM = 2  # a small tensor gets smaller tiles, until it has this many
_MAX_THREADS = 512  # kMaxThreads of TransposeLoop
_SCALARS_IN_FLIGHT = 4  # for each thread; of vectors, one is enough


class Vectorized(Instanced):
    """The instance "scalar" moves single elements, and so takes pointers of any alignment."""

    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dropout", "rounding", "complex")

    def plan(self, op: Any, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        raise NotImplementedError(f"{type(self).__name__} must define plan")

    def instances(self, op: prims.Operation, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        for name in ("vector", "scalar"):
            plan = self.plan(op, attr, target, has_vectors=name == "vector")
            sizes = [parameter_bytes(*step.args) for step in plan.steps if isinstance(step, prims.Launch)]
            size = max(sizes, default=0)
            prims.require(size <= PARAMETER_BYTES, "its parameters would take {} bytes", size)
            yield plan._replace(name=name)


def traverse(problem: FlatProblem, target: prims.Target, has_vectors: bool) -> Traversal:
    """The transpose if a large input would be read in short or misaligned pieces, and else the contiguous loop."""
    large = [name for name in problem.inputs if all(mode.stride for mode in problem.modes(name))]
    run = problem.longest_run(*large)
    for name in large if not problem.lead else ():  # a tile begins with the input
        if _needs_transpose(problem, name, run) and (traversal := _transpose_loop(problem, name, target, has_vectors)):
            return traversal
    return contiguous_loop(problem, run if has_vectors else 1, target)


def contiguous_loop(problem: FlatProblem, run: int, target: prims.Target) -> Traversal:
    problem.run, unroll = run, 1 if run > 1 else _SCALARS_IN_FLIGHT
    count, bounds = problem.index.count, problem.bounds()
    outputs = codegen.Piece(
        f"flat::ContiguousLoop<{problem.word}, {run}, {BLOCK}, {unroll}, {bounds.type}>",
        prims.Struct((problem.word.array([count]), bounds.value)),
        ("elementwise/loop_contiguous.cuh",),
    )
    return Traversal(problem, outputs, ceil_div(count, run * BLOCK * unroll), BLOCK, early_start=target.starts_early)


def _needs_transpose(problem: FlatProblem, name: str, run: int) -> bool:
    modes = problem.modes(name)
    steps, row_bits = [abs(mode.stride) for mode in modes], modes[0].size * problem.descs[name].dtype.bits
    is_in_order = steps == sorted(steps) or (steps[0] == 1 and row_bits >= 8 * _LONG_ROW_BYTES)
    return not is_in_order or (modes[0].stride == 1 and run > 1 and not problem.holds_vectors(name, run))


def _transpose_loop(problem: FlatProblem, name: str, target: prims.Target, has_vectors: bool) -> Traversal | None:
    desc, has_neighbours = problem.descs[name], any(mode.stride == 1 for mode in problem.modes(name))
    bits = desc.dtype.bits
    chunk = VECTOR_BITS // bits if has_neighbours and has_vectors else 1
    if bits == 4 and (chunk == 1 or desc.offset % 2):  # a chunk is whole bytes
        return None
    problem.run = problem.longest_run() if has_vectors else 1

    def tile_of(nbytes: int) -> TransposeTile | None:
        """None if its rows are so short that their chunks are mostly gaps."""
        tile = TransposeTile(problem, name, chunk, 8 * nbytes // bits)
        return tile if tile.shared_bytes <= min(target.shared_bytes, 3 * nbytes) else None

    bytes_per_tile = problem.index.count * bits // (8 * _TILES_PER_SM * target.sm_count)
    nbytes = min(_TILE_BYTES, max(_MIN_TILE_BYTES, bytes_per_tile))
    if not (tile := tile_of(nbytes)):
        return None
    wants_larger = bytes_per_tile >= _MAX_TILE_BYTES and tile.has_ragged_rows(_LONG_ROW_BYTES)
    if wants_larger and (larger := tile_of(_MAX_TILE_BYTES)):
        tile, nbytes = larger, _MAX_TILE_BYTES

    # Aligned rows do best with few tiles in flight, so large blocks. Ragged ones need more, to hide a longer gather.
    threads = min(nbytes // (64 if tile.splits_sectors else 32), 8 * nbytes // (bits * problem.run), _MAX_THREADS)
    problem.staged = {name: tile.staged()}
    block = max(128, threads // 64 * 64)
    return Traversal(problem, tile.traversal(), tile.blocks, block, tile.shared_bytes, target.starts_early)
