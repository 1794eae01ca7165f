// The multistage tensor-core GEMM: a software-pipelined mainloop over an MMA atom, with workspace split-K.
//
// Generated: Atom; TraitsA and TraitsB, each with its Loader; Outputs; Epilogue; the tile kTileM x kTileN x kTileK on
// kWarpsM x kWarpsN warps; kStages stages of shared memory and kPrefetch k-tiles in registers; kStoreVector, the
// outputs that a thread finishes together; kPhases; kPromotes; kSplitK; Offsets, which are Absent unless the batches
// are the groups of "gemm/groups.cuh".
//
// A launch holds up to kPhases contractions over the same tensors, such as the stride phases of a dgrad.
#include "common/split_k.cuh"
#include "gemm/groups.cuh"
#include "gemm/mma/loaders.cuh"

using namespace prims::mma;
using Word = TraitsA::Word;
using Acc = Atom::Acc;

constexpr bool kIsGrouped = kIsGiven<Offsets>;
constexpr int kThreads = kWarpsM * kWarpsN * kLanes;
constexpr int kWarpM = kTileM / kWarpsM, kWarpN = kTileN / kWarpsN;
constexpr int kMmaTilesM = kWarpM / Atom::kSize, kMmaTilesN = kWarpN / Atom::kSize;
constexpr int kSteps = kTileK * sizeof(TraitsA::Element) / Atom::kStepBytes;
static_assert(kMmaTilesM * Atom::kSize * kWarpsM == kTileM && kMmaTilesN * Atom::kSize * kWarpsN == kTileN);
static_assert(kSteps >= 2, "the next step's fragments are read while this one's are multiplied");

// mma.sync gives a lane two neighbouring columns of every eight. The rows of a K-major B can go to shared memory in any
// order, and in the right one those pairs make up whole vectors of the output, which then need no staging.
constexpr bool kEmitsDirectly =
    Atom::kVector == 2 && kStoreVector >= 4 && TraitsB::kKMajor && kWarpN % (4 * kStoreVector) == 0;

template <bool kIsB>
struct TileShape {
    static constexpr int kMn = kIsB ? kTileN : kTileM, kWarpMn = kIsB ? kWarpN : kWarpM, kK = kTileK;
    static constexpr int kThreads = ::kThreads, kPrefetch = ::kPrefetch;

    static PRIMS_INLINE u32 warp_mn() {
        const u32 warp = threadIdx.x / kLanes;
        return (kIsB ? warp % kWarpsN : warp / kWarpsN) * kWarpMn;
    }

    // The row or column of the block's tile that shared memory holds in this place.
    static PRIMS_INLINE u32 source(u32 place) {
        if constexpr (!kIsB || !kEmitsDirectly) return place;
        const u32 within = place % (4 * kStoreVector);
        return place - within + within % 8 / 2 * kStoreVector + within / 8 * 2 + within % 2;
    }
};

using LoaderA = TraitsA::Loader<TraitsA, TileShape<false>, Atom>;
using LoaderB = TraitsB::Loader<TraitsB, TileShape<true>, Atom>;
using WarpAccumulators = Atom::Accumulators[kMmaTilesM][kMmaTilesN];
using Vec = Array<Acc, kStoreVector>;
static_assert(kStages * (LoaderA::kStageBytes + LoaderB::kStageBytes) <= kSharedBytes);
static_assert(kStages >= 2 || !(LoaderA::kIsAsync || LoaderB::kIsAsync), "an asynchronous copy needs a free stage");

struct Phase {
    OperandView<TraitsA> a;
    OperandView<TraitsB> b;
    Outputs outputs;
    Word k_tiles, k_tiles_per_split;
};

// The order of the blocks. Those that run together cover a group of columns, so that they share both operands in L2.
struct Rasterization {
    enum { kNearBatch, kColumnInGroup, kRow, kGroup, kSplit, kFarBatch, kModes };
    ModeSizes<u32, kModes> order;
    PRIMS_INLINE u32 size(int mode) const { return order.modes[mode].size; }
};

