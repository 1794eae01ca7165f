// Top-k of short rows, as a router's are: kTeam lanes hold a row in registers, and take its maximum k times.
//
// Generated: what "logits/keys.cuh" needs; Dst, Indices, Rows; Value; kThreads, kTeam, kRuns, kIsWhole.
#include "common/reduce.cuh"
#include "logits/keys.cuh"

// A key above its reversed position, so that no two are equal and the first of equal keys is the greatest.
constexpr int kPositionBits = 10, kLastPosition = (1 << kPositionBits) - 1;
using Rank = conditional<kKeyShift >= kPositionBits, u32, u64>;
static_assert(sizeof(Key) == 4 && kTeam * kRuns * kRun <= 1 << kPositionBits);

extern "C" __global__ void __launch_bounds__(kThreads)
prims_top_k_short(Src src, Rows rows, Dst dst, Indices indices, int length, int k) {
    const i64 number = (i64(blockIdx.x) * kThreads + threadIdx.x) / kTeam;
    const At row = rows.locate(minimum(number, rows.count - 1));
    const int member = threadIdx.x % kTeam;
    pdl_prologue();

    Array<Rank, kRuns * kRun> ranks;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
        const int position = (run * kTeam + member) * kRun, first = position < length ? position : 0;
        const auto x = src.load_run<Ordered, kRun>(along(row, first), kIsWhole ? kRun : length - first);
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
            const Rank rank = Rank(key_of(x[i])) << kPositionBits | (kLastPosition - position - i);
            ranks[run * kRun + i] = position + (kIsWhole ? 0 : i) < length ? rank : 0;
        }
    }

    const auto larger = [](Rank a, Rank b) { return maximum(a, b); };
    Rank best = 0;
    for (int done = 0; done < k; done += kTeam) {
        Rank own = 0;
        for (int i = 0; i < minimum(kTeam, k - done); ++i) {
            // The differences wrap, so the greatest is that of the next rank below `best`.
            Rank nearest = 0;
#pragma unroll
            for (int j = 0; j < kRuns * kRun; ++j) nearest = larger(nearest, ranks[j] - best);
            best += reduce::wave(nearest, larger, kTeam);
            own = i == member ? best : own;
        }
        if (number >= rows.count || done + member >= k) continue;
        const int position = kLastPosition - (own & kLastPosition);
        finish(dst, along(row, done + member), src.load<Value>(along(row, position)));
        indices.store(along(row, done + member), position);
    }
}
