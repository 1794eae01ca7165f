// The gradient of cross-entropy, as an apply pass on the rows' statistics.
//
// Generated: Logits, DiffDst, RowMax, RowSum, Labels; DiffLogits; Criterion.
#include "logits/labels.cuh"

PRIMS_ROW_KERNEL prims_cross_entropy_backward_kernel(Logits logits, DiffDst diff_dst, RowMax row_max, RowSum row_sum,
                                                     Labels labels, DiffLogits diff_logits, Criterion criterion,
                                                     Rows rows) {
    const Row row = my_row(rows);
    for_each_tile(row, [&](const Tile& tile) {
        const RowLabels label(row, labels, criterion);
        const PerRow dy = row.load(diff_dst);
        label.write_gradient(tile, logits, diff_logits, row.load(row_max), row.load(row_sum), dy, criterion);
    });
}
