// Split reduction of src, or of its product with a second factor. It also combines the totals of several splits.
//
// Generated: Src, Factor, Dst; Combine; kIsMean; kIsFirst and kIsLast, which say whether it reads elements and whether
// it writes results. Real may be s64 or WideInt.
#include "reduce/skeleton.cuh"

template <class Total>
PRIMS_INLINE Total finished(Total total, [[maybe_unused]] i64 length) {
    if constexpr (kIsLast && kIsMean) return total / Total(length);
    else return total;
}

PRIMS_ROW_KERNEL prims_reduction_kernel(Src src, Factor factor, Dst dst, i64 length, Rows rows) {
    const Row row = my_row(rows);
    const Combine combine;
    PerRow total = each_row(combine.identity<Real>());
    for_each_tile(row, [&](const Tile& tile) {
        constexpr Cache kCache = kIsFirst ? Cache::kStream : Cache::kKeep;
        const PerElement x = tile.load<kCache>(src), weight = tile.load(factor, 1);
        const PerRow more = tile.fold(combine, [&](int i) { return kIsGiven<Factor> ? x[i] * weight[i] : x[i]; });
        total = per_row([&](int i) { return combine(total[i], more[i]); });
    });
    total = row.all_reduce(combine, total);
    row.store(dst, per_row([&](int i) { return finished(total[i], length); }));
}
