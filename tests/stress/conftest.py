"""The array libraries behind one interface, and a small problem for every pass of every kind."""

import contextlib

import numpy
import pytest

import prims
from prims.kinds.cases import from_case
from prims.kinds.catalog import kind_class, kind_names
from prims.plain_yaml import load_yaml

# The sizes lead an H100 to split sums, scratchpads, clusters and the rnn that keeps its weights on chip.
CASES = load_yaml("""
batch_normalization: {src: "8x16x28x28:f16:nhwc", scale: "16:f32", shift: "16:f32"}
binary: {src0: "33x72:f16", src1: "72:f16", alg: add}
composite:
  stages:
    - {kind: matmul, src: "200x72:f16", weights: "72x136:f16"}
    - {kind: reduction, src: "200x136:f16", alg: sum, axis: 0, links: {src: dst_0}}
concat: {srcs: ["33x8:f16", "33x24:f16"], axis: 1}
convolution: {src: "4x64x14x14:f16:nhwc", weights: "64x64x3x3:f16:ohwi", padding: 1}
cross_entropy: {logits: "9x3001:bf16", labels: "9:s64"}
deconvolution: {src: "2x64x7x7:f16:nhwc", weights: "64x64x2x2:f16:ohwi", stride: 2}
eltwise: {src: "33x72:f16", alg: tanh}
fused:
  srcs: ["33x72:f16"]
  steps: [{op: reduce_max, operands: [0], dtype: f32, math: f32}, {op: sub, operands: [0, 1], dtype: f16, math: f32}]
  results: [2]
  dsts: ["33x72:f16"]
  axes: [1]
gated_mlp: {src: "16x64:f16", weights_gate: "64x128:f16", weights_up: "64x128:f16", weights_down: "128x64:f16"}
grouped_matmul: {src: "70x64:f16", weights: "5x64x40:f16", offsets: "5:s32"}
moe: {src: "9x64:f16", weights_gate: "4x64x32:f16", weights_up: "4x64x32:f16", weights_down: "4x32x64:f16",
  expert_ids: "9x2:s32", expert_weights: "9x2:f32"}
gather: {src: "300x72:f16", indices: "4x50:s64"}
gemm: {a: "40x72:f16", b: "72x64:f16", beta: 1}
group_normalization: {src: "2x16x14x14:f16", scale: "16:f32", shift: "16:f32", groups: 2}
inner_product: {src: "16x128:f16", weights: "64x128:f16", bias: "64:f16"}
layer_normalization: {src: "67x256:f16", scale: "256:f32", shift: "256:f32"}
lrn: {src: "2x16x7x7:f16:nhwc"}
matmul: {src: "16x4096:f16", weights: "4096x64:f16"}
filter: {src: "20x70:f32", weights: "3x5:f32", padding: same, mode: reflect}
pad: {src: "2x16x7x7:f16", pad_width: 1, mode: reflect}
pointwise_depthwise: {src: "2x16x9x9:f16:nhwc", weights: "40x16x1x1:f16", depthwise_weights: "40x1x3x3:f16"}
pooling: {src: "2x16x14x14:f16:nhwc", alg: max, kernel: 2}
prelu: {src: "8x16x14x14:f16:nhwc", weights: "1x16x1x1:f16"}
reduction: {src: "300x1000:f32", alg: sum}
reorder: {src: "3x40x9x9:f16", to: nhwc}
resampling: {src: "2x16x7x7:f16:nhwc", alg: linear, sizes: [14, 14]}
rnn: {cell: vanilla_lstm, src_layer: "3x8x32:f16", weights_layer: "1x1x32x4x192:f16", weights_iter: "1x1x192x4x192:f16"}
projection: {src: "3x256:bf16", weights: "256x40:bf16:ba", weights_gate: "256x40:bf16:ba", eps: 0.001}
rope_qkv: {keys: "9x4x64:bf16", cos: "9x32:f32", sin: "9x32:f32", dst_keys: "9x4x64:bf16"}
rope: {src: "9x4x64:bf16", cos: "50x32:f32", sin: "50x32:f32", positions: "9:s32"}
sample: {logits: "3x20000:bf16", seed: "3:s64", top_k: "3:s32"}
scatter: {src: "100x72:f16", indices: "100:s32", dst: "150x72:f16"}
sdpa: {queries: "1x2x8x64:f16", keys: "1x2x1100x64:f16", values: "1x2x1100x64:f16"}
shuffle: {src: "2x16x7x7:f16", group_size: 4}
softmax: {src: "2x40000:f32"}
sparse_matmul: {src: "900:f16", weights: "64x40:f16", rows: "900:s32", columns: "900:s32", shape: [70, 64],
  encoding: coo}
sum: {srcs: ["33x72:f16", "33x72:f16"], scales: [2, -1]}
top_k: {src: "3x20000:bf16", k: 40}
zero_pad: {dst: "2x3x5x5:f32:nChw16c"}
""")
PROBLEMS = {
    f"{kind} {prop}": from_case(CASES[kind] | {"kind": kind, "prop": prop})[0]
    for kind in kind_names()
    for prop in kind_class(kind).ARGUMENTS
    if prop != "forward_inference" and (prop != "backward_data" or "backward" not in kind_class(kind).ARGUMENTS)
}


class Library:
    engine = "gpu"

    def memory(self, desc, values=None):
        """In a buffer of the library's, whose bits are all set where no value is given."""
        memory = prims.Memory(desc, self.array(numpy.full(desc.nbytes, 0xFF, "u1")))
        if values is not None:
            memory.assign(values)
        return memory

    def synchronize(self):
        prims.Engine(self.engine).synchronize()


class WithNumPy(Library):
    """It has no streams, and its graph calls the work again. That exercises the tests where there is no GPU."""

    array = staticmethod(numpy.array)
    stream = using = contextlib.nullcontext

    def __init__(self, engine):
        self.engine = engine

    def capture(self, stream, work):
        return work, None

    def device_bytes(self):
        return 0, 0


class WithCuPy(Library):
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.array = self.cupy.asarray

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def capture(self, stream, work):
        with stream:
            stream.begin_capture()
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        return lambda: graph.launch(stream), result

    def device_bytes(self):
        """In use and reserved. The driver's own count would include other processes."""
        pool = self.cupy.get_default_memory_pool()
        return pool.used_bytes(), pool.total_bytes()


class WithPyTorch(Library):
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this PyTorch has no GPU support")
        self.stream, self.using = self.torch.cuda.Stream, self.torch.cuda.stream

    def array(self, values):
        return self.torch.tensor(values, device="cuda")

    def capture(self, stream, work):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph, stream=stream):
            result = work()
        return graph.replay, result

    def device_bytes(self):
        return self.torch.cuda.memory_allocated(), self.torch.cuda.memory_reserved()


LIBRARIES = {"cupy": WithCuPy, "torch": WithPyTorch}
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch")]


@pytest.fixture(params=ON_GPU)
def library(request):
    return LIBRARIES[request.param]()


@pytest.fixture(params=["numpy", *ON_GPU])
def any_library(request, exhaustive):
    if request.param == "numpy":
        return WithNumPy("emulator" if exhaustive else "cpu")
    return LIBRARIES[request.param]()


@pytest.fixture
def problems():
    return PROBLEMS


@pytest.fixture(params=PROBLEMS)
def problem(request):
    return PROBLEMS[request.param]
