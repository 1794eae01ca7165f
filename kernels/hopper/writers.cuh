// Writers: how a warpgroup's sums get through the epilogue and into memory. There are three, from fastest to most
// general, with one interface:
//
//     open()              before any tensor may be touched
//     prepare(tile)       before the tile's main loop: starts to fetch the epilogue's operands
//     write(results, tile)
//                         `results(slab, i)` is the thread's i-th sum in a slab
//     close()             before it exits
//
// `Result` says where an element goes:
//
//     index(tile, row, column)     for the epilogue
//     is_hole(tile, row, column)   it goes nowhere
//     box(tile)                    for a tensor map
//     destination                  a packed writer's `Maps`, or its accessor for 16-byte vectors
//
// Generated:
//     kPacked     the epilogue suits PackedWriter
//     kBulk       and the copy engine can store the result
//     kResidual   and fetch a residual
//     kPanel      a panel is 64 x kPanel sums, the piece that passes through shared memory at a time
//     kBuffers    panels that each warpgroup has room for
//     kRun        neighbouring columns that the epilogue takes at a time
#pragma once

#include "common/epilogue.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/residual.cuh"

namespace prims::hopper {

constexpr int kPanelsPerSlab = kResultN / kPanel;
static_assert(kPanelsPerSlab * kPanel == kResultN && kPanel % 16 == 0);

// Named barriers. 0 is the block's own.
constexpr int kGroupBarrier = 1, kTurnBarrier = 3, kConsumersBarrier = 5;  // the first two have one for each warpgroup

PRIMS_INLINE void sync_group(const Consumer& self) { named_sync(kGroupBarrier + self.group, kGroupThreads); }

PRIMS_INLINE Tile moved(Tile tile, int m, int n) {
    return {tile.batch, tile.row + (kSwapped ? n : m), tile.column + (kSwapped ? m : n), tile.part};
}

template <class Result>
PRIMS_INLINE bool is_in_result(const Result& result, const Schedule& schedule, const Tile& at) {
    return at.row < schedule.rows && at.column < schedule.columns && !result.is_hole(at, at.row, at.column);
}

template <class Result, class Epilogue>
struct WriterBase {
    const Result& result;
    const Epilogue& epilogue;
    const Schedule& schedule;
    Consumer self;
    u32 shared;

    PRIMS_INLINE void open() const {}

    // The threads go down the tile's diagonal, which covers every operand that is a vector.
    PRIMS_INLINE void prepare(Tile tile) const {
        prefetch(tile, self.thread() * kTileRows / kGroupThreads, self.thread() * kTileColumns / kGroupThreads);
    }

    PRIMS_INLINE void prefetch(const Tile& tile, int row, int column) const {
        epilogue.prefetch(result.index(tile, minimum(tile.row + row, schedule.rows - 1),
                                       minimum(tile.column + column, schedule.columns - 1)));
    }
};

// Stores a warpgroup's panels where their rows are not evenly spaced in memory. Finding a row takes divisions, so each
// lane finds one or two of those that its warp will store, and hands them round.
template <class Result, int kPitch, int kPanelBytes>
class Scatter {
    static constexpr int kVectorsPerRow = kPitch / 16, kRowsAtOnce = kGroupThreads / kVectorsPerRow;
    static constexpr int kWarpRowsAtOnce = kRowsAtOnce / 4, kWarpRows = (kSwapped ? kResultN : 64 * kResultSlabs) / 4;
    static constexpr int kNowhere = -2147483647 - 1;

public:
    PRIMS_INLINE Scatter(const Result& result, const Schedule& schedule, Consumer self, Tile first)
        : result_(result), schedule_(schedule), self_(self), first_(first) {
#pragma unroll
        for (int i = 0; i < kWarpRows; i += 32) {
            const int slot = i + self.lane, row = first.row + slot / kWarpRowsAtOnce * kRowsAtOnce +
                                                  self.warp * kWarpRowsAtOnce + slot % kWarpRowsAtOnce;
            const bool exists = row < schedule.rows & !result.is_hole(first, row, 0);
            rows_[i / 32] = exists ? int(offset(row, 0) / 8) : kNowhere;
        }
    }

