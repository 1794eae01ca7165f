// Halo-tile fprop and dgrad for few channels: all taps read one tile of the image, on narrow MMA atoms.
//
// M is the positions of the window. In fprop a position has one output pixel, and in dgrad one for each stride phase. A
// block has kBundles bundles, each of which turns kChunks pieces of a pixel into kOutputs channels: one group, several
// groups that share pieces, or some of the channels of a layer without groups. A bundle's N is its (channel, stride
// phase) pairs. That is cut into panels, each of which reads only the taps that its phases meet.
//
// A tile of kTileX x kTileY x kTileZ positions is cut into strips of kRows positions along y. A warp tile is 16 strips
// by one panel, and reads each row of the halo tile once for all the output rows and taps that meet it.
//
// Results pass through a staging tile in shared memory, so that stores fill whole sectors. With kDirect a lane's
// accumulators already do. With kHasZeros, some packed weights are zeros that stand for no weight at all.
// 8-bit integers are multiplied as f16, in sums so short that f32 accumulators are exact.
//
// Generated: T and Atom; the halo tile's Traits, and kStages of it; Filter, Weights and Epilogue; Panels and
// kBundleBytes; Staging; kStored and kAlongX; kPhasesX, kPhasesY, kPhasesZ; kStepY and kStepZ, between positions in the
// halo tile; kPaddedOutputs, the columns of a phase; kSharesInputs, for a layer without groups; and those above.

using namespace prims::mma;
using Mma = NarrowAtom<Atom, T>;
using Layout = Traits::Layout;
using Fold = Traits::Fold;

constexpr int kThreads = kWarps * kLanes;
using Input = HaloLoader<Traits, kThreads, kThreads * kBlocksPerSm <= 512 ? 80 : 32>;  // no accumulator is live then
constexpr int kStrips = kTileX * kTileZ * kTileY / kRows;
constexpr int kWarpTiles = (kStrips + kNarrowRows - 1) / kNarrowRows * kBundles;  // of each panel

struct Column {
    u32 channel, x, y, z;  // the last three are its stride phase

    PRIMS_INLINE explicit Column(u32 number)
        : channel(number % kPaddedOutputs), x(number / kPaddedOutputs % kPhasesX),
          y(number / kPaddedOutputs / kPhasesX % kPhasesY), z(number / kPaddedOutputs / kPhasesX / kPhasesY) {}

    PRIMS_INLINE bool exists() const { return (kOutputs == kPaddedOutputs || channel < kOutputs) && z < kPhasesZ; }
};

// A panel's weights lie as [tap of y][piece][column]. Without half steps, its pieces are padded to whole ones.
template <class Panel>
struct PanelLayout : Panel {
    using Piece = Pieces<kChunks, typename Panel::X, typename Panel::Z>;
    static constexpr int kSteps = ceil_div(Piece::kCount, Mma::kPieces);
    static constexpr int kPieces = Mma::kHasHalfSteps ? Piece::kCount : kSteps * Mma::kPieces;
    static constexpr int kAtoms = Panel::kColumns / Mma::kColumns;
    static constexpr int kBytes = Panel::Y::kTaps * kPieces * Panel::kColumns * kPieceBytes;
    static_assert(Panel::kOffset + kBytes <= kBundleBytes && (!kDirect || kStored == kAtoms * Mma::kVector));

    // With kDirect the atoms interleave, so that a lane's columns are neighbours.
    static PRIMS_INLINE Column column(u32 atom, u32 i) {
        const u32 interleaved = i / Mma::kVector * kStored + atom * Mma::kVector + i % Mma::kVector;
        return Column(Panel::kFirstColumn + (kDirect ? interleaved : atom * Mma::kColumns + i));
    }
};

// The first position of a strip, in its tile.
struct Strip {
    u32 x, y, z;

    PRIMS_INLINE explicit Strip(u32 number)
        : x(number % kTileX), y(number / (kTileX * kTileZ) * kRows), z(number / kTileX % kTileZ) {}
};

