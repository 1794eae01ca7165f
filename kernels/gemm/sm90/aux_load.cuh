// The epilogue's auxiliary loads: operands that are as large as the result and laid out like it, such as a residual.
// The packed store fetches them with TMA, and hands the epilogue a vector of each together with the index.
#pragma once

#include "common/tensor.cuh"

namespace prims::hopper {

template <class At, class T, int N, int kCount>
struct WithAux : At {
    Array<Array<T, N>, kCount> aux;
};

// Stands in the epilogue for the accessor of one such operand.
template <int kSlot>
struct AuxLoad {
    using Element = f32;

    template <class At> PRIMS_INLINE void prefetch(const At&) const {}

    template <class To, int N, class At, class T, int kCount>
    PRIMS_INLINE Array<To, N> load_run(const WithAux<At, T, N, kCount>& at, int) const {
        Array<To, N> vec;
#pragma unroll
        for (int i = 0; i < N; ++i) vec[i] = convert<To>(at.aux[kSlot][i]);
        return vec;
    }
};

}  // namespace prims::hopper
