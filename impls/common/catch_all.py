"""What the catch-alls share: a grid-stride loop with a thread for each output."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import prims
from prims import codegen
from prims.kinds.operation import Product

from .integers import ceil_div

BLOCK = 256
BLOCKS_PER_SM = 32  # enough to hide latency and even out the last wave; a larger problem loops


class CatchAll(prims.Impl):
    """The last GPU entry of a list: any layout, stride, size, type and attribute, with no scratchpad."""

    attrs: ClassVar[Sequence[str]] = ("post_ops", "scales", "zero_points", "deterministic", "dropout", "rounding")
    catch_all = True


class Traversal(NamedTuple):
    """One way for a kernel built on `transform` to visit the result. Its accessors must come from `problem`."""

    problem: codegen.Problem
    outputs: codegen.Piece
    grid: int
    block: int
    shared_bytes: int = 0
    early_start: bool = False

    def launch(
        self,
        file: str,
        entry: str,
        parameters: Mapping[str, codegen.Parameter],
        algorithm: str | None = None,
        **constants: codegen.Constant,
    ) -> prims.Launch:
        """Adds the last two parameters: the problem's epilogue, unless there is another, and the traversal."""
        parameters = (
            dict(parameters) if "Epilogue" in parameters else {**parameters, "Epilogue": self.problem.epilogue()}
        )
        launch = codegen.launch(file, entry, self.grid, self.block, {**parameters, "Outputs": self.outputs}, constants)
        defines = {"ALGORITHM": algorithm} if algorithm else {}
        return launch._replace(shared_bytes=self.shared_bytes, defines=defines, early_start=self.early_start)


def per_output(problem: codegen.Problem, target: prims.Target) -> Traversal:
    """The traversal that takes any problem: a thread for each element."""
    result = problem.descs[problem.op.result]
    space = codegen.space(result)
    outputs = codegen.Piece(f"PerOutput<{space.type}>", space.value, ("common/transform.cuh",))
    return Traversal(problem, outputs, grid_size(math.prod(result.padded_dims), target), BLOCK)


def grid_size(threads: int, target: prims.Target, block: int = BLOCK) -> int:
    """Blocks for a kernel that has work for this many threads, and loops if it gets fewer."""
    return min(ceil_div(threads, block), BLOCKS_PER_SM * target.sm_count)


def launch_per_output(
    file: str,
    entry: str,
    output: prims.MemoryDesc,
    target: prims.Target,
    parameters: Mapping[str, codegen.Parameter],
    **constants: codegen.Constant,
) -> prims.Launch:
    """A launch for a kernel built on `for_each_output`."""
    return codegen.launch(file, entry, grid_size(math.prod(output.padded_dims), target), BLOCK, parameters, constants)


def sum_type(problem: codegen.Problem) -> codegen.Constant:
    """The accumulator of a GEMM or a convolution: exact for integers, unless a scale varies along K."""
    assert isinstance(problem.op, Product)
    real = problem.op.real_dtype()
    if real.is_complex or any(problem.descs[n].dtype.is_float or problem.scales_on_load(n) for n in problem.op.factors):
        return real
    return codegen.Type("i64")
