// The catch-all softmax: a group of threads passes over each row for its maximum, its sum, and its results.
//
// Generated: Src, Epilogue, Rows; kAxis and kLog.
#include "common/rows.cuh"

using Real = Epilogue::Real;

extern "C" __global__ void __launch_bounds__(kLargestRowGroup)
softmax_forward(Src src, Epilogue epilogue, i64 padded_length, Rows rows, i64 length, int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<Rows::At>& row) {
        const auto x = [&](i64 i) { return src.load<Real>(along<kAxis>(row, i)); };
        const Real largest = row.reduce(reduce::Max(), x);
        const Real total = row.reduce(reduce::Add(), [&](i64 i) { return math::exp(x(i) - largest); });
        finish_row<kAxis>(row, padded_length, epilogue, [&](i64 i) {
            return kLog ? x(i) - largest - math::log(total) : math::exp(x(i) - largest) / total;
        });
    });
}
