// Sampling without a sort: each filter is a threshold that radix select finds, and one uniform number picks a segment
// and then a token by the running sum of the weights that are left.
//
// Running sums are in fixed point. They are exact, so exactly one thread finds the number in its interval.
//
// Generated: what "logits/select.cuh" needs; TopK, TopP and MinP, or Absent; Seed, Offset, Dst, Rows.
#include "common/philox.cuh"
#include "logits/select.cuh"

using Real = Ordered;

// The interval that holds `fraction` of the weights' sum, among one for each thread.
struct Interval {
    bool is_own;
    u64 into;  // how far into it

    PRIMS_INLINE Interval(u64 weight, f64 fraction) {
        const auto [before, total] = block_scan(weight);
        into = minimum(u64(fraction * f64(total)), total - 1) - before;
        is_own = into < weight;
    }
};

PRIMS_INLINE u64 fixed_point(Real weight) { return u64(weight * 0x1p32f); }

// The first position of the row's greatest key.
PRIMS_INLINE u32 argmax(const SearchedRow& row) {
    const auto lower = [](u32 a, u32 b) { return minimum(a, b); };
    const u32 segment = reduce::group(row.keys[threadIdx.x] == row.top() ? threadIdx.x : ~0u, lower, kThreads);
    u32 first = ~0u;
    if (threadIdx.x < kTeam)
        row.for_each_element(segment, [&](Real x, u32 position) {
            if (key_of(x) == row.top()) first = lower(first, position);
        });
    return reduce::wave(first, lower, kTeam);
}

// `numbering` has the strides of a row's number among those that share its seed.
extern "C" __global__ void __launch_bounds__(kThreads)
sample(Src src, Temperature temperature, const Summary* summaries, Segments segments, Rows rows, TopK top_ks, TopP top_ps,
       MinP min_ps, Seed seeds, Offset offsets, At numbering, Dst dst) {
    for_each_row(src, temperature, summaries, segments, rows, [&](const SearchedRow& row) {
        const auto give = [&](u32 token) { finish(dst, row_index(row.at), token); };
        const Real heat = per_row<Real>(temperature, row.at), top_p = per_row<Real>(top_ps, row.at, 1);
        const Real min_p = per_row<Real>(min_ps, row.at);
        const i64 top_k = per_row<i64>(top_ks, row.at);
        const u64 seed = per_row<i64>(seeds, row.at), offset = per_row<i64>(offsets, row.at);
        if (!(heat > 0 && math::abs(row.largest) < math::infinity<Real>())) {
            if (const u32 token = argmax(row); threadIdx.x == 0) give(token);
            return;
        }

        const Boltzmann<Real> weight(heat);
        const auto with_weight = [&](Real share) { return row.largest + weight.temperature * math::log(share); };
        Key cut = 0;
        Real least = -math::infinity<Real>();
        const auto is_kept = [&](Real x) { return key_of(x) >= cut && x >= least; };
        const auto kept_mass = [&] {  // of this thread's segment
            const Key low = maximum(cut, key_of(least));
            const Real mass = row.of_segments<Real>([&](u32 segment) {
                Real sum = 0;
                if (row.reaches(segment, low))
                    row.for_each_element(segment, [&](Real x, u32) { sum += is_kept(x) ? weight(x, row.largest) : 0; });
                return reduce::wave(sum, reduce::Add(), kTeam);
            });
            return row.has_own ? mass : 0;
        };

        Real mass = row.has_own ? row.own.mass * weight(row.own.largest, row.largest) : 0;
        const bool has_top_k = 0 < top_k && top_k < segments.row_length;
        if (has_top_k) cut = row.cut(row.bound(top_k), top_k, [](Real) { return 1; }).key;
        if (top_p < 1) {
            const Real total = reduce::group(has_top_k ? kept_mass() : mass, reduce::Add(), kThreads);
            // Even a whole row of weights below this would be less than what top-p leaves out.
            const Real negligible = (1 - maximum(top_p, Real(0))) * total / (2 * Real(segments.row_length));
            const Real unit = 0x1p31f / total;
            const u32 goal = top_p > 0 ? maximum(u32(top_p * 0x1p31f), 1u) : 1;
            cut = row.cut(maximum(cut, key_of(with_weight(negligible))), goal, [&](Real x) {
                return u32(convert<s32>(weight(x, row.largest) * unit));
            }).key;
        }
        if (min_p > 0) least = with_weight(minimum(min_p, Real(1)));
        if (has_top_k || top_p < 1 || min_p > 0) mass = kept_mass();

        u64 number = 0;
#pragma unroll
        for (int axis = 0; axis < kAxis; ++axis) number += row.at[axis] * numbering[axis];
        const auto words = philox({u32(number), u32(number >> 32), u32(offset), u32(offset >> 32)}, seed, seed >> 32);
        const Interval among_segments(fixed_point(mass), f64(u64(words[1]) << 21 | words[0] >> 11) * 0x1p-53);
        struct Choice { u32 segment; Real largest; f64 fraction; };
        const f64 fraction = f64(among_segments.into) / f64(fixed_point(mass));
        const Choice choice = broadcast(among_segments.is_own, Choice{threadIdx.x, row.own.largest, fraction});

        // A thread takes neighbouring elements of that segment: one, unless the row has over kThreads^2.
        const u32 share = ceil_div(segments.length, u32(kThreads)), start = choice.segment * segments.length;
        const u32 begin = start + threadIdx.x * share;
        const u32 end = minimum(minimum(begin + share, start + segments.length), segments.row_length);
        const auto weight_at = [&](u32 position) {
            const Real x = src.load<Real>(along(row.at, position));
            return is_kept(x) ? fixed_point(weight(x, choice.largest)) : 0;
        };
        u64 sum = 0;
        for (u32 position = begin; position < end; ++position) sum += weight_at(position);
        const Interval among_tokens(sum, choice.fraction);
        if (!among_tokens.is_own) return;
        u32 token = begin;
        for (u64 passed = 0; token + 1 < end && (passed += weight_at(token)) <= among_tokens.into;) ++token;
        give(token);
    });
}
