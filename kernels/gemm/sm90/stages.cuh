// The TMA pipeline's stages: where their two operands lie in shared memory, and when they may be overwritten.
//
// Usually both share one stage. But TMA im2col runs at under half the rate of tiled TMA, so with halo reuse that
// operand has a pipeline of its own, in which a *halo tile* serves several stages. Neighbouring taps along W read the
// same pixels, each kShift rows further on; the swizzle is a function of the address, so a matrix may start on any row.
// And a bf16x6 component of one operand meets up to three of the other.
//
// Generated: kStages, and
//     kStageBytesM, kStageBytesN   each side's part of a stage, and kStageGaps, the bytes of both that no copy fills
//     kHaloM, kHaloN   that side's operand has halo tiles
//     kTaps, kShift    the innermost stages of a k-tile
//     kHaloStages      of their pipeline
//     kColumnsStay     every tile of a block has the same columns, and each stage always gets the same k-tile of them
//     kGathersRows     the rows arrive by cp.async, in which every producer thread takes part
#pragma once

#include "arch/tma_pipeline.cuh"
#include "gemm/sm90/tile_scheduler.cuh"

namespace prims::hopper {

enum Side { kSideM, kSideN };
constexpr Side kRowsSide = kSwapped ? kSideN : kSideM, kColumnsSide = kSwapped ? kSideM : kSideN;
constexpr bool kHasHalo = kHaloM || kHaloN;

// One thread's position in both pipelines.
class Pipeline {
    static constexpr int kBytesM = kHaloM ? 0 : kStageBytesM, kBytesN = kHaloN ? 0 : kStageBytesN;
    static constexpr int kHaloRows = (kHaloM ? kTileM : kTileN) + ceil_div((kTaps - 1) * kShift, 8) * 8;
    using Stages = TmaPipeline<kStages, kBytesM + kBytesN, kPair>;
    using HaloStages = TmaPipeline<kHasHalo ? kHaloStages : 1, kHaloRows * kRowBytes, 1>;
    static_assert(!kHasHalo || (kPair == 1 && kHaloStages >= 2));
    // Of bf16x6's six terms, those that begin and those that end a component of the operand with halo tiles.
    static constexpr u32 kOpening = kIsBf16x6 ? 0b001011 : 1, kClosing = kIsBf16x6 ? 0b100101 : 1;
    static constexpr int kTerms = kStagesPerKTile / kTaps, kHaloTilesPerKTile = kIsBf16x6 ? 3 : 1;

public:
    static constexpr int kBytes = Stages::kBytes + kHasHalo * HaloStages::kBytes;
    static constexpr int kBarrierBytes = Stages::kBarrierBytes + kHasHalo * HaloStages::kBarrierBytes;

    PRIMS_INLINE Pipeline(u32 data, u32 barriers)
        : stages_(data, barriers), halo_stages_(data + Stages::kBytes, barriers + Stages::kBarrierBytes) {}

    // By one warp, before any use.
    PRIMS_INLINE void init(int reading_warps) const {
        stages_.init(reading_warps, kGathersRows ? 1 + kProducerThreads : 1);
        if constexpr (kHasHalo) halo_stages_.init(reading_warps);
    }

    template <Side kSide>
    PRIMS_INLINE u32 operand() const {
        if constexpr (has_halo(kSide)) return halo_stages_.data() + tap_ * kShift * kRowBytes;
        return stages_.data() + (kSide == kSideN ? kBytesM : 0);
    }

    PRIMS_INLINE void advance() {
        stages_.advance();
        if (closes_halo_tile()) halo_stages_.advance();
        if (!kHasHalo || ++tap_ < kTaps) return;
        tap_ = 0, term_ = term_ + 1 < kTerms ? term_ + 1 : 0;
    }
    PRIMS_INLINE void skip_k_tiles(u32 count) {
        stages_.skip(count * kStagesPerKTile);
        if constexpr (kHasHalo) halo_stages_.skip(count * kHaloTilesPerKTile);
    }

    // Producer: waits for room, and starts this stage's copies. The rows' leave `unused_bytes` of their side empty.
    template <class Rows, class Columns>
    PRIMS_INLINE void fill(const Rows& rows, typename Rows::Cursor& row_cursor, const Columns& columns,
                           typename Columns::Cursor& column_cursor, u32 unused_bytes, bool is_first_lap) const {
        if constexpr (kGathersRows) {
            const Barrier full = stages_.wait_until_free();
            if (threadIdx.x % kProducerThreads < 32 && elect_one()) {
                full.arrive_expecting(kSwapped ? kBytesM : kBytesN);
                load<kColumnsSide>(columns, column_cursor, full);
            }
            load<kRowsSide>(rows, row_cursor, full);
        } else if (kColumnsStay && !is_first_lap) {  // all SMs would queue for the same few lines of L2
            load<kRowsSide>(rows, row_cursor, stages_.acquire(kSwapped ? kBytesN : kBytesM));
        } else {
            const Barrier full = stages_.acquire(kBytesM + kBytesN - kStageGaps - unused_bytes);
            load<kRowsSide>(rows, row_cursor, full);
            load<kColumnsSide>(columns, column_cursor, full);
        }
        if (has_used<kRowsSide>()) rows.advance(row_cursor);
        if (has_used<kColumnsSide>()) columns.advance(column_cursor);
    }
    PRIMS_INLINE void drain() { stages_.drain(); }

    // Consumer: waits until both operands have arrived.
    PRIMS_INLINE void wait() const {
        if (opens_halo_tile()) halo_stages_.wait();
        stages_.wait();
        if constexpr (kGathersRows) fence_async_proxy();
    }

    // Consumer: this warp has read them.
    PRIMS_INLINE void release() const {
        stages_.release(stages_.stage());
        if (closes_halo_tile()) halo_stages_.release(halo_stages_.stage());
    }

private:
    static PRIMS_INLINE constexpr bool has_halo(Side side) { return side == kSideM ? kHaloM : kHaloN; }
    PRIMS_INLINE bool opens_halo_tile() const { return kHasHalo && tap_ == 0 && (kOpening >> term_ & 1); }
    PRIMS_INLINE bool closes_halo_tile() const { return kHasHalo && tap_ == kTaps - 1 && (kClosing >> term_ & 1); }

    // Whether this stage is the last to need what that side's cursor points at.
    template <Side kSide>
    PRIMS_INLINE bool has_used() const { return has_halo(kSide) ? closes_halo_tile() : tap_ == kTaps - 1; }

    template <Side kSide, class Loader>
    PRIMS_INLINE void load(const Loader& loader, const typename Loader::Cursor& cursor, Barrier full) const {
        if constexpr (!kHasHalo)
            loader.template load<kToBlock>(cursor, operand<kSide>(), full.address);
        else if constexpr (!has_halo(kSide))
            loader.template load<kToBlock>(loader.shifted(cursor, tap_), operand<kSide>(), full.address);
        else if (opens_halo_tile())
            loader.template load<kToBlock>(cursor, halo_stages_.data(), halo_stages_.acquire().address);
    }

    Stages stages_;
    HaloStages halo_stages_;
    u32 tap_ = 0, term_ = 0;
};

}  // namespace prims::hopper
