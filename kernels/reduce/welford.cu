// Welford's algorithm, a tile at a time: each row's mean and variance, in one pass and without cancellation.
//
// Deviations are always taken from the mean so far, which starts at an element and then moves. An element counts as a
// set of one, so the same kernel combines the sets of several splits. Those have a count, a mean and the M2s of
// `Moments`.
//
// Generated: the inputs Src, Weights, PartialM2s, PartialShrunkM2s; the outputs Means, Counts, M2s, ShrunkM2s, Rstds;
// kRms, which holds the mean at 0; kMayOverflow, without which there are no shrunk M2s; kIsLast, which makes variances
// of the M2s.
#include "reduce/skeleton.cuh"
#include "reduce/normalization.cuh"

using namespace normalization;

static_assert(!kIsGiven<Weights> || kVectorRows == 1, "a thread keeps one count");

struct Set {
    Real count;
    PerRow mean, m2;
};

// This thread's share of its rows, with every element times `scale`.
template <class Partials>
PRIMS_INLINE Set accumulate(const Row& row, const Src& src, const Weights& weights, const Partials& m2s, Real scale) {
    const reduce::Add add;
    Set set = {};
    for_each_tile(row, [&](const Tile& tile) {
        const PerElement stored = tile.load(src), weight = tile.load(weights, 1);
        const PerElement m2 = tile.load(m2s, -0.0);  // adding -0 takes no instruction
        const PerElement x = per_element([&](int i) { return unfused(src, stored[i]) * scale; });
        if (!kRms) set.mean = per_row([&](int i) { return set.count == 0 ? x[i] : set.mean[i]; });
        set.count += tile.fold(add, [&](int i) { return weight[i]; })[0];
        const PerElement d = per_element([&](int i) { return x[i] - set.mean[i]; });
        const PerRow sum = tile.fold(add, [&](int i) { return kRms ? 0 : weight[i] * d[i]; });
        const PerRow squares = tile.fold(add, [&](int i) { return weight[i] * d[i] * d[i] + m2[i]; });
        const auto moments = [&](int i) { return Moments<Real>(set.count, sum[i], squares[i], 0); };
        set.mean = per_row([&](int i) { return set.mean[i] + moments(i).correction; });
        set.m2 = per_row([&](int i) { return set.m2[i] + moments(i).m2; });
    });
    return set;
}

PRIMS_ROW_KERNEL prims_welford_kernel(Src src, Weights weights, PartialM2s partial_m2s,
                                      PartialShrunkM2s partial_shrunk_m2s, Means means, Counts counts, M2s m2s,
                                      ShrunkM2s shrunk_m2s, Rstds rstds, Real eps, Rows rows) {
    const Row row = my_row(rows);
    const reduce::Add add;
    const Set own = accumulate(row, src, weights, partial_m2s, 1);
    PerRow m2 = own.m2, shrunk_m2 = per_row([&](int i) { return m2[i] * kShrink<Real> * kShrink<Real>; });
    if (kMayOverflow && any_row([&](int i) { return !(m2[i] < math::infinity<Real>()); }))
        shrunk_m2 = accumulate(row, src, weights, partial_shrunk_m2s, kShrink<Real>).m2;

    // The threads' means are averaged relative to the row's first element, which is exact if they are all the same.
    const PerRow first = row.load(src);
    PerRow centre = per_row([&](int i) { return kRms ? 0 : unfused(src, first[i]); });
    const auto offset = [&](int i) { return own.count == 0 ? 0 : own.mean[i] - centre[i]; };
    const Real total = row.all_reduce(add, Array<Real, 1>{own.count})[0];
    PerRow sum = row.all_reduce(add, per_row([&](int i) { return own.count * offset(i); }));
    centre = per_row([&](int i) { return centre[i] + sum[i] * math::reciprocal(total); });

    sum = per_row([&](int i) { return own.count * offset(i); });
    m2 = per_row([&](int i) { return m2[i] + sum[i] * offset(i); });
    shrunk_m2 = per_row([&](int i) { return shrunk_m2[i] + own.count * shrunk_square(offset(i)); });
    if constexpr (kMayOverflow) row.all_reduce_sums(sum, m2, shrunk_m2);
    else row.all_reduce_sums(sum, m2), shrunk_m2 = m2;

    const auto moments = [&](int i) { return Moments<Real>(total, sum[i], m2[i], shrunk_m2[i]); };
    row.store(means, per_row([&](int i) { return centre[i] + moments(i).correction; }));
    row.store(counts, each_row(total));
    row.store(m2s, per_row([&](int i) { return kIsLast ? moments(i).variance() : moments(i).m2; }));
    row.store(shrunk_m2s, per_row([&](int i) { return moments(i).shrunk_m2; }));
    if (kIsLast) row.store(rstds, per_row([&](int i) { return moments(i).rstd(eps); }));
}
