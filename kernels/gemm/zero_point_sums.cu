// The sums along K of one or two 8-bit integer factors, for the compensation of "gemm/zero_points.cuh".
//
// Generated: First and Second, each a `LineSums` or Absent. The first has the blocks below `first_blocks`.
#include "gemm/zero_points.cuh"

extern "C" __global__ void __launch_bounds__(kSumThreads)
prims_zero_point_sums(First first, Second second, u32 first_blocks) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (blockIdx.x < first_blocks) sum_lines(first, blockIdx.x);
    else sum_lines(second, blockIdx.x - first_blocks);
}