// The partial accumulators of split-K, as [phase][split][batch][row][column].
struct Partials {
    Acc* data;
    u32 splits, batches, rows, vectors_per_row;

    PRIMS_INLINE Acc* at(u32 split, u32 batch, u32 row, u32 column) const {
        const u32 all_rows = ((blockIdx.y * splits + split) * batches + batch) * rows + row;
        return data + all_rows * vectors_per_row * kStoreVector + column;
    }
    PRIMS_INLINE u32 split_stride() const { return batches * rows * vectors_per_row * kStoreVector; }
};

// NVIDIA's instructions accumulate 8-bit floats in fewer bits than f32 has. So with kPromotes they take only this many
// steps, 128 of K, before the CUDA cores add those to the real accumulators.
constexpr int kStepsPerPromotion = kSteps < 4 ? kSteps : 4;

PRIMS_INLINE void promote(WarpAccumulators& recent, WarpAccumulators& acc) {
#pragma unroll
    for (int mma_tile = 0; mma_tile < kMmaTilesM * kMmaTilesN; ++mma_tile) {
        const int i = mma_tile / kMmaTilesN, j = mma_tile % kMmaTilesN;
#pragma unroll
        for (int slot = 0; slot < Atom::kSlots; ++slot) acc[i][j][slot] += recent[i][j][slot];
        recent[i][j] = Atom::Accumulators{};
    }
}

// The next step's fragment of A takes the registers of this one's, once that has been multiplied. This leaves room for
// a warp tile of 80 x 64. Fragments that are gathered or rounded, and AMD's, take too long to arrive for it.
constexpr bool kReadsALate = PRIMS_SM && sizeof(TraitsA::Element) <= 2;

// Shared memory holds kStages k-tiles, with one barrier for each k-tile unless there is only one stage. That barrier
// comes before the k-tile's last MMA, which hides the first read of the next one.
PRIMS_INLINE void mainloop(LoaderA& a, LoaderB& b, u32 tiles, WarpAccumulators& acc) {
    AsyncCopies copies;
    auto request = [&](u32 tile, u32 stage, int part, int parts) {
        a.request(tile, stage, part, parts, tile < tiles, copies);
        b.request(tile, stage, part, parts, tile < tiles, copies);
        if (part == parts - 1) copies.end_group();
    };
    auto land = [&](u32 tile, u32 stage, int slot) {
        if constexpr (kStages == 1) sync_shared();
        a.store(stage, slot);
        b.store(stage, slot);
        keep_order();
        a.refill(tile + kPrefetch, slot);
        b.refill(tile + kPrefetch, slot);
        copies.wait<maximum(kStages - 2, 0)>();
        sync_shared();  // the tile has arrived, and the one before it has been read
    };
    Array<Atom::Fragment, kMmaTilesM> next_a;
    Array<Atom::Fragment, kMmaTilesN> next_b;
    auto read_a = [&](u32 stage, int step, int i) {
        next_a[i] = a.fragment<false>(stage, step, TileShape<false>::warp_mn(), i);
    };
    auto read = [&](u32 stage, int slot, int step, bool with_a = !kReadsALate) {
#pragma unroll
        for (int i = 0; i < (with_a ? kMmaTilesM : 0); ++i) read_a(stage, step, i);
        next_b = b.read<true, kMmaTilesN>(stage, slot, step, TileShape<true>::warp_mn());
    };

#pragma unroll
    for (int tile = 0; tile < kStages - 1; ++tile) request(tile, tile, 0, 1);
#pragma unroll
    for (int slot = 0; slot < kPrefetch; ++slot) {
        a.prime(slot);
        b.prime(slot);
        keep_order();
    }
    land(0, 0, 0);
    read(0, 0, 0, true);

    u32 stage = 0, free_stage = kStages - 1;
    auto multiply_tile = [&](u32 tile, int slot) {
        WarpAccumulators recent = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            const auto current_a = next_a;
            const auto current_b = next_b;
            if (step < kSteps - 1) {
                read(stage, slot, step + 1);
                request(tile + kStages - 1, free_stage, step, kSteps - 1);
            } else {
                free_stage = stage;
                stage = stage == kStages - 1 ? 0 : stage + 1;
                land(tile + 1, stage, (slot + 1) % kPrefetch);
                read(stage, (slot + 1) % kPrefetch, 0);
            }
            keep_order();
#pragma unroll
            for (int i = 0; i < kMmaTilesM; ++i) {
#pragma unroll
                for (int turn = 0; turn < kMmaTilesN; ++turn) {
                    const int j = i % 2 ? kMmaTilesN - 1 - turn : turn;  // back and forth, to reuse an operand
                    Atom::multiply(kPromotes ? recent[i][j] : acc[i][j], current_a[i], current_b[j]);
                }
                if (kReadsALate) read_a(stage, (step + 1) % kSteps, i);
            }
            if (kPromotes && (step + 1) % kStepsPerPromotion == 0) promote(recent, acc);
            keep_order();
            b.release(tile, slot, step);
        }
    };

    // Whole rounds of the slots come first: an exit from the middle of one would hide how many loads are in flight.
    u32 tile = 0;
