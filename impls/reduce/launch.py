"""A kernel on "reduce/skeleton.cuh" with its tensors, and the launch of it on a view and a tile."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, cast

import prims
from prims import codegen, symbolic
from prims.codegen import ABSENT, EpilogueWriter

from ..common.integers import ceil_div, divisors, ints, power_of_two
from .tiles import Pass, RowTile, Variant, Vector
from .view import View


class Operand(NamedTuple):
    """An argument, or a tensor in the scratchpad, with a descriptor that broadcasts against a kernel's first input."""

    place: str | prims.Scratch
    desc: prims.MemoryDesc
    fused: tuple["Operand", ...] = ()  # what the post-ops of a result read
    wrap: Callable[[codegen.Piece, "Operand", View, RowTile], codegen.Piece] | None = None  # makes it another output

    def viewed(self, view: Callable[[prims.MemoryDesc], prims.MemoryDesc]) -> "Operand":
        return self._replace(desc=view(self.desc), fused=tuple([operand.viewed(view) for operand in self.fused]))


Operands = Mapping[str, Operand | None]
"""By the name of the kernel parameter's type, in the order of the parameters. None is for one that is absent."""


class Kernel(NamedTuple):
    """A kernel on its tensors. It is the entry `name`_kernel of the file "`folder`/`name`.cu"."""

    name: str
    inputs: Operands
    outputs: Operands
    reduced: Collection[int]  # the axes of the first input that a row spans
    scalars: Mapping[str, codegen.Parameter] = {}
    constants: Mapping[str, codegen.Constant] = {}
    may_share: bool = False  # as in `View`
    is_fixed: bool = False  # the length of its rows is a constant of the layer, such as a number of features
    folder: str = "reduce"
    held: int = 0  # the values for each element that it keeps in registers, if more than its inputs suggest
    bind: Callable[[dict[str, codegen.Parameter]], dict[str, codegen.Parameter]] = dict  # regroups its parameters
    keeps: Collection[str] = ()  # the inputs with a value for each row that its passes over partial results read too

    @property
    def first(self) -> Operand:
        """The input whose layout the threads follow. One that has a stride of 0 comes last."""
        given = [*filter(None, self.inputs.values())]
        whole = [operand for operand in given if operand.desc.dims == given[0].desc.dims]
        return min(whole, key=lambda operand: operand.desc.may_overlap_itself)

    @property
    def reads_arguments(self) -> bool:
        """Rather than partial results."""
        return isinstance(self.first.place, str)

    def viewed(self, view: Callable[[prims.MemoryDesc], prims.MemoryDesc]) -> "Kernel":
        inputs, outputs = (
            {key: operand and operand.viewed(view) for key, operand in operands.items()}
            for operands in (self.inputs, self.outputs)
        )
        return self._replace(inputs=inputs, outputs=outputs)

    @property
    def operands(self) -> list[Operand]:
        return [*filter(None, self.inputs.values()), *filter(None, self.outputs.values())]

    def sharing(self) -> "Kernel":
        """With `may_share`, unless there are post-ops' operands, whose accessors cannot."""
        return self._replace(may_share=not any(each.fused for each in self.operands))

    def setting(self, **constants: codegen.Constant) -> "Kernel":
        return self._replace(constants={**self.constants, **constants})

    def writing(self, outputs: Operands) -> "Kernel":
        return self._replace(outputs={**self.outputs, **outputs})

    def view(self, *others: prims.MemoryDesc) -> View:
        """It suits `others` too."""
        descs = [each.desc for operand in self.operands for each in (operand, *operand.fused)]
        return View([self.first.desc, *descs, *others], self.reduced, self.may_share, not self.reads_arguments)

    def whole_inputs(self) -> list[prims.MemoryDesc]:
        """Those that have an element for each index."""
        return [each.desc for each in self.inputs.values() if each and each.desc.dims == self.first.desc.dims]

    def over(self, partials: Operands, reduced: Collection[int] = ()) -> "Kernel":
        """This kernel with `partials` as its inputs. Their first axis, the splits', is reduced with `reduced`."""
        kept = {key: self.inputs[key] for key in self.keeps}
        kernel = self._replace(inputs={**dict.fromkeys(self.inputs), **kept, **partials})
        rank = kernel.first.desc.ndim
        return kernel.viewed(lambda desc: desc.expand_rank(rank))._replace(reduced={0, *[a + 1 for a in reduced]})


def launch_rows(
    problem: codegen.Problem,
    target: prims.Target,
    real: prims.DType | codegen.Type,
    kernel: Kernel,
    view: View,
    tile: RowTile,
    blocks: int = 0,
) -> prims.Launch:
    """`blocks` makes the grid persistent."""
    variant, (vector_size, is_peeled, _) = tile.variant, tile.vector
    kernel = kernel.viewed(lambda desc: view.of(desc, vector_size * is_peeled))
    parameters: dict[str, codegen.Parameter] = {
        key: _piece(problem, real, operand, view, tile.vector, is_output) if operand else ABSENT
        for operands, is_output in ((kernel.inputs, False), (kernel.outputs, True))
        for key, operand in operands.items()
    }
    for key, operand in kernel.outputs.items():
        if operand and operand.wrap:
            parameters[key] = operand.wrap(cast(codegen.Piece, parameters[key]), operand, view, tile)
    parameters |= {**kernel.scalars, "rows": _sizes(view, tile, target)}
    constants = {**kernel.constants, "Real": real, **_skeleton(view, variant)}
    grid = (blocks or tile.blocks(view.sizes(vector_size)[0]) * tile.splits) * tile.cluster
    # With PDL, blocks crowd onto the SMs that are free first. That is harmless if they are short, but a few
    # that loop must be spread evenly.
    loops = blocks or (variant.kind == Pass.STATISTICS and tile.splits > 1 and kernel.reads_arguments)
    options = {"cluster": tile.cluster, "early_start": target.starts_early and not loops}
    file, entry = f"{kernel.folder}/{kernel.name}.cu", f"{kernel.name}_kernel"
    return codegen.launch(file, entry, grid, tile.threads, kernel.bind(parameters), constants, **options)


