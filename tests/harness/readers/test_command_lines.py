import json
from pathlib import Path

import numpy
import pytest

import prims
from prims import InvalidArguments, Unimplemented
from prims.cli import main
from prims.harness import read_problems

D = prims.MemoryDesc.parse
FLAGS = "-n 2 -c 4 -H 9 -W 8 -k 6 -y 3 -x 2 -p 1 -F 1"


def operations(line):
    return [case.problem()[0] for case in read_problems([line])]


def test_conv_sample_runs_both_float_types_as_true_convolutions():
    single, half = operations("./conv_sample -n2 -c8 -h9 -w7 -k4 -r3 -s2 -pad_h1 -u2")
    window = {"stride": (2, 1), "padding": (1, 0), "flip": True, "alpha": 0.8}
    assert single == prims.Convolution(D("2x8x9x7:f32"), D("4x8x3x2:f32"), **window)
    assert half.dst == D("2x4x5x6:f16")
    (case,) = read_problems(["conv_sample -x -wgrad -filterFormat1 -dataType0 -mathType1"])
    op, attr = case.problem()
    assert (op.flip, op.prop, op.src, attr.fpmath) == (False, "backward_weights", D("1x32x4x4:f32:nhwc"), "tf32")


def test_conv_sample_int8_rounds_and_saturates():
    by_4, by_32 = operations("conv_sample -filterFormat2 -h1 -w7")
    assert (by_4.dst, by_32.weights) == (D("1x32x1x7:s8:nChw4c"), D("32x32x1x1:s8:aBcd32b"))
    src = numpy.zeros((1, 32, 1, 7))
    src[0, :2, 0] = [[1, 2, 3, -7, 100, 100, -100], [0, 0, 0, 0, 58, 60, -61]]
    dst = prims.testing.run(prims.PrimitiveDesc(by_4, "cpu"), src=src, weights=1)["dst"]
    assert dst[0, 5, 0].tolist() == [1, 2, 2, -6, 126, 127, -128]


def test_conv_sample_transforms():
    repack = prims.Reorder(D("1x40x4x4:s8"), D("1x40x4x4:s8:nChw32c"))
    assert operations("conv_sample -c40 -transformFromNCHW") == [repack]
    first, product, last = operations("conv_sample -c40 -filterFormat2 -dataType3 -transformFromNCHW -transformToNCHW")
    assert (first, product.src, last.src, last.dst) == (repack, repack.dst, product.dst, D("1x32x4x4:s8"))


def test_miopen_passes_types_and_layouts():
    passes = operations("MIOpenDriver convbfp16 -n 9 -n 2 -c 4 -k 6 -g 2 -b 1 -l 2 -v 3 -I NHWC --fil_layout=NHWC")
    assert [op.prop for op in passes] == ["forward_inference", "backward_data", "backward_weights"]
    expected = "2x4x32x32:bf16:nhwc", "6x2x3x3:bf16:ohwi", "6:bf16", "2x6x28x10:bf16:nchw"
    assert list(passes[0].tensors().values()) == list(map(D, expected)) and passes[2].diff_bias == D("6:bf16")
    (op,) = operations("MIOpenDriver convint8 -_ 3 '-!' 5 -@ 2 -\\$ 1 -# 2 -^ 1 -n 1 -c 8 -F 1 -Z 1 -L 4 -S -1")
    assert op.dst == D("1x32x3x30x30:s32:aBcde4b")
    assert operations("MIOpenDriver conv -y 4 -z same -F 2")[0].padding == ((1, 1), (1, 1))


def test_miopen_stores_a_transposed_filter_input_channels_first():
    (op,) = operations("MIOpenDriver conv -m trans -n 1 -c 4 -k 6 -g 2 -H 4 -W 4 -u 2 -p 1 -Y 1 -F 1")
    assert (op.kind, op.dst.dims, op.weights) == ("deconvolution", (1, 6, 8, 6), D("2x3x2x3x3:f32:acbde"))


