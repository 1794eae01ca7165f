// One digit of a stable LSD radix sort of indices by their rows, in two launches: one counts, and the other moves.
//
// A block takes `share` consecutive indices, and has a thread for each value of the digit. That thread goes through
// them all in order, as broadcast reads of shared memory, so the sort needs no atomics and no warp votes.
//
// Generated: Indices; kIsFirst, which reads those and not `from`; kMoves.

constexpr int kDigits = 256;

extern "C" __global__ void __launch_bounds__(kDigits)
prims_radix_sort(Indices indices, const SortedIndex* from, SortedIndex* to, u32* counts, u32 share, u32 shift) {
    __shared__ SortedIndex tile[kDigits];
    const u32 digit = threadIdx.x, end = minimum(i64(blockIdx.x + 1) * share, indices.count);
    pdl_prologue();

    u32 cursor = 0;
    if constexpr (kMoves) {  // past all lower digits, and this digit in the earlier blocks
        __shared__ u32 totals[kDigits];
        u32 total = 0;
#pragma unroll 8
        for (u32 block = 0; block < gridDim.x; ++block) {
            if (block == blockIdx.x) cursor = total;
            total += counts[block * kDigits + digit];
        }
        totals[digit] = total;
        sync_block();
        for (u32 lower = 0; lower < digit; ++lower) cursor += totals[lower];
    }
    for (u32 begin = blockIdx.x * share; begin < end; begin += kDigits) {
        if (const u32 position = begin + threadIdx.x; position < end) {
            const i64 row = kIsFirst ? indices.row(position) : 0;
            tile[threadIdx.x] = kIsFirst ? SortedIndex{u32(row == kNoRow ? indices.axis_size : row), position}
                                         : from[position];
        }
        sync_block();
#pragma unroll 8
        for (u32 i = 0; i < minimum(end - begin, u32(kDigits)); ++i) {
            const SortedIndex index = tile[i];
            if ((index.row >> shift) % kDigits != digit) continue;
            if constexpr (kMoves) to[cursor] = index;
            ++cursor;
        }
        sync_block();
    }
    if constexpr (!kMoves) counts[blockIdx.x * kDigits + digit] = cursor;
}