// The offset in the weights of one value of a piece that a column meets, if there is such a weight.
struct Weight {
    i64 offset;
    bool exists;
};

PRIMS_INLINE Weight weight_of(const Weights& weights, const Filter& filter, u32 bundle, const Column& column, u32 value,
                              Point pixel) {
    const u32 input = (kSharesInputs ? 0 : bundle * kChunks * kPiece) + Fold::channel(value);
    const u32 output = bundle * kOutputs + column.channel, phases[] = {column.x, column.y, column.z};
    const u32 dst_channel = kIsFprop ? output : input, src_channel = kIsFprop ? input : output;
    bool exists = column.exists() && value < Fold::kSize && filter.connects(dst_channel, src_channel);
    pixel[0] += Fold::tap(value) * Fold::kGap;
    Point tap = {};
#pragma unroll
    for (int axis = 0; axis < kSpatial; ++axis) {
        const int moved = kIsFprop ? pixel[axis] : int(phases[axis]) - pixel[axis] * Filter::Strides::on(axis);
        const int reach = filter.padding[axis] + moved, gap = Filter::Gaps::on(axis);
        tap[axis] = reach / gap;
        exists &= reach % gap == 0 && u32(tap[axis]) < u32(Filter::Taps::on(axis));
    }
    return {computed_here(weights.offset(filter.index(dst_channel, src_channel, tap))), exists};
}

// Writes the weights in the order of the panels, a piece for each thread, with zeros where a column meets no weight.
// With PDL, it works out their addresses while the kernel before it still runs.
extern "C" __global__ void
prims_pack_weights(Weights weights, Array<T, kPiece>* packed, Filter filter, Point starts, u32 count) {
    constexpr u32 kBundlePieces = kBundleBytes / kPieceBytes;
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    u32 chunk = kChunks;  // none, for a piece that pads a step
    Column column(0);
    Point pixel = starts;  // from the position's own
    Panels::for_each([&](auto panel, int) {
        using P = PanelLayout<decltype(panel)>;
        if constexpr (P::kBytes > 0) {
            const u32 number = index % kBundlePieces - P::kOffset / kPieceBytes, image_row = number / P::kColumns;
            if (number >= P::kBytes / kPieceBytes || image_row % P::kPieces >= P::Piece::kCount) return;
            const typename P::Piece piece(image_row % P::kPieces);
            chunk = piece.chunk;
            column = P::column(number % P::kColumns / Mma::kColumns, number % Mma::kColumns);
            pixel[0] += P::X::at(piece.x_tap) * Traits::kSkipX;
            pixel[1] += P::Y::at(image_row / P::kPieces) * Traits::kSkipY;
            pixel[2] += P::Z::at(piece.z_tap) * Traits::kSkipZ;
        }
    });
    Weight found[kPiece];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
        found[i] = weight_of(weights, filter, index / kBundlePieces, column, chunk * kPiece + i, pixel);
    }

    wait_for_previous_kernel();
    let_next_kernel_start();  // only now, because `halo_fprop_dgrad` reads its input before it waits
    if (index >= count) return;
    Array<T, kPiece> values;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = found[i].exists ? convert<T>(weights.data[found[i].offset]) : T{};
    store_vector(packed + index, values);
}

template <class P> using PanelAcc = Mma::Accumulators[kRows][P::kAtoms];

