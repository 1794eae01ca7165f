// The catch-all for prelu's diff_src.
//
// Generated: DiffDst, Src, Weights (at src's rank), Epilogue, Outputs.
#include "elementwise/prelu.cuh"

using Value = Epilogue::Value;

extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads)
prims_prelu_data_gradient(DiffDst diff_dst, Src src, Weights weights, Epilogue epilogue, Outputs outputs) {
    const auto gradient = [](Value dd, Value x, Value weight) { return prelu::data_gradient(dd, x, weight); };
    outputs.transform<Value>(epilogue, gradient, diff_dst, src, weights);
}
