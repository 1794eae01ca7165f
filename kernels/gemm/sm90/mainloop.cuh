// The warp-specialized GEMM mainloop: a producer thread loads k-tiles with TMA, and one or two consumer warpgroups
// multiply them with wgmma. They meet only at the pipeline, so the next tile loads while this one is being stored.
//
// Generated, beyond what the headers below list:
//     kThreads       the consumers, then the producer's warp or warpgroup
//     kProducerRegisters
//     kSharedBytes
#pragma once

#include "gemm/sm90/block_scales.cuh"
#include "gemm/sm90/tma_loaders.cuh"
#include "gemm/sm90/store_packed.cuh"
#include "gemm/sm90/split_k_workspace.cuh"
#include "gemm/sm90/split_k_cluster.cuh"

namespace prims::hopper {

// Registers move between whole warpgroups, so the producer has one only if the consumers need its share.
constexpr bool kMovesRegisters = kThreads == (kConsumers + 1) * kGroupThreads;
constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;  // each of the three starts with 168

// By one thread; or in a grouped GEMM by the whole warp, which finds the tiles; or by all that gather rows.
template <class Rows, class Columns, class Walk>
PRIMS_INLINE void produce(const Rows& rows, const Columns& columns, Walk&& scheduler, Pipeline pipeline) {
    u32 filled = 0;  // stages
    for (u32 work = scheduler.first_work(); work < scheduler.work_tiles; work += scheduler.clusters()) {
        const WorkTile tile = scheduler.tile(work);
        if (kGroupsRows && tile.batch < 0) break;
        if (kIsGrouped && !kGathersRows && !elect_one()) continue;
        const KTiles k_tiles = scheduler.k_tiles(tile);
        auto row_cursor = rows.seek(tile.row, tile, k_tiles.first, scheduler.rank());
        auto column_cursor = columns.seek(tile.column, tile, k_tiles.first, scheduler.rank());

        if (!kIsGrouped && work == scheduler.first_work()) {
            // L2 is coherent, so it may prefetch while the previous kernel could still be writing these tensors.
            auto row_ahead = row_cursor;
            auto column_ahead = column_cursor;
#pragma unroll 1
            for (u32 stage = 0; stage < minimum(k_tiles.count * kStagesPerKTile, scheduler.prefetch_stages); ++stage) {
                rows.template load<kToCache>(row_ahead, 0, 0);
                columns.template load<kToCache>(column_ahead, 0, 0);
                rows.advance(row_ahead), columns.advance(column_ahead);
            }
            wait_for_previous_kernel();
        }
        const u32 unused_rows = (kTileN - used_n(tile)) / kBoxRows * kBoxRows;
#pragma unroll 1
        for (u32 stage = 0; stage < k_tiles.count * kStagesPerKTile; ++stage, pipeline.advance())
            pipeline.fill(rows, row_cursor, columns, column_cursor, unused_rows * kRowBytes, filled++ < kStages);
    }
    if constexpr (kGathersRows) wait_for_copies();
    if (!kIsGrouped || elect_one()) pipeline.drain();
}

template <int kN> struct Width { static constexpr int kValue = kN; };

// Calls `run(Width<n>{})`. The width of a wgmma is part of the instruction, so each has a mainloop of its own.
template <int kLeast = kRowStep, int kMost = kTileN, class Run>
PRIMS_INLINE void with_width(int n, Run run) {
    static_assert(kTileN % kRowStep == 0);
    constexpr int kMiddle = (kLeast + kMost) / 2 / kRowStep * kRowStep;
    if constexpr (kLeast == kMost) run(Width<kMost>{});
    else if (n <= kMiddle) with_width<kLeast, kMiddle>(n, run);
    else with_width<kMiddle + kRowStep, kMost>(n, run);
}

// One stage whose A passes through registers. Each step of K is a group of its own, so that the next one's values can
// be gathered while two are in flight. `previous_is_read` is called once the stage before has been.
template <class A, class B, int kCount, class Callback>
PRIMS_INLINE void multiply_gathered(Array<AccFragment, kCount>& acc, u32 a, u32 b, bool accumulates,
                                    Callback previous_is_read) {
    constexpr int kInFlight = kCount * kTileN > 256 ? 1 : 2;  // as registers are left
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        const int k = step * kTileK / 4;
        Array<Array<u32, 4>, kCount> values;
#pragma unroll
        for (int fragment = 0; fragment < kCount; ++fragment) values[fragment] = A::gather(a, fragment * 64, k);
        wgmma_fence();
#pragma unroll
        for (int fragment = 0; fragment < kCount; ++fragment)
            wgmma_from_registers<kTileN, false, kInputBytes>(acc[fragment], values[fragment], B::descriptor(b, 0, k),
                                                             accumulates || step > 0);
        wgmma_commit();
        wgmma_wait<kInFlight>();
        if (step == kInFlight - 1) previous_is_read();
    }
}

