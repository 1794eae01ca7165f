import codecs
import csv
from collections import Counter
from pathlib import Path

import pytest

import prims
from prims import InvalidArguments
from prims.harness import read_problems
from prims.harness.readers import suites
from prims.harness.roofline import KNOWN_GPUS, copy_us, floor_us
from prims.harness.selection import filtered, sample
from prims.kinds.catalog import kind_names

FLOORS = Path(__file__).with_name("benchmark_floors.csv")  # the 155 cases of the benchmark, on an H100
H100 = KNOWN_GPUS["NVIDIA H100 80GB HBM3"]
CASES = read_problems(suites.BUILT_IN)
RUNNABLE = [case for case in CASES if case.fields["kind"] in kind_names()]
SUITE = """version: 1
cases:
  - name: "größe {m} {dtype}"
    kind: reduction
    src: "{m}x{n}:{dtype}"
    alg: sum
    axis: ["{axis}"]
    vary:
      dtype: [f16, f32]
      m, n, axis: [[1, 2, 0], [3, 4, 1]]
"""


def test_cases_and_floors_are_those_of_the_reference_table():
    rows = {(row["suite"], row["case"]): row for row in csv.DictReader(FLOORS.read_text().splitlines())}
    listed = {suite for suite, _ in rows}
    assert [(case.suite, case.name) for case in CASES if case.suite in listed] == list(rows)
    for case in [case for case in RUNNABLE if case.suite in listed]:
        expected = float(rows[case.suite, case.name]["floor_us"])
        if variance := case.problem()[0].tensors().get("variance"):  # the table leaves out the two statistics
            expected += 2 * variance.nbytes / H100.copied_bytes
        assert floor_us(*case.problem(), H100) == pytest.approx(expected, abs=0.1), case.name


def test_the_manual_counts_each_suites_cases():
    manual = (Path(__file__).parents[3] / "docs" / "tools" / "command.md").read_text()
    for suite, count in Counter(case.suite for case in CASES).items():
        assert f"| `{suite}` | {count} |" in manual


def test_floors():
    floors = {case.name: round(floor_us(*case.problem(), H100), 1) for case in RUNNABLE}
    assert floors["fwd f16 nhwc n64 c512 k256 28x28 f1 s2 p0 g1"] == 7.7  # it reads a quarter of src
    assert (floors["f32 rr 3840x4096x4096"], floors["f8_e4m3 rc 4096x7168x8192"]) == (2479.1, 311.5)


def test_only_a_memory_bound_case_has_a_share_of_copy_bandwidth():
    cases = {case.name: case for case in CASES}
    assert copy_us(*cases["gelu bf16 16384x8192"].problem(), H100) == pytest.approx(4 * 16384 * 8192 / 3e6)
    assert copy_us(*cases["f32 rr 3840x4096x4096"].problem(), H100) is None


def test_each_name_states_its_problem():
    passes = {"forward_inference": "fwd", "backward_data": "bwd_data", "backward_weights": "bwd_weights"}
    for case in RUNNABLE:
        op, words = case.problem()[0], case.name.split()
        if case.suite.startswith("conv"):
            (n, c, *size), k = op.src.dims, op.dst.dims[1]
            window = f"f{op.filter[0]} s{op.stride[0]} p{op.padding[0][0]} g{op.groups}"
            assert (
                case.name
                == f"{passes[op.prop]} {op.dst.dtype} {words[2]} n{n} c{c} k{k} {'x'.join(map(str, size))} {window}"
            )
            assert op.src.matches(words[2]) and op.dst.matches(words[2]) and op.weights.is_any == op.is_forward
        elif case.suite in ("gemm_batched", "gemm_quantized"):
            assert [words[0], words[-1]] == [op.src.dtype.name, "x".join(map(str, (*op.dst.dims[:-2], *op.mnk)))]
        elif case.suite.startswith("gemm"):
            assert [words[0], words[2]] == [op.src.dtype.name, "x".join(map(str, op.mnk))]
            assert op.dst.matches("ab") and op.weights.is_any == case.suite.endswith("scaled")
            for letter, factor in zip(words[1], (op.src, op.weights), strict=True):
                assert factor.is_any or factor.matches({"r": "ab", "c": "ba"}[letter])


