"""Whatever a parser is given, it gives a result or raises one of our own errors. So does dispatch on that result.

The inputs are good ones with a few of their words changed, since noise alone never gets past the first check.
"""

import contextlib
import itertools
import re
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import prims
from prims.dispatch import tuning_table
from prims.harness import read_problems
from prims.harness.readers import suites
from prims.harness.readers.problems import Problems
from prims.memory.tags import parse_tag

TARGET = prims.Target.named("sm_90a")
ODDITIES = [
    *("", "0", "1", "2", "3", "-1", "13", "65537", "99999999999", "9" * 30, "1e999", "nan", "0.5", "²", "٣", "é", "\0"),
    *("any", "undef", "null", "true", "[]", "{}", "[[1]]", "{a: 1}", "x", "n", "s4", "bool", "abx", "1x1x1x1x1x1x1"),
    *" ,:+x_=-.\\#\n\t'\"*&{}[]",
]
ATTR = "--attr-scales=src:common:2 --attr-post-ops=sum:1:0+linear:1:2+add:f32:2:abx+prelu:2+select:f32.1:3"
BENCHDNN = [
    f"--conv --dir=BWD_WB --dt=u8:s8:f32 --stag=aBx8b --wtag=oxi --mb=2 {ATTR} g2ic4ih5oc4oh3kh3sh2dh0ph1_nname",
    "--deconv --strides=20x5x1:: --bia-dt=f32 --attr-zero-points=src:per_dim_1:s8 ic4iw5oc4kw3",
    f"--ip --dir=FWD_B {ATTR} mb2ic4id2oc3",
    f"--matmul --bia-dt=f32 --bia_mask=2 {ATTR} --attr-scales=wei:3:f16:2x1 --attr-fpmath=bf16:true 2x4:4x3",
    "--eltwise --dir=BWD_D --alg=clip_v2_dst --alpha=0 --beta=1 --mb=2 --inplace=true --attr-dropout=0.5:1 2x3",
    f"--binary --sdt=f32:s8 --stag=abx:any --alg=select --strides=4x1:: {ATTR} 2x3:1x3",
    "--prelu --dir=BWD_DW --sdt=f16:f32 2x3x4:1x3",
    "--softmax --axis=1 --alg=logsoftmax --ddt=s8 2x3",
    "--reduction --alg=norm_lp_sum --p=2 --eps=1 2x3x4:2x1x4",
    "--concat --axis=1 --stag=abx:axb --attr-scales=msrc1:common:2 2x3x4:2x1x4",
    "--sum --sdt=f32:s8 --scales=1:2 --stag=abx 2x3",
    "--reorder --dtag=aBx4b --ddt=s4 --strides=4x1: --attr-scales=dst:per_dim_01 2x3",
    "--shuffle --axis=1 --group=2 2x4",
    "--zeropad --tag=aBx4b 2x3",
    "--pool --dir=BWD_D --alg=avg_np --dt=f32:f16 ic2ih5oh3kh3sh2dh0ph1",
    "--lrn --alg=within ic3ih4ls3alpha0.1beta0.75k1",
    "--resampling --alg=linear ic2ih2oh3iw2ow1",
    "--bnorm --dir=BWD_DW --flags=GCHA --strides=9x2x1:9x2x1 ic3iw2eps1e-5",
    "--gnorm --flags=CH --tag=axb:any g2ic4iw2",
    f"--lnorm --flags=GCM --stat_tag=ba --ss_dt=f16 {ATTR} 2x3x4",
    "--rnn --prop=BWD_DW --alg=vanilla_lstm --tag=abc:any:bac --trivial-strides=false "
    "--with-projection=true l1t2sic2dhc3dic2",
    "--sdpa --dir=BWD_D --mask=buffer_2d --ktag=abdc 1x2x3x4:1x1x4x5:1x1x5x6",
]
PASTED = [
    "MIOpenDriver poolfp16 --input 2x3x8x9,216x1x27x3 -y 3 -v 2 -z same -m avg -F 0",
    "MIOpenDriver rnn -n 3,3 -k 2 -W 5 -H 4 -l 2 -r 1 -m gru -b 1",
    "hipblaslt-bench -m 4 -n 2 -k 32 --lda 40 --transA T --a_type f8_r --scaleA 3 --alpha 2 --bias_vector --batch 2",
    "ckProfiler grouped_conv_bwd_data 1 0 1 2 0 1 2 2 3 4 5 1 1 6 7 1 1 1 1 0 0 0 0 -1",
    "onednn_verbose,v1,primitive,exec,cpu,binary,x,undef,src:s8::blocked:ab::f0 src:u8::blocked:ba::f0 "
    "src:s8::blocked:ab::f0 dst:s8:a:blocked:ab::f0,,alg:binary_select,4x5:4x1:4x5,0.1",
    "./conv_sample -n2 -c8 -h9 -w7 -k4 -r3 -s2 -pad_h1 -u2 -filterFormat2 -dataType3 -dgrad -transformFromNCHW",
    "MIOpenDriver convfp16 -n 2 -c 4 -H 9 -W 8 -k 6 -y 3 -x 2 -p 1 -u 2 -l 1 -g 2 -m trans -Y 1 -b 1 -F 0 -I NHWC",
    "MIOpenDriver convint8 -_ 3 --in_d 4 -z same -Z 1 -L 4 -f NCDHW -F 1",
    "onednn_verbose,v1,primitive,exec,cpu,matmul,ref:any,undef,src:u8::blocked:ab:9x1:f0 wei:s8:a:blocked:ba::f0 "
    "bia:f32::blocked:ab::f0_mask2 dst:f32::blocked:ab::f0,attr-scales:src0:0:f32 attr-post-ops:sum,,4x8:8x5,0.1",
]
SUITES = [
    """version: 1
cases:
  - {name: "a {n}", form: f, kind: convolution, src: "{n}x4x5:f16:nwc", weights: 4x2x3:f16:any, groups: 2, stride: [2],
     padding: [[1, 0]], vary: {"n, m": [[1, 2]]},
     attr: {post_ops: [{binary: {alg: add, desc: 4x1:f32, name: z}}], scales: {src: {axes: [0], groups: [1]}}}}""",
    """version: 1
cases:
  - {kind: sum, srcs: ["2x3:f32", "2x3:s8:strides=4,1:offset=1"], scales: [1, 2], prop: forward_training}
  - {kind: reduction, src: "2x3:f32", alg: max, axis: [0], keepdims: true, attr: {max_scratchpad: 0}}""",
]
TABLE = f"""version: 1
devices:
  {prims.Engine("cpu").description}:
  - problem: {{kind: eltwise, src: '2x3:f32:ab', alg: relu, dst: '2x3:f32:ab'}}
    impl: reference:eltwise
    us: 3.1
    default_us: 3.6
"""


