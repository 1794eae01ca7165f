import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import prims
from prims import Arg, Attr, Call, InvalidArguments, Launch, Memory, Nested, Plan, Primitive, PrimitiveDesc, Scratch
from prims.kinds.post_ops import Binary, Sum

D = prims.MemoryDesc.parse
RELU = prims.Eltwise(D("2x4:f32"), "relu")
MATMUL = prims.Matmul(D("2x2:f32"), D("2x2:f32"))
X = numpy.arange(-4, 4, dtype="f4").reshape(2, 4)
A, ONES = numpy.array([[1, 2], [3, 4]], "f4"), numpy.ones((2, 2), "f4")
KERNELS = ("gpu", "emulator")


def primitive(op, engine="cpu", attr=None, **limits):
    return Primitive(PrimitiveDesc(op, engine, attr, **limits))


def on(engine, values, shift=0):
    """`values` on the engine, `shift` elements past an aligned address."""
    memory = Memory.empty(prims.MemoryDesc(values.shape, values.dtype, offset=shift), engine)
    memory.assign(values)
    return memory


def read(result):
    return Memory.of(result).to_numpy().tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"src": X.T}, r"src must have shape \(2, 4\), but has \(4, 2\): .*as_memory"),
        ({"src": X[:1]}, "another PrimitiveDesc"),
        ({"src": X.astype("f8")}, "src must be f32, but is f64: .*reorder"),
        ({"src": numpy.asfortranarray(X)}, "src must have the layout 2x4:f32:ab, but has 2x4:f32:ba"),
        ({"src": X[:, ::-1]}, "src must have the layout"),
        ({"src": Memory(D("2x4:f32:Ba2b"), X)}, "src must have the layout"),
        ({"src": X.tolist()}, "src: a list is not an array"),
        ({"src": 1.0}, "src must be an array of shape"),
        ({"src": None}, "src is missing"),
        ({"scr": X}, "Did you mean 'src'"),
        ({"dst": numpy.zeros((2, 4), "f2")}, "dst must be f32"),
        ({"dst": numpy.frombuffer(bytes(32), "f4").reshape(2, 4)}, "dst is an output, but the array is read-only"),
        ({"srcs": [X], "src0": X}, "src0"),
        ({"stream": "default"}, "stream must be"),
        ({"scratchpad": numpy.zeros(63, "u1")}, "64 bytes or more"),
        ({"scratchpad": numpy.zeros(256, "u1")[::2]}, "must be a dense"),
        ({"scratchpad": torch.zeros(65, dtype=torch.uint8)[1:]}, "aligned to 64"),
    ],
)
def test_bad_array_raises_before_any_step(add_impl, arguments, message):
    calls = []
    add_impl("t:spy", lambda *_: Plan([Call(lambda args, stream: calls.append(1))], scratchpad_bytes=64))
    spy, good = primitive(RELU), {"src": X, "dst": numpy.zeros_like(X)}
    for _ in range(2):  # before and after a good call has been remembered
        before = len(calls)
        with pytest.raises(InvalidArguments, match=message):
            spy.execute(**good | arguments)
        assert len(calls) == before
        spy.execute(**good)
    assert len(calls) == 2


def test_no_arguments_at_all():
    with pytest.raises(InvalidArguments, match="src is missing"):
        primitive(RELU).execute()


def test_a_call_that_is_replayed_still_notices_every_change():
    torch = pytest.importorskip("torch")
    relu = prims.Primitive(PrimitiveDesc(prims.Eltwise(D("2x2:f32"), "relu"), "emulator"))
    x, y = torch.tensor([[1.0, -2.0], [3.0, -4.0]]), torch.empty(2, 2)
    changes = [
        {"src": x.T, "dst": y},
        {"src": x.view(torch.int32), "dst": y},
        {"src": x[:1], "dst": y},
        {"src": torch._neg_view(x), "dst": y},
        {"src": x, "dst": y, "extra": x},
        {"src": "x", "dst": y},
        {"dst": y},
    ]
    for changed in changes:
        for _ in range(3):
            assert relu.execute(src=x, dst=y.fill_(9))["dst"].tolist() == [[1, 0], [3, 0]]
        with pytest.raises(prims.InvalidArguments):
            relu.execute(**changed)
    for source in (x, x, x, -x, x.numpy(), x.numpy(), x.numpy()):
        assert relu.execute(dst=y, src=source)["dst"].tolist() == numpy.maximum(numpy.asarray(source), 0).tolist()


def test_an_array_changed_in_place_is_checked_again():
    relu, tensor = primitive(RELU), torch.ones(2, 4)
    relu.execute(src=tensor)
    with pytest.raises(InvalidArguments, match="shape"):
        relu.execute(src=tensor.t_())