    // The panel whose corner is (m, n) from the warpgroup's first element. `read(offset)` gives 16 bytes of it.
    template <class Read>
    PRIMS_INLINE void store(int m, int n, Read read) const {
        const int column = first_.column + (kSwapped ? m : n) + self_.lane % kVectorsPerRow * 8;
        const bool exists = column < schedule_.columns & !result_.is_hole(first_, 0, column);
        auto* top = result_.destination.data + (offset(0, column) - offset(0, 0));
#pragma unroll
        for (int i = 0; i < kPanelBytes / 16 / kGroupThreads; ++i) {
            const int slot = ((kSwapped ? n : m) / kRowsAtOnce + i) * kWarpRowsAtOnce;
            const int row = shuffle(rows_[slot / 32], slot % 32 + self_.lane / kVectorsPerRow);
            const auto vector = read((i * kGroupThreads + self_.thread()) * 16);
            if (exists & row != kNowhere) store_global(top + i64(row) * 8, vector);
        }
    }

private:
    PRIMS_INLINE i64 offset(int row, int column) const {
        return result_.destination.offset(result_.index(first_, row, column));
    }

    const Result& result_;
    const Schedule& schedule_;
    Consumer self_;
    Tile first_;
    Array<int, ceil_div(kWarpRows, 32)> rows_;  // in vectors
};

struct NoScatter {
    template <class... Ignored> PRIMS_INLINE NoScatter(const Ignored&...) {}
};

// The result's tensor map, then the residual's.
struct Maps : Array<TensorMap, 1 + kResidual> {
    PRIMS_INLINE void prefetch() const {
        for (const TensorMap& map : items) prefetch_map(map);
    }
};

// Finishes the sums in registers, and passes 16-bit panels through shared memory. The copy engine takes them if it can,
// which lets the warpgroup move on at once. For epilogues that are short enough to unroll, and whose operands are
// vectors or a residual. That arrives during the main loop, each panel in the buffer that its result will take.
template <class Result, class Epilogue>
struct PackedWriter : WriterBase<Result, Epilogue> {
    using Output = typename decltype(Epilogue::output)::Element;
    static constexpr int kPitch = (kSwapped ? 64 : kPanel) * sizeof(Output);  // also the width of the swizzle
    static constexpr int kPanels = kResultSlabs * kPanelsPerSlab, kPanelBytes = 64 * kPanel * sizeof(Output);
    static constexpr int kBufferBytes = kConsumers * kBuffers * kPanelBytes, kBytes = kBufferBytes + 16 * kResidual;
    static_assert(kRun == (kSwapped ? 1 : 2) && (kPitch == 32 || kPitch == 64 || kPitch == 128));
    static_assert(!kPacked || (kResidual ? kBulk && kBuffers == kPanels : kBuffers >= 2));

    int next = 0;    // buffer
    u32 parity = 0;  // of the residual's barrier

    PRIMS_INLINE void open() const {
        if constexpr (kResidual) {
            if (this->self.thread() == 0) fetched().init(1), publish_barriers();
            sync_group(this->self);
        }
    }

    PRIMS_INLINE void prepare(Tile tile) const {
        WriterBase<Result, Epilogue>::prepare(tile);
        if constexpr (kResidual) {
            if (is_storer()) {
                wait_for_store_reads<0>();
                fetched().arrive_expecting(kPanels * kPanelBytes);
#pragma unroll
                for (int p = 0; p < kPanels; ++p)
                    load_box<kToBlock>(buffer(p), this->result.destination[1], this->result.box(corner(tile, p)),
                                       fetched().address);
            }
            sync_wave();
        }
    }

