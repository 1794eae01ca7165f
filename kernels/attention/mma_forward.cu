// FlashAttention-2's forward pass on MMA atoms, with split-KV and GQA packing: a tile's rows are (query, head of the
// group), so a group reads its keys once, and a single query still fills several rows.
//
// Generated, beyond what the headers list: the readers Queries, Keys and Values; kSharedBytes; kIsSorted,
// whether a Schedule lists the tiles; kIsStreamlined.
#include "attention/mma_gemms.cuh"
#include "attention/split_kv.cuh"

using namespace prims::attention;

using Softmax = OnlineSoftmax<Layout>;
using QueryTile = Tile<kBlockM, kHeadDim>;
using KeyTile = Tile<kBlockN, kHeadDim>;
using ValueTile = Tile<kBlockN, kValueSlice>;
using StepFragment = ScoreFragment<Layout, false, 16 * kBlockN / kLanes>;
static_assert(kSharedBytes == (kStreams ? ValueTile::kBytes + StreamedGemm::kBytes
                                        : QueryTile::kBytes + kStages * (KeyTile::kBytes + ValueTile::kBytes)));
static_assert(kStreams || kSlices == 1);

// With two strips an SM has only two warps for each scheduler, and neither hides much of the other's latency. So with
// kIsStreamlined a step avoids what would leave the tensor cores idle: most skip the shuffles and branches of the rows'
// maxima, and the next step's copies start behind Q @ K.T.
static_assert(!kIsStreamlined ||
              (kStages == 2 && !kMaySplit && !kIsRagged && !kHasMask && !kScalesFirst && !kHasSoftcap));

struct Work {
    Schedule schedule;
    Divisor tiles, splits, kv_heads;  // the modes of a block's index
    Divisor group;
    Divisor last_heads;  // as many as fill the GPU twice, under a causal mask
    u32 other_heads;

    // A block's place among its head's, which run the longest first. The last heads take turns, or the GPU would wait
    // for the very last one's longest.
    PRIMS_INLINE u32 take_place(u32& number) const {
        u32 place = tiles.take(number);
        if (kIsStreamlined && number >= other_heads) {
            place += (number - other_heads) * tiles.size;
            number = other_heads + last_heads.take(place);
        }
        return place;
    }
};

