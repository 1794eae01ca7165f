// Direct convolution, fprop and dgrad. "conv/direct/direct.cuh" describes the method.
//
// A block converts the weights of its channels into shared memory once, and then loops over thread tiles. If the whole
// filter is one step, the weights stay in registers.
//
// Generated, beside what that header lists: Weights, Epilogue; kIsFprop; kWeightsPitch.
#include "conv/direct/direct.cuh"

// A tap's weights are [vector][lane][kWeightVector], so that the lanes' reads are contiguous. The pitch has one
// spare vector, which spreads the writes over the banks.
constexpr int kWeightVector = kPairs < 4 ? kPairs : 4;
static_assert(kWeightsPitch == kPairs * kChannelLanes + kWeightVector, "the launch sizes shared memory by this");

PRIMS_INLINE u32 weight_offset(u32 step, u32 tap, u32 lane, u32 pair) {
    const u32 vector = pair / kWeightVector * kChannelLanes + lane;
    return (step * kUnrolledTaps + tap) * kWeightsPitch + vector * kWeightVector + pair % kWeightVector;
}

// A thread keeps to one tap of many filters, so that most of an address is worked out only once.
PRIMS_INLINE void load_weights(Acc* shared, const Weights& weights, u32 channels) {
    constexpr u32 kFilters = kBlockChannels * kGroupInputs;
    constexpr u32 kTapThreads = minimum(kTaps, kThreads), kFiltersAtOnce = kThreads / kTapThreads;
    constexpr u32 kBatch = minimum(ceil_div(kFilters, kFiltersAtOnce), 16u);  // loads in flight
    const u32 first_filter = threadIdx.x / kTapThreads;
#pragma unroll 1
    for (u32 tap = threadIdx.x % kTapThreads; tap < kTaps && first_filter < kFiltersAtOnce; tap += kTapThreads) {
        const u32 stored_tap = kReversesTaps ? kTaps - 1 - tap : tap;
        const auto [rolled, unrolled] = Tap::split(tap);
#pragma unroll 1
        for (u32 batch = 0; batch < kFilters; batch += kBatch * kFiltersAtOnce) {
            Acc values[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                const u32 filter = first_filter + batch + i * kFiltersAtOnce, input = filter % kGroupInputs;
                const u32 output = minimum(blockIdx.x * kBlockChannels + filter / kGroupInputs, channels - 1);
                const u32 in_dst = kIsFprop ? output : output / kGroupOutputs * kGroupInputs + input;
                const u32 in_src = kIsFprop ? input : output % kGroupOutputs;
                values[i] = weights.load<Acc>(WeightsIndex::index(in_dst, in_src, stored_tap));
            }
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                const u32 filter = first_filter + batch + i * kFiltersAtOnce;
                const u32 own = filter / kGroupInputs, input = filter % kGroupInputs;
                if (own < kBlockChannels)
                    shared[weight_offset(rolled * kInputSteps + input / kInputs, unrolled, own / kOutputs,
                                         own % kOutputs * kInputs + input % kInputs)] = values[i];
            }
        }
    }
    sync_block();
}

struct StepWeights {
    using WeightVector = Array<Acc, kWeightVector>;
    WeightVector vectors[kUnrolledTaps][kPairs / kWeightVector];
    u32 rolled_tap;

    PRIMS_INLINE bool has(u32 tap) const { return Tap{rolled_tap, tap}.exists(); }

    PRIMS_INLINE void read(const Acc* shared, u32 step, u32 lane) {
        rolled_tap = step / kInputSteps;
#pragma unroll
        for (int tap = 0; tap < kUnrolledTaps; ++tap)
#pragma unroll
            for (int pair = 0; pair < kPairs; pair += kWeightVector)
                if (has(tap))
                    vectors[tap][pair / kWeightVector] =
                        load_vector<WeightVector>(shared + weight_offset(step, tap, lane, pair));
    }
};

using LiveAcc = Acc[kLiveSize][kOutputs];

PRIMS_INLINE void mac_step(LiveAcc& acc, const InputWindow& window, RowPrefetch& prefetch, const StepWeights& weights) {
    for_each_product(window, prefetch, [&](int position, int tap, int pair, Acc x) {
        if (!weights.has(tap)) return;
        mac(acc[position][pair / kInputs], x, weights.vectors[tap][pair / kWeightVector][pair % kWeightVector]);
    });
}

PRIMS_INLINE At index_of(u32 image, u32 channel, const Point& origin, const Point& offset) {
    At at = {image, channel};
#pragma unroll
    for (int axis = kFirstAxis; axis < 3; ++axis) at[2 + axis - kFirstAxis] = i64(u32(origin[axis])) + offset[axis];
    return at;
}

