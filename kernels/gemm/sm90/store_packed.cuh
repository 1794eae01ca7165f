// The fastest epilogue store: 16-bit results that are finished in registers, and leave by stmatrix and TMA.
//
// Generated:
//     kPacked     the epilogue suits this store
//     kTmaStore   and TMA can store the result
//     kAuxLoads   how many auxiliary loads there are. They need TMA
//     kStores     how many results. With several, which need TMA too, the epilogue gives a vector of each
//     kSummary    the epilogue has a `summary`, which reads each finished panel: "composite/sm90_summary.cuh"
//     kBuffers    that each warpgroup has room for. A buffer has a panel for each load, or for each result
#pragma once

#include "gemm/sm90/aux_load.cuh"
#include "gemm/sm90/store.cuh"

namespace prims::hopper {

// Stores a warpgroup's panels where their rows are not evenly spaced in memory. Finding a row takes divisions, so each
// lane finds one or two of those that its warp will store, and hands them round.
template <class Result, int kPitch, int kPanelBytes>
class Scatter {
    static constexpr int kVectorsPerRow = kPitch / 16, kRowsAtOnce = kGroupThreads / kVectorsPerRow;
    static constexpr int kWarpRowsAtOnce = kRowsAtOnce / 4;
    static constexpr int kWarpRows = (kSwapped ? kResultN : 64 * kResultFragments) / 4;
    static constexpr int kNowhere = -2147483647 - 1;

public:
    PRIMS_INLINE Scatter(const Result& result, const TileScheduler& scheduler, Consumer self, WorkTile first)
        : result_(result), scheduler_(scheduler), self_(self), first_(first) {
#pragma unroll
        for (int i = 0; i < kWarpRows; i += 32) {
            const int slot = i + self.lane, row = first.row + slot / kWarpRowsAtOnce * kRowsAtOnce +
                                                  self.warp * kWarpRowsAtOnce + slot % kWarpRowsAtOnce;
            const bool exists = row < scheduler.end_row(first) & !result.is_hole(first, row, 0);
            rows_[i / 32] = exists ? int(offset(row, 0) / 8) : kNowhere;
        }
    }

    // The panel whose corner is (m, n) from the warpgroup's first element. `read(offset)` gives 16 bytes of it.
    template <class Read>
    PRIMS_INLINE void store(int m, int n, Read read) const {
        const int column = first_.column + (kSwapped ? m : n) + self_.lane % kVectorsPerRow * 8;
        const bool exists = column < scheduler_.columns & !result_.is_hole(first_, 0, column);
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
    const TileScheduler& scheduler_;
    Consumer self_;
    WorkTile first_;
    Array<int, ceil_div(kWarpRows, 32)> rows_;  // in vectors
};

struct NoScatter {
    template <class... Ignored> PRIMS_INLINE NoScatter(const Ignored&...) {}
};

constexpr bool kAuxLoad = kAuxLoads > 0;
constexpr int kSlots = maximum(kAuxLoads, kStores);

// The results' tensor maps, then those of the auxiliary loads.
struct Maps : Array<TensorMap, kStores + kAuxLoads> {
    PRIMS_INLINE void prefetch() const {
        for (const TensorMap& map : items) prefetch_map(map);
    }
};

// Passes 16-bit panels through shared memory. TMA takes them if it can, which lets the warpgroup move on at once. For
// epilogues that are short enough to unroll, and whose operands are vectors or auxiliary loads. Those arrive during
// the mainloop, each panel in the buffer that its result will take.
template <class Result, class Epilogue>
struct PackedStore : StoreBase<Result, Epilogue> {
    using Output = typename decltype(Epilogue::output)::Element;
    static constexpr int kPitch = (kSwapped ? 64 : kPanel) * sizeof(Output);  // also the width of the swizzle
    static constexpr int kPanels = kResultFragments * kPanelsPerFragment, kPanelBytes = 64 * kPanel * sizeof(Output);
    static constexpr int kBufferBytes = kConsumers * kBuffers * kSlots * kPanelBytes;
    static constexpr int kBytes = kBufferBytes + 16 * kAuxLoad;
    static_assert(kVectorSize == (kSwapped ? 1 : 2) && (kPitch == 32 || kPitch == 64 || kPitch == 128));
    static_assert(!kPacked || (kAuxLoad ? kTmaStore && kBuffers == kPanels : kBuffers >= 2));
    static_assert(kStores == 1 || kTmaStore);

    int next = 0;    // buffer
    u32 parity = 0;  // of the auxiliary loads' barrier