@st.composite
def mutated(draw, texts):
    words = re.findall(r"[0-9]+|[A-Za-z_]+|.|\n", draw(st.sampled_from(texts)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(words) - 1))
        words[at] = draw(st.sampled_from(ODDITIES) | st.sampled_from(words) | st.text(max_size=2))
    return "".join(words)


def dispatch(cases):
    with contextlib.suppress(prims.InvalidArguments):
        for case in itertools.islice(cases(), 4):
            with contextlib.suppress(prims.InvalidArguments, prims.Unimplemented):
                op, _ = case.problem()
                if op.kind != "rnn" or op.sizes.layers * op.sizes.steps < 100:  # its plan has a launch for each step
                    case.describe(TARGET)


def test_the_starting_points_are_good():
    cases = [case for text in BENCHDNN + PASTED for case in read_problems([text])]
    for case in cases + [case for text in SUITES for case in suites.parse_suite("", text)]:
        case.describe(TARGET)


@given(mutated(["ABcd4b16a4b", "nChw16c", "channels_last", "gOIhw2i4o2i"]), st.none() | st.integers(0, 12))
def test_tags(text, rank):
    with contextlib.suppress(prims.InvalidArguments):
        assert parse_tag(str(parse_tag(text, rank))) == parse_tag(text, rank)


@given(mutated(["2x3x4:f16:aBc4b", "2x3:s4:strides=4,-1:offset=2", "8:f32:any"]))
def test_tensors(text):
    with contextlib.suppress(prims.InvalidArguments):
        assert prims.MemoryDesc.parse(str(desc := prims.MemoryDesc.parse(text))) == desc


@pytest.mark.parametrize("part", range(3))
@given(st.data())
def test_benchdnn_arguments(part, data):
    text = data.draw(mutated(BENCHDNN[part::3]))
    dispatch(lambda: Problems([text]))


@given(mutated(PASTED))
def test_pasted_lines(text):
    dispatch(lambda: Problems([text]))


@given(mutated(SUITES))
def test_suites(text):
    dispatch(lambda: suites.parse_suite("", text))


@given(mutated([TABLE]))
def test_a_damaged_tuning_table_costs_at_most_a_warning(tmp_path, text):
    (path := tmp_path / "table.yaml").write_bytes(text.encode(errors="replace"))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore", category=prims.TuningWarning):
        patch.setenv("PRIMS_TUNING_TABLE", str(path))
        tuning_table.reload()
        try:
            op = prims.Eltwise(prims.MemoryDesc((2, 3), "f32"), "relu")
            assert prims.PrimitiveDesc(op, "cpu").impl_name == "reference:eltwise"
        finally:
            tuning_table.reload()
