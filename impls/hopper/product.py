"""What matmul and convolution share on Hopper: the checks, the choice of writer, the schedule and the launch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

import prims
from prims import codegen
from prims.codegen.accessor import ABSENT, holds_vectors
from prims.runtime.tensor_map import ADDRESS_ALIGNMENT, MapLayout

from . import tile as tiling
from .choice import Choice, Shape, choices

INDEX_LIMIT = 2**31 - 1024  # coordinates are 32-bit, and a tile may hang over an edge
_BAND_ROWS = 2048  # 132 tiles of 128 x 256 then cover about 2048 x 2048
_WARM_STEPS = 8
_SHORT_ELTWISE = ("abs", "clip", "hardsigmoid", "hardswish", "linear", "relu", "square")

Axis = tuple[int, int]
"""A size and a stride, in elements."""

Loader = Callable[[int, bool], tuple[str, prims.Struct]]
"""Given the lines in a tile and whether a pair of blocks shares them, a loader's C++ type and value."""


class Product(NamedTuple):
    """A problem in the terms of "hopper/product.cuh"."""

    entry: str  # of the file hopper/ENTRY.cu
    problem: codegen.Problem
    shape: Shape
    rows: Loader
    columns: Loader
    column_axis: int  # of dst
    dst_axes: Sequence[Axis] | None  # dst as (columns, rows, batch...), if strides can say that
    result_fields: numpy.ndarray  # the members of `Result` that follow its map
    constants: tuple[tuple[str, int], ...]


