"""What a driver is, and the notations for numbers, dims, types and tags that all drivers share."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from prims.errors import InvalidArguments, Unimplemented, unknown

Dims = tuple[int, ...]
Values = Mapping[str, Any]
"""One parsed value for each option of a driver."""

_TYPES = ("f64", "f32", "bf16", "f16", "f8_e5m2", "f8_e4m3", "s32", "s8", "u8", "s4", "u4", "undef")
_MISSING_TYPES = ("f4_e2m1", "e8m0")


class Option(NamedTuple):
    """`parse` reads one element of the option's list, and raises `InvalidArguments` if it is malformed."""

    parse: Callable[[str], Any]
    default: str = ""


class Driver(NamedTuple):
    """An error from `parse` ends the run. One from `build` is only that case's result, since the product of several
    lists routinely holds combinations that make no sense."""

    name: str
    options: Mapping[str, Option]
    parse: Callable[[str], Any]  # a problem's descriptor
    build: Callable[[Any, Values], dict[str, Any]]  # the fields of a case
    old_spellings: Mapping[str, str] = {}


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise InvalidArguments(f"{text!r} is not an integer")
    return int(text)


def real(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidArguments(f"{text!r} is not a number") from None


def one_of(what: str, names: Iterable[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise unknown(what, text, names)
        return text.lower()

    return parse


data_type = one_of("data type", _TYPES + _MISSING_TYPES)


def boolean(text: str) -> bool:
    return one_of("boolean", ("true", "false", "1", "0"))(text) in ("true", "1")


def fields(text: str, least: int, most: int, separator: str = ":") -> list[str]:
    """`most` fields, of which the absent ones are empty."""
    found = text.split(separator)
    if not least <= len(found) <= most:
        count = least if least == most else f"{least} to {most}"
        raise InvalidArguments(f"{text!r} needs {count} fields separated by {separator!r}, but has {len(found)}")
    return found + [""] * (most - len(found))


def one_or_each(parse: Callable[[str], Any], count: int) -> Callable[[str], list]:
    """For an option with a field for each of `count` tensors, or one for all."""
    return lambda text: [parse(field) for field in (fields(text, count, count) if ":" in text else [text] * count)]


def dims(text: str) -> Dims:
    if not re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", text):
        raise InvalidArguments(f"{text!r} is not a list of sizes such as 2x16x8")
    return tuple(map(int, text.split("x")))


def dims_of_tensors(descriptor: str) -> list[Dims]:
    """The first tensor fixes the rank, and shorter ones are padded on the right, unlike in NumPy."""
    tensors = [dims(text) for text in descriptor.partition("n")[0].removesuffix("_").split(":")]
    return [sizes + (1,) * (len(tensors[0]) - len(sizes)) for sizes in tensors]


def tag(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*", text):
        raise InvalidArguments(f"{text!r} is not a format tag")
    return text


def tensor(sizes: Sequence[int], dtype: str, layout: str = "abx", strides: Dims = ()) -> str:
    """The text that `MemoryDesc.parse` reads."""
    spelled = f"strides={','.join(map(str, strides))}" if strides else _tag_at_rank(layout, len(sizes))
    return f"{'x'.join(map(str, sizes))}:{supported(dtype)}:{spelled}"


def product_tensors(sizes: Mapping[str, Dims], values: Values) -> dict[str, str]:
    """src, weights and dst, with the types and layouts that `PRODUCT_OPTIONS` give them."""
    found = {}
    for (theirs, ours), dtype, strides in zip(PRODUCT_TENSORS.items(), values["dt"], values["strides"], strict=True):
        layout = values[f"{theirs[0]}tag"]
        if strides and layout not in ("any", "undef"):
            raise InvalidArguments(f"{ours} has both strides and the tag {layout}")
        found[ours] = tensor(sizes[ours], dtype, layout, strides)
    return found


def masked(sizes: Dims, mask: int) -> Dims:
    """The dims of an operand that broadcasts along every axis whose bit is clear."""
    return tuple(size if mask >> axis & 1 else 1 for axis, size in enumerate(sizes))


def supported(dtype: str) -> str:
    if dtype in _MISSING_TYPES:
        raise Unimplemented(f"prims has no type {dtype}")
    return dtype


def _tag_at_rank(layout: str, rank: int) -> str:
    """In a meta-tag such as aBx16b, x stands for the axes after the last one named, and absent axes are dropped."""
    if layout == "undef":
        return "any"
    if "x" not in layout:
        return layout
    letters = "".join(chr(ord("a") + axis) for axis in range(rank))
    first = max([2, *(ord(char) - ord("a") + 1 for char in layout.lower() if char.isalpha() and char != "x")])
    parts = re.findall(r"[0-9]*[A-Za-z]", "abx" if layout == "x" else layout)
    return "".join(letters[first:] if part == "x" else part * (part[-1].lower() in letters) for part in parts)


def _strides(text: str) -> list[Dims]:
    return [dims(field) if field else () for field in fields(text, 3, 3)]


PRODUCT_TENSORS = {"src": "src", "wei": "weights", "dst": "dst"}
PRODUCT_OPTIONS = {
    "dt": Option(one_or_each(data_type, 3), "f32"),
    **dict.fromkeys(("stag", "wtag", "dtag"), Option(tag, "any")),
    "strides": Option(_strides, "::"),
    "bia-dt": Option(data_type, "undef"),
}
