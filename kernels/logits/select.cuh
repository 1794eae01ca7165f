// Radix select by one block, over a row whose segments it skips by their maxima.
//
// Histograms hold integers, so their atomic sums do not depend on timing. Every thread of the block makes every call.
//
// Generated: what "logits/segments.cuh" needs; kIsSummarized. A row has at most kThreads segments. Dynamic shared memory
// has two 16-byte items for each thread at most, and every function here may overwrite it.
#pragma once

#include "logits/segments.cuh"

template <class T>
struct Prefix {
    T before, total;  // the sums over the earlier threads, and over all
};

template <class T>
PRIMS_INLINE Prefix<T> block_scan(T value) {
    constexpr int kWarps = kThreads / kLanes;
    const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
    const auto inclusive = [&](T sum, int lanes) {
        for (int distance = 1; distance < lanes; distance *= 2) {
            const T earlier = shuffle(sum, maximum(lane - distance, 0));
            sum += lane >= distance ? earlier : 0;
        }
        return sum;
    };
    __shared__ T of_warps[kWarps];
    const T in_warp = inclusive(value, kLanes);
    if (lane == kLanes - 1) of_warps[warp] = in_warp;
    sync_block();
    const T own = of_warps[lane % kWarps], sums = inclusive(own, kWarps);
    sync_block();  // the next call writes `of_warps` again
    return {shuffle(sums - own, warp) + in_warp - value, shuffle(sums, kWarps - 1)};
}

// The `value` of the one thread that `is_owner`.
template <class T>
PRIMS_INLINE T broadcast(bool is_owner, const T& value) {
    __shared__ T published;
    if (is_owner) published = value;
    sync_block();
    const T seen = published;
    sync_block();
    return seen;
}

// Where the weights, summed from the greatest key down, reach a goal. `rest` of it falls on the keys that equal `key`.
struct Cut {
    Key key;
    u32 rest;
};

// `for_each(low, add)` calls `add(key, weight)` for this thread's items, of which it may leave out those below `low`.
// The cut lies from `low` to `high`, no key is above that, and their weights sum to at least 1 and less than 2^32.
template <class ForEach>
PRIMS_INLINE Cut find_cut(Key low, Key high, u32 goal, ForEach for_each) {
    constexpr int kBinBits = kThreads == 1024 ? 11 : 9;
    static_assert(1 << kBinBits == 2 * kThreads, "a thread has two bins");
    u32* bins = dynamic_shared<u32>();
    u32* own = bins + 2 * threadIdx.x;
    while (low < high) {
        const int shift = maximum(64 - __clzll(high - low) - kBinBits, 0);
        own[0] = own[1] = 0;
        sync_block();
        for_each(low, [&](Key key, auto weight) {
            if (high - key <= high - low) atomic_add(bins + ((high - key) >> shift), weight());
        });
        sync_block();
        const u32 first = own[0], both = first + own[1];
        const auto [before, total] = block_scan(both);
        goal = minimum(goal, total) - before;  // rounded weights may fall short of it
        const bool is_second = goal > first;
        const auto found = broadcast(goal - 1 < both, Array<u32, 2>{2 * threadIdx.x + is_second, goal - is_second * first});
        high -= Key(found[0]) << shift, goal = found[1];
        low = high - minimum(high - low, (Key(1) << shift) - 1);
    }
    return {low, goal};
}

// A row with the summaries of its segments: those of "logits/summaries.cu", or if there are none its own.
struct SearchedRow : SegmentedRow {
    Key* keys;   // of the segments' maxima, in shared memory
    Summary own;  // of the segment with this thread's number
    bool has_own;
    Ordered largest;

    PRIMS_INLINE SearchedRow(const SegmentedRow& row, const Temperature& temperature, const Summary* summaries)
        : SegmentedRow(row), has_own(threadIdx.x < row.segments.count) {
        __shared__ Key shared_keys[kThreads];
        const u32 segment = minimum(threadIdx.x, segments.count - 1);
        if constexpr (kIsSummarized) own = summaries[segment];
        else own = of_segments<Summary>([&](u32 each) { return summarize(each, temperature); });
        keys = shared_keys, keys[threadIdx.x] = key_of(own.largest);
        largest = reduce::group(own.largest, Larger(), kThreads);  // its barriers publish the keys
    }

    PRIMS_INLINE Key top() const { return key_of(largest); }

    // `compute(segment)` runs in each segment's team, and in whole warps. Each thread gets the result for its own
    // segment, or the last one's.
    template <class T, class Compute>
    PRIMS_INLINE T of_segments(Compute compute) const {
        T* results = dynamic_shared<T>();
        for (u32 first = 0; first < segments.count; first += kTeams) {
            const u32 segment = first + threadIdx.x / kTeam;
            const T result = compute(segment);
            if (threadIdx.x % kTeam == 0) results[segment] = result;
        }
        sync_block();
        const T result = results[minimum(threadIdx.x, segments.count - 1)];
        sync_block();
        return result;
    }

    PRIMS_INLINE bool reaches(u32 segment, Key low) const { return segment < segments.count && keys[segment] >= low; }

    // Calls `visit(x, position)` for this thread's share of the segments that have a key of `low` or more.
    template <class Visit>
    PRIMS_INLINE void for_each_from(Key low, Visit visit) const {
        u32 pending = 0;  // a bit for each of the team's segments, so that the teams of a warp load theirs together
#pragma unroll
        for (int turn = 0; turn < kTeam; ++turn) pending |= reaches(turn * kTeams + threadIdx.x / kTeam, low) << turn;
#pragma unroll 1
        for (; pending; pending &= pending - 1)
            for_each_element((31 - __clz(pending & -pending)) * kTeams + threadIdx.x / kTeam, visit);
    }

    // A key that `count` elements reach, as the maxima show; or 0.
    PRIMS_INLINE Key bound(u32 count) const {
        if (count > segments.count) return 0;
        return find_cut(0, top(), count, [&](Key, auto add) {
            if (has_own) add(key_of(own.largest), [] { return 1; });
        }).key;
    }

    // The cut of the elements from `low` up, each with the weight `weigh(x)`.
    template <class Weigh>
    PRIMS_INLINE Cut cut(Key low, u32 goal, Weigh weigh) const {
        return find_cut(low, top(), goal, [&](Key from, auto add) {
            for_each_from(from, [&](Ordered x, u32) { add(key_of(x), [&] { return weigh(x); }); });
        });
    }
};

// Calls `body(row)` for each of this block's rows.
template <class Rows, class Body>
PRIMS_INLINE void for_each_row(const Src& src, const Temperature& temperature, const Summary* summaries,
                               const Segments& segments, const Rows& rows, Body body) {
    pdl_prologue();
    for (i64 number = blockIdx.x; number < rows.count; number += gridDim.x) {
        body(SearchedRow({src, rows.locate(number), segments}, temperature, summaries + number * segments.count));
        sync_block();
    }
}
