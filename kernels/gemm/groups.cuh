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

template <class Ends>
struct Groups {
    Ends ends;
    i64 count, total;

    PRIMS_INLINE i64 end(i64 group) const { return ends.template load<i64>({group}); }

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
            const u32 tiles = lane < good ? tiles_of(u32(end - begin)) : 0, through = first_tile_ + prefix_sum(tiles);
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

// Calls `fill(group, row, column, value)` for the rest of a result of `rows` by `columns`, which with kGroupsK each
// group has. This is one of `threads` that share the work.
template <bool kGroupsK, class Groups, class Fill>
PRIMS_INLINE void for_each_in_rest(const Groups& groups, const Group& rest, u32 rows, u32 columns, u32 thread,
                                   u32 threads, Fill fill) {
#pragma unroll 1
    for (int group = kGroupsK ? rest.index : 0; group < (kGroupsK ? groups.count : 1); ++group) {
#pragma unroll 1
        for (u32 row = (kGroupsK ? 0 : rest.begin) + thread / kLanes; row < rows; row += threads / kLanes) {
#pragma unroll 1
            for (u32 column = thread % kLanes; column < columns; column += kLanes)
                fill(group, row, column, groups.filling(rest.index));
        }
    }
}

}  // namespace prims
