// All-reduce over a warp, a block or a part of one, by butterfly shuffles and shared memory.
//
// The order of combination is fixed, so every run gives the same bits, and all threads of a group get the same result.
// Values take 4, 8 or 16 bytes, or are WideInts. Blocks are one-dimensional, and a whole number of warps.
#pragma once

#include "common/divisor.cuh"
#include "common/math.cuh"
#include "common/tensor.cuh"

namespace prims::reduce {

struct Add {
    template <class T> static PRIMS_INLINE T identity() { return 0; }
    template <class T> PRIMS_INLINE T operator()(T a, T b) const { return a + b; }
};
struct Mul {
    template <class T> static PRIMS_INLINE T identity() { return 1; }
    template <class T> PRIMS_INLINE T operator()(T a, T b) const { return a * b; }
};
template <int kSign>
struct Extremum {
    template <class T> static PRIMS_INLINE T identity() {
        if constexpr (is_same<T, WideInt>) return {0, -kSign * math::infinity<f64>()};
        else return convert<T>(-kSign * math::infinity<f32>());
    }
    template <class T> PRIMS_INLINE T operator()(T a, T b) const {
        if constexpr (is_same<T, s64>) return kSign > 0 ? maximum(a, b) : minimum(a, b);
        else return kSign > 0 ? math::max(a, b) : math::min(a, b);
    }
};
using Max = Extremum<1>;
using Min = Extremum<-1>;

// Over each `size` neighbouring lanes of a warp (AMD's wave), a power of two. Every lane must call it.
template <class T, class Combine>
PRIMS_INLINE T wave(T value, Combine combine, int size = kLanes) {
    for (int distance = 1; distance < size; distance *= 2) value = combine(value, shuffle_xor(value, distance));
    return value;
}

// The sum of the values up to this lane's, included. Every lane must call it.
template <class T>
PRIMS_INLINE T prefix_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
        const T before = shuffle(value, maximum(lane_id() - distance, 0));
        if (lane_id() >= distance) value += before;
    }
    return value;
}

// Over each `size` neighbouring threads, a power of two that divides the block's size. Every thread of the block must
// call it, with the same size.
template <class T, class Combine>
PRIMS_INLINE T group(T value, Combine combine, int size) {
    value = wave(value, combine, minimum(size, kLanes));
    if (size <= kLanes) return value;

    constexpr int kMaxWarps = 1024 / kLanes;
    __shared__ T partials[kMaxWarps];
    if (lane_id() == 0) partials[threadIdx.x / kLanes] = value;
    sync_block();
    const int warps = size / kLanes, first = (threadIdx.x & -size) / kLanes;
    value = partials[first + (lane_id() & (warps - 1))];
    sync_block();  // the next call writes `partials` again
    return wave(value, combine, warps);
}

// Over the block, whose size is a power of two.
template <class T, class Combine>
PRIMS_INLINE T block(T value, Combine combine) {
    return group(value, combine, blockDim.x);
}

// N values at once, over each kGroup threads that lie kStep apart, in a block of kThreads. All three are powers of two,
// and kStep is at most a warp. Every thread of the block must call it.
template <int kThreads, int kStep, int kGroup, class T, int N, class Combine>
PRIMS_INLINE Array<T, N> team(Array<T, N> values, Combine combine) {
    const auto within_warp = [&](int members) {
#pragma unroll
        for (int distance = kStep; distance < kStep * members; distance *= 2) {
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] = combine(values[i], shuffle_xor(values[i], distance));
        }
    };
    constexpr int kInWarp = minimum(kGroup, kLanes / kStep), kWarps = kGroup / kInWarp;
    within_warp(kInWarp);
    if constexpr (kWarps > 1) {
        __shared__ T partials[N][kThreads / kLanes][kStep];
        const int warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
        if (lane < kStep) {
#pragma unroll
            for (int i = 0; i < N; ++i) partials[i][warp][lane] = values[i];
        }
        sync_block();
        // Each thread reads a few warps' results itself, which is quicker than a shuffle for each doubling.
        constexpr int kReaders = minimum(kInWarp, maximum(kWarps / 4, 1));
        const int first = (warp & -kWarps) + lane / kStep % kReaders;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            values[i] = partials[i][first][lane % kStep];
#pragma unroll
            for (int next = kReaders; next < kWarps; next += kReaders)
                values[i] = combine(values[i], partials[i][first + next][lane % kStep]);
        }
        sync_block();  // the next call writes `partials` again
        within_warp(kReaders);
    }
    return values;
}

