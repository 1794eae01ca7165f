// The epilogue store that passes raw accumulators through a staging tile in shared memory, and so takes any epilogue.
#pragma once

#include "gemm/sm90/store.cuh"

namespace prims::hopper {

// kM x kN accumulators in shared memory, stored by rows of the result so that threads can take vectors of columns.
template <int kM, int kN>
struct StagingTile {
    static constexpr int kRows = kSwapped ? kN : kM, kColumns = kSwapped ? kM : kN;
    static constexpr int kPitch = 4 * (kColumns + (kSwapped ? 4 : 8));  // the padding spreads `put` over all banks
    static constexpr int kBytes = kRows * kPitch;
    static constexpr int kVectorsPerRow = kColumns / kVectorSize, kVectors = kRows * kVectorsPerRow;

    u32 address;

    // This thread's share of kN columns of a fragment, from `first_n` on.
    template <class Results>
    PRIMS_INLINE void put(Results results, int fragment, int first_n, int first_m, const Consumer& self) const {
#pragma unroll
        for (int i = 0; i < kN / 2; i += 2) {
            const int m = first_m + self.m() + i / 2 % 2 * kSecondRow, n = self.n() + i / 4 * 8, pair = first_n / 2 + i;
            if constexpr (kSwapped) {
                store_shared(address + n * kPitch + 4 * m, results(fragment, pair));
                store_shared(address + (n + 1) * kPitch + 4 * m, results(fragment, pair + 1));
            } else {
                store_shared(address + m * kPitch + 4 * n, results(fragment, pair), results(fragment, pair + 1));
            }
        }
    }

    // Finishes the vectors, which `read(address)` fetches, with any multiple of a warpgroup as `threads`.
    template <int kAtOnce, class Store, class Read>
    PRIMS_INLINE void finish_all(const Store& store, WorkTile corner, u32 thread, u32 threads, Read read) const {
        if constexpr (kGroupThreads % kVectorsPerRow == 0) {
            finish_column<kAtOnce>(store, corner, thread, threads, read);
        } else {
#pragma unroll 1
            for (u32 vec = thread; vec < kVectors; vec += threads) {
                const int row = vec / kVectorsPerRow, offset = vec % kVectorsPerRow * kVectorSize;
                const WorkTile top = moved(corner, kSwapped ? offset : 0, kSwapped ? 0 : offset);
                if (top.row + row < store.scheduler.end_row(top) && top.column < store.scheduler.columns)
                    finish<1>(store, top, row, 0, offset, read);
            }
        }
    }

private:
    // Each thread keeps to one vector of columns and goes down the rows, kAtOnce at a time while that many are left.
    template <int kAtOnce, class Store, class Read>
    PRIMS_INLINE void finish_column(const Store& store, WorkTile corner, u32 thread, u32 threads, Read read) const {
        const int offset = thread % kVectorsPerRow * kVectorSize, stride = threads / kVectorsPerRow;
        const int rows = minimum(kRows, store.scheduler.end_row(corner) - corner.row);
        corner.column += offset;
        if (corner.column >= store.scheduler.columns) return;  // a vector is whole, or not there at all
        int row = thread / kVectorsPerRow;
#pragma unroll 1
        for (; row + (kAtOnce - 1) * stride < rows; row += kAtOnce * stride)
            finish<kAtOnce>(store, corner, row, stride, offset, read);
#pragma unroll 1
        for (; kAtOnce > 1 && row < rows; row += stride) finish<1>(store, corner, row, stride, offset, read);
    }

    // All go through the epilogue before any is stored, so that their loads overlap.
    template <int kCount, class Store, class Read>
    PRIMS_INLINE void finish(const Store& store, WorkTile corner, int row, int stride, int offset, Read read) const {
        const auto index = [&](int i) {
            return store.result.index(corner, i64(corner.row + row) + i * stride, corner.column);
        };
        Array<decltype(store.epilogue.apply(read(0), index(0), kVectorSize)), kCount> finished;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            finished[i] =
                store.epilogue.apply(read(address + (row + i * stride) * kPitch + 4 * offset), index(i), kVectorSize);
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            if (!store.result.is_hole(corner, corner.row + row + i * stride, corner.column))
                store.epilogue.output.store_run(index(i), finished[i], kVectorSize);
    }
};

// With the staging tile, any epilogue reads and writes any layout with coalesced vectors.
template <class Result, class Epilogue>
struct SmemStore : StoreBase<Result, Epilogue> {
    using Panel = StagingTile<64, kPanel>;
    static constexpr int kBytes = kConsumers * Panel::kBytes;
    static constexpr int kVectorsAtOnce = (kFragments * kTileN > 256 ? 8 : 32) / kVectorSize;  // as registers are left
    static constexpr int kAtOnce = maximum(1, minimum(minimum(kVectorsAtOnce, 8), Panel::kVectors / kGroupThreads));

    // An operand may be a whole matrix, such as a residual, and the epilogue has too few loads in flight for DRAM.
    PRIMS_INLINE void prepare(WorkTile tile) const {
        constexpr int kLineValues = 64, kLinesPerRow = ceil_div(kTileColumns, kLineValues);
        const int first = (kGroupsPerTile > 1 ? this->self.group * kGroupThreads : 0) + this->self.thread();
#pragma unroll 1
        for (int line = first; line < kTileRows * kLinesPerRow; line += kGroupsPerTile * kGroupThreads)
            this->prefetch(tile, line / kLinesPerRow, line % kLinesPerRow * kLineValues);
    }

    template <class Results>
    PRIMS_INLINE void write(Results results, WorkTile tile) const {
        const Consumer& self = this->self;
        const Panel panel = {this->shared + self.group * Panel::kBytes};
#pragma unroll 1  // one copy of the epilogue; registers cannot be indexed, so only `put` is repeated
        for (int p = 0; p < kResultFragments * kPanelsPerFragment; ++p) {
            const WorkTile corner =
                moved(tile, self.first_m() + p / kPanelsPerFragment * 64, p % kPanelsPerFragment * kPanel);
            if (kGroupsRows && corner.row >= tile.end) continue;
            sync_group(self);
#pragma unroll
            for (int q = 0; q < kResultFragments * kPanelsPerFragment; ++q)
                if (q == p) panel.put(results, q / kPanelsPerFragment, q % kPanelsPerFragment * kPanel, 0, self);
            sync_group(self);
            panel.template finish_all<kAtOnce>(*this, corner, self.thread(), kGroupThreads,
                                               [](u32 at) { return load_shared<Acc, kVectorSize>(at); });
        }
    }

    PRIMS_INLINE void close() const {}
};

}  // namespace prims::hopper
