// Groups whose sizes are on the device, and how a kernel finds the one that a tile belongs to.
//
// Offsets divide an axis of length `total` into groups, whose ends they are. One that is less than the one before it,
// or more than `total`, is *bad*. The groups before the first bad one are computed. What they leave of the result is
// the *rest*, which is filled with NaN, or with 0 if no offset is bad.
#pragma once

#include "common/tensor.cuh"

#if PRIMS_EMULATOR
extern "C" int snprintf(char*, size_t, const char*, ...) noexcept;
#endif

namespace prims {

// With kDividesK the axis is that of a sum, and each group has a result of its own. Otherwise it is the result's rows.
template <class Ends, bool kDividesK_>
struct Groups {
    static constexpr bool kDividesK = kDividesK_;

    Ends ends;
    i64 count, total;

    PRIMS_INLINE i64 end(i64 group) const { return ends.template load<i64>({group}); }

    PRIMS_INLINE const int* gathered_rows() const { return nullptr; }

    // By a whole warp, so that its windows do not miss the cache one after the other.
    PRIMS_INLINE void prefetch() const {
        if (const i64 group = lane_id() * 16; group < count) ends.prefetch({group});
    }

    // `begin` is the end of the group before, which is good.
    PRIMS_INLINE bool is_good(i64 group, i64 begin, i64 end) const {
        const bool is_in_order = begin <= end & end <= total;
#if PRIMS_EMULATOR
        if (!is_in_order) refuse(group, begin, end, total);
#endif
        return is_in_order;
    }

    // For the rest, which starts after this many good groups.
    PRIMS_INLINE f32 filling(i64 good) const { return good < count ? bit_cast<f32>(0x7fc00000) : 0.0f; }

private:
#if PRIMS_EMULATOR
    PRIMS_EMULATOR_UNCHECKED static void refuse(i64 group, i64 begin, i64 end, i64 total) {
        char message[160];
        snprintf(message, sizeof message, "read offsets[%lld], which is %lld, but must be from %lld to %lld", group,
                 end, begin, total);
        emulator::fail(message);
    }
#endif
};

// Groups whose row r is row `indices[r]` of the operand.
template <class Groups>
struct Gathering : Groups {
    const int* indices;
    PRIMS_INLINE const int* gathered_rows() const { return indices; }
};

// A group, and the tiles that it has among those of all groups. With none, it is the rest.
struct Group {
    int index, begin, end;
    u32 first_tile, tiles;
};

// Finds the groups of tiles whose numbers do not fall. Each lane of a warp takes one group of a window, and a prefix
// sum numbers their tiles. So it needs no table and no earlier launch, and there may be any number of groups.
// `total` and `count` must be below 2^31.
class GroupCursor {
public:
    // By a whole warp. `tiles_of(size)` is the number of tiles of a group of that size.
    template <class Groups, class TilesOf>
    PRIMS_INLINE Group find(const Groups& groups, u32 tile, TilesOf tiles_of) {
        const int lane = lane_id(), count = groups.count;
        for (;; first_group_ += kLanes) {
            const int group = first_group_ + lane;
            const i64 begin = group > 0 && group <= count ? groups.end(group - 1) : 0;
            const i64 end = group < count ? groups.end(group) : 0;
            const int good = first_lane(group >= count || !groups.is_good(group, begin, end));
            const u32 tiles = lane < good ? tiles_of(u32(end - begin)) : 0;
            const u32 through = first_tile_ + (tiles_are_few(tiles) ? prefix_count(tiles) : prefix_sum(tiles));
            const int holder = first_lane(through > tile || lane == good);
            if (holder < kLanes)
                return {first_group_ + holder, shuffle(int(begin), holder),
                        holder < good ? shuffle(int(end), holder) : int(groups.total), shuffle(through - tiles, holder),
                        shuffle(tiles, holder)};
            first_tile_ = shuffle(through, kLanes - 1);
        }
    }

    // Its `first_tile` is the number of tiles of all groups.
    template <class Groups, class TilesOf>
    static PRIMS_INLINE Group rest(const Groups& groups, TilesOf tiles_of) {
        return GroupCursor().find(groups, ~0u, tiles_of);
    }

private:
    // Or kLanes.
    static PRIMS_INLINE int first_lane(bool is_wanted) {
        const u64 lanes = ballot(is_wanted);
        return lanes ? (kLanes == 32 ? __ffs(u32(lanes)) : __ffsll(i64(lanes))) - 1 : kLanes;
    }

    // When latency counts, as in decoding, no group has two tiles, and a vote does the work of five shuffles.
    static PRIMS_INLINE bool tiles_are_few(u32 tiles) { return !ballot(tiles > 1); }
    static PRIMS_INLINE u32 prefix_count(u32 tiles) { return __popcll(ballot(tiles) << (63 - lane_id())); }

    static PRIMS_INLINE u32 prefix_sum(u32 value) {
        const int lane = lane_id();
#pragma unroll
        for (int distance = 1; distance < kLanes; distance *= 2) {
            const u32 lower = shuffle(value, (lane - distance) & (kLanes - 1));
            if (lane >= distance) value += lower;
        }
        return value;
    }

    int first_group_ = 0;  // of the window
    u32 first_tile_ = 0;
};

// What a block computes, in a kernel that has one for each tile. The rest has tiles too, which are only filled.
struct GroupTile {
    u32 group, row, end_row, first_k, end_k;
    bool is_rest;
    f32 filling;
    const int* gathered_rows;
};

// By a whole warp. The grid has a batch for each group that divides K. For those that divide the rows it has one, with
// the most row tiles that any offsets give, so a tile may have no rows.
template <u32 kTileRows, class Groups>
PRIMS_INLINE GroupTile find_group_tile(const Groups& groups, u32 batch, u32 row_tile, u32 rows, u32 length) {
    constexpr bool kGroupsK = Groups::kDividesK;
    groups.prefetch();
    const auto tiles_of = [](u32 size) { return kGroupsK ? 1 : ceil_div(size, kTileRows); };
    const Group group = GroupCursor().find(groups, kGroupsK ? batch : row_tile, tiles_of);
    const u32 begin = group.begin, end = group.end;
    const bool is_rest = group.tiles == 0;
    const f32 filling = groups.filling(group.index);
    if constexpr (kGroupsK) return {batch, row_tile * kTileRows, rows, begin, end, is_rest, filling};
    const u32 row = begin + minimum(row_tile - group.first_tile, ceil_div(end - begin, kTileRows)) * kTileRows;
    return {is_rest ? 0 : u32(group.index), row, end, 0, length, is_rest, filling, groups.gathered_rows()};
}

// For the code that a kernel without groups discards.
template <u32 kTileRows> PRIMS_INLINE GroupTile find_group_tile(Absent, u32, u32, u32, u32) { return {}; }

// Calls `visit(row, column)` for each element of the tile that starts at `column`, with all threads of a block.
template <u32 kTileRows, u32 kTileColumns, class Visit>
PRIMS_INLINE void for_each_in_tile(const GroupTile& tile, u32 column, u32 columns, Visit visit) {
    if (tile.row >= tile.end_row) return;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < kTileRows * kTileColumns; i += blockDim.x) {
        const u32 own_row = tile.row + i / kTileColumns, own_column = column + i % kTileColumns;
        if (own_row < tile.end_row && own_column < columns) visit(own_row, own_column);
    }
}

}  // namespace prims
