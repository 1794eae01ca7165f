// Both gradients of prelu in one grid-stride loop. The stride is a whole number of the weights' periods, so a thread
// meets the same weights each time. It keeps them, and its partial sums for them, in registers.
//
// Generated: DiffDst, Src, Weights, Epilogue; Word and kRun; kOneWeight, if a run has one weight and so leaves one sum;
// kHasTail, if the last run is short.
#include "elementwise/prelu.cuh"

using Real = Epilogue::Real;
using At = flat::At<Word>;
using Run = Array<Real, kRun>;

constexpr int kUnroll = 2;

extern "C" __global__ void prims_prelu_gradients(DiffDst diff_dst, Src src, Weights weights, Epilogue epilogue,
                                                 Real* partials, Word count, Word grid_stride) {
    const Word thread = Word(blockIdx.x) * blockDim.x + threadIdx.x;
    pdl_prologue();
    if (thread * kRun >= grid_stride) return;

    const auto run_at = [&](Word index) {
        const u32 mask = kHasTail && count - index < kRun ? (1u << (count - index)) - 1 : flat::kWholeRun;
        return At{index, mask, mask};
    };
    Word index = thread * kRun;
    const Run slopes = weights.load_run<Real, kRun>(run_at(index), kRun);
    Run sums = {};
    const auto gradient = [&](const At& at) {
        const Run dd = diff_dst.load_run<Real, kRun>(at, kRun), x = src.load_run<Real, kRun>(at, kRun);
        Run result;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
            result[i] = prelu::data_gradient(dd[i], x[i], slopes[i]);
            if (at.valid >> i & 1) sums[i] += prelu::weight_term(dd[i], x[i]);
        }
        return epilogue.apply(result, at, kRun);
    };

    // diff_src may be diff_dst, so no load can move ahead of a store. Those of several iterations come first here.
    for (; u64(index) + (kUnroll - 1) * u64(grid_stride) + kRun <= count; index += kUnroll * grid_stride) {
        Run results[kUnroll];
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) results[i] = gradient({index + i * grid_stride});
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) epilogue.output.store_run({index + i * grid_stride}, results[i], kRun);
    }
    for (; index < count; index += grid_stride) epilogue.output.store_run(run_at(index), gradient(run_at(index)), kRun);

    if constexpr (kOneWeight) {
#pragma unroll
        for (int i = 1; i < kRun; ++i) sums[0] += sums[i];
        partials[thread] = sums[0];
    } else {
        vector::store(partials + thread * kRun, vector::pack<Real>(sums));
    }
}
