// Flags each index of a scatter that a later one equals. One launch clears, and the next (kInserts) finds them.
//
// They meet in a hash table with linear probing, at most half full. A slot holds a row's last position so far, whose
// index is its key. Of two positions that meet there the earlier is flagged, so in any order all but the last are.
//
// Generated: Indices; kInserts.

constexpr s32 kEmpty = -1;

extern "C" __global__ void prims_last_writers(Indices indices, s32* slots, u8* is_overwritten, u32 slot_bits) {
    pdl_prologue();
    const s32 number = blockIdx.x * blockDim.x + threadIdx.x;
    if constexpr (!kInserts) {
        if (number >> slot_bits == 0) slots[number] = kEmpty;
        if (number < indices.count) is_overwritten[number] = false;
    } else if (const i64 row = number < indices.count ? indices.row(number) : kNoRow; row != kNoRow) {
        u32 slot = u64(row) * 0x9e3779b97f4a7c15 >> (64 - slot_bits);  // Fibonacci hashing
        for (;; slot = (slot + 1) & ((1u << slot_bits) - 1)) {
            const s32 held = atomicCAS(slots + slot, kEmpty, number);
            if (held == kEmpty) return;
            if (indices.row(held) != row) continue;
            is_overwritten[minimum(atomicMax(slots + slot, number), number)] = true;
            return;
        }
    }
}
