// The forward kernel's work tiles, and the order in which a block takes them.
//
// Generated, beyond what the headers list:
//     kBlockN     the keys in a step
//     kPageRows   the keys in a TMA box: all of a step, or as many as lie together in a page
//     kMaySplit   the decode form: split-KV, and GQA packing, whose rows are (query, head of the group)
//     kPackBits   otherwise a tile has 2^kPackBits heads of a group, one after the other. Fewer queries in a tile waste
//                 less at the diagonal, at a window's edge and at a sequence's end
//     kOrder      an Order
#pragma once

#include "attention/sm90/common.cuh"
#include "attention/sm90/stream_k.cuh"

namespace prims::attention {

enum Order {
    kRegular,    // a TileScheduler: every sequence has the same tiles and splits
    kInCluster,  // the same, but a block has one tile, whose splits are a cluster's blocks
    kSorted,     // a Schedule
    kStreamK,
};

constexpr bool kPostsTiles = kOrder == kSorted || kOrder == kStreamK;

// A tile of queries, and the keys that this block takes for it. It has a step even if all its keys are hidden.
struct WorkTile : Assignment {
    int kv_head, member, query, slice;
    Split split;
};

struct Work {
    TileScheduler scheduler;
    Schedule schedule;
    StreamK stream_k;
    Divisor splits, packs, kv_heads;  // the modes of a head's number, after its slice and before its sequence
    u32 pack_bits;                    // of the decode form: 2^pack_bits heads in a tile

    PRIMS_INLINE int shift() const { return kMaySplit ? pack_bits : kPackBits; }
    PRIMS_INLINE Tiling tiling() const {
        return {false, kBlockM >> shift(), kBlockN, kIsPaged ? kPageRows : 1};
    }

    PRIMS_INLINE Row row(const Params& params, const WorkTile& tile, int row) const {
        constexpr u32 kLength = kBlockM >> kPackBits;
        const int head = tile.kv_head * params.group, batch = tile.sequence.batch;
        if (!kMaySplit && kPackBits == 0) return {batch, head + tile.member, tile.query + row};
        if (!kMaySplit) return {batch, head + tile.member + int(row / kLength), tile.query + int(row % kLength)};
        const int member = tile.member + (row & ((1 << shift()) - 1));
        if (member >= params.group) return {batch, head, tile.sequence.queries};
        return {batch, head + member, tile.query + (row >> shift())};
    }

    PRIMS_INLINE Rows<Layout> rows(const Params& params, const WorkTile& tile, int warp) const {
        if constexpr (!kMaySplit && kPackBits > 0) {  // a strip lies in one head
            const auto [batch, head, position] = row(params, tile, 16 * warp);
            const int upper = position + Layout::row_offset(0), lower = position + Layout::row_offset(1);
            return {Row{batch, head, upper}, Row{batch, head, lower}};
        }
        return {row(params, tile, 16 * warp + Layout::row_offset(0)),
                row(params, tile, 16 * warp + Layout::row_offset(1))};
    }

    // Takes the tile's modes from `number`, which is left with what comes after them.
    PRIMS_INLINE void place(WorkTile& tile, u32& number) const {
        tile.slice = kIsLatent ? 0 : take_slice(number);
        if (kOrder != kStreamK) tile.split.index = kMaySplit ? splits.take(number) : 0;
        tile.member = packs.take(number) << shift();
        tile.kv_head = kv_heads.take(number);
    }

    // The block's next tile from `turn` on, in any order but kStreamK. Returns false after its last.
    template <class Batch>
    PRIMS_INLINE bool next(const Batch& batch, u32& turn, WorkTile& tile) const {
        u32 number = blockIdx.x;
        Assignment& assignment = tile;
        if constexpr (kOrder == kSorted) {
            if (!schedule.find(dealt_in_round(turn++), assignment, number)) return false;
            place(tile, number);
            tile.split = {0, 1, 0};
        } else {
            int rank = 0;
            if (kOrder == kInCluster ? turn++ > 0 : !scheduler.next(turn, number, rank)) return false;
            place(tile, number);
            if (kOrder == kInCluster) rank = scheduler.tiles.take(number);
            assignment = tiling().assign(batch.sequence(number), scheduler.tiles.size - 1 - rank);
            if (kMaySplit) tiling().keep_split(assignment, tile.split.index, splits);
            tile.split.count = splits.size, tile.split.first_slot = number * splits.size;
        }
        tile.query = tile.tile * tiling().rows;
        tile.steps = maximum(tile.steps, 1);
        return true;
    }
};

// The producer's way through the block's tiles. Under kStreamK a whole warp makes each call.
template <class Batch, int kWhich = kOrder>
class Cursor {
public:
    PRIMS_INLINE Cursor(const Batch&, const Work&) {}
    PRIMS_INLINE bool next(const Batch& batch, const Work& work, WorkTile& tile) {
        return work.next(batch, turn_, tile);
    }

private:
    u32 turn_ = 0;
};

template <class Batch>
class Cursor<Batch, kStreamK> {
public:
    PRIMS_INLINE Cursor(const Batch& batch, const Work& work)
        : share_(batch, work.tiling(), work.stream_k, work.stream_k.units.divide(blockIdx.x)) {}

    // Only the rows after the last sequence, and a sequence that is too long, have more tiles than there are units for.
    PRIMS_INLINE bool next(const Batch& batch, const Work& work, WorkTile& tile) {
        const int length = work.tiling().rows;
        if (kPacksQueries && has_begun_ && (tile.query += work.scheduler.tiles.size * length) < tile.sequence.queries)
            return true;
        has_begun_ = true;
        do {
            if (!share_.next(batch, work.tiling(), work.stream_k, tile, tile.split)) return false;
            u32 share = blockIdx.x, unit = work.stream_k.units.take(share);
            work.place(tile, unit);
            tile.query = unit * length;
        } while (tile.query >= tile.sequence.queries);
        return true;
    }

private:
    ShareCursor<Batch> share_;
    bool has_begun_ = false;
};

}  // namespace prims::attention
