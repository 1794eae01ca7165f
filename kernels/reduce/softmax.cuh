// The arithmetic that the tuned softmax kernels share.
#pragma once

#include "common/math.cuh"

namespace prims::softmax {

// e^x for x <= 0. The product's rounding is no larger than that of the subtraction which made x.
PRIMS_INLINE f32 fast_exp(f32 x) { return math::exp2(x * 1.44269504088896340736f); }
PRIMS_INLINE f64 fast_exp(f64 x) { return math::exp(x); }

// exp((x - largest) * gain) as a term of a sum that holds a 1, which no subnormal would change. All of a row that is
// -inf gives 0.
template <class Real>
PRIMS_INLINE Real term(Real x, Real largest, Real gain = 1) {
    const Real below = x - (largest == -math::infinity<Real>() ? 0 : largest);
    if constexpr (is_same<Real, f32>) return math::exp2_or_zero(below * (gain * 1.44269504088896340736f));
    else return math::exp(below * gain);
}

// For "reduce/online_sum.cu": a row's maximum, and the sum of exp(x - maximum).
template <class Real>
struct Online {
    static constexpr Real kOrdinary = 0;
    static PRIMS_INLINE Real least() { return -math::infinity<Real>(); }
    PRIMS_INLINE Real key(Real x) const { return x; }
    PRIMS_INLINE Real bound(Real largest) const { return largest; }
    // A tile that is all -inf has a sum of 0, and must not spoil the row with NaN.
    PRIMS_INLINE Real term(Real x, Real row_max) const { return fast_exp(x - (row_max == least() ? 0 : row_max)); }
    PRIMS_INLINE Real result(Real sum, Real) const { return sum; }
};

}  // namespace prims::softmax