// The epilogue runs on all vectors before the first is stored, or each store would hold up the next one's operand
// loads. A vector beyond the image's edge takes the operands of the image's corner.
PRIMS_INLINE void store_tile(const LiveAcc& acc, const Epilogue& epilogue, const ThreadTile& tile, u32 channel,
                             const Sizes& sizes) {
    constexpr int kVector = kOutputChannels * kOutputColumns, kVectors = kTileSize * kOutputs / kVector;
    decltype(epilogue.apply(Array<Acc, kVector>(), At(), kVector)) finished[kVectors];
    At indices[kVectors];
    bool exists[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
        const int own = v % (kOutputs / kOutputChannels) * kOutputChannels;
        const int position = v / (kOutputs / kOutputChannels) * kOutputColumns;
        const int z = position / X::kTile / Y::kTile, y = position / X::kTile % Y::kTile, x = position % X::kTile;
        indices[v] = index_of(tile.image, channel + own, tile.origin, {z * Z::kGap, y * Y::kGap, x * X::kGap});
        exists[v] = OutputAxis<Z>::exists(tile.origin[0], z, sizes.output[0]) &
                      OutputAxis<Y>::exists(tile.origin[1], y, sizes.output[1]) &
                      OutputAxis<X>::exists(tile.origin[2], x, sizes.output[2]);
        Array<Acc, kVector> values;
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = acc[position + i / kOutputChannels][own + i % kOutputChannels];
        finished[v] = epilogue.apply(values, exists[v] ? indices[v] : At{tile.image, channel + own}, kVector);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
        if (exists[v]) epilogue.output.store_run(indices[v], finished[v], kVector);
}

// `tile` is the oldest of the live ones, and complete after each window.
PRIMS_INLINE void mac_strip(const Input& input, const StepWeights& weights, const Epilogue& epilogue,
                            const Worker& worker, ThreadTile tile, const Sizes& sizes) {
    int& origin = tile.origin[kFirstAxis];
    const int start = origin, end = tile.strip_end(sizes);
    InputWindow window = strip_window(input, worker, tile, sizes);
    const int moves = warmup_moves(window);
    origin -= moves * StripAxis::kOutputsPerMove;
    window.move(-moves * StripAxis::kInputsPerMove);

    // Shifting the accumulators is free in the first loop: each one's next FMA writes another register.
    LiveAcc acc = {};
    const auto advance = [&] {
        if (origin >= start) store_tile(acc, epilogue, tile, worker.channel, sizes);
        origin += StripAxis::kOutputsPerMove;
#pragma unroll
        for (int i = 0; i < kLiveSize * kOutputs; ++i) {
            const int from = i / kOutputs + kTileSize;
            acc[i / kOutputs][i % kOutputs] = from < kLiveSize ? acc[from][i % kOutputs] : Acc(0);
        }
    };
    RowPrefetch prefetch(window);
#pragma unroll 1
    for (; (origin < end) & !window.is_past_the_end(); advance()) {
        mac_step(acc, window, prefetch, weights);
        window.move(StripAxis::kInputsPerMove);
    }
#pragma unroll 1
    while (origin < end) advance();
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
prims_direct_fprop_dgrad(Input input, Weights weights, Epilogue epilogue, Sizes sizes) {
    Acc* shared = dynamic_shared<Acc>();
    const Worker worker = Worker::mine();
    epilogue.output.strides[1 + kAxes] = kOutputPitch;  // as it was, but now offsets along a row are constants
    let_next_kernel_start();
    wait_for_previous_kernel();
    load_weights(shared, weights, sizes.channels);
    if (worker.channel >= sizes.channels) return;

    StepWeights own;
    if (kSteps == 1) own.read(shared, 0, worker.lane);
#pragma unroll 1
    for (u32 number = worker.first_tile(); number < sizes.tile_count; number += Worker::tile_stride()) {
        const ThreadTile tile = ThreadTile::locate(number, sizes);
        if constexpr (kHasStrips) {
            mac_strip(input, own, epilogue, worker, tile, sizes);
        } else {
            LiveAcc acc = {};
#pragma unroll 1
            for (int step = 0; step < kSteps; ++step) {
                Point first;
                if (!tile.find_window(first, step, sizes)) continue;
                const InputWindow window(input, tile.image, worker.input_channel(step), first, sizes.input);
                RowPrefetch prefetch(window);
                if (kSteps > 1) own.read(shared, step, worker.lane);
                mac_step(acc, window, prefetch, own);
            }
            store_tile(acc, epilogue, tile, worker.channel, sizes);
        }
    }
}
