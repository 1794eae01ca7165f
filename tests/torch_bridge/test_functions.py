"""Each function against PyTorch's, and under autograd, autocast and the compiler."""

import functools
import itertools
import subprocess
import sys
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import prims.torch  # noqa: E402
from prims.dispatch import registry  # noqa: E402
from prims.dispatch.execution.invocation import Invocation  # noqa: E402
from prims.torch._tensors import allows_tf32  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:`torch.jit.script` is deprecated")

SDPA = "scaled_dot_product_attention"

# A tuple among the positional arguments is the shape of a tensor.
CASES = {
    "conv1d": ("conv1d", [(2, 5), (3, 2, 2), (3,)], {"padding": "same"}),
    "conv2d": ("conv2d", [(2, 4, 4, 3), (2, 2, 3, 2), (2,)], {"stride": (2, 1), "padding": 1, "groups": 2}),
    "conv3d": ("conv3d", [(2, 1, 3, 2, 2), (2, 1, 2, 1, 2)], {"dilation": [2, 1, 1]}),
    "transpose1d": ("conv_transpose1d", [(2, 2, 3), (2, 3, 2), (3,)], {"dilation": 3, "output_padding": 2}),
    "transpose2d": (
        "conv_transpose2d",
        [(2, 4, 2, 2), (4, 3, 2, 1), (6,)],
        {"stride": 2, "padding": (1, 0), "output_padding": 1, "groups": 2},
    ),
    "transpose3d": ("conv_transpose3d", [(2, 2, 1, 2), (2, 1, 2, 2, 2)], {"stride": 2}),
    "linear": ("linear", [(2, 3, 4), (5, 4), (5,)], {}),
    "layer_norm": ("layer_norm", [(2, 3, 4), [3, 4], (3, 4), (3, 4)], {}),
    "bias_alone": ("layer_norm", [(3, 4), [4], None, (4,)], {"eps": 0.1}),
    "group_norm": ("group_norm", [(2, 4, 3, 2), 2, (4,), (4,)], {}),
    "no_parameters": ("group_norm", [(2, 4, 3), 4], {}),
    "causal": (SDPA, [(2, 4, 3, 2), (2, 2, 4, 2), (2, 2, 4, 3)], {"is_causal": True, "enable_gqa": True}),
    "learned_mask": (SDPA, [(2, 2, 3, 2), (2, 1, 4, 2), (2, 1, 4, 2), (2, 1, 4)], {"scale": 0.3}),
}
ODD_CASES = {
    "no_batch": ("conv2d", [(0, 2, 4, 4), (3, 2, 3, 3), (3,)], {}),
    "only_bias": ("conv_transpose1d", [(2, 2, 1), (2, 3, 1), (3,)], {"padding": 1, "output_padding": 2, "dilation": 3}),
    "no_rows": ("linear", [(0, 3, 4), (5, 4), (5,)], {}),
    "no_features": ("linear", [(3, 0), (5, 0), (5,)], {}),
    "vector_weight": ("linear", [(3, 4), (4,)], {}),
    "broadcast_bias": ("linear", [(3, 4), (5, 4), (1, 5)], {}),
    "one_row": ("layer_norm", [(4,), [4], (4,)], {}),
    "matrices": (SDPA, [(3, 2), (4, 2), (4, 5), (3, 4)], {}),
    "five_dims": (SDPA, [(2, 3, 2, 3, 2), (3, 2, 4, 2), (2, 1, 1, 4, 2), (3, 1, 3, 4)], {}),
    "one_query_head": (SDPA, [(1, 3, 2), (3, 4, 2), (3, 4, 2)], {}),
    "unequal_groups": (SDPA, [(1, 6, 3, 2), (1, 2, 4, 2), (1, 3, 4, 2)], {"enable_gqa": True}),
}
TYPICAL = ("transpose2d", "linear", "group_norm", "learned_mask")
ONE_OF_EACH = [pytest.param(case, marks=() if case in TYPICAL else pytest.mark.exhaustive) for case in CASES]


def build(case, device="cpu", dtype=torch.float64):
    """Our function and PyTorch's, as functions of the tensors alone, and the tensors."""
    name, arguments, keywords = (CASES | ODD_CASES)[case]

    def bound(function):
        def call(*tensors):
            given = list(tensors)
            return function(*[given.pop(0) if isinstance(x, tuple) else x for x in arguments], **keywords)

        return call

    tensors = [torch.randn(x, device=device, dtype=dtype, requires_grad=True) for x in arguments if type(x) is tuple]
    return bound(getattr(prims.torch, name)), bound(getattr(torch.nn.functional, name)), tensors


