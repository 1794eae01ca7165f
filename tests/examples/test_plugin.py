"""The example plugin, installed by pip and found through its entry point in a fresh process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"

SCRIPT = """
import json, sys, warnings
import prims

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    found = {}
    for dtype in ("f32", "f16"):
        pd = prims.PrimitiveDesc(prims.Eltwise(prims.MemoryDesc((3,), dtype), "relu"), sys.argv[1])
        following = pd.next_impl()
        found[dtype] = {
            "impl": pd.impl_name,
            "next": following and following.impl_name,
            "explain": pd.explain(),
            "dst": prims.testing.run(pd, src=[-1, 2, -3])["dst"].tolist(),
        }
print(json.dumps(found | {"warnings": [str(w.message) for w in caught if w.category is prims.PluginWarning]}))
"""


def python(*arguments, path, **environment):
    folders = os.pathsep.join([*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": folders, "PRIMS_PLUGINS": "1"} | environment
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dispatch(engine, *path, **environment):
    found = json.loads(python("-c", SCRIPT, engine, path=path, **environment))
    assert found["f32"]["dst"] == found["f16"]["dst"] == [0, 2, 0]
    return found


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")  # a build leaves files beside its source
    options = "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"
    python("-m", "pip", "install", *options, "--target", folder / "site", source, path=[])
    return folder / "site"


def test_it_is_chosen_declines_and_falls_through(site, kernel_engine):
    found = dispatch(kernel_engine, site)
    assert found["f32"]["impl"] == "acme:relu"
    assert found["f32"]["next"].startswith("generic:")
    assert found["f16"]["impl"].startswith("generic:")
    assert "src is f16, needs f32" in found["f16"]["explain"]
    assert found["warnings"] == []


@pytest.mark.zig
def test_it_passes_check_impl(site):
    assert "acme:relu is right on the" in python("-m", "acme_relu", path=[site])


def test_plugins_can_be_turned_off(site, kernel_engine):
    found = dispatch(kernel_engine, site, PRIMS_PLUGINS="0")
    assert found["f32"]["impl"].startswith("generic:")
    assert "acme" not in found["f32"]["explain"]


@pytest.mark.parametrize(
    "right, wrong, cause",
    [
        ("import numpy", "import a_missing_module", "a_missing_module"),
        ("prims.require(op.is_forward", "prims.require(1 / 0 and op.is_forward", "ZeroDivisionError"),
    ],
    ids=["on import", "in init"],
)
def test_a_broken_plugin_costs_one_warning(site, kernel_engine, tmp_path, right, wrong, cause):
    broken = shutil.copytree(site, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    module = broken / "acme_relu.py"
    module.write_text(module.read_text().replace(right, wrong))
    found = dispatch(kernel_engine, broken)
    assert found["f32"]["impl"].startswith("generic:")
    assert cause in found["f32"]["explain"]
    (warning,) = found["warnings"]
    assert "acme" in warning and cause in warning
