// The CTA tile of the warp-specialized GEMM, and the layout of its wgmma accumulators in a consumer's registers.
//
// The result is a batch of matrices whose *columns* are adjacent in memory: N of a row-major matmul, the channels of
// a convolution. wgmma has a side that comes in 64s (M) and one that comes in any multiple of 16 (N). The rows take M
// unless kSwapped; swapping A and B lets a few rows, or an awkward number of them, have the flexible side.
//
// Generated, from impls/gemm/sm90/tiles.py and mma_types.py:
//     kInputBytes, Acc   the size of an operand's element, and the accumulator's type
//     kTileM, kTileN     a tile, in wgmma's terms; kSwapped
//     kUsedK             of a k-tile: kTileK, or fewer where that divides the channels better
//     kStagesPerKTile    several for the terms of bf16x6, and for the taps that share a halo tile
//     kPromote           each k-tile is accumulated on its own, and then added to the total in f32
//     kConsumers         warpgroups that multiply
//     kPingPong          they take whole tiles in turn, so that one's epilogue hides behind the other's mainloop;
//                        otherwise they cooperate on each tile along M
//     kGated             the first half of the columns' side gates the second, so the result has half as many
//     kDequantizes       A is narrow weights, which the consumers dequantize: "gemm/weight_only/sm90_mainloop.cuh"
//     kInterleave        how many neighbours along M a transposing read of those gives each lane, or 1
#pragma once

#include "arch/sm90_ptx.cuh"

namespace prims::hopper {

constexpr int kRowBytes = 128, kTileK = kRowBytes / kInputBytes;  // one span of the swizzle
constexpr int kResultM = kTileM / (kGated && kSwapped ? 2 : 1), kResultN = kTileN / (kGated && !kSwapped ? 2 : 1);
constexpr int kTileRows = kSwapped ? kResultN : kResultM, kTileColumns = kSwapped ? kResultM : kResultN;
constexpr bool kIsBf16x6 = kPromote && kStagesPerKTile > 1;  // the operands are f32, as three components of bf16

constexpr int kProducerThreads = kThreads - kConsumers * kGroupThreads;
constexpr int kGroupsPerTile = kPingPong ? 1 : kConsumers;
constexpr int kFragments = kTileM / 64 / kGroupsPerTile;  // a warpgroup's share of a tile, each of 64 x kTileN
constexpr int kResultFragments = kResultM / 64 / kGroupsPerTile;
using AccFragment = Array<Acc, kTileN / 2>;
using Accumulators = Array<AccFragment, kFragments>;

static_assert(kFragments * 64 * kGroupsPerTile == kTileM);
static_assert(!kPingPong || kConsumers == 2);

// A thread has two of a fragment's rows, this far apart. They are wgmma's own, unless A was read interleaved.
constexpr int kSecondRow = kInterleave > 1 ? 1 : 8;

// A consumer thread, and where its accumulators lie in the tile.
struct Consumer {
    int group, warp, lane;  // warp within the group

    PRIMS_INLINE int thread() const { return warp * 32 + lane; }
    // Of the warpgroup, in the result and in A. Where M is gated, it has its gate's fragments and then those they gate.
    PRIMS_INLINE int first_m() const { return kGroupsPerTile == 1 ? 0 : group * kResultFragments * 64; }
    PRIMS_INLINE int first_of_a() const { return kGroupsPerTile == 1 ? 0 : group * kFragments * 64; }
    PRIMS_INLINE int m() const {  // of its first accumulator, in a fragment
        if constexpr (kInterleave == 4) return warp / 2 * 32 + lane / 4 * 4 + warp % 2 * 2;
        else return warp * 16 + lane / 4 * kInterleave;
    }
    PRIMS_INLINE int n() const { return lane % 4 * 2; }
};

}  // namespace prims::hopper
