// Batched matmul on the warp-specialized GEMM.
//
// Generated: kBatchRank, and
//     kColumnMajor   dst's M axis is the one that is adjacent in memory, and so plays the columns
//     kFolded        all batches share their weights, and their rows are evenly spaced, so they are one tall matrix
//     kRowAxis       the one axis of dst that those rows run along, which spares a division; or -1
#include "gemm/sm90/mainloop.cuh"

struct Result {
    Destination destination;
    u32 batch_rows;
    Batch<kBatchRank> batches;

    // A panel must not reach into the next group, so that map has the rows as `clipping_axes` in tma_operand.py has them.
    PRIMS_INLINE auto box(const WorkTile& at) const {
        if constexpr (kGroupsRows) {
            constexpr int kFar = 1 << 30;
            const int row = at.row, end = minimum(row + (kSwapped ? kPanel : 64), at.end);
            return Coordinates<4>{at.column, kFar - (end - row), kFar, end};
        } else if constexpr (kFolded) {
            return Coordinates<2>{at.column, at.row};
        } else {
            return batches.locate(at.column, at.row, at.batch);
        }
    }

    // The row is 64-bit so that the compiler sees evenly spaced rows as evenly spaced addresses.
    PRIMS_INLINE Index<kBatchRank + 2> index(const WorkTile& tile, i64 row, u32 column) const {
        if constexpr (kRowAxis >= 0) {
            Index<kBatchRank + 2> at = {};
            at[kRowAxis] = row, at[kBatchRank + !kColumnMajor] = column;
            return at;
        }
        u32 batch = tile.batch;
        if constexpr (kFolded) batch = u32(row) / batch_rows, row = u32(row) % batch_rows;
        const auto inner_first = batches.locate(0, 0, batch);
        Index<kBatchRank + 2> at;
#pragma unroll
        for (int axis = 0; axis < kBatchRank; ++axis) at[axis] = u32(inner_first[kBatchRank + 1 - axis]);
        at[kBatchRank + kColumnMajor] = row;
        at[kBatchRank + !kColumnMajor] = column;
        return at;
    }

    PRIMS_INLINE bool is_hole(const WorkTile&, u32, u32) const { return false; }
};

#define PRIMS_ENTRY prims_matmul
#include "gemm/sm90/entry.cuh"
