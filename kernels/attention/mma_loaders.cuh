// FlashAttention's tile loaders: cp.async, or loads through registers that convert or dequantize.
//
// A reader wraps an input's accessor, and turns kLength adjacent columns of a row into Operands in two steps:
// `fetch(at, count)` issues the loads, and `convert(fetched, exists)`, which gives zeros unless they exist, is the
// first to wait for them.
//
// Generated: kWarps; kStages, 1 or 2; kPrefetches, whether there are registers to spare for loads in flight.
#pragma once

#include "attention/scores.cuh"
#include "arch/mma_atoms.cuh"

namespace prims::attention {

constexpr int kThreads = kWarps * kLanes;
constexpr int kChunk = kVectorLength<Operand>;

// A row is an odd number of 16-byte chunks long, which spreads a column of them over all banks.
template <int kRows_, int kColumns_>
struct Tile {
    static constexpr int kRows = kRows_, kColumns = kColumns_;
    static constexpr int kPitch = sizeof(Operand) * (kColumns + kChunk), kBytes = kRows * kPitch;

    u8* data;

    static PRIMS_INLINE int offset(int row, int column) { return row * kPitch + column * int(sizeof(Operand)); }
    PRIMS_INLINE u8* at(int row, int column) const { return data + offset(row, column); }
    PRIMS_INLINE Operand* element(int row, int column) const { return reinterpret_cast<Operand*>(at(row, column)); }
};

// Operands that lie in aligned 16-byte chunks.
template <class Source>
struct Copied {
    static constexpr int kLength = kChunk, kMaxHeld = 4;
    using Fetched = Vector<Operand, kLength>;

    Source source;

    PRIMS_INLINE Fetched fetch(const Index<4>& at, int) const { return vector::load<kLength>(source, at); }
    static PRIMS_INLINE Fetched convert(Fetched chunk, bool exists) {
#pragma unroll
        for (u32& word : chunk.words) word = exists ? word : 0;
        return chunk;
    }
};

// Any type, layout and quantization.
template <class Source>
struct Converted {
    static constexpr int kLength = kChunk, kMaxHeld = 0;
    using Fetched = Array<f32, kLength>;

    Source source;

    PRIMS_INLINE Fetched fetch(const Index<4>& at, int count) const {
        Fetched loaded = source.template load_run<f32, kLength>(at, count);
#pragma unroll
        for (int i = 1; i < kLength; ++i) loaded[i] = i < count ? loaded[i] : 0;
        return loaded;
    }
    static PRIMS_INLINE auto convert(const Fetched& loaded, bool exists) {
        return Copied<Source>::convert(vector::pack<Operand>(loaded), exists);
    }
};

// A scale or zero point as it is stored, since converting it would wait for the load.
template <int kNeutral> PRIMS_INLINE f32 stored(Absent, const Index<4>&) { return kNeutral; }
template <int, class T>
PRIMS_INLINE f32 stored(const Single<T>& single, const Index<4>& at) { return single.template load<f32>(at); }
template <int, class T, class Run, class... Blocks>
PRIMS_INLINE T stored(const Tensor<T, 4, Run, Blocks...>& tensor, const Index<4>& at) { return tensor.load(at); }

// Codes of 4 or 8 bits in aligned vectors of 16, which share their scale and zero point.
template <class Source>
struct Dequantized {
    using Code = typename Source::Element;
    static constexpr int kLength = 16, kMaxHeld = 8;
    struct Fetched {
        Vector<Code, kLength> codes;
        decltype(stored<1>(Source{}.scale, {})) scale;
        decltype(stored<0>(Source{}.zero_point, {})) zero_point;
    };

    Source source;

    PRIMS_INLINE Fetched fetch(const Index<4>& at, int) const {
        const Code* codes = source.values.data + source.values.offset(at) / (8 / kBits<Code>);
        return {vector::load<kLength>(codes), stored<1>(source.scale, at), stored<0>(source.zero_point, at)};
    }

