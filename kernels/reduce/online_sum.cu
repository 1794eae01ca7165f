// Online softmax, generalized: one pass sums terms that are relative to the row's maximum, and rescales as that grows.
//
// An Algorithm has `key(x)`, whose maximum is taken; `bound(largest)`, which may round that; the `least()` bound;
// `term(x, bound)` and `result(sum, bound)`. An element counts as a bound whose sum is 1, so the same kernel combines
// the results of several splits. Keys within a factor `kOrdinary` of 1 need no bound.
//
// Generated: Src, Weights (the sums of those splits), Bounds, Dst, Algorithm; kIsFirst, kIsLast.
#include "reduce/skeleton.cuh"

PRIMS_ROW_KERNEL prims_online_sum_kernel(Src src, Weights weights, Bounds bounds, Dst dst, Algorithm algorithm,
                                         Rows rows) {
    const Row row = my_row(rows);
    PerRow bound = each_row(Algorithm::least()), sum = each_row(0);
    const auto raise_to = [&](const PerRow& larger) {
        sum = per_row([&](int i) { return sum[i] * algorithm.term(bound[i], larger[i]); });
        bound = larger;
    };
    const auto add_tile = [&](const Tile& tile) {
        const PerElement x = tile.load(src), weight = tile.load(weights, 1);
        const PerRow largest = tile.fold(reduce::Max(), [&](int i) { return algorithm.key(x[i]); });
        raise_to(per_row([&](int i) { return algorithm.bound(math::max(bound[i], largest[i])); }));
        const PerRow more = tile.fold(reduce::Add(), [&](int i) { return weight[i] * algorithm.term(x[i], bound[i]); });
        sum = per_row([&](int i) { return sum[i] + more[i]; });
    };

    // A tile that waits for its maximum fills the registers. So ordinary keys, if there are such, take a bound of 1.
    bool is_done = false;
    if constexpr (kIsFirst && Algorithm::kOrdinary != 0) {
        PerRow largest = each_row(0), plain = each_row(0);
        for_each_tile(row, [&](const Tile& tile) {
            const PerElement x = tile.load<Cache::kStream>(src);
            const PerRow here = tile.fold(reduce::Max(), [&](int i) { return algorithm.key(x[i]); });
            const PerRow more = tile.fold(reduce::Add(), [&](int i) { return algorithm.term(x[i], 1); });
            largest = per_row([&](int i) { return math::max(largest[i], here[i]); });
            plain = per_row([&](int i) { return plain[i] + more[i]; });
        });
        constexpr Real kHigh = Algorithm::kOrdinary;
        is_done = !any_row([&](int i) { return largest[i] > kHigh || (largest[i] > 0 && largest[i] * kHigh < 1); });
        if (is_done) sum = plain, bound = per_row([&](int i) { return largest[i] == 0 ? bound[i] : 1; });
    }
    if (!is_done) for_each_tile(row, add_tile);

    raise_to(row.all_reduce(reduce::Max(), bound));
    sum = row.all_reduce(reduce::Add(), sum);
    row.store(bounds, bound);
    row.store(dst, per_row([&](int i) { return kIsLast ? algorithm.result(sum[i], bound[i]) : sum[i]; }));
}
