// A decode step's product: up to eight tokens by K-major or packed weights, whose time is that of reading the weights.
//
// The grid is persistent, and a block sums all of K for one tile of columns after another. A producer warp streams the
// weights by TMA. A stage has two halves, each for four consumer warps: one of the gate and one of the other matrix, or
// without a gate, two stretches of K.
//
// DRAM would idle from the end of one product to the start of the next. So a block takes half an SM, and lets the next
// kernel start when it is nearly done. With PDL, that one fills its stages while it waits.
//
// Generated: what "linear/sm90_spans.cuh" needs; Scale, Zero; kHasScales; kGroupK, their rows of weights up to half a
// stage's; Activation, or Absent; Epilogue; kStages; kIsSettled, if no kernel that may still run writes the weights.
#include "arch/tma_pipeline.cuh"
#include "linear/sm90_spans.cuh"

using namespace prims::hopper;

constexpr bool kIsGated = kIsGiven<Activation>;
constexpr int kHalfWarps = kWarps / 2, kHalfBytes = kHalfWarps * kWarpBytes, kHalfK = kHalfWarps * kWarpK;
constexpr int kStageK = kIsGated ? kHalfK : 2 * kHalfK;
static_assert(kSpan == minimum(kGroupK, kWarpK));

// The scales or zero points of half a stage, as [groups][kRowBytes]. TMA moves 16 bytes at least.
template <class T, bool kExists>
struct Panel {
    static constexpr int kRowBytes = maximum(kTileN * kBits<T> / 8, 16), kColumns = 8 * kRowBytes / kBits<T>;
    static constexpr int kBoxBytes = kExists * kHalfK / kGroupK * kRowBytes, kBytes = ceil_div(kBoxBytes, 128) * 128;

    template <Delivery kHow>
    static PRIMS_INLINE void request(u32 to, const TensorMap& map, u32 column, int group, u32 barrier) {
        if constexpr (kExists) tma_load<kHow, 2>(to, map, {int(column / kColumns * kRowBytes), group}, barrier);
    }

    // Those of the lane's columns at `k`, in the tile that starts at `first`.
    template <class To>
    static PRIMS_INLINE Array<To, kOwn> read(const u8* panel, u32 k, u32 first, To absent) {
        Array<To, kOwn> values = repeated<kOwn>(absent);
#pragma unroll
        for (int j = 0; j < kOwn * kExists; ++j) {
            const u32 column = (kColumns > kTileN ? first % kColumns : 0) + own_column(j);
            const T* row = reinterpret_cast<const T*>(panel + k / kGroupK * kRowBytes);
            if constexpr (kBits<T> == 4) values[j] = convert<To>(T{u8(row[column / 2].bits >> column % 2 * 4)});
            else values[j] = convert<To>(row[column]);
        }
        return values;
    }
};
using Scales = Panel<Scale, kHasScales>;
using Zeros = Panel<Zero, kHasZeros>;
constexpr int kValueBytes = Scales::kBytes + Zeros::kBytes;  // of a half. They lie after the weights of all stages
using Pipeline = TmaPipeline<kStages, 2 * kHalfBytes, 1>;

struct Matrix {
    TensorMap weights, scales, zeros;
};

struct Weights {
    Array<Matrix, 1 + kIsGated> matrices;  // the gate first
    u32 tiles, columns, chunks;            // a tile has a chunk for each stage
    u32 group_shift;                       // which turns the first k of half a stage into its row of scales
};

// A place in the block's sequence of chunks.
struct Cursor {
    u32 tile = blockIdx.x, chunk = 0;

    PRIMS_INLINE bool exists(const Weights& weights) const { return tile < weights.tiles; }

