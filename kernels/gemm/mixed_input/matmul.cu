// Mixed-input GEMM on any MMA atom: factors of 4, 8 or 16 bits, with zero points and with scales in groups along K.
//
// Both factors become the instruction's type exactly. With kPromotes, each kSpan of K is accumulated on its own and
// then added to the total, times its two scales, so nothing is rounded to 16 bits.
//
// Generated: the Factors Src and Weights; Atom, with its operands A and B; Total, the type of a whole sum; the tile
// kTileM x kTileN x kTileK on kWarpsM x kWarpsN warps; kSpan; kPromotes; kSharedBytes; kRank, of dst; kRowAxes, a bit
// for each axis that counts as rows and not as batches; Epilogue, for vectors of kVectorSize columns; Offsets, which
// are Absent unless the batches are groups of the rows.
#include "common/split_k.cuh"
#include "gemm/groups.cuh"

using namespace prims::mma;

constexpr int kThreads = kWarpsM * kWarpsN * kLanes, kStep = Atom::kStepBytes / sizeof(A);
constexpr int kBlocksPerSm = kTileM <= 16 ? 3 : 1;
constexpr int kWarpM = kTileM / kWarpsM, kWarpN = kTileN / kWarpsN;
constexpr int kMmaTilesM = kWarpM / Atom::kSize, kMmaTilesN = kWarpN / Atom::kSize;
static_assert(kTileK % kSpan == 0 && kSpan % kStep == 0 && kSpan <= 128);

using Vec = Array<Total, kVectorSize>;
using Totals = Array<Total, Atom::kSlots>[kMmaTilesM][kMmaTilesN];

struct Shape {
    u32 batches, rows, columns, k_size, splits;
    u32 dims[kRank - 1];  // of dst, without its columns

    PRIMS_INLINE Index<kRank> index(u32 batch, u32 row, u32 column) const {
        Index<kRank> at;
#pragma unroll
        for (int axis = kRank - 2; axis >= 0; --axis) {
            u32& number = kRowAxes >> axis & 1 ? row : batch;
            at[axis] = axis > 0 ? number % dims[axis] : number;
            number /= dims[axis];
        }
        at[kRank - 1] = column;
        return at;
    }

    // The partial sums of split-K are [split][batch][row][column], with rows of whole vectors.
    PRIMS_INLINE u32 vectors() const { return ceil_div(columns, kVectorSize); }
    PRIMS_INLINE u64 partial(u32 split, u32 batch, u32 row, u32 column) const {
        return ((u64(split) * batches + batch) * rows + row) * vectors() * kVectorSize + column;
    }

    PRIMS_INLINE void finish(const Epilogue& epilogue, u32 batch, u32 row, u32 column, const Vec& sums) const {
        finish_run(epilogue, index(batch, row, column), sums, minimum(columns - column, u32(kVectorSize)));
    }
};

// Where a block's tile lies in src or, with kIsB, in the weights.
template <bool kIsB>
struct Place {
    static constexpr int kMn = kIsB ? kTileN : kTileM, kTileK = ::kTileK, kSpan = ::kSpan, kThreads = ::kThreads;
    static constexpr int kMnAxis = kIsB ? kRank - 1 : kRank - 2, kKAxis = kIsB ? kRank - 2 : kRank - 1;

    const Shape& shape;
    u32 batch, first;

    // The first of `run` neighbouring rows or columns.
    PRIMS_INLINE Index<kRank> index(u32 mn, u32 k, u32 run = 1) const {
        mn = minimum(first + mn, (kIsB ? shape.columns : shape.rows) - run);
        Index<kRank> at = shape.index(batch, kIsB ? 0 : mn, kIsB ? mn : 0);
        at[kKAxis] = k;
        return at;
    }
};

