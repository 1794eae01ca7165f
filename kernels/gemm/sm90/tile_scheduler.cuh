// The persistent tile scheduler, with rasterization groups, TMA multicast and split-K.
//
// Generated:
//     kMulticastM, kMulticastN   two blocks form a cluster, and each loads half of that side's operand for both
//     kClusterSplitK             the blocks of a cluster share one tile along K
//     kWorkspaceSplitK           any number of blocks share it, through the scratchpad
//     kPhases                    the stride phases of a dgrad: results that lie interleaved, each with its own K
//     kOverlapsRows              a tile that would hang over the last row moves back, and repeats some of its
//                                neighbour's results. TMA takes longer to fill a row with zeros than to load one
//     kGroupsRows, kGroupsK      the batches are groups that divide that axis: "gemm/sm90/group_scheduler.cuh"
//     kRowStep                   kTileN; or less where a group's rows take wgmma's N side, which then shrinks to them
//     kBoxRows                   of each copy of those
#pragma once

#include "gemm/sm90/accumulator.cuh"

namespace prims::hopper {

constexpr bool kMulticastRows = kSwapped ? kMulticastN : kMulticastM;
constexpr bool kMulticastColumns = kSwapped ? kMulticastM : kMulticastN;
constexpr bool kIsGrouped = kGroupsRows || kGroupsK;
constexpr int kPair = kMulticastM || kMulticastN ? 2 : 1;

static_assert(kMulticastM + kMulticastN + kClusterSplitK <= 1, "a cluster has one purpose");
static_assert(!kClusterSplitK || (!kPingPong && !kGated));
static_assert(!kWorkspaceSplitK || (!kClusterSplitK && !kPingPong && kPhases == 1));

struct WorkTile {
    int batch, row, column;  // its first element
    u32 part;                // its stride phase, or its split of K in the workspace
    int begin, end;          // of its group's K; or where groups divide the rows, the end of its own

    PRIMS_INLINE u32 phase() const { return kPhases > 1 ? part : 0; }
};

// How much of wgmma's N side a tile needs.
PRIMS_INLINE int used_n(const WorkTile& tile) {
    return kRowStep < kTileN ? ceil_div(u32(maximum(tile.end - tile.row, 1)), kRowStep) * kRowStep : kTileN;
}

struct KTiles {
    u32 first, count;
};

// Cluster c of C computes the work tiles c, c + C, c + 2C... A work tile is one part of a *cluster tile*, which is a
// tile, or a pair of tiles that share an operand. With split-K there are as many clusters as work tiles.
struct TileScheduler {
    int rows, columns;
    u32 row_tiles, column_tiles, work_tiles;
    u32 raster_group;     // its height, in cluster tiles
    u32 splits;           // of cluster split-K
    u32 parts;            // of each cluster tile
    u32 prefetch_stages;  // how many stages are prefetched into L2 while the previous kernel ends
    Array<u32, kPhases> phase_k_tiles;  // the longest first

    PRIMS_INLINE u32 cluster_size() const { return kClusterSplitK ? splits : kPair; }
    PRIMS_INLINE u32 rank() const { return blockIdx.x % cluster_size(); }
    PRIMS_INLINE u32 first_work() const { return blockIdx.x / cluster_size(); }
    PRIMS_INLINE u32 clusters() const { return gridDim.x / cluster_size(); }
    PRIMS_INLINE int end_row(const WorkTile& tile) const { return kGroupsRows ? tile.end : rows; }

    // What a warp asks for its tiles. Only that of a grouped GEMM has a state.
    PRIMS_INLINE const TileScheduler& walk(bool is_producer) const { return *this; }

    // This block's share of a tile's K.
    PRIMS_INLINE KTiles k_tiles(const WorkTile& tile) const {
        const u32 total = phase_k_tiles[tile.phase()];
        if constexpr (!kClusterSplitK && !kWorkspaceSplitK) return {0, total};
        const u32 shares = kClusterSplitK ? splits : parts, share = kClusterSplitK ? rank() : tile.part;
        const u32 least = total / shares, longer = total % shares;
        return {share * least + minimum(share, longer), least + (share < longer)};
    }

    PRIMS_INLINE u32 k_tile_count(u32 work) const { return k_tiles(tile(work)).count; }

    // Each cluster takes all parts of a cluster tile in turn, which balances unequal stride phases and lets their
    // interleaved stores meet in L2. The parts of the last few are dealt out among all the clusters.
    PRIMS_INLINE WorkTile tile(u32 work) const {
        if constexpr (kPhases == 1 && !kWorkspaceSplitK) return cluster_tile(work, rank());
        const u32 first = work / (clusters() * parts) * clusters(), rest = work - first * parts;
        const u32 cluster_tiles = minimum(clusters(), work_tiles / parts - first);
        WorkTile tile = cluster_tile(first + rest % cluster_tiles, rank());
        tile.part = rest / cluster_tiles;
        return tile;
    }

    // They are numbered down a rasterization group and then across, so that those in flight cover a near square and
    // share their operands in L2. Every other group runs backwards, to start on the columns that are still there.
    PRIMS_INLINE WorkTile cluster_tile(u32 number, u32 rank) const {
        const u32 batch = number / (row_tiles * column_tiles), in_matrix = number % (row_tiles * column_tiles);
        const u32 per_group = raster_group * column_tiles;
        const u32 group = in_matrix / per_group, in_group = in_matrix % per_group;
        const u32 height = minimum(raster_group, row_tiles - group * raster_group), across = in_group / height;
        u32 row = group * raster_group + in_group % height, column = group % 2 ? column_tiles - 1 - across : across;
        if (kMulticastColumns) row = 2 * row + rank;
        if (kMulticastRows) column = 2 * column + rank;
        const int first_row = row * kTileRows, last = maximum(rows - kTileRows, 0);
        return {int(batch), kOverlapsRows ? minimum(first_row, last) : first_row, int(column * kTileColumns), 0};
    }
};

// Up to three batch axes, innermost first, which follow a matrix's own two among a tensor map's coordinates.
template <int kRank>
struct Batch {
    Array<u32, kRank> sizes;

    // Bit i of kMask is clear if the tensor is broadcast along axis i.
    template <u32 kMask = ~0u>
    PRIMS_INLINE Coordinates<2 + kRank> locate(int x, int y, u32 batch) const {
        Coordinates<2 + kRank> at = {x, y};
#pragma unroll
        for (int i = 0; i < kRank; ++i) {
            at[2 + i] = kMask >> i & 1 ? (i + 1 < kRank ? batch % sizes[i] : batch) : 0;
            batch /= sizes[i];
        }
        return at;
    }
};

}  // namespace prims::hopper
