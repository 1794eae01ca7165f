"""From a contraction to the plans of the multistage tensor-core GEMM: operand paths and tiles, the best first."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import prims
from prims import codegen
from prims.dispatch.impl import Declined, Trial
from prims.dispatch.plan import SCRATCH_ALIGNMENT
from prims.kinds.operation import Product

from ...common import split_k
from ...common.hardware import VECTOR_BYTES
from ...common.instanced import Instanced
from ...common.integers import round_up
from ...common.mma_atoms import Atom, atom_for
from ..groups import layouts, typical
from . import cost
from .contraction import Access, Contraction, Phase, widest_access
from .launches import LoadedOperand, OperandPath, fits, is_plain, launches
from .params import INDEX_LIMIT
from .repack import padded_size, repack
from .self_test import trial_for
from .tiles import MmaTile

_MIN_DIRECT_BYTES = 8  # with narrower loads than this, a copy pays for itself
_MIN_TO_COPY = 2**24  # unless a matmul has fewer operations than this, and is over before a second launch would start
_MIN_PER_COPIED = 16  # operations for each weight of a grouped matmul
_MAX_GROWTH_BYTES = 2**28  # a huge image of one or three channels is not worth several times its size in scratchpad


class ContractionImpl(Instanced):
    """An implementation that runs "gemm/mma/contraction.cu". A subclass says what the contraction is."""

    needs = ("matrix_cores",)
    attrs: ClassVar[Sequence[str]] = ("post_ops", "scales", "zero_points", "deterministic", "dropout")

    def contraction(self, op: Any, attr: prims.Attr, target: prims.Target) -> Contraction:
        raise NotImplementedError

    def variant(self, contraction: Contraction, path: OperandPath, tile: MmaTile) -> str:
        """The end of an instance's name, where the problem allows or needs other code."""
        return ""

    def further_steps(self, contraction: Contraction, atom: Atom, target: prims.Target) -> prims.Plan:
        """What computes the other outputs. It runs afterwards, and so reuses the scratchpad."""
        return prims.Plan([])

    def self_test(self, pd: prims.PrimitiveDesc) -> Trial | None:
        return trial_for(pd)

    def instances(self, op: Product, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        tensors = op.tensors()
        a, b = op.factors
        atom = atom_for(tensors[a].dtype, tensors[b].dtype, op.sum_length, attr, target)
        contraction = self.contraction(op, attr, target)
        require_plain_operands(contraction.problem, allows_f64=True)
        further = self.further_steps(contraction, atom, target)
        for path, tile, splits in candidates(contraction, atom, target):
            steps, scratch_bytes = launches(contraction, path, atom, tile, splits, target)
            parts = tile.name(contraction.a.dtype.itemsize), self.variant(contraction, path, tile), path.name
            name = split_k.instance_name(*parts, splits=splits)
            scratch_bytes = max(round_up(scratch_bytes, SCRATCH_ALIGNMENT), further.scratchpad_bytes)
            yield prims.Plan([*steps, *further.steps], layouts(contraction.problem), scratch_bytes, name)


def candidates(
    contraction: Contraction, atom: Atom, target: prims.Target
) -> Iterator[tuple[OperandPath, MmaTile, int]]:
    """Every tile on the best operand path, then the best tile on each of the others.

    Those need less scratchpad or less alignment, so they come without split-K.
    """
    found = False
    for position, path in enumerate(_paths(contraction)):
        work = _work(contraction, path)._replace(is_plain=is_plain(contraction, path, target))
        ranking = cost.rank(atom.tile_family, target, work, contraction.packed_size)
        choices = (choice for choice in ranking if fits(contraction, path, atom, choice.tile, target))
        for tile, splits, _ in choices:
            if splits == 1 or (position == 0 and not contraction.grouped):
                found = True
                yield path, tile, splits
                if position > 0:
                    break
    prims.require(found, "no tile has the registers to load these layouts")


def require_plain_operands(problem: codegen.Problem, allows_f64: bool = False) -> None:
    assert isinstance(problem.op, Product)
    for name in problem.op.factors:
        prims.require(name not in problem.attr.zero_points, "{} has a zero point", name)
        prims.require(not problem.scales_on_load(name), "{}'s scale varies along K", name)
    is_f64 = allows_f64 and all(problem.descs[name].dtype.name == "f64" for name in problem.op.factors)
    for row in problem.op.table():
        desc = problem.descs[row.name]
        prims.require(max(desc.dims, default=1) < INDEX_LIMIT, "{} has an axis too long for 31 bits", row.name)
        if row.is_output:
            prims.require(desc.padded_dims == desc.dims, "{} has padded blocks, which would need zeros", row.name)
            prims.require(is_f64 or desc.dtype.name != "f64", "{} is f64, but the accumulators have 32 bits", row.name)


def _paths(contraction: Contraction) -> Iterator[OperandPath]:
    try:
        direct = _path(contraction, (False, False))
    except Declined:  # blocks that the submodes of k cannot follow, which a copy may still resolve
        yield _path(contraction, (True, contraction.b_loader == "SmemLoader"))
        return

    narrow = [side.access.vector * side.operand.dtype.itemsize < _MIN_DIRECT_BYTES for side in (direct.a, direct.b)]
    if contraction.shares_padding and any(narrow):
        is_padded = padded_size(contraction.a) != contraction.a.modes[contraction.a.inner].size
        narrow = [is_narrow or is_padded for is_narrow in narrow]
    op = contraction.problem.op
    is_small = op.kind == "matmul" and op.operation_count() < _MIN_TO_COPY
    if contraction.grouped:  # a few rows read only some of the weights that a copy would move
        is_small = op.operation_count() < max(_MIN_TO_COPY, _MIN_PER_COPIED * narrow[1] * op.tensors()["weights"].size)
    copies = any(narrow) and _growth(contraction, narrow, repacked := _path(contraction, narrow)) <= _MAX_GROWTH_BYTES
    if is_small:
        yield direct
    if copies:
        yield repacked
        if repacked.name == "vec_transpose":
            yield _path(contraction, narrow, vectors=False)
    if not is_small:
        yield direct

    a, b = [side._replace(access=side.access._replace(vector=1)) for side in (direct.a, direct.b)]
    b = b if contraction.b_loader == "SmemLoader" else direct.b
    yield direct._replace(name="unaligned", a=a, b=b, aligned_output=False)


def _growth(contraction: Contraction, copies: Sequence[bool], path: OperandPath) -> int:
    """By how much the padded copies are larger than their originals."""
    copied = [operand for operand, is_copied in zip((contraction.a, contraction.b), copies, strict=True) if is_copied]
    originals = sum([math.prod([m.size for m in f.modes.values()]) * f.dtype.itemsize for f in copied])
    return path.scratch_bytes - contraction.prologue_bytes - originals


def _path(contraction: Contraction, copies: Sequence[bool], vectors: bool = True) -> OperandPath:
    operands, transposing = [contraction.a, contraction.b], []
    steps, used = [*contraction.prologue], contraction.prologue_bytes
    for side, is_copied in enumerate(copies):
        if is_copied:
            copy = repack(operands[side], used, vectors)
            operands[side], used = copy.operand, used + round_up(copy.nbytes, SCRATCH_ALIGNMENT)
            steps.append(copy.launch)
            transposing += [] if copy.access.is_k_major else [copy.access.vector]
    name = "repack" if any(copies) else ""
    if transposing:
        name = "vec_transpose" if max(transposing) > 1 else "scalar_transpose"

    a, b = operands
    phases: list[Phase] = contraction.describe(a, b)
    grouped = contraction.grouped
    divided = ("", "") if grouped is None else ("k", "k") if grouped.op.groups_k else ("mn", "")
    access_a = widest_access([phase.a for phase in phases], a.dtype.itemsize, divided[0])
    access_b = Access(VECTOR_BYTES // b.dtype.itemsize, True)
    if contraction.b_loader == "SmemLoader":
        access_b = widest_access([phase.b for phase in phases], b.dtype.itemsize, divided[1])
    return OperandPath(name, LoadedOperand(a, access_a), LoadedOperand(b, access_b), phases, steps, used)


def _work(contraction: Contraction, path: OperandPath) -> cost.Work:
    phases, descs, itemsize = path.phases, contraction.problem.descs, contraction.a.dtype.itemsize
    batches, length = phases[0].batches.size, sum([phase.length for phase in phases])
    rows, columns = max([phase.rows.size for phase in phases]), max([phase.columns.size for phase in phases])
    if grouped := contraction.grouped:
        batches, size = typical(grouped.op)
        rows, length = (rows, size) if grouped.op.groups_k else (size, length)
        memory_bytes = batches * ((rows + columns) * length + rows * columns) * itemsize
    else:
        memory_bytes = descs[contraction.output].nbytes
        for operand, mn in ((contraction.a, rows), (contraction.b, columns)):  # a stride may skip most of an image
            assert isinstance(operand.place, prims.Arg)
            memory_bytes += min(descs[operand.place.name].nbytes, batches * mn * length * itemsize)
    has_carries = any(len(view.k.submodes) > 1 for view in (phases[0].a, phases[0].b))
    k_bytes = length * itemsize // len(phases)
    is_layer = contraction.problem.op.kind == "matmul" and batches == 1
    return cost.Work(len(phases) * batches, rows, columns, k_bytes, itemsize, memory_bytes, has_carries, is_layer)
