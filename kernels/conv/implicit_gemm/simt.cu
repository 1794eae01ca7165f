// SIMT implicit GEMM convolution, with workspace split-K. "gemm/simt_mainloop.cuh" describes a tile, and
// "gemm/mma/layout.cuh" how M, N and K map to the tensors. Blocks differ in their stride phase along y.
//
// Generated, beside what the former lists: TraitsA, TraitsB, Outputs, Epilogue; kPhases; kBlocksPerSm; kIsFallback;
// kSplitK; kStored, the columns that the epilogue takes together.
#include "common/vector.cuh"
#include "common/run_if_flag.cuh"
#include "common/split_k.cuh"
#include "gemm/simt_mainloop.cuh"
#include "gemm/mma/layout.cuh"

using Word = TraitsA::Word;

struct Phase {
    mma::OperandView<TraitsA> a;
    mma::OperandView<TraitsB> b;
    Outputs outputs;
    Word k, k_per_split;
};
struct Phases { Phase items[kPhases]; };

// Of the largest stride phase. Partials are [phase][split][batch][row][column], in whole tiles.
struct Counts {
    u32 column_tiles, row_tiles, batches, splits;

    PRIMS_INLINE u32 columns() const { return column_tiles * kTileN; }
    PRIMS_INLINE u32 rows() const { return row_tiles * kTileM; }
    PRIMS_INLINE u32 offset(u32 split, u32 batch, u32 row, u32 column) const {
        return (((blockIdx.y * splits + split) * batches + batch) * rows() + row) * columns() + column;
    }
};

// Rows of A and columns of B past the edge repeat the last ones, and nobody stores their results.
template <class Traits, int kExtent, int kRead>
struct Loader : TileLoader<kExtent, kRead> {
    using Base = TileLoader<kExtent, kRead>;
    using Base::kPasses, Base::start, Base::vecs;
    using Element = typename Traits::Element;
    using View = mma::OperandView<Traits>;

    const Element* data;
    const View& view;
    mma::Position<Word> rows[kPasses];
    u32 next_k;

    PRIMS_INLINE Loader(const Element* data, const View& view, u32 batch, u32 first_mn, u32 first_k)
        : data(data), view(view), next_k(first_k) {
        const mma::Position<Word> corner = view.origin + view.batch(batch);
        const u32 last_mn = view.mn.count() - (kRead == kVectorsAlongMn ? kVectorSize : 1);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass)
            rows[pass] = corner + view.mn(minimum(first_mn + start(pass).mn, last_mn));
    }

    template <bool kIsPartial>
    PRIMS_INLINE void load(u32 count) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const u32 k = start(pass).k;
            const mma::Position<Word> first = rows[pass] + view.k(next_k + k);
            vecs[pass] = {};
            if constexpr (Traits::kVector == kVectorSize && !Traits::kIsOnes) {
                if ((!kIsPartial || k < count) & view.is_inside(first.key))
                    vecs[pass] = vector::unpack<Real>(vector::load<kVectorSize>(data + view.source(first)));
            } else {
#pragma unroll
                for (int i = 0; i < kVectorSize; ++i) {
                    const auto position =
                        Traits::kEvenTiles ? first + view.k.step() * i : rows[pass] + view.k(next_k + k + i);
                    if ((!kIsPartial || k + i < count) & view.is_inside(position.key))
                        vecs[pass][i] = Traits::kIsOnes ? Real(1) : convert<Real>(data[view.source(position)]);
                }
            }
#pragma unroll
            for (int i = 0; Traits::kConjugates && i < kVectorSize; ++i) vecs[pass][i] = conjugate(vecs[pass][i]);
        }
        next_k += count;
    }
};

PRIMS_INLINE void store_results(const Epilogue& epilogue, const Outputs& outputs, u32 batch, u32 row, u32 column,
                                const Vec& results) {
#pragma unroll
    for (int first = 0; first < kVectorSize; first += kStored) {
        const auto [at, exists] = outputs.locate<kStored>(batch, row, column + first);
        Array<Real, kStored> stored;
#pragma unroll
        for (int i = 0; i < kStored; ++i) stored[i] = results[first + i];
        if (exists) finish_run(epilogue, at, stored, kStored);
    }
}

PRIMS_INLINE void compute_tile(const TraitsA::Element* a, const TraitsB::Element* b, const Phase& phase, Counts counts,
                               Real* partials, const Epilogue& epilogue, u32 number, Real* stages) {
    const u32 tiles = counts.column_tiles * counts.row_tiles, tile = number % tiles;
    const u32 batch = number / tiles % counts.batches, split = number / tiles / counts.batches;
    const u32 top = tile / counts.column_tiles * kTileM, left = tile % counts.column_tiles * kTileN;
    if (top >= phase.a.mn.count() || left >= phase.b.mn.count()) return;

    ThreadRow acc[kThreadTile] = {};
    if (const u32 first = split * phase.k_per_split; first < phase.k)
        mainloop(acc, Loader<TraitsA, kTileM, kReadA>(a, phase.a, batch, top, first),
                 Loader<TraitsB, kTileN, kReadB>(b, phase.b, batch, left, first),
                 minimum(phase.k - first, phase.k_per_split), stages);

    for_each_result(acc, stages, [&](u32 row, u32 column, const Vec& results) {
        if constexpr (kSplitK) store_vector(partials + counts.offset(split, batch, top + row, left + column), results);
        else store_results(epilogue, phase.outputs, batch, top + row, left + column, results);
    });
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
prims_conv_tiled(const TraitsA::Element* a, const TraitsB::Element* b, PRIMS_GRID_CONSTANT Phases phases, Counts counts,
                 Real* partials, Epilogue epilogue, FallbackFlags flags) {
    __shared__ __attribute__((aligned(16))) Real stages[2 * kStageSize];
    if (!flags.lets_it_run<kThreads, kIsFallback>()) return;
    const u32 count = counts.column_tiles * counts.row_tiles * counts.batches * counts.splits;
    for (u32 number = blockIdx.x; number < count; number += gridDim.x) {
        compute_tile(a, b, phases.items[kPhases == 1 ? 0 : blockIdx.y], counts, partials, epilogue, number, stages);
        if (!kIsFallback) return;
        sync_block();
    }
}

extern "C" __global__ void __launch_bounds__(kThreads)
prims_split_k_reduce(PRIMS_GRID_CONSTANT Phases phases, Counts counts, const Real* partials, Epilogue epilogue,
                     FallbackFlags flags) {
    if (!flags.lets_it_run<kThreads, kIsFallback>()) return;
    const Phase& phase = phases.items[blockIdx.y];
    const u32 size = counts.batches * counts.rows() * counts.columns(), step = gridDim.x * kThreads * kVectorSize;
    for (u32 first = (blockIdx.x * kThreads + threadIdx.x) * kVectorSize; first < size; first += step) {
        const u32 rest = first / counts.columns(), column = first % counts.columns();
        const u32 batch = rest / counts.rows(), row = rest % counts.rows();
        if (row >= phase.a.mn.count() || column >= phase.b.mn.count()) continue;
        const Real* own = partials + counts.offset(0, batch, row, column);
        const Vec sums = split_k::sum<kVectorSize, 16>(own, size, counts.splits);
        store_results(epilogue, phase.outputs, batch, row, column, sums);
    }
}
