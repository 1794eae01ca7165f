// Direct convolution, wgrad. "conv/direct/direct.cuh" describes the method.
//
// A block takes one step, which is its index along z. Each thread accumulates that step's weights over its tiles, and
// the block reduces its workers in a fixed order. That gives one split-K partial.
//
// Generated, beside what that header lists: DiffDst, Epilogue, BiasEpilogue; kHasBias; kSplitsInFlight.
#include "common/split_k.cuh"
#include "conv/direct/direct.cuh"

// A thread's accumulators are [tap][input][output], and then the bias's. A partial is [tap][input][channel of dst],
// and then a row for the bias.
constexpr int kWeightAccs = kUnrolledTaps * kPairs, kAccs = kWeightAccs + (kHasBias ? kOutputs : 0);
constexpr int kPartialRows = kTaps * kGroupInputs + kHasBias;
using Accumulators = Acc[kAccs];
using LiveGradients = Acc[kLiveSize][kOutputs];

// A thread tile of diff_dst, in flight.
struct Gradients {
    using TileWindow =
        Window<DiffDst, OutputAxis<Z>, OutputAxis<Y>, OutputAxis<X>, kOutputPitch, kOutputChannels, kOutputColumns>;
    TileWindow::Row rows[kOutputs / kOutputChannels][TileWindow::kRows] = {};

    PRIMS_INLINE void load(const DiffDst& diff_dst, const ThreadTile& tile, u32 channel, const Sizes& sizes) {
#pragma unroll
        for (int own = 0; own < kOutputs; own += kOutputChannels) {
            const TileWindow window(diff_dst, tile.image, channel + own, tile.origin, sizes.output);
#pragma unroll
            for (int row = 0; row < TileWindow::kRows; ++row) rows[own / kOutputChannels][row] = window.load(row);
        }
    }

    // Makes them the last of the live ones, and adds them to the bias's accumulators.
    PRIMS_INLINE void enter(LiveGradients& live, Accumulators& acc) const {
#pragma unroll
        for (int i = 0; i < kLiveSize * kOutputs; ++i) {
            const int position = i / kOutputs, own = i % kOutputs, fresh = position - (kLiveSize - kTileSize);
            if (fresh < 0) {
                live[position][own] = live[position + kTileSize][own];
            } else {
                const TileWindow::Row& row = rows[own / kOutputChannels][fresh / X::kTile];
                live[position][own] = TileWindow::value(row, fresh % X::kTile, own % kOutputChannels);
                if (kHasBias) acc[kAccs - kOutputs + own] += live[position][own];
            }
        }
    }
};

PRIMS_INLINE void mac_step(Accumulators& acc, const InputWindow& window, RowPrefetch& prefetch,
                           const LiveGradients& live) {
    for_each_product(window, prefetch, [&](int position, int tap, int pair, Acc x) {
        mac(acc[(tap * kInputs + pair % kInputs) * kOutputs + pair / kInputs], kIsConjugated<Input> ? conjugate(x) : x,
            live[position][pair / kInputs]);
    });
}

PRIMS_INLINE void mac_tile(Accumulators& acc, const Input& input, const DiffDst& diff_dst, const Worker& worker,
                           const ThreadTile& tile, const Sizes& sizes) {
    Point first;
    const bool reads = tile.find_window(first, blockIdx.z, sizes);
    if (!reads && !kHasBias) return;
    Gradients gradients;
    LiveGradients live;
    gradients.load(diff_dst, tile, worker.channel, sizes);
    gradients.enter(live, acc);
    if (!reads) return;
    const InputWindow window(input, tile.image, worker.input_channel(blockIdx.z), first, sizes.input);
    RowPrefetch prefetch(window);
    mac_step(acc, window, prefetch, live);
}

