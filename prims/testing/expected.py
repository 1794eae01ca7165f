"""What a problem's outputs must be: a rule's estimate of the operation, carried through the epilogue."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy
from numpy.typing import ArrayLike, NDArray

from prims.kinds import dropout, post_ops, quantizing
from prims.kinds.attr import Quantization
from prims.kinds.operation import Product
from prims.memory import MemoryDesc, dtypes, host
from prims.memory.rounding import as_float, nearest
from prims.testing.estimate import Estimate
from prims.testing.oracle import wide
from prims.testing.rule import Rule
from prims.testing.sampling import Picks, Tensor, broadcast_picks, gather


class Expected(NamedTuple):
    """Some elements of an output, and the stored values between which each must lie."""

    name: str
    picks: Picks
    estimate: Estimate
    low: NDArray
    high: NDArray
    may_be_nan: bool = False


class Expectations:
    """Works out outputs from `inputs`, of which it reads and widens only what those outputs depend on."""

    def __init__(self, rule: Rule, inputs: Mapping[str, Tensor]) -> None:
        self._rule, self._inputs, self._math = rule, inputs, rule.math
        self._descs = {**rule.descs, **rule.attr.operands()}

    def at(self, picks: Picks) -> list[Expected]:
        """The result at `picks` at least, and what the same part of the problem gives of other outputs."""
        if (pieces := self._rule.in_pieces(self._inputs, picks)) is not None:
            return pieces
        part, found = self._rule.part(self._whole_groups(picks)), []
        with numpy.errstate(all="ignore"):
            read = [row.name for row in part.op.table() if row.accumulates or not row.is_output]
            inputs = {name: self._load(name, part.picks[name]) for name in read}
            op, attr = self._rule.op, self._rule.attr
            if attr.dropout and not dropout.is_in_epilogue(op, attr, op.result):
                inputs |= {name: Estimate(numpy.asarray(self._inputs[name])) for name in dropout.SCALARS}
            for name, x in self._rule.estimate(part.op, inputs).items():
                x = Estimate(as_float(x.value), numpy.asarray(x.error).real)
                x = self._epilogue(name, part.picks[name], x)
                if name in attr.scales and attr.scales[name].dynamic:
                    found += self._dynamic(name, part.picks[name], x, self._rule.may_overflow(part.op, inputs))
                    continue
                value, error = self._quantized(name, part.picks[name], x)
                if (written := self._rule.written(part.op, inputs)) is not None:
                    old = Estimate(gather(self._inputs[name], part.picks[name]).astype(numpy.float64))
                    value, error = self._math.select(written, Estimate(value, error), old)
                stored = self._stored(name, part.picks[name], Estimate(value, error))
                found.append(stored._replace(may_be_nan=self._rule.may_overflow(part.op, inputs)))
        if self._rule.attr.dropout == dropout.WITH_MASK:
            where = part.picks[self._rule.op.result]
            kept = self._kept(where).astype(numpy.float64)
            found.append(Expected(dropout.MASK, where, Estimate(kept, 0 * kept), kept, kept))
        return found

    def settled(self, expected: Expected, outputs: Mapping[str, Tensor]) -> Expected:
        """Elements under a dynamic scale must suit the scale that was written, which is judged by itself."""
        name, picks, x = expected[:3]
        if not ((form := self._rule.attr.scales.get(name)) and form.dynamic):
            return expected
        scaled = Expectations(self._rule, {**self._inputs, name + form.SUFFIX: outputs[name + form.SUFFIX]})
        with numpy.errstate(all="ignore"):
            return self._stored(name, picks, scaled._quantized(name, picks, x))._replace(may_be_nan=expected.may_be_nan)

    def _whole_groups(self, picks: Picks) -> Picks:
        """Under a dynamic scale, about as many indices of the result that make up whole groups."""
        name = self._rule.op.result
        if not ((form := self._rule.attr.scales.get(name)) and form.dynamic):
            return picks
        dims, groups = self._descs[name].dims, form.groups_by_axis(name, self._descs[name])
        whole = [numpy.arange(size) for size in dims]
        for axis, size in groups.items():
            touched = numpy.unique(numpy.asarray(picks[axis], numpy.int64) // size)
            count = min(len(touched), max(2, -(-len(picks[axis]) // size)))
            chosen = touched[numpy.linspace(0, len(touched) - 1, count).round().astype(int)]
            whole[axis] = (chosen[:, None] * size + numpy.arange(size)).ravel()
        return whole

    def _dynamic(self, name: str, picks: Picks, x: Estimate, may_overflow: bool) -> list[Expected]:
        """The scales, and the elements before them, which wait for `settled`."""
        form, desc = self._rule.attr.scales[name], self._descs[name]
        groups = form.groups_by_axis(name, desc)
        value, error = (numpy.broadcast_to(each, [*map(len, picks)]) for each in x)
        middle, low, high = (
            quantizing.dynamic_scales(quantizing.group_maxima(abs(value) + margin, groups), form, desc.dtype)
            for margin in (0, -error, error)
        )
        which = [numpy.asarray(picks[axis][::size], numpy.int64) // size for axis, size in groups.items()]
        width = numpy.where(numpy.isnan(middle), 0, high - low)
        scales = Expected(name + form.SUFFIX, which, Estimate(middle, width), low, high, may_overflow)
        return [scales, Expected(name, picks, Estimate(value, error), value, value, may_overflow)]

    def _stored(self, name: str, picks: Picks, x: Estimate) -> Expected:
        if (dtype := self._descs[name].dtype).is_complex:  # each part has its own bounds
            spread = x.error * (1 + 1j)
        else:
            x, spread = Estimate(x.value.real, x.error), x.error
        bounds = [x.value - spread, x.value + spread]
        if self._rule.attr.rounding == "stochastic" and name == self._rule.op.result:
            seed = numpy.asarray(self._inputs[quantizing.SEED]).item()
            bounds = [quantizing.round_stochastically(bound, dtype, self._indices(picks), seed) for bound in bounds]
        low, high = (nearest(bound, dtype) for bound in bounds)
        if dtype == dtypes.boolean:  # the one conversion that is not monotonic
            low, high = numpy.where(abs(x.value) <= x.error, 0.0, 1.0), numpy.maximum(low, high)
        return Expected(name, picks, Estimate(*numpy.broadcast_arrays(*x)), low, high)

    def _indices(self, picks: Picks) -> ArrayLike:
        """The row-major logical indices of the result's elements."""
        return numpy.ravel_multi_index(numpy.ix_(*picks), self._descs[self._rule.op.result].dims) if picks else 0

    def _kept(self, picks: Picks) -> NDArray:
        scalars = [numpy.asarray(self._inputs[name]).item() for name in dropout.SCALARS]
        return dropout.keeps(self._indices(picks), *scalars)

    def _epilogue(self, name: str, picks: Picks, x: Estimate) -> Estimate:
        op, attr, math = self._rule.op, self._rule.attr, self._math
        alpha, beta = op.blend
        if isinstance(op, Product):
            x = math.rounded(x)  # an integer sum becomes a real
            if name == op.result and "bias" in self._descs:
                bias = numpy.asarray(self._inputs["bias"]).reshape(op.bias_view(wide(self._descs["bias"].dims)).dims)
                x = math.binary("add", x, math.held(gather(bias, broadcast_picks(picks, bias.shape))))
        if name == op.result and op.has_late_scale(attr):
            x = math.binary("mul", x, math.held(self._quantization("src", attr.scales["src"], picks)))
        if alpha != 1:
            x = math.binary("mul", x, math.held(alpha))
        if beta != 0:
            x = self._add_old(x, gather(self._inputs[name], picks), beta)
        if dropout.is_in_epilogue(op, attr, name):
            gain = dropout.gain(numpy.asarray(self._inputs[dropout.PROBABILITY]).item())
            kept = math.binary("mul", x, math.blurred(Estimate(numpy.asarray(gain)), 2))
            x = math.select(self._kept(picks), kept, Estimate(numpy.zeros(())))
        for post_op in attr.post_ops if name == op.result else ():
            x = self._post_op(post_op, name, picks, x)
        return x

    def _quantized(self, name: str, picks: Picks, x: Estimate) -> Estimate:
        attr, math = self._rule.attr, self._math
        if name in attr.scales:
            x = math.binary("div", x, math.held(self._quantization(name, attr.scales[name], picks)))
        if name in attr.zero_points:
            x = math.binary("add", x, math.held(self._quantization(name, attr.zero_points[name], picks)))
        return x

    def _post_op(self, post_op: post_ops.PostOp, output: str, picks: Picks, x: Estimate) -> Estimate:
        def operand(name: str) -> Estimate:
            return self._load(name, broadcast_picks(picks, self._descs[name].dims))

        if isinstance(post_op, post_ops.Eltwise):
            return self._math.eltwise(post_op.alg, x, post_op.alpha, post_op.beta)
        if isinstance(post_op, post_ops.Sum):
            if post_op.scale == 0:
                return x
            old = gather(self._inputs[output], picks)
            if post_op.dtype is not None:
                desc = MemoryDesc(old.shape, self._descs[output].dtype)
                host.write(raw := numpy.zeros(desc.nbytes, numpy.uint8), desc, old)
                old = host.read(raw, desc.with_dtype(post_op.dtype))
            return self._add_old(x, old, post_op.scale, post_op.zero_point)
        other = operand(str(post_op.name))
        if isinstance(post_op, post_ops.Prelu):
            leaked = self._math.binary("mul", x, other)
            chosen = self._math.select(x.value > 0, x, leaked)
            either_sign = abs(x.value) <= x.error
            return Estimate(chosen.value, numpy.where(either_sign, leaked.error + x.error, chosen.error))
        if post_op.alg == "select":
            return self._math.select(operand(f"{post_op.name}_condition").value, x, other)
        return self._math.binary(post_op.alg, x, other)

    def _add_old(self, x: Estimate, old: NDArray, scale: float, zero_point: int = 0) -> Estimate:
        math = self._math
        term = math.binary("sub", math.held(old), math.held(zero_point)) if zero_point else math.held(old)
        return math.binary("add", x, math.binary("mul", term, math.held(scale)))

    def _load(self, name: str, picks: Picks) -> Estimate:
        """(stored value - zero point) * scale."""
        attr, values = self._rule.attr, as_float(gather(self._inputs[name], picks))
        if name in attr.zero_points:
            values = values - self._quantization(name, attr.zero_points[name], picks)
        if name in attr.scales and not (name == "src" and self._rule.op.has_late_scale(attr)):
            values = values * self._quantization(name, attr.scales[name], picks)
        x, dtype = Estimate(numpy.asarray(values)), self._descs[name].dtype
        if dtype == dtypes.s64:
            x = Estimate(x.value, numpy.where(abs(values) < 2**53, 0, abs(values) * 2.0**-52))
        is_converted = (
            dtype in (dtypes.s32, dtypes.s64, dtypes.f64, dtypes.c128) and self._math.real.component.bits == 32
        )
        return self._math.rounded(x) if is_converted or name in attr.scales or name in attr.zero_points else x

    def _quantization(self, name: str, form: Quantization, picks: Picks) -> NDArray:
        """The scales or zero points of the picked elements, shaped to broadcast against them."""
        groups = form.groups_by_axis(name, self._descs[name])
        blocks = [numpy.asarray(picks[axis], numpy.int64) // size for axis, size in groups.items()]
        shape = [len(indices) if axis in groups else 1 for axis, indices in enumerate(picks)]
        return gather(self._inputs[name + form.SUFFIX], blocks).astype(numpy.float64).reshape(shape)
