// The tensor accessor: any layout and storage type behind one interface, addressed by logical index.
//
// prims.codegen spells these types from a MemoryDesc. The element type, rank and blocks are compile-time constants;
// strides arrive with the launch, so one kernel serves every size. A size-1 axis has stride 0, and so broadcasts.
#pragma once

#include "common/types.cuh"

namespace prims {

template <class T, int N>
struct Array {
    T items[N ? N : 1];
    PRIMS_INLINE T& operator[](int i) { return items[i]; }
    PRIMS_INLINE const T& operator[](int i) const { return items[i]; }
};

template <int kRank> using Index = Array<i64, kRank>;

template <int N, class T>
PRIMS_INLINE Array<T, N> repeated(T value) {
    Array<T, N> run;
#pragma unroll
    for (int i = 0; i < N; ++i) run[i] = value;
    return run;
}

// One aligned access to all of a T, or the fewest 16-byte ones.
template <class T>
struct alignas(sizeof(T) < 16 ? sizeof(T) : 16) Words {
    using Word = conditional<sizeof(T) % 4 == 0, u32, conditional<sizeof(T) == 2, u16, u8>>;
    static_assert((sizeof(T) & (sizeof(T) - 1)) == 0, "a vector's size is a power of two");
    Word words[sizeof(T) / sizeof(Word)];
};
template <class T> PRIMS_INLINE T load_vector(const void* from) {
    const Words<T> words = *static_cast<const Words<T>*>(from);
    return bit_cast<T>(words);
}
template <class T> PRIMS_INLINE void store_vector(void* to, const T& value) {
    *static_cast<Words<T>*>(to) = bit_cast<Words<T>>(value);
}

// The word that holds the kCount elements from `first` on.
template <class T, int kCount, class From, int N>
PRIMS_INLINE u32 pack_word(const Array<From, N>& x, int first) {
    if constexpr (is_same<From, f32> && kCount == 2 && (is_same<T, f16> || is_same<T, bf16>))
        return pack2<T>(x[first], x[first + 1]);
    u32 word = 0;
    if constexpr (is_same<From, f32> && is_same<T, f4_e2m1>) {
        // A code is the least of three lines in the magnitude, and adding 2^23 rounds each to even in its last bits.
        // What the exponent of 2^23 adds to the word is taken off once.
        constexpr f32 kAnchor = 0x1p23f;
        u32 excess = 0;
#pragma unroll
        for (int i = kCount - 1; i >= 0; --i) {
            const f32 eighth = ::fminf(::fmaxf(::fabsf(x[first + i]) * 0.125f, 0.0f), 1.0f);  // which makes NaN 0
            const f32 low = ::fminf(::fmaf(eighth, 16, kAnchor), ::fmaf(eighth, 8, kAnchor + 2));
            const f32 code = ::fminf(low, ::fminf(::fmaf(eighth, 4, kAnchor + 4), kAnchor + 7));
            word = (word << 1 | bit_cast<u32>(x[first + i]) >> 31) * 8 + bit_cast<u32>(code);
            excess = excess * 16 + bit_cast<u32>(kAnchor);
        }
        return word - excess;
    }
#if PRIMS_CUDA && PRIMS_SM >= 80
    constexpr bool kIsFp8 = PRIMS_SM >= 89 && (is_same<T, f8_e4m3> || is_same<T, f8_e5m2>);
    if constexpr (is_same<From, f32> && kCount >= 2 && (kIsFp8 || is_same<T, s8> || is_same<T, u8>)) {
#pragma unroll
        for (int i = kCount - 2; i >= 0; i -= 2) {  // each step shifts the word up, and puts two elements below
            const f32 low = x[first + i], high = x[first + i + 1];
            if constexpr (kIsFp8) {
                u16 pair;
                if constexpr (is_same<T, f8_e4m3>)
                    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
                else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
                word = word << 16 | pair;
            } else {
                const s32 a = convert<s32>(high), b = convert<s32>(low);
                if constexpr (is_same<T, s8>)
                    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(a), "r"(b));
                else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(a), "r"(b));
            }
        }
        return word;
    }