#if PRIMS_SM
PRIMS_INLINE bool any_lane(bool vote) { return __any_sync(~0u, vote); }
#else
PRIMS_INLINE bool any_lane(bool) { return true; }  // no kernel for AMD is streamlined
#endif

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    prims_sdpa(Queries queries, Keys keys, Values values, Params params, Output output, Work work) {
    if (kIsRagged) pdl_prologue();
    const Tiling tiling = {false, kBlockM, kBlockN, 1, work.group};
    Assignment own;
    u32 number = blockIdx.x;
    if (kIsSorted && !work.schedule.find(blockIdx.x, own, number)) return;
    const int slice = take_slice(number);
    const int tile = kIsSorted ? own.tile : work.tiles.size - 1 - work.take_place(number);
    const int split = kMaySplit ? work.splits.take(number) : 0, kv_head = work.kv_heads.take(number);
    if (!kIsSorted) own = tiling.assign(params.batch.sequence(number), tile);
    if (kMaySplit) tiling.keep_split(own, split, work.splits);

    const Sequence& sequence = own.sequence;
    const int batch = sequence.batch, first_key = own.first, steps = own.steps, first_row = own_first_row();
    const auto query_at = [&](int row) -> Row {
        u32 position = tile * kBlockM + row;
        const int member = work.group.take(position);
        return {batch, kv_head * params.group + member, int(position)};
    };
    const int first_query = query_at(first_row).position;
    const int last_query = minimum(query_at(first_row + 16 * kStrips - 1).position, sequence.queries - 1);
    const int warp_end = first_query < sequence.queries ? sequence.end_of_keys(last_query) : 0;
    const auto warp_sees = [&](int key) {
        return key < warp_end && (!kHasWindow || key + kBlockN > sequence.first_key(first_query));
    };
    if (!kIsRagged) let_next_kernel_start(), wait_for_previous_kernel();

    mma::AsyncCopies copies;
    const Input<Queries, false> q = {queries, {params.batch, sequence}, params.head_size};
    const Input<Keys, true> k = {keys, {params.batch, sequence}, params.head_size};
    const Input<Values, true> v = {values, {params.batch, sequence}, params.value_size};
    const QueryTile query_tile = {dynamic_shared()};
    if constexpr (!kStreams) q.fill(query_tile, query_at, 0, copies);

    Array<Softmax, kStrips> softmax;
    Strips<kValueSlice> acc = {};
    const auto range = [&](int step) { return RowRange{{batch, kv_head, first_key + step * kBlockN}}; };
    const auto accumulate = [&](Strips<kBlockN> scores, ValueTile value_tile, int key) {
        const auto rows = own_rows(first_row, query_at);
        const bool on_edge = is_edge<false>(sequence, first_query, key, kBlockN, 16 * kStrips);
        const auto fragment = [&](int strip) { return StepFragment(params, sequence, rows[strip], key, on_edge); };
        if constexpr (kIsStreamlined) {
            Array<Softmax::PerRow, kStrips> offsets;
            bool is_settled = !on_edge;
#pragma unroll
            for (int i = 0; i < kStrips; ++i) is_settled &= softmax[i].is_settled(params, scores[i], offsets[i]);
            if (any_lane(!is_settled)) {
#pragma unroll
                for (int i = 0; i < kStrips; ++i) {
                    fragment(i).prepare(scores[i]);
                    Softmax::rescale(acc[i], softmax[i].advance(params, scores[i], offsets[i]));
                }
            }
#pragma unroll
            for (int i = 0; i < kStrips; ++i) softmax[i].exponentiate(params, fragment(i), scores[i], offsets[i]);
        } else {
#pragma unroll
            for (int i = 0; i < kStrips; ++i)
                Softmax::rescale(acc[i], softmax[i].update(params, fragment(i), scores[i]));
        }
        WarpGemm<Atom>::gemm_rs(acc, scores, value_tile);
    };
    if constexpr (kStreams) {
        const ValueTile value_tile = {dynamic_shared()};
        const StreamedGemm gemm = {value_tile.data + ValueTile::kBytes, first_row};
#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
            const int key = first_key + step * kBlockN;
            v.fill(value_tile, range(step), slice * kSliceDim, copies);
            const auto scores = gemm(q, query_at, k, range(step), copies);
            if (warp_sees(key)) accumulate(scores, value_tile, key);
            mma::sync_shared();
        }
    } else {
        u8* stages = query_tile.data + QueryTile::kBytes;
        const auto where = [&](int step) { return Corner<RowRange>{range(step), range(step), 0}; };
        const auto visit = [&](KeyTile key_tile, ValueTile value_tile, int step, auto... start_next) {
            const int key = first_key + step * kBlockN;
            if (!warp_sees(key)) return (start_next(), ...);
            const auto scores = WarpGemm<Atom>::gemm_ss(query_tile, first_row, key_tile);
            (start_next(), ...);
            accumulate(scores, value_tile, key);
        };
        const auto of_keys = k.loader<KeyTile>();
        const auto of_values = v.loader<ValueTile>();
        if constexpr (!kIsStreamlined) mainloop(stages, of_keys, of_values, copies, steps, where, visit);
        else async_mainloop<KeyTile, ValueTile>(stages, of_keys, of_values, copies, steps, where, visit);
    }

    // Recomputed, so that the loop need not keep them in registers.
    const auto rows = own_rows(own_first_row(), query_at);
    const bool is_whole = is_sound(params, own, kBlockN);
    const Split share = {split, output.splits, batch * output.splits};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
        softmax[strip].finalize(is_whole);
        output.write(params, sequence, rows[strip], softmax[strip], acc[strip], slice, share);
    }
}

#if PRIMS_COMBINES
extern "C" __global__ void prims_combine(Params params, Output output, CombineWork work) {
    combine_splits<minimum(Layout::kVector, 2)>(params, output, work);
}
#endif
