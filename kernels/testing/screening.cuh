// The checker's passes over large buffers. They work on bytes and include nothing, so that a fault in the code that
// the checked kernels share cannot hide here too. Every parameter is 64 bits wide, and `flag` is only ever set.

using Byte = unsigned char;
using Word = unsigned long long;

template <class Visit>
__device__ void for_each_index(Word count, Visit visit) {
    for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Word(gridDim.x) * blockDim.x) visit(i);
}

extern "C" __global__ void prims_repeat(Word count, Byte* data, const Byte* pattern, Word period) {
    for_each_index(count, [=](Word i) { data[i] = pattern[i % period]; });
}

extern "C" __global__ void prims_differs(Word count, const Byte* data, const Byte* pattern, Word period, Byte* flag) {
    for_each_index(count, [=](Word i) {
        if (data[i] != pattern[i % period]) *flag = 1;
    });
}

// Whether any element of `width` bytes has `bits` under `mask`.
extern "C" __global__ void prims_holds(Word count, const Byte* data, Word width, Word mask, Word bits, Byte* flag) {
    for_each_index(count, [=](Word i) {
        Word element = 0;
        for (Word byte = 0; byte < width; ++byte) element |= Word(data[i * width + byte]) << 8 * byte;
        if ((element & mask) == bits) *flag = 1;
    });
}

extern "C" __global__ void prims_take(Word count, const Byte* data, Word width, const Word* offsets, Byte* taken) {
    for_each_index(count, [=](Word i) {
        for (Word byte = 0; byte < width; ++byte) taken[i * width + byte] = data[offsets[i] * width + byte];
    });
}
