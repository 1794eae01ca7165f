"""`prims.torch.grouped_mm` and `moe`, against loops over the groups and against finite differences."""

import pytest
import torch

import prims.torch

ENDS = torch.tensor([2, 2, 7], dtype=torch.int32)
GROUPS = [slice(0, 2), slice(2, 2), slice(2, 7)]
FORMS = {
    "rows": ([(7, 3), (3, 3, 4)], lambda a, b: torch.cat([a[rows] @ b[g] for g, rows in enumerate(GROUPS)])),
    "K": ([(3, 7), (7, 4)], lambda a, b: torch.stack([a[:, k] @ b[k] for k in GROUPS])),
    "columns": ([(3, 4, 2), (2, 7)], lambda a, b: torch.cat([a[g] @ b[:, n] for g, n in enumerate(GROUPS)], 1)),
}


def leaves(*shapes, **options):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(**options).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("form", FORMS)
def test_grouped_mm_has_first_and_second_derivatives(form):
    shapes, loop = FORMS[form]
    inputs = leaves(*shapes, *[(3, 4)] * (form != "columns"), dtype=torch.float64)

    def product(a, b, bias=None):
        return prims.torch.grouped_mm(a, b, offs=ENDS, bias=bias)

    torch.testing.assert_close(product(*inputs[:2]), loop(*inputs[:2]))
    assert torch.autograd.gradcheck(product, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


def test_a_gradient_has_the_order_of_its_weights():
    x, stored = leaves((7, 3), (3, 4, 3), dtype=torch.float32)
    (gradient,) = torch.autograd.grad(prims.torch.grouped_mm(x, stored.mT, offs=ENDS).sum(), stored)
    assert gradient.is_contiguous() and not gradient[1].any()


def experts(x, gate_up, down, shares, ids, activation="swish"):
    gate, up = gate_up.mT.chunk(2, -1)
    return prims.torch.moe(x, gate, up, down.mT, ids, shares, activation=activation)


@pytest.mark.parametrize("activation", ["swish", "gelu_erf", "gelu_tanh"])
def test_moe_has_gradients(activation):
    inputs = leaves((2, 3, 4), (5, 6, 4), (5, 4, 3), (2, 3, 2), dtype=torch.float64)
    ids = torch.randint(4, (2, 3, 2), generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(lambda *tensors: experts(*tensors, ids, activation), inputs, fast_mode=True)


def test_both_compile_with_their_gradients():
    inputs = leaves((7, 4), (5, 6, 4), (5, 4, 3), (7, 2), dtype=torch.float32)
    ids = torch.arange(14).view(7, 2) % 5

    def loss(*tensors):
        return prims.torch.grouped_mm(experts(*tensors, ids), tensors[2][:3], offs=ENDS).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*[torch.autograd.grad(function(*inputs), inputs) for function in (compiled, loss)])


@pytest.mark.gpu
def test_bf16_gradients_on_the_gpu_are_near_those_in_f64():
    shapes, ids = [(300, 136), (5, 400, 136), (5, 136, 200), (300, 2)], torch.arange(600).view(300, 2) ** 2 % 5
    found = []
    for device, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float64)):
        inputs = [(x / 4).bfloat16().to(device, dtype) for x in leaves(*shapes, dtype=torch.float32)]
        gradients = torch.autograd.grad(experts(*inputs, ids.to(device)).square().sum(), inputs)
        found.append([each.cpu().double() for each in gradients])
    for ours, exact in zip(*found, strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


def test_bad_input_is_named():
    a, b = leaves((7, 3), (3, 3, 4), dtype=torch.float32)
    with pytest.raises(prims.InvalidArguments, match="int32 or int64"):
        prims.torch.grouped_mm(a, b, offs=ENDS.float())
    with pytest.raises(prims.InvalidArguments, match="mat_a has shape"):
        prims.torch.grouped_mm(a.mT, b, offs=ENDS)
    with pytest.raises(prims.InvalidArguments, match=r"offsets\[2\] is 8"):
        prims.torch.grouped_mm(a, b, offs=ENDS + 1)
