// A filter along up to three axes on the CUDA cores, from a halo tile in shared memory.
//
// A block loads its tile of X by Y a plane of Z at a time. The border rule is applied to the addresses, and the values
// are converted once. A thread keeps kPlanes x kRows runs of kRun outputs along X in registers. It reads each row under
// them once, as vectors, and slides over it every row of taps that meets it. A vector feeds dozens of FMAs, so a long
// filter is bound by those alone. The results go back through shared memory, so that global accesses are single
// elements with neighbouring lanes side by side, which is as fast at any alignment and row length.
//
// Generated, beside what "conv/filter/window.cuh" lists (Outputs numbers the tiles):
//   kAxisX, kAxisY, kAxisZ   of the tensors; -1 for one that is missing
//   kTapsX, kTapsY, kTapsZ
//   kThreads, kLanesX        a block's threads, and those side by side along X
//   kRun, kRows, kPlanes     the thread tile
//   kChunk                   taps along X that are unrolled together
//   kPitch, kTapsPitch       of the rows in shared memory
//   kIsDense                 X has a stride of 1 in src and dst
//   kHasFill                 a constant border is not zero
//   kBlocksPerSm
#include "conv/filter/window.cuh"

constexpr int kAccVector = 16 / sizeof(Acc), kTapVector = 16 / sizeof(Tap);
constexpr int kTileX = kLanesX * kRun, kTileY = kThreads / kLanesX * kRows;
constexpr int kWidth = (kTileX + kTapsX + kAccVector - 2) / kAccVector * kAccVector, kHeight = kTileY + kTapsY - 1;
static_assert(kRun % kAccVector == 0 && kChunk % kRun == 0 && kChunk % kTapVector == 0 && kTapsPitch % kTapVector == 0);

// Runs lie an odd number of vectors apart, so that eight lanes' vectors cover all the banks.
PRIMS_INLINE constexpr u32 skewed(u32 x) { return x + x / kRun * (kRun / kAccVector % 2 ? 0 : kAccVector); }

// For global accesses, the threads form rows of kLanesWide.
constexpr int kLanesWide = kLanesX > 32 ? kLanesX : kTileX < 32 ? kTileX : 32, kRowsAtOnce = kThreads / kLanesWide;
constexpr int kLoadRegisters = kTapsZ > 1 ? 32 : 48;  // between planes, the accumulators are live too
static_assert(kLanesWide % kRun == 0 && kTileY % kRowsAtOnce == 0);

using Accumulators = Array<Acc, kRun>[kPlanes][kRows];

template <int kAxis>
PRIMS_INLINE i64 on(const At& values, i64 otherwise = 0) {
    if constexpr (kAxis < 0) return otherwise;
    else return values[kAxis];
}

// `at`, moved by these distances along the three axes.
PRIMS_INLINE At moved(At at, i64 z, i64 y, i64 x) {
    if constexpr (kAxisZ >= 0) at[kAxisZ] += z;
    if constexpr (kAxisY >= 0) at[kAxisY] += y;
    at[kAxisX] += x;
    return at;
}

// Where src has what lies at a distance from the corner of the halo tile.
struct Source {
    int index;
    bool is_constant;

    template <int kAxis>
    static PRIMS_INLINE Source find(const Window& window, const At& corner, int distance) {
        if constexpr (kAxis < 0) return {0, false};
        const int i = int(on<kAxis>(corner) - on<kAxis>(window.before)) + distance, size = on<kAxis>(window.sizes);
        if constexpr (kBorder == border::kConstant) return {i, u32(i) >= u32(size)};
        else return {border::near_source<kBorder>(i, size), false};
    }
};

PRIMS_INLINE void load_taps(Tap* taps, const Weights& weights, const Window& window, const At& corner) {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < kTapsZ * kTapsY * kTapsPitch; i += kThreads) {
        const u32 row = i / kTapsPitch, x = minimum(i % kTapsPitch, kTapsX - 1u);
        taps[i] = weight_of(weights, window, corner, moved({}, row / kTapsY, row % kTapsY, x));
    }
}

