// The gradient of gather, as a segmented sum with no atomics: a thread adds the slices of its row by their positions.
//
// Without Sorted it looks through all the indices. With it, a row's indices are the segment from starts[row] on. So
// that a frequent index is not left to a few threads, an earlier launch (kSumsChunks) sums each aligned chunk of kChunk
// sorted indices that lies within one segment, and those sums stand for their slices.
//
// Generated: DiffDst, Indices, Sorted, ChunkSums, Epilogue, Outputs; kAxis, kRun, kChunk, kSumsChunks.

using Value = Epilogue::Value;

template <class Sorted, class ChunkSums>
PRIMS_INLINE Array<Value, kRun> row_sum(const DiffDst& diff_dst, const Indices& indices, const Sorted& sorted,
                                        const ChunkSums& chunk_sums, Outputs::At at) {
    Array<Value, kRun> sum = repeated<kRun>(Value(0));
    const auto add = [&](const auto& tensor, const auto& index) {
        const auto run = tensor.template load_run<Value, kRun>(index, kRun);
#pragma unroll
        for (int i = 0; i < kRun; ++i) sum[i] += run[i];
    };
    const i64 row = at[kAxis];
    if constexpr (!kIsGiven<Sorted>) {
        for (i64 position = 0; position < indices.count; ++position)
            if (indices.row(position) == row) add(diff_dst, indices.in_slices(at, position));
    } else {
        const auto add_slices = [&](u32 begin, u32 end) {
#pragma unroll 4
            for (u32 i = begin; i < end; ++i) add(diff_dst, indices.in_slices(at, sorted.indices[i].position));
        };
        const u32 begin = kSumsChunks ? row * kChunk : sorted.starts[row];
        const u32 end = kSumsChunks ? begin + kChunk : sorted.starts[row + 1];
        if constexpr (kSumsChunks) {
            if (sorted.indices[begin].row == sorted.indices[end - 1].row) add_slices(begin, end);
        } else {
            const u32 first = ceil_div(begin, kChunk), last = maximum(end / kChunk, first);
            add_slices(begin, minimum(first * kChunk, end));
#pragma unroll 4
            for (at[kAxis] = first; at[kAxis] < last; ++at[kAxis]) add(chunk_sums, at);
            add_slices(last * kChunk, end);
        }
    }
    return sum;
}

extern "C" __global__ void prims_gather_gradient(DiffDst diff_dst, Indices indices, Sorted sorted, ChunkSums chunk_sums,
                                                 Epilogue epilogue, Outputs outputs) {
    for_each_run(outputs, epilogue.output, [&](const Outputs::At& at) {
        finish_run(epilogue, at, row_sum(diff_dst, indices, sorted, chunk_sums, at), kRun);
    });
}
