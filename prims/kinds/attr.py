"""`Attr`: what is fused into an operation, and what is asked of its implementation."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice, is_integer_valued
from prims.kinds.frozen import Frozen, FrozenMap, flag, integer
from prims.kinds.post_ops import Binary, Eltwise, PostOp, Prelu, Sum
from prims.memory import DType, DTypeLike, MemoryDesc, as_dtype
from prims.memory.derived import derived
from prims.memory.desc import integers

MAX_POST_OPS = 32
FPMATH_MODES = ("strict", "bf16", "f16", "tf32", "any")
ACCUMULATION_MODES = ("strict", "relaxed", "any", "f32", "f16", "s32")
ROUNDING_MODES = ("nearest", "stochastic")
SCALE_RULES = ("amax", "floor", "ceil")


class Quantization(Frozen):
    """The form of a tensor's scales or zero points: one value for each index of `axes`, or for each block of
    `groups` indices (one size for each listed axis). With no axes there is a single value."""

    SUFFIX: ClassVar[str]
    _DEFAULT_DTYPE: ClassVar[str]

    axes: tuple[int, ...]
    groups: tuple[int, ...]
    dtype: DType

    def __init__(self, axes: Iterable[int] = (), groups: Iterable[int] | None = None, dtype: DTypeLike = None) -> None:
        axes = integers("axes", axes if isinstance(axes, Iterable) else (axes,))
        groups = (1,) * len(axes) if groups is None else groups
        groups = integers("groups", groups if isinstance(groups, Iterable) else (groups,))
        if len(groups) != len(axes) or min(groups, default=1) < 1:
            raise InvalidArguments(f"groups {groups} must give one positive block size for each of axes {axes}")
        default = as_dtype(self._DEFAULT_DTYPE)
        dtype = default if dtype is None else as_dtype(dtype)
        if dtype.kind != default.kind:
            raise InvalidArguments(f"a {type(self).__name__} needs a type of kind {default.kind}, not {dtype}")
        if dtype.name == "s64":  # a single value may travel as an f64
            raise InvalidArguments("a ZeroPoint has at most 32 bits, so its type cannot be s64")
        self._set(axes=axes, groups=groups, dtype=dtype)

    def groups_by_axis(self, name: str, tensor: MemoryDesc) -> dict[int, int]:
        """The block size on each axis of `tensor` along which the value varies, in the tensor's axis order."""
        what, groups = name + self.SUFFIX, {}
        for given, group in zip(self.axes, self.groups, strict=True):
            axis = given + tensor.ndim if given < 0 else given
            if not 0 <= axis < tensor.ndim or axis in groups:
                raise InvalidArguments(f"{what}: axes {self.axes} are not distinct axes of dims {tensor.dims}")
            if tensor.dims[axis] % group:
                raise InvalidArguments(
                    f"{what}: the group size {group} does not divide {tensor.dims[axis]}, the size of axis {axis}"
                )
            groups[axis] = group
        return dict(sorted(groups.items()))

    def varying_axes(self, name: str, tensor: MemoryDesc) -> dict[int, int]:
        """`groups_by_axis` without the axes that have only one group."""
        return {axis: size for axis, size in self.groups_by_axis(name, tensor).items() if tensor.dims[axis] != size}

    def values_desc(self, name: str, tensor: MemoryDesc) -> MemoryDesc:
        """The row-major array of values that `execute` takes."""
        groups = self.groups_by_axis(name, tensor)
        return MemoryDesc([tensor.dims[axis] // group for axis, group in groups.items()], self.dtype)

    def values_by_axis(self, name: str, tensor: MemoryDesc) -> MemoryDesc:
        """The same array, with an axis for each of the tensor's."""
        groups = self.groups_by_axis(name, tensor)
        return MemoryDesc(
            [n // groups[axis] if axis in groups else 1 for axis, n in enumerate(tensor.dims)], self.dtype
        )


class Scale(Quantization):
    """An input's scale multiplies it, and an output's divides it. Values are passed as `{name}_scale`.

    A `dynamic` scale is an output, which the primitive computes from the largest magnitude of each group: "amax" maps
    that to the largest element, and "floor" and "ceil" give powers of two.
    """

    SUFFIX, _DEFAULT_DTYPE = "_scale", "f32"

    dynamic: str | None

    def __init__(
        self,
        axes: Iterable[int] = (),
        groups: Iterable[int] | None = None,
        dtype: DTypeLike = None,
        dynamic: str | None = None,
    ) -> None:
        super().__init__(axes, groups, dtype)
        rule = None if dynamic is None else choice("rule for a dynamic scale", dynamic, SCALE_RULES)
        if self.dtype.bits < 8:
            raise InvalidArguments(f"a Scale has 8 bits or more, so its type cannot be {self.dtype}")
        if rule == "amax" and self.dtype.name == "e8m0":
            raise InvalidArguments(f"e8m0 holds powers of two, so its rule is 'floor' or 'ceil', not {rule!r}")
        if rule in ("floor", "ceil") and self.dtype.name not in ("e8m0", "bf16", "f32", "f64"):
            raise InvalidArguments(
                f"the rule {rule!r} needs a type with f32's exponent, such as e8m0, not {self.dtype}"
            )
        self._set(dynamic=rule)


class ZeroPoint(Quantization):
    """An input's zero point is subtracted first, and an output's is added last. Passed as `{name}_zero_point`."""

    SUFFIX, _DEFAULT_DTYPE = "_zero_point", "s32"


class Attr(Frozen):
    """Attributes of a primitive.

    `fpmath` and `accumulation` permit lower precision, and `precomputed_reductions` saves work; an implementation may
    ignore those. The others are demands: it is offered the problem only if it declares each one that is set.
    """

    post_ops: tuple[PostOp, ...]
    scales: Mapping[str, Scale]
    zero_points: Mapping[str, ZeroPoint]
    fpmath: str
    accumulation: str
    deterministic: bool
    dropout: bool | str  # "with_mask" also makes the mask an output
    max_scratchpad: int | None
    rounding: str  # of the result
    precomputed_reductions: int | None  # how many values along K each of `src_reductions` sums

    def __init__(
        self,
        post_ops: Iterable[PostOp] | None = (),
        scales: Mapping[str, Scale] | None = None,
        zero_points: Mapping[str, ZeroPoint] | None = None,
        fpmath: str = "strict",
        accumulation: str = "strict",
        deterministic: bool = False,
        dropout: bool | str = False,
        max_scratchpad: int | None = None,
        rounding: str = "nearest",
        precomputed_reductions: int | None = None,
    ) -> None:
        group = precomputed_reductions
        self._set(
            post_ops=_named_post_ops(() if post_ops is None else post_ops),
            scales=_forms("scales", scales, Scale),
            zero_points=_forms("zero_points", zero_points, ZeroPoint),
            fpmath=choice("fpmath mode", fpmath, FPMATH_MODES),
            accumulation=choice("accumulation mode", accumulation, ACCUMULATION_MODES),
            deterministic=flag("deterministic", deterministic),
            dropout=_dropout(dropout),
            max_scratchpad=None if max_scratchpad is None else integer("max_scratchpad", max_scratchpad, least=0),
            rounding=choice("rounding mode", rounding, ROUNDING_MODES),
            precomputed_reductions=None if group is None else integer("precomputed_reductions", group, least=1),
        )

    @derived
    def demands(self) -> list[str]:
        """The fields that are set and that an implementation must declare in its `attrs`."""
        names = ("post_ops", "scales", "zero_points", "deterministic", "dropout")
        found = [name for name in names if getattr(self, name)]
        found += ["dynamic_scales"] if any(form.dynamic for form in self.scales.values()) else []
        return found + (["rounding"] if self.rounding != "nearest" else [])

    def operands(self) -> dict[str, MemoryDesc]:
        """The tensors that the post-ops read, by argument name."""
        found = {}
        for post_op in self.post_ops:
            if isinstance(post_op, Binary | Prelu):
                found[str(post_op.name)] = post_op.desc
            if isinstance(post_op, Binary) and post_op.condition is not None:
                found[f"{post_op.name}_condition"] = post_op.condition
        return found

    def keeps_integers(self, result: DType) -> bool:
        """Whether dropout and the post-ops give integers for integers, on the way to a tensor of type `result`."""

        def keeps(post_op: PostOp) -> bool:
            if isinstance(post_op, Eltwise):
                return is_integer_valued(post_op.alg, post_op.alpha, post_op.beta)
            if isinstance(post_op, Sum):
                return post_op.scale == 0 or (post_op.scale.is_integer() and not (post_op.dtype or result).is_float)
            divides = isinstance(post_op, Binary) and post_op.alg == "div"
            return not (divides or post_op.desc.dtype.is_float or post_op.name in self.scales)

        conditions = {f"{name}_condition" for name in self.operands()}
        return not self.dropout and conditions.isdisjoint(self.scales) and all(map(keeps, self.post_ops))

    def for_arguments(self, names: Mapping[str, str]) -> "Attr":
        """The same modes for one step of an operation, whose argument `new` has the quantization of `names[new]`."""
        return self.replace(
            post_ops=(),
            scales={new: self.scales[old] for new, old in names.items() if old in self.scales},
            zero_points={new: self.zero_points[old] for new, old in names.items() if old in self.zero_points},
            rounding="nearest",
            precomputed_reductions=None,
        )

    def without_quantization(self, result: str) -> "Attr":
        """All that comes before the result's own scale, zero point and rounding."""
        return self.replace(
            scales={name: form for name, form in self.scales.items() if name != result},
            zero_points={name: form for name, form in self.zero_points.items() if name != result},
            rounding="nearest",
        )

    def with_operands(self, descs: Mapping[str, MemoryDesc]) -> "Attr":
        """A copy whose post-ops have the descriptors in `descs`."""

        def pinned(post_op: PostOp) -> PostOp:
            if isinstance(post_op, Binary) and post_op.condition is not None:
                post_op = post_op.replace(condition=descs[f"{post_op.name}_condition"])
            return post_op.replace(desc=descs[str(post_op.name)]) if isinstance(post_op, Binary | Prelu) else post_op

        return self.replace(post_ops=[pinned(post_op) for post_op in self.post_ops])


def _dropout(value: bool | str) -> bool | str:
    if isinstance(value, float):
        raise InvalidArguments(f"dropout must be True or False: pass dropout_probability={value} at execution")
    return choice("dropout", value, ["with_mask"]) if isinstance(value, str) else flag("dropout", value)


def _named_post_ops(post_ops: Any) -> tuple[PostOp, ...]:
    chain = tuple(post_ops) if isinstance(post_ops, Iterable) and not isinstance(post_ops, str) else (post_ops,)
    if len(chain) > MAX_POST_OPS:
        raise InvalidArguments(f"post_ops has {len(chain)} entries, but the most is {MAX_POST_OPS}")
    named, taken = [], set[str | None]()
    for index, post_op in enumerate(chain):
        if not isinstance(post_op, PostOp):
            raise InvalidArguments(f"post_ops[{index}] must be one of prims.post_ops, not {post_op!r}")
        if isinstance(post_op, Binary | Prelu):
            post_op = post_op if post_op.name else post_op.replace(name=f"post_op{index}")
            names = {post_op.name, f"{post_op.name}_condition"}
            if names & taken:
                raise InvalidArguments(f"post_ops[{index}]: the name {post_op.name!r} is taken by an earlier post-op")
            taken |= names
        named.append(post_op)
    return tuple(named)


def _forms(what: str, forms: Any, cls: type[Quantization]) -> FrozenMap:
    forms = {} if forms is None else forms
    if not isinstance(forms, Mapping) or not all(isinstance(k, str) and isinstance(v, cls) for k, v in forms.items()):
        raise InvalidArguments(
            f"{what} must map argument names to prims.{cls.__name__}, as in {{'src': prims.{cls.__name__}()}}, not "
            f"{forms!r}. The values themselves are passed at execution, as src{cls.SUFFIX}="
        )
    return FrozenMap(forms)


NO_ATTR = Attr()
