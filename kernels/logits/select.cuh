// Radix select by one block, over a row whose segments it skips by their maxima.
//
// Histograms hold integers, so their atomic sums do not depend on timing. Every thread of the block makes every call.
//
// Generated: what "logits/segments.cuh" needs; kIsSummarized. A row has at most kThreads segments. Dynamic shared
// memory has eight keys for each thread, and every function here may overwrite it.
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
    __shared__ T of_warps[kWarps];
    const T in_warp = reduce::prefix_sum(value);
    if (lane == kLanes - 1) of_warps[warp] = in_warp;
    sync_block();
    const T own = of_warps[lane % kWarps], sums = reduce::prefix_sum(own);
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

// `for_each(low, high, add)` calls `add(key, weight)` for this thread's items, at least for those in that range.
// The cut lies from `low` to `high`, no key is above that, and their weights sum to at least 1 and less than 2^32.
// With `slack`, it may stop at a lower key, once no more than that weight lies between the two.
template <class ForEach>
PRIMS_INLINE Cut find_cut(Key low, Key high, u32 goal, u32 slack, ForEach for_each) {
    constexpr int kOwn = 4, kBinBits = kThreads == 1024 ? 12 : kThreads == 512 ? 11 : 10;
    static_assert(1 << kBinBits == kOwn * kThreads);
    u32* bins = dynamic_shared<u32>();
    while (low < high) {
        const int shift = maximum(64 - __clzll(high - low) - kBinBits, 0);
        store_vector(bins + kOwn * threadIdx.x, Array<u32, kOwn>{});
        sync_block();
        for_each(low, high, [&](Key key, auto weight) {
            if (high - key <= high - low) atomic_add(bins + ((high - key) >> shift), weight());
        });
        sync_block();
        const auto own = load_vector<Array<u32, kOwn>>(bins + kOwn * threadIdx.x);
        const u32 sum = own[0] + own[1] + own[2] + own[3];
        const auto [before, total] = block_scan(sum);
        goal = minimum(goal, total) - before;  // rounded weights may fall short of it
        struct Bin { u32 number, goal, weight; } found = {kOwn * threadIdx.x, goal, own[0]};
#pragma unroll
        for (int i = 1; i < kOwn; ++i)
            if (found.goal > found.weight) found = {found.number + 1, found.goal - found.weight, own[i]};
        const Bin bin = broadcast(goal - 1 < sum, found);
        high -= Key(bin.number) << shift, goal = bin.goal;
        low = high - minimum(high - low, (Key(1) << shift) - 1);
        if (bin.weight <= slack) break;
    }
    return {low, goal};
}

// A row with the summaries of its segments: those of "logits/summaries.cu", or if there are none its own.
struct SearchedRow : SegmentedRow {
    Summary own;  // of the segment with this thread's number
    bool has_own;
    Ordered largest;

    PRIMS_INLINE SearchedRow(const SegmentedRow& row, const Temperature& temperature, const Summary* summaries)
        : SegmentedRow(row), has_own(threadIdx.x < row.segments.count) {
        if constexpr (!kIsSummarized) {
            Summary* found = dynamic_shared<Summary>();
            for (u32 first = 0; first < segments.count; first += kTeams) {
                const Summary each = summarize(first + threadIdx.x / kTeam, temperature);
                if (threadIdx.x % kTeam == 0) found[first + threadIdx.x / kTeam] = each;
            }
            sync_block();
            summaries = found;
        }
        own = summaries[minimum(threadIdx.x, segments.count - 1)];
        largest = reduce::group(own.largest, Larger(), kThreads);
    }

    PRIMS_INLINE Key top() const { return key_of(largest); }

    // Calls `visit(segment)` in whole teams, for the segments that have a key of `low` or more. They are listed first,
    // in any order, so that a few keep only a few warps busy. With kInWarps, a warp's spare teams get an empty one.
    template <bool kInWarps, class Visit>
    PRIMS_INLINE void for_each_segment(Key low, Visit visit) const {
        __shared__ u16 listed[kThreads];
        __shared__ u32 count;
        sync_block();  // an earlier list has been read
        if (threadIdx.x == 0) count = 0;
        sync_block();
        if (has_own && key_of(own.largest) >= low) listed[atomic_add(&count, 1)] = threadIdx.x;
        sync_block();
#pragma unroll 1
        for (u32 i = threadIdx.x / kTeam; (kInWarps ? i & -(kLanes / kTeam) : i) < count; i += kTeams)
            visit(i < count ? listed[i] : segments.count);
    }