// Issues the wgmmas of `stages` stages, and returns the one that the last of them are still reading.
template <class A, class B, int kN, int kCount>
PRIMS_INLINE Pipeline multiply(Array<AccFragment, kCount>& acc, Pipeline& pipeline, u32 stages, int first_m) {
    Pipeline previous = pipeline;
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
    // The first wgmma overwrites the accumulators, but ptxas before 12.9 serializes every wgmma (warning C7515) unless
    // they are defined ahead of the loop.
    acc = {};
#pragma unroll
    for (int fragment = 0; fragment < kCount; ++fragment) fence_registers(acc[fragment]);
#endif
#pragma unroll 1
    for (u32 stage = 0; stage < stages; ++stage) {
        const u32 a = pipeline.operand<kSideM>() + first_m * kRowBytes, b = pipeline.operand<kSideN>();
        pipeline.wait();
        if constexpr (A::kIsGathered) {
            multiply_gathered<A, B>(acc, a, b, stage > 0, [&] { if (stage > 0) previous.release(); });
        } else {
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < kUsedK; k += kTileK / 4) {
#pragma unroll
                for (int fragment = 0; fragment < kCount; ++fragment)
                    wgmma<kInputBytes, kN, A::kTransposed, B::kTransposed>(
                        acc[fragment], A::descriptor(a, fragment * 64, k), B::descriptor(b, 0, k), stage > 0 || k > 0);
            }
            wgmma_commit();
            wgmma_wait<1>();  // this stage stays in flight, so the tensor cores never drain
            if (stage > 0) previous.release();
        }
        previous = pipeline;
        pipeline.advance();
    }
    return previous;
}

template <int kN, int kCount>
PRIMS_INLINE void await(Array<AccFragment, kCount>& acc) {
    wgmma_wait<0>();
#pragma unroll
    for (int fragment = 0; fragment < kCount; ++fragment) fence_registers<kN / 2>(acc[fragment]);
}

// Promotion. The tensor cores' accumulator truncates, and for fp8 keeps only about 14 bits. So they accumulate one
// k-tile, which the CUDA cores add to the total while the other warpgroup has the tensor cores. Fragments take turns at
// `part`, unless the k-tile has several stages, which could not all be kept for a second turn.
template <class A, class B, int kN, class Scale>
PRIMS_INLINE void promote_k_tile(Accumulators& acc, Pipeline& pipeline, int first_m, Scale scale) {
    static_assert(!kPromote || !kPingPong);
    constexpr int kAtOnce = kStagesPerKTile > 1 ? kFragments : 1;
    const Pipeline start = pipeline;
#pragma unroll
    for (int first = 0; first < kFragments; first += kAtOnce) {
        Array<AccFragment, kAtOnce> part;
        pipeline = start;
        const Pipeline last = multiply<A, B, kN>(part, pipeline, kStagesPerKTile, first_m + first * 64);
        await<kN>(part);
        if (first + kAtOnce == kFragments) last.release();
#pragma unroll
        for (int n = 0; n < kAtOnce * kN / 2; ++n) {
            const int fragment = n / (kN / 2), i = n % (kN / 2);
            acc[first + fragment][i] += part[fragment][i] * scale(first + fragment, i);
        }
    }
}

template <class A, class B, int kN, class Scales>
PRIMS_INLINE void multiply_and_promote(Accumulators& acc, Pipeline& pipeline, u32 k_tiles, int first_m, Scales scales) {
    acc = {};
#pragma unroll 1
    for (u32 first = 0; first < k_tiles; first += kScaleRound) {
        scales.begin_round();
#pragma unroll 1
        for (u32 i = 0; i < minimum(u32(kScaleRound), k_tiles - first); ++i)
            promote_k_tile<A, B, kN>(acc, pipeline, first_m, scales.at_k_tile(i));
    }
}

