"""Streams, threads and graph capture, through CuPy and through PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import prims
from prims import Arg, Launch, Nested, Plan, Primitive, PrimitiveDesc, Scratch, ops

pytestmark = pytest.mark.gpu

D = prims.MemoryDesc.parse
SLOW_FILL = """extern "C" __global__ void fill(float* y, long long cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {}
    y[threadIdx.x] = 7;
}"""


def synchronize():
    prims.Engine("gpu").synchronize()


@pytest.fixture
def slow_fill(add_impl):
    """Enqueues a wait of about 50 ms, after which 1024 zeros become 7. Summing them compiles and allocates nothing."""
    launch = Launch(SLOW_FILL, "fill", 1, 1024, [Arg("dst"), numpy.int64(80_000_000)])
    add_impl("t:slow", lambda *_: Plan([launch]), engines=("gpu",), after="reference:*")
    fill = Primitive(PrimitiveDesc(prims.Eltwise(D("1024:f32"), "relu"), "gpu", impl="t:slow"))
    return lambda array: fill.execute(src=array, dst=array)


@pytest.fixture
def two_pass_sum(add_impl):
    def init(self, op, attr, target):
        prims.require(op.src.dims == (1024, 1024) and op.axis == (0, 1), "only the whole sum")
        rows = PrimitiveDesc(prims.Reduction(op.src, "sum", 1), target)
        total = PrimitiveDesc(prims.Reduction(rows.desc("dst"), "sum"), target)
        steps = [
            Nested(rows, {"src": Arg("src"), "dst": Scratch()}),
            Nested(total, {"src": Scratch(), "dst": Arg("dst")}),
        ]
        return Plan(steps, scratchpad_bytes=4096)

    add_impl("t:two_pass", init, kind="reduction", engines=("gpu",))
    return Primitive(PrimitiveDesc(prims.Reduction(D("1024x1024:f32"), "sum"), "gpu", impl="t:two_pass"))


@pytest.mark.parametrize("is_current", [True, False], ids=["current", "passed"])
def test_work_goes_on_the_stream_and_never_waits(library, slow_fill, is_current):
    x, total, stream = library.array(numpy.zeros(1024, "f4")), library.array(numpy.zeros((), "f4")), library.stream()
    ops.reduction(x, "sum", out=total)
    synchronize()
    with library.using(stream):
        slow_fill(x)
        if is_current:
            ops.reduction(x, "sum", out=total)
    if not is_current:
        ops.reduction(x, "sum", out=total, stream=stream)
    assert not (stream.done if hasattr(stream, "done") else stream.query())
    stream.synchronize()
    assert total.item() == 7168


@pytest.mark.parametrize("protocol", ["dlpack", "cuda_array_interface"])
@pytest.mark.parametrize("on_null_stream", [False, True])
@pytest.mark.parametrize("library", ["cupy"], indirect=True)
def test_an_imported_array_is_waited_for(library, slow_fill, protocol, on_null_stream):
    x, total = library.array(numpy.zeros(1024, "f4")), library.array(numpy.zeros((), "f4"))
    producer, consumer = library.stream(), 0 if on_null_stream else library.stream()
    ops.reduction(x, "sum", out=total)
    synchronize()

    class Foreign:
        pass

    foreign = Foreign()
    with producer:
        slow_fill(x)
        if protocol == "dlpack":
            foreign.__dlpack__, foreign.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__
        else:
            foreign.__cuda_array_interface__ = x.__cuda_array_interface__
        ops.reduction(foreign, "sum", out=total, stream=consumer)
    synchronize()
    assert total.item() == 7168


def test_threads_on_their_own_streams_share_a_primitive(library, two_pass_sum):
    def work(thread):
        with library.using(library.stream()):
            src = library.array(numpy.full((1024, 1024), thread + 1, "f4"))
            totals = [two_pass_sum.execute(src=src)["dst"] for _ in range(100)]
            return {total.item() for total in totals}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{(thread + 1) * 2**20} for thread in range(8)]


def test_a_graph_replays_with_its_scratchpad_and_allocated_output(library, two_pass_sum):
    src, stream = library.array(numpy.zeros((1024, 1024), "f4")), library.stream()
    synchronize()
    replay, total = library.capture(stream, lambda: two_pass_sum.execute(src=src)["dst"])
    with library.using(stream):  # the allocator must not give away the memory that the graph goes on writing
        bystanders = [library.array(numpy.full(1024, -1, "f4")) for _ in range(4)]
    for value in (1, 3):
        prims.Memory.of(src).assign(numpy.full((1024, 1024), value, "f4"))
        synchronize()
        replay()
        synchronize()
        assert total.item() == value * 2**20
    assert all(set(array.tolist()) == {-1} for array in bystanders)


def test_a_misaligned_pointer_may_first_appear_during_capture(library, add_impl):
    def aligned_only(self, op, attr, target):
        inner = PrimitiveDesc(op, target, skip="t:*")
        return Plan([Nested(inner, {"src": Arg("src", 16), "dst": Arg("dst")})])

    def fallback(self, op, attr, target):  # a source that no other test has loaded
        source = f'extern "C" __global__ void twice(const float* x, float* y) {{ // {type(library).__name__}\n'
        source += "y[threadIdx.x] = 2 * x[threadIdx.x]; }"
        return Plan([Launch(source, "twice", 1, 64, [Arg("src"), Arg("dst")])])

    add_impl("t:a", aligned_only, engines=("gpu",)), add_impl("t:b", fallback, engines=("gpu",))
    twice = Primitive(PrimitiveDesc(prims.Eltwise(D("64:f32"), "linear", 2), "gpu"))
    buffer, dst = library.array(numpy.arange(65, dtype="f4")), library.array(numpy.zeros(64, "f4"))
    twice.execute(src=buffer[:64], dst=dst)
    synchronize()
    replay, _ = library.capture(library.stream(), lambda: twice.execute(src=buffer[1:], dst=dst))
    replay()
    synchronize()
    assert dst.tolist() == list(range(2, 130, 2))
