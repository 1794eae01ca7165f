"""PyTorch's own samples for every operator that is lowered, in both passes."""

import collections

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # which PyTorch's test data imports

from functorch.compile import aot_function  # noqa: E402
from torch._dispatch.python import enable_python_dispatcher  # noqa: E402
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten  # noqa: E402

from prims.torch.backend.compiler import Compiler  # noqa: E402
from prims.torch.backend.lowering import LOWERINGS  # noqa: E402

FLOATS = """
topk
abs add addmm alias_copy all amax amin any argmax as_strided as_strided_scatter baddbmm bmm cat ceil clamp clone cos div
double eq erf exp expand flip floor ge gt index_add index_copy index_put index_select isnan le linalg.vector_norm log
log_softmax logical_and logical_not logical_or logical_xor lt max maximum mean min minimum mm mul native_batch_norm
native_dropout_backward native_layer_norm ne neg permute pow prod reciprocal repeat roll round rsqrt select
select_scatter sigmoid sin slice slice_scatter softmax split split_with_sizes sqrt squeeze sub sum t tanh transpose
unbind unsqueeze var var_mean view where __getitem__ _native_batch_norm_legit _unsafe_masked_index
torch.ops.aten._safe_softmax.default unsafe_split constant_pad_nd
"""
FUNCTIONAL = """
adaptive_avg_pool2d adaptive_avg_pool3d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose1d
conv_transpose2d conv_transpose3d cross_entropy elu embedding gelu group_norm hardsigmoid hardswish hardtanh
instance_norm interpolate layer_norm leaky_relu linear max_pool2d max_pool3d mish pad relu rms_norm
scaled_dot_product_attention silu softplus threshold
"""
INTEGERS = """
add amax any bitwise_and bitwise_not bitwise_or bitwise_xor bool cat clamp constant_pad_nd div eq index_put lt maximum
mul neg sum where
"""
CASES = [(name, "float64") for name in FLOATS.split() + [f"nn.functional.{name}" for name in FUNCTIONAL.split()]]
CASES += [(name, dtype) for name in INTEGERS.split() for dtype in ("int64", "int8", "bool")]


@pytest.fixture(scope="module")
def infos():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)  # or the import would freeze them for good
        from torch.testing._internal.common_methods_invocations import op_db
    found = collections.defaultdict(list)
    for info in op_db:
        found[info.name].append(info)
    return found


def results(function, tensors):
    """The results, the inputs afterwards, and the gradients of a fixed weighting."""
    tensors = [x if x.requires_grad else x.clone() for x in tensors]
    found = [x for x in tree_leaves(function(*tensors)) if isinstance(x, torch.Tensor)]
    leaves, roots = ([x for x in each if x.requires_grad] for each in (tensors, found))
    weights = [torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x.dtype) for x in roots]
    return found, tensors, torch.autograd.grad(roots, leaves, weights, materialize_grads=True) if roots else ()


def compare(info, sample):
    keywords = sample.kwargs | ({"dropout_p": 0.0} if "dropout_p" in sample.kwargs else {})  # the masks would differ
    leaves, structure = tree_flatten(((sample.input, *sample.args), keywords))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def function(*given):
        remaining = iter(given)
        args, kwargs = tree_unflatten(
            [next(remaining) if isinstance(x, torch.Tensor) else x for x in leaves], structure
        )
        return info.op(*args, **kwargs)

    def run(**stages):
        compiled = aot_function(function, **stages)
        with enable_python_dispatcher():  # as under Dynamo
            return results(compiled, tensors)

    try:
        expected = results(function, tensors)
        actual = run(**Compiler({}).stages())
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{text}\n{sample.summary()}")
    except Exception:
        try:  # a sample counts only if AOTAutograd can trace it, and gets it right with PyTorch's own operators
            torch.testing.assert_close(run(fw_compiler=lambda module, _: module), expected, equal_nan=True)
        except Exception:
            return False
        raise
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_samples_give_pytorchs_results_and_gradients(infos, name, dtype, device, sample):
    dtype, compared = getattr(torch, dtype), []
    for info in [each for each in infos[name] if each.supports_dtype(dtype, device)]:
        requires_grad = dtype.is_floating_point and info.supports_autograd
        samples = sample(list(info.sample_inputs(device, dtype, requires_grad=requires_grad))[:400], 2)
        compared += [compare(info, each.noncontiguous() if i % 2 else each) for i, each in enumerate(samples)]
    assert infos[name] and (any(compared) or not compared)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_the_samples_reach_every_lowering(infos, monkeypatch):
    reached = set()

    def counted(lowering):
        def lower(*args, **kwargs):
            reached.add(lowering)
            return lowering(*args, **kwargs)

        return lower

    lowerings = dict(LOWERINGS)
    for target, lowering in lowerings.items():
        monkeypatch.setitem(LOWERINGS, target, counted(lowering))
    for name, dtype in CASES:
        for info in [each for each in infos[name] if each.supports_dtype(getattr(torch, dtype), "cpu")]:
            requires_grad = dtype == "float64" and info.supports_autograd
            for each in list(info.sample_inputs("cpu", getattr(torch, dtype), requires_grad=requires_grad))[:12]:
                compare(info, each)
    assert not [str(target) for target, lowering in lowerings.items() if lowering not in reached]
