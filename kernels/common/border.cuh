// What lies beyond the ends of an axis. `prims.kinds.window.BORDERS` has the same order.
#pragma once

#include "common/space.cuh"

namespace prims::border {

enum Mode { kConstant, kReflect, kReplicate, kCircular, kSymmetric };

// The index in an axis of `size` that stands for `i`, which lies outside it, at any distance.
template <int kMode>
PRIMS_INLINE i64 source(i64 i, i64 size) {
    if (kMode == kReplicate || size == 1) return i < 0 ? 0 : size - 1;
    const i64 period = kMode == kCircular ? size : kMode == kReflect ? 2 * size - 2 : 2 * size;
    u64 distance = i < 0 ? -1 - i : i;
    const i64 remainder = take_digit(distance, period), phase = i < 0 ? period - 1 - remainder : remainder;
    return phase < size ? phase : period - phase - (kMode == kSymmetric);
}

// The same with no branch or division, for an `i` inside the axis or within one image of it. One that is further out,
// as a tile's overhang may be, still gives some index in the axis.
template <int kMode>
PRIMS_INLINE int near_source(int i, int size) {
    constexpr int kRepeatsEdge = kMode == kSymmetric;
    if constexpr (kMode == kCircular) i += i < 0 ? size : i >= size ? -size : 0;
    else if constexpr (kMode != kReplicate) i = minimum(maximum(i, -kRepeatsEdge - i), 2 * size - 2 + kRepeatsEdge - i);
    return minimum(maximum(i, 0), size - 1);
}

// For a gradient: the least index from `start` on that is `i` or stands for it. With none, it is beyond any border.
template <int kMode>
PRIMS_INLINE i64 next_image(i64 start, i64 i, i64 size) {
    constexpr i64 kNone = 1ll << 62;
    if (kMode == kConstant) return start <= i ? i : kNone;
    if (kMode == kReplicate || size == 1) {
        const i64 found = i == 0 ? start : maximum(start, i);
        return found <= i || i == size - 1 ? found : kNone;
    }
    const i64 period = kMode == kCircular ? size : kMode == kReflect ? 2 * size - 2 : 2 * size;
    const auto next = [&](i64 phase) {
        u64 distance = phase >= start ? phase - start : start - 1 - phase;
        const i64 remainder = distance < u64(period) ? distance : take_digit(distance, period);
        return start + (phase >= start ? remainder : period - 1 - remainder);
    };
    return kMode == kCircular ? next(i) : minimum(next(i), next(-i - (kMode == kSymmetric)));
}

// Calls `visit(image)` for each index of the padded tensor that is `at` or stands for it, in row-major order. The last
// kAxes are padded, from `begin` up to `end`.
template <int kMode, int kRank, int kAxes, class Visit>
PRIMS_INLINE void for_each_image(const Index<kRank>& at, const Index<kAxes>& sizes, const Index<kAxes>& begin,
                                 const Index<kAxes>& end, Visit visit) {
    constexpr int kLead = kRank - kAxes;
    Index<kRank> first = at;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
        first[kLead + axis] = next_image<kMode>(begin[axis], at[kLead + axis], sizes[axis]);
        if (first[kLead + axis] >= end[axis]) return;
    }
    Index<kRank> image = first;
    for (bool has_next = true; has_next;) {
        visit(image);
        has_next = false;
#pragma unroll
        for (int axis = kAxes - 1; axis >= 0; --axis) {
            if (has_next) continue;
            const i64 next = next_image<kMode>(image[kLead + axis] + 1, at[kLead + axis], sizes[axis]);
            has_next = next < end[axis];
            image[kLead + axis] = has_next ? next : first[kLead + axis];
        }
    }
}

}  // namespace prims::border