def test_a_destination_that_is_read_must_be_passed(engine):
    accumulate = primitive(MATMUL, engine, Attr([Sum()]))
    with pytest.raises(InvalidArguments, match="dst is missing: its old value is read"):
        accumulate.execute(src=on(engine, A), weights=on(engine, ONES))
    assert read(accumulate.execute(src=on(engine, A), weights=on(engine, ONES), dst=on(engine, A))["dst"]) == [
        [4, 5],
        [10, 11],
    ]


def test_destination_may_be_exactly_a_post_op_operand(engine):
    multiply = primitive(MATMUL, engine, Attr([Binary("mul", MATMUL.dst, "d")]))
    a, ones, d = on(engine, A), on(engine, ONES), on(engine, A * 10)
    assert multiply.execute(src=a, weights=ones, d=d, dst=d)["dst"] is d
    assert read(d) == [[30, 60], [210, 280]]
    with pytest.raises(InvalidArguments, match="dst overlaps src"):
        multiply.execute(src=a, weights=ones, d=d, dst=a)
    assert read(a) == A.tolist()


def test_only_an_exact_alias_or_no_overlap_is_allowed():
    x = numpy.arange(-4, 5, dtype="f4")
    relu = primitive(prims.Eltwise(D("8:f32"), "relu"))
    for src, dst in ((x[:-1], x[1:]), (x[1:], x[:-1])):
        with pytest.raises(InvalidArguments, match=r"dst overlaps src.*exactly the same array"):
            relu.execute(src=src, dst=dst)
    square = A.copy()
    with pytest.raises(InvalidArguments, match="overlaps"):
        prims.ops.eltwise(square, "relu", out=square.T)
    prims.ops.eltwise(x[:8:2], "abs", out=x[1::2])  # interleaved, with no byte in common
    relu.execute(src=x[1:], dst=x[1:])
    assert x.tolist() == [-4, 4, 0, 2, 0, 0, 2, 2, 4]


def test_scratchpad_may_not_overlap_an_argument(add_impl):
    add_impl("t:scratch", lambda *_: Plan([], scratchpad_bytes=64))
    buffer = torch.zeros(16)
    with pytest.raises(InvalidArguments, match="scratchpad overlaps src"):
        primitive(RELU).execute(src=buffer[8:].view(2, 4), scratchpad=buffer)


def test_it_keeps_no_array_alive(engine):
    relu, src = primitive(RELU, engine), on(engine, X).to_array()
    references = [weakref.ref(src), weakref.ref(relu.execute(src=src)["dst"])]
    del src
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_number_means_the_same_at_every_width(engine):
    scale = primitive(prims.Reorder(D("3:f32")), engine, Attr(scales={"src": prims.Scale()}))
    src, dst = on(engine, numpy.array([1, 2, 3], "f4")), on(engine, numpy.zeros(3, "f4"))
    arrays = [on(engine, numpy.full(shape, 2, "f4")) for shape in ((), (1,), (1, 1))]
    for two in (2, 2.0, numpy.float32(2), numpy.float64(2), numpy.int8(2), *arrays):
        assert read(scale.execute(src=src, src_scale=3, dst=dst)["dst"]) == [3, 6, 9]
        assert read(scale.execute(src=src, src_scale=two, dst=dst)["dst"]) == [2, 4, 6]
    for two in (2, 2.0, numpy.float32(2), numpy.float64(2)):
        assert read(prims.ops.eltwise(src, "linear", two, engine=engine)) == [2, 4, 6]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"src_zero_point": 0.5}, "not a value of type u8"),
        ({"src_zero_point": 256}, "not a value of type u8"),
        ({"src_scale": 1e10}, "beyond the range of f16"),
        ({"src_scale": 10**400}, "src_scale is beyond the range"),
        ({"src_scale": numpy.complex64(1j)}, "src_scale"),
        ({"src_scale": numpy.str_("two")}, "src_scale"),
    ],
)
def test_a_number_must_fit_its_type(values, message):
    attr = Attr(scales={"src": prims.Scale(dtype="f16")}, zero_points={"src": prims.ZeroPoint(dtype="u8")})
    convert = primitive(prims.Reorder(D("2:u8"), dst_dtype="f32"), attr=attr)
    good = {"src": numpy.array([3, 5], "u1"), "src_scale": 0.5, "src_zero_point": 1}
    assert read(convert.execute(**good)["dst"]) == [1, 2]
    with pytest.raises(InvalidArguments, match=message):
        convert.execute(**good | values)