def with_gradients(function, tensors):
    result = function(*tensors)
    return result, *torch.autograd.grad(result.sin().sum(), [x for x in tensors if x.requires_grad])


@pytest.mark.parametrize("case", CASES | ODD_CASES)
def test_results_and_gradients_are_pytorchs(case, device):
    ours, theirs, tensors = build(case, device)
    torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(theirs, tensors))
    with torch.no_grad():
        torch.testing.assert_close(ours(*tensors), theirs(*tensors))
    assert ours(*[x.to("meta") for x in tensors]).shape == theirs(*tensors).shape


@pytest.mark.parametrize("case", ["conv2d", "transpose2d", "linear", "layer_norm", "group_norm", "learned_mask"])
def test_any_one_argument_may_be_the_only_one_to_train(case):
    ours, theirs, tensors = build(case)
    for trained in tensors:
        some = [x if x is trained else x.detach() for x in tensors]
        torch.testing.assert_close(with_gradients(ours, some), with_gradients(theirs, some))


@pytest.mark.parametrize("case", CASES)
def test_gradcheck(case, device, exhaustive):
    ours, _, tensors = build(case, device)
    assert torch.autograd.gradcheck(ours, tensors, fast_mode=not exhaustive)
    if "conv" in CASES[case][0] or case == "linear":
        assert torch.autograd.gradgradcheck(ours, tensors, fast_mode=not exhaustive)


@pytest.mark.parametrize("case", ["layer_norm", "causal"])
def test_a_missing_derivative_raises(case):
    ours, _, (first, *rest) = build(case)
    (gradient,) = torch.autograd.grad(ours(first, *rest).sum(), first, create_graph=True)
    with pytest.raises(prims.Unimplemented, match="second derivative"):
        gradient.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(prims.Unimplemented, match="forward-mode"):
        ours(torch.autograd.forward_ad.make_dual(first.detach(), first.detach()), *[x.detach() for x in rest])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "prims":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_opcheck_of_every_operator_that_a_step_calls(case, device):
    ours, _, tensors = build(case, device, torch.float32)
    with Recorder() as recorder:
        with_gradients(ours, tensors)
    assert len(recorder.calls) >= 2
    for index, (operator, args) in enumerate(recorder.calls):
        has_gradient = index == 0 or operator.name().startswith(("prims::convolution", "prims::linear"))
        args = [x.detach() if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(operator, [x.requires_grad_(has_gradient) if torch.is_tensor(x) else x for x in args])


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_one_graph_serves_every_batch_size(case, device):
    ours, theirs, tensors = build(case, device)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    batched = 3 if CASES[case][0] == SDPA else 1
    for copies in (4, 5):
        if case not in ("conv1d", "transpose3d"):  # which are unbatched
            tensors[:batched] = [torch.cat([x.detach()[:2]] * copies).requires_grad_() for x in tensors[:batched]]
        with torch.compiler.set_stance("fail_on_recompile" if copies == 5 else "default"):
            torch.testing.assert_close(with_gradients(compiled, tensors), with_gradients(theirs, tensors))


@pytest.mark.parametrize("case", ["conv2d", "transpose2d", "linear", "layer_norm", "group_norm", "learned_mask"])
@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16])
def test_autocast_gives_pytorchs_types(case, first, device):
    ours, theirs, tensors = build(case, device, torch.float32)
    tensors[0] = tensors[0].detach().to(first).requires_grad_()
    autocast = torch.autocast(device, torch.bfloat16)
    actual, expected = with_gradients(autocast(ours), tensors), with_gradients(autocast(theirs), tensors)
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2**-5 * b.abs().max().item())


@pytest.mark.parametrize("case", ["conv2d", "conv3d", "transpose2d", "group_norm"])
def test_channels_last_is_kept(case, device):
    ours, theirs, tensors = build(case, device)
    assert ours(*tensors).is_contiguous()
    layout = torch.channels_last if tensors[0].ndim == 4 else torch.channels_last_3d
    tensors = [x.to(memory_format=layout) if x.ndim > 1 else x for x in tensors]
    actual = with_gradients(ours, tensors)
    torch.testing.assert_close(actual, with_gradients(theirs, tensors))
    assert all(x.is_contiguous(memory_format=layout) for x in actual if x.ndim > 1)


