import contextlib
import json
import pickle

import pytest
import yaml

import prims
from prims import Attr, InvalidArguments, Scale, ZeroPoint, post_ops
from prims.kinds.cases import case_line, from_case, to_case
from prims.kinds.catalog import BUILT_IN
from prims.kinds.signature import signature

D = prims.MemoryDesc.parse
X, IMAGE, FILTER = D("4x6:f32:ba"), D("2x8x9x9:f16:nChw4c"), D("6x4x3x3:f16:any")
RICH = Attr(
    [
        post_ops.Eltwise("clip", 1e-5),
        post_ops.Sum(-0.0, 3, "s32"),
        post_ops.Binary("select", D("6:f32"), "inf", condition=D("4x1:bool")),
        post_ops.Prelu(D("scalar:f16")),
        post_ops.Eltwise("linear", float("nan"), 1e22),
    ],
    scales={"src": Scale(), "weights": Scale((0, -1), (2, 1), "bf16")},
    zero_points={"dst": ZeroPoint(dtype="u4")},
    fpmath="tf32",
    deterministic=True,
    max_scratchpad=0,
)
PROBLEMS = [
    (prims.Matmul(D("4x8:s8:strides=-16,2:offset=48"), D("8x6:s4:ba")), RICH),
    (prims.Matmul(D("4x8:s8"), D("8x6:s8")), Attr()),
    (prims.Convolution(IMAGE, FILTER, stride=(1, 2), padding="same", groups=2, flip=True, alpha=0.5, beta=2), Attr()),
    (prims.Convolution(IMAGE, FILTER, groups=2, prop="backward_data", diff_src=D("2x8x9x9:f32")), Attr()),
    (prims.Convolution(IMAGE, FILTER, D("6:f32"), groups=2, dilation=2, prop="backward_weights"), Attr()),
    (prims.Deconvolution(IMAGE, FILTER, groups=2, stride=2, padding=[(1, -1)], prop="backward_data"), Attr()),
    (prims.Gemm(X, X, D("6:f32"), alpha=0.5, beta=-1, transa="T"), Attr()),
    (prims.InnerProduct(IMAGE, D("6x8x9x9:f16:any"), D("6:f32"), prop="backward_weights"), Attr()),
    (prims.GatedMlp(X, D("6x8:f32:any"), D("6x8:s4"), D("8x6:f16"), activation="gelu_tanh"), Attr()),
    (prims.GroupedMatmul(X, D("3x6x8:s4:any"), D("3:s64"), D("3x8:f32")), Attr()),
    (prims.SparseMatmul(X, D("5:f32"), D("5:s32"), D("9:s64"), shape=(6, 8), sparse="weights", encoding="csc"), Attr()),
    (
        prims.PointwiseDepthwise(
            IMAGE, D("6x8x1x1:f16"), D("6x1x3x3:f16"), between=[prims.post_ops.Prelu(D("6x1x1:f32"))]
        ),
        Attr(),
    ),
    (prims.Moe(X, *[D("3x6x8:f16")] * 2, D("3x8x6:f16"), D("4x2:s32"), D("4x2:f32"), activation="gelu_erf"), Attr()),
    (prims.Rnn(D("4x3x2:f32"), *[D("1x1x2x1x2:f32")] * 2, cell="vanilla_rnn", prop="backward"), Attr()),
    (prims.Eltwise(X, "swish", 0.0, dst_dtype="f8_e5m2"), Attr()),
    (prims.Eltwise(X, "relu_use_dst_for_bwd", prop="backward"), Attr()),
    (prims.Softmax(X, 0, log=True, prop="backward_data"), Attr()),
    (prims.Reduction(X, "norm_lp_sum", (), p=3, eps=1e-7), Attr()),
    (prims.Reduction(X, "max"), Attr()),
    (prims.BatchNormalization(IMAGE, D("8:f32"), relu=True, src1=IMAGE, prop="forward_training"), Attr()),
    (prims.GroupNormalization(IMAGE, shift=D("8:f16"), groups=2, global_stats=True, prop="backward"), Attr()),
    (prims.LayerNormalization(X, D("6:f32"), variance=D("4:f32"), eps=0, rms=True), Attr()),
    (prims.Reorder(X, "aB4b", dst_dtype="s8"), Attr(scales={"dst": Scale()})),
    (prims.Binary(X, D("6:u8"), "select", src2=D("4x6:bool")), Attr()),
    (prims.Sdpa(*[D("2x4x6x8:f16:acbd")] * 3, D("6:bool"), scale=0.5, causal="top_left", prop="backward"), Attr()),
    (prims.Concat([X, D("4x0:f32")], -1), Attr()),
    (prims.Sum([X, X], [1, -1e-9]), Attr()),
    (prims.Softmax(X), Attr(dropout="with_mask")),
    (prims.Prelu(X, D("6:f16"), prop="backward"), Attr()),
    (prims.Shuffle(X, 2, -1, prop="backward_data"), Attr()),
    (prims.ZeroPad(IMAGE), Attr()),
    (prims.Gather(X, D("2x3:s64"), -1, prop="backward_data"), Attr()),
    (prims.Scatter(X, D("4:s32"), dst=D("9x6:f8_e4m3")), Attr(scales={"dst": Scale()})),
    (prims.CrossEntropy(X, D("4:s64"), ignore_index=0, label_smoothing=0.1, prop="forward_training"), Attr()),
    (prims.TopK(X, 2, 0, indices=D("2x6:s32")), Attr()),
    (prims.Sample(X, seed=D("scalar:s64"), top_p=D("4:f32")), Attr()),
    (prims.Rope(D("4x2x8:f16"), D("9x3:f32"), D("9x3:f32"), positions=D("4:s32"), interleaved=True), Attr()),
    (prims.Filter(X, X, padding="full", value=0.5, sparse=True), Attr()),
    (prims.Pad(X, [(1, -1), (0, 2)], value=float("-inf")), Attr()),
    (prims.Pooling(IMAGE, "max", (3, 2), stride=2, padding="same", ceil_mode=True, prop="backward"), Attr()),
    (prims.Resampling(IMAGE, "linear", factors=1.5), Attr()),
    (prims.Lrn(IMAGE, "within_channel", 3, alpha=1e-5, k=2, prop="backward_data"), Attr()),
]
problems = pytest.mark.parametrize(("op", "attr"), PROBLEMS, ids=[op.kind for op, _ in PROBLEMS])


