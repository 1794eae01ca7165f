"""What a driver is, and the notations for numbers, dims, types and tags that all drivers share."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from prims.errors import InvalidArguments, Unimplemented, unknown
from prims.memory.tags import MAX_RANK

Dims = tuple[int, ...]
Values = Mapping[str, Any]
"""One parsed value for each option of a driver."""

_TYPES = ("f64", "f32", "bf16", "f16", "f8_e5m2", "f8_e4m3", "f4_e2m1", "e8m0", "s32", "s8", "u8", "s4", "u4", "undef")
_MISSING_TYPES = ("f4_e3m0",)

PROPS = {"fwd_b": "forward_training", "fwd_d": "forward_training", "fwd_i": "forward_inference"}
PROPS |= {"bwd_d": "backward_data", "bwd_w": "backward_weights", "bwd_wb": "backward_weights", "bwd_dw": "backward"}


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
    build: Callable[[Any, Values], dict[str, Any]]  # the fields of a case, and under "pinned" any values of inputs
    old_spellings: Mapping[str, str] = {}


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise InvalidArguments(f"{text!r} is not an integer")
    return int(text)


def count(text: str) -> int:
    if integer(text) < 0:
        raise InvalidArguments(f"{text} is negative")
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


def algorithm(prefix: str, names: Iterable[str]) -> Callable[[str], str]:
    """One of `names`, with or without the `prefix` that the library's long form has."""
    return lambda text: one_of("algorithm", names)(text.lower().removeprefix(prefix))


data_type = one_of("data type", _TYPES + _MISSING_TYPES)


def boolean(text: str) -> bool:
    return one_of("boolean", ("true", "false", "1", "0"))(text) in ("true", "1")


def fields(text: str, minimum: int, maximum: int, separator: str = ":") -> list[str]:
    """`maximum` fields, of which the absent ones are empty."""
    found = text.split(separator)
    if not minimum <= len(found) <= maximum:
        count = minimum if minimum == maximum else f"{minimum} to {maximum}"
        raise InvalidArguments(f"{text!r} needs {count} fields separated by {separator!r}, but has {len(found)}")
    return found + [""] * (maximum - len(found))


def one_or_each(parse: Callable[[str], Any], count: int) -> Callable[[str], list]:
    """For an option with a field for each of `count` tensors, or one for all."""
    return lambda text: [parse(field) for field in (fields(text, count, count) if ":" in text else [text] * count)]


def several(parse: Callable[[str], Any]) -> Callable[[str], list]:
    return lambda text: [parse(field) for field in text.split(":")]


def dims(text: str) -> Dims:
    if not re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", text):
        raise InvalidArguments(f"{text!r} is not a list of sizes such as 2x16x8")
    return tuple(map(int, text.split("x")))


def dims_of_tensors(descriptor: str, count: int | None = None, may_grow: bool = False) -> list[Dims]:
    """The first tensor fixes the rank, and shorter ones are padded on the right, unlike in NumPy."""
    found = [dims(text) for text in descriptor.partition("n")[0].removesuffix("_").split(":")]
    if count not in (None, len(found)):
        wanted = ("one tensor", "two tensors", "three tensors")[count - 1]
        raise InvalidArguments(f"it needs the sizes of {wanted}, as in {':'.join(['16x16'] * count)}")
    if len(longest := max(found, key=len)) > len(found[0]) and not may_grow:
        raise InvalidArguments(f"the first tensor has {len(found[0])} dims, but a later one has {len(longest)}")
    return [sizes + (1,) * (len(found[0]) - len(sizes)) for sizes in found]


def one_tensor(descriptor: str) -> Dims:
    return dims_of_tensors(descriptor, 1)[0]


def tag(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*", text):
        raise InvalidArguments(f"{text!r} is not a format tag")
    return text


def tensor(sizes: Sequence[int], dtype: str, layout: str = "abx", strides: Dims = ()) -> str:
    """The text that `MemoryDesc.parse` reads."""
    spelled = f"strides={','.join(map(str, strides))}" if strides else _tag_at_rank(layout, len(sizes))
    return f"{'x'.join(map(str, sizes))}:{supported(dtype)}:{spelled}"


def tensors(
    sizes: Mapping[str, Dims], types: Sequence[str], layouts: Sequence[str], strides: Sequence[Dims] = ()
) -> dict[str, str]:
    """Each of `sizes` with the type, the layout and the strides at its position."""
    found = {}
    for name, dtype, layout, steps in zip(sizes, types, layouts, strides or [()] * len(sizes), strict=True):
        if steps and layout not in ("any", "undef", "abx"):
            raise InvalidArguments(f"{name} has both strides and the tag {layout}")
        found[name] = tensor(sizes[name], dtype, layout, steps)
    return found


def gemm_tensors(sizes: Mapping[str, Dims], values: Values) -> dict[str, str]:
    """src, weights and dst, as `GEMM_OPTIONS` describe them."""
    return tensors(sizes, values["dt"], [values[name] for name in ("stag", "wtag", "dtag")], values["strides"])


def src_and_type(sizes: Dims, values: Values) -> dict[str, str]:
    """For a driver whose one `--dt` is dst's type too, whatever prims would infer."""
    return {"src": tensor(sizes, values["dt"], values["tag"]), "dst_dtype": values["dt"]}


def src_and_dst(src: Dims, dst: Dims, values: Values) -> dict[str, str]:
    """As `SRC_AND_DST` describes them."""
    types, layouts = (values["sdt"], values["ddt"]), (values["stag"], values["dtag"])
    return tensors({"src": src, "dst": dst}, types, layouts, values.get("strides", ()))


def with_batch(sizes: Dims, values: Values) -> Dims:
    return values["mb"] or sizes[0], *sizes[1:]


def prop(values: Values) -> str:
    return PROPS[values["dir"]]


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
    letters = "".join(chr(ord("a") + axis) for axis in range(min(rank, MAX_RANK)))
    first = max([2, *(ord(char) - ord("a") + 1 for char in layout.lower() if char.isalpha() and char != "x")])
    parts = re.findall(r"[0-9]*[A-Za-z]", "abx" if layout == "x" else layout)
    return "".join(letters[first:] if part == "x" else part * (part[-1].lower() in letters) for part in parts)


def direction(default: str = "FWD_D") -> dict[str, Option]:
    return {"dir": Option(one_of("direction", PROPS), default)}


def strides(count: int) -> Option:
    return Option(
        lambda text: [dims(field) if field else () for field in fields(text, count, count)], ":" * (count - 1)
    )


def _tag_pair(text: str) -> list[str]:
    first, second = fields(text, 1, 2)
    return [tag(first), tag(second or "any")]


AXIS = {"axis": Option(integer, "1")}
BATCH = {"mb": Option(count, "0")}
IN_PLACE = {"inplace": Option(boolean, "false")}
TAG_PAIR = Option(_tag_pair, "abx:any")
TYPE_PAIR = Option(one_or_each(data_type, 2), "f32")
TYPE_AND_TAG = {"dt": Option(data_type, "f32"), "tag": Option(tag, "abx")}
SRC_AND_DST = dict.fromkeys(("sdt", "ddt"), Option(data_type, "f32")) | {"stag": Option(tag, "abx")}
SRC_AND_DST |= {"dtag": Option(tag, "any")}
GEMM_TENSORS = {"src": "src", "wei": "weights", "dst": "dst"}
GEMM_OPTIONS = {
    "dt": Option(one_or_each(data_type, 3), "f32"),
    **dict.fromkeys(("stag", "wtag", "dtag"), Option(tag, "any")),
    "strides": strides(3),
    "bia-dt": Option(data_type, "undef"),
}
