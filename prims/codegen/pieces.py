"""Putting generated declarations above a kernel file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy

from prims.dispatch.plan import Launch, Struct, Value
from prims.memory import DType


class Piece(NamedTuple):
    """A kernel parameter whose type is generated."""

    type: str  # a C++ type, or the braces of a struct definition
    value: Value
    headers: tuple[str, ...] = ("common/tensor.cuh",)  # what the type needs
    reads: tuple[frozenset[int], ...] = ()  # for each tensor that it reads, the axes along which that varies


class Type(NamedTuple):
    """A C++ type, as a constant."""

    text: str


Parameter: TypeAlias = Piece | Value
Constant: TypeAlias = bool | int | DType | Type | Piece

WIDE_INT = Type("WideInt")  # of "common/numbers/wide_int.cuh"


def type_name(dtype: DType | Type) -> str:
    """The storage type in "common/types.cuh"."""
    return dtype.text if isinstance(dtype, Type) else "boolean" if dtype.name == "bool" else dtype.name


def scalar(value: float, type: DType | Type) -> Value:
    """A launch argument of a float type, or of `WIDE_INT`. Constants are real, so a complex type gives its parts'."""
    if isinstance(type, Type):
        return Struct((numpy.uint64(int(value) % 2**64 if math.isfinite(value) else 0), numpy.float64(value)))
    with numpy.errstate(over="ignore"):
        return type.component.numpy.type(value)


def source(kernel: str, declarations: Mapping[str, Constant]) -> str:
    """Declares each name, then appends `kernel`: the name of a file in `prims.kernels`, or kernel text itself."""
    headers, lines = {"common/types.cuh": None}, ["using namespace prims;"]
    for name, value in declarations.items():
        if isinstance(value, Piece):
            headers |= dict.fromkeys(value.headers)
            lines.append(f"struct {name} {value.type};" if value.type[0] == "{" else f"using {name} = {value.type};")
        elif isinstance(value, DType | Type):
            lines.append(f"using {name} = {type_name(value)};")
        elif isinstance(value, bool):
            lines.append(f"constexpr bool {name} = {str(value).lower()};")
        else:
            lines.append(f"constexpr int {name} = {value:d};")
    body = f'#include "{kernel}"' if kernel.endswith((".cu", ".cuh")) else kernel
    return "\n".join([*[f'#include "{header}"' for header in headers], *lines, body, ""])


def launch(
    kernel: str,
    entry: str,
    grid: int | tuple[int, ...],
    block: int | tuple[int, ...],
    parameters: Mapping[str, Parameter],
    constants: Mapping[str, Constant] | None = None,
    **options: Any,
) -> Launch:
    """A `Launch` of `kernel` on `parameters`, in order. A `Piece`'s key names its type, and other keys are for the
    reader. `options` are the remaining fields of `Launch`."""
    pieces = {name: value for name, value in parameters.items() if isinstance(value, Piece)}
    args: Sequence[Value] = [value.value if isinstance(value, Piece) else value for value in parameters.values()]
    return Launch(source(kernel, {**(constants or {}), **pieces}), entry, grid, block, args, **options)
