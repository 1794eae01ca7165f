// The catch-all cross-entropy, in every pass: a group of threads goes over each row for each of its statistics that is
// not given, and once more for the gradient.
//
// Generated: Logits, Labels, DiffDst, SavedMax, SavedSum; RowMax, RowSum, Loss, DiffLogits; Criterion, Rows; Real;
// kSmooths.
#include "common/rows.cuh"

constexpr int kAxis = Rows::kRank - 1;
using RowIndex = Index<kAxis>;

template <class Input>
PRIMS_INLINE Real load(const Input& input, const RowIndex& at) {
    if constexpr (kIsGiven<Input>) return input.template load<Real>(at);
    else return 0;
}

template <class Output>
PRIMS_INLINE void store(const Output& output, const RowIndex& at, Real value) {
    if constexpr (kIsGiven<Output>) finish(output, at, value);
}

template <class Output, class Compute>
PRIMS_INLINE void store_row(const Output& output, const Row<Rows::At>& row, i64 padded_length, Compute compute) {
    if constexpr (kIsGiven<Output>) finish_row<kAxis>(row, padded_length, output, compute);
}

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_cross_entropy(Logits logits, Labels labels, DiffDst diff_dst, SavedMax saved_max, SavedSum saved_sum,
                    RowMax max_out, RowSum sum_out, Loss loss, DiffLogits diff_logits, Criterion criterion,
                    i64 padded_length, Rows rows, i64 length, int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<Rows::At>& row) {
        RowIndex at = {};
        for (int axis = 0; axis < kAxis; ++axis) at[axis] = row.length ? row.at[axis] : 0;
        const auto x = [&](i64 i) { return logits.load<Real>(along<kAxis>(row, i)); };
        const int label = row.length ? criterion.class_of(labels.load<i64>(at)) : kIgnored;

        RowSums<Real> sums = {load(saved_max, at), load(saved_sum, at)};
        // The min keeps a scale's product from fusing with the subtraction, as in the catch-all softmax.
        const auto power = [&](i64 i) {
            return math::exp((kIsGiven<SavedMax> ? x(i) : math::min(x(i), sums.row_max)) - sums.row_max);
        };
        if constexpr (!kIsGiven<SavedMax>) {
            sums.row_max = row.reduce(reduce::Max(), x);
            sums.row_sum = row.reduce(reduce::Add(), power);
            sums.picked = row.reduce(reduce::Add(), [&](i64 i) { return i == label ? x(i) : 0; });
            if (kSmooths) sums.mean = row.reduce(reduce::Add(), [&](i64 i) { return x(i) * criterion.share; });
        }
        if (row.length && row.member == 0) {
            store(max_out, at, label >= 0 ? sums.row_max : 0);
            store(sum_out, at, label >= 0 ? sums.row_sum : 1);
            store(loss, at, criterion.loss(label, sums));
        }
        const Real dy = load(diff_dst, at);
        store_row(diff_logits, row, padded_length, [&](i64 i) {
            return label >= 0 ? (power(i) / sums.row_sum - criterion.target(i == label)) * dy
                              : criterion.without_class(label);
        });
    });
}
