// The catch-all gradient of softmax: a group of threads passes over each row for one sum, and again for its results.
//
// Generated: DiffDst, Dst, Epilogue, Rows; kAxis and kLog.
#include "common/rows.cuh"

using Real = Epilogue::Real;

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_softmax_gradient(DiffDst diff_dst, Dst dst, Epilogue epilogue, i64 padded_length, Rows rows, i64 length,
                       int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<Rows::At>& row) {
        const auto dy = [&](i64 i) { return diff_dst.load<Real>(along<kAxis>(row, i)); };
        const auto y = [&](i64 i) { return dst.load<Real>(along<kAxis>(row, i)); };
        const Real total = row.reduce(reduce::Add(), [&](i64 i) { return kLog ? dy(i) : dy(i) * y(i); });
        finish_row<kAxis>(row, padded_length, epilogue, [&](i64 i) {
            return kLog ? dy(i) - math::exp(y(i)) * total : y(i) * (dy(i) - total);
        });
    });
}
