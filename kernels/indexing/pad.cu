// Pad: each run of dst is read from where the border rule maps it in src, or is a constant.
//
// Generated: Src, Epilogue, Outputs; Value; kMode; kPaddedAxes (a bit for each); kRun.
#include "common/border.cuh"

using At = Outputs::At;

extern "C" __global__ void prims_pad(Src src, At sizes, At before, Component<Epilogue::Value> value, Epilogue epilogue,
                                     Outputs outputs) {
    for_each_run(outputs, epilogue.output, [&](const At& at) {
        At in_src = at;
        bool is_constant = false;
#pragma unroll
        for (int axis = 0; axis < Outputs::kRank; ++axis) {
            if ((kPaddedAxes >> axis & 1) == 0) continue;
            in_src[axis] -= before[axis];
            if (u64(in_src[axis]) < u64(sizes[axis])) continue;
            if (kMode == border::kConstant) is_constant = true;
            else in_src[axis] = border::source<kMode>(in_src[axis], sizes[axis]);
        }
        const auto run = is_constant ? repeated<kRun>(convert<Value>(value)) : src.load_run<Value, kRun>(in_src, kRun);
        finish_run(epilogue, at, run, kRun);
    });
}
