// Warming L2. It is coherent, so unlike `prefetch` this may come before `wait_for_previous_kernel`.
#pragma once

#include "common/platform.cuh"

namespace prims {

PRIMS_INLINE void prefetch_to_l2(const void* address) {
#if PRIMS_CUDA
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace prims
