// The catch-all sparse matmul: a thread for each element of dst, which reads every entry unless they are in order.
//
// Generated: Values, Lines, Ks, Dense, Epilogue, Outputs; the accumulator's type Acc; kAxis, that of the lines.
#include "indexing/sparse.cuh"

extern "C" __global__ void prims_sparse_matmul(Values values, Lines lines, Ks ks, Dense dense, Epilogue epilogue,
                                               Outputs outputs) {
    for_each_index(outputs, [&](const Outputs::At& at) {
        if (outputs.is_padding(at)) return epilogue.output.store(at, 0);
        const i64 line = at[kAxis];
        auto [begin, end, is_good] = lines.span(line);
        Acc acc = 0;
        for (i64 position = begin; position < end; ++position) {
            if constexpr (Lines::kOrder == sparse::kAnyOrder) {
                const i64 own = lines.of(position);
                is_good &= own != kNoRow || line + 1 < lines.size;  // an entry with no line spoils the last one
                if (own != line) continue;
            }
            const i64 k = lines.agrees(position, line) ? ks.of(position) : kNoRow;
            is_good &= k != kNoRow;
            if (is_good) acc += values.load<Acc>({position}) * dense.load<Acc>(sparse::oriented<kAxis>(k, at[!kAxis]));
        }
        if (is_good) finish(epilogue, at, acc);
        else epilogue.output.store(at, sparse::filling());
    });
}
