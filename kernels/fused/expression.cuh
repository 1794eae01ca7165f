// What the generated code of a fused expression calls. impls/fused/expression.py writes it.
//
// An Expression holds its tensors and constants, and its operator() is straight-line code on a *loop*, which decides
// what a thread holds of each value: an array that takes an element's number. kVaries says that a value differs within
// a row; one that does not is computed once for the row.
//
//     load<kVaries>(tensor)           map<kVaries>(function of an element's number)       store<kVaries>(tensor, value)
//     reduce(combine, body)           the totals of the `terms(...)` that `body(loop)` returns for each part of the row
//     for_each(body)                  calls `body(loop)` for each part of the row
//     request(tensor)                 a function that gives the values, which are loaded now if there is room for them
//
// Its prefetch(loop) calls the loop's prefetch<kVaries>(tensor) on every input.
#pragma once

#include "common/binary.cuh"
#include "common/eltwise/coarse.cuh"
#include "common/reduce.cuh"
#include "reduce/normalization.cuh"
#include "reduce/softmax.cuh"

namespace prims::fused {

// What a kernel does under PDL before it lets the next one start.
//
// It waits first. Otherwise a chain of short kernels becomes resident all at once, and each gets whichever few SMs have
// room. A grid of a block or two for each SM is bound by latency, so it asks L2 for its inputs meanwhile. On an H100
// that saves up to a fifth, but costs as much in grids of a thousand blocks.
template <class Prefetch>
PRIMS_INLINE void wait_for_inputs(Prefetch prefetch) {
    constexpr u32 kMaxSmallGrid = 256;
    if (gridDim.x <= kMaxSmallGrid) prefetch();
    wait_for_previous_kernel();
}

// Stands for an output, where a loop adds up the columns of a value instead.
template <int kNumber> struct ColumnSum {};

// The type with arithmetic that holds every value of T.
template <class T>
using Held = conditional<is_same<T, s64>, s64, conditional<is_same<T, f64> || is_same<T, s32>, f64, f32>>;

template <class T, class X> PRIMS_INLINE Held<T> held(X x) { return convert<Held<T>>(x); }

template <class T, class X>
PRIMS_INLINE Held<T> rounded(X x) {
    if constexpr (is_same<T, bf16> && is_same<X, f32>) return bit_cast<f32>(pack2<bf16>(0, x));  // one instruction
    else return convert<Held<T>>(convert<T>(x));
}

// Keeps a product from being contracted into its consumers' FMAs, where each would see another value: x - max(x)
// could then exceed 0.
template <class T>
PRIMS_INLINE T uncontracted(T x) {
#if PRIMS_CUDA
    if constexpr (is_same<T, f32>) asm("add.rn.f32 %0, %0, 0f80000000;" : "+f"(x));
    else asm("add.rn.f64 %0, %0, 0d8000000000000000;" : "+d"(x));
#elif PRIMS_ROCM
    asm("" : "+v"(x));
#else
    asm("" : "+m"(x));
#endif
    return x;
}

// For a quotient that is rounded to 16 bits next. It is within two units of f32's last place over the whole range, has
// no slow path, and shares the reciprocal among the elements of a row.
PRIMS_INLINE f32 coarse_div(f32 a, f32 b) {
#if PRIMS_CUDA
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a / b;
#endif
}

// The softmax kernels' own exponential. Its error is that of rounding the argument.
template <class T> PRIMS_INLINE T fast_exp(T x, T = 0, T = 0) { return softmax::fast_exp(x); }

template <class T> PRIMS_INLINE T select(T a, T b, T condition) { return condition != 0 ? a : b; }

using normalization::shrunk_square;

template <class T>
PRIMS_INLINE T variance(T plain, T shrunk) {
    return plain < math::infinity<T>() ? plain : shrunk / normalization::kShrink<T> / normalization::kShrink<T>;
}

template <class T>
PRIMS_INLINE T rstd(T variance, T shrunk_variance, T eps) {
    const bool fits = variance < math::infinity<T>();
    const T scale = fits ? 1 : normalization::kShrink<T>;
    return normalization::rstd_of(fits ? variance : shrunk_variance, eps * scale * scale) * scale;
}

}  // namespace prims::fused