#pragma unroll 1
    for (; tile + kPrefetch <= tiles; tile += kPrefetch) {
#pragma unroll
        for (int slot = 0; slot < kPrefetch; ++slot) multiply_tile(tile + slot, slot);
    }
#pragma unroll
    for (int slot = 0; slot < kPrefetch - 1; ++slot) {
        if (tile + slot < tiles) multiply_tile(tile + slot, slot);
    }
    copies.wait<0>();
}

// Vectors of accumulators, and where they lie in the block's tile.
template <int N>
struct Staged {
    u32 rows[N], columns[N];
    Vec acc[N];
};

// Passes a warp's accumulators through shared memory, a strip of kStripN columns at a time, so that neighbouring lanes
// get neighbouring vectors. `emit` takes several at once, so that what it loads for them is in flight together.
template <class Emit>
PRIMS_INLINE void stage_and_emit(const WarpAccumulators& acc, Emit emit) {
    constexpr int kPitch = kStripN + kStripPadding, kStripsPerRow = kWarpN / kStripN, kPiece = minimum(kStoreVector, 4);
    constexpr int kAcross = gcd(kStripN / kStoreVector, kLanes), kDown = kLanes / kAcross;
    constexpr int kRowPasses = Atom::kSize / kDown, kPasses = kRowPasses * kStripN / kStoreVector / kAcross;
    constexpr int kTogether = gcd(kPasses, kStoreVector == 8 ? 2 : 4), kUnrolled = kPasses <= 2 * kTogether ? 2 : 1;
    static_assert(kRowPasses * kDown == Atom::kSize, "every lane has a vector in every pass");
    static_assert(kThreads / kLanes * Atom::kSize * kPitch * sizeof(Acc) <= kSharedBytes);
    using Piece = Array<Acc, kPiece>;

    sync_shared();  // the stages are free
    const u32 lane = threadIdx.x % kLanes;
    Acc* strip = dynamic_shared<Acc>() + threadIdx.x / kLanes * Atom::kSize * kPitch;
    // Lanes that read vectors of eight would use only every other 16 bytes, so half of them find their pieces swapped.
    auto at = [&](u32 row, u32 column) { return strip + row * kPitch + (column ^ (row ^ column / 32) % 2 * 4); };

#pragma unroll
    for (int number = 0; number < kMmaTilesM * kStripsPerRow; ++number) {
        const int i = number / kStripsPerRow, left = number % kStripsPerRow * kStripN;
#pragma unroll
        for (int j = 0; j < kStripN / Atom::kSize; ++j) {
            const auto& mma_tile = acc[i][left / Atom::kSize + j];
#pragma unroll
            for (int slot = 0; slot < Atom::kSlots; slot += Atom::kVector) {
                Array<Acc, Atom::kVector> vec;
#pragma unroll
                for (int e = 0; e < Atom::kVector; ++e) vec[e] = Atom::finish(Acc(mma_tile[slot + e]));
                store_vector(at(Atom::row(lane, slot), j * Atom::kSize + Atom::column(lane, slot)), vec);
            }
        }
        sync_warp();
#pragma unroll kUnrolled
        for (int first = 0; first < kPasses; first += kTogether) {
            Staged<kTogether> vecs;
#pragma unroll
            for (int r = 0; r < kTogether; ++r) {
                const u32 pass = first + r, row = lane / kAcross + pass % kRowPasses * kDown;
                const u32 column = (lane % kAcross + pass / kRowPasses * kAcross) * kStoreVector;
                Array<Piece, kStoreVector / kPiece> pieces;
#pragma unroll
                for (int p = 0; p < kStoreVector / kPiece; ++p)
                    pieces[p] = load_vector<Piece>(at(row, column + p * kPiece));
                vecs.rows[r] = TileShape<false>::warp_mn() + i * Atom::kSize + row;
                vecs.columns[r] = TileShape<true>::warp_mn() + left + column;
                vecs.acc[r] = bit_cast<Vec>(pieces);
            }
            emit(vecs);
        }
        sync_warp();
    }
}

