"""What a traced function computes with: the traced tensor, the constant, and the operators that both have."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy

from prims import ops
from prims.dispatch.execution.arguments import as_argument
from prims.errors import InvalidArguments
from prims.graph.nodes import Literal, Value
from prims.graph.reference import viewed
from prims.graph.views import Permute, Reshape, Slice, View, at_origin
from prims.kinds.operation import axis_index
from prims.memory import DType, DTypeLike, Memory, MemoryDesc, dtypes
from prims.memory.libraries import Library
from prims.memory.reshape import infer_dims
from prims.ops._call import Bundle, StandIn, tracing


def _binary(alg: str, is_reflected: bool = False, dtype: DTypeLike = None) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return ops.binary(other, self, alg, dtype=dtype) if is_reflected else ops.binary(self, other, alg, dtype=dtype)

    return method


def _logical(alg: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if (result := ops.binary(self, other, alg)).dtype != dtypes.boolean and isinstance(result, Tensor):
            raise InvalidArguments(f"&, | and ^ take booleans, but these tensors promote to {result.dtype}")
        return result

    return method


def _in_place(alg: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return ops.binary(self, other, alg, out=self)

    return method


class Tensor(StandIn):
    """Each operator is a call of `prims.ops`, and each view is as in NumPy."""

    __add__, __radd__, __iadd__ = _binary("add"), _binary("add", True), _in_place("add")
    __sub__, __rsub__, __isub__ = _binary("sub"), _binary("sub", True), _in_place("sub")
    __mul__, __rmul__, __imul__ = _binary("mul"), _binary("mul", True), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _binary("div"), _binary("div", True), _in_place("div")
    __lt__, __le__, __eq__ = (_binary(alg, dtype="bool") for alg in ("lt", "le", "eq"))  # type: ignore[assignment]
    __gt__, __ge__, __ne__ = (_binary(alg, dtype="bool") for alg in ("gt", "ge", "ne"))  # type: ignore[assignment]
    __and__ = __rand__ = _logical("min")
    __or__ = __ror__ = _logical("max")
    __xor__ = __rxor__ = _logical("ne")
    __hash__ = object.__hash__

    @property
    def shape(self) -> tuple[int, ...]:
        return self.desc.dims

    @property
    def dtype(self) -> DType:
        return self.desc.dtype

    @property
    def ndim(self) -> int:
        return self.desc.ndim

    @property
    def size(self) -> int:
        return self.desc.size

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    def astype(self, dtype: DTypeLike) -> Any:
        return ops.reorder(self, dtype=dtype)

    def reshape(self, *shape: Any) -> Self:
        dims = infer_dims(_integers("shape", shape), self.shape)
        return self if dims == self.shape else self._viewed(Reshape(dims))

    def transpose(self, *axes: Any) -> Self:
        given = _integers("axes", axes) if axes else range(self.ndim)[::-1]
        order = tuple([axis_index("axis", axis, self.shape) for axis in given])
        if sorted(order) != list(range(self.ndim)):
            raise InvalidArguments(f"axes {tuple(given)} is not a permutation of the axes of dims {self.shape}")
        return self if list(order) == sorted(order) else self._viewed(Permute(order))

    def swapaxes(self, first: int, second: int) -> Self:
        order = list(range(self.ndim))
        first, second = (axis_index("axis", axis, self.shape) for axis in (first, second))
        order[first], order[second] = second, first
        return self.transpose(order)

    def __getitem__(self, index: Any) -> Self:
        ranges, dims = _basic_index(index if isinstance(index, tuple) else (index,), self.shape)
        is_whole = all(span == range(size) for span, size in zip(ranges, self.shape, strict=True))
        return (self if is_whole else self._viewed(Slice(ranges))).reshape(dims)

    def __setitem__(self, index: Any, value: Any) -> None:
        part = self[index]
        if isinstance(value, int | float | numpy.number | numpy.bool_):
            value = Constant(Literal.number(value, self.dtype))
        if tracing.tracer is None:
            self.array(None)
            raise InvalidArguments("a constant cannot be written")
        ops.reorder(tracing.tracer.lift("the assigned value", value).broadcast_to(part.shape), out=part)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no dims has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __neg__(self) -> Any:
        return ops.eltwise(self, "linear", -1.0, -0.0)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Any:
        return ops.eltwise(self, "abs")

    def __invert__(self) -> Any:
        if self.dtype != dtypes.boolean:
            raise InvalidArguments(f"~ takes booleans, but this tensor is {self.dtype}")
        return ops.binary(self, False, "eq")

    def __pow__(self, exponent: float) -> Any:
        if isinstance(exponent, StandIn):
            raise InvalidArguments("the exponent of ** must be a number: write exp(y * log(x)) with prims.ops.eltwise")
        return ops.eltwise(self, "square") if exponent == 2 else ops.eltwise(self, "pow", 1.0, exponent)

    def __matmul__(self, other: Any) -> Any:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return ops.matmul(other, self)

    def __array_ufunc__(self, ufunc: numpy.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """An operator whose left side is an array of NumPy or CuPy arrives here."""
        if method != "__call__" or ufunc.__name__ not in _REFLECTED or keywords or inputs[1] is not self:
            self._refuse(f"be passed to {ufunc.__name__}", "call a function of prims.ops instead")
        return getattr(self, _REFLECTED[ufunc.__name__])(inputs[0])

    def __array_function__(self, function: Any, *ignored: Any) -> NoReturn:
        self._refuse(f"be passed to {function.__module__}.{function.__name__}", "call a function of prims.ops instead")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and not kwargs and isinstance(args[1], Tensor) and function.__name__ in _REFLECTED:
            return getattr(args[1], _REFLECTED[function.__name__])(args[0])
        raise InvalidArguments(f"PyTorch's {function.__name__} cannot be traced: call a function of prims.ops instead")

    def __array__(self, *ignored: Any, **options: Any) -> NoReturn:
        self._refuse("become an array", "compute with prims.ops, and return the tensor to get its array")

    __dlpack__ = __dlpack_device__ = __array__

    def __bool__(self) -> NoReturn:
        self._refuse("decide a branch", 'pick with prims.ops.binary(a, b, "select", src2=condition), or branch outside')

    def __float__(self) -> NoReturn:
        self._refuse("become a number", "keep it as a tensor, or pass a Python number, which is fixed in the trace")

    __int__ = __index__ = item = tolist = __float__

    def _viewed(self, view: View) -> Self:
        raise NotImplementedError

    def _refuse(self, action: str, advice: str) -> NoReturn:
        raise NotImplementedError


_REFLECTED = {
    "add": "__radd__",
    **dict.fromkeys(("subtract", "sub"), "__rsub__"),
    **dict.fromkeys(("multiply", "mul"), "__rmul__"),
    **dict.fromkeys(("divide", "true_divide", "div"), "__rtruediv__"),
    **dict.fromkeys(("less", "lt"), "__gt__"),
    **dict.fromkeys(("less_equal", "le"), "__ge__"),
    **dict.fromkeys(("greater", "gt"), "__lt__"),
    **dict.fromkeys(("greater_equal", "ge"), "__le__"),
    **dict.fromkeys(("equal", "eq"), "__eq__"),
    **dict.fromkeys(("not_equal", "ne"), "__ne__"),
    **dict.fromkeys(("bitwise_and", "__and__"), "__rand__"),
    **dict.fromkeys(("bitwise_or", "__or__"), "__ror__"),
    "matmul": "__rmatmul__",
}


class Storage:
    """What an array's memory would be. A write gives it a new value, which all of its views then see."""

    def __init__(self, tracer: object, value: Value) -> None:
        self.tracer, self.value, self.desc = tracer, value, value.desc
        self.is_constant = self.is_written = False


