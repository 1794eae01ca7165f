// A weighted sum of any number of sources, in one pass.
//
// Generated: Sources (a chain of SumSources), Epilogue, Outputs.

extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads)
prims_weighted_sum(PRIMS_GRID_CONSTANT Sources sources, Epilogue epilogue, Outputs outputs) {
    outputs.transform<Epilogue::Value>(epilogue, [](auto sum) { return sum; }, sources);
}
