// The gradient of softmax, in a single pass, or as the apply pass after a reduction has found each row's sum.
//
// Generated: DiffDst, Dst, Sums, DiffSrc; kLog.
#include "reduce/skeleton.cuh"
#include "reduce/softmax.cuh"

PRIMS_ROW_KERNEL prims_softmax_backward_kernel(DiffDst diff_dst, Dst dst, Sums sums, DiffSrc diff_src, Rows rows) {
    const Row row = my_row(rows);
    PerRow sum = row.load(sums);
    for_each_tile(row, [&](const Tile& tile) {
        const PerElement dy = tile.load(diff_dst), y = tile.load(dst);
        if constexpr (kPass == kSinglePass)
            sum = tile.total(reduce::Add(), [&](int i) { return kLog ? dy[i] : dy[i] * y[i]; });
        tile.store(diff_src, per_element([&](int i) {
            return kLog ? dy[i] - softmax::fast_exp(y[i]) * sum[i] : y[i] * (dy[i] - sum[i]);
        }));
    });
}
