// The gradient of cross-entropy: an apply pass on the rows' statistics, or a single pass that also gives the loss.
//
// Generated: Logits, DiffDst, RowMax, RowSum, Labels; DiffLogits, Loss; Criterion; kSmooths.
#include "logits/labels.cuh"

PRIMS_ROW_KERNEL cross_entropy_backward_kernel(Logits logits, DiffDst diff_dst, RowMax maxima, RowSum sums,
                                               Labels labels, DiffLogits diff_logits, Loss loss, Criterion criterion,
                                               Rows rows) {
    const Row row = my_row(rows);
    PerRow row_max = row.load(maxima), sum = row.load(sums);
    for_each_tile(row, [&](const Tile& tile) {
        const PerElement x = tile.load(logits);
        const PerRow dy = row.load(diff_dst);
        const RowLabels label(row, labels, criterion);
        // The sums below need `picked`, so it is read before any thread overwrites the logits with their gradient.
        PerRow picked = kIsGiven<Loss> ? label.picked(logits) : each_row(0), mean = each_row(0);
        if (kIsGiven<Loss> && kSmooths) mean = tile.fold(reduce::Add(), [&](int i) { return x[i] * criterion.share; });
        if constexpr (kPass == kSinglePass) row_max = tile.total(reduce::Max(), [&](int i) { return x[i]; });
        const PerElement power = per_element([&](int i) { return softmax::fast_exp(x[i] - row_max[i]); });
        if constexpr (kPass == kSinglePass) {
            sum = tile.fold(reduce::Add(), [&](int i) { return power[i]; });
            if (!kIsGiven<Loss>) row.all_reduce_sums(sum);
            else if (kSmooths) row.all_reduce_sums(sum, picked, mean);
            else row.all_reduce_sums(sum, picked);
        }
        const PerRow norm = per_row([&](int i) { return 1 / sum[i]; });
        tile.store(diff_logits, per_element([&](int i) {
            const Real gradient = (power[i] * norm[i] - criterion.target(label.is_label(tile, i))) * dy[i];
            return label[i] >= 0 ? gradient : criterion.without_class(label[i]);
        }));
        row.store(loss, per_row([&](int i) {
            return criterion.loss(label[i], {row_max[i], sum[i], picked[i], mean[i]});
        }));
    });
}