def test_interleaved_heads_merge_without_a_copy():
    q, k, v = torch.randn(2, 5, 3, 4, 8).permute(2, 0, 3, 1, 4)
    dst = prims.torch.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(dst, torch.nn.functional.scaled_dot_product_attention(q, k, v))
    assert dst.transpose(1, 2).is_contiguous()


def test_dropout_follows_the_seed_in_both_passes(device):
    def attend(q, k, v, mask, seed=1):
        torch.manual_seed(seed)
        return prims.torch.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.25, is_causal=True)

    tensors = build("learned_mask", device)[2]
    assert torch.autograd.gradcheck(attend, tensors, fast_mode=True)
    assert not torch.equal(attend(*tensors), attend(*tensors, seed=2))
    zeros = torch.zeros(64, 64, device=device)
    probabilities = prims.torch.scaled_dot_product_attention(zeros, zeros, torch.eye(64).to(device), dropout_p=0.25)
    assert probabilities.unique().tolist() == pytest.approx([0, 1 / 48])
    assert (probabilities == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "setting",
    [{}, {"aggressive_recomputation": True}, *[{"activation_memory_budget": x} for x in (0.0, 0.1, 0.5)]],
    ids=str,
)
def test_recomputation_keeps_the_dropout_mask(setting, backend, device):
    """With the identity for values, the result is the probabilities that dropout kept."""

    def attend_twice(q, k, v):
        return [prims.torch.scaled_dot_product_attention(q.sin(), k.cos(), v, dropout_p=0.5) for _ in range(2)]

    q, k, gradient = (torch.randn(1, 1, 16, 16, device=device, requires_grad=True) for _ in range(3))
    v = torch.eye(16, device=device).reshape(q.shape).requires_grad_()
    torch.compiler.reset()
    with torch._functorch.config.patch(**setting):
        first, second = torch.compile(attend_twice, backend=backend, fullgraph=True)(q, k, v)
        (first + second).backward(gradient)
    assert not torch.equal(first, second)
    torch.testing.assert_close(v.grad, (first + second).mT @ gradient)


@pytest.mark.parametrize("strict", [False, True])
def test_dropout_can_be_exported(strict):
    class Attention(torch.nn.Module):
        def forward(self, q):
            return prims.torch.scaled_dot_product_attention(q, q, q, dropout_p=0.5)

    q = torch.randn(1, 1, 16, 16, requires_grad=True)
    exported = torch.export.export(Attention(), (q,), strict=strict).module()
    assert not torch.equal(exported(q), exported(q))


def test_a_learned_mask_of_the_lowest_float_has_pytorchs_gradient(device):
    ours, _, tensors = build("learned_mask", device)
    tensors[3].data[0] = torch.finfo(torch.float64).min

    def theirs(q, k, v, mask):
        return (0.3 * q @ k.mT + mask).softmax(-1) @ v

    torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(theirs, tensors))


def test_every_small_transposed_geometry():
    for size, taps, stride, padding, dilation in itertools.product((1, 2), (1, 2), (1, 2), range(4), (1, 3, 6)):
        tensors = [
            torch.randn(dims, dtype=torch.float64, requires_grad=True) for dims in ((1, 1, size), (1, 1, taps), 1)
        ]
        for extra in range(max(stride, dilation)):
            keywords = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation}
            ours, theirs = (
                functools.partial(x.conv_transpose1d, **keywords) for x in (prims.torch, torch.nn.functional)
            )
            if (size - 1) * stride + (taps - 1) * dilation + extra >= 2 * padding:
                torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(theirs, tensors))
            else:
                with pytest.raises(prims.InvalidArguments, match="no output"):
                    ours(*tensors)


def test_a_query_that_sees_nothing_gives_the_mask_no_gradient():
    ours, _, (q, k, v, mask) = build("learned_mask")
    mask.data[0] = -torch.inf
    dst, *gradients = with_gradients(ours, [q, k, v, mask])
    assert not dst[:, 0].any() and not gradients[3][0].any() and all(x.isfinite().all() for x in gradients)


def test_vmap():
    ours, theirs, (x, w, b) = build("conv1d")
    stack = torch.stack([x, -x]).detach()
    torch.testing.assert_close(torch.vmap(ours, (0, None, None))(stack, w, b), theirs(stack, w, b))


