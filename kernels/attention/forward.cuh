// FlashAttention's forward epilogue: normalizes the output and stores the LSE, or stores a partial of split-KV.
//
// Generated, beyond what scores.cuh lists:
//     Epilogue, Workspace   the latter Absent for inference
//     kInfAsZero            a query whose scores are all -inf gives zeros, and not NaN
//     kMaySplit             several blocks may share the keys of a query. "attention/split_kv.cuh" combines them
#pragma once

#include "attention/online_softmax.cuh"

namespace prims::attention {

// One split's unnormalized result for a slice of a query.
struct alignas(16) Partial {
    f32 acc[kValueSlice], row_max, row_sum;
};

// A block's share of a sequence's keys. The sequence has `count` slots for partials, from `first_slot` on.
struct Split { int index, count, first_slot; };

template <class Layout, int N>
PRIMS_INLINE void store_partial(Partial& partial, int row, const OnlineSoftmax<Layout>& softmax,
                                const Array<f32, N>& acc) {
    constexpr int kVector = minimum(Layout::kVector, 2);
    if (Layout::first_column() == 0) partial.row_max = softmax.row_max[row], partial.row_sum = softmax.row_sum[row];
#pragma unroll
    for (int i = 0; i < N; i += kVector) {
        Array<f32, kVector> run;
        run[0] = acc[i], run[kVector - 1] = acc[i + kVector - 1];
        if (Layout::row(i) == row) store_vector(partial.acc + Layout::first_column() + Layout::column(i), run);
    }
}

struct Output {
    Epilogue epilogue;
    Workspace workspace;
    Partial* partials;  // for each sequence, [queries][heads][slices][splits]
    int splits;         // unless the device chooses them

    PRIMS_INLINE Partial* partial(const Params& params, const Split& split, int head, int position, int slice) const {
        const i64 rows = params.heads() * kSlices, row = position * rows + head * kSlices + slice;
        return partials + split.first_slot * rows * params.batch.queries + row * split.count + split.index;
    }

    // What a query's accumulators have to be multiplied by. If `stores_lse`, this thread also writes its workspace.
    // `query` has its row in the tensor. A sink joins here, and so once however many splits there are.
    PRIMS_INLINE f32 normalize(const Params& params, const Row& query, f32 row_max, f32 row_sum,
                               bool stores_lse) const {
        f32 highest = params.as_score(row_max), rescale = 1;
        if constexpr (kHasSinks) {
            const f32 own = highest, sink = params.per_head.sink<f32>(query.head);
            highest = math::max(own, sink);
            const f32 base = highest == minus_infinity() ? 0 : highest;
            rescale = fast_exp2((own - base) * kLog2e);
            row_sum = row_sum * rescale + fast_exp2((sink - base) * kLog2e);
        }
        if (stores_lse) store_lse(workspace, query, highest + math::log(row_sum));
        const f32 gain = rescale * dropout_scale(params);
        if (kInfAsZero && row_sum == 0) return 0;
        return sizeof(Operand) == 2 ? gain * math::reciprocal(row_sum) : gain / row_sum;
    }

    template <class Layout>
    PRIMS_INLINE auto normalize(const Params& params, const Sequence& sequence, const Rows<Layout>& rows,
                                const OnlineSoftmax<Layout>& softmax, int slice) const {
        Array<f32, Layout::kRows> scales;
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) {
            const auto [batch, head, position] = rows[row];
            const bool stores_lse = slice == 0 && Layout::first_column() == 0 && position < sequence.queries;
            const Row query = {batch, head, sequence.query_row(position)};
            scales[row] = normalize(params, query, softmax.row_max[row], softmax.row_sum[row], stores_lse);
        }
        return scales;
    }

    template <class Layout, int N>
    PRIMS_INLINE void write(const Params& params, const Sequence& sequence, const Rows<Layout>& rows,
                            const OnlineSoftmax<Layout>& softmax, const Array<f32, N>& acc, int slice,
                            const Split& split) const {
        if (!kMaySplit || split.count == 1) {
            const auto scales = normalize(params, sequence, rows, softmax, slice);
            const Span span = owned_rows<false>(sequence);
            return store_strip<Layout>(epilogue, acc, rows, scales, slice, span, params.value_size);
        }
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) {
            const auto [_, head, position] = rows[row];
            if (position < sequence.queries)
                store_partial(*partial(params, split, head, position, slice), row, softmax, acc);
        }
    }

private:
    static PRIMS_INLINE void store_lse(Absent, const Row&, f32) {}
    template <class Given>
    static PRIMS_INLINE void store_lse(const Given& given, const Row& query, f32 lse) {
        given.store({query.batch, query.head, query.position}, lse);
    }
};

// By a whole warp: whether its tile's sequence, and the pages of its steps, are in range.
PRIMS_INLINE bool is_sound(const Params& params, const Assignment& work, int step) {
    const int end = minimum(work.first + work.steps * step, work.sequence.keys);
    return !work.sequence.is_bad & params.batch.has_pages(work.sequence, work.first, end);
}

}  // namespace prims::attention
