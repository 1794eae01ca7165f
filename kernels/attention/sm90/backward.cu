// FlashAttention-3's backward pass, persistent and warp-specialized: the dQ kernel or, by keys, the dK and dV kernel.
// Each exp2 and each subtraction runs while the next wgmma does.
//
// Generated, beyond what the headers list: kBlockN, the other side's rows in a step; kStages.
#include "attention/backward.cuh"
#include "attention/sm90/common.cuh"

using namespace prims::attention;

// dP needs both second tensors whole. A kernel that computes only dV has no use for it, and loads a slice of diff_dst.
using OwnFirst = Tile<kBlockM, kHeadDim>;
using OwnSecond = Tile<kBlockM, kComputesFirst ? kValueDim : 0>;
using OtherFirst = Tile<kBlockN, kComputesFirst ? kSlices * kHeadSlice : kHeadDim>;
using OtherSecond = Tile<kBlockN, kComputesFirst ? kValueDim : kValueSlice>;

template <bool kExists, class Map> using MapIf = conditional<kExists, Map, Absent>;

struct Maps {
    SideMap<kByKeys> own_first, own_second;
    SideMap<!kByKeys> other_first, other_second;
    MapIf<kByKeys, TensorMap> stats;
    MapIf<(kStagedPanels > 0 && kComputesFirst), SideMap<kByKeys>> first_gradient;
    MapIf<(kStagedPanels > 0 && kComputesSecond), SideMap<kByKeys>> second_gradient;
};

// A tile of the own side. It meets its steps in each of `heads` heads from `other_head` on.
struct WorkTile : Assignment {
    int head, position, slice, other_head, heads;

    PRIMS_INLINE int coarse_end(const Params& params, const RowStats& stats) const {
        return stats.coarse_end(params, sequence.batch, kByKeys ? head : other_head);
    }
};

struct Work {
    TileScheduler scheduler;
    Schedule schedule;  // in its place, if the batch is ragged
    Divisor group, kv_heads;

    // Calls `visit(tile)` for this block's tiles. Each has a step, even if all of it is hidden.
    template <class Visit>
    PRIMS_INLINE void for_each_tile(const Params& params, Visit visit) const {
        for (u32 turn = 0;;) {
            WorkTile tile;
            Assignment& assignment = tile;
            u32 number;
            int rank;
            if (kIsRagged && !schedule.find(dealt_in_round(turn++), assignment, number)) return;
            if (!kIsRagged && !scheduler.next(turn, number, rank)) return;
            tile.slice = take_slice(number);
            const int member = kByKeys ? 0 : group.take(number), kv_head = kv_heads.take(number);
            if constexpr (!kIsRagged) {
                const Tiling tiling = {kByKeys, kBlockM, kBlockN, kByKeys ? 4 : 1};  // stats load 16 bytes at a time
                const int longest_first = kByKeys ? rank : scheduler.tiles.size - 1 - rank;
                assignment = tiling.assign(params.batch.sequence(number), longest_first);
            }
            tile.position = tile.tile * kBlockM;
            tile.head = kByKeys ? kv_head : kv_head * params.group + member;
            tile.other_head = kByKeys ? kv_head * params.group : kv_head;
            tile.heads = kByKeys && (!kIsRagged || tile.steps > 0) ? params.group : 1;
            tile.steps = maximum(tile.steps, 1);
            visit(tile);
        }
    }
};

