// SIMT GEMM: matmul on the CUDA cores, whole or with workspace split-K. "gemm/simt_mainloop.cuh" describes a tile.
//
// Generated, beside what that header lists: A and B (the operands that give the tile its rows and its columns, at dst's
// rank), Epilogue, Tiles; kRowAxis and kColumnAxis; kBlocksPerSm; kStoresVectors; kIsFallback; kSplitK; Offsets,
// which are Absent unless the batches are the groups of "gemm/groups.cuh".
#include "common/run_if_flag.cuh"
#include "common/space.cuh"
#include "common/split_k.cuh"
#include "gemm/groups.cuh"
#include "gemm/simt_mainloop.cuh"

using At = Tiles::At;

// A position in an operand that moves along K. Any accessor can keep it as an index.
template <class Operand, int kAxis, bool kHasAddresses = (kBits<typename Operand::Element> >= 8)>
struct Cursor {
    At at;

    PRIMS_INLINE void seek(const Operand&, const At& start) { at = start; }
    PRIMS_INLINE void advance(const Operand&, u32 count) { at[kAxis] += count; }
    PRIMS_INLINE Vec vec(const Operand& operand) const {
        return operand.template load_run<Real, kVectorSize>(at, kVectorSize);
    }
    PRIMS_INLINE Real element(const Operand& operand, int ahead) const {
        At there = at;
        there[kAxis] += ahead;
        return operand.template load<Real>(there);
    }
};

// A plain tensor needs only a pointer, which spares the loop its 64-bit multiplications.
template <class T, int kRank, class Storage, int kAxis>
struct Cursor<Tensor<T, kRank, Storage>, kAxis, true> {
    using Operand = Tensor<T, kRank, Storage>;
    T* data;

    PRIMS_INLINE void seek(const Operand& operand, const At& start) { data = operand.data + operand.offset(start); }
    PRIMS_INLINE void advance(const Operand& operand, u32 count) { data += distance(operand, count); }
    PRIMS_INLINE Vec vec(const Operand&) const {
        return Operand{data}.template load_run<Real, kVectorSize>({}, kVectorSize);
    }
    PRIMS_INLINE Real element(const Operand& operand, int ahead) const {
        return convert<Real>(data[distance(operand, ahead)]);
    }

    static PRIMS_INLINE i64 distance(const Operand& operand, u32 count) {
        At step = {};
        step[kAxis] = count;
        return operand.offset(step);
    }
};

// Rows and columns past the edge repeat the last ones, whose results nobody stores, so only k ever needs a predicate.
template <class Operand, int kMn, int kMnAxis, int kRead>
struct Loader : TileLoader<kMn, kRead> {
    using Base = TileLoader<kMn, kRead>;
    using Base::kPasses, Base::start, Base::vecs;
    static constexpr int kKAxis = kRowAxis + kColumnAxis - kMnAxis;

    const Operand& operand;
    Cursor<Operand, kKAxis> cursors[kPasses];

    PRIMS_INLINE Loader(const Operand& operand, const At& corner, i64 mn_size, u32 first_k = 0) : operand(operand) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const auto [k, mn] = start(pass);
            At at = corner;
            at[kMnAxis] = minimum(corner[kMnAxis] + mn, mn_size - (kRead == kVectorsAlongMn ? kVectorSize : 1));
            at[kKAxis] = first_k + k;
            cursors[pass].seek(operand, at);
        }
    }

    template <bool kIsPartial>
    PRIMS_INLINE void load(u32 k_count) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const u32 k = start(pass).k;
            if constexpr (kRead == kVectorsAlongK || kRead == kVectorsAlongMn) {
                vecs[pass] = !kIsPartial || k < k_count ? cursors[pass].vec(operand) : Vec{};
            } else {
#pragma unroll
                for (int i = 0; i < kVectorSize; ++i)
                    vecs[pass][i] = !kIsPartial || k + i < k_count ? cursors[pass].element(operand, i) : Real(0);
            }
            cursors[pass].advance(operand, k_count);
        }
    }
};
using LoaderA = Loader<A, kTileM, kRowAxis, kReadA>;
using LoaderB = Loader<B, kTileN, kColumnAxis, kReadB>;

struct Sizes { i64 m, n, k; };

PRIMS_INLINE At corner_of(const Tiles& tiles, u32 tile) {
    At corner = tiles.locate(tile);
    corner[kRowAxis] *= kTileM;
    corner[kColumnAxis] *= kTileN;
    return corner;
}