    // Calls `visit(x, position)` for this thread's share of the elements with a key of `low` or more.
    template <class Visit>
    PRIMS_INLINE void for_each_from(Key low, Visit visit) const {
        const Ordered least = value_of(low);
        for_each_segment<false>(low, [&](u32 segment) {
            for_each_element(segment, [&](Ordered x, u32 position) {
                if (!(x < least) && key_of(x) >= low) visit(x, position);
            });
        });
    }

    // Lists the `item(x, position)` that are `wanted` of those elements in dynamic shared memory, in any order, as far
    // as they fit. Returns their number.
    template <int kCapacity, class Item, class Wanted>
    PRIMS_INLINE u32 collect(Key low, Item item, Wanted wanted) const {
        __shared__ u32 collected;
        auto* items = dynamic_shared<decltype(item(0, 0))>();
        if (threadIdx.x == 0) collected = 0;
        for_each_from(low, [&](Ordered x, u32 position) {
            const auto each = item(x, position);
            if (!wanted(each)) return;
            if (const u32 slot = atomic_add(&collected, 1); slot < kCapacity) items[slot] = each;
        });
        sync_block();
        const u32 count = collected;
        sync_block();
        return count;
    }

    // A key that `count` elements reach, as the maxima show; or 0.
    PRIMS_INLINE Key bound(u32 count) const {
        if (count > segments.count) return 0;
        const Key key = key_of(own.largest);
        const Key lowest = reduce::group(key, [](Key a, Key b) { return minimum(a, b); }, kThreads);
        return find_cut(lowest, top(), count, 8, [&](Key, Key, auto add) {
            if (has_own) add(key, [] { return 1; });
        }).key;
    }

    // A key from `low` up at which the maxima alone have the weight `goal`; or `low`.
    template <class Weigh>
    PRIMS_INLINE Key bound(Key low, u32 goal, Weigh weigh) const {
        const u32 weight = has_own && key_of(own.largest) >= low ? weigh(own.largest) : 0;
        if (reduce::group(weight, reduce::Add(), kThreads) < goal) return low;
        return find_cut(low, top(), goal, ~0u, [&](Key, Key, auto add) {
            add(key_of(own.largest), [&] { return weight; });
        }).key;
    }

    // The cut of the elements from `low` up, each with the weight `weigh(x)`. The second pass over the row lists the
    // elements that are still in question, after the bins. If they fit, it is the last.
    template <class Weigh>
    PRIMS_INLINE Cut cut(Key low, u32 goal, Weigh weigh) const {
        constexpr u32 kCapacity = 4 * kThreads;
        Ordered* listed = dynamic_shared<Ordered>() + kCapacity;
        __shared__ u32 count;
        if (threadIdx.x == 0) count = 0;  // ahead of a barrier, since the compiler may load it in any pass
        int pass = 0;
        return find_cut(low, top(), goal, 0, [&](Key from, Key to, auto add) {
            const auto visit = [&](Ordered x) { add(key_of(x), [&] { return weigh(x); }); };
            if (++pass > 2 && count <= kCapacity) {
                for (u32 i = threadIdx.x; i < count; i += kThreads) visit(listed[i]);
                return;
            }
            for_each_from(from, [&](Ordered x, u32) {
                if (key_of(x) > to) return;
                visit(x);
                if (pass != 2) return;
                if (const u32 slot = atomic_add(&count, 1); slot < kCapacity) listed[slot] = x;
            });
        });
    }
};

// Calls `body(row)` for this block's row. The grid has a second axis only where one would be too short.
template <class Rows, class Body>
PRIMS_INLINE void with_row(const Src& src, const Temperature& temperature, const Summary* summaries,
                           const Segments& segments, const Rows& rows, Body body) {
    const i64 number = i64(blockIdx.y) * gridDim.x + blockIdx.x;
    const SegmentedRow row{src, rows.locate(number), segments};
    pdl_prologue();
    if (number < rows.count) body(SearchedRow(row, temperature, summaries + number * segments.count));
}
