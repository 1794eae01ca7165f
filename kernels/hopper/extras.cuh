// The optional parts of a product: scales that vary along the sum, a veto, and a gate's activation.
#pragma once

#include "hopper/tiling.cuh"

namespace prims::hopper {

// A factor's scales: one for every kLineGroup lines and every `step_group` steps.
template <class T, int kLineGroup_>
struct BlockScales {
    static constexpr int kLineGroup = kLineGroup_;

    const T* data;
    u32 line_stride, step_stride, step_group;
    int last_line;

    PRIMS_INLINE u32 line_offset(int line) const { return u32(minimum(line, last_line)) / kLineGroup * line_stride; }
};

// The scales that one thread needs of one side of a tile, `line(i)` being the line of the i-th. They are loaded a step
// ahead of their use, since a step is about as long as a trip to L2.
template <class Scales, int kCount>
class SideScales {
public:
    template <class Line>
    PRIMS_INLINE SideScales(const Scales& scales, u32 first_step, u32 steps, Line line)
        : scales_(scales), step_(first_step), last_step_(first_step + steps - 1) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) offsets_[i] = scales.line_offset(line(i));
        fetch();
    }

    PRIMS_INLINE void advance() {
        current_ = next_;
        step_ = minimum(step_ + 1, last_step_);
        fetch();
    }

    PRIMS_INLINE f32 operator[](int i) const { return current_[i]; }

private:
    PRIMS_INLINE void fetch() {
        const auto* row = scales_.data + (scales_.step_group == 1 ? step_ : step_ / scales_.step_group) * scales_.step_stride;
#pragma unroll
        for (int i = 0; i < kCount; ++i) next_[i] = convert<f32>(row[offsets_[i]]);
    }

    const Scales& scales_;
    u32 step_, last_step_;
    Array<u32, kCount> offsets_;
    Array<f32, kCount> current_, next_;
};

template <int kCount>
struct SideScales<Absent, kCount> {
    template <class Line> PRIMS_INLINE SideScales(Absent, u32, u32, Line) {}
    PRIMS_INLINE void advance() {}
    PRIMS_INLINE f32 operator[](int) const { return 1; }
};

template <class Scales> constexpr int kLineGroup = Scales::kLineGroup;
template <> constexpr int kLineGroup<Absent> = kTileN;

PRIMS_INLINE constexpr int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// Both sides' scales. Where a group spans whole pieces of a tile, one value serves each piece.
template <class MScales, class NScales>
class StepScales {
    static constexpr int kPerSlab = kLineGroup<MScales> % 16 ? 2 : 1;  // a warp's rows are 16 neighbours
    static constexpr int kSpan = common_divisor(kLineGroup<NScales>, kTileN);
    static constexpr bool kPerColumn = kSpan % 8 != 0;

public:
    PRIMS_INLINE StepScales(const MScales& m_scales, const NScales& n_scales, Tile tile, Consumer self, u32 first_step, u32 steps)
        : m_(m_scales, first_step, steps, [=](int i) {
              return (kSwapped ? tile.column : tile.row) + self.first_m() + i / kPerSlab * 64 + self.m() + i % kPerSlab * 8;
          }),
          n_(n_scales, first_step, steps, [=](int i) {
              return (kSwapped ? tile.row : tile.column) + (kPerColumn ? i / 2 * 8 + self.n() + i % 2 : i * kSpan);
          }) {}

    PRIMS_INLINE void advance() { m_.advance(), n_.advance(); }

    // The scale of accumulator `i` of a slab.
    PRIMS_INLINE f32 at(int slab, int i) const {
        return m_[slab * kPerSlab + i / 2 % kPerSlab] * n_[kPerColumn ? i / 4 * 2 + i % 2 : i / 4 * 8 / kSpan];
    }

private:
    SideScales<MScales, kSlabs * kPerSlab> m_;
    SideScales<NScales, kPerColumn ? kTileN / 4 : kTileN / kSpan> n_;
};

// Flags that an earlier kernel wrote. If any is set, another kernel computes this result, and this one writes nothing.
struct Veto {
    const u32* flags;
    u32 count;
};

template <class RowScales, class ColumnScales, class VetoOrAbsent, class Activation>
struct ExtrasOf {
    RowScales row_scales;
    ColumnScales column_scales;
    VetoOrAbsent veto;
    Activation activate;

    PRIMS_INLINE auto scales(Tile tile, Consumer self, u32 first_step, u32 steps) const {
        if constexpr (kSwapped)
            return StepScales<ColumnScales, RowScales>(column_scales, row_scales, tile, self, first_step, steps);
        else
            return StepScales<RowScales, ColumnScales>(row_scales, column_scales, tile, self, first_step, steps);
    }

    // By a whole warp.
    PRIMS_INLINE bool is_vetoed() const {
        if constexpr (is_same<VetoOrAbsent, Absent>) {
            return false;
        } else {
            u32 any = 0;
#pragma unroll 8
            for (u32 i = lane_id(); i < veto.count; i += 32) any |= veto.flags[i];
            return __any_sync(~0u, any);
        }
    }
};

}  // namespace prims::hopper
