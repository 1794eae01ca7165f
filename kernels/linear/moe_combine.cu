// The end of a mixture of experts: each token gathers its experts' results and sums them, in the order of its choices.
//
// Generated: Ids and Shares, as matrices of tokens by choices; Results, the experts' rows; Epilogue, for vectors of
// kVectorSize columns of a dst of kRank dims.
#include "linear/tokens.cuh"

using Real = Epilogue::Real;
constexpr int kAtOnce = 4;  // choices whose rows are in flight

struct Sizes {
    u32 tokens, columns, top_k, experts;
    u32 dims[kRank - 1];  // those that the tokens run through
};

// The grid is (tokens, vectors of columns). An id that is out of range has no row, and makes its token NaN.
extern "C" __global__ void prims_combine(Ids ids, Shares shares, const int* row_of_slot, Results results,
                                         Epilogue epilogue, Sizes sizes) {
    const u32 token = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * kVectorSize;
    pdl_prologue();
    if (column >= sizes.columns) return;

    Array<Real, kVectorSize> total = {};
#pragma unroll 1
    for (u32 first = 0; first < sizes.top_k; first += kAtOnce) {
        Array<Real, kAtOnce> share;
        Array<Array<Results::Element, kVectorSize>, kAtOnce> values;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
            const u32 choice = minimum(first + i, sizes.top_k - 1);
            const bool has_row = u64(ids.load<i64>({token, choice})) < sizes.experts;
            const int row = row_of_slot[token * sizes.top_k + choice];
            const Real given = shares.load<Real>({token, choice});
            share[i] = has_row ? given : Real(bit_cast<f32>(0x7fc00000));
            values[i] = results.load_run<Results::Element, kVectorSize>({has_row ? row : 0, column}, kVectorSize);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce * kVectorSize; ++i) {
            const int choice = i / kVectorSize, j = i % kVectorSize;
            if (first + choice < sizes.top_k) total[j] += share[choice] * convert<Real>(values[choice][j]);
        }
    }
    finish_run(epilogue, token_index<kRank>(sizes.dims, token, column), total, kVectorSize);
}
