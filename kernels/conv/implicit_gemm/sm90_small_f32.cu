// Small f32 fprop and dgrad in one launch: bf16x6 emulation in registers, with cluster split-K.
//
// At batch 1 there are far too few outputs to give each warpgroup a tile of its own. So all those of a cluster compute
// the same tile, each from its own k-tiles, and reduce in a fixed order through distributed shared memory.
//
// A warpgroup loads its operands into registers and splits each into three bf16 components there. The weights' stay,
// the pixels' go to shared memory, and wgmma takes six of the nine products. If the components cannot hold a value, the
// block starts over on the CUDA cores.
//
// Generated: Epilogue; what "conv/implicit_gemm/sm90_small_f32_loaders.cuh" lists; and
//     kWarpgroups       in a block
//     kComputedPhases   the first stride phases, which have blocks. The others meet no tap
//     kChannelsFirst    pixels are adjacent in the result
//     kSharedBytes
#define PRIMS_WGMMA_TYPES "k16.f32.bf16.bf16"
#include "common/math.cuh"
#include "conv/implicit_gemm/sm90_small_f32_loaders.cuh"
#include "arch/sm90_wgmma.cuh"

using namespace prims::hopper;

constexpr int kThreads = kWarpgroups * kGroupThreads, kMaxSplits = 8, kPrefetchKTiles = 6;

// Shared memory. A warpgroup's three components have a swizzled row for each pixel, whose halves are two stages.
// Partials lie as [channel][position]: first each warpgroup's, then what the blocks of the cluster send to this one.
constexpr int kSwizzleBytes = 128, kComponentBytes = kTile * kSwizzleBytes;
constexpr int kPitch = 4 * (kTile + 8), kAccBytes = kTile * kPitch;  // the padding spreads a fragment over all banks
constexpr int kAccAt = kWarpgroups * 3 * kComponentBytes, kInboxAt = kAccAt + kWarpgroups * kAccBytes;
constexpr int kBarrierAt = kInboxAt + (kTile + kMaxSplits) * kPitch;
static_assert(kBarrierAt + 8 <= kSharedBytes);

using Accumulators = Array<f32, kTile / 2>;
using Components = Array<Array<Array<u32, 2>, 4>, 3>;  // by component, quad, and pair of channels

// Three components that add up to each value. If they cannot, as for a NaN, an infinity or a value near an end of the
// range, the low half of `lost` is no longer 0.
PRIMS_INLINE Components split_bf16(Quads quads, u32& lost) {
    Components split;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        f32 &low = quads[i / 2][i % 2 * 2], &high = quads[i / 2][i % 2 * 2 + 1];
#pragma unroll
        for (int p = 0; p < 2; ++p) {
            const u32 pair = split[p][i / 2][i % 2] = pack2<bf16>(low, high);
            low -= bit_cast<f32>(pair << 16), high -= bit_cast<f32>(pair & 0xffff0000);
        }
        split[2][i / 2][i % 2] = __byte_perm(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
        lost |= bit_cast<u32>(low) | bit_cast<u32>(high);
    }
    return split;
}

// Each 16 bytes of a row have the same pair of channels from four quads in a row.
PRIMS_INLINE void store_pixels(const Components& split, u32 components, int stage, int thread) {
#pragma unroll
    for (int p = 0; p < 3; ++p) {
        const auto at = [&](int row, int piece) {
            return components + p * kComponentBytes + row * kSwizzleBytes + 16 * ((4 * stage + piece) ^ thread % 8);
        };
        const auto& x = split[p];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            if constexpr (kImageVectors)
                store_matrices<false>(at(thread / 32 * 16 + 8 * i + thread % 8, thread % 32 / 8),
                                      {x[2 * i][0], x[2 * i][1], x[2 * i + 1][0], x[2 * i + 1][1]});
            else
                store_shared(at(thread % kTile, thread / kTile * 2 + i),
                             Array<u32, 4>{x[0][i], x[1][i], x[2][i], x[3][i]});
        }
    }
}