def test_an_unknown_kind_is_invalid():
    with pytest.raises(prims.InvalidArguments, match="Did you mean 'matmul'"):
        read_problems(["{kind: matmull}"])[0].problem()


@pytest.mark.parametrize("kind", [prims.Matmul, prims.InnerProduct])
def test_a_descriptors_name_spells_its_kind(kind):
    (case,) = read_problems([f"{{kind: {kind.__name__}, src: '2x2:f32', weights: '2x2:f32'}}"])
    assert type(case.problem()[0]) is kind


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
    ],
)
def test_a_suite_expands_in_any_encoding(tmp_path, encode):
    (path := tmp_path / "my suite.yaml").write_bytes(encode(SUITE))
    cases = read_problems([str(path)])
    assert [case.name for case in cases] == ["größe 1 f16", "größe 3 f16", "größe 1 f32", "größe 3 f32"]
    assert cases[3][:3:2] == ("my suite", {"kind": "reduction", "src": "3x4:f32", "alg": "sum", "axis": [1]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a mapping with 'version: 1'"),
        ("\x00\x01\x02\xff", "not valid YAML"),
        ("version: 1\ncases: [\n", "not valid YAML at line 3"),
        ("version: 2\ncases: []", "version 2, but this prims reads version 1"),
        ("version: 1\ncase: []", "Did you mean 'cases'"),
        ("version: 1\ncases: []", "one or more"),
        ("version: 1\ncases: [{}, gemm]", "entry 2 of 'cases': a case is a mapping"),
        ("version: 1\ncases: [!!python/name:len ]", "not valid YAML"),
        ("version: 1\ncases: [{name: 2024-01-01}]", "put it in quotes"),
        ("version: 1\ncases: &again [*again]", "nested too deeply"),
        (SUITE.replace("{n}", "{k}"), r"\{k\} is not among the names"),
        (SUITE.replace("[3, 4, 1]", "[3, 4]"), "needs 3 values"),
        (SUITE.replace("[f16, f32]", "f16"), "a list of one or more values"),
        (SUITE + "".join(f"      x{i}: [1, 2]\n" for i in range(20)), "the most is 100,000"),
    ],
    ids=range(14),
)
def test_bad_suite_names_the_file_and_its_fault(tmp_path, text, message):
    (path := tmp_path / "bad.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InvalidArguments, match=f"bad.yaml: .*{message}"):
        read_problems([str(path)])


def test_a_log_gives_each_problem_once_and_distinct_names(tmp_path):
    x = prims.MemoryDesc((2, 2), "f32")
    lines = [f"prims.exec cpu x case: {prims.PrimitiveDesc(prims.Softmax(x, a), 'cpu').case_line()}" for a in (0, 1, 0)]
    (path := tmp_path / "log").write_text("\n".join(["epoch 1", *lines, lines[0] + " loss 0.3", lines[0][:-9]]))
    *cases, cut = read_problems([str(path)])
    assert [case.problem()[0].axis for case in cases] == [0, 1] and "line 6 is cut short" in str(cut.refusal)
    assert cases[1].name == cases[0].name + " #2"
    assert read_problems([lines[1]])[0].fields == cases[1].fields


def test_filters_then_a_seeded_sample_in_order():
    assert len(list(filtered(CASES, ["f16 nhwc n64 c2048", "f32 c? 1000x"]))) == 3
    drawn = sample(filtered(CASES, ["rr"]), 4)
    assert len(drawn) == 4 and drawn == [case for case in sample(filtered(CASES, ["rr"]), 6) if case in drawn]
    assert drawn == [case for case in CASES if case in drawn]
    assert sample(CASES, 1000) == CASES