// With kEmitsDirectly, four lanes have four neighbouring vectors of a row, and of the row eight below it.
template <class Emit>
PRIMS_INLINE void emit_directly(const WarpAccumulators& acc, Emit emit) {
    constexpr int kSpan = 4 * kStoreVector, kSpans = kWarpN / kSpan;
    const u32 lane = threadIdx.x % kLanes;
#pragma unroll
    for (int number = 0; number < kMmaTilesM * kSpans; ++number) {
        const int i = number / kSpans, left = number % kSpans * kSpan;
        Staged<2> vecs;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            vecs.rows[r] = TileShape<false>::warp_mn() + i * Atom::kSize + Atom::row(lane, 2 * r);
            vecs.columns[r] = TileShape<true>::warp_mn() + left + lane % 4 * kStoreVector;
#pragma unroll
            for (int e = 0; e < kStoreVector; ++e)
                vecs.acc[r][e] = acc[i][left / Atom::kSize + e / 4][e / 2 % 2 * 4 + 2 * r + e % 2];
        }
        emit(vecs);
    }
}

template <class Output, class At, class Run>
PRIMS_INLINE void store_if(bool exists, const Output& output, const At& at, const Run& run) {
    if (exists) output.store_run(at, run, kStoreVector);
}

#if PRIMS_CUDA
// A predicated store. The compiler would branch around it and its address, and so compute them one by one.
template <class T, int kRank, int kAxis, u32 kVarying, class At, class Run>
PRIMS_INLINE void store_if(bool exists, Tensor<T, kRank, Runs<kAxis, kVector, kVarying>> output, const At& at,
                           const Run& run) {
    if constexpr (kBits<T> * kStoreVector == 128) {
        T* to = output.data + output.offset(at);
        Bits<4> words;
        output.data = reinterpret_cast<T*>(&words);
        output.store_run({}, run, kStoreVector);
        store_global_if(exists, to, words);
    } else if (exists) {
        output.store_run(at, run, kStoreVector);
    }
}
#endif

