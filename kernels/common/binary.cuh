// The binary algorithms, for float, double and, except div, WideInt. Comparisons give 1 or 0; max and min pass NaN on.
// Those that need no order take complex numbers too.
#pragma once

#include "common/math.cuh"

namespace prims::binary {

template <class T> PRIMS_INLINE T add(T a, T b) { return a + b; }
template <class T> PRIMS_INLINE T sub(T a, T b) { return a - b; }
template <class T> PRIMS_INLINE T mul(T a, T b) { return a * b; }
template <class T> PRIMS_INLINE T div(T a, T b) { return a / b; }
template <class T> PRIMS_INLINE T max(T a, T b) { return math::max(a, b); }
template <class T> PRIMS_INLINE T min(T a, T b) { return math::min(a, b); }
template <class T> PRIMS_INLINE T ge(T a, T b) { return a >= b; }
template <class T> PRIMS_INLINE T gt(T a, T b) { return a > b; }
template <class T> PRIMS_INLINE T le(T a, T b) { return a <= b; }
template <class T> PRIMS_INLINE T lt(T a, T b) { return a < b; }
template <class T> PRIMS_INLINE T eq(T a, T b) { return a == b; }
template <class T> PRIMS_INLINE T ne(T a, T b) { return a != b; }

// Not an algorithm of the binary kind, but the same shape of function.
template <class T> PRIMS_INLINE T prelu(T x, T weight) { return x > 0 ? x : x * weight; }

}  // namespace prims::binary
