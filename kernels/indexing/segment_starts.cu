// Where each row's segment of the sorted indices starts, by binary search. The entry after the last row's is its end.
#include "indexing/indices.cuh"

extern "C" __global__ void prims_segment_starts(const SortedIndex* sorted, u32* starts, u32 count, u32 rows) {
    pdl_prologue();
    const u32 row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row > rows) return;
    u32 low = 0, high = count;
    while (low < high) {
        const u32 middle = (low + high) / 2;
        if (sorted[middle].row < row) low = middle + 1;
        else high = middle;
    }
    starts[row] = low;
}
