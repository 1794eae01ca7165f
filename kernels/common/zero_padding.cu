// Zeroes a box of a blocked tensor's padding, which begins at `corner`, one thread an element.
//
// Generated: Dst, Box.

extern "C" __global__ void prims_zero_box(Dst dst, Box box, Box::At corner) {
    for_each_index(box, [&](Box::At at) {
#pragma unroll
        for (int axis = 0; axis < Box::kRank; ++axis) at[axis] += corner[axis];
        dst.store(at, 0);
    });
}