// The same with the shape as a launch argument. A team is `step * group` neighbouring threads: a power of two up to a
// warp, or whole warps. kMaxStep bounds `step`.
template <int kMaxThreads, int kMaxStep>
struct Teams {
    Divisor threads;  // of one team
    u32 log_step, group;
    u32 readers;  // that share the warps' results: a power of two, and one for every four warps if a warp has that many

    PRIMS_INLINE u32 step_shift() const { return kMaxStep == 1 ? 0 : log_step; }
    PRIMS_INLINE u32 number() const { return threads.divide(threadIdx.x); }
    PRIMS_INLINE u32 column() const { return threadIdx.x & ((1 << step_shift()) - 1); }
    PRIMS_INLINE u32 member() const { return (threadIdx.x - number() * threads.size) >> step_shift(); }

    // Over `members` of a group that lie in one warp.
    template <class T, int N, class Combine>
    PRIMS_INLINE Array<T, N> within_warp(Array<T, N> values, Combine combine, u32 members) const {
        const auto exchange = [&](int distance) {
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] = combine(values[i], shuffle_xor(values[i], distance));
        };
        if (kMaxStep == 1 && members >= kLanes) {  // the usual case needs no branch between its shuffles
#pragma unroll
            for (int distance = 1; distance < kLanes; distance *= 2) exchange(distance);
            return values;
        }
#pragma unroll 1
        for (u32 distance = 1 << step_shift(); distance < minimum(members << step_shift(), u32(kLanes)); distance *= 2)
            exchange(distance);
        return values;
    }

    template <class T, int N, class Combine>
    PRIMS_INLINE Array<T, N> all_reduce(Array<T, N> values, Combine combine) const {
        values = within_warp(values, combine, group);
        if (threads.size <= kLanes) return values;

        __shared__ T partials[N][kMaxThreads / kLanes][kMaxStep];
        const u32 lane = threadIdx.x % kLanes, warps = threads.size / kLanes, first = number() * warps;
        if (lane >> step_shift() == 0) {
#pragma unroll
            for (int i = 0; i < N; ++i) partials[i][threadIdx.x / kLanes][lane] = values[i];
        }
        sync_block();
        const T identity = Combine::template identity<T>();
        const u32 reader = lane >> step_shift() & (readers - 1);
        values = repeated<N>(identity);
        u32 done = 0;
        do {  // four loads overlap, and only a wide team needs more
#pragma unroll
            for (int turn = 0; turn < 4; ++turn, done += readers) {
                const u32 warp = first + minimum(done + reader, warps - 1);
#pragma unroll
                for (int i = 0; i < N; ++i) {
                    const T partial = partials[i][warp][column()];
                    values[i] = combine(values[i], done + reader < warps ? partial : identity);
                }
            }
        } while (kMaxStep > 1 && done < warps);
        sync_block();  // the next call writes `partials` again
        return within_warp(values, combine, readers);
    }
};

// A block that shares its work with no other. "arch/cluster_reduce.cuh" has the alternative.
struct Alone {
    static constexpr int kMaxBlocks = 1;
    template <class Values, class Combine>
    static PRIMS_INLINE Values combine(Values values, Combine, u32) { return values; }
};

}  // namespace prims::reduce
