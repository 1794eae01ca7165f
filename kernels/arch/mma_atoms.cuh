// MMA atoms: one warp multiplies an MMA tile of kSize x kSize by one step of K, with mma.sync, MFMA or WMMA.
//
//     Fragment            a lane's share of one operand for one step
//     Accumulators        a lane's share of the MMA tile: kSlots values, of which each kVector are neighbours in a row
//     kStepBytes          the length of a step
//     row, column         where a lane's slot lies in the MMA tile
//     kCopiesAsync        whether cp.async can take tiles from global to shared memory
//     kReadsTransposed    whether `read` takes an MN-major tile as well as a K-major one
//     read                a fragment from shared memory. `locate(row, byte)` gives addresses from the MMA tile's corner
//     kGathers            whether there is `gather`
//     gather              a fragment element by element, where ldmatrix cannot transpose it or has no such type.
//                         `locate(mn, k, further_mn, further_k)` gives addresses, and its last two are constants
//     recode              a word on its way through registers, in the encoding that the instruction expects
//     multiply
//     finish              the true value of a slot
//
// The order of k inside a step does not matter so long as both operands agree, so a fragment is always whole 16-byte
// pieces of a row, and serves as many instructions as it takes.
#pragma once

#include "arch/mma_instructions.cuh"

namespace prims::mma {

// The defaults, which are also all that a plain copy of a tile needs.
struct NoAtom {
    static constexpr bool kCopiesAsync = false, kReadsTransposed = false, kGathers = false;
    template <class T> static PRIMS_INLINE u32 recode(u32 word) { return word; }
    template <class Acc> static PRIMS_INLINE Acc finish(Acc acc) { return acc; }
};

template <int N, int kTotal>
PRIMS_INLINE Bits<N> part(const Bits<kTotal>& whole, int index) {
    Bits<N> words;
#pragma unroll
    for (int i = 0; i < N; ++i) words[i] = whole[index * N + i];
    return words;
}

#if PRIMS_SM

// Two m16n8 instructions side by side.
template <class A, class B>
struct MmaSync : NoAtom {
    static constexpr int kSize = 16, kSlots = 8, kVector = 2, kStepBytes = 32;
    static constexpr bool kCopiesAsync = kHasAsyncCopies, kReadsTransposed = sizeof(A) == 2, kGathers = sizeof(A) >= 4;
    using Acc = SumOf<A>;
    using Fragment = Bits<4>;
    using Accumulators = Registers<Acc, kSlots>;

    static PRIMS_INLINE u32 row(u32 lane, int slot) { return lane / 4 + slot / 2 % 2 * 8; }
    static PRIMS_INLINE u32 column(u32 lane, int slot) { return lane % 4 * 2 + slot % 2 + slot / 4 * 8; }

    // The four 8 x 8 matrices go down the rows first for A, and along K first for B.
    template <bool kIsB, bool kTransposed, class Locate>
    static PRIMS_INLINE Fragment read(u32 lane, Locate locate) {
        const u32 fast = lane / 8 % 2, slow = lane / 16;
        const u32 outer = kIsB ? slow : fast, k = kIsB ? fast : slow;
        return rounded(ldmatrix<kTransposed>(kTransposed ? locate(8 * k + lane % 8, 16 * outer)
                                                         : locate(8 * outer + lane % 8, 16 * k)));
    }

    // The same order, in matrices of 8 x 4. A step of f64 is only four long.
    template <bool kIsB, class Locate>
    static PRIMS_INLINE Fragment gather(u32 lane, Locate locate) {
        constexpr int kCount = sizeof(Fragment) / sizeof(A), kHalves = kCount / 2;
        Array<A, kCount> elements;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            const int outer = kIsB ? i / kHalves : i % 2, half = kIsB ? i % kHalves : i / 2;
            elements[i] = *reinterpret_cast<const A*>(locate(lane / 4, lane % 4, 8 * outer, 4 * half));
        }
        return rounded(bit_cast<Fragment>(elements));
    }

    static PRIMS_INLINE Fragment rounded(Fragment fragment) {
        if constexpr (is_same<A, f32>) {
#pragma unroll
            for (int i = 0; i < 4; ++i) fragment[i] = round_to_tf32(fragment[i]);
        }
        return fragment;
    }

    static PRIMS_INLINE void multiply(Accumulators& acc, const Fragment& a, const Fragment& b) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Array<Acc, 4> d;
#pragma unroll
            for (int i = 0; i < 4; ++i) d[i] = acc[4 * half + i];
            mma_sync<A, B>(d, a, part<2>(b, half));
#pragma unroll
            for (int i = 0; i < 4; ++i) acc[4 * half + i] = d[i];
        }
    }
};

