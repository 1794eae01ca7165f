"""Each limit of docs/tools/input_limits.md: an input at it works, and one past it is refused with the reason."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import yaml

import prims
from prims import files, plain_yaml
from prims.cli import main
from prims.dispatch import tuning_table
from prims.harness import host_memory, read_problems
from prims.harness.readers import suites
from prims.harness.readers.benchdnn import interpreter
from prims.kinds.attr import MAX_POST_OPS
from prims.kinds.elementwise.variadic import MAX_SOURCES
from prims.memory.tags import MAX_RANK

RELU = "kind: eltwise, alg: relu, src: '3:f32'"
X, H100 = prims.MemoryDesc((2, 2), "f32"), prims.Target.named("sm_90a")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")


def suite(*entries):
    return "version: 1\ncases:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries)


def doubling(first, later):
    return f"a0: &a0 {first}\n" + "".join(f"a{i + 1}: &a{i + 1} {later.replace('@', f'*a{i}')}\n" for i in range(30))


def test_the_page_states_the_limits_in_force():
    page = (Path(__file__).parents[2] / "docs" / "tools" / "input_limits.md").read_text(encoding="utf-8")
    limits = [MAX_RANK, MAX_POST_OPS, MAX_SOURCES, files.MAX_LINE, files.MAX_TEXT, plain_yaml.MAX_VALUES]
    limits += [plain_yaml.MAX_DEPTH, suites.MAX_CASES, suites.MAX_EXPANDED]
    limits += [interpreter.MAX_NESTING, interpreter.MAX_IDLE_BATCHES]
    stated = [line.split("|")[2].strip() for line in page.splitlines() if line.startswith("| ")]
    assert sorted(int(n.replace(",", "")) for n in stated if n.replace(",", "").isdecimal()) == sorted(limits)


@pytest.mark.parametrize(
    ("make", "most", "message"),
    [
        (lambda n: prims.MemoryDesc((1,) * n, "f32"), MAX_RANK, "13 axes"),
        (lambda n: prims.Attr([prims.post_ops.Eltwise("relu")] * n), MAX_POST_OPS, "33 entries"),
        (lambda n: prims.Concat([X] * n), MAX_SOURCES, "16,385 entries"),
        (lambda n: prims.Eltwise(prims.MemoryDesc((n,), "u8"), "relu"), 2**63 - 1, "src is too large"),
        (lambda n: prims.Eltwise(prims.MemoryDesc((2,), "u8", offset=n), "relu"), 2**63 - 3, "src is too large"),
        (lambda n: plain_yaml.load_yaml("[" * n + "]" * n), plain_yaml.MAX_DEPTH, "nested too deeply"),
    ],
)
def test_at_a_limit_and_past_it(make, most, message):
    make(most)
    with pytest.raises(prims.InvalidArguments, match=message):
        make(most + 1)


def test_thousands_of_sources_in_mixed_layouts_find_an_implementation():
    assert prims.PrimitiveDesc(prims.Concat([X, X.permute()] * 1000), H100).impl_name == "generic:concat"


def test_aliases_count_as_what_they_stand_for(monkeypatch):
    monkeypatch.setattr(plain_yaml, "MAX_VALUES", 10)
    assert plain_yaml.load_yaml("[&a [1, 2], *a, *a]") == [[1, 2]] * 3
    with pytest.raises(prims.InvalidArguments, match="more than 10 values"):
        plain_yaml.load_yaml("[&a [1, 2], *a, *a, 3]")


def test_the_longest_line_is_read_with_any_end(tmp_path):
    (path := tmp_path / "batch").write_bytes(b"3".rjust(files.MAX_LINE) + b"\r\n4")
    assert [case.name for case in read_problems(["--eltwise", f"--batch={path}"])] == ["3", "4"]


ROWS = f"vary: {{a: {[*range(250)]}, b: {[*range(250)]}}}"
REFUSED = {
    "aliases.yaml": (doubling("[1]", "[@, @]"), "more than 1,000,000 values"),
    "merges.yaml": (doubling("{k: 1}", "{<<: [@, @]}"), "more than 1,000,000 values"),
    "strings.yaml": (doubling("x" * 10_000, "[@, @]"), "more than 32,000,000 characters"),
    "deep.yaml": ("[" * 100_000, "nest"),
    "deep_aliases.yaml": ("a: &a " + "[" * 20 + "]" * 20 + "\nb: " + "[" * 20 + "*a" + "]" * 20, "nested too deeply"),
    "entries.yaml": (suite(*[f"{RELU}, {ROWS}"] * 2), "125,000 cases, but the most is 100,000"),
    "names.yaml": (suite(f"name: '{'{a}' * 20_000}', vary: {{a: [{'x' * 20_000}]}}"), "once 'vary' is filled in"),
    "integer.yaml": ("version: 0x" + "f" * 5000, "an integer of 20,000 bits"),
    "tag.yaml": ("version: !!bool maybe", "not of the type that its !!tag says"),
    "code.yaml": ("version: !!python/object/apply:os.getcwd []", "not valid YAML"),
    "tabs.yaml": ("a:\n    b:\n\tc: 1", "Write spaces in place of tabs"),
    "keys.yaml": (suite(RELU) + "cases: []", "line 4 repeats the key 'cases'"),
    "fields.yaml": (suite(f"{RELU}, alg: abs"), "line 3 repeats the key 'alg'"),
    "varied.yaml": (suite(f"{RELU}, vary: {{m: [1], 'k, m': [[2, 3]]}}"), "has the name 'm' twice"),
    "line.log": ("\n" + "x" * (files.MAX_LINE + 1), "line 2 has more than 1,000,000 characters"),
    "continued.log": (("x" * 999 + " \\\n") * 1001, "line 1 and those that continue it"),
    "glued.batch": (("x" * 1000 + "\\\n") * 1001, "the token from line 1 on"),
    "itself.batch": ("--batch=itself.batch", "itself.batch:1: --batch=itself.batch: it includes itself"),
    "cycle.batch": ("3\n--batch=back", "cycle.batch:2: back:1: --batch=./cycle.batch: it includes itself"),
    "idle.batch": ("--batch=options " * 1000, "1,000 batch files in a row have held no problem"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_one_short_line_that_names_the_file(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    text, message = REFUSED[name]
    for file, content in {name: text, "back": "--batch=./cycle.batch", "options": "--dt=f16"}.items():
        Path(file).write_text(content)
    problem = ["--eltwise", f"--batch={name}"] if name.endswith("batch") else [name]
    assert main(["explain", "--engine", "cpu", *problem]) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith(f"prims: error: {name}") and message in err and len(err) < 300


def test_a_tuning_table_past_a_limit_is_ignored(tmp_path, monkeypatch, request):
    (path := tmp_path / "table.yaml").write_text(REFUSED["merges.yaml"][0])
    monkeypatch.setenv("PRIMS_TUNING_TABLE", str(path))
    tuning_table.reload()  # a process reads its table once
    request.addfinalizer(tuning_table.reload)
    with pytest.warns(prims.TuningWarning, match="more than 1,000,000 values"):
        assert tuning_table.entries("any device") == {}


def test_a_safetensors_header_past_the_limit_is_neither_written_nor_read(tmp_path, monkeypatch):
    prims.save(path := tmp_path / "x.safetensors", tensors := {"x" * 100: numpy.ones(3)})
    monkeypatch.setattr(files, "MAX_TEXT", 100)
    for call in (lambda: prims.save(path, tensors), lambda: prims.load(path)):
        with pytest.raises(prims.InvalidArguments, match=r"header .* but the most is 100"):
            call()


@on_linux
def test_under_a_cap_of_2_gb(tmp_path):
    script = """
