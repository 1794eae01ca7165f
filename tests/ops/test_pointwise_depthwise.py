import numpy
import pytest

import prims
from prims import ops, post_ops

torch = pytest.importorskip("torch")

RNG = numpy.random.default_rng(0)
DIMS = (2, 5, 9, 8), (6, 5, 1, 1), (6, 1, 3, 3), (6,), (6,), (6, 1, 1)
X, W, TAPS, BIAS, LATER_BIAS, GAIN = (RNG.standard_normal(dims).astype("f4") for dims in DIMS)


@pytest.mark.parametrize("wrap", [lambda function: function, prims.jit], ids=["eager", "jit"])
def test_against_pytorch(wrap):
    between = [post_ops.Binary("mul", prims.MemoryDesc(GAIN.shape, "f32")), post_ops.Eltwise("relu")]
    settings = {"stride": 2, "padding": 1, "between": between, "attr": prims.Attr([post_ops.Eltwise("tanh")])}
    got = wrap(lambda x: ops.pointwise_depthwise(x, W, TAPS, BIAS, LATER_BIAS, between0=GAIN, **settings))(X)
    x, w, taps, bias, later_bias, gain = map(torch.from_numpy, (X, W, TAPS, BIAS, LATER_BIAS, GAIN))
    wanted = torch.conv2d((torch.conv2d(x, w, bias) * gain).relu(), taps, later_bias, 2, 1, 1, 6).tanh()
    numpy.testing.assert_allclose(got, wanted, atol=1e-5)


def test_the_middle_is_rounded_in_steps_of_its_scale():
    x, one = numpy.array([0.7, -1, 200], "f4").reshape(1, 1, 1, 3), numpy.ones((1, 1, 1, 1), "f4")
    got = ops.pointwise_depthwise(x, one, one, middle_dtype="u8", middle_scale=numpy.array([0.5], "f4"))
    assert got.ravel().tolist() == [0.5, 0, 127.5]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((X, W.repeat(2, 2), TAPS), {}, r"\[C, IC, 1, 1\]"),
        ((X, W, TAPS[:5]), {}, r"needs \(6, 1, KH, KW\)"),
        ((X, W, TAPS), {"between": [post_ops.Sum()]}, "no old value"),
        ((X, W, TAPS), {"between": [post_ops.Prelu(prims.MemoryDesc((1,), "f32"))]}, "between0 must be an array"),
        ((X, W, TAPS), {"middle_scale": BIAS}, "a single f32"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        ops.pointwise_depthwise(*arguments, **keywords)
