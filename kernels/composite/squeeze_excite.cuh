// The accessors of the expression that "composite/squeeze_excite.cu" ends in.
#pragma once

#include "fused/runs.cuh"

namespace prims::squeeze_excite {

constexpr int kChannels = 8;  // channels

struct At {
    i64 offset;
    Array<f32, kChannels> gate;
};

struct Gate {
    using Element = f32;

    template <class, int>
    PRIMS_INLINE Array<f32, kChannels> load_run(const At& at, int) const { return at.gate; }
};

// A tensor that is laid out as the images are.
template <class T>
struct Whole {
    using Element = T;
    T* data;

    template <class To, int>
    PRIMS_INLINE Array<To, kChannels> load_run(const At& at, int) const {
        return vector::unpack<To>(vector::load<kChannels>(data + at.offset));
    }

    template <class Run>
    PRIMS_INLINE void store_padded(const At& at, const Run& run) const {
        vector::store(data + at.offset, vector::pack<T>(run));
    }
};

}  // namespace prims::squeeze_excite