// The pipelines only count bytes and stages here, since a stage's stats lie apart from its aligned tiles.
struct Stages {
    static constexpr int kOwnBytes = OwnFirst::kBytes + OwnSecond::kBytes;
    static constexpr int kOtherBytes = OtherFirst::kBytes + OtherSecond::kBytes;
    static constexpr int kStatsBytes = kByKeys ? kStatCount * kBlockN * sizeof(f32) : 0;
    static constexpr int kStatsPitch = ceil_div(kStatsBytes, 128) * 128;  // TMA's alignment
    using Own = TmaPipeline<1, kOwnBytes, 1>;
    using Other = TmaPipeline<kStages, kOtherBytes + kStatsBytes, 1>;
    static constexpr int kStoreAt = kOwnBytes + kStages * kOtherBytes, kStatsAt = kStoreAt + StripStore::kBytes;
    static constexpr int kBarriersAt = kStatsAt + kStages * kStatsPitch;
    static_assert(kBarriersAt + Own::kBarrierBytes + Other::kBarrierBytes == kSharedBytes);

    u32 base;
    Own own;
    Other other;

    PRIMS_INLINE explicit Stages(u32 base)
        : base(base), own(0, base + kBarriersAt), other(0, base + kBarriersAt + Own::kBarrierBytes) {}

    PRIMS_INLINE OwnFirst own_first() const { return {base}; }
    PRIMS_INLINE OwnSecond own_second() const { return {base + OwnFirst::kBytes}; }
    PRIMS_INLINE OtherFirst other_first() const { return {base + kOwnBytes + other.stage() * kOtherBytes}; }
    PRIMS_INLINE OtherSecond other_second() const { return {other_first().address + OtherFirst::kBytes}; }
    PRIMS_INLINE u32 stats() const { return base + kStatsAt + other.stage() * kStatsPitch; }
};

// The map is (query, head, plane). For packed queries it starts a step early, and has an axis of one step and one that
// shifts it, so that a box is clipped where the sequence ends.
template <class Map>
PRIMS_INLINE void load_stats(u32 shared, const Map& map, const Params& params, const WorkTile& tile, int head,
                             int query, Barrier full) {
    if constexpr (kIsGiven<Map> && kPacksQueries) {
        const int quads = maximum(minimum(ceil_div(tile.sequence.queries - query, 4), kBlockN / 4), 0);
        const Coordinates<4> at = {kBlockN - 4 * quads, (tile.first_stat + query) / 4 + quads, head, 0};
        tma_load<kToBlock>(shared, map, at, full.address);
    } else if constexpr (kIsGiven<Map>) {
        const Coordinates<3> at = {query, tile.sequence.batch * params.heads() + head, 0};
        tma_load<kToBlock>(shared, map, at, full.address);
    }
}

// Nothing is read of a sequence that lacks one side: it may be the unused rows of a packed tensor.
template <bool kOfKeys, class Tile>
PRIMS_INLINE void load_rows(Tile tile, const SideMap<kOfKeys>& map, const Sequence& sequence, int column, int position,
                            int head, Barrier full) {
    const int end = minimum(sequence.queries, sequence.keys) == 0 ? 0 : kOfKeys ? sequence.keys : sequence.queries;
    tile.load(map.map, sequence_box<kOfKeys, Tile::kRows>(map, sequence, column, position, end, head), full);
}

PRIMS_INLINE void produce(const Maps& maps, const Params& params, const RowStats& stats, const Work& work,
                          Stages stages) {
    work.for_each_tile(params, [&](const WorkTile& tile) {
        const int sweeps = kByKeys ? tile.heads : 1 + (tile.position < tile.coarse_end(params, stats));
        const Sequence& sequence = tile.sequence;
        const Barrier own_full = stages.own.acquire();
        load_rows<kByKeys>(stages.own_first(), maps.own_first, sequence, 0, tile.position, tile.head, own_full);
        load_rows<kByKeys>(stages.own_second(), maps.own_second, sequence, 0, tile.position, tile.head, own_full);
#pragma unroll 1
        for (int sweep = 0; sweep < sweeps; ++sweep) {
            const int head = tile.other_head + (kByKeys ? sweep : 0);
#pragma unroll 1
            for (int step = 0; step < tile.steps; ++step, stages.other.advance()) {
                const int position = tile.first + step * kBlockN, left = kComputesFirst ? 0 : tile.slice * kSliceDim;
                const Barrier full = stages.other.acquire();
                load_rows<!kByKeys>(stages.other_first(), maps.other_first, sequence, 0, position, head, full);
                load_rows<!kByKeys>(stages.other_second(), maps.other_second, sequence, left, position, head, full);
                load_stats(stages.stats(), maps.stats, params, tile, head, position, full);
            }
        }
        stages.own.advance();
    });
}

