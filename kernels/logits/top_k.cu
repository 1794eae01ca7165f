// Top-k of a row by one block: it finds a bound that few more than k elements reach, and sorts those in shared memory.
//
// The maxima of the segments usually give that bound. If too many reach it, radix select finds the k-th key itself,
// and if too many equal that, the position of the last one that is needed. A large k takes several rounds.
//
// Generated: what "logits/select.cuh" needs; Dst, Indices, Rows; Value.
#include "logits/select.cuh"

constexpr int kCapacity = 4 * kThreads;

struct alignas(2 * sizeof(Key)) Rank {
    Key key;
    u32 position;

    PRIMS_INLINE bool precedes(const Rank& other) const {
        return (key > other.key) | ((key == other.key) & (position < other.position));
    }
};

// A bitonic network, on a power of two of them.
PRIMS_INLINE void sort(Rank* ranks, u32 count) {
    for (u32 size = 2; size <= count; size *= 2) {
        for (u32 distance = size / 2; distance; distance /= 2) {
            for (u32 pair = threadIdx.x; 2 * pair < count; pair += kThreads) {
                const u32 i = 2 * pair - (pair & (distance - 1));
                const Rank a = ranks[i], b = ranks[i + distance];
                if (b.precedes(a) == !(i & size)) ranks[i] = b, ranks[i + distance] = a;
            }
            // At short distances a warp keeps to its own elements.
            if (distance > 1 ? distance <= kLanes : size <= kLanes && size < count) sync_warp();
            else sync_block();
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
prims_top_k(Src src, Temperature none, const Summary* summaries, Segments segments, Rows rows, Dst dst, Indices indices,
            u32 k) {
    Rank* ranks = dynamic_shared<Rank>();
    with_row(src, none, summaries, segments, rows, [&](const SearchedRow& row) {
        Rank previous = {};  // the last of the round before
        for (u32 done = 0; done < k; done += kCapacity) {
            const u32 goal = minimum(done + kCapacity, k);
            Rank last = {row.bound(goal), ~0u};
            u32 count, ties = 0;
#pragma unroll 1
            for (int attempt = last.key == 0;; ++attempt) {
                if (attempt == 1) {
                    const Cut cut = row.cut(last.key, goal, [](Ordered) { return 1; });
                    last.key = cut.key, ties = cut.rest;
                } else if (attempt == 2) {
                    const u32 end = segments.row_length;
                    last.position = end - find_cut(1, end, ties, 0, [&](Key, Key, auto add) {
                        row.for_each_from(last.key, [&](Ordered x, u32 position) {
                            if (key_of(x) == last.key) add(end - position, [] { return 1; });
                        });
                    }).key;
                }
                count = row.collect<kCapacity>(
                    last.key, [](Ordered x, u32 position) { return Rank{key_of(x), position}; },
                    [&](const Rank& rank) { return !last.precedes(rank) && (!done || previous.precedes(rank)); });
                if (count <= kCapacity) break;
            }

            const u32 padded = count > 1 ? 2u << (31 - __clz(count - 1)) : 1;
            for (u32 i = count + threadIdx.x; i < padded; i += kThreads) ranks[i] = {0, ~0u};
            sync_block();
            sort(ranks, padded);
            for (u32 i = threadIdx.x; i < goal - done; i += kThreads) {
                finish(dst, along(row.at, done + i), src.load<Value>(along(row.at, ranks[i].position)));
                indices.store(along(row.at, done + i), ranks[i].position);
            }
            previous = ranks[goal - done - 1];
            sync_block();
        }
    });
}