template <class P, int kStep>
PRIMS_INLINE void multiply_step(PanelAcc<P>& acc, const u8* halo, const u8* weights, u32 first_chunk, u32 first_strip) {
    using Y = typename P::Y;
    const u32 lane = threadIdx.x % kLanes;
    const int first = kStep * Mma::kPieces;
    const bool is_half = Mma::kHasHalfSteps && first + 1 == P::Piece::kCount;
    auto locate = [&](u32 row, u32 piece) {
        const Strip strip(minimum(first_strip + row, u32(kStrips - 1)));
        Layout::Cell cell = {};
#pragma unroll
        for (int i = 0; i < Mma::kPieces; ++i) {
            // Pieces past the last repeat it, and their weights are zero.
            const typename P::Piece which(minimum(first + i, P::Piece::kCount - 1));
            if (i == 0 || piece == i) cell = which.template cell<Layout>();
        }
        const u32 x = strip.x * Layout::kPhases;
        return halo + (Layout::cell(first_chunk, x, strip.y * kStepY, strip.z * kStepZ) + cell).offset();
    };

    Mma::FragmentA a[(kRows - 1) * kStepY + maximum(Y::kTaps - 1, 0) * Y::kGap + 1];
#pragma unroll
    for (int tap = 0; tap < Y::kTaps; ++tap) {
        const auto b = Mma::read_b<P::kAtoms>(lane, [&](u32 column, u32 piece) {
            const int corner = (tap * P::kPieces + first) * P::kColumns;
            return weights + (piece * P::kColumns + column) * kPieceBytes + corner * kPieceBytes;
        }, is_half);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
            const int image_row = row * kStepY + tap * Y::kGap;
            if (is_first_read(tap, Y::kGap, row, kStepY, kRows)) {
                a[image_row] = Mma::read_a(lane, [&](u32 strip, u32 piece) {
                    return locate(strip, piece) + (Y::kFirst + image_row) * Layout::kY;
                }, is_half);
            }
#pragma unroll
            for (int i = 0; i < P::kAtoms; ++i) Mma::multiply(acc[row][i], a[image_row], b[i], is_half);
        }
    }
}

// By recursion, since NVIDIA's compiler leaves a long loop that ends in a half step rolled, divisions and all.
template <class P, int kFirst = 0, int kCount = P::kSteps>
PRIMS_INLINE void multiply(PanelAcc<P>& acc, const u8* halo, const u8* weights, u32 first_chunk, u32 first_strip) {
    if constexpr (kCount == 1) {
        multiply_step<P, kFirst>(acc, halo, weights, first_chunk, first_strip);
    } else if constexpr (kCount > 1) {
        multiply<P, kFirst, kCount / 2>(acc, halo, weights, first_chunk, first_strip);
        multiply<P, kFirst + kCount / 2, kCount - kCount / 2>(acc, halo, weights, first_chunk, first_strip);
    }
}

// One output, with no product that the convolution does not have.
__device__ __attribute__((noinline)) f32 recompute(Image image, Weights weights, Filter filter, u32 output, Point at) {
    constexpr u32 kChannelsK = kIsFprop ? Filter::kInputs : Filter::kOutputs;
    constexpr int kTapsX = Filter::Taps::on(0), kTapsY = Filter::Taps::on(1);
    const u32 first = output / (kIsFprop ? Filter::kOutputs : Filter::kInputs) * kChannelsK;
    f32 sum = 0;
#pragma unroll 1
    for (int number = 0; number < kTapsX * kTapsY * Filter::Taps::on(2); ++number) {
        const Point tap = {{number % kTapsX, number / kTapsX % kTapsY, number / kTapsX / kTapsY}};
        i64 offset = at[3] * image.w_stride;
        bool exists = true;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            const int reach = tap[axis] * Filter::Gaps::on(axis) - filter.padding[axis];
            const int stride = Filter::Strides::on(axis);
            const int pixel = kIsFprop ? at[axis] * stride + reach : (at[axis] - reach) / stride;
            exists &= image.has(axis, pixel) && (kIsFprop || (at[axis] - reach) % stride == 0);
            offset += image.offset(axis, pixel);
        }
#pragma unroll 1
        for (u32 input = first; exists && input < first + kChannelsK; ++input) {
            const auto value = load_vector<Traits::Element>(image.data + offset + image.channel_offset<Traits>(input));
            const auto index = filter.index(kIsFprop ? output : input, kIsFprop ? input : output, tap);
            sum += convert<f32>(value) * weights.load<f32>(index);
        }
    }
    return sum;
}