def _piece(
    problem: codegen.Problem,
    real: prims.DType | codegen.Type,
    operand: Operand,
    view: View,
    vector: Vector,
    is_output: bool,
) -> codegen.Piece:
    """An input's accessor, or an output's epilogue. Partial results and shared operands have no attributes."""
    if isinstance(name := operand.place, str) and name in problem.descs and not view.sharing(operand.desc):
        problem, runs = copy.copy(problem), codegen.Runs(view.last, vector.size, fixes_vectors=True)
        problem.descs = problem.descs | {str(each.place): each.desc for each in (operand, *operand.fused)}
        piece = problem.epilogue(name, runs) if is_output else problem.input(name, runs=runs)
        if vector.interleaved and min(operand.desc.dims[-2:]) > 1:
            argument = prims.Arg(name, vector.interleaved * operand.desc.dtype.itemsize)
            return piece._replace(value=_aligned(piece.value, argument))
        return piece
    piece = _accessor(operand, view, vector, is_output)
    if real == codegen.WIDE_INT:  # which has no dtype, so its descriptor says f64
        piece = piece._replace(type=piece.type.replace("<f64,", "<WideInt,"))
    return EpilogueWriter(real, piece).finish() if is_output else piece


def _accessor(operand: Operand, view: View, vector: Vector, is_output: bool) -> codegen.Piece:
    """A Tensor, in a `Shared` for each axis on which it is shorter than the view."""
    sharing, runs = view.sharing(operand.desc), codegen.Runs(view.last, vector.size, fixes_vectors=True)
    piece = codegen.tensor(operand.place, operand.desc, None if view.last in sharing else runs, is_output=is_output)
    for axis, count in sharing.items():
        prims.require(view.dims[axis] <= 2**30, "it divides in 32 bits, but an axis has {} indices", view.dims[axis])
        is_uniform = axis != view.last or vector.size == 1 or not (count % vector.size or vector.is_peeled or is_output)
        meets = "kOne" if is_uniform else "kTwo" if count >= vector.size - 1 else "kMany"
        value = prims.Struct((piece.value, ints(divisors(count))))
        headers = (*piece.headers, "reduce/shared_operand.cuh")
        piece = codegen.Piece(f"reduce::Shared<{piece.type}, {axis}, reduce::{meets}>", value, headers)
    return piece


def _aligned(value: Any, argument: prims.Arg) -> Any:
    """A parameter with `argument` wherever it has that argument's address."""
    if isinstance(value, prims.Struct):
        return prims.Struct([_aligned(member, argument) for member in value.members])
    return argument if isinstance(value, prims.Arg) and value.name == argument.name else value


def _skeleton(view: View, variant: Variant) -> dict[str, codegen.Constant]:
    alone = codegen.Piece("reduce::Alone", prims.Struct(()), ("common/reduce.cuh",))
    cluster = alone._replace(type=f"hopper::Cluster<{variant.max_cluster}>", headers=("arch/cluster_reduce.cuh",))
    return {
        "Cluster": cluster if variant.max_cluster > 1 else alone,
        "kRank": len(view.dims),
        "kReducedAxes": sum(role << axis for axis, role in enumerate(view.is_reduced)),
        "kPass": variant.kind,
        "kVectorSize": variant.vector.size,
        "kIsPeeled": variant.vector.is_peeled,
        "kInterleaved": variant.vector.interleaved,
        "kWidth": variant.width,
        "kGroup": variant.group,
        "kVectors": variant.vectors,
        "kThreads": variant.max_threads,
        "kBlocksPerSm": variant.blocks_per_sm,
    }


def _sizes(view: View, tile: RowTile, target: prims.Target) -> codegen.Parameter:
    """The struct `Rows`."""
    vector_size, is_peeled, _ = tile.vector
    rows, positions = view.sizes(vector_size)
    prims.require(rows <= 2**30 >= positions, "it counts in 32 bits, but has {} rows of {}", rows, positions)
    sizes = (*view.dims[:-1], view.dims[-1] // vector_size, tile.blocks(rows))
    peeling = (view.skew(vector_size), view.length % vector_size) if is_peeled else (0, 0)
    teams = *_teams(tile.width, tile.group, target.lanes), *divisors(tile.cluster)
    return ints([*divisors(*sizes), rows, positions, tile.splits, *peeling, tile.rows_per_block, *teams])


@symbolic.pure
def _teams(width: int, group: int, lanes: int) -> tuple[int, ...]:
    """The struct `reduce::Teams`. Each reader takes up to four warps' results, which is quicker than more shuffles."""
    readers = min(lanes // width, power_of_two(ceil_div(width * group, 4 * lanes)))
    return *divisors(width * group), width.bit_length() - 1, group, readers
