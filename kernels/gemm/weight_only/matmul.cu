// Weight-only quantized GEMM (W4A16, W8A16): f16 or bf16 tokens by weights that are dequantized in registers.
//
// Weights take mma.sync's 16-row side and tokens its 8-wide side. A block owns kTileM tokens by kTileN columns, and
// streams k-tiles of kTileK through kStages stages. Its warps share out the columns kWarpsN ways and slice each k-tile
// kWarpsK ways. Dequantization is exact, and a group's scale multiplies that group's f32 accumulator. With
// kScalesWeights it multiplies the weights instead, which the host allows only where the products are exact too.
//
// Generated: those constants; the types Token, Weight, Scale and Zero; a Panel for each of the four; kLayout;
// kScaleGroup and kZeroGroup, 0 where no array of them is streamed; kSpan, the stretch of K over which both stay the
// same, unless kScalesWeights; SingleZero; kPrefetchTiles; Epilogue, for vectors of kVectorSize columns of an output of kRank dims.
#include "common/epilogue.cuh"
#include "common/split_k.cuh"
#include "arch/mma_atoms.cuh"
#include "gemm/weight_only/dequantize.cuh"
#include "gemm/weight_only/loaders.cuh"
#include "gemm/weight_only/weight_layout.cuh"

using namespace prims::mma;

constexpr bool kHasSingleZero = kIsGiven<SingleZero>, kHasZero = kZeroGroup > 0 || kHasSingleZero;
using Dequantize = Dequantizer<Weight, Token, kHasZero>;

// A strip is the columns whose weights fill 16 bytes, and lane 4 * g + t has kOwn of them, from kOwn * g on. A step is
// 32 of k: one ldmatrix for a strip, and one for an octet of tokens.
constexpr int kOwn = Dequantize::kPairs, kStrip = 8 * kOwn, kStep = 32;
constexpr int kThreads = kWarpsN * kWarpsK * kLanes, kSlice = kTileK / kWarpsK;
constexpr int kStrips = kTileN / kWarpsN / kStrip, kOctets = kTileM / 8, kSteps = kSpan / kStep;
static_assert(kStrips * kStrip * kWarpsN == kTileN && kSlice % kSpan == 0 && kSpan % kStep == 0);

constexpr bool kZeroMayExceed =
    kHasZero && (detail::kLowest<Zero> < Dequantize::kLowestZero || detail::kHighest<Zero> > Dequantize::kHighestZero);

struct Stage {
    u8 weights[WeightPanel::kBytes], tokens[TokenPanel::kBytes];
    u8 values[maximum(ScalePanel::kBytes + ZeroPanel::kBytes, 128)];
};
constexpr int kAccPitch = kTileN + 4;
static_assert(kStages * sizeof(Stage) <= kSharedBytes && kWarpsK * kTileM * kAccPitch * sizeof(f32) <= kSharedBytes);

using Quad = Array<f32, 4>;  // two tokens of one column, then of the next
using StripAccumulators = Quad[kOwn / 2][kOctets];
using Vec = Array<f32, kVectorSize>;

// The bytes that `count` elements take.
template <class T> PRIMS_INLINE constexpr s32 bytes_of(u32 count) {
    return kBits<T> == 4 ? count / 2 : count * sizeof(T);
}

struct Inputs {
    OperandSlice weights, tokens, scales, zeros;

    // The part that a block reads. Its columns are whole strips.
    PRIMS_INLINE Inputs crop(s32 token, s32 column, s32 columns) const {
        auto along_rows = [&](const OperandSlice& slice, auto element) {
            using T = decltype(element);
            return slice.from(0, bytes_of<T>(column)).first_bytes(bytes_of<T>(columns));
        };
        constexpr int kInRow = kLayout == kPacked ? kStrip : 1;
        return {kLayout == kNMajor ? along_rows(weights, Weight{})
                                   : weights.from(column / kInRow, 0).first_rows(columns / kInRow),
                tokens.from(token, 0).first_rows(kTileM), along_rows(scales, Scale{}), along_rows(zeros, Zero{})};
    }

