// The catch-all matmul: one thread sums one element of dst, for any layout, type and attribute.
//
// Generated: Src, Weights (both at dst's rank), Epilogue, Outputs; the accumulator's type Acc; and for gemm's sake,
// kTransposesSrc and kTransposesWeights.
#include "common/space.cuh"

extern "C" __global__ void prims_matmul(Src src, Weights weights, Epilogue epilogue, Outputs outputs, i64 length) {
    constexpr int kRow = Outputs::kRank - 2, kColumn = Outputs::kRank - 1;
    for_each_output(outputs, epilogue, [&](const Outputs::At& at) {
        Outputs::At in_src = at, in_weights = at;
        if (kTransposesSrc) in_src[kColumn] = at[kRow];
        if (kTransposesWeights) in_weights[kRow] = at[kColumn];
        Acc acc = 0;
        for (i64 k = 0; k < length; ++k) {
            in_src[kTransposesSrc ? kRow : kColumn] = in_weights[kTransposesWeights ? kColumn : kRow] = k;
            acc += src.load<Acc>(in_src) * weights.load<Acc>(in_weights);
        }
        return acc;
    });
}
