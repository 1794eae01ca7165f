// One fused expression on many tensors, such as the cast of every weight. Each item has a range of the blocks.
//
// Generated: Expression, Outputs, kCapacity.
#include "fused/runs.cuh"

struct Table {
    struct {
        Expression expression;
        Outputs outputs;
    } items[kCapacity];
    u32 first_blocks[kCapacity];  // unused items start past the last
};

extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads) prims_foreach(PRIMS_GRID_CONSTANT Table table) {
    int index = 0;
#pragma unroll
    for (int half = 64; half > 0; half /= 2)
        if (index + half < kCapacity && blockIdx.x >= table.first_blocks[minimum(index + half, kCapacity - 1)])
            index += half;
    const auto item = table.items[index];
    const u32 block = blockIdx.x - table.first_blocks[index];
    item.outputs.transform_block<Absent>(block, fused::AsEpilogue<Expression>{item.expression}, [] { return Absent(); });
}
