"""Matmul on the warp-specialized TMA and wgmma GEMM: f32, f16, bf16, fp8 and int8, in any layout."""

import math
from collections.abc import Iterator

import prims
from prims import codegen
from prims.codegen import ABSENT

from ...common.integers import ceil_div, ints
from ..simt import fallback_launch
from ..zero_points import K_AXES, compensate
from .cost import GemmShape
from .launches import Extras, GemmProblem, HopperImpl, Instantiate, instances
from .mma_types import MmaConfig, mma_config
from .repack import Repacked, repack, require_worth_copying, require_worth_transposing, whole_cache_lines
from .store import result_output
from .tiles import GemmTile
from .tma_operand import Axis, Loader, TmaOperand, axes_of, by_components, merged, packed

_MAX_SCALED_N = 64  # on wgmma's N side, a scale for every index takes three registers for each four
_MAX_COMPENSATED_ROWS = 128
_MAX_KERNELS = 9  # of a layer of floats, whose tenth is the GEMV
_MIN_GATHERED = 64  # wgmma's M


class Matmul(HopperImpl):
    name = "hopper:matmul"
    kind = "matmul"

    def instances(
        self, op: prims.Matmul, attr: prims.Attr, target: prims.Target, instantiate: Instantiate = instances
    ) -> Iterator[prims.Plan]:
        mma = mma_config(op.src.dtype, op.weights.dtype, attr, op.sum_length)
        is_packable = op.weights.dtype.bits == 8 and op.weights.dtype.is_float and math.prod(op.weights.dims[:-2]) == 1
        preferred = {"weights": packed(op.weights)} if is_packable else {}
        problem, before, used = compensate(codegen.Problem(op, attr, preferred), target)
        is_compensated, rank, most_dims = problem.attr != attr, op.dst.ndim, 4 if mma.components else 5
        prims.require(rank <= most_dims, "dst has {} dims, but a tensor map has room for {}", rank, most_dims)
        scales = {}
        for name in K_AXES:
            if problem.scales_on_load(name):
                scales[name], mma = block_scales(problem, name, mma), mma._replace(promotes=True)

        is_packed = is_packable and problem.descs["weights"] == preferred["weights"]
        descs = {name: _distinct_batches(problem.descs[name].expand_rank(rank)) for name in K_AXES}
        operands = {
            name: TmaOperand.of(prims.Arg(name), descs[name], axis, is_packed and name == "weights")
            for name, axis in K_AXES.items()
        }
        if gathered := _gathered(operands, descs, mma):
            operands[gathered] = operands[gathered]._replace(is_gathered=True)
        unfit = [
            name
            for name, operand in operands.items()
            if mma.components or not operand.major(mma) or (descs[name].blocks and not operand.is_packed)
        ]
        packing = None
        if unfit:
            if not is_packed:  # packed weights stay on these kernels at every size
                require_worth_copying(op, mma, descs, unfit[0])
            if gathered:
                require_worth_transposing(op, unfit[0], descs[unfit[0]])
            sources = {name: (descs[name], _inner_axis(name, descs[name], mma)) for name in unfit}
            packing = repack(sources, mma, target, used)
            before, used = [*before, packing.launch], packing.scratchpad_bytes
            for name, (place, desc, components) in packing.copies.items():
                operand = TmaOperand.of(place, desc, K_AXES[name])
                operands[name] = operand._replace(batch=[*operand.batch, *components])
            prims.require(
                all(each.major(mma) for each in operands.values()), "an operand is too large for a tensor map"
            )

        gemm, (rows, columns) = _gemm(op, problem, mma, operands, scales, packing)
        after = []
        if packing and mma.components:  # infinities, NaN and extreme magnitudes go to the CUDA cores
            after = [fallback_launch(problem, target, packing.flags)]

        def suits(tile: GemmTile) -> bool:
            if is_compensated:  # the compiler would keep every row's sums in registers for a second fragment, and spill
                return tile.acc_per_thread == tile.n // 2 and tile.rows <= _MAX_COMPENSATED_ROWS
            return has_room_for_scales(tile, scales.get(rows if tile.swapped else columns))

        gemm = gemm._replace(scratchpad_bytes=whole_cache_lines(used))
        for name, steps, scratchpad_bytes in instantiate([gemm], target, suits if scales or is_compensated else None):
            yield prims.Plan([*before, *steps, *after], problem.descs, scratchpad_bytes, name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        def gemm(dtype: str, src: str = "ab", weights: str = "ba", size: int = 128) -> prims.Matmul:
            return prims.Matmul(
                prims.MemoryDesc((size, 16 * size), dtype, src), prims.MemoryDesc((16 * size, size), dtype, weights)
            )

        blocks = {"src": prims.Scale((0, 1), (1, 128)), "weights": prims.Scale((0, 1), (128, 128))}
        yield gemm("f16"), prims.Attr()
        yield gemm("bf16", "ba", "ab"), prims.Attr()
        yield gemm("s8", weights="ab"), prims.Attr()
        yield (
            gemm("u8"),
            prims.Attr(zero_points={"src": prims.ZeroPoint((0,), dtype="u8"), "weights": prims.ZeroPoint()}),
        )
        yield gemm("f32", size=384), prims.Attr()
        for src, weights in (("ab", "ba"), ("ab", "ab"), ("ba", "ba")):
            op = gemm("f32", src, weights)
            yield op.replace(dst=op.dst.with_format("ab")), prims.Attr(fpmath="tf32")
        yield (
            gemm("f8_e4m3", weights="any"),
            prims.Attr(scales={"src": prims.Scale((0,)), "weights": prims.Scale((1,))}),
        )
        yield gemm("f8_e4m3"), prims.Attr(scales=blocks)


def _gathered(operands: dict[str, TmaOperand], descs: dict[str, prims.MemoryDesc], mma: MmaConfig) -> str | None:
    """The MN-major tf32 operand that is read in place. Only one can be.

    So it is the larger of those that TMA cannot give wgmma as they are, if it fills the M side.
    """
    if mma.itemsize != 4:
        return None
    unfit = [name for name, operand in operands.items() if not operand.major(mma)]
    for name in sorted(unfit, key=lambda name: descs[name].size)[-1:]:
        operand = operands[name]._replace(is_gathered=True)
        if operand.major(mma) and operand.mn[0] >= _MIN_GATHERED and not descs[name].blocks:
            return name
    return None


def _inner_axis(name: str, desc: prims.MemoryDesc, mma: MmaConfig) -> int:
    """Of an operand's copy. Where the tensor cores take either order, it keeps its own, and nothing is transposed."""
    own = [axis for axis in desc.axis_order if axis >= desc.ndim - 2][-1]
    return own if mma.can_transpose else desc.ndim + K_AXES[name]


def _distinct_batches(desc: prims.MemoryDesc) -> prims.MemoryDesc:
    """A batch axis of stride 0 as one of size 1, so that what it repeats is repacked only once."""
    if desc.blocks or 0 not in desc.strides[:-2]:
        return desc
    batch = [size if stride else 1 for size, stride in zip(desc.dims[:-2], desc.strides, strict=False)]
    return desc.submemory((*batch, *desc.dims[-2:]), (0,) * desc.ndim)


def _gemm(
    op: prims.Matmul,
    problem: codegen.Problem,
    mma: MmaConfig,
    operands: dict[str, TmaOperand],
    scales: dict[str, tuple[codegen.Piece, int]],
    packing: Repacked | None,
) -> tuple[GemmProblem, tuple[str, str]]:
    """Also returns which arguments play the rows and the columns."""
    dst, rank = problem.descs["dst"], op.dst.ndim
    axes = axes_of(dst)
    all_batches = batch_sizes = list(dst.dims[-3::-1])

    # The kernel's columns are the ones that are adjacent in dst, so a column-major dst is computed transposed.
    is_column_major = dst.axis_order.index(rank - 2) > dst.axis_order.index(rank - 1)
    names = ("weights", "src") if is_column_major else ("src", "weights")
    if is_column_major:
        axes[:2], mma = axes[1::-1], mma.mirrored()
    rows, columns = operands[names[0]], operands[names[1]]
    column_axis, batch_rows = rank - 2 if is_column_major else rank - 1, axes[1][0]

    by_token = "src" in scales and _varies_by_batch(problem, "src")
    may_fold = not scales or (by_token and not is_column_major)
    folded = _fold(rows, columns, axes, mma) if rank > 2 and may_fold else None
    is_folded = folded is not None
    prims.require(is_folded or not by_token, "src_scale varies along K and along batches that are not one matrix")
    if folded:
        (rows, columns, axes), batch_sizes = folded, []

    row_axis = only_row_axis(problem, column_axis) if is_folded else -1
    cheap_axes = frozenset([column_axis] if is_folded and row_axis < 0 else range(rank))
    extras = Extras(*[scales[name][0] if name in scales else ABSENT for name in names])
    if packing and mma.components:
        extras = extras.unless(packing.flags)
    row_bytes = (problem.descs[names[0]].size * mma.itemsize + dst.size * dst.dtype.itemsize) // axes[1][0]
    k_tiles, other_bytes = ceil_div(op.sum_length, mma.tile_k), problem.descs[names[1]].size * mma.itemsize
    gemm = GemmProblem(
        "matmul",
        mma,
        _tables(mma, rows, columns),
        GemmShape(math.prod(batch_sizes), axes[1][0], axes[0][0], (k_tiles,), row_bytes, other_bytes),
        _loader(rows, mma, batch_sizes, 0),
        _loader(columns, mma, batch_sizes, 1),
        result_output(problem, column_axis, axes, cheap_axes, ints([batch_rows, *(all_batches or [1])])),
        result_constants(rank, is_column_major, is_folded, row_axis),
        extras,
        costs="matmul_float" if _is_plain_float(mma) else "",
        overlaps_rows=_is_plain_float(mma) and rows.major(mma) == "k" and not _may_read_dst(problem),
        most_kernels=_MAX_KERNELS if _is_plain_float(mma) and math.prod(batch_sizes) == 1 else 0,
    )
    return gemm, names


def result_constants(
    rank: int, is_column_major: bool, is_folded: bool, row_axis: int = -1
) -> tuple[tuple[str, int], ...]:
    """Those of `Result` in "gemm/sm90/matmul.cu"."""
    return ("kBatchRank", rank - 2), ("kColumnMajor", is_column_major), ("kFolded", is_folded), ("kRowAxis", row_axis)


def only_row_axis(problem: codegen.Problem, column_axis: int) -> int:
    """`kRowAxis` for folded batches. It is worth a kernel of its own only where the epilogue reads scales by token."""
    long = [axis for axis, size in enumerate(problem.descs["dst"].dims) if size > 1 and axis != column_axis]
    return long[0] if len(long) == 1 and "src" in problem.attr.scales else -1


def _may_read_dst(problem: codegen.Problem) -> bool:
    """Then no result may be computed twice. A post-op's operand may be dst itself."""
    sums = any(isinstance(post_op, prims.post_ops.Sum) for post_op in problem.attr.post_ops)
    sizes = [desc.size for desc in problem.attr.operands().values()]
    return sums or bool(problem.op.blend[1]) or problem.descs["dst"].size in sizes


def _is_plain_float(mma: MmaConfig) -> bool:
    return mma.itemsize > 1 and mma.table == "plain"


def _tables(mma: MmaConfig, rows: TmaOperand, columns: TmaOperand) -> tuple[str, ...]:
    """Of tiles.yaml."""
    if rows.is_gathered or columns.is_gathered:
        return ("gathered_rows" if rows.is_gathered else "gathered_columns",)
    return ("plain", "mid_sized") if _is_plain_float(mma) else (mma.table,)


def _fold(
    rows: TmaOperand, columns: TmaOperand, dst: list[Axis], mma: MmaConfig
) -> tuple[TmaOperand, TmaOperand, list[Axis]] | None:
    """Batches that share the columns' operand as one tall matrix, if their rows are evenly spaced."""
    count = len(dst) - 2  # of batch axes; an operand's components come after them
    mn, dst_rows = merged([rows.mn, *rows.batch[:count]]), merged(dst[1:])
    if not (mn and dst_rows and mn[0] == dst_rows[0]) or any(size > 1 for size, _ in columns.batch[:count]):
        return None
    tall = rows._replace(mn=mn, batch=rows.batch[count:])
    return (tall, columns._replace(batch=columns.batch[count:]), [dst[0], dst_rows]) if tall.major(mma) else None


def _loader(operand: TmaOperand, mma: MmaConfig, batch_sizes: list[int], side: int) -> Loader:
    return by_components(operand.loader(mma, [*batch_sizes, 1] if mma.components else batch_sizes), mma, side)


def _varies_by_batch(problem: codegen.Problem, name: str) -> bool:
    desc = problem.descs[name]
    return any(axis < desc.ndim - 2 for axis in problem.attr.scales[name].varying_axes(name, desc))


def has_room_for_scales(tile: GemmTile, on_n_side: tuple[codegen.Piece, int] | None) -> bool:
    return on_n_side is None or tile.n <= _MAX_SCALED_N or on_n_side[1] % 32 == 0


def block_scales(problem: codegen.Problem, name: str, mma: MmaConfig) -> tuple[codegen.Piece, int]:
    """The `BlockScales` of an operand whose scale varies along K, and how many rows or columns share each value."""
    desc, form, values = problem.descs[name], problem.attr.scales[name], problem.descs[name + "_scale"]
    prims.require(mma.operands[0] in ("e4m3", "e5m2"), "the scale of {} varies along K, which needs fp8", name)
    k_axis = desc.ndim + K_AXES[name]
    mn_axis = 2 * desc.ndim - 3 - k_axis
    groups = form.varying_axes(name, desc)
    count, last = desc.dims[mn_axis], mn_axis
    if problem.op.kind == "grouped_matmul":
        is_own = desc.ndim == 2 or groups.get(0, desc.dims[0]) == 1
        prims.require(is_own, "{}_scale varies along K, but groups share it", name)
    elif _varies_by_batch(problem, name):  # then the batches are folded, and the tokens take the place of the rows
        *outer, last = [axis for axis, size in enumerate(desc.dims[:-1]) if size > 1]
        by_token = name == "src" and last in groups and all(groups.get(axis) == 1 for axis in outer)
        prims.require(by_token, "{}_scale varies along both K and a batch", name)
        count = math.prod(desc.dims[:-1])
    k_tile_group, rest = divmod(groups[k_axis], mma.tile_k)
    prims.require(not rest, "{}_scale has groups of {} along K, needs a multiple of 128", name, groups[k_axis])
    prims.require(values.size < 2**31, "{}_scale has {} values, which need 64-bit offsets", name, values.size)

    strides = dict(zip(form.groups_by_axis(name, desc), values.strides, strict=True))
    mn_group, mn_stride = (groups[last], strides[last]) if last in groups else (2**30, 0)
    fields = ints([mn_stride, strides[k_axis], count - 1])
    value = prims.Struct((prims.Arg(name + "_scale"), fields))
    arguments = f"{codegen.type_name(values.dtype)}, {mn_group}, {k_tile_group}"
    return codegen.Piece(f"BlockScales<{arguments}>", value), mn_group
