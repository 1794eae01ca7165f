"""`prims.QuantizedWeights`: a quantized matrix and its scales, as one argument."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import numpy
from numpy.typing import NDArray

from prims import ops
from prims.errors import InvalidArguments
from prims.io.reordering import reorder
from prims.kinds.attr import NO_ATTR, Attr, Quantization, Scale, ZeroPoint
from prims.kinds.gemm.matmul import k_major
from prims.kinds.operation import Operation
from prims.memory import DType, DTypeLike, Memory, MemoryDesc
from prims.ops._call import Bundle, Describe, StandIn, desc_of

_KINDS = ("matmul", "grouped_matmul", "gated_mlp", "moe")  # whose weights are [..., K, N]

Form = TypeVar("Form", bound=Quantization)


class _Parts(NamedTuple):
    values: Any
    scales: Any
    zero_points: Any = None
    global_scale: Any = None
    order: Any = None


class QuantizedWeights(_Parts, Bundle):
    """The matrix `(values - zero_points) * scales * global_scale` of shape [..., K, N], which `matmul` takes as it is.

    `scales` and `zero_points` are row-major and have the rank of `values`, with one element for each block of it.
    `global_scale` is one f32. With an `order`, row i of `values` multiplies the input `order[i]`.
    It is a named tuple of arrays, so `prims.jit` takes it as it takes any.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that NumPy leaves `x @ weights` to it

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def dtype(self) -> DType:
        """Of `values`."""
        return desc_of("values", self.values).dtype

    def to(self, engine: Any) -> Self:
        """The same weights on the device of `engine`."""
        return self.map(lambda part: _memory(part).to(engine))

    def dequantize(self, dtype: DTypeLike = "f32") -> Any:
        """The matrix that it stands for, as a row-major array on its device."""
        attr = with_forms(NO_ATTR, "src", self.shape, _desc(self.scales), _desc(self.zero_points))
        values = {"src_scale": self.scales} | ({} if self.zero_points is None else {"src_zero_point": self.zero_points})
        is_last = self.global_scale is None
        result = ops.reorder(self.values, "row_major", dtype=dtype if is_last else "f32", attr=attr, **values)
        if not is_last:
            result = ops.binary(result, self.global_scale, "mul", dtype=dtype)
        if self.order is not None:
            result = ops.scatter(result, self.order, -2, out=ops.reorder(result))
        return result.to_array() if isinstance(result, Memory) else result

    def columns(self, index: slice) -> Self:
        """A copy of some outputs, such as the gate's half of a fused projection."""
        if not isinstance(index, slice):
            raise InvalidArguments(f"columns takes a slice, such as slice(0, None, 2), not {index!r}")
        return self._combined([self], lambda arrays: arrays[0][..., index, :], self.global_scale, self.order)

    @classmethod
    def concat(cls, weights: Sequence[Self]) -> Self:
        """A copy with the outputs of all, for projections of one input."""
        _require_alike(weights, "concat", lambda each: each.shape[:-1])
        is_shared = _are_equal(each.order for each in weights)
        weights = _with_one_global_scale(weights if is_shared else [each._unordered() for each in weights])
        return cls._combined(weights, lambda arrays: numpy.concatenate(arrays, -2), *weights[0][-2:])

    @classmethod
    def stack(cls, weights: Sequence[Self]) -> Self:
        """A copy of shape [G, K, N], for experts that are stored one by one."""
        _require_alike(weights, "stack", lambda each: each.shape)
        weights = _with_one_global_scale([each._unordered() for each in weights])
        return cls._combined(weights, numpy.stack, weights[0].global_scale, None)

    @property
    def T(self) -> NoReturn:
        raise InvalidArguments(
            "quantized weights are [K, N] already, so matmul takes them with no .T. Checkpoint.weights gives any "
            "layer's weights that way"
        )

    def __rmatmul__(self, src: Any) -> Any:
        return ops.matmul(src, self)

    def __repr__(self) -> str:
        parts = [f"{name} {desc_of(name, part)}" for name, part in self._asdict().items() if part is not None]
        return f"<prims.QuantizedWeights {', '.join(parts)}>"

    def map(self, function: Callable[[Any], Any]) -> Self:
        return type(self)(*[None if part is None else function(part) for part in self])

    def expand(
        self, name: str, describe: Describe, arrays: dict[str, Any], attr: Attr | None, options: dict[str, Any]
    ) -> tuple[Describe, Attr]:
        if not isinstance(attr := NO_ATTR if attr is None else attr, Attr):
            raise InvalidArguments(f"attr must be a prims.Attr, not a {type(attr).__name__}")
        if not name.startswith("weights"):
            raise InvalidArguments(f"{name} cannot be quantized weights: pass their .dequantize()")
        values, scales, zero_points, global_scale, order = self
        if order is not None:
            if name != "weights":
                raise InvalidArguments(f"{name} has its rows in another order (desc_act): multiply by it with matmul")
            arrays["src"] = _gathered(arrays.get("src"), order, attr, options)
        extra = {} if zero_points is None else {f"{name}_zero_point": zero_points}
        if global_scale is not None and name == "weights" and "src" not in attr.scales:
            attr, extra["src_scale"] = _with_src_scale(attr), global_scale  # a factor of the sum may as well be src's
        elif global_scale is not None:
            scales = self._folded(**options).scales
        extra[f"{name}_scale"] = scales
        if not arrays.keys().isdisjoint(extra):
            clash = min(extra.keys() & arrays.keys())
            raise InvalidArguments(f"{name} holds its own scales and zero points, so leave out {clash}")
        arrays[name] = values
        arrays |= extra
        return _for_matrices(describe), with_forms(attr, name, values.shape, _desc(scales), _desc(zero_points))

    def _folded(self, **options: Any) -> Self:
        """With the global scale in the others, which become f32."""
        if self.global_scale is None:
            return self
        scales = ops.binary(ops.reorder(self.scales, dtype="f32", **options), self.global_scale, "mul", **options)
        return self._replace(scales=scales, global_scale=None)

    def _unordered(self) -> Self:
        """With the rows where their inputs are. Groups are then no runs, so every row has its own scales."""
        if self.order is None:
            return self
        rows, device = numpy.argsort(_values(self.order)), _memory(self.values).device

        def moved(part: Any) -> Memory:
            values = _values(part).take(rows * part.shape[-2] // len(rows), axis=-2)
            return filled(MemoryDesc(values.shape, _memory(part).desc.dtype), values).to(device)

        zero_points = None if self.zero_points is None else moved(self.zero_points)
        return type(self)(moved(self.values), moved(self.scales), zero_points, self.global_scale)

    @classmethod
    def _combined(
        cls, weights: Sequence[Self], combine: Callable[[list[NDArray]], NDArray], global_scale: Any, order: Any
    ) -> Self:
        """`combine` works on arrays of shape [..., N, something], in which an output is a row."""
        first = weights[0]

        def per_column(parts: list[Any]) -> Memory:
            arrays, rows = [], math.lcm(*(part.shape[-2] for part in parts))
            for each, part in zip(weights, parts, strict=True):
                values = _values(part)
                for axis, size in enumerate((*each.shape[:-2], rows, each.shape[-1])):
                    values = values.repeat(size // values.shape[axis], axis)
                arrays.append(values.swapaxes(-1, -2))
            values = combine(arrays).swapaxes(-1, -2)
            return filled(MemoryDesc(values.shape, _memory(parts[0]).desc.dtype), values)

        zeros = [each.zero_points for each in weights]
        if some := [part for part in zeros if part is not None]:
            none = numpy.zeros((1,) * len(first.shape), _memory(some[0]).desc.dtype.numpy)
            zeros = [Memory.of(none) if part is None else part for part in zeros]
        values = from_rows(combine([_rows(each.values) for each in weights]), first.dtype)
        parts = per_column([each.scales for each in weights]), per_column(zeros) if some else None
        return cls(values, *parts, global_scale, order).to(_memory(first.values).device)


def filled(desc: MemoryDesc, values: NDArray) -> Memory:
    """A host copy of `values`."""
    memory = Memory(desc, numpy.zeros(desc.nbytes, numpy.uint8))
    memory.assign(values)
    return memory


def from_rows(rows: NDArray, dtype: DType) -> Memory:
    """The K-major [..., K, N] whose bytes are those of `rows`, which has a row for each output."""
    raw = numpy.ascontiguousarray(rows).view(numpy.uint8)
    *batch, columns, length = raw.shape
    return Memory(k_major(MemoryDesc((*batch, 8 * length // dtype.bits, columns), dtype)), raw)


def _rows(values: Any) -> NDArray:
    """The inverse of `from_rows`."""
    memory = _memory(values)
    *batch, k, columns = memory.shape
    if k * memory.desc.dtype.bits % 8:
        raise InvalidArguments(f"4-bit weights need an even K to be sliced or joined, but theirs is {k}")
    return reorder(memory.host_bytes(), memory.desc, k_major(memory.desc)).reshape(*batch, columns, -1)


def _desc(part: Any) -> Any:
    return part.desc if type(part) is Memory else None if part is None else desc_of("a part of quantized weights", part)


def _memory(part: Any) -> Memory:
    if isinstance(part, StandIn):
        raise InvalidArguments("slice, join or move quantized weights before prims.constant, and outside prims.jit")
    return Memory.of(part)


def _values(part: Any) -> NDArray:
    return _memory(part).to_numpy()


def _are_equal(parts: Iterable[Any]) -> bool:
    return len({None if part is None else _values(part).tobytes() for part in parts}) == 1


def _with_one_global_scale(weights: Sequence[Any]) -> Sequence[Any]:
    return weights if _are_equal(each.global_scale for each in weights) else [each._folded() for each in weights]


def _require_alike(weights: Sequence[Any], action: str, dims: Callable[[QuantizedWeights], tuple]) -> None:
    if not weights or not all(isinstance(each, QuantizedWeights) for each in weights):
        raise InvalidArguments(f"{action} takes a list of one or more QuantizedWeights")

    def form(each: QuantizedWeights) -> tuple:
        return dims(each), each.dtype, desc_of("scales", each.scales).dtype, each.global_scale is None

    if other := next((each for each in weights if form(each) != form(weights[0])), None):
        raise InvalidArguments(f"cannot {action} {weights[0]!r} and {other!r}: their shapes or types differ")


def _gathered(src: Any, order: Any, attr: Attr, options: dict[str, Any]) -> Any:
    desc = desc_of("src", src)
    if desc.dims[-1:] != order.shape:
        raise InvalidArguments(f"K differs: src is {desc.dims}, but weights has {order.shape[0]} rows")
    for forms in (attr.scales, attr.zero_points):
        if "src" in forms and desc.ndim - 1 in forms["src"].varying_axes("src", desc):
            raise InvalidArguments(
                "weights has its rows in another order (desc_act), so src cannot have groups along K"
            )
    return ops.gather(src, order, -1, **options)


@functools.lru_cache(maxsize=256)
def _with_src_scale(attr: Attr) -> Attr:
    return attr.replace(scales={**attr.scales, "src": Scale()})


@functools.lru_cache(maxsize=1024)
def with_forms(attr: Attr, name: str, dims: tuple[int, ...], scales: MemoryDesc, zeros: MemoryDesc | None) -> Attr:
    if name in attr.scales or name in attr.zero_points:
        raise InvalidArguments(f"{name} holds its own scales and zero points, so leave them out of attr")
    zero_points = {} if zeros is None else {name: _form(ZeroPoint, dims, zeros)}
    scale = {name: _form(Scale, dims, scales)}
    return attr.replace(scales={**attr.scales, **scale}, zero_points={**attr.zero_points, **zero_points})


def _form(cls: type[Form], dims: tuple[int, ...], values: MemoryDesc) -> Form:
    if values.ndim != len(dims) or any(
        count < 1 or size % count for size, count in zip(dims, values.dims, strict=True)
    ):
        raise InvalidArguments(f"a {cls.__name__} of shape {values.dims} does not cut weights {dims} into equal blocks")
    axes = [axis for axis, count in enumerate(values.dims) if count > 1]
    return cls(axes, [dims[axis] // values.dims[axis] for axis in axes], values.dtype)


@functools.cache
def _for_matrices(describe: Describe) -> Describe:
    """An inner product would take a square matrix for its transpose."""

    def checked(*arguments: Any) -> Operation:
        if (op := describe(*arguments)).kind not in _KINDS:
            raise InvalidArguments(f"quantized weights are [K, N], for {', '.join(_KINDS)}, and not for {op.kind}")
        return op

    return checked