// Many loads are in flight before the first is stored. `between` runs in their shadow, once.
template <class Between>
PRIMS_INLINE void load_plane(Acc* tile, const Src& src, const Window& window, const At& corner, int plane,
                             Between between) {
    using Element = Src::Element;
    constexpr int kColumns = ceil_div(kWidth, kLanesWide), kPasses = ceil_div(kHeight, kRowsAtOnce);
    constexpr int kMostAtOnce = maximum(kLoadRegisters / ceil_div(int(sizeof(Element)), 4), 1);
    constexpr int kLoads = kPasses * kColumns, kAtOnce = ceil_div(kLoads, ceil_div(kLoads, kMostAtOnce));
    const int x = threadIdx.x % kLanesWide, y = threadIdx.x % kThreads / kLanesWide;
    const int step = kIsDense ? 1 : src.strides[kAxisX];
    const Source z = Source::find<kAxisZ>(window, corner, plane);
    const At origin = moved(corner, z.index - on<kAxisZ>(corner), -on<kAxisY>(corner), -corner[kAxisX]);
    const Element* data = src.data + src.offset(origin);
    Acc* own = tile + y * kPitch + skewed(x);

#pragma unroll
    for (int first = 0; first < kLoads; first += kAtOnce) {
        Element held[kAtOnce];
        const auto for_each_load = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < minimum(kAtOnce, kLoads - first); ++i) {
                const int down = (first + i) / kColumns * kRowsAtOnce, across = (first + i) % kColumns * kLanesWide;
                const bool is_in_tile = (down + kRowsAtOnce <= kHeight || y < kHeight - down) &
                                        (across + kLanesWide <= kWidth || x < kWidth - across);
                const Source row = Source::find<kAxisY>(window, corner, y + down);
                const Source column = Source::find<kAxisX>(window, corner, x + across);
                visit(held[i], data + row.index * on<kAxisY>(src.strides) + int(u32(column.index) * step),
                      own + down * kPitch + skewed(across), is_in_tile,
                      z.is_constant | row.is_constant | column.is_constant);
            }
        };
        for_each_load([](Element& value, const Element* from, Acc*, bool is_in_tile, bool is_constant) {
            value = (is_in_tile & !is_constant) ? *from : Element{};
        });
        if (first == 0) between();
        for_each_load([&](Element& value, const Element*, Acc* to, bool is_in_tile, bool is_constant) {
            if (is_in_tile) *to = kHasFill && is_constant ? window.fill() : widened<Acc>(value);
        });
    }
}

template <int N, class T, class Position>
PRIMS_INLINE auto read_row(const T* from, Position position) {
    constexpr int kLength = 16 / sizeof(T), kVectors = ceil_div(N, kLength);
    Array<Array<T, kLength>, kVectors> vectors;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = load_vector<Array<T, kLength>>(from + position(i * kLength));
    return [=](int i) { return vectors[i / kLength][i % kLength]; };
}

// kCount taps of every row of the filter that meets this row of this plane.
template <int kCount>
PRIMS_INLINE void mac_chunk(Accumulators& acc, const Acc* inputs, const Tap* taps, int plane, int row) {
    const auto input = read_row<kRun + kCount - 1>(inputs, [](int x) { return skewed(x); });
#pragma unroll
    for (int own = 0; own < kPlanes * kRows; ++own) {
        const u32 z = plane - own / kRows, y = row - own % kRows;
        if ((kPlanes > 1 && z >= kTapsZ) || (kRows > 1 && y >= kTapsY)) continue;
        const auto weight = read_row<kCount>(taps + (z * kTapsY + y) * kTapsPitch, [](int x) { return x; });
#pragma unroll
        for (int tap = 0; tap < kCount; ++tap)
#pragma unroll
            for (int i = 0; i < kRun; ++i) add_product(acc[own / kRows][own % kRows][i], input(i + tap), weight(tap));
    }
}

