// wgrad on Hopper, as an implicit GEMM with TMA im2col. The rows are a group's output channels, the columns each tap's
// input channels, rounded up to whole strips, and the batch is the groups.
//
// Generated: kSpatialRank; kHasGroupAxis.
#include "gemm/sm90/mainloop.cuh"
#include "conv/implicit_gemm/sm90_im2col_loaders.cuh"

struct Result {
    static constexpr int kRank = kHasGroupAxis + 2 + kSpatialRank;

    Destination destination;
    u32 group_outputs, inputs, is_flipped;
    Divisor columns_per_tap;
    Array<Divisor, kSpatialRank> taps;  // W first

    PRIMS_INLINE Coordinates<3> box(const WorkTile& at) const { return {at.column, at.row, at.batch}; }

    // A hole, which is a column that only fills a strip, has the index of its tap's first input.
    PRIMS_INLINE Index<kRank> index(const WorkTile& tile, i64 row, u32 column) const {
        Index<kRank> at = {tile.batch};
        at[kHasGroupAxis] = kHasGroupAxis ? row : tile.batch * group_outputs + row;
        const u32 input = columns_per_tap.take(column);
        at[kHasGroupAxis + 1] = input < inputs ? input : 0;
        const auto tap = tap_coordinates<kSpatialRank, false>(taps, column);
#pragma unroll
        for (int i = 0; i < kSpatialRank; ++i) at[kRank - 1 - i] = is_flipped ? taps[i].size - 1 - tap[i] : tap[i];
        return at;
    }

    PRIMS_INLINE bool is_hole(const WorkTile&, u32, u32 column) const { return columns_per_tap.take(column) >= inputs; }
};

#define PRIMS_ENTRY prims_conv_weights
#include "gemm/sm90/entry.cuh"
