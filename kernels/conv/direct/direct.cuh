// Direct convolution on CUDA cores, for depthwise and small groups: what fprop, dgrad and wgrad share.
//
// A thread tile is a box of output positions in kOutputs channels, held in registers. The thread reads the input window
// under it straight from global memory, row by row and each element once, and L1 serves what neighbouring windows have
// in common. In dgrad the input is diff_dst and the output diff_src; in wgrad they are src and diff_dst. There are
// always three spatial axes here, of which the last kAxes are the problem's.
//
// Generated: Input; ConfigZ, ConfigY and ConfigX, which `TiledAxis` describes; the accumulator's type Acc; and
//   kThreads, kBlocksPerSm
//   WeightsIndex, kReversesTaps     a `Filter`, and whether the weights hold the taps in the opposite order
//   kGroupInputs, kGroupOutputs     channels of a group
//   kInputs, kOutputs               channels of a group that a thread reads at a time, and output channels that it owns
//   kChannelLanes                   threads of a block that have the same positions in different channels
//   kChannelsFirst                  neighbouring threads take neighbouring tiles rather than channels
//   kInputPitch, kOutputPitch       elements from one column to the next
//   kInputColumns, kInputPlanes     columns in one load of the input, and the loads that bring kInputs channels
//   kOutputColumns, kOutputChannels columns, or else channels, in one access to the output
//   kBorder                         a `border::Mode`. Any but the constant one rules out strips and kInputColumns
//   kPrefetchRows                   rows of the window that are in flight during one row's FMAs
#pragma once

#include "common/border.cuh"
#include "common/vector.cuh"

using At = Index<2 + kAxes>;
using Point = Array<int, 3>;

// One spatial axis. Tap k of output o reads input (o * kUp + k * kDilation + kShift) / kDown, if that is whole.
//
// A thread tile is kTile outputs, kGap apart. The gap makes a dilated filter look dense: the window is then kSlots
// inputs, kDilation apart, and which slot a tap of an output reads is a constant. kLead moves the window's start back
// to a whole number of inputs, and of loads. Slots from kFirstInside up to kEndInside are in bounds for every tile and
// need no predicate, nor do the outputs if the axis kIsWhole. There are three more ways to treat an axis:
//
//   rolled   The tile has one output and the window one slot. The loop over taps is not unrolled, to save registers.
//   phases   A polyphase form of a long filter. A step takes the taps that are equal modulo kTapPhases, as a filter of
//            that many times the dilation, which kDilation includes. So lanes along the axis read neighbouring inputs.
//   strip    A sliding window in registers. After each move it loads only the slots that are new, and accumulates into
//            all the kLive outputs that those reach. No input is read twice, and the loop's code stays short.
template <class Config>
struct TiledAxis : Config {
    using Config::kTaps, Config::kTapPhases, Config::kUp, Config::kDown, Config::kDilation, Config::kShift;
    using Config::kTile, Config::kGap, Config::kLead, Config::kSlots, Config::kLive, Config::kIsRolled;
    static constexpr int kRolledTaps = kIsRolled ? kTaps : kTapPhases, kUnrolledTaps = (kTaps - 1) / kRolledTaps + 1;
    static constexpr int kSlotsPerOutput = kLive == 1 ? 1 : kUp * kGap / kDilation;
    static constexpr int kOutputsPerMove = kTile * kGap, kInputsPerMove = kSlots * kDilation;

    static PRIMS_INLINE int origin(u32 tile, int strip_length) {
        return tile / kGap * kOutputsPerMove * (kLive > kTile ? strip_length : 1) + tile % kGap;
    }

    // Finds the input in slot 0, and says whether `rolled_tap` reads anything.
    static PRIMS_INLINE bool find_window(int& first, int origin, int rolled_tap, int size) {
        if constexpr (kIsRolled) {
            const u32 scaled = origin * kUp + rolled_tap * kDilation + kShift;
            first = scaled / kDown;
            return kBorder != border::kConstant || (scaled < u32(size * kDown) && scaled % kDown == 0);
        } else {
            first = u32(origin) / kDown * kUp + (kShift - kLead * kDilation) / kDown;
            if constexpr (kTapPhases > 1) first += rolled_tap * (kDilation / kTapPhases);
            return true;
        }
    }

    static PRIMS_INLINE bool exists(int first, int slot, int size) {
        return (Config::kFirstInside <= slot && slot < Config::kEndInside) || u32(first + slot * kDilation) < u32(size);
    }

    // The live output whose `tap` reads `slot`, or -1.
    static PRIMS_INLINE constexpr int reader(int slot, int tap) {
        const int distance = slot * kDown - tap - kLead, output = distance / kSlotsPerOutput;
        return distance >= 0 && distance % kSlotsPerOutput == 0 && output < kLive ? output : -1;
    }

