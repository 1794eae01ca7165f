"""Whole models."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import prims.torch  # noqa: E402
from prims.torch import recurrent  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::prims.torch.ConversionWarning")


def network():
    """Has each of the nine layers, and takes [batch, 2, 4, 4, 4]."""
    return nn.Sequential(
        nn.Conv3d(2, 4, 3, stride=2, padding=1, groups=2),
        nn.ReLU(inplace=True),
        nn.ConvTranspose3d(4, 4, 2),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.Flatten(3),
        nn.Conv2d(4, 4, (2, 3), padding="same", padding_mode="reflect"),
        nn.ConvTranspose2d(4, 2, 2, stride=2, padding=1, output_padding=1, groups=2),
        nn.Flatten(2),
        nn.Conv1d(2, 3, 5, stride=8, padding=2, padding_mode="circular", bias=False),
        nn.ConvTranspose1d(3, 2, 2),
        nn.LayerNorm(12),
        nn.Linear(12, 3),
        nn.ReLU(inplace=True),
    )


def pair(device="cpu"):
    torch.manual_seed(0)
    original = network().to(device, torch.float64)
    return prims.torch.convert(copy.deepcopy(original)), original, torch.randn(3, 2, 4, 4, 4).to(device, torch.float64)


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))


def test_a_converted_model_computes_the_same(device):
    converted, original, x = pair(device)
    assert repr(converted).count("prims.") == 9 and repr(converted).replace("prims.", "") == repr(original)
    torch.testing.assert_close(step(converted, x), step(original, x))
    with torch.inference_mode():
        torch.testing.assert_close(converted(x), original(x))


def test_parameters_keys_and_hooks_stay():
    model, seen = network(), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.grad_fn.name()))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert prims.torch.convert(prims.torch.convert(model)) is model
    assert list(model.state_dict()) == keys and all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    model(torch.ones(1, 2, 4, 4, 4))
    assert seen == ["PrimsConvolutionBackward"]


def test_a_converted_model_pickles():
    converted, _, x = pair()
    restored = pickle.loads(pickle.dumps(converted))
    assert repr(restored) == repr(converted) and torch.equal(restored(x), converted(x))


def test_a_lone_transposed_layer_takes_an_output_size():
    layer, x = nn.ConvTranspose2d(2, 3, 3, stride=2), torch.randn(2, 4, 4)
    expected = layer(x, output_size=(10, 9))
    torch.testing.assert_close(prims.torch.convert(layer)(x, output_size=(10, 9)), expected)
    assert isinstance(layer, nn.ConvTranspose2d) and type(layer) is not nn.ConvTranspose2d


# Inductor builds C++ for the CPU, which takes long.
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_it_compiles_as_one_graph(backend, device):
    converted, original, x = pair(device)
    torch.testing.assert_close(step(torch.compile(converted, fullgraph=True, backend=backend), x), step(original, x))


def test_it_exports():
    converted, original, x = pair()
    program = torch.export.export(converted, (x,))
    assert sum(str(node.target).startswith("prims.") for node in program.graph.nodes) == 9
    torch.testing.assert_close(program.module()(x), original(x))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no GPU support")
def test_a_training_step_replays_as_a_cuda_graph():
    converted, original, x = pair("cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(converted, x)
    with torch.cuda.graph(graph, stream=stream):
        results = step(converted, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results, step(original, x))


def test_what_cannot_be_served_is_left_and_reported():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.Linear(2, 2)
    patched.forward = torch.relu
    left = {
        "complex64": nn.Conv1d(1, 1, 1, dtype=torch.complex64),
        "subclass": Doubled(2, 2),
        "lazy": nn.LazyLinear(2),
        "parametrized": nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        "replaced": patched,
        "GRUCell": nn.GRUCell(4, 2),
    }
    model = nn.ModuleDict({"fine": nn.Linear(2, 2), "other": nn.ReLU(), "left": nn.ModuleDict(left)})
    classes = [type(module) for module in model["left"].modules()]
    with pytest.warns(prims.torch.ConversionWarning, match="left.lazy: it is lazy") as caught:
        prims.torch.convert(model)
    (report,) = caught
    assert list(report.message.skipped) == [f"left.{name}" for name in left]
    assert all(name in report.message.skipped[f"left.{name}"] for name in left)
    assert [type(module) for module in model["left"].modules()] == classes
    assert repr(model).count("prims.") == 1


def called(model, *args, **kwargs):
    """The operators of ours and the products of PyTorch's that a call runs, with the operations that each counts."""
    with FlopCounterMode(display=False) as counter:
        model(*args, **kwargs)
    return {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}


