// The catch-all grouped matmul: one thread finds the group of one element of dst, and sums it.
//
// Generated: Src, Weights (with three axes), Offsets, Epilogue, Outputs; the accumulator's type Acc.
#include "common/space.cuh"

constexpr bool kGroupsK = Offsets::kDividesK;

extern "C" __global__ void prims_grouped_matmul(Src src, Weights weights, Offsets groups, Epilogue epilogue,
                                                Outputs outputs, i64 length) {
    for_each_index(outputs, [&](const Outputs::At& index) {
        const i64 row = index[Outputs::kRank - 2], column = index[Outputs::kRank - 1];
        Index<3> at = {kGroupsK ? index[0] : 0, row, column};
        if (outputs.is_padding(index)) return epilogue.output.store(at, 0);

        i64 begin = 0, end = 0, group = 0;
        for (; group < groups.count; ++group, begin = end) {
            end = groups.end(group);
            if (!groups.is_good(group, begin, end)) return epilogue.output.store(at, groups.filling(group));
            if (kGroupsK ? group == index[0] : row < end) break;
        }
        if (group == groups.count) return epilogue.output.store(at, groups.filling(group));

        Acc acc = 0;
        for (i64 k = kGroupsK ? begin : 0; k < (kGroupsK ? end : length); ++k)
            acc += src.load<Acc>({row, k}) * weights.load<Acc>({group, k, column});
        at[0] = group;
        finish(epilogue, at, acc);
    });
}
