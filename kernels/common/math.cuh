// Math functions for float and double, at the full accuracy of each platform's library unless they say otherwise.
#pragma once

#include "common/numbers/wide_int.cuh"

namespace prims::math {

#define PRIMS_UNARY(name, c_name)                               \
    PRIMS_INLINE float name(float x) { return ::c_name##f(x); } \
    PRIMS_INLINE double name(double x) { return ::c_name(x); }

PRIMS_UNARY(abs, fabs)
PRIMS_UNARY(cos, cos)
PRIMS_UNARY(erf, erf)
PRIMS_UNARY(erfc, erfc)
PRIMS_UNARY(exp, exp)
PRIMS_UNARY(exp2, exp2)
PRIMS_UNARY(expm1, expm1)
PRIMS_UNARY(floor, floor)
PRIMS_UNARY(log, log)
PRIMS_UNARY(log1p, log1p)
PRIMS_UNARY(rint, rint)
PRIMS_UNARY(rsqrt, rsqrt)
PRIMS_UNARY(sin, sin)
PRIMS_UNARY(sqrt, sqrt)
PRIMS_UNARY(tanh, tanh)

#undef PRIMS_UNARY

#define PRIMS_BINARY(name)                                                \
    PRIMS_INLINE float name(float x, float y) { return ::name##f(x, y); } \
    PRIMS_INLINE double name(double x, double y) { return ::name(x, y); }

PRIMS_BINARY(atan2)
PRIMS_BINARY(copysign)
PRIMS_BINARY(hypot)
PRIMS_BINARY(pow)

#undef PRIMS_BINARY

PRIMS_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
PRIMS_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }

// Good to one unit in the last place, and exact for powers of two, where x and the result are normal numbers. NaN
// passes through. On NVIDIA it is one instruction, where a division takes ten.
PRIMS_INLINE double reciprocal(double x) { return 1 / x; }
PRIMS_INLINE float reciprocal(float x) {
#if PRIMS_CUDA
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
}

// One instruction, which gives 0 in place of a subnormal.
PRIMS_INLINE float exp2_or_zero(float x) {
#if PRIMS_CUDA
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2(x);
#endif
}

PRIMS_INLINE bool is_nan(float x) { return x != x; }
PRIMS_INLINE bool is_nan(double x) { return x != x; }

template <class T> PRIMS_INLINE T infinity() { return T(bit_cast<float>(0x7f800000u)); }

// NaN if either operand is, unlike fmax and fmin. Of two zeros, either may come back.
PRIMS_INLINE double max(double a, double b) { return a > b || is_nan(a) ? a : b; }
PRIMS_INLINE double min(double a, double b) { return a < b || is_nan(a) ? a : b; }

#if PRIMS_CUDA && PRIMS_SM >= 80
PRIMS_INLINE float max(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
PRIMS_INLINE float min(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#else
PRIMS_INLINE float max(float a, float b) { return a > b || is_nan(a) ? a : b; }
PRIMS_INLINE float min(float a, float b) { return a < b || is_nan(a) ? a : b; }
#endif

}  // namespace prims::math
