// The catch-all softmax: a group of threads passes over each row for its maximum, its sum, and its results.
//
// Generated: Src, Epilogue, Rows; kAxis, kLog and kInfAsZero.
#include "common/rows.cuh"

using Real = Epilogue::Real;

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_softmax_forward(Src src, Epilogue epilogue, i64 padded_length, Rows rows, i64 length, int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<Rows::At>& row) {
        const auto x = [&](i64 i) { return src.load<Real>(along<kAxis>(row, i)); };
        const Real largest = row.reduce(reduce::Max(), x);
        // The min changes no value. It keeps a scale's product from fusing with the subtraction, which would leave the
        // largest element its rounding error in index of 0, and for a huge one the exponential of that overflows.
        const auto shifted = [&](i64 i) { return math::min(x(i), largest) - largest; };
        const Real total = row.reduce(reduce::Add(), [&](i64 i) { return math::exp(shifted(i)); });
        finish_row<kAxis>(row, padded_length, epilogue, [&](i64 i) {
            if (kInfAsZero && largest == -math::infinity<Real>()) return kLog ? largest : Real(0);
            return kLog ? shifted(i) - math::log(total) : math::exp(shifted(i)) / total;
        });
    });
}