extern "C" __global__ void PRIMS_MMA_BOUNDS
prims_contract(const TraitsA::Element* a, const TraitsB::Element* b, PRIMS_GRID_CONSTANT Array<Phase, kPhases> phases,
               Rasterization raster, Partials partials, Epilogue epilogue, Offsets offsets) {
    let_next_kernel_start();
    const Phase& phase = phases[kPhases == 1 ? 0 : blockIdx.y];
    const auto block = raster.order.coordinates(blockIdx.x);
    u32 batch = block[Rasterization::kNearBatch] + block[Rasterization::kFarBatch];  // one of the two is always 0
    u32 row = block[Rasterization::kRow] * kTileM;
    const u32 group = block[Rasterization::kGroup] * raster.size(Rasterization::kColumnInGroup);
    const u32 column = (group + block[Rasterization::kColumnInGroup]) * kTileN;
    u32 rows = phase.outputs.rows.count;
    const u32 columns = phase.outputs.columns.count;
    GroupTile tile = {};
    if constexpr (kIsGrouped) {
        wait_for_previous_kernel();
        tile = find_group_tile<kTileM>(offsets, batch, block[Rasterization::kRow], rows, phase.k_tiles * kTileK);
        batch = tile.group, row = tile.row, rows = tile.end_row;
    }
    if (row >= rows || column >= columns) return;
    if (tile.is_rest) {
        return for_each_in_tile<kTileM, kTileN>(tile, column, columns, [&](u32 i, u32 j) {
            epilogue.output.store(phase.outputs.locate<1>(batch, i, j).at, tile.filling);
        });
    }

    const u32 split = kSplitK ? block[Rasterization::kSplit] : 0;
    const u32 first = minimum(split * u32(phase.k_tiles_per_split), u32(phase.k_tiles));
    const u32 last = minimum(first + u32(phase.k_tiles_per_split), u32(phase.k_tiles));
    u8* stages = dynamic_shared();
    const u32 first_k = kIsGrouped ? tile.first_k : first * kTileK, end_k = kIsGrouped ? tile.end_k : last * kTileK;
    LoaderA loader_a(a, phase.a, {batch, row, first_k, end_k, tile.gathered_rows, rows}, stages);
    LoaderB loader_b(b, phase.b, {batch, column, first_k, end_k}, stages + kStages * LoaderA::kStageBytes);
    WarpAccumulators acc = {};
    wait_for_previous_kernel();
    mainloop(loader_a, loader_b, kIsGrouped ? ceil_div(end_k - first_k, kTileK) : last - first, acc);

    const auto emit = [&](const auto& vecs) {
        constexpr int kCount = sizeof(vecs.acc) / sizeof(Vec);
        if constexpr (kSplitK) {
#pragma unroll
            for (int r = 0; r < kCount; ++r) {
                const u32 i = row + vecs.rows[r], j = column + vecs.columns[r];
                if (i < rows && j < columns) store_vector(partials.at(split, batch, i, j), vecs.acc[r]);
            }
        } else {
            Outputs::Vec targets[kCount];
            decltype(epilogue.apply(Vec{}, targets[0].at, kStoreVector)) values[kCount];
#pragma unroll
            for (int r = 0; r < kCount; ++r) {
                targets[r] = phase.outputs.locate<kStoreVector>(batch, row + vecs.rows[r], column + vecs.columns[r]);
                values[r] = epilogue.apply(vecs.acc[r], targets[r].at, kStoreVector);
            }
#pragma unroll
            for (int r = 0; r < kCount; ++r) {
                const bool exists = targets[r].exists && (!kIsGrouped || row + vecs.rows[r] < rows);
                store_if(exists, epilogue.output, targets[r].at, values[r]);
            }
        }
    };
    if constexpr (kEmitsDirectly) emit_directly(acc, emit);
    else stage_and_emit(acc, emit);
}

extern "C" __global__ void
prims_split_k_reduce(PRIMS_GRID_CONSTANT Array<Phase, kPhases> phases, Partials partials, Epilogue epilogue,
                     split_k::WarpTeam team) {
    if constexpr (kSplitK) {
        const Outputs& outputs = phases[kPhases == 1 ? 0 : blockIdx.y].outputs;
        const u32 all_rows = team.output() / partials.vectors_per_row;
        const u32 batch = all_rows / partials.rows, row = all_rows % partials.rows;
        const u32 column = team.output() % partials.vectors_per_row * kStoreVector;
        const bool exists = batch < partials.batches && row < outputs.rows.count && column < outputs.columns.count;

        let_next_kernel_start();
        wait_for_previous_kernel();
        const Vec total = team.sum<kStoreVector, 4>(partials.at(0, batch, row, column), partials.split_stride(),
                                                    exists ? partials.splits : 0);
        const auto target = outputs.locate<kStoreVector>(batch, row, column);
        if (exists && target.exists && team.member() == 0) finish_run(epilogue, target.at, total, kStoreVector);
    }
}
