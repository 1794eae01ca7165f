// A long row as contiguous *segments*, with the maximum of each, so that a search reads only those that can hold what
// it looks for. A team of kTeam lanes reads a segment.
//
// Generated: what "logits/keys.cuh" needs; Temperature, or Absent; kThreads; kIsWhole, if a row is whole runs.
#pragma once

#include "common/reduce.cuh"
#include "logits/keys.cuh"
#include "reduce/softmax.cuh"

constexpr int kTeam = 8, kTeams = kThreads / kTeam, kStep = kTeam * kRun;

// NaN if either is.
struct Larger {
    PRIMS_INLINE f32 operator()(f32 a, f32 b) const { return math::max(a, b); }
    template <class T> PRIMS_INLINE T operator()(T a, T b) const { return a > b || a != a ? a : b; }
};

// A segment's length is a multiple of kStep.
struct Segments {
    u32 row_length, length, count;
};

// `mass` is the sum of the weights relative to `largest`. It is there only with a temperature.
struct alignas(2 * sizeof(Ordered)) Summary {
    Ordered largest, mass;
};

// For rows along the last axis: the index of one in a tensor that has a value for each.
PRIMS_INLINE Index<kAxis> row_index(const At& row) {
    Index<kAxis> at = {};
#pragma unroll
    for (int axis = 0; axis < kAxis; ++axis) at[axis] = row[axis];
    return at;
}

template <class To, class Input>
PRIMS_INLINE To per_row(const Input& input, const At& row, To absent = 0) {
    if constexpr (kIsGiven<Input>) return input.template load<To>(row_index(row));
    else return absent;
}

// exp((x - largest) / temperature). The temperature is held in a range in which no product is 0 times infinity.
template <class Real>
struct Boltzmann {
    Real inverse;

    PRIMS_INLINE explicit Boltzmann(Real temperature)
        : inverse(1 / (temperature > 0x1p-100f ? minimum(temperature, Real(0x1p100f)) : 0x1p-100f)) {}

    PRIMS_INLINE Real operator()(Real x, Real largest) const { return softmax::term(x, largest, inverse); }
};

struct SegmentedRow {
    const Src& src;
    At at;
    Segments segments;

    // Calls `visit(run, position, count)` for this lane's runs of a segment. Past `count` a run repeats its values.
    template <class Visit>
    PRIMS_INLINE void for_each_run(u32 segment, Visit visit) const {
        const u32 end = minimum((segment + 1) * segments.length, segments.row_length);
        const auto count_at = [&](u32 position) { return kIsWhole ? kRun : minimum(int(end - position), kRun); };
        const auto load = [&](u32 position) {
            return src.load_run<Ordered, kRun>(along(at, position), count_at(position));
        };
#pragma unroll 1
        for (u32 first = segment * segments.length + threadIdx.x % kTeam * kRun; first < end; first += 2 * kStep) {
            const u32 second = first + kStep < end ? first + kStep : first;  // two loads are in flight
            const auto x = load(first), y = load(second);
            visit(x, first, count_at(first));
            if (second != first) visit(y, second, count_at(second));
        }
    }

    template <class Visit>
    PRIMS_INLINE void for_each_element(u32 segment, Visit visit) const {
        for_each_run(segment, [&](const Array<Ordered, kRun>& run, u32 position, int count) {
#pragma unroll
            for (int i = 0; i < kRun; ++i)
                if (i < count) visit(run[i], position + i);
        });
    }

    // The whole warp must call it. A segment past the last one is empty.
    template <class Given>
    PRIMS_INLINE Summary summarize(u32 segment, const Given& temperature) const {
        using Real = conditional<kIsGiven<Given>, Ordered, f32>;
        const Boltzmann<Real> weight(per_row<Real>(temperature, at));
        Ordered largest = reduce::Max::identity<Ordered>();
        Real mass = 0;
        for_each_run(minimum(segment, segments.count), [&](const Array<Ordered, kRun>& run, u32, int count) {
            const Ordered before = largest;
#pragma unroll
            for (int i = 0; i < kRun; ++i) largest = Larger()(largest, run[i]);
            if constexpr (kIsGiven<Given>) {
                mass *= weight(before, largest);
#pragma unroll
                for (int i = 0; i < kRun; ++i) mass += i < count ? weight(run[i], largest) : 0;
            }
        });
        const Ordered of_team = reduce::wave(largest, Larger(), kTeam);
        if constexpr (kIsGiven<Given>) mass = reduce::wave(mass * weight(largest, of_team), reduce::Add(), kTeam);
        return {of_team, Ordered(mass)};
    }
};
