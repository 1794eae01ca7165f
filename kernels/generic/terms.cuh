// The sources of a sum, as one kernel parameter.
#pragma once

#include "common/tensor.cuh"

namespace prims {

// The sources that share an accessor type, then the Terms of the next type. The count arrives with the launch, so a
// kernel serves any number of sources up to its capacity.
template <class Real, class Source, int kCapacity, class Next>
struct Terms {
    int count;
    struct { Source source; Real scale; } items[kCapacity];
    Next next;

    template <class At>
    PRIMS_INLINE Real add_to(Real sum, const At& at) const {
        for (int i = 0; i < count; ++i) sum += items[i].scale * items[i].source.template load<Real>(at);
        if constexpr (is_same<Next, Absent>) return sum;
        else return next.add_to(sum, at);
    }
};

}  // namespace prims