#endif
    using Bits = typename Words<T>::Word;
#pragma unroll
    for (int i = 0; i < kCount; ++i) word |= u32(bit_cast<Bits>(convert<T>(x[first + i]))) << i * kBits<T>;
    return word;
}

// An inner block: index i of axis kAxis is at position i / kDivisor % kSize of it, and positions are kStride apart.
// With kStride 0, kSize neighbours share an element, which is how grouped scales are addressed.
template <int kAxis_, i64 kDivisor, i64 kSize_, i64 kStride>
struct Block {
    static constexpr int kAxis = kAxis_;
    static constexpr i64 kSize = kSize_;
    template <class I> static PRIMS_INLINE i64 offset(const I& at) {
        return u64(at[kAxis]) / kDivisor % kSize * kStride;
    }
};

// A run is N neighbours along one axis, starting at a multiple of N. This says how a tensor stores them.
enum Storage {
    kStrided,  // in no special way; only the first `count` exist
    kVector,   // side by side and aligned, and all N exist
    kUniform,  // all N are the same element
};
template <int kAxis_ = 0, Storage kStorage_ = kUniform, u32 kVarying_ = ~0u>
struct Runs {
    static constexpr int kAxis = kAxis_;
    static constexpr Storage kStorage = kStorage_;
    static constexpr u32 kVarying = kVarying_;  // a bit for each axis, clear if its stride is known to be 0
};

template <class T, int kRank, class Run = Runs<>, class... Blocks>
struct Tensor {
    using Element = T;
    using At = Index<kRank>;

    T* data;     // the byte that holds the element at index 0
    i64 nibble;  // for a 4-bit type, the half of that byte
    At strides;  // of whole blocks

    PRIMS_INLINE i64 offset(const At& at) const {
        i64 sum = (Blocks::offset(at) + ... + 0);
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) {
            const u64 block = ((Blocks::kAxis == axis ? Blocks::kSize : 1) * ... * 1);
            const bool is_unit = Run::kStorage == kVector && sizeof...(Blocks) == 0 && axis == Run::kAxis;
            if (Run::kVarying >> axis & 1) sum += i64(u64(at[axis]) / block) * (is_unit ? 1 : strides[axis]);
        }
        return sum;
    }

    PRIMS_INLINE void prefetch(const At& at) const {
        prims::prefetch(data + (kBits<T> == 4 ? offset(at) >> 1 : offset(at)));
    }

    template <class To = T>
    PRIMS_INLINE To load(const At& at) const {
        if constexpr (kBits<T> == 4) {
            const i64 position = offset(at) + nibble;
            return convert<To>(T{u8(data[position >> 1].bits >> (position & 1) * 4 & 0xf)});
        } else {
            return convert<To>(data[offset(at)]);
        }
    }

    template <class From>
    PRIMS_INLINE void store(const At& at, From value) const {
        if constexpr (kBits<T> == 4) {
            const i64 position = offset(at) + nibble;
            store_nibble(&data[position >> 1].bits, position & 1, convert<T>(value).bits);
        } else {
            data[offset(at)] = convert<T>(value);
        }
    }

    // The run that starts at `at`, of which at least one element exists. The values past `count` are arbitrary.
    template <class To, int N>
    PRIMS_INLINE Array<To, N> load_run(const At& at, int count) const {
        Array<To, N> run;
        if constexpr (Run::kStorage == kVector) {
            const auto stored = load_vector<Array<T, N>>(data + offset(at));
#pragma unroll
            for (int i = 0; i < N; ++i) run[i] = convert<To>(stored[i]);
        } else {
            run[0] = load<To>(at);
#pragma unroll
            for (int i = 1; i < N; ++i)
                run[i] = Run::kStorage == kStrided && i < count ? load<To>(step(at, i)) : run[0];
        }
        return run;
    }

    template <class From, int N>
    PRIMS_INLINE void store_run(const At& at, const Array<From, N>& run, int count) const {
        if constexpr (Run::kStorage == kVector) {
            store_vector(data + offset(at), narrow(run));
        } else {
#pragma unroll
            for (int i = 0; i < N; ++i)
                if (i == 0 || i < count) store(step(at, i), run[i]);
        }
    }

