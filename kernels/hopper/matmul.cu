// Matmul on Hopper.
//
// Generated: the loaders Rows and Columns; Epilogue; Extras; kBatchRank, and
//     kColumnMajor   dst's M axis is the one that is adjacent in memory, and so plays the columns
//     kFolded        all batches share their weights, and their rows are evenly spaced, so they are one tall matrix
#include "hopper/product.cuh"

struct Result {
    conditional<kBulk, TensorMap, Absent> map;
    u32 batch_rows;
    Batch<kBatchRank> batches;

    PRIMS_INLINE auto box(int batch, int row, int column) const {
        if constexpr (kFolded)
            return Coordinates<2>{column, row};
        else
            return batches.locate(column, row, batch);
    }

    // The row is 64-bit so that the compiler sees evenly spaced rows as evenly spaced addresses.
    PRIMS_INLINE Index<kBatchRank + 2> index(u32 batch, i64 row, u32 column) const {
        if constexpr (kFolded) batch = u32(row) / batch_rows, row = u32(row) % batch_rows;
        const auto inner_first = batches.locate(0, 0, batch);
        Index<kBatchRank + 2> at;
#pragma unroll
        for (int axis = 0; axis < kBatchRank; ++axis) at[axis] = u32(inner_first[kBatchRank + 1 - axis]);
        at[kBatchRank + kColumnMajor] = row;
        at[kBatchRank + !kColumnMajor] = column;
        return at;
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    matmul(const __grid_constant__ Rows rows, const __grid_constant__ Columns columns,
           const __grid_constant__ Result result, const __grid_constant__ Epilogue epilogue,
           const __grid_constant__ Schedule schedule, const __grid_constant__ Extras extras) {
    product(rows, columns, result, epilogue, schedule, extras);
}
