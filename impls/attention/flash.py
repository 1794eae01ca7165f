"""What the FlashAttention implementations share: kernel parameters, split-KV, and the backward passes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy

import prims
from prims import codegen, symbolic
from prims.codegen import ABSENT, dropout_arguments, holds_vectors
from prims.kinds.sdpa import Sizes
from prims.memory import dtypes

from ..common.cost import CostModel, waves
from ..common.integers import ceil_div, divisors, ints, power_of_two, round_up
from .arguments import Arguments

MAX_NARROW_HEAD = 256  # beyond it, a result's accumulators outgrow a warp's registers
LONG = 4096  # stands for a length that may grow
FIXED_SPLITS = 8  # of a ragged batch under `deterministic`

_COMBINE_THREADS, _SPLITS_PER_WARP = 256, 4
_SKEW = 3  # a ragged batch gets this many times the splits, since its longest sequence may be most of the work
_SIZE_LIMIT = 2**30  # a position plus the diagonal must fit 31 bits
_MAX_SPLITS = 128
_NEARLY_AS_FAST = 1.1  # fewer splits save scratchpad and combine time, which the model leaves out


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
        self.arguments = Arguments(op, attr)
        self.descs, self.views = descs, views = self.arguments.descs, self.arguments.views
        batch, kv_heads, group, queries, keys, head_size, value_size = self.sizes
        self.heads = kv_heads * group
        self.head_dim, self.value_dim = round_up(head_size, atom_k), round_up(value_size, atom_k)

        prims.require(op.real_dtype() == dtypes.f32, "a tensor is f64 or s32, but the accumulators are f32")
        prims.require(batch and queries and keys, "no sequence can have both queries and keys")
        count = max(
            views["queries"].dims[0] * self.heads * self.pitch, batch * kv_heads * keys // (16 if op.is_ragged else 1)
        )
        prims.require(count < _SIZE_LIMIT, "{} queries or keys in all need 64-bit positions", count)
        prims.require(op.mask is None or not descs["mask"].blocks, "mask is blocked: {}", descs.get("mask"))
        for name in [row.name for row in op.table() if row.is_output]:
            prims.require(descs[name].padded_dims == descs[name].dims, "{} has padding: {}", name, descs[name])

    @property
    def planned(self) -> Sizes:
        """The dense problem whose tiles and splits it takes. Under `deterministic` that is one sequence, of sizes that
        the others have no part in."""
        op, sizes = self.op, self.sizes
        if self.attr.deterministic:
            queries, keys = LONG if op.cu_seqlens_q else sizes.queries, LONG if op.is_ragged else sizes.keys
            return sizes._replace(batch=1, queries=queries, keys=keys)
        if not op.cu_seqlens_q:
            return sizes
        total = op.queries.dims[0]
        queries = min(sizes.queries, ceil_div(2 * total, sizes.batch))  # the longer ones are most of the work
        keys = queries if sizes.keys == sizes.queries else sizes.keys
        return sizes._replace(batch=ceil_div(total, queries), queries=queries, keys=keys)

    @property
    def is_wide(self) -> bool:
        return max(self.head_dim, self.value_dim) > MAX_NARROW_HEAD

    @property
    def is_simple(self) -> bool:
        """Whether it has neither a mask nor dropout, which need registers for every score. So does the backward pass
        of a soft cap under a bias."""
        keeps_tanh = self.op.softcap and self.scales_first and not self.op.is_forward
        return self.op.mask is None and not self.attr.dropout and not keeps_tanh

    def width(self, which: Pass | None) -> int:
        """Of dst, or of a backward launch's first gradient."""
        return self.head_dim if which and which.computes_first else self.value_dim

    @property
    def scales_first(self) -> bool:
        op = self.op
        return op.adds_mask or op.alibi_slopes is not None or not 2.0**-100 < (op.softcap or op.scale) < 2.0**100

    def is_plain(self, name: str) -> bool:
        """Whether the tensor's own bits are what is multiplied, or what a GEMM gives."""
        is_changed = name in self.attr.scales or name in self.attr.zero_points
        is_changed |= name == self.op.result and bool(self.attr.post_ops)
        return not is_changed and self.descs[name].dtype == self.op.factor_dtype and not self.descs[name].blocks

    def params(self) -> prims.Struct:
        """The value of `Params`."""
        op, (_, kv_heads, group, _, _, head_size, value_size) = self.op, self.sizes
        gain = op.softcap or op.scale
        scales = op.scale, op.scale / (op.softcap or 1), gain, (1 if self.scales_first else gain) / math.log(2)
        members = [
            self._mask().value,
            self._dropout().value,
            self.arguments.per_head(),
            self.arguments.batch(dtypes.s32),
        ]
        return prims.Struct((*members, ints([kv_heads, group, head_size, value_size]), *map(op.constant, scales)))

    def constants(self, slices: Slices) -> dict[str, codegen.Constant]:
        """What "attention/scores.cuh" needs."""
        return {
            **self.arguments.constants(dtypes.s32),
            "Operand": self.op.factor_dtype,
            "Mask": self._mask(),
            "MaybeDropout": self._dropout(),
            "kMaskVector": self._mask_vector(),
            "kScalesFirst": self.scales_first,
            "kHeadDim": self.head_dim,
            "kValueDim": self.value_dim,
            "kSlices": slices.number,
            "kSliceDim": slices.columns,
        }

    def epilogue(self, name: str | None, vector: int) -> codegen.Piece:
        return ABSENT if name is None else self.arguments.epilogue(name, self.runs(name, vector))

    def runs(self, name: str, length: int) -> codegen.Runs:
        """Along a head. Runs longer than the head are never vectors, and their accessors serve any length."""
        return codegen.Runs(3, length if self.is_aligned else self.views[name].dims[3] + 1)

    # The forward pass

    def output(
        self, vector: int, splits: int, partials: prims.Scratch | None
    ) -> tuple[Mapping[str, codegen.Constant], prims.Struct]:
        """The types that `Output` needs, and its value."""
        epilogue, workspace = self.epilogue("dst", vector), ABSENT
        if self.op.workspace is not None:
            workspace = codegen.tensor("workspace", self.views["workspace"], is_output=True)
        place = numpy.int64(0) if partials is None else partials
        value = prims.Struct((epilogue.value, workspace.value, place, ints([splits])))
        return {"Epilogue": epilogue, "Workspace": workspace}, value

    def split_kv(self, tiles: int, slices: Slices, step: int, block_slots: int) -> int:
        """The number of splits, for sequences of that many tiles. A kernel that cannot split has no slots."""
        op, limit, (batch, _, _, queries, keys, *_) = self.op, self.attr.max_scratchpad, self.planned
        blocks, max_splits = batch * tiles * slices.number, _MAX_SPLITS
        block_slots *= _SKEW if op.is_ragged and batch > 1 else 1
        if blocks >= 2 * block_slots or (self.attr.deterministic and limit is not None):
            return 1
        if self.attr.deterministic and op.is_ragged:
            return FIXED_SPLITS
        if limit is not None:
            max_splits = min(max_splits, limit // (batch * self.partial_bytes(slices)))
        seen = min(keys, queries + op.diagonal)
        if op.reach[0] is not None:
            seen -= max(op.band(queries, keys).lower, 0)
        return _fewest_splits(blocks, ceil_div(max(1, seen), step), step, block_slots, max_splits)

    def partial_bytes(self, slices: Slices) -> int:
        """Of one split of one sequence."""
        return self.heads * self.sizes.queries * slices.number * 4 * (slices.columns + 4)

    def combine(
        self,
        main: prims.Launch,
        slices: Slices,
        output: prims.Struct,
        splits: int,
        target: prims.Target,
        shares: int = 0,
    ) -> prims.Launch:
        """The launch that combines the partials, of about `splits` for each query. With the `shares` of stream-K, the
        scratchpad starts with their list. It is in `main`'s source, so a first split compiles nothing."""
        rows = (shares or self.sizes.batch) * self.sizes.queries * self.heads * slices.number
        warps = _COMBINE_THREADS // target.lanes
        team = min(power_of_two(ceil_div(splits, _SPLITS_PER_WARP)), warps) if splits > 2 * _SPLITS_PER_WARP else 1
        numbers = ints([*divisors(self.heads, self.sizes.queries), rows, (team - 1).bit_length()])
        args = [self.params(), output, prims.Struct((prims.Scratch() if shares else numpy.int64(0), numbers))]
        grid = ceil_div(rows * team, warps)
        return main._replace(entry="combine", grid=grid, block=_COMBINE_THREADS, args=args, shared_bytes=0)

    # The backward pass

    @property
    def pitch(self) -> int:
        """Of the planes of `RowStats`, in which each sequence starts at a multiple of 16 bytes."""
        if self.op.cu_seqlens_q:
            return round_up(self.op.queries.dims[0], 4) + 4 * (self.sizes.batch + 1)
        return round_up(self.sizes.queries, 4)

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
        may_pair &= self.op.reach[0] is None  # a window may start at an odd key
        if may_pair and holds_vectors(desc, codegen.Runs(3, 2)):
            return 2
        return int(self.sizes.keys == 1 or (desc.dims[3] > 1 and desc.strides[3] == 1))

    def _dropout(self) -> codegen.Piece:
        return dropout_arguments() if self.attr.dropout else ABSENT


def ragged_examples() -> Iterator[tuple[prims.Sdpa, prims.Attr]]:
    """Packed training with every modifier, and decoding and prefill from pages: in 16 bits, in fp8 and with MLA."""
    desc, attr = prims.MemoryDesc, prims.Attr()
    offsets, per_head = desc((5,), "s32"), desc((8,), "f32")
    packed: dict[str, Any] = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": "bottom_right"}
    modifiers: dict[str, Any] = {"window_size": (255, 0), "softcap": 50, "sinks": per_head}
    for prop in ("forward_training", "backward"):
        for size, fields in ((128, {}), (64, modifiers), (256, modifiers), (128, {"alibi_slopes": per_head})):
            queries, keys = desc((2048, 8, size), "bf16"), desc((2048, 2, size), "bf16")
            yield prims.Sdpa(queries, keys, keys, prop=prop, **packed, **fields), attr

    paged: dict[str, Any] = {"seqlens_k": desc((4,), "s32"), "page_table": desc((4, 64), "s32")}
    queries, keys = desc((4, 8, 1, 128), "bf16"), desc((256, 2, 16, 128), "bf16", "acbd")
    yield prims.Sdpa(queries, keys, keys, **paged), attr
    codes, scales = keys.with_dtype("f8_e4m3"), dict.fromkeys(("keys", "values"), prims.Scale())
    yield prims.Sdpa(queries, codes, codes, **paged), prims.Attr(scales=scales)
    chunks: dict[str, Any] = {"cu_seqlens_q": offsets, "causal": "bottom_right", "window_size": (511, 0), **paged}
    for cache in (keys, codes):
        yield prims.Sdpa(desc((2048, 8, 128), "bf16"), cache, cache, **chunks), attr
    latent = desc((256, 1, 16, 576), "bf16")
    yield (
        prims.Sdpa(desc((4, 16, 1, 576), "bf16"), latent, latent.submemory((256, 1, 16, 512), (0,) * 4), **paged),
        attr,
    )


@symbolic.pure
def _fewest_splits(tiles: int, steps: int, step: int, block_slots: int, max_splits: int) -> int:
    """The fewest that fill the GPU nearly as well as any."""
    worth_starting = steps // max(1, MODEL.constants().startup_keys // step)
    max_splits = max(1, min(max_splits, worth_starting, ceil_div(2 * block_slots, tiles)))
    candidates = [SplitKv(splits, ceil_div(steps, splits)) for splits in range(1, max_splits + 1)]

    def estimate_us(split: SplitKv, costs: Costs) -> float:
        return waves(tiles * split.splits, block_slots) * (split.steps * step + costs.startup_keys) * costs.key_us

    ranked = MODEL.rank_together(candidates, lambda costs: [estimate_us(each, costs) for each in candidates])
    chosen = min(split for us, split in ranked if us <= _NEARLY_AS_FAST * ranked[0][0])
    return ceil_div(steps, chosen.steps)