// Starts a k-tile's products, from the small terms up.
PRIMS_INLINE void multiply(Accumulators& products, Components& weights, u32 components, int stage) {
    constexpr int kPixelComponent[] = {2, 1, 0, 1, 0, 0}, kWeightComponent[] = {0, 1, 2, 0, 1, 0};
    const u64 corner = matrix_descriptor(components + stage * kSwizzleBytes / 2, 16, 8 * kSwizzleBytes, kSwizzleBytes);
#pragma unroll
    for (int i = 0; i < 12; ++i) fence_registers(weights[i / 4][i % 4]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 12; ++i) {
        const int term = i / 2, half = i % 2;
        const auto &upper = weights[kWeightComponent[term]][half], &lower = weights[kWeightComponent[term]][2 + half];
        wgmma_from_registers<kTile, false>(products, {upper[0], lower[0], upper[1], lower[1]},
                                           corner + (kPixelComponent[term] * kComponentBytes + 32 * half) / 16, i > 0);
    }
    wgmma_commit();
}

struct Warpgroup {
    int index, thread;
    u32 first_k_tile, end_k_tile, k_stride;
    u32 components, acc;  // in shared memory
};

// Leaves the warpgroup's partial in shared memory, and returns whether this thread's can be trusted.
PRIMS_INLINE bool mainloop(const Loader& loader, const Warpgroup& self) {
    Accumulators acc = {};
    u32 lost = 0;
    Loaded loaded = {};
    if (self.first_k_tile < self.end_k_tile) loaded = loader.load(self.first_k_tile);
#pragma unroll 1
    for (u32 k_tile = self.first_k_tile, stage = 0; k_tile < self.end_k_tile; k_tile += self.k_stride, stage ^= 1) {
        store_pixels(split_bf16(loaded.pixels, lost), self.components, stage, self.thread);
        fence_async_proxy();
        Components weights = split_bf16(loaded.weights, lost);
        if (k_tile + self.k_stride < self.end_k_tile) loaded = loader.load(k_tile + self.k_stride);
        named_sync(1 + self.index, kGroupThreads);

        // The tensor cores truncate, so each k-tile's products are promoted: the CUDA cores accumulate them.
        Accumulators products;
        multiply(products, weights, self.components, stage);
        wgmma_wait<0>();
        fence_registers(products);
#pragma unroll
        for (int i = 0; i < kTile / 2; ++i) acc[i] += products[i];
    }
    f32 zero = 0;  // unless a sum overflowed, which one of rounded components may do a little early
#pragma unroll
    for (int i = 0; i < kTile / 2; i += 2) {
        const int channel = AsFragments{self.thread}.row(i / 2 % 2), position = i / 4 * 8 + self.thread % 4 * 2;
        store_shared(self.acc + channel * kPitch + 4 * position, acc[i], acc[i + 1]);
        zero += (acc[i] + acc[i + 1]) * 0;
    }
    return u16(lost) == 0 && zero == 0;
}

PRIMS_INLINE void mainloop_simt(const BlockTile& tile, const Warpgroup& self) {
    const int position = self.thread % kTile;
    const Corner corner = tile.corner(position);
#pragma unroll 1
    for (int channel = self.thread / kTile; channel < kTile; channel += kGroupThreads / kTile) {
        f32 sum = 0;
#pragma unroll 1
        for (u32 k_tile = self.first_k_tile; k_tile < self.end_k_tile; k_tile += self.k_stride) {
            const KTile at = tile.locate(k_tile);
            const Row x = tile.pixel(at, corner), w = tile.weights(at, channel);
#pragma unroll 4
            for (int k = 0; k < (x.exists & w.exists ? minimum(at.channels, kTileK) : 0); ++k)
                sum += tile.image.data[x.offset + k * tile.image.channel_stride] *
                       tile.filter.data[w.offset + k * tile.filter.channel_stride];
        }
        store_shared(self.acc + channel * kPitch + 4 * position, sum);
    }
}

// Adds up the warpgroups' partials, and sends each channel to the block that stores it. Nobody waits for a reply.
PRIMS_INLINE void send_partials(const Geometry& geometry, u32 rank, u32 shared) {
#pragma unroll
    for (u32 first = 0; first < kTile; first += kThreads / 16) {
        const u32 channel = first + threadIdx.x / 16;
        if (channel >= kTile) break;
        const u32 column = threadIdx.x % 16 * sizeof(Quad), from = shared + kAccAt + channel * kPitch + column;
        Array<Quad, kWarpgroups> partials;
#pragma unroll
        for (int group = 0; group < kWarpgroups; ++group)
            partials[group] = load_shared<f32, 4>(from + group * kAccBytes);
#pragma unroll
        for (int i = 4; i < 4 * kWarpgroups; ++i) partials[0][i % 4] += partials[i / 4][i % 4];
        u32 owner = channel;
        const u32 row = rank * geometry.slice.size + geometry.slice.take(owner);
        const u32 to = shared + kInboxAt + row * kPitch + column;
        if (geometry.splits > 1) store_async(to, {shared + kBarrierAt}, owner, partials[0]);
        else store_shared(to, bit_cast<Array<u32, 4>>(partials[0]));
    }
}

