// The consumers' side of the weight-only GEMM on wgmma. The operands are swapped, so that the weights are A, which
// wgmma can take from registers. A warpgroup dequantizes one chunk of K while the tensor cores multiply the one before.
//
// Scales that vary along K are applied in one of two ways. Either they multiply the weights, which rounds each to the
// tokens' type; or, with kPromote, they multiply a group's accumulator, and nothing is rounded. Tokens
// of 8 bits take the second way, on the integer wgmma.
#pragma once

#include "arch/mma_instructions.cuh"
#include "gemm/sm90/stages.cuh"
#include "gemm/weight_only/sm90_columns.cuh"

namespace prims::hopper {

// The stretch of K over which every scale and zero point stays the same.
constexpr int kSpan = gcd(gcd(kStageK, kTokenGroup), gcd(kScaleGroup, kZeroGroup));
constexpr int kStep = 32 / kInputBytes;  // of one wgmma
constexpr bool kInBytes = kInputBytes == 1;
static_assert(kFragments == 1 && (kSpan % kChunk == 0 || !kPromote));
static_assert(kPromote ? kZeroIsExact : kTokenGroup == 0 && !kInBytes);

template <class SingleZero>
struct DequantizingLoader {
    using Layout = WeightLoader::Layout;
    using Cursor = WeightLoader::Cursor;

    WeightLoader weights;
    SingleZero single_zero;

    PRIMS_INLINE void prefetch() const { weights.prefetch(); }
    PRIMS_INLINE Cursor seek(int mn, const WorkTile& tile, u32 k_tile, u32 rank) const {
        return weights.seek(mn, tile, k_tile, rank);
    }
    template <Delivery kHow>
    PRIMS_INLINE void load(const Cursor& at, u32 shared, u32 barrier) const { weights.load<kHow>(at, shared, barrier); }
    PRIMS_INLINE void advance(Cursor& cursor) const { weights.advance(cursor); }

    // A warp has nothing else to do while it waits, so the next chunk's loads go before this one's wgmmas.
    //
    // A stage is released only once every value loaded from it has been used, so with kPromote too that is a chunk
    // late. An mbarrier arrival can overtake a shared load that is queued behind the other warpgroup's global stores.
    template <int kN>
    PRIMS_INLINE void dequantize_and_multiply(Accumulators& acc, Pipeline& pipeline, u32 stages, Consumer self) const {
        const u32 column = self.first_m() + self.m();
        Columns columns = {{Column(0), Column(1)}};
        if constexpr (kIsGiven<SingleZero>)
            for (int row = 0; row < 2; ++row) columns[row].set_zero(single_zero.template load<s32>(0));
        acc = {};
        fence_registers<kN / 2>(acc[0]);

        Codes codes;
        StageScales stage_scales;
        u32 weights = pipeline.operand<kSideM>();
        pipeline.wait();
        read(columns, codes, stage_scales, weights, 0, column, self.lane);
        Pipeline previous = pipeline;
#pragma unroll 1
        for (u32 stage = 0; stage < stages; ++stage) {
            const Pipeline current = pipeline;
            const u32 tokens = current.operand<kSideN>();
            Group group;
#pragma unroll
            for (int k = 0; k < kStageK; k += kChunk) {
                const Chunk chunk = dequantize(columns, codes);
                const int next = (k + kChunk) % kStageK;
                if (next == 0) {
                    pipeline.advance();
                    const Pipeline ahead = stage + 1 < stages ? pipeline : current;  // the last is read again, in vain
                    weights = ahead.operand<kSideM>();
                    ahead.wait();
                }
                const Columns multiplied = columns;
                read(columns, codes, stage_scales, weights, next, column, self.lane);

                if constexpr (kPromote) multiply<kN>(group, chunk, tokens, k, k % kSpan > 0);
                else multiply<kN>(acc[0], chunk, tokens, k, true);
                if (kPromote && next % kSpan == 0) promote(acc[0], group, multiplied, tokens, k, self);
                else wgmma_wait<1>();  // frees the registers of the chunk before. With more in flight, ptxas serializes
                if (k == 0 && stage > 0) previous.release();
            }
            previous = current;
        }
        if constexpr (!kPromote) {
            wgmma_wait<0>();
            fence_registers<kN / 2>(acc[0]);
            if constexpr (StageScales::kLeftover > 0)
                for (f32& sum : acc[0].items) sum *= 1 << StageScales::kLeftover;
        }
        previous.release();
    }

private:
    static constexpr bool kHasZero = kZeroGroup > 0 || kIsGiven<SingleZero>;
    using Column = conditional<kInBytes, ByteColumn<Weight>, PairColumn<Token, kHasZero>>;
    using Columns = Array<Column, 2>;
    using Chunk = Array<Array<u32, 4>, kChunk / kStep>;
    using Group = Array<typename Column::Sum, kTileN / 2>;
    using Codes = decltype(Column::read(0, 0, 0, 0));

