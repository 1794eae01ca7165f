"""`padding_mode` in every pass: the reference against PyTorch, and each kernel against the reference."""

import itertools

import numpy as np
import pytest
import torch

import prims
from prims import Attr, Convolution, PrimitiveDesc, Target, ops, post_ops
from prims.testing import assert_correct

T = prims.MemoryDesc.parse
MODES = ("reflect", "replicate", "circular", "symmetric")
FPROP, DGRAD, WGRAD = PASSES = ("forward_inference", "backward_data", "backward_weights")


def conv(src, weights, mode, prop=FPROP, padding=1, **keywords):
    return Convolution(T(src), T(weights), padding=padding, padding_mode=mode, prop=prop, **keywords)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("mode", MODES)
def test_the_reference_is_pytorchs(mode, dtype):
    x, w = (torch.randn(dims, dtype=dtype, requires_grad=True) for dims in ((2, 4, 5, 7), (6, 2, 3, 4)))
    if mode == "symmetric":
        padded = x[:, :, np.pad(range(5), (2, 4), mode)][..., np.pad(range(7), (3, 0), mode)]
    else:
        padded = torch.nn.functional.pad(x, (3, 0, 2, 4), mode)
    y = torch.nn.functional.conv2d(padded, w, stride=(2, 1), dilation=(1, 2), groups=2)
    y.backward(dy := torch.randn_like(y))
    window = {"stride": (2, 1), "dilation": (1, 2), "groups": 2, "padding": ((2, 4), (3, 0)), "padding_mode": mode}
    torch.testing.assert_close(ops.convolution(x.detach(), w.detach(), **window), y)
    torch.testing.assert_close(ops.convolution_backward_data(dy, w.detach(), x.shape, **window), x.grad)
    torch.testing.assert_close(ops.convolution_backward_weights(x.detach(), dy, w.shape, **window), w.grad)


def test_full_padding_gives_every_window():
    x, w = np.arange(5.0), np.array([1.0, -2, 4])
    got = ops.convolution(x[None, None], w[None, None], padding="full", flip=True)
    assert got[0, 0].tolist() == np.convolve(x, w).tolist()


KERNELS = [
    ("mma:conv", conv("2x16x7x9:f16:nhwc", "24x16x3x3:f16:any", "reflect")),
    ("mma:conv", conv("2x16x7x9:bf16", "8x16x3x5:bf16", "circular", WGRAD, (1, (3, 2)), stride=(2, 1), flip=True)),
    ("generic:conv_tiled", conv("1x8x4x5x6:f32:ndhwc", "8x8x3x3x3:f32", "symmetric", padding=(2, 0, 1), stride=2)),
    ("generic:conv_tiled", conv("2x6x7x9:c64:nhwc", "10x6x3x3:c64", "replicate", WGRAD, bias=T("10:c64"))),
    ("generic:conv_tiled", conv("2x6x7x9:c128", "10x6x3x3:c128", "zeros", DGRAD, stride=2)),
    ("generic:conv_tiled", conv("1x6x5x4:c128", "7x6x3x1:c128", "zeros", WGRAD, bias=T("7:c128"))),
    ("generic:depthwise", conv("2x16x16x16:f16:nhwc", "16x1x3x3:f16", "reflect", groups=16)),
    ("generic:depthwise", conv("2x4x9x11:c64", "4x1x3x5:c64", "circular", WGRAD, 2, groups=4, stride=2)),
    ("generic:conv_direct", conv("1x3x14x20:u16", "4x3x7x7:s16", "symmetric", padding=3, dilation=(2, 1))),
    ("generic:conv_direct", conv("2x1x90:c128", "1x1x40:c128", "replicate", WGRAD, "full")),
    ("nested:conv_border/edges", conv("1x8x12x14:f16:nhwc", "8x8x3x3:f16", "reflect", DGRAD)),
    ("nested:conv_border/edges", conv("2x2x21:c64", "3x2x4:c64", "circular", DGRAD, ((3, -1),), stride=2, alpha=2)),
    ("nested:conv_border/whole", conv("1x4x3x4:f32", "4x4x3x3:f32", "symmetric", DGRAD, 3, beta=0.5)),
    *[("generic:conv", conv("1x2x2x3:f32", "2x2x3x3:f32", "circular", prop, 4, stride=2)) for prop in PASSES],
]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("impl", "op"), KERNELS, ids=[f"{impl}-{op.prop}-{op.padding_mode}" for impl, op in KERNELS])
def test_kernels(kernel_engine, exhaustive, impl, op):
    assert_correct(op, kernel_engine, impl=impl, every_instance=exhaustive)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mode", "prop", "stride"), list(itertools.product(MODES, PASSES, (1, 2, 3))))
