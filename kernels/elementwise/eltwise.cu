// The forward pass of eltwise: an activation function of each element.
//
// Generated: Src, Epilogue, Outputs; the macro ALGORITHM.
#include "common/eltwise.cuh"

using Value = Epilogue::Value;

extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads)
prims_eltwise_forward(Src src, Component<Value> alpha, Component<Value> beta, Epilogue epilogue, Outputs outputs) {
    outputs.transform<Value>(epilogue, [=](Value x) { return eltwise::ALGORITHM(x, alpha, beta); }, src);
}
