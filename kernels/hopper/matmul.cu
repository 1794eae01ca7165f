// Matmul on Hopper.
//
// Generated: the loaders Rows and Columns; Epilogue; kBatchRank; kColumnMajor, if dst's M axis is the one that is
// adjacent in memory, and so plays the columns.
#include "hopper/product.cuh"

using namespace prims::hopper;

struct Result {
    conditional<kBulk, TensorMap, Absent> map;
    Batch<kBatchRank> batches;

    PRIMS_INLINE auto box(int batch, int row, int column) const { return batches.locate(column, row, batch); }

    PRIMS_INLINE Index<kBatchRank + 2> index(int batch, int row, int column) const {
        const auto inner_first = batches.locate(kColumnMajor ? row : column, kColumnMajor ? column : row, batch);
        Index<kBatchRank + 2> at;
#pragma unroll
        for (int axis = 0; axis < kBatchRank + 2; ++axis) at[axis] = inner_first[kBatchRank + 1 - axis];
        return at;
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
matmul(const __grid_constant__ Rows rows, const __grid_constant__ Columns columns, const __grid_constant__ Result result,
       const __grid_constant__ Epilogue epilogue, const __grid_constant__ Schedule schedule) {
    product(rows, columns, result, epilogue, schedule);
}
