// The catch-all for prelu's diff_weights: a group of threads sums over the elements that share each weight.
//
// Generated: DiffDst, Src, Sharing (the indices that share a weight), Epilogue, Rows (those of diff_weights).
#include "common/rows.cuh"
#include "elementwise/prelu.cuh"

using Value = Epilogue::Value;

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_prelu_weights_gradient(DiffDst diff_dst, Src src, Sharing sharing, Epilogue epilogue, Rows rows, i64 length,
                             int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<Rows::At>& row) {
        const Value total = row.reduce(reduce::Add(), [&](i64 position) {
            Src::At at = sharing.locate(position);
#pragma unroll
            for (int axis = 0; axis < Rows::kRank; ++axis) at[Sharing::kRank - Rows::kRank + axis] += row.at[axis];
            return prelu::weight_term(diff_dst.load<Value>(at), src.load<Value>(at));
        });
        finish_total(row, rows, epilogue, total);
    });
}