@pytest.mark.parametrize(
    "pasted",
    [
        f"$ HIP_VISIBLE_DEVICES=0 ./bin/MIOpenDriver conv {FLAGS} 2>&1 | tee log",
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {FLAGS} -t 1",
        f'"C:\\Program Files\\MIOpenDriver.exe" conv ^\r\n {FLAGS}\r\n',
        f"MIOpenDriver \\\n  conv \\ \n  {FLAGS}  # slow",
        f"I built MIOpenDriver and ran `MIOpenDriver conv {FLAGS}`, which hangs.",
        f"\x1b[32mMIOpenDriver conv {FLAGS}\x1b[0m".replace(" ", "\xa0").replace("-", "\u2013"),
    ],
)
def test_a_line_is_found_as_it_was_pasted(pasted):
    assert operations(pasted) == [prims.Convolution(D("2x4x9x8:f32"), D("6x4x3x2:f32"), padding=(1, 0))]


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("MIOpenDriver conv --in_hh 3", InvalidArguments, "flag '--in_hh'. Did you mean '--in_h'"),
        ("MIOpenDriver conv -n -c 3", InvalidArguments, "-n needs a value"),
        ("MIOpenDriver conv -c 3.5", InvalidArguments, "-c needs a whole number"),
        ("MIOpenDriver conv n 2 -c 3", InvalidArguments, "flag 'n'"),
        ("MIOpenDriver -c 3", InvalidArguments, "needs an operation"),
        ("MIOpenDriver conv -g 2", InvalidArguments, "-g 2 must divide both -c 3"),
        ("MIOpenDriver conv -u 0", InvalidArguments, "stride must be positive"),
        ("MIOpenDriver conv -F 8", InvalidArguments, "-F is 8"),
        ("MIOpenDriver conv -I NDHWC", InvalidArguments, "--in_layout NDHWC"),
        ("MIOpenDriver conv -W 2", InvalidArguments, "axis 1: the window spans 3"),
        ("MIOpenDriver conv -m trans -H 4 -y 1 -p 2", InvalidArguments, "axis 0: 4 inputs"),
        ("MIOpenDriver convfp16 -U fp8", Unimplemented, "cast types"),
        ("MIOpenDriver ctc -n 2", Unimplemented, "not ctc"),
        ("conv_sample -q3", InvalidArguments, "flag '-q3'"),
        ("conv_sample -c 3", InvalidArguments, "-c needs a whole number glued"),
        ("conv_sample -dataType2", InvalidArguments, "does not go with -filterFormat0"),
        ("conv_sample -filterFormat3", InvalidArguments, "0 to 2"),
        ("conv_sample -r5", InvalidArguments, "axis 0: the window spans 5"),
    ],
)
def test_a_bad_line_names_its_cause(line, error, message):
    with pytest.raises(error, match=message):
        operations(line)


def test_the_other_lines_of_a_log_still_run(tmp_path):
    good = f"MIOpenDriver conv {FLAGS}"
    lines = [
        "# MIOpenDriver conv -n 1",
        good,
        "Elapsed: 1 ms",
        good,
        "MIOpenDriver conv -Q 1",
        "conv_sample -dataType1",
    ]
    (log := tmp_path / "run.log").write_text("\r\n".join([*lines, f"{good} -t"]), encoding="utf-16")
    assert main(["check", str(log), "--engine", "cpu", "--json", str(tmp_path / "out.json")]) == 0
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert [case["status"] for case in cases] == ["passed", "invalid", "passed", "invalid"]
    assert "run.log:5: unknown MIOpenDriver flag '-Q'" in cases[1]["reason"]
    assert cases[3]["reason"].endswith("run.log:7: -t needs a value")


def test_a_log_with_no_command_says_so(tmp_path):
    (log := tmp_path / "run.log").write_text("MIOpenDriver crashed\n")
    with pytest.raises(InvalidArguments, match="Nor does it hold a log line"):
        read_problems([str(log)])


def test_a_line_needs_no_quotes(capsys):
    line = f"explain conv_sample -c8 -h7 --target sm_80 ./MIOpenDriver conv --in_h 5 {FLAGS} --filter f"
    assert main(line.split()) == 0 and capsys.readouterr().out.endswith("3 passed\n")


def test_lines_from_bug_reports():
    lines = Path(__file__).with_name("reported_lines.txt").read_text().splitlines()
    assert [operations(line)[0].dst.dims for line in lines] == [
        *((2, 3, 12, 12), (8, 64, 30, 24), (1, 2, 2, 2), (1, 256, 1216, 832), (8, 64, 128, 128), (1, 256, 17, 144, 256))
    ]


def test_an_unknown_long_flag_in_an_unquoted_line_is_blamed_on_its_program(capsys):
    assert main(["explain", "MIOpenDriver", "conv", "-n", "1", "--frob", "3", "--target", "sm_80"]) == 2
    assert "unknown MIOpenDriver flag '--frob'" in capsys.readouterr().out


def test_the_sample_with_no_flag_runs_its_defaults():
    assert operations("./conv_sample") == operations("conv_sample -n1")
