// The vectorized loop for inputs in the result's order: a block takes kUnroll * kThreads consecutive runs.
#pragma once

#include "elementwise/flat_tensor.cuh"

namespace prims::flat {

template <class Word, int N, int kThreads, int kUnroll, class Bounds>
struct ContiguousLoop {
    static constexpr int kMaxThreads = kThreads;

    Word count;
    Bounds bounds;

    // See "common/transform.cuh".
    template <class Value, class Epilogue, class... Operands>
    PRIMS_INLINE void transform(const Epilogue& epilogue, const Operands&... operands) const {
        transform_block<Value>(blockIdx.x, epilogue, operands...);
    }

    template <class Value, class Epilogue, class... Operands>
    PRIMS_INLINE void transform_block(u32 block, const Epilogue& epilogue, const Operands&... operands) const {
        using At = flat::At<Word>;
        constexpr int kStride = kThreads * N;
        const Word first = Word(block) * (kUnroll * kStride) + threadIdx.x * N;
        pdl_prologue();

        if (first + (kUnroll - 1) * kStride + N <= count) {
            // The output may be an input, so no load can move ahead of a store. All of them come first here.
            At at[kUnroll];
            decltype(compute<Value, N>(at[0], epilogue, operands...)) runs[kUnroll];
#pragma unroll
            for (int i = 0; i < kUnroll; ++i) {
                at[i] = bounds.template clip<N>(At{first + i * kStride});
                runs[i] = compute<Value, N>(at[i], epilogue, operands...);
            }
#pragma unroll
            for (int i = 0; i < kUnroll; ++i) epilogue.output.store_padded(at[i], runs[i]);
        } else if constexpr (kUnroll > 1) {
#pragma unroll 1
            for (Word index = first; index + N <= count; index += kStride)
                compute_and_store<Value, N>(At{index}, bounds, epilogue, operands...);
        }
        if constexpr (N > 1)
            if (block == 0 && threadIdx.x < count % N)
                compute_and_store<Value, 1>(At{count - 1 - threadIdx.x}, bounds, epilogue, operands...);
    }
};

}  // namespace prims::flat