import resource, numpy
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
from prims.cli import main
numpy.save("x.npy", numpy.ones(3))
for name in ("big.yaml", "big.log", "big.json", "x.npy.json"):
    with open(name, "wb") as file:
        file.truncate(3 * 2**30)
for line in ("big.yaml", "big.log", "--eltwise --batch=big.log", "--eltwise 3 --json big.json --resume"):
    assert main(["check", "--engine", "cpu", *line.split()]) == 2
assert main(["convert", "x.npy", "y.npy", "--dtype", "f16"]) == 2
assert main(["check", "--engine", "cpu", "--eltwise", "25000x25000", "3"]) == 1
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(" has more than ") == 4 and "it is not a result file" in done.stderr
    assert host_memory.TOO_LARGE in done.stdout and done.stdout.endswith("1 passed, 1 failed\n")


@on_linux
def test_a_reference_cannot_take_more_than_the_free_memory(monkeypatch, capsys):
    import resource

    monkeypatch.setattr(host_memory, "free_bytes", lambda: 2**28)
    before = resource.getrlimit(resource.RLIMIT_AS)
    broadcast = "{kind: reduction, alg: max, src: '100000000:f32:strides=0', axis: 0}"  # 4 bytes, but not once widened
    assert main(["check", "--engine", "cpu", broadcast, f"{{{RELU}}}"]) == 1
    out = capsys.readouterr().out
    assert "Unable to allocate" in out and out.endswith("1 passed, 1 failed\n")
    assert resource.getrlimit(resource.RLIMIT_AS) == before


