// FlashAttention's backward preprocess. It writes three planes [batch * heads][pitch], with zeros after the last query:
//     LSE       the workspace, as an exponent of 2 unless kScalesFirst. A query that saw no key gets +infinity, so that
//               its probabilities are 0
//     delta     the sum of diff_dst * dst
//     row_max   0, unless the LSE is coarse. The dQ kernel then recomputes all three
// Packed queries have one batch, in which each sequence starts at a multiple of 16 bytes. With sinks it also writes
// each query's term of their gradient, which `diff_sinks` adds up.
//
// The first blocks instead find where each group's coarse rows end, so that one number tells a tile whether it has any.
//
// Generated, beyond what the headers list: DiffDst, Dst, Workspace, SinkEpilogue; kScalesFirst; kLanesPerRow, and the
// kPerLoad columns that each lane loads.
#include "attention/coarse_lse.cuh"
#include "attention/per_head.cuh"
#include "attention/schedule.cuh"
#include "common/epilogue.cuh"
#include "common/space.cuh"

using namespace prims::attention;

struct Work {
    Batch batch;
    PerHead per_head;
    Schedule schedule;  // that of the dQ kernel, if the batch is ragged
    f32 *planes, *sink_terms;
    int* coarse_ends;
    i64 kv_heads, group, plane_size, pitch, value_size;
    i64 head_rows;  // the queries of all sequences
    i64 tile_rows;

    PRIMS_INLINE i64 heads() const { return kv_heads * group; }
};

PRIMS_INLINE void find_coarse_end(const Workspace& workspace, const Work& work) {
    const int index = blockIdx.x / u32(work.kv_heads), first_head = blockIdx.x % u32(work.kv_heads) * work.group;
    const Extent extent = work.batch.extent(index, !kIsPacked || work.schedule.header->offsets_are_valid);
    const u32 queries = extent.queries, count = queries * work.group;
    int end = 0;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        const f32 lse = workspace.load<f32>({index, first_head + i / queries, extent.query_start + i % queries});
        end = maximum(end, is_coarse(lse) ? int(i % queries) + 1 : 0);
    }
    end = reduce::block(end, [](int a, int b) { return maximum(a, b); });
    if (threadIdx.x == 0) work.coarse_ends[blockIdx.x] = end;
}

// Finds the query that has this number, unless there is none. Each sequence is padded to a multiple of four.
PRIMS_INLINE bool locate(const Work& work, u64 number, Assignment& tile, i64& head, i64& position) {
    if constexpr (kIsRagged) {
        const int row = take_digit(number, work.tile_rows);
        head = take_digit(number, work.heads());
        if (number >= work.schedule.header->count) return false;
        tile = work.schedule.table[number];
        position = tile.tile * work.tile_rows + row;
        return position < ceil_div(tile.sequence.queries, 4) * 4;
    }
    position = take_digit(number, work.pitch), head = take_digit(number, work.heads());
    tile.sequence = work.batch.sequence(number);
    return number < work.batch.size;
}

extern "C" __global__ void prims_preprocess(DiffDst diff_dst, Dst dst, Workspace workspace, Work work) {
    const i64 groups = work.batch.size * work.kv_heads;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (blockIdx.x < groups) return find_coarse_end(workspace, work);

    Assignment tile = {};
    i64 head, position = 0;
    const u64 number = ((blockIdx.x - groups) * blockDim.x + threadIdx.x) / kLanesPerRow;
    const bool is_row = locate(work, number, tile, head, position);
    const Sequence& sequence = tile.sequence;
    const i64 batch = kPacksQueries ? 0 : sequence.batch, query = sequence.query_row(position);
    const bool is_query = is_row && position < sequence.queries, exists = is_query && sequence.keys > 0;
    const f32 lse = exists ? workspace.load<f32>({batch, head, query}) : 0;
    f32 delta = 0;
    const i64 first_column = threadIdx.x % kLanesPerRow * kPerLoad;
#pragma unroll 2
    for (i64 column = first_column; exists && column < work.value_size; column += kLanesPerRow * kPerLoad) {
        const Index<4> at = {batch, head, query, column};
        const int count = minimum(work.value_size - column, i64(kPerLoad));
        const auto d_out = diff_dst.load_run<f32, kPerLoad>(at, count), out = dst.load_run<f32, kPerLoad>(at, count);
#pragma unroll
        for (int i = 0; i < kPerLoad; ++i) delta += i < count ? d_out[i] * out[i] : 0;
    }
    delta = reduce::wave(delta, reduce::Add(), kLanesPerRow);
    if (threadIdx.x % kLanesPerRow > 0 || !is_row) return;

    f32* const stats = work.planes + (batch * work.heads() + head) * work.pitch + tile.first_stat + position;
    const bool saw_nothing = lse == -math::infinity<f32>();
    stats[0] = saw_nothing ? -lse : kScalesFirst ? lse : lse * 1.44269504f;
    stats[work.plane_size] = delta;
    stats[2 * work.plane_size] = is_coarse(lse) ? lse : 0;
    if (kHasSinks && is_query) {
        const f32 p = exists && !saw_nothing ? math::exp(work.per_head.sink<f32>(head) - lse) : 0;
        work.sink_terms[head * work.head_rows + batch * sequence.queries + query] = sequence.poisoned(-p * delta);
    }
}

#if PRIMS_HAS_SINKS
// A block for each head.
extern "C" __global__ void prims_diff_sinks(SinkEpilogue epilogue, Work work) {
    pdl_prologue();
    const f32* terms = work.sink_terms + blockIdx.x * work.head_rows;
    f32 sum = 0;
#pragma unroll 16
    for (int row = threadIdx.x; row < work.head_rows; row += blockDim.x) sum += terms[row];
    sum = reduce::block(sum, reduce::Add());
    if (threadIdx.x == 0) finish(epilogue, Index<1>{blockIdx.x}, sum);
}
#endif
