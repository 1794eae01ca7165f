// The persistent tile scheduler of a grouped GEMM, which reads the groups' sizes on the device. A group is a batch.
#pragma once

#include "gemm/groups.cuh"
#include "gemm/sm90/tile_scheduler.cuh"

namespace prims::hopper {

static_assert(kPhases == 1 && !kClusterSplitK && !kWorkspaceSplitK && !kOverlapsRows);

// One warp's way through the work tiles, whose numbers must not fall. All of its lanes make every call.
template <class Groups>
class GroupWalk : public TileScheduler {
    static constexpr int kRowTilesPerCluster = kMulticastColumns ? 2 : 1;

public:
    // Unless it `counts` the tiles first, which would delay the first load, it ends at one whose batch is -1.
    PRIMS_INLINE GroupWalk(const TileScheduler& scheduler, const Groups& groups, bool counts)
        : TileScheduler(scheduler), groups_(groups) {
        if (!counts) return;
        rest_ = GroupCursor::rest(groups, ClusterRows{});
        work_tiles = rest_.first_tile * (kGroupsK ? row_tiles : 1) * column_tiles;
    }

    // A group's rows are dealt out evenly, so that no tile loads all the weights for the sake of a few.
    PRIMS_INLINE WorkTile tile(u32 work) {
        if constexpr (kGroupsK) {
            WorkTile tile = cluster_tile(work, rank());
            tile.begin = tile.batch > 0 ? groups_.end(tile.batch - 1) : 0, tile.end = groups_.end(tile.batch);
            return tile;
        }
        const Group group = cursor_.find(groups_, work / column_tiles, ClusterRows{});
        if (group.tiles == 0) return {-1};
        TileScheduler own = *this;
        own.row_tiles = group.tiles;
        const WorkTile corner = own.cluster_tile(work - group.first_tile * column_tiles, rank());
        const u32 share = ceil_div(u32(group.end - group.begin), group.tiles * kRowTilesPerCluster);
        const int height = kRowStep < kTileN ? ceil_div(share, kRowStep) * kRowStep : kTileRows;
        const int row = group.begin + corner.row / kTileRows * height;
        return {group.index, row, corner.column, 0, 0, minimum(row + height, group.end)};
    }

    PRIMS_INLINE KTiles k_tiles(const WorkTile& tile) const {
        return {0, kGroupsK ? ceil_div(u32(tile.end - tile.begin), kTileK) : phase_k_tiles[0]};
    }
    PRIMS_INLINE u32 k_tile_count(u32 work) { return k_tiles(kGroupsK ? tile(work) : WorkTile{}).count; }

    // By all consumers of the grid: the part of the result that no group has.
    template <class Result, class Epilogue>
    PRIMS_INLINE void fill_rest(const Result& result, const Epilogue& epilogue) const {
        constexpr u32 kWarps = 4 * kConsumers;
        const u32 first_row = (kGroupsK ? 0 : rest_.begin) + blockIdx.x * kWarps + threadIdx.x / 32;
#pragma unroll 1
        for (int group = kGroupsK ? rest_.index : 0; group < (kGroupsK ? groups_.count : 1); ++group) {
#pragma unroll 1
            for (u32 row = first_row; row < rows; row += gridDim.x * kWarps) {
#pragma unroll 1
                for (u32 column = lane_id(); column < columns; column += 32)
                    epilogue.output.store(result.index({group}, row, column), groups_.filling(rest_.index));
            }
        }
    }

private:
    struct ClusterRows {
        PRIMS_INLINE u32 operator()(u32 size) const {
            return kGroupsK ? 1 : ceil_div(size, kTileRows * kRowTilesPerCluster);
        }
    };

    const Groups& groups_;
    Group rest_;
    GroupCursor cursor_;
};

// Its `work_tiles`, and where the groups divide the rows its `row_tiles`, are only the most that there can be.
template <class Groups>
struct GroupScheduler : TileScheduler {
    Groups groups;

    PRIMS_INLINE GroupWalk<Groups> walk(bool is_producer) const {
        wait_for_previous_kernel();
        groups.prefetch();
        return {*this, groups, kGroupsK || !is_producer};
    }
};

}  // namespace prims::hopper
