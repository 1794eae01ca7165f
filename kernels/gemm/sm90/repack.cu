// The repack kernel. For bf16x6 each block also writes a fallback flag: whether it met a value that cannot be split.
//
// Generated: First and Second, each a Job or Absent.
#include "gemm/sm90/repack.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) prims_repack(First first, Second second, u32* flags) {
    let_next_kernel_start();
    hopper::prefetch(first), hopper::prefetch(second);
    wait_for_previous_kernel();
    // From opposite ends of the grid, so that two small jobs run side by side.
    const bool needs_fallback = hopper::copy(first, blockIdx.x) | hopper::copy(second, gridDim.x - 1 - blockIdx.x);
    if constexpr (kComponents > 1) {
        const bool any_needs_fallback = __syncthreads_or(needs_fallback);
        if (threadIdx.x == 0) flags[blockIdx.x] = any_needs_fallback;
    }
}