def test_every_implementation(kernel_engine, mode, prop, stride):
    op = conv("2x8x19x17:f16:nhwc", "8x8x3x4:f16", mode, prop, ((2, 1), (3, 1 - stride)), stride=stride)
    assert_correct(op, kernel_engine, every_instance=False)


def test_the_border_has_the_zero_point_of_the_pixels_that_it_repeats(kernel_engine):
    op = conv("1x32x5x6:u8:nhwc", "16x32x3x3:s8:any", "reflect", dst_dtype="f32")
    attr = Attr([post_ops.Eltwise("relu")], zero_points={"src": prims.ZeroPoint(), "weights": prims.ZeroPoint()})
    assert_correct(op, kernel_engine, attr, impl="mma:conv", every_instance=False)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("dtype", ["f16", "f32", "c64"])
def test_a_networks_layers_stay_off_the_catch_all_and_make_no_padded_copy(arch, dtype):
    layers = [("64x56x56", "64x64x3x3", 1, 1), ("3x256x256", "64x3x7x7", 1, 3), ("96x56x56", "96x1x3x3", 96, 1)]
    for (image, weights, groups, padding), prop in itertools.product(layers, PASSES):
        op = conv(f"16x{image}:{dtype}:nhwc", f"{weights}:{dtype}:any", "reflect", prop, padding, groups=groups)
        pd = PrimitiveDesc(op, Target.named(arch))
        assert "generic:conv" not in [each.impl_name for each in (pd, *pd.plan.nested())]
        assert prop != DGRAD or pd.plan.name == "edges"


@pytest.mark.parametrize(("mode", "stride"), [("reflect", 1), ("circular", (2, 1))])
def test_large_fprop_on_hopper_takes_tma_and_rewrites_the_edges(sm90_engine, monkeypatch, mode, stride):
    large = conv("64x256x56x56:f16:nhwc", "256x256x3x3:f16:any", mode, stride=stride)
    nested = [pd.impl_name for pd in PrimitiveDesc(large, sm90_engine).plan.nested()]
    assert nested == ["hopper:conv", "mma:conv", "mma:conv"]
    monkeypatch.setattr("prims.impls.conv.border_nested._MIN_OPERATIONS", 0)
    monkeypatch.setattr("prims.impls.conv.border_nested._MIN_OUTPUTS", 4)
    op = conv("1x64x9x7:f16:nhwc", "64x64x3x3:f16:any", mode, stride=stride, bias=T("64:f16"))
    assert_correct(op, sm90_engine, Attr([post_ops.Eltwise("relu")]), impl="nested:conv_border", every_instance=False)


def test_siblings_with_other_borders_are_not_joined():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 8, 5, 5), "f4"), prims.constant(rng.standard_normal((16, 8, 3, 3), "f4"))

    def difference(x):
        first, second = (ops.convolution(x, w, padding=1, padding_mode=mode) for mode in ("zeros", "reflect"))
        return first - second

    np.testing.assert_allclose(prims.jit(difference, engine="emulator")(x), difference(x), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: conv("1x1x9x3:f32", "1x1x3x3:f32", "reflect", padding=3),
            r"padding \(3, 3\) on spatial axis 1.*most 2",
        ),
        (lambda: conv("1x1x3:f32", "1x1x3:f32", "symmetric", padding=((0, 4),)), "too wide for padding_mode"),
        (lambda: conv("1x1x0:f32", "1x1x1:f32", "circular"), "padding_mode"),
        (lambda: conv("1x1x3:f32", "1x1x3:f32", "mirror"), "padding_mode"),
        (lambda: prims.Deconvolution(T("1x1x3:f32"), T("1x1x3:f32"), padding_mode="reflect"), "padding_mode"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        make()