// The epilogue of this block's channels of a stride phase. `sum(channel, position)` counts both from the first.
template <class Result>
PRIMS_INLINE void store_slice(const BlockTile& tile, const Epilogue& epilogue, u32 phase, u32 rank, Result sum) {
    const Divisor& slice = tile.geometry.slice;
    const u32 first_channel = tile.first_channel + rank * slice.size;
    const u32 end_channel = minimum(tile.first_channel + kTile, tile.pixels.group_channels);
#pragma unroll 2
    for (u32 output = threadIdx.x; output < slice.size * kTile; output += kThreads) {
        u32 column = kChannelsFirst ? threadIdx.x % kTile : output;
        const u32 row = kChannelsFirst ? output / kTile : slice.take(column);
        const u32 position = tile.first_position + column, channel = first_channel + row;
        if (position < tile.geometry.positions && channel < end_channel && !tile.pixels.is_hole(phase, position))
            finish(epilogue, tile.pixels.index(phase, tile.group, position, channel), sum(row, column));
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    prims_conv_small(const __grid_constant__ Operand image, const __grid_constant__ Operand filter,
                     const __grid_constant__ Geometry geometry, const __grid_constant__ OutputPixels pixels,
                     const __grid_constant__ Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 memory[];
    const u32 shared = __cvta_generic_to_shared(memory), splits = geometry.splits, rank = blockIdx.x % splits;
    const Barrier inbox = {shared + kBarrierAt};
    let_next_kernel_start();
    if (threadIdx.x == 0 && splits > 1) {
        inbox.init(1);
        inbox.arrive_expecting(splits * minimum(geometry.slice.size, kTile - rank * geometry.slice.size) * kTile * 4);
        fence_barrier_init();
    }
    arrive_at_cluster();

    u32 number = blockIdx.x / splits;
    const u32 first_position = geometry.position_tiles.take(number) * kTile;
    const u32 first_channel = geometry.channel_tiles.take(number) * kTile, group = geometry.groups.take(number);
    const u32 phase = kComputedPhases > 1 ? number : 0;
    const BlockTile tile = {image, filter, geometry, pixels, phase, group, first_position, first_channel};
    const int index = warp_index() / 4;
    const Warpgroup self = {index, int(threadIdx.x % kGroupThreads), index * splits + rank,
                            geometry.phases[phase].k_tiles, splits * kWarpgroups, shared + index * 3 * kComponentBytes,
                            shared + kAccAt + index * kAccBytes};
    const Loader loader(tile, self.thread);

    // L2 is coherent, so the operands may be on their way from DRAM while the previous kernel ends.
#pragma unroll 1
    for (u32 i = 0, k = self.first_k_tile; i < kPrefetchKTiles && k < self.end_k_tile; ++i, k += self.k_stride)
        loader.prefetch(k);
    wait_for_previous_kernel();

    if (__syncthreads_or(!mainloop(loader, self))) {
        mainloop_simt(tile, self);
        sync_block();
    }
    wait_for_cluster();
    send_partials(geometry, rank, shared);
#pragma unroll 1
    for (u32 empty = phase + kComputedPhases; empty < kPhases; empty += kComputedPhases)
        store_slice(tile, epilogue, empty, rank, [](u32, u32) { return 0.0f; });
    if (splits > 1) inbox.wait(0);
    else sync_block();
    store_slice(tile, epilogue, phase, rank, [&](u32 row, u32 column) {
        Array<f32, kMaxSplits> partials = {};
#pragma unroll
        for (int block = 0; block < kMaxSplits; ++block) {
            const u32 from = shared + kInboxAt + (block * geometry.slice.size + row) * kPitch + 4 * column;
            if (block < splits) partials[block] = load_shared<f32, 1>(from)[0];
        }
#pragma unroll
        for (int block = 1; block < kMaxSplits; ++block) partials[0] += partials[block];
        return partials[0];
    });
}