    // Products go slot by slot. A long filter's go tap by tap, or the loop would be too long for AMD's compiler to unroll.
    static constexpr bool kIsLong = kDown == 1 && kUnrolledTaps > 11;
    static constexpr int kProducts = (kIsLong ? kLive : kSlots) * kUnrolledTaps;
    struct Product { int slot, tap, output; };
    static PRIMS_INLINE constexpr Product product(int i) {
        if constexpr (kIsLong) return {i % kLive * kSlotsPerOutput + i / kLive + kLead, i / kLive, i % kLive};
        else return {i / kUnrolledTaps, i % kUnrolledTaps, reader(i / kUnrolledTaps, i % kUnrolledTaps)};
    }
};

// The outputs of a thread tile, as if they were the slots of a window.
template <class A>
struct OutputAxis {
    static constexpr int kSlots = A::kTile, kDilation = A::kGap;
    static PRIMS_INLINE bool exists(int first, int slot, int size) {
        return A::kIsWhole || first + slot * kDilation < size;
    }
};

using Z = TiledAxis<ConfigZ>;
using Y = TiledAxis<ConfigY>;
using X = TiledAxis<ConfigX>;

// Only the problem's first axis ever has strips, and only if the whole filter is one step.
constexpr int kFirstAxis = 3 - kAxes;
using StripAxis = conditional<kAxes == 3, Z, Y>;
constexpr int kTileSize = Z::kTile * Y::kTile * X::kTile, kLiveSize = Z::kLive * Y::kLive * X::kLive;
constexpr bool kHasStrips = kLiveSize > kTileSize;

constexpr int kUnrolledTaps = Z::kUnrolledTaps * Y::kUnrolledTaps * X::kUnrolledTaps;
constexpr int kRolledTaps = Z::kRolledTaps * Y::kRolledTaps * X::kRolledTaps, kTaps = Z::kTaps * Y::kTaps * X::kTaps;
static_assert(Z::kTapPhases * Y::kTapPhases == 1 && (X::kTapPhases == 1 || X::kDown == 1));
constexpr int kWorkers = kThreads / kChannelLanes, kBlockChannels = kChannelLanes * kOutputs;

// A thread's channels are part of one group, or several whole groups. A step is one rolled tap of kInputs channels,
// and has a weight for each unrolled tap and each pair of an output and an input channel.
constexpr int kOwnGroups = kOutputs > kGroupOutputs ? kOutputs / kGroupOutputs : 1, kLoaded = kOwnGroups * kInputs;
constexpr int kInputSteps = kGroupInputs / kInputs, kSteps = kRolledTaps * kInputSteps, kPairs = kOutputs * kInputs;
static_assert(kOwnGroups == 1 || kInputSteps == 1, "the channels of one load are neighbours");
static_assert(!kHasStrips || kSteps == 1, "a strip keeps one step's weights");

// A tap of the filter, as one of the rolled and one of the unrolled taps. All three are numbered row by row.
struct Tap {
    u32 rolled, unrolled;

    static PRIMS_INLINE Tap split(u32 tap) {
        if constexpr (X::kTapPhases == 1) return {tap / kUnrolledTaps, tap % kUnrolledTaps};
        const u32 row = tap / X::kTaps, x = tap % X::kTaps;
        return {row / kRows * X::kTapPhases + x % X::kTapPhases, row % kRows * X::kUnrolledTaps + x / X::kTapPhases};
    }

    PRIMS_INLINE u32 number() const {
        if constexpr (X::kTapPhases == 1) return rolled * kUnrolledTaps + unrolled;
        return (rolled / X::kTapPhases * kRows + unrolled / X::kUnrolledTaps) * X::kTaps + x();
    }

    // The last phases may be a tap short.
    PRIMS_INLINE bool exists() const {
        return (unrolled % X::kUnrolledTaps + 1) * X::kRolledTaps <= X::kTaps || x() < X::kTaps;
    }

private:
    static constexpr int kRows = kUnrolledTaps / X::kUnrolledTaps;
    PRIMS_INLINE u32 x() const { return unrolled % X::kUnrolledTaps * X::kTapPhases + rolled % X::kTapPhases; }
};

struct Sizes {
    Point input, output, tiles;  // a strip counts as one tile
    u32 tile_count, channels;    // in all images, and of the output
    int strip_length;            // in tiles
};

// Blocks differ in their channels along x. Along y, their workers share out the thread tiles.
struct Worker {
    u32 lane, index, channel;

    static PRIMS_INLINE u32 thread(u32 lane, u32 index) {
        return kChannelsFirst ? lane * kWorkers + index : index * kChannelLanes + lane;
    }
    static PRIMS_INLINE Worker mine() {
        const u32 thread = threadIdx.x, lane = kChannelsFirst ? thread / kWorkers : thread % kChannelLanes;
        const u32 index = kChannelsFirst ? thread % kWorkers : thread / kChannelLanes;
        return {lane, index, blockIdx.x * kBlockChannels + lane * kOutputs};
    }

