// The geometry of a convolution or a deconvolution, for naive kernels. All of it arrives with the launch.
#pragma once

#include "common/border.cuh"

namespace prims {

template <int kAxes, bool kHasGroupAxis, bool kIsTransposed, int kBorder_>
struct ConvGeometry {
    static constexpr int kBorder = kBorder_;  // a `border::Mode`
    using At = Index<2 + kAxes>;  // in an activation: image, channel, position
    using WeightsAt = Index<2 + kHasGroupAxis + kAxes>;
    using Spatial = Index<kAxes>;

    // A weight, whichever form the tensor has.
    struct Weight {
        i64 group, output, input;  // the channels count from the start of the group
        Spatial tap;
    };

    i64 group_inputs, group_outputs;  // channels in one group
    // The window slides over an image: src, or if kIsTransposed dst. The other activation has a pixel for each window.
    Spatial image_sizes, window_counts, filter;
    // Tap k of window o meets pixel o * stride + k * step + shift. A flipped filter has a negative step.
    Spatial stride, step, shift;

    PRIMS_INLINE i64 src_channel(const Weight& weight) const { return weight.group * group_inputs + weight.input; }
    PRIMS_INLINE i64 dst_channel(const Weight& weight) const { return weight.group * group_outputs + weight.output; }

    PRIMS_INLINE WeightsAt index_of(const Weight& weight) const {
        WeightsAt at = {weight.group};
        at[kHasGroupAxis] = kHasGroupAxis ? weight.output : dst_channel(weight);
        at[kHasGroupAxis + 1] = weight.input;
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) at[kHasGroupAxis + 2 + axis] = weight.tap[axis];
        return at;
    }

    PRIMS_INLINE Weight weight_at(const WeightsAt& at) const {
        const i64 channel = kHasGroupAxis ? at[0] * group_outputs + at[1] : at[0];
        Weight weight = {channel / group_outputs, channel % group_outputs, at[kHasGroupAxis + 1], {}};
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) weight.tap[axis] = at[kHasGroupAxis + 2 + axis];
        return weight;
    }

    // Steps to the next tap, and says whether there was one.
    PRIMS_INLINE bool advance(Spatial& tap) const {
#pragma unroll
        for (int axis = kAxes - 1; axis >= 0; --axis) {
            if (++tap[axis] < filter[axis]) return true;
            tap[axis] = 0;
        }
        return false;
    }

    // They move a position in one activation to the one in the other that `tap` joins it to. False if there is none.
    // One in the image's border may be moved from. Moving to it gives the pixel that it repeats.
    PRIMS_INLINE bool to_src(At& at, const Spatial& tap) const { return move<kIsTransposed>(at, tap); }
    PRIMS_INLINE bool to_dst(At& at, const Spatial& tap) const { return move<!kIsTransposed>(at, tap); }

    template <bool kFromImage>
    PRIMS_INLINE bool move(At& at, const Spatial& tap) const {
        bool exists = true;
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) {
            if constexpr (kFromImage) {
                const i64 distance = at[2 + axis] - tap[axis] * step[axis] - shift[axis];
                at[2 + axis] = distance / stride[axis];
                exists &= distance % stride[axis] == 0 && u64(at[2 + axis]) < u64(window_counts[axis]);
            } else {
                at[2 + axis] = at[2 + axis] * stride[axis] + tap[axis] * step[axis] + shift[axis];
                if (u64(at[2 + axis]) < u64(image_sizes[axis])) continue;
                if (kBorder == border::kConstant) exists = false;
                else at[2 + axis] = border::source<kBorder>(at[2 + axis], image_sizes[axis]);
            }
        }
        return exists;
    }
};

}  // namespace prims
