"""A prims plugin. After `pip install .`, dense f32 relu runs on this kernel, and everything else as it did before."""

import numpy

import prims

SOURCE = """
extern "C" __global__ void relu(const float* x, float* y, long long n) {
    const long long i = blockIdx.x * 256LL + threadIdx.x;
    if (i < n) y[i] = x[i] < 0 ? 0 : x[i];  // in this order, NaN passes through
}
"""


class FastRelu(prims.Impl):
    name = "acme:relu"
    kind = "eltwise"

    def init(self, op: prims.Eltwise, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        prims.require(op.is_forward and op.alg == "relu" and not op.alpha, "only plain forward relu")
        prims.require(op.src.dtype.name == "f32", "src is {}, needs f32", op.src.dtype)
        prims.require(op.src.is_dense and op.dst == op.src, "needs dense tensors of one layout")
        n = op.src.size
        args = prims.Arg("src"), prims.Arg("dst"), numpy.int64(n)
        return prims.Plan([prims.Launch(SOURCE, "relu", grid=(n + 255) // 256, block=256, args=args)])


if __name__ == "__main__":
    print(f"{FastRelu.name} is right on the {len(prims.testing.check_impl(FastRelu))} problems that it accepts")
