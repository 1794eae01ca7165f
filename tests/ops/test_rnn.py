"""The recurrent functions against PyTorch: its modules, or autograd through the formulas of the cells it lacks."""

import numpy
import pytest

import prims
from prims import ops
from prims.kinds.rnn import CELLS

torch = pytest.importorskip("torch")
nn, D = torch.nn, prims.MemoryDesc.parse

MODULES = {
    "lstm": lambda: nn.LSTM(5, 7),
    "lstm, two layers both ways": lambda: nn.LSTM(5, 7, 2, bidirectional=True),
    "lstm, projected": lambda: nn.LSTM(9, 7, 3, proj_size=3, bidirectional=True),
    "gru, batch first": lambda: nn.GRU(5, 7, 2, bidirectional=True, batch_first=True),
    "gru, no bias": lambda: nn.GRU(9, 4, 3, bias=False),
    "tanh": lambda: nn.RNN(3, 6, 2),
    "relu": lambda: nn.RNN(6, 6, 2, nonlinearity="relu", bidirectional=True),
}


def assert_matches_module(module, engine, tolerance, steps=4, batch=3):
    """Outputs, final states and every gradient. A module of a 16-bit type is compared with its f64 copy."""
    dtype, weights = module.weight_ih_l0.dtype, ops.rnn_from_torch(module)
    stack, is_lstm = (module.num_layers, 1 + module.bidirectional), module.mode == "LSTM"

    def draw(*dims):
        return torch.randn(dims).to(dtype).double().requires_grad_()

    def sequences(x):
        return x.transpose(0, 1) if module.batch_first else x

    def ours(state):
        return state.detach().to(dtype).unflatten(0, stack)

    x = draw(*((batch, steps) if module.batch_first else (steps, batch)), module.input_size)
    widths = [module.proj_size or module.hidden_size, module.hidden_size][: 1 + is_lstm]
    initial = [draw(stack[0] * stack[1], batch, width) for width in widths]
    y, final = module.double()(x, tuple(initial) if is_lstm else initial[0])
    results = [y, *(final if is_lstm else [final])]
    dy, *d_final = [draw(*result.shape).detach() for result in results]
    torch.autograd.backward(results, [dy, *d_final])

    src = sequences(x.detach().to(dtype))
    weights |= dict(zip(("src_iter", "src_iter_c"), map(ours, initial), strict=False)) | {"engine": engine}
    found = ops.rnn(src, **weights, final_state=True, training=True)
    d_states = dict(zip(("diff_dst_iter", "diff_dst_iter_c"), map(ours, d_final), strict=False))
    gradients = ops.rnn_backward(sequences(dy.to(dtype)), found.workspace, src, **weights, **d_states)

    pairs = [(sequences(found.dst_layer), y), (sequences(gradients.diff_src_layer), x.grad)]
    pairs += [(a.flatten(0, 1), b) for a, b in zip(found[1:-1], results[1:], strict=True)]
    for name, state in zip(("diff_src_iter", "diff_src_iter_c"), initial, strict=False):
        pairs.append((getattr(gradients, name).flatten(0, 1), state.grad))
    by_name = ops.rnn_gradients_to_torch(module, gradients)
    pairs += [(by_name[name], parameter.grad) for name, parameter in module.named_parameters()]
    for actual, expected in pairs:
        assert actual.shape == expected.shape
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_is_pytorchs_module(name):
    assert_matches_module(MODULES[name]().double(), "cpu", 1e-12)


