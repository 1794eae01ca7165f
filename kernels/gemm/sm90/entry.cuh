// The entry points of a warp-specialized GEMM, once its `Result` and the name PRIMS_ENTRY are defined.
//
// Generated: the loaders Rows and Columns; Epilogue; Scheduler; Extras.
#pragma once

#ifdef PRIMS_SIBLINGS
// So many problems of one shape. Each has a row of the grid.
struct Sibling {
    Rows rows;
    Columns columns;
    Result result;
    Epilogue epilogue;
    Scheduler scheduler;
    Extras extras;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    PRIMS_ENTRY(const __grid_constant__ Array<Sibling, PRIMS_SIBLINGS> siblings) {
    const Sibling& own = siblings[blockIdx.y];
    gemm(own.rows, own.columns, own.result, own.epilogue, siblings[0].scheduler, own.extras);
}
#else
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    PRIMS_ENTRY(const __grid_constant__ Rows rows, const __grid_constant__ Columns columns,
                const __grid_constant__ Result result, const __grid_constant__ Epilogue epilogue,
                const __grid_constant__ Scheduler scheduler, const __grid_constant__ Extras extras) {
    gemm(rows, columns, result, epilogue, scheduler, extras);
}
#endif

extern "C" __global__ void __launch_bounds__(kConsumerThreads)
    prims_split_k_reduce(const __grid_constant__ Result result, const __grid_constant__ Epilogue epilogue,
                         const __grid_constant__ TileScheduler scheduler, const __grid_constant__ Extras extras,
                         split_k::WarpTeam team) {
    if constexpr (kWorkspaceSplitK) reduce_partials(result, epilogue, scheduler, extras, team);
}
