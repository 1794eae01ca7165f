import itertools
from collections import Counter
from pathlib import Path

import pytest

import prims
from prims import InvalidArguments, Scale, ZeroPoint, post_ops
from prims.harness import read_problems
from prims.harness.readers.benchdnn import Interpreter
from prims.harness.selection import sample

D = prims.MemoryDesc.parse
STOCK = Path(__file__).parents[4] / "shared" / "benchdnn_inputs" / "matmul"
needs_stock = pytest.mark.skipif(not STOCK.exists(), reason="benchdnn's input files are not beside this checkout")


def names(*words):
    return [case.name for case in read_problems(words)]


def problem(line):
    (case,) = read_problems(["--matmul", *line.split()])
    return case.problem()


def test_options_hold_multiply_and_reset():
    line = "--matmul --dt=f16,bf16 --attr-post-ops=,relu 1x2:2x3 --dt= 4x2:2x3 --reset 5x2:2x3 --dt=s8"
    assert names(*line.split()) == names(line)
    assert names(line) == [
        *("--dt=f16 1x2:2x3", "--dt=f16 --attr-post-ops=relu 1x2:2x3"),
        *("--dt=bf16 1x2:2x3", "--dt=bf16 --attr-post-ops=relu 1x2:2x3"),
        *("4x2:2x3", "--attr-post-ops=relu 4x2:2x3", "5x2:2x3"),
    ]


def test_match_reads_options_and_names():
    assert names("--matmul --dt=f16,s8 --match=s8.*:b 1x1:1x1_n:a 1x1:1x1n:b") == ["--dt=s8 1x1:1x1n:b"]


def test_other_problems_may_follow():
    assert len(names("--matmul", "1x1:1x1", "gemm_llm", "2x1:1x1")) == 8


def test_tensors():
    op, _ = problem('--dt=u8:s8:f32 --stag=axb --wtag=aBx8b --bia_dt=bf16 --bia_mask=5 7x3x4:1x4x5_n"a:n*2"')
    assert (op.src, op.weights, op.dst) == (D("7x3x4:u8:acb"), D("1x4x5:s8:aBc8b"), D("7x3x5:f32:any"))
    assert op.bias == D("7x1x5:bf16")
    op, _ = problem("--strides=8x1::9x1 --wtag=xba 2x4:4")
    assert (op.src, op.weights, op.dst) == (D("2x4:f32:strides=8,1"), D("4x1:f32:ba"), D("2x1:f32:strides=9,1"))


def test_attributes():
    _, attr = problem(
        "--dt=bf16:s4:bf16 --attr-scales=wei:per_ocic:f16:32x1+src0:0:2+dst:2:bf16 --attr-zero-points=wei:per_oc:u4 "
        "--attr-post-ops=SUM:2+swish+binary_add:f32:per_oc+mul:s8:5:axb+prelu:4+select:f16.1:6+linear:1:2:3 "
        "--attr-fpmath=bf16:true --attr-acc-mode=relaxed --attr-deterministic=true 7x6x64:7x64x8"
    )
    assert dict(attr.scales) == {
        "weights": Scale((1, 2), (32, 1), "f16"),
        "src": Scale(),
        "dst": Scale(1, None, "bf16"),
    }
    assert dict(attr.zero_points) == {"weights": ZeroPoint(2, dtype="u4")}
    assert (attr.fpmath, attr.accumulation, attr.deterministic) == ("bf16", "relaxed", True)
    expected = [
        post_ops.Sum(2),
        post_ops.Eltwise("swish", 0),
        post_ops.Binary("add", D("1x6x1:f32:any")),
        post_ops.Binary("mul", D("7x1x8:s8:acb")),
        post_ops.Prelu(D("1x1x8:f32")),
        post_ops.Binary("select", D("7x1x1:f16:any"), condition=D("1x6x8:s8:any")),
        post_ops.Eltwise("linear", 1, 2),
    ]
    assert attr.post_ops == prims.Attr(expected).post_ops


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("2x3:4x5", InvalidArguments, "K differs"),
        ("3:3", InvalidArguments, "two or more"),
        ("--stag=ab --strides=4x1:: 2x3:3x5", InvalidArguments, "both strides and the tag"),
        ("--attr-scales=src:per_dim_0 2x3:3x5", InvalidArguments, "per_dim_0 has no meaning"),
        ("--attr-scales=wei:3:f32:2x1 2x3:3x5", InvalidArguments, "2 does not divide 3"),
        ("--dt=f4_e3m0 2x3:3x5", prims.Unimplemented, "no type f4_e3m0"),
        ("--grouped=0:2:1+2 2x3:2x3x5", InvalidArguments, "sizes that sum to M"),
        ("--encoding=:packed+0.9: 2x3:3x5", prims.Unimplemented, "opaque"),
        ("--attr-rounding-mode=dst:stochastic 2x3:3x5", prims.InvalidArguments, "up to 16 bits"),
    ],
)
def test_a_senseless_combination_spoils_only_its_case(line, error, message):
    (case,) = read_problems([f"--matmul {line}"])
    with pytest.raises(error, match=message):
        case.describe(prims.Engine("cpu"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dt=f16", "put a driver such as --matmul before it"),
        ("--matmul --stags=ab", "Did you mean '--stag'"),
        ("--matmul --dt", "needs a value"),
        ("--matmul --dt=f17", "--dt: unknown data type 'f17'"),
        ("--matmul --dt=f16:f16", "needs 3 fields"),
        ("--matmul --attr-post-ops=rellu", "Did you mean 'relu'"),
        ("--matmul --attr-scales=src:common:-1", "cannot be negative"),
        ("--matmul --match=(", "not a regular expression"),
        ("--matmul 2x3", "two tensors"),
        ("--matmul 2x-3:3x4", "not a list of sizes"),
        ("--matmul --batch=absent", "no such file"),
    ],
)
def test_malformed_input_names_its_cause(line, message):
    with pytest.raises(InvalidArguments, match=message):
        read_problems([line])


