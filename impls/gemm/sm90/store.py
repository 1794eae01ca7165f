"""The epilogue store: where a GEMM's result goes, and which store of "gemm/sm90/store.cuh" takes it there."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy

import prims
from prims import codegen
from prims.codegen import ABSENT, holds_vectors
from prims.kinds.algorithms import USE_DST

from .tiles import GemmTile, Store, can_pack
from .tma_operand import Axis, clipping_axes, is_mappable, map_layout

_SCATTER_BYTES = 16 * 2**31  # a row's offset is a 32-bit count of vectors
_MAX_AUX_LOADS = 2  # of post-ops

# The functions that are short enough to unroll, and the instructions that each takes beyond those of a plain store.
_CHEAP = ("abs", "clip", "clip_v2", "hardsigmoid", "hardswish", "linear", "relu", "square")
INSTRUCTIONS = dict.fromkeys(_CHEAP, 0) | {"gelu_erf": 11, "gelu_tanh": 11, "logistic": 8, "swish": 9}

Epilogue = Callable[[codegen.Runs | None], codegen.Piece]


class Auxiliary(NamedTuple):
    """What a packed store moves beside its result, all laid out as that is: see "gemm/sm90/store_packed.cuh"."""

    loads: tuple[prims.Arg, ...]  # such as a residual
    epilogue: Epilogue  # that takes them from the store
    stores: tuple[prims.Arg, ...] = ()
    has_summary: bool = False


class Output(NamedTuple):
    place: prims.Arg | prims.Scratch
    desc: prims.MemoryDesc
    vector_axis: int  # that of `desc` along which neighbouring columns go, or rows if `is_transposed`
    axes: Sequence[Axis] | None  # as (those neighbours, the other side, batch...), if strides can say that
    epilogue: Epilogue
    is_short: bool  # the epilogue is in f32, short enough to unroll, and reads only `aux` and cheap vectors
    fields: numpy.ndarray  # the members of the kernel's `Result` that follow its destination
    vector_multiple: int = 0  # if set, a vector's length must divide it
    is_transposed: bool = False  # the kernel then exchanges rows and columns
    aux: Auxiliary | None = None
    work: int = 0  # the `INSTRUCTIONS` of a packed store's epilogue
    clips_rows: bool = False  # a panel ends with its group

    @property
    def slots(self) -> int:
        return max(len(self.aux.loads), 1 + len(self.aux.stores)) if self.aux else 1

    def has_vectors(self, length: int) -> bool:
        return self.vector_multiple % length == 0 and holds_vectors(self.desc, codegen.Runs(self.vector_axis, length))

    @property
    def is_mappable(self) -> bool:
        return bool(self.axes and self.axes[0][0] % 8 == 0 and is_mappable(self.axes, 2))

    @property
    def is_packable(self) -> bool:
        """Whether 16-bit panels can be finished in registers, and then stored by TMA or as vectors."""
        needs_tma = self.aux and (self.aux.loads or self.aux.stores)
        can_store = self.is_mappable or (self.has_vectors(8) and self.desc.nbytes < _SCATTER_BYTES and not needs_tma)
        return self.desc.dtype.bits == 16 and self.is_short and can_store

    @property
    def store_kind(self) -> str:
        """The best that it allows: "packed", that with an "aux" load, or staged in "vectors" or in "elements"."""
        if self.is_packable:
            return "aux" if self.aux and self.aux.loads else "packed"
        return "vectors" if self.has_vectors(2) else "elements"


def require_plain_epilogue(problem: codegen.Problem) -> None:
    """Declines what would need more than finishing each f32 or s32 accumulator."""
    name, dst = problem.op.result, problem.descs[problem.op.result]
    prims.require(dst.dtype.name != "f64", "{} is f64, but the accumulators are f32", name)
    prims.require(dst.padded_dims == dst.dims, "{} has padding: {}", name, dst)
    for operand in problem.attr.zero_points:
        prims.require(operand not in ("src", "weights", "diff_dst"), "{} has a zero point", operand)


def result_output(
    problem: codegen.Problem,
    vector_axis: int,
    axes: Sequence[Axis] | None,
    cheap_axes: frozenset[int],
    fields: numpy.ndarray,
) -> Output:
    """The problem's own result and epilogue. Declines what no store can do.

    An element's index takes no division on the `cheap_axes`.
    """
    name, attr = problem.op.result, problem.attr
    dst = problem.descs[name]
    require_plain_epilogue(problem)
    algs = [
        post_op.alg.removesuffix(USE_DST) for post_op in attr.post_ops if isinstance(post_op, prims.post_ops.Eltwise)
    ]
    epilogue = functools.partial(problem.epilogue, name)
    has_operands = len(problem.descs) > 3 or attr.post_ops or problem.op.blend[1]
    aux = _aux_loads(problem) if has_operands else None
    reads = (aux.epilogue if aux else epilogue)(None).reads if has_operands else ()
    is_short = all(alg in INSTRUCTIONS for alg in algs)
    is_short &= all(len(varying) <= 1 and varying <= cheap_axes for varying in reads)
    axes = None if dst.blocks else axes
    output = Output(prims.Arg(name), dst, vector_axis, axes, epilogue, is_short, fields, aux=aux)
    return output._replace(work=sum(map(INSTRUCTIONS.__getitem__, algs))) if algs and output.is_packable else output


def aux_load(slot: int) -> codegen.Piece:
    return codegen.Piece(f"hopper::AuxLoad<{slot}>", prims.Struct(()), ("gemm/sm90/aux_load.cuh",))


def _aux_loads(problem: codegen.Problem) -> Auxiliary | None:
    """The first operands that are stored just as the result is. One may be the result's own old value."""
    result, attr = problem.op.result, problem.attr
    dst = problem.descs[result]
    if dst.dtype.bits != 16 or sum([size > 1 for size in dst.dims]) < 2:
        return None
    sums = [post_op for post_op in attr.post_ops if isinstance(post_op, prims.post_ops.Sum) and post_op.scale]
    reads_result = (sums or problem.op.blend[1]) and all(post_op.dtype in (None, dst.dtype) for post_op in sums)
    names = [name for name in attr.operands() if name not in attr.scales and name not in attr.zero_points]
    names = [name for name in [result] * bool(reads_result) + names if problem.descs[name] == dst][:_MAX_AUX_LOADS]
    for slot, name in enumerate(names):
        problem = problem.with_accessor(name, aux_load(slot))
    return Auxiliary(tuple(map(prims.Arg, names)), functools.partial(problem.epilogue, result)) if names else None


