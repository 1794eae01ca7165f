"""Describes a fused convolution, shows which implementation takes it and why, then runs it and checks the result."""

import sys

import numpy

import prims
from prims import MemoryDesc, post_ops, testing

engine = prims.Engine()
print(f"\nEngine: {engine} ({engine.description})")

# Dims are always in logical order, N, C, H, W, and the tag gives the layout. "any" leaves it to the implementation.
op = prims.Convolution(
    src=MemoryDesc((4, 64, 28, 28), "f16", "nhwc"),
    weights=MemoryDesc((128, 64, 3, 3), "f16", "any"),
    bias=MemoryDesc((128,), "f32"),
    padding=1,
)
attr = prims.Attr(post_ops=[post_ops.Eltwise("relu")])
pd = prims.PrimitiveDesc(op, engine, attr)
print(f"\n{pd.explain()}")

# Choosing needs no hardware, so we can also ask about GPUs that are not here.
if engine.kind != "gpu":
    print("\nOn a GPU the choice would be:")
    for arch in ("sm_90a", "sm_80", "gfx942", "gfx1100"):
        print(f"  {arch:8} {prims.PrimitiveDesc(op, prims.Target.named(arch), attr).instance_name}")

# Each argument goes to the engine once, in the layout that was chosen for it.
rng = numpy.random.default_rng(0)
arguments = {name: prims.Memory.empty(pd.desc(name), engine) for name in ("src", "weights", "bias")}
for memory in arguments.values():
    memory.assign(rng.normal(size=memory.desc.dims).astype(memory.desc.dtype.numpy))

convolution = prims.Primitive(pd)
dst = prims.Memory.of(convolution.execute(**arguments)["dst"])
print(f"\n{convolution.impl_name} wrote {dst.desc}, whose mean is {dst.to_numpy().mean(dtype='f8'):.3f}")

report = testing.check(pd, inputs={name: memory.to_numpy() for name, memory in arguments.items()})
print(f"Check {'passed' if report.passed else 'FAILED'}: {report.message}")

if reason := prims.Engine.why_no_gpu():
    print(f"\nThis ran on the CPU engine, which is the NumPy reference. To use a GPU: {reason}")
sys.exit(not report.passed)
