// Matmul on the plain arithmetic units, in f32 or f64.
//
// A block owns a tile of dst, and each thread a patch of it in registers. The factors pass through two stages of shared
// memory, converted and with the sum's index outermost, so that one 16-byte read gives a thread a run of its rows or
// columns. The next stage is in flight from global memory, and the next step's runs from shared memory, during every
// step's multiply-adds. A small tile keeps its block busy by cutting each stage into slices, whose sums meet at the
// end.
//
// Generated: A and B (the factors that give the tile its rows and its columns, at dst's rank), Epilogue, Tiles; Real;
// kRowAxis and kColumnAxis; the tile's constants; kReadA and kReadB; kStoresRuns; kIsGuarded.
#include "common/reduce.cuh"
#include "common/space.cuh"

using At = Tiles::At;

constexpr int kRun = 16 / sizeof(Real);
using Run = Array<Real, kRun>;

constexpr int kThreadsM = kTileM / kPatch, kThreadsN = kTileN / kPatch, kSliceThreads = kThreadsM * kThreadsN;
constexpr int kSlices = kThreads / kSliceThreads, kSteps = kTileK / kSlices, kPatchRuns = kPatch / kRun;
static_assert(kSlices * kSliceThreads == kThreads && kThreadsM % 2 == 0, "patches must tile the block");
static_assert(kSteps * kSlices == kTileK && kSteps % kRun == 0, "a slice is a whole number of runs deep");

// How a factor is read. Its lines are the tile's rows or columns.
enum Read {
    kVectorsAlongK,
    kVectorsAcrossLines,
    kElementsAlongK,  // neighbouring lanes take neighbouring k
    kElementsAcrossLines,
};

// A place in a factor that moves along the sum. Any accessor can keep it as an index.
template <class Factor, int kAxis, bool kHasAddresses = (kBits<typename Factor::Element> >= 8)>
struct Cursor {
    At at;

    PRIMS_INLINE void seek(const Factor&, const At& start) { at = start; }
    PRIMS_INLINE void advance(const Factor&, u32 terms) { at[kAxis] += terms; }
    PRIMS_INLINE Run run(const Factor& factor) const { return factor.template load_run<Real, kRun>(at, kRun); }
    PRIMS_INLINE Real element(const Factor& factor, int ahead) const {
        At there = at;
        there[kAxis] += ahead;
        return factor.template load<Real>(there);
    }
};

// A plain tensor needs only a pointer, which spares the loop its 64-bit multiplications.
template <class T, int kRank, class Storage, int kAxis>
struct Cursor<Tensor<T, kRank, Storage>, kAxis, true> {
    using Factor = Tensor<T, kRank, Storage>;
    T* data;

    PRIMS_INLINE void seek(const Factor& factor, const At& start) { data = factor.data + factor.offset(start); }
    PRIMS_INLINE void advance(const Factor& factor, u32 terms) { data += distance(factor, terms); }
    PRIMS_INLINE Run run(const Factor&) const { return Factor{data}.template load_run<Real, kRun>({}, kRun); }
    PRIMS_INLINE Real element(const Factor& factor, int ahead) const {
        return convert<Real>(data[distance(factor, ahead)]);
    }

    static PRIMS_INLINE i64 distance(const Factor& factor, u32 terms) {
        At step = {};
        step[kAxis] = terms;
        return factor.offset(step);
    }
};

// One factor's way from global memory, through registers, to a stage. Lines past the edge repeat the last ones, whose
// sums nobody stores, so only the sum's index ever needs a test.
template <class Factor, int kLines, int kLineAxis, int kRead>
struct Feed {
    static constexpr int kSumAxis = kRowAxis + kColumnAxis - kLineAxis;
    static constexpr int kPasses = kLines * kTileK / kRun / kThreads;
    static_assert(kPasses * kThreads * kRun == kLines * kTileK, "every thread moves the same number of runs");

    // Up to eight lanes share a line, and the skew sends the runs that they transpose to different banks.
    static constexpr bool kLanesAlongK = kRead == kVectorsAlongK || kRead == kElementsAlongK;
    static constexpr int kLanesPerLine = !kLanesAlongK ? 1 : kTileK / kRun < 8 ? kTileK / kRun : 8;
    static constexpr int kSkew = kLanesAlongK ? 8 / kLanesPerLine * kRun : 0;
    static constexpr int kStageSize = kTileK * kLines + kTileK / kRun * kSkew;
    static PRIMS_INLINE constexpr u32 position(u32 k, u32 line) { return k * kLines + k / kRun * kSkew + line; }