using SrcLoader = FactorLoader<Src, A, Atom, Place<false>>;
using WeightsLoader = FactorLoader<Weights, B, Atom, Place<true>>;
constexpr int kStagingPitch = kTileN + 4, kStagingRows = kWarpsM * Atom::kSize, kFlagAt = kSharedBytes - 16;
static_assert(SrcLoader::kBytes + WeightsLoader::kBytes <= kFlagAt);
static_assert(kStagingRows * kStagingPitch * sizeof(Total) <= kFlagAt);

PRIMS_INLINE u32 warp_row() { return threadIdx.x / kLanes / kWarpsN * kWarpM; }
PRIMS_INLINE u32 warp_column() { return threadIdx.x / kLanes % kWarpsN * kWarpN; }

template <class Visit>
PRIMS_INLINE void for_each_mma_tile(Visit visit) {
#pragma unroll
    for (int tile = 0; tile < kMmaTilesM * kMmaTilesN; ++tile) visit(tile / kMmaTilesN, tile % kMmaTilesN);
}

// The k-tiles from `first` to `end`. The next one is in flight to registers while this one is multiplied.
PRIMS_INLINE void mainloop(SrcLoader& a, WeightsLoader& b, u32 first, u32 end, Totals& totals) {
    const u32 lane = threadIdx.x % kLanes;
    Atom::Accumulators acc[kMmaTilesM][kMmaTilesN] = {};
    const auto promote = [&](int k) {
        for_each_mma_tile([&](int i, int j) {
#pragma unroll
            for (int slot = 0; slot < Atom::kSlots; ++slot) {
                const Total sum = convert<Total>(Atom::finish(Atom::Acc(acc[i][j][slot])));
                if constexpr (is_same<Total, f32>)
                    totals[i][j][slot] += sum * a.scale(warp_row() + i * Atom::kSize + Atom::row(lane, slot), k) *
                                          b.scale(warp_column() + j * Atom::kSize + Atom::column(lane, slot), k);
                else totals[i][j][slot] += sum;
            }
            acc[i][j] = Atom::Accumulators{};
        });
    };

    a.fetch(first), b.fetch(first);
#pragma unroll 1
    for (u32 tile = first; tile < end; tile += kTileK) {
        a.store(tile), b.store(tile);
        sync_block();
        a.fetch(tile + kTileK), b.fetch(tile + kTileK);
#pragma unroll
        for (int k = 0; k < kTileK; k += kStep) {
            Atom::Fragment rows[kMmaTilesM], columns[kMmaTilesN];
            for_each_mma_tile([&](int i, int j) {
                if (j == 0) rows[i] = a.read<false>(warp_row() + i * Atom::kSize, k);
                if (i == 0) columns[j] = b.read<true>(warp_column() + j * Atom::kSize, k);
                Atom::multiply(acc[i][j], rows[i], columns[j]);
            });
            if (kPromotes && (k + kStep) % kSpan == 0) promote(k);
            keep_order();
        }
        sync_block();
    }
    if constexpr (!kPromotes) promote(0);
}

// For the zero points that 16 bits could not take: one sum on the vector units.
PRIMS_INLINE Total dot(const Src& src, const Weights& weights, Index<kRank> at, u32 first, u32 end) {
    Index<kRank> in_src = at, in_weights = at;
    Total sum = 0;
#pragma unroll 1
    for (u32 k = first; k < end; ++k) {
        in_src[kRank - 1] = in_weights[kRank - 2] = k;
        sum += src.load<Total>(in_src) * weights.load<Total>(in_weights);
    }
    return sum;
}

