// A 1 x 1 convolution and a depthwise one, on channels-last images. The tensor between them stays in shared memory.
//
// A block takes a tile of dst, and a few chunks of kChannels channels. For each it computes the middle under the tile,
// halo included, on the matrix cores, with all of K in shared memory. Then a thread filters patches of kRun channels,
// with its taps in registers. Several blocks share an SM, so that one's loads overlap another's arithmetic.
//
// Generated: Src, Weights, Taps; First and Second, the epilogues; Atom; Middle, a type; kThreads, kBlocksPerSm;
// kChannels; kSharesSrc, unless a block has one chunk; kRun; and for the rows (H) and the columns (W),
// kFilter, kStride and kPatch.
#include "arch/mma_atoms.cuh"
#include "common/divisor.cuh"
#include "common/vector.cuh"

constexpr int kTaps = kFilterH * kFilterW, kTiles = kChannels / Atom::kSize, kRuns = kChannels / kRun;
constexpr int kWindowH = (kPatchH - 1) * kStrideH + kFilterH, kWindowW = (kPatchW - 1) * kStrideW + kFilterW;
constexpr int kMiddlePitch = kChannels + 16 / sizeof(Middle);  // the 8 rows of an MMA tile start in different banks
constexpr int kPerCopy = 16 / sizeof(Src::Element);

using Dst = decltype(Second::output)::Element;

struct Sizes {
    int inputs, channels, height, width, dst_height, dst_width, top, left;
    int tile_height, tile_width, tile_channels;
    u32 pixels;  // of the middle under a whole tile, rounded up to MMA tiles
    u32 pitch;   // bytes of a row of src or of the weights: whole steps of K, and 16 against bank conflicts
    Divisor tiles_c, tiles_w, tiles_h, middle_width, copies, patches_w;
};

struct Tile {
    u32 image;
    int channel, y, x;  // its corner in dst
    u32 pixels;         // of the middle that it needs, rounded up to MMA tiles

    // Where a pixel of the middle lies in the image.
    PRIMS_INLINE Array<int, 2> locate(u32 pixel, const Sizes& sizes) const {
        const int column = sizes.middle_width.take(pixel);
        return {y * kStrideH - sizes.top + int(pixel), x * kStrideW - sizes.left + column};
    }
};

PRIMS_INLINE bool is_inside(const Array<int, 2>& at, const Sizes& sizes) {
    return u32(at[0]) < u32(sizes.height) & u32(at[1]) < u32(sizes.width);
}

// The tile's rows of the weights, and then its pixels of src. A thread keeps to one 16-byte piece of the rows.
PRIMS_INLINE void start_loads(mma::AsyncCopies& copies, const Src& src, const Weights& weights, const Tile& tile,
                              const Sizes& sizes, u8* rows) {
    u32 first = threadIdx.x;
    const u32 piece = sizes.copies.take(first), step = sizes.copies.divide(kThreads);
    const bool has_k = piece * kPerCopy < sizes.inputs;
    const u32 k = has_k ? piece * kPerCopy : 0;
    if (first >= step) return;
    for (u32 row = first; row < sizes.tile_channels; row += step) {
        const u32 channel = minimum(tile.channel + int(row), sizes.channels - 1);
        const auto* from = weights.data + weights.offset({channel, k, 0, 0});
        copies.start<16>(rows + row * sizes.pitch + 16 * piece, from, has_k);
    }
    const auto* image = src.data + src.offset({tile.image, k, 0, 0});
    u8* to = rows + (sizes.tile_channels + first) * sizes.pitch + 16 * piece;
    for (u32 pixel = first; pixel < tile.pixels; pixel += step, to += step * sizes.pitch) {
        const auto at = tile.locate(pixel, sizes);
        const bool exists = has_k & is_inside(at, sizes);
        copies.start<16>(to, image + (exists ? at[0] * int(src.strides[2]) + at[1] * int(src.strides[3]) : 0), exists);
    }
}

// The padding of the depthwise convolution is 0, whatever the first epilogue would make of it.
PRIMS_INLINE void pointwise(const First& first, const Tile& tile, const Sizes& sizes, const u8* src,
                            const u8* weights, Middle* middle) {
    const u32 lane = lane_id();
    for (u32 corner = threadIdx.x / kLanes * Atom::kSize; corner < tile.pixels;
         corner += kThreads / kLanes * Atom::kSize) {
        Array<Atom::Accumulators, kTiles> acc = {};
        for (u32 k = 0; k + 16 < sizes.pitch; k += Atom::kStepBytes) {
            const auto from = [&](const u8* rows, u32 top) {
                return [=, &sizes](u32 row, u32 byte) { return rows + (top + row) * sizes.pitch + k + byte; };
            };
            const auto a = Atom::read<false, false>(lane, from(src, corner));
#pragma unroll
            for (int n = 0; n < kTiles; ++n)
                Atom::multiply(acc[n], a, Atom::read<true, false>(lane, from(weights, n * Atom::kSize)));
        }
#pragma unroll
        for (int slot = 0; slot < Atom::kSlots; slot += Atom::kVector) {
            const u32 pixel = corner + Atom::row(lane, slot);
            const auto at = tile.locate(pixel, sizes);
            const bool exists = is_inside(at, sizes);
#pragma unroll
            for (int n = 0; n < kTiles; ++n) {
                const int channel = n * Atom::kSize + Atom::column(lane, slot);
                Array<Atom::Acc, Atom::kVector> sums;
#pragma unroll
                for (int i = 0; i < Atom::kVector; ++i) sums[i] = Atom::finish(acc[n][slot + i]);
                const Index<4> index = {tile.image, minimum(tile.channel + channel, sizes.channels - Atom::kVector),
                                        exists ? at[0] : 0, exists ? at[1] : 0};
                auto stored = vector::pack<Middle>(first.apply(sums, index, Atom::kVector));
#pragma unroll
                for (auto& word : stored.words) word = exists ? word : 0;
                vector::store(middle + pixel * kMiddlePitch + channel, stored);
            }
        }
    }
}

