// What hiprtc predeclares, for clang's bare HIP mode. That mode has no device library, so a kernel that needs one of
// the library's math functions compiles to code that can be inspected, but not loaded.
#pragma once

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define PRIMS_FORCE_INLINE inline __attribute__((always_inline))

#define PRIMS_LAUNCH_BOUNDS(threads, warps, ...) \
    __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(warps)))
#define __launch_bounds__(...) PRIMS_LAUNCH_BOUNDS(__VA_ARGS__, 1, )

#define PRIMS_COORDINATE(variable, axis) PRIMS_##variable(axis)
#define PRIMS_threadIdx(axis) __builtin_amdgcn_workitem_id_##axis()
#define PRIMS_blockIdx(axis) __builtin_amdgcn_workgroup_id_##axis()
#define PRIMS_blockDim(axis) __builtin_amdgcn_workgroup_size_##axis()
#define PRIMS_gridDim(axis) (__builtin_amdgcn_grid_size_##axis() / PRIMS_blockDim(axis))

#include "prelude/builtins.cuh"

__device__ inline void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
__device__ inline void __threadfence_block() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup"); }

__device__ __forceinline__ void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ __forceinline__ int __syncthreads_or(int vote) {
    __shared__ int any;
    __syncthreads();
    any = 0;
    __syncthreads();
    if (vote) any = 1;
    __syncthreads();
    return any;
}

#define PRIMS_ATOMIC(name, builtin)                                                        \
    template <class T, class U> __device__ T name(T* address, U operand) {                 \
        return builtin(address, T(operand), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);   \
    }

PRIMS_ATOMIC(atomicAdd, __hip_atomic_fetch_add)
PRIMS_ATOMIC(atomicMin, __hip_atomic_fetch_min)
PRIMS_ATOMIC(atomicMax, __hip_atomic_fetch_max)
PRIMS_ATOMIC(atomicAnd, __hip_atomic_fetch_and)
PRIMS_ATOMIC(atomicOr, __hip_atomic_fetch_or)
PRIMS_ATOMIC(atomicXor, __hip_atomic_fetch_xor)
PRIMS_ATOMIC(atomicExch, __hip_atomic_exchange)
#undef PRIMS_ATOMIC

template <class T> __device__ T atomicCAS(T* address, T expected, T desired) {
    __hip_atomic_compare_exchange_strong(address, &expected, desired, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}

// The compiler expands some functions itself, and leaves the rest to the device library.
#define PRIMS_BUILTIN(function, T) __device__ inline T function(T x) { return __builtin_##function(x); }
#define PRIMS_LIBRARY(function, T, symbol)                                                  \
    extern "C" __device__ __attribute__((const, visibility("default"))) T symbol(T);        \
    __device__ inline T function(T x) { return symbol(x); }
#define PRIMS_BOTH_BUILTIN(name) PRIMS_BUILTIN(name##f, float) PRIMS_BUILTIN(name, double)
#define PRIMS_FLOAT_BUILTIN(name) PRIMS_BUILTIN(name##f, float) PRIMS_LIBRARY(name, double, __ocml_##name##_f64)
#define PRIMS_NO_BUILTIN(name) \
    PRIMS_LIBRARY(name##f, float, __ocml_##name##_f32) PRIMS_LIBRARY(name, double, __ocml_##name##_f64)

PRIMS_BOTH_BUILTIN(ceil) PRIMS_BOTH_BUILTIN(fabs) PRIMS_BOTH_BUILTIN(floor) PRIMS_BOTH_BUILTIN(rint)
PRIMS_BOTH_BUILTIN(round) PRIMS_BOTH_BUILTIN(sqrt) PRIMS_BOTH_BUILTIN(trunc)
PRIMS_FLOAT_BUILTIN(exp) PRIMS_FLOAT_BUILTIN(exp2) PRIMS_FLOAT_BUILTIN(log) PRIMS_FLOAT_BUILTIN(log2)
PRIMS_NO_BUILTIN(cos) PRIMS_NO_BUILTIN(erf) PRIMS_NO_BUILTIN(erfc) PRIMS_NO_BUILTIN(expm1) PRIMS_NO_BUILTIN(log1p)
PRIMS_NO_BUILTIN(rsqrt) PRIMS_NO_BUILTIN(sin) PRIMS_NO_BUILTIN(tanh)

#undef PRIMS_NO_BUILTIN
#undef PRIMS_FLOAT_BUILTIN
#undef PRIMS_BOTH_BUILTIN
#undef PRIMS_LIBRARY
#undef PRIMS_BUILTIN

#define PRIMS_LIBRARY(function, T, symbol)                                                  \
    extern "C" __device__ __attribute__((const, visibility("default"))) T symbol(T, T);     \
    __device__ inline T function(T x, T y) { return symbol(x, y); }
#define PRIMS_BINARY(name) \
    PRIMS_LIBRARY(name##f, float, __ocml_##name##_f32) PRIMS_LIBRARY(name, double, __ocml_##name##_f64)

PRIMS_BINARY(atan2) PRIMS_BINARY(hypot) PRIMS_BINARY(pow)

#undef PRIMS_BINARY
#undef PRIMS_LIBRARY

__device__ inline float copysignf(float x, float y) { return __builtin_copysignf(x, y); }
__device__ inline double copysign(double x, double y) { return __builtin_copysign(x, y); }
__device__ inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
__device__ inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
__device__ inline float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
__device__ inline double fmax(double x, double y) { return __builtin_fmax(x, y); }
__device__ inline float fminf(float x, float y) { return __builtin_fminf(x, y); }
__device__ inline double fmin(double x, double y) { return __builtin_fmin(x, y); }
