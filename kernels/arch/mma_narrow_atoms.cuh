// Narrow MMA atoms: the narrowest instruction that a target has for 16-bit operands, kNarrowRows x kColumns by a step.
//
// Both operands lie in shared memory as pieces of eight values, wherever the caller likes.
//
//     FragmentA, FragmentB, Accumulators   a lane's share of each
//     row, column        where a lane's slot of Accumulators lies. Each kVector slots are neighbours in a row
//     read_a, read_b     a fragment, or N side by side, from K-major pieces. `locate(row, piece)` finds them
//     read_a_transposed, read_b_transposed
//                        a fragment from MN-major pieces. `locate(k, piece)` finds them
//     k_of               the k of the low half of each word of a FragmentB; the high half has the next
//
// A step has kPieces pieces along K. Where kHasHalfSteps, `is_half` asks for the first alone.
#pragma once

#include "arch/mma_atoms.cuh"

namespace prims::mma {

constexpr int kPiece = 8, kPieceBytes = 16, kNarrowRows = 16;

#if PRIMS_SM

// The first two of `ldmatrix`'s four matrices.
template <bool kTransposed>
PRIMS_INLINE Bits<2> ldmatrix_pair(const u8* row) {
#if PRIMS_CUDA
    Bits<2> m;
#define PRIMS_LDMATRIX(modifier)                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0, %1}, [%2];" \
                 : "=r"(m[0]), "=r"(m[1]) : "r"(u32(__cvta_generic_to_shared(row))))
    if constexpr (kTransposed) PRIMS_LDMATRIX(".trans");
    else PRIMS_LDMATRIX("");
#undef PRIMS_LDMATRIX
    return m;
#else
    return part<2>(ldmatrix<kTransposed>(row), 0);
#endif
}

// One m16n8 instruction: the left half of the atom.
template <class Atom, class T>
struct NarrowAtom {
    static constexpr int kColumns = 8, kPieces = 2, kSlots = 4, kVector = 2;
    static constexpr bool kHasHalfSteps = true;
    using FragmentA = Bits<4>;
    using FragmentB = Bits<2>;
    using Accumulators = Array<f32, kSlots>;

    static PRIMS_INLINE u32 row(u32 lane, int slot) { return Atom::row(lane, slot); }
    static PRIMS_INLINE u32 column(u32 lane, int slot) { return Atom::column(lane, slot); }

    template <class Locate>
    static PRIMS_INLINE FragmentA read_a(u32 lane, Locate locate, bool is_half) {
        if (!is_half) return ldmatrix<false>(locate(lane % 16, lane / 16));
        const Bits<2> half = ldmatrix_pair<false>(locate(lane % 16, 0));
        return {{half[0], half[1]}};
    }

    template <int N, class Locate>
    static PRIMS_INLINE Array<FragmentB, N> read_b(u32 lane, Locate locate, bool is_half) {
        Array<FragmentB, N> read;
#pragma unroll
        for (int i = 0; i + 1 < N; i += 2) {
            if (is_half) {
                const Bits<2> both = ldmatrix_pair<false>(locate(8 * i + lane % 16, 0));
                read[i] = {{both[0]}};
                read[i + 1] = {{both[1]}};
            } else {
                const Bits<4> both = ldmatrix<false>(locate(8 * i + lane / 16 * 8 + lane % 8, lane / 8 % 2));
                read[i] = part<2>(both, 0);
                read[i + 1] = part<2>(both, 1);
            }
        }
        if (N % 2 && is_half) read[N - 1] = {{load_vector<u32>(locate(8 * (N - 1) + lane / 4, 0) + lane % 4 * 4)}};
        else if (N % 2) read[N - 1] = ldmatrix_pair<false>(locate(8 * (N - 1) + lane % 8, lane / 8 % 2));
        return read;
    }

    template <class Locate>
    static PRIMS_INLINE FragmentA read_a_transposed(u32 lane, Locate locate) {
        return ldmatrix<true>(locate(lane / 16 * 8 + lane % 8, lane / 8 % 2));
    }

    template <class Locate>
    static PRIMS_INLINE FragmentB read_b_transposed(u32 lane, Locate locate) {
        return ldmatrix_pair<true>(locate(lane % 16, 0));
    }

    static PRIMS_INLINE u32 k_of(u32 lane, int word) { return word * 8 + lane % 4 * 2; }

    static PRIMS_INLINE void multiply(Accumulators& acc, const FragmentA& a, const FragmentB& b, bool is_half = false) {
        if (is_half) mma_sync_half<T, T>(acc, part<2>(a, 0), b[0]);
        else mma_sync<T, T>(acc, a, b);
    }
};

#else

// AMD has nothing narrower than the 16 x 16 atom, and no read that transposes.
template <class Atom, class T>
struct NarrowAtom : Atom {
    static constexpr int kColumns = Atom::kSize, kPieces = Atom::kStepBytes / kPieceBytes;
    static constexpr bool kHasHalfSteps = false;
    using FragmentA = typename Atom::Fragment;
    using FragmentB = FragmentA;
    static_assert(Atom::kSize == kNarrowRows);

    template <class Locate>
    static PRIMS_INLINE FragmentA read_a(u32 lane, Locate locate, bool) {
        return Atom::template read<false, false>(lane, [&](u32 row, u32 byte) {
            return locate(row, byte / kPieceBytes);
        });
    }

    template <int N, class Locate>
    static PRIMS_INLINE Array<FragmentB, N> read_b(u32 lane, Locate locate, bool) {
        Array<FragmentB, N> read;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            read[i] = read_a(lane, [&](u32 row, u32 piece) { return locate(i * kColumns + row, piece); }, false);
        }
        return read;
    }

    template <class Locate>
    static PRIMS_INLINE FragmentA read_a_transposed(u32 lane, Locate locate) {
        auto value = [&](u32 k) -> u32 {
            return reinterpret_cast<const u16*>(locate(k, lane % kNarrowRows / kPiece))[lane % kPiece];
        };
        FragmentA words;
#pragma unroll
        for (int i = 0; i < kWords; ++i) words[i] = value(k_of(lane, i)) | value(k_of(lane, i) + 1) << 16;
        return words;
    }

    template <class Locate>
    static PRIMS_INLINE FragmentB read_b_transposed(u32 lane, Locate locate) { return read_a_transposed(lane, locate); }

    static PRIMS_INLINE u32 k_of(u32 lane, int word) {
        return (lane / kNarrowRows * kWords + word) * 2 % (kPieces * kPiece);
    }

    static PRIMS_INLINE void multiply(typename Atom::Accumulators& acc, const FragmentA& a, const FragmentB& b,
                                      bool = false) {
        Atom::multiply(acc, a, b);
#if PRIMS_ROCM
        asm volatile("" : "+v"(acc) : : "memory");  // or the compiler reads a whole job's operands first, and spills
#endif
    }

private:
    static constexpr int kWords = sizeof(FragmentA) / 4;
};

#endif

}  // namespace prims::mma