struct Consumer {
    static constexpr int kCount = kBlockN / 2;
    using StepFragment = ScoreFragment<Layout, kByKeys, kCount>;

    const Maps& maps;
    const Params& params;
    const RowStats& stats;
    const Gradients& gradients;
    const u8* shared;
    Stages stages;
    StripStore store;
    int warp;

    QueryStats<Layout> query_stats;
    int coarse_end;
    Array<f32, kHeadSlice / 2> first_acc;
    Array<f32, kValueSlice / 2> second_acc;

    PRIMS_INLINE void run(const Work& work) {
        work.for_each_tile(params, [&](const WorkTile& tile) {
            const int position = tile.position + 16 * warp;  // by keys, only a uniform register is left for it
            const Row corner = {tile.sequence.batch, tile.head, kByKeys ? shuffle(position, 0) : position};
            if constexpr (!kByKeys) query_stats.load(params, tile, stats, rows(corner));
            coarse_end = shuffle(tile.coarse_end(params, stats), 0);  // so that the compiler knows it to be uniform
            stages.own.wait();
            if (!kByKeys && tile.position < coarse_end) recompute_stats(tile, corner);
#pragma unroll 1
            for (int member = 0; member < tile.heads; ++member) {
#pragma unroll 1
                for (int step = 0; step < tile.steps; ++step) {
                    const Row seen = {corner.batch, kByKeys ? tile.other_head + member : tile.head, corner.position};
                    const bool is_last = member == tile.heads - 1 && step == tile.steps - 1;
                    advance(tile, seen, tile.first + step * kBlockN, member + step > 0, is_last);
                }
            }
            const f32 keep_scale = dropout_scale(params);
            if constexpr (kComputesSecond)
                write(maps.second_gradient, gradients.second, tile, corner, second_acc, keep_scale, params.value_size);
            if constexpr (kComputesFirst)
                write(maps.first_gradient, gradients.first, tile, corner, first_acc, params.scale, params.head_size);
            stages.own.advance();
        });
        store.close();
    }

    static PRIMS_INLINE Rows<Layout> rows(const Row& corner) {
        const auto [batch, head, position] = corner;
        return {Row{batch, head, position + Layout::row_offset(0)}, Row{batch, head, position + Layout::row_offset(1)}};
    }

    PRIMS_INLINE StepFragment fragment_at(const WorkTile& tile, const Row& corner, int first) const {
        const bool on_edge = is_edge<kByKeys>(tile.sequence, corner.position, first, kBlockN);
        return {params, tile.sequence, rows(corner), first, on_edge};
    }

    PRIMS_INLINE void recompute_stats(const WorkTile& tile, const Row& corner) {
        StatsSweep<Layout> sweep(params, rows(corner));
#pragma unroll 1
        for (int step = 0; step < tile.steps; ++step, stages.other.advance()) {
            Array<f32, kCount> scores, dp;
            stages.other.wait();
            start_gemm_ss(scores, stages.own_first(), warp / 4, stages.other_first());
            start_gemm_ss(dp, stages.own_second(), warp / 4, stages.other_second());
            wgmma_wait<0>();
            fence_registers(scores);
            fence_registers(dp);
            stages.other.release(stages.other.stage());
            const StepFragment fragment = fragment_at(tile, corner, tile.first + step * kBlockN);
            const auto scales = sweep.softmax.update(params, fragment, scores);
            sweep.add(scales, scores, dp);
        }
        query_stats.replace_coarse(params, tile, stats, rows(corner), sweep);
        first_acc = {};  // never read, but this frees its registers for the sweep
    }