def test_the_kernels_are_pytorchs_module(kernel_engine):
    assert_matches_module(MODULES["gru, batch first"](), kernel_engine, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 4e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("cls", ["LSTM", "GRU"])
def test_modules_of_real_sizes(cls, dtype, tolerance):
    module = getattr(nn, cls)(100, 200, 2, bidirectional=True).to(getattr(torch, dtype))
    assert_matches_module(module, "gpu", tolerance, steps=30, batch=11)


def by_the_formulas(t, cell, direction, activation=None, alpha=0, merge_each_layer=False):
    """dst_layer, step by step."""

    def run(x, at, is_reversed):
        h, c, outputs = t["src_iter"][at], t["src_iter_c"][at] if "src_iter_c" in t else 0, {}
        w, u, b = t["weights_layer"][at][: x.shape[-1]], t["weights_iter"][at], t["bias"][at]
        for step in range(len(x))[:: -1 if is_reversed else 1]:
            given = [x[step] @ w[:, gate] + b[gate] for gate in range(w.shape[1])]
            z = [part + h @ u[:, gate] for gate, part in enumerate(given)]
            if cell == "vanilla_rnn":
                h = z[0].sigmoid() if activation == "logistic" else nn.functional.leaky_relu(z[0], alpha)
            elif cell == "vanilla_lstm":
                p = t["weights_peephole"][at]
                c = (z[1] + p[1] * c).sigmoid() * c + (z[0] + p[0] * c).sigmoid() * z[2].tanh()
                h = (z[3] + p[2] * c).sigmoid() * c.tanh() @ t["weights_projection"][at]
            else:
                kept, r = z[0].sigmoid() * (1 - t["attention"][step] if "attention" in t else 1), z[1].sigmoid()
                o = (given[2] + (r * (h @ u[:, 2] + b[3]) if cell.startswith("lbr") else (r * h) @ u[:, 2])).tanh()
                h = kept * h + (1 - kept) * o
            outputs[step] = h
        return torch.stack([outputs[step] for step in range(len(x))])

    def merged(parts):
        return sum(parts) if direction == "bidirectional_sum" else torch.cat(parts, -1)

    layers, directions = t["bias"].shape[:2]
    parts = [t["src_layer"]] * directions
    for layer in range(layers):
        parts = [merged(parts)] * directions if merge_each_layer and layer else parts
        parts = [run(parts[d], (layer, d), d or direction == "right2left") for d in range(directions)]
    return merged(parts)


@pytest.mark.parametrize(
    "settings",
    [
        {"cell": "vanilla_rnn", "direction": "right2left", "activation": "logistic"},
        {"cell": "vanilla_rnn", "direction": "bidirectional_sum", "activation": "relu", "alpha": 0.25},
        {"cell": "vanilla_lstm", "direction": "bidirectional_concat"},
        {"cell": "vanilla_gru", "direction": "bidirectional_sum", "merge_each_layer": True},
        {"cell": "vanilla_augru", "direction": "bidirectional_concat"},
        {"cell": "lbr_augru", "direction": "right2left"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_what_pytorch_lacks_follows_the_formulas(settings):
    cell, stack = CELLS[settings["cell"]], (2, 1 + settings["direction"].startswith("bi"))
    hidden = 6 if cell.family == "lstm" else 4
    shapes = {"src_layer": (5, 3, 4), "bias": (*stack, cell.biases, hidden), "src_iter": (*stack, 3, 4)}
    shapes |= dict.fromkeys(("weights_layer", "weights_iter"), (*stack, 4, cell.gates, hidden))
    shapes |= {"attention": (5, 3, 1)} if cell.has_attention else {}
    if cell.family == "lstm":
        shapes |= dict.fromkeys(("src_iter_c", "weights_peephole"), (*stack, 3, 6))
        shapes |= {"weights_projection": (*stack, 6, 4)}
    tensors = {name: (torch.randn(dims).double() / 2).requires_grad_() for name, dims in shapes.items()}
    expected = by_the_formulas(tensors, **settings)
    expected.backward(gradient := torch.randn_like(expected))

    arrays = {name: tensor.detach() for name, tensor in tensors.items()}
    dst, workspace = ops.rnn(**arrays, **settings, training=True)
    torch.testing.assert_close(dst, expected.detach())
    found = ops.rnn_backward(gradient, workspace, **arrays, **settings)._asdict()
    torch.testing.assert_close(found, {f"diff_{name}": tensor.grad for name, tensor in tensors.items()})


def test_a_sequence_can_be_continued_from_its_final_state():
    weights, x = ops.rnn_from_torch(nn.LSTM(3, 4, 2)), torch.randn(6, 2, 3)
    head, h, c = ops.rnn(x[:4], **weights, final_state=True)
    tail = ops.rnn(x[4:], **weights, src_iter=h, src_iter_c=c)
    torch.testing.assert_close(torch.cat([head, tail]), ops.rnn(x, **weights))


def test_out_and_dtype():
    weights, x = ops.rnn_from_torch(nn.GRU(3, 4).half()), torch.randn(6, 2, 3).half()
    out = {"dst_layer": torch.empty(6, 2, 4), "dst_iter": torch.empty(1, 1, 2, 4)}
    dst, h, workspace = ops.rnn(x, **weights, training=True, out=out)
    assert dst is out["dst_layer"] and torch.equal(h[0, 0], dst[-1]) and workspace.dtype == torch.float32
    assert ops.rnn(x, **weights, dtype="f32").dtype == torch.float32
    assert ops.rnn_backward(dst, workspace, x, **weights).diff_weights_iter.dtype == torch.float16
    assert {g.dtype for g in ops.rnn_backward(dst, workspace, x, **weights, dtype="f32")} == {torch.float32}


def test_what_cannot_be_converted_is_refused():
    with pytest.raises(prims.InvalidArguments, match="not a Linear"):
        ops.rnn_from_torch(nn.Linear(2, 2))
    with pytest.raises(prims.InvalidArguments, match=r"dropout 0.5 .* module.eval\(\)"):
        ops.rnn_from_torch(nn.GRU(2, 2, 2, dropout=0.5))
    weights = numpy.zeros((1, 1, 2, 1, 2), "f4")
    with pytest.raises(prims.InvalidArguments, match="workspace must be an array"):
        ops.rnn_backward(weights[0, 0], None, weights[0, 0], weights, weights, cell="vanilla_rnn")


@pytest.mark.parametrize(
    "fields",
    [
        {"cell": "lbr_gru", "bias": "2x2x4x8:f32", "direction": "bidirectional_concat", "merge_each_layer": True},
        {"cell": "vanilla_lstm", "bias": "2x1x4x8:f32", "src_iter_c": "2x1x3x8:f32", "prop": "forward_training"},
    ],
    ids=lambda fields: fields["cell"],
)
def test_the_benchmarks_peer_computes_the_same(fields):
    from prims.harness.case import Case
    from prims.harness.measurement import measure

    directions, gates = D(fields["bias"]).dims[1], CELLS[fields["cell"]].gates
    weights = {
        "weights_layer": f"2x{directions}x{8 * directions}x{gates}x8:f32:any",
        "weights_iter": f"2x{directions}x8x{gates}x8:f32:any",
    }
    case = Case("", "", {"kind": "rnn", "src_layer": "50x3x8:f32", **weights, **fields})
    (difference,) = measure(case, prims.Engine("cpu")).differences
    assert difference < 1e-5