    // Asks for its chunk, and moves on. Both maps of weights count K in pieces of 128 bytes.
    template <Delivery kHow>
    PRIMS_INLINE void request(const Weights& weights, u32 stage = 0, u32 values = 0, u32 barrier = 0) {
#pragma unroll
        for (int half = 0; half < 2; ++half, stage += kHalfBytes, values += kValueBytes) {
            const Matrix& matrix = weights.matrices[kIsGated * half];
            const int place = kIsGated ? chunk : 2 * chunk + half, group = place * kHalfK >> weights.group_shift;
            const Coordinates<3> packed = {0, place * (kHalfBytes / 128), int(tile)};
            const Coordinates<3> k_major = {0, int(tile * kTileN), place * kHalfWarps};
            tma_load<kHow>(stage, matrix.weights, kIsPacked ? packed : k_major, barrier);
            Scales::request<kHow>(values, matrix.scales, tile * kTileN, group, barrier);
            Zeros::request<kHow>(values + Scales::kBytes, matrix.zeros, tile * kTileN, group, barrier);
        }
        if (++chunk == weights.chunks) chunk = 0, tile += gridDim.x;
    }
};

// A block that starts early must not queue its loads in front of those that the running kernel needs to end.
struct Pacing {
    u32 interval;  // clock cycles between requests, until the consumers wake
    u32 ahead;     // chunks that it then prefetches into L2
    int last;      // chunks that are left when the next kernel may start
};

PRIMS_INLINE void produce(const Weights& weights, Pipeline pipeline, u32 values, Pacing pacing, Barrier woken) {
    int left = ceil_div(weights.tiles - blockIdx.x, gridDim.x) * weights.chunks;
    Cursor loaded, prefetched;
    const auto prefetch = [&] { if (prefetched.exists(weights)) prefetched.request<kToCache>(weights); };
    if constexpr (!kIsSettled) {
#pragma unroll 1
        for (int i = 0; i < kStages; ++i) prefetch();
        wait_for_previous_kernel();
    }
#pragma unroll 1
    for (u32 done = 0; loaded.exists(weights); ++done) {
        if (left-- <= pacing.last) let_next_kernel_start();
        if (kIsSettled && done >= 2 && done < kStages) woken.ends_within(0, pacing.interval);
        if (kIsSettled && done == kStages) {
            prefetched = loaded;
#pragma unroll 1
            for (u32 i = 0; i < pacing.ahead && !woken.ends_within(0, pacing.interval); ++i) prefetch();
        }
        const Barrier full = pipeline.acquire(2 * (kHalfBytes + Scales::kBoxBytes + Zeros::kBoxBytes));
        loaded.request<kOnce>(weights, pipeline.data(), values + pipeline.stage() * 2 * kValueBytes, full.address);
        pipeline.advance();
    }
    let_next_kernel_start();
}

// A later kernel's weights, for DRAM to read while the short kernels that come next run.
struct Upcoming {
    const u8* first;
    u32 pieces, piece_bytes;  // of each block

    PRIMS_INLINE void prefetch(Barrier woken) const {
        woken.wait(0);
#pragma unroll 1
        for (u32 i = 0; i < pieces; ++i) prefetch_bulk(first + (i * gridDim.x + blockIdx.x) * piece_bytes, piece_bytes);
    }
};

// Adds a warp's share of a stage. `values` is its half's, and `totals` are the lane's first.
PRIMS_INLINE void accumulate(Sums& acc, const WarpShare& share, const u8* values, const f32* totals, u32 column) {
#pragma unroll
    for (int first = 0; first < kWarpK; first += kSpan) {
        const u32 k = threadIdx.x / kLanes % kHalfWarps * kWarpK + first;
        const auto scales = Scales::read<f32>(values, k, column, 1);
        const auto zeros = Zeros::read<s32>(values + Scales::kBytes, k, column, 0);
        const Sums sums = share.multiply(first, zeros, totals + first / kSpan * kRows);
#pragma unroll
        for (int i = 0; i < 2 * kOwn; ++i) acc[i / 4][i % 4] += scales[i / 2] * sums[i / 4][i % 4];
    }
}

template <class Gate>
PRIMS_INLINE f32 combined(const Gate& activation, f32 first, f32 second) {
    if constexpr (kIsGiven<Gate>) return activation(first) * second;
    else return first + second;
}