// Products of 8-bit integers, and their sums over a filter, are exact in f32 too.
PRIMS_INLINE void depthwise(const Second& second, const Tile& tile, const Sizes& sizes, const f32* shared_taps,
                            const Middle* middle) {
    const int channel = threadIdx.x % kRuns * kRun;
    if (tile.channel + channel >= sizes.channels || threadIdx.x >= kThreads / kRuns * kRuns) return;
    Array<Array<f32, kRun>, kTaps> taps;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
        taps[tap] = load_vector<Array<f32, kRun>>(shared_taps + tap * kChannels + channel);

#pragma unroll 1
    for (u32 patch = threadIdx.x / kRuns;; patch += kThreads / kRuns) {
        u32 rest = patch;
        const int x = sizes.patches_w.take(rest) * kPatchW, y = rest * kPatchH;
        if (y >= sizes.tile_height || tile.y + y >= sizes.dst_height) return;
        const Middle* row = middle + (y * kStrideH * sizes.middle_width.size + x * kStrideW) * kMiddlePitch + channel;
        Array<Array<f32, kRun>, kPatchH * kPatchW> sums = {};
#pragma unroll
        for (int h = 0; h < kWindowH; ++h, row += sizes.middle_width.size * kMiddlePitch) {
#pragma unroll
            for (int w = 0; w < kWindowW; ++w) {
                const auto values = vector::unpack<f32>(vector::load<kRun>(row + w * kMiddlePitch));
#pragma unroll
                for (int output = 0; output < kPatchH * kPatchW; ++output) {
                    const int r = h - output / kPatchW * kStrideH, s = w - output % kPatchW * kStrideW;
                    if (r < 0 || r >= kFilterH || s < 0 || s >= kFilterW) continue;
#pragma unroll
                    for (int i = 0; i < kRun; ++i) sums[output][i] += values[i] * taps[r * kFilterW + s][i];
                }
            }
        }

        // Every epilogue comes before the first store, which would make the compiler load the bias again.
        const auto index = [&](int output, int last_y, int last_x) -> Index<4> {
            return {tile.image, u32(tile.channel + channel), u32(minimum(tile.y + y + output / kPatchW, last_y)),
                    u32(minimum(tile.x + x + output % kPatchW, last_x))};
        };
        Array<Vector<Dst, kRun>, kPatchH * kPatchW> finished;
#pragma unroll
        for (int output = 0; output < kPatchH * kPatchW; ++output) {
            const Index<4> at = index(output, sizes.dst_height - 1, sizes.dst_width - 1);
            finished[output] = vector::pack<Dst>(second.apply(sums[output], at, kRun));
        }
        const auto& dst = second.output;
        Dst* const corner = dst.data + dst.offset(index(0, sizes.dst_height, sizes.dst_width));
#pragma unroll
        for (int output = 0; output < kPatchH * kPatchW; ++output) {
            const int down = output / kPatchW, right = output % kPatchW;
            if (tile.y + y + down < sizes.dst_height & tile.x + x + right < sizes.dst_width)
                vector::store(corner + down * dst.strides[2] + right * dst.strides[3], finished[output]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, PRIMS_CUDA ? kBlocksPerSm : 1)
    prims_pointwise_depthwise(Src src, Weights weights, Taps taps, First first, Second second, Sizes sizes) {
    Tile tile = {blockIdx.x};
    tile.channel = sizes.tiles_c.take(tile.image) * sizes.tile_channels;
    tile.x = sizes.tiles_w.take(tile.image) * sizes.tile_width;
    tile.y = sizes.tiles_h.take(tile.image) * sizes.tile_height;
    const u32 patches = ceil_div(u32(minimum(sizes.tile_height, sizes.dst_height - tile.y)), kPatchH);
    const u32 height = (patches * kPatchH - 1) * kStrideH + kFilterH;
    tile.pixels = ceil_div(height * sizes.middle_width.size, Atom::kSize) * Atom::kSize;
    f32* const shared_taps = dynamic_shared<f32>();
    Middle* const middle = reinterpret_cast<Middle*>(shared_taps + kTaps * sizes.tile_channels);
    u8* const rows = reinterpret_cast<u8*>(middle + sizes.pixels * kMiddlePitch);
    pdl_prologue();

    mma::AsyncCopies copies;
    start_loads(copies, src, weights, tile, sizes, rows);
    copies.end_group();
    for (int own = threadIdx.x; own < sizes.tile_channels; own += kThreads) {
        const u32 channel = minimum(tile.channel + own, sizes.channels - 1);
        f32* const to = shared_taps + own / kChannels * kTaps * kChannels + own % kChannels;
#pragma unroll
        for (int i = 0; i < kTaps; ++i) to[i * kChannels] = taps.load<f32>({channel, 0, i / kFilterW, i % kFilterW});
    }
    copies.wait<0>();

    const int count = kSharesSrc ? minimum(sizes.tile_channels, sizes.channels - tile.channel) : 1;
#pragma unroll 1
    for (int done = 0; done < count; done += kChannels, tile.channel += kChannels) {
        sync_block();
        pointwise(first, tile, sizes, rows + sizes.tile_channels * sizes.pitch, rows + done * sizes.pitch, middle);
        sync_block();
        depthwise(second, tile, sizes, shared_taps + done * kTaps, middle);
    }
}
