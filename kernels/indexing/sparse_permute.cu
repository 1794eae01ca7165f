// Puts the entries of a sparse matrix in the order that a sort by lines found.
//
// Generated: Values, Lines, Ks; Acc.
#include "indexing/sparse.cuh"

extern "C" __global__ void prims_sparse_permute(Values values, Lines lines, Ks ks, const SortedIndex* sorted,
                                                Acc* new_values, s32* new_ks) {
    pdl_prologue();
    const i64 place = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (place >= lines.count) return;
    const SortedIndex entry = sorted[place];
    if (entry.row == lines.size) refuse_index(lines.at(entry.position), kAxis, lines.size);
    new_values[place] = values.load<Acc>({entry.position});
    new_ks[place] = s32(ks.of(entry.position));
}
