"""c64 and c128: the references against PyTorch, the kernels against the references, and who refuses them."""

import itertools

import numpy as np
import pytest
import torch

import prims
from prims import Attr, PrimitiveDesc, Target, cli, ops, post_ops
from prims.kinds.algorithms import BINARY, ELTWISE, ON_COMPLEX
from prims.memory import as_dtype, dtypes
from prims.testing import assert_correct, check

T = prims.MemoryDesc.parse
UNARY = [alg for alg in ON_COMPLEX if alg not in BINARY]
IN_TORCH = {"logistic": torch.sigmoid, "linear": lambda z: 0.5 * z + 1.5, "pow": lambda z: 0.5 * z**1.5}
IN_TORCH |= {"conj": torch.conj_physical}
# Both sides of the branch cut, and sizes whose squares leave f32.
HARD = np.array([complex(-4, 0.0), complex(-4, -0.0), 3e-30 + 4e-30j, 60 - 1j, -60 + 2j, 1j, -1e-3j, 2], "c8")


def draw(*shape, dtype=torch.complex128):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def test_types_and_promotion():
    for ours, name in ((dtypes.c64, "complex64"), (dtypes.c128, "complex128")):
        assert {as_dtype(each) for each in (name, np.dtype(name), getattr(torch, name), ours.name)} == {ours}
        for other in (dtypes.boolean, dtypes.s64, dtypes.f16, dtypes.f32, dtypes.f64, *dtypes.COMPLEX):
            expected = torch.promote_types(getattr(torch, name), getattr(torch, other.long_name))
            assert dtypes.promote(other, ours) == as_dtype(expected)
    x = draw(3, dtype=torch.float32)
    assert ops.binary(x, draw(), "mul").dtype == (x * draw()).dtype


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_dlpack_and_files(tmp_path, dtype):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = draw(3, 4).numpy().astype(dtype)
    np.testing.assert_array_equal(np.from_dlpack(prims.Memory.of(Foreign(x))), x)
    np.save(tmp_path / "x.npy", x)
    assert cli.main(["convert", str(tmp_path / "x.npy"), str(tmp_path / "y.npy"), "--format", "ba"]) == 0
    np.testing.assert_array_equal(prims.load(tmp_path / "y.npy").popitem()[1].to_numpy(), x)
    assert cli.main(["convert", str(tmp_path / "x.npy"), str(tmp_path / "z.npy"), "--dtype", "f32"]) != 0
    assert not (tmp_path / "z.npy").exists()
    if dtype == "c8":  # the format has no other
        prims.save(tmp_path / "x.safetensors", {"x": x})
        np.testing.assert_array_equal(prims.load(tmp_path / "x.safetensors")["x"].to_numpy(), x)


@pytest.mark.parametrize("alg", UNARY)
def test_eltwise_is_pytorchs(alg):
    z = torch.cat([draw(50), torch.from_numpy(HARD).to(torch.complex128)])
    torch.testing.assert_close(ops.eltwise(z, alg, 0.5, 1.5), (IN_TORCH.get(alg) or getattr(torch, alg))(z))


def test_the_other_kinds_are_pytorchs():
    a, b, x = draw(4, 5), draw(5), draw(4, 5, dtype=torch.float64)
    for alg in ("add", "sub", "mul", "div"):
        torch.testing.assert_close(ops.binary(a, b, alg), getattr(torch, alg)(a, b))
        torch.testing.assert_close(ops.binary(x, 2 - 1j, alg), getattr(torch, alg)(x, 2 - 1j))
        torch.testing.assert_close(ops.binary(0.1, a, alg), getattr(torch, alg)(0.1, a), rtol=1e-14, atol=0)
    assert torch.equal(ops.binary(a, a[0], "eq", dtype="bool"), a == a[0])
    assert torch.equal(ops.where(x > 0, a, b), torch.where(x > 0, a, b))
    torch.testing.assert_close(ops.sum([a, x], [2, -0.5]), 2 * a - 0.5 * x)
    torch.testing.assert_close(ops.matmul(x.T, a, b), x.T.to(a.dtype) @ a + b)
    assert torch.equal(ops.concat([a, x], 1), torch.cat([a, x], 1))
    assert torch.equal(ops.reorder(a, dtype="c64"), a.to(torch.complex64))
    assert torch.equal(ops.pad(b, 2, value=3), torch.nn.functional.pad(b, (2, 2), value=3))


@pytest.mark.parametrize("dtype", ["c64", "c128"])
def test_eltwise_kernels(kernel_engine, sample, dtype):
    for alg in sample(UNARY, 3):
        pd = PrimitiveDesc(prims.Eltwise(T(f"8x33:{dtype}"), alg, 0.5, 1.5), kernel_engine)
        assert pd.impl_name == "generic:eltwise_streamed"
        for inputs in (None, {"src": HARD[:, None]}):
            assert (report := check(pd, inputs=inputs)), f"{alg}: {report.message}"


