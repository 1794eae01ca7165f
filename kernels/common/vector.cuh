// Vectorized loads and stores of any storage type, with packed conversions and cache hints.
//
//     const auto stored = vector::load<8>(halves + i);        // four registers; nothing waits for it yet
//     Array<f32, 8> x = vector::unpack<f32>(stored);
//     vector::store(bytes + i, vector::pack<s8>(x));          // or vector::finish(epilogue, at, x)
//
// An address is aligned to the vector's size, or to 16 bytes if the vector is longer. It may be in shared memory,
// except under Cache::kStream. For a 4-bit type it is that of the first byte. Conversions give what `convert` gives.
#pragma once

#include "common/epilogue.cuh"

namespace prims {

// The elements in the widest access.
template <class T> constexpr int kVectorLength = 128 / kBits<T>;

enum class Cache {
    kKeep,
    kStream,  // global memory that is touched once: the first to be evicted
};

// N elements as memory holds them. N is a power of two, and they fill a byte at least.
template <class T, int N>
struct Vector {
    static constexpr int kBytes = N * kBits<T> / 8;
    static_assert(kBytes > 0 && (N & (N - 1)) == 0, "a vector is a power of two of whole bytes");
    using Word = conditional<kBytes >= 4, u32, conditional<kBytes == 2, u16, u8>>;
    static constexpr int kWords = kBytes / sizeof(Word), kPerWord = N / kWords;

    Word words[kWords];

    // `i` must be a constant once loops are unrolled, or the vector leaves the registers.
    PRIMS_INLINE T operator[](int i) const {
        if constexpr (kBits<T> == 128) return bit_cast<Array<T, N>>(*this)[i];
        else if constexpr (kBits<T> == 64) return bit_cast<T>(u64(words[2 * i + 1]) << 32 | words[2 * i]);
        else if constexpr (kBits<T> == 32) return bit_cast<T>(words[i]);
        else if constexpr (kBits<T> == 16) return bit_cast<T>(u16(words[i / 2] >> i % 2 * 16));
        else return bit_cast<T>(u8(words[i / kPerWord] >> i % kPerWord * kBits<T> & ((1 << kBits<T>) - 1)));
    }
};

namespace vector {

namespace detail {

template <int kBytes>
using Access = conditional<kBytes >= 16, uint4, conditional<kBytes == 8, uint2, typename Vector<u8, kBytes>::Word>>;

#if PRIMS_ROCM
// The builtins take the compiler's own vectors, and not HIP's structs.
template <class A> struct Native { using type = A; };
template <> struct Native<uint2> { using type = u32 __attribute__((ext_vector_type(2))); };
template <> struct Native<uint4> { using type = u32 __attribute__((ext_vector_type(4))); };
#endif

template <Cache kCache, class A>
PRIMS_INLINE A read(const A* from) {
    if constexpr (kCache == Cache::kKeep || PRIMS_EMULATOR) return load_vector<A>(from);
#if PRIMS_ROCM
    else return bit_cast<A>(__builtin_nontemporal_load(reinterpret_cast<const typename Native<A>::type*>(from)));
#else
    else return __ldcs(from);
#endif
}

template <Cache kCache, class A>
PRIMS_INLINE void write(A* to, A value) {
    if constexpr (kCache == Cache::kKeep || PRIMS_EMULATOR) store_vector(to, value);
#if PRIMS_ROCM
    else __builtin_nontemporal_store(bit_cast<typename Native<A>::type>(value),
                                     reinterpret_cast<typename Native<A>::type*>(to));
#else
    else __stcs(to, value);
#endif
}

}  // namespace detail

template <int N, Cache kCache = Cache::kKeep, class T>
PRIMS_INLINE Vector<T, N> load(const T* from) {
    using Access = detail::Access<Vector<T, N>::kBytes>;
    constexpr int kAccesses = Vector<T, N>::kBytes / sizeof(Access);
    Array<Access, kAccesses> parts;
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) parts[i] = detail::read<kCache>(reinterpret_cast<const Access*>(from) + i);
    return bit_cast<Vector<T, N>>(parts);
}

template <Cache kCache = Cache::kKeep, class T, int N>
PRIMS_INLINE void store(T* to, const Vector<T, N>& stored) {
    using Access = detail::Access<Vector<T, N>::kBytes>;
    constexpr int kAccesses = Vector<T, N>::kBytes / sizeof(Access);
    const auto parts = bit_cast<Array<Access, kAccesses>>(stored);
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) detail::write<kCache>(reinterpret_cast<Access*>(to) + i, parts[i]);
}

template <class To, class T, int N>
PRIMS_INLINE Array<To, N> unpack(const Vector<T, N>& stored) {
    Array<To, N> x;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        if constexpr (is_same<T, bf16> && is_same<To, f32>) {  // one instruction for either half of a word
            const u32 word = stored.words[i / 2];
            x[i] = bit_cast<f32>(i % 2 ? word & 0xffff0000 : word << 16);
        } else {
            x[i] = convert<To>(stored[i]);
        }
    }
    return x;
}

template <class T, class From, int N>
PRIMS_INLINE Vector<T, N> pack(const Array<From, N>& x) {
    Vector<T, N> stored;
    if constexpr (kBits<T> == 128) {
        Array<T, N> elements;
#pragma unroll
        for (int i = 0; i < N; ++i) elements[i] = convert<T>(x[i]);
        stored = bit_cast<Vector<T, N>>(elements);
    } else if constexpr (kBits<T> == 64) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const u64 bits = bit_cast<u64>(convert<T>(x[i]));
            stored.words[2 * i] = u32(bits), stored.words[2 * i + 1] = u32(bits >> 32);
        }
    } else {
        constexpr int kPerWord = Vector<T, N>::kPerWord;
#pragma unroll
        for (int i = 0; i < N / kPerWord; ++i) stored.words[i] = pack_word<T, kPerWord>(x, i * kPerWord);
    }
    return stored;
}

// The run of an accessor that starts at `at`, not yet converted. The tensor must hold its runs as vectors, which
// `prims.codegen.accessor.holds_vectors` tells.
template <int N, Cache kCache = Cache::kKeep, class T, int kRank, class Run, class... Blocks>
PRIMS_INLINE Vector<T, N> load(const Tensor<T, kRank, Run, Blocks...>& tensor, const Index<kRank>& at) {
    static_assert(N == 1 || Run::kStorage == kVector, "the accessor must be generated with runs that are vectors");
    return load<N, kCache>(tensor.data + tensor.offset(at));
}

// Converts and stores a whole run of an accessor: as a vector if the tensor holds it so, else element by element.
template <Cache kCache = Cache::kKeep, class T, int kRank, class Run, class... Blocks, class From, int N>
PRIMS_INLINE void store(const Tensor<T, kRank, Run, Blocks...>& tensor, const Index<kRank>& at,
                        const Array<From, N>& x) {
    if constexpr (Run::kStorage == kVector) store<kCache>(tensor.data + tensor.offset(at), pack<T>(x));
    else tensor.store_run(at, x, N);
}

// Applies an epilogue that was generated with `Runs(axis, N)` to the whole run that starts at `at`, and stores it.
template <Cache kCache = Cache::kKeep, class Epilogue, class From, int N, int kRank>
PRIMS_INLINE void finish(const Epilogue& epilogue, const Index<kRank>& at, const Array<From, N>& x) {
    store<kCache>(epilogue.output, at, epilogue.apply(x, at, N));
}

}  // namespace vector

}  // namespace prims
