// Dropout from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
//
// The element with row-major logical index i draws word i % 4 of the counter (i / 4 as two words, offset, 0) under the
// key (seed, 0). `prims.kinds.dropout` does the same in NumPy, so every engine and layout has one mask.
#pragma once

#include "common/tensor.cuh"

namespace prims {

PRIMS_INLINE Array<u32, 4> philox(Array<u32, 4> counter, u32 key0, u32 key1) {
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        const u64 a = u64(0xd2511f53) * counter[0], b = u64(0xcd9e8d57) * counter[2];
        counter = {u32(b >> 32) ^ counter[1] ^ key0, u32(b), u32(a >> 32) ^ counter[3] ^ key1, u32(a)};
        key0 += 0x9e3779b9, key1 += 0xbb67ae85;
    }
    return counter;
}

// Whether a run's logical indices use all the words of each counter, in order.
template <class Int, int N>
PRIMS_INLINE bool are_quads(const Array<Int, N>& index) {
    bool are_whole = N % 4 == 0 && index[0] % 4 == 0;
#pragma unroll
    for (int i = 1; i < N; ++i) are_whole &= index[i] == index[0] + i;
    return are_whole;
}

// Which elements one execution keeps.
struct DropoutMask {
    u32 seed, offset;
    u32 threshold;    // the lowest word that keeps an element
    f32 probability;  // of dropping one, within [0, 1]

    // Bit j says whether element 4 * quad + j is kept.
    PRIMS_INLINE u32 keeps_four(u64 quad) const {
        const auto words = philox({u32(quad), u32(quad >> 32), offset, 0}, seed, 0);
        u32 bits = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) bits |= u32(words[j] >= threshold) << j;
        return probability < 1 ? bits : 0;
    }

    PRIMS_INLINE bool keeps(u64 index) const { return keeps_four(index / 4) >> index % 4 & 1; }

    // What a kept value is multiplied by.
    template <class Real>
    PRIMS_INLINE Real gain() const { return probability < 1 ? 1 / (1 - Real(probability)) : 0; }
};

// The three arguments of dropout, as `prims.codegen.dropout.arguments` passes them.
struct DropoutArguments {
    Single<f32> probability;
    Single<s32> seed, offset;

    PRIMS_INLINE DropoutMask load() const {
        const f32 given = probability.load<f32>(0), p = given > 0 ? minimum(given, 1.0f) : 0;
        const u32 threshold = p > 0 ? u32(f64(p) * 4294967295.0) + 1 : 0;
        return {u32(seed.load<s32>(0)), u32(offset.load<s32>(0)), threshold, p};
    }
};

// Dropout as an operand of the epilogue, whose value is the gain where an element is kept, and else 0.
// `indices.run<N>(at)` gives the logical indices of a run. Mask is the accessor that records the choices, or Absent.
template <class Indices, class Mask>
struct Dropout {
    DropoutArguments arguments;
    Indices indices;
    Mask mask;

    template <class At> PRIMS_INLINE void prefetch(const At&) const {}

    template <class Real, int N, class At>
    PRIMS_INLINE Array<Real, N> load_run(const At& at, int count) const {
        const DropoutMask choices = arguments.load();
        const auto index = indices.template run<N>(at);
        static_assert(N <= 32, "a word holds a run's choices");
        u32 bits = 0;
        if (are_quads(index)) {
#pragma unroll
            for (int i = 0; i < N; i += 4) bits |= choices.keeps_four((index[0] + i) / 4) << i;
        } else {
#pragma unroll
            for (int i = 0; i < N; ++i) bits |= u32(choices.keeps(index[i])) << i;
        }

        Array<u8, N> kept;
        Array<Real, N> gains;
        const Real gain = choices.gain<Real>();
#pragma unroll
        for (int i = 0; i < N; ++i) kept[i] = bits >> i & 1, gains[i] = kept[i] ? gain : 0;
        if constexpr (kIsGiven<Mask>) mask.store_run(at, kept, count);
        return gains;
    }
};

// The logical indices of a run along kAxis.
template <int kRank, int kAxis>
struct RowMajor {
    Index<kRank> strides;

    template <int N>
    PRIMS_INLINE Array<i64, N> run(const Index<kRank>& at) const {
        Array<i64, N> index = {};
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) index[0] += at[axis] * strides[axis];
#pragma unroll
        for (int i = 1; i < N; ++i) index[i] = index[0] + i * strides[kAxis];
        return index;
    }
};

}  // namespace prims
