"""Single-pass and two-pass row reductions: plans made of kernels on "reduce/skeleton.cuh"."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import prims
from prims import codegen
from prims.dispatch.plan import SCRATCH_ALIGNMENT
from prims.memory.tags import Tag

from ..common.hardware import SECTOR_BYTES
from ..common.instanced import Instanced
from ..common.integers import ints, lowest_bit, round_up
from ..common.padding import zero_padding
from . import tiles
from .launch import Kernel, Operand, launch_rows
from .tiles import MIN_VECTOR_BYTES, Footprint, Pass, RowTile, Vector
from .view import View

_MAX_RANK = 8  # each pass over partial results adds an axis
_SHORT_ROW = 2048  # elements, which no pass would spread over a cluster
_WORTH_A_LAUNCH = 2**15  # elements
_WORTH_VECTORS = 2**22  # elements, which are quicker read twice as vectors than once singly
_SHORT_EXTENT = 128  # bytes, or twice that if it has no aligned vectors
_MIN_OUTER_LENGTH = 32  # elements, for its partial results to be few
_WORTH_A_KERNEL = 2**18  # elements, for short rows to get one that is fitted to their length
_MAX_STAGED_EXTENT = 1024  # elements, whose vectors' sums one thread adds up
_MAX_STAGED_BYTES = 40 * 1024
_MIN_SEGMENT = 8  # elements. The sums of shorter ones would cost about as much as reading them again


class Planner:
    """Collects the launches and the scratchpad of one plan. `style` is an instance's name, or "" for the default."""

    def __init__(self, problem: codegen.Problem, target: prims.Target, style: str, clusters: bool) -> None:
        self.problem, self.target, self.real = problem, target, problem.op.real_dtype()
        self.is_wide = False  # it computes in WideInt, which takes the room of two reals
        self.dynamic_scale: prims.Scale | None = None  # of the result. `problem` does not have it
        self._style, self._clusters = style, clusters
        self._launches: list[prims.Launch] = []
        self._scratch_bytes, self._is_single_pass = 0, False

    def plan(self) -> prims.Plan:
        """It is named after how often it reads its rows."""
        name = self._style or ("resident" if self._is_single_pass else "streamed")
        return prims.Plan(self._launches, self.problem.descs, self._scratch_bytes, name)

    def zero_padding(self, name: str) -> None:
        self._launches += zero_padding(name, self.problem.descs[name], self.target)

    def argument(self, name: str) -> Operand | None:
        """An argument of the operation's own, if this problem has it."""
        op, descs = self.problem.op, self.problem.descs
        if name not in op.tensors():
            return None
        fused = self.problem.attr.operands() if name == op.result else ()
        return Operand(name, descs[name], tuple([Operand(n, descs[n].expand_rank(descs[name].ndim)) for n in fused]))

    def temporary(
        self, model: prims.MemoryDesc, reduced: Collection[int] = (), splits: int = 0, splits_last: bool = False
    ) -> Operand:
        """Reals in the order of `model`, one for each index of the other axes; with `splits`, that many such."""
        desc = _sums_of(model, reduced).like(dtype=self.real)
        if splits:
            order = [axis + 1 for axis in desc.axis_order]
            desc = prims.MemoryDesc((splits, *desc.dims), self.real, Tag((*order, 0) if splits_last else (0, *order)))
        operand = Operand(prims.Scratch(self._scratch_bytes), desc)
        self._scratch_bytes += round_up(desc.nbytes * (1 + self.is_wide), SCRATCH_ALIGNMENT)
        return operand

    def single_pass(self, kernel: Kernel, footprint: Footprint = Footprint.PLAIN) -> bool:
        """Adds a kernel that holds its rows in registers, unless they do not fit."""
        view = kernel.view()
        if self._style != "streamed" and self._interleaved(kernel, view, Pass.SINGLE):
            return True
        if tile := self._single_pass_tile(kernel, view, footprint):
            self._add(kernel, view, tile)
        return tile is not None

    def revisiting(self, kernel: Kernel) -> bool:
        """Adds a statistics pass whose threads go over their row again, unless it would have left the caches."""
        view, clusters = kernel.view(), self._clusters and self.real.itemsize == 4
        tile = tiles.revisiting(view, self._vector(kernel, view), self.target, self.real.itemsize, clusters)
        if not tile or self._style == "streamed":
            return False
        self._add(kernel.setting(kIsFirst=True, kIsLast=True), view, tile)
        self._is_single_pass = True
        return True

    def persistent(self, kernel: Kernel, keys: Collection[str]) -> dict[str, Operand] | None:
        """The same for a persistent grid. Returns its outputs `keys`: partial sums for each position."""
        view = kernel.view()
        if not (tile := self._single_pass_tile(kernel, view, Footprint.PERSISTENT)):
            return None
        rows = view.sizes(tile.vector.size)[0]
        blocks = min(tile.blocks(rows), tile.slots(self.target.sm_count))
        count = min(blocks * tile.rows_per_block, rows)
        kept = [axis for axis in range(view.model.ndim) if axis not in kernel.reduced]
        partials = {key: self.temporary(view.model, kept, count) for key in keys}
        self._add(kernel.writing(partials), view, tile, blocks)
        return partials

    def segmented(self, kernel: Kernel, keys: Collection[str], inner: Collection[int]) -> dict[str, Operand] | None:
        """The same with a segmented reduction over the rows' innermost axes, `inner`. Returns its partial sums."""
        model = kernel.first.desc
        view, extent = kernel.view(_sums_of(model, inner)), math.prod(model.dims[axis] for axis in inner)
        if not view.is_inner or view.dims[-1] != extent or extent < _MIN_SEGMENT:
            return None
        kernel = kernel.setting(kIsSegmented=True)
        if extent % view.max_vector_size and extent <= _MAX_STAGED_EXTENT:
            return self._staged_segments(kernel.sharing(), keys, inner)
        if not (tile := self._single_pass_tile(kernel, view, Footprint.SEGMENTED)):
            return None
        segment = lowest_bit(extent // tile.vector.size | tile.group | self.target.lanes)
        if segment * tile.vector.size < _MIN_SEGMENT:
            return None
        segments = extent // (segment * tile.vector.size)
        partials = {key: self.temporary(view.model, inner, segments, splits_last=True) for key in keys}
        kernel = kernel._replace(scalars={**kernel.scalars, "segment": ints([segment])})
        self._add(kernel.writing(partials), view, tile)
        return partials

    def _staged_segments(
        self, kernel: Kernel, keys: Collection[str], inner: Collection[int]
    ) -> dict[str, Operand] | None:
        """For segments that end inside vectors. Each vector leaves four sums in shared memory."""
        view = kernel.view(sums := _sums_of(kernel.first.desc, inner))
        if sum(view.is_reduced) > 1 or view.sharing(view.of(sums)).keys() != {view.last}:
            return None
        tile = self._single_pass_tile(kernel, view, Footprint.SEGMENTED, may_cluster=False)
        shared_bytes = tile.threads * tile.variant.vectors * 4 * self.real.itemsize if tile else 0
        if not tile or shared_bytes > _MAX_STAGED_BYTES:
            return None
        partials = {key: self.temporary(view.model, inner, 1) for key in keys}
        self._add(kernel.writing(partials), view, tile, shared_bytes=shared_bytes)
        return partials

    def apply(self, kernel: Kernel) -> None:
        """Adds the second of two passes, which reads and writes each element, given its row's statistics."""
        kernel = self._on_better_axes(kernel) or kernel
        view = kernel.view()
        self._add(kernel, view, tiles.apply(view, self._vector(kernel, view), self.target, self._words(kernel)))

    def statistics(self, kernel: Kernel, feeds: Mapping[str, str], may_finish: bool = True) -> dict[str, Operand]:
        """Adds a statistics pass, and as many more as it takes to combine its splits. `feeds` says as which input the
        next one takes each output.

        Without `may_finish` it adds the first alone, and returns its partial results, for `Kernel.over`.
        """
        if may_finish and kernel.reads_arguments and (better := self._on_better_axes(kernel)):
            rest = set(kernel.reduced) - set(better.reduced)
            kernel = kernel.over(self.statistics(better, feeds, may_finish=False), rest)
        view, is_first = kernel.view(), kernel.reads_arguments
        alone = kernel.setting(kIsFirst=True, kIsLast=True)
        if may_finish and is_first and self._interleaved(alone, view, Pass.STATISTICS):
            return {}
        element_bytes = sum(max(desc.dtype.itemsize, self.real.itemsize // 2) for desc in kernel.whole_inputs())
        element_bytes = max(element_bytes, kernel.held * self.real.itemsize)
        tile = tiles.statistics(view, self._vector(kernel, view), self.target, element_bytes, is_first)
        is_last = may_finish and tile.splits == 1
        partials = {key: self.temporary(view.model, kernel.reduced, tile.splits) for key in feeds if not is_last}
        self._add(kernel.setting(kIsFirst=is_first, kIsLast=is_last).writing(partials), view, tile)
        fed = {feeds[key]: operand for key, operand in partials.items()}
        return self.statistics(kernel.over(fed), feeds) if may_finish and not is_last else fed

    def _on_better_axes(self, kernel: Kernel) -> Kernel | None:
        """`kernel` on only some of its reduced axes, if a row's contiguous extents are too short or odd for vectors,
        as a channel's are in NCHW with a small or odd image. Short ones get an outer reduction, odd ones an inner."""
        view = kernel.view()
        if (
            not (view.is_inner and view.innermost_axes)
            or sum(view.is_reduced) == 1
            or view.model.size < _WORTH_A_LAUNCH
        ):
            return None
        extent, itemsize = view.dims[-1], view.model.dtype.itemsize
        is_odd = self._vector(kernel, view).size * itemsize < MIN_VECTOR_BYTES
        if extent * itemsize < _SHORT_EXTENT * (1 + is_odd) and view.length >= _MIN_OUTER_LENGTH * extent:
            outer = kernel._replace(reduced=set(kernel.reduced) - set(view.innermost_axes)).sharing()
            has_vectors = self._vector(outer, outer.view()).size * itemsize >= MIN_VECTOR_BYTES
            if has_vectors or extent * itemsize < SECTOR_BYTES:
                return outer
        inner = kernel._replace(reduced=view.innermost_axes)
        return inner if self._vector(inner, inner.view()).is_peeled else None

    def _interleaved(self, kernel: Kernel, view: View, kind: Pass) -> bool:
        """Adds a kernel for many rows of less than a vector each, if they lie one after another in every tensor."""
        if self._style == "unaligned" or self.is_wide or not view.is_inner or sum(view.is_reduced) > 1:
            return False
        if not 1 < view.length < view.max_vector_size or view.model.size < _WORTH_A_KERNEL:
            return False
        length = int(view.length)
        tile = tiles.interleaved(kind, length, view.max_vector_size, self._words(kernel), self.target)
        if not tile or view.dims[-2] % tile.vector.size:
            return False
        view, (size, _, access) = view.interleaved(), tile.vector
        for desc in [view.of(each.desc) for each in kernel.operands]:
            if view.sharing(desc):
                return False
            if desc.dims[-1] > 1 and not codegen.holds_vectors(desc, codegen.Runs(view.last, size)):
                is_aligned = not any(stride % access for stride in desc.strides[:-2])
                if not is_aligned or desc.strides[-2:] != (1, length):
                    return False
        self._add(kernel, view, tile)
        return True

    def _single_pass_tile(
        self, kernel: Kernel, view: View, footprint: Footprint, may_cluster: bool = True
    ) -> RowTile | None:
        if self._style == "streamed":
            return None
        vector = self._vector(kernel, view, may_peel=footprint in (Footprint.PLAIN, Footprint.AFFINE))
        if vector.size == 1 and view.model.size >= _WORTH_VECTORS and self._on_better_axes(kernel):
            return None
        # Selecting each element's scale takes so many instructions that a cluster's barriers no longer hide.
        may_cluster &= not (kernel.may_share and vector.is_peeled)
        clusters = may_cluster and self._clusters and self.real.itemsize == 4
        return tiles.single_pass(view, vector, self.target, self._words(kernel), footprint, clusters, kernel.is_fixed)

    def _vector(self, kernel: Kernel, view: View, may_peel: bool = True) -> Vector:
        """Partial results are few and in the cache, so they are better off with more threads than with vectors."""
        is_vectorized = self._style != "unaligned" and kernel.reads_arguments
        if not is_vectorized or (self.is_wide and not view.is_inner):  # no vector holds a WideInt
            return Vector()
        vector = tiles.vector_of(view, may_peel, prefers_peeled=not kernel.is_fixed)
        is_short = view.is_inner and view.length < 4 * view.max_vector_size and vector.size < view.max_vector_size
        if is_short and not kernel.is_fixed and view.model.size < _WORTH_A_KERNEL:
            return Vector()
        shares = [view.sharing(view.of(each.desc)).get(view.last, 0) for each in kernel.operands if kernel.may_share]
        if may_peel and not vector.is_peeled and any(count % vector.size for count in shares) and view.can_peel():
            return Vector(view.max_vector_size, True)  # the kernel of the other sizes whose vectors meet two elements
        return vector

    def _words(self, kernel: Kernel) -> int:
        """The registers for one element. A third tensor is used up as it arrives."""
        return max(kernel.held, min(2, len(kernel.whole_inputs()))) * self.real.itemsize // 4

    def _add(self, kernel: Kernel, view: View, tile: RowTile, blocks: int = 0, shared_bytes: int = 0) -> None:
        real = codegen.WIDE_INT if self.is_wide else self.real
        launch = launch_rows(self.problem, self.target, real, kernel, view, tile, blocks)
        self._launches.append(launch._replace(shared_bytes=shared_bytes))
        self._is_single_pass |= tile.variant.kind == Pass.SINGLE


class RowReduction(Instanced):
    """An implementation on the skeleton: any axes and strides, but only single scales."""

    attrs: ClassVar[Sequence[str]] = ("post_ops", "scales", "zero_points", "deterministic")
    clusters: ClassVar[bool] = False
    takes_padding: ClassVar[bool] = False
    worth_tuning: ClassVar[int] = 2**15  # elements. With fewer, a misaligned pointer loses little on the catch-all

    def add_passes(self, op: Any, planner: Planner) -> None:
        raise NotImplementedError

    def instances(self, op: Any, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require(not self.clusters or op.sum_length > _SHORT_ROW, "a block holds a row of {}", op.sum_length)
        is_dynamic = "dynamic_scales" in attr.demands  # then the kernel finds the result's scale, and applies it
        problem = codegen.Problem(op, attr.without_quantization(op.result) if is_dynamic else attr)
        for name, desc in problem.descs.items():
            prims.require(self.takes_padding or desc.padded_dims == desc.dims, "{} has padding", name)
            has_bytes = desc.dtype.bits >= 8 or (is_dynamic and name == op.result)
            prims.require(has_bytes, "{} is {}, of less than a byte", name, desc.dtype)
            prims.require(desc.ndim <= _MAX_RANK, "{} has more than {} axes", name, _MAX_RANK)
        for name, form in (*problem.attr.scales.items(), *attr.zero_points.items()):
            prims.require(problem.descs[name + form.SUFFIX].size == 1, "{}{} has several values", name, form.SUFFIX)

        def planned(style: str) -> prims.Plan:
            planner = Planner(problem, target, style, self.clusters)
            planner.dynamic_scale = attr.scales[op.result] if is_dynamic else None
            self.add_passes(op, planner)
            return planner.plan()

        default = planned("")
        has_clusters = any(launch.cluster > 1 for launch in default.launches())
        prims.require(has_clusters or not self.clusters, "its rows gain nothing by clusters")
        yield default
        if self.clusters or is_dynamic or max(desc.size for desc in problem.descs.values()) < self.worth_tuning:
            return
        if default.name != "streamed":
            yield planned("streamed")
        if max(default.alignments().values()) > 1:
            yield planned("unaligned")


class ClusterRowReduction(RowReduction):
    """The same for rows that take a single pass only if a cluster shares them, through distributed shared memory."""

    needs = ("wgmma",)
    clusters = True


def _sums_of(model: prims.MemoryDesc, reduced: Collection[int]) -> prims.MemoryDesc:
    """A plain tensor in the model's order, in which a blocked axis is innermost."""
    dims = [1 if axis in reduced else size for axis, size in enumerate(model.dims)]
    depths = {block.axis: depth for depth, block in enumerate(model.blocks, 1)}
    order = sorted(model.axis_order, key=lambda axis: depths.get(axis, 0))
    return prims.MemoryDesc(dims, model.dtype, Tag(tuple(order)))
