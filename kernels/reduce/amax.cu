// The scales alone, where a single pass cannot quantize: a split reduction of the largest magnitude of each group.
//
// Generated: Src, Dst; Rule; kIsLast, which says whether it writes scales or partial results.
#include "common/numbers/quantize.cuh"
#include "reduce/skeleton.cuh"

PRIMS_ROW_KERNEL prims_amax_kernel(Src src, Dst dst, Rows rows) {
    const Row row = my_row(rows);
    PerRow amax = each_row(0);
    for_each_tile(row, [&](const Tile& tile) {
        const PerElement x = tile.load(src);
        const PerRow more = tile.fold(reduce::Max(), [&](int i) { return math::abs(x[i]); });
        amax = per_row([&](int i) { return math::max(amax[i], more[i]); });
    });
    amax = row.all_reduce(reduce::Max(), amax);
    row.store(dst, per_row([&](int i) { return kIsLast ? Rule::scale(amax[i]) : amax[i]; }));
}