PRIMS_INLINE void finish_vector(const Epilogue& epilogue, const Sizes& sizes, At at, u32 row, u32 column,
                                const Vec& vec) {
    at[kRowAxis] += row;
    at[kColumnAxis] += column;
    // One test for both edges: under nested ones, NVRTC defers the last steps' multiply-adds until it spills.
    if ((at[kRowAxis] >= sizes.m) | (at[kColumnAxis] >= sizes.n)) return;
    const int count = minimum(sizes.n - at[kColumnAxis], i64(kVectorSize));
    if constexpr (kStoresVectors) {
        finish_run(epilogue, at, vec, count);
    } else {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i, ++at[kColumnAxis])
            if (i < count) finish(epilogue, at, vec[i]);
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
prims_grouped_tiled(A a, B b, Epilogue epilogue, Tiles tiles, Sizes sizes, Offsets offsets) {
    if constexpr (kIsGiven<Offsets>) {
        __shared__ __attribute__((aligned(16))) Real stages[2 * kStageSize];
        pdl_prologue();
        At corner = corner_of(tiles, blockIdx.x);
        const GroupTile tile = find_group_tile<kTileM>(offsets, corner[0], corner[kRowAxis] / kTileM, sizes.m, sizes.k);
        corner[0] = tile.group, corner[kRowAxis] = tile.row, sizes.m = tile.end_row;
        if (tile.row >= tile.end_row) return;
        if (tile.is_rest) {
            return for_each_in_tile<kTileM, kTileN>(tile, corner[kColumnAxis], sizes.n, [&](u32 row, u32 column) {
                corner[kRowAxis] = row, corner[kColumnAxis] = column;
                epilogue.output.store(corner, tile.filling);
            });
        }
        __shared__ GroupTile kept;  // the mainloop has no registers to spare for it
        if (threadIdx.x == 0) kept = tile;
        ThreadRow acc[kThreadTile] = {};
        if (tile.first_k < tile.end_k)
            mainloop(acc, LoaderA(a, corner, sizes.m, tile.first_k), LoaderB(b, corner, sizes.n, tile.first_k),
                     tile.end_k - tile.first_k, stages);
        sync_block();
        corner[0] = kept.group, corner[kRowAxis] = kept.row, sizes.m = kept.end_row;
        for_each_result(acc, stages, [&](u32 row, u32 column, const Vec& vec) {
            finish_vector(epilogue, sizes, corner, row, column, vec);
        });
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
prims_matmul_tiled(A a, B b, Epilogue epilogue, Tiles tiles, Sizes sizes, FallbackFlags flags) {
    if constexpr (!kSplitK && !kIsGiven<Offsets>) {
        __shared__ __attribute__((aligned(16))) Real stages[2 * kStageSize];
        if (!flags.lets_it_run<kThreads, kIsFallback>()) return;

        for (u32 tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
            const At corner = corner_of(tiles, tile);
            ThreadRow acc[kThreadTile] = {};
            mainloop(acc, LoaderA(a, corner, sizes.m), LoaderB(b, corner, sizes.n), sizes.k, stages);
            for_each_result(acc, stages, [&](u32 row, u32 column, const Vec& vec) {
                finish_vector(epilogue, sizes, corner, row, column, vec);
            });
            if (!kIsFallback) return;
            sync_block();
        }
    }
}

// The grid is (tile, split), and the partials are [split][tile][row][column].
constexpr u32 kTileSize = kTileM * kTileN;

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
prims_split_k_partials(A a, B b, Tiles tiles, Sizes sizes, Real* partials, u32 k_per_split) {
    if constexpr (kSplitK) {
        __shared__ __attribute__((aligned(16))) Real stages[2 * kStageSize];
        let_next_kernel_start();
        wait_for_previous_kernel();

        const At corner = corner_of(tiles, blockIdx.x);
        const u32 first_k = blockIdx.y * k_per_split;
        ThreadRow acc[kThreadTile] = {};
        mainloop(acc, LoaderA(a, corner, sizes.m, first_k), LoaderB(b, corner, sizes.n, first_k),
                 minimum(u32(sizes.k) - first_k, k_per_split), stages);
        Real* own = partials + (blockIdx.y * gridDim.x + blockIdx.x) * kTileSize;
        for_each_result(acc, stages, [&](u32 row, u32 column, const Vec& vec) {
            store_vector(own + row * kTileN + column, vec);
        });
    }
}

extern "C" __global__ void __launch_bounds__(kThreads)
prims_split_k_reduce(Epilogue epilogue, Tiles tiles, Sizes sizes, const Real* partials, u32 splits,
                     split_k::WarpTeam team) {
    if constexpr (kSplitK) {
        const u32 first = team.output() * kVectorSize, size = u32(tiles.count) * kTileSize;
        let_next_kernel_start();
        wait_for_previous_kernel();
        const Vec total = team.sum<kVectorSize, 8>(partials + first, size, first < size ? splits : 0);
        if (first >= size || team.member() > 0) return;
        const u32 row = first % kTileSize / kTileN;
        finish_vector(epilogue, sizes, corner_of(tiles, first / kTileSize), row, first % kTileN, total);
    }
}