    PRIMS_INLINE void open() const {
        if constexpr (kAuxLoad) {
            if (this->self.thread() == 0) fetched().init(1), fence_barrier_init();
            sync_group(this->self);
        }
    }

    PRIMS_INLINE void prepare(WorkTile tile) const {
        StoreBase<Result, Epilogue>::prepare(tile);
        if constexpr (kAuxLoad) {
            if (is_storer()) {
                tma_store_wait<0>();
                fetched().arrive_expecting(kAuxLoads * kPanels * kPanelBytes);
#pragma unroll
                for (int p = 0; p < kPanels; ++p) {
#pragma unroll
                    for (int slot = 0; slot < kAuxLoads; ++slot)
                        tma_load<kToBlock>(buffer(p) + slot * kPanelBytes, this->result.destination[kStores + slot],
                                           this->result.box(corner(tile, p)), fetched().address);
                }
            }
            sync_warp();
        }
    }

    template <class Results>
    PRIMS_INLINE void write(Results results, WorkTile tile) {
        const Consumer& self = this->self;
        const conditional<kTmaStore, NoScatter, Scatter<Result, kPitch, kPanelBytes>> scatter(
            this->result, this->scheduler, self, corner(tile, 0));
        if constexpr (kAuxLoad) fetched().wait(parity), parity ^= 1;
#pragma unroll
        for (int p = 0; p < kPanels; ++p) {
            if (kGroupsRows && corner(tile, p).row >= tile.end) continue;
            const int fragment = p / kPanelsPerFragment, first_n = p % kPanelsPerFragment * kPanel;
            const u32 panel = buffer(kAuxLoad ? p : next);
            Array<Array<Array<u32, 4>, kSlots>, kPanel / 16> pieces = {};
#pragma unroll
            for (int n = 0; n < kPanel; n += 16) {
#pragma unroll
                for (int slot = 0; slot < kAuxLoads; ++slot)
                    pieces[n / 16][slot] = load_piece(panel + slot * kPanelBytes, n);
            }
#pragma unroll
            for (int n = 0; n < kPanel; n += 16) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int first_acc = (first_n + n) / 2 + 2 * i;
                    const WorkTile at =
                        moved(corner(tile, p), self.m() + i % 2 * kSecondRow, n + self.n() + i / 2 * 8);
                    finish_pair(results(fragment, first_acc), results(fragment, first_acc + 1), pieces[n / 16], i, at);
                }
#pragma unroll
                for (int slot = 0; slot < kStores; ++slot)
                    store_piece(panel + slot * kPanelBytes, n, pieces[n / 16][slot]);
            }
            // One barrier both publishes this panel and frees the buffer that the next one will take.
            if constexpr (kTmaStore) {
                fence_async_proxy();
                if constexpr (!kAuxLoad)
                    if (is_storer()) tma_store_wait<kBuffers - 2>();
                sync_group(self);
                if (is_storer()) {
#pragma unroll
                    for (int slot = 0; slot < kStores; ++slot)
                        tma_store(this->result.destination[slot], this->result.box(corner(tile, p)),
                                  panel + slot * kPanelBytes);
                    tma_store_commit();
                }
            } else {
                sync_group(self);
                const auto read = [=](u32 at) { return load_shared<u32, 4>(panel + swizzled(at)); };
                scatter.store(fragment * 64, first_n, read);
            }
            if constexpr (kSummary) summarize(panel, corner(tile, p));
            next = next + 1 == kBuffers ? 0 : next + 1;
        }
        if constexpr (kSummary && kAuxLoad) sync_group(self);  // the next loads overwrite what it has read
    }

    PRIMS_INLINE void close() const {
        if (kTmaStore && is_storer()) tma_store_wait<0>();
    }

private:
    // Stores are counted for each thread, so the one that issues them must be the one that waits for them.
    PRIMS_INLINE bool is_storer() const { return this->self.thread() == 0; }

    PRIMS_INLINE u32 buffer(int i) const {
        return this->shared + (this->self.group * kBuffers + i) * (kSlots * kPanelBytes);
    }
    PRIMS_INLINE Barrier fetched() const { return {this->shared + kBufferBytes + 8 * this->self.group}; }

    PRIMS_INLINE WorkTile corner(WorkTile tile, int panel) const {
        return moved(tile, this->self.first_m() + panel / kPanelsPerFragment * 64, panel % kPanelsPerFragment * kPanel);
    }