// The blocks are numbered by rows, then columns, splits and batches, so that neighbours share their weights.
extern "C" __global__ void PRIMS_MMA_BOUNDS
prims_mixed_input(Src src, Weights weights, Shape shape, Total* partials, Epilogue epilogue, Offsets offsets) {
    const u32 column_tiles = ceil_div(shape.columns, kTileN);
    const u32 row_tiles = kIsGiven<Offsets> ? gridDim.x / column_tiles : ceil_div(shape.rows, kTileM);
    const u32 tiles = row_tiles * column_tiles;
    u32 row = blockIdx.x % row_tiles * kTileM;
    const u32 column = blockIdx.x % tiles / row_tiles * kTileN, split = blockIdx.x / tiles % shape.splits;
    u32 batch = blockIdx.x / tiles / shape.splits;
    if constexpr (kIsGiven<Offsets>) {
        const GroupTile tile = find_group_tile<kTileM>(offsets, 0, blockIdx.x % row_tiles, shape.rows, shape.k_size);
        batch = tile.group, row = tile.row, shape.rows = tile.end_row;
        if (tile.is_rest) {
            return for_each_in_tile<kTileM, kTileN>(tile, column, shape.columns, [&](u32 i, u32 j) {
                epilogue.output.store(shape.index(0, i, j), tile.filling);
            });
        }
    }
    const u32 share = ceil_div(shape.k_size, kTileK * shape.splits) * kTileK;
    const u32 first = split * share, end = minimum(first + share, shape.k_size);

    u8* const shared = dynamic_shared();
    u32& is_inexact = *reinterpret_cast<u32*>(shared + kFlagAt);
    if (threadIdx.x == 0) is_inexact = 0;
    SrcLoader a(src, {shape, batch, row}, shared, end);
    WeightsLoader b(weights, {shape, batch, column}, shared + SrcLoader::kBytes, end);
    Totals totals = {};
    mainloop(a, b, first, end, totals);
    if (a.is_inexact() || b.is_inexact()) atomic_add(&is_inexact, 1);

    // One row of every warp's MMA tiles at a time passes through shared memory, so that lanes get whole vectors.
    Total* const staging = dynamic_shared<Total>();
#pragma unroll
    for (int pass = 0; pass < kMmaTilesM; ++pass) {
        for_each_mma_tile([&](int i, int j) {
#pragma unroll
            for (int slot = 0; slot < Atom::kSlots; ++slot) {
                const u32 lane = threadIdx.x % kLanes, staged = warp_row() / kMmaTilesM + Atom::row(lane, slot);
                const u32 across = warp_column() + j * Atom::kSize + Atom::column(lane, slot);
                if (i == pass) staging[staged * kStagingPitch + across] = totals[i][j][slot];
            }
        });
        sync_block();
#pragma unroll 1
        for (u32 at = threadIdx.x * kVectorSize; at < kStagingRows * kTileN; at += kThreads * kVectorSize) {
            const u32 staged = at / kTileN, j = column + at % kTileN;
            const u32 i = row + staged / Atom::kSize * kWarpM + pass * Atom::kSize + staged % Atom::kSize;
            if (i >= shape.rows || j >= shape.columns) continue;
            Total* const own = staging + staged * kStagingPitch + at % kTileN;
            if constexpr (kIsGiven<Src::Zero> || kIsGiven<Weights::Zero>) {
#pragma unroll 1
                for (u32 e = 0; is_inexact && e < minimum(shape.columns - j, u32(kVectorSize)); ++e)
                    own[e] = dot(src, weights, shape.index(batch, i, j + e), first, end);
            }
            if (shape.splits > 1) store_vector(partials + shape.partial(split, batch, i, j), load_vector<Vec>(own));
            else shape.finish(epilogue, batch, i, j, load_vector<Vec>(own));
        }
        sync_block();
    }
}

// A thread for each vector.
extern "C" __global__ void prims_split_k_reduce(Shape shape, const Total* partials, Epilogue epilogue) {
    const u32 vec = blockIdx.x * blockDim.x + threadIdx.x, all_rows = vec / shape.vectors();
    const u32 batch = all_rows / shape.rows, row = all_rows % shape.rows, column = vec % shape.vectors() * kVectorSize;
    if (batch >= shape.batches) return;
    const Total* own = partials + shape.partial(0, batch, row, column);
    shape.finish(epilogue, batch, row, column,
                 split_k::sum<kVectorSize, 4>(own, shape.partial(1, 0, 0, 0), shape.splits));
}