def test_plain_calls_skip_the_dispatcher():
    ours, _, tensors = build("conv2d")
    with torch.autograd.profiler.profile() as profile:
        with_gradients(ours, tensors)
    names = {event.name for event in profile.function_events}
    assert "PrimsConvolutionBackward" in names and not any(name.startswith("prims::") for name in names)


@pytest.mark.parametrize("case", CASES | ODD_CASES)
def test_a_known_signature_takes_the_shortcut(case, device, monkeypatch):
    ours, theirs, tensors = build(case, device)
    with_gradients(ours, tensors)
    if case in CASES and case != "learned_mask":  # the gradient of a mask takes several primitives
        monkeypatch.delattr(Invocation, "run")
    others = build(case, device)[2]
    torch.testing.assert_close(with_gradients(ours, others), with_gradients(theirs, others))
    references = [weakref.ref(x) for x in (*tensors, *others)]
    del tensors, others
    assert not any(reference() is not None for reference in references)


def test_a_shortcut_serves_only_its_own_signature(device):
    x, w = torch.randn(2, 4, 4, device=device, dtype=torch.float64)
    image, eps = x.view(1, 2, 2, 4), torch.tensor(0.0)
    trained = x.clone().requires_grad_()
    calls = [
        lambda f: f.linear(x, x),
        lambda f: f.linear(x, w),
        lambda f: f.linear(x, w.T),
        lambda f: f.linear(x.float(), w.float()),
        lambda f: f.linear(x, w, w[0]),
        lambda f: torch.autograd.grad(f.linear(trained, w), trained, w[0].expand(4, 4)),  # which is copied first
        *[lambda f, n=n: f.conv2d(image, w.view(2, 2, 2, 2), padding=n) for n in (0, 1, (0, 1))],
        *[lambda f, n=n: f.group_norm(image, n) for n in (1, 2)],
        *[lambda f, n=n: f.layer_norm(x, [4], eps=n) for n in (0.1, 0.2)],
        *[lambda f, n=n: f.layer_norm(x, [4], eps=eps.fill_(n)) for n in (0.1, 0.2)],
    ]
    for call in calls * 2:
        torch.testing.assert_close(call(prims.torch), call(torch.nn.functional))


def test_a_shortcut_yields_to_a_plugin_and_to_the_switch_for_determinism(request):
    def fill(args, stream):
        args["scratchpad"].to_numpy().fill(7)
        args["dst"].to_numpy().fill(args["scratchpad"].to_numpy()[-1])

    class Sevens(prims.Impl):
        name, kind, engines = "test:sevens", "inner_product", ("cpu",)

        def init(self, op, attr, target):
            return prims.Plan([prims.Call(fill)], scratchpad_bytes=100)

    def twice():
        return [prims.torch.linear(torch.ones(1, 2), torch.ones(1, 2)).item() for _ in range(2)]

    request.addfinalizer(lambda: torch._C._set_deterministic_algorithms(False))
    assert twice() == [2, 2]
    with registry.registered(Sevens):
        assert twice() == [7, 7]
        torch._C._set_deterministic_algorithms(True)  # the public function would import the compiler
        assert twice() == [2, 2]


def test_tf32_follows_pytorchs_switches(request):
    assert allows_tf32(is_convolution=True) and not allows_tf32(is_convolution=False)
    for switches, value in ((torch.backends.cudnn, False), (torch.backends.cuda.matmul, True)):
        request.addfinalizer(functools.partial(setattr, switches, "allow_tf32", not value))
        switches.allow_tf32 = value
    assert not allows_tf32(is_convolution=True) and allows_tf32(is_convolution=False)


