// Online softmax, with conditional rescaling as in FlashAttention-4.
#pragma once

#include "attention/scores.cuh"

namespace prims::attention {

// A softmax that sees its columns a tile at a time. Probabilities are unnormalized, and relative to `row_max`.
template <class Layout>
struct OnlineSoftmax {
    using PerRow = Array<f32, Layout::kRows>;

    // row_max lags: it moves only for a score whose probability would exceed 2^kRescaleThreshold, which 16 bits hold as
    // precisely as a 1. After the first tile that is rare, so the output's accumulators seldom need rescaling.
    static constexpr f32 kRescaleThreshold = sizeof(Operand) == 2 ? 6 : 0;
    // Below this, the rounding of row_max * scale_log2 is negligible, and one fma can scale and subtract.
    static constexpr f32 kFusedLimit = sizeof(Operand) == 2 ? 1024 : 0;

    PerRow row_max, row_sum;  // row_sum is this lane's part until `finalize`

    PRIMS_INLINE OnlineSoftmax() {
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) row_max[row] = minus_infinity(), row_sum[row] = 0;
    }

    // Turns Q @ K.T into probabilities. Returns the scale for whatever was accumulated from earlier tiles.
    template <class Fragment, int N>
    PRIMS_INLINE PerRow update(const Params& params, const Fragment& fragment, Array<f32, N>& scores) {
        fragment.cap(scores);
        fragment.prepare(scores);
        PerRow offset;
        const PerRow scales = advance(params, scores, offset);
        exponentiate(params, fragment, scores, offset);
        return scales;
    }

    // Whether this lane's scores leave `advance` nothing to do but to give this `offset`. It needs no shuffle.
    template <int N>
    PRIMS_INLINE bool is_settled(const Params& params, const Array<f32, N>& scores, PerRow& offset) const {
        PerRow local_max = row_max;
#pragma unroll
        for (int i = 0; i < N; ++i) local_max[Layout::row(i)] = ::fmaxf(local_max[Layout::row(i)], scores[i]);
        bool settled = true;
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) {
            offset[row] = -row_max[row] * params.scale_log2;
            settled &= (row_max[row] - local_max[row]) * params.scale_log2 >= -kRescaleThreshold;
            settled &= math::abs(offset[row]) <= kFusedLimit;
        }
        return settled;
    }

    // The first half of `update`. It moves row_max, and gives the `offset` that the exponents still lack.
    template <int N>
    PRIMS_INLINE PerRow advance(const Params& params, Array<f32, N>& scores, PerRow& offset) {
        const f32 scale_log2 = params.scale_log2;
        const auto larger = [](f32 a, f32 b) { return ::fmaxf(a, b); };  // a NaN reaches row_sum through its exp2
        PerRow local_max = row_max, scales, base;
#pragma unroll
        for (int i = 0; i < N; ++i) local_max[Layout::row(i)] = larger(local_max[Layout::row(i)], scores[i]);

        bool subtracts_first = kFusedLimit == 0;
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) {
            const f32 candidate = across_row<Layout>(local_max[row], larger);
            const f32 shift = (row_max[row] - candidate) * scale_log2;
            const bool moves = shift < -kRescaleThreshold;
            scales[row] = moves ? fast_exp2(shift) : 1;
            row_max[row] = moves ? candidate : row_max[row];
            row_sum[row] *= scales[row];
            base[row] = row_max[row] == minus_infinity() ? 0 : row_max[row];
            offset[row] = -base[row] * scale_log2;
            subtracts_first |= math::abs(offset[row]) > kFusedLimit;
        }
        if (subtracts_first) {  // only in the rows that need it, since a row's bits must not depend on its neighbour
#pragma unroll
            for (int row = 0; row < Layout::kRows; ++row) {
                const bool is_far = kFusedLimit == 0 || math::abs(offset[row]) > kFusedLimit;
                base[row] = is_far ? base[row] : 0, offset[row] = is_far ? 0 : offset[row];
            }
#pragma unroll
            for (int i = 0; i < N; ++i) scores[i] -= base[Layout::row(i)];
        }
        return scales;
    }

    template <class Fragment, int N>
    PRIMS_INLINE void exponentiate(const Params& params, const Fragment& fragment, Array<f32, N>& scores,
                                   const PerRow& offset) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            scores[i] = fast_exp2(math::fma(scores[i], params.scale_log2, offset[Layout::row(i)]));
            row_sum[Layout::row(i)] += scores[i];
        }
        scores = fragment.apply_dropout(scores);
    }

    template <int N>
    static PRIMS_INLINE void rescale(Array<f32, N>& acc, const PerRow& scales) {
        if (scales[0] == 1 && scales[Layout::kRows - 1] == 1) return;
#pragma unroll
        for (int i = 0; i < N; ++i) acc[i] *= scales[Layout::row(i)];
    }

    // Unless `is_sound`, every result becomes NaN.
    PRIMS_INLINE void finalize(bool is_sound = true) {
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row)
            row_sum[row] = across_row<Layout>(is_sound ? row_sum[row] : not_a_number<f32>(), reduce::Add());
    }
};

}  // namespace prims::attention
