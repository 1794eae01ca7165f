"""What the FlashAttention implementations share: kernel parameters, split-KV, and the backward preprocess."""

import math
from typing import NamedTuple

import numpy

import prims
from prims import codegen, symbolic
from prims.codegen import ABSENT, dropout_arguments, holds_vectors, longs
from prims.memory import dtypes

from ..common.cost import CostModel, waves
from ..common.integers import ceil_div, ints, power_of_two, round_up

STAT_PLANES = 3  # LSE, delta and row_max
MAX_NARROW_HEAD = 256  # beyond it, a result's accumulators outgrow a warp's registers

_COMBINE_THREADS = 256
_SIZE_LIMIT = 2**30  # a position plus the diagonal must fit 31 bits
_MAX_SPLITS = 128
_NEARLY_AS_FAST = 1.1  # fewer splits save scratchpad and combine time, which the model leaves out
_PREPROCESS_THREADS, _PREPROCESS_VECTOR = 256, 8


class Costs(NamedTuple):
    key_us: float
    startup_keys: int


MODEL = CostModel("attention/costs.yaml", Costs)


class SplitKv(NamedTuple):
    splits: int
    steps: int  # of each

    @property
    def name(self) -> str:
        """The number of splits is a launch argument, and no part of an instance's name."""
        return ""


class Slices(NamedTuple):
    """How the columns of a result are dealt to blocks, each of which computes the scores again."""

    number: int
    columns: int  # of each

    @classmethod
    def of(cls, width: int, max_columns: int, multiple: int) -> "Slices":
        """As few as possible, and equally wide."""
        number = ceil_div(width, max_columns)
        return cls(number, round_up(ceil_div(width, number), multiple) if number > 1 else width)


class Pass(NamedTuple):
    """One launch of a backward pass, as "attention/backward.cuh" describes it."""

    by_keys: bool
    computes_first: bool
    computes_second: bool

    @property
    def gradients(self) -> tuple[str | None, str | None]:
        first = "diff_keys" if self.by_keys else "diff_queries"
        return first if self.computes_first else None, "diff_values" if self.computes_second else None

    @property
    def tensors(self) -> tuple[str, ...]:
        """The first and second tensors of its own side, then those of the other."""
        queries, keys = ("queries", "diff_dst"), ("keys", "values")
        return keys + queries if self.by_keys else queries + keys


