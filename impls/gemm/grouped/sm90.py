"""Grouped matmul on the warp-specialized GEMM, whose tile scheduler reads the offsets."""

from collections.abc import Iterator

import prims
from prims import MemoryDesc, codegen
from prims.codegen import ABSENT

from ...common.integers import ceil_div, ints
from ..groups import GroupedProblem
from ..sm90 import launches
from ..sm90.cost import Choice, GemmShape
from ..sm90.launches import Extras, GemmProblem, Grouping, Instance
from ..sm90.matmul import block_scales, has_room_for_scales, result_constants
from ..sm90.mma_types import MmaConfig, mma_config
from ..sm90.repack import repack, require_worth_copying, whole_cache_lines
from ..sm90.store import Output, result_output
from ..sm90.tiles import GemmTile, box_rows
from ..sm90.tma_operand import INDEX_LIMIT, Loader, TmaOperand, axes_of, is_mappable, map_layout, strip_width
from ..zero_points import K_AXES
from . import sm90_cost

_MIN_ROWS_TO_COPY = 64  # of a group, on average. With fewer, a copy of all the weights takes longer than the GEMM


class GroupedMatmul(launches.HopperImpl):
    name = "hopper:grouped_matmul"
    kind = "grouped_matmul"

    def instances(self, op: prims.GroupedMatmul, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        mma, problem = mma_config(op.src.dtype, op.weights.dtype, attr, op.sum_length), GroupedProblem(op, attr)
        prims.require(not mma.components, "f32 needs an fpmath other than strict")
        prims.require(mma.can_transpose or not op.groups_k, "groups along K need MN-major operands, which have 16 bits")
        descs = {name: problem.descs[name] for name in K_AXES}
        operands = {name: TmaOperand.of(prims.Arg(name), descs[name], axis) for name, axis in K_AXES.items()}
        before, used = [], 0
        if unfit := [name for name in K_AXES if descs[name].blocks or not _is_loadable(op, name, operands[name], mma)]:
            require_worth_copying(op, mma, descs, unfit[0])
            pays = op.groups_k or "weights" not in unfit or op.total >= _MIN_ROWS_TO_COPY * op.groups
            prims.require(pays, "weights is {}, and {} rows do not pay for a copy", descs["weights"], op.total)
            packing = repack({name: (descs[name], _inner_axis(op, name)) for name in unfit}, mma, target)
            before, used = [packing.launch], whole_cache_lines(packing.scratchpad_bytes)
            operands |= {name: TmaOperand.of(*copy[:2], K_AXES[name]) for name, copy in packing.copies.items()}
            fits = all(_is_loadable(op, name, operand, mma) for name, operand in operands.items())
            prims.require(fits, "an operand is too large for a tensor map")

        found = (_along_k if op.groups_k else _along_rows)(problem, mma, operands, used, target)
        for name, steps, scratchpad_bytes in found:
            yield prims.Plan([*before, *steps], problem.layouts, scratchpad_bytes, name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        def rows(dtype: str, layout: str = "acb") -> prims.GroupedMatmul:
            return prims.GroupedMatmul(MemoryDesc((300, 256), dtype), MemoryDesc((5, 256, 384), dtype, layout), offsets)

        offsets = MemoryDesc((5,), "s32")
        blocks = {"src": prims.Scale((0, 1), (1, 128)), "weights": prims.Scale((0, 1, 2), (1, 128, 128))}
        yield rows("bf16"), prims.Attr()
        yield rows("f16", "abc"), prims.Attr()
        yield rows("f8_e4m3"), prims.Attr(scales={"src": prims.Scale((0,)), "weights": prims.Scale((0, 2))})
        yield rows("f8_e4m3"), prims.Attr(scales=blocks)
        factors = MemoryDesc((136, 300), "bf16", "ba"), MemoryDesc((300, 264), "bf16")
        yield prims.GroupedMatmul(*factors, offsets), prims.Attr()


def _is_loadable(op: prims.GroupedMatmul, name: str, operand: TmaOperand, mma: MmaConfig) -> bool:
    """A box starts on 16 bytes and a group anywhere, so the axis that they divide cannot be the innermost."""
    if op.groups_k:
        return is_mappable([operand.mn, operand.k], mma.itemsize)
    return operand.major(mma) == "k" if name == "src" else operand.major(mma) is not None


def _inner_axis(op: prims.GroupedMatmul, name: str) -> int:
    """Of an operand's copy."""
    return 0 if op.groups_k and name == "src" else 1


def _along_rows(
    problem: GroupedProblem, mma: MmaConfig, operands: dict[str, TmaOperand], used: int, target: prims.Target
) -> Iterator[Instance]:
    op = problem.op
    scales = {name: block_scales(problem, name, mma) for name in K_AXES if problem.scales_on_load(name)}
    extras = Extras(*[scales[name][0] if name in scales else ABSENT for name in K_AXES])
    mma = mma._replace(promotes=True) if scales else mma
    loaders = _rows_loader(operands["src"], mma), operands["weights"].loader(mma, [op.groups])
    shape = GemmShape(1, op.total, op.dst.dims[1], (ceil_div(op.sum_length, mma.tile_k),), 0, 0)
    table, (output, grouping) = "grouped_promoted" if mma.promotes else "grouped", grouped_rows(problem)
    gemm = GemmProblem(
        "matmul", mma, (table,), shape, *loaders, output, result_constants(3, False, False), extras, used
    )

    def suits(tile: GemmTile) -> bool:
        return has_room_for_scales(tile, scales.get("src" if tile.swapped else "weights"))

    return instances(gemm._replace(grouping=grouping), target, suits)


def grouped_rows(problem: GroupedProblem) -> tuple[Output, Grouping]:
    """The result and the groups of a problem whose groups divide the rows."""
    op, dst = problem.op, problem.descs["dst"]
    tiles = (op.total // 16 + op.groups) * ceil_div(dst.dims[2], 64)
    prims.require(
        max(*dst.dims, op.sum_length, tiles) < INDEX_LIMIT, "dst is {}, which needs 64-bit coordinates", op.dst
    )
    output = result_output(problem, 2, axes_of(dst)[:2], frozenset(range(3)), ints([op.total, op.groups]))
    return output._replace(clips_rows=True), Grouping(problem.groups(), op.groups)


def _rows_loader(src: TmaOperand, mma: MmaConfig) -> Loader:
    """`GroupRowsLoader` of "gemm/sm90/group_loaders.cuh"."""

    def loader(extent: int, multicast: bool) -> codegen.Piece:
        layout = map_layout([src.k, src.mn], (mma.tile_k, box_rows(extent)), mma.itemsize)
        return codegen.Piece(f"GroupRowsLoader<{extent}, {multicast:d}>", prims.TensorMap(src.place, layout))

    return loader


def instances(gemm: GemmProblem, target: prims.Target, suits: launches.Suits | None = None) -> Iterator[Instance]:
    """Every instance of a GEMM whose groups divide the rows, the fastest first."""
    assert gemm.grouping is not None
    _, rows, columns, (k_tiles,), *_ = gemm.shape
    work = sm90_cost.Work(gemm.grouping.number, rows, columns * (1 + gemm.is_gated), k_tiles)
    tiles = [tile for tile in sm90_cost.rank(gemm.tables[0], work, target) if suits is None or suits(tile)]
    for tile in tiles:
        yield launches.instance(gemm, Choice(tile), target)
    if tiles and isinstance(gemm.output.place, prims.Arg):
        yield launches.instance(gemm, Choice(tiles[0]), target, is_aligned=False)


def _along_k(
    problem: GroupedProblem, mma: MmaConfig, operands: dict[str, TmaOperand], used: int, target: prims.Target
) -> Iterator[Instance]:
    """A batched GEMM, whose tiles the dense cost model ranks as if the groups were equal."""
    op, dst = problem.op, problem.descs["dst"]
    for name in K_AXES:
        prims.require(not problem.scales_on_load(name), "{}_scale varies along K", name)
    is_column_major, axes = dst.axis_order.index(1) > dst.axis_order.index(2), axes_of(dst)
    rows, columns = [_k_loader(operands[name], mma) for name in K_AXES][:: -1 if is_column_major else 1]
    if is_column_major:
        axes[:2] = axes[1::-1]
    output = result_output(problem, 2 - is_column_major, axes, frozenset(range(3)), ints([axes[1][0], op.groups]))
    k, (width, height) = ceil_div(op.total, op.groups), (axes[0][0], axes[1][0])
    row_bytes = op.groups * (k * mma.itemsize + width * dst.dtype.itemsize)
    shape = GemmShape(op.groups, height, width, (ceil_div(k, mma.tile_k),), row_bytes, op.total * width * mma.itemsize)
    gemm = GemmProblem(
        "matmul", mma, ("grouped_k",), shape, rows, columns, output, result_constants(3, is_column_major, False)
    )
    grouping = Grouping(problem.groups(), op.groups, divides_k=True)
    return launches.instances([gemm._replace(scratchpad_bytes=used, costs="matmul_float", grouping=grouping)], target)


def _k_loader(operand: TmaOperand, mma: MmaConfig) -> Loader:
    """`GroupKLoader` of "gemm/sm90/group_loaders.cuh"."""

    def loader(extent: int, multicast: bool) -> codegen.Piece:
        layout = map_layout([operand.mn, operand.k, operand.k], (strip_width(extent), mma.tile_k), mma.itemsize)
        layout = layout._replace(backing_bytes=((operand.k[0] - 1) * operand.k[1] + operand.mn[0]) * mma.itemsize)
        value = prims.Struct((prims.TensorMap(operand.place, layout), ints([1])))
        return codegen.Piece(f"GroupKLoader<{extent}, {multicast:d}>", value)

    return loader