def test_every_kind_is_covered():
    assert {op.kind for op, _ in PROBLEMS} == set(BUILT_IN)


@problems
@pytest.mark.parametrize("load", [json.loads, yaml.safe_load])
def test_a_line_gives_back_the_same_problem(op, attr, load):
    line = case_line(op, attr)
    again, attr_again = from_case(load(line))
    assert (again, attr_again) == (op.for_attr(attr).replace(dst_dtype=again.dst_dtype), attr)
    assert case_line(again, attr_again) == line
    assert "\n" not in line and "NaN" not in line and "Infinity" not in line


@problems
def test_descriptors_pickle_and_hash(op, attr):
    assert {pickle.loads(pickle.dumps(op)), op.replace()} == {op}


@problems
def test_any_wrong_value_is_invalid_arguments(op, attr):
    def damaged(value):
        yield from (None, -1, 2.5, True, "text", "3:f32", [], [None], [[1], 2], {}, {"a": 1}, {1: 2}, 10**400)
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for item in damaged(value[key]):
                copy = value.copy()
                copy[key] = item
                yield copy

    refused = 0
    for case in damaged(to_case(op, attr) | {"dst_dtype": None}):
        refused += 1
        with contextlib.suppress(InvalidArguments):
            signature(*from_case(case))
            refused -= 1
    assert refused > 20


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"src": "2:f32"}, "needs a 'kind'"),
        ({"kind": "matmull"}, "Did you mean 'matmul'"),
        ({"kind": "matmul", "src": "2x2:f32"}, "needs weights"),
        ({"kind": "softmax", "src": "2:f32", "axes": 0}, "Did you mean 'axis'"),
        ({"kind": "softmax", "src": "2x2"}, "2x2"),
        ({"kind": "softmax", "src": "2:f32", "attr": {"post_ops": [{"relu": {}}]}}, "unknown post-op 'relu'"),
    ],
)
def test_bad_case_names_its_fault(case, message):
    with pytest.raises(InvalidArguments, match=message):
        from_case(case)
