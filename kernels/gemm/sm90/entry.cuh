// The entry points of a warp-specialized GEMM, once its `Result` and the name PRIMS_ENTRY are defined.
//
// Generated: the loaders Rows and Columns; Epilogue; Scheduler; Extras.
#pragma once

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    PRIMS_ENTRY(const __grid_constant__ Rows rows, const __grid_constant__ Columns columns,
                const __grid_constant__ Result result, const __grid_constant__ Epilogue epilogue,
                const __grid_constant__ Scheduler scheduler, const __grid_constant__ Extras extras) {
    gemm(rows, columns, result, epilogue, scheduler, extras);
}

extern "C" __global__ void __launch_bounds__(kConsumerThreads)
    split_k_reduce(const __grid_constant__ Result result, const __grid_constant__ Epilogue epilogue,
                   const __grid_constant__ TileScheduler scheduler, const __grid_constant__ Extras extras,
                   split_k::WarpTeam team) {
    if constexpr (kWorkspaceSplitK) reduce_partials(result, epilogue, scheduler, extras, team);
}