    // Moves on by `count` tiles, given that it starts at tile `from`.
    PRIMS_INLINE Inputs advanced(u32 from, u32 count) const {
        auto groups = [=](u32 size) { return size ? (from * kTileK % size + count * kTileK) / size : 0; };
        return {kLayout == kNMajor ? weights.from(count * kTileK, 0) : weights.from(0, count * WeightPanel::kRowBytes),
                tokens.from(0, count * TokenPanel::kRowBytes), scales.from(groups(kScaleGroup), 0),
                zeros.from(groups(kZeroGroup), 0)};
    }

    PRIMS_INLINE Inputs first_tiles(s32 count) const {
        return {kLayout == kNMajor ? weights.first_rows(count * kTileK)
                                   : weights.first_bytes(count * WeightPanel::kRowBytes),
                tokens.first_bytes(count * TokenPanel::kRowBytes), scales.first_rows(count * ScalePanel::kRows),
                zeros.first_rows(count * ZeroPanel::kRows)};
    }

    PRIMS_INLINE Inputs own_part() const {
        return {WeightPanel::own_part(weights), TokenPanel::own_part(tokens), ScalePanel::own_part(scales),
                ZeroPanel::own_part(zeros)};
    }

    PRIMS_INLINE void request(Stage& stage, AsyncCopies& copies) const {
        WeightPanel::request<kThreads>(stage.weights, weights, copies);
        TokenPanel::request<kThreads>(stage.tokens, tokens, copies);
        ScalePanel::request<kThreads>(stage.values, scales, copies);
        ZeroPanel::request<kThreads>(stage.values + ScalePanel::kBytes, zeros, copies);
    }

    PRIMS_INLINE void prefetch() const {
        tokens.first_bytes(kStages * TokenPanel::kRowBytes).prefetch();
        if constexpr (kScaleGroup > 0 && ScalePanel::kPiece == 16) scales.prefetch();
        if constexpr (kZeroGroup > 0 && ZeroPanel::kPiece == 16) zeros.prefetch();
        if constexpr (kLayout != kNMajor) weights.prefetch();
    }
};

// A warp's share of the tile, and its accumulators. Its k and its strips count from the start of that share.
class Warp {
public:
    PRIMS_INLINE explicit Warp(s32 single_zero) : single_zero_(single_zero) {}

    // `meanwhile` runs once there is arithmetic to hide it behind.
    template <class Meanwhile>
    PRIMS_INLINE void multiply(const Stage& stage, u32 tile, Meanwhile meanwhile) {
#pragma unroll
        for (int k = 0; k < kSlice; k += kSpan) {
            const Tokens tokens = read_tokens(stage, k);
            bool exceeds = false;
#pragma unroll
            for (int strip = 0; strip < kStrips; ++strip) {
                Array<s32, kOwn> zeros = read_zeros(stage, tile, strip, k);
#pragma unroll
                for (int j = 0; j < kOwn; ++j) {
                    exceeds |= representable(zeros[j]) != zeros[j];
                    zeros[j] = representable(zeros[j]);
                }
                if constexpr (kScaleGroup > 0 && !kScalesWeights) {
                    StripAccumulators unscaled = {};
                    multiply_strip(unscaled, stage, tile, strip, k, tokens, zeros);
                    const auto scales = read_scales(stage, tile, strip, k);
                    for_each_acc(strip, [&](f32& sum, int j, int octet, int slot) {
                        sum += scales[j] * unscaled[j / 2][octet][slot];
                    });
                } else {
                    multiply_strip(acc_[strip], stage, tile, strip, k, tokens, zeros);
                }
                if (k == 0 && strip == 0) meanwhile();
            }
            if (kZeroMayExceed && __any_sync(~0u, exceeds)) subtract_excess(stage, tile, k, tokens);
        }
    }

    // Writes the accumulators as [slice][token][column].
    PRIMS_INLINE void store(f32* shared) const {
        f32* mine = shared + (slice_ * kTileM + lane_ % 4 * 2) * kAccPitch + column_ + lane_ / 4 * kOwn;
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
            for (int i = 0; i < 2 * kOctets; ++i) {
                Array<f32, kOwn> vec;
#pragma unroll
                for (int j = 0; j < kOwn; ++j) vec[j] = acc_[strip][j / 2][i / 2][j % 2 * 2 + i % 2];
                store_vector(mine + (i / 2 * 8 + i % 2) * kAccPitch + strip * kStrip, vec);
            }
        }
    }