def assert_same_step(original, *args, **kwargs):
    converted, found = prims.torch.convert(copy.deepcopy(original)), []
    for model in (pickle.loads(pickle.dumps(converted)), original):
        results = [x for x in tree_leaves(model(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        gradients = torch.autograd.grad(sum(x.sin().sum() for x in results), [*model.parameters()], allow_unused=True)
        found.append((results, gradients, [*model.buffers()]))
    torch.testing.assert_close(*found, **({} if results[0].dtype == torch.float64 else {"atol": 1e-4, "rtol": 1e-3}))
    return converted


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_and_rms_norms(device, is_training, momentum):
    model = nn.Sequential(nn.BatchNorm2d(3, momentum=momentum), nn.Tanh(), nn.RMSNorm((4, 5)))
    model, x = model.to(device, torch.float64).train(is_training), torch.randn(2, 3, 4, 5).to(device, torch.float64)
    converted = assert_same_step(model, x)
    assert type(converted(x).grad_fn.next_functions[0][0]).__name__ == "PrimsRmsNormBackward"
    assert type(converted[0](x).grad_fn).__name__.startswith("Prims")
    assert torch.autograd.gradgradcheck(converted, x.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 3, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_modules(device, kind, options):
    model, x = kind(6, 8, **options).to(device, torch.float64), torch.randn(5, 2, 6).to(device, torch.float64)
    converted = assert_same_step(model, x)
    with torch.no_grad():
        state = model(x[:, 0])[1]
        torch.testing.assert_close(converted(x[:, 0], state), model(x[:, 0], state))
    assert [*called(converted, x)] == ["prims.rnn"]
    packed = nn.utils.rnn.pack_sequence([x[:, 0], x[:3, 1]])
    with pytest.warns(prims.torch.ConversionWarning, match="the sequences are packed"):
        torch.testing.assert_close(converted(packed), model(packed))


def test_a_grus_empty_cell_state_may_be_given_a_gradient(device, monkeypatch):
    """As it is when torch.compile traces the backward pass."""
    model, x = nn.GRU(4, 4).to(device, torch.float64), torch.randn(3, 2, 4).to(device, torch.float64)
    expected = torch.autograd.grad(model(x)[0].sum(), model.weight_hh_l0)
    forward, states = recurrent._forward, []
    monkeypatch.setattr(recurrent, "_forward", lambda *args: states.append((found := forward(*args))[2]) or found)
    y = prims.torch.convert(model)(x)[0]
    torch.testing.assert_close(torch.autograd.grad(y.sum() + states[0].sum(), model.weight_hh_l0), expected)


def test_a_transformers_fast_path_does_not_bypass_its_layers(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(device, torch.float64), torch.randn(2, 5, 8).to(device, torch.float64)
    padding = (torch.arange(5) >= torch.tensor([[5], [3]])).to(device)
    converted = assert_same_step(model, x, src_key_padding_mask=padding).eval()
    with torch.no_grad():
        assert sorted(called(converted, x)) == ["prims.linear", "prims.sdpa"]
        torch.testing.assert_close(converted(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8, dtype=torch.float64))

    def forward(self, x):
        x = nn.functional.linear(x, self.weight.to(x.dtype))
        return x if x.is_complex() else torch.nn.functional.scaled_dot_product_attention(x, x, x)


def test_a_modules_own_calls_move_too_and_count_as_pytorchs_do():
    model, x = Block(), torch.randn(2, 3, 5, 8, dtype=torch.float64)
    converted = assert_same_step(model, x)
    assert called(converted, x) == {"prims.linear": 2 * 30 * 64, "prims.sdpa": 4 * 30 * 5 * 8}
    assert "aten.mm" in called(model, x) and isinstance(converted, Block)
    torch.testing.assert_close(torch.compile(converted, fullgraph=True, backend="eager")(x), model(x))
    with pytest.warns(prims.torch.ConversionWarning, match="linear runs on PyTorch, since input is torch.complex128"):
        torch.testing.assert_close(converted(x * 1j), model(x * 1j))


def test_a_standard_layer_leaves_what_we_refuse_to_pytorch():
    model, x = nn.Linear(4, 4), torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    expected = model(x).values()
    with pytest.warns(prims.torch.ConversionWarning, match="linear runs on PyTorch, since input is nested"):
        torch.testing.assert_close(prims.torch.convert(model)(x).values(), expected)


GAIN, CALLS = 2, 0


class Amplified(Block):
    def forward(self, x):
        return nn.functional.linear(x, self.weight) * GAIN


class Counted(Block):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return nn.functional.linear(x, self.weight)


def test_a_converted_method_shares_its_modules_globals(monkeypatch):
    amplified, counted = prims.torch.convert(nn.ModuleList([Amplified(), Counted()]))
    monkeypatch.setitem(globals(), "GAIN", 3)
    monkeypatch.setitem(globals(), "CALLS", 0)
    x = torch.eye(8, dtype=torch.float64)
    torch.testing.assert_close((amplified(x), counted(x)), (3 * amplified.weight.T, counted.weight.T))
    assert CALLS == 1 and "prims.linear" in called(amplified, x)


def test_a_model_that_fx_has_traced():
    model, x = nn.Sequential(Amplified(), nn.Linear(8, 8).double()), torch.randn(2, 8, dtype=torch.float64)
    with pytest.warns(prims.torch.ConversionWarning, match="only its submodules are converted"):
        converted = prims.torch.convert(torch.fx.symbolic_trace(copy.deepcopy(model)))
    assert "prims.linear" in called(converted, x)
    for each in (converted, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        torch.testing.assert_close(each(x), model(x))


def test_both_passes_count_the_operations_that_pytorchs_do():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ConvTranspose2d(4, 2, 2, stride=2), nn.Linear(8, 3))
    x = torch.randn(2, 2, 6, 6, requires_grad=True)
    counts = [called(lambda m=m: m(x).sum().backward()) for m in (model, prims.torch.convert(copy.deepcopy(model)))]
    assert sum(counts[0].values()) == sum(counts[1].values()) and all(name.startswith("prims.") for name in counts[1])


@pytest.mark.parametrize("name", ["GPT2Model", "Qwen2Model"])
def test_models_of_transformers(device, name):
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = kind.config_class(vocab_size=20, intermediate_size=32, use_cache=False, **sizes)
    model, tokens = kind(config).to(device).eval(), torch.randint(20, (2, 6), device=device)
    converted = assert_same_step(model, tokens)
    assert {"prims.linear", "prims.sdpa"} == called(converted, tokens).keys() - {"aten.bmm"}  # the rotary angles
    assert "prims.Qwen2RMSNorm" in repr(converted) or name == "GPT2Model"
    model.set_attn_implementation("eager")
    with pytest.warns(prims.torch.ConversionWarning, match='its attention is "eager"'):
        prims.torch.convert(model)


def test_only_modules_convert():
    with pytest.raises(prims.InvalidArguments, match="not a OrderedDict"):
        prims.torch.convert(network().state_dict())
