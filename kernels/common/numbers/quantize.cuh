// Dynamic scales and stochastic rounding. `prims.kinds.quantizing` does the same in NumPy.
#pragma once

#include "common/math.cuh"
#include "common/philox.cuh"

namespace prims {

enum ScaleRounding { kNearest, kFloor, kCeil };

// How a group's scale follows from its largest magnitude. The constants are the bits of three f32s: the largest
// element, and the least and the greatest scale.
template <class Scale_, ScaleRounding kRounding, u32 kLargest, u32 kLeast, u32 kGreatest>
struct ScaleRule {
    using Scale = Scale_;

    // A value of Scale. A group that is not finite gets NaN, so that it does not pass for a finite one.
    template <class Real>
    static PRIMS_INLINE f32 scale(Real amax) {
        constexpr u32 kFraction = 0x7fffff, kExponent = 0x7f800000;
        f32 wanted;
        if constexpr (kRounding == kNearest) {
            wanted = f32(amax / bit_cast<f32>(kLargest));
        } else {
            // The carry into the exponent comes just where amax's fraction passes that of the largest element.
            const u32 carry = kRounding == kCeil ? kFraction - (kLargest & kFraction) : 0;
            const s32 exponent = ((bit_cast<u32>(detail::round_to_odd(amax)) + carry) & kExponent) -
                                 (kLargest & kExponent) + bit_cast<u32>(1.0f);
            wanted = bit_cast<f32>(maximum(exponent, 0));
        }
        f32 held = ::fminf(::fmaxf(wanted, bit_cast<f32>(kLeast)), bit_cast<f32>(kGreatest));
        if constexpr (kRounding == kNearest) held = convert<f32>(convert<Scale>(held));
        return amax < math::infinity<Real>() ? held : bit_cast<f32>(0x7fc00000u);
    }

    // x / scale, rounded as a division is, for one division a run.
    template <class Real, int N>
    static PRIMS_INLINE Array<Real, N> divided(Array<Real, N> x, f32 scale) {
        const Real reciprocal = 1 / Real(scale);
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const Real estimate = x[i] * reciprocal;
            const Real excess = math::fma(estimate, Real(scale), -x[i]);
            const Real corrected = math::fma(-excess, reciprocal, estimate);
            // Under a scale that has reached the end of its type, a quotient may overflow.
            constexpr bool kMayOverflow = kGreatest < 0x7f000000;
            x[i] = kRounding != kNearest || (kMayOverflow && corrected != corrected) ? estimate : corrected;
        }
        return x;
    }
};

// An operand of the epilogue: for each element a multiple of 2^-24 in [0, 1), drawn by its logical index.
template <class Indices>
struct Chances {
    Single<s32> seed;
    Indices indices;

    template <class At> PRIMS_INLINE void prefetch(const At&) const {}

    template <class Real, int N, class At>
    PRIMS_INLINE Array<Real, N> load_run(const At& at, int) const {
        const u32 key = seed.load<s32>(0);
        const auto four = [=](u64 index) { return philox({u32(index / 4), u32(index >> 34), 0, 1}, key, 0); };
        const auto chance = [](u32 word) { return Real(word >> 8) * 0x1p-24f; };
        const auto index = indices.template run<N>(at);
        Array<Real, N> chances;
        if (are_quads(index)) {
#pragma unroll
            for (int i = 0; i < N; ++i) chances[i] = chance(four(index[0] + i / 4 * 4)[i % 4]);
        } else {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const auto words = four(index[i]);
                const bool is_odd = index[i] & 1;
                chances[i] = chance(index[i] & 2 ? (is_odd ? words[3] : words[2]) : is_odd ? words[1] : words[0]);
            }
        }
        return chances;
    }
};

// One of x's two neighbours in T: the outer one if `chance` is below x's share of the way there. It does not saturate.
template <class T, class Real>
PRIMS_INLINE Real round_stochastically(Real x, Real chance) {
    Real spacing = 1;
    if constexpr (detail::kIsNarrowFloat<T>) {
        using Format = detail::Format<T>;
        const int exponent = int(bit_cast<u32>(detail::round_to_odd(x)) >> 23 & 0xff) - 127;
        const Real binade = detail::power_of_two(minimum(maximum(exponent, 1 - Format::kBias), 127));
        spacing = binade * detail::power_of_two(-Format::kMantissa);
    }
    const Real steps = math::abs(x) / spacing, whole = math::floor(steps);
    const Real magnitude = (chance < steps - whole ? whole + 1 : whole) * spacing;
    return x < 0 ? -magnitude : x == 0 ? x : magnitude;
}

}  // namespace prims
