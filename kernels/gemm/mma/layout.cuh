// Hierarchical layouts, as in CuTe but with run-time sizes, of out[batch, row, column] = sum over k of a * b.
//
// Each of the four modes has submodes. A convolution's row has (w, h, n) and its k has (channel, tap x, tap y); a
// matmul's have one each. impls/gemm/mma/params.py writes these structs.
//
// Word is u32 where every offset and key is known to fit, and u64 elsewhere. Its arithmetic wraps, so it holds
// negative steps too. Indices are always below 2^31.
#pragma once

#include "common/border.cuh"
#include "common/divisor.cuh"
#include "common/epilogue.cuh"

namespace prims::mma {

// A shape of N modes, the fastest first, that turns an index into coordinates. The last has no limit.
template <class Word, int N>
struct ModeSizes {
    struct { MagicDivisor<Word> divisor; Word size; } modes[N];

    PRIMS_INLINE Array<u32, N> coordinates(u32 number) const {
        Array<u32, N> coordinates;
#pragma unroll
        for (int i = 0; i + 1 < N; ++i) {
            const u32 rest = modes[i].divisor.divide(number);
            coordinates[i] = number - rest * u32(modes[i].size);
            number = rest;
        }
        coordinates[N - 1] = number;
        return coordinates;
    }
};

// What an index adds to an element's address, and to its key: its spatial position, a bit field for each axis.
template <class Word>
struct Position {
    Word offset, key;
    PRIMS_INLINE Position operator+(const Position& other) const { return {offset + other.offset, key + other.key}; }
    PRIMS_INLINE Position operator*(u32 count) const { return {offset * count, key * count}; }
    PRIMS_INLINE conditional<sizeof(Word) == 4, s32, i64> signed_offset() const { return offset; }
};

// One mode of an operand. The step of a carry also takes back the lower submode, so no remainder is needed.
template <class Word, int kModes>
struct Mode {
    Mode<Word, kModes - 1> lower;
    MagicDivisor<Word> divisor;
    Position<Word> carry;

    PRIMS_INLINE u32 count() const { return lower.count(); }
    PRIMS_INLINE Position<Word> step() const { return lower.step(); }

    // Leaves the coordinate of the last submode in `index`.
    PRIMS_INLINE Position<Word> consume(u32& index) const {
        const Position<Word> position = lower.consume(index);
        index = divisor.divide(index);
        return position + carry * index;
    }
    PRIMS_INLINE Position<Word> operator()(u32 index) const { return consume(index); }
};

template <class Word>
struct Mode<Word, 1> {
    Word size;
    Position<Word> unit;

    PRIMS_INLINE u32 count() const { return size; }
    PRIMS_INLINE Position<Word> step() const { return unit; }
    PRIMS_INLINE Position<Word> consume(u32 index) const { return unit * index; }
    PRIMS_INLINE Position<Word> operator()(u32 index) const { return consume(index); }
};

// The axes on which a window meets padding that repeats the image: where each one's field lies in a key, the field's
// guard bit once it is shifted down, and the image's size and stride.
template <class Word, int kAxes>
struct Borders {
    struct { Word shift, guard, size, stride; } axes[kAxes];
};
template <class Word> struct Borders<Word, 0> {};

// One operand. `mn` is the row of A or the column of B. Its Traits have
//
//     Element, Word, and the number of submodes of each mode
//     kVector      the elements of one access, which are aligned, and either all exist or all do not
//     kKMajor      whether they are neighbours along K, or else along M or N
//     kHasHalo     whether a position may lie in a convolution's padding, where it reads as zero
//     kBorder      a `border::Mode`. With any but the constant one it reads a pixel there instead, on kBorderAxes axes
//     kEvenTiles   whether no carry of k falls inside a k-tile
template <class Traits>
struct OperandView : Borders<typename Traits::Word, Traits::kBorderAxes> {
    using Word = typename Traits::Word;

    Mode<Word, Traits::kBatchModes> batch;
    Mode<Word, Traits::kMnModes> mn;
    Mode<Word, Traits::kKModes> k;
    Position<Word> origin;
    Word guards, slack;

    // A field of a key holds G + position, where G is its guard bit, and of `slack` G - size. So the guard bit is set
    // in the key if position >= 0, and in their sum if position < size. Only a field that fails can carry.
    PRIMS_INLINE bool is_inside(Word key) const {
        return !Traits::kHasHalo || Traits::kBorderAxes > 0 || (~(key & (key + slack)) & guards) == 0;
    }

    // The offset of the element that is read at `position`.
    PRIMS_INLINE auto source(Position<Word> position) const {
        if constexpr (Traits::kBorderAxes > 0) {
#pragma unroll
            for (const auto& axis : this->axes) {
                const int i = (position.key >> u32(axis.shift) & (2 * axis.guard - 1)) - axis.guard;
                position.offset += Word(border::near_source<Traits::kBorder>(i, axis.size) - i) * axis.stride;
            }
        }
        return position.signed_offset();
    }
};

// How one mode of the contraction moves along the axes of the output, a submode for each of kAxes.
template <class Word, int... kAxes>
struct OutputLayout {
    static constexpr int kModes = sizeof...(kAxes);

    ModeSizes<Word, kModes> sizes;
    Word steps[kModes];
    Word count;
    Word width;  // of the first submode in the output; a repacked operand may have more

    // Moves `at` to the kVectorSize indices from `index` on, and returns whether they exist: all of them do, or none.
    // In place of those that do not, it moves to some that do.
    template <int kVectorSize, int kRank>
    PRIMS_INLINE bool move(Array<u32, kRank>& at, u32 index) const {
        auto coordinates = sizes.coordinates(minimum(index, u32(count) - kVectorSize));
        const bool exists = (index < u32(count)) & (coordinates[0] < u32(width));
        coordinates[0] = minimum(coordinates[0], u32(width) - kVectorSize);
        int i = 0;
        ((at[kAxes] += coordinates[i] * u32(steps[i]), ++i), ...);
        return exists;
    }
};

template <class Word, int kRank, class Batches, class Rows, class Columns>
struct OutputMap {
    Batches batches;
    Rows rows;
    Columns columns;
    Word origin[kRank];

    // `at` is always inside the output, so an epilogue can load its operands without a branch.
    struct Vec {
        Index<kRank> at;
        bool exists;
    };

    template <int kVectorSize>
    PRIMS_INLINE Vec locate(u32 batch, u32 row, u32 column) const {
        Array<u32, kRank> at;
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) at[axis] = origin[axis];
        batches.template move<1>(at, batch);
        Vec vec;
        vec.exists = rows.template move<1>(at, row);
        vec.exists &= columns.template move<kVectorSize>(at, column);
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) vec.at[axis] = at[axis];
        return vec;
    }
};

}  // namespace prims::mma
