// What FlashAttention-3's kernels share: TMA tiles, wgmma, the tile scheduler, TMA stores and warp specialization.
//
// A block has kConsumers consumer warpgroups with 64 rows each, and one producer thread or warp. In a latent kernel,
// which is for MLA, the warpgroups have the same rows and a slice each.
//
// Generated: kConsumers, kConverters, kThreads, kSharedBytes, kIsLatent; kStagedPanels, a warp's staging tiles, or 0
// for direct stores.
#pragma once

#include "attention/scores.cuh"
#include "arch/tma_pipeline.cuh"
#include "arch/sm90_wgmma.cuh"

namespace prims::attention {

using namespace hopper;
using Layout = QuadLayout;

constexpr int kBlockM = kIsLatent ? 64 : 64 * kConsumers, kConsumerWarps = 4 * kConsumers;
constexpr int kPanelColumns = 64, kPanelPitch = 128;  // the swizzle's width, in elements and in bytes

// The tensor map of queries or keys. `corner` addresses a box of kRows rows, of which the first `rows` exist.
template <bool kClips>
struct RowMap {
    TensorMap map;  // (column, row, head, batch)

    template <int kRows>
    PRIMS_INLINE Coordinates<4> corner(int column, int row, int, int head, int batch) const {
        return {column, row, head, batch};
    }
};

// TMA clips only at the end of an axis, so here a box starts `rows` before the end of one that is 2^30 rows long. The
// next axis takes those 2^30 rows off again, by wrapping around 2^64, and the third adds the row where the box ends.
// A load gets zeros for the other rows, and a store leaves them alone. That leaves one axis for heads and batches.
template <>
struct RowMap<true> {
    static constexpr int kFar = 1 << 30;

    TensorMap map;
    int head_stride, batch_stride;  // along the last axis

    template <int kRows>
    PRIMS_INLINE Coordinates<5> corner(int column, int row, int rows, int head, int batch) const {
        rows = maximum(minimum(rows, kRows), 0);
        return {column, kFar - rows, kFar, row + rows, head * head_stride + batch * batch_stride};
    }
};

// A sequence may end before its tensor's rows do.
template <bool kOfKeys> using SideMap = RowMap<(kOfKeys ? kIsRagged : kPacksQueries)>;

// The box of a sequence's queries or keys from `position` on, of which it has `end`.
template <bool kOfKeys, int kRows>
PRIMS_INLINE auto sequence_box(const SideMap<kOfKeys>& map, const Sequence& sequence, int column, int position, int end,
                               int head) {
    const int row = kOfKeys ? sequence.key_row(position) : sequence.query_row(position);
    return map.template corner<kRows>(column, row, end - position, head, sequence.batch);
}

// kRows x kColumns values in shared memory, as swizzled panels of 64 columns, each a TMA box.
template <int kRows_, int kColumns_>
struct Tile {
    static constexpr int kRows = kRows_, kColumns = kColumns_, kPanels = ceil_div(kColumns, kPanelColumns);
    static constexpr int kPanelBytes = kRows * kPanelPitch, kBytes = kPanels * kPanelBytes;
    static_assert(kRows % 16 == 0 && kColumns % 16 == 0);

    u32 address;

    template <Delivery kHow = kToBlock, int kRank>
    PRIMS_INLINE void load(const TensorMap& map, Coordinates<kRank> at, Barrier full) const {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel, at[0] += kPanelColumns)
            tma_load<kHow>(address + panel * kPanelBytes, map, at, full.address);
    }

    // The kWidth columns from `column` on, which starts a panel.
    template <int kWidth>
    PRIMS_INLINE Tile<kRows, kWidth> columns(int column) const {
        return {address + column / kPanelColumns * kPanelBytes};
    }

    // Descriptors for the 16 columns, or the 16 rows, that are one instruction's K.
    PRIMS_INLINE u64 columns_from(int column) const {
        return descriptor(16, column / kPanelColumns * kPanelBytes + column % kPanelColumns * 2);
    }
    PRIMS_INLINE u64 rows_from(int row) const { return descriptor(kPanelBytes, row * kPanelPitch); }

private:
    // Only the low word changes, so it stays one addition in a uniform register.
    PRIMS_INLINE u64 descriptor(u32 leading, u32 offset) const {
        const u64 corner = matrix_descriptor(address, leading, 8 * kPanelPitch, kPanelPitch);
        return corner >> 32 << 32 | u32(u32(corner) + offset / 16);
    }
};

