"""Lines of benchdnn, oneDNN's log, MIOpenDriver's other operations, and AMD's GEMM tools."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import prims
from prims import InvalidArguments, Unimplemented, post_ops
from prims.cli import main
from prims.harness import read_problems

D = prims.MemoryDesc.parse
PASTED = Path(__file__).parents[4] / "shared" / "pasted_lines.txt"
EXEC = "onednn_verbose,v1,primitive,exec,cpu"
AB = "::blocked:ab::f0"

# A line, and after an equals sign the same problems in benchdnn's notation or in ours.
SAME = dict(
    pair.strip().split("\n= ") for pair in Path(__file__).with_name("pasted_lines.txt").read_text().split("\n\n")
)


def described(*words):
    return [(pd.op.kind, pd.op.prop, pd.parameters, pd.attr, options(pd.op)) for pd in descs(words)]


def descs(words):
    return [case.describe(prims.Engine("cpu")) for case in read_problems(words)]


def options(op):
    names = "alg alpha beta k local_size axes log rms relu global_stats groups kernel stride padding dilation causal"
    return {name: getattr(op, name, None) for name in [*names.split(), "scales"]}


@pytest.mark.parametrize("line", SAME, ids=lambda line: line[:50])
def test_a_line_states_its_problem_alone_and_in_a_log(line, tmp_path):
    (log := tmp_path / "run.log").write_text(f"Starting\n{line}\nElapsed: 1 ms\n")
    assert described(line) == described(SAME[line]) == described(str(log))


def test_a_blas_line_computes_in_column_major_order():
    line = "rocblas-bench -f gemm_strided_batched_ex -m 2 -n 3 -k 4 --transposeA T --lda 5 --ldb 4 --ldc 0 --alpha 2"
    (pd,) = descs([f"{line} --batch 2 --stride_a 0 --stride_b 12 --stride_c 0"])
    a, b, d = numpy.arange(10, dtype="f4"), numpy.arange(24, dtype="f4"), numpy.zeros(12, "f4")
    buffers = {"weights": a, "src": b, "dst": d}
    prims.Primitive(pd).execute(**{name: prims.Memory(pd.desc(name), data) for name, data in buffers.items()})
    for left, right in zip(d.reshape(2, 6), b.reshape(2, 12), strict=True):
        product = a.reshape(5, 2, order="F")[:4].T @ right.reshape(4, 3, order="F")
        assert (left.reshape(2, 3, order="F") == 2 * product).all()


def test_alpha_does_not_multiply_hipblaslts_bias():
    (pd,) = descs(["hipblaslt-bench -m 4 -n 2 -k 3 --alpha 2 --beta 3 --bias_vector"])
    bias = post_ops.Binary("add", D("1x4:f16"), name="post_op2")
    assert pd.attr.post_ops == (post_ops.Eltwise("linear", 2), post_ops.Sum(3), bias)


def test_ckprofilers_groups_may_be_outermost():
    (pd,) = descs(["ckProfiler grouped_conv_bwd_data 1 0 1 2 0 1 2 2 3 4 5 1 1 6 7 1 1 1 1 0 0 0 0 -1"])
    assert pd.desc("diff_src") == prims.as_memory(numpy.ones((2, 3, 6, 7, 5), "f2"), "gnhwc").desc
    assert pd.desc("diff_dst") == prims.as_memory(numpy.ones((2, 3, 6, 7, 4), "f2"), "gnhwk").desc


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        (
            "mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nchw out:f32_nhwc,num:1,1x2x3x4,0",
            InvalidArguments,
            "before 3.0",
        ),
        (
            f"dnnl_verbose,exec,cpu,reorder,x,undef,src_f32{AB} dst_s8{AB},attr-oscale:2,,2x3,0",
            InvalidArguments,
            "before 3.0",
        ),
        (f"{EXEC},matmul,x,undef,src:f32{AB} wei:f32{AB} dst:f32{AB},,,*x6:6x3,0", Unimplemented, "at run time"),
        (EXEC, InvalidArguments, "cut short$"),
        (f"{EXEC},reorder,x,undef,src:s8{AB} dst:s8::blocked:ba::f8:zpm1,,,2x3,0", Unimplemented, "compensation"),
        (f"{EXEC},brgemm,,undef,src:s8{AB},,,2x3:3x4,0", Unimplemented, "primitive brgemm"),
        ("onednn_verbose,v1,graph,exec,cpu,100002,sdp,a;b,,in0_f32,fpm:strict,x,dnnl,0.1", Unimplemented, "graph API"),
        ("./cutlass_profiler --operation=Gemm --m=8", Unimplemented, "lines of cutlass_profiler. It reads"),
        ("hipblas-bench -f gemm -m 8", Unimplemented, "lines of hipblas-bench"),
        ("MKL_VERBOSE SGEMM(N,N,8,8,8,0x7f,8) 1us", Unimplemented, "lines of mkl_verbose"),
        ("./bin/trainer --size 8", InvalidArguments, "no line that states a problem of prims, oneDNN, benchdnn"),
        ("rocblas-bench -f axpy -n 8 --incx 1", Unimplemented, "not axpy"),
        ("rocblas-bench -m 8", InvalidArguments, "needs a function"),
        ("rocblas-bench -f gemm --transA T", InvalidArguments, "flag '--transA'"),
        ("rocblas-bench -f gemm -r c --transposeA C", Unimplemented, "conjugated"),
        ("hipblaslt-bench --a_type f17_r", InvalidArguments, "--a_type is 'f17_r'"),
        ("hipblaslt-bench --a_type f6_r", Unimplemented, "no type for f6_r"),
        ("hipblaslt-bench --alpha 1,5", InvalidArguments, "--alpha needs a number"),
        ("hipblaslt-bench --grouped_gemm -m 8 -m 16", Unimplemented, "grouped_gemm"),
        ("hipblaslt-bench --use_e --gradient", Unimplemented, "--gradient"),
        ("ckProfiler gemm 1 1 1 2 0 1 8 8 8", InvalidArguments, "has 9 numbers"),
        ("ckProfiler gemm 1 1 1 2 0 1 8 8 8 4 -1 -1", InvalidArguments, "leading dimension of src is 4"),
        ("ckProfiler gemm 1 7 1 2 0 1 8 8 8 -1 -1 -1", InvalidArguments, "the layout is 7"),
        ("ckProfiler grouped_conv_fwd 1 1 0 1", InvalidArguments, "the rank"),
        ("ckProfiler contraction_bilinear 1 0", Unimplemented, "not contraction_bilinear"),
        ("MIOpenDriver softmax -A 2", Unimplemented, "--alpha 1"),
        ("MIOpenDriver bnorm --layout CHWN", InvalidArguments, "--layout is 'CHWN'"),
    ],
)
def test_a_line_that_is_not_read_says_why(line, error, message):
    with pytest.raises(error, match=message):
        descs([line])


def test_an_rnns_first_layer_is_a_problem_of_its_own_where_its_width_differs():
    found = descs(["MIOpenDriver rnn -n 3 -k 2 -W 8 -H 4 -l 3 -m lstm"])
    assert [(pd.op.prop, pd.op.weights_layer.dims) for pd in found] == [
        (prop, dims) for dims in ((1, 1, 8, 4, 4), (2, 1, 4, 4, 4)) for prop in ("forward_training", "backward")
    ]


def test_a_batch_file_given_as_a_log_loses_no_line(tmp_path):
    (log := tmp_path / "shapes").write_text("--matmul --dt=f16\n2x3:3x4\n--matmul 4x3:3x4\n--dt=bf16 5x3:3x4\n")
    reasons = [str(case.refusal) for case in read_problems([str(log)])]
    assert ["--batch=FILE" in reason for reason in reasons] == [True, True, False, True]


@pytest.mark.parametrize(
    "line", ["./benchdnn --eltwise 2x3", "benchdnn --mode=C --eltwise 2x3", "rocblas-bench -f gemm"]
)
def test_a_line_needs_no_quotes(line, capsys):
    assert main(["check", *line.split(), "--engine", "cpu"]) == 0 and capsys.readouterr().out.endswith("1 passed\n")


def test_pytorchs_log_is_read_whole():
    pytest.importorskip("torch")
    program = """
