"""What every operation descriptor has in common."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.frozen import Frozen, integer
from prims.memory import DType, DTypeLike, MemoryDesc, as_dtype, dtypes
from prims.memory.derived import derived

if TYPE_CHECKING:
    from prims.kinds.attr import Attr

FORWARD = ("forward_inference", "forward_training")

_WIDE = frozenset({dtypes.c128, dtypes.f64, dtypes.s32, dtypes.s64})


class Argument(NamedTuple):
    """A row of a kind's argument table. Its descriptor is the operation's field of the same name."""

    name: str
    is_output: bool = False
    optional: bool = False
    may_alias: str | None = None  # the output that this input may be, if type, layout and address all agree
    quantizable: bool = True  # it may have a scale and a zero point
    accumulates: bool = False  # an output whose old value counts, so the caller must pass it
    limits: tuple[float, float] | None = None  # those of a number, for an input whose one value may be passed as such


class Operation(Frozen):
    """The base of the descriptor classes. A kind gives its name and its argument table for each `prop`.

    The first output in the table is the *result*, to which post-ops apply.
    """

    kind: ClassVar[str]
    ARGUMENTS: ClassVar[Mapping[str, Sequence[Argument]]]
    SCALES_RESULT: ClassVar[bool] = False  # whether src's scale multiplies the forward result, and not src itself
    DTYPES: ClassVar[Sequence[DType]] = dtypes.GENERAL  # those that its arguments may have
    DST: ClassVar[str] = "dst"  # the argument whose type is `dst_dtype`
    FIXED_TYPES: ClassVar[tuple[str, ...]] = ()  # the outputs that take only a few of them, such as indices
    _ANY_PRECISION: ClassVar[tuple[str, ...]] = ("bias",)  # the arguments whose types have no say in `real_dtype`
    _inferred_gradients: ClassVar[tuple[str, ...]] = ()  # an instance's integer ones, which attributes may still widen

    prop: str

    @property
    def is_forward(self) -> bool:
        return self.prop in FORWARD

    @derived
    def result(self) -> str:
        """The name of the main output."""
        return next(argument.name for argument in self.table() if argument.is_output)

    @property
    def blend(self) -> tuple[float, float]:
        """(alpha, beta) of `output = alpha * value + beta * output`, which comes before the post-ops."""
        return 1.0, 0.0

    @property
    def is_integer_valued(self) -> bool:
        """Whether it gives integers for integers, before the attributes."""
        return False

    @property
    def epilogue_dims(self) -> tuple[int, ...]:
        """What the operands of post-ops broadcast to."""
        return self.tensors()[self.result].dims

    @property
    def takes_complex(self) -> bool:
        """Whether its arguments may be c64 and c128, beside `DTYPES`."""
        return False

    @derived
    def demands(self) -> list[str]:
        """What it has that an implementation must declare in its `attrs`, unless that is a catch-all."""
        return self._demands()

    def _demands(self) -> list[str]:
        return ["complex"] if self.takes_complex and self.real_dtype().is_complex else []

    def conjugates(self, name: str) -> bool:
        """Whether it reads the conjugate of this complex input."""
        return False

    @property
    def parameter_dims(self) -> tuple:
        """The dims of its trained weights, which tell one layer from another."""
        return ()

    def table(self) -> Sequence[Argument]:
        """The arguments that this problem has."""
        return [row for row in self.ARGUMENTS[self.prop] if getattr(self, row.name) is not None]

    def tensors(self) -> dict[str, MemoryDesc]:
        """The descriptor of each argument in `table()`."""
        return self._tensors.copy()

    @derived
    def _tensors(self) -> dict[str, MemoryDesc]:
        return {row.name: getattr(self, row.name) for row in self.table()}

    def with_tensors(self, descs: Mapping[str, MemoryDesc]) -> Self:
        """A copy in which the arguments named in `descs` have those descriptors. Other names are ignored."""
        changes: dict[str, Any] = {name: descs[name] for name in self.tensors() if name in descs}
        if self.DST in changes and "dst_dtype" in self.FIELDS:
            changes["dst_dtype"] = None
        return self.replace(**changes)

    def for_attr(self, attr: "Attr") -> Self:
        """This operation with whatever inference had to wait for the attributes."""
        names = (self.DST,) if self._awaits_attr else self._inferred_gradients
        return self.replace(**{name: retyped_for(attr, self, name) for name in names}) if names else self

    def _without_attributes(self, attr: "Attr", advice: str) -> Self:
        """`for_attr` of a kind that has no epilogue."""
        if unmet := [demand for demand in attr.demands if demand != "deterministic"]:
            raise InvalidArguments(f"{self.kind} takes no {' or '.join(unmet)}: {advice}")
        return self

    def replace(self, **changes: Any) -> Self:
        copy = super().replace(**changes)
        if self._awaits_attr and copy.is_forward and not changes.keys() & {self.DST, "dst_dtype"}:
            copy._set(dst_dtype=None)  # the inferred dst was passed on, but nobody has asked for its type
        if kept := [name for name in self._inferred_gradients if name not in changes and getattr(copy, name)]:
            copy._set(_inferred_gradients=tuple(kept))
        return copy

    def __reduce__(self) -> tuple:
        inferred = {"_inferred_gradients": self._inferred_gradients} if self._inferred_gradients else {}
        return object.__new__, (type(self),), self.__getstate__() | inferred

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        """What `any` means for an argument, unless an implementation knows better. `known` has the concrete ones."""
        desc = self.tensors()[name]
        model = next((other for other in known.values() if other.ndim == desc.ndim), None)
        return MemoryDesc(desc.dims, desc.dtype) if model is None else model.like(desc.dims, desc.dtype)

    def carried_axes(self, name: str) -> Mapping[int, int]:
        """For an operand of a GEMM or convolution: its axes that are axes of the result too, and which ones they are.

        A scale that varies along no other axis can be applied after the sum.
        """
        return {}

    def scales_on_load(self, name: str, attr: "Attr") -> bool:
        """Whether an input has a scale that cannot wait for the epilogue, as one that varies along a sum cannot."""
        return name in attr.scales and not (name == "src" and self.has_late_scale(attr))

    def has_late_scale(self, attr: "Attr") -> bool:
        """Whether the result is multiplied by src's scale, first of all in its epilogue."""
        return self.SCALES_RESULT and self.is_forward and "src" in attr.scales

    def real_dtype(self) -> DType:
        """The type of the floating-point arithmetic: f32, or f64 where f32 could not hold a tensor's values.

        With a complex tensor it is the complex type of that precision.
        """
        return self._real_dtype

    @derived
    def _real_dtype(self) -> DType:
        return real_dtype_for([desc.dtype for name, desc in self.tensors().items() if name not in self._ANY_PRECISION])

    def is_exact(self, attr: "Attr") -> bool:
        """Whether its own arithmetic is in integers, as it is between integers where f64 could not hold an s64."""
        tensors = self.tensors() | attr.operands()
        if not self.is_integer_valued or all(desc.dtype != dtypes.s64 for desc in tensors.values()):
            return False
        inputs = [row.name for row in self.table() if row.quantizable and not row.is_output]
        return not any(tensors[name].dtype.is_float or name in attr.scales for name in inputs)

    def has_exact_epilogue(self, attr: "Attr", output: str) -> bool:
        """Whether the epilogue of `output` is in integers as well."""
        if not self.is_exact(attr) or output in attr.scales or attr.rounding != "nearest":
            return False
        return output != self.result or attr.keeps_integers(self.tensors()[output].dtype)

    def constant(self, value: float) -> numpy.floating:
        """`value` as the arithmetic sees it: rounded to `real_dtype()`."""
        with numpy.errstate(over="ignore"):
            return self.real_dtype().component.numpy.type(value)

    def typical_size(self, name: str) -> float:
        """The standard deviation of the random values on which a floating-point input is timed."""
        return 1.0

    def typical_value(self, name: str) -> float | None:
        """The one value on which an input is timed, for a setting that random ones would not suit."""
        return None

    def index_range(self, name: str) -> range | None:
        """For an input that holds indices: the valid ones, from which checks and timings draw."""
        return None

    def draw_indices(self, name: str, rng: "numpy.random.Generator", is_typical: bool) -> numpy.ndarray | None:
        """Valid values for an input whose indices depend on each other, as offsets do; or else None.

        A timing asks for typical ones, and a check for awkward ones.
        """
        return None

    def operation_count(self) -> int:
        """Arithmetic operations, a multiply-add counting as two. The default is one for each element touched."""
        return max(desc.size for desc in self.tensors().values())

    @property
    def _awaits_attr(self) -> bool:
        return self.__dict__.get("dst_dtype", False) is None and self.DST in self.__dict__

    def _quantized_dtype(self, has_scales: bool) -> DType:
        """The inferred type of a dst whose scale or zero point fits the values to it: the first input's."""
        return getattr(self, self.ARGUMENTS[self.prop][0].name).dtype

    def _set_dst(self, dst: MemoryDesc | None, dtype: DTypeLike, layout: MemoryDesc, inferred: DType) -> None:
        """Sets dst, once the inputs and the constants are set. `layout` has its dims and default layout.

        Its type is `inferred`, or f32 where that is an integer and the result is not. `dst_dtype` stays None while
        attributes could still change it.
        """
        if dst is not None or dtype is not None:
            dst = given_or(self.DST, dst, layout, dtype)
            return self._set(**{self.DST: dst}, dst_dtype=dst.dtype)
        inferred = inferred if inferred.is_float or self.is_integer_valued else dtypes.f32
        is_wide_float = inferred.is_float and inferred.bits > 8
        is_final = not self.is_forward or (is_wide_float and inferred == self._quantized_dtype(False))
        self._set(**{self.DST: layout.with_dtype(inferred)}, dst_dtype=inferred if is_final else None)

    def _set_optional(self, name: str, given: MemoryDesc | None, inferred: MemoryDesc | None) -> None:
        """Sets a tensor that only some passes have. `inferred` is None where this problem has none in any."""
        is_in_pass = self._check_in_pass(name, given)
        self._set(**{name: given_or(name, given, inferred) if is_in_pass and inferred is not None else None})

    def _set_gradient(self, name: str, given: MemoryDesc | None, inferred: MemoryDesc) -> None:
        """`_set_optional` for an output of a backward pass, whose inferred type may be an integer."""
        self._set_optional(name, given, inferred)
        if given is None and getattr(self, name) and not inferred.dtype.is_float:
            self._set(_inferred_gradients=(*self._inferred_gradients, name))

    def _check_in_pass(self, name: str, given: MemoryDesc | None) -> bool:
        """Returns whether this pass has the argument. If not, it must not be given."""
        if any(row.name == name for row in self.ARGUMENTS[self.prop]):
            return True
        if given is not None:
            raise InvalidArguments(f"{name} is given, but prop {self.prop!r} has no such argument")
        return False

    @classmethod
    def _prop(cls, prop: Any) -> str:
        if prop == "backward" and prop not in cls.ARGUMENTS and "backward_weights" not in cls.ARGUMENTS:
            prop = "backward_data" if "backward_data" in cls.ARGUMENTS else prop
        return choice(f"{cls.kind} prop", prop, cls.ARGUMENTS)


