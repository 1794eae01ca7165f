"""Casting values so that a cast to a wider type and back restores every bit, and finding what a cast loses."""

import functools

import numpy
from numpy.typing import NDArray

from prims.errors import InvalidArguments
from prims.memory import DType, dtypes, rounding

_IEEE = (dtypes.f64, dtypes.f32, dtypes.bf16, dtypes.f16, dtypes.f8_e5m2)  # with infinities and NaN payloads
_WORTH_A_TABLE = 1 << 14  # elements


def cast_into(out: NDArray, values: NDArray, old: DType, new: DType, allow_loss: bool) -> None:
    """`cast`, which refuses a loss unless it is allowed. A look-up is much faster than NumPy's narrow floats."""
    if values.size >= _WORTH_A_TABLE and (dropped := _droppable_bits(old, new)) is not None:
        table, first_lost = _table(old, new, dropped)
        keys = values.view(f"u{old.itemsize}")
        if allow_loss or (keys << 1).max() < first_lost:
            if dropped:  # they become one sticky bit, which rounds as they all would
                sticky = keys & (mask := (1 << dropped) - 1)
                sticky += mask
                sticky |= keys
                keys = numpy.right_shift(sticky, dropped, out=sticky)
            table.take(keys, out=out.view(table.dtype), mode="wrap")  # the mode that checks least
            return
    out[...] = cast(values, old, new)
    if not allow_loss and (wrong := lost(values, out, old, new)).any():
        change = f"{values[wrong][0]!s} would become {out[wrong][0]!s} in {new}"
        raise InvalidArguments(f"{change}. Leave it out with --select or --exclude, or pass --allow-loss")


def cast(values: NDArray, old: DType, new: DType) -> NDArray:
    """Rounds as the kernels do, except that infinities and NaN payloads survive between types that have them."""
    with numpy.errstate(all="ignore"):
        if old == dtypes.f32 and new.is_integer and new.bits <= 16:  # f32 holds its limits
            rounded = numpy.rint(values).clip(*rounding.limits(new)[:2])
            rounded[numpy.isnan(rounded)] = 0
            return rounded.astype(new.numpy)
        if new == dtypes.f32 and old.is_integer and old.bits <= 16:
            return values.astype(numpy.float32)
        if old.bits <= 16 or old == dtypes.f32:
            values32 = values.astype(numpy.float32, copy=False)  # exact, so what follows rounds once
            result = values32.astype(new.numpy) if new in _IEEE and new.bits > 8 else rounding.convert(values32, new)
            is_finite = numpy.isfinite(values32)
        else:
            result, is_finite = rounding.convert(values, new), numpy.isfinite(values)
    if old in _IEEE and new in _IEEE and not is_finite.all():
        bits = values.view(f"u{old.itemsize}")[~is_finite].astype(numpy.uint64)
        result.view(f"u{new.itemsize}")[~is_finite] = _non_finite(bits, old, new)
    return result


def lost(values: NDArray, result: NDArray, old: DType, new: DType) -> NDArray[numpy.bool_]:
    """Where `cast` overflowed, or changed a value to or from an integer. Between floats, rounding is no loss."""
    with numpy.errstate(all="ignore"):
        wide = numpy.float32 if old.is_float and new.is_float and max(old.bits, new.bits) <= 32 else numpy.float64
        before, after = values.astype(wide, copy=False), result.astype(wide, copy=False)
        if old.is_float and new.is_float:
            limits = rounding.limits(new)
            if (beyond := numpy.abs(before) > limits.highest).any():
                beyond &= ~numpy.isclose(before, after, limits.roundoff, 0)
            return beyond
        if any(dtype.is_integer and dtype.bits == 64 for dtype in (old, new)):  # float64 hides its low bits
            return (before != after) | (before == 2.0**63) | (cast(result, new, old) != values)
        return before != after


def _droppable_bits(old: DType, new: DType) -> int | None:
    """Rounding needs two bits beyond those that it keeps. None if a table would still be too large."""
    if old.is_float and old.bits <= 16:
        return 0
    is_narrowing = old == dtypes.f32 and new.is_float and new.bits <= 16
    return rounding.limits(old).digits - rounding.limits(new).digits - 2 if is_narrowing else None


@functools.cache
def _table(old: DType, new: DType, dropped: int) -> tuple[NDArray, int]:
    """The bits of each result; and a bound on a value's bits, shifted past its sign, below which none is lost."""
    table, first_lost = numpy.empty(1 << old.bits - dropped, f"u{new.itemsize}"), 1 << 8 * old.itemsize
    for start in range(0, table.size, _WORTH_A_TABLE):
        bits = numpy.arange(start, min(start + _WORTH_A_TABLE, table.size), dtype=f"u{old.itemsize}") << dropped
        results = cast(values := bits.view(old.numpy), old, new)
        table[start : start + bits.size] = results.view(table.dtype)
        if (wrong := bits[lost(values, results, old, new)]).size:
            first_lost = min(first_lost, int((wrong << 1).min()))
    return table, max(0, first_lost - (2 << dropped))


def _non_finite(bits: NDArray[numpy.uint64], old: DType, new: DType) -> NDArray:
    """The same sign and leading fraction bits under an exponent of all ones."""
    old_width, new_width = (rounding.limits(dtype).digits - 1 for dtype in (old, new))
    fraction = bits << (64 - old_width)
    kept = fraction >> (64 - new_width)
    kept[(kept == 0) & (fraction != 0)] = 1 << (new_width - 1)  # a NaN must not become an infinity
    exponent = (1 << (new.bits - 1)) - (1 << new_width)
    return bits >> (old.bits - 1) << (new.bits - 1) | exponent | kept
