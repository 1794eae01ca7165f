// A multistage TMA pipeline between a producer and its consumers, with a full and an empty mbarrier for each stage.
#pragma once

#include "arch/sm90_ptx.cuh"

namespace prims::hopper {

// One thread's stage and phase. A stage's `full` barrier counts its bytes in, and its `empty` barrier counts its
// consumer warps out. With kBlocks = 2 each producer multicasts to its peer, so it waits for the consumers of both.
template <int kStages, int kStageBytes, int kBlocks>
class TmaPipeline {
public:
    static constexpr int kBytes = kStages * kStageBytes, kBarrierBytes = 16 * kStages;

    PRIMS_INLINE TmaPipeline(u32 stages, u32 barriers) : stages_(stages), barriers_(barriers) {}

    // By one warp, before any use.
    PRIMS_INLINE void init(int consumer_warps, int producer_arrivals = 1) const {
        static_assert(kStages <= 32);
        if (const int stage = lane_id(); stage < kStages) {
            full(stage).init(producer_arrivals);
            empty(stage).init(consumer_warps * kBlocks);
        }
        fence_barrier_init();
    }

    PRIMS_INLINE int stage() const { return stage_; }
    PRIMS_INLINE u32 data() const { return stages_ + stage_ * kStageBytes; }

    PRIMS_INLINE void advance() {
        if (++stage_ == kStages) stage_ = 0, parity_ ^= 1;
    }
    PRIMS_INLINE void skip(u32 count) {
        parity_ ^= (stage_ + count) / kStages & 1;
        stage_ = (stage_ + count) % kStages;
    }

    // Producer: waits until the stage is free, and returns the barrier that its copies must signal.
    PRIMS_INLINE Barrier wait_until_free() const {
        empty(stage_).wait(parity_ ^ 1);
        return full(stage_);
    }

    // Likewise, and announces TMA copies of `bytes`.
    PRIMS_INLINE Barrier acquire(u32 bytes = kStageBytes) const {
        wait_until_free().arrive_expecting(bytes);
        return full(stage_);
    }

    // Producer: a block must outlive its peer's arrivals on its barriers.
    PRIMS_INLINE void drain() {
        for (int i = 0; i < (kBlocks > 1 ? kStages : 0); ++i, advance()) empty(stage_).wait(parity_ ^ 1);
    }

    // Consumer: waits until the stage has arrived.
    PRIMS_INLINE void wait() const { full(stage_).wait(parity_); }

    // Consumer: this warp has read `stage`, and used what it loaded, since the arrival can overtake a shared load.
    PRIMS_INLINE void release(int stage) const {
        const int lane = lane_id();
        if (kBlocks == 1 && lane == 0) empty(stage).arrive();
        if (kBlocks > 1 && lane < kBlocks) empty(stage).arrive_remote(lane);
    }

private:
    PRIMS_INLINE Barrier full(int stage) const { return {barriers_ + 8 * stage}; }
    PRIMS_INLINE Barrier empty(int stage) const { return {barriers_ + 8 * (kStages + stage)}; }

    u32 stages_, barriers_;
    u32 stage_ = 0, parity_ = 0;
};

}  // namespace prims::hopper
