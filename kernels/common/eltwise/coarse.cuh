// The activations of f32 values whose results are rounded to 16 bits, in about half the instructions. In a product's
// epilogue every instruction adds to the time. They are still good to a few units of f32's last place: of the result
// for the sigmoids, and of x for GELU.
#pragma once

#include "common/eltwise_backward.cuh"

namespace prims::eltwise_coarse {

namespace detail {

constexpr f32 kLog2E = 1.44269504088896340736f;

// The normal distribution below -|x|, within 2^-22. Its logarithm is a polynomial, which falls all the way to -inf.
PRIMS_INLINE f32 normal_tail(f32 x) {
    constexpr f32 kPolynomial[] = {-9.536743e-07f, 4.0112525e-05f, -0.00076393783f, 0.007964496f,
                                   -0.05314721f,   -0.45899895f,   -1.1511265f,     -1};
    f32 sum = kPolynomial[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) sum = math::fma(sum, math::abs(x), kPolynomial[i]);
    return math::exp2_or_zero(sum);
}

// The sigmoid of gain * x is `large` for a positive one, and else that times `root` twice. The root is a normal number
// wherever the result is not 0.
struct Sigmoid {
    f32 exponent, root, large;

    PRIMS_INLINE Sigmoid(f32 x, f32 gain)
        : exponent(x * (gain * (kLog2E / 2))), root(math::exp2_or_zero(-math::abs(exponent))),
          large(math::reciprocal(math::fma(root, root, 1.0f))) {}

    PRIMS_INLINE f32 times(f32 factor) const { return exponent < 0 ? factor * large * root * root : factor * large; }
};

}  // namespace detail

PRIMS_INLINE f32 logistic(f32 x, f32, f32) { return detail::Sigmoid(x, 1).times(1); }
PRIMS_INLINE f32 swish(f32 x, f32 alpha, f32) { return detail::Sigmoid(x, alpha).times(x); }
PRIMS_INLINE f32 gelu_tanh(f32 x, f32, f32) { return detail::Sigmoid(eltwise::detail::gelu_logit(x), 1).times(x); }

PRIMS_INLINE f32 gelu_erf(f32 x, f32, f32) {
    const f32 tail = detail::normal_tail(x);
    return x * (x > 0 ? 1 - tail : tail);
}

// The slopes at x and at -x add up to 1.
PRIMS_INLINE f32 gelu_erf_backward(f32 dd, f32 x, f32, f32) {
    const f32 density = math::exp2_or_zero(math::fma(x * (-detail::kLog2E / 2), x, -1.32574806f));  // log2(sqrt(2 pi))
    const f32 below = math::fma(-math::abs(x), density, detail::normal_tail(x));
    return dd * (x > 0 ? 1 - below : below);
}

PRIMS_INLINE f32 swish_backward(f32 dd, f32 x, f32 alpha, f32) {
    const detail::Sigmoid sigmoid(x, alpha);
    const f32 root = sigmoid.root * sigmoid.large;  // of the sigmoid's slope
    return dd * math::fma(alpha, x * root * root, sigmoid.times(1));
}

}  // namespace prims::eltwise_coarse
