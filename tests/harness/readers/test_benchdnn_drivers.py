"""What each driver's notation means, and oneDNN's log. tests/oracles has real oneDNN run such lines."""

import codecs

import pytest

from prims import InvalidArguments, MemoryDesc, Scale, Unimplemented, ZeroPoint, post_ops, testing
from prims.cli import main
from prims.harness import read_problems

D = MemoryDesc.parse


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--ip --mb=5 ic3ih2oc4", {"src": D("5x3x2x2:f32:any"), "weights": D("4x3x2x2:f32:any"), "bias": D("4:f32")}),
        ("--eltwise --alg=ELU_DST --alpha=2 --dir=BWD_D --mb=7 2x3", {"saved": "dst", "dst": D("7x3:f32"), "alpha": 2}),
        ("--eltwise --alg=swish 3", {"alpha": 0, "prop": "forward_training"}),
        ("--binary --alg=select --sdt=s8:u8 4x1x5:4x3", {"src1": D("4x3x1:u8:any"), "src2": D("4x1x5:s8")}),
        ("--binary 0x2:1x2", {"dst": D("0x2:f32:any")}),
        ("--prelu --sdt=bf16:f32 --dir=BWD_DW 2x3x4:1x3", {"diff_weights": D("1x3x1:f32:any")}),
        ("--softmax --alg=SOFTMAX_INF_AS_ZERO 2x3", {"log": False, "inf_as_zero": True}),
        ("--softmax --alg=LOGSOFTMAX --ddt=s8 2x3x4", {"axis": 1, "log": True, "dst": D("2x3x4:s8:any")}),
        ("--reduction --alg=reduction_norm_lp_sum --eps=0.5 2x3x4:2", {"axis": (1, 2), "p": 1, "eps": 0.5}),
        ("--concat --stag=abx:axb 2x3x4:2x1x4", {"srcs": (D("2x3x4:f32"), D("2x1x4:f32:acb")), "axis": 1}),
        ("--sum --sdt=f32:s8:u8 --scales=2 3", {"scales": (2, 2, 2), "srcs": (D("3:f32"), D("3:s8"), D("3:u8"))}),
        ("--reorder --strides=4x1: --dtag=xba --runtime-dim-mask=3 2x3", {"src": D("2x3:f32:strides=4,1")}),
        ("--shuffle --group=2 2x6", {"group_size": 2, "axis": 1}),
        ("--zeropad --dt=s8 --tag=aBx4b 2x3x2", {"dst": D("2x3x2:s8:aBc4b")}),
        ("--pool --alg=avg_np ic2iw30ow14kw3sw2pw0dh1", {"alg": "avg_exclude_padding", "padding": ((0, -1),)}),
        ("--lrn ic3ih4beta.5k2", {"local_size": 5, "alpha": 1 / 8192, "beta": 0.5, "k": 2, "src": D("2x3x4x4:f32")}),
        ("--resampling --ddt=s8 ic3id2od5", {"dst": D("2x3x5x5x5:s8"), "alg": "nearest"}),
        ("--bnorm --flags=GHA ic3eps1e-3_nx", {"global_stats": True, "relu": True, "scale": None, "eps": 1e-3}),
        ("--gnorm --flags=C --dt=f32:s8 g2ic4iw5", {"groups": 2, "eps": 1 / 16, "dst": D("2x4x5:s8:any")}),
        ("--lnorm --flags=MC --ss_dt=f16 --stat_tag=ba 2x3x4", {"scale": D("4:f16"), "variance": D("2x3:f32:ba")}),
        (
            "--rnn --alg=lbr_gru --direction=concat --t=5 l2sic4",
            {"bias": D("2x2x4x4:f32"), "dst_layer": D("5x2x8:f32:any")},
        ),
        (
            "--rnn --cfg=bf16f32 --trivial-strides=false t3sic4",
            {"alpha": 0.9, "src_layer": D("3x2x4:bf16:strides=10,5,1")},
        ),
        ("--sdpa --mask=buffer_1d 1x4x3x8:1x2x8x5:1x2x5x6", {"keys": D("1x2x5x8:f32:abdc"), "mask": D("1x1x1x5:f32")}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_line_states_its_problem(line, expected):
    op, _ = read_problems([line])[0].problem()
    assert {name: getattr(op, name) for name in expected} == expected


def test_per_oc_is_the_last_axis_of_a_layer_normalization():
    fields = [case.fields for case in read_problems(["--lnorm --attr-post-ops=add:f32:per_oc,add:f32:2 2x3x4"])]
    assert [each["attr"]["post_ops"][0]["binary"]["desc"] for each in fields] == ["1x1x4:f32:any", "1x3x1:f32:any"]


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("--sum --sdt=f32:f32:f32 --scales=1:2 3", InvalidArguments, "--scales has 2 fields, but there are 3 sources"),
        ("--concat --axis=2 2x3:2x3", InvalidArguments, "axis 2 is out of range"),
        ("--binary 2:2x3", InvalidArguments, "a later one has 2"),
        ("--gnorm --flags=R g1ic2", InvalidArguments, "'R' is not one of this driver's flags, GCH"),
        ("--resampling ic2ih3oh4iw5", InvalidArguments, "both sizes"),
        ("--eltwise --dir=BWD_W 3", InvalidArguments, "backward_weights"),
        ("--reorder --oflag=zp_comp:1 2x3", Unimplemented, "compensation"),
        ("--rnn --cfg=f32u8f32u8 --prop=BWD_DW sic2", InvalidArguments, "is for inference"),
        ("--graph", InvalidArguments, "graph driver is not supported"),
    ],
)
def test_a_refusal_names_its_cause(line, error, message):
    with pytest.raises(error, match=message):
        read_problems([line])[0].problem()


