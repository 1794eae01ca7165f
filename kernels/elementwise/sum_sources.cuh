// The sources of a sum, as one kernel parameter.
#pragma once

#include "common/tensor.cuh"

namespace prims {

// The sources that share an accessor type, then those of the next type. The count arrives with the launch, so a
// kernel serves any number of sources up to its capacity.
template <class Real, class Source, int kCapacity, class Next>
struct SumSources {
    int count;
    struct { Source source; Component<Real> scale; } items[kCapacity];
    Next next;

    // The weighted sum, as an accessor gives its run.
    template <class To, int N, class At>
    PRIMS_INLINE Array<Real, N> load_run(const At& at, int existing, Array<Real, N> sum = {}) const {
#pragma unroll 4
        for (int i = 0; i < count; ++i) {
            const auto run = items[i].source.template load_run<Real, N>(at, existing);
#pragma unroll
            for (int j = 0; j < N; ++j) sum[j] += items[i].scale * run[j];
        }
        if constexpr (!kIsGiven<Next>) return sum;
        else return next.template load_run<To, N>(at, existing, sum);
    }
};

}  // namespace prims