private:
    static PRIMS_INLINE At step(At at, int distance) {
        at[Run::kAxis] += distance;
        return at;
    }

    template <class From, int N>
    static PRIMS_INLINE auto narrow(const Array<From, N>& run) {
        if constexpr (is_same<From, f32> && (is_same<T, f16> || is_same<T, bf16>) && N % 2 == 0) {
            Array<u32, N / 2> pairs;
#pragma unroll
            for (int i = 0; i < N / 2; ++i) pairs[i] = pack2<T>(run[2 * i], run[2 * i + 1]);
            return pairs;
        } else if constexpr (is_same<From, f32> && (is_same<T, s8> || is_same<T, u8>) && N % 4 == 0) {
            Array<u32, N / 4> words;
#pragma unroll
            for (int i = 0; i < N / 4; ++i) words[i] = pack_word<T, 4>(run, 4 * i);
            return words;
        } else {
            Array<T, N> elements;
#pragma unroll
            for (int i = 0; i < N; ++i) elements[i] = convert<T>(run[i]);
            return elements;
        }
    }
};

// A scale or zero point with one value, which the caller passed either in memory or as a number.
template <class T>
struct Single {
    Tensor<T, 0> tensor;  // null if it is a number
    f64 number;

    template <class At>
    PRIMS_INLINE void prefetch(const At&) const {
        if (tensor.data) tensor.prefetch({});
    }

    template <class To, class At>
    PRIMS_INLINE To load(const At&) const { return tensor.data ? tensor.template load<To>({}) : To(number); }

    template <class To, int N, class At>
    PRIMS_INLINE Array<To, N> load_run(const At& at, int) const { return repeated<N>(load<To>(at)); }
};

// A factor of a backward pass over complex numbers, which is the forward pass's adjoint.
template <class Stored>
struct Conjugated : Stored {
    template <class To>
    PRIMS_INLINE To load(const typename Stored::At& at) const { return conjugate(Stored::template load<To>(at)); }

    template <class To, int N>
    Array<To, N> load_run(const typename Stored::At&, int) const = delete;
};
template <class T> constexpr bool kIsConjugated = false;
template <class T> constexpr bool kIsConjugated<Conjugated<T>> = true;

// Stands for an optional parameter that a problem does not have.
struct Absent {};
template <class T> constexpr bool kIsGiven = !is_same<T, Absent>;

// An input with a scale, a zero point or both. It loads (value - zero point) * scale, computed in the type asked for.
template <class Values, class Scale, class ZeroPoint>
struct Quantized {
    using Element = typename Values::Element;
    using At = typename Values::At;

    Values values;
    Scale scale;
    ZeroPoint zero_point;

    PRIMS_INLINE void prefetch(const At& at) const { values.prefetch(at); }

    template <class To>
    PRIMS_INLINE To load(const At& at) const {
        To x = values.template load<To>(at);
        if constexpr (kIsGiven<ZeroPoint>) x -= zero_point.template load<To>(at);
        if constexpr (kIsGiven<Scale>) x *= scale.template load<To>(at);
        return x;
    }

    template <class To, int N>
    PRIMS_INLINE Array<To, N> load_run(const At& at, int count) const {
        Array<To, N> run = values.template load_run<To, N>(at, count);
        if constexpr (kIsGiven<ZeroPoint>) {
            const auto zeros = zero_point.template load_run<To, N>(at, count);
#pragma unroll
            for (int i = 0; i < N; ++i) run[i] -= zeros[i];
        }
        if constexpr (kIsGiven<Scale>) {
            const auto scales = scale.template load_run<To, N>(at, count);
#pragma unroll
            for (int i = 0; i < N; ++i) run[i] *= scales[i];
        }
        return run;
    }
};

}  // namespace prims
