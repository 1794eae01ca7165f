"""The manual's table of Composable Kernel's names: each is chosen for some problem, and gives right results."""

import itertools
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import prims
from prims import MemoryDesc
from prims.impls.gemm.mma.preshuffle_layouts import packed_tag
from prims.kinds.post_ops import Binary
from prims.testing import check


def expand(name):
    parts = [part.split(",") for part in re.split("[{}]", name)]
    return ["".join(choice) for choice in itertools.product(*parts)]


MANUAL = (Path(__file__).parents[4] / "docs" / "from" / "composable_kernel.md").read_text()
ROWS = {
    name: (targets.split(), pattern)
    for names, targets, pattern in re.findall(r"^\| `((?:conv3d|gemm)_\S+)` \| (gfx.*) \| `(\S+)` \|$", MANUAL, re.M)
    for name in expand(names)
}
TYPES = {"i8": "s8", "f8": "f8_e4m3"}


def backward_data(name, images, inputs, outputs, sizes, groups=2):
    """`inputs` and `outputs` count the channels of one group."""
    x_layout, w_layout, dtype = re.search(r"(?:xdl|wmma)_([a-z]+)_([a-z]+)_[a-z]+_(\w+?)(?:_|$)", name).groups()
    dtype, is_plain = TYPES.get(dtype, dtype), "1x1s1p0" in name
    tag = {"gndhwc": f"Bacde{inputs}b", "ndhwgc": "ndhwc", "ngcdhw": "ncdhw"}[x_layout]
    taps, weights_tag = (1, 1, 1) if is_plain else (3, 1, 3), "abdefc" if w_layout == "gkzyxc" else "abcdef"
    return prims.Convolution(
        MemoryDesc((images, groups * inputs, *sizes), dtype, tag),
        MemoryDesc((groups, outputs, inputs, *taps), dtype, weights_tag),
        prop="backward_data",
        **({} if is_plain else {"stride": (1, 2, 2), "padding": ((1, 1), (0, 0), (2, 1)), "dilation": (1, 1, 3)}),
    ), prims.Attr()


def gemm(name, m, n, k):
    dtype, a, b = name.split("_")[2:5]
    src, weights = MemoryDesc((m, k), dtype, {"mk": "ab", "km": "ba"}[a]), {"kn": "ab", "nk": "ba"}[b]
    return prims.Matmul(src, MemoryDesc((k, n), dtype, weights), dst=MemoryDesc((m, n), dtype)), prims.Attr()


def multiply_multiply(name, m, n, k):
    """The f16 results take full D0 and D1 tensors, and the bf16 ones a scale for each row and column."""
    dtype, _, result = name.split("_")[4:7]
    src = MemoryDesc((m, k), TYPES.get(dtype, dtype))
    weights = MemoryDesc((k, n), src.dtype, packed_tag(src.dtype, 32) if "mfma_mn_compute" in name else "any")
    if result == "f16":
        attr = prims.Attr([Binary("mul", MemoryDesc((m, n), "f32", order)) for order in ("ab", "ba")])
    else:
        attr = prims.Attr(scales={"src": prims.Scale(axes=(0,)), "weights": prims.Scale(axes=(1,))})
    return prims.Matmul(src, weights, dst_dtype=result), attr


def small_problem(name):
    """Ragged wherever the row allows it, and small enough for the emulator."""
    if name.startswith("conv3d"):
        if "ngcdhw" not in name:
            return backward_data(name, 2, 24, 40, (3, 5, 11))
        return (
            backward_data(name, 2, 20, 12, (4, 4, 10)) if "vec" in name else backward_data(name, 2, 19, 11, (3, 5, 9))
        )
    if "_wp_" not in name:
        return gemm(name, 72, 40, 88)
    return multiply_multiply(name, 67 if "compute" in name else 19, *((72, 304) if "padding" in name else (128, 512)))


def workloads(name):
    """Problems of the sizes that the variants are meant for."""
    if name.startswith("conv3d"):
        shapes = [(8, 128, 128, (15, 29, 27)), (8, 127, 129, (15, 29, 29)), (8, 32, 96, (16, 28, 28))]
        return [backward_data(name, *shape) for shape in (*shapes, (1, 8, 8, (3, 5, 9)), (1, 64, 64, (1, 3, 7)))]
    if "_wp_" not in name:
        return [gemm(name, 3840, 4096, 4096)]
    layers = [(7168, 8192), (28672, 8192), (32768, 512), (1032, 2064), (4112, 2064), (28680, 4112), (32776, 272)]
    return [multiply_multiply(name, m, n, k) for m, (n, k) in itertools.product([1, 32, 4096], layers)]


def test_the_table_has_every_name():
    families = [name.split("_")[:4] for name in ROWS]
    counts = [sum(word in family for family in families) for word in ("xdl", "wmma", "wp")]
    assert counts == [42 + 8, 8 + 4, 32]


@pytest.mark.sampled(24)
@pytest.mark.parametrize("name", ROWS)
def test_dispatch_chooses_the_row_for_some_problem(name):
    archs, pattern = ROWS[name]
    for arch in archs:
        pds = (prims.PrimitiveDesc(op, prims.Target.named(arch), attr) for op, attr in workloads(name))
        pd = next((pd for pd in pds if fnmatchcase(pd.instance_name, pattern)), None)
        assert pd is not None, f"no workload gets {pattern} on {arch}"
        assert re.search(rf"{pd.impl_name} +chosen +{pd.plan.name}\n", pd.explain())


@pytest.mark.sampled(24)
@pytest.mark.parametrize("name", ROWS)
def test_the_row_is_right_in_the_emulator(name, sample):
    (archs, pattern), (op, attr) = ROWS[name], small_problem(name)
    for arch in sample(archs, 1):
        pd = prims.PrimitiveDesc(op, f"emulator:{arch}", attr, impl=pattern)
        report = check(pd)
        assert report, f"{pd.instance_name} on {arch}: {report.message}"