    template <class Results>
    PRIMS_INLINE void write(Results results, Tile tile) {
        const Consumer& self = this->self;
        const conditional<kBulk, NoScatter, Scatter<Result, kPitch, kPanelBytes>> scatter(
            this->result, this->schedule, self, corner(tile, 0));
        if constexpr (kResidual) fetched().wait(parity), parity ^= 1;
#pragma unroll
        for (int p = 0; p < kPanels; ++p) {
            const int slab = p / kPanelsPerSlab, first_n = p % kPanelsPerSlab * kPanel;
            const u32 panel = buffer(kResidual ? p : next);
            Array<Array<u32, 4>, kPanel / 16> pairs = {};
#pragma unroll
            for (int n = 0; n < kPanel * kResidual; n += 16) pairs[n / 16] = load_matrices<kSwapped>(panel + matrix_row(n));
#pragma unroll
            for (int n = 0; n < kPanel; n += 16) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int sum = (first_n + n) / 2 + 2 * i;
                    const Tile at = moved(corner(tile, p), self.m() + i % 2 * 8, n + self.n() + i / 2 * 8);
                    pairs[n / 16][i] = finish_pair(results(slab, sum), results(slab, sum + 1), pairs[n / 16][i], at);
                }
                store_matrices<kSwapped>(panel + matrix_row(n), pairs[n / 16]);
            }
            // One barrier both publishes this panel and frees the buffer that the next one will take.
            if constexpr (kBulk) {
                fence_for_copy();
                if constexpr (!kResidual)
                    if (is_storer()) wait_for_store_reads<kBuffers - 2>();
                sync_group(self);
                if (is_storer()) {
                    store_box(this->result.destination[0], this->result.box(corner(tile, p)), panel);
                    commit_stores();
                }
            } else {
                sync_group(self);
                scatter.store(slab * 64, first_n, [=](u32 at) { return load_shared<u32, 4>(panel + swizzled(at)); });
            }
            next = next + 1 == kBuffers ? 0 : next + 1;
        }
    }

    PRIMS_INLINE void close() const {
        if (kBulk && is_storer()) wait_for_store_reads<0>();
    }

private:
    // Stores are counted for each thread, so the one that issues them must be the one that waits for them.
    PRIMS_INLINE bool is_storer() const { return this->self.thread() == 0; }

    PRIMS_INLINE u32 buffer(int i) const { return this->shared + (this->self.group * kBuffers + i) * kPanelBytes; }
    PRIMS_INLINE Barrier fetched() const { return {this->shared + kBufferBytes + 8 * this->self.group}; }

    PRIMS_INLINE Tile corner(Tile tile, int panel) const {
        return moved(tile, this->self.first_m() + panel / kPanelsPerSlab * 64, panel % kPanelsPerSlab * kPanel);
    }

    // Two sums that are neighbours along wgmma's N.
    PRIMS_INLINE u32 finish_pair(Sum first, Sum second, u32 residuals, Tile at) const {
        const auto residual = bit_cast<Array<Output, 2>>(residuals);
        if constexpr (kSwapped) {
            return pack(finish<1>({first}, {residual[0]}, at)[0], finish<1>({second}, {residual[1]}, moved(at, 0, 1))[0]);
        } else {
            const auto pair = finish<2>({first, second}, residual, at);
            return pack(pair[0], pair[1]);
        }
    }

    // An element past an edge borrows the last one's operands.
    template <int N>
    PRIMS_INLINE auto finish(const Array<Sum, N>& run, const Array<Output, N>& residual, Tile at) const {
        const int row = minimum(at.row, this->schedule.rows - 1);
        auto index = this->result.index(at, row, minimum(at.column, this->schedule.columns - kRun));
        return this->epilogue.apply(run, WithResidual<decltype(index), Output, N>{index, residual}, kRun);
    }

    static PRIMS_INLINE u32 pack(f32 low, f32 high) { return pack2<Output>(low, high); }
    template <class T>
    static PRIMS_INLINE u32 pack(T low, T high) {
        return convert<Output>(low).bits | u32(convert<Output>(high).bits) << 16;
    }

    // The swizzled offset of the 16 bytes that this lane addresses, in the 16 x 16 piece that starts at `n`.
    PRIMS_INLINE u32 matrix_row(int n) const {
        const int lane = this->self.lane, m = this->self.warp * 16 + lane / 8 % 2 * 8;
        n += lane / 16 * 8;
        return swizzled(((kSwapped ? n : m) + lane % 8) * kPitch + (kSwapped ? m : n) * sizeof(Output));
    }
    static PRIMS_INLINE u32 swizzled(u32 offset) { return offset ^ (offset >> 7 & (kPitch / 16 - 1)) << 4; }
};

