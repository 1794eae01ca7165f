"""Dynamic scales as row reductions: a reorder whose rows are the groups, and a result that finds its own scales."""

import functools
import math
from collections.abc import Iterator

import prims
from prims import MemoryDesc, codegen
from prims.dispatch.impl import Declined
from prims.memory import dtypes
from prims.memory.tags import MAX_RANK

from ..common.instanced import Instanced
from ..common.integers import power_of_two
from . import tiles
from .launch import Kernel, Operand, launch_rows
from .planner import Planner
from .tiles import Footprint, Pass, RowTile, Variant, Vector
from .view import View

_RUN_BYTES = 64  # of a group, that one thread takes. Finding a scale costs as much as quantizing a dozen elements
_RUN_BLOCK, _RUN_REGISTERS = 128, 64


def dynamic_result(result: Operand, form: prims.Scale, group: int = 0) -> Operand:
    """`result` with a scale for each row, or for each `group` elements along one."""
    name, element = str(result.place), result.desc.dtype
    prims.require(result.desc.is_plain and not result.desc.offset % 2, "{} is blocked, or starts inside a byte", name)
    scales = form.values_by_axis(name, result.desc)
    if group:  # the kernel steps along the last axis itself
        scales = scales.submemory((*scales.dims[:-1], 1), [0] * scales.ndim)
    wrap = functools.partial(_dynamically_scaled, element, codegen.scale_rule(form, element), group)
    desc = result.desc.with_dtype(dtypes.u8) if element.bits == 4 else result.desc
    return Operand(name, desc, (*result.fused, Operand(name + form.SUFFIX, scales)), wrap)


def _dynamically_scaled(
    element: prims.DType,
    rule: codegen.Piece,
    group: int,
    epilogue: codegen.Piece,
    result: Operand,
    view: View,
    tile: RowTile,
) -> codegen.Piece:
    size, is_peeled, interleaved = tile.vector
    runs, scales = codegen.Runs(view.last, size), result.fused[-1]
    prims.require(tile.variant.kind == Pass.SINGLE, "a row does not fit in registers")
    prims.require(not (is_peeled or interleaved), "its rows are no whole vectors")
    has_bytes = element.bits == 8 or (size > 1 and codegen.holds_vectors(result.desc, runs))
    prims.require(has_bytes, "{} does not lie in whole bytes as src does", result.place)
    lanes = group // size
    if group:
        are_lanes = view.is_inner and group == size * power_of_two(lanes) and lanes <= 32 and tile.group % lanes == 0
        prims.require(are_lanes, "a group of {} is not the vectors of some neighbouring threads", group)
    accessor = codegen.tensor(scales.place, scales.desc, runs, is_output=True)
    # A generated struct needs a name before it can be a template's argument.
    text = f"""{{
    struct Epilogue {epilogue.type};
    using Element = {codegen.type_name(element)};
    using Rule = {rule.type};
    static constexpr int kGroupLanes = {lanes};
    Epilogue epilogue;
    {accessor.type} scales;
}}"""
    return codegen.Piece(text, prims.Struct((epilogue.value, accessor.value)), (*epilogue.headers, *rule.headers))


class Quantize(Instanced):
    """One pass if a group fits in registers, and a reorder of the narrow values if dst does not lie as src does.

    Else the scales, and then a plain reorder.
    """

    name = "generic:quantize"
    kind = "reorder"
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dynamic_scales", "rounding")

    def instances(self, op: prims.Reorder, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require("dynamic_scales" in attr.demands, "dst has no dynamic scale")
        groups = _Groups(op, attr, target)
        try:
            yield groups.single_pass() if groups.are_alike else groups.staged()
        except Declined as refusal:
            prims.require(not attr.post_ops, "post-ops need a single pass, but {}", refusal)
        if not attr.post_ops:
            yield groups.two_passes()

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Reorder, prims.Attr]]:
        """MXFP4, NVFP4, fp8 by token and in blocks, and int4 in groups down the columns."""
        for dtype, groups, scale, rule in (
            ("f4_e2m1", (1, 32), "e8m0", "ceil"),
            ("f4_e2m1", (1, 16), "f8_e4m3", "amax"),
            ("f8_e4m3", (1, 4096), "f32", "amax"),
            ("f8_e4m3", (128, 128), "f32", "amax"),
            ("s4", (128, 1), "bf16", "amax"),
        ):
            attr = prims.Attr(scales={"dst": prims.Scale((0, 1), groups, scale, rule)})
            yield prims.Reorder(MemoryDesc((1024, 4096), "bf16"), dst_dtype=dtype), attr


