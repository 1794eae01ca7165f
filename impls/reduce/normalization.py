"""Batch, group and layer normalization as row reductions, forward and backward. On Hopper a cluster may share a row.

What one statistic covers takes a single pass if it fits in registers. Otherwise a statistics pass finds its sums and an
apply pass uses them. Those two work on *cells*: the elements that share both a statistic and, except in layer
normalization, a scale.
"""

from collections.abc import Collection, Iterator

import prims
from prims import codegen
from prims.kinds.reduce.normalization import Normalization
from prims.memory.rounding import limits

from ..common.hardware import SECTOR_BYTES
from ..common.integers import ints
from .launch import Kernel, Operand, Operands
from .planner import ClusterRowReduction, Planner, RowReduction
from .quantize import dynamic_result
from .tiles import Footprint

_WELFORD = {"Means": "Src", "Counts": "Weights", "M2s": "PartialM2s"}
_SUMS = {"Sums": "DiffDst", "Products": "Src"}
_SAFE_TO_SQUARE = 2.0**40  # however many such values a row has
_SMALL, _SHORT = 2**20, 4096  # elements in all and of a row, for which one launch beats three however it reads them


class RowNormalization(RowReduction):
    name = "generic:normalization_lines"

    def add_passes(self, op: Normalization, planner: Planner) -> None:
        passes = _Passes(op, planner)
        (passes.forward if op.is_forward else passes.backward)()


class BatchNormalization(RowNormalization):
    kind = "batch_normalization"

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, scale = prims.MemoryDesc((64, 64, 56, 56), "f16", "nhwc"), prims.MemoryDesc((64,), "f32")
        for prop in ("forward_training", "backward"):
            yield prims.BatchNormalization(src, scale, scale, relu=True, src1=src, prop=prop), prims.Attr()


class LayerNormalization(RowNormalization):
    kind = "layer_normalization"
    attrs = (*RowNormalization.attrs, "dynamic_scales")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, scale = prims.MemoryDesc((1024, 4096), "bf16"), prims.MemoryDesc((4096,), "bf16")
        by_token, mx = prims.Scale((0,), dynamic="amax"), prims.Scale((0, 1), (1, 32), "e8m0", "ceil")
        for dtype, form in (("f8_e4m3", by_token), ("f4_e2m1", mx)):
            yield prims.LayerNormalization(src, scale, rms=True, dst_dtype=dtype), prims.Attr(scales={"dst": form})


class ClusterNormalization(ClusterRowReduction, RowNormalization):
    name = "hopper:normalization"


class ClusterLayerNormalization(ClusterNormalization):
    kind = "layer_normalization"
    attrs = LayerNormalization.attrs

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, scale = prims.MemoryDesc((1024, 65536), "bf16"), prims.MemoryDesc((65536,), "bf16")
        for prop in ("forward_training", "backward"):
            yield prims.LayerNormalization(src, scale, scale, prop=prop), prims.Attr()


