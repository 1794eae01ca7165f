"""Value objects that are safe as cache keys."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar

from prims.errors import InvalidArguments
from prims.memory import DType, MemoryDesc
from prims.memory.derived import derived
from prims.symbolic import Size

V = TypeVar("V")

_EXACT = frozenset({int, str, type(None), DType, MemoryDesc})


class Frozen:
    """A frozen dataclass whose own `__init__` validates and normalizes, then calls `_set`.

    Floats compare by their bits, so 0.0 differs from -0.0 and NaN equals itself.
    """

    FIELDS: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(init=False, eq=False, repr=False)(cls)
        cls.FIELDS = tuple(field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, validated again."""
        return type(self)(**(self.__getstate__() | changes))

    def _set(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    @derived
    def _identity(self) -> tuple[int, tuple]:
        key = (type(self), exact_key([self.__dict__[name] for name in self.FIELDS]))
        return hash(key), key

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, Frozen) else NotImplemented

    def __hash__(self) -> int:
        return self._identity[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.FIELDS}

    def __symbolic__(self) -> tuple[Callable[..., Any], tuple]:
        return _assembler(type(self)), tuple(map(self.__dict__.__getitem__, self.FIELDS))  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"a {type(self).__name__} is frozen: use .replace({name}=...)")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__getstate__().items() if value is not None)
        return f"{type(self).__name__}({fields})"


@functools.cache
def _assembler(cls: type[Frozen]) -> Callable[..., Frozen]:
    """From its fields, unvalidated."""

    def assemble(*fields: Any) -> Frozen:
        (made := object.__new__(cls)).__dict__.update(zip(cls.FIELDS, fields, strict=True))
        return made

    return assemble


class FrozenMap(Mapping[str, V]):
    """A hashable dictionary."""

    def __init__(self, items: Mapping[str, V]) -> None:
        self._items = dict(sorted(items.items()))

    def __getitem__(self, key: str) -> V:
        return self._items[key]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(tuple(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def exact_key(value: Any) -> Hashable:
    """A hashable stand-in for a value or a nested sequence, which tells apart the numbers that `==` confuses."""
    kind = type(value)
    if kind is bool:
        return (bool, True) if value else (bool, False)
    if kind is tuple or kind is list:
        return tuple([item if type(item) in _EXACT else exact_key(item) for item in value])
    if isinstance(value, float):
        return float, value.hex()
    is_array = hasattr(kind, "tolist")  # it may be unhashable, or change after the call
    return exact_key(value.tolist()) if is_array else value


def plain(value: Any) -> Any:
    """A constant that came as an array of any library, as Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def real(name: str, value: Any) -> float:
    """`value` as a Python float, or an error that names the argument."""
    if not isinstance(value, (float, int, numbers.Real)) and not (
        getattr(value, "shape", None) == () and hasattr(value, "__float__")
    ):
        raise InvalidArguments(f"{name} must be a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise InvalidArguments(f"{name} is beyond the range of a float") from None


def integer(name: str, value: Any, least: int | None = None) -> int:
    """`value` as a Python integer, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, (int, Size, numbers.Integral)):
        raise InvalidArguments(f"{name} must be an integer, not {value!r}")
    if least is not None and value < least:  # type: ignore[operator]
        raise InvalidArguments(f"{name} must be at least {least}, not {value}")
    return value if isinstance(value, Size) else int(value)  # type: ignore[return-value]


def flag(name: str, value: Any) -> bool:
    """`value` as a Python bool, or an error that names the argument."""
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise InvalidArguments(f"{name} must be True or False, not {value!r}")
    return bool(value)
