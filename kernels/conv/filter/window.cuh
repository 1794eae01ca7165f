// What the filter kernels share: a window's geometry, the arithmetic of a tap, and one output summed alone.
//
// Every kernel adds an output's products in the row-major order of the window, so all give the same bits.
//
// Generated: Src, Weights, Epilogue, Outputs; the accumulator's type Acc, and Tap, which is that or its real part; and
//   kBorder     a `border::Mode`
//   kFiltered   a bit for each axis that has several taps. Along any other, the weights follow the output's index
//   kFlips      the weights hold the taps in the opposite order
//   kIsSparse   a weight of at most 2^-52 is left out, and so is whatever it would multiply
//   kWraps      the sum is cast to dst's integer type as C does it
#pragma once

#include "common/border.cuh"
#include "common/math.cuh"

using At = Outputs::At;
constexpr int kRank = Outputs::kRank;
constexpr bool kIsModular = is_same<Acc, u32> || is_same<Acc, u64>;

template <class To, class From>
PRIMS_INLINE To widened(From x) {
    if constexpr (kIsModular) return To(convert<i64>(x));
    else return convert<To>(x);
}

struct Window {
    At sizes, taps, before;  // tap k of output o reads src at o + k - before
    f64 constant[2];

    template <class T = Acc>
    PRIMS_INLINE T fill() const {
        if constexpr (kIsComplex<T>) return convert<T>(c128(constant[0], constant[1]));
        else return widened<T>(constant[0]);
    }
};

template <class T>
PRIMS_INLINE T significant(T weight) {
    if constexpr (kIsComplex<T>) return {significant(weight.re), significant(weight.im)};
    else if constexpr (is_same<T, f32> || is_same<T, f64>) return math::abs(weight) > T(0x1p-52) ? weight : 0;
    else return weight;
}

PRIMS_INLINE Tap weight_of(const Weights& weights, const Window& window, At at, const At& tap) {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis)
        if (kFiltered >> axis & 1) at[axis] = kFlips ? window.taps[axis] - 1 - tap[axis] : tap[axis];
    const Tap weight = widened<Tap>(weights.load<conditional<kIsModular, i64, Tap>>(at));
    return kIsSparse ? significant(weight) : weight;
}

// Truncation shows a sum's last bit wherever the exact value is whole, as on any flat part of an image. So a sum that
// will be truncated rounds each product, as SciPy's does.
template <class T>
PRIMS_INLINE void add_product(T& acc, T x, Tap weight) {
    if constexpr (kWraps && !kIsModular) {
#if PRIMS_CUDA
        acc += __dmul_rn(x, weight);
#else
#pragma clang fp contract(off)
        acc += x * weight;
#endif
    } else {
        mac(acc, x, weight);
    }
}

template <class T>
PRIMS_INLINE auto result_of(T sum) {
    if constexpr (kWraps) {
        using Element = decltype(Epilogue::output)::Element;
        constexpr int kSpare = 64 - kBits<Element>;
        u64 whole;
        if constexpr (kIsModular) whole = sum;
        else whole = convert<i64>(math::copysign(math::floor(math::abs(sum)), sum));
        if constexpr (is_same<Element, boolean>) return whole != 0;
        else if constexpr (prims::detail::kIsSigned<Element>) return i64(whole << kSpare) >> kSpare;
        else return i64(whole << kSpare >> kSpare);
    } else {
        return sum;
    }
}

// For any index, also one beyond dst.
PRIMS_INLINE Acc window_sum(const Src& src, const Weights& weights, const Window& window, const At& at) {
    Acc acc = 0;
    At tap = {};
    for (bool has_next = true; has_next && (!kIsSparse || acc == acc);) {
        At from;
        bool is_constant = false;
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) {
            from[axis] = at[axis] + tap[axis] - window.before[axis];
            if (u64(from[axis]) < u64(window.sizes[axis])) continue;
            if (kBorder == border::kConstant) is_constant = true;
            else from[axis] = border::source<kBorder>(from[axis], window.sizes[axis]);
        }
        if (const Tap weight = weight_of(weights, window, at, tap); !kIsSparse || weight != 0)
            add_product(acc, is_constant ? window.fill() : widened<Acc>(src.load<Src::Element>(from)), weight);

        has_next = false;
#pragma unroll
        for (int axis = kRank - 1; axis >= 0; --axis) {
            if (has_next || !(kFiltered >> axis & 1)) continue;
            has_next = ++tap[axis] < window.taps[axis];
            if (!has_next) tap[axis] = 0;
        }
    }
    return acc;
}