SCALED_COPY = """
struct Scale { const float* pointer; double number; };
extern "C" __global__ void copy(const float* x, float* y, Scale scale, int tag) {
    y[threadIdx.x] = x[threadIdx.x] * (scale.pointer ? *scale.pointer : float(scale.number)) + tag;
}"""


def scaled_copy(src, scale, tag):
    return Launch(SCALED_COPY, "copy", 1, 8, [src, Arg("dst"), prims.Struct(scale), numpy.int32(tag)])


@pytest.mark.parametrize("number", [prims.Number("src_scale"), numpy.float64(0)], ids=["by value", "copied"])
def test_a_number_reaches_a_kernel(add_impl, kernel_engine, number):
    plan = Plan([scaled_copy(Arg("src"), [Arg("src_scale"), number], 100)])
    add_impl("t:copy", lambda *_: plan, engines=KERNELS, attrs=("scales",))
    copy, src = primitive(RELU, kernel_engine, Attr(scales={"src": prims.Scale()})), on(kernel_engine, X)
    for scale, given in ((2, 2), (-3, -3.0), (5, on(kernel_engine, numpy.array(5, "f4")))):
        assert read(copy.execute(src=src, src_scale=given)["dst"]) == (X * scale + 100).tolist()


def test_a_misaligned_pointer_falls_to_the_next_that_can_take_it(add_impl, kernel_engine):
    asked = []

    def needing(align, scratchpad_bytes=0):
        def init(self, op, attr, target):
            asked.append(align)
            launch = scaled_copy(Arg("src", align), [numpy.uint64(0), numpy.float64(0)], align)
            return Plan([launch], scratchpad_bytes=scratchpad_bytes)

        return init

    for name, init in (("t:a", needing(16)), ("t:b", needing(4, scratchpad_bytes=64)), ("t:c", needing(8))):
        add_impl(name, init, engines=KERNELS)
    relu = primitive(RELU, kernel_engine)
    expected = {0: [[16] * 4] * 2, 2: [[8] * 4] * 2, 1: X.clip(0).tolist()}
    for turn in range(2):
        for shift, values in expected.items():
            assert read(relu.execute(src=on(kernel_engine, X, shift))["dst"]) == values
        assert bool(asked) == (turn == 0)  # the fallbacks are kept
        asked.clear()
    assert relu.impl_name == "t:a"


def test_a_fallback_keeps_the_layouts(add_impl):
    def blocked(self, op, attr, target):
        nested = Nested(PrimitiveDesc(prims.Reorder(op.src), target), {"src": Arg("src", 16), "dst": Arg("dst")})
        return Plan([nested], {"weights": op.weights.with_format("Ab2a")})

    add_impl("t:blocked", blocked, kind="matmul")
    matmul = primitive(prims.Matmul(D("2x2:f32"), D("2x2:f32:any")))
    packed = prims.ops.reorder(A, matmul.pd.desc("weights"))
    assert read(matmul.execute(src=on(matmul.engine, A, 1), weights=packed)["dst"]) == (A @ A).tolist()


@pytest.fixture
def nested(add_impl):
    """Eltwise sqrt as |x| + 1: two primitives through the scratchpad, the first of which nests two more itself."""

    def through_scratch(first, second):
        def init(self, op, attr, target):
            prims.require(op.alg == self.alg, "another algorithm")
            one, two = (PrimitiveDesc(prims.Eltwise(op.src, *step), target) for step in (first, second))
            places = [{"src": Arg("src"), "dst": Scratch(4)}, {"src": Scratch(4), "dst": Arg("dst")}]
            return Plan([Nested(one, places[0]), Nested(two, places[1])], scratchpad_bytes=4 + op.src.nbytes)

        return init

    engines = ("cpu", *KERNELS)
    add_impl("t:outer", through_scratch(("abs",), ("linear", 1, 1)), alg="sqrt", engines=engines)
    add_impl("t:inner", through_scratch(("linear", -1), ("relu", -1)), alg="abs", engines=engines)
    return prims.Eltwise(RELU.src, "sqrt")


def test_nested_plans_get_their_own_part_of_the_scratchpad(nested, engine):
    outer, scratchpad = primitive(nested, engine), on(engine, numpy.zeros(25, "f4"))
    assert outer.pd.scratchpad_bytes == 64 + 36
    for given in (None, scratchpad):
        assert read(outer.execute(src=on(engine, X), scratchpad=given)["dst"]) == (abs(X) + 1).tolist()
    assert read(scratchpad)[1:9] == abs(X).ravel().tolist()
    assert read(scratchpad)[17:] == (-X).ravel().tolist()
    assert PrimitiveDesc(nested, engine, Attr(max_scratchpad=99)).impl_name != "t:outer"


