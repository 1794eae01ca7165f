"""A 1 x 1 convolution and then a depthwise one: oneDNN's depthwise post-op."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from prims.errors import InvalidArguments
from prims.kinds import post_ops
from prims.kinds.attr import Attr, Scale
from prims.kinds.conv.convolution import Convolution, Pairs
from prims.kinds.operation import Argument, Operation, forward_table, product_dtype, require_broadcasts, tensor
from prims.kinds.signature import signature
from prims.kinds.window import Padding, PerAxis
from prims.memory import DType, DTypeLike, MemoryDesc, as_dtype, dtypes
from prims.memory.derived import derived

MIDDLE = "middle"  # the tensor between the two, which is no argument


class Layer(NamedTuple):
    """One of the two convolutions. `names` has what each of its arguments is called in the whole."""

    op: Convolution
    attr: Attr
    names: Mapping[str, str]


class PointwiseDepthwise(Operation):
    """middle = between(convolution(src, weights, bias)), and dst = convolution(middle, depthwise_weights, ...).

    src is [N, IC, H, W], `weights` [C, IC, 1, 1] and `depthwise_weights` [C, 1, KH, KW]. `stride` and `padding` are
    the depthwise convolution's. `between` are post-ops, whose operands are named `between0`... by position. The
    middle is rounded to `middle_dtype`, in steps of `middle_scale`. The post-ops of an `Attr` come last.
    """

    kind = "pointwise_depthwise"
    DTYPES = dtypes.IN_PRODUCTS
    ARGUMENTS = forward_table(
        Argument("src"),
        Argument("weights"),
        Argument("depthwise_weights"),
        *[Argument(name, optional=True, quantizable=False) for name in ("bias", "depthwise_bias", "middle_scale")],
        Argument("dst", is_output=True),
    )

    src: MemoryDesc
    weights: MemoryDesc
    depthwise_weights: MemoryDesc
    bias: MemoryDesc | None
    depthwise_bias: MemoryDesc | None
    stride: tuple[int, ...]
    padding: Pairs
    between: tuple[post_ops.PostOp, ...]
    middle_dtype: DType
    middle_scale: MemoryDesc | None
    dst: MemoryDesc
    dst_dtype: DType | None

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        depthwise_weights: MemoryDesc,
        bias: MemoryDesc | None = None,
        depthwise_bias: MemoryDesc | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        between: Iterable[post_ops.PostOp] = (),
        middle_dtype: DTypeLike = None,
        middle_scale: MemoryDesc | None = None,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        _check_dims(tensor("src", src), tensor("weights", weights), tensor("depthwise_weights", depthwise_weights))
        if middle_scale is not None and (tensor("middle_scale", middle_scale).size, middle_scale.dtype) != (
            1,
            dtypes.f32,
        ):
            raise InvalidArguments(f"middle_scale is {middle_scale}, but must be a single f32")
        if depthwise_bias is not None and tensor("depthwise_bias", depthwise_bias).dims != weights.dims[:1]:
            raise InvalidArguments(f"depthwise_bias has dims {depthwise_bias.dims}, but needs {weights.dims[:1]}")
        dtype = product_dtype(src.dtype, weights.dtype)
        dtype = (dtype if dtype.is_float else dtypes.f32) if middle_dtype is None else as_dtype(middle_dtype)
        middle = Convolution(src, weights, bias, dst_dtype=dtype).dst
        second = Convolution(middle, depthwise_weights, stride=stride, padding=padding, groups=max(1, middle.dims[1]))
        self._set(prop=self._prop(prop), src=src, weights=weights, depthwise_weights=depthwise_weights, bias=bias)
        self._set(depthwise_bias=depthwise_bias, stride=second.stride, padding=second.padding, between=named(between))
        self._set(middle_dtype=dtype, middle_scale=middle_scale)
        for name, desc in self._operands.items():
            require_broadcasts(name, desc.dims, "the middle", middle.dims)
        inferred = product_dtype(dtype, depthwise_weights.dtype)
        self._set_dst(dst, dst_dtype, second.dst, inferred)

    def layers(self, attr: Attr, descs: Mapping[str, MemoryDesc] | None = None) -> tuple[Layer, Layer]:
        """The two convolutions, on `descs` if given. The middle is dense, in src's order of axes."""
        descs = {**self.tensors(), **(descs or {})}
        names = {"src": "src", "weights": "weights", "bias": "bias", "dst": MIDDLE}
        first = Convolution(descs["src"], descs["weights"], descs.get("bias"), dst_dtype=self.middle_dtype)
        operands = {name: descs[name] for name in self._operands}
        inner = attr.for_arguments(names).replace(post_ops=self.between, dropout=False).with_operands(operands)

        later = {"src": MIDDLE, "weights": "depthwise_weights", "bias": "depthwise_bias", "dst": "dst"}
        window = {"stride": self.stride, "padding": self.padding, "groups": max(1, first.dst.dims[1])}
        tensors = first.dst, descs["depthwise_weights"], descs.get("depthwise_bias")
        second = Convolution(*tensors, **window, dst=descs["dst"])  # type: ignore[arg-type]
        operands = {name: descs.get(name, desc) for name, desc in attr.operands().items()}
        outer = attr.for_arguments(later | {name: name for name in operands})
        outer = outer.replace(post_ops=attr.post_ops, rounding=attr.rounding).with_operands(operands)
        return self._layer(first, inner, names, "dst"), self._layer(second, outer, later, "src")

    def _layer(self, op: Convolution, attr: Attr, names: Mapping[str, str], middle: str) -> Layer:
        attr = attr.replace(scales={**attr.scales, middle: Scale()}) if self.middle_scale else attr
        endings = ("", "_scale", "_zero_point")
        known = {own + ending: name + ending for own, name in names.items() for ending in endings}
        return Layer(op, attr, {own: known.get(own, own) for own in signature(op, attr)})

    @derived
    def _operands(self) -> dict[str, MemoryDesc]:
        return Attr(self.between).operands()

    def table(self) -> Sequence[Argument]:
        return [*super().table(), *[Argument(name, quantizable=False) for name in self._operands]]

    def tensors(self) -> dict[str, MemoryDesc]:
        return {row.name: getattr(self, row.name) for row in super().table()} | self._operands

    def with_tensors(self, descs: Mapping[str, MemoryDesc]) -> Self:
        between = Attr(self.between).with_operands({**self._operands, **descs}).post_ops
        own = {name: desc for name, desc in descs.items() if name not in self._operands}
        return super().with_tensors(own).replace(between=between)

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        if name in self._operands or name == "middle_scale":
            return self.tensors()[name].with_format("row_major")
        layer = self.layers(Attr())[name.startswith(("depthwise", "dst"))]
        return layer.op.default_layout(name.removeprefix("depthwise_"), known)

    def real_dtype(self) -> DType:
        return dtypes.promote(*[layer.op.real_dtype() for layer in self.layers(Attr())])

    def typical_value(self, name: str) -> float | None:
        return 1.0 if name == "middle_scale" else None

    @property
    def parameter_dims(self) -> tuple:
        return self.weights.dims, self.depthwise_weights.dims

    def operation_count(self) -> int:
        return sum(layer.op.operation_count() for layer in self.layers(Attr()))


