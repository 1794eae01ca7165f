"""A fused expression with reductions, on the row skeleton: a single pass if a row fits in registers, and else a
statistics pass for each round of reductions, then an apply pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import prims
from prims import codegen
from prims.kinds.elementwise.expression import REDUCE, Step
from prims.kinds.elementwise.fused import Fused

from ..reduce.catch_all import plain
from ..reduce.launch import Kernel, Operand
from ..reduce.planner import ClusterRowReduction, Planner, RowReduction
from ..reduce.tiles import Footprint
from . import expression

_Write = Callable[[Mapping[int, codegen.Piece], list[expression.Store]], codegen.Piece]


class FusedRows(RowReduction):
    name = "generic:fused_rows"
    kind = "fused"

    def add_passes(self, op: Fused, planner: Planner) -> None:
        prims.require(op.sum_length > 1, "it has no reduction")
        arguments = [Operand(name, desc.expand_rank(len(op.dims))) for name, desc in planner.problem.descs.items()]
        srcs, dsts = dict(enumerate(arguments[: len(op.srcs)])), arguments[len(op.srcs) :]
        stores = [*zip(op.results, dsts, strict=True)]
        whole = row_kernel(op.dims, op.axes, srcs, stores, lambda loads, pieces: expression.resident(op, loads, pieces))
        shared = [src for src in op.srcs if op.varies(src) and src.dims != op.dims]
        has_weights = any(src.size == op.sum_length for src in shared)  # which fix the length of a layer's rows
        whole = whole._replace(held=expression.held_across_reductions(op), is_fixed=has_weights)
        if not planner.single_pass(whole, Footprint.AFFINE if shared else Footprint.PLAIN):
            _two_pass(op, planner, srcs, stores)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        steps = [Step("add", [0, 1], "bf16", "f32"), Step("abs", [2], "bf16", "f32", [0, 0])]
        steps += [Step("reduce_max", [3], "f32", "f32"), Step("div", [2, 4], "bf16", "f32")]
        for dims in ((4096, 1000), (64, 50257)):
            x = prims.MemoryDesc(dims, "bf16")
            yield Fused([x, x], steps, [5, 2], [x, x], [1]), prims.Attr()


class ClusterFusedRows(ClusterRowReduction, FusedRows):
    name = "hopper:fused"


def _two_pass(op: Fused, planner: Planner, known: dict[int, Operand], stores: Sequence[tuple[int, Operand]]) -> None:
    def read_for(values: Sequence[int]) -> dict[int, Operand]:
        read = {*values, *[each for value in op.needed(values, known) for each in op.numbered[value].operands]}
        return {value: operand for value, operand in known.items() if value in read}

    # Elements that wait for no total are stored as they are summed, if that leaves the last pass none to read.
    early = [(value, dst) for value, dst in stores if op.varies(dst.desc)]
    if len(op.rounds) > 1 or not set(op.rounds[0]).isdisjoint(op.needed([value for value, _ in early])):
        early = []
    stores = [store for store in stores if not early or not op.varies(store[1].desc)]

    def write_totals(loads: Mapping[int, codegen.Piece], pieces: list[expression.Store]) -> codegen.Piece:
        return expression.streaming(op, loads, [], pieces[len(early) :], pieces[: len(early)])

    for totals in op.rounds:
        outputs: list[tuple[int, Operand | None]] = [*early, *[(total, None) for total in totals]]
        kernel = row_kernel(op.dims, op.axes, read_for([value for value, _ in outputs]), outputs, write_totals)
        feeds = {key: key for key, operand in kernel.outputs.items() if operand is None}
        partials = dict(zip(totals, planner.statistics(kernel, feeds, may_finish=False).values(), strict=True))
        for total, partial in partials.items():
            alg, dst = op.numbered[total].op.removeprefix(REDUCE), None
            if (store := _only_store(op, total, stores)) and partial.desc.dims[0] > 1:
                stores, dst = [each for each in stores if each is not store], store[1]
            known[total] = _combined(planner, alg, partial, op, dst)
    if not stores:
        return

    def write_results(loads: Mapping[int, codegen.Piece], pieces: list[expression.Store]) -> codegen.Piece:
        per_element = [piece for piece, (_, dst) in zip(pieces, stores, strict=True) if op.varies(dst.desc)]
        per_row = [piece for piece, (_, dst) in zip(pieces, stores, strict=True) if not op.varies(dst.desc)]
        return expression.streaming(op, loads, per_element, per_row)

    dims, axes = (op.dims, op.axes) if any(op.varies(dst.desc) for _, dst in stores) else (op.row_dims, ())
    planner.apply(row_kernel(dims, axes, read_for([value for value, _ in stores]), stores, write_results))


def _only_store(op: Fused, total: int, stores: Sequence[tuple[int, Operand]]) -> tuple[int, Operand] | None:
    """The result that is the total itself, rounded once, if nothing else needs that."""
    value = total
    while len(users := [each for each, step in op.numbered.items() if value in step.operands]) == 1:
        is_exact = value not in op.rounded or op.numbered[value].dtype == op.numbered[total].dtype
        if value in op.results or not is_exact or op.numbered[value := users[0]].op not in ("cast", "copy"):
            return None
    found = [store for store in stores if store[0] == value]
    is_direct = len(found) == 1 and not users and found[0][1].desc.dtype == op.numbered[value].dtype
    return found[0] if is_direct and not op.varies(found[0][1].desc) else None


def _combined(planner: Planner, alg: str, partial: Operand, op: Fused, dst: Operand | None) -> Operand:
    """The totals of a row's splits, in `dst` or else in the scratchpad."""
    splits, *dims = partial.desc.dims
    if splits == 1:
        return partial.viewed(lambda desc: desc.reshape(dims))
    total = dst or planner.temporary(partial.desc.submemory([1, *dims], [0] * partial.desc.ndim).reshape(dims))
    length = {"length": codegen.longs([op.sum_length])}
    kernel = Kernel("reduction", {"Src": None, "Factor": None}, {"Dst": total}, (), length, plain(alg))
    planner.statistics(kernel.over({"Src": partial}), {"Dst": "Src"})
    return total


def row_kernel(
    dims: Sequence[int],
    axes: Sequence[int],
    loads: Mapping[int, Operand],
    stores: Sequence[tuple[int, Operand | None]],
    write: _Write,
) -> Kernel:
    """The threads follow an argument that has the index space's dims, or with none such a row-major tensor."""
    inputs = {f"Value{value}": operand for value, operand in loads.items()}
    outputs = {f"Store{index}": operand for index, (_, operand) in enumerate(stores)}
    whole = [key for key, (place, desc, *_) in inputs.items() if desc.dims == dims and isinstance(place, str)]
    first = {whole[0]: inputs[whole[0]]} if whole else {"Order": Operand("src0", prims.MemoryDesc(dims, "f32"))}

    def bind(parameters: Mapping[str, codegen.Parameter]) -> dict[str, codegen.Parameter]:
        pieces = {key: piece for key, piece in parameters.items() if isinstance(piece, codegen.Piece)}
        accessors = {value: pieces[f"Value{value}"] for value in loads}
        epilogues = [(value, pieces[key]) for (value, _), key in zip(stores, outputs, strict=True)]
        return {"Expression": write(accessors, epilogues), "rows": parameters["rows"]}

    return Kernel("rows", first | inputs, outputs, set(axes), folder="fused", bind=bind)
