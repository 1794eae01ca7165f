// Column statistics in the epilogue of the Hopper GEMM's packed store, from each finished panel in shared memory.
//
// The rows of a panel are a *set*. Each set gets its own partial result for every column, in a matrix with a row for
// each set, and another kernel combines those in a fixed order. A warp takes 16 columns.
#pragma once

#include "arch/sm90_ptx.cuh"
#include "reduce/normalization.cuh"

namespace prims::hopper {

// A warp's part of a panel. A lane has the columns lane / 4 and 8 more, and two lanes of each four store one each.
template <class T, int kRows, int kColumns>
struct Set {
    int lane, first, rows, columns;  // the warp's first column, and what is left of the result from the panel on
    u32 number, column;              // the lane's first column, in the result

    template <class Store, class Tile>
    PRIMS_INLINE Set(const Store& store, const Tile& corner)
        : lane(store.self.lane), first(store.self.warp * 16), rows(store.scheduler.rows - corner.row),
          columns(store.scheduler.columns - corner.column), number(u32(corner.row) / kRows),
          column(corner.batch * store.scheduler.columns + corner.column + first + lane / 4) {}

    PRIMS_INLINE bool is_empty() const { return first >= kColumns || first >= columns || rows <= 0; }
    PRIMS_INLINE bool has_column(int c) const { return first + 8 * c + lane / 4 < columns; }
    PRIMS_INLINE bool stores() const { return lane % 4 < 2 && has_column(lane % 2); }
    PRIMS_INLINE i64 stored_at(u32 pitch) const { return i64(number) * pitch + column + lane % 2 * 8; }
    PRIMS_INLINE f32 stored(Array<f32, 2> pair) const { return lane % 2 ? pair[1] : pair[0]; }

    // A bit for each row.
    template <class Result, class Tile>
    PRIMS_INLINE Array<u32, 2> existing(const Result& result, const Tile& corner) const {
        Array<u32, 2> exist;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int row = 32 * i + lane;
            exist[i] = __ballot_sync(~0u, row < minimum(kRows, rows) && !result.is_hole(corner, corner.row + row, 0));
        }
        return exist;
    }

    // The lane's sums of a and of a * b, where {a, b} = `terms(c, elements)` of the slots' panels in its column `c`.
    // A transposing ldmatrix gives a lane two neighbouring rows of each 8 x 8 block, in one column.
    template <int... kSlots, class Address, class Terms>
    PRIMS_INLINE Array<Array<f32, 2>, 2> add_up(Address address, Array<u32, 2> exist, Terms terms) const {
        constexpr int kCount = sizeof...(kSlots);
        const Array<u32, kCount> matrix_rows = {{address(kSlots, lane % 16, first + lane / 16 * 8)...}};
        Array<Array<f32, 2>, 2> sums = {};
#pragma unroll
        for (int row = 0; row < kRows; row += 16) {
            Array<Array<u32, 4>, kCount> blocks;
#pragma unroll
            for (int s = 0; s < kCount; ++s) blocks[s] = load_matrices<true>(matrix_rows[s] + row * kColumns * sizeof(T));
            const u32 own = exist[row / 32] >> lane % 4 * 2;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                Array<f32, kCount> elements;
#pragma unroll
                for (int s = 0; s < kCount; ++s) elements[s] = convert<f32>(bit_cast<Array<T, 2>>(blocks[s][i / 2])[i % 2]);
                const int c = i / 4, bit = row % 32 + i / 2 % 2 * 8 + i % 2;
                const Array<f32, 2> factors = terms(c, elements);
                if (own >> bit & 1) sums[0][c] += factors[0], sums[1][c] += factors[0] * factors[1];
            }
        }
        return sums;
    }

    PRIMS_INLINE f32 total(Array<f32, 2> pair) const {
        const f32 half = stored(pair) + shuffle_xor(lane % 2 ? pair[0] : pair[1], 1);
        return half + shuffle_xor(half, 2);
    }
};

