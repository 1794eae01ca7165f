// Halo-tile wgrad for few channels: all taps read one tile of src, on narrow MMA atoms, with split-K over the blocks.
//
// A block has kBundles bundles, each of which is kOutputs channels of diff_dst (M) and the kChunks pieces of src that
// they meet, at every tap (N). A warp keeps one tile of a bundle's weights for the whole launch: kWarpAtomsM by
// kWarpAtomsN atoms, at every tap of y. K is the positions. The warp walks down a tile of kTileX x kTileY x kTileZ of
// them, and reads each row of the halo tile once for all the rows of diff_dst and taps that meet it.
//
// Generated: T and Atom; the traits Src and DiffDst; the Taps X, Y and Z; Filter; Epilogue and BiasEpilogue; the
// constants above; kStepY and kStepZ, between positions in the halo tile; kStages of both tiles; kHasBias; kWholeRows,
// whether kTileY divides the positions; kSharesInputs, for a layer without groups; kSplitsInFlight.
#include "common/split_k.cuh"

using namespace prims::mma;
using Mma = NarrowAtom<Atom, T>;
using Piece = Pieces<kChunks, X, Z>;
using Fold = Src::Fold;

constexpr int kAtomK = Mma::kPieces * kPiece, kAtomPieces = Mma::kColumns / kPiece;
constexpr int kOutputChunks = kOutputs / kPiece;
constexpr int kWarpsM = (kOutputs - 1) / (kWarpAtomsM * kNarrowRows) + 1;
constexpr int kWarpsN = (Piece::kCount - 1) / (kWarpAtomsN * kAtomPieces) + 1;
constexpr int kThreads = kBundles * kWarpsM * kWarpsN * kLanes;
static_assert(kTileX * kTileZ % kAtomK == 0 && kOutputs % kPiece == 0);

// A bundle's partial lies as [row][channel of diff_dst][value of a piece], so that a warp writes whole cache lines.
// There is a row for each tap of y and piece, and then one for the bias.
constexpr int kWeightRows = Y::kTaps * Piece::kCount, kRows = kWeightRows + kHasBias, kRowSize = kOutputs * kPiece;

struct WarpTile {
    u32 bundle, first_output, first_piece;

    PRIMS_INLINE explicit WarpTile(u32 warp)
        : bundle(warp / kWarpsN / kWarpsM),
          first_output(warp / kWarpsN % kWarpsM * kWarpAtomsM * kNarrowRows),
          first_piece(warp % kWarpsN * kWarpAtomsN * kAtomPieces) {}
};

struct WarpAcc {
    Mma::Accumulators weights[Y::kTaps][kWarpAtomsN][kWarpAtomsM], bias[kWarpAtomsM];
};

PRIMS_INLINE Mma::FragmentB masked(Mma::FragmentB fragment, const Mma::FragmentB& mask) {
#pragma unroll
    for (int word = 0; word < sizeof(fragment) / 4; ++word) fragment[word] &= mask[word];
    return fragment;
}

