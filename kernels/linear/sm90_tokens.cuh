// The few rows of a projection in shared memory, RMS-normalized on their way there, as mma.sync's B operand reads them.
//
// Dequantizing 4-bit integers would take longer than reading them. But a nibble in the low byte of a 16-bit float *is*
// a number, so many times the least subnormal, and costs only a mask. The tokens make up for the rest: a row of bf16 is
// scaled by a power of two, so that the products are normal numbers, and the zero points multiply the tokens' sums.
//
// Generated: Src, NormScale (or Absent), TokenSpace; Token, Weight; kIsPacked; kRows, a power of two; kNormalizes;
// kHeld; kSpan, the stretch of a warp's K that has one scale and one zero point.
#pragma once

#include "arch/sm90_ptx.cuh"
#include "common/reduce.cuh"
#include "common/space.cuh"
#include "common/vector.cuh"

constexpr int kWarps = 8, kConsumers = kWarps * kLanes;
constexpr int kPairs = 16 / kBits<Weight>;  // of weights in a word
constexpr bool kIsSubnormal = is_same<Weight, s4> || is_same<Weight, u4>;
constexpr bool kIsRaised = kIsSubnormal && is_same<Token, bf16>;

// Pair j of a K-major word is its weights j and j + kPairs, so the tokens are staged in such pairs. An mma takes two of
// them, and subnormals go as 0 with 2, and 1 with 3.
constexpr bool kIsInOrder = kIsPacked || kPairs == 1;
PRIMS_INLINE constexpr int staged_pair(int place) { return kIsSubnormal ? place / 2 + place % 2 * 2 : place; }

PRIMS_INLINE void sync_consumers() { hopper::named_sync(1, kConsumers); }

struct Tokens {
    // A group of warps stages each row, and a thread holds kHeld of its vectors at a time.
    static constexpr int kLength = 8, kGroup = kConsumers / kRows;
    using Values = Array<f32, kLength>;

    Src src;
    NormScale scale;
    TokenSpace space;
    u32 length;
    f32 eps;

    // In bytes. What a warp reads of one row together lies in the banks after what it reads of the row before.
    PRIMS_INLINE u32 pitch() const { return 2 * length + (kIsInOrder ? 16 : 16 * kPairs); }

    // After the rows come their sums, as [spans][kRows], in units of what a subnormal weight of 1 makes of them.
    PRIMS_INLINE u32 sums_offset() const { return u32(space.count) * pitch(); }

    template <class Scale>
    static PRIMS_INLINE auto gains(const Scale& given, u32 number) {
        if constexpr (kIsGiven<Scale>) return vector::load<kLength>(given, {number * kLength});
        else return Vector<Token, kLength>{};
    }

    template <class Scale>
    PRIMS_INLINE void prefetch(const Scale& given) const {
        if constexpr (kIsGiven<Scale>)
            for (u32 k = threadIdx.x * kLength; k < length; k += kConsumers * kLength)
                prefetch_to_l2(given.data + given.offset({k}));
    }

    // The index of a row. Its divisions belong before the wait for the previous kernel.
    PRIMS_INLINE TokenSpace::At locate(u32 row) const {
        TokenSpace::At at = kRows == 1 ? TokenSpace::At{} : space.locate(minimum(row, space.count - 1));
#pragma unroll
        for (int axis = 0; axis < (kRows > 1) * (TokenSpace::kRank - 1); ++axis) at[axis] = computed_here(at[axis]);
        return at;
    }
    PRIMS_INLINE const Token* own_row() const { return src.data + src.offset(locate(threadIdx.x / kGroup)); }

