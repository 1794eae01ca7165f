"""One node of a graph as the steps of a fused expression, with the arithmetic that its own kernels have."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import prims
from prims.graph import Node, Value
from prims.kinds.algorithms import USE_DST
from prims.kinds.elementwise.expression import BACKWARD, REDUCE, Step
from prims.memory import dtypes
from prims.memory.rounding import limits


class Lowered:
    """Values are numbered as in a fused operation: the node's `inputs`, then the `steps`, which give `results`.

    The inputs broadcast to `dims`, and its reductions are over `axes`. Declines a node that steps cannot express.
    """

    def __init__(self, node: Node) -> None:
        op, attr = node.op, node.attr
        assert isinstance(op, prims.Operation)
        prims.require(not node.impl, "it has an impl= of its own")
        prims.require(not attr.dropout, "it has dropout")
        prims.require("dynamic_scales" not in attr.demands, "it computes its scales")
        prims.require("rounding" not in attr.demands, "it rounds stochastically")
        prims.require(not op.real_dtype().is_complex, "it has complex numbers")
        is_single = len(node.outputs) == 1 or op.kind == "layer_normalization"
        prims.require(is_single and op.result not in node.inputs, "it has a second output, or adds to its own")
        self.inputs: list[Value] = list(node.inputs.values())
        self.steps: list[Step] = []
        self._statistics: dict[str, int] = {}
        self.dims, self.axes = node.result.dims, tuple[int, ...]()
        self._numbers = {name: index for index, name in enumerate(node.inputs)}
        self._quantization = {name + form.SUFFIX for name, form in (*attr.scales.items(), *attr.zero_points.items())}
        self._math = dtypes.s64 if op.is_exact(attr) else op.real_dtype()

        for name in node.inputs:
            x = self._apply("sub", self._numbers[name], name + prims.ZeroPoint.SUFFIX)
            self._numbers[name] = (
                self._apply("mul", x, name + prims.Scale.SUFFIX) if op.scales_on_load(name, attr) else x
            )
        x = KINDS[op.kind](self, op)
        prims.require(0 not in self.dims, "it is empty")
        prims.require(
            op.kind != "reduction" or not (attr.post_ops or attr.scales or attr.zero_points), "it has attributes"
        )
        x = self._apply("mul", x, "src" + prims.Scale.SUFFIX) if op.has_late_scale(attr) else x
        for post_op in attr.post_ops:
            x = self._post_op(post_op, x)
        x = self._apply("div", x, op.result + prims.Scale.SUFFIX)
        x = self._apply("add", x, op.result + prims.ZeroPoint.SUFFIX)
        prims.require(self._math.is_float or len(self.steps) == 1, "its own intermediates are wider than s64")
        if self.steps[-1].is_reduction or x != len(self.inputs) + len(self.steps) - 1:
            self._add("copy", x)
        self.steps[-1] = self.steps[-1].replace(dtype=node.result.dtype)
        self.results: dict[Value, int] = {node.result: len(self.inputs) + len(self.steps) - 1}
        for name in [name for name in node.outputs if name != op.result]:
            self.results[node.outputs[name]] = self._add("copy", self._statistics[name])
            self.steps[-1] = self.steps[-1].replace(dtype=node.outputs[name].dtype)

    def _add(self, op: str, *operands: int, constants: Sequence[float] = ()) -> int:
        self.steps.append(Step(op, operands, self._math, self._math, constants))
        return len(self.inputs) + len(self.steps) - 1

    def _apply(self, alg: str, x: int, name: str) -> int:
        """With the scale or zero point `name`, if the node has that."""
        if name not in self._quantization:
            return x
        value = self.inputs[self._numbers[name]]
        prims.require(value.desc.size == 1 and len(value.dims) <= len(self.dims), "{} is not a single value", name)
        return self._add(alg, x, self._numbers[name])

    def _number(self, value: float) -> int:
        return self._add("constant", constants=[float(value)])

    def _function(self, alg: str, x: int, alpha: float = 0.0, beta: float = 0.0) -> int:
        if alg == "pow" and beta in (2, 3) and self._math.is_float:  # pow takes longer than memory does
            x = self._add("mul", self._function("square", x), x) if beta == 3 else self._function("square", x)
            return x if alpha == 1 else self._add("mul", x, self._number(alpha))
        return self._add(alg.removesuffix(USE_DST), x, constants=[alpha, beta])

    def _mean(self, x: int) -> int:
        return self._add("div", self._add("reduce_sum", x), self._add("count"))

    def _post_op(self, post_op: Any, x: int) -> int:
        if isinstance(post_op, prims.post_ops.Eltwise):
            return self._function(post_op.alg, x, post_op.alpha, post_op.beta)
        if isinstance(post_op, prims.post_ops.Sum):  # with a scale of 0, since it reads no output
            return x
        alg, names = getattr(post_op, "alg", "prelu"), (post_op.name, f"{post_op.name}_condition")
        return self._add(alg, x, *[self._numbers[name] for name in names[: 1 + (alg == "select")]])

    def _eltwise(self, op: prims.Eltwise) -> int:
        if op.is_forward:
            return self._function(op.alg, self._numbers["src"], op.alpha, op.beta)
        operands = self._numbers["diff_dst"], self._numbers[op.saved]
        return self._add(op.alg + BACKWARD, *operands, constants=[op.alpha, op.beta])

    def _binary(self, op: prims.Binary) -> int:
        return self._add(op.alg, *[self._numbers[name] for name in op.tensors() if name != "dst"])

    def _prelu(self, op: prims.Prelu) -> int:
        return self._add("prelu", self._numbers["src"], self._numbers["weights"])

    def _reorder(self, op: prims.Reorder) -> int:
        return self._add("cast", self._numbers["src"])

    def _sum(self, op: prims.Sum) -> int:
        terms = [self._numbers[name] for name in op.sources()]
        terms = [
            x if scale == 1 else self._add("mul", x, self._number(scale))
            for x, scale in zip(terms, op.scales, strict=True)
        ]
        total, *others = terms
        for term in others:
            total = self._add("add", total, term)
        return total if self.steps else self._add("copy", total)

    def _reduce_over(self, dims: tuple[int, ...], axes: tuple[int, ...]) -> None:
        prims.require(any(dims[axis] > 1 for axis in axes), "it reduces single elements")
        self.dims, self.axes = dims, axes

    def _reduction(self, op: prims.Reduction) -> int:
        prims.require(not op.alg.startswith("norm"), "a norm rescales its powers as it goes")
        self._reduce_over(op.src.dims, op.axis)
        if not op.src.dtype.is_float:
            terms = op.sum_length if op.alg in ("sum", "mean") else 1
            prims.require(op.alg != "mul" and terms << op.src.dtype.bits <= 2**53, "f64 would not hold its integers")
            self._math = dtypes.f64 if terms << op.src.dtype.bits > 2**24 or self._math.bits > 32 else dtypes.f32
        x = self._numbers["src"]
        return self._mean(x) if op.alg == "mean" else self._add(REDUCE + op.alg, x)

    def _softmax(self, op: prims.Softmax) -> int:
        self._reduce_over(op.src.dims, (op.axis,))
        if not op.is_forward:
            dy, y = self._numbers["diff_dst"], self._numbers["dst"]
            if op.log:
                return self._add("sub", dy, self._add("mul", self._function("exp", y), self._add("reduce_sum", dy)))
            return self._add("mul", y, self._add("sub", dy, self._add("reduce_sum", self._add("mul", dy, y))))
        x = self._numbers["src"]
        largest = self._add("reduce_max", x)
        if op.inf_as_zero:  # only a row that is all -inf has a sum below 1
            largest = self._add("max", largest, self._number(limits(self._math).lowest))
        shifted = self._add("sub", x, largest)
        total = self._add("reduce_sum", powers := self._function("fast_exp", shifted))
        total = self._add("max", total, self._number(1)) if op.inf_as_zero else total
        if op.log:
            return self._add("sub", shifted, self._function("log", total))
        return self._add("mul", powers, self._add("div", self._number(1), total))

    def _layer_normalization(self, op: prims.LayerNormalization) -> int:
        """The corrected two-pass algorithm, with a second sum of squares for rows on which the first overflows."""
        prims.require(op.is_forward and not op.global_stats, "it is given its statistics")
        self._reduce_over(op.src.dims, (op.src.ndim - 1,))
        x = self._numbers["src"]
        if not op.rms:
            share = self._add("div", self._number(1), self._add("count"))
            x = self._add("sub", x, estimate := self._add("reduce_sum", self._add("mul", x, share)))
        correction = None if op.rms else self._mean(x)

        def variance(square: Callable[[int], int]) -> int:
            mean = self._mean(square(x))
            return mean if correction is None else self._function("abs", self._add("sub", mean, square(correction)))

        plain = shrunk = variance(functools.partial(self._function, "square"))
        if limits(op.src.dtype).highest > 2**40:
            shrunk = variance(functools.partial(self._add, "shrunk_square"))
        if op.prop == "forward_training":
            self._statistics["variance"] = plain if plain == shrunk else self._add("variance", plain, shrunk)
            if correction is not None:
                self._statistics["mean"] = self._add("add", estimate, correction)
        x = x if correction is None else self._add("sub", x, correction)
        x = self._add("mul", x, self._add("rstd", plain, shrunk, constants=[op.eps]))
        x = self._add("mul", x, self._numbers["scale"]) if op.scale else x
        return self._add("add", x, self._numbers["shift"]) if op.shift else x


KINDS: dict[str, Callable[[Lowered, Any], int]] = {
    "binary": Lowered._binary,
    "eltwise": Lowered._eltwise,
    "layer_normalization": Lowered._layer_normalization,
    "prelu": Lowered._prelu,
    "reduction": Lowered._reduction,
    "reorder": Lowered._reorder,
    "softmax": Lowered._softmax,
    "sum": Lowered._sum,
}