    static PRIMS_INLINE auto convert(const Fetched& loaded, bool exists) {
        const f32 scale = exists ? prims::convert<f32>(loaded.scale) : 0;
        Array<f32, kLength> x;
#pragma unroll
        for (int i = 0; i < kLength; ++i) x[i] = centred(loaded, i) * scale;
        return vector::pack<Operand>(x);
    }

private:
    // Converting an integer takes several issue slots, so a code, made unsigned, becomes the low byte of 2^23 instead.
    static PRIMS_INLINE f32 centred(const Fetched& loaded, int i) {
        const f32 zero_point = prims::convert<f32>(loaded.zero_point);
        if constexpr (detail::kIsNarrowFloat<Code>) return prims::convert<f32>(loaded.codes[i]) - zero_point;
        constexpr u32 kField = (1 << kBits<Code>) - 1, kBias = detail::kIsSigned<Code> ? kField / 2 + 1 : 0;
        constexpr int kPerByte = 8 / kBits<Code>;
        const u32 word = loaded.codes.words[i / kPerByte / 4] ^ ~0u / kField * kBias;
        const u32 bytes = word >> i % kPerByte * 4 & kField * 0x01010101;
#if PRIMS_CUDA
        // threadIdx.y is 0. It keeps 2^23 in a register, and so leaves the one immediate operand to the selector.
        const u32 lifted = __byte_perm(bytes, 0x4b000000 + threadIdx.y, 0x7440 + i / kPerByte % 4);
#else
        const u32 lifted = 0x4b000000 | (bytes >> i / kPerByte % 4 * 8 & 0xff);
#endif
        return bit_cast<f32>(lifted) - (0x1p23f + kBias + zero_point);
    }
};

// Consecutive positions of one head.
struct RowRange {
    Row first;
    PRIMS_INLINE Row operator()(int row) const { return {first.batch, first.head, first.position + row}; }
};

// A sequence's queries or keys, as rows of their tensor.
template <bool kOfKeys>
struct Side {
    static constexpr bool kIsEven = !(kOfKeys && kIsPaged);  // its rows are evenly spaced

    const Batch& batch;
    const Sequence& sequence;

    PRIMS_INLINE int end() const { return kOfKeys ? sequence.keys : sequence.queries; }

    // In place of a page that does not exist, the first is read. `is_sound` then spoils the results.
    PRIMS_INLINE Index<4> at(const Row& row, int column) const {
        if constexpr (!kOfKeys) return {row.batch, row.head, sequence.query_row(row.position), column};
        const Slot slot = batch.slot(sequence, kIsPaged ? minimum(row.position, end() - 1) : row.position);
        return {kIsPaged ? maximum(slot.batch, 0) : row.batch, row.head, slot.row, column};
    }
};

// Fills tiles from a tensor, in two calls with the block's work between them. With one stage, only the second writes.
// `locate(row)` finds each row in the sequence, and the tile starts at its column `left`. Rows past the side's end,
// and columns from `columns` on, become zeros.
template <class Reader, class Tile, class Side>
class Loader {
    static constexpr int kPerRow = Tile::kColumns / Reader::kLength;
    static constexpr int kCount = ceil_div(Tile::kRows * kPerRow, kThreads);  // a thread's vectors
    static constexpr bool kKeepsColumn = kThreads % kPerRow == 0;
    static constexpr bool kIsCopy = is_same<Reader, Copied<decltype(Reader::source)>>;
    static constexpr bool kIsAsync = kIsCopy && PRIMS_SM && kStages > 1;
    static constexpr bool kIsHeld = !kIsAsync && kCount <= Reader::kMaxHeld && kPrefetches;  // between the calls

public:
    PRIMS_INLINE Loader(const Reader& reader, Side side, int columns)
        : reader_(reader), side_(side), columns_(columns) {}

    template <class Locate, class Copies>
    PRIMS_INLINE void start(Tile tile, Locate locate, int left, Copies& copies) {
        const auto& source = reader_.source;
        constexpr bool kIsEven = is_same<Locate, RowRange> && Side::kIsEven;
        if constexpr (kIsAsync && kIsEven && kKeepsColumn && Tile::kRows * kPerRow % kThreads == 0) {
            // The usual case in the fewest instructions: a thread's chunks are evenly spaced.
            const int row = threadIdx.x / kPerRow, column = threadIdx.x % kPerRow * kChunk;
            const Operand* from = source.data + source.offset(side_.at(locate(row), left + column));
            const int rows = left + column < columns_ ? side_.end() - locate(row).position : 0;
#pragma unroll
            for (int down = 0; down < Tile::kRows; down += kThreads / kPerRow) {
                copies.template start<16>(tile.at(row, column) + Tile::offset(down, 0), from, down < rows);
                from += kThreads / kPerRow * source.strides[2];
            }
        } else {
            for_each_vector(locate, left, [&](int i, int row, const Row& own, int column, bool exists) {
                if constexpr (kIsAsync) {
                    const Operand* from = source.data + source.offset(side_.at(own, column));
                    copies.template start<16>(tile.at(row, column - left), from, exists);
                } else if constexpr (kIsHeld) {
                    held_[i] = fetch(own, column);
                }
            });
        }
    }

    template <class Locate>
    PRIMS_INLINE void finish(Tile tile, Locate locate, int left) {
        if constexpr (kIsAsync) return;
        for_each_vector(locate, left, [&](int i, int row, const Row& own, int column, bool exists) {
            const auto fetched = kIsHeld ? held_[i] : fetch(own, column);
            vector::store(tile.element(row, column - left), Reader::convert(fetched, exists));
        });
    }

private:
    // A vector that does not exist is fetched from one that does. With no branch, all of them are in flight together.
    PRIMS_INLINE auto fetch(Row row, int column) const {
        row.position = minimum(row.position, side_.end() - 1), column = column < columns_ ? column : 0;
        return reader_.fetch(side_.at(row, column), columns_ - column);
    }