    // Every consumer must call it, and then wait for the others. A row's products are to be multiplied by
    // kUnit and then by its entry of `units`.
    static constexpr f32 kUnit = kIsRaised ? 0x1p15f : kIsSubnormal ? 0x1p24f : 1;
    PRIMS_INLINE void stage(const Token* from, u8* rows, f32* units) const {
        const u32 row = kRows == 1 ? 0 : threadIdx.x / kGroup, member = threadIdx.x % kGroup;
        const u32 vectors = length / kLength;
        Array<Vector<Token, kLength>, kHeld> x = {};
        Array<decltype(gains(scale, 0)), kHeld> gain = {};
        // A row that the threads hold at once is loaded once.
        const auto for_each_vector = [&](bool is_loaded, auto visit) {
#pragma unroll 1
            for (u32 first = member; first < vectors; first += kHeld * kGroup) {
#pragma unroll
                for (int i = 0; i < kHeld && !is_loaded; ++i) {
                    const u32 number = minimum(first + i * kGroup, vectors - 1);
                    x[i] = vector::load<kLength>(from + number * kLength), gain[i] = gains(scale, number);
                }
#pragma unroll
                for (int i = 0; i < kHeld; ++i) {
                    const Values gains = kIsGiven<NormScale> ? vector::unpack<f32>(gain[i]) : repeated<kLength>(1.0f);
                    if (first + i * kGroup < vectors) visit(first + i * kGroup, vector::unpack<f32>(x[i]), gains);
                }
            }
        };

        Statistics own = {};
        constexpr bool kHasStatistics = kNormalizes || kIsRaised;
        if constexpr (kHasStatistics) {
            for_each_vector(false, [&](u32, const Values& x, const Values& gain) {
#pragma unroll
                for (int i = 0; i < kLength; ++i) {
                    const f32 small = x[i] * kSmall;
                    own.squares += x[i] * x[i], own.small_squares += small * small;
                    own.largest = ::fmaxf(own.largest, math::abs(x[i] * gain[i]));
                }
            });
            own = of_row(own, row);
        }
        const f32 rstd = kNormalizes ? own.inverse_rms(length, eps) : 1;
        // The largest token becomes about 2^118, unless that would take a factor of more than 2^127.
        const int exponent = minimum(maximum(int(bit_cast<u32>(own.largest * rstd) >> 23 & 0xff) - 127, -9), 127);
        const f32 raise = kIsRaised ? detail::power_of_two(118 - exponent) : 1;
        if (member == 0) units[row] = kIsRaised ? detail::power_of_two(exponent) : 1;

        const bool is_held = kHasStatistics && vectors <= kHeld * kGroup;
        for_each_vector(is_held, [&](u32 number, const Values& x, const Values& gain) {
            Values paired;
#pragma unroll
            for (int i = 0; i < kLength; ++i) paired[i] = x[source_of(i)] * rstd * gain[source_of(i)] * raise;
            const auto rounded = vector::pack<Token>(paired);
            if (kRows <= 2 || row < space.count) store_vector(rows + row * pitch() + 16 * number, rounded);
            if constexpr (kIsSubnormal) {
                const Values values = kNormalizes ? vector::unpack<f32>(rounded) : paired;
                f32 sum = 0;
#pragma unroll
                for (int i = 0; i < kLength; ++i) sum += values[i];
                sum = reduce::team<kConsumers, 1, kSpan / kLength>(Array<f32, 1>{sum}, reduce::Add())[0];
                f32* sums = reinterpret_cast<f32*>(rows + sums_offset()) + number / (kSpan / kLength) * kRows;
                if (number % (kSpan / kLength) == 0) sums[row] = sum * 0x1p-24f * (kIsRaised ? 0x1p-109f : 1);
            }
        });
    }

private:
    static constexpr f32 kSmall = 0x1p-80f;

    struct alignas(16) Statistics {
        f32 squares, small_squares;  // the second is for a row in which the first overflows
        f32 largest;

        PRIMS_INLINE Statistics operator+(const Statistics& other) const {
            return {squares + other.squares, small_squares + other.small_squares, ::fmaxf(largest, other.largest)};
        }
        PRIMS_INLINE f32 inverse_rms(u32 length, f32 eps) const {
            const f32 share = math::reciprocal(f32(length));
            if (squares < math::infinity<f32>()) return math::rsqrt(squares * share + eps);
            return kSmall * math::rsqrt(small_squares * share) + 0 * small_squares;  // NaN for an infinite element
        }
    };

    static PRIMS_INLINE constexpr int source_of(int i) {
        return kIsInOrder ? i : i / (2 * kPairs) * 2 * kPairs + staged_pair(i / 2 % kPairs) + i % 2 * kPairs;
    }

    static PRIMS_INLINE Statistics of_row(Statistics own, u32 row) {
#pragma unroll
        for (int distance = 1; distance < kLanes; distance *= 2) {
            const auto other = [&](bool is_needed, f32 value) { return is_needed ? shuffle_xor(value, distance) : 0; };
            own = own + Statistics{other(kNormalizes, own.squares), other(kNormalizes, own.small_squares),
                                   other(kIsRaised, own.largest)};
        }
        __shared__ Statistics of_warps[kWarps];
        if (threadIdx.x % kLanes == 0) of_warps[threadIdx.x / kLanes] = own;
        sync_consumers();
        own = of_warps[row * (kWarps / kRows)];
#pragma unroll
        for (int i = 1; i < kWarps / kRows; ++i) own = own + of_warps[row * (kWarps / kRows) + i];
        return own;
    }
};