class _Passes:
    def __init__(self, op: Normalization, planner: Planner) -> None:
        self.op, self.planner = op, planner
        self.cell_axes = set(range(op.src.ndim)) - set(op.statistics_axes)
        self.is_layer = op.channel_axis in self.cell_axes
        self.has_groups = op.group_size > 1
        self.has_blocks = any(desc.blocks for desc in planner.problem.descs.values())

    def forward(self) -> None:
        op, planner = self.op, self.planner
        statistics = self.arguments(Means="mean", Variances="variance")
        inputs = self.arguments(Src="src", Src1="src1", Scale="scale", Shift="shift")
        inputs |= {"Means": None, "Variances": None, "Rstds": None}
        outputs = {**self.arguments(Dst="dst", Workspace="workspace"), "NewMeans": None, "NewVariances": None}
        if form := planner.dynamic_scale:
            outputs["Dst"] = self.by_token(outputs["Dst"], form)
        scalars = {"eps": op.constant(op.eps), "length": codegen.words([op.sum_length], planner.real.numpy)}
        constants = {"kRms": op.rms, "kRelu": op.relu, "kAffineVaries": self.is_layer}
        kernel = Kernel(
            "normalization", inputs | statistics, outputs, self.cell_axes, scalars, constants, is_fixed=self.is_layer
        )
        if not op.global_stats:
            found = {"New" + key: operand for key, operand in statistics.items()}
            if self.single_pass(kernel._replace(inputs=inputs, outputs=outputs | found)):
                return
            kernel = kernel._replace(inputs=inputs | self.welford(inputs["Src"], statistics))
        planner.apply(kernel)

    def by_token(self, dst: Operand | None, form: prims.Scale) -> Operand:
        """dst with a dynamic scale for each row, or for each group along one."""
        assert dst
        *rows, length = dst.desc.dims
        *counts, count = form.values_by_axis("dst", dst.desc).dims
        prims.require(counts == rows, "several rows share a dynamic scale")
        return dynamic_result(dst, form, length // count if count > 1 else 0)

    def welford(self, src: Operand | None, outputs: Operands) -> dict[str, Operand | None]:
        """Writes the statistics that the caller wants, and returns the inputs of the apply pass."""
        op, planner = self.op, self.planner
        if given := outputs["Means"]:
            dtype = given.desc.dtype
            prims.require(dtype == planner.real, "mean is {}, but is needed again in {}", dtype, planner.real)
        means, rstds = None if op.rms else given or self.per_statistic(), self.per_statistic()
        may_overflow = limits(op.src.dtype).highest > _SAFE_TO_SQUARE or planner.problem.scales_on_load("src")
        feeds = _WELFORD | ({"ShrunkM2s": "PartialShrunkM2s"} if may_overflow else {})
        inputs = {"Src": src, "Weights": None, "PartialM2s": None, "PartialShrunkM2s": None}
        results = {"Means": means, "Counts": None, "M2s": outputs["Variances"], "ShrunkM2s": None, "Rstds": rstds}
        constants = {"kRms": op.rms, "kMayOverflow": may_overflow}
        kernel = Kernel("welford", inputs, results, self.cell_axes, {"eps": op.constant(op.eps)}, constants)
        if self.has_groups:
            cells = planner.statistics(kernel.writing({"Rstds": None}), feeds, may_finish=False)
            kernel = self.over_groups(kernel, cells)
        planner.statistics(kernel, feeds)
        return {"Means": means, "Rstds": rstds}

    def backward(self) -> None:
        """Whatever reads diff_dst comes no later than the kernel that writes diff_src, which may be the same memory."""
        op, planner = self.op, self.planner
        inputs = self.arguments(DiffDst="diff_dst", Src="src", Workspace="workspace", Scale="scale")
        inputs |= self.arguments(Means="mean", Variances="variance")
        parameters = self.arguments(DiffShift="diff_shift", DiffScale="diff_scale")
        outputs = self.arguments(DiffSrc="diff_src", DiffSrc1="diff_src1") | dict.fromkeys(parameters)
        inverse_length = codegen.words([1 / op.sum_length], planner.real.numpy)
        scalars = {"eps": op.constant(op.eps), "inverse_length": inverse_length, "segment": ints([0])}
        is_batch, is_layer = op.statistics_axes == (op.channel_axis,), self.is_layer
        constants: dict[str, codegen.Constant] = {"kGlobalStats": op.global_stats, "kIsPerChannel": is_batch}
        constants |= {"kAffineVaries": is_layer, "kIsPersistent": False, "kIsSegmented": False}
        given, outputs = inputs | dict.fromkeys(_SUMS), outputs | (parameters if is_batch else {})
        kernel = Kernel("normalization_backward", given, outputs, self.cell_axes, scalars, constants, is_fixed=is_layer)
        unscaled = self.sums(inputs | {"Scale": None}, parameters.values(), self.cell_axes)

        wants_parameters = any(parameters.values())
        if wants_parameters and not is_batch and self.single_pass_with_parameters(kernel, unscaled):
            return
        if wants_parameters and is_layer:
            planner.statistics(self.sums(unscaled.inputs, parameters.values(), op.statistics_axes), _SUMS)
            wants_parameters = False
        if op.global_stats and not wants_parameters:
            planner.apply(kernel)
        elif not ((is_batch or not wants_parameters) and self.single_pass(kernel)):
            sums = {key: self.per_statistic() for key in _SUMS}
            if is_layer or is_batch:
                planner.statistics(
                    self.sums(inputs if is_layer else unscaled.inputs, sums.values(), self.cell_axes), _SUMS
                )
            else:
                self.group_sums(unscaled, inputs["Scale"], sums)
            planner.apply(kernel._replace(inputs=inputs | sums))

    def single_pass(self, kernel: Kernel) -> bool:
        """A row in fragments of less than a sector, such as a pixel's few channels, wastes most of each access."""
        if self.has_blocks and isinstance(self.op, prims.GroupNormalization):
            return False
        view = (kernel := self.whole(kernel)).view()
        if self.has_groups and view.is_inner and sum(view.is_reduced) == 2 and view.dims[-1] >= view.max_vector_size:
            view = (kernel := kernel.sharing()).view()  # a group's channels, one after another, are one long vector
        is_fragmented = view.is_inner and view.dims[-1] < min(view.length, SECTOR_BYTES // view.model.dtype.itemsize)
        footprint = Footprint.AFFINE if self.op.is_forward and kernel.constants["kAffineVaries"] else Footprint.PLAIN
        is_small = view.model.size <= _SMALL and view.length <= _SHORT
        return (is_small or not is_fragmented) and self.planner.single_pass(kernel, footprint)

    def single_pass_with_parameters(self, kernel: Kernel, sums: Kernel) -> bool:
        """The single-pass kernel leaves partial sums of the parameters' gradients, which `sums` then adds up."""
        keys, rank = ("DiffShift", "DiffScale"), self.op.src.ndim
        if self.is_layer:
            partials = self.planner.persistent(kernel.setting(kIsPersistent=True), keys)
        elif not self.has_blocks:
            partials = self.planner.segmented(self.whole(kernel), keys, range(3, rank + 1))
            sums = sums.viewed(self.with_group_axis)
        else:
            return False
        if partials:
            fed = dict(zip(_SUMS.values(), partials.values(), strict=True))
            self.planner.statistics(sums.over(fed, () if self.is_layer else {0}), _SUMS)
        return partials is not None

    def group_sums(self, unscaled: Kernel, scale: Operand | None, sums: Operands) -> None:
        """The cells' sums add up over the batch for the parameters, and over a group's channels for diff_src."""
        cells = self.planner.statistics(unscaled, _SUMS, may_finish=False)
        if any(unscaled.outputs.values()):
            self.planner.statistics(unscaled.over(cells, {0}), _SUMS)
        if not self.op.global_stats:
            self.planner.statistics(self.over_groups(unscaled._replace(outputs=sums), {**cells, "Scale": scale}), _SUMS)

    def sums(self, inputs: Operands, outputs: Collection[Operand | None], reduced: Collection[int]) -> Kernel:
        statistics_vary = any(axis in reduced for axis in self.op.statistics_axes)
        constants = {"kAffineVaries": self.op.channel_axis in reduced, "kStatisticsVary": statistics_vary}
        eps = {"eps": self.op.constant(self.op.eps)}
        return Kernel(
            "normalization_backward_sums", inputs, dict(zip(_SUMS, outputs, strict=True)), reduced, eps, constants
        )

    def arguments(self, **names: str) -> dict[str, Operand | None]:
        """By the name of the kernel parameter's type, at src's rank."""
        operands = {key: self.planner.argument(name) for key, name in names.items()}
        for each in filter(None, operands.values()):
            prims.require(each.desc.is_plain or each.desc.dims == self.op.src.dims, "{} is blocked", each.place)
        return {
            key: each and each._replace(desc=self.op.against_src(names[key], each.desc))
            for key, each in operands.items()
        }

    def per_statistic(self) -> Operand:
        dims = list(self.op.src.dims)
        dims[self.op.channel_axis] //= self.op.group_size
        return self.planner.temporary(self.planner.problem.descs["src"].like(dims), self.cell_axes)

    def whole(self, kernel: Kernel) -> Kernel:
        """`kernel` with a row for each statistic rather than for each cell."""
        if not isinstance(self.op, prims.GroupNormalization):
            return kernel
        kernel = kernel.viewed(self.with_group_axis).setting(kAffineVaries=self.has_groups)
        return kernel._replace(reduced=range(2, self.op.src.ndim + 1))

    def over_groups(self, kernel: Kernel, cells: Operands) -> Kernel:
        """`kernel` on its cells' partial results, of which it adds up each group's."""
        return kernel.over(cells).viewed(self.with_group_axis).setting(kAffineVaries=True)._replace(reduced={0, 3})

    def with_group_axis(self, desc: prims.MemoryDesc) -> prims.MemoryDesc:
        """The channels as two axes: the groups, and the channels of one."""
        axis = desc.ndim - self.op.src.ndim + 1
        inner = self.op.group_size if desc.dims[axis] == self.op.src.dims[1] else 1
        return desc.reshape(*desc.dims[:axis], desc.dims[axis] // inner, inner, *desc.dims[axis + 1 :])
