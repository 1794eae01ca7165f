// FlashAttention's backward pass, apart from its GEMMs. It is deterministic: no atomics.
//
// With P the probabilities, dP = diff_dst @ values.T and delta the row sums of diff_dst * dst, the gradient of the
// scores is dS = P * (dP - delta). One kernel keeps a tile of queries and accumulates dQ = dS @ keys. Another works by
// keys, and accumulates dK = dS.T @ queries and dV = P.T @ diff_dst. Both recompute P and dP. That is seven GEMMs where
// atomics would need five, but each gradient is summed by one warp, in one order, and written once.
//
// A block keeps a tile of its "own" side, and loops over the "other". The "first" tensor of a side is queries or keys,
// and its "second" is diff_dst or values.
//
// If its tile has rows with a coarse LSE ("attention/coarse_lse.cuh"), the dQ kernel makes an extra sweep over the keys
// to recompute their stats, for itself and for the kernels after it. Those get the same scores bit for bit: K @ Q.T
// runs on the same instructions as Q @ K.T, in the same order along the head.
//
// Generated, beyond what scores.cuh lists:
//     kByKeys
//     kComputesFirst, kComputesSecond   which of its own side's gradients it computes; a large head takes a launch each
//     FirstEpilogue, SecondEpilogue
#pragma once

#include "attention/online_softmax.cuh"

namespace prims::attention {

enum Stat { kLse, kDelta, kRowMax, kStatCount };

// What "attention/backward_preprocess.cu" writes.
struct RowStats {
    f32* planes;  // [stat][batch * heads][pitch]
    const int* coarse_ends;
    i64 plane_size, pitch;

    PRIMS_INLINE f32& at(const Params& params, const Assignment& work, Stat stat, const Row& query) const {
        const i64 head = (kPacksQueries ? 0 : i64(query.batch) * params.heads()) + query.head;
        const int position = work.first_stat + minimum(query.position, work.sequence.queries - 1);
        return planes[stat * plane_size + head * pitch + position];
    }

    // No query of this group has a coarse LSE from that position on.
    PRIMS_INLINE int coarse_end(const Params& params, int batch, int kv_head) const {
        return coarse_ends[batch * params.kv_heads + kv_head];
    }
};

// The extra sweep: an online softmax that also sums P * dP, which is delta without the rounding of dst.
template <class Layout>
struct StatsSweep {
    OnlineSoftmax<Layout> softmax;
    Array<f32, Layout::kRows> p_dot_dp = {};

    // A sink is the first score of its rows, and has a dP of 0.
    PRIMS_INLINE StatsSweep(const Params& params, const Rows<Layout>& rows) {
#pragma unroll
        for (int row = 0; row < (kHasSinks ? Layout::kRows : 0); ++row) {
            const f32 sink = params.per_head.sink<f32>(rows[row].head);
            softmax.row_max[row] = kScalesFirst ? sink : sink / params.gain;
            softmax.row_sum[row] = Layout::first_column() == 0 && sink != minus_infinity();
        }
    }

    // After `softmax.update`, which gives `scales` and `p`.
    template <int N>
    PRIMS_INLINE void add(const Array<f32, Layout::kRows>& scales, const Array<f32, N>& p, const Array<f32, N>& dp) {
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) p_dot_dp[row] *= scales[row];
#pragma unroll
        for (int i = 0; i < N; ++i) p_dot_dp[Layout::row(i)] += p[i] * dp[i];
    }
};

// The stats of a lane's rows in the dQ kernel, in registers.
template <class Layout>
struct QueryStats {
    f32 values[Layout::kRows][kStatCount];

    PRIMS_INLINE f32 operator()(Stat stat, int i) const { return values[Layout::row(i)][stat]; }

    PRIMS_INLINE void load(const Params& params, const Assignment& work, const RowStats& stats,
                           const Rows<Layout>& rows) {
#pragma unroll
        for (int i = 0; i < Layout::kRows * kStatCount; ++i) {
            const int row = i / kStatCount, stat = i % kStatCount;
            const bool exists = rows[row].position < work.sequence.queries;
            values[row][stat] = exists ? stats.at(params, work, Stat(stat), rows[row]) : 0;
        }
    }

