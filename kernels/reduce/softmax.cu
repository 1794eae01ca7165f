// Softmax in a single pass, or as the apply pass after "reduce/online_sum.cu".
//
// Generated: Src, Maxima, Sums, Dst; kLog and kInfAsZero.
#include "reduce/skeleton.cuh"
#include "reduce/softmax.cuh"

PRIMS_ROW_KERNEL prims_softmax_kernel(Src src, Maxima maxima, Sums sums, Dst dst, Rows rows) {
    const Row row = my_row(rows);
    PerRow row_max = row.load(maxima), sum = row.load(sums);
    for_each_tile(row, [&](const Tile& tile) {
        const PerElement x = tile.load(src);
        if constexpr (kPass == kSinglePass) row_max = tile.total(reduce::Max(), [&](int i) { return x[i]; });
        // A row that is all -inf keeps its values, whose powers are 0, and has a sum of 1.
        const auto is_masked = [&](int i) { return kInfAsZero && row_max[i] == -math::infinity<Real>(); };
        const PerElement shifted = per_element([&](int i) { return is_masked(i) ? x[i] : x[i] - row_max[i]; });
        const PerElement power = per_element([&](int i) { return softmax::fast_exp(shifted[i]); });
        if constexpr (kPass == kSinglePass) sum = tile.total(reduce::Add(), [&](int i) { return power[i]; });
        const PerRow total = per_row([&](int i) { return is_masked(i) ? 1 : sum[i]; });
        const PerRow norm = per_row([&](int i) { return kLog ? math::log(total[i]) : 1 / total[i]; });
        tile.store(dst, per_element([&](int i) { return kLog ? shifted[i] - norm[i] : power[i] * norm[i]; }));
    });
}
