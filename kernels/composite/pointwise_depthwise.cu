// A 1 x 1 convolution and a depthwise one, on channels-last images. The tensor between them stays in shared memory.
//
// A block takes a tile of dst, and kChannels of its channels. It computes the middle under that tile, halo included,
// on the matrix cores, with all of K in shared memory. Then each thread filters patches of kRun channels, with its taps
// in registers. Several blocks share an SM, so that one's loads overlap another's arithmetic.
//
// Generated: Src, Weights, Taps; First and Second, the epilogues; Atom; Middle, a type; kThreads, kBlocksPerSm;
// kChannels; kRun; and for the rows (H) and the columns (W), kFilter, kStride and kPatch.
#include "arch/mma_atoms.cuh"
#include "common/divisor.cuh"
#include "common/vector.cuh"

constexpr int kTaps = kFilterH * kFilterW, kTiles = kChannels / Atom::kSize, kRuns = kChannels / kRun;
constexpr int kWindowH = (kPatchH - 1) * kStrideH + kFilterH, kWindowW = (kPatchW - 1) * kStrideW + kFilterW;
constexpr int kMiddlePitch = kChannels + 16 / sizeof(Middle);  // the 8 rows of an MMA tile start in different banks
constexpr int kPerCopy = 16 / sizeof(Src::Element);

struct Sizes {
    int inputs, channels, height, width, dst_height, dst_width, top, left;
    int tile_height, tile_width;
    u32 pixels;  // of the middle under a tile, rounded up to MMA tiles
    u32 pitch;   // bytes of a row of src or of the weights: whole steps of K, and 16 against bank conflicts
    Divisor chunks, tiles_w, tiles_h, middle_width, copies, patches_w;
};

struct Tile {
    u32 image;
    int channel, y, x;  // its corner in dst

    // Where a pixel of the middle lies in the image.
    PRIMS_INLINE Array<int, 2> locate(u32 pixel, const Sizes& sizes) const {
        const int column = sizes.middle_width.take(pixel);
        return {y * kStrideH - sizes.top + int(pixel), x * kStrideW - sizes.left + column};
    }
};

PRIMS_INLINE bool is_inside(const Array<int, 2>& at, const Sizes& sizes) {
    return u32(at[0]) < u32(sizes.height) & u32(at[1]) < u32(sizes.width);
}

PRIMS_INLINE void load_factors(const Src& src, const Weights& weights, const Tile& tile, const Sizes& sizes, u8* rows) {
    mma::AsyncCopies copies;
    for (u32 copy = threadIdx.x; copy < (kChannels + sizes.pixels) * sizes.copies.size; copy += kThreads) {
        u32 row = copy;
        const int piece = sizes.copies.take(row), k = piece * kPerCopy;
        bool exists = k < sizes.inputs;
        const void* from;
        if (row < kChannels) {
            exists &= tile.channel + int(row) < sizes.channels;
            from = weights.data + (exists ? weights.offset({tile.channel + row, k, 0, 0}) : 0);
        } else {
            const auto at = tile.locate(row - kChannels, sizes);
            exists &= is_inside(at, sizes);
            from = src.data + (exists ? src.offset({tile.image, k, u32(at[0]), u32(at[1])}) : 0);
        }
        copies.start<16>(rows + row * sizes.pitch + 16 * piece, from, exists);
    }
    copies.end_group();
    copies.wait<0>();
}

// The padding of the depthwise convolution is 0, whatever the first epilogue would make of it.
PRIMS_INLINE void pointwise(const First& first, const Tile& tile, const Sizes& sizes, const u8* rows, Middle* middle) {
    const u32 lane = lane_id();
    for (u32 corner = threadIdx.x / kLanes * Atom::kSize; corner < sizes.pixels;
         corner += kThreads / kLanes * Atom::kSize) {
        Array<Atom::Accumulators, kTiles> acc = {};
        for (u32 k = 0; k + 16 < sizes.pitch; k += Atom::kStepBytes) {
            const auto from = [&](u32 top) {
                return [=, &sizes](u32 row, u32 byte) { return rows + (top + row) * sizes.pitch + k + byte; };
            };
            const auto a = Atom::read<false, false>(lane, from(kChannels + corner));
#pragma unroll
            for (int n = 0; n < kTiles; ++n)
                Atom::multiply(acc[n], a, Atom::read<true, false>(lane, from(n * Atom::kSize)));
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
        u32 down = patch;
        const int x = sizes.patches_w.take(down) * kPatchW, y = down * kPatchH;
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
#pragma unroll
        for (int output = 0; output < kPatchH * kPatchW; ++output) {
            const u32 dst_y = tile.y + y + output / kPatchW, dst_x = tile.x + x + output % kPatchW;
            if (dst_y < u32(sizes.dst_height) & dst_x < u32(sizes.dst_width))
                vector::finish(second, Index<4>{tile.image, u32(tile.channel + channel), dst_y, dst_x}, sums[output]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, PRIMS_CUDA ? kBlocksPerSm : 1)
    prims_pointwise_depthwise(Src src, Weights weights, Taps taps, First first, Second second, Sizes sizes) {
    Tile tile = {blockIdx.x};
    tile.channel = sizes.chunks.take(tile.image) * kChannels;
    tile.x = sizes.tiles_w.take(tile.image) * sizes.tile_width;
    tile.y = sizes.tiles_h.take(tile.image) * sizes.tile_height;
    f32* const shared_taps = dynamic_shared<f32>();
    Middle* const middle = reinterpret_cast<Middle*>(shared_taps + kTaps * kChannels);
    u8* const rows = reinterpret_cast<u8*>(middle + sizes.pixels * kMiddlePitch);
    pdl_prologue();

    Array<f32, ceil_div(kTaps * kChannels, kThreads)> own;  // they arrive while the factors do
#pragma unroll
    for (int i = 0; i < sizeof(own) / sizeof(f32); ++i) {
        const u32 index = threadIdx.x + i * kThreads, tap = minimum(index / kChannels, kTaps - 1u);
        const int channel = minimum(int(tile.channel + index % kChannels), sizes.channels - 1);
        own[i] = taps.load<f32>({channel, 0, tap / kFilterW, tap % kFilterW});
    }
    load_factors(src, weights, tile, sizes, rows);
#pragma unroll
    for (int i = 0; i < sizeof(own) / sizeof(f32); ++i)
        if (const u32 index = threadIdx.x + i * kThreads; index < kTaps * kChannels) shared_taps[index] = own[i];
    sync_block();
    pointwise(first, tile, sizes, rows, middle);
    sync_block();
    depthwise(second, tile, sizes, shared_taps, middle);
}
