// A mixture of experts for so few tokens that they seldom share an expert, and its time is that of reading the weights.
// Nothing is sorted: a block reads its token's ids, and sums a few columns of those experts' K-major weights. Blocks of
// different tokens are neighbours, so that an expert which they do share is in L2.
//
// Generated: Src, Ids and Shares, as matrices with a row for each token; Gate, Up and Down; Gated, with a row for each
// of a token's choices; Activation; Epilogue, for a dst of kRank dims; kThreads; kDepth, the values in a vector.
#include "common/divisor.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "indexing/indices.cuh"
#include "linear/tokens.cuh"

constexpr int kSums = 4, kUnroll = 2;
using Sums = Array<f32, kSums>;

struct Sizes {
    u32 channels, hidden, experts;
    Divisor top_k, hidden_vectors;
    u32 dims[kRank - 1];  // those that the tokens run through
};

// One vector of a row, and the same of kSums columns. Their products count `share` times.
template <class Row, class Weight>
struct Step {
    Vector<Row, kDepth> row;
    Array<Vector<Weight, kDepth>, kSums> columns;
    f32 share;
};

// The block's sums over `count` steps, in every thread.
template <class Load>
PRIMS_INLINE Sums sum_steps(u32 count, Load load) {
    Sums sums = {};
#pragma unroll 1
    for (u32 first = threadIdx.x; first < count; first += kUnroll * kThreads) {
        Array<decltype(load(0)), kUnroll> steps = {};
#pragma unroll
        for (int i = 0; i < kUnroll; ++i)
            if (first + i * kThreads < count) steps[i] = load(first + i * kThreads);
#pragma unroll
        for (int i = 0; i < kUnroll * kSums; ++i) {
            const auto& step = steps[i / kSums];
            const auto a = vector::unpack<f32>(step.row), b = vector::unpack<f32>(step.columns[i % kSums]);
            f32 dot = 0;
#pragma unroll
            for (int j = 0; j < kDepth; ++j) dot += a[j] * b[j];
            sums[i % kSums] += step.share * dot;
        }
    }
    return reduce::team<kThreads, 1, kThreads>(sums, reduce::Add());
}

// An id that is out of range reads expert 0, and `down` makes its token NaN.
PRIMS_INLINE i64 expert_or(const Ids& ids, u32 token, u32 choice, u32 experts, i64 otherwise) {
    const i64 id = ids.load<i64>({token, choice});
    if (u64(id) < experts) return id;
    refuse_index(id, 0, experts);
    return otherwise;
}

// The grid is (choices of all tokens, pairs of hidden units).
extern "C" __global__ void __launch_bounds__(kThreads)
prims_gate_and_up(Src src, Ids ids, Gate gate, Up up, Gated gated, Activation activation, Sizes sizes) {
    static_assert(is_same<Gate::Element, Up::Element>);
    pdl_prologue();
    u32 token = blockIdx.x;
    const u32 choice = sizes.top_k.take(token), unit = blockIdx.y * kSums / 2;
    const i64 expert = expert_or(ids, token, choice, sizes.experts, 0);
    const Sums sums = sum_steps(sizes.channels / kDepth, [&](u32 vec) {
        Step<Src::Element, Gate::Element> step = {vector::load<kDepth>(src, {token, vec * kDepth}), {}, 1};
#pragma unroll
        for (int i = 0; i < kSums / 2; ++i) {
            step.columns[2 * i] = vector::load<kDepth, Cache::kStream>(gate, {expert, vec * kDepth, unit + i});
            step.columns[2 * i + 1] = vector::load<kDepth, Cache::kStream>(up, {expert, vec * kDepth, unit + i});
        }
        return step;
    });
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i)
        if (threadIdx.x == i) gated.store({blockIdx.x, unit + i}, activation(sums[2 * i]) * sums[2 * i + 1]);
}

// The grid is (tokens, groups of kSums channels). A token's experts count as one long K.
//
// `gate_and_up` lets this kernel start only once it has itself waited for whatever wrote the ids. So they may be read
// early, to prefetch the weights while that kernel ends.
extern "C" __global__ void __launch_bounds__(kThreads)
prims_down(Gated gated, Ids ids, Shares shares, Down weights, Epilogue epilogue, Sizes sizes) {
    const u32 token = blockIdx.x, column = blockIdx.y * kSums, count = sizes.top_k.size * sizes.hidden_vectors.size;
    constexpr u32 kPerLine = 128 / sizeof(Vector<Down::Element, kDepth>);
    if (u32 choice = threadIdx.x * kPerLine; choice < count) {
        const u32 k = sizes.hidden_vectors.take(choice) * kDepth;
        const i64 expert = expert_or(ids, token, choice, sizes.experts, 0);
#pragma unroll
        for (int i = 0; i < kSums; ++i) prefetch_to_l2(weights.data + weights.offset({expert, k, column + i}));
    }
    pdl_prologue();

    const Sums sums = sum_steps(count, [&](u32 choice) {
        const u32 k = sizes.hidden_vectors.take(choice) * kDepth;
        const i64 expert = expert_or(ids, token, choice, sizes.experts, -1);
        const f32 share = shares.load<f32>({token, choice});
        Step<Gated::Element, Down::Element> step = {vector::load<kDepth>(gated, {token * sizes.top_k.size + choice, k}),
                                                    {}, expert < 0 ? bit_cast<f32>(0x7fc00000) : share};
#pragma unroll
        for (int i = 0; i < kSums; ++i)
            step.columns[i] = vector::load<kDepth, Cache::kStream>(weights, {maximum(expert, 0), k, column + i});
        return step;
    });
    if (threadIdx.x >= kSums) return;
    f32 own = sums[0];
#pragma unroll
    for (int i = 1; i < kSums; ++i) own = threadIdx.x == i ? sums[i] : own;
    finish(epilogue, token_index<kRank>(sizes.dims, token, column + threadIdx.x), own);
}