    // The codes of the chunk at `k` of a stage, and any scales and zero points that change there.
    static PRIMS_INLINE void read(Columns& columns, Codes& codes, StageScales& stage_scales, u32 shared, int k,
                                  u32 column, u32 lane) {
        share_scales(columns, stage_scales, shared + WeightLoader::kScalesAt, k, column, lane);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const u32 own = column + row * kSecondRow;
            const u32 scales = shared + WeightLoader::kScalesAt, zeros = shared + WeightLoader::kZerosAt;
            if constexpr (kScaleGroup > 0 && !StageScales::kIsUsed) {
#pragma unroll
                for (int step = 0; step < kChunkScales; ++step)
                    if (k % kScaleGroup == 0)
                        columns[row].set_scale(WeightLoader::Scales::read(scales, k + step * kStep, own), step);
            }
            if constexpr (kZeroGroup > 0)
                if (k % kZeroGroup == 0) columns[row].set_zero(convert<s32>(WeightLoader::Zeros::read(zeros, k, own)));
        }
        codes = Column::read(shared, k, column, lane);
    }

    static PRIMS_INLINE void share_scales(Columns& columns, StageScales& scales, u32 shared, int k, u32 column,
                                          u32 lane) {
        if constexpr (StageScales::kIsUsed) {
            if (k == 0) scales.read(shared, column, lane);
#pragma unroll
            for (int step = 0; step < kChunkScales; ++step) {
                const u32 pair = scales.share(k + step * kStep, lane);
                for (Column& each : columns.items) each.set_scale_of_pair(pair, step);
            }
        }
    }

    static PRIMS_INLINE Chunk dequantize(const Columns& columns, const Codes& codes) {
        Chunk chunk;
#pragma unroll
        for (int step = 0; step < kChunk / kStep; ++step) {
#pragma unroll
            for (int i = 0; i < 4; ++i) chunk[step][i] = columns[i % 2].dequantize(codes[4 * step + i], step);
            fence_registers(chunk[step]);  // or it might be written between two wgmmas, which would serialize them
        }
        return chunk;
    }

    template <int kN, class Sums>
    static PRIMS_INLINE void multiply(Sums& sums, const Chunk& chunk, u32 tokens, int k, bool accumulate) {
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kChunk / kStep; ++step) {
            const u64 b = TokenLoader::descriptor(tokens, k + step * kStep);
            wgmma_from_registers<kN, false, kInputBytes>(sums, chunk[step], b, accumulate || step > 0);
        }
        wgmma_commit();
    }

    // Waits for the group that ends with the chunk at `k`, and adds it to the total, times its scales.
    static PRIMS_INLINE void promote(AccFragment& total, Group& group, const Columns& columns, u32 tokens, int k,
                                     Consumer self) {
        Array<Array<f32, 2>, kTileN / 8> token_scales;
        const auto read_token_scales = [&](int first, int end) {
            const u32 row = tokens + TokenLoader::kScalesAt + k / maximum(kTokenGroup, 1) * TokenLoader::Scales::kPitch;
#pragma unroll
            for (int i = first; i < end; ++i) token_scales[i] = load_shared<f32, 2>(row + 4 * (8 * i + self.n()));
        };
        // K-major bytes take more registers for their addresses, which leaves no room for all the widest tile's scales.
        constexpr int kAll = kTokenGroup > 0 ? kTileN / 8 : 0;
        constexpr int kEarly = kLayout == mma::kKMajor && kBits<Weight> == 8 ? minimum(kAll, 8) : kAll;
        read_token_scales(0, kEarly);
        wgmma_wait<0>();
        fence_registers(group);
        read_token_scales(kEarly, kAll);
        const auto add = [&](int i, f32 sum) {
            total[i] += sum * (kTokenGroup > 0 ? token_scales[i / 4][i % 2] : 1.0f) * columns[i / 2 % 2].scale();
        };
#pragma unroll
        for (int i = 0; i < kTileN / 2; ++i) add(i, group[i]);
        if constexpr (kInBytes && kHasZero) {
            // An excess of the zero point multiplies the token's own sum, which mma.sync gives in the same layout.
            if (!__any_sync(~0u, columns[0].excess() | columns[1].excess())) return;
#pragma unroll
            for (int octet = 0; octet < kTileN / 8; ++octet) {
                Array<typename Column::Sum, 4> sums = {};
#pragma unroll 1
                for (int first = k + kChunk - kSpan; first < k + kChunk; first += kStep) {
                    const u32 token = 8 * octet + self.lane / 4, ones = 0x01010101;
                    const auto word = [&](u32 i) { return TokenLoader::read(tokens, token, first, i + self.lane % 4); };
                    mma::mma_sync<s8, Token>(sums, {{ones, ones, ones, ones}}, {{word(0), word(4)}});
                }
#pragma unroll
                for (int i = 0; i < 4; ++i) add(4 * octet + i, -f32(columns[i / 2].excess()) * sums[i]);
            }
        }
    }
};

}  // namespace prims::hopper