// kM x kN raw sums in shared memory, stored by rows of the result so that threads can take runs of columns.
template <int kM, int kN>
struct Stash {
    static constexpr int kRows = kSwapped ? kN : kM, kColumns = kSwapped ? kM : kN;
    static constexpr int kPitch = 4 * (kColumns + (kSwapped ? 4 : 8));  // the padding spreads `put` over all banks
    static constexpr int kBytes = kRows * kPitch, kRunsPerRow = kColumns / kRun, kRuns = kRows * kRunsPerRow;

    u32 address;

    // This thread's share of kN columns of a slab, from `first_n` on.
    template <class Results>
    PRIMS_INLINE void put(Results results, int slab, int first_n, int first_m, const Consumer& self) const {
#pragma unroll
        for (int i = 0; i < kN / 2; i += 2) {
            const int m = first_m + self.m() + i / 2 % 2 * 8, n = self.n() + i / 4 * 8, sum = first_n / 2 + i;
            if constexpr (kSwapped) {
                store_shared(address + n * kPitch + 4 * m, results(slab, sum));
                store_shared(address + (n + 1) * kPitch + 4 * m, results(slab, sum + 1));
            } else {
                store_shared(address + m * kPitch + 4 * n, results(slab, sum), results(slab, sum + 1));
            }
        }
    }

    // Finishes the runs, whose sums `read(address)` fetches, with any multiple of a warpgroup as `threads`.
    template <int kAtOnce, class Writer, class Read>
    PRIMS_INLINE void drain(const Writer& writer, Tile corner, u32 thread, u32 threads, Read read) const {
        if constexpr (kGroupThreads % kRunsPerRow == 0) {
            drain_column<kAtOnce>(writer, corner, thread, threads, read);
        } else {
#pragma unroll 1
            for (u32 run = thread; run < kRuns; run += threads) {
                const int row = run / kRunsPerRow, offset = run % kRunsPerRow * kRun;
                const Tile top = {corner.batch, corner.row, corner.column + offset, corner.part};
                if (top.row + row < writer.schedule.rows && top.column < writer.schedule.columns)
                    finish<1>(writer, top, row, 0, offset, read);
            }
        }
    }

private:
    // Each thread keeps to one run of columns and goes down the rows, kAtOnce at a time while that many are left.
    template <int kAtOnce, class Writer, class Read>
    PRIMS_INLINE void drain_column(const Writer& writer, Tile corner, u32 thread, u32 threads, Read read) const {
        const int offset = thread % kRunsPerRow * kRun, stride = threads / kRunsPerRow;
        const int rows = minimum(kRows, writer.schedule.rows - corner.row);
        corner.column += offset;
        if (corner.column >= writer.schedule.columns) return;  // a run is whole, or not there at all
        int row = thread / kRunsPerRow;
#pragma unroll 1
        for (; row + (kAtOnce - 1) * stride < rows; row += kAtOnce * stride)
            finish<kAtOnce>(writer, corner, row, stride, offset, read);
#pragma unroll 1
        for (; kAtOnce > 1 && row < rows; row += stride) finish<1>(writer, corner, row, stride, offset, read);
    }

    // All go through the epilogue before any is stored, so that their loads overlap.
    template <int kCount, class Writer, class Read>
    PRIMS_INLINE void finish(const Writer& writer, Tile corner, int row, int stride, int offset, Read read) const {
        const auto index = [&](int i) {
            return writer.result.index(corner, i64(corner.row + row) + i * stride, corner.column);
        };
        Array<decltype(writer.epilogue.apply(read(0), index(0), kRun)), kCount> finished;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            finished[i] =
                writer.epilogue.apply(read(address + (row + i * stride) * kPitch + 4 * offset), index(i), kRun);
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            if (!writer.result.is_hole(corner, corner.row + row + i * stride, corner.column))
                writer.epilogue.output.store_run(index(i), finished[i], kRun);
    }
};

