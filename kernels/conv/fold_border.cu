// The last step of a dgrad with a border: a pixel of diff_src is the sum of its images in the padded gradient.
//
// That gradient may lack the middle of an axis, and then so do the outputs. A thread takes a run of channels, which
// share the search for the images.
//
// Generated: Gradient, Epilogue, Outputs; the accumulator's type Acc; kAxes; kRun; kBorder, a `border::Mode`.
#include "common/border.cuh"

struct Geometry {
    Index<kAxes> sizes, begin, end;  // of the image, and the indices of the padded one
    Index<kAxes> margin, skipped;    // this many are left out, from index `margin` on
};

extern "C" __global__ void prims_fold_border(Gradient gradient, Epilogue epilogue, Outputs outputs, Geometry geometry) {
    pdl_prologue();
    for_each_index(outputs, [&](Outputs::At at) {
        if (outputs.is_padding(at)) return epilogue.output.store(at, 0);
        at[1] *= kRun;
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis)
            if (at[2 + axis] >= geometry.margin[axis]) at[2 + axis] += geometry.skipped[axis];
        Array<Acc, kRun> acc = {};
        border::for_each_image<kBorder>(at, geometry.sizes, geometry.begin, geometry.end, [&](Outputs::At image) {
#pragma unroll
            for (int axis = 0; axis < kAxes; ++axis) {
                const i64 skipped = image[2 + axis] >= geometry.margin[axis] ? geometry.skipped[axis] : 0;
                image[2 + axis] -= geometry.begin[axis] + skipped;
            }
            const auto run = gradient.load_run<Acc, kRun>(image, kRun);
#pragma unroll
            for (int i = 0; i < kRun; ++i) acc[i] += run[i];
        });
        finish_run(epilogue, at, acc, kRun);
    });
}