class Traced(Tensor):
    """A tensor while its function is traced. It has a shape, a type and a layout, and no values."""

    def __init__(self, storage: Storage, views: tuple[View, ...] = (), located: MemoryDesc | None = None) -> None:
        self.storage, self.views, self.located = storage, views, located or storage.desc
        self.desc = at_origin(self.located)

    def broadcast_to(self, shape: Sequence[int]) -> "Traced":
        return tracer_of(self).broadcast(self, tuple(shape))

    def array(self, beside: Memory | None) -> NoReturn:
        raise leaked()

    @property
    def key(self) -> NoReturn:
        raise leaked()

    def __repr__(self) -> str:
        return f"<traced {self.desc}>"

    def _viewed(self, view: View) -> "Traced":
        return tracer_of(self).view(self, view)

    def _refuse(self, action: str, advice: str) -> NoReturn:
        raise InvalidArguments(f"a traced tensor has no values until the graph runs, so it cannot {action}: {advice}")


class Constant(Tensor):
    """A snapshot of an array, on the host. Outside a trace, `prims.ops` takes it as a read-only array."""

    def __init__(self, literal: Literal, views: tuple[View, ...] = (), home: tuple[Library, int] | None = None) -> None:
        self.literal, self.views, self._home = literal, views, home
        self._arrays: dict[tuple[Library, int], Any] = {}
        desc = literal.desc
        for view in views:
            desc = view.hint(desc)
        self.desc = desc.like()

    def array(self, beside: Memory | None) -> Any:
        place = self._home if beside is None else (beside.library, beside.device)
        assert place is not None
        if place not in self._arrays:
            memory = Memory.allocate(self.desc, *place)
            memory.assign(viewed(self.literal.memory.to_numpy(), self.views))
            self._arrays[place] = memory.read_only()
        return self._arrays[place]

    @property
    def key(self) -> Hashable:
        return self.literal, self.views

    def __repr__(self) -> str:
        return f"<prims.constant {self.desc}>"

    def __reduce__(self) -> tuple:
        return _restore, (self.literal, self.views)

    def _viewed(self, view: View) -> "Constant":
        return Constant(self.literal, (*self.views, view), self._home)

    def _refuse(self, action: str, advice: str) -> NoReturn:
        raise InvalidArguments(f"a prims.constant cannot {action}: use the array that it was made from")


