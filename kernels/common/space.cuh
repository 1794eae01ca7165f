// Walking an index space of any size with a one-dimensional grid.
#pragma once

#include "common/epilogue.cuh"

namespace prims {

// The indices of a tensor, padding included, numbered in the order kOrder (axes from innermost to outermost).
template <int... kOrder>
struct Space {
    static constexpr int kRank = sizeof...(kOrder);
    using At = Index<kRank>;

    At dims, padded_dims;
    i64 count;

    PRIMS_INLINE At locate(u64 number) const {
        At at = {};
        ((at[kOrder] = take(number, padded_dims[kOrder])), ...);
        return at;
    }

    PRIMS_INLINE bool is_padding(const At& at) const { return ((at[kOrder] >= dims[kOrder]) || ...); }

private:
    // The lowest digit of `number` in base `size`, which it removes. A 64-bit division is several times slower.
    static PRIMS_INLINE u64 take(u64& number, u64 size) {
        const u64 rest = (number | size) >> 32 ? number / size : u32(number) / u32(size), digit = number - rest * size;
        number = rest;
        return digit;
    }
};

// Writes every element of the epilogue's output, one thread each: `compute(at)` finished, or zero in the padding.
template <class Space, class Epilogue, class Compute>
PRIMS_INLINE void for_each_output(const Space& space, const Epilogue& epilogue, Compute compute) {
    const i64 threads = i64(gridDim.x) * blockDim.x;
    for (i64 number = i64(blockIdx.x) * blockDim.x + threadIdx.x; number < space.count; number += threads) {
        const auto at = space.locate(number);
        if (space.is_padding(at))
            epilogue.output.store(at, 0);
        else
            finish(epilogue, at, compute(at));
    }
}

}  // namespace prims
