"""What the kernels of grouped matmul share: the offsets of "gemm/groups.cuh", and an epilogue that knows its group."""

from collections.abc import Mapping

import prims
from prims import codegen

from ..common.integers import ceil_div

_HEADERS = ("gemm/groups.cuh",)


class GroupedProblem(codegen.Problem):
    """Its epilogue takes the index (group, row, column), so that a kernel sees the groups as a matmul's batches.

    Where the groups divide the rows, they all lie in one matrix, and `descs` has dst with a stride of 0 between them.
    `layouts` has the arguments as they are, for the `Plan`.
    """

    op: prims.GroupedMatmul

    def __init__(
        self, op: prims.GroupedMatmul, attr: prims.Attr, preferred: Mapping[str, prims.MemoryDesc] | None = None
    ) -> None:
        super().__init__(op, attr, preferred)
        self.layouts = self.descs
        if not op.groups_k:
            dst, quantized = self.descs["dst"], attr.scales.keys() | attr.zero_points.keys()
            alike = [name for name in attr.operands() if self.descs[name] == dst and name not in quantized]
            self.descs = self.descs | dict.fromkeys(["dst", *alike], repeated(dst, op.groups))
            self.attr = op.by_group(attr)

    def tensor(
        self,
        place: str | prims.Arg | prims.Scratch,
        desc: prims.MemoryDesc,
        runs: codegen.Runs | None = None,
        groups: Mapping[int, int] | None = None,
        is_output: bool = False,
    ) -> codegen.Piece:
        """A tile lies within one group, so a vector for each group costs its epilogue no more than one for all."""
        place = self.place(place) if isinstance(place, str) and place not in self._replaced else place
        piece = super().tensor(place, desc, runs and runs._replace(batch_axes=1), groups, is_output)
        return piece._replace(reads=tuple(axes - {0} for axes in piece.reads))

    def place(self, name: str) -> prims.Arg | prims.Scratch:
        """Where an argument lies."""
        return prims.Arg(name)

    def groups(self) -> codegen.Piece:
        return groups(self.place("offsets"), self.descs["offsets"], self.op.total, self.op.groups_k)

    def row_tiles(self, rows: int, tile_rows: int) -> int:
        """How many `find_group_tile` may be asked for, where dst is `rows` high."""
        return ceil_div(rows, tile_rows) if self.op.groups_k else min(rows, rows // tile_rows + self.op.groups + 1)


def typical(op: prims.GroupedMatmul) -> tuple[int, int]:
    """For a cost model: how many groups have work at most, and their mean size."""
    count = op.groups if op.groups_k else min(op.groups, op.total)
    return count, ceil_div(op.total, count)


def side_by_side(op: prims.GroupedMatmul) -> tuple[int, int]:
    """For a cost model: M and N of one matmul with every group's columns, and rows that most groups stay below."""
    count, size = typical(op)
    return size + size // 4, count * op.dst.dims[1]


def problem_for(
    op: prims.Matmul | prims.GroupedMatmul, attr: prims.Attr, preferred: Mapping[str, prims.MemoryDesc] | None = None
) -> codegen.Problem:
    if isinstance(op, prims.GroupedMatmul):
        return GroupedProblem(op, attr, preferred)
    return codegen.Problem(op, attr, preferred)


def layouts(problem: codegen.Problem) -> Mapping[str, prims.MemoryDesc]:
    """Those of any problem's arguments, for its `Plan`."""
    return problem.layouts if isinstance(problem, GroupedProblem) else problem.descs


def groups(
    place: prims.Arg | prims.Scratch, offsets: prims.MemoryDesc, total: int, divides_k: bool = False
) -> codegen.Piece:
    """The `Groups` whose ends are at `place`."""
    ends = codegen.tensor(place, offsets)
    value = prims.Struct((ends.value, codegen.longs([offsets.dims[0], total])))
    return codegen.Piece(f"Groups<{ends.type}, {divides_k:d}>", value, _HEADERS)


def repeated(desc: prims.MemoryDesc, count: int) -> prims.MemoryDesc:
    """The same tensor `count` times, along a new first axis."""
    one = desc.expand_rank(desc.ndim + 1)
    tag = one.tag if one.blocks else None
    return prims.MemoryDesc((count, *desc.dims), desc.dtype, tag, strides=one.strides, offset=desc.offset)
