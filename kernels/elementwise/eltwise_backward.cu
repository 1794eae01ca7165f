// The gradient of eltwise.
//
// Generated: DiffDst, Saved (src or dst, as the algorithm needs), Epilogue, Outputs; the macro ALGORITHM.
#include "common/eltwise_backward.cuh"

using Value = Epilogue::Value;

extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads)
prims_eltwise_gradient(DiffDst diff_dst, Saved saved, Value alpha, Value beta, Epilogue epilogue, Outputs outputs) {
    const auto gradient = [=](Value dd, Value x) { return eltwise_backward::ALGORITHM(dd, x, alpha, beta); };
    outputs.transform<Value>(epilogue, gradient, diff_dst, saved);
}
