// The vectorized zero_pad: a thread zeroes the padding in one run, with one store if that is all of it.
//
// Generated: Dst, Bounds; Word and kRun.

extern "C" __global__ void prims_zero_padding(Dst dst, Bounds bounds, Word count) {
    const Word index = (Word(blockIdx.x) * blockDim.x + threadIdx.x) * kRun;
    if (index >= count) return;
    constexpr u32 kElements = (1u << kRun) - 1;
    const u32 existing = count - index < kRun ? (1u << (count - index)) - 1 : kElements;
    const u32 padding = ~bounds.clip<kRun>(Dst::At{index}).valid & existing;
    dst.store_run({index, padding == kElements ? flat::kWholeRun : padding}, Array<Dst::Element, kRun>{}, kRun);
}
