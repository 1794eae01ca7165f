"""Launching the kernels on "logits/select.cuh": a block searches each row, by the summaries of its segments."""

import math
from collections.abc import Mapping

import prims
from prims import codegen
from prims.codegen import ABSENT
from prims.memory import dtypes

from ..common.catch_all import BLOCK
from ..common.integers import ceil_div, ints, round_up

RUN = 8  # kRun
_TEAM = 8  # kTeam
_LARGE_BLOCK = 512  # whose threads have registers enough
_LARGEST_BLOCK = 1024
_SHORT_ROW = 8192  # elements, which a small block summarizes sooner than another launch would
_MAX_GRID = 2**21  # blocks along x. AMD counts their threads in 32 bits
_MANTISSAS = {"bf16": 7, "f16": 10}


class Unaligned(codegen.Problem):
    """Its accessors move a run element by element, so they take pointers of any alignment."""

    def tensor(
        self,
        place: str | prims.Arg | prims.Scratch,
        desc: prims.MemoryDesc,
        runs: codegen.Runs | None = None,
        groups: Mapping[int, int] | None = None,
        is_output: bool = False,
    ) -> codegen.Piece:
        never_whole = runs and runs._replace(length=2**62)
        return super().tensor(place, desc, never_whole, groups, is_output)


def row_space(desc: prims.MemoryDesc, axis: int, count: int = 1) -> codegen.Piece:
    """The rows of `desc`, each `count` times."""
    dims = [count if each == axis else size for each, size in enumerate(desc.dims)]
    return codegen.space(desc, dims, dims)


def key_constants(problem: codegen.Problem, name: str, axis: int, ordered: prims.DType) -> dict[str, codegen.Constant]:
    """Those of "logits/keys.cuh"."""
    desc, attr = problem.descs[name], problem.attr
    is_stored = ordered == dtypes.f32 and name not in attr.scales and name not in attr.zero_points
    shift = 23 - _MANTISSAS.get(desc.dtype.name, 23) if is_stored else 0
    return {"Ordered": ordered, "kKeyShift": shift, "kAxis": axis, "kIsWhole": desc.dims[axis] % RUN == 0}


class Search:
    """The rows along `axis` of the input `name`. With `is_tuned` it may use the scratchpad."""

    def __init__(
        self, problem: codegen.Problem, name: str, axis: int, ordered: prims.DType, target: prims.Target, is_tuned: bool
    ) -> None:
        desc, self._descs, self._target, self._ordered = problem.descs[name], problem.descs, target, ordered
        self._length, self._rows = desc.dims[axis], math.prod(desc.dims[:axis] + desc.dims[axis + 1 :])
        self._is_summarized = is_tuned and self._length > _SHORT_ROW
        self._constants = key_constants(problem, name, axis, ordered)
        self._src = problem.input(name, runs=codegen.Runs(axis, RUN))
        self._space = row_space(desc, axis)

    def plan(
        self,
        kernel: str,
        parameters: Mapping[str, codegen.Parameter],
        temperature: codegen.Piece = ABSENT,
        k: int = 1,
        **constants: codegen.Constant,
    ) -> prims.Plan:
        """The segments depend on the length alone, so a row's result does not depend on the rest of its batch."""
        threads = BLOCK if self._length <= _SHORT_ROW and k <= BLOCK else _LARGE_BLOCK
        if k > BLOCK and self._ordered.itemsize == 4:  # so many segments count that the passes are over the whole row
            threads = _LARGEST_BLOCK
        segment = round_up(ceil_div(max(self._length, 1), threads), _TEAM * RUN)
        count, itemsize, early = ceil_div(self._length, segment), self._ordered.itemsize, self._target.starts_early
        shared: dict[str, codegen.Parameter] = {"Src": self._src, "Temperature": temperature}
        shared["summaries"] = prims.Scratch() if self._is_summarized else codegen.longs([0])
        shared |= {"segments": ints([self._length, segment, count]), "Rows": self._space}
        constants |= {**self._constants, "kThreads": threads, "kIsSummarized": self._is_summarized}
        grid = min(self._rows, _MAX_GRID), ceil_div(self._rows, _MAX_GRID)
        options = {"early_start": early, "shared_bytes": 8 * itemsize * threads}
        search = codegen.launch(
            f"logits/{kernel}.cu", kernel, grid, threads, {**shared, **parameters}, constants, **options
        )
        if not self._is_summarized:
            return prims.Plan([search], self._descs)
        blocks, constants = self._rows * ceil_div(count, BLOCK // _TEAM), self._constants | {"kThreads": BLOCK}
        prims.require(blocks < 2**31, "it would take {} blocks", blocks)
        summarize = codegen.launch(
            "logits/summaries.cu", "summarize", blocks, BLOCK, shared, constants, early_start=early
        )
        return prims.Plan([summarize, search], self._descs, self._rows * count * 2 * itemsize)