    struct Start { u32 k, line; };
    static PRIMS_INLINE Start start(int pass) {
        const u32 number = threadIdx.x % kThreads + pass * kThreads;
        if constexpr (kRead == kVectorsAcrossLines) return {number / (kLines / kRun), number % (kLines / kRun) * kRun};
        const u32 group = number / kLanesPerLine;
        return {(group / kLines * kLanesPerLine + number % kLanesPerLine) * kRun, group % kLines};
    }

    Cursor<Factor, kSumAxis> cursors[kPasses];
    Run runs[kPasses];

    PRIMS_INLINE Feed(const Factor& factor, const At& corner, i64 lines) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const auto [k, line] = start(pass);
            At at = corner;
            at[kLineAxis] = minimum(corner[kLineAxis] + line, lines - (kRead == kVectorsAcrossLines ? kRun : 1));
            at[kSumAxis] = k;
            cursors[pass].seek(factor, at);
        }
    }

    // Reads the next `depth` terms. The rest of a partial stage is zero.
    template <bool kIsPartial>
    PRIMS_INLINE void load(const Factor& factor, u32 depth) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const u32 k = start(pass).k;
            if constexpr (kRead == kVectorsAlongK || kRead == kVectorsAcrossLines) {
                runs[pass] = !kIsPartial || k < depth ? cursors[pass].run(factor) : Run{};
            } else {
#pragma unroll
                for (int i = 0; i < kRun; ++i)
                    runs[pass][i] = !kIsPartial || k + i < depth ? cursors[pass].element(factor, i) : 0;
            }
            cursors[pass].advance(factor, depth);
        }
    }

    PRIMS_INLINE void store(Real* stage) const {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const auto [k, line] = start(pass);
            if constexpr (kRead == kVectorsAcrossLines) {
                store_vector(stage + position(k, line), runs[pass]);
            } else {
#pragma unroll
                for (int i = 0; i < kRun; ++i) stage[position(k, line) + i * kLines] = runs[pass][i];
            }
        }
    }

    // A patch's runs are spread evenly over the tile, so that neighbouring threads read neighbouring runs.
    static PRIMS_INLINE void read(Run (&patch)[kPatchRuns], const Real* own, int step) {
#pragma unroll
        for (int i = 0; i < kPatchRuns; ++i) patch[i] = load_vector<Run>(own + position(step, i * kLines / kPatchRuns));
    }
};
using FeedA = Feed<A, kTileM, kRowAxis, kReadA>;
using FeedB = Feed<B, kTileN, kColumnAxis, kReadB>;

constexpr int kStageSize = FeedA::kStageSize + FeedB::kStageSize;
static_assert(kSlices == 1 || kThreads * kPatch <= 2 * kStageSize, "the slices' sums meet in the stages");

// Where a thread's patch starts. Lanes i and i ^ 1 share their columns, and i and i ^ 2 their rows, which is what lets
// NVIDIA's shared memory serve a 16-byte read to half a warp at a time rather than a quarter.
struct Place {
    u32 slice, member, row, column;

    static PRIMS_INLINE Place mine() {
        const u32 thread = threadIdx.x % kThreads, member = thread % kSliceThreads, pair = member / 2;
        return {thread / kSliceThreads, member, (pair / kThreadsN * 2 + member % 2) * kRun, pair % kThreadsN * kRun};
    }
};

using PatchRow = Run[kPatchRuns];

PRIMS_INLINE void multiply_add(PatchRow (&sums)[kPatch], const PatchRow& a, const PatchRow& b) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
#pragma unroll
        for (int turn = 0; turn < kPatch; ++turn) {
            const int j = i % 2 ? kPatch - 1 - turn : turn;  // back and forth, so one operand is always the last one's
            sums[i][j / kRun][j % kRun] += a[i / kRun][i % kRun] * b[j / kRun][j % kRun];
        }
    }
}

struct Sizes { i64 rows, columns, length; };

