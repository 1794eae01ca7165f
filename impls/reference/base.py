"""What every NumPy reference shares: loading arguments, the epilogue, and storing results.

A reference states its kind's own arithmetic, in float64, and nothing else:

    class Square(Reference):
        name, kind = "reference:square", "square"

        def compute(self, op, args):
            return {"dst": args.load("src") ** 2}
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy
from numpy.typing import NDArray

import prims
from prims.kinds import dropout, quantizing
from prims.kinds.attr import Quantization
from prims.kinds.operation import Product
from prims.memory.rounding import as_float, convert

from .pointwise import binary, constant, eltwise_forward


class Arguments:
    """The arrays of one execution, in logical order."""

    def __init__(self, attr: prims.Attr, memories: Mapping[str, prims.Memory], is_exact: bool = False) -> None:
        self.attr, self._memories, self.is_exact = attr, memories, is_exact

    @functools.cached_property
    def is_complex(self) -> bool:
        return any(memory.desc.dtype.is_complex for memory in self._memories.values())

    def stored(self, name: str, dtype: prims.DType | None = None) -> NDArray:
        """The values as memory holds them, or those bits taken as another `dtype`. It may be a view: do not write."""
        memory = self._memories[name]
        return (memory.reinterpret(memory.desc.with_dtype(dtype)) if dtype else memory).to_numpy()

    def load(self, name: str) -> NDArray:
        """(stored value - zero point) * scale: float64, complex128, or Python integers where `Operation.is_exact`."""
        values = self.stored(name)
        values = values.astype(object if self.is_exact else complex if self.is_complex else numpy.float64)
        if name in self.attr.zero_points:
            values -= self.spread(name, self.attr.zero_points[name])
        if name in self.attr.scales:
            values *= self.spread(name, self.attr.scales[name])
        return values

    def widened(self, values: NDArray) -> NDArray:
        """`values` in the type that `load` gives."""
        if self.is_complex:
            return numpy.asarray(values, complex)
        return numpy.asarray(values, object) if self.is_exact else as_float(values)

    def load_bits(self, name: str) -> NDArray:
        """`load` for a kind that only moves data: with no scale or zero point, the values keep their type."""
        return self.load(name) if name in self.attr.scales or name in self.attr.zero_points else self.stored(name)

    def kept(self, dims: tuple[int, ...]) -> NDArray[numpy.bool_]:
        """The mask of dropout, for a tensor of these dims."""
        indices = numpy.arange(math.prod(dims)).reshape(dims)
        return dropout.keeps(indices, *[self.stored(name).item() for name in dropout.SCALARS])

    def dropped_out(self, values: NDArray) -> NDArray[numpy.float64]:
        gain = dropout.gain(self.stored(dropout.PROBABILITY).item())
        return numpy.where(self.kept(values.shape), values * gain, 0.0)

    def spread(self, name: str, form: Quantization, values: NDArray | None = None) -> NDArray:
        """The scales or zero points of `name`, or `values` in their place, shaped to broadcast against it."""
        desc = self._memories[name].desc
        values = self.load(name + form.SUFFIX) if values is None else values
        values = values.reshape(form.values_by_axis(name, desc).dims)
        for axis, size in form.groups_by_axis(name, desc).items():
            values = values.repeat(size, axis)
        return values


class Reference(prims.Impl):
    """The CPU entry of a list: any layout, stride, size, type and attribute."""

    engines = ("cpu",)
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dropout", "dynamic_scales", "rounding")
    catch_all = True

    def compute(self, op: Any, args: Arguments) -> Mapping[str, NDArray]:
        """Each output before its epilogue. One that has the output's type and needs no epilogue keeps every bit."""
        raise NotImplementedError(f"{type(self).__name__} must define compute")

    def init(self, op: prims.Operation, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        return prims.Plan([prims.Call(functools.partial(self._run, op, attr))], prims.resolve_layouts(op, attr))

    def _run(self, op: prims.Operation, attr: prims.Attr, memories: dict[str, prims.Memory], stream: int) -> None:
        try:
            self._write_outputs(op, attr, memories)
        except MemoryError as error:
            message = f"out of memory on the CPU, where {self.name} keeps temporaries in float64: split the problem"
            raise prims.EngineError(f"{message}. {error}".rstrip()) from error

    def _write_outputs(self, op: prims.Operation, attr: prims.Attr, memories: dict[str, prims.Memory]) -> None:
        finished: dict[str, NDArray] = {}
        early = attr.replace(scales={n: s for n, s in attr.scales.items() if n != "src" or not op.has_late_scale(attr)})
        with numpy.errstate(all="ignore"):  # NaN and infinity are values like any other
            for name, values in self.compute(op, Arguments(early, memories, op.is_exact(attr))).items():
                desc, args = memories[name].desc, Arguments(attr, memories, op.has_exact_epilogue(attr, name))
                finished |= _quantized(op, args, name, desc, _epilogue(op, args, name, values))
        if dropout.MASK in memories:
            finished[dropout.MASK] = args.kept(memories[dropout.MASK].desc.dims).astype(numpy.uint8)
        if len(finished) > 1:  # one may be a view of the input that another replaces
            finished = {name: values.copy() for name, values in finished.items()}
        for name, values in finished.items():  # only now, since an output may be an input too
            memories[name].assign(values)


def load_factors(op: Product, args: Arguments) -> tuple[NDArray, NDArray]:
    """Both factors of a sum of products: in float64, or as Python integers where that could round an integer sum."""
    first, second = (args.load(name).conj() if op.conjugates(name) else args.load(name) for name in op.factors)
    if args.is_complex or any(op.tensors()[name].dtype.is_float or name in args.attr.scales for name in op.factors):
        return first, second
    if abs(first).max(initial=0) * abs(second).max(initial=0) * op.sum_length < 2**53:
        return first, second
    return first.astype(numpy.int64).astype(object), second.astype(numpy.int64).astype(object)


def _epilogue(op: prims.Operation, args: Arguments, name: str, x: NDArray) -> NDArray:
    """Bias, alpha and beta, dropout and post-ops, which only the result takes."""
    attr, (alpha, beta) = args.attr, op.blend
    if isinstance(op, Product) and name == op.result and "bias" in op.tensors():
        x = args.widened(x) + args.load("bias").reshape(op.bias_view(op.tensors()["bias"]).dims)
    if name == op.result and op.has_late_scale(attr):
        x = args.widened(x) * args.spread("src", attr.scales["src"])
    if alpha != 1:
        x = args.widened(x) * alpha
    if beta != 0:
        x = args.widened(x) + beta * args.widened(args.stored(name))
    if dropout.is_in_epilogue(op, attr, name):
        x = args.dropped_out(numpy.broadcast_to(args.widened(x), op.tensors()[name].dims))
    for post_op in attr.post_ops if name == op.result else ():
        x = _post_op(post_op, args, name, args.widened(x))
    return x


def _quantized(
    op: prims.Operation, args: Arguments, name: str, desc: prims.MemoryDesc, x: NDArray
) -> dict[str, NDArray]:
    """An output after its scale, zero point and rounding; and a scale that is dynamic."""
    attr, outputs = args.attr, {}
    if (form := attr.scales.get(name)) and form.dynamic:
        x = numpy.broadcast_to(args.widened(x), desc.dims)
        amax = quantizing.group_maxima(abs(x), form.groups_by_axis(name, desc))
        scales = quantizing.dynamic_scales(amax, form, desc.dtype)
        outputs[name + form.SUFFIX], x = convert(scales, form.dtype), x / args.spread(name, form, scales)
    elif form:
        x = args.widened(x) / args.spread(name, form)
    if name in attr.zero_points:
        x = args.widened(x) + args.spread(name, attr.zero_points[name])
    if attr.rounding == "stochastic" and name == op.result:
        indices = numpy.arange(desc.size).reshape(desc.dims)
        x = quantizing.round_stochastically(x, desc.dtype, indices, args.stored(quantizing.SEED).item())
    return {name: numpy.broadcast_to(convert(x, desc.dtype), desc.dims), **outputs}


def _post_op(post_op: prims.post_ops.PostOp, args: Arguments, output: str, x: NDArray) -> NDArray:
    if isinstance(post_op, prims.post_ops.Eltwise):
        return eltwise_forward(post_op.alg, x, post_op.alpha, post_op.beta)
    if isinstance(post_op, prims.post_ops.Sum):
        if post_op.scale == 0:
            return x
        return x + constant(post_op.scale, x) * (args.widened(args.stored(output, post_op.dtype)) - post_op.zero_point)
    operand = args.load(str(post_op.name))
    if isinstance(post_op, prims.post_ops.Prelu):
        return numpy.where(x > 0, x, binary("mul", x, operand))
    if post_op.alg == "select":
        return numpy.where(args.load(f"{post_op.name}_condition") != 0, x, operand)
    return binary(post_op.alg, x, operand)
