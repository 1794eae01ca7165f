// A reorder that computes its scales, in a single pass. A row is the group of one scale.
//
// Generated: Src; Dst, an output that computes its scales.
#include "reduce/quantizing.cuh"

PRIMS_ROW_KERNEL prims_quantize_kernel(Src src, Dst dst, Rows rows) {
    const Row row = my_row(rows);
    for_each_tile(row, [&](const Tile& tile) { store_result(tile, dst, tile.load(src)); });
}
