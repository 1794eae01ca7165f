"""Rotary position embeddings in one launch, alone or with the writes to a layer's cache."""

import math
from collections.abc import Iterator, Mapping

import prims
from prims import codegen
from prims.codegen import ABSENT, longs
from prims.kinds.indexing.rope_qkv import PARTS, RopeQkv

from ..common.catch_all import CatchAll
from ..common.hardware import VECTOR_BYTES
from ..common.integers import ceil_div, round_up, widest_dividing
from ..common.padding import zero_padding
from ..elementwise.planner import Vectorized
from .runs import indices_of
from .scatter import LastWriters

_BLOCK = 128
_MAX_RUN = 8
_LARGE = 2**20  # elements, from which a thread takes two heads: that halves the reads of the tables


class RopeCatchAll(CatchAll):
    name = "generic:rope"
    kind = "rope"

    def init(self, op: prims.Rope | RopeQkv, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        plan = _plan(op, codegen.Problem(op, attr), target, has_vectors=False, is_tuned=False)
        dense = [name for name in _parts(op) if not name.endswith("cache")]
        padding = [launch for name in dense for launch in zero_padding(name, plan.descs[name], target)]
        return plan._replace(steps=[*plan.steps, *padding])


class Rope(Vectorized):
    name = "generic:rope_vectorized"
    kind = "rope"

    def plan(self, op: prims.Rope | RopeQkv, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        prims.require(not any(desc.blocks for desc in problem.descs.values()), "a tensor has blocks")
        return _plan(op, problem, target, has_vectors, is_tuned=True)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        x, table, tokens = map(prims.MemoryDesc.parse, ("512x32x128:bf16", "4096x64:f32", "512:s32"))
        if self.kind == "rope":
            yield prims.Rope(x, table, table, positions=tokens), prims.Attr()
            yield prims.Rope(x, table, table, positions=tokens, interleaved=True, prop="backward_data"), prims.Attr()
        else:
            cache = prims.MemoryDesc((4096, *x.dims[1:]), x.dtype)
            op = RopeQkv(x, table, table, positions=tokens, queries=x, dst_queries=x, values=x, slots=tokens)
            yield op.replace(key_cache=cache, value_cache=cache), prims.Attr()


class RopeQkvCatchAll(RopeCatchAll):
    name = "generic:rope_qkv"
    kind = "rope_qkv"


class RopeQkvVectorized(Rope):
    name = "generic:rope_qkv_vectorized"
    kind = "rope_qkv"


def _parts(op: prims.Rope | RopeQkv) -> Mapping[str, str]:
    """The input of each output."""
    if isinstance(op, RopeQkv):
        return {output: name for output, name in PARTS.items() if getattr(op, output)}
    return {op.result: "src" if op.is_forward else "diff_dst"}


def _plan(
    op: prims.Rope | RopeQkv, problem: codegen.Problem, target: prims.Target, has_vectors: bool, is_tuned: bool
) -> prims.Plan:
    descs, parts = problem.descs, _parts(op)
    sources = [descs[name] for name in parts.values()]
    rank, size = sources[0].ndim, sources[0].dims[-1]
    pairs, run = op.pair_count(size), 1
    if has_vectors:
        widest = min(_MAX_RUN, VECTOR_BYTES // max(desc.dtype.itemsize for desc in sources))
        run = widest_dividing(widest, pairs, *[desc.dims[-1] for desc in sources])
    heads = 2 if is_tuned and sum(desc.size for desc in sources) >= _LARGE else 1

    table_rank = 2 if op.positions else rank - 1
    tables = {
        name.title(): problem.input(name, table_rank, codegen.Runs(table_rank - 1, run)) for name in ("cos", "sin")
    }
    tables["Positions"] = problem.input("positions", rank - 2) if op.positions else ABSENT
    slots, writers = ABSENT, LastWriters([], ABSENT, 0)
    if isinstance(op, RopeQkv) and op.slots and op.key_cache:
        slots = indices_of("slots", descs["slots"], 0, op.key_cache.dims[0], wraps=False)
        cached = [descs[name] for output, name in parts.items() if output.endswith("cache")]
        threads = math.gcd(*[_threads_per_token(desc, heads, run) for desc in cached])
        writers = LastWriters.of(slots, op.slots.size, threads, target) if is_tuned else LastWriters.by_scan()
    parameters: dict[str, codegen.Parameter] = {
        "tables": prims.Struct([*[piece.value for piece in tables.values()], longs([op.cos.dims[0]])]),
        "Slots": slots,
        "Writers": writers.piece,
        **{f"Part{index}": ABSENT for index in range(len(PARTS))},
    }

    blocks = 0
    for index, (output, name) in enumerate(parts.items()):
        *tokens, head_count, head_size = descs[name].dims
        dims = [*tokens, ceil_div(head_count, heads), ceil_div(head_size, 2 * run)]
        src, space = problem.input(name, runs=codegen.Runs(rank - 1, run)), codegen.space(descs[name], dims, dims)
        dst = problem.epilogue(output, codegen.Runs(descs[output].ndim - 1, run))
        threads = round_up(math.prod(dims), _BLOCK)
        text = (
            f"{{ static constexpr bool kIsCached = {str(output.endswith('cache')).lower()}; {src.type} src; "
            f"struct Dst {dst.type} dst; {space.type} space; i64 heads, size, pairs, threads; }}"
        )
        sizes = longs([head_count, head_size, 0 if name == "values" else pairs, threads])
        value = prims.Struct((src.value, dst.value, space.value, sizes))
        parameters[f"Part{index}"] = codegen.Piece(text, value, (*dst.headers, *space.headers))
        blocks += threads // _BLOCK

    constants: dict[str, codegen.Constant] = {**tables, "Real": op.real_dtype(), "kRank": rank, "kRun": run}
    constants |= {"kHeads": heads, "kIsInterleaved": op.interleaved, "kIsBackward": not op.is_forward}
    constants["kIsPerElement"] = op.cos.dims[-1] == size
    early = target.starts_early
    launch = codegen.launch("indexing/rope.cu", "rope", blocks, _BLOCK, parameters, constants, early_start=early)
    return prims.Plan([*writers.launches, launch] if blocks else [], descs, writers.scratchpad_bytes)


def _threads_per_token(desc: prims.MemoryDesc, heads: int, run: int) -> int:
    """Of those that are neighbours."""
    are_innermost = set(desc.axis_order[-2:]) == {desc.ndim - 2, desc.ndim - 1}
    return ceil_div(desc.dims[-2], heads) * ceil_div(desc.dims[-1], 2 * run) if are_innermost else 1