    PRIMS_INLINE void advance(const WorkTile& tile, const Row& corner, int first, bool accumulate, bool is_last) {
        const auto stat = [&](Stat which, int i) {
            if constexpr (!kByKeys) return query_stats(which, i);
            const u8* own = shared + (stages.stats() - stages.base) + sizeof(f32) * Layout::first_column();
            return load_vector<Array<f32, 2>>(own + sizeof(f32) * (which * kBlockN + Layout::column(i / 2 * 2)))[i % 2];
        };
        Array<f32, kCount> probabilities, dp;
        const auto fragment = fragment_at(tile, corner, first);
        stages.other.wait();
        start_gemm_ss(probabilities, stages.own_first(), warp / 4, stages.other_first());
        if constexpr (kComputesFirst) start_gemm_ss(dp, stages.own_second(), warp / 4, stages.other_second());
        wgmma_wait<kComputesFirst>();
        fence_registers(probabilities);
        const bool has_coarse_rows = (kByKeys ? first : corner.position) < coarse_end;
        auto weights = to_probabilities(params, fragment, probabilities, stat, has_coarse_rows);

        if constexpr (kComputesSecond) {
            auto packed = pack<Operand>(fragment.apply_dropout(probabilities));
            start_gemm_rs(second_acc, packed, stages.other_second().columns<kValueSlice>(0), accumulate);
        } else {
            fence_registers(weights);
            pin_arithmetic(stages.other);
        }
        if constexpr (kComputesFirst) wgmma_wait<kComputesSecond>();
        if (is_last) stages.own.release(0);
        if constexpr (kComputesFirst) {
            fence_registers(dp);
            to_score_gradients(params, fragment, dp, weights, stat);
            auto packed = pack<Operand>(dp);
            const auto slice = stages.other_first().columns<kHeadSlice>(tile.slice * kSliceDim);
            start_gemm_rs(first_acc, packed, slice, accumulate);
        }
        wgmma_wait<0>();
        if constexpr (kComputesFirst) fence_registers(first_acc);
        if constexpr (kComputesSecond) fence_registers(second_acc);
        stages.other.release(stages.other.stage());
        stages.other.advance();
    }

    template <class Map, class Epilogue, int N>
    PRIMS_INLINE void write(const Map& map, const Epilogue& epilogue, const WorkTile& tile, const Row& corner,
                            const Array<f32, N>& acc, f32 scale, int columns) {
        const f32 checked = tile.sequence.poisoned(scale);
        if constexpr (kIsGiven<Map>)
            store.write<kByKeys>(map, tile.sequence, corner, tile.slice, acc, {checked, checked});
        else store_gradient<Layout>(epilogue, acc, rows(corner), scale, tile.slice, tile.sequence, columns);
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    prims_sdpa_backward(const __grid_constant__ Maps maps, const __grid_constant__ Params params,
                        const __grid_constant__ RowStats stats, const __grid_constant__ Gradients gradients,
                        const __grid_constant__ Work work) {
    extern __shared__ __align__(1024) u8 shared[];
    const Stages stages(__cvta_generic_to_shared(shared));
    if (threadIdx.x < 32) {
        stages.own.init(kConsumerWarps);
        stages.other.init(kConsumerWarps);
    }
    publish_barriers();
    const auto consume = [&](int warp) {
        const StripStore store(stages.base + Stages::kStoreAt, warp);
        Consumer{maps, params, stats, gradients, shared, stages, store, warp}.run(work);
    };
    constexpr bool kHasSpareRegisters =
        !kComputesFirst || (kHeadSlice <= 128 && kValueDim > 256) || (kIsRagged && !kComputesSecond && kBlockN <= 64);
    const auto load = [&] { produce(maps, params, stats, work, stages); };
    specialize_warps<kHasSpareRegisters, false>(load, consume, [](int) {});
}