private:
    using Tokens = Array<Array<Bits<4>, kOctets>, kSteps>;

    static PRIMS_INLINE s32 representable(s32 zero) {
        return kZeroMayExceed ? minimum(maximum(zero, Dequantize::kLowestZero), Dequantize::kHighestZero) : zero;
    }

    template <class Visit>
    PRIMS_INLINE void for_each_acc(int strip, Visit visit) {
#pragma unroll
        for (int i = 0; i < kOwn * kOctets * 2; ++i) {
            const int j = i / (2 * kOctets), octet = i / 2 % kOctets, slot = j % 2 * 2 + i % 2;
            visit(acc_[strip][j / 2][octet][slot], j, octet, slot);
        }
    }

    // A word of K-major weights is 2 * kOwn neighbours in k, which come out as the pairs (j, j + kOwn). The order of k
    // is free so long as both operands agree, so the tokens are paired likewise.
    PRIMS_INLINE Bits<4> read_octet(const u8* corner) const {
        if constexpr (kLayout != kKMajor) {
            return ldmatrix<false>(corner + TokenPanel::offset(lane_ % 8, lane_ / 8 * 16));
        } else {
            Bits<4> pairs;
#pragma unroll
            for (int first = 0; first < 4; first += kOwn) {
                const auto words =
                    load_vector<Bits<kOwn>>(corner + TokenPanel::offset(lane_ / 4, lane_ % 4 * 4 * kOwn) + 16 * first);
#pragma unroll
                for (int j = 0; j < kOwn; ++j)
                    pairs[first + j] = join_halves(words[j / 2], words[(j + kOwn) / 2], j % 2);
            }
            return pairs;
        }
    }

    PRIMS_INLINE Tokens read_tokens(const Stage& stage, int k) const {
        Tokens tokens;
#pragma unroll
        for (int i = 0; i < kSteps * kOctets; ++i) {
            const int step = i / kOctets, octet = i % kOctets;
            tokens[step][octet] =
                read_octet(stage.tokens + 2 * slice_ * kSlice + TokenPanel::offset(8 * octet, 2 * (k + step * kStep)));
        }
        return tokens;
    }

    // Word i has the i-th quarter of the step for all the lane's columns or, if K-major, one column: i % kOwn.
    PRIMS_INLINE Bits<4> read_weights(const Stage& stage, int strip, int k) const {
        auto at = [](u32 column, u32 k) {
            if constexpr (kLayout == kPacked) return WeightPanel::offset(column / kStrip, 16 * k);
            else if constexpr (kLayout == kNMajor) return WeightPanel::offset(k, bytes_of<Weight>(column));
            else return WeightPanel::offset(column, bytes_of<Weight>(k));
        };
        const u32 word = lane_ / 8, first = slice_ * kSlice;
        const u32 mine = kLayout == kKMajor ? at(column_ + lane_ % 8 * kOwn + word % kOwn, first + word / kOwn * 16)
                                            : at(column_, first + lane_);
        return ldmatrix<kLayout != kKMajor>(stage.weights + mine + at(strip * kStrip, k));
    }

    template <class To, class T, class Values, int kGroup>
    PRIMS_INLINE Array<To, kOwn> read_values(const u8* panel, u32 tile, int strip, int k) const {
        const u32 row = kGroup % kTileK == 0 ? 0 : (tile * kTileK % kGroup + slice_ * kSlice + k) / kGroup;
        const u8* mine =
            panel + Values::offset(row, bytes_of<T>(column_ + lane_ / 4 * kOwn)) + bytes_of<T>(strip * kStrip);
        const auto stored = load_vector<conditional<kBits<T> == 4, Raw<kOwn / 2>, Array<T, kOwn>>>(mine);
        Array<To, kOwn> values;
#pragma unroll
        for (int j = 0; j < kOwn; ++j) {
            if constexpr (kBits<T> == 4) values[j] = convert<To>(T{u8(stored >> 4 * j & 0xf)});
            else values[j] = convert<To>(stored[j]);
        }
        return values;
    }

    PRIMS_INLINE Array<f32, kOwn> read_scales(const Stage& stage, u32 tile, int strip, int k) const {
        if constexpr (kScaleGroup == 0) return repeated<kOwn>(1.0f);
        else return read_values<f32, Scale, ScalePanel, kScaleGroup>(stage.values, tile, strip, k);
    }

    // For one half of the step at `k`. Of K-major 4-bit weights, all that a lane holds of a step lie in one half of it.
    PRIMS_INLINE Array<u32, kOwn> read_scale_pairs(const Stage& stage, u32 tile, int strip, int k, int half) const {
        Array<u32, kOwn> pairs = {};
        if constexpr (kScalesWeights) {
            const int along = kScaleGroup > 16 ? 0 : kLayout == kKMajor && kOwn == 4 ? lane_ / 2 % 2 : half;
            const auto scales = read_values<Scale, Scale, ScalePanel, kScaleGroup>(stage.values, tile, strip, k + 16 * along);
#pragma unroll
            for (int j = 0; j < kOwn; ++j) pairs[j] = scale_pair<Token>(scales[j]);
        }
        return pairs;
    }

    PRIMS_INLINE Array<s32, kOwn> read_zeros(const Stage& stage, u32 tile, int strip, int k) const {
        if constexpr (kZeroGroup == 0) return repeated<kOwn>(single_zero_);
        else return read_values<s32, Zero, ZeroPanel, kZeroGroup>(stage.values + ScalePanel::kBytes, tile, strip, k);
    }

    PRIMS_INLINE void multiply_strip(StripAccumulators& acc, const Stage& stage, u32 tile, int strip, int k,
                                     const Tokens& tokens, const Array<s32, kOwn>& zeros) const {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            const Bits<4> words = read_weights(stage, strip, k + step * kStep);
#pragma unroll
            for (int i = 0; i < kOwn; ++i) {
                const int half = i / (kOwn / 2), couple = i % (kOwn / 2);  // of the step, and of the lane's columns
                const auto scales = read_scale_pairs(stage, tile, strip, k + step * kStep, half);
                Bits<4> a;
#pragma unroll
                for (int r = 0; r < 4; ++r) {
                    const int j = 2 * couple + r % 2, quarter = 2 * half + r / 2;
                    a[r] = kLayout == kKMajor
                               ? Dequantize::pair(words[quarter / kOwn * kOwn + j], quarter % kOwn, zeros[j])
                               : Dequantize::pair(words[quarter], j, zeros[j]);
                    if constexpr (kScalesWeights) a[r] = fma_pairs<Token>(a[r], scales[j], twice(0x8000));
                }
#pragma unroll
                for (int octet = 0; octet < kOctets; ++octet)
                    mma_sync<Token, Token>(acc[couple][octet], a, part<2>(tokens[step][octet], half));
            }
        }
    }

    // What the dequantizer could not take of a zero point multiplies the tokens' own sum. Every weight lies on the
    // other side of the part that it did take, so the two terms have one sign and nothing cancels.
    PRIMS_INLINE void subtract_excess(const Stage& stage, u32 tile, int k, const Tokens& tokens) {
        constexpr u32 kOnes = Dequantize::power_of_two(0);
        Quad totals[kOctets] = {};
#pragma unroll
        for (int i = 0; i < 2 * kSteps * kOctets; ++i) {
            const int octet = i % kOctets, half = i / kOctets;
            mma_sync<Token, Token>(totals[octet], {{kOnes, kOnes, kOnes, kOnes}},
                                   part<2>(tokens[half / 2][octet], half % 2));
        }
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
            const auto zeros = read_zeros(stage, tile, strip, k);
            const auto scales = read_scales(stage, tile, strip, k);
            for_each_acc(strip, [&](f32& sum, int j, int octet, int slot) {
                const f32 excess = f32(zeros[j] - representable(zeros[j]));
                if (excess != 0) sum -= scales[j] * excess * totals[octet][slot];
            });
        }
    }

    const u32 lane_ = threadIdx.x % kLanes;
    const u32 column_ = threadIdx.x / kLanes % kWarpsN * kStrips * kStrip, slice_ = threadIdx.x / kLanes / kWarpsN;
    const s32 single_zero_;
    StripAccumulators acc_[kStrips] = {};
};

