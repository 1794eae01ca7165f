// Window geometry along one axis of a pooling or a resampling. All of it is integer arithmetic, so it is exact.
#pragma once

#include "common/divisor.cuh"
#include "common/math.cuh"
#include "common/tensor.cuh"

namespace prims::stencil {

// Stands in for `FastDivisor<s32>` with constants, and with sizes beyond 32 bits. No number may be negative.
template <class Int_>
struct PlainDivisor {
    using Int = Int_;
    Int size;
    PRIMS_INLINE Int divide(Int n) const { return conditional<sizeof(Int) == 4, u32, u64>(n) / size; }
};

// Empty if end <= begin.
template <class Int> struct Range { Int begin, end; };

// Tap t of window w reads the position w * stride - low + t * dilation.
template <class Quotient>
struct Window {
    using Int = typename Quotient::Int;
    Int taps, low;
    Quotient stride, dilation;

    PRIMS_INLINE Int position(Int window, Int tap) const { return window * stride.size - low + tap * dilation.size; }

    PRIMS_INLINE Range<Int> taps_within(Int window, Range<Int> positions) const {
        const auto first_from = [&](Int bound) {
            return dilation.divide(maximum(bound - position(window, 0), 0) + dilation.size - 1);
        };
        return {first_from(positions.begin), minimum(first_from(positions.end), taps)};
    }

    // What the sum of a window is divided by. Dilation can leave it no tap, and the mean of nothing is 0.
    PRIMS_INLINE Int divisor(Int window, Range<Int> counted) const {
        const Range<Int> inside = taps_within(window, counted);
        return maximum(inside.end - inside.begin, 1);
    }

    // The windows, of `count`, whose first and last taps enclose a position.
    PRIMS_INLINE Range<Int> windows_over(Int at, Int count) const {
        const Int past_first = maximum(at - position(0, taps - 1), 0);
        return {stride.divide(past_first + stride.size - 1), minimum(stride.divide(at + low) + 1, count)};
    }
};

// Whether a later tap takes the maximum from an earlier one. NaN is above every number.
template <class Real>
PRIMS_INLINE bool beats(Real later, Real earlier) {
    return !(later <= earlier) & (earlier == earlier);
}

// An axis on which `before` elements of src span as much as `after` of dst. On a scale of 2 * before * after for that
// span, the centre of every element is a whole number: those of src are `unit()` apart, and dst's first is `origin`.
template <class Quotient>
struct Scaling {
    using Int = typename Quotient::Int;
    Quotient twice_before, twice_after;
    Int origin;

    PRIMS_INLINE Int after() const { return twice_after.size >> 1; }
    PRIMS_INLINE Int unit() const { return twice_after.size; }
    PRIMS_INLINE Int src_centre(Int i) const { return (2 * i + 1) * after(); }
    PRIMS_INLINE Int dst_centre(Int o) const { return o * twice_before.size + origin; }

    // The element of src that holds a point, and the first element of dst whose centre is not below one.
    PRIMS_INLINE Int src_at(Int point) const { return twice_after.divide(point); }
    PRIMS_INLINE Int dst_from(Int point) const {
        return twice_before.divide(maximum(point - origin, 0) + twice_before.size - 1);
    }

    // The linear weight of element i of src at a point, times `unit()`. It is not positive where they do not meet.
    PRIMS_INLINE Int share(Int i, Int point) const {
        return unit() - maximum(point - src_centre(i), src_centre(i) - point);
    }
};

}  // namespace prims::stencil
