"""PyTorch's own samples for each function: results, gradients and errors."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # which PyTorch's test data imports

import prims.torch  # noqa: E402

NAMES = [name for name in prims.torch.__all__ if hasattr(torch.nn.functional, name)]
NAMES = [name for name in NAMES if name != "grouped_mm"]  # which has no samples


@pytest.fixture(scope="module")
def infos():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)  # or the import would freeze them for good
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name.removeprefix("nn.functional."): info for info in op_db if not info.variant_test_name}


def results(function, sample):
    """The result, and the gradients of a fixed weighting of it."""
    keywords = sample.kwargs | ({"dropout_p": 0.0} if "dropout_p" in sample.kwargs else {})  # the masks would differ
    arguments = (sample.input, *sample.args)
    leaves = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    result = function(*arguments, **keywords)
    weighting = torch.arange(result.numel(), device=result.device).cos().view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, leaves, weighting, materialize_grads=True)


def is_refused(name, sample):
    if name == "cross_entropy":
        is_weighted = sample.kwargs.get("weight") is not None
        return sample.args[0].is_floating_point() or (is_weighted and sample.kwargs.get("label_smoothing"))
    return name == "batch_norm" and sample.input.ndim < 2


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", NAMES)
def test_samples_give_pytorchs_results_and_gradients(infos, name, device, exhaustive):
    samples = list(infos[name].sample_inputs(device, torch.float64, requires_grad=True))
    assert samples
    for index, sample in enumerate(samples if exhaustive else samples[:: -(-len(samples) // 24)]):
        sample = sample.noncontiguous() if index % 2 else sample
        if sample.kwargs.get("eps", 0) < 0:
            with pytest.raises(prims.InvalidArguments, match="eps must be 0 or more"):
                results(getattr(prims.torch, name), sample)
            sample.kwargs["eps"] *= -1
        if is_refused(name, sample):
            with pytest.raises((prims.InvalidArguments, prims.Unimplemented), match=r"channel dim|PyTorch's own"):
                results(getattr(prims.torch, name), sample)
            continue
        expected = results(getattr(torch.nn.functional, name), sample)
        actual = results(getattr(prims.torch, name), sample)
        torch.testing.assert_close(actual, expected, msg=lambda text, sample=sample: f"{text}\n{sample.summary()}")


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "group_norm"])
def test_what_pytorch_refuses_is_refused(infos, name):
    samples = [error.sample_input for error in infos[name].error_inputs("cpu")]
    assert samples
    for sample in samples:
        with pytest.raises(prims.InvalidArguments):
            getattr(prims.torch, name)(sample.input, *sample.args, **sample.kwargs)