def named(between: Iterable[post_ops.PostOp]) -> tuple[post_ops.PostOp, ...]:
    """With the default names of operands, which must differ from those in an `Attr`."""
    chain = list(between) if isinstance(between, Iterable) else [between]
    if any(isinstance(post_op, post_ops.Sum) for post_op in chain):
        raise InvalidArguments("between cannot have a Sum, since the middle has no old value")
    has_none = [isinstance(post_op, post_ops.Binary | post_ops.Prelu) and not post_op.name for post_op in chain]
    return Attr([each.replace(name=f"between{i}") if has_none[i] else each for i, each in enumerate(chain)]).post_ops


def _check_dims(src: MemoryDesc, weights: MemoryDesc, depthwise: MemoryDesc) -> None:
    if src.ndim != 4 or weights.dims[2:] != (1, 1) or not weights.dims[0]:
        raise InvalidArguments(
            f"src has dims {src.dims} and weights {weights.dims}, but they must be [N, IC, H, W] and [C, IC, 1, 1], "
            "with C at least 1"
        )
    if depthwise.ndim != 4 or depthwise.dims[:2] != (weights.dims[0], 1):
        raise InvalidArguments(f"depthwise_weights has dims {depthwise.dims}, but needs ({weights.dims[0]}, 1, KH, KW)")