template <class A, class B, class Store, class Columns, class Walk, class Extras>
PRIMS_INLINE void consume(Store store, const Columns& columns, Walk&& scheduler, const Extras& extras,
                          Pipeline pipeline) {
    const Consumer self = store.self;
    const u32 clusters = scheduler.clusters();
    const auto skip = [&](u32 work) { pipeline.skip_k_tiles(scheduler.k_tile_count(work)); };
    u32 work = scheduler.first_work();
    if (kPingPong && self.group == 1) skip(work), work += clusters;
    store.open();
    wait_for_previous_kernel();
    const bool falls_back = extras.falls_back();
    if constexpr (kIsGrouped) scheduler.fill_rest(store.result, store.epilogue);

    for (; work < scheduler.work_tiles; work += kPingPong ? 2 * clusters : clusters) {
        const WorkTile tile = scheduler.tile(work);
        const KTiles k_tiles = scheduler.k_tiles(tile);
        const bool is_empty = (kPhases > 1 || kGroupsK) && k_tiles.count == 0;  // a stride phase may meet no tap
        if (!falls_back) store.prepare(tile);
        Accumulators acc;
        if constexpr (kDequantizes) {
            with_width(used_n(tile), [&](auto width) {
                columns.template dequantize_and_multiply<decltype(width)::kValue>(acc, pipeline, k_tiles.count, self);
            });
        } else if constexpr (kPromote) {
            with_width(used_n(tile), [&](auto width) {
                const auto scales = extras.scales(tile, self, k_tiles.first, k_tiles.count);
                constexpr int kN = decltype(width)::kValue;
                multiply_and_promote<A, B, kN>(acc, pipeline, k_tiles.count, self.first_of_a(), scales);
            });
        } else {
            // Taking turns also keeps a warpgroup from waiting on a barrier whose parity is still a whole lap behind.
            if (kPingPong && work >= clusters) named_sync(kTurnBarrier + self.group, 2 * kGroupThreads);
            with_width(used_n(tile), [&](auto width) {
                constexpr int kN = decltype(width)::kValue;
                const u32 stages = k_tiles.count * kStagesPerKTile;
                const Pipeline last = multiply<A, B, kN>(acc, pipeline, stages, self.first_of_a());
                if (kPingPong && work + clusters < scheduler.work_tiles) {
                    named_arrive(kTurnBarrier + (self.group ^ 1), 2 * kGroupThreads);
                    skip(work + clusters);
                }
                await<kN>(acc);
                if (!is_empty) last.release();
            });
        }
        const auto result = [&](int fragment, int i) {
            constexpr int kUpFragment = kFragments - kResultFragments, kUp = (kTileN - kResultN) / 2;
            if constexpr (kGated) return extras.activate(acc[fragment][i]) * acc[fragment + kUpFragment][i + kUp];
            else return is_empty ? 0 : acc[fragment][i];
        };
        if (!falls_back) store.write(result, tile);
    }
    store.close();
}

template <class Rows, class Columns, class Result, class Epilogue, class Scheduler, class Extras>
PRIMS_INLINE void gemm(const Rows& rows, const Columns& columns, const Result& result, const Epilogue& epilogue,
                       const Scheduler& scheduler, const Extras& extras) {
    using A = typename conditional<kSwapped, Columns, Rows>::Layout;
    using B = typename conditional<kSwapped, Rows, Columns>::Layout;
    using Whole = conditional<kPacked, PackedStore<Result, Epilogue>, SmemStore<Result, Epilogue>>;
    using Split =
        conditional<kClusterSplitK, ClusterSplitKStore<Result, Epilogue>, WorkspaceSplitKStore<Result, Epilogue>>;
    using Store = conditional<kClusterSplitK || kWorkspaceSplitK, Split, Whole>;

    // Shared memory: the stages, the store's buffers, the barriers. Swizzled tiles need 1024-byte alignment.
    extern __shared__ __align__(1024) u8 shared[];
    constexpr int kStoreAt = Pipeline::kBytes, kBarriersAt = kStoreAt + Store::kBytes;
    static_assert(kBarriersAt + Pipeline::kBarrierBytes == kSharedBytes);
    const u32 base = __cvta_generic_to_shared(shared);
    const Pipeline pipeline(base, base + kBarriersAt);

    constexpr int kProducerWarp = 4 * kConsumers;
    const int warp = warp_index();
    let_next_kernel_start();
    if (warp == 0) pipeline.init(4 * kGroupsPerTile);
    if (warp == kProducerWarp && elect_one()) {
        rows.prefetch();
        columns.prefetch();
        if constexpr (kTmaStore) result.destination.prefetch();
    }
    sync_block();
    if constexpr (kPair > 1) sync_cluster_relaxed();

    if (warp >= kProducerWarp) {
        if constexpr (kMovesRegisters) shrink_registers<kProducerRegisters>();
        if (kGathersRows || (warp == kProducerWarp && (kIsGrouped || elect_one())))
            produce(rows, columns, scheduler.walk(true), pipeline);
    } else {
        if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
        const Consumer self = {warp / 4, warp % 4, lane_id()};
        consume<A, B>(Store{{result, epilogue, scheduler, self, base + kStoreAt}}, columns, scheduler.walk(false), extras,
                      pipeline);
    }
}

}  // namespace prims::hopper
