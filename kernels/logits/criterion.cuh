// The arithmetic of cross-entropy, given a row's statistics. All of its kernels share it.
#pragma once

#include "common/math.cuh"
#include "indexing/indices.cuh"

namespace prims {

// In place of a class.
constexpr int kIgnored = -1, kOutOfRange = -2;

// What a loss is made of: the largest logit, the sum of exp(x - largest), the label's logit, and the mean of all.
template <class Real>
struct RowSums {
    Real row_max, row_sum, picked, mean;
};

// kAxis, that of the classes, is for the emulator's message. Without kSmooths the mean is not read, since it may be
// -inf.
template <class Real, int kAxis, bool kSmooths>
struct CrossEntropy {
    i64 classes, ignore_index;
    Real smoothing, share;  // which is 1 / classes

    PRIMS_INLINE int class_of(i64 label) const {
        if (label == ignore_index) return kIgnored;
        if (u64(label) < u64(classes)) return int(label);
        refuse_index(label, kAxis, classes);
        return kOutOfRange;
    }

    // The maximum is subtracted before the logarithm is added, or large logits would round that away.
    PRIMS_INLINE Real loss(int label, const RowSums<Real>& sums) const {
        Real below = sums.row_max - sums.picked;
        if constexpr (kSmooths) below = (1 - smoothing) * below + smoothing * (sums.row_max - sums.mean);
        return label >= 0 ? below + math::log(sums.row_sum) : without_class(label);
    }

    // The probability that the target gives to a class.
    PRIMS_INLINE Real target(bool is_label) const {
        const Real spread = kSmooths ? smoothing * share : 0;
        return is_label ? (kSmooths ? 1 - smoothing + spread : 1) : spread;
    }

    // The loss and the gradient of a row whose label names no class.
    static PRIMS_INLINE Real without_class(int label) { return label == kIgnored ? 0 : bit_cast<f32>(0x7fc00000); }
};

}  // namespace prims
