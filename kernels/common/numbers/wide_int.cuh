// Saturating 64-bit integer arithmetic, for problems with s64 tensors, whose values f64 does not hold.
//
// A number is kept twice: exactly modulo 2^64, and approximately as an f64, which tells whether it has wrapped. So
// intermediates may leave the range of s64 and come back, and a result saturates once, when it is converted. That is
// exact while the error of the f64 stays below 2^61, as it does for intermediates below 2^100.
#pragma once

#include "common/platform.cuh"

namespace prims {

struct WideInt {
    u64 residue;
    double estimate;

    WideInt() = default;
    PRIMS_INLINE WideInt(i64 x) : residue(x), estimate(x) {}
    PRIMS_INLINE WideInt(u64 residue, double estimate) : residue(residue), estimate(estimate) {}

    // Whether it is in the range of s64.
    PRIMS_INLINE bool fits() const {
        const double size = ::fabs(estimate);
        return size < 0x1p62 || (size < 0x1.8p63 && (i64(residue) < 0) == (estimate < 0));
    }
    PRIMS_INLINE i64 saturated() const { return i64(fits() ? residue : (~0ull >> 1) + (estimate < 0)); }
    PRIMS_INLINE double nearest() const { return fits() ? double(i64(residue)) : estimate; }

    friend PRIMS_INLINE WideInt operator-(WideInt a) { return {0 - a.residue, -a.estimate}; }
    friend PRIMS_INLINE WideInt operator-(WideInt a, WideInt b) { return a + -b; }
    friend PRIMS_INLINE WideInt operator+(WideInt a, WideInt b) {
        return {a.residue + b.residue, a.estimate + b.estimate};
    }
    friend PRIMS_INLINE WideInt operator*(WideInt a, WideInt b) {
        const double x = a.nearest(), y = b.nearest();  // a factor would magnify what a cancellation has left
        return {a.residue * b.residue, x == 0 || y == 0 ? 0 : x * y};
    }
    PRIMS_INLINE void operator+=(WideInt b) { *this = *this + b; }
    PRIMS_INLINE void operator-=(WideInt b) { *this = *this - b; }
    PRIMS_INLINE void operator*=(WideInt b) { *this = *this * b; }

    friend PRIMS_INLINE bool operator<(WideInt a, WideInt b) { return (a - b).saturated() < 0; }
    friend PRIMS_INLINE bool operator>(WideInt a, WideInt b) { return b < a; }
    friend PRIMS_INLINE bool operator<=(WideInt a, WideInt b) { return !(b < a); }
    friend PRIMS_INLINE bool operator>=(WideInt a, WideInt b) { return !(a < b); }
    friend PRIMS_INLINE bool operator!=(WideInt a, WideInt b) { return (a - b).saturated() != 0; }
    friend PRIMS_INLINE bool operator==(WideInt a, WideInt b) { return !(a != b); }
};

PRIMS_INLINE WideInt shuffle_xor(WideInt x, int distance) {
    return {shuffle_xor(x.residue, distance), shuffle_xor(x.estimate, distance)};
}

// What the integer-valued algorithms need of "common/math.cuh".
namespace math {

PRIMS_INLINE WideInt abs(WideInt x) { return x < 0 ? -x : x; }
PRIMS_INLINE WideInt floor(WideInt x) { return x; }
PRIMS_INLINE WideInt rint(WideInt x) { return x; }
PRIMS_INLINE WideInt fma(WideInt a, WideInt b, WideInt c) { return a * b + c; }
PRIMS_INLINE WideInt max(WideInt a, WideInt b) { return maximum(a, b); }
PRIMS_INLINE WideInt min(WideInt a, WideInt b) { return minimum(a, b); }

PRIMS_INLINE WideInt pow(WideInt x, WideInt exponent) {
    WideInt power = 1;
    for (u64 bits = exponent.residue; bits; bits >>= 1, x *= x)
        if (bits & 1) power *= x;
    return power;
}

}  // namespace math

}  // namespace prims
