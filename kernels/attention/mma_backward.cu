// FlashAttention-2's backward pass on MMA atoms: the dQ kernel or, by keys, the dK and dV kernel.
//
// Generated, beyond what the headers list: the readers OwnFirst, OwnSecond, OtherFirst and OtherSecond;
// kSharedBytes.
#include "attention/backward.cuh"
#include "attention/mma_gemms.cuh"

using namespace prims::attention;

using OwnFirstTile = Tile<kBlockM, kHeadDim>;
using OwnSecondTile = Tile<kBlockM, kValueDim>;
using FirstTile = Tile<kBlockN, kHeadSlice>;
using SecondTile = Tile<kBlockN, kValueSlice>;
constexpr int kOwnBytes = OwnFirstTile::kBytes + OwnSecondTile::kBytes;
constexpr int kSliceBytes = kComputesFirst ? FirstTile::kBytes : SecondTile::kBytes;
static_assert(kSharedBytes == (kStreams ? kSliceBytes + StreamedGemm::kBytes
                                        : kOwnBytes + kStages * (FirstTile::kBytes + SecondTile::kBytes)));
static_assert(kStrips == 1 && (kStreams ? kComputesFirst != kComputesSecond : kSlices == 1));

struct Work {
    Schedule schedule;  // if the batch is ragged
    Divisor tiles, heads, group;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    prims_sdpa_backward(OwnFirst own_first_reader, OwnSecond own_second_reader, OtherFirst other_first_reader,
                        OtherSecond other_second_reader, Params params, RowStats stats, Gradients gradients,
                        Work work) {
    if (kIsRagged) pdl_prologue();
    Assignment tile;
    u32 number = blockIdx.x;
    if (kIsRagged && !work.schedule.find(blockIdx.x, tile, number)) return;
    const int slice = take_slice(number);
    const int rank = kIsRagged ? 0 : work.tiles.take(number), head = work.heads.take(number);
    if constexpr (!kIsRagged) {
        const int longest_first = kByKeys ? rank : work.tiles.size - 1 - rank;
        tile = Tiling{kByKeys, kBlockM, kBlockN, 1}.assign(params.batch.sequence(number), longest_first);
    }
    const Sequence& sequence = tile.sequence;
    const int batch = sequence.batch, position = tile.tile * kBlockM;
    const RowRange own = {{batch, head, position}};
    const int first_row = own_first_row();
    Rows<Layout> rows = own_rows(first_row, own)[0];

    // By keys, the steps go through the group's heads for each range of queries.
    const int steps = tile.steps * (kByKeys ? params.group : 1);
    const auto range = [&](u32 step) {
        const int other_head = kByKeys ? head * params.group + work.group.take(step) : head / params.group;
        return RowRange{{batch, other_head, tile.first + int(step) * kBlockN}};
    };
    if (!kIsRagged) let_next_kernel_start(), wait_for_previous_kernel();

    mma::AsyncCopies copies;
    const Side<kByKeys> own_side = {params.batch, sequence};
    const Side<!kByKeys> other_side = {params.batch, sequence};
    const Input<OwnFirst, kByKeys> own_first = {own_first_reader, own_side, params.head_size};
    const Input<OwnSecond, kByKeys> own_second = {own_second_reader, own_side, params.value_size};
    const Input<OtherFirst, !kByKeys> other_first = {other_first_reader, other_side, params.head_size};
    const Input<OtherSecond, !kByKeys> other_second = {other_second_reader, other_side, params.value_size};
    const OwnFirstTile own_first_tile = {dynamic_shared()};
    const OwnSecondTile own_second_tile = {dynamic_shared() + OwnFirstTile::kBytes};
    if constexpr (!kStreams) {
        const bool has_rows = !kIsRagged || steps > 0;
        if (has_rows) own_first.fill(own_first_tile, own, 0, copies);
        if (has_rows && kComputesFirst) own_second.fill(own_second_tile, own, 0, copies);
    }

    // Calls `body(first tile, second tile, step)`. A streamed kernel has only the slice that its gradient needs.
    const auto for_each_step = [&](auto body) {
        if constexpr (kStreams) {
            const FirstTile first = {dynamic_shared()};
            const SecondTile second = {dynamic_shared()};
#pragma unroll 1
            for (int step = 0; step < steps; ++step) {
                if constexpr (kComputesFirst) other_first.fill(first, range(step), slice * kSliceDim, copies);
                else other_second.fill(second, range(step), slice * kSliceDim, copies);
                body(first, second, step);
                mma::sync_shared();
            }
        } else {
            const auto where = [&](int step) { return Corner<RowRange>{range(step), range(step), 0}; };
            mainloop(dynamic_shared() + kOwnBytes, other_first.loader<FirstTile>(), other_second.loader<SecondTile>(),
                     copies, steps, where, body);
        }
    };
    const StreamedGemm streamed = {dynamic_shared() + kSliceBytes, first_row};
    const auto scores_of = [&](auto first_tile, int step) {
        if constexpr (kStreams) return streamed(own_first, own, other_first, range(step), copies);
        else return WarpGemm<Atom>::gemm_ss(own_first_tile, first_row, first_tile);
    };
    const auto dp_of = [&](auto second_tile, int step) {
        if constexpr (kStreams) return streamed(own_second, own, other_second, range(step), copies);
        else return WarpGemm<Atom>::gemm_ss(own_second_tile, first_row, second_tile);
    };
    const auto fragment_at = [&](int first) {
        const bool on_edge = is_edge<kByKeys>(sequence, position + first_row, first, kBlockN);
        return ScoreFragment<Layout, kByKeys, 16 * kBlockN / kLanes>(params, sequence, rows, first, on_edge);
    };

    const int coarse_end = stats.coarse_end(params, batch, kByKeys ? head : head / params.group);
    QueryStats<Layout> query_stats;
    if constexpr (!kByKeys) query_stats.load(params, tile, stats, rows);
    if (!kByKeys && position < coarse_end) {
        StatsSweep<Layout> sweep(params, rows);
        for_each_step([&](FirstTile keys, SecondTile values, int step) {
            const auto fragment = fragment_at(tile.first + step * kBlockN);
            auto scores = scores_of(keys, step);
            const auto scales = sweep.softmax.update(params, fragment, scores[0]);
            sweep.add(scales, scores[0], dp_of(values, step)[0]);
        });
        query_stats.replace_coarse(params, tile, stats, rows, sweep);
    }

    Strips<kHeadSlice> first_acc = {};
    Strips<kValueSlice> second_acc = {};
    for_each_step([&](FirstTile first_tile, SecondTile second_tile, int step) {
        const RowRange others = range(step);
        const int first = others.first.position;
#pragma unroll
        for (int row = 0; row < (kByKeys ? Layout::kRows : 0); ++row) rows[row].head = others.first.head;
        const auto stat = [&](Stat which, int i) {
            if constexpr (!kByKeys) return query_stats(which, i);
            else return stats.at(params, tile, which, others(Layout::first_column() + Layout::column(i)));
        };

        const auto fragment = fragment_at(first);
        auto probabilities = scores_of(first_tile, step)[0];
        const bool has_coarse_rows = (kByKeys ? first : position) < coarse_end;
        const auto weights = to_probabilities(params, fragment, probabilities, stat, has_coarse_rows);
        if constexpr (kComputesSecond)
            WarpGemm<Atom>::gemm_rs(second_acc, {fragment.apply_dropout(probabilities)}, second_tile);
        if constexpr (kComputesFirst) {
            auto dp = dp_of(second_tile, step);
            to_score_gradients(params, fragment, dp[0], weights, stat);
            WarpGemm<Atom>::gemm_rs(first_acc, dp, first_tile);
        }
    });

    rows = own_rows(first_row, own)[0];
    const f32 keep_scale = dropout_scale(params);
    store_gradient<Layout>(gradients.first, first_acc[0], rows, params.scale, slice, sequence, params.head_size);
    store_gradient<Layout>(gradients.second, second_acc[0], rows, keep_scale, slice, sequence, params.value_size);
}
