"""Rounding sizes, and writing them as a kernel's arguments."""

from collections.abc import Sequence
from typing import TypeVar

import numpy

from prims import codegen

Size = TypeVar("Size", int, numpy.ndarray)


def ceil_div(size: Size, divisor: Size | int) -> Size:
    return -(-size // divisor)


def round_up(size: int, modulus: int, remainder: int = 0) -> int:
    """The least number from `size` on that has this remainder."""
    return size + (remainder - size) % modulus


def power_of_two(least: int) -> int:
    """The first one from `least` on."""
    return 1 << (least - 1).bit_length()


def doubled(size: int, least: int, most: int) -> int:
    """`size`, doubled until it reaches `least` or `most`."""
    while size < most and size < least:
        size *= 2
    return size


def widest_dividing(most: int, *sizes: int) -> int:
    """The largest power of two up to `most`, itself one, that divides all the sizes. Unlike gcd, it pins none."""
    while any(size % most for size in sizes):
        most //= 2
    return most


def coarse(size: int) -> int:
    """Rounded up to five significant bits, so that a cost model's cache is hit by the sizes around it."""
    return round_up(size, 1 << (size >> 5).bit_length())


def lowest_bit(number: int) -> int:
    """The largest power of two that divides it. Of a bitwise or, that is the one that divides every term."""
    return number & -number


def ints(values: Sequence[int]) -> numpy.ndarray:
    """Consecutive 32-bit members of a struct."""
    return codegen.words(values, numpy.int32)


def divisors(*sizes: int) -> list[int]:
    """The members of consecutive `Divisor`s, for `ints`."""
    return [word for size in sizes for word in codegen.divisor(size)]
