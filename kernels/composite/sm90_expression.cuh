// A fused expression in the epilogue of the Hopper GEMM's packed store, which holds one or two elements of each value.
//
// The expression reads the product as a `Product`, tensors that are laid out like that as auxiliary loads, and vectors
// through their accessors. Each of its results is a `Slot` of the store.
#pragma once

#include "fused/runs.cuh"
#include "gemm/sm90/aux_load.cuh"

namespace prims::hopper {

template <class At, int N, int kResults>
struct WithProduct : At {
    Array<f32, N> product;
    Array<Array<f32, N>, kResults>& results;
};

struct Product {
    using Element = f32;

    template <class, int N, class At>
    PRIMS_INLINE Array<f32, N> load_run(const At& at, int) const { return at.product; }
};

template <int kSlot>
struct Slot {
    template <class At, class Run>
    PRIMS_INLINE void store_padded(const At& at, const Run& run) const { at.results[kSlot] = run; }
};

template <class At>
struct Prefetcher {
    const At& at;

    template <bool, class Input> PRIMS_INLINE void prefetch(const Input& input) const { input.prefetch(at); }
    template <bool> PRIMS_INLINE void prefetch(const Product&) const {}
};

// If the product is itself a result, it is the last. The expression then sees it rounded, as any other reader will.
template <class Output, int kResults, bool kStoresProduct, class Expression, class T, int N, class At>
PRIMS_INLINE auto evaluate(const Expression& expression, const Array<T, N>& values, const At& at) {
    Array<Array<f32, N>, kResults> results;
    WithProduct<At, N, kResults> here = {at, {}, results};
#pragma unroll
    for (int i = 0; i < N; ++i) here.product[i] = fused::rounded<Output>(f32(values[i]));
    if constexpr (kStoresProduct) results[kResults - 1] = here.product;
    expression(fused::RunLoop<N, decltype(here)>{here});
    if constexpr (kResults > 1) return results;
    else return results[0];
}

}  // namespace prims::hopper
