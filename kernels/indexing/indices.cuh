// The indices of gather and scatter, which choose slices along kAxis of the *indexed* tensor.
//
// In the tensor of those *slices*, the indices' own axes stand in place of kAxis. A *position* is an index's place
// among all of them, in row-major order.
#pragma once

#include "common/space.cuh"

#if PRIMS_EMULATOR
extern "C" int snprintf(char*, size_t, const char*, ...) noexcept;
#endif

namespace prims {

constexpr i64 kNoRow = -1;

// An index is out of range. The emulator ends the launch and names it; on a GPU the caller goes on without it.
#if PRIMS_EMULATOR
PRIMS_EMULATOR_UNCHECKED inline void refuse_index(i64 index, int axis, i64 size) {
    char message[128];
    snprintf(message, sizeof message, "read the index %lld, which is out of range for axis %d of size %lld", index,
             axis, size);
    emulator::fail(message);
}
#else
PRIMS_INLINE void refuse_index(i64, int, i64) {}
#endif

// With kWraps a negative index counts from the end, and without it names no row.
template <class Values, int kRank, int kAxis, bool kWraps>
struct IndexTensor {
    Values values;
    Index<kRank> dims;
    i64 count, axis_size;

    // The row of the indexed tensor, or kNoRow.
    PRIMS_INLINE i64 row_at(const Index<kRank>& at) const {
        const i64 index = values.template load<i64>(at), row = kWraps && index < 0 ? index + axis_size : index;
        if (u64(row) < u64(axis_size)) return row;
        if (kWraps || index >= 0) refuse_index(index, kAxis, axis_size);
        return kNoRow;
    }
    PRIMS_INLINE i64 row(i64 position) const { return row_at(locate(position)); }
    PRIMS_INLINE i64 stored(i64 position) const { return values.template load<i64>(locate(position)); }

    // The part of an index of the slices that is the indices'.
    template <class At>
    PRIMS_INLINE Index<kRank> own_part(const At& in_slices) const {
        Index<kRank> at = {};
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) at[axis] = in_slices[kAxis + axis];
        return at;
    }

    PRIMS_INLINE i64 position_of(const Index<kRank>& at) const {
        i64 position = 0;
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) position = position * dims[axis] + at[axis];
        return position;
    }

    template <int kSlicesRank>
    PRIMS_INLINE auto in_indexed(const Index<kSlicesRank>& in_slices, i64 row) const {
        Index<kSlicesRank - kRank + 1> at;
#pragma unroll
        for (int axis = 0; axis <= kSlicesRank - kRank; ++axis)
            at[axis] = axis == kAxis ? row : in_slices[axis < kAxis ? axis : axis + kRank - 1];
        return at;
    }

    template <int kIndexedRank>
    PRIMS_INLINE auto in_slices(const Index<kIndexedRank>& in_indexed, i64 position) const {
        const Index<kRank> own = locate(position);
        Index<kIndexedRank + kRank - 1> at = {};
#pragma unroll
        for (int axis = 0; axis < kIndexedRank + kRank - 1; ++axis) {
            const bool is_own = kAxis <= axis && axis < kAxis + kRank;
            at[axis] = is_own ? own[axis - kAxis] : in_indexed[axis < kAxis ? axis : axis - kRank + 1];
        }
        return at;
    }

private:
    PRIMS_INLINE Index<kRank> locate(u64 position) const {
        Index<kRank> at;
#pragma unroll
        for (int axis = kRank - 1; axis > 0; --axis) at[axis] = take_digit(position, dims[axis]);
        at[0] = position;
        return at;
    }
};

// An index after sorting. One that names no row has the axis's size, and so comes last.
struct alignas(8) SortedIndex {
    u32 row, position;
};

}  // namespace prims
