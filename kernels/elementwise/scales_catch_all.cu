// The catch-all of a reorder's dynamic scales: a block for each scale, which loops over its group.
//
// Generated: Src; Epilogue, which ends before the scale; Scales, with an axis for each of src's; Groups and Group, the
// index spaces of the scales and of one group; Rule; the type Real.
#include "common/numbers/quantize.cuh"
#include "common/reduce.cuh"
#include "common/space.cuh"

extern "C" __global__ void prims_find_scales(Src src, Epilogue epilogue, Scales scales, Groups groups, Group group) {
    for (i64 number = blockIdx.x; number < groups.count; number += gridDim.x) {
        const Groups::At which = groups.locate(number);
        Real amax = 0;
        for (i64 member = threadIdx.x; member < group.count; member += blockDim.x) {
            Group::At at = group.locate(member);
#pragma unroll
            for (int axis = 0; axis < Group::kRank; ++axis) at[axis] += which[axis] * group.dims[axis];
            const Real x = convert<Real>(epilogue.apply(Array<Real, 1>{src.load<Real>(at)}, at, 1)[0]);
            amax = math::max(amax, math::abs(x));
        }
        amax = reduce::block(amax, reduce::Max());
        if (threadIdx.x == 0) scales.store(which, Rule::scale(amax));
    }
}
