"""Element types, and the names that people and other libraries give them."""

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy

from prims.errors import InvalidArguments, unknown

DTypeLike: TypeAlias = Any
"""A `DType`, a name such as "f16" or "float16", or a NumPy, ml_dtypes or PyTorch type."""


class DType(NamedTuple):
    """An element type. `as_dtype` finds one."""

    name: str
    bits: int
    kind: str  # "float", "complex", "int" or "bool"
    long_name: str  # what NumPy, ml_dtypes and PyTorch call it

    @property
    def is_float(self) -> bool:
        """Whether it holds floating-point numbers, real or complex."""
        return self.kind == "float" or self.kind == "complex"

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def component(self) -> "DType":
        """The type of a complex number's two parts. Any other type is its own."""
        return _BY_NAME[f"f{self.bits // 2}"] if self.is_complex else self

    @property
    def is_integer(self) -> bool:
        return self.kind == "int"

    @property
    def itemsize(self) -> int:
        """Bytes in an element, rounded up. This is also the alignment that every pointer has."""
        return (self.bits + 7) // 8

    @property
    def numpy(self) -> numpy.dtype:
        """The NumPy type of its values. A 4-bit value is widened to a byte."""
        return _numpy_dtype(self.long_name.replace("int4", "int8"))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name


c128 = DType("c128", 128, "complex", "complex128")
c64 = DType("c64", 64, "complex", "complex64")
f64 = DType("f64", 64, "float", "float64")
f32 = DType("f32", 32, "float", "float32")
bf16 = DType("bf16", 16, "float", "bfloat16")
f16 = DType("f16", 16, "float", "float16")
f8_e4m3 = DType("f8_e4m3", 8, "float", "float8_e4m3fn")
f8_e5m2 = DType("f8_e5m2", 8, "float", "float8_e5m2")
f8_e4m3fnuz = DType("f8_e4m3fnuz", 8, "float", "float8_e4m3fnuz")
f8_e5m2fnuz = DType("f8_e5m2fnuz", 8, "float", "float8_e5m2fnuz")
f4_e2m1 = DType("f4_e2m1", 4, "float", "float4_e2m1fn")
e8m0 = DType("e8m0", 8, "float", "float8_e8m0fnu")  # a power of two, with no sign and no zero
s64 = DType("s64", 64, "int", "int64")
s32 = DType("s32", 32, "int", "int32")
s16 = DType("s16", 16, "int", "int16")
u16 = DType("u16", 16, "int", "uint16")
s8 = DType("s8", 8, "int", "int8")
u8 = DType("u8", 8, "int", "uint8")
s4 = DType("s4", 4, "int", "int4")
u4 = DType("u4", 4, "int", "uint4")
boolean = DType("bool", 8, "bool", "bool")

FP8 = (f8_e4m3, f8_e5m2, f8_e4m3fnuz, f8_e5m2fnuz)
GENERAL = (f64, f32, bf16, f16, *FP8, s64, s32, s16, u16, s8, u8, s4, u4, boolean)  # what most kinds take
ALL = (*GENERAL, f4_e2m1, e8m0)  # of the real types
COMPLEX = (c128, c64)
IN_PRODUCTS = tuple([dtype for dtype in GENERAL if dtype not in (s64, s16, u16)])  # what the kinds built on GEMMs take
IN_MATMULS = (*IN_PRODUCTS, f4_e2m1)

_BY_NAME = {name: dtype for dtype in (*ALL, *COMPLEX) for name in (dtype.name, dtype.long_name)}
_BY_NAME |= {"fp64": f64, "double": f64, "fp32": f32, "float": f32, "fp16": f16, "half": f16}
_BY_NAME |= {"i64": s64, "i32": s32, "i16": s16, "i8": s8, "i4": s4, "float4_e2m1fn_x2": f4_e2m1}


def as_dtype(value: DTypeLike) -> DType:
    """The `DType` that `value` stands for."""
    if isinstance(value, DType):
        return value
    try:
        return _lookup(value)
    except TypeError:  # unhashable
        return _lookup(repr(value))


def promote(*types: DType) -> DType:
    """`torch.promote_types` of them all. Where PyTorch has no answer, a type that holds the values of each."""
    if any(dtype.is_complex for dtype in types):
        return c128 if f64 in [dtype.component for dtype in types] else c64
    result, *others = sorted(types, key=lambda dtype: (dtype.is_float, dtype.is_integer, dtype.bits), reverse=True)
    for other in others:
        if other in (result, boolean):
            continue
        if result.is_float:
            if result.bits <= 8 or (other.is_float and other.bits == result.bits) or (result, other) == (f16, e8m0):
                result = bf16 if result.bits <= 8 else f32
        elif other.name[0] != result.name[0] and (other.name[0] == "s" or other.bits == result.bits):
            result = _BY_NAME[f"s{2 * result.bits}"]
    return result


@functools.lru_cache(maxsize=256, typed=True)
def _lookup(value: DTypeLike) -> DType:
    name = _name_of(value)
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name == "float8_e4m3":
        raise InvalidArguments("float8_e4m3 (largest value 240) is not f8_e4m3 (largest 448): use float8_e4m3fn")
    if name in ("f2", "f4", "c8", "c16"):
        raise InvalidArguments(
            f"dtype {name!r} counts bytes, but prims counts bits: write '{name[0]}{8 * int(name[1:])}'"
        )
    raise unknown("dtype", name, (dtype.name for dtype in (*ALL, *COMPLEX)))


def _name_of(value: DTypeLike) -> str:
    if isinstance(value, str):
        return value.strip().lower()
    if type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    try:
        dtype = numpy.dtype(value)
    except (TypeError, ValueError):
        return repr(value)
    if value is None:  # NumPy takes None for float64
        return "None"
    if not dtype.isnative:
        raise InvalidArguments(f"dtype {dtype.str} has a foreign byte order: convert with .astype({dtype.name!r})")
    return dtype.name


@functools.cache
def _numpy_dtype(name: str) -> numpy.dtype:
    if name.startswith(("bfloat", "float8", "float4")):
        import ml_dtypes

        return numpy.dtype(getattr(ml_dtypes, name))
    return numpy.dtype(name)
