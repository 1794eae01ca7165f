// The combine step of split-KV (flash-decoding): rescales each split's partial to the row's maximum, and adds them in a
// fixed order.
#pragma once

#include "attention/forward.cuh"

namespace prims::attention {

constexpr int kCombineThreads = 256, kCombineWarps = kCombineThreads / kLanes;

// One warp's sum of some splits of a slice of a query. A lane has kVector adjacent columns of every kLanes * kVector.
template <int kVector>
struct Combination {
    static constexpr int kStride = kLanes * kVector, kRuns = ceil_div(kValueSlice, kStride);
    static constexpr int kInFlight = kRuns * kVector > 4 ? 4 : 8;
    using Run = Array<f32, kVector>;
    using Stats = Array<f32, 2>;  // row_max and row_sum

    Array<Run, kRuns> acc = {};
    f32 row_max = minus_infinity(), row_sum = 0;

    // Adds the splits `first`, `first + spacing`... before `end`. `load(like, split, word)` reads from a Partial.
    // This is bound by latency, so all loads of several splits come before their first use.
    template <class Load>
    PRIMS_INLINE void add(const Params& params, int first, int spacing, int end, Load load) {
        for (; first < end; first += kInFlight * spacing) {
            Array<Stats, kInFlight> stats = repeated<kInFlight>(Stats{minus_infinity(), 0});
            Array<Array<Run, kRuns>, kInFlight> parts = {};
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) {
                if (first + i * spacing >= end) continue;
                stats[i] = load(Stats{}, first + i * spacing, kValueSlice);
#pragma unroll
                for (int run = 0; run < kRuns; ++run)
                    if (column(run) < kValueSlice) parts[i][run] = load(Run{}, first + i * spacing, column(run));
            }
            f32 highest = row_max;
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) highest = math::max(highest, stats[i][0]);
            const f32 base = highest == minus_infinity() ? 0 : highest;
            const f32 rescale = fast_exp2((row_max - base) * params.scale_log2);
            row_max = highest, row_sum *= rescale;
#pragma unroll
            for (int k = 0; k < kRuns * kVector; ++k) acc[k / kVector][k % kVector] *= rescale;
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) {
                const f32 weight = fast_exp2((stats[i][0] - base) * params.scale_log2);
                row_sum += weight * stats[i][1];
#pragma unroll
                for (int k = 0; k < kRuns * kVector; ++k)
                    acc[k / kVector][k % kVector] += weight * parts[i][k / kVector][k % kVector];
            }
        }
    }

    PRIMS_INLINE void store(Partial& partial) const {
        if (lane_id() == 0) partial.row_max = row_max, partial.row_sum = row_sum;
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
            if (column(run) < kValueSlice) store_vector(partial.acc + column(run), acc[run]);
    }

    // `query` has its row in the tensor.
    PRIMS_INLINE void finish(const Params& params, const Output& output, const Row& query, int slice) {
        const f32 scale = output.normalize(params, query, row_max, row_sum, slice == 0 && lane_id() == 0);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const int left = params.value_size - slice * kSliceDim - column(run);
            if (column(run) >= kValueSlice || left <= 0) continue;
#pragma unroll
            for (int k = 0; k < kVector; ++k) acc[run][k] *= scale;
            const Index<4> at = {query.batch, query.head, query.position, params.value_size - left};
            finish_run(output.epilogue, at, acc[run], left);
        }
    }

private:
    static PRIMS_INLINE int column(int run) { return run * kStride + lane_id() * kVector; }
};

// A sequence whose keys are split. Without a list of them, all are, and alike.
struct alignas(16) SplitSequence { int batch, query_start, queries, splits; };

struct CombineWork {
    const SplitSequence* list;  // or null
    Divisor heads, queries;     // the modes of a row's number, after its slice and before its sequence
    u32 rows, team_bits;        // 2^team_bits warps share a row
};

template <int kVector>
PRIMS_INLINE void combine_splits(const Params& params, const Output& output, const CombineWork& work) {
    __shared__ Partial staged[kCombineWarps];
    const auto load_from = [](const Partial* partials) {
        return [=](auto like, int split, int word) {
            return load_vector<decltype(like)>(reinterpret_cast<const f32*>(partials + split) + word);
        };
    };
    const u32 warp = threadIdx.x / kLanes, team = 1 << work.team_bits, member = warp & (team - 1);
    u32 number = (blockIdx.x * kCombineWarps + warp) >> work.team_bits;
    const bool is_row = number < work.rows;
    const int slice = take_slice(number), head = work.heads.take(number), position = work.queries.take(number);
    let_next_kernel_start();
    wait_for_previous_kernel();

    SplitSequence sequence = {int(number), 0, params.batch.queries, output.splits};
    if (work.list && is_row) sequence = load_vector<SplitSequence>(work.list + number);
    const int splits = is_row && position < sequence.queries ? sequence.splits : 0;
    const Split first = {0, splits, int(number) * (work.list ? 2 : splits)};
    Combination<kVector> sum;
    sum.add(params, member, team, splits, load_from(output.partial(params, first, head, position, slice)));
    if (team > 1) {
        sum.store(staged[warp]);
        sync_block();
        if (member == 0) sum.add(params, 1, 1, team, load_from(staged + warp));
    }
    if (member == 0 && splits > 0)
        sum.finish(params, output, {sequence.batch, head, sequence.query_start + position}, slice);
}

}  // namespace prims::attention