// A position among the outputs, or the distance between two.
struct Coord {
    u32 channel, x, y, z, w;

    PRIMS_INLINE Coord operator+(const Coord& by) const {
        return {channel + by.channel, x + by.x, y + by.y, z + by.z, w};
    }
};

// The kernel's arguments that finishing an output may need.
struct Outputs {
    const Epilogue& epilogue;
    const Coord& sizes;
    const Image& image;
    const Weights& weights;
    const Filter& filter;
};

// Finishes and stores vectors of kStored outputs: along x if kAlongX, or else along the channels. Each lies at a
// constant distance `by` from the first, so that its address takes one addition.
class EpilogueStore : Outputs {
public:
    PRIMS_INLINE EpilogueStore(const Outputs& outputs, const Coord& first)
        : Outputs(outputs), first_(first), offset_(computed_here(epilogue.output.offset(index(first)))) {}

    template <class Value>
    PRIMS_INLINE auto finish(Array<Value, kStored> vec, const Coord& by) const {
        if (kHasZeros && exists(by)) recompute_if_nan(vec, first_ + by);
        // What lies outside the output borrows the operands of its corner, so that no load needs a branch. It keeps
        // its channel if it can, so that the rows share one load of a bias.
        const u32 channel = first_.channel + by.channel;
        Coord at = exists(by) ? first_ + by : Coord{};
        at.channel = channel < sizes.channel ? channel : 0;
        return epilogue.apply(vec, index(at), kStored);
    }

    template <class Values>
    PRIMS_INLINE void store(const Values& values, const Coord& by) const {
        auto vec = epilogue.output;
        vec.data += offset_ + vec.offset(index(by));
        if (exists(by)) vec.store_run({}, values, kStored);
    }

private:
    Coord first_;
    i64 offset_;

    PRIMS_INLINE bool exists(const Coord& by) const {
        const Coord at = first_ + by;
        return (at.channel < sizes.channel) & (at.x < sizes.x) & (at.y < sizes.y) & (at.z < sizes.z);
    }

    static PRIMS_INLINE Index<2 + kSpatial> index(const Coord& coord) {
        const u32 axes[] = {coord.x, coord.y, coord.z, coord.w};
        Index<2 + kSpatial> at = {axes[kSpatial], coord.channel};
#pragma unroll
        for (int axis = 0; axis < kSpatial; ++axis) at[1 + kSpatial - axis] = axes[axis];
        return at;
    }

    // A zero among the packed weights may have met an infinity or a NaN that is none of this output's business.
    template <class Value>
    PRIMS_INLINE void recompute_if_nan(Array<Value, kStored>& vec, const Coord& at) const {
        f32 total = 0;
#pragma unroll
        for (int i = 0; i < kStored; ++i) total += convert<f32>(vec[i]);
        if (total == total) return;
#pragma unroll
        for (int i = 0; i < kStored; ++i) {
            const Point pixel = {{int(at.x + kAlongX * i), int(at.y), int(at.z), int(at.w)}};
            vec[i] = convert<Value>(recompute(image, weights, filter, at.channel + !kAlongX * i, pixel));
        }
    }
};

// Where an output of a strip's first row lies in the block's tile.
PRIMS_INLINE Coord coord_of(u32 bundle, const Strip& strip, const Column& column) {
    return {bundle * kOutputs + column.channel, strip.x * kPhasesX + column.x, strip.y * kPhasesY + column.y,
            strip.z * kPhasesZ + column.z};
}