class Product(Operation):
    """A GEMM or convolution: it sums products of two of its arguments."""

    DTYPES = dtypes.IN_PRODUCTS

    dst_dtype: DType | None

    @property
    def factors(self) -> tuple[str, str]:
        """The names of the two operands that are multiplied, A and B."""
        first, second, *_ = self.ARGUMENTS[self.prop]
        return first.name, second.name

    @property
    def sum_length(self) -> int:
        """K, the length of the reduction: the most products that one element of the result sums."""
        raise NotImplementedError

    def bias_view(self, bias: MemoryDesc) -> MemoryDesc:
        """`bias` at the rank of dst, so that it broadcasts."""
        return bias.expand_rank(self.tensors()["dst"].ndim)

    def scales_on_load(self, name: str, attr: "Attr") -> bool:
        if name not in attr.scales or name not in self.factors:
            return name in attr.scales
        return not attr.scales[name].varying_axes(name, self.tensors()[name]).keys() <= self.carried_axes(name).keys()

    def _quantized_dtype(self, has_scales: bool) -> DType:
        first, second, *_ = (getattr(self, name).dtype for name in self.factors)
        dtype = product_dtype(first if first.is_float else second)
        return dtypes.f32 if has_scales and not dtype.is_float else dtype

    @property
    def is_integer_valued(self) -> bool:
        bias = getattr(self, "bias", None)
        return all(value.is_integer() for value in self.blend) and not (bias and bias.dtype.is_float)


