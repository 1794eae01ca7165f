// Resampling by any ratio, in every pass: a thread gathers kVectorSize channels of one position.
//
// Generated: Input (src or diff_dst), Epilogue, Grid; the divisor Quotient; kAxes, kVectorSize, kForward, kLinear.
#include "stencil/resampling.cuh"

using namespace stencil;
using Geometry = Box<ResamplingAxis<Quotient, Epilogue::Value, kForward, kLinear>, kAxes>;

extern "C" __global__ void prims_resampling(Input input, Geometry box, Epilogue epilogue, Grid grid) {
    for_each_vector<kVectorSize>(grid, epilogue, [&](const auto& at, int count) {
        return box.weighted_sum<kVectorSize>(input, at, count);
    });
}