MAGNITUDE = Attr([post_ops.Binary("mul", T("40:c64")), post_ops.Eltwise("abs")])
KERNELS = {
    "div": (prims.Binary(T("9x40:c64"), T("40:c64"), "div"), None),
    "real times complex": (prims.Binary(T("9x40:f16"), T("9x40:c128:ba"), "mul"), None),
    "sum": (prims.Sum([T("70:c64"), T("70:f32"), T("70:c64")], [1, 0.3, -2]), None),
    "transpose": (prims.Reorder(T("40x50:c128"), "ba", dst_dtype="c64"), None),
    "concat": (prims.Concat([T("4x6:c64"), T("4x3:s8")], 1), None),
    "pad": (prims.Pad(T("4x6:c128"), (1, 2), value=0.5), None),
    "matmul": (prims.Matmul(T("33x70:c64"), T("70x40:c64"), T("40:f32"), dst_dtype="f32"), MAGNITUDE),
    "matmul with split-K": (prims.Matmul(T("9x3000:c128"), T("3000x10:f64:ba")), Attr([post_ops.Sum(0.5)])),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("op", "attr"), KERNELS.values(), ids=KERNELS)
def test_tuned_kernels(kernel_engine, exhaustive, op, attr):
    catch_all = f"generic:{op.kind}"
    checked = assert_correct(op, kernel_engine, attr, skip=None if exhaustive else catch_all, every_instance=exhaustive)
    assert checked[0] != catch_all


def test_the_check_sees_a_wrong_imaginary_part():
    pd = PrimitiveDesc(prims.Matmul(T("5x6:c64"), T("6x7:c64")), "cpu")

    def skewed(primitive, inputs):
        result = np.asarray(inputs["src"]) @ np.asarray(inputs["weights"])
        return {"dst": result + 1e-4j}

    assert "dst.imag" in prims.testing.Checker(pd).check(pd, execute=skewed).message


@pytest.mark.parametrize(("arch", "dtype"), list(itertools.product(("sm_90a", "gfx942"), ("c64", "c128"))))
def test_large_products_take_the_simt_kernels(arch, dtype):
    matrix, image = T(f"1024x1024:{dtype}"), T(f"8x64x56x56:{dtype}")
    assert PrimitiveDesc(prims.Matmul(matrix, matrix), Target.named(arch)).impl_name == "generic:matmul_tiled"
    op = prims.Convolution(image, T(f"64x64x3x3:{dtype}"))
    assert PrimitiveDesc(op, Target.named(arch)).impl_name == "generic:conv_tiled"


def test_graphs(kernel_engine):
    def function(a, b):
        product = ops.matmul(ops.eltwise(a, "conj") * (1 + 2j), b) + b[0]
        return (
            product * ops.eltwise(-product, "logistic"),
            abs(a * a),
            ops.eltwise(ops.eltwise(product, "abs") - 2, "relu"),
        )

    a, b = draw(6, 8).numpy(), draw(8, 8).numpy()
    for got, expected in zip(prims.jit(function, engine=kernel_engine)(a, b), function(a, b), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-12)


Z = np.ones((2, 4), "c8")


def test_algorithms_without_a_meaning_are_refused():
    for alg in set(ELTWISE) - set(ON_COMPLEX):
        with pytest.raises(prims.InvalidArguments, match=f"alg is '{alg}'.* src is c64"):
            ops.eltwise(Z, alg)
    for alg in set(BINARY) - set(ON_COMPLEX):
        with pytest.raises(prims.InvalidArguments, match=f"alg is '{alg}'.* src1 is c64"):
            ops.binary(Z.real, Z, alg)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.softmax(Z), "src is c64, but softmax takes no complex"),
        (lambda: ops.reduction(Z, "max"), "src is c64"),
        (lambda: ops.layer_normalization(Z), "src is c64"),
        (lambda: ops.gemm(Z.real, Z, transb="c"), "b is c64"),
        (lambda: ops.deconvolution(Z[None], Z[None]), "src is c64"),
        (lambda: ops.eltwise_backward(Z, Z, "exp"), "diff_dst is c64"),
        (lambda: ops.matmul(Z, Z.T, attr=Attr([post_ops.Eltwise("relu")])), r"post_ops\[0\] is 'relu'"),
        (lambda: ops.matmul(Z, Z.T, attr=Attr(scales={"src": prims.Scale()}), src_scale=2), "attr has scales"),
        (lambda: ops.matmul(Z.real, Z.real.T, Z[:, 0]), "bias is c64, but dst is f32"),
        (lambda: ops.reorder(Z, dtype="f32"), "would drop the imaginary part"),
        (lambda: ops.eltwise(Z.real, "conj"), "alg is 'conj'"),
        (lambda: ops.eltwise(torch.from_numpy(Z).conj(), "exp"), "resolve_conj"),
        (lambda: ops.reorder(Z, dtype="c8"), "write 'c64'"),
    ],
)
def test_bad_input_names_the_argument(call, message):
    ops.eltwise(torch.from_numpy(Z), "exp")  # so that a cached call could hide a lazy conjugate
    with pytest.raises(prims.InvalidArguments, match=message):
        call()
