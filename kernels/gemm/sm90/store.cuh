// Epilogue stores: how a warpgroup's accumulators get through the epilogue and into memory.
//
//     PackedStore            "gemm/sm90/store_packed.cuh"
//     SmemStore              "gemm/sm90/store_smem.cuh"
//     ClusterSplitKStore     "gemm/sm90/split_k_cluster.cuh"
//     WorkspaceSplitKStore   "gemm/sm90/split_k_workspace.cuh"
//
// They have one interface:
//
//     open()              before any tensor may be touched
//     prepare(tile)       before the tile's mainloop: starts to fetch the epilogue's operands
//     write(results, tile)
//                         `results(fragment, i)` is the thread's i-th accumulator in a fragment
//     close()             before it exits
//
// `Result` says where an element goes:
//
//     index(tile, row, column)     for the epilogue
//     is_hole(tile, row, column)   it goes nowhere
//     box(tile)                    for a tensor map
//     destination                  a packed store's `Maps`, or its accessor for 16-byte vectors
//
// Generated:
//     kPanel        a panel is 64 x kPanel accumulators, the piece that passes through shared memory at a time
//     kVectorSize   neighbouring columns that the epilogue takes at a time
#pragma once

#include "common/epilogue.cuh"
#include "gemm/sm90/stages.cuh"

namespace prims::hopper {

constexpr int kPanelsPerFragment = kResultN / kPanel;
static_assert(kPanelsPerFragment * kPanel == kResultN && kPanel % 16 == 0);

// Named barriers. 0 is the block's own.
constexpr int kGroupBarrier = 1, kTurnBarrier = 3, kConsumersBarrier = 5;  // the first two have one for each warpgroup

PRIMS_INLINE void sync_group(const Consumer& self) { named_sync(kGroupBarrier + self.group, kGroupThreads); }

PRIMS_INLINE WorkTile moved(WorkTile tile, int m, int n) {
    const int row = tile.row + (kSwapped ? n : m), column = tile.column + (kSwapped ? m : n);
    return {tile.batch, row, column, tile.part, tile.begin, tile.end};
}

template <class Result>
PRIMS_INLINE bool is_in_result(const Result& result, const TileScheduler& scheduler, const WorkTile& at) {
    return at.row < scheduler.rows && at.column < scheduler.columns && !result.is_hole(at, at.row, at.column);
}

template <class Result, class Epilogue>
struct StoreBase {
    const Result& result;
    const Epilogue& epilogue;
    const TileScheduler& scheduler;
    Consumer self;
    u32 shared;

    PRIMS_INLINE void open() const {}

    // The threads go down the tile's diagonal, which covers every operand that is a vector.
    PRIMS_INLINE void prepare(WorkTile tile) const {
        prefetch(tile, self.thread() * kTileRows / kGroupThreads, self.thread() * kTileColumns / kGroupThreads);
    }

    PRIMS_INLINE void prefetch(const WorkTile& tile, int row, int column) const {
        epilogue.prefetch(result.index(tile, minimum(tile.row + row, scheduler.end_row(tile) - 1),
                                       minimum(tile.column + column, scheduler.columns - 1)));
    }
};

}  // namespace prims::hopper
