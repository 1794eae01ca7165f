// The eltwise algorithms, for float and double, and the integer-valued ones for WideInt too.
//
// Each takes (x, alpha, beta), whether or not it uses the constants.
// NaN passes through all of them, and none overflows on the way to a finite result.
#pragma once

#include "common/eltwise/complex.cuh"
#include "common/math.cuh"

namespace prims::eltwise {

namespace detail {

constexpr double kSqrtHalf = 0.70710678118654752440;
constexpr double kGeluLinear = 1.59576912160573071176;  // 2 sqrt(2 / pi)
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

// A leak of 0 gives +0, also for a negative or infinite x.
template <class T> PRIMS_INLINE T leak(T x, T alpha) { return alpha == 0 ? 0 : x * alpha; }

template <class T> PRIMS_INLINE T clamp(T x, T low, T high) { return math::min(math::max(x, low), high); }

template <class T>
PRIMS_INLINE T sigmoid(T x) {
    const T small = math::exp(-math::abs(x));
    return (x < 0 ? small : 1) * math::reciprocal(1 + small);
}

// The two GELU gates are written without 1 + erf and 1 + tanh, which cancel where x is negative.
template <class T> PRIMS_INLINE T gelu_logit(T x) { return x * (T(kGeluLinear) + T(kGeluCubic) * x * x); }
PRIMS_INLINE double normal_cdf(double x) { return 0.5 * math::erfc(x * -kSqrtHalf); }

// erfcf takes longer than moving a 16-bit value through memory. The tail is exp(-x^2 / 2) times a minimax polynomial in
// q, and is within 3 (2 + x^2) roundings: no more than rounding erfc's argument would cost.
PRIMS_INLINE float normal_cdf(float x) {
    constexpr float kPolynomial[] = {0.031446185f,  -0.118904516f, 0.109875329f, 0.0248831511f,
                                     0.0891026929f, 0.114831798f,  0.124045759f, 0.12471965f};
    const float q = math::reciprocal(1 + 0.3125f * math::abs(x));
    float sum = kPolynomial[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) sum = math::fma(sum, q, kPolynomial[i]);
    const float tail = sum * q * math::exp2(x * -0.72134752f * x);
    return x > 0 ? 1 - tail : tail;
}

// tanh(softplus(x)) is n / (n + 2), where n = e^x (e^x + 2). Past this x it is 1 in either type.
constexpr int kMishLimit = 21;

}  // namespace detail

#define PRIMS_ELTWISE(name) \
    template <class T> PRIMS_INLINE T name(T x, [[maybe_unused]] T alpha, [[maybe_unused]] T beta)

PRIMS_ELTWISE(abs) { return math::abs(x); }
PRIMS_ELTWISE(clip) { return detail::clamp(x, alpha, beta); }
PRIMS_ELTWISE(clip_v2) { return clip(x, alpha, beta); }
PRIMS_ELTWISE(cos) { return math::cos(x); }
PRIMS_ELTWISE(elu) { return x > 0 ? x : alpha * math::expm1(x); }
PRIMS_ELTWISE(erf) { return math::erf(x); }
PRIMS_ELTWISE(exp) { return math::exp(x); }
PRIMS_ELTWISE(floor) { return math::floor(x); }
PRIMS_ELTWISE(gelu_erf) { return x * detail::normal_cdf(x); }
PRIMS_ELTWISE(gelu_tanh) { return x * detail::sigmoid(detail::gelu_logit(x)); }
PRIMS_ELTWISE(linear) { return math::fma(alpha, x, beta); }
PRIMS_ELTWISE(hardsigmoid) { return detail::clamp(linear(x, alpha, beta), T(0), T(1)); }
PRIMS_ELTWISE(hardswish) { return x * hardsigmoid(x, alpha, beta); }
PRIMS_ELTWISE(log) { return math::log(x); }
PRIMS_ELTWISE(logistic) { return detail::sigmoid(x); }
PRIMS_ELTWISE(pow) { return alpha * math::pow(x, beta); }
PRIMS_ELTWISE(relu) { return x <= 0 ? detail::leak(x, alpha) : x; }
PRIMS_ELTWISE(round) { return math::rint(x); }
PRIMS_ELTWISE(rsqrt) { return math::rsqrt(x); }
PRIMS_ELTWISE(sin) { return math::sin(x); }
PRIMS_ELTWISE(sqrt) { return math::sqrt(x); }
PRIMS_ELTWISE(square) { return x * x; }
PRIMS_ELTWISE(swish) { return x * detail::sigmoid(alpha * x); }
PRIMS_ELTWISE(tanh) { return math::tanh(x); }

PRIMS_ELTWISE(soft_relu) {
    return (alpha * x > 0 ? x : 0) + math::log1p(math::exp(-math::abs(alpha * x))) * (1 / alpha);
}

PRIMS_ELTWISE(mish) {
    const T power = math::exp(x), n = power * (power + 2);
    return x > detail::kMishLimit ? x : x * (n * math::reciprocal(n + 2));
}

#undef PRIMS_ELTWISE

}  // namespace prims::eltwise
