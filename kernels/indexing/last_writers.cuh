// Which of a scatter's equal indices comes last. Only that one writes, so the result does not depend on timing.
#pragma once

#include "common/reduce.cuh"
#include "indexing/indices.cuh"

namespace prims {

// Looks through the later ones, with kSharing lanes: one, or a whole warp whose lanes all have the same position.
template <int kSharing>
struct LastByScan {
    template <class Indices>
    PRIMS_INLINE bool is_last(const Indices& indices, i64 position, i64 row) const {
        int repeats = 0;
#pragma unroll 4
        for (i64 later = position + 1 + threadIdx.x % kSharing; later < indices.count; later += kSharing)
            repeats |= indices.stored(later) == row;
        return reduce::wave(repeats, reduce::Add(), kSharing) == 0;
    }
};

// From a flag for each position, which "indexing/last_writers.cu" writes. Its load waits for no other.
struct LastByFlag {
    u8* is_overwritten;

    template <class Indices>
    PRIMS_INLINE bool is_last(const Indices&, i64 position, i64) const { return !is_overwritten[position]; }
};

}  // namespace prims