def constant(array: Any) -> Any:
    """A snapshot of `array`, which may be on any device. What a graph computes from constants alone, it computes once.

    So a constant weight is folded, converted and packed ahead of time. Later changes to `array` are not seen.
    """
    if isinstance(array, Constant):
        return array
    if isinstance(array, Bundle):
        return array.map(constant)
    if isinstance(array, Traced):
        raise InvalidArguments(
            "a traced tensor has no values to keep: call prims.constant outside, and pass the result"
        )
    memory = as_argument("the constant", numpy.asarray(array) if isinstance(array, numpy.generic) else array)
    if tracing.tracer is not None:
        tracing.tracer.require_unwritten(memory)
    return Constant(Literal.of(memory), home=(memory.library, memory.device))


def tracer_of(tensor: Traced) -> Any:
    if tensor.storage.tracer is not tracing.tracer:
        raise leaked()
    return tracing.tracer


def leaked() -> InvalidArguments:
    return InvalidArguments(
        "this tensor belongs to a trace that has ended, or runs in another thread: return it from the traced function"
    )


def _restore(literal: Literal, views: tuple[View, ...]) -> Constant:
    return Constant(literal, views, (literal.memory.library, literal.memory.device))


def _integers(name: str, values: Sequence[Any]) -> tuple[int, ...]:
    values = values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InvalidArguments(f"{name} must be integers, not {values!r}") from None


def _basic_index(index: tuple, shape: tuple[int, ...]) -> tuple[tuple[range, ...], tuple[int, ...]]:
    """A range for each axis, and the dims once integers have dropped theirs and None has added some."""
    for item in index:
        is_integer = isinstance(item, int | numpy.integer) and not isinstance(item, bool)
        if not (is_integer or item is None or item is ... or isinstance(item, slice)):
            raise InvalidArguments(
                f"an index must be an integer, a slice, None or ..., not a {type(item).__name__}: use prims.ops.gather"
            )
    ellipses = [position for position, item in enumerate(index) if item is ...]
    spare = len(shape) - sum(item is not None and item is not ... for item in index)
    if spare < 0 or len(ellipses) > 1:
        raise InvalidArguments(f"the index {index} has too many entries for dims {shape}")
    position = ellipses[0] if ellipses else len(index)
    ranges: list[range] = []
    dims = []
    for item in (*index[:position], *[slice(None)] * spare, *index[position + 1 :]):
        if item is None:
            dims.append(1)
            continue
        size = shape[len(ranges)]
        if isinstance(item, slice):
            ranges.append(range(size)[item])
            dims.append(len(ranges[-1]))
        elif -size <= item < size:
            ranges.append(range(start := int(item) % size, start + 1))
        else:
            raise InvalidArguments(f"the index {item} is out of range for axis {len(ranges)} of dims {shape}")
    return tuple(ranges), tuple(dims)
