"""An attention problem's arguments as every kernel takes them: as [batch, head, row, column], packed or not."""

from collections.abc import Mapping

import prims
from prims import codegen
from prims.codegen import ABSENT
from prims.kinds.sequences import INDICES

from ..common.integers import divisors, ints

ATTRS = ("post_ops", "scales", "zero_points", "deterministic", "dropout")

_INDEX_TYPES = ("QueryOffsets", "KeyOffsets", "KeyLengths", "PageTable")
_PACKED_AXES = (2, 1, 3)  # where the axes of [total, H, D] go


class _Packed(codegen.Problem):
    """Every accessor of [total, H, D], or of what broadcasts to it, takes an index of [1, H, total, D]."""

    def tensor(
        self,
        place: str | prims.Arg | prims.Scratch,
        desc: prims.MemoryDesc,
        runs: codegen.Runs | None = None,
        groups: Mapping[int, int] | None = None,
        is_output: bool = False,
    ) -> codegen.Piece:
        moved = {_PACKED_AXES[axis]: size for axis, size in (groups or {}).items()}
        return super().tensor(place, _unpacked(desc), runs, moved, is_output)


def _unpacked(desc: prims.MemoryDesc) -> prims.MemoryDesc:
    return desc.permute(1, 0, 2).expand_rank(4)


class Arguments:
    """`descs` are the arguments' own descriptors, and `views` those that kernels index."""

    def __init__(self, op: prims.Sdpa, attr: prims.Attr) -> None:
        self.op, self.attr, self.problem = op, attr, codegen.Problem(op, attr)
        self.descs = self.views = self.problem.descs
        self._packed = [
            *["queries", "dst", "diff_dst", "diff_queries"] * bool(op.cu_seqlens_q),
            *["keys", "values", "diff_keys", "diff_values"] * bool(op.cu_seqlens_k),
        ]
        if self._packed:
            self.views = {name: _unpacked(desc) if name in self._packed else desc for name, desc in self.descs.items()}
            self.views |= {"workspace": self.descs["workspace"].expand_rank(3)} if op.workspace else {}

    def input(self, name: str, runs: codegen.Runs | None = None) -> codegen.Piece:
        return self._problem_for(name).input(name, 3 if name == "workspace" else None, runs)

    def scale(self, name: str) -> codegen.Piece:
        """That of an input, or `ABSENT`."""
        return self._problem_for(name).input_parts(name)[1]

    def epilogue(self, name: str, runs: codegen.Runs | None = None) -> codegen.Piece:
        return self._problem_for(name).epilogue(name, runs)

    def constants(self, position: prims.DType) -> dict[str, codegen.Constant]:
        """What "attention/sequences.cuh" and "attention/per_head.cuh" need, and the flags of every kernel."""
        op = self.op
        return {
            "Position": position,
            **{type: self._optional(name) for type, name in zip(_INDEX_TYPES, INDICES, strict=True)},
            "Sinks": self._optional("sinks"),
            "Slopes": self._optional("alibi_slopes", 2),
            "kHasWindow": op.reach[0] is not None,
            "kAlignsSteps": op.reach[0] is not None and self.attr.deterministic,
            "kHasSoftcap": op.softcap is not None,
            "kInfAsZero": op.inf_as_zero,
        }

    def batch(self, position: prims.DType) -> prims.Struct:
        """The value of `Batch`."""
        op, (batch, _, _, queries, keys, *_) = self.op, self.op.sizes
        numbers = [batch, queries, keys, *op.band(queries, keys)]
        ragged, page_size = [0] * 5, 1
        if op.is_ragged:
            bounds = zip(op.reach, (keys + queries * (op.causal == "top_left"), queries), strict=True)
            reach = [most if side is None else min(side, most) for side, most in bounds]
            ragged = [*reach, int(op.causal == "top_left"), op.queries.dims[0], op.keys.dims[0]]
            page_size = self.views["keys"].dims[2]
        members = [self._optional(name).value for name in INDICES]
        return prims.Struct(
            [*members, codegen.words([*numbers, *ragged, page_size], position.numpy), ints(divisors(page_size))]
        )

    def per_head(self) -> prims.Struct:
        """The value of `PerHead`."""
        return prims.Struct([self._optional("sinks").value, self._optional("alibi_slopes", 2).value])

    def _optional(self, name: str, rank: int | None = None) -> codegen.Piece:
        return self.problem.input(name, rank) if getattr(self.op, name) else ABSENT

    def _problem_for(self, name: str) -> codegen.Problem:
        return _Packed(self.op, self.attr) if name in self._packed else self.problem