// Starts acc = (this warpgroup's 64 rows of `own`) @ other.T, as one wgmma group.
template <class Own, class Other>
PRIMS_INLINE void start_gemm_ss(Array<f32, Other::kRows / 2>& acc, Own own, int group, Other other) {
    own.address += group * 64 * kPanelPitch;
    // ptxas would hoist a long head's descriptors out of the mainloop, into more registers than there are. After a
    // broadcast, which stays in the loop, it steps through them in uniform registers.
    if constexpr (Own::kColumns > 128) own.address = shuffle(own.address, 0), other.address = shuffle(other.address, 0);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Own::kColumns; k += 16)
        wgmma<2, Other::kRows, false, false>(acc, own.columns_from(k), other.columns_from(k), k > 0);
    wgmma_commit();
}

// One instruction is at most 256 columns wide.
template <int kColumns, class Other>
PRIMS_INLINE void multiply_rows(Array<f32, kColumns / 2>& acc, const Array<u32, 4>& a, Other other, int row,
                                bool accumulate) {
    if constexpr (kColumns <= 256) {
        wgmma_from_registers<kColumns, true>(acc, a, other.rows_from(row), accumulate);
    } else {
        constexpr int kLeft = 3 * kPanelColumns, kRight = kColumns - kLeft;
        struct Parts { Array<f32, kLeft / 2> left; Array<f32, kRight / 2> right; };
        auto& [left, right] = reinterpret_cast<Parts&>(acc);
        multiply_rows<kLeft>(left, a, other, row, accumulate);
        multiply_rows<kRight>(right, a, other.template columns<kRight>(kLeft), row, accumulate);
    }
}

// Starts acc (+)= registers @ other, as one wgmma group.
template <class Other>
PRIMS_INLINE void start_gemm_rs(Array<f32, Other::kColumns / 2>& acc, Array<u32, Other::kRows / 4>& registers,
                                Other other, bool accumulate) {
    fence_registers(registers);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Other::kRows / 16; ++k) {
        const Array<u32, 4> a = {registers[4 * k], registers[4 * k + 1], registers[4 * k + 2], registers[4 * k + 3]};
        multiply_rows<Other::kColumns>(acc, a, other, 16 * k, accumulate || k > 0);
    }
    wgmma_commit();
}

// ptxas lifts a wait for wgmma above the arithmetic that is meant to run under it, but not across a loop. This is one,
// which ends at once, since the pipeline's current stage has arrived.
template <class Pipeline>
PRIMS_INLINE void pin_arithmetic(const Pipeline& pipeline) { pipeline.wait(); }

// The order in which persistent blocks take the tiles of a number of heads. Under a causal mask a tile's cost falls
// evenly with its rank, so a block takes them in pairs from both ends, and a round of pairs covers few enough heads for
// their keys to stay in L2. The last heads are dealt singly, longest first and back and forth, which evens out the end.
struct TileScheduler {
    Divisor tiles, last_heads;
    u32 paired_heads, paired_turns, turns;

    // The block's next tile from `turn` on. Returns false after its last.
    PRIMS_INLINE bool next(u32& turn, u32& head, int& rank) const {
        for (; turn < turns; ++turn) {
            if (turn < paired_turns) {
                head = (turn / 2 * gridDim.x + blockIdx.x) * 2 + turn % 2;
                const int slot = tiles.take(head);
                rank = slot % 2 ? tiles.size - 1 - slot / 2 : slot / 2;
                if (head >= paired_heads) continue;
            } else {
                u32 number = dealt_in_round(turn - paired_turns);
                head = paired_heads + last_heads.take(number);
                rank = number;
                if (number >= tiles.size) continue;
            }
            return ++turn, true;
        }
        return false;
    }
};