def test_batch_files_nest_with_no_scope(tmp_path):
    (folder := tmp_path / "my inputs" / "matmul").mkdir(parents=True)
    (folder / "inner").write_text("1x1:1x1_na#b # 9x9:9x9\r\n--dt=s8", encoding="utf-16")
    (folder / "outer").write_text("--dt=f16, \\ # why\n  bf\\\n16 --mode=P --skip-impl=ref\n--batch=inner 2x1:1x1")
    assert names(f"--batch={folder}/outer", "3x1:1x1") == [
        *("--dt=f16 1x1:1x1_na#b", "--dt=bf16 1x1:1x1_na#b", "--dt=s8 2x1:1x1", "--dt=s8 3x1:1x1")
    ]
    (folder / "inner").write_text("\n--batch=outer")
    with pytest.raises(InvalidArguments, match=r"outer:4: .*inner:2: --batch=outer: it includes itself"):
        names(f"--batch={folder}/outer")


def test_cases_are_made_as_they_are_asked_for():
    interpreter, many = Interpreter(), ",".join(f"{mask}" for mask in range(1000))
    for token in ("--matmul", f"--bia_mask={many}", f"--runtime_dims_masks={many}", f"--attr-dropout={many}"):
        assert not list(interpreter.read(token))
    assert len(list(itertools.islice(interpreter.read("1x1:1x1"), 5))) == 5


def test_a_sample_holds_no_problem_twice():
    cases = read_problems(["--matmul 1x1:1x1_na 1x1:1x1_nb 2x1:1x1"])
    assert [case.name for case in sample(cases, 2)] == ["1x1:1x1_na", "2x1:1x1"]


@needs_stock
def test_every_stock_case_is_a_problem():
    outcomes = Counter()
    for path in STOCK.iterdir():
        for case in read_problems([f"--batch={path}"]):
            outcomes[case.problem()[0].kind] += 1
    assert outcomes == {"matmul": 1634, "grouped_matmul": 1264}


def test_a_grouped_case_is_checked_on_its_own_sizes():
    (case,) = read_problems(["--matmul --grouped=0:3:2+0+3:3 --attr-post-ops=mul:f32:0+mul:f16:3:grouped 5x4:3x4x6"])
    op, attr = case.problem()
    assert case.pinned == {"offsets": [2, 2, 5]} and op.dst.dims == (5, 6)
    assert [desc.dims for desc in attr.operands().values()] == [(3, 1, 1), (5, 6)]
    pd, seen = case.describe(prims.Engine("cpu")), []

    def execute(primitive, inputs):
        seen.append(inputs["offsets"].tolist())
        return prims.testing.run(pd, **inputs)

    assert prims.testing.Checker(pd, pinned=case.pinned).check(pd, execute=execute) and seen[0] == [2, 2, 5]
