// The catch-all filter: a thread for each output, at any rank. "conv/filter/window.cuh" lists what is generated.
#include "conv/filter/window.cuh"

extern "C" __global__ void prims_filter(Src src, Weights weights, Epilogue epilogue, Outputs outputs, Window window) {
    for_each_output(outputs, epilogue, [&](const At& at) { return result_of(window_sum(src, weights, window, at)); });
}
