// An axis of a resampling by any ratio, for the boxes of "stencil/gather.cuh".
#pragma once

#include "stencil/gather.cuh"

namespace prims::stencil {

template <class Quotient, class Real_, bool kForward, bool kLinear>
struct ResamplingAxis {
    using Int = typename Quotient::Int;
    using Real = Real_;
    static constexpr bool kHasFixedTaps = kForward;

    Scaling<Quotient> scaling;
    Int src_size, dst_size;

    // Forward, the taps are the floor and the ceiling. Backward, they are the elements of dst that read `at`.
    PRIMS_INLINE Range<Int> taps(Int at) const {
        if (kForward) return {0, kLinear ? 2 : 1};
        const Int centre = scaling.src_centre(at), reach = kLinear ? scaling.unit() : scaling.after();
        return {scaling.dst_from(centre - reach + kLinear), minimum(scaling.dst_from(centre + reach), dst_size)};
    }

    PRIMS_INLINE Tap<Int, Real> tap(Int at, Int i) const {
        if (!kLinear) return {kForward ? scaling.src_at(scaling.dst_centre(at)) : i};
        const Int lowest = scaling.src_centre(0), highest = scaling.src_centre(src_size - 1);
        const Int point = minimum(maximum(scaling.dst_centre(kForward ? at : i), lowest), highest);
        const auto step = math::reciprocal(Weight<Real>(scaling.unit()));
        if (!kForward) {
            const Int share = scaling.share(at, point);
            return {i, share == scaling.unit() ? 1 : share * step};
        }
        const Int floor = scaling.src_at(point - lowest), beyond = point - scaling.src_centre(floor);
        // Where floor and ceiling coincide each takes half, since a weight of 0 would turn an infinity into NaN.
        if (beyond == 0) return {floor, 0.5};
        return {floor + i, (i ? beyond : scaling.unit() - beyond) * step};
    }
};

}  // namespace prims::stencil