// Of the result in `kSlot`: its sums, or with kMoments the sets that "reduce/welford.cu" combines.
template <int kSlot, bool kMoments, bool kMayOverflow>
struct Summary {
    f32 *sums_or_means, *m2s, *shrunk_m2s, *counts;
    u32 pitch;

    template <class T, int kRows, int kColumns, class Store, class Tile, class Address>
    PRIMS_INLINE void add(const Store& store, const Tile& corner, Address address) const {
        const Set<T, kRows, kColumns> set(store, corner);
        if (set.is_empty()) return;
        const Array<u32, 2> exist = set.existing(store.result, corner);
        const f32 count = __popc(exist[0]) + __popc(exist[1]);
        const int lane = set.lane;

        // Deviations are taken from the set's first element, so that a large mean cancels nothing.
        Array<f32, 2> centre = {};
        if constexpr (kMoments) {
            const int row = exist[0] ? __ffs(exist[0]) - 1 : exist[1] ? __ffs(exist[1]) + 31 : 0;
#pragma unroll
            for (int c = 0; c < 2; ++c) {
                const u32 pair = load_shared<u32, 1>(address(kSlot, row, set.first + 8 * c + lane / 8 * 2))[0];
                centre[c] = count ? convert<f32>(bit_cast<Array<T, 2>>(pair >> (lane & 4) * 4)[0]) : 0;
            }
        }

        const i64 at = set.stored_at(pitch);
#pragma unroll 1
        for (f32 scale = 1;; scale = normalization::kShrink<f32>) {  // a second time only if a square has overflowed
            const auto sums = set.template add_up<kSlot>(address, exist, [&](int c, Array<f32, 1> x) {
                const f32 deviation = kMoments ? math::fma(x[0], scale, -centre[c] * scale) : x[0];
                return Array<f32, 2>{{deviation, deviation}};
            });
            const f32 sum = set.total(sums[0]);
            const normalization::Moments<f32> moments(count, sum, kMoments ? set.total(sums[1]) : 0, 0);
            if (set.stores()) {
                if (scale == 1) sums_or_means[at] = kMoments ? set.stored(centre) + moments.correction : sum;
                if (scale == 1 && kMoments) m2s[at] = moments.m2;
                const f32 shrink = scale == 1 ? normalization::kShrink<f32> : 1;
                if (kMayOverflow) shrunk_m2s[at] = moments.m2 * shrink * shrink;
            }
            if (!kMayOverflow || scale != 1 || !__ballot_sync(~0u, !moments.fits())) break;
        }
        if (kMoments && set.column == 0 && lane == 0) counts[set.number] = count;
    }
};

// The sums of "reduce/normalization_backward_sums.cu". The gradient is the result in slot 0, and the normalization's
// src an auxiliary load that no result overwrites.
template <int kSrcSlot>
struct GradientSummary {
    f32 *sums, *products;
    const f32 *means, *variances;
    f32 eps;
    u32 pitch;

    template <class T, int kRows, int kColumns, class Store, class Tile, class Address>
    PRIMS_INLINE void add(const Store& store, const Tile& corner, Address address) const {
        const Set<T, kRows, kColumns> set(store, corner);
        if (set.is_empty()) return;
        Array<f32, 2> mean, rstd;
#pragma unroll
        for (int c = 0; c < 2; ++c) {
            const u32 column = minimum(set.column + 8 * c, pitch - 1);
            mean[c] = means[column], rstd[c] = normalization::rstd_of(variances[column], eps);
        }
        const Array<u32, 2> exist = set.existing(store.result, corner);
        const auto found = set.template add_up<0, kSrcSlot>(address, exist, [&](int c, Array<f32, 2> x) {
            return Array<f32, 2>{{x[0], (x[1] - mean[c]) * rstd[c]}};
        });
        const f32 sum = set.total(found[0]), product = set.total(found[1]);
        if (set.stores()) sums[set.stored_at(pitch)] = sum, products[set.stored_at(pitch)] = product;
    }
};

}  // namespace prims::hopper