class HopperProduct(prims.Impl):
    """A subclass gives `describe`, which declines or returns a `Product`."""

    engines = ("gpu",)
    archs = ("sm_90a",)
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def describe(self, op: Any, problem: codegen.Problem) -> Product:
        raise NotImplementedError

    def init(self, op: Any, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        return next(self.instances(op, attr, target))

    def instances(self, op: Any, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        types = op.src.dtype, op.weights.dtype
        is_half = types[0] == types[1] and types[0].name in ("f16", "bf16")
        prims.require(is_half, "src is {} and weights {}, needs both f16 or both bf16", *types)
        prims.require(op.dst.dtype.name != "f64", "dst is f64, but the sums are f32")
        problem = codegen.Problem(op, attr)
        for name in op.factors:
            prims.require(not problem.descs[name].blocks, "{} is blocked: {}", name, problem.descs[name])
            prims.require(name not in attr.zero_points, "{} has a zero point", name)
            prims.require(not problem.scales_on_load(name), "the scale of {} varies along the sum", name)
        dst = problem.descs["dst"]
        prims.require(dst.padded_dims == dst.dims, "dst has padding: {}", dst)

        product = self.describe(op, problem)
        batch, rows, columns, steps, *_ = product.shape
        fits = max(rows, columns, 8 * steps, batch * -(-rows // 16) * -(-columns // 16)) < INDEX_LIMIT
        prims.require(fits, "{} results of {} x {} need 64-bit coordinates", batch, rows, columns)
        for choice in choices(product.shape, target.sm_count):
            yield _plan(product, choice, target)


def map_layout(axes: Sequence[Axis], box: Sequence[int], swizzle_bytes: int = 128) -> MapLayout:
    """A tensor map's layout over 16-bit elements. `box` is 1 on the axes that it leaves out."""
    dims = tuple([size for size, _ in axes])
    byte_strides = tuple([2 * stride if size > 1 else ADDRESS_ALIGNMENT for size, stride in axes[1:]])
    return MapLayout(2, dims, byte_strides, (*box, *[1] * (len(axes) - len(box))), swizzle_bytes)


def is_mappable(axes: Sequence[Axis]) -> bool:
    """Whether the copy engine can address these axes: the first contiguous, the others 16 bytes apart or a multiple."""
    (size, stride), *outer = axes
    steps_fit = all(n == 1 or (0 < step < 2**39 and 2 * step % ADDRESS_ALIGNMENT == 0) for n, step in outer)
    return (size == 1 or stride == 1) and steps_fit and max(axes)[0] < INDEX_LIMIT


def matrix_loader(name: str, lines: Axis, depth: Axis, batch: Sequence[Axis], batch_sizes: Sequence[int]) -> Loader:
    """The loader of a factor that is `lines` x `depth`, the sum's axis. Batch axes are listed innermost first."""
    batch = [(size, stride) if stride else (1, 0) for size, stride in batch]
    is_k_major = is_mappable([depth, lines, *batch])
    prims.require(
        is_k_major or is_mappable([lines, depth, *batch]),
        "{} has the strides {}, needs one of 1 and the others multiples of 8",
        name,
        tuple([stride for _, stride in (*reversed(batch), lines, depth)]),
    )
    mask = sum([1 << axis for axis, (size, _) in enumerate(batch) if size > 1])

    def loader(extent: int, is_shared: bool) -> tuple[str, prims.Struct]:
        if is_k_major:
            layout = map_layout([depth, lines, *batch], (tiling.TILE_K, extent // 2 if is_shared else extent))
        else:
            width = next(width for width in (64, 32, 16) if extent % width == 0)
            layout = map_layout([lines, depth, *batch], (width, tiling.TILE_K), 2 * width)
        value = prims.Struct((prims.TensorMap(prims.Arg(name), layout), ints(batch_sizes or [1])))
        return f"MatrixLoader<{extent}, {is_shared:d}, {is_k_major:d}, {len(batch)}, {mask}>", value

    return loader


def ints(values: Sequence[int]) -> numpy.ndarray:
    """Consecutive 32-bit members of a struct."""
    return numpy.array(values, numpy.int32)


def _plan(product: Product, choice: Choice, target: prims.Target) -> prims.Plan:
    tile = choice.tile
    is_bulk, run, epilogue = _writer(product, tile)
    memory = tiling.storage(tile, is_bulk, target.shared_bytes)
    result = prims.Struct((ABSENT.value, product.result_fields))
    if is_bulk and product.dst_axes:
        box = (64, memory.panel) if tile.swapped else (memory.panel, 64)
        dst_map = prims.TensorMap(prims.Arg("dst"), map_layout(product.dst_axes, box, 2 * box[0]))
        result = prims.Struct((dst_map, product.result_fields))
    rows_type, rows = product.rows(tile.rows, tile.shares_rows)
    columns_type, columns = product.columns(tile.columns, tile.shares_columns)
    schedule, blocks = _schedule(product.shape, choice, target)

    types = product.problem.descs["src"].dtype, rows_type, columns_type, epilogue.type, epilogue.headers
    source = _source(product.entry, tile, memory, is_bulk, run, product.constants, *types)
    args = [rows, columns, result, epilogue.value, schedule]
    launch = prims.Launch(
        source, product.entry, blocks, tile.threads, args, memory.shared_bytes, cluster=choice.cluster, early_start=True
    )
    return prims.Plan([launch], product.problem.descs, name=choice.name)


@functools.lru_cache(maxsize=256)
def _source(
    entry: str,
    tile: tiling.Tile,
    memory: tiling.Storage,
    is_bulk: bool,
    run: int,
    constants: tuple[tuple[str, int], ...],
    dtype: prims.DType,
    rows: str,
    columns: str,
    epilogue: str,
    headers: tuple[str, ...],
) -> str:
    """Sizes are no part of it, so it is written once for all of them."""
    declarations = {"Input": dtype, **tiling.constants(tile, memory), "kBulk": is_bulk, "kRun": run, **dict(constants)}
    kernel = f'#include "hopper/loaders.cuh"\nusing Rows = hopper::{rows};\nusing Columns = hopper::{columns};\n'
    return codegen.source(
        f'{kernel}#include "hopper/{entry}.cu"\n',
        declarations | {"Epilogue": codegen.Piece(epilogue, ABSENT.value, headers)},
    )


def _writer(product: Product, tile: tiling.Tile) -> tuple[bool, int, codegen.Piece]:
    """Whether the bulk writer can take the epilogue; the length of a run; and the epilogue for such runs."""
    problem, axis, columns = product.problem, product.column_axis, product.shape.columns
    dst = problem.descs["dst"]
    is_short = all(
        post_op.alg.startswith(_SHORT_ELTWISE)
        for post_op in problem.attr.post_ops
        if isinstance(post_op, prims.post_ops.Eltwise)
    )
    is_storable = dst.dtype.bits == 16 and columns % 8 == 0 and product.dst_axes and is_mappable(product.dst_axes)
    if not tile.split and is_storable and is_short and problem.op.real_dtype().name == "f32":
        run = 1 if tile.swapped else 2
        epilogue = problem.epilogue(runs=codegen.Runs(axis, run))
        is_grouped = columns != dst.dims[axis]
        if epilogue.axes <= (set() if is_grouped else {axis}):
            return True, run, epilogue
    # Without vectors, neighbouring threads should take neighbouring elements.
    lengths = [length for length in (8, 4, 2) if columns % length == 0 and length * dst.dtype.itemsize <= 16]
    run = next((length for length in lengths if holds_vectors(dst, codegen.Runs(axis, length))), 1)
    return False, run, problem.epilogue(runs=codegen.Runs(axis, run))


def _schedule(shape: Shape, choice: Choice, target: prims.Target) -> tuple[numpy.ndarray, int]:
    """The members of `Schedule`, and the number of blocks."""
    unit_rows, unit_columns = choice.tile.unit
    row_units, column_units = -(-shape.rows // unit_rows), -(-shape.columns // unit_columns)
    units = shape.batch * row_units * column_units
    blocks = min(units, choice.resident_clusters(target.sm_count)) * choice.cluster
    band = min(row_units, max(1, _BAND_ROWS // unit_rows))
    # A small grid starts on idle SMs, well before the previous kernel ends. A large one has no time to spare.
    warm_steps = _WARM_STEPS if 2 * blocks <= target.sm_count else 0
    fields = [shape.rows, shape.columns, row_units, column_units, units, band, shape.steps, choice.splits, warm_steps]
    return ints(fields), blocks