PRIMS_INLINE void mac_plane(Accumulators& acc, const Acc* inputs, const Tap* taps, int plane) {
    constexpr int kWhole = kTapsX / kChunk * kChunk, kInputRows = kRows + kTapsY - 1;
    constexpr int kFmas = kTapsX * kTapsY * kRun * kRows * kPlanes * (kIsComplex<Acc> + 1) * (kIsComplex<Tap> + 1);
    constexpr int kUnrolledRows = kFmas <= 1024 ? kInputRows : 1;
#pragma unroll kUnrolledRows
    for (int row = 0; row < kInputRows; ++row, inputs += kPitch) {
#pragma unroll 1
        for (int x = 0; x < kWhole; x += kChunk) mac_chunk<kChunk>(acc, inputs + skewed(x), taps + x, plane, row);
        if constexpr (kWhole < kTapsX)
            mac_chunk<kTapsX - kWhole>(acc, inputs + skewed(kWhole), taps + kWhole, plane, row);
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
prims_filter_tiled(Src src, Weights weights, Epilogue epilogue, Outputs tiles, Window window, At dims) {
    static_assert(kPitch > skewed(kWidth - 1) && kPitch % kAccVector == 0, "the launch sizes shared memory by this");
    Acc* const tile = dynamic_shared<Acc>();
    Tap* const taps = reinterpret_cast<Tap*>(tile + kHeight * kPitch);
    const At number = tiles.locate(blockIdx.x);
    const At corner = moved(number, on<kAxisZ>(number) * (kPlanes - 1), on<kAxisY>(number) * (kTileY - 1),
                            number[kAxisX] * (kTileX - 1));
    const u32 own_x = threadIdx.x % kLanesX * kRun, own_y = threadIdx.x % kThreads / kLanesX * kRows;
    Acc* const own = tile + own_y * kPitch + skewed(own_x);
    if (kIsDense) epilogue.output.strides[kAxisX] = 1;  // as it was, but now offsets along a row are constants
    pdl_prologue();

    Accumulators acc = {};
#pragma unroll 1
    for (int plane = 0; plane < kPlanes + kTapsZ - 1; ++plane) {
        load_plane(tile, src, window, corner, plane, [&] {
            if (plane == 0) load_taps(taps, weights, window, corner);
            else sync_block();
        });
        sync_block();
        mac_plane(acc, own, taps, plane);
    }

#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
        if (plane > 0 && on<kAxisZ>(corner) + plane >= on<kAxisZ>(dims)) break;
        sync_block();
        bool has_nan = false;
#pragma unroll
        for (int i = 0; i < kRows * kRun; i += kAccVector) {
            Array<Acc, kAccVector> sums;
#pragma unroll
            for (int j = 0; j < kAccVector; ++j) {
                sums[j] = acc[plane][i / kRun][i % kRun + j];
                has_nan |= sums[j] != sums[j];
            }
            store_vector(own + i / kRun * kPitch + i % kRun, sums);
        }
        // The main loop multiplies by the weights that are left out too. That only shows as NaN.
#pragma unroll 1
        for (int i = 0; kIsSparse && has_nan && i < kRows * kRun; ++i) {
            Acc& sum = own[i / kRun * kPitch + i % kRun];
            if (sum != sum)
                sum = window_sum(src, weights, window, moved(corner, plane, own_y + i / kRun, own_x + i % kRun));
        }
        sync_block();

        const u32 x = threadIdx.x % kLanesWide, y = threadIdx.x % kThreads / kLanesWide;
        const At first = moved(corner, plane, y, x);
        const int width = dims[kAxisX] - first[kAxisX], height = on<kAxisY>(dims, 1) - on<kAxisY>(first);
#pragma unroll
        for (int down = 0; down < kTileY; down += kRowsAtOnce) {
#pragma unroll
            for (int across = 0; across < kTileX; across += kLanesWide) {
                const Acc sum = tile[(y + down) * kPitch + skewed(x) + skewed(across)];
                if ((down < height) & (across < width)) finish(epilogue, moved(first, 0, down, across), result_of(sum));
            }
        }
    }
}
