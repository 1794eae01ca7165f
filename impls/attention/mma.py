"""FlashAttention-2 and flash-decoding on MMA atoms, forward and backward."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import prims
from prims import codegen
from prims.codegen import holds_vectors
from prims.dispatch.impl import Trial
from prims.dispatch.plan import Value
from prims.kinds.attr import Quantization
from prims.kinds.sdpa import FACTORS
from prims.memory import DType, dtypes

from ..common.hardware import KIB
from ..common.instanced import Instanced
from ..common.integers import ceil_div, divisors, ints
from ..common.mma_atoms import Atom
from ..gemm.mma import self_test as trials
from . import schedule
from .arguments import ATTRS
from .backward import Backward
from .flash import MAX_NARROW_HEAD, Attention, Pass, Slices, ragged_examples

_MAX_ACC = 192  # registers of a lane that accumulate, out of 256
_MAX_ACC_WITH_PREFETCH = 128  # if the next step's loads wait in registers too
_MAX_ACC_ON_WMMA, _MAX_ACC_WITH_PREFETCH_ON_WMMA = 120, 96  # its fragments take twice the registers
_MAX_ACC_IF_STREAMED_ON_FMA = {"nvidia": 160, "amd": 144}
_MAX_ACC_IF_STREAMLINED = 176
_MAX_ACC_IF_HEAVY = 104  # beyond this, a kernel that is not lean takes the shortest step
_CODES = 16  # quantized values that are dequantized together
_MAX_WARPS_PER_SM = 8  # at the registers that these kernels take


class AttentionTile(NamedTuple):
    """A block has `warps` warps of `strips` 16-row strips, and takes `step` rows of the other side at a time."""

    warps: int
    strips: int
    step: int
    stages: int = 2
    slice: int = 0  # unless 0, it streams the heads in k-tiles, and accumulates at most this many columns
    k_tile_bytes: int = 0  # of a row

    @property
    def rows(self) -> int:
        return 16 * self.strips * self.warps

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.step}_w{self.warps}s{self.stages}{'_streamed' * bool(self.slice)}"


class Cores(NamedTuple):
    """What multiplies: an atom's family, or "fma" for the CUDA cores."""

    family: str
    dtype: DType

    @property
    def spelling(self) -> str:
        return "mma::NoAtom" if self.family == "fma" else Atom(self.family).spelling(self.dtype, self.dtype, 16)

    @property
    def atom_k(self) -> int:
        """What every GEMM's K is a multiple of."""
        return 32 if self.family == "xdl" and self.dtype.bits == 16 else 16