class _Groups:
    """A problem with each axis split in two, its groups and the indices of one. Rows span the second of each pair."""

    def __init__(self, op: prims.Reorder, attr: prims.Attr, target: prims.Target) -> None:
        self._op, self._attr, self._target, self._form = op, attr, target, attr.scales["dst"]
        self._descs = descs = prims.resolve_layouts(op, attr)
        self._problem = codegen.Problem(op, attr.without_quantization("dst"))
        src = descs["src"]
        prims.require(src.is_plain and src.dtype.bits >= 8, "src is {}, but needs whole bytes and no blocks", src)
        prims.require(op.real_dtype() == dtypes.f32, "it computes in f32, which does not hold {}", src.dtype)
        for name, form in (*self._problem.attr.scales.items(), *attr.zero_points.items()):
            prims.require(descs[name + form.SUFFIX].size == 1, "{}{} has several values", name, form.SUFFIX)

        self._scales = self._form.values_by_axis("dst", src)
        self._counts = self._scales.dims
        self._sizes = [size // count for size, count in zip(src.dims, self._counts, strict=True)]
        prims.require(2 * src.ndim + 2 < MAX_RANK, "src has more than {} axes", (MAX_RANK - 3) // 2)
        self._reduced = range(1, 2 * src.ndim, 2)

    @property
    def are_alike(self) -> bool:
        """Whether dst's axes are in the order of src's."""
        src, dst = (
            [axis for axis in self._descs[name].axis_order if self._op.src.dims[axis] > 1] for name in ("src", "dst")
        )
        return src == dst and self._descs["dst"].is_plain

    def staged(self) -> prims.Plan:
        src, dst = self._descs["src"], self._descs["dst"]
        staging, attr = src.like(dtype=dst.dtype), self._attr.with_operands(self._descs)
        try:
            quantize = prims.PrimitiveDesc(
                prims.Reorder(src, staging), self._target, attr, impl="generic:quantize/single_pass"
            )
        except prims.Unimplemented:
            raise Declined("no single pass takes its groups") from None
        move = prims.PrimitiveDesc(prims.Reorder(staging, dst), self._target)
        steps = [
            prims.Nested(quantize, {name: prims.Arg(name) for name in quantize.parameters} | {"dst": prims.Scratch()}),
            prims.Nested(move, {"src": prims.Scratch(), "dst": prims.Arg("dst")}),
        ]
        return prims.Plan(steps, self._descs, staging.nbytes, "staged")

    def single_pass(self) -> prims.Plan:
        prims.require(self._attr.rounding == "nearest", "it does not round stochastically")
        planner = Planner(self._problem, self._target, "", clusters=False)
        src, dst = planner.argument("src"), planner.argument("dst")
        assert src and dst
        prims.require(all(each.desc.is_plain for each in dst.fused), "a post-op's operand is blocked")
        outputs = {"Dst": dynamic_result(dst, self._form)}
        kernel = Kernel("quantize", {"Src": src}, outputs, self._reduced).viewed(self._split)
        view = kernel.view()
        tile = self._runs(view) or tiles.single_pass(
            view, tiles.vector_of(view, may_peel=False), self._target, 1, Footprint.PLAIN, False, True
        )
        prims.require(tile, "a group of {} does not fit in registers", view.length)
        assert tile
        launch = launch_rows(self._problem, self._target, dtypes.f32, kernel, view, tile)
        return prims.Plan([launch], self._descs, name="single_pass")

    def two_passes(self) -> prims.Plan:
        planner = Planner(self._problem, self._target, "", clusters=False)
        outputs = {"Dst": Operand("dst_scale", self._scales)}
        constants = {"Rule": codegen.scale_rule(self._form, self._op.dst.dtype)}
        kernel = Kernel("amax", {"Src": planner.argument("src")}, outputs, self._reduced, constants=constants)
        planner.statistics(kernel.viewed(self._split), {"Dst": "Src"})
        scales = planner.plan()
        attr = self._attr.replace(scales={**self._attr.scales, "dst": self._form.replace(dynamic=None)})
        reorder = prims.PrimitiveDesc(self._op.with_tensors(self._descs), self._target, attr)
        step = prims.Nested(reorder, {name: prims.Arg(name) for name in reorder.parameters})
        return prims.Plan([*scales.steps, step], self._descs, scales.scratchpad_bytes, "two_passes")

    def _split(self, desc: MemoryDesc) -> MemoryDesc:
        """Of src's dims, of the scales', or broadcast."""
        dims, strides = [], []
        for size, stride, count, group in zip(desc.dims, desc.strides, self._counts, self._sizes, strict=True):
            is_whole = size == count * group
            dims += [count, group] if is_whole else [size, 1]
            strides += [stride * group if is_whole else stride, stride]
        return MemoryDesc(dims, desc.dtype, strides=strides, offset=desc.offset)

    def _runs(self, view: View) -> RowTile | None:
        """For short contiguous groups: each thread takes one long vector of a group, or all of it."""
        size = math.gcd(view.length, _RUN_BYTES // max(2, view.model.dtype.itemsize))
        lanes = view.length // size
        is_short = view.is_inner and view.dims[-1] == view.length and lanes == power_of_two(lanes) <= 8
        if not (is_short and size >= view.aligned_vector_size() == view.max_vector_size):
            return None
        variant = Variant(Pass.SINGLE, Vector(size), 1, _RUN_BLOCK, _RUN_REGISTERS, width=1, group=lanes)
        return RowTile(variant, 1, lanes, _RUN_BLOCK)