    PRIMS_INLINE void summarize(u32 panel, WorkTile first) const {
        const auto address = [=](int slot, int row, int column) {
            return panel + slot * kPanelBytes + swizzled(row * kPitch + column * sizeof(Output));
        };
        this->epilogue.summary.template add<Output, kPanelBytes / kPitch, kPitch / 2>(*this, first, address);
    }

    // Two accumulators that are neighbours along wgmma's N. Word `i` of each piece has their loads, and gets a result.
    PRIMS_INLINE void finish_pair(Acc first, Acc second, Array<Array<u32, 4>, kSlots>& pieces, int i,
                                  WorkTile at) const {
        Array<Array<Array<Output, kVectorSize>, kSlots>, 2 / kVectorSize> aux;
#pragma unroll
        for (int n = 0; n < 2 * kSlots; ++n)
            aux[n % 2 / kVectorSize][n / 2][n % kVectorSize] = bit_cast<Array<Output, 2>>(pieces[n / 2][i])[n % 2];
        if constexpr (kSwapped) {
            const auto low = finish<1>({first}, aux[0], at), high = finish<1>({second}, aux[1], moved(at, 0, 1));
#pragma unroll
            for (int slot = 0; slot < kStores; ++slot) pieces[slot][i] = pack(low[slot][0], high[slot][0]);
        } else {
            const auto pairs = finish<2>({first, second}, aux[0], at);
#pragma unroll
            for (int slot = 0; slot < kStores; ++slot) pieces[slot][i] = pack(pairs[slot][0], pairs[slot][1]);
        }
    }

    // A vector of each result. An element past an edge borrows the last one's operands.
    template <int N>
    PRIMS_INLINE auto finish(const Array<Acc, N>& vec, const Array<Array<Output, N>, kSlots>& aux, WorkTile at) const {
        const int row = minimum(at.row, this->scheduler.end_row(at) - 1);
        auto index = this->result.index(at, row, minimum(at.column, this->scheduler.columns - kVectorSize));
        auto finished = this->epilogue.apply(vec, WithAux<decltype(index), Output, N, kSlots>{index, aux}, kVectorSize);
        if constexpr (kStores > 1) return finished;
        else return Array<decltype(finished), 1>{{finished}};
    }

    static PRIMS_INLINE u32 pack(f32 low, f32 high) { return pack2<Output>(low, high); }
    template <class T>
    static PRIMS_INLINE u32 pack(T low, T high) {
        return convert<Output>(low).bits | u32(convert<Output>(high).bits) << 16;
    }

    // The thread's share of a panel's 16 columns from `n` on, as pairs along N. Where its two rows are neighbours,
    // stmatrix has no use: the pairs are regrouped along M, and each is a word of the panel.
    PRIMS_INLINE Array<u32, 4> load_piece(u32 panel, int n) const {
        if constexpr (kInterleave == 1) return load_matrices<kSwapped>(panel + matrix_row(n));
        Array<u32, 4> words;
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = load_shared<u32, 1>(panel + own_word(n, i))[0];
        return regrouped(words);
    }
    PRIMS_INLINE void store_piece(u32 panel, int n, const Array<u32, 4>& pairs) const {
        if constexpr (kInterleave == 1) return store_matrices<kSwapped>(panel + matrix_row(n), pairs);
        const Array<u32, 4> words = regrouped(pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) store_shared(panel + own_word(n, i), words[i]);
    }
    static PRIMS_INLINE Array<u32, 4> regrouped(const Array<u32, 4>& x) {
        return {{__byte_perm(x[0], x[1], 0x5410), __byte_perm(x[0], x[1], 0x7632), __byte_perm(x[2], x[3], 0x5410),
                 __byte_perm(x[2], x[3], 0x7632)}};
    }
    PRIMS_INLINE u32 own_word(int n, int i) const {
        return (n + i / 2 * 8) * kPitch + swizzled((this->self.n() + i % 2) * kPitch + this->self.m() * sizeof(Output));
    }

    // The swizzled offset of the 16 bytes that this lane addresses, in the 16 x 16 piece that starts at `n`.
    PRIMS_INLINE u32 matrix_row(int n) const {
        const int lane = this->self.lane, m = this->self.warp * 16 + lane / 8 % 2 * 8;
        n += lane / 16 * 8;
        return swizzled(((kSwapped ? n : m) + lane % 8) * kPitch + (kSwapped ? m : n) * sizeof(Output));
    }
    static PRIMS_INLINE u32 swizzled(u32 offset) { return offset ^ (offset >> 7 & (kPitch / 16 - 1)) << 4; }
};

}  // namespace prims::hopper
