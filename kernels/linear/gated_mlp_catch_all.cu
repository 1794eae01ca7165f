// The catch-all gated MLP and mixture of experts, which need no scratchpad: a block computes a span of one row of dst.
// It passes that row's gated product through shared memory, a piece at a time, so the product is computed again only
// for another span. A gated MLP is a mixture of one expert.
//
// Generated: Src; Gate, Up and Down, at one rank of three or more; Ids and Shares, or Absent; Activation, Epilogue,
// Outputs, Spans; the types Gated and Intermediate; kThreads, and the kColumns that each of them accumulates.
#include "indexing/indices.cuh"

using At = Outputs::At;
using Real = Epilogue::Real;
constexpr int kColumn = Outputs::kRank - 1, kWeightsRank = Outputs::kRank > 3 ? Outputs::kRank : 3;

struct Sizes { i64 channels, hidden, experts, top_k; };

PRIMS_INLINE At with_last(At at, i64 column) {
    at[kColumn] = column;
    return at;
}

struct Choice {
    i64 expert;
    Real share;

    PRIMS_INLINE Index<kWeightsRank> at(i64 row, i64 column) const {
        Index<kWeightsRank> at = {};
        at[kWeightsRank - 3] = expert, at[kWeightsRank - 2] = row, at[kWeightsRank - 1] = column;
        return at;
    }
};

// An id that is out of range makes its token NaN.
template <class ExpertIds, class ExpertShares>
PRIMS_INLINE Choice choice_at(const ExpertIds& ids, const ExpertShares& shares, const At& at, i64 experts) {
    if constexpr (kIsGiven<ExpertIds>) {
        const i64 id = ids.template load<i64>(at);
        if (u64(id) < u64(experts)) return {id, shares.template load<Real>(at)};
        refuse_index(id, 0, experts);
        return {0, bit_cast<f32>(0x7fc00000)};
    } else {
        return {0, 1};
    }
}

extern "C" __global__ void prims_gated_mlp(Src src, Gate gate, Up up, Down down, Ids ids, Shares shares,
                                           Activation activation, Epilogue epilogue, Outputs outputs, Spans spans,
                                           Sizes sizes) {
    __shared__ Real gated[kThreads];
    for (i64 span = blockIdx.x; span < spans.count; span += gridDim.x) {
        const At row = spans.locate(span);
        const i64 first_column = row[kColumn] * kThreads * kColumns + threadIdx.x;
        const i64 top_k = outputs.is_padding(with_last(row, 0)) ? 0 : sizes.top_k;
        Real total[kColumns] = {};

        for (i64 j = 0; j < top_k; ++j) {
            const Choice choice = choice_at(ids, shares, with_last(row, j), sizes.experts);
            Real acc[kColumns] = {};
            for (i64 first = 0; first < sizes.hidden; first += kThreads) {
                const int count = minimum(sizes.hidden - first, i64(kThreads));
                if (threadIdx.x < count) {
                    Gated gate_acc = 0, up_acc = 0;
                    for (i64 k = 0; k < sizes.channels; ++k) {
                        const Gated x = src.load<Gated>(with_last(row, k));
                        gate_acc += x * gate.load<Gated>(choice.at(k, first + threadIdx.x));
                        up_acc += x * up.load<Gated>(choice.at(k, first + threadIdx.x));
                    }
                    gated[threadIdx.x] = convert<Real>(convert<Intermediate>(activation(gate_acc) * up_acc));
                }
                sync_block();
#pragma unroll
                for (int i = 0; i < kColumns; ++i) {
                    const i64 column = first_column + i * kThreads;
                    for (int k = 0; k < count && column < sizes.channels; ++k)
                        acc[i] += gated[k] * down.load<Real>(choice.at(first + k, column));
                }
                sync_block();
            }
#pragma unroll
            for (int i = 0; i < kColumns; ++i) total[i] += choice.share * acc[i];
        }

#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
            const At at = with_last(row, first_column + i * kThreads);
            if (!outputs.is_padding(at))
                finish(epilogue, at, total[i]);
            else if (at[kColumn] < outputs.padded_dims[kColumn])
                epilogue.output.store(at, 0);
        }
    }
}
