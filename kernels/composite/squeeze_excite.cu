// Squeeze-and-excitation in one launch: the mean of each channel of an image, two small dense layers on those, and an
// expression of the image and that gate. A cluster takes an image. Its blocks divide the pixels among them, and then
// the outputs of each layer, and exchange their shares through distributed shared memory.
//
// Generated: T; kThreads; for the layers First and Second, an Epilogue and kRun, the weights in one access; Expression.
#include "arch/sm90_ptx.cuh"
#include "composite/squeeze_excite.cuh"

using namespace prims::hopper;
using namespace prims::squeeze_excite;

constexpr int kInFlight = 4;  // vectors of a thread

struct Image {
    const T* data;
    u32 pixels, channels, blocks;
};

// The part of `count` things that a block of the cluster takes.
struct Share {
    u32 begin, end;

    PRIMS_INLINE Share(u32 count, u32 rank, u32 blocks)
        : begin(minimum(count, rank * ceil_div(count, blocks))), end(minimum(count, begin + ceil_div(count, blocks))) {}
};

PRIMS_INLINE f32 from_rank(const f32* value, u32 rank) {
    return load_shared<f32, 1, true>(map_to_rank(__cvta_generic_to_shared(value), rank))[0];
}

template <int kRun, int kRank, class Epilogue>
struct Layer {
    const T* weights;
    Epilogue epilogue;
    u32 inputs, outputs, team;  // the neighbouring lanes that share an output

    PRIMS_INLINE void prefetch(u32 rank, u32 blocks) const {
        const Share share(outputs, rank, blocks);
        constexpr u32 kLine = 128 / sizeof(T);
        for (u32 at = share.begin * inputs + threadIdx.x * kLine; at < share.end * inputs; at += kThreads * kLine)
            prefetch_to_l2(weights + at);
    }

    // Every block ends with all of the outputs in `y`. It writes only its own share of `own`.
    PRIMS_INLINE void run(const f32* x, f32* own, f32* y, u32 image, u32 rank, u32 blocks) const {
        const Share share(outputs, rank, blocks);
        for (u32 first = share.begin; first < share.end; first += kThreads / team) {
            const u32 wanted = first + threadIdx.x / team, output = minimum(wanted, share.end - 1);
            f32 sum = 0;
#pragma unroll 4
            for (u32 k = threadIdx.x % team * kRun; k < inputs; k += team * kRun) {
                const auto w = vector::unpack<f32>(vector::load<kRun>(weights + output * inputs + k));
                const auto values = vector::unpack<f32>(vector::load<kRun>(x + k));
#pragma unroll
                for (int i = 0; i < kRun; ++i) sum += w[i] * values[i];
            }
            Index<kRank> at = {};
            at[0] = image, at[1] = output;
            const f32 finished = epilogue.apply(Array<f32, 1>{reduce::wave(sum, reduce::Add(), team)}, at, 1)[0];
            if (wanted < share.end && threadIdx.x % team == 0) own[output] = finished;
        }
        sync_cluster();
        for (u32 i = threadIdx.x; i < outputs; i += kThreads) y[i] = from_rank(own + i, i / ceil_div(outputs, blocks));
        sync_block();
    }
};

using First = Layer<kFirstRun, kFirstRank, FirstEpilogue>;
using Second = Layer<kSecondRun, kSecondRank, SecondEpilogue>;

extern "C" __global__ void __launch_bounds__(kThreads, 1)
prims_squeeze_excite_kernel(Image image, First first, Second second, Expression expression) {
    const u32 channels = image.channels, blocks = image.blocks, rank = blockIdx.x % blocks, number = blockIdx.x / blocks;
    // What other blocks read is never overwritten, so one barrier serves each exchange.
    f32* const sums = dynamic_shared<f32>();
    f32 *const all = sums + kThreads * kChannels, *const gates = all + channels, *const own_gates = gates + channels;
    f32 *const hidden = own_gates + channels, *const own_hidden = hidden + first.outputs;

    // A thread keeps to one vector of channels, and takes every `rows`-th pixel.
    const u32 vectors = channels / kChannels, rows = kThreads / vectors, row = threadIdx.x / vectors;
    const u32 channel = threadIdx.x % vectors * kChannels;
    const Share pixels(image.pixels, rank, blocks);
    const u32 begin = row < rows ? pixels.begin + row : pixels.end;
    const i64 origin = i64(number) * image.pixels * channels + channel;
    first.prefetch(rank, blocks), second.prefetch(rank, blocks);
    pdl_prologue();

    Array<f32, kChannels> sum = {};
    for (u32 pixel = begin; pixel < pixels.end; pixel += kInFlight * rows) {
        Vector<T, kChannels> loaded[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
            if (pixel + i * rows < pixels.end)
                loaded[i] = vector::load<kChannels>(image.data + origin + i64(pixel + i * rows) * channels);
#pragma unroll
        for (int i = 0; i < kInFlight * kChannels; ++i) sum[i % kChannels] += convert<f32>(loaded[i / kChannels][i % kChannels]);
    }
    // Each round adds up four rows of sums.
    f32* const own = sums + threadIdx.x * kChannels;
    vector::store(own, vector::pack<f32>(sum));
    for (u32 count = rows; count > 1; count = ceil_div(count, 4u)) {
        sync_block();
        const u32 kept = ceil_div(count, 4u);
        if (row >= kept) continue;
        for (u32 other = kept; row + other < count; other += kept) {
            const auto more = vector::unpack<f32>(vector::load<kChannels>(own + other * channels));
#pragma unroll
            for (int i = 0; i < kChannels; ++i) sum[i] += more[i];
        }
        vector::store(own, vector::pack<f32>(sum));
    }
    sync_cluster();
    for (u32 i = threadIdx.x; i < channels; i += kThreads) {
        f32 total = 0;
        for (u32 other = 0; other < blocks; ++other) total += from_rank(sums + i, other);
        all[i] = total / image.pixels;
    }
    sync_block();

    first.run(all, own_hidden, hidden, number, rank, blocks);
    second.run(hidden, own_gates, gates, number, rank, blocks);
    arrive_at_cluster();

    // From the last pixel, since those are the likeliest to be still in the cache.
    const auto gate = vector::unpack<f32>(vector::load<kChannels>(gates + channel));
#pragma unroll 2
    for (int left = begin < pixels.end ? ceil_div(pixels.end - begin, rows) : 0; left > 0; --left)
        expression(fused::RunLoop<kChannels, At>{{origin + i64(begin + (left - 1) * rows) * channels, gate}});
    wait_for_cluster();  // no block may exit before all have read its shared memory
}