// `tile` is the newest of the live ones. Before the strip's start and after its end, zeros enter in its place.
PRIMS_INLINE void mac_strip(Accumulators& acc, const Input& input, const DiffDst& diff_dst, const Worker& worker,
                            ThreadTile tile, const Sizes& sizes) {
    static_assert(!kHasStrips || StripAxis::kTile == 1, "gradients enter one at a time");
    constexpr int kLag = StripAxis::kLive - 1;
    int& origin = tile.origin[kFirstAxis];
    const int start = origin, end = tile.strip_end(sizes);
    InputWindow window = strip_window(input, worker, tile, sizes);
    const int moves = warmup_moves(window);
    origin -= (moves + 1) * StripAxis::kOutputsPerMove;
    window.move(-moves * StripAxis::kInputsPerMove);

    const auto next = [&] {
        Gradients gradients;
        origin += StripAxis::kOutputsPerMove;
        if (u32(origin - start) < u32(end - start)) gradients.load(diff_dst, tile, worker.channel, sizes);
        return gradients;
    };
    Gradients first[kLag + 1];
#pragma unroll
    for (int i = 0; i <= kLag; ++i) first[i] = next();
    RowPrefetch prefetch(window);
    LiveGradients live = {};
#pragma unroll
    for (int i = 0; i < kLag; ++i) first[i].enter(live, acc);

    Gradients newest = first[kLag];
#pragma unroll 1
    while ((origin < end + kLag * StripAxis::kOutputsPerMove) & !window.is_past_the_end()) {
        newest.enter(live, acc);
        newest = next();
        mac_step(acc, window, prefetch, live);
        window.move(StripAxis::kInputsPerMove);
    }
#pragma unroll 1
    for (; kHasBias && origin < end; newest = next()) newest.enter(live, acc);
}

// The accumulators pass through shared memory a few at a time. One thread adds up each for all the workers.
PRIMS_INLINE void store_partial(const Accumulators& acc, Acc* partial, u32 channels) {
    constexpr int kAtOnce = minimum(kAccs, (sizeof(Acc) > 8 ? 2048 : 4096) / kThreads);
    constexpr int kPitch = kThreads + (kChannelsFirst ? 1 : 32 / kOutputs);  // so that readers use all the banks
    static_assert(kAtOnce % kOutputs == 0, "a round takes whole rows of the partial");
    __shared__ Acc shared[kAtOnce * kPitch];
#pragma unroll
    for (int first = 0; first < kAccs; first += kAtOnce) {
        const int count = minimum(kAtOnce, kAccs - first);
        if (first > 0) sync_block();
#pragma unroll
        for (int i = 0; i < count; ++i) shared[i * kPitch + threadIdx.x] = acc[first + i];
        sync_block();
        for (u32 number = threadIdx.x; number < count * kChannelLanes; number += kThreads) {
            const u32 own = number % kBlockChannels, row = number / kBlockChannels;
            const Acc* terms = shared + (row * kOutputs + own % kOutputs) * kPitch;
            Acc total = 0;
#pragma unroll 8
            for (int worker = 0; worker < kWorkers; ++worker) total += terms[Worker::thread(own / kOutputs, worker)];

            const u32 own_row = first / kOutputs + row, channel = blockIdx.x * kBlockChannels + own;
            const Tap tap = {blockIdx.z / kInputSteps, own_row / kInputs};
            const u32 input = blockIdx.z % kInputSteps * kInputs + own_row % kInputs;
            const bool is_bias = kHasBias && own_row == kWeightAccs / kOutputs;
            if (channel < channels && (is_bias ? blockIdx.z == 0 : tap.exists()))
                partial[(is_bias ? kPartialRows - 1 : tap.number() * kGroupInputs + input) * channels + channel] = total;
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
prims_direct_wgrad(Input input, DiffDst diff_dst, Acc* partials, Sizes sizes) {
    const Worker worker = Worker::mine();
    let_next_kernel_start();
    wait_for_previous_kernel();
    Accumulators acc = {};
    const u32 count = worker.channel < sizes.channels ? sizes.tile_count : 0;
#pragma unroll 1
    for (u32 number = worker.first_tile(); number < count; number += Worker::tile_stride()) {
        if constexpr (kHasStrips) mac_strip(acc, input, diff_dst, worker, ThreadTile::locate(number, sizes), sizes);
        else mac_tile(acc, input, diff_dst, worker, ThreadTile::locate(number, sizes), sizes);
    }
    store_partial(acc, partials + u64(blockIdx.y) * kPartialRows * sizes.channels, sizes.channels);
}

extern "C" __global__ void prims_split_k_reduce(const Acc* partials, split_k::BlockTeams<1> teams, u32 channels,
                                                Epilogue epilogue, BiasEpilogue bias_epilogue) {
    const u32 row = teams.element() / channels, channel = teams.element() % channels;
    const u32 tap = kReversesTaps ? kTaps - 1 - row / kGroupInputs : row / kGroupInputs;
    auto at = WeightsIndex::index(channel, row % kGroupInputs, tap);
    for (i64& coordinate : at.items) coordinate = computed_here(coordinate);
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Acc sum = teams.sum<kSplitsInFlight>(partials);
    if (!teams.has_element()) return;
    if (kHasBias && row == kPartialRows - 1) finish(bias_epilogue, decltype(bias_epilogue.output)::At{channel}, sum);
    else finish(epilogue, at, sum);
}
