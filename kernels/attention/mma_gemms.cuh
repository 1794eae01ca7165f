// FlashAttention's two warp-level GEMMs, on mma.sync, MFMA, WMMA or the CUDA cores.
//
// A block has kWarps warps with kStrips strips of 16 rows each.
//
// Generated: Atom (NoAtom to multiply on the CUDA cores); kStrips; kBlockN, the other side's rows in a step;
// kTileK, the columns in a k-tile of a streamed head, or 0 if tiles hold whole heads.
#pragma once

#include "attention/mma_loaders.cuh"

namespace prims::attention {

constexpr int kBlockM = 16 * kStrips * kWarps;
constexpr bool kStreams = kTileK > 0;

// AMD's accumulators: a lane has part of one row.
template <class Atom>
struct AmdLayout {
    static constexpr int kRows = 1, kVector = Atom::kVector, kLanesPerRow = kLanes / 16, kLaneStride = 16;
    static PRIMS_INLINE constexpr int row(int) { return 0; }
    static PRIMS_INLINE int column(int i) { return i / Atom::kSlots * 16 + Atom::column(0, i % Atom::kSlots); }
    static PRIMS_INLINE int first_column() { return Atom::column(threadIdx.x % kLanes, 0); }
    static PRIMS_INLINE int row_offset(int) { return threadIdx.x % 16; }
};

constexpr bool kHasAtom = !is_same<Atom, mma::NoAtom>;
using Layout = conditional<PRIMS_SM || !kHasAtom, QuadLayout, AmdLayout<Atom>>;
template <int kColumns> using Strip = Array<f32, 16 * kColumns / kLanes>;
template <int kColumns> using Strips = Array<Strip<kColumns>, kStrips>;

// Named for where A and B come from, shared memory or registers:
//     gemm_ss(own, row, other, sum)   sum + (the warp's rows of `own`, from `row` on) @ other.T, as in Q @ K.T
//     gemm_rs(acc, registers, other)  acc += registers @ other, as in P @ V
template <class Atom>
struct WarpGemm {
    using Fragment = typename Atom::Fragment;
    static constexpr int kAtomK = Atom::kStepBytes / sizeof(Operand), kSlots = Atom::kSlots;

    template <class Own, class Other>
    static PRIMS_INLINE Strips<Other::kRows> gemm_ss(Own own, int row, Other other, Strips<Other::kRows> result = {}) {
#pragma unroll
        for (int k = 0; k < Own::kColumns; k += kAtomK) {
            Array<Fragment, kStrips> a;
#pragma unroll
            for (int strip = 0; strip < kStrips; ++strip)
                a[strip] = read<false, false>(Own{own.at(row, 0)}, 16 * strip, k);
#pragma unroll
            for (int mma_tile = 0; mma_tile < Other::kRows / 16; ++mma_tile)
                multiply(result, mma_tile, a, read<true, false>(other, 16 * mma_tile, k));
        }
        return result;
    }

    template <class Other>
    static PRIMS_INLINE void gemm_rs(Strips<Other::kColumns>& acc, const Strips<Other::kRows>& registers, Other other) {
#pragma unroll
        for (int k = 0; k < Other::kRows; k += kAtomK) {
            Array<Fragment, kStrips> a;
#pragma unroll
            for (int strip = 0; strip < kStrips; ++strip) a[strip] = as_fragment(registers[strip], 16 * k / kLanes);
#pragma unroll
            for (int mma_tile = 0; mma_tile < Other::kColumns / 16; ++mma_tile)
                multiply(acc, mma_tile, a, read_transposed(other, k, 16 * mma_tile));
        }
    }

private:
    static constexpr int kElements = sizeof(Fragment) / sizeof(Operand);

    template <bool kIsB, bool kTransposed, class Tile>
    static PRIMS_INLINE Fragment read(Tile tile, int row, int column) {
        const auto locate = [&](u32 down, u32 byte) { return tile.at(down, 0) + byte + Tile::offset(row, column); };
        return Atom::template read<kIsB, kTransposed>(threadIdx.x % kLanes, locate);
    }

    template <class Results>
    static PRIMS_INLINE void multiply(Results& results, int mma_tile, const Array<Fragment, kStrips>& a, Fragment b) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
            typename Atom::Accumulators acc;
#pragma unroll
            for (int slot = 0; slot < kSlots; ++slot) acc[slot] = results[strip][mma_tile * kSlots + slot];
            Atom::multiply(acc, a[strip], b);
#pragma unroll
            for (int slot = 0; slot < kSlots; ++slot) results[strip][mma_tile * kSlots + slot] = acc[slot];
        }
    }

    // Accumulators become A as the lane holds them, from its element `first` on, and `read_transposed` follows their
    // order along K. Only on RDNA3 does a lane need its partner's too.
    template <int N>
    static PRIMS_INLINE Fragment as_fragment(const Array<f32, N>& registers, int first) {
        Array<f32, kElements> values;
#pragma unroll
        for (int i = 0; i < kElements; ++i) {
            if constexpr (mma::kIsRdna3) values[i] = shuffle(registers[first + i / 2], threadIdx.x % 16 + i % 2 * 16);
            else values[i] = registers[first + (kIsTf32 ? i % 2 * 2 + i / 2 : i)];
        }
        if constexpr (sizeof(Operand) == 2) return bit_cast<Fragment>(pack<Operand>(values));
        else return rounded(values);
    }

    // B, from a tile whose rows run along K.
    template <class Tile>
    static PRIMS_INLINE Fragment read_transposed(Tile tile, int row, int column) {
        if constexpr (Atom::kReadsTransposed) {
            return read<true, true>(tile, row, column);
        } else {
            Array<Operand, kElements> values;
#pragma unroll
            for (int i = 0; i < kElements; ++i) {
                const int down = mma::kIsRdna3 ? i : Layout::first_column() + Layout::column(i);
                values[i] = *tile.element(row + down, column + Layout::row_offset(Layout::row(i)));
            }
            return rounded(values);
        }
    }

    static constexpr bool kIsTf32 = PRIMS_SM && sizeof(Operand) == 4;

    template <class Values>
    static PRIMS_INLINE Fragment rounded(const Values& values) {
        Fragment fragment = bit_cast<Fragment>(values);
#if PRIMS_SM
#pragma unroll
        for (int i = 0; i < 4; ++i) fragment[i] = mma::round_to_tf32(fragment[i]);
#endif
        return fragment;
    }
};

