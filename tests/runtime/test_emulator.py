"""The emulator runs ordinary CUDA C as a GPU does, and reports what a GPU would let pass in silence."""

import multiprocessing
import platform
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import prims
from prims.runtime import emulator
from prims.runtime.compilers import zig

RELU = """extern "C" __global__ void k(const float* x, float* y, long long n) {
    long long i = blockIdx.x * 256LL + threadIdx.x;
    if (i < n) y[i] = x[i] < 0 ? 0 : x[i];
}"""


def kernel(body):
    return f'extern "C" __global__ void k(const float* x, float* y) {{\n const int t = threadIdx.x; {body} }}'


def ramp(n):
    x = np.arange(n, dtype=np.float32)
    x.flags.writeable = False
    return x


@pytest.fixture
def cuda_engine(kernel_engine):
    if kernel_engine.target.vendor != "nvidia":
        pytest.skip("the source is in NVIDIA's dialect")
    return kernel_engine


@pytest.fixture
def relu(run_kernel):
    def run(x, engine="emulator"):
        x, y = np.float32(x), np.full(len(x), np.nan, np.float32)
        run_kernel(engine, RELU, grid=len(x) // 256 + 1, block=256, x=x, y=y, n=np.int64(len(x)))
        return y

    return run


def test_source_needs_no_include(kernel_engine, relu):
    x = np.arange(-500, 500)
    np.testing.assert_array_equal(relu(x, kernel_engine), np.maximum(x, 0))


def test_indices_and_structs_by_value(kernel_engine, run_kernel):
    text = """struct Weights { char pad; double scale; int axes[6]; };
    __constant__ int kBias[2] = {7, 9};
    extern "C" __global__ void __launch_bounds__(24) k(char first, Weights w, double* __restrict__ y) {
        const unsigned at[] = {blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.z, threadIdx.y, threadIdx.x};
        const unsigned sizes[] = {gridDim.z, gridDim.y, gridDim.x, blockDim.z, blockDim.y, blockDim.x};
        int position = 0, sum = first + kBias[threadIdx.x % 2];
        for (int i = 0; i < 6; ++i) position = position * sizes[i] + at[i], sum += at[i] * w.axes[i];
        y[position] = sum * w.scale;
    }"""
    layout = np.dtype([("pad", "i1"), ("scale", "f8"), ("axes", "i4", 6)], align=True)
    weights, y = np.array([(0, 0.5, 10 ** np.arange(6))], layout)[0], np.empty((2, 3, 5, 2, 3, 4))
    run_kernel(kernel_engine, text, grid=(5, 3, 2), block=(4, 3, 2), first=np.int8(1), w=weights, y=y)
    index = np.indices(y.shape)
    np.testing.assert_array_equal(y, (np.tensordot(weights["axes"], index, 1) + 8 + index[5] % 2 * 2) / 2)


def test_static_and_dynamic_shared_memory_and_vectors(cuda_engine, run_kernel):
    body = """__shared__ alignas(16) float tile[256]; extern __shared__ float4 quads[];
        quads[t] = __ldg(reinterpret_cast<const float4*>(x) + blockIdx.x * 64 + t);
        __syncthreads();
        const float4 q = quads[63 - t];
        reinterpret_cast<float4*>(tile)[t] = make_float4(q.w, q.z, q.y, q.x);
        __syncthreads();
        for (int i = t; i < 256; i += 64) y[blockIdx.x * 256 + i] = sqrt(tile[i] * tile[i]) + fmaxf(0, -expf(t));"""
    y = np.empty(768, np.float32)
    run_kernel(cuda_engine, kernel(body), grid=3, block=64, shared_bytes=1024, x=ramp(768), y=y)
    np.testing.assert_array_equal(y.reshape(3, 256), ramp(768).reshape(3, 256)[:, ::-1])


def test_warp_operations(cuda_engine, run_kernel):
    text = """extern "C" __global__ void k(unsigned* out) {
        const unsigned t = threadIdx.x, all = 0xffffffff;
        if (t >= 64) return;
        out += t;
        out[0] = __shfl_sync(all, t, 11, 8);
        out[64] = __shfl_up_sync(all, t, 3, 16);
        out[128] = __shfl_down_sync(all, t, 5);
        out[192] = __shfl_xor_sync(all, t, 4, 4);
        out[256] = __ballot_sync(all, t % 3 == 0);
        out[320] = __any_sync(all, t == 40) + 2 * __all_sync(all, t != 40);
        if (t % 2) out[384] = __shfl_sync(0xaaaaaaaa, t, 1);
        else out[384] = __shfl_xor_sync(0x55555555, t, 2);
        out[448] = __syncthreads_count(t % 5 == 0);
    }"""
    out, t = np.empty((8, 64), np.uint32), np.arange(64)
    run_kernel(cuda_engine, text, block=96, out=out)
    ballots = ((t % 3 == 0) << t % 32).reshape(2, 32).sum(axis=1)
    want = [
        t // 8 * 8 + 3,
        np.where(t % 16 >= 3, t - 3, t),
        np.where(t % 32 < 27, t + 5, t),
        t & ~4,  # a lane may read from an earlier segment, but not from a later one
        ballots[t // 32],
        np.where(t < 32, 2, 1),
        np.where(t % 2, t // 32 * 32 + 1, t ^ 2),
        np.full(64, 13),
    ]
    np.testing.assert_array_equal(out, want)


def test_hip_shuffles_span_64_lanes(run_kernel):
    body = "y[t] = __shfl(x[t], 63) + __shfl_xor(x[t], 32) + __shfl_up(x[t], 40) + __shfl_down(x[t], 1, 2);"
    y, t = np.empty(64, np.float32), np.arange(64)
    run_kernel("emulator:gfx942", kernel(body), block=64, x=ramp(64), y=y)
    np.testing.assert_array_equal(y, 63 + (t ^ 32) + np.where(t < 40, t, t - 40) + (t | 1))


def test_atomics(cuda_engine, run_kernel):
    text = """extern "C" __global__ void k(int* out) {
        __shared__ int count;
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
        atomicMax(out, atomicAdd(&count, 1));
        atomicMin(out + 1, -int(threadIdx.x));
        atomicOr(out + 2, 1 << blockIdx.x);
        if (atomicCAS(out + 3, 0, 5) == 0) atomicSub(out + 4, 1);
    }"""
    out = np.zeros(5, np.int32)
    run_kernel(cuda_engine, text, grid=3, block=100, out=out)
    assert out.tolist() == [99, -99, 7, 5, -1]


@pytest.mark.parametrize("engine", ["emulator:sm_80", "emulator:gfx942"])
def test_exchange_shows_every_lane_to_every_lane(run_kernel, engine):
    body = """struct Pair { float a, b; };
        if (t == 5) return;
        const Pair* lanes = prims::emulator::exchange(Pair{x[t], 2});
        float sum = 0;
        for (int i = 0; i < warpSize; ++i) sum += i == 5 && t < warpSize ? 0 : lanes[i].a * lanes[i].b;
        y[t] = t == 0 ? lanes[5].a : sum;"""
    y, lanes = np.zeros(128, np.float32), prims.Engine(engine).target.lanes
    run_kernel(engine, kernel(body), block=128, x=ramp(128), y=y)
    want = 2 * np.where(ramp(128) == 5, 0, ramp(128)).reshape(-1, lanes).sum(axis=1).repeat(lanes)
    want[0], want[5] = np.nan, 0  # a lane that has returned deposits poison
    np.testing.assert_array_equal(y, want)


TWO_ROUNDS = """__shared__ float s[64];
    for (int round = 0; round < 2; ++round) {{
        s[t] = x[t] + round; {}
        y[t] = s[t % 32]; {}
    }}"""

FAULTS = {
    "no barrier before a read": (
        TWO_ROUNDS.format("", "__syncthreads();"),
        r"\(32, 0, 0\).* reads what that thread wrote",
    ),
    "no barrier before a write": (
        TWO_ROUNDS.format("__syncthreads();", ""),
        r"\(32, 0, 0\).* races with thread 0 for offset 0 of a __shared__ variable",
    ),
    "lanes assumed in lockstep": (
        "__shared__ float s[64]; s[t] = x[t]; y[t] = s[t ^ 1];",
        r"\(1, 0, 0\).* writes what that thread read",
    ),
    "scalar past the end": (
        "y[t] = x[t + blockIdx.x];",
        r"thread \(63, 0, 0\) of block \(1, 0, 0\) reads 4 bytes out of bounds, at offset 256 of 'x', which has 256",
    ),
    "scalar before the start": ("y[t - 1] = 0;", r"writes 4 bytes out of bounds, at offset -4 of 'y'"),
    "vector across the end": (
        "if (t == 0) *(float4*)(y + 64) = *(const float4*)x;",
        r"writes \d+ bytes out of bounds, at offset 2(56|64) of 'y', which has 264",
    ),
    "vector past the end": (
        "const float4 v = ((const float4*)x)[t]; y[t] = v.x + v.y + v.z + v.w;",
        r"\(16, 0, 0\).* reads \d+ bytes out of bounds, at offset 256 of 'x'",
    ),
    "null pointer": ("y[t] = *(const float*)(size_t)(x[0]);", "reads 4 bytes out of bounds"),
    "misaligned vector": (
        "*(float4*)y = *(const float4*)(x + 2);",
        "misaligned access to global memory, 8 bytes past a multiple of 16, at offset 8 of 'x'",
    ),
    "misaligned struct in shared memory": (
        "struct alignas(8) V { short h[4]; }; extern __shared__ int d[]; if (!t) *(V*)(d + 1) = *(const V*)x;",
        "misaligned access to shared memory, 4 bytes past a multiple of 8",
    ),
    "misaligned scalar": ("y[t] = *(const float*)((const char*)x + 2);", "2 bytes past a multiple of 4"),
    "write to an input": ("const_cast<float*>(x)[t] += 1;", "writes 4 bytes of an input, at offset 0 of 'x'"),
    "atomic on an input": ("atomicAdd(const_cast<float*>(x), 1);", "atomically updates 4 bytes of an input"),
    "static shared overrun": (
        "__shared__ float s[63]; s[t] = 0;",
        "offset 252 of a __shared__ variable, which has 252",
    ),
    "dynamic shared overrun": ("extern __shared__ float d[]; d[t] = 0;", "offset 16 of dynamic shared memory"),
    "too much shared memory": ("__shared__ float s[50000]; s[t] = 0;", "needs 200016 bytes of shared memory"),
    "divergent barriers": (
        "if (t < 32) __syncthreads();\n __syncthreads();",
        r"\(32, 0, 0\).* diverged: .* kernel.cu:3, and thread 0 in the one at kernel.cu:2",
    ),
    "shuffle that some lanes skip": (
        "if (t % 32 < 16) y[t] = __shfl_xor_sync(~0u, x[t], 1); __syncthreads();",
        "deadlocked in a warp operation: lane 16 waits instead in the barrier at kernel.cu:2",
    ),
    "waiting for a later block": ("if (blockIdx.x) *y = 1; while (*(volatile float*)y == 0);", "deadlocked: it polls"),
    "failed assertion": ("assert(t < 9);", r"\(9, 0, 0\).* failed assert\(t < 9\) at kernel.cu:2"),
    "division by zero": pytest.param(
        "y[t] = 7 / int(x[t]);",
        "divided an integer by zero",
        marks=pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on it"),
    ),
    "stack overflow": ("volatile float big[1 << 20]; big[t] = 1; y[t] = big[0];", "overflowed its stack"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_an_error_and_the_emulator_goes_on(run_kernel, relu, body, message):
    x, space = ramp(64), np.zeros(4096, np.float32)
    with pytest.raises(prims.EngineError, match=f"kernel 'k' on emulator:sm_80: .*{message}"):
        run_kernel("emulator", kernel(body), grid=2, block=64, shared_bytes=16, x=x, y=space[2048 : 2048 + 66])
    np.testing.assert_array_equal(x, ramp(64))
    assert not space[:2048].any() and not space[2048 + 66 :].any()
    assert relu([-1, 2]).tolist() == [0, 2]


def test_both_barriers_make_it_right(run_kernel):
    y = np.empty(64, np.float32)
    run_kernel("emulator", kernel(TWO_ROUNDS.format(*["__syncthreads();"] * 2)), block=64, x=ramp(64), y=y)
    np.testing.assert_array_equal(y, ramp(64) % 32 + 1)


def test_shared_memory_is_poisoned_for_each_block(run_kernel):
    body = """__shared__ float s[32], never_written[32]; extern __shared__ float d[];
        if (blockIdx.x == 0) s[t] = d[t] = x[t];
        y += blockIdx.x * 96 + t;
        y[0] = s[t], y[32] = d[t], y[64] = never_written[t];"""
    y = np.zeros((2, 3, 32), np.float32)
    run_kernel("emulator", kernel(body), grid=2, shared_bytes=128, x=ramp(32), y=y)
    assert (y[0, :2] == ramp(32)).all() and np.isnan(y[0, 2]).all() and np.isnan(y[1]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": (1, 65536)}, "the grid is (1, 65536, 1)"),
        ({"grid": 0}, "the grid is (0, 1, 1)"),
        ({"block": (64, 32)}, "more than 1024 threads"),
        ({"grid": 2**24, "block": 256}, "2^32"),
        ({"shared_bytes": 65537}, "65537 bytes of shared memory, of 65536"),
        ({"n": np.int32(1)}, "parameter 2 has 8 bytes"),
        ({"extra": np.int32(1)}, "takes 3 arguments, and the launch has 4"),
    ],
)
def test_a_launch_that_a_gpu_would_refuse_is_refused(run_kernel, changes, message):
    arguments = {"x": ramp(1), "y": np.empty(1, np.float32), "n": np.int64(1), **changes}
    with pytest.raises(prims.EngineError, match=re.escape(message)):
        run_kernel("emulator:gfx942", RELU, **arguments)


def test_source_errors_name_their_cause(run_kernel):
    with pytest.raises(prims.CompileError, match=r"kernel.cu:2:.*undeclared identifier 'nonsense'"):
        run_kernel("emulator", kernel("y[t] = nonsense;"))
    with pytest.raises(prims.EngineError, match="undefined symbol: declared_only"):
        run_kernel("emulator", 'extern "C" __device__ float declared_only();' + kernel("y[t] = declared_only();"))


def test_targets():
    assert prims.Engine("emulator") is prims.Engine("emulator:sm_80")
    assert prims.Engine("emulator:sm_90") is prims.Engine("emulator:sm_90a")
    engine = prims.Engine("emulator:gfx942")
    assert (engine.kind, engine.device, engine.target.vendor, engine.target.lanes) == ("emulator", -1, "amd", 64)
    with pytest.raises(prims.InvalidArguments, match=r"unknown emulator target 'sm_60'.*sm_90a.*gfx942"):
        prims.Engine("emulator:sm_60")


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setattr(zig, "identity", lambda: None)
    with pytest.raises(prims.EngineError, match="pip install ziglang"):
        emulator.open_backend("")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_share_it_and_a_fork_may_come_at_any_time(relu):
    def work(seed):
        x = np.random.default_rng(seed).normal(size=20_000).astype(np.float32)
        np.testing.assert_array_equal(relu(x), np.maximum(x, 0))

    work(0)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(work, range(100))
        child = multiprocessing.get_context("fork").Process(target=work, args=(100,), daemon=True)
        child.start()
        list(results)
    child.join(30)
    assert child.exitcode == 0