APPEND_DIGIT = 'extern "C" __global__ void append(float* dst, int first, long long i) { *dst = *dst * 10 + first + i; }'


def test_repeats_count_their_own_launches_and_nest(add_impl, kernel_engine):
    def append(first):
        return prims.Launch(APPEND_DIGIT, "append", 1, 1, [Arg("dst"), numpy.int32(first)])

    def init(self, op, attr, target):
        if op.alg == "abs":
            return Plan([prims.Repeat(2, [append(7)]), prims.Repeat(0, [append(9)])])
        inner = Nested(PrimitiveDesc(op.replace(alg="abs"), target), {"src": Arg("src"), "dst": Arg("dst")})
        return Plan([prims.Repeat(2, [append(1), inner])])

    add_impl("t:digits", init, engines=KERNELS)
    digits, zero = primitive(prims.Eltwise(D("1:f32"), "sqrt"), kernel_engine), numpy.zeros(1, "f4")
    assert len(digits.pd.program.steps) == 3
    assert read(digits.execute(src=on(kernel_engine, zero), dst=on(kernel_engine, zero.copy()))["dst"]) == [178278]


def test_a_call_gets_memories_and_the_stream(add_impl):
    seen = {}
    add_impl("t:call", lambda *_: Plan([Call(lambda args, stream: seen.update(args, stream=stream))], {}, 24))
    result = primitive(RELU).execute(src=X, stream=5)["dst"]
    assert (seen["src"].address, seen["dst"].address, seen["stream"]) == (X.ctypes.data, result.ctypes.data, 5)
    assert (seen["scratchpad"].desc, seen["scratchpad"].address % 64) == (D("24:u8"), 0)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_call_binds_once_for_each_set_of_addresses_and_keeps_no_array_alive(add_impl, library):
    wrap, bound = pytest.importorskip(library).asarray, []

    def bind(args):
        bound.append(views := (args["src"].to_array(), args["dst"].to_array()))
        return views

    def negate(views, stream):
        views[1][...] = -views[0]

    add_impl("t:call", lambda *_: Plan([Call(negate, bind=bind)]))
    negated, arrays = primitive(RELU), [X.copy() for _ in range(3)]
    first, second, dst = map(wrap, arrays)
    for src in [first, second] * 3:
        src += 1
        assert (negated.execute(src=src, dst=dst)["dst"] == -src).all()
    assert [type(views[0]) for views in bound] == [type(first)] * 2
    alive = [weakref.ref(array) for array in arrays]
    del arrays, first, second, src, dst
    assert [each() for each in alive] == [None] * 3


def test_a_plain_call_gets_the_same_views_again(add_impl):
    seen = []
    add_impl("t:call", lambda *_: Plan([Call(lambda args, stream: seen.append(args.pop("src")))]))
    relu, dst = primitive(RELU), X.copy()
    for _ in range(3):
        relu.execute(src=X, dst=dst)
    assert seen[0] is seen[1] is seen[2]


def test_a_call_gives_way_where_an_argument_is_not_aligned_for_it(add_impl):
    seen = []
    add_impl("t:call", lambda *_: Plan([Call(lambda args, stream: seen.append(1), aligned=[Arg("src", 4)])]))
    relu, shifted = primitive(RELU), numpy.zeros(X.nbytes + 1, "u1")[1:].view("f4").reshape(X.shape)
    shifted[...] = X
    assert (relu.execute(src=shifted)["dst"] == X.clip(0)).all() and not seen
    relu.execute(src=X)
    assert seen == [1]


@pytest.mark.parametrize("name", ["cpu", "emulator"])
def test_threads_share_a_primitive_but_not_its_scratchpad(nested, name):
    outer = primitive(nested, name)

    def work(thread):
        src = numpy.full((2, 4), -thread, "f4")
        return {float(value) for _ in range(20) for value in outer.execute(src=src)["dst"].flat}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{thread + 1} for thread in range(8)]


def test_an_empty_output_runs_nothing(engine):
    empty = primitive(prims.Eltwise(D("0x4:f32"), "relu"), engine)
    assert not empty.pd.plan.steps
    assert empty.execute(src=on(engine, X[:0]))["dst"].shape == (0, 4)


@pytest.mark.gpu
def test_an_array_on_the_wrong_side_is_refused(to_gpu):
    with pytest.raises(InvalidArguments, match="src is on the host, but the primitive runs on gpu:0"):
        primitive(RELU, "gpu").execute(src=X)
    with pytest.raises(InvalidArguments, match="src is on gpu:0, but the primitive runs on cpu"):
        primitive(RELU).execute(src=to_gpu(X))
