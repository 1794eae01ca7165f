// CUDA's math functions, served by the host's C library. Part of emulator/prelude.cuh.
#pragma once

// Each has a double form, a float form that ends in f, and C++'s overload of the first for floats. The overload is a
// template so that it costs no compile time until it is used, and loses to the double form on integers.
namespace prims::emulator {
template <class T> struct OnlyFloat {};
template <> struct OnlyFloat<float> { using type = float; };
}  // namespace prims::emulator

#define PRIMS_LIBM(name, double_parameters, float_parameters)                                       \
    extern "C" double name double_parameters noexcept;                                              \
    extern "C" float name##f float_parameters noexcept;                                             \
    template <class... T>                                                                           \
    auto name(T... x) -> decltype((typename prims::emulator::OnlyFloat<T>::type(), ...)) { return name##f(x...); }
#define PRIMS_LIBM_1(name) PRIMS_LIBM(name, (double), (float))
#define PRIMS_LIBM_2(name) PRIMS_LIBM(name, (double, double), (float, float))

PRIMS_LIBM_1(acos) PRIMS_LIBM_1(acosh) PRIMS_LIBM_1(asin) PRIMS_LIBM_1(asinh) PRIMS_LIBM_1(atan) PRIMS_LIBM_1(atanh)
PRIMS_LIBM_1(cbrt) PRIMS_LIBM_1(ceil) PRIMS_LIBM_1(cos) PRIMS_LIBM_1(cosh) PRIMS_LIBM_1(erf) PRIMS_LIBM_1(erfc)
PRIMS_LIBM_1(exp) PRIMS_LIBM_1(exp10) PRIMS_LIBM_1(exp2) PRIMS_LIBM_1(expm1) PRIMS_LIBM_1(fabs) PRIMS_LIBM_1(floor)
PRIMS_LIBM_1(lgamma) PRIMS_LIBM_1(log) PRIMS_LIBM_1(log10) PRIMS_LIBM_1(log1p) PRIMS_LIBM_1(log2)
PRIMS_LIBM_1(nearbyint) PRIMS_LIBM_1(rint) PRIMS_LIBM_1(round) PRIMS_LIBM_1(sin) PRIMS_LIBM_1(sinh) PRIMS_LIBM_1(sqrt)
PRIMS_LIBM_1(tan) PRIMS_LIBM_1(tanh) PRIMS_LIBM_1(tgamma) PRIMS_LIBM_1(trunc)
PRIMS_LIBM_2(atan2) PRIMS_LIBM_2(copysign) PRIMS_LIBM_2(fdim) PRIMS_LIBM_2(fmax) PRIMS_LIBM_2(fmin) PRIMS_LIBM_2(fmod)
PRIMS_LIBM_2(hypot) PRIMS_LIBM_2(nextafter) PRIMS_LIBM_2(pow) PRIMS_LIBM_2(remainder)
PRIMS_LIBM(fma, (double, double, double), (float, float, float))

#undef PRIMS_LIBM_2
#undef PRIMS_LIBM_1
#undef PRIMS_LIBM

extern "C" double ldexp(double, int) noexcept;
extern "C" float ldexpf(float, int) noexcept;

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return float(rsqrt(double(x))); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }

// The fast forms are no less accurate here.
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float x, float y) { return x / y; }

inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __int2float_rn(int x) { return float(x); }

inline int __float2int_rz(float x) { return x != x ? 0 : int(fmin(fmax(double(x), -2147483648.0), 2147483647.0)); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
