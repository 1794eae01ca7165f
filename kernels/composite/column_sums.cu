// A fused expression on whole rows, and the sums of the columns of some of its values, in one pass: the gradient of a
// normalization with those of its parameters. The grid is persistent, and each thread sums its positions over many
// rows. It writes them as partial sums.
//
// Generated: Expression, in which a summed value goes to a ColumnSum; the outputs Sums0 to Sums3, which may be absent.
#include "fused/rows.cuh"

static_assert(kPass == kSinglePass && kIsInner && !kIsPeeled);

using Accumulators = Array<PerElement, 4>;

struct SummingLoop : TileLoop {
    Accumulators& sums;

    using TileLoop::store;

    template <bool, int kNumber, class Value>
    PRIMS_INLINE void store(const fused::ColumnSum<kNumber>&, const Value& value) const {
        if (row.exists) unrolled<kCount>([&](int i) { sums[kNumber][i] += value[i]; });
    }
};

PRIMS_ROW_KERNEL prims_column_sums_kernel(Expression expression, Sums0 sums0, Sums1 sums1, Sums2 sums2, Sums3 sums3,
                                          Rows rows) {
    Accumulators sums = {};
    pdl_prologue();
    const u32 first = rows.cluster_of(blockIdx.x), step = rows.cluster_of(gridDim.x);
    for (u32 block = first; block < rows.blocks.size; block += step) {
        if (block + step < rows.blocks.size) {  // the accumulators leave too few threads to keep memory busy
            const Row next(rows, block + step, 0);
            expression.prefetch(TileLoop{next, Tile{next, 0}});
        }
        const Row row(rows, block, 0);
        expression(SummingLoop{{row, Tile{row, 0}}, sums});
    }
    const Row row(rows, first, first * rows.per_block() + rows.slot());
    const Tile tile{row, 0};
    tile.store(sums0, sums[0]), tile.store(sums1, sums[1]), tile.store(sums2, sums[2]), tile.store(sums3, sums[3]);
}