def forward_table(*arguments: Argument) -> dict[str, tuple[Argument, ...]]:
    """One table under both forward props."""
    return dict.fromkeys(FORWARD, arguments)


def product_table(first: str, second: str) -> dict[str, tuple[Argument, ...]]:
    """The forward table of a `Product` with these factors."""
    bias = Argument("bias", optional=True, quantizable=False)
    return forward_table(Argument(first), Argument(second), bias, Argument("dst", is_output=True))


def tensor(name: str, desc: Any) -> MemoryDesc:
    """`desc`, which must be a descriptor."""
    if not isinstance(desc, MemoryDesc):
        hint = ". prims.ops takes arrays directly" if hasattr(desc, "shape") else ""
        if isinstance(desc, str):
            hint = f" ({desc!r}). In a suite a tensor is written as '8x64x56x56:f16:nhwc'"
        raise InvalidArguments(f"{name} must be a prims.MemoryDesc, not a {type(desc).__name__}{hint}")
    if not desc.is_small and max(desc.size, desc.nbytes, *desc.dims) >= 2**63:
        raise InvalidArguments(f"{name} is too large: its dims, elements and bytes must each be fewer than 2**63")
    return desc


def given_or(name: str, given: Any, inferred: MemoryDesc, dtype: DTypeLike = None) -> MemoryDesc:
    """The descriptor that the caller gave, which must have `inferred`'s dims, or else `inferred` with type `dtype`."""
    if given is None:
        return inferred if dtype is None else inferred.like(dtype=dtype)
    if tensor(name, given).dims != inferred.dims:
        message = f"{name} has dims {given.dims}, but the operation needs {inferred.dims}"
        if len(given.dims) == len(inferred.dims):
            axis = next(axis for axis, size in enumerate(given.dims) if size != inferred.dims[axis])
            message += f": axis {axis} must have size {inferred.dims[axis]}, not {given.dims[axis]}"
        raise InvalidArguments(message)
    if dtype is not None and as_dtype(dtype) != given.dtype:
        raise InvalidArguments(f"{name} is {given.dtype}, but the dtype asked for is {as_dtype(dtype)}")
    return given