X, W = torch.ones(1, 2, 4), torch.ones(2, 2, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("conv1d", (X.numpy(), W), "input must be a torch.Tensor, not a ndarray"),
        ("conv1d", (X, W.half()), "weight is torch.float16 on cpu, but input is torch.float32"),
        ("conv1d", (X.long(), W.long()), "input is torch.int64"),
        ("conv1d", (X, W, None, 1.5), "stride must hold integers"),
        ("conv1d", (X, W, None, 1, 0, 2), "spatial axis 0 has no output"),
        ("conv_transpose1d", (X, W, None, 2, 0, 2), "output_padding .* must be less"),
        ("conv_transpose1d", (X[:, :1], W), "has 1 channels, but weight .* takes 2"),
        ("conv_transpose1d", (X, W, torch.ones(1), 1, 0, 2, 1, 3), "there are 2 output channels"),
        ("linear", (X, None), "weight must be a torch.Tensor"),
        ("linear", (X, W[0]), "in_features"),
        ("linear", (X, X[0].to_sparse()), "weight is torch.sparse_coo"),
        ("linear", (X, X[0], torch.ones(3)), "does not broadcast"),
        ("layer_norm", (X, [2]), "must be the last dims"),
        ("layer_norm", (X, [4], torch.ones(3)), r"weight has shape \(3,\)"),
        ("group_norm", (X, 1, torch.ones(2).double()), "weight is torch.float64"),
        (SDPA, (X, W, W), r"must be \[..., L, E\]"),
        (SDPA, (X.expand(4, 2, 4), X.expand(2, 2, 4), X), "enable_gqa"),
        (SDPA, (X, X, X, W), "attn_mask has shape"),
        (SDPA, (X, X, X, torch.ones(2, 2).int()), "attn_mask is torch.int32"),
        (SDPA, (X, X, X, None, 2), "dropout_p"),
    ],
)
def test_bad_input_is_named(name, arguments, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        getattr(prims.torch, name)(*arguments)


def test_pytorch_is_optional():
    script = "import sys, prims; assert 'torch' not in sys.modules; sys.modules['torch'] = None; prims.torch"
    assert (
        "prims.torch needs PyTorch"
        in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.decode()
    )


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_repeated_call_skips_its_checks_and_still_follows_the_modes(device, monkeypatch, requires_grad):
    x, w = torch.randn(2, 3, 8, device=device), torch.randn(8, 8, device=device, requires_grad=requires_grad)
    calls = [lambda f: f.linear(x[0], w), lambda f: f.layer_norm(x, [8], w[0].detach().requires_grad_(requires_grad))]
    calls += [lambda f: f.linear(x, w)] * (not requires_grad)
    for mode in (torch.no_grad(), torch.enable_grad(), torch.autocast(torch.device(device).type)):
        with mode:
            for call in calls * 2:
                ours, theirs = call(prims.torch), call(torch.nn.functional)
                assert ours.requires_grad == theirs.requires_grad and ours.stride() == theirs.stride()
                torch.testing.assert_close(ours, theirs)
    for module in (prims.torch.inner_product, prims.torch.normalizations):
        monkeypatch.delattr(module, "check_floats")
    for call in calls:
        torch.testing.assert_close(call(prims.torch), call(torch.nn.functional))


def test_true_is_no_stride_after_a_call_with_one(device):
    x, w = torch.ones(1, 1, 4, device=device), torch.ones(1, 1, 1, device=device)
    prims.torch.conv1d(x, w, stride=1)
    with pytest.raises(prims.InvalidArguments, match="stride"):
        prims.torch.conv1d(x, w, stride=True)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_layer_in_training_is_one_autograd_node_from_its_first_call(device, dtype):
    leaves = [torch.randn(dims, device=device, requires_grad=True) for dims in ((2, 3, 8), (4, 8), (4,))]
    found = []
    for function in (prims.torch.linear, prims.torch.linear, torch.nn.functional.linear):
        with torch.autocast(device, dtype, enabled=bool(dtype)):
            y = function(*leaves)
        assert (type(y.grad_fn).__name__ == "PrimsLayerBackward") == (function is prims.torch.linear)
        first = torch.autograd.grad(y.mul_(2).square().sum(), leaves, create_graph=True)
        found.append((y, first, torch.autograd.grad(sum(each.sum() for each in first), leaves)))
    torch.testing.assert_close(found[0], found[1], atol=0, rtol=0)
    torch.testing.assert_close(
        found[0], found[2], **{"atol": 2, "rtol": 0.03} if dtype else {"atol": 1e-4, "rtol": 1e-4}
    )


@pytest.mark.gpu
def test_autocast_sees_each_change_of_a_weight():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    x, w = torch.ones(4, 8, device="cuda").half(), torch.nn.Parameter(torch.ones(8, 8, device="cuda"))
    with torch.autocast("cuda"):
        results = [prims.torch.linear(x, w) for _ in range(3)]
        assert torch.autograd.grad(sum(results).sum(), w)[0].unique().tolist() == [12]
        with torch.no_grad():
            w.mul_(2)
            assert prims.torch.linear(x, w).unique().tolist() == [16]
            prims.torch.linear(x, w)
        assert prims.torch.linear(x, w).requires_grad
    w.data.mul_(2)
    with torch.autocast("cuda"):
        assert prims.torch.linear(x, w).unique().tolist() == [32]