class Attention:
    """A problem that the FlashAttention kernels can take, or a refusal.

    Their tiles are a multiple of `atom_k` columns wide. Without `is_aligned`, every access is one element.
    """

    def __init__(self, op: prims.Sdpa, attr: prims.Attr, atom_k: int = 16, is_aligned: bool = True) -> None:
        self.op, self.attr, self.sizes, self.is_aligned = op, attr, op.sizes, is_aligned
        is_plain = not (op.is_ragged or op.window_size or op.softcap or op.sinks or op.alibi_slopes)
        prims.require(is_plain, "has no lengths, pages, windows, soft cap, sinks or ALiBi")
        self.problem = codegen.Problem(op, attr)
        self.descs = descs = self.problem.descs
        batch, kv_heads, group, queries, keys, head_size, value_size = self.sizes
        self.heads = kv_heads * group
        self.head_dim, self.value_dim = round_up(head_size, atom_k), round_up(value_size, atom_k)

        prims.require(op.real_dtype() == dtypes.f32, "a tensor is f64 or s32, but the accumulators are f32")
        count = max(batch * self.heads * round_up(queries, 4), batch * kv_heads * keys)
        prims.require(count < _SIZE_LIMIT, "{} queries or keys in all need 64-bit positions", count)
        prims.require(op.mask is None or not descs["mask"].blocks, "mask is blocked: {}", descs.get("mask"))
        for name in [row.name for row in op.table() if row.is_output]:
            prims.require(descs[name].padded_dims == descs[name].dims, "{} has padding: {}", name, descs[name])

    @property
    def is_wide(self) -> bool:
        return max(self.head_dim, self.value_dim) > MAX_NARROW_HEAD

    @property
    def is_simple(self) -> bool:
        """Whether it has neither a mask nor dropout, which need registers for every score."""
        return self.op.mask is None and not self.attr.dropout

    def width(self, which: Pass | None) -> int:
        """Of dst, or of a backward launch's first gradient."""
        return self.head_dim if which and which.computes_first else self.value_dim

    @property
    def scales_first(self) -> bool:
        return self.op.adds_mask or not 2.0**-100 < self.op.scale < 2.0**100

    def is_plain(self, name: str) -> bool:
        """Whether the tensor's own bits are what is multiplied, or what a GEMM gives."""
        is_changed = name in self.attr.scales or name in self.attr.zero_points
        is_changed |= name == self.op.result and bool(self.attr.post_ops)
        return not is_changed and self.descs[name].dtype == self.op.factor_dtype and not self.descs[name].blocks

    def params(self) -> prims.Struct:
        """The value of `Params`."""
        numbers = ints([*self.sizes, self.op.diagonal])
        scales = self.op.scale, (1 if self.scales_first else self.op.scale) / math.log(2)
        return prims.Struct((self._mask().value, self._dropout().value, numbers, *map(self.op.constant, scales)))

    def constants(self, slices: Slices) -> dict[str, codegen.Constant]:
        """What "attention/scores.cuh" needs."""
        return {
            "Operand": self.op.factor_dtype,
            "Mask": self._mask(),
            "MaybeDropout": self._dropout(),
            "kMaskVector": self._mask_vector(),
            "kScalesFirst": self.scales_first,
            "kInfAsZero": self.op.inf_as_zero,
            "kHeadDim": self.head_dim,
            "kValueDim": self.value_dim,
            "kSlices": slices.number,
            "kSliceDim": slices.columns,
        }

    def epilogue(self, name: str | None, vector: int) -> codegen.Piece:
        return ABSENT if name is None else self.problem.epilogue(name, self.runs(name, vector))

    def runs(self, name: str, length: int) -> codegen.Runs:
        """Along a head. Runs longer than the head are never vectors, and their accessors serve any length."""
        return codegen.Runs(3, length if self.is_aligned else self.descs[name].dims[3] + 1)

    # The forward pass

    def output(self, vector: int, slices: Slices, splits: int) -> tuple[dict[str, codegen.Constant], prims.Struct, int]:
        """The types that `Output` needs, its value, and the bytes of its partials."""
        epilogue, workspace = self.epilogue("dst", vector), ABSENT
        if self.op.workspace is not None:
            workspace = codegen.tensor("workspace", self.descs["workspace"], is_output=True)
        partials = prims.Scratch() if splits > 1 else numpy.int64(0)
        value = prims.Struct((epilogue.value, workspace.value, partials, ints([splits])))
        nbytes = splits * self._partial_bytes(slices) if splits > 1 else 0
        return {"Epilogue": epilogue, "Workspace": workspace}, value, nbytes

    def split_kv(self, tiles: int, slices: Slices, step: int, block_slots: int) -> tuple[int, int]:
        """The number of splits, and the steps of each. A kernel that cannot split has no slots."""
        steps = ceil_div(max(1, min(self.sizes.keys, self.sizes.queries + self.op.diagonal)), step)
        if tiles * slices.number >= 2 * block_slots:
            return 1, steps
        max_splits = _MAX_SPLITS
        if self.attr.max_scratchpad is not None:
            max_splits = min(max_splits, self.attr.max_scratchpad // self._partial_bytes(slices))
        return _fewest_splits(tiles * slices.number, steps, step, block_slots, max_splits)

    def _partial_bytes(self, slices: Slices) -> int:
        return self.query_count * slices.number * 4 * (slices.columns + 4)

    @property
    def query_count(self) -> int:
        return self.sizes.batch * self.heads * self.sizes.queries

    def combine(self, main: prims.Launch, slices: Slices, output: prims.Struct) -> prims.Launch:
        """The launch that combines the partials. It is in `main`'s source, so a first split compiles nothing."""
        grid, args = self.query_count * slices.number, [self.params(), output]
        return main._replace(entry="combine", grid=grid, block=_COMBINE_THREADS, args=args, shared_bytes=0)

    # The backward pass

    @property
    def pitch(self) -> int:
        """Of the planes of `RowStats`, whose rows start at multiples of 16 bytes."""
        return round_up(self.sizes.queries, 4)

    @property
    def plane_bytes(self) -> int:
        return 4 * self.sizes.batch * self.heads * self.pitch

    @property
    def stats_bytes(self) -> int:
        """The planes, and then where each group's coarse rows end."""
        return STAT_PLANES * self.plane_bytes + 4 * self.sizes.batch * self.sizes.kv_heads

    def row_stats(self) -> prims.Struct:
        """The value of `RowStats`."""
        coarse_ends = prims.Scratch(STAT_PLANES * self.plane_bytes)
        return prims.Struct((prims.Scratch(), coarse_ends, longs([self.plane_bytes // 4, self.pitch])))

    def preprocess(self, target: prims.Target) -> prims.Launch:
        runs = codegen.Runs(3, _PREPROCESS_VECTOR if self.is_aligned else 1)
        lanes = min(8, power_of_two(ceil_div(self.sizes.value_size, runs.length)))
        parameters: dict[str, codegen.Parameter] = {
            "DiffDst": self.problem.input("diff_dst", runs=runs),
            "Dst": self.problem.input("dst", runs=runs),
            "Workspace": self.problem.input("workspace"),
            "planes": prims.Scratch(),
            "coarse_ends": prims.Scratch(STAT_PLANES * self.plane_bytes),
            "sizes": longs([*self.sizes[:4], self.pitch, self.sizes.value_size]),
        }
        constants = {"kScalesFirst": self.scales_first, "kCoarseLse": self.op.COARSE_LSE}
        constants |= {"kLanesPerRow": lanes, "kPerLoad": runs.length}
        grid = self.sizes.batch * self.sizes.kv_heads + ceil_div(self.plane_bytes // 4 * lanes, _PREPROCESS_THREADS)
        file, early = "attention/backward_preprocess.cu", target.starts_early
        return codegen.launch(file, "preprocess", grid, _PREPROCESS_THREADS, parameters, constants, early_start=early)

    def passes(self, max_columns: int) -> list[Pass]:
        """By keys, both gradients are accumulated at once if a kernel can hold that many columns."""
        if self.head_dim + self.value_dim <= max_columns:
            return [Pass(False, True, False), Pass(True, True, True)]
        return [Pass(False, True, False), Pass(True, True, False), Pass(True, False, True)]

    def gradients(self, which: Pass, vector: int) -> tuple[dict[str, codegen.Constant], prims.Struct]:
        """The constants that "attention/backward.cuh" needs, and the value of its two epilogues."""
        first, second = (self.epilogue(name, vector) for name in which.gradients)
        flags = dict(zip(("kByKeys", "kComputesFirst", "kComputesSecond"), which, strict=True))
        return {**flags, "FirstEpilogue": first, "SecondEpilogue": second}, prims.Struct((first.value, second.value))

    def _mask(self) -> codegen.Piece:
        if self.op.mask is None:
            return ABSENT
        desc = self.descs["mask"].expand_rank(4)
        return codegen.tensor(prims.Arg("mask", desc.dtype.itemsize * max(1, self._mask_vector())), desc)

    def _mask_vector(self) -> int:
        """Pairs tie the kernel to the key length's parity, so the few queries of generation do without."""
        if self.op.mask is None:
            return 0
        desc = self.descs["mask"].expand_rank(4)
        may_pair = self.sizes.queries > 64 and self.is_aligned and desc.dtype.bits <= 32
        if may_pair and holds_vectors(desc, codegen.Runs(3, 2)):
            return 2
        return int(self.sizes.keys == 1 or (desc.dims[3] > 1 and desc.strides[3] == 1))

    def _dropout(self) -> codegen.Piece:
        return dropout_arguments() if self.attr.dropout else ABSENT


@symbolic.pure
def _fewest_splits(tiles: int, steps: int, step: int, block_slots: int, max_splits: int) -> tuple[int, int]:
    """The fewest that fill the GPU nearly as well as any."""
    worth_starting = steps // max(1, MODEL.constants().startup_keys // step)
    max_splits = max(1, min(max_splits, worth_starting, ceil_div(2 * block_slots, tiles)))
    candidates = [SplitKv(splits, ceil_div(steps, splits)) for splits in range(1, max_splits + 1)]

    def estimate_us(split: SplitKv, costs: Costs) -> float:
        return waves(tiles * split.splits, block_slots) * (split.steps * step + costs.startup_keys) * costs.key_us

    ranked = MODEL.rank_together(candidates, lambda costs: [estimate_us(each, costs) for each in candidates])
    chosen = min(split for us, split in ranked if us <= _NEARLY_AS_FAST * ranked[0][0])
    return ceil_div(steps, chosen.steps), chosen.steps
