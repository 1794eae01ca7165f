// Stream-K for decoding a ragged batch. The steps of all sequences lie end to end, and are cut into equal shares. Each
// share has a block for every unit, which is a tile of a group of heads.
//
// A block works the cuts out for itself from the lengths, so no kernel has to run first. At most one sequence is
// split at each cut, so there are few partials, however uneven the lengths.
#pragma once

#include "attention/split_kv.cuh"

namespace prims::attention {

struct StreamK {
    SplitSequence* split_sequences;  // for each share, the one that starts in it and goes on in the next
    Divisor units, shares;
    int startup;      // what a sequence costs beyond its steps, in steps
    int least_quota;  // a shorter share would not pay for its partials
};

// A block's way through its share. A whole warp makes each call.
template <class Batch>
class ShareCursor {
public:
    PRIMS_INLINE ShareCursor(const Batch& batch, const Tiling& tiling, const StreamK& plan, int share) : share_(share) {
        for (int index = lane_id(); kIsPacked && index <= batch.size; index += kLanes)
            offsets_are_valid_ &= batch.is_valid_offset(index);
        offsets_are_valid_ = ballot(!offsets_are_valid_) == 0;
        const auto cost_of = [&](int index) {
            if (index >= batch.size + kIsPacked) return 0;
            return cost(plan, whole(batch, tiling, index));
        };
        // Each lane sums a run of sequences, so that the search below starts at most a run before the share.
        const int run = ceil_div(batch.size + kIsPacked, kLanes);
        int own = 0;
#pragma unroll 4
        for (int i = 0; i < run; ++i) own += cost_of(lane_id() * run + i);
        const int run_end = reduce::prefix_sum(own), total = shuffle(run_end, kLanes - 1);
        quota_ = maximum(int(plan.shares.divide(total + plan.shares.size - 1)), plan.least_quota);
        index_ = pass_over(run_end) * run;
        for (int passed = kLanes; run > 1 && passed == kLanes && index_ < batch.size + kIsPacked; index_ += passed)
            passed = pass_over(start_ + reduce::prefix_sum(cost_of(index_ + lane_id())));
    }

    // The next sequence that has steps in the share, and those steps. Returns false after the last.
    PRIMS_INLINE bool next(const Batch& batch, const Tiling& tiling, const StreamK& plan, Assignment& work,
                           Split& split) {
        const int begin = share_ * quota_, end = begin + quota_;
        while (index_ < batch.size + kIsPacked && start_ + plan.startup < end) {
            work = whole(batch, tiling, index_++);
            const int first = start_ + plan.startup;
            start_ += cost(plan, work);
            if (work.sequence.queries == 0 || start_ <= begin) continue;
            const int first_share = first / quota_, skipped = maximum(begin - first, 0);
            split = {share_ - first_share, (start_ - 1) / quota_ - first_share + 1, 2 * first_share};
            work.first += skipped * tiling.step;
            work.steps = minimum(start_, end) - first - skipped;
            return true;
        }
        return false;
    }

private:
    // Given where each lane's sequences end, it moves past the lanes that end before the share, and counts them.
    PRIMS_INLINE int pass_over(int end) {
        const int passed = __popc(ballot(end <= share_ * quota_)), last_end = shuffle(end, maximum(passed - 1, 0));
        start_ = passed ? last_end : start_;
        return passed;
    }

    PRIMS_INLINE Assignment whole(const Batch& batch, const Tiling& tiling, int index) const {
        const Sequence sequence = batch.sequence(index, offsets_are_valid_);
        return tiling.keys_for(sequence, 0, 0, sequence.queries - 1);
    }

    static PRIMS_INLINE int cost(const StreamK& plan, const Assignment& work) {
        return work.sequence.queries ? plan.startup + maximum(work.steps, 1) : 0;
    }

    int share_, quota_;
    int index_ = 0, start_ = 0;  // the next sequence, and where it starts
    bool offsets_are_valid_ = true;
};

}  // namespace prims::attention