    PRIMS_INLINE u32 first_tile() const { return blockIdx.y * kWorkers + index; }
    static PRIMS_INLINE u32 tile_stride() { return gridDim.y * kWorkers; }
    PRIMS_INLINE u32 input_channel(u32 step) const {
        return channel / kGroupOutputs * kGroupInputs + step % kInputSteps * kInputs;
    }
};

struct ThreadTile {
    u32 image;
    Point origin;

    static PRIMS_INLINE ThreadTile locate(u32 number, const Sizes& sizes) {
        const auto take = [&](int axis) {
            const u32 count = axis < kFirstAxis ? 1 : sizes.tiles[axis], index = number % count;
            number /= count;
            return index;
        };
        const int x = X::origin(take(2), 1);
        const int y = Y::origin(take(1), sizes.strip_length), z = Z::origin(take(0), sizes.strip_length);
        return {number, {z, y, x}};
    }

    // Finds the input in the window's first slot, and says whether `step` reads anything.
    PRIMS_INLINE bool find_window(Point& first, u32 step, const Sizes& sizes) const {
        const u32 tap = step / kInputSteps;
        return Z::find_window(first[0], origin[0], tap / X::kRolledTaps / Y::kRolledTaps, sizes.input[0]) &
               Y::find_window(first[1], origin[1], tap / X::kRolledTaps % Y::kRolledTaps, sizes.input[1]) &
               X::find_window(first[2], origin[2], tap % X::kRolledTaps, sizes.input[2]);
    }

    // Of the strip that starts here, on the strips' axis.
    PRIMS_INLINE int strip_end(const Sizes& sizes) const {
        return minimum(origin[kFirstAxis] + sizes.strip_length * StripAxis::kOutputsPerMove, sizes.output[kFirstAxis]);
    }
};

// The slots of three axes in kChannels neighbouring channels of a tensor. Slots outside the image read as zero, or as
// kMode says. The channels are one vector, or else kPlanes with a load each. Rows are numbered on past the last, into
// the window that a move leads to.
template <class Source, class AxisZ, class AxisY, class AxisX, i64 kPitch, int kChannels, int kColumns,
          int kPlanes = 1, int kMode = border::kConstant>
struct Window {
    static_assert(kChannels == kPlanes || kColumns == 1, "a load runs along one axis");
    static constexpr int kRows = AxisZ::kSlots * AxisY::kSlots, kLoads = (AxisX::kSlots + kColumns - 1) / kColumns;
    using Element = typename Source::Element;
    // A short load fills a whole register, or the compiler would spend an instruction on clearing each half of one.
    static constexpr int kLength = kChannels / kPlanes * kColumns, kPerRegister = 4 / sizeof(Element);
    using Row = Array<Vector<Element, (kLength < kPerRegister ? kPerRegister : kLength)>, kPlanes * kLoads>;

    const Element* corner;
    i64 channel_stride;
    int plane_stride, row_stride;
    Point first, sizes;

    PRIMS_INLINE Window(const Source& source, u32 image, u32 channel, const Point& first, const Point& sizes)
        : channel_stride(source.strides[1]), plane_stride(kAxes > 2 ? source.strides[kAxes - 1] : 0),
          row_stride(kAxes > 1 ? source.strides[kAxes] : 0), first(first), sizes(sizes) {
        corner = source.data + source.offset({image, channel}) + i64(first[0]) * plane_stride +
                 i64(first[1]) * row_stride + first[2] * kPitch;
    }

    // Both along the strips' axis.
    PRIMS_INLINE bool is_past_the_end() const { return first[kFirstAxis] >= sizes[kFirstAxis]; }
    PRIMS_INLINE void move(int distance) {
        first[kFirstAxis] += distance;
        corner += i64(distance) * (kAxes > 2 ? plane_stride : row_stride);
    }

    // From the first slot of an axis to the input that lies this far from it, or that stands for the border there.
    PRIMS_INLINE int distance(int axis, int inputs) const {
        if (kMode == border::kConstant || axis < kFirstAxis) return inputs;
        return border::near_source<kMode>(first[axis] + inputs, sizes[axis]) - first[axis];
    }

