"""A mixture of experts for decoding: two launches that stream the chosen experts' weights, with no sort between."""

from collections.abc import Iterator

import prims
from prims import codegen
from prims.memory import dtypes

from ..common.hardware import VECTOR_BYTES
from ..common.instanced import Instanced
from ..common.integers import divisors, ints
from ..compose.views import Outer
from .gated_mlp_catch_all import activation
from .gated_mlp_nested import as_matrix
from .moe_routing import example

_TYPES = (dtypes.f32, dtypes.f16, dtypes.bf16)
_THREADS = (128, 256)
_SUMS = 4  # kSums
_MAX_GRID_Y = 2**16 - 1


class Moe(Instanced):
    name = "generic:moe_gemv"
    kind = "moe"
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def instances(self, op: prims.Moe, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        outer, problem, (tokens, channels, hidden) = Outer(op, attr), codegen.Problem(op, attr), op.sizes
        slots, dst, dtype = tokens * op.top_k, outer.descs["dst"], op.src.dtype
        prims.require(tokens == 1 or 2 * slots <= op.experts, "{} tokens would read many experts twice", tokens)
        is_alike = dtype in _TYPES and all(outer.descs[name].dtype == dtype for name in op.factors)
        prims.require(is_alike and op.real_dtype() == dtypes.f32, "the factors need one type: f32, f16 or bf16")
        prims.require(dst.padded_dims == dst.dims, "dst has padding: {}", dst)
        prims.require(max(channels, hidden, op.top_k) <= _MAX_GRID_Y, "an expert is too large for a grid")
        along_k = codegen.Runs(1, VECTOR_BYTES // dtype.itemsize)

        def matrix(name: str) -> prims.MemoryDesc:
            return as_matrix(outer, name).of(outer.descs[name])

        def factor(name: str) -> codegen.Piece:
            desc = matrix(name) if name == "src" else outer.descs[name]
            prims.require(name not in attr.scales and name not in attr.zero_points, "{} is quantized", name)
            prims.require(codegen.holds_vectors(desc, along_k), "{} is {}, needs vectors along K", name, desc)
            return codegen.tensor(name, desc, along_k)

        gated = prims.MemoryDesc((slots, hidden), dtype)
        pieces = {
            **dict(zip(("Src", "Gate", "Up", "Down"), map(factor, op.factors), strict=True)),
            "Ids": codegen.tensor("expert_ids", matrix("expert_ids")),
            "Shares": codegen.tensor("expert_weights", matrix("expert_weights")),
            "Gated": codegen.tensor(prims.Scratch(), gated, along_k, is_output=True),
            "Activation": activation(op, dtypes.f32),
            "Epilogue": problem.epilogue(),
        }
        sizes = ints([channels, hidden, op.experts, *divisors(op.top_k, hidden // along_k.length), *dst.dims[:-1]])
        kernels = (
            ("gate_and_up", (slots, 2 * hidden // _SUMS), ("Src", "Ids", "Gate", "Up", "Gated", "Activation")),
            ("down", (tokens, channels // _SUMS), ("Gated", "Ids", "Shares", "Down", "Epilogue")),
        )
        for threads in sorted(_THREADS, reverse=bool(channels >= max(_THREADS) * along_k.length)):
            constants: dict[str, codegen.Constant] = {"kThreads": threads, "kDepth": along_k.length, "kRank": dst.ndim}
            source, early = codegen.source("linear/moe_gemv.cu", constants | pieces), target.starts_early
            steps = [
                prims.Launch(
                    source, entry, grid, threads, [*[pieces[n].value for n in names], sizes], early_start=early
                )
                for entry, grid, names in kernels
            ]
            yield prims.Plan(steps, outer.descs, gated.nbytes, f"threads{threads}")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        yield example(2, "bf16")