#else

// On AMD, lane x + kSize * g holds part g of row or column x. The instructions give a lane one column of their result,
// so A and B are swapped, and the lane gets neighbours in a row of ours.
template <class A, int kSize_, int kParts, int kPieces>
struct AmdAtom : NoAtom {
    static constexpr int kSize = kSize_, kSlots = kSize * kSize / kLanes, kStepBytes = 16 * kPieces * kParts;
    using Acc = SumOf<A>;
    using Fragment = Bits<4 * kPieces>;
    using Accumulators = Registers<Acc, kSlots>;

    static PRIMS_INLINE u32 row(u32 lane, int) { return lane % kSize; }

    template <bool kIsB, bool kTransposed, class Locate>
    static PRIMS_INLINE Fragment read(u32 lane, Locate locate) {
        const u32 first = lane / kSize % kParts * kPieces;
        Array<Bits<4>, kPieces> pieces;
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
            pieces[i] = *reinterpret_cast<const Bits<4>*>(locate(lane % kSize, 16 * (first + i)));
        }
        return bit_cast<Fragment>(pieces);
    }
};

template <class A, class B, int kSize>
struct Mfma : AmdAtom<A, kSize, 64 / kSize, 1> {
    static constexpr int kVector = is_same<A, f64> ? 1 : 4;

    static PRIMS_INLINE u32 column(u32 lane, int slot) {
        return is_same<A, f64> ? 4 * slot + lane / kSize : slot / 4 * 8 + lane / kSize * 4 + slot % 4;
    }

    // gfx942 reads a byte of OCP E4M3 as half its value, which `finish` makes up for. The exceptions are -0, which
    // would be NaN, and the two NaNs, which would be numbers.
    template <class T> static constexpr bool kHalved = PRIMS_GFX == 0x942 && is_same<T, f8_e4m3>;

    template <class T>
    static PRIMS_INLINE u32 recode(u32 word) {
        if constexpr (!kHalved<T>) return word;
        const u32 magnitudes = word & 0x7f7f7f7f;
        const u32 signs = word & (magnitudes + 0x7f7f7f7f) & 0x80808080;
        const u32 nans = (magnitudes + 0x01010101) >> 7 & 0x01010101;
        return (magnitudes + nans) | signs;
    }

    // MFMA has no u8. A byte x is -((127 - x) + -127), which is two terms that s8 holds; `finish` restores the sign.
    template <class T> static constexpr int kTerms = is_same<T, u8> ? 2 : 1;
    template <class T> using Stored = conditional<is_same<T, u8>, s8, T>;

    template <class T>
    static PRIMS_INLINE Bits<4> term(Bits<4> fragment, int index) {
        if constexpr (is_same<T, u8>) {
#pragma unroll
            for (int i = 0; i < 4; ++i) fragment[i] = index ? 0x81818181 : fragment[i] ^ 0x7f7f7f7f;
        }
        return fragment;
    }

    static PRIMS_INLINE SumOf<A> finish(SumOf<A> acc) {
        return kTerms<A> != kTerms<B> ? -acc : acc * (1 << (kHalved<A> + kHalved<B>));
    }

    static PRIMS_INLINE void multiply(typename Mfma::Accumulators& acc, const Bits<4>& a, const Bits<4>& b) {
        constexpr int kWords = kMfmaWords<A>;
#pragma unroll
        for (int pair = 0; pair < kTerms<A> * kTerms<B>; ++pair) {
            const Bits<4> x = term<A>(a, pair % kTerms<A>), y = term<B>(b, pair / kTerms<A>);
#pragma unroll
            for (int i = 0; i < 4 / kWords; ++i)
                mfma<kSize, Stored<B>, Stored<A>>(acc, part<kWords>(y, i), part<kWords>(x, i));
        }
    }
};

// On RDNA3 both halves of the warp hold the whole step.
template <class A, class B>
struct Wmma : AmdAtom<A, 16, kIsRdna3 ? 1 : 2, kIsRdna3 ? sizeof(A) : 1> {
    static constexpr int kVector = kIsRdna3 ? 1 : 4;

    static PRIMS_INLINE u32 column(u32 lane, int slot) {
        return kIsRdna3 ? 2 * slot + lane / 16 : lane / 16 * 8 + slot;
    }

    template <int N>
    static PRIMS_INLINE void multiply(typename Wmma::Accumulators& acc, const Bits<N>& a, const Bits<N>& b) {
        constexpr int kWords = kWmmaWords<A>;
#pragma unroll
        for (int i = 0; i < N / kWords; ++i) wmma<B, A>(acc, part<kWords>(b, i), part<kWords>(a, i));
    }
};

#endif

}  // namespace prims::mma
