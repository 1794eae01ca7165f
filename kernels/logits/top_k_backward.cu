// The gradient of top-k. A team of threads writes a stretch of one row, a run each. First it goes through the row's k
// indices, and marks in shared memory which of them names each position.
//
// Generated: DiffDst, Indices, Epilogue, Stretches; Value; kAxis, kRun, kThreads.
#include "indexing/indices.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
prims_top_k_gradient(DiffDst diff_dst, Indices indices, Epilogue epilogue, Stretches stretches, i64 length, int k,
                     int team) {
    __shared__ s32 sources[kRun][kThreads];
    const int member = threadIdx.x % team;
    const i64 number = i64(blockIdx.x) * (kThreads / team) + threadIdx.x / team;
    const bool exists = number < stretches.count;
    auto at = stretches.locate(number);
    const i64 begin = at[kAxis] * team * kRun, first = begin + member * kRun;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sources[i][threadIdx.x] = -1;
    pdl_prologue();
    sync_block();
    for (at[kAxis] = member; exists && at[kAxis] < k; at[kAxis] += team) {
        const i64 index = indices.load<i64>(at);
        if (u64(index) >= u64(length)) refuse_index(index, kAxis, length);
        else if (const u64 place = index - begin; place < u64(team) * kRun)
            atomicMax(&sources[place % kRun][threadIdx.x - member + place / kRun], s32(at[kAxis]));
    }
    sync_block();
    if (!exists || first >= length) return;

    Array<Value, kRun> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
        at[kAxis] = sources[i][threadIdx.x];
        run[i] = at[kAxis] < 0 ? convert<Value>(0) : diff_dst.load<Value>(at);
    }
    at[kAxis] = first;
    finish_run(epilogue, at, run, minimum(length - first, kRun));
}
