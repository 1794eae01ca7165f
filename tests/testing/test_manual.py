"""The manual's samples run as they are written, its command lines parse, and its links resolve.

A page's samples share one namespace, and assert for themselves. One that imports CuPy needs a GPU.
"""

import re
import runpy
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

import prims
from prims.cli.arguments import parse
from prims.dispatch import tuning_table
from prims.harness import read_problems
from prims.kinds.catalog import BUILT_IN
from prims.testing import generators

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
}
HOOKS = SimpleNamespace(**runpy.run_path(str(DOCS / "build.py")))


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def run(samples):
    namespace = {"__name__": __name__}
    for sample in samples:
        exec(sample, namespace)
    return namespace


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """Takes the files, the tuning table and the generators that a sample leaves behind."""
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("PRIMS_TUNING_TABLE", str(tmp_path / "tuning.yaml"))
        patch.setattr(generators, "_generators", generators._generators.copy())
        yield
    tuning_table.reload()


@pytest.mark.parametrize("page", [page for page in PAGES if page != "README.md" and blocks(page, "python")])
def test_samples_run(page, sandbox):
    run(sample for sample in blocks(page, "python") if not re.search(r"(?m)^import cupy", sample))


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page in PAGES if any("import cupy" in x for x in blocks(page, "python"))])
def test_samples_run_on_cupy(page, sandbox):
    run(sample.replace("import numpy as xp", "import cupy as xp") for sample in blocks(page, "python"))


def test_no_sample_escapes_under_another_name():
    languages = {language for text in PAGES.values() for language in re.findall(r"(?m)^ *```(\S+)", text)}
    assert languages <= {"python", "sh", "text", "json", "yaml", "toml", "cuda"}


def test_the_new_kind_passes_its_check(sandbox, monkeypatch):
    found = run(sample for sample in blocks("docs/plugins.md", "python") if "class Cube" in sample)
    monkeypatch.setattr("prims.kinds.catalog._plugin_kinds", lambda: {"cube": found["Cube"]})
    prims.register(found["CubeReference"])
    try:
        (problem,) = prims.testing.problems("cube", 1, dtypes=["f32"], plain=True, attributes=False)
        assert (prims.testing.run(prims.PrimitiveDesc(problem.op, "cpu"), src=2)["dst"] == 8).all()
        assert prims.testing.assert_correct(problem.op, "cpu") == ["reference:cube"]
    finally:
        prims.unregister(found["CubeReference"])


def test_command_lines_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    commands = [command for line in lines for command in re.findall(r"(?:^|&& |^\w+=\S+ )prims (.*)", line)]
    assert len(commands) > 30
    for command in commands:
        problems = getattr(parse(shlex.split(command, comments=True)), "problems", [])
        if not any(re.search(r"--batch|\$|\.(log|yaml)$", word) for word in problems):  # the reader's own files
            assert all(case.problem() for case in read_problems(problems)), command


def anchors(path):
    text = re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


def test_links_resolve():
    """As Markdown in the repository. docs/build.py checks the built pages."""
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([^)#:\s]*)(?:#([^)]*))?\)", text):
            target = (ROOT / page).parent / file if file else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {file}#{anchor}")
    assert not broken


built = HOOKS.render


@pytest.mark.parametrize("kind", BUILT_IN)
def test_each_kind_has_a_page_with_a_sample_and_tables(kind):
    assert f"(kinds/{kind}.md)" in PAGES["docs/kinds.md"]
    assert f"prims.ops.{kind}(" in "".join(blocks(f"docs/kinds/{kind}.md", "python"))
    assert "### Implementations" in built(f"kinds/{kind}.md")


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("softmax", "- `prims.ops.softmax_backward(diff_dst, dst, axis=-1, *, log=False)`"),
        ("softmax", "| `axis` | `int` | `-1` |"),
        ("softmax", "| `backward_data` | `diff_dst`, `dst` | `diff_src` | `diff_dst` as `diff_src` |"),
        ("softmax", "| `forward_inference`, `forward_training` | yes | yes | `src`, `dst` |"),
        ("softmax", "| `backward_data` | yes | no | `diff_dst`, `dst`, `diff_src` |"),
        ("softmax", "| `hopper:softmax` | gpu, emulator | `wgmma` |"),
        ("pooling", "| `alg` | `max`, `avg_include_padding`, `avg_exclude_padding` |"),
        ("pooling", "| `forward_training` | `src` | `dst`, \\[`workspace`\\] |  |"),
        ("zero_pad", "| `forward_inference`, `forward_training` | no | no | no |"),
    ],
)
def test_generated_tables(kind, line):
    assert line in HOOKS.tables(kind).splitlines()


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"(\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE)
    assert {f"docs/{page}" for page in listed} == PAGES.keys() - {"README.md"}


def test_only_links_that_leave_the_manual_are_removed():
    assert "\nexamples/plugin does" in built("plugins.md")
    assert "](../internals/reduce.md)" in built("kinds/softmax.md")
