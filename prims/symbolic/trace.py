"""`Trace`: one run of a planner on `Size`s, which records its arithmetic and its guards."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from prims.symbolic.tree import Tree

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
Bounds = tuple[float, float]

_MAX_OPERATIONS = 3000  # a longer path is a search, which belongs in a `pure` function
_UNBOUNDED = -math.inf, math.inf
_LEAVES = frozenset({int, bool, float, str, bytes, type(None)})


class _Thread(threading.local):
    trace: "Trace | None" = None


_thread = _Thread()


class Untraceable(BaseException):
    """The planner cannot run on symbols. No handler of a planner's own errors catches it."""


def is_tracing() -> bool:
    return _thread.trace is not None


def is_symbolic(value: object) -> bool:
    """Whether it is a `Size` that could have another value."""
    return type(_resolved(value)) is Size


def pure(function: Function) -> Function:
    """Marks a function that is not traced, but called again for new sizes: a search, or a ranking by a cost model.

    Replays cache its results, so its arguments are hashable. They may hold sizes in tuples and descriptors. Of its
    result, numbers stay symbolic, a plain tuple counts member by member, and a list only as far as it is iterated.
    Anything else is guarded, and so is hashable too.
    """

    cached = functools.lru_cache(maxsize=512)(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return function(*arguments) if (trace := _thread.trace) is None else trace.call(cached, arguments)

    return call  # type: ignore[return-value]


def guarded(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, as a `pure` function gives it, but with no cache."""
    return function(*arguments) if (trace := _thread.trace) is None else trace.call(function, arguments)


class Deferred(NamedTuple):
    """`function(*arguments)`, which is computed when the path is replayed."""

    function: Callable[..., Any]
    arguments: tuple

    def __symbolic__(self) -> tuple[Callable[..., Any], tuple]:
        """How any class that may hold sizes tells a trace to rebuild it."""
        return self.function, self.arguments


class Trace:
    """A context in which this thread records a path of `tree`.

    If it `is_loose`, neither a hash nor text pins a size. That suits a planner whose text is only for people, and which
    loses nothing but work where a lookup misses: a hit compares the keys, and so is guarded.
    """

    def __init__(self, tree: Tree, max_operations: int = _MAX_OPERATIONS, is_loose: bool = False) -> None:
        self.max_operations, self.is_loose = max_operations, is_loose
        self.tree, self.bounds, self._guards = tree, dict[int, Bounds](), dict[int, Any]()
        self._inputs: dict[int, tuple[object, int]] = {}  # by identity
        self._operations = 0

    def __enter__(self) -> Self:
        _thread.trace = self
        return self

    def __exit__(self, *error: object) -> None:
        _thread.trace = None

    def size(self, register: int, value: Any, bounds: Bounds = _UNBOUNDED) -> Any:
        self.bounds.setdefault(register, bounds)
        return Size(self, value, register)

    def know(self, value: object, register: int) -> None:
        """Says that an input holds this object, so that it need not be rebuilt."""
        self._inputs[id(value)] = value, register

    def finish(self, result: object) -> None:
        register = self.register(result)
        self.tree.add_path(self._guards, register)

    def guard(self, register: int, value: Any) -> Any:
        return self._guards.setdefault(register, value)

    def emit(self, function: Callable[..., Any], *operands: Any) -> int:
        return self._instruction(function, *map(self.register, operands))

    def register(self, value: Any) -> int:
        """The register that holds a value, whatever sizes are in it."""
        return self.tree.constant(_concrete(value)) if (register := self._build(value)) is None else register

    def call(self, function: Callable[..., Any], arguments: tuple) -> Any:
        register, values = self._combine(function, arguments, is_hashable=True), _concrete(arguments)
        self.__exit__()
        try:
            result = function(*values)
        except Exception as error:
            raise error if register is None else Untraceable(f"{function.__name__} raised {error!r}") from None
        finally:
            self.__enter__()
        return result if register is None else self._result(register, result)

    def _instruction(self, function: Callable[..., Any], *operands: int) -> int:
        self._operations += 1
        if self._operations > self.max_operations:
            raise Untraceable(f"it takes over {self.max_operations} operations")
        return self.tree.instruction(function, *operands)

    def _result(self, register: int, value: Any) -> Any:
        self.guard(self.tree.instruction(type, register), type(value))
        if type(value) in (int, float):
            return self.size(register, value)
        if type(value) is tuple:
            self.guard(self.tree.instruction(len, register), len(value))
            return tuple([self._member(register, value, index) for index in range(len(value))])
        return self._members(register, value) if type(value) is list else self.guard(register, value)

    def _member(self, register: int, values: Any, index: int) -> Any:
        return self._result(self.tree.instruction(operator.getitem, register, self.register(index)), values[index])

    def _members(self, register: int, values: list) -> Iterator[Any]:
        length, index = self.size(self.tree.instruction(len, register), len(values)), 0
        while index < length:
            yield self._member(register, values, index)
            index += 1

    def _build(self, value: Any, is_hashable: bool = False) -> int | None:
        """None if it is a constant."""
        if type(value) is Size:
            return value.register() if is_symbolic(value) else None
        if type(value) in _LEAVES:
            return None
        if id(value) in self._inputs:
            return self._inputs[id(value)][1]
        return self._combine(*_parts(value), is_hashable)

    def _combine(self, function: Callable[..., Any], members: Sequence[Any], is_hashable: bool) -> int | None:
        registers = [self._build(member, is_hashable) for member in members]
        if registers.count(None) == len(registers):
            return None
        operands = [
            self.tree.constant(_concrete(member), is_hashable) if register is None else register
            for member, register in zip(members, registers, strict=True)
        ]
        return self._instruction(function, *operands)


def _parts(value: Any) -> tuple[Callable[..., Any], Any]:
    """A function, and the arguments from which it builds `value`. An object of any other class is a constant."""
    if hasattr(kind := type(value), "__symbolic__"):
        return value.__symbolic__()
    if isinstance(value, tuple | list):
        return _builder(kind), value  # type: ignore[arg-type]
    if kind is dict:
        return _dict, (*value.values(), tuple(value))
    return kind, ()


@functools.cache
def _builder(kind: type) -> Callable[..., Any]:
    """From the members. A NamedTuple's own constructor takes twice as long."""
    new = tuple.__new__
    return (lambda *members: list(members)) if kind is list else lambda *members: new(kind, members)


def _dict(*values_and_keys: Any) -> dict:
    return dict(zip(values_and_keys[-1], values_and_keys, strict=False))


def _concrete(value: Any) -> Any:
    if type(value) is Size:
        return value.value
    function, members = (type(value), ()) if type(value) in _LEAVES else _parts(value)
    values = [_concrete(member) for member in members]
    return function(*values) if type(value) is Deferred or any(map(operator.is_not, values, members)) else value


def _resolved(value: Any) -> Any:
    """A `Size` as its number, if it is pinned or its trace has ended."""
    if type(value) is Size:
        low, high = value.trace.bounds[value.base]
        if low == high or value.trace is not _thread.trace:
            return value.value
    return value


class Size:
    """The number `scale * register + shift`. Most of a planner's arithmetic stays in that form, and most of its
    comparisons follow from the register's bounds, so neither costs anything when the path is replayed."""

    __slots__ = ("base", "scale", "shift", "trace", "value")
    __array_priority__ = 1000  # so that NumPy's operators defer to ours

    def __init__(self, trace: Trace, value: Any, base: int, scale: int = 1, shift: int = 0) -> None:
        self.trace, self.value, self.base, self.scale, self.shift = trace, value, base, scale, shift

    def register(self) -> int:
        tree, register = self.trace.tree, self.base
        if self.scale != 1:
            register = tree.instruction(operator.mul, register, tree.constant(self.scale))
        return tree.instruction(operator.add, register, tree.constant(self.shift)) if self.shift else register

    def pinned(self) -> Any:
        """Its value, which the path then holds to."""
        if is_symbolic(self):
            base = (self.value - self.shift) // self.scale if type(self.value) is int else self.value
            self.trace.bounds[self.base] = (self.trace.guard(self.base, base),) * 2
        return self.value

    def bit_length(self) -> Any:
        return _apply(int.bit_length, self, bounds=(0, math.inf))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other  # type: ignore[operator]

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]

    def __bool__(self) -> bool:
        return not operator.eq(self, 0)

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def __repr__(self) -> str:
        return repr(self._shown())

    def __hash__(self) -> int:
        return hash(self._shown())

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def _shown(self) -> Any:
        return self.value if self.trace.is_loose else self.pinned()


def _bounds(value: Any) -> Bounds:
    if type(value) is not Size:
        return value, value
    low, high = value.trace.bounds[value.base]
    low, high = (low, high) if value.scale > 0 else (high, low)
    return low * value.scale + value.shift, high * value.scale + value.shift


def _value(value: Any) -> Any:
    return value.value if type(value) is Size else value


def _apply(function: Callable[..., Any], *operands: Any, bounds: Bounds = _UNBOUNDED) -> Any:
    trace, result = _thread.trace, function(*map(_value, operands))
    if trace is None or not any(map(is_symbolic, operands)):
        return result
    register = trace.emit(function, *operands)
    return trace.guard(register, result) if type(result) is bool else trace.size(register, result, bounds)


def _linear(size: Size, value: int, scale: int, shift: int) -> Any:
    return Size(size.trace, value, size.base, scale, shift) if scale else value


def _add(a: Any, b: Any) -> Any:
    if type(a) is not Size:
        a, b = b, a
    if type(b) is not Size:
        return _linear(a, a.value + b, a.scale, a.shift + b)
    if a.base == b.base:
        return _linear(a, a.value + b.value, a.scale + b.scale, a.shift + b.shift)
    return _apply(operator.add, a, b, bounds=tuple(map(operator.add, _bounds(a), _bounds(b))))


def _multiply(a: Any, b: Any) -> Any:
    if type(a) is not Size:
        a, b = b, a
    if type(b) is not Size:
        return _linear(a, a.value * b, a.scale * b, a.shift * b)
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    is_positive = a_low > 0 and b_low > 0
    return _apply(operator.mul, a, b, bounds=(a_low * b_low, a_high * b_high) if is_positive else _UNBOUNDED)


def _divide(a: Any, b: Any) -> Any:
    if type(b) is Size or b <= 0:
        is_positive = _bounds(a)[0] >= 0 and _bounds(b)[0] > 0
        return _apply(operator.floordiv, a, b, bounds=(0, _bounds(a)[1]) if is_positive else _UNBOUNDED)
    if a.scale % b == 0:
        return _linear(a, a.value // b, a.scale // b, a.shift // b)
    low, high = (bound // b if math.isfinite(bound) else bound for bound in _bounds(a))
    return _apply(operator.floordiv, a, b, bounds=(low, high))


def _remainder(a: Any, b: Any) -> Any:
    if type(b) is Size or b <= 0:
        return _apply(operator.mod, a, b)
    return a.shift % b if a.scale % b == 0 else _apply(operator.mod, a, b, bounds=(0, b - 1))


def _less(a: Any, b: Any) -> bool:
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    if a_high < b_low or a_low >= b_high:
        return _value(a) < _value(b)
    if type(a) is type(b) and a.base != b.base:
        return _apply(operator.lt, a, b)
    if type(gap := _add(a, -b)) is not Size:
        return gap < 0
    # That is a test of the register against a constant, which narrows its bounds.
    trace, (low, high) = gap.trace, gap.trace.bounds[gap.base]
    limit = -(gap.shift // gap.scale) if gap.scale > 0 else gap.shift // -gap.scale + 1
    if low < limit <= high:
        is_below = (gap.value < 0) == (gap.scale > 0)
        trace.guard(trace.tree.instruction(operator.lt, gap.base, trace.register(limit)), is_below)
        trace.bounds[gap.base] = (low, limit - 1) if is_below else (limit, high)
    return gap.value < 0


def _equal(a: Any, b: Any) -> bool:
    if type(a) is type(b) and a.base != b.base:
        return _apply(operator.eq, a, b)
    if type(gap := _add(a, -b)) is not Size:
        return gap == 0
    low, high = _bounds(gap)
    if gap.shift % gap.scale or not low <= 0 <= high:
        return False
    if 0 in (low, high):
        return _less(gap, 1) if low == 0 else _less(-1, gap)
    trace, root = gap.trace, -gap.shift // gap.scale
    if trace.guard(trace.tree.instruction(operator.eq, gap.base, trace.register(root)), gap.value == 0):
        trace.bounds[gap.base] = root, root
    return gap.value == 0


_INTEGER_RULES: dict[str, Callable[[Any, Any], Any]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, -b),
    "mul": _multiply,
    "floordiv": _divide,
    "mod": _remainder,
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": lambda a, b: not _less(b, a),
    "ge": lambda a, b: not _less(a, b),
    "eq": _equal,
    "ne": lambda a, b: not _equal(a, b),
}


def _operator(name: str) -> Callable[[Any, Any], Any]:
    function, rule = getattr(operator, f"__{name}__"), _INTEGER_RULES.get(name)

    def apply(a: Any, b: Any) -> Any:
        a, b = _resolved(a), _resolved(b)
        kinds = type(_value(a)), type(_value(b))
        if type(a) is not Size and type(b) is not Size:
            return function(a, b)
        if rule and kinds == (int, int):
            return rule(a, b)
        if _NUMBERS.issuperset(kinds):
            return _apply(function, a, b)
        if name in ("eq", "ne") and not any(hasattr(kind, "dtype") for kind in kinds):
            return name == "ne"  # a number is no tuple, text or None
        return function(*[each.pinned() if type(each) is Size else each for each in (a, b)])

    return apply


_NUMBERS = frozenset({int, bool, float})
for _name in ("lt", "gt", "le", "ge", "eq", "ne"):
    setattr(Size, f"__{_name}__", _operator(_name))
for _name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Size, f"__{_name}__", _forward := _operator(_name))
    setattr(Size, f"__r{_name}__", lambda self, other, apply=_forward: apply(other, self))