// Without a staging tile, a lane's slots in all atoms of a panel are one vector.
template <class P>
PRIMS_INLINE void store_from_registers(const PanelAcc<P>& acc, const Outputs& outputs, const Coord& origin, u32 bundle,
                                       u32 first_strip) {
    const u32 lane = threadIdx.x % kLanes;
#pragma unroll
    for (int slot = 0; slot < Mma::kSlots; slot += Mma::kVector) {
        const u32 strip = first_strip + Mma::row(lane, slot);
        if (kStrips % kNarrowRows != 0 && strip >= kStrips) continue;
        const Column column = P::column(0, Mma::column(lane, slot));
        const EpilogueStore out(outputs, origin + coord_of(bundle, Strip(strip), column));
        decltype(out.finish(Array<f32, kStored>{}, {})) values[kRows];
#pragma unroll
        for (u32 row = 0; row < kRows; ++row) {
            Array<f32, kStored> vec;
#pragma unroll
            for (int i = 0; i < kStored; ++i) vec[i] = acc[row][i / Mma::kVector][slot + i % Mma::kVector];
            values[row] = out.finish(vec, {0, 0, row * kPhasesY});
        }
#pragma unroll
        for (u32 row = 0; row < kRows; ++row) out.store(values[row], {0, 0, row * kPhasesY});
    }
}

// The staging tile holds outputs as Staging::Value, in chunks of Staging::kChannels neighbouring channels.
PRIMS_INLINE u32 staging_offset(const Coord& at) {
    const u32 in_chunk = at.channel % Staging::kChannels * sizeof(Staging::Value);
    return Staging::Layout::at(at.channel / Staging::kChannels, at.x, at.y, at.z) + in_chunk;
}

template <class P, class Value = Staging::Value>
PRIMS_INLINE void store_to_staging(const PanelAcc<P>& acc, u8* staging, u32 bundle, u32 first_strip) {
    constexpr int kTogether = Mma::kVector > 1 && Staging::kChannels % 2 == 0 && kOutputs % 2 == 0 ? 2 : 1;
    const u32 lane = threadIdx.x % kLanes;
#pragma unroll
    for (int i = 0; i < P::kAtoms; ++i) {
#pragma unroll
        for (int slot = 0; slot < Mma::kSlots; slot += kTogether) {
            const u32 strip = first_strip + Mma::row(lane, slot);
            const Column column = P::column(i, Mma::column(lane, slot));
            if (!column.exists() || (kStrips % kNarrowRows != 0 && strip >= kStrips)) continue;
            u8* const first = staging + staging_offset(coord_of(bundle, Strip(strip), column));
#pragma unroll
            for (u32 row = 0; row < kRows; ++row) {
                u8* const to = first + staging_offset({0, 0, row * kPhasesY});
                const f32 low = acc[row][i][slot], high = acc[row][i][slot + kTogether - 1];
                if constexpr (kTogether == 1) store_vector(to, convert<Value>(low));
                else if constexpr (sizeof(Value) == 2) store_vector(to, pack2<Value>(low, high));
                else store_vector(to, Array<f32, 2>{{low, high}});
            }
        }
    }
}

// Neighbouring threads take vectors that are neighbours in the output.
PRIMS_INLINE void store_from_staging(const u8* staging, const Outputs& outputs, const Coord& origin) {
    constexpr int kX = kTileX * kPhasesX, kY = kTileY * kPhasesY, kZ = kTileZ * kPhasesZ;
    constexpr int kChannels = kBundles * kOutputs;
    using Map = conditional<kAlongX, ThreadMap<kThreads, kX / kStored, kY, kZ, kChannels>,
                             ThreadMap<kThreads, kChannels / kStored, kX, kY, kZ>>;
    Map::each([&](Map at) {
        const Coord local = kAlongX ? Coord{at.d, at.a * kStored, at.b, at.c} : Coord{at.a * kStored, at.b, at.c, at.d};
        const EpilogueStore out(outputs, origin + local);
        auto by = [](u32 i, u32 j) { return kAlongX ? Coord{j, 0, 0, i} : Coord{0, 0, i, j}; };
        auto finish = [&](int i, int j) {
            const u8* from = staging + staging_offset(local) + staging_offset(by(i, j));
            return out.finish(load_vector<Array<Staging::Value, kStored>>(from), by(i, j));
        };
        at.walk<kStored < 4 ? 8 : 4>(finish, [&](int i, int j, const auto& values) { out.store(values, by(i, j)); });
    });
}

