"""The functions on tokens and logits, against PyTorch's own, eager and compiled."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import prims
import prims.torch as ours

INDICES, LABELS = torch.tensor([[3, 0], [3, 1]]), torch.tensor([[1, 4, -100], [0, 2, 2]])
ANGLES = torch.arange(10.0).reshape(5, 2).double()


def rotated(x):
    pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(ANGLES**0, ANGLES)[[4, 0]][:, None].to(x.device)
    return torch.cat([pairs.real, pairs.imag], -1)


def written(x, write):
    out = x * 2
    return write(x[:2].sin(), torch.tensor([3, 1], device=x.device), out)


def losses(**options):
    def on(module):
        def loss(x):
            moved = {name: value.to(x.device) if name == "weight" else value for name, value in options.items()}
            return module.cross_entropy(x, LABELS.to(x.device), **moved)

        return loss

    return (2, 5, 3), on(ours), on(functional)


CASES = {
    "gather": ((2, 5), lambda x: ours.gather(x, INDICES.to(x.device), 1), lambda x: x[:, INDICES]),
    "scatter": (
        (4, 3),
        lambda x: written(x, lambda src, indices, out: ours.scatter(src, indices, out=out)),
        lambda x: written(x, lambda src, indices, out: out.index_copy_(0, indices, src)),
    ),
    "rope": (
        (2, 3, 4),
        lambda x: ours.rope(
            x, *[f(ANGLES.to(x.device)) for f in (torch.cos, torch.sin)], positions=x.new_tensor([4, 0]).long()
        ),
        rotated,
    ),
    "top_k": ((5, 3), lambda x: ours.top_k(x, 2, 0)[0], lambda x: x.topk(2, 0)[0]),
    "mean loss": losses(label_smoothing=0.1),
    "weighted loss": losses(weight=torch.arange(5.0).double()),
    "each loss": losses(reduction="none"),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_pytorchs(case, is_compiled, device):
    shape, function, peer = CASES[case]
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function
    for _ in range(2):  # the second call takes the shortcut
        x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        y, expected = function(x), peer(x)
        assert_close(y, expected)
        assert_close(*[torch.autograd.grad(each, x, expected.detach()) for each in (y, expected)])


def test_a_cache_is_written_in_place_also_when_compiled():
    for function in (ours.scatter, torch.compile(ours.scatter, backend="aot_eager", fullgraph=True)):
        function(torch.ones(2), torch.tensor([2, -1]), out=(cache := torch.zeros(3)))
        assert cache.tolist() == [0, 0, 1]


def test_sampling_follows_the_generator_or_its_seed():
    logits, draws = torch.zeros(8, 1000), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(ours.sample(logits).tolist())
    assert draws[0] == draws[1] != draws[2]
    compiled = torch.compile(ours.sample, backend="aot_eager", fullgraph=True)
    assert_close(*[function(logits.cumsum(1), top_p=0.5, seed=3) for function in (compiled, prims.ops.sample)])


def test_the_loss_has_the_type_of_the_logits_but_under_autocast():
    logits = torch.randn(2, 5, 3).bfloat16()
    assert ours.cross_entropy(logits, LABELS).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert_close(ours.cross_entropy(logits, LABELS), functional.cross_entropy(logits, LABELS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.cross_entropy(x, x), "use PyTorch's own"),
        (lambda x: ours.cross_entropy(x, LABELS[0]), "target has shape"),
        (lambda x: ours.cross_entropy(x, LABELS, reduction="max"), "reduction must be"),
        (lambda x: ours.top_k(x, 4), "k is 4"),
        (lambda x: ours.gather(x, INDICES, 3), "dim is 3"),
        (lambda x: ours.rope(x, x[0, 0, :1], x[0, 0, :1]), "no gradient for cos"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(prims.Error, match=message):
        call(torch.ones(2, 5, 3, requires_grad=True))
