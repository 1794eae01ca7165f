// The catch-all matmul: one thread sums one element of dst, for any layout, type and attribute.
//
// Generated: Src, Weights (both at dst's rank), Epilogue, Outputs; the accumulator's type Sum.
#include "common/space.cuh"

extern "C" __global__ void matmul(Src src, Weights weights, Epilogue epilogue, Outputs outputs, i64 length) {
    constexpr int kRow = Outputs::kRank - 2, kColumn = Outputs::kRank - 1;
    for_each_output(outputs, epilogue, [&](const Outputs::At& at) {
        Outputs::At in_src = at, in_weights = at;
        Sum sum = 0;
        for (i64 k = 0; k < length; ++k) {
            in_src[kColumn] = in_weights[kRow] = k;
            sum += src.load<Sum>(in_src) * weights.load<Sum>(in_weights);
        }
        return sum;
    });
}