// SIMT in f32, where no MMA instruction takes Operand, on warps of 32 lanes.
template <>
struct WarpGemm<mma::NoAtom> {
    template <class Own, class Other>
    static PRIMS_INLINE Strips<Other::kRows> gemm_ss(Own own, int row, Other other, Strips<Other::kRows> result = {}) {
        using Four = Array<f32, 4>;
#pragma unroll 2
        for (int k = 0; k < Own::kColumns; k += 4) {
            Array<Four, 2 * kStrips> a;
#pragma unroll
            for (int i = 0; i < 2 * kStrips; ++i) a[i] = widened<4>(own.at(row + QuadLayout::row_offset(i), k));
#pragma unroll
            for (int i = 0; i < Other::kRows / 2; ++i) {
                const Four b = widened<4>(other.at(QuadLayout::first_column() + QuadLayout::column(i), k));
#pragma unroll
                for (int n = 0; n < 4 * kStrips; ++n) {
                    f32& element = result[n / 4][i];
                    element = math::fma(a[n / 4 * 2 + QuadLayout::row(i)][n % 4], b[n % 4], element);
                }
            }
        }
        return result;
    }

    template <class Other>
    static PRIMS_INLINE void gemm_rs(Strips<Other::kColumns>& acc, const Strips<Other::kRows>& registers, Other other) {
#pragma unroll 1
        for (int quad_lane = 0; quad_lane < 4; ++quad_lane) {
#pragma unroll
            for (int pair = 0; pair < Other::kRows / 4; ++pair) {
                const int held = pair / 2 * 4 + pair % 2, row = 2 * quad_lane + QuadLayout::column(held);
                Array<f32, 2 * kStrips> a;
#pragma unroll
                for (int i = 0; i < 2 * kStrips; ++i)
                    a[i] = shuffle(registers[i / 2][held + i % 2 * 2], threadIdx.x % 32 / 4 * 4 + quad_lane);
#pragma unroll
                for (int i = 0; i < Other::kColumns / 2; ++i) {
                    const u8* address = other.at(row, QuadLayout::first_column() + QuadLayout::column(i / 2 * 2));
                    const f32 b = widened<2>(address)[i % 2];
#pragma unroll
                    for (int strip = 0; strip < kStrips; ++strip)
                        acc[strip][i] = math::fma(a[2 * strip + QuadLayout::row(i)], b, acc[strip][i]);
                }
            }
        }
    }

private:
    template <int N>
    static PRIMS_INLINE Array<f32, N> widened(const u8* address) {
        const auto stored = load_vector<Array<Operand, N>>(address);
        Array<f32, N> values;
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = convert<f32>(stored[i]);
        return values;
    }
};

// gemm_ss for heads too wide for shared memory: a GEMM's mainloop, which streams both sides in k-tiles. The whole block
// calls it. Tiles that were filled before it are ready after it.
struct StreamedGemm {
    using OwnTile = Tile<kBlockM, maximum(kTileK, 16)>;
    using OtherTile = Tile<kBlockN, OwnTile::kColumns>;
    static constexpr int kBytes = kStages * (OwnTile::kBytes + OtherTile::kBytes);

    u8* stages;
    int first_row;

    template <class Own, class Locate, class Other>
    PRIMS_INLINE Strips<kBlockN> operator()(const Own& own, Locate own_rows, const Other& other, RowRange other_rows,
                                            mma::AsyncCopies& copies) const {
        Strips<kBlockN> result = {};
        const auto where = [&](int k_tile) { return Corner<Locate>{own_rows, other_rows, k_tile * kTileK}; };
        mainloop(stages, own.template loader<OwnTile>(), other.template loader<OtherTile>(), copies,
                 ceil_div(own.columns, OwnTile::kColumns), where, [&](OwnTile own_tile, OtherTile other_tile, int) {
                     result = WarpGemm<Atom>::gemm_ss(own_tile, first_row, other_tile, result);
                 });
        return result;
    }
};

// The first of this warp's rows. Broadcasting it tells the compiler that it can live in a uniform register.
PRIMS_INLINE int own_first_row() { return shuffle(int(threadIdx.x / kLanes), 0) * 16 * kStrips; }

// This lane's rows in each of its warp's strips. `locate` takes a row of the block's tile.
template <class Locate>
PRIMS_INLINE Array<Rows<Layout>, kStrips> own_rows(int first_row, Locate locate) {
    Array<Rows<Layout>, kStrips> rows;
#pragma unroll
    for (int i = 0; i < kStrips * Layout::kRows; ++i) {
        const int strip = i / Layout::kRows, row = i % Layout::kRows;
        rows[strip][row] = locate(first_row + 16 * strip + Layout::row_offset(row));
    }
    return rows;
}

}  // namespace prims::attention
