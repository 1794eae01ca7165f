// The eltwise algorithms of a complex number. Branch cuts lie along the negative real axis, on the side that the sign
// of the imaginary part gives, as in C.
#pragma once

#include "common/numbers/complex.cuh"
#include "common/math.cuh"

namespace prims::eltwise {

namespace detail {

// It is (e^x - e^-x) / 2, without the cancellation near 0.
template <class T> PRIMS_INLINE T sinh(T x) { return (math::expm1(x) - math::expm1(-x)) / 2; }
template <class T> PRIMS_INLINE T cosh(T x) { return (math::exp(x) + math::exp(-x)) / 2; }

// A zero stays one beside an infinite size, so that a function of a real number is real.
template <class T> PRIMS_INLINE T scaled(T size, T x) { return x == 0 ? x : size * x; }

template <class T>
PRIMS_INLINE Complex<T> polar(T size, T angle) {
    return {size * math::cos(angle), scaled(size, math::sin(angle))};
}

}  // namespace detail

#define PRIMS_ELTWISE(name) \
    template <class T> PRIMS_INLINE Complex<T> name(Complex<T> z, [[maybe_unused]] T alpha, [[maybe_unused]] T beta)

PRIMS_ELTWISE(abs) { return math::hypot(z.re, z.im); }
PRIMS_ELTWISE(angle) { return math::atan2(z.im, z.re); }
PRIMS_ELTWISE(conj) { return conjugate(z); }
PRIMS_ELTWISE(exp) { return detail::polar(math::exp(z.re), z.im); }
PRIMS_ELTWISE(imag) { return z.im; }
PRIMS_ELTWISE(linear) { return {math::fma(alpha, z.re, beta), alpha * z.im}; }
PRIMS_ELTWISE(log) { return {math::log(math::hypot(z.re, z.im)), math::atan2(z.im, z.re)}; }
PRIMS_ELTWISE(real) { return z.re; }
PRIMS_ELTWISE(square) { return {(z.re - z.im) * (z.re + z.im), 2 * z.re * z.im}; }

PRIMS_ELTWISE(cos) {
    return {detail::cosh(z.im) * math::cos(z.re), -detail::scaled(detail::sinh(z.im), math::sin(z.re))};
}
PRIMS_ELTWISE(sin) {
    return {detail::scaled(detail::cosh(z.im), math::sin(z.re)), detail::sinh(z.im) * math::cos(z.re)};
}

PRIMS_ELTWISE(pow) {
    return alpha * detail::polar(math::pow(math::hypot(z.re, z.im), beta), beta * math::atan2(z.im, z.re));
}

// The larger part of the root comes from a sum that cannot cancel, and the other one from that.
PRIMS_ELTWISE(sqrt) {
    if (z == 0) return {0, z.im};
    const T larger = math::sqrt(math::abs(z.re) / 2 + math::hypot(z.re / 2, z.im / 2));
    const T smaller = math::abs(z.im) / (2 * larger);
    if (z.re >= 0) return {larger, math::copysign(smaller, z.im)};
    return {smaller, math::copysign(larger, z.im)};
}

PRIMS_ELTWISE(rsqrt) { return Complex<T>(1) / sqrt(z, alpha, beta); }

PRIMS_ELTWISE(logistic) {
    const Complex<T> small = exp(z.re < 0 ? z : z * T(-1), alpha, beta);
    return (z.re < 0 ? small : Complex<T>(1)) / (Complex<T>(1) + small);
}

// The addition theorem, on functions that cannot overflow.
PRIMS_ELTWISE(tanh) {
    const T t = math::tanh(z.re), sine = math::sin(z.im), cosine = math::cos(z.im);
    return Complex<T>(t * cosine, sine) / Complex<T>(cosine, t * sine);
}

#undef PRIMS_ELTWISE

}  // namespace prims::eltwise