// Adds kAtomK strips of a tile, of whose positions only `extent` exist on each axis. Beyond those diff_dst is zero, but
// src need not be finite, so it is masked. Channels and pieces past the last repeat it, and their results are dropped.
template <bool kIsWhole>
PRIMS_INLINE void multiply(WarpAcc& acc, const u8* src, const u8* diff_dst, const WarpTile& own, u32 first_strip,
                           const Point& extent) {
    const u32 lane = threadIdx.x % kLanes, first_chunk = kSharesInputs ? 0 : own.bundle * kChunks;
    auto x = [&](u32 k) { return (first_strip + k) % kTileX; };
    auto z = [&](u32 k) { return (first_strip + k) / kTileX; };
    auto bits = [&](u32 k) { return int(x(k)) < extent[0] && int(z(k)) < extent[2] ? 0xffffu : 0; };
    Mma::FragmentB mask, ones;
#pragma unroll
    for (int word = 0; word < sizeof(mask) / 4; ++word) {
        mask[word] = bits(Mma::k_of(lane, word)) | bits(Mma::k_of(lane, word) + 1) << 16;
        ones[word] = is_same<T, f16> ? 0x3c003c00 : 0x3f803f80;
    }

    Mma::FragmentB b[(kTileY - 1) * kStepY + (Y::kTaps - 1) * Y::kGap + 1][kWarpAtomsN];
#pragma unroll
    for (int row = 0; row < kTileY; ++row) {
        if (!kIsWhole && row >= extent[1]) return;
        Mma::FragmentA a[kWarpAtomsM];
#pragma unroll
        for (int i = 0; i < kWarpAtomsM; ++i) {
            a[i] = Mma::read_a_transposed(lane, [&](u32 k, u32 piece) {
                const u32 chunk = minimum(own.first_output / kPiece + 2 * i + piece, u32(kOutputChunks - 1));
                using Layout = DiffDst::Layout;
                return diff_dst + Layout::at(own.bundle * kOutputChunks + chunk, x(k), 0, z(k)) + row * Layout::kY;
            });
            if (kHasBias) Mma::multiply(acc.bias[i], a[i], ones);
        }
#pragma unroll
        for (int tap = 0; tap < Y::kTaps; ++tap) {
            const int image_row = row * kStepY + tap * Y::kGap;
#pragma unroll
            for (int j = 0; j < kWarpAtomsN; ++j) {
                if (is_first_read(row, kStepY, tap, Y::kGap, Y::kTaps)) {
                    b[image_row][j] = masked(Mma::read_b_transposed(lane, [&](u32 k, u32 piece) {
                        const Piece which(minimum(own.first_piece + j * kAtomPieces + piece, u32(Piece::kCount - 1)));
                        using Layout = Src::Layout;
                        const auto corner = Layout::cell(first_chunk, x(k) * Layout::kPhases, 0, z(k) * kStepZ);
                        return src + (corner + which.cell<Layout>()).offset() + image_row * Layout::kY;
                    }), mask);
                }
#pragma unroll
                for (int i = 0; i < kWarpAtomsM; ++i) {
                    Mma::multiply(acc.weights[tap][j][i], a[i], b[image_row][j]);
                }
            }
        }
    }
}

// `rows` are the bundle's, in the scratchpad.
PRIMS_INLINE void store_partial(const WarpAcc& acc, f32* rows, const WarpTile& own) {
    const u32 lane = threadIdx.x % kLanes;
#pragma unroll
    for (int i = 0; i < kWarpAtomsM; ++i) {
#pragma unroll
        for (int slot = 0; slot < Mma::kSlots; slot += Mma::kVector) {
            const u32 output = own.first_output + i * kNarrowRows + Mma::row(lane, slot);
            const u32 column = Mma::column(lane, slot), first_piece = own.first_piece + column / kPiece;
            auto write = [&](u32 row, const Mma::Accumulators& from) {
                Array<f32, Mma::kVector> run;
#pragma unroll
                for (int e = 0; e < Mma::kVector; ++e) run[e] = from[slot + e];
                if (output < kOutputs) store_vector(rows + row * kRowSize + output * kPiece + column % kPiece, run);
            };
#pragma unroll
            for (int j = 0; j < kWarpAtomsN; ++j) {
                const u32 piece = first_piece + j * kAtomPieces;
#pragma unroll
                for (int tap = 0; tap < Y::kTaps; ++tap) {
                    if (piece < Piece::kCount) write(tap * Piece::kCount + piece, acc.weights[tap][j][i]);
                }
            }
            if (kHasBias && first_piece == 0) write(kWeightRows, acc.bias[i]);
        }
    }
}

