// The catch-all of reorder and concat: copies src to the box of dst that begins at `corner`, one thread an element.
//
// Generated: Src, Epilogue, Box; the type Value, which is src's own unless it is dequantized, so that bits are kept.
#include "common/space.cuh"

extern "C" __global__ void prims_copy_box(Src src, Epilogue epilogue, Box box, Box::At corner) {
    for_each_index(box, [&](const Box::At& at) {
        Box::At in_dst;
#pragma unroll
        for (int axis = 0; axis < Box::kRank; ++axis) in_dst[axis] = corner[axis] + at[axis];
        if (box.is_padding(at))
            epilogue.output.store(in_dst, 0);
        else
            finish(epilogue, in_dst, src.load<Value>(at));
    });
}