    // Only coarse rows change, so a row's gradient does not depend on its neighbours. All slices' blocks store the same
    // bits, perhaps before another has loaded its own, so a kRowMax of zero becomes -0, which still marks the row.
    PRIMS_INLINE void replace_coarse(const Params& params, const Assignment& work, const RowStats& stats,
                                     const Rows<Layout>& rows, StatsSweep<Layout> sweep) {
        sweep.softmax.finalize();
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) {
            const f32 row_sum = sweep.softmax.row_sum[row];
            const f32 p_dot_dp = across_row<Layout>(sweep.p_dot_dp[row], reduce::Add());
            if (bit_cast<u32>(values[row][kRowMax]) == 0) continue;
            const bool saw_no_key = row_sum == 0;
            values[row][kLse] = saw_no_key ? -minus_infinity() : math::log(row_sum) * (kScalesFirst ? 1 : kLog2e);
            values[row][kDelta] = saw_no_key ? 0 : p_dot_dp / row_sum * dropout_scale(params);
            values[row][kRowMax] = saw_no_key || sweep.softmax.row_max[row] == 0 ? -0.f : sweep.softmax.row_max[row];
#pragma unroll
            for (int stat = 0; stat < kStatCount; ++stat)
                if (Layout::first_column() == 0) stats.at(params, work, Stat(stat), rows[row]) = values[row][stat];
        }
    }
};

// Turns a strip of Q @ K.T into P, and returns P times the soft cap's derivative. `stat(which, i)` is element i's. An
// ordinary row's kRowMax is 0, so a strip of such rows skips that subtraction.
template <class Layout, int N, class GetStat>
PRIMS_INLINE Array<f32, N> to_probabilities(const Params& params, const ScoreFragment<Layout, kByKeys, N>& fragment,
                                            Array<f32, N>& scores, const GetStat& stat, bool has_coarse_rows) {
    fragment.cap(scores);
    Array<f32, N> weights = scores;
    fragment.prepare(scores);
    if (!kHasSoftcap && has_coarse_rows) {
#pragma unroll
        for (int i = 0; i < N; ++i) scores[i] -= stat(kRowMax, i);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
        // Without a bias a prepared score is still its tanh, or else hidden, so no copy of that needs registers.
        const f32 capped = ::fmaxf(kScalesFirst ? weights[i] : scores[i], -1.f);
        if (kHasSoftcap) scores[i] -= stat(kRowMax, i);
        scores[i] = fast_exp2(kScalesFirst ? (scores[i] - stat(kLse, i)) * params.scale_log2
                                           : math::fma(scores[i], params.scale_log2, -stat(kLse, i)));
        weights[i] = kHasSoftcap ? scores[i] * math::fma(-capped, capped, 1.f) : scores[i];
    }
    return weights;
}

// Turns dP into dS.
template <class Layout, int N, class GetStat>
PRIMS_INLINE void to_score_gradients(const Params& params, const ScoreFragment<Layout, kByKeys, N>& fragment,
                                     Array<f32, N>& dp, const Array<f32, N>& weights, const GetStat& stat) {
    const f32 keep_scale = dropout_scale(params);
    dp = fragment.apply_dropout(dp);
#pragma unroll
    for (int i = 0; i < N; ++i) dp[i] = weights[i] * (dp[i] * keep_scale - stat(kDelta, i));
}

struct Gradients {
    FirstEpilogue first;
    SecondEpilogue second;
};

template <class Layout, class Epilogue, int N>
PRIMS_INLINE void store_gradient(const Epilogue& epilogue, const Array<f32, N>& acc, const Rows<Layout>& rows,
                                 f32 scale, int slice, const Sequence& sequence, int columns) {
    Array<f32, Layout::kRows> scales;
    scales[0] = scales[Layout::kRows - 1] = sequence.poisoned(scale);
    if constexpr (kIsGiven<Epilogue>)
        store_strip<Layout>(epilogue, acc, rows, scales, slice, owned_rows<kByKeys>(sequence), columns);
}

}  // namespace prims::attention