extern "C" __global__ void __launch_bounds__(kConsumers + kLanes, 2)
prims_projection(PRIMS_GRID_CONSTANT Weights weights, Tokens tokens, Activation activation, Epilogue epilogue,
                 Pacing pacing, Upcoming upcoming) {
    // Shared memory: the stages, their scales and zero points, the barriers, the tokens.
    extern __shared__ __align__(1024) u8 shared[];
    constexpr int kBarriersAt = Pipeline::kBytes + kStages * 2 * kValueBytes;
    constexpr int kTokensAt = kBarriersAt + Pipeline::kBarrierBytes;
    const u32 base = __cvta_generic_to_shared(shared), warp = warp_index(), lane = threadIdx.x % kLanes;
    Pipeline pipeline(base, base + kBarriersAt);
    __shared__ u64 woken_state;
    const Barrier woken = {u32(__cvta_generic_to_shared(&woken_state))};
    if (threadIdx.x == 0) woken.init(1);
    if (warp == kWarps) pipeline.init(kWarps);
    sync_block();
    if (warp == kWarps) {
        if (elect_one()) produce(weights, pipeline, base + Pipeline::kBytes, pacing, woken), upcoming.prefetch(woken);
        return;
    }

    const u32 rows = tokens.space.count, first_k = warp * kWarpK % kStageK;
    const u32 own_tokens = computed_here(base + kTokensAt + WarpShare::token_offset(rows, tokens.pitch()));
    const u32 own_weights = computed_here(WarpShare::weight_offset());
    const f32* totals = reinterpret_cast<f32*>(shared + kTokensAt + tokens.sums_offset()) + lane % 4 * 2 % kRows;
    const u32 result_row = threadIdx.x / kTileN, result_column = threadIdx.x % kTileN;
    auto result = tokens.locate(result_row);
    const Token* source = tokens.own_row();
    tokens.prefetch(tokens.scale);
    __shared__ f32 units[kRows];
    wait_for_previous_kernel();
    if (threadIdx.x == 0) woken.arrive();
    tokens.stage(source, shared + kTokensAt, units);
    sync_consumers();

    __shared__ f32 partials[2][kWarps][kRows][kTileN];  // a tile's are read while the next one's are written
    WarpShare share = {};
#pragma unroll 1
    for (u32 tile = blockIdx.x, parity = 0; tile < weights.tiles; tile += gridDim.x, parity ^= 1) {
        result[TokenSpace::kRank - 1] = tile * kTileN + result_column;
        const bool has_result = result_row < rows && tile * kTileN + result_column < weights.columns;
        if (has_result) epilogue.prefetch(result);
        Sums acc = {};
#pragma unroll 1
        for (u32 chunk = 0, k = first_k; chunk < weights.chunks; ++chunk, k += kStageK, pipeline.advance()) {
            const u8* values = shared + Pipeline::kBytes + (pipeline.stage() * 2 + warp / kHalfWarps) * kValueBytes;
            pipeline.wait();
            if (k < tokens.length) {
                share.load(pipeline.data() + own_weights, own_tokens + 2 * k);
                accumulate(acc, share, values, totals + k / kSpan * kRows, tile * kTileN);
            }
            sync_warp();
            pipeline.release(pipeline.stage());
        }

#pragma unroll
        for (int i = 0; i < 2 * kOwn; ++i)
            if (const u32 row = lane % 4 * 2 + i % 2; row < kRows)
                partials[parity][warp][row][own_column(i / 2)] = acc[i / 4][i % 4];
        sync_consumers();
        if (!has_result) continue;
        Array<f32, 2> halves = {};
#pragma unroll
        for (int i = 0; i < kWarps; ++i) halves[i / kHalfWarps] += partials[parity][i][result_row][result_column];
        const auto in_units = [&](f32 sum) { return sum * Tokens::kUnit * units[result_row]; };
        finish(epilogue, result, combined(activation, in_units(halves[0]), in_units(halves[1])));
    }
}
