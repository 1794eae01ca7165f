"""`Problem`: an operation and its attributes, from which the accessors and the epilogue follow."""

import copy
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Self

from prims.codegen import accessor, quantizing
from prims.codegen import dropout as dropout_types
from prims.codegen.accessor import ABSENT, Runs
from prims.codegen.epilogue import EpilogueWriter
from prims.codegen.pieces import WIDE_INT, Piece, Type, type_name
from prims.dispatch.plan import Arg, Scratch, Struct
from prims.kinds import dropout, post_ops
from prims.kinds.algorithms import COARSE, USE_DST
from prims.kinds.attr import Attr, Quantization
from prims.kinds.conv.convolution import Filtering
from prims.kinds.operation import Operation, Product
from prims.kinds.signature import resolve_layouts
from prims.memory import DType, MemoryDesc, dtypes


class Problem:
    """Every attribute lands in exactly one place: in `input(name)`, as that argument is loaded, or in `epilogue()`.

    `descs` has a concrete layout for every argument, and goes into the `Plan`. `preferred` overrides the kind's
    default for those given as `any`.
    """

    _offsets: tuple[Callable[[Runs | None], Piece], DType] | None = None
    _replaced: Mapping[Hashable, Piece] = MappingProxyType({})  # by argument

    def __init__(self, op: Operation, attr: Attr, preferred: Mapping[str, MemoryDesc] | None = None) -> None:
        self.op, self.attr = op, attr
        self.descs = resolve_layouts(op, attr, preferred)

    def with_offsets(self, name: str, offsets: Callable[[Runs | None], Piece], dtype: DType = dtypes.f64) -> Self:
        """Without the zero point of the operand `name`: the epilogue subtracts `offsets`, its compensation, first.

        It does so in `dtype`, which must hold the difference: f64, or s32 or s64, which may wrap on the way.
        """
        other, forms = copy.copy(self), self.attr.zero_points
        other.attr = self.attr.replace(zero_points={key: form for key, form in forms.items() if key != name})
        other._offsets = offsets, dtype
        return other

    def with_accessor(self, name: str, accessor: Piece) -> Self:
        """A copy with `accessor` wherever the argument `name` is read: for a kernel that fetches that one itself."""
        other = copy.copy(self)
        other._replaced = {**self._replaced, name: accessor}
        return other

    def tensor(
        self,
        place: str | Arg | Scratch,
        desc: MemoryDesc,
        runs: Runs | None = None,
        groups: Mapping[int, int] | None = None,
        is_output: bool = False,
    ) -> Piece:
        """Makes every accessor. A subclass that indexes in another way overrides this and `logical_indices`."""
        if self._replaced and place in self._replaced and not is_output:
            return self._replaced[place]
        return accessor.tensor(place, desc, runs, groups, is_output)

    def logical_indices(self, runs: Runs | None) -> Piece:
        return dropout_types.row_major(self.descs[self.op.result].dims, runs)

    def value_type(self) -> DType | Type:
        """The type of the operation's own arithmetic: `op.real_dtype()`, or WideInt where `op.is_exact`."""
        return WIDE_INT if self.op.is_exact(self.attr) else self.op.real_dtype()

    def scales_on_load(self, name: str) -> bool:
        """Whether `input(name)` applies a scale."""
        return self.op.scales_on_load(name, self.attr)

    def input(self, name: str, rank: int | None = None, runs: Runs | None = None) -> Piece:
        """The accessor of an input, which applies its zero point, and its scale unless the epilogue does.

        `rank` adds leading axes, so that it broadcasts against an index of that rank.
        """
        values, scale, zero_point = parts = self.input_parts(name, rank, runs)
        if self.op.conjugates(name):
            return values._replace(type=f"Conjugated<{values.type}>")
        if scale is ABSENT and zero_point is ABSENT:
            return values
        types = ", ".join(part.type for part in parts)
        return Piece(f"Quantized<{types}>", Struct([part.value for part in parts]), reads=values.reads)

    def input_parts(self, name: str, rank: int | None = None, runs: Runs | None = None) -> list[Piece]:
        """What `input` combines: the stored values, the scale and the zero point. The last two may be `Absent`."""
        desc = self.descs[name]
        rank = desc.ndim if rank is None else rank
        forms = self.attr.scales[name] if self.scales_on_load(name) else None, self.attr.zero_points.get(name)
        axes = {axis: axis + rank - desc.ndim for axis in range(desc.ndim)}
        found = [self._quantization(name, form, axes, rank, runs) if form else ABSENT for form in forms]
        return [self.tensor(name, desc.expand_rank(rank), runs), *found]

    def epilogue(self, output: str | None = None, runs: Runs | None = None) -> Piece:
        """Everything between an operation's own value and `output`, which defaults to the result."""
        op, attr, name = self.op, self.attr, output or self.op.result
        desc = self.descs[name]
        real = WIDE_INT if op.has_exact_epilogue(attr, name) else op.real_dtype()
        writer = EpilogueWriter(real, self.tensor(name, desc, runs, is_output=True), self.value_type())
        if self._offsets:
            writer.subtract(self._offsets[0](runs), self._offsets[1])

        # A second output, such as diff_bias, sums the second operand alone, and takes neither bias nor post-ops.
        if isinstance(op, Product):
            for factor in op.factors if name == op.result else op.factors[1:]:
                if factor in attr.scales and not self.scales_on_load(factor):
                    writer.step(f"x * {writer.operand(self._factor_scale(factor, desc.ndim, runs))}")
            if "bias" in op.tensors() and name == op.result:
                bias = self.tensor("bias", op.bias_view(self.descs["bias"]), runs)
                writer.step(f"x + {writer.operand(bias)}")

        same_axes = {axis: axis for axis in range(desc.ndim)}
        if name == op.result and op.has_late_scale(attr):
            scale = self._quantization("src", attr.scales["src"], same_axes, desc.ndim, runs)
            writer.step(f"x * {writer.operand(scale)}")

        alpha, beta = op.blend
        if alpha != 1:
            writer.step(f"x * {writer.constant(alpha)}")
        if beta != 0:
            writer.step(f"x + {writer.constant(beta)} * {writer.operand(self.tensor(name, desc, runs))}")
        if dropout.is_in_epilogue(op, attr, name):
            mask = self.descs.get(dropout.MASK)
            choices = self.tensor(dropout.MASK, mask, runs, is_output=True) if mask else ABSENT
            gain = writer.operand(dropout_types.gains(self.logical_indices(runs), choices, desc.ndim))
            writer.step(f"{gain} != 0 ? x * {gain} : 0")
        for post_op in attr.post_ops if name == op.result else ():
            self._post_op(writer, post_op, name, runs)

        if form := attr.scales.get(name):
            divisor = writer.operand(self._quantization(name, form, same_axes, desc.ndim, runs))
            is_single = isinstance(op, Product) and desc.dtype.is_integer and real == dtypes.f32 and not form.axes
            writer.step(f"quantize(x, {divisor})" if is_single else f"x / {divisor}")
        if zero_point := attr.zero_points.get(name):
            writer.step(f"x + {writer.operand(self._quantization(name, zero_point, same_axes, desc.ndim, runs))}")
        if attr.rounding == "stochastic" and name == op.result:
            chance = writer.operand(quantizing.chances(self.logical_indices(runs), desc.ndim))
            writer.step(f"round_stochastically<{type_name(desc.dtype)}>(x, {chance})")
        return writer.finish()

    def _factor_scale(self, name: str, rank: int, runs: Runs | None) -> Piece:
        """The scale of a product's factor, by the index of the result."""
        op, form = self.op, self.attr.scales[name]
        if isinstance(op, Filtering) and (channels := op.channels_per_value(name, form)):
            values = self.descs[name + form.SUFFIX].reshape(1, -1, *[1] * (rank - 2))
            return self.tensor(name + form.SUFFIX, values, runs, {1: channels})
        return self._quantization(name, form, op.carried_axes(name), rank, runs)

    def _post_op(self, writer: EpilogueWriter, post_op: post_ops.PostOp, output: str, runs: Runs | None) -> None:
        desc = self.descs[output]
        is_narrow = desc.dtype.is_float and desc.dtype.bits == 16 and self.op.real_dtype() == dtypes.f32
        if isinstance(post_op, post_ops.Eltwise):
            alg = post_op.alg.removesuffix(USE_DST)
            if alg == "relu" and post_op.alpha == 0 and is_narrow:  # one instruction, where a leak takes three
                return writer.step("math::max(x, 0.0f)", "common/eltwise.cuh")
            constants = f"{writer.constant(post_op.alpha)}, {writer.constant(post_op.beta)}"
            if alg in COARSE and is_narrow:
                return writer.step(f"eltwise_coarse::{alg}(x, {constants})", "common/eltwise/coarse.cuh")
            writer.step(f"eltwise::{alg}(x, {constants})", "common/eltwise.cuh")
        elif isinstance(post_op, post_ops.Sum):
            if post_op.scale != 0:
                old = writer.operand(self.tensor(output, desc.with_dtype(post_op.dtype or desc.dtype), runs))
                writer.step(f"x + {writer.constant(post_op.scale)} * ({old} - {writer.constant(post_op.zero_point)})")
        else:
            operand = writer.operand(self.input(str(post_op.name), desc.ndim, runs))
            if isinstance(post_op, post_ops.Prelu):
                writer.step(f"x > 0 ? x : x * {operand}")
            elif post_op.alg == "select":
                condition = writer.operand(self.input(f"{post_op.name}_condition", desc.ndim, runs))
                writer.step(f"{condition} != 0 ? x : {operand}")
            else:
                writer.step(f"binary::{post_op.alg}(x, {operand})", "common/binary.cuh")

    def _quantization(
        self, name: str, form: Quantization, axes: Mapping[int, int], rank: int, runs: Runs | None
    ) -> Piece:
        """The scales or zero points of `name`, for an index of `rank` dims in which its axis a is `axes[a]`."""
        argument = name + form.SUFFIX
        values = self.descs[argument]
        if values.size == 1:
            return accessor.single(argument, values)
        dims, strides, groups = [1] * rank, [0] * rank, {}
        varying = form.varying_axes(name, self.descs[name])
        for position, axis in enumerate(form.groups_by_axis(name, self.descs[name])):
            if axis in varying:
                dims[axes[axis]], strides[axes[axis]] = values.dims[position], values.strides[position]
                groups[axes[axis]] = varying[axis]
        return self.tensor(argument, MemoryDesc(dims, values.dtype, strides=strides), runs, groups)
