// The SIMT GEMM mainloop: register tiling and double buffering on the CUDA cores, in f32, f64, c64 or c128.
//
// A block owns the tile, and each thread a thread tile of it in registers. The operands pass through two stages of
// shared memory, converted and MN-major, so that one 16-byte read gives a thread a vector of its rows or columns. The
// next k-tile is in flight from global memory, and the next step's fragments from shared memory, during every step's
// multiply-adds. A small tile keeps its block busy by sliced-K: groups of threads take slices of each k-tile, and add
// their accumulators at the end.
//
// Generated: Real; kThreads, kTileM, kTileN, kTileK and kThreadTile; kReadA and kReadB.
#pragma once

#include "common/tensor.cuh"

constexpr int kVectorSize = 16 / sizeof(Real);
using Vec = Array<Real, kVectorSize>;

constexpr int kThreadsM = kTileM / kThreadTile, kThreadsN = kTileN / kThreadTile, kSliceThreads = kThreadsM * kThreadsN;
constexpr int kSlices = kThreads / kSliceThreads, kSteps = kTileK / kSlices, kThreadVectors = kThreadTile / kVectorSize;
static_assert(kSlices * kSliceThreads == kThreads && kThreadsM % 2 == 0, "thread tiles must cover the block's");
static_assert(kSteps * kSlices == kTileK && kSteps % kVectorSize == 0, "a slice is a whole number of vectors deep");

// How an operand is read from global memory.
enum Read {
    kVectorsAlongK,
    kVectorsAlongMn,
    kElementsAlongK,  // neighbouring lanes take neighbouring k
    kElementsAlongMn,
};

// One operand's way through registers to a stage: a vector for each pass, which begins at `start(pass)`.
template <int kMn, int kRead>
struct TileLoader {
    static constexpr int kPasses = kMn * kTileK / kVectorSize / kThreads;
    static_assert(kPasses * kThreads * kVectorSize == kMn * kTileK, "every thread moves the same number of vectors");

    // Up to eight lanes share a K-major row, and the skew sends the vectors that they transpose to different banks.
    static constexpr bool kLanesAlongK = kRead == kVectorsAlongK || kRead == kElementsAlongK;
    static constexpr int kLanesPerRow = !kLanesAlongK ? 1 : kTileK / kVectorSize < 8 ? kTileK / kVectorSize : 8;
    static constexpr int kSkew = kLanesAlongK ? 8 / kLanesPerRow * kVectorSize : 0;
    static constexpr int kStageSize = kTileK * kMn + kTileK / kVectorSize * kSkew;
    static PRIMS_INLINE constexpr u32 position(u32 k, u32 mn) { return k * kMn + k / kVectorSize * kSkew + mn; }

    struct Start { u32 k, mn; };
    static PRIMS_INLINE Start start(int pass) {
        const u32 number = threadIdx.x % kThreads + pass * kThreads;
        constexpr int kPerK = kMn / kVectorSize;
        if constexpr (kRead == kVectorsAlongMn) return {number / kPerK, number % kPerK * kVectorSize};
        const u32 group = number / kLanesPerRow;
        return {(group / kMn * kLanesPerRow + number % kLanesPerRow) * kVectorSize, group % kMn};
    }

    Vec vecs[kPasses];

    PRIMS_INLINE void store(Real* stage) const {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const auto [k, mn] = start(pass);
            if constexpr (kRead == kVectorsAlongMn) {
                store_vector(stage + position(k, mn), vecs[pass]);
            } else {
#pragma unroll
                for (int i = 0; i < kVectorSize; ++i) stage[position(k, mn) + i * kMn] = vecs[pass][i];
            }
        }
    }

    // A thread tile's vectors are spread evenly over the tile, so that neighbouring threads read neighbouring ones.
    static PRIMS_INLINE void read(Vec (&fragment)[kThreadVectors], const Real* own, int step) {
#pragma unroll
        for (int i = 0; i < kThreadVectors; ++i)
            fragment[i] = load_vector<Vec>(own + position(step, i * kMn / kThreadVectors));
    }
};
using TileLoaderA = TileLoader<kTileM, kReadA>;
using TileLoaderB = TileLoader<kTileN, kReadB>;

constexpr int kStageSize = TileLoaderA::kStageSize + TileLoaderB::kStageSize;
static_assert(kSlices == 1 || kThreads * kThreadTile <= 2 * kStageSize, "the slices' accumulators meet in the stages");

// Where a thread tile starts. Lanes i and i ^ 1 share their columns, and i and i ^ 2 their rows, which is what lets
// NVIDIA's shared memory serve a 16-byte read to half a warp at a time rather than a quarter.
struct ThreadPosition {
    u32 slice, member, row, column;

