// The labels of a thread's rows, for the cross-entropy kernels on "reduce/skeleton.cuh".
#pragma once

#include "reduce/skeleton.cuh"
#include "reduce/softmax.cuh"

template <int kAxes> constexpr int kFirstOf = kAxes & 1 ? 0 : 1 + kFirstOf<kAxes / 2>;
template <> constexpr int kFirstOf<0> = 0;
constexpr int kClassAxis = kFirstOf<kReducedAxes>;

struct RowLabels {
    const Row& row;
    Array<int, kVectorRows> classes;

    PRIMS_INLINE RowLabels(const Row& row, const Labels& labels, const Criterion& criterion) : row(row) {
        const auto stored = labels.load_run<i64, kVectorRows>(row.at, kVectorRows);
        unrolled<kVectorRows>([&](int r) { classes[r] = criterion.class_of(stored[r]); });
    }

    PRIMS_INLINE int operator[](int element) const { return classes[element % kVectorRows]; }

    // The index of class 0, which the shift of a peeled row moves.
    PRIMS_INLINE i64 origin() const { return kIsPeeled ? row.at[kLast] - row.head : 0; }

    // The label's logit in one thread of the row, and 0 in the others.
    template <class Logits>
    PRIMS_INLINE PerRow picked(const Logits& logits) const {
        return per_row([&](int r) {
            At at = row.at;
            at[kLast] += r;
            at[kClassAxis] = origin() + classes[r];
            return row.member == 0 && row.split == 0 && classes[r] >= 0 ? logits.template load<Real>(at) : 0;
        });
    }

    PRIMS_INLINE bool is_label(const Tile& tile, int element) const {
        if (element >= kInVectors) return tile.edge_at(element - kInVectors)[kLast] - origin() == classes[0];
        const int first = row.head + tile.position(element / kVectorSize) * kVectorPositions;
        return (*this)[element] - first == element % kVectorPositions;
    }

    // Reads a tile of the logits for the last time, and writes its gradient, which may replace it.
    template <class Logits, class Output>
    PRIMS_INLINE void write_gradient(const Tile& tile, const Logits& logits, const Output& output,
                                     const PerRow& row_max, const PerRow& row_sum, const PerRow& diff_dst,
                                     const Criterion& criterion) const {
        const PerElement x = tile.load<Cache::kStream>(logits);
        constexpr bool kBranches = kVectorPositions > 1;  // which spares each element a choice
        if (kBranches && classes[0] < 0)
            return tile.store(output, repeated<kCount>(criterion.without_class(classes[0])));
        const PerRow gain = per_row([&](int i) { return diff_dst[i] / row_sum[i]; });
        tile.store(output, per_element([&](int i) {
            const Real of_label = criterion.target(true) * diff_dst[i];
            const Real target = is_label(tile, i) ? of_label : criterion.target(false) * diff_dst[i];
            const Real gradient = softmax::fast_exp(x[i] - row_max[i]) * gain[i] - target;
            return kBranches || (*this)[i] >= 0 ? gradient : criterion.without_class((*this)[i]);
        }));
    }
};