def choose_store(output: Output, tile: GemmTile, is_aligned: bool, target: prims.Target) -> tuple[Store, codegen.Piece]:
    """The store's constants, and the epilogue for its vectors."""
    is_along_m = tile.swapped != output.is_transposed
    if is_aligned and can_pack(tile, output.store_kind, target.shared_bytes, output.slots):
        runs = codegen.Runs(output.vector_axis, 1 if is_along_m else 2, fixes_vectors=True)
        loads, epilogue, stores, has_summary = output.aux or Auxiliary((), output.epilogue)
        return Store(True, output.is_mappable, runs.length, len(loads), 1 + len(stores), has_summary), epilogue(runs)
    # A vector is at most 16 bytes of dst, or of another block's accumulators. Where dst holds none, it is one element,
    # so that neighbouring threads still write neighbouring memory.
    most = 16 // max(output.desc.dtype.itemsize, 4 if tile.cluster_split_k else 2) if is_aligned else 1
    if tile.workspace_split_k:
        most = min(most, 1 if is_along_m else 2)
    vector = next((length for length in (8, 4, 2) if length <= most and output.has_vectors(length)), 1)
    return Store(False, False, vector), output.epilogue(codegen.Runs(output.vector_axis, vector, fixes_vectors=True))


def destination(output: Output, tile: GemmTile, store: Store, panel: int) -> codegen.Piece:
    """What a packed store writes through."""
    if store.uses_tma and output.axes:
        box = (64, panel) if tile.swapped != output.is_transposed else (panel, 64)
        places = [output.place, *output.aux.stores, *output.aux.loads] if output.aux else [output.place]
        axes, backing_bytes = output.axes, None
        if output.clips_rows:
            (columns, _), (rows, pitch) = axes[:2]
            backing_bytes = 2 * ((rows - 1) * pitch + columns)
            axes = [axes[0], *clipping_axes(rows, pitch if rows > 1 else 8)]
        layout = map_layout(axes, box, 2)._replace(backing_bytes=backing_bytes)
        return codegen.Piece("Maps", prims.Struct([prims.TensorMap(place, layout) for place in places]))
    if store.is_packed:
        return codegen.tensor(output.place, output.desc, codegen.Runs(output.vector_axis, 8), is_output=True)
    return ABSENT