    static PRIMS_INLINE ThreadPosition own() {
        const u32 thread = threadIdx.x % kThreads, member = thread % kSliceThreads, pair = member / 2;
        const u32 row = pair / kThreadsN * 2 + member % 2, column = pair % kThreadsN;
        return {thread / kSliceThreads, member, row * kVectorSize, column * kVectorSize};
    }
};

using ThreadRow = Vec[kThreadVectors];

PRIMS_INLINE void multiply_add(ThreadRow (&acc)[kThreadTile], const ThreadRow& a, const ThreadRow& b) {
#pragma unroll
    for (int i = 0; i < kThreadTile; ++i) {
#pragma unroll
        for (int turn = 0; turn < kThreadTile; ++turn) {
            const int j = i % 2 ? kThreadTile - 1 - turn : turn;  // back and forth, to reuse an operand's register
            mac(acc[i][j / kVectorSize][j % kVectorSize], a[i / kVectorSize][i % kVectorSize],
                b[j / kVectorSize][j % kVectorSize]);
        }
    }
}

// `length` of K, at least one. A loader is a `TileLoader` whose `load<kIsPartial>(k_count)` fills its vectors with the
// next `k_count` of K, and the rest of a partial k-tile with zeros. That one comes first, so the loop needs no test.
template <class LoaderA, class LoaderB>
PRIMS_INLINE void mainloop(ThreadRow (&acc)[kThreadTile], LoaderA loader_a, LoaderB loader_b, u64 length,
                           Real* stages) {
    const ThreadPosition mine = ThreadPosition::own();
    const u32 own_a = LoaderA::position(mine.slice * kSteps, mine.row);
    const u32 own_b = LoaderB::position(mine.slice * kSteps, mine.column) + LoaderA::kStageSize;
    ThreadRow from_a[2], from_b[2];
    u32 stage = 0;

    const auto publish = [&] {
        loader_a.store(stages + stage);
        loader_b.store(stages + stage + LoaderA::kStageSize);
        sync_block();
    };
    const auto read = [&](int step) {
        LoaderA::read(from_a[step % 2], stages + stage + own_a, step);
        LoaderB::read(from_b[step % 2], stages + stage + own_b, step);
    };
    const auto all_but_last_step = [&] {
#pragma unroll
        for (int step = 0; step < kSteps - 1; ++step) {
            read(step + 1);
            multiply_add(acc, from_a[step % 2], from_b[step % 2]);
        }
    };

    const u32 k_count = (length - 1) % kTileK + 1;
    loader_a.template load<true>(k_count);
    loader_b.template load<true>(k_count);
    publish();
    read(0);
#pragma unroll 1
    for (u32 left = (length - 1) / kTileK; left > 0; --left) {
        loader_a.template load<false>(kTileK);
        loader_b.template load<false>(kTileK);
        all_but_last_step();
        stage = kStageSize - stage;  // everyone had finished reading it at the last barrier
        publish();
        read(0);
        multiply_add(acc, from_a[1], from_b[1]);
    }
    all_but_last_step();
    multiply_add(acc, from_a[1], from_b[1]);
}

// Leaves the total of one row of the thread tiles with slice `owner`, added in a fixed order.
PRIMS_INLINE void add_slices(ThreadRow& acc, const ThreadPosition& mine, u32 owner, Real* shared) {
    const auto slot = [&](u32 slice, int vec) {
        return shared + (vec * kThreads + slice * kSliceThreads + mine.member) * kVectorSize;
    };
    sync_block();
#pragma unroll
    for (int vec = 0; vec < kThreadVectors; ++vec) store_vector(slot(mine.slice, vec), acc[vec]);
    sync_block();
    if (mine.slice != owner) return;
#pragma unroll
    for (int vec = 0; vec < kThreadVectors; ++vec) {
#pragma unroll
        for (int other = 1; other < kSlices; ++other) {
            const Vec part = load_vector<Vec>(slot((owner + other) % kSlices, vec));
#pragma unroll
            for (int i = 0; i < kVectorSize; ++i) acc[vec][i] += part[i];
        }
    }
}

// Calls `visit(row, column, vec)` for each vector of the tile's results that is this thread's. They lie along N.
template <class Visit>
PRIMS_INLINE void for_each_result(ThreadRow (&acc)[kThreadTile], Real* stages, Visit visit) {
    const ThreadPosition mine = ThreadPosition::own();
#pragma unroll
    for (int row = 0; row < kThreadTile; ++row) {
        if constexpr (kSlices > 1) add_slices(acc[row], mine, row % kSlices, stages);
        if (mine.slice != row % kSlices) continue;
#pragma unroll
        for (int vec = 0; vec < kThreadVectors; ++vec)
            visit(mine.row + row / kVectorSize * (kTileM / kThreadVectors) + row % kVectorSize,
                  mine.column + vec * (kTileN / kThreadVectors), acc[row][vec]);
    }
}