@pytest.mark.parametrize(
    "line", ["--eltwise 3x4", "--softmax 3x4", "--matmul 3x4:4x5", "--sdpa 1x1x4x8:1x1x8x4:1x1x4x8"]
)
def test_every_driver_with_dropout_is_checked(line, capsys):
    assert main(["check", "--engine", "cpu", line.replace(" ", " --attr-dropout=0.5:1 ")]) == 0
    assert capsys.readouterr().out.endswith("1 passed\n")


def test_inplace_passes_one_memory_where_the_types_agree(monkeypatch):
    seen, check = [], testing.Checker.check
    monkeypatch.setattr(testing.Checker, "check", lambda *a, in_place: seen.append(in_place) or check(*a))
    assert main(["check", "--engine", "cpu", "--softmax --ddt=f32,f16 --inplace=true,false 2x3"]) == 0
    assert seen == ["src", None, None, None]


TENSORS = "src:u8::blocked:ab:9x1:f0 wei:s8:a:blocked:BA16a64b4a::f8:s8m2 "
TENSORS += "bia:f32::blocked:ab::f0_mask2 dst:f32::blocked:ba::f0"
ATTR = "attr-scratchpad:user attr-scales:dst:0:f32+wei:2:bf16 attr-zero-points:src0:0:s32 "
ATTR += "attr-post-ops:sum+eltwise_relu:0.5"
MATMUL = f"onednn_verbose,v1,primitive,exec,cpu,matmul,brg_matmul:avx2,undef,{TENSORS},{ATTR},,4x8:8x5"
LOG = f"""onednn_verbose,v1,info,oneDNN v3.13.4
{MATMUL},0.04
{MATMUL},0.05 \t

{MATMUL.replace("exec", "create:cache_miss").replace("4x8:", "3x8:")},0.04
[rank0] dnnl_verbose,1693533460193.3,exec,cpu,convolution,jit:avx2,backward_data,src_f32::blocked:acdb:f0 \
wei_f32:a:blocked:ABcd8a8b:f0 bia_undef::undef::f0 dst_f32::blocked:acdb:f0,,\
alg:convolution_direct,mb2_ic3oc4_ih5oh3kh3,0.1
onednn_verbose,v1,primitive,exec,cpu,reorder,jit:uni,undef,src:f32::blocked:ab::f0 dst:f32::blocked:ba::f0,,,2x3,0.1
{MATMUL[:100]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_onednns_log(tmp_path, encoding):
    (path := tmp_path / "run.log").write_bytes(codecs.encode(LOG.replace("\n", "\r\n"), encoding))
    matmul, convolution, reorder, cut = read_problems([str(path)])
    op, attr = matmul.problem()
    assert list(op.tensors().values()) == [*map(D, ("4x8:u8:strides=9,1", "8x5:s8:any", "1x5:f32", "4x5:f32:ba"))]
    assert dict(attr.scales) == {"dst": Scale(), "weights": Scale(1, dtype="bf16")}
    assert dict(attr.zero_points) == {"src": ZeroPoint()}
    assert attr.post_ops == (post_ops.Sum(), post_ops.Eltwise("relu", 0.5))
    assert convolution.name.startswith("line 6: --conv --dir=BWD_D")
    assert convolution.problem()[0].diff_src == D("2x3x5x5:f32:nhwc")
    assert reorder.problem()[0].dst == D("2x3:f32:ba")
    assert "run.log:8: the line is cut short" in str(cut.refusal)
    assert read_problems([f"{MATMUL},0.1"])[0].fields == matmul.fields
