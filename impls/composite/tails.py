"""What follows a product, as the epilogue of the Hopper GEMM's packed store, and the kernels that finish its sums."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import prims
from prims import codegen
from prims.kinds.composite import Composite
from prims.kinds.elementwise.expression import BACKWARD
from prims.memory import dtypes

from ..common.integers import ceil_div, ints, round_up
from ..fused import expression
from ..gemm.sm90.cost import GemmShape
from ..gemm.sm90.launches import GemmProblem
from ..gemm.sm90.store import INSTRUCTIONS, Auxiliary, Output, aux_load
from ..reduce.launch import Kernel, Operand
from ..reduce.normalization import RowNormalization
from ..reduce.planner import Planner
from ..reduce.tiles import Footprint
from .stages import as_fused, relocated, summed

_MAX_SLOTS = 3
_MAX_WORK = 48  # instructions for each value, beyond which the unrolled epilogue outgrows the instruction cache
_ARITHMETIC = ("add", "sub", "mul", "max", "min", "select", "prelu", "cast", "copy", "constant", "gt", "ge", "lt", "le")
_GRADIENT_WORK = 1.4  # times that of the function
_SUM_WORK, _MOMENTS_WORK = 3, 6
_ALIGNMENT = 256

_EPILOGUE = """{{
    struct Head {head} head;
    struct Tail {tail} tail;
    {summary} summary;
    static constexpr decltype(head.output) output = {{}};

    template <class At>
    PRIMS_INLINE void prefetch(const At& at) const {{ head.prefetch(at), tail.prefetch(hopper::Prefetcher<At>{{at}}); }}

    template <class T, int N, class At>
    PRIMS_INLINE auto apply(const Array<T, N>& values, const At& at, int count) const {{
        return hopper::evaluate<{arguments}>(tail, head.apply(values, at, count), at);
    }}
}}"""
_NO_STEPS = codegen.Piece(
    "{ template <class Loop> PRIMS_INLINE void prefetch(const Loop&) const {}\n"
    "  template <class Loop> PRIMS_INLINE void operator()(const Loop&) const {} }",
    prims.Struct(()),
)


def tail_of(op: Composite, gemm: GemmProblem, target: prims.Target) -> "Tail":
    if len(op.stages) > 2:
        return _GradientSums(op, gemm, target)
    return (_Statistics if op.stages[1].op.kind == "batch_normalization" else _Expression)(op, gemm, target)


class Tail:
    """The second stage of a composite, on one GEMM for the first. That stage's tensors keep its own names."""

    saved_bytes: int  # that it would move as a kernel of its own

    def __init__(self, op: Composite, gemm: GemmProblem, target: prims.Target) -> None:
        self._stage, self._names, self._gemm, self._target = op.stages[1], op.names[1], gemm, target
        self._op, self._product = op, gemm.output.desc
        self._stores_product = not set(self._stage.links.values()) & set(op.hidden)
        self._loads = list(gemm.output.aux.loads) if gemm.output.aux else []
        self._stores: list[prims.Arg] = []  # but for the product
        self._work, self._has_summary = 0, False
        is_simple = len(gemm.shape.k_tiles) == 1 and not gemm.output.is_transposed
        is_one_matrix = gemm.shape.batch * gemm.shape.columns == self._product.dims[gemm.output.vector_axis]
        self._has_columns = is_simple and is_one_matrix  # its columns are the innermost axis, and its rows the others

    def shape(self) -> GemmShape:
        shape, own = self._gemm.shape, len(self._gemm.output.aux.loads) if self._gemm.output.aux else 0
        more = len(self._loads) - own + len(self._stores) + self._stores_product - 1
        return shape._replace(row_bytes=shape.row_bytes + more * self._product.nbytes // shape.rows)

    def output(self, summary: codegen.Piece = codegen.ABSENT) -> Output:
        old = self._gemm.output
        first, *others = places = [*self._stores, *[old.place] * self._stores_product]

        def epilogue(runs: codegen.Runs | None) -> codegen.Piece:
            head, tail = (old.aux or old).epilogue(runs), self._expression(runs)
            arguments = f"{self._product.dtype}, {len(places)}, {str(self._stores_product).lower()}"
            text = _EPILOGUE.format(head=head.type, tail=tail.type, summary=summary.type, arguments=arguments)
            headers = (*head.headers, *tail.headers, *summary.headers, "composite/sm90_expression.cuh")
            return codegen.Piece(text, prims.Struct((head.value, tail.value, summary.value)), headers)

        aux = Auxiliary(tuple(self._loads), epilogue, tuple(others), self._has_summary)  # type: ignore[arg-type]
        return old._replace(place=first, aux=aux, work=old.work + self._work)

    def summarized(self, set_rows: int, scratch: int) -> tuple[Output, list[prims.Launch], int]:
        """The output for a tile whose panels have so many rows, the launches that follow it, and the scratchpad."""
        raise NotImplementedError

    def _expression(self, runs: codegen.Runs | None) -> codegen.Piece:
        return _NO_STEPS

    def _summary(self, name: str, members: Sequence[Any]) -> codegen.Piece:
        value = prims.Struct([*members, ints([self._product.dims[self._gemm.output.vector_axis]])])
        return codegen.Piece(f"hopper::{name}", value, ("composite/sm90_summary.cuh",))

    def _second_pass(
        self, index: int, keys: Sequence[str], set_rows: int, scratch: int
    ) -> tuple[dict[str, Any], list[prims.Launch], int]:
        """For that stage's batch norm: the places of these partial results, its other launches, and the scratchpad."""
        stage, sets, operands = self._op.stages[index], ceil_div(self._gemm.shape.rows, set_rows), {}
        norm = cast(prims.BatchNormalization, stage.op)
        for key in keys:
            dims = (sets, 1, 1 if key == "Weights" else norm.channels, *[1] * (norm.src.ndim - 2))
            operands[key] = Operand(prims.Scratch(scratch), desc := prims.MemoryDesc(dims, "f32"))
            scratch += round_up(desc.nbytes, _ALIGNMENT)
        planner = _FromSets(codegen.Problem(norm, stage.attr), self._target, operands, scratch)
        RowNormalization().add_passes(norm, planner)
        plan, places = planner.plan(), {key: operand.place for key, operand in operands.items()}
        return places, [relocated(each, self._op.names[index]) for each in plan.launches()], plan.scratchpad_bytes

    def _require_channels(self, norm: prims.BatchNormalization) -> None:
        channels = norm.against_src("scale", prims.MemoryDesc((norm.channels,), "f32"))
        prims.require(self._has_columns and self._is_per_column(channels, norm.src), "the channels are not the columns")

    def _is_per_column(self, desc: prims.MemoryDesc, link: prims.MemoryDesc) -> bool:
        """Whether a tensor that broadcasts against the product, as `link` sees that, has a value for each column."""
        columns, desc = self._product.dims[self._gemm.output.vector_axis], desc.expand_rank(link.ndim)
        long = [axis for axis, size in enumerate(desc.dims) if size > 1]
        is_inner = len(long) == 1 and link.strides[long[0]] == self._product.strides[self._gemm.output.vector_axis] == 1
        return is_inner and desc.size == columns and desc.is_plain


class _Statistics(Tail):
    """The product's epilogue takes the place of the normalization's statistics pass."""

    def __init__(self, op: Composite, gemm: GemmProblem, target: prims.Target) -> None:
        super().__init__(op, gemm, target)
        norm = self._stage.op
        assert isinstance(norm, prims.BatchNormalization)
        prims.require(norm.is_forward and not norm.global_stats, "the normalization finds no statistics")
        is_source = self._stage.links.keys() == {"src"} and self._stores_product and not self._stage.attr.scales
        prims.require(is_source and norm.real_dtype() == dtypes.f32, "the product is not just its src, and kept")
        self._require_channels(norm)
        self._work, self._has_summary, self.saved_bytes = _MOMENTS_WORK, True, self._product.nbytes

    def summarized(self, set_rows: int, scratch: int) -> tuple[Output, list[prims.Launch], int]:
        may_overflow, keys = self._product.dtype == dtypes.bf16, ("Src", "PartialM2s", "PartialShrunkM2s", "Weights")
        used = [key for key in keys if may_overflow or key != "PartialShrunkM2s"]
        places, launches, scratch = self._second_pass(1, used, set_rows, scratch)
        members = [places.get(key, places["Src"]) for key in keys]
        return self.output(self._summary(f"Summary<0, true, {str(may_overflow).lower()}>", members)), launches, scratch


class _FromSets(Planner):
    """Plans a two-pass normalization whose first kernel has already run, and left these partial results."""

    def __init__(self, problem: codegen.Problem, target: prims.Target, sets: Mapping[str, Operand], used: int) -> None:
        super().__init__(problem, target, "", clusters=False)
        self._sets, self._scratch_bytes = sets, used

    def single_pass(self, kernel: Kernel, footprint: Footprint = Footprint.PLAIN) -> bool:
        return False

    def statistics(self, kernel: Kernel, feeds: Mapping[str, str], may_finish: bool = True) -> dict[str, Operand]:
        return super().statistics(kernel.over(self._sets) if kernel.reads_arguments else kernel, feeds, may_finish)


class _Expression(Tail):
    def __init__(self, op: Composite, gemm: GemmProblem, target: prims.Target) -> None:
        super().__init__(op, gemm, target)
        fused, roles = as_fused(self._stage)
        self._fused, names = fused, {name: self._names[role] for name, role in roles.items()}
        linked = [index for index in range(len(fused.srcs)) if roles[f"src{index}"] in self._stage.links]
        link = fused.srcs[linked[0]].expand_rank(len(fused.dims))
        prims.require(
            link.dims == fused.dims and fused.real_dtype() == dtypes.f32, "it broadcasts it, or is not in f32"
        )

        self._pieces: dict[int, codegen.Piece] = {}
        self._vectors: dict[int, tuple[str, prims.MemoryDesc]] = {}
        for value, desc in enumerate(fused.srcs):
            if desc.expand_rank(link.ndim) == link and value in linked:
                self._pieces[value] = codegen.Piece("hopper::Product", prims.Struct(()))
            elif desc.expand_rank(link.ndim) == link:
                self._pieces[value] = aux_load(len(self._loads))
                self._loads.append(prims.Arg(names[f"src{value}"]))
            else:
                is_cheap = desc.size == 1 or (self._is_per_column(desc, link) and not gemm.output.is_transposed)
                prims.require(is_cheap and value not in linked, "{} is no vector, nor stored as the product is", desc)
                dims = [desc.size if axis == gemm.output.vector_axis else 1 for axis in range(self._product.ndim)]
                self._vectors[value] = names[f"src{value}"], desc.reshape(dims)

        self._results: list[int] = []
        self._total: tuple[int, str, prims.MemoryDesc] | None = None  # the summed value, and the result
        for index, (value, desc) in enumerate(zip(fused.results, fused.dsts, strict=True)):
            if fused.varies(desc):
                prims.require(desc == link, "a result is {}, and the product {}", desc, link)
                self._results.append(value)
                self._stores.append(prims.Arg(names[f"dst{index}"]))
            else:
                is_alone = self._total is None and self._has_columns and self._is_per_column(desc, link)
                prims.require(is_alone, "it has other totals than one for each column")
                self._total, self._has_summary = (summed(fused, value), names[f"dst{index}"], desc), True
        stored = [*self._results, *linked[: self._stores_product]]
        prims.require(stored and (not self._total or self._total[0] in stored), "what it sums is not stored")
        prims.require(max(len(stored), len(self._loads)) <= _MAX_SLOTS, "it has over {} whole tensors", _MAX_SLOTS)
        self._slot = stored.index(self._total[0]) if self._total else 0

        steps = [fused.numbered[value].op for value in fused.needed(self._results, range(len(fused.srcs)))]
        self._work = sum(map(_instructions, steps)) + _SUM_WORK * self._has_summary
        prims.require(self._work + gemm.output.work <= _MAX_WORK, "it takes {} instructions for each value", self._work)
        self.saved_bytes = sum(desc.nbytes for desc in fused.tensors().values())

    def summarized(self, set_rows: int, scratch: int) -> tuple[Output, list[prims.Launch], int]:
        if self._total is None:
            return self.output(), [], scratch
        _, name, desc = self._total
        sums = prims.MemoryDesc((ceil_div(self._gemm.shape.rows, set_rows), desc.size), "f32")
        summary = self._summary(f"Summary<{self._slot}, false, false>", [prims.Scratch(scratch)] * 4)
        pd = prims.PrimitiveDesc(prims.Reduction(sums, "sum", 0, dst=desc.reshape(1, -1), keepdims=True), self._target)
        used = scratch + round_up(sums.nbytes, _ALIGNMENT)
        finish = prims.Nested(pd, {"src": prims.Scratch(scratch), "dst": prims.Arg(name)})
        return self.output(summary), [finish], used  # type: ignore[list-item]

    def _expression(self, runs: codegen.Runs | None) -> codegen.Piece:
        if not self._results:
            return _NO_STEPS
        loads = self._pieces | {value: codegen.tensor(*each, runs) for value, each in self._vectors.items()}
        slots = [codegen.Piece(f"hopper::Slot<{slot}>", prims.Struct(())) for slot in range(len(self._results))]
        return expression.elementwise(self._fused, loads, [*zip(self._results, slots, strict=True)])


class _GradientSums(_Expression):
    """An activation's gradient, with the two sums that a third stage, a batch norm's gradient, takes of it."""

    def __init__(self, op: Composite, gemm: GemmProblem, target: prims.Target) -> None:
        super().__init__(op, gemm, target)
        last, names, self._norm = op.stages[2], op.names[2], cast(prims.BatchNormalization, op.stages[2].op)
        is_gradient = isinstance(last.op, prims.BatchNormalization) and not (last.op.is_forward or last.op.global_stats)
        prims.require(
            is_gradient and not last.attr.demands, "its third stage is no gradient of a batch norm in training"
        )
        descs, stored = self._norm.tensors(), [place.name for place in self._stores]
        is_linked = last.links == {"diff_dst": stored[0]} if len(stored) == 1 else False
        is_sole = is_linked and stored[0] not in op.hidden and not (self._stores_product or self._total)
        prims.require(
            is_sole and "workspace" not in descs, "diff_dst is not the one result of the expression, and kept"
        )
        vector = prims.MemoryDesc((self._norm.channels,), "f32")
        is_alike = descs["src"] == descs["diff_dst"] and descs["mean"] == descs["variance"] == vector
        prims.require(
            is_alike and self._norm.real_dtype() == dtypes.f32, "src or a statistic has another layout or type"
        )
        prims.require(0 < len(self._loads) < _MAX_SLOTS, "src finds no slot that the result leaves alone")
        self._require_channels(self._norm)
        self._loads.append(prims.Arg(names["src"]))
        self._work, self._has_summary, self.saved_bytes = self._work + _MOMENTS_WORK, True, 2 * self._product.nbytes

    def summarized(self, set_rows: int, scratch: int) -> tuple[Output, list[prims.Launch], int]:
        places, launches, scratch = self._second_pass(2, ("DiffDst", "Src"), set_rows, scratch)
        statistics = [prims.Arg(self._op.names[2][name]) for name in ("mean", "variance")]
        members = [*places.values(), *statistics, self._norm.constant(self._norm.eps)]
        return self.output(self._summary(f"GradientSummary<{len(self._loads) - 1}>", members)), launches, scratch


def _instructions(step: str) -> int:
    function = step.removesuffix(BACKWARD).removesuffix("_use_dst_for_bwd")
    prims.require(step in _ARITHMETIC or function in INSTRUCTIONS, "{} is too long to unroll", step)
    return 1 + int(INSTRUCTIONS.get(function, 0) * (_GRADIENT_WORK if step.endswith(BACKWARD) else 1))
