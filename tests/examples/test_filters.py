"""examples/sigpy_convolution.py against SigPy's CPU results, and examples/filter_time.py."""

import itertools
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import prims

EXAMPLES = Path(__file__).parents[2] / "examples"
ours = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "sigpy_convolution.py")))

# The shapes of the data and the filter, the strides, and whether they have channels.
SHAPES = [
    ((30,), (5,), None, False),
    ((2, 3, 9, 12), (4, 3), (2, 1), False),
    ((2, 3, 9, 12), (4, 3, 3, 2), None, True),
    ((2, 5, 6, 7), (3, 2, 2, 3, 3), (1, 2, 3), True),
]


def test_the_convolution_and_its_adjoints_are_sigpys(engine, sample):
    sigpy, rng = pytest.importorskip("sigpy"), np.random.default_rng(0)
    cases = list(itertools.product(SHAPES, ("full", "valid"), ("f4", "f8", "c8", "c16")))
    cases = cases if engine.kind == "cpu" else sample([case for case in cases if case[2][0] == "c"], 2)
    for (data_shape, filt_shape, strides, has_channels), mode, dtype in cases:

        def draw(shape, dtype=dtype):
            return (rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if "c" in dtype else 0)).astype(dtype)

        data, filt, window = draw(data_shape), draw(filt_shape), (mode, strides, has_channels)
        output = draw(sigpy.convolve(data, filt, *window).shape)
        for name, arguments in (
            ("convolve", (data, filt)),
            ("convolve_data_adjoint", (output, filt, data_shape)),
            ("convolve_filter_adjoint", (output, data, filt_shape)),
        ):
            expected = getattr(sigpy, name)(*arguments, *window)
            got = getattr(ours, name)(*arguments, *window, engine=engine)
            np.testing.assert_allclose(got, expected, atol=16 * np.finfo(dtype).eps * abs(expected).max(), strict=True)


def test_the_script_recovers_the_image_and_the_filters(capsys):
    ours.main([])
    errors = [float(error) for error in re.findall(r"relative error (\S+)", capsys.readouterr().out)]
    assert len(errors) == 2 and max(errors) < 1e-3


def test_filter_time_compares_both_modules_or_asks_for_a_gpu(capsys):
    main = runpy.run_path(str(EXAMPLES / "filter_time.py"))["main"]
    arguments = ["--dtype", "f4", "--rank", "2", "--size", "64", "--taps", "3"]
    if prims.Engine.why_no_gpu():
        with pytest.raises(SystemExit, match="needs a GPU"):
            main(arguments)
    else:
        main(arguments)
        assert re.fullmatch(r"signal .*\nndimage .*\npeer time over ours.*\n", capsys.readouterr().out)