def retyped_for(attr: "Attr", op: Operation, name: str) -> MemoryDesc:
    """An output whose type was inferred from the inputs alone, with the type that it has under `attr`."""
    desc = getattr(op, name)
    if name in attr.scales or name in attr.zero_points:
        return desc.with_dtype(op._quantized_dtype(bool(attr.scales)))
    if desc.dtype.is_float:
        return desc.with_dtype(dtypes.f32) if desc.dtype.bits <= 8 and attr.scales else desc
    operands = [post_op.desc.dtype for post_op in attr.post_ops if hasattr(post_op, "desc")]
    is_integer = attr.keeps_integers(desc.dtype) and not attr.scales
    least = dtypes.f32 if not is_integer else dtypes.s32 if attr.zero_points else desc.dtype
    return desc.with_dtype(dtypes.promote(desc.dtype, least, *operands))


def result_dtype(*inputs: MemoryDesc) -> DType:
    """`torch.result_type`: a tensor with no dims counts only if it is of a higher kind than all that have some."""
    dtype, shaped = dtypes.promote(*[desc.dtype for desc in inputs]), [desc.dtype for desc in inputs if desc.ndim]
    if shaped and (preferred := dtypes.promote(*shaped)).kind == dtype.kind:
        return preferred
    if shaped and dtype.is_complex and preferred.is_float:
        return dtypes.promote(preferred, dtypes.c64)
    return dtype


def product_dtype(*factors: DType) -> DType:
    """The type of a sum of products, when none is given."""
    dtype = dtypes.promote(*factors)
    if not dtype.is_float:
        return dtypes.s32
    return dtypes.bf16 if dtype.bits <= 8 else dtype


def first_float_dtype(*factors: DType) -> DType:
    """The type of a product that is never an integer, where a scale or zero point fits the values to it."""
    return product_dtype(next((dtype for dtype in factors if dtype.is_float), dtypes.f32))


def gradient_like(model: MemoryDesc, dtype: DType = dtypes.f32) -> MemoryDesc:
    """The default of a gradient: its tensor's layout and type, or `dtype` if that tensor holds integers."""
    if dtype.is_complex:  # the adjoint of a complex operator, which a real tensor could not hold
        return model.like(dtype=dtypes.promote(model.dtype, dtypes.c64))
    return model.like(dtype=model.dtype if model.dtype.is_float else dtype)


def real_dtype_for(types: Collection[DType]) -> DType:
    """f32, or f64 if f32 could not hold the values of one of `types`; c64 or c128 if one is complex."""
    narrow, wide = (dtypes.c64, dtypes.c128) if any(dtype.is_complex for dtype in types) else (dtypes.f32, dtypes.f64)
    return narrow if _WIDE.isdisjoint(types) else wide


def broadcast_dims(**dims: tuple[int, ...]) -> tuple[int, ...]:
    """The dims that NumPy's rules give, or an error that names the arguments."""
    rank = max(map(len, dims.values()))
    result = []
    for sizes in zip(*[(1,) * (rank - len(shape)) + shape for shape in dims.values()], strict=True):
        wide = [size for size in sizes if size != 1]
        if any(size != wide[0] for size in wide[1:]):
            listed = " and ".join(f"{name} {shape}" for name, shape in dims.items())
            raise InvalidArguments(f"the dims of {listed} do not broadcast")
        result.append(wide.pop() if wide else 1)
    return tuple(result)


def require_broadcasts(name: str, dims: tuple[int, ...], target_name: str, target: tuple[int, ...]) -> None:
    """Checks that `dims` broadcasts to `target` without enlarging it."""
    if len(dims) > len(target) or any(n not in (1, m) for n, m in zip(dims[::-1], target[::-1], strict=False)):
        raise InvalidArguments(f"{name} has dims {dims}, which do not broadcast to {target_name}'s {target}")


def axis_index(name: str, axis: Any, dims: tuple[int, ...]) -> int:
    """`axis` as a non-negative index into `dims`."""
    index = integer(name, axis)
    if not -len(dims) <= index < len(dims):
        raise InvalidArguments(f"{name} {index} is out of range for dims {dims}")
    return index % len(dims)
