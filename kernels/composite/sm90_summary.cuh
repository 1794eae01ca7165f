// Column statistics in the epilogue of the Hopper GEMM's packed store, from each finished panel in shared memory.
//
// The rows of a panel are a *set*. Each set gets its own partial result for every column, in a matrix with a row for
// each set, and another kernel combines those in a fixed order. A warp takes 16 columns.
#pragma once

#include "arch/sm90_ptx.cuh"
#include "reduce/normalization.cuh"

namespace prims::hopper {

// Of the result in `kSlot`: its sums, or with kMoments the sets that "reduce/welford.cu" combines.
template <int kSlot, bool kMoments, bool kMayOverflow>
struct Summary {
    f32 *sums_or_means, *m2s, *shrunk_m2s, *counts;
    u32 pitch;

    template <class T, int kRows, int kColumns, class Store, class Tile, class Address>
    PRIMS_INLINE void add(const Store& store, const Tile& corner, Address address) const {
        const int lane = store.self.lane, first = store.self.warp * 16;
        const int rows = store.scheduler.rows - corner.row, columns = store.scheduler.columns - corner.column;
        if (first >= kColumns || first >= columns || rows <= 0) return;

        Array<u32, 2> exist;  // a bit for each row
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int row = 32 * i + lane;
            exist[i] = __ballot_sync(~0u, row < minimum(kRows, rows) && !store.result.is_hole(corner, corner.row + row, 0));
        }
        const f32 count = __popc(exist[0]) + __popc(exist[1]);

        // Deviations are taken from the set's first element, so that a large mean cancels nothing.
        Array<f32, 2> centre = {};
        if constexpr (kMoments) {
            const int row = exist[0] ? __ffs(exist[0]) - 1 : exist[1] ? __ffs(exist[1]) + 31 : 0;
#pragma unroll
            for (int c = 0; c < 2; ++c) {
                const u32 pair = load_shared<u32, 1>(address(kSlot, row, first + 8 * c + lane / 8 * 2))[0];
                centre[c] = count ? convert<f32>(bit_cast<Array<T, 2>>(pair >> (lane & 4) * 4)[0]) : 0;
            }
        }

        const u32 set = u32(corner.row) / kRows;
        const i64 start = i64(set) * pitch + corner.batch * store.scheduler.columns + corner.column + first + lane / 4;
        const u32 matrix_row = address(kSlot, lane % 16, first + lane / 16 * 8);
#pragma unroll 1
        for (f32 scale = 1;; scale = normalization::kShrink<f32>) {  // a second time only if a square has overflowed
            const Sums sums = add_up<T, kRows, kColumns>(matrix_row, exist, centre, scale, lane);
            const int c = lane % 2;  // two lanes of each four store
            const f32 sum = c ? sums.values[1] : sums.values[0], squares = c ? sums.squares[1] : sums.squares[0];
            const normalization::Moments<f32> moments(count, sum, squares, 0);
            if (lane % 4 < 2 && first + 8 * c + lane / 4 < columns) {
                const i64 at = start + 8 * c;
                if (scale == 1) sums_or_means[at] = kMoments ? (c ? centre[1] : centre[0]) + moments.correction : sum;
                if (scale == 1 && kMoments) m2s[at] = moments.m2;
                const f32 shrink = scale == 1 ? normalization::kShrink<f32> : 1;
                if (kMayOverflow) shrunk_m2s[at] = moments.m2 * shrink * shrink;
            }
            if (!kMayOverflow || scale != 1 || !__ballot_sync(~0u, !moments.fits())) break;
        }
        if (kMoments && start == i64(set) * pitch && lane == 0) counts[set] = count;
    }

private:
    struct Sums {
        Array<f32, 2> values, squares;  // for the columns lane / 4 and 8 more
    };

    // A transposing ldmatrix gives a lane two neighbouring rows of each 8 x 8 block, in one column.
    template <class T, int kRows, int kColumns>
    static PRIMS_INLINE Sums add_up(u32 matrix_row, Array<u32, 2> exist, Array<f32, 2> centre, f32 scale, int lane) {
        Sums sums = {};
#pragma unroll
        for (int row = 0; row < kRows; row += 16) {
            const Array<u32, 4> blocks = load_matrices<true>(matrix_row + row * kColumns * sizeof(T));
            const u32 own = exist[row / 32] >> lane % 4 * 2;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int c = i / 4, bit = row % 32 + i / 2 % 2 * 8 + i % 2;
                const f32 x = convert<f32>(bit_cast<Array<T, 2>>(blocks[i / 2])[i % 2]);
                const f32 deviation = kMoments ? math::fma(x, scale, -centre[c] * scale) : x;
                if (own >> bit & 1) {
                    sums.values[c] += deviation;
                    if constexpr (kMoments) sums.squares[c] += deviation * deviation;
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int c = i % 2, other = 1 + i / 2;
            sums.values[c] += shuffle_xor(sums.values[c], other);
            if constexpr (kMoments) sums.squares[c] += shuffle_xor(sums.squares[c], other);
        }
        return sums;
    }
};

}  // namespace prims::hopper