import torch
from torch import nn
x = torch.randn(2, 16, 8, 8).to_mkldnn().requires_grad_()
for layer in (nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.GELU()):
    layer(x).to_dense().sum().backward()
(x.detach() * x.detach()).softmax(1)
nn.LSTM(8, 16)(torch.randn(5, 3, 8))[0].sum().backward()
"""
    environment = {**os.environ, "ONEDNN_VERBOSE": "1"}
    log = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    logged = {line.split(",")[5] for line in log.stdout.splitlines() if ",primitive,exec," in line}
    assert {pd.op.kind for pd in descs([log.stdout])} == logged >= {"reorder", "rnn", "pooling", "eltwise"}


@pytest.mark.skipif(not PASTED.exists(), reason="the pasted lines are not beside this checkout")
def test_lines_as_people_pasted_them():
    lines = [line for line in PASTED.read_text().splitlines() if not line.startswith("#")]
    found = [pd for line in lines for pd in descs([line])]
    assert [(pd.op.kind, pd.desc("dst")) for pd in found] == [
        *[("eltwise", D("2x3:f32")), ("matmul", D("2x4:f32")), ("matmul", D("2x4:f32"))],
        *[("reorder", D("1x2x3x4:f32:nhwc")), ("resampling", D("1x2x6x6:f32")), ("matmul", D("2x4:f32"))],
        *[("convolution", D("1x4x6x6:f32")), ("batch_normalization", D("2x4x5x5:f16")), ("matmul", D("4x4:f32"))],
        *[("matmul", D("8x8:f16")), ("matmul", D("8x8:f32:strides=128,1")), ("matmul", D("8x8:f16"))],
    ]
    assert {pd.case_line() for pd in descs([str(PASTED)])} == {pd.case_line() for pd in found}