struct Outputs {
    f32* partials;  // as [split][token][column], with rows of whole vectors
    u32 splits, tokens, columns;
    u32 dims[kRank - 1];  // those that the tokens run through

    PRIMS_INLINE u32 vectors() const { return ceil_div(columns, kVectorSize); }
    PRIMS_INLINE f32* partial(u32 split, u32 token, u32 column) const {
        return partials + (u64(split) * tokens + token) * vectors() * kVectorSize + column;
    }

    PRIMS_INLINE void finish(const Epilogue& epilogue, u32 token, u32 column, const Vec& acc) const {
        Index<kRank> at;
#pragma unroll
        for (int axis = kRank - 2; axis > 0; --axis) {
            at[axis] = token % dims[axis];
            token /= dims[axis];
        }
        at[0] = token;
        at[kRank - 1] = column;
        finish_run(epilogue, at, acc, minimum(columns - column, u32(kVectorSize)));
    }
};

template <class Single>
PRIMS_INLINE s32 value_of(const Single& zero) {
    if constexpr (!kIsGiven<Single>) return 0;
    else return zero.template load<s32>(0);
}

// The grid is (tokens in a rasterization group, columns, group and split). Strips and k-tiles are dealt out evenly.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
quantized(Inputs whole, SingleZero single_zero, u32 all_tiles, Outputs outputs, Epilogue epilogue) {
    auto share = [](u32 count, u32 index, u32 ways) { return count / ways * index + minimum(index, count % ways); };
    const u32 split = blockIdx.z % outputs.splits, strips = ceil_div(outputs.columns, kStrip);
    const u32 token = (blockIdx.z / outputs.splits * gridDim.x + blockIdx.x) * kTileM;
    const u32 column = share(strips, blockIdx.y, gridDim.y) * kStrip,
              end = share(strips, blockIdx.y + 1, gridDim.y) * kStrip;
    const u32 first = share(all_tiles, split, outputs.splits), last = share(all_tiles, split + 1, outputs.splits);
    if (token >= outputs.tokens) return;
    const Inputs inputs = whole.crop(token, column, end - column).advanced(0, first).first_tiles(last - first);

    // Memory would idle while one kernel ends and the next begins. With PDL, the first k-tiles are prefetched then.
    if (kPrefetchTiles > 0 && token == 0) inputs.first_tiles(kPrefetchTiles).prefetch();
    wait_for_previous_kernel();

    Stage* stages = dynamic_shared<Stage>();
    AsyncCopies copies;
    Inputs unrequested = inputs.own_part();
    auto request = [&](u32 tile, u32 stage) {
        unrequested.request(stages[stage], copies);
        copies.end_group();
        unrequested = unrequested.advanced(tile, 1);
        if (tile + 1 >= last) let_next_kernel_start();
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) request(first + stage, stage);

    Warp warp(value_of(single_zero));
    u32 stage = 0, free_stage = kStages - 1;
#pragma unroll 1
    for (u32 tile = first; tile < last; ++tile) {
        copies.wait<kStages - 2>();
        sync_shared();  // the tile has arrived, and the one before it has been read
        warp.multiply(stages[stage], tile, [&] { request(tile + kStages - 1, free_stage); });
        free_stage = stage;
        stage = stage == kStages - 1 ? 0 : stage + 1;
    }

    f32* acc = dynamic_shared<f32>();
    copies.wait<0>();
    sync_shared();  // the stages are free
    warp.store(acc);
    sync_shared();
#pragma unroll 2
    for (u32 done = 0; done < kTileM * kTileN; done += kThreads * kVectorSize) {
        const u32 position = done + threadIdx.x * kVectorSize, i = position / kTileN, j = position % kTileN;
        if (i >= kTileM || token + i >= outputs.tokens || column + j >= minimum(end, outputs.columns)) continue;
        const Vec total = split_k::sum<kVectorSize, kWarpsK>(acc + i * kAccPitch + j, kTileM * kAccPitch, kWarpsK);
        if (outputs.splits > 1) store_vector(outputs.partial(split, token + i, column + j), total);
        else outputs.finish(epilogue, token + i, column + j, total);
    }
}

// A thread for each vector.
extern "C" __global__ void split_k_reduce(Outputs outputs, Epilogue epilogue) {
    const u32 vec = blockIdx.x * blockDim.x + threadIdx.x, token = vec / outputs.vectors(),
              column = vec % outputs.vectors() * kVectorSize;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (token >= outputs.tokens) return;
    const u64 distance = outputs.partial(1, 0, 0) - outputs.partials;
    const Vec total = split_k::sum<kVectorSize, 8>(outputs.partial(0, token, column), distance, outputs.splits);
    outputs.finish(epilogue, token, column, total);
}