class Sdpa(Instanced):
    name = "mma:sdpa"
    kind = "sdpa"
    attrs = ATTRS

    def instances(self, op: prims.Sdpa, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        cores = _cores(op.factor_dtype, attr, target)
        planner = Planner(Attention(op, attr, cores.atom_k), cores, target)
        tiles = planner.tiles()
        prims.require(tiles, "no tile fits {} bytes of shared memory", target.shared_bytes)
        yield from map(planner.plan, tiles)
        planner = Planner(Attention(op, attr, cores.atom_k, is_aligned=False), cores, target)
        plan = planner.plan(min(planner.tiles(), key=lambda tile: tile.strips))
        yield plan._replace(name=f"{plan.name}_unaligned")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dtype, size in (("f16", 128), ("f32", 64), ("bf16", 512)):
            tensor = prims.MemoryDesc((1, 2, 512, size), dtype)
            for prop in ("forward_training", "backward"):
                yield prims.Sdpa(tensor, tensor, tensor, prop=prop), prims.Attr()
        yield from ragged_examples()

    def self_test(self, pd: prims.PrimitiveDesc) -> Trial | None:
        assert isinstance(pd.op, prims.Sdpa)
        return None if trials.is_proven(pd.target) else trial(pd.op.factor_dtype, pd.attr.fpmath)


@functools.cache
def trial(dtype: DType, fpmath: str) -> Trial:
    """At this scale the probabilities are 0 or 1, so a result is the mean of a few small integers, rounded to f16."""
    queries, keys = prims.MemoryDesc((1, 2, 35, 40), dtype), prims.MemoryDesc((1, 1, 150, 40), dtype)
    op = prims.Sdpa(queries, keys, keys, scale=1024, causal="bottom_right", dst_dtype="f16")
    return Trial(op, prims.Attr(fpmath=fpmath), Sdpa.name)


def _cores(dtype: DType, attr: prims.Attr, target: prims.Target) -> Cores:
    sets = target.features.mma_types
    has_atom = (dtype.name,) in sets or (dtype == dtypes.f32 and ("tf32",) in sets and attr.fpmath != "strict")
    prims.require(has_atom or target.lanes == 32, "without an MMA atom for {}, it needs warps of 32 lanes", dtype)
    return Cores(target.features.matrix_cores if has_atom else "fma", dtype)


class Planner(NamedTuple):
    attention: Attention
    cores: Cores
    target: prims.Target

    def tiles(self) -> list[AttentionTile]:
        """For each height of tile, the longest step that fits. The order does not depend on the number of keys."""
        if not self.attention.op.is_forward:
            return self._resident([(4, 1), (8, 1)]) or self._streamed() + self._resident([(2, 1), (1, 1)])[:1]
        batch, kv_heads, group, queries, *_ = self.attention.planned

        def is_too_tall(tile: AttentionTile) -> bool:
            is_sparse = (
                tile.strips > 1 and batch * kv_heads * ceil_div(group * queries, tile.rows) < self.target.sm_count
            )
            return tile.rows > 16 and (2 * group * queries <= tile.rows or is_sparse)

        tall = self._resident([(4, 2)] * self._is_lean + [(4, 1)]) or self._streamed()
        return sorted(tall + self._resident([(1, 1)]), key=is_too_tall)

    def plan(self, tile: AttentionTile) -> prims.Plan:
        name = f"{self.cores.family}_{tile.name}"
        if self.attention.op.is_forward:
            launches, scratch_bytes = self._forward(tile)
            return prims.Plan(launches, self.attention.descs, scratch_bytes, name)
        passes = self._passes(tile)
        backward = Backward(self.attention, dict.fromkeys(passes, (tile.rows, tile.step)))
        return backward.plan([self._gradients(backward, which, tile) for which in passes], name, self.target)

    def _resident(self, heights: Sequence[tuple[int, int]]) -> list[AttentionTile]:
        """Tiles that hold whole heads in shared memory."""
        tiles, stages = list[AttentionTile](), self._stages
        for warps, strips in () if self.attention.is_wide else heights:
            steps = [step for step in self._steps if step < 64 or warps > 1]
            choices = [AttentionTile(warps, strips, step, count) for count in stages for step in steps]
            fitting = [tile for tile in choices if self._fits(tile)]
            # Two blocks on an SM hide each other's barriers.
            paired = [t for t in fitting if t.step >= 32 and t.stages == stages[0] and self._blocks_per_sm(t) >= 2]
            tiles += map(self._shortened, (paired or fitting)[:1])
        return tiles

    def _is_streamlined(self, tile: AttentionTile) -> bool:
        """`kIsStreamlined` of "attention/mma_forward.cu"."""
        op, is_tall = self.attention.op, tile.strips == tile.stages == 2 and self._reader("values")[0] == "Copied"
        is_bare = self.attention.is_simple and not (self.attention.scales_first or op.softcap or op.is_ragged)
        is_even = {self.attention.head_dim, self.attention.value_dim} <= {64, 128}  # so copies need few addresses
        return is_tall and is_bare and is_even and self.cores.family == "sync" and self.cores.dtype.bits == 16

    def _shortened(self, tile: AttentionTile) -> AttentionTile:
        """A streamlined or ragged step takes more registers, and with a head of 128 there are none left for 64 keys."""
        if tile.step < 64 or tile.strips == 1 or self._registers(tile) <= _MAX_ACC_IF_STREAMLINED:
            return tile
        return tile._replace(step=32 if self.attention.op.is_ragged else 48 if self._is_streamlined(tile) else 64)

    def _streamed(self) -> list[AttentionTile]:
        """For heads of any size. Wide slices come before long steps, since each slice computes the scores again."""
        slices = [columns for columns in (MAX_NARROW_HEAD, 128, 64) if self._is_lean or columns <= 128]
        # A k-tile must take about as long as the next one's loads. The backward pass has the shorter steps.
        k_tiles = (256, 128) if self._stages[0] > 1 and not self.attention.op.is_forward else (128,)
        tiles: list[AttentionTile] = []
        for warps in (8, 4):
            choices = itertools.product(slices, self._steps, self._stages, k_tiles)
            every = (AttentionTile(warps, 1, step, stages, columns, k) for columns, step, stages, k in choices)
            tiles += itertools.islice(filter(self._fits, every), 1)
        return tiles

    @property
    def _steps(self) -> list[int]:
        """Without an MMA instruction, hiprtc loads a whole step's keys ahead, and spills at 64."""
        longest = 32 if self.cores.family == "fma" and self.target.vendor == "amd" else 64
        return [step for step in (64, 32, 16) if step % self.cores.atom_k == 0 and step <= longest]

    @property
    def _stages(self) -> tuple[int, ...]:
        """Only cp.async gains much from a second."""
        return (2, 1) if self.target.features.async_copies and self._reader("keys")[0] == "Copied" else (1,)

    def _slices(self, tile: AttentionTile, which: Pass | None) -> Slices:
        width = self.attention.width(which)
        return Slices.of(width, tile.slice or width, self.cores.atom_k)

    def _blocks_per_sm(self, tile: AttentionTile) -> int:
        """With NVIDIA's reserve for each block as a margin on every GPU."""
        return (self.target.shared_bytes + KIB) // (self._shared_bytes(tile) + KIB)

    def _fits(self, tile: AttentionTile) -> bool:
        limit = _MAX_ACC if self._is_lean or tile.step == 16 else _MAX_ACC_IF_HEAVY
        if self.cores.family == "wmma":
            limit = min(limit, _MAX_ACC_ON_WMMA) - 16 * (self.attention.op.alibi_slopes is not None)
        elif self.cores.family == "fma" and tile.slice:
            limit = _MAX_ACC_IF_STREAMED_ON_FMA[self.target.vendor]
        elif self.cores.family == "fma" and self.cores.dtype.bits == 16 and self.target.vendor == "amd":
            limit -= 16  # for the widened operands
        limit -= self.target.features.extra_registers
        return self._registers(tile) <= limit and self._shared_bytes(tile) <= self.target.shared_bytes

    def _registers(self, tile: AttentionTile) -> int:
        """A lane's registers for accumulators and scores, and for the scores' masks, LSE and delta."""
        attention = self.attention
        is_simple = attention.is_simple and self.cores.family == "sync"
        columns = self._slices(tile, None).columns + tile.step * (1 if is_simple and self.cores.dtype.bits == 16 else 2)
        if not attention.op.is_forward:
            passes, both = self._passes(tile), attention.head_dim + attention.value_dim
            columns = both if len(passes) == 2 else max(self._slices(tile, which).columns for which in passes)
            columns += tile.step * (3 if is_simple else 4)
        return 16 * tile.strips * columns // self.target.lanes

    def _passes(self, tile: AttentionTile) -> list[Pass]:
        return self.attention.passes(0 if tile.slice else 256 if self._is_lean else 128)

    @property
    def _is_lean(self) -> bool:
        """Whether loads and fragments leave most registers to the accumulators. WMMA's and unaligned ones do not."""
        return self.cores.family != "wmma" and self.attention.is_aligned

    def _shared_bytes(self, tile: AttentionTile) -> int:
        """What the largest of its kernels needs."""
        passes = [None] if self.attention.op.is_forward else self._passes(tile)
        return max(self._kernel_bytes(tile, which) for which in passes)

    def _kernel_bytes(self, tile: AttentionTile, which: Pass | None) -> int:
        attention, itemsize = self.attention, self.cores.dtype.itemsize
        if tile.slice:
            slice_bytes = tile.step * (itemsize * self._slices(tile, which).columns + 16)
            return slice_bytes + tile.stages * (tile.rows + tile.step) * (tile.k_tile_bytes + 16)
        first, second = (itemsize * columns + 16 for columns in (attention.head_dim, attention.value_dim))
        own = first if attention.op.is_forward else first + second
        return tile.rows * own + tile.stages * tile.step * (first + second)

    @property
    def _vector(self) -> int:
        """How many columns of an output a lane writes at a time. RDNA3 gives it no neighbours."""
        return 1 if self.cores.family == "wmma" and self.target.features.interleaved_columns else 2

    def _forward(self, tile: AttentionTile) -> tuple[list[prims.Launch], int]:
        attention, target = self.attention, self.target
        batch, kv_heads, group, queries, *_ = attention.sizes
        tiles, slices = ceil_div(group * queries, tile.rows), self._slices(tile, None)
        occupancy = min(self._blocks_per_sm(tile), _MAX_WARPS_PER_SM // tile.warps)
        op, table = attention.op, None
        if (
            op.cu_seqlens_q
            or op.cu_seqlens_k
            or (op.is_ragged and batch > 1 and tiles > 1 and not attention.attr.deterministic)
        ):
            table = schedule.Table(op, 0, False, tile.rows, tile.step, packing=group)
        may_split = tile.strips == 1 and not table
        splits = attention.split_kv(kv_heads * tiles, slices, tile.step, target.sm_count * occupancy * may_split)

        types, output = attention.output(self._vector, splits, prims.Scratch() if splits > 1 else None)
        listed = table.schedule(slices.number, target) if table else schedule.NO_SCHEDULE
        is_streamlined, heads = self._is_streamlined(tile), batch * kv_heads
        last = min(heads, ceil_div(2 * target.sm_count * occupancy, tiles)) if is_streamlined and op.causal else 1
        work = prims.Struct((listed, ints([*divisors(tiles, splits, kv_heads, group, last), heads - last])))
        constants = {**types, "kMaySplit": may_split, "kIsSorted": table is not None, "kIsStreamlined": is_streamlined}
        blocks = kv_heads * (table.capacity if table else batch * splits * tiles)
        main = self._launch(None, tile, blocks, {name.title(): name for name in FACTORS}, constants, [output, work])
        main = main._replace(defines={"PRIMS_COMBINES": may_split})
        if table:
            return [schedule.fill(attention.arguments, [table], target), main], table.end
        if splits == 1:
            return [main], 0
        scratch_bytes = batch * splits * attention.partial_bytes(slices)
        return [main, attention.combine(main, slices, output, splits, target)], scratch_bytes

    def _gradients(self, backward: Backward, which: Pass, tile: AttentionTile) -> prims.Launch:
        attention = self.attention
        batch, kv_heads, group, queries, keys, *_ = attention.sizes
        heads, length = (kv_heads, keys) if which.by_keys else (attention.heads, queries)
        tiles = ceil_div(length, tile.rows)
        types, gradients = attention.gradients(which, self._vector)
        tensors = dict(zip(("OwnFirst", "OwnSecond", "OtherFirst", "OtherSecond"), which.tensors, strict=True))
        listed = backward.schedule(which, self._slices(tile, which).number, self.target)
        arguments = [backward.row_stats(), gradients, prims.Struct((listed, ints(divisors(tiles, heads, group))))]
        blocks = heads * (backward.tables[which].capacity if backward.tables else batch * tiles)
        return self._launch(which, tile, blocks, tensors, types, arguments)

    def _launch(
        self,
        which: Pass | None,
        tile: AttentionTile,
        blocks_per_slice: int,
        tensors: Mapping[str, str],
        constants: Mapping[str, codegen.Constant],
        arguments: Sequence[Value],
    ) -> prims.Launch:
        """`tensors` gives the argument behind each of the kernel's input types."""
        attention, slices, shared_bytes = self.attention, self._slices(tile, which), self._kernel_bytes(tile, which)
        declarations, inputs = attention.constants(slices) | dict(constants), []
        lines = [
            '#include "arch/mma_atoms.cuh"',
            f"using Atom = {self.cores.spelling};",
            '#include "attention/mma_gemms.cuh"',
        ]
        for type, name in tensors.items():
            reader, piece = self._reader(name)
            declarations[f"{type}Source"] = piece
            lines.append(f"using {type} = attention::{reader}<{type}Source>;")
            inputs.append(piece.value)
        declarations |= {"kWarps": tile.warps, "kStrips": tile.strips, "kBlockN": tile.step, "kStages": tile.stages}
        limit = _MAX_ACC_WITH_PREFETCH_ON_WMMA if self.cores.family == "wmma" else _MAX_ACC_WITH_PREFETCH
        limit -= 16 * (attention.op.is_ragged and self.cores.family == "wmma")  # a sequence's extent takes registers
        declarations |= {"kPrefetches": self._registers(tile) <= limit, "kSharedBytes": shared_bytes}
        declarations["kTileK"] = tile.k_tile_bytes // self.cores.dtype.itemsize
        entry, file = ("sdpa_backward", "attention/mma_backward.cu") if which else ("sdpa", "attention/mma_forward.cu")
        source = codegen.source("\n".join([*lines, f'#include "{file}"\n']), declarations)
        values = [*inputs, attention.params(), *arguments]
        blocks, threads = blocks_per_slice * slices.number, tile.warps * self.target.lanes
        return prims.Launch(source, entry, blocks, threads, values, shared_bytes, early_start=self.target.starts_early)

    def _reader(self, name: str) -> tuple[str, codegen.Piece]:
        """A type of "attention/mma_loaders.cuh", and the accessor that it wraps."""
        attention, desc = self.attention, self.attention.views[name]
        forms = [forms[name] for forms in (attention.attr.scales, attention.attr.zero_points) if name in forms]
        runs = attention.runs(name, 16 // self.cores.dtype.itemsize)
        if attention.is_plain(name) and holds_vectors(desc, runs):
            return "Copied", attention.arguments.input(name, runs)
        if (
            forms
            and attention.is_aligned
            and self.cores.dtype.bits == 16
            and _dequantizes_in_vectors(name, attention.descs[name], forms)
        ):
            piece = attention.arguments.input(name)
            assert isinstance(piece.value, prims.Struct)
            values = codegen.tensor(prims.Arg(name, align=_CODES * desc.dtype.bits // 8), desc).value
            return "Dequantized", piece._replace(value=prims.Struct((values, *piece.value.members[1:])))
        return "Converted", attention.arguments.input(name, runs)


def _dequantizes_in_vectors(name: str, desc: prims.MemoryDesc, forms: Sequence[Quantization]) -> bool:
    """Whether it holds aligned vectors of codes that share their scales and zero points."""
    last = desc.ndim - 1
    is_code = desc.dtype.bits <= 8 and desc.dtype != dtypes.boolean
    has_vectors = desc.is_plain and holds_vectors(desc.with_dtype(dtypes.u8), codegen.Runs(last, _CODES))
    starts_a_byte = desc.offset * desc.dtype.bits % 8 == 0
    shares = all(form.varying_axes(name, desc).get(last, _CODES) % _CODES == 0 for form in forms)
    return is_code and has_vectors and starts_a_byte and shares
