// A fused expression with reductions.
//
// In a single pass that is the whole row, and the expression is all of the operation. Otherwise a statistics pass has
// the steps up to one round of reductions, and stores its partial totals; the apply pass loads the finished ones.
//
// Generated: Expression.
#include "fused/rows.cuh"

PRIMS_ROW_KERNEL prims_rows_kernel(Expression expression, Rows rows) {
    const Row row = my_row(rows, [&](const Row& row) {
        if constexpr (kPass == kSinglePass)
            fused::wait_for_inputs([&] { expression.prefetch(TileLoop{row, Tile{row, 0}}); });
    });
    expression(TileLoop{row, Tile{row, 0}});
}
