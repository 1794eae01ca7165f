// Cross-entropy as a statistics pass: online softmax, with the label's logit and the mean beside it. A logit counts as
// a maximum whose sum is 1, so the same kernel combines the results of several splits.
//
// A row that is not split may get its gradient here too. Its threads then read it again, from L1 or L2.
//
// Generated: Src (the logits, or the splits' maxima), Sums, Picked, Means, DiffDst, Labels; RowMax, RowSum,
// RowPicked, RowMean, Dst, DiffLogits; Criterion; kSmooths, kIsFirst, kIsLast.
#include "logits/labels.cuh"

PRIMS_ROW_KERNEL prims_cross_entropy_kernel(Src src, Sums sums, Picked picks, Means means, DiffDst diff_dst,
                                            Labels labels, RowMax max_out, RowSum sum_out, RowPicked picked_out,
                                            RowMean mean_out, Dst dst, DiffLogits diff_logits, Criterion criterion,
                                            Rows rows) {
    const Row row = my_row(rows);
    const RowLabels label(row, labels, criterion);
    PerRow row_max = each_row(-math::infinity<Real>()), sum = each_row(0), picked = sum, mean = sum;
    const auto raise_to = [&](const PerRow& larger) {
        sum = per_row([&](int i) { return sum[i] * softmax::term(row_max[i], larger[i]); });
        row_max = larger;
    };
    const auto add = [](PerRow& total, const Tile& tile, auto term) {
        const PerRow more = tile.fold(reduce::Add(), term);
        total = per_row([&](int i) { return total[i] + more[i]; });
    };

    // A long row that is ignored is not read. A short one is, so that its loads need not wait for the label's.
    const bool is_long = row.positions > 2 * kVectors * rows.threads_per_row();
    if (!kIsFirst || !is_long || any_row([&](int i) { return label[i] >= 0; }))
        for_each_tile(row, [&](const Tile& tile) {
            const PerElement x = tile.load<kIsGiven<DiffLogits> ? Cache::kKeep : Cache::kStream>(src);
            const PerElement weight = tile.load(sums, 1);
            const PerRow largest = tile.fold(reduce::Max(), [&](int i) { return x[i]; });
            raise_to(per_row([&](int i) { return math::max(row_max[i], largest[i]); }));
            add(sum, tile, [&](int i) { return weight[i] * softmax::term(x[i], row_max[i]); });
            const PerElement part = kIsFirst ? x : tile.load(means), pick = tile.load(picks);
            if (kSmooths) add(mean, tile, [&](int i) { return kIsFirst ? part[i] * criterion.share : part[i]; });
            if (!kIsFirst) add(picked, tile, [&](int i) { return pick[i]; });
        });
    // The sums need `picked`, so it is read before any thread overwrites the logits with their gradient.
    if (kIsFirst) picked = label.picked(src);

    raise_to(row.all_reduce(reduce::Max(), row_max));
    if (kSmooths) row.all_reduce_sums(sum, picked, mean);
    else row.all_reduce_sums(sum, picked);
    // A split that is all -inf has a sum of 0, and a whole such row has NaN.
    if (kIsLast) sum = per_row([&](int i) { return sum[i] + (row_max[i] - row_max[i]); });
    row.store(max_out, per_row([&](int i) { return label[i] >= 0 ? row_max[i] : 0; }));
    row.store(sum_out, per_row([&](int i) { return label[i] >= 0 ? sum[i] : 1; }));
    row.store(picked_out, picked);
    row.store(mean_out, mean);
    if (kIsLast) row.store(dst, per_row([&](int i) {
        return criterion.loss(label[i], {row_max[i], sum[i], picked[i], mean[i]});
    }));
    if constexpr (kIsGiven<DiffLogits>) {
        const PerRow dy = row.load(diff_dst);
        for_each_tile(row, [&](const Tile& tile) {
            label.write_gradient(tile, src, diff_logits, row_max, sum, dy, criterion);
        });
    }
}