    PRIMS_INLINE Row load(int row) const {
        const int z = kAxes > 2 ? row / AxisY::kSlots : 0, y = row - z * AxisY::kSlots;
        const bool exists = AxisZ::exists(first[0], z, sizes[0]) & AxisY::exists(first[1], y, sizes[1]);
        const Element* start =
            corner + i64(distance(0, z * AxisZ::kDilation)) * plane_stride +
            i64(distance(1, y * AxisY::kDilation)) * row_stride;
        Row loaded = {};
#pragma unroll
        for (int load = 0; load < kPlanes * kLoads; ++load) {
            const int slot = load % kLoads * kColumns;
            if (kMode == border::kConstant && !(exists & AxisX::exists(first[2], slot, sizes[2]))) continue;
            const Element* channel = start + load / kLoads * channel_stride;
            const auto stored = vector::load<kLength>(channel + distance(2, slot * AxisX::kDilation) * kPitch);
#pragma unroll
            for (int i = 0; i < stored.kWords; ++i) loaded[load].words[i] = stored.words[i];
        }
        return loaded;
    }

    static PRIMS_INLINE Acc value(const Row& row, int slot, int channel) {
        if constexpr (kPlanes > 1) return vector::unpack<Acc>(row[channel * kLoads + slot / kColumns])[slot % kColumns];
        else return vector::unpack<Acc>(row[slot / kColumns])[slot % kColumns + channel];
    }
};

using InputWindow = Window<Input, Z, Y, X, kInputPitch, kLoaded, kInputColumns, kInputPlanes, kBorder>;
static_assert(kBorder == border::kConstant || (!kHasStrips && kInputColumns == 1));

// The window of a strip's first tile. It sees nothing beyond the strip's last.
PRIMS_INLINE InputWindow strip_window(const Input& input, const Worker& worker, const ThreadTile& tile,
                                      const Sizes& sizes) {
    Point first, limits = sizes.input;
    tile.find_window(first, 0, sizes);
    const int end = first[kFirstAxis] + sizes.strip_length * StripAxis::kInputsPerMove;
    limits[kFirstAxis] = minimum(limits[kFirstAxis], maximum(end, 0));
    return InputWindow(input, tile.image, worker.input_channel(0), first, limits);
}

// How many moves before that window a strip starts, to accumulate the earlier taps of its first outputs. It leaves out
// the windows that lie wholly in the padding.
PRIMS_INLINE int warmup_moves(const InputWindow& window) {
    const u32 inputs_before = maximum(window.first[kFirstAxis], 0);
    return minimum(ceil_div(inputs_before, StripAxis::kInputsPerMove), (kLiveSize - 1u) / kTileSize);
}

// A circular register buffer of the rows in flight. On a strip it runs on from one window into the next.
struct RowPrefetch {
    static constexpr int kRows = InputWindow::kRows;
    static_assert(kHasStrips ? kPrefetchRows == kRows : kPrefetchRows <= kRows, "a window starts in the first slot");
    InputWindow::Row rows[kPrefetchRows];

    PRIMS_INLINE explicit RowPrefetch(const InputWindow& window) {
#pragma unroll
        for (int row = 0; row < kPrefetchRows; ++row) rows[row] = window.load(row);
    }

    PRIMS_INLINE void take(Acc (&inputs)[X::kSlots][kLoaded], const InputWindow& window, int row) {
#pragma unroll
        for (int i = 0; i < X::kSlots * kLoaded; ++i)
            inputs[i / kLoaded][i % kLoaded] = InputWindow::value(rows[row % kPrefetchRows], i / kLoaded, i % kLoaded);
        if (kHasStrips || row + kPrefetchRows < kRows) rows[row % kPrefetchRows] = window.load(row + kPrefetchRows);
    }
};

// Calls `visit(position, tap, pair, x)` for every product of a step: x is the input that an unrolled tap reads for a
// live position and a pair of channels. Neighbouring calls differ in both position and tap, so whichever of the two
// indexes the accumulators, consecutive FMAs are independent.
template <class Visit>
PRIMS_INLINE void for_each_product(const InputWindow& window, RowPrefetch& prefetch, Visit visit) {
#pragma unroll
    for (int row = 0; row < InputWindow::kRows; ++row) {
        Acc inputs[X::kSlots][kLoaded];
        prefetch.take(inputs, window, row);
#pragma unroll
        for (int tap_row = 0; tap_row < Z::kUnrolledTaps * Y::kUnrolledTaps; ++tap_row) {
            const int z = Z::reader(row / Y::kSlots, tap_row / Y::kUnrolledTaps);
            const int y = Y::reader(row % Y::kSlots, tap_row % Y::kUnrolledTaps);
            if (z < 0 || y < 0) continue;
#pragma unroll
            for (int i = 0; i < X::kProducts; ++i) {
                const auto [slot, tap, x] = X::product(i);
                if (x < 0) continue;
#pragma unroll
                for (int pair = 0; pair < kPairs; ++pair)
                    visit((z * Y::kLive + y) * X::kLive + x, tap_row * X::kUnrolledTaps + tap, pair,
                          inputs[slot][pair / (kPairs / kOwnGroups) * kInputs + pair % kInputs]);
            }
        }
    }
}