// Passes the sums through shared memory, so that any epilogue reads and writes any layout with coalesced vectors.
template <class Result, class Epilogue>
struct StagedWriter : WriterBase<Result, Epilogue> {
    using Panel = Stash<64, kPanel>;
    static constexpr int kBytes = kConsumers * Panel::kBytes;
    static constexpr int kValuesAtOnce = kSlabs * kTileN > 256 ? 8 : 32;  // as the sums leave registers for
    static constexpr int kAtOnce = maximum(1, minimum(minimum(kValuesAtOnce / kRun, 8), Panel::kRuns / kGroupThreads));

    // An operand may be a whole matrix, such as a residual, and the epilogue has too few loads in flight for DRAM.
    PRIMS_INLINE void prepare(Tile tile) const {
        constexpr int kLineValues = 64, kLinesPerRow = ceil_div(kTileColumns, kLineValues);
        const int first = (kGroupsPerTile > 1 ? this->self.group * kGroupThreads : 0) + this->self.thread();
#pragma unroll 1
        for (int line = first; line < kTileRows * kLinesPerRow; line += kGroupsPerTile * kGroupThreads)
            this->prefetch(tile, line / kLinesPerRow, line % kLinesPerRow * kLineValues);
    }

    template <class Results>
    PRIMS_INLINE void write(Results results, Tile tile) const {
        const Consumer& self = this->self;
        const Panel panel = {this->shared + self.group * Panel::kBytes};
#pragma unroll 1  // one copy of the epilogue; registers cannot be indexed, so only `put` is repeated
        for (int p = 0; p < kResultSlabs * kPanelsPerSlab; ++p) {
            sync_group(self);
#pragma unroll
            for (int q = 0; q < kResultSlabs * kPanelsPerSlab; ++q)
                if (q == p) panel.put(results, q / kPanelsPerSlab, q % kPanelsPerSlab * kPanel, 0, self);
            sync_group(self);
            const Tile corner = moved(tile, self.first_m() + p / kPanelsPerSlab * 64, p % kPanelsPerSlab * kPanel);
            panel.template drain<kAtOnce>(*this, corner, self.thread(), kGroupThreads,
                                          [](u32 at) { return load_shared<Sum, kRun>(at); });
        }
    }

    PRIMS_INLINE void close() const {}
};

// Each block of the cluster has a part of every sum. It lays them over its ring, which has done its work, and then
// finishes a share of the tile from all the blocks' shared memory. The order is fixed, so every run gives the same
// bits.
template <class Result, class Epilogue>
struct SplitWriter : WriterBase<Result, Epilogue> {
    using Partials = Stash<kResultM, kResultN>;
    static constexpr int kBytes = 0, kMostSplits = 8, kThreads = kConsumers * kGroupThreads;
    static_assert(!kSplit || Partials::kBytes <= Pipeline::kBytes);

    template <class Results>
    PRIMS_INLINE void write(Results results, Tile tile) const {
        const Consumer& self = this->self;
        const Partials partials = {this->shared - Pipeline::kBytes};
        named_sync(kConsumersBarrier, kThreads);
#pragma unroll
        for (int slab = 0; slab < kResultSlabs; ++slab)
            partials.put(results, slab, 0, self.first_m() + slab * 64, self);
        sync_cluster();

        const int splits = this->schedule.splits;
        const int first = this->schedule.rank() * kThreads + self.group * kGroupThreads + self.thread();
        partials.template drain<2>(*this, tile, first, splits * kThreads, [splits](u32 address) {
            Array<Array<Sum, kRun>, kMostSplits> parts = {};
#pragma unroll
            for (int rank = 0; rank < kMostSplits; ++rank)
                if (rank < splits) parts[rank] = load_shared<Sum, kRun, true>(in_block(address, rank));
#pragma unroll
            for (int i = kRun; i < kMostSplits * kRun; ++i) parts[0][i % kRun] += parts[i / kRun][i % kRun];
            return parts[0];
        });
    }

    // Shared memory must outlive its readers.
    PRIMS_INLINE void close() const { meet_cluster(); }
};

}  // namespace prims::hopper
