// The tokens of a mixture of experts, which are the rows of all of dst's batches.
#pragma once

#include "common/epilogue.cuh"

namespace prims {

// `dims` are dst's, without its columns.
template <int kRank>
PRIMS_INLINE Index<kRank> token_index(const u32 (&dims)[kRank - 1], u32 token, u32 column) {
    Index<kRank> at;
#pragma unroll
    for (int axis = kRank - 2; axis > 0; --axis) at[axis] = token % dims[axis], token /= dims[axis];
    at[0] = token, at[kRank - 1] = column;
    return at;
}

}  // namespace prims