def test_a_gpu_check_needs_the_host_for_padded_tensors_only(monkeypatch):
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 2**32)
    dense, padded = (prims.MemoryDesc((2**14, 15, 2**12), "f32", tag) for tag in ("abc", "aBc16b"))
    host_memory.prepared_checker(prims.PrimitiveDesc(prims.Eltwise(dense, "relu"), H100))
    with pytest.raises(prims.EngineError, match=r"too large for this machine: a check needs 48\.0 GiB"):
        host_memory.prepared_checker(prims.PrimitiveDesc(prims.Eltwise(padded, "relu"), H100))


@pytest.fixture
def resume(tmp_path, capsys):
    """Runs two cases, edits their file, and resumes. Gives the exit status and all the output."""

    def run(edit, encoding="utf-8"):
        line = ["explain", "--engine", "cpu", "--eltwise", "3", "4", "--json", str(path := tmp_path / "out.json")]
        assert main(line) == 0
        capsys.readouterr()
        path.write_text(edit(path.read_text().replace("chosen", "chosen earlier")), encoding)
        return main([*line, "--resume"]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", [{}, {"indent": 8, "sort_keys": True}], ids=["one line", "sorted"])
def test_a_result_file_may_be_laid_out_anew_and_have_any_length(resume, monkeypatch, layout, encoding):
    monkeypatch.setattr(files, "MAX_TEXT", 100)
    status, output = resume(lambda text: json.dumps(json.loads(text), **layout), encoding)
    assert status == 0 and output.count("chosen earlier") == 2


def test_resuming_keeps_every_value_of_a_result(resume, tmp_path):
    values = [2**70, 1e-5, 0.1, 3.0, "gr\xf6\xdfe \U0001f600", "\udcff"]
    assert resume(lambda text: text.replace('"explanation"', f'"x": {json.dumps(values)}, "explanation"'))[0] == 0
    assert repr(json.loads((tmp_path / "out.json").read_text())["cases"][0]["details"]["x"]) == repr(values)


@pytest.mark.parametrize(
    "damage", ['"explanation": 1, "x"', '"kernels": [{}], "explanation"', f'"x": {"[" * 100_000}'], ids=range(3)
)
def test_a_damaged_result_file_is_refused(resume, damage):
    status, output = resume(lambda text: text.replace('"explanation"', damage))
    assert status == 2 and "it is not a result file of prims" in output


def test_yaml_loads_without_libyaml(monkeypatch):
    monkeypatch.setattr(plain_yaml, "_LOADER", yaml.SafeLoader)
    assert plain_yaml.load_yaml("a: &a {k: 1}\nb: {<<: *a, k: 2}") == {"a": {"k": 1}, "b": {"k": 2}}