extern "C" __global__ void PRIMS_MMA_BOUNDS prims_halo_wgrad(Image src, Image diff_dst, TileScheduler tiles,
                                                             f32* partials) {
    constexpr int kStageBytes = Src::kBytes + DiffDst::kBytes;
    const WarpTile own(threadIdx.x / kLanes);
    const u32 first_bundle = blockIdx.x * kBundles;

    AsyncCopies copies;
    auto corner = [&](u32 tile) { return tiles.corner<kTileX, kTileY, kTileZ>(tile); };
    auto load = [&](u32 turn) {
        if (const u32 tile = blockIdx.y + turn * gridDim.y; tile < tiles.count) {
            u8* stage = dynamic_shared() + turn % kStages * kStageBytes;
            const u32 input = kSharesInputs ? 0 : first_bundle * kChunks * kPiece;
            const u32 output = first_bundle * kOutputs;
            HaloLoader<DiffDst, kThreads>::load(stage + Src::kBytes, diff_dst, output, corner(tile), copies);
            HaloLoader<Src, kThreads>::load(stage, src, input, corner(tile), copies);
        }
        copies.end_group();
    };

    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (int turn = 0; turn < kStages - 1; ++turn) load(turn);

    WarpAcc acc = {};
    for (u32 turn = 0, tile = blockIdx.y; tile < tiles.count; ++turn, tile += gridDim.y) {
        if constexpr (kStages == 1) {
            sync_block();
            load(turn);
        }
        copies.wait<maximum(kStages - 2, 0)>();
        sync_block();  // this tile is there, and the one before it has been read
        if constexpr (kStages > 1) load(turn + kStages - 1);

        const u8* stage = dynamic_shared() + turn % kStages * kStageBytes;
        const u8* halo = HaloLoader<Src, kThreads>::finish(stage, dynamic_shared() + kStages * kStageBytes);
        const u8* gradients = stage + Src::kBytes;
        Point extent = corner(tile);
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) extent[axis] = diff_dst.sizes[axis] - extent[axis];
#pragma unroll 1
        for (u32 strip = 0; strip < kTileX * kTileZ; strip += kAtomK) {
            if (kWholeRows || extent[1] >= kTileY) multiply<true>(acc, halo, gradients, own, strip, extent);
            else multiply<false>(acc, halo, gradients, own, strip, extent);
        }
    }
    const u64 bundle = u64(blockIdx.y) * gridDim.x * kBundles + first_bundle + own.bundle;
    store_partial(acc, partials + bundle * kRows * kRowSize, own);
}

// A thread works out where its element goes before the PDL wait.
extern "C" __global__ void prims_split_k_reduce(const f32* partials, split_k::BlockTeams<4> teams, Filter filter,
                                                Epilogue epilogue, BiasEpilogue bias_epilogue) {
    const u32 index = teams.element(), bundle = index / (kRows * kRowSize);
    const u32 row = index / kRowSize % kRows, output = bundle * kOutputs + index % kRowSize / kPiece;
    const Piece piece(row % Piece::kCount);
    const u32 value = piece.chunk * kPiece + index % kPiece;
    const u32 input = (kSharesInputs ? 0 : bundle * kChunks * kPiece) + Fold::channel(value);
    const Point tap = {{int(piece.x_tap + Fold::tap(value)), int(row / Piece::kCount), int(piece.z_tap)}};
    auto at = filter.index(output, input, tap);
    for (i64& coordinate : at.items) coordinate = computed_here(coordinate);

    wait_for_previous_kernel();
    let_next_kernel_start();
    const f32 sum = teams.sum<kSplitsInFlight>(partials);
    if (!teams.has_element()) return;
    if (kHasBias && row == kWeightRows) {
        const bool exists = value == 0 && output < filter.groups * Filter::kOutputs;
        if (exists) finish(bias_epilogue, decltype(bias_epilogue.output)::At{output}, sum);
    } else if (value < Fold::kSize && filter.connects(output, input)) {
        finish(epilogue, at, sum);
    }
}