extern "C" __global__ void PRIMS_MMA_BOUNDS
prims_halo_fprop_dgrad(Weights weights, const u8* packed, Filter filter, Image image, TileScheduler tiles, Coord sizes,
                       Epilogue epilogue) {
    constexpr int kWeightBytes = kBundles * kBundleBytes;
    constexpr bool kLoadsAhead = kStages == 2 || Input::kFolds;  // a stage is free during the multiplication
    u8* const stages = dynamic_shared();
    u8* const block_weights = stages + kStages * Traits::kBytes;
    u8* const folded = block_weights + kWeightBytes;
    u8* const staging = folded + Traits::kFoldedBytes;

    AsyncCopies copies;
    auto corner = [&](u32 tile) { return tiles.corner<kTileX, kTileY, kTileZ>(tile); };
    auto load = [&](u32 tile, u32 stage) {
        const u32 channel = kSharesInputs ? 0 : blockIdx.x * kBundles * kChunks * kPiece;
        if (tile < tiles.count) Input::load(stages + stage * Traits::kBytes, image, channel, corner(tile), copies);
        copies.end_group();
    };
    const Outputs outputs = {epilogue, sizes, image, weights, filter};

    let_next_kernel_start();
    load(blockIdx.y, 0);
    wait_for_previous_kernel();
    for (u32 byte = threadIdx.x * kPieceBytes; byte < kWeightBytes; byte += kThreads * kPieceBytes) {
        copies.start<kPieceBytes>(block_weights + byte, packed + blockIdx.x * kWeightBytes + byte, true);
    }
    copies.end_group();

    u32 stage = 0;
    for (u32 tile = blockIdx.y; tile < tiles.count; tile += gridDim.y, stage = (stage + 1) % kStages) {
        copies.wait<0>();
        sync_block();  // the halo tile is there, and the staging tile is free
        const u8* const halo = Input::finish(stages + stage * Traits::kBytes, folded);
        if constexpr (kLoadsAhead) load(tile + gridDim.y, (stage + 1) % kStages);
        const Point first = corner(tile);
        const Coord origin = {blockIdx.x * kBundles * kOutputs, u32(first[0] * kPhasesX), u32(first[1] * kPhasesY),
                              u32(first[2] * kPhasesZ), u32(first[3])};
        Panels::for_each([&](auto panel, int number) {
            using P = PanelLayout<decltype(panel)>;
            // The warp tiles of all panels go round the warps as one list.
            const u32 own = (threadIdx.x / kLanes + kWarps - number * kWarpTiles % kWarps) % kWarps;
#pragma unroll 1
            for (u32 warp_tile = own; warp_tile < kWarpTiles; warp_tile += kWarps) {
                const u32 bundle = warp_tile % kBundles, first_strip = warp_tile / kBundles * kNarrowRows;
                const u32 first_chunk = kSharesInputs ? 0 : bundle * kChunks;
                PanelAcc<P> acc = {};
                multiply<P>(acc, halo, block_weights + bundle * kBundleBytes + P::kOffset, first_chunk, first_strip);
                if constexpr (kDirect) store_from_registers<P>(acc, outputs, origin, bundle, first_strip);
                else store_to_staging<P>(acc, staging, bundle, first_strip);
            }
        });
        if constexpr (!kDirect || !kLoadsAhead) sync_block();  // the staging tile is full, and the halo tile is free
        if constexpr (!kLoadsAhead) load(tile + gridDim.y, 0);
        if constexpr (!kDirect) store_from_staging(staging, outputs, origin);
    }
}
