// Sampling without a sort: each filter is a threshold that radix select finds, and one uniform number picks a segment
// and then a token by the running sum of the weights that are left. A small top-k leaves so few
// candidates that they are compared directly.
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
    const u32 segment = reduce::group(key_of(row.own.largest) == row.top() ? threadIdx.x : ~0u, lower, kThreads);
    u32 first = ~0u;
    if (threadIdx.x < kTeam)
        row.for_each_element(segment, [&](Real x, u32 position) {
            if (key_of(x) == row.top()) first = lower(first, position);
        });
    return reduce::wave(first, lower, kTeam);
}

constexpr int kFew = 256;  // candidates, each of which is compared with all the others

struct Candidate {
    Real logit;
    u32 position;
    f32 weight;
};

// The filters and the draw for the `count` candidates in dynamic shared memory, among which are the `top_k` largest.
template <class Give>
PRIMS_INLINE void draw_among_few(u32 count, u32 top_k, Real top_p, Real least, const f64& uniform, Give give) {
    __shared__ u64 weights[kFew];
    const Candidate* all = dynamic_shared<Candidate>();
    const Candidate own = all[minimum(threadIdx.x, count - 1)];
    const bool exists = threadIdx.x < count;
    struct Sums { u32 count; u64 weight, total; };
    // Over the candidates that come before this thread's, with the weights of those that are kept.
    const auto sums = [&](bool is_kept, auto precedes) {
        sync_block();
        if (exists) weights[threadIdx.x] = is_kept ? fixed_point(own.weight) : 0;
        sync_block();
        Sums sums = {};
#pragma unroll 4
        for (u32 i = 0; i < count * exists; ++i) {
            const u64 weight = weights[i];
            const bool counts = precedes(all[i]);
            sums.count += counts, sums.weight += counts ? weight : 0, sums.total += weight;
        }
        return sums;
    };
    const auto is_larger = [&](const Candidate& other) { return other.logit > own.logit; };
    bool is_kept = sums(true, is_larger).count < top_k;
    if (top_p < 1) {
        const Sums above = sums(is_kept, is_larger);
        is_kept &= above.count == 0 || f64(above.weight) < top_p * f64(above.total);
    }
    is_kept &= own.logit >= least;
    const Sums earlier = sums(is_kept, [&](const Candidate& other) { return other.position < own.position; });
    const u64 into = minimum(u64(uniform * f64(earlier.total)), earlier.total - 1) - earlier.weight;
    if (exists && into < weights[threadIdx.x]) give(own.position);
}

// `numbering` has the strides of a row's number among those that share its seed.
PRIMS_INLINE f64 uniform_of(const At& row, const Seed& seeds, const Offset& offsets, const At& numbering) {
    const u64 seed = per_row<i64>(seeds, row), offset = per_row<i64>(offsets, row);
    u64 number = 0;
#pragma unroll
    for (int axis = 0; axis < kAxis; ++axis) number += row[axis] * numbering[axis];
    const auto words = philox({u32(number), u32(number >> 32), u32(offset), u32(offset >> 32)}, seed, seed >> 32);
    return f64(u64(words[1]) << 21 | words[0] >> 11) * 0x1p-53;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
prims_sample(Src src, Temperature temperature, const Summary* summaries, Segments segments, Rows rows, TopK top_ks,
             TopP top_ps, MinP min_ps, Seed seeds, Offset offsets, At numbering, Dst dst) {
    with_row(src, temperature, summaries, segments, rows, [&](const SearchedRow& row) {
        const auto give = [&](u32 token) { finish(dst, row_index(row.at), token); };
        const Real heat = per_row<Real>(temperature, row.at), top_p = per_row<Real>(top_ps, row.at, 1);
        const Real min_p = per_row<Real>(min_ps, row.at);
        const u32 top_k = maximum(per_row<s32>(top_ks, row.at), 0);
        if (!(heat > 0 && math::abs(row.largest) < math::infinity<Real>())) {
            if (const u32 token = argmax(row); threadIdx.x == 0) give(token);
            return;
        }

        __shared__ f64 uniform;
        if (threadIdx.x == kThreads - 1) uniform = uniform_of(row.at, seeds, offsets, numbering);
        sync_block();

        const Boltzmann<Real> weight(heat);
        const auto with_weight = [&](Real share) { return row.largest + math::log(share) / weight.inverse; };
        const Real least = min_p > 0 ? with_weight(minimum(min_p, Real(1))) : -math::infinity<Real>();
        const bool has_top_k = 0 < top_k && top_k < segments.row_length;
        Key cut = has_top_k ? row.bound(top_k) : 0;
        if (cut && top_k <= kFew) {
            const auto candidate = [&](Real x, u32 at) { return Candidate{x, at, f32(weight(x, row.largest))}; };
            const u32 count = row.collect<kFew>(cut, candidate, [](const Candidate&) { return true; });
            if (count <= kFew) return draw_among_few(count, top_k, top_p, least, uniform, give);
        }
        if (has_top_k) cut = row.cut(cut, top_k, [](Real) { return 1; }).key;

        const auto is_kept = [&](Real x, Real floor) { return key_of(x) >= cut && x >= floor; };
        const auto kept_mass = [&](Real floor) {  // of this thread's segment
            const Key low = maximum(cut, key_of(floor));
            Real* masses = dynamic_shared<Real>();
            row.for_each_segment<true>(low, [&](u32 segment) {
                Real sum = 0;
                row.for_each_element(segment, [&](Real x, u32) {
                    sum += is_kept(x, floor) ? weight(x, row.largest) : 0;
                });
                sum = reduce::wave(sum, reduce::Add(), kTeam);
                if (threadIdx.x % kTeam == 0 && segment < segments.count) masses[segment] = sum;
            });
            sync_block();
            return row.has_own && key_of(row.own.largest) >= low ? masses[threadIdx.x] : 0;
        };
        Real mass = row.has_own ? row.own.mass * weight(row.own.largest, row.largest) : 0;
        if (top_p < 1) {
            if (has_top_k) mass = kept_mass(-math::infinity<Real>());
            const Real total = reduce::group(mass, reduce::Add(), kThreads);
            // Even a whole row of weights below this would be less than what top-p leaves out.
            const Real negligible = (1 - maximum(top_p, Real(0))) * total / (2 * Real(segments.row_length));
            const Real unit = 0x1p31f / total;
            const u32 goal = top_p > 0 ? maximum(u32(top_p * 0x1p31f), 1u) : 1;
            const auto share = [&](Real x) { return u32(convert<s32>(weight(x, row.largest) * unit)); };
            cut = row.cut(row.bound(maximum(cut, key_of(with_weight(negligible))), goal, share), goal, share).key;
        }
        if (has_top_k || top_p < 1 || min_p > 0) mass = kept_mass(least);

        const Interval among_segments(fixed_point(mass), uniform);
        struct Choice { u32 segment; Real largest; f64 fraction; };
        const f64 fraction = f64(among_segments.into) / f64(fixed_point(mass));
        const Choice choice = broadcast(among_segments.is_own, Choice{threadIdx.x, row.own.largest, fraction});

        // A thread takes neighbouring elements of that segment: one, unless the row has over kThreads^2.
        const u32 share = ceil_div(segments.length, u32(kThreads)), start = choice.segment * segments.length;
        const u32 begin = start + threadIdx.x * share;
        const u32 end = minimum(minimum(begin + share, start + segments.length), segments.row_length);
        const auto weight_at = [&](u32 position) {
            const Real x = src.load<Real>(along(row.at, position));
            return is_kept(x, least) ? fixed_point(weight(x, choice.largest)) : 0;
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