// One warp's epilogue store: stmatrix into a staging tile, then a TMA store, a panel at a time.
class StripStore {
public:
    static constexpr int kPanelBytes = 16 * kPanelPitch, kBytes = kConsumerWarps * kStagedPanels * kPanelBytes;

    PRIMS_INLINE StripStore(u32 buffers, int warp) : buffers_(buffers + warp * kStagedPanels * kPanelBytes) {}

    template <bool kByKeys, int N>
    PRIMS_INLINE void write(const SideMap<kByKeys>& map, const Sequence& sequence, const Row& first, int slice,
                            const Array<f32, N>& acc, const Array<f32, 2>& scales) {
        const u32 lane = threadIdx.x % 32;
#pragma unroll
        for (int column = 0; column < 2 * N; column += kPanelColumns) {
            const u32 buffer = buffers_ + next_ * kPanelBytes;
            next_ = next_ + 1 == kStagedPanels ? 0 : next_ + 1;
            if (lane == 0) tma_store_wait<maximum(kStagedPanels - 1, 0)>();
            sync_warp();
#pragma unroll
            for (int mma_tile = 0; mma_tile < minimum(kPanelColumns, 2 * N - column) / 16; ++mma_tile) {
                Array<f32, 8> values;
#pragma unroll
                for (int i = 0; i < 8; ++i) values[i] = acc[column / 2 + 8 * mma_tile + i] * scales[Layout::row(i)];
                const u32 chunk = (2 * mma_tile + lane / 16) ^ lane % 8;
                store_matrices<false>(buffer + lane % 16 * kPanelPitch + 16 * chunk, pack<Operand>(values));
            }
            fence_async_proxy();
            sync_warp();
            if (lane == 0) {
                const int left = slice * kSliceDim + column, end = owned_rows<kByKeys>(sequence).count;
                const auto corner = sequence_box<kByKeys, 16>(map, sequence, left, first.position, end, first.head);
                tma_store(map.map, corner, buffer);
                tma_store_commit();
            }
        }
    }

    // Shared memory must outlive the stores' reads.
    PRIMS_INLINE void close() const {
        if (kStagedPanels > 0) tma_store_wait<0>();
    }

private:
    u32 buffers_, next_ = 0;
};

// Comes after barrier setup. What follows it may overlap the previous kernel, until `specialize_warps`.
PRIMS_INLINE void publish_barriers() {
    let_next_kernel_start();
    sync_block();
}

// Warp specialization: the consumers run `consume(warp)`, any converter warpgroups `convert(group)`, and one thread, or
// with kProducesByWarp a warp, `produce()`. With kHasSpareRegisters, two consumers leave it more than the least.
template <bool kHasSpareRegisters, bool kProducesByWarp, class Produce, class Consume, class Convert>
PRIMS_INLINE void specialize_warps(Produce produce, Consume consume, Convert convert) {
    constexpr int kHelpers = 1 + kConverters, kProducerWarp = kConsumerWarps + 4 * kConverters;
    constexpr bool kReallocatesRegisters = kConsumers + kConverters > 1;
    constexpr int kProducerRegisters = kConsumers > 2 ? 32 : kHasSpareRegisters ? 40 : 24;
    constexpr int kHelperRegisters = kConverters > 1 ? 88 : kConverters ? 48 : kProducerRegisters;
    constexpr int kPool = 65536 / kThreads / 8 * 8 * (kConsumers + kHelpers);  // of one thread in each warpgroup
    constexpr int kConsumerRegisters = (kPool - kHelpers * kHelperRegisters) / kConsumers / 8 * 8;
    static_assert(kThreads == 32 * kProducerWarp + (kReallocatesRegisters ? kGroupThreads : 32));
    const int warp = warp_index();
    wait_for_previous_kernel();
    if (warp >= kConsumerWarps) {
        if constexpr (kReallocatesRegisters) shrink_registers<kHelperRegisters>();
        if (kConverters && warp < kProducerWarp) convert(warp / 4 - kConsumers);
        else if (warp == kProducerWarp && (kProducesByWarp || elect_one())) produce();
    } else {
        if constexpr (kReallocatesRegisters) grow_registers<kConsumerRegisters>();
        consume(warp);
    }
}

}  // namespace prims::attention