    template <class Locate, class Visit>
    PRIMS_INLINE void for_each_vector(Locate locate, int left, Visit visit) const {
        constexpr int kUnroll = kIsAsync || kIsHeld ? kCount : minimum(kCount, maximum(Reader::kMaxHeld, 2));
#pragma unroll kUnroll
        for (int i = 0; i < kCount; ++i) {
            const u32 number = threadIdx.x + (kKeepsColumn ? 0 : i * kThreads);
            const int row = int(number / kPerRow) + (kKeepsColumn ? i * kThreads / kPerRow : 0);
            const int column = left + number % kPerRow * Reader::kLength;
            if (Tile::kRows * kPerRow % kThreads && row >= Tile::kRows) break;
            const Row own = locate(row);
            visit(i, row, own, column, own.position < side_.end() && column < columns_);
        }
    }

    const Reader& reader_;
    Side side_;
    int columns_;
    Array<typename Reader::Fetched, kIsHeld ? kCount : 1> held_;
};

// The rows of a step's two tiles, and the column where both start.
template <class Locate>
struct Corner {
    Locate first;
    RowRange second;
    int left;
};

// Calls `visit(first tile, second tile, step)` for `steps` steps, each loaded while the one before is being visited.
// `where(step)` is a step's Corner. Copies that were started earlier have arrived by the first visit.
template <class FirstReader, class First, class FirstSide, class SecondReader, class Second, class SecondSide,
          class Where, class Visit>
PRIMS_INLINE void mainloop(u8* stages, Loader<FirstReader, First, FirstSide> first,
                           Loader<SecondReader, Second, SecondSide> second, mma::AsyncCopies& copies, int steps,
                           Where where, Visit visit) {
#pragma unroll 1
    for (int step = -1; step < steps; ++step) {
        constexpr int kStageBytes = First::kBytes + Second::kBytes;
        u8 *now = stages + (step & (kStages - 1)) * kStageBytes, *next = stages + (~step & (kStages - 1)) * kStageBytes;
        const auto corner = where(step + 1);
        if (step + 1 < steps) {
            first.start(First{next}, corner.first, corner.left, copies);
            second.start(Second{next + First::kBytes}, corner.second, corner.left, copies);
        }
        copies.end_group();
        mma::keep_order();
        if (step >= 0) visit(First{now}, Second{now + First::kBytes}, step);
        if (kStages == 1) mma::sync_shared();
        if (step + 1 < steps) {
            first.finish(First{next}, corner.first, corner.left);
            second.finish(Second{next + First::kBytes}, corner.second, corner.left);
        }
        copies.wait<0>();
        mma::sync_shared();
    }
}

// `mainloop` for two stages of asynchronous copies, where `visit` chooses when to start the next step's: it calls its
// fourth argument once. That has no branch, so one step more is loaded, as far as its rows exist.
template <class First, class Second, class FirstLoader, class SecondLoader, class Where, class Visit>
PRIMS_INLINE void async_mainloop(u8* stages, FirstLoader first, SecondLoader second, mma::AsyncCopies& copies,
                                 int steps, Where where, Visit visit) {
    const auto stage = [&](int step) { return stages + (step & 1) * (First::kBytes + Second::kBytes); };
    const auto start = [&](int step) {
        const auto corner = where(step);
        first.start(First{stage(step)}, corner.first, corner.left, copies);
        second.start(Second{stage(step) + First::kBytes}, corner.second, corner.left, copies);
        copies.end_group();
    };
    start(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        copies.wait<0>();
        mma::sync_shared();
        visit(First{stage(step)}, Second{stage(step) + First::kBytes}, step, [&] { start(step + 1); });
    }
    copies.wait<0>();
}

// A tensor of `columns` columns, as a kernel reads one sequence of it.
template <class Reader, bool kOfKeys>
struct Input {
    const Reader& reader;
    Side<kOfKeys> side;
    int columns;

    template <class Tile>
    PRIMS_INLINE Loader<Reader, Tile, Side<kOfKeys>> loader() const { return {reader, side, columns}; }

    // Starts the load of a tile that is no part of a mainloop's stages.
    template <class Tile, class Locate>
    PRIMS_INLINE void fill(Tile tile, Locate locate, int left, mma::AsyncCopies& copies) const {
        auto one = loader<Tile>();
        one.start(tile, locate, left, copies);
        one.finish(tile, locate, left);
    }
};

}  // namespace prims::attention