// The partial stage comes first, so that the loop's loads need no test.
PRIMS_INLINE void sum_tile(PatchRow (&sums)[kPatch], const A& a, const B& b, const Sizes& sizes, const At& corner,
                           Real* stages) {
    const Place place = Place::mine();
    const u32 own_a = FeedA::position(place.slice * kSteps, place.row);
    const u32 own_b = FeedB::position(place.slice * kSteps, place.column) + FeedA::kStageSize;
    FeedA feed_a(a, corner, sizes.rows);
    FeedB feed_b(b, corner, sizes.columns);
    PatchRow from_a[2], from_b[2];
    u32 stage = 0;

    const auto publish = [&] {
        feed_a.store(stages + stage);
        feed_b.store(stages + stage + FeedA::kStageSize);
        sync_block();
    };
    const auto read = [&](int step) {
        FeedA::read(from_a[step % 2], stages + stage + own_a, step);
        FeedB::read(from_b[step % 2], stages + stage + own_b, step);
    };
    const auto all_but_last_step = [&] {
#pragma unroll
        for (int step = 0; step < kSteps - 1; ++step) {
            read(step + 1);
            multiply_add(sums, from_a[step % 2], from_b[step % 2]);
        }
    };

    const u32 depth = u64(sizes.length - 1) % kTileK + 1;
    feed_a.load<true>(a, depth);
    feed_b.load<true>(b, depth);
    publish();
    read(0);
#pragma unroll 1
    for (u32 left = u64(sizes.length - 1) / kTileK; left > 0; --left) {
        feed_a.load<false>(a, kTileK);
        feed_b.load<false>(b, kTileK);
        all_but_last_step();
        stage = kStageSize - stage;  // everyone had finished reading it at the last barrier
        publish();
        read(0);
        multiply_add(sums, from_a[1], from_b[1]);
    }
    all_but_last_step();
    multiply_add(sums, from_a[1], from_b[1]);
}

// Leaves the total of one row of the patches with slice `owner`, added in a fixed order.
PRIMS_INLINE void add_slices(PatchRow& sums, const Place& place, u32 owner, Real* shared) {
    const auto slot = [&](u32 slice, int run) {
        return shared + (run * kThreads + slice * kSliceThreads + place.member) * kRun;
    };
    sync_block();
#pragma unroll
    for (int run = 0; run < kPatchRuns; ++run) store_vector(slot(place.slice, run), sums[run]);
    sync_block();
    if (place.slice != owner) return;
#pragma unroll
    for (int run = 0; run < kPatchRuns; ++run) {
#pragma unroll
        for (int other = 1; other < kSlices; ++other) {
            const Run part = load_vector<Run>(slot((owner + other) % kSlices, run));
#pragma unroll
            for (int i = 0; i < kRun; ++i) sums[run][i] += part[i];
        }
    }
}

PRIMS_INLINE void finish_tile(PatchRow (&sums)[kPatch], const Epilogue& epilogue, const Sizes& sizes, const At& corner,
                              Real* shared) {
    const Place place = Place::mine();
#pragma unroll
    for (int row = 0; row < kPatch; ++row) {
        if constexpr (kSlices > 1) add_slices(sums[row], place, row % kSlices, shared);
        At at = corner;
        at[kRowAxis] += place.row + row / kRun * (kTileM / kPatchRuns) + row % kRun;
        if (place.slice != row % kSlices) continue;
#pragma unroll
        for (int run = 0; run < kPatchRuns; ++run) {
            at[kColumnAxis] = corner[kColumnAxis] + place.column + run * (kTileN / kPatchRuns);
            // One test for both edges: under nested ones, NVRTC defers the last steps' sums until it spills.
            if ((at[kRowAxis] >= sizes.rows) | (at[kColumnAxis] >= sizes.columns)) continue;
            const int count = minimum(sizes.columns - at[kColumnAxis], i64(kRun));
            if constexpr (kStoresRuns) {
                finish_run(epilogue, at, sums[row][run], count);
            } else {
#pragma unroll
                for (int i = 0; i < kRun; ++i, ++at[kColumnAxis])
                    if (i < count) finish(epilogue, at, sums[row][run][i]);
            }
        }
    }
}

struct Guard {
    const u32* flags;
    u32 count;

    PRIMS_INLINE bool is_raised() const {
        u32 seen = 0;
#pragma unroll 8
        for (u32 i = threadIdx.x; i < count; i += kThreads) seen |= flags[i];
        return reduce::group(int(seen != 0), reduce::Add(), kThreads) != 0;
    }
};

// A guarded grid is small, so that it costs little when it has nothing to do, and its blocks take many tiles each.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
matmul_tiled(A a, B b, Epilogue epilogue, Tiles tiles, Sizes sizes, Guard guard) {
    __shared__ __attribute__((aligned(16))) Real stages[2 * kStageSize];
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (kIsGuarded && !guard.is_raised()) return;

    for (u32 tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
        At corner = tiles.locate(tile);
        corner[kRowAxis] *= kTileM;
        corner[kColumnAxis] *= kTileN;
        PatchRow sums[kPatch] = {};
        sum_tile(sums, a, b, sizes, corner, stages);
        finish_tile(sums, epilogue, sizes, corner, stages);
        if (!kIsGuarded) return;
        sync_block();
    }
}
