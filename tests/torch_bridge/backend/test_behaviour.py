"""What a compiled model promises, beyond the values of single operators."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import prims.torch  # noqa: E402
from prims.torch.backend import fallback, partition  # noqa: E402
from prims.torch.backend.explanation import trace_passes  # noqa: E402
from prims.torch.backend.segment import Segment  # noqa: E402


def compiled(model, **keywords):
    return torch.compile(model, backend="prims", **keywords)


def network(device):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)).to(device, torch.float64)


def randn(device, *shape, **keywords):
    return torch.randn(shape, device=device, dtype=torch.float64, **keywords)


def programs(function, *args):
    return [program for _, program in trace_passes(function, args, {}, {})]


def test_twenty_optimizer_steps_follow_eagers_loss(device):
    eager = network(device)
    ours, x, labels = copy.deepcopy(eager), randn(device, 4, 3, 8, 8), torch.arange(4, device=device)
    losses = [[], []]
    for model, run, found in zip((eager, ours), (eager, compiled(ours)), losses, strict=True):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-4)
        for _ in range(20):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(run(x), labels)).backward()
            optimizer.step()
            found.append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-6) and losses[0][-1] < losses[0][0] / 2
    assert_close(ours.state_dict(), eager.state_dict())


@torch.no_grad()
def test_parameters_are_read_at_every_call_and_results_are_kept(device):
    model, x = network(device).eval(), randn(device, 2, 3, 8, 8)
    fast, kept = compiled(model), []
    changes = (
        lambda: None,
        lambda: model.load_state_dict(network(device).state_dict()),
        lambda: model[0].weight.data.mul_(2),
        lambda: setattr(model[4].weight, "data", torch.randn_like(model[4].weight)),
        lambda: model[1].running_var.add_(1),
        lambda: model.to(memory_format=torch.channels_last),
    )
    for change in changes:
        change()
        kept.append((fast(x), model(x)))
    assert_close(*zip(*kept, strict=True))


@torch.no_grad()
def test_frozen_weights_are_each_models_own_and_go_with_it(device):
    x, models = randn(device, 2, 3, 8, 8), [network(device).eval() for _ in range(2)]
    fast = [compiled(model, options={"freeze": True}) for model in models]
    expected = [model(x) for model in models]
    assert_close([each(x) for each in fast], expected)
    models[0][0].weight.mul_(2)
    assert_close(fast[0](x), expected[0])
    assert "convolution + batch_normalization + relu" in prims.torch.explain(models[0], x, options={"freeze": True})

    weight = weakref.ref(models[1][0].weight)
    del fast[1], models[1]
    gc.collect()
    assert weight() is None


@torch.no_grad()
def test_freezing_spares_what_another_graph_or_the_caller_writes(device):
    class Remembering(nn.Linear):
        def forward(self, x):
            self.total.add_(x)
            torch._dynamo.graph_break()
            return functional.linear(self.total * x, self.weight)

    eager, x = Remembering(4, 4).to(device, torch.float64), randn(device, 2, 4)
    eager.register_buffer("total", torch.zeros_like(x))
    fast = compiled(copy.deepcopy(eager), options={"freeze": True})
    torch._dynamo.mark_static_address(x)
    for _ in range(3):
        assert_close(fast(x.normal_()), eager(x))


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((4, 2), lambda x: torch.view_as_real(torch.view_as_complex(x + 1) * 1j).sin()),
        ((0, 4), lambda x: functional.dropout(x).sin()),
        ((2,) * 13, lambda x: functional.layer_norm(x.mT * 2, (2,)).sum(3).sin()),
        ((2,) * 7, lambda x: x.repeat([2] * 7).sin()),
    ],
    ids=["complex", "empty", "13 axes", "repeat"],
)
def test_tensors_that_we_cannot_describe_stay_on_pytorch(device, shape, function):
    x = randn(device, *shape, requires_grad=True)
    assert_close(*[(y := run(x), torch.autograd.grad(y.sum(), x)) for run in (compiled(function), function)])


def test_jagged_tensors(device):
    layer = nn.Linear(4, 4).to(device, torch.float64)
    x = torch.nested.nested_tensor([randn(device, 2, 4), randn(device, 3, 4)], layout=torch.jagged)
    results = [run(x).values() for run in (compiled(layer), layer)]
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), layer.weight)) for y in results])


def test_a_bad_option_is_named():
    with pytest.raises(Exception, match=r"option 'frozen'.*freeze"):
        compiled(torch.relu, options={"frozen": True})(torch.ones(2))


def test_dynamic_sizes_share_one_graph(device):
    eager = network(device)
    ours = copy.deepcopy(eager)
    fast = compiled(ours, dynamic=True)
    torch._dynamo.utils.counters.clear()
    for batch, size in ((4, 10), (5, 12), (4, 10), (6, 14)):
        x = randn(device, batch, 3, size, size)
        for run in (eager, fast):
            run(x).square().sum().backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in eager.parameters()])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_graph_breaks_and_sizes_that_depend_on_values(device):
    def function(x):
        y = x.relu()
        z = y[y > 0].sum() * y
        return z.sin() if z.sum() > 0 else z.cos()

    x = randn(device, 5, 4)
    assert_close(compiled(function)(x), function(x))
    torch._dynamo.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        assert_close(compiled(function)(x), function(x))


def test_inputs_are_mutated_and_results_alias_as_in_eager(device):
    def function(cache, x, position):
        old = cache.clone()
        cache.index_copy_(0, position, x)
        cache[-1] += 1
        y = x.exp()
        return old, y, y[0], y.clone(), cache[1], torch.zeros(3, device=x.device)

    x, position, fast = randn(device, 2, 4), torch.tensor([2, 0], device=device), compiled(function)
    caches = [torch.zeros(5, 4, device=device, dtype=x.dtype) for _ in range(2)]
    for _ in range(3):
        found = [run(cache, x, position) for run, cache in zip((fast, function), caches, strict=True)]
        for results in found:
            results[2].neg_(), results[4].add_(1), results[5].add_(1)
        assert_close(*found)
    assert_close(*caches)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("is_returned", [False, True])
def test_an_input_is_written_exactly_once(device, dtype, is_returned):
    def function(state, x):
        written = state.contiguous().copy_(x * 2 + state.to(x.dtype))
        return written if is_returned else x + 1

    states, x = [torch.ones(4, device=device).to(dtype) for _ in range(2)], torch.ones(4, device=device)
    x = x.to(dtype) if dtype.is_complex else x
    compiled(function)(states[0], x), function(states[1], x)
    assert_close(*[state.to(x.dtype) for state in states])


def test_an_input_is_written_after_pytorch_took_a_view_of_it(device):
    def function(x):
        y = x * 2
        z = (y @ y) * x.diagonal()
        x.copy_(y)
        return z

    x = randn(device, 4, 4)
    assert_close(*[(run(state := x.clone()), state) for run in (compiled(function), function)])


def test_an_operator_with_an_effect(device):
    def function(x):
        return torch.linalg.inv(x * 2).sin()  # it raises if the matrix is singular

    x = randn(device, 3, 3, requires_grad=True)
    assert_close(*[(y := run(x), torch.autograd.grad(y.sum(), x)) for run in (compiled(function), function)])


def test_results_have_eagers_strides(device):
    model, x = network(device)[:3].eval(), randn(device, 2, 3, 8, 8)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = x.contiguous(memory_format=layout)
        assert_close(compiled(model)(x), model(x), check_stride=True)


def test_what_we_lack_runs_inside_the_replay_at_any_addresses(device):
    def function(x, y):
        return (x.relu().cumsum(1) * 2).sort(1).values + torch.lgamma(y)

    fast, kept = compiled(function), []
    for _ in range(8):
        kept.append((x := randn(device, 4, 6), y := randn(device, 4, 6).abs(), fast(x, y)))
    assert_close([found for _, _, found in kept], [function(x, y) for x, y, _ in kept])
    (program,) = programs(function, x, y)
    assert len(program.segments) == 1 and [each.is_replayed for each in program.left] == [True] * 3
    assert "inside a replay: 1 x aten.cumsum.default" in prims.torch.explain(function, x, y)


def test_integers_wrap_and_truncate_as_in_pytorch(device):
    def function(a, b, x):
        return a * a + a, b + 100, x.to(torch.int32), a.to(torch.int8), b == 300

    a, b = torch.tensor([2**40 + 77, -(2**62)], device=device), torch.tensor([100, 44], dtype=torch.int8, device=device)
    x = torch.tensor([2.7, -2.7], device=device)
    assert_close(compiled(function)(a, b, x), function(a, b, x))


def test_a_number_on_the_host_joins_the_graph(device):
    def function(x, gain):
        return (x * gain).relu()

    fast, x = compiled(function), randn(device, 8)
    for gain in (2.0, -3.0, 5.0):
        assert_close(fast(x, torch.tensor(gain)), function(x, gain))
        assert_close(fast(x, gain), function(x, gain))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_follows_the_seed_and_both_passes_drop_alike(device, is_checkpointed):
    def layers(x):
        return functional.dropout(functional.dropout(x, 0.25) * torch.rand_like(x).add(1), 0.5)

    fast = compiled(lambda x: checkpoint(layers, x, use_reentrant=False) if is_checkpointed else layers(x))
    x, found = torch.ones(64, 64, device=device, requires_grad=True), []
    for seed in (1, 1, None, 2):
        seed and torch.manual_seed(seed)
        found.append(y := fast(x))
        assert_close(torch.autograd.grad(y.sum(), x)[0], y)
        assert (y != 0).float().mean().item() == pytest.approx(0.375, abs=0.04)
    assert torch.equal(found[0] != 0, found[1] != 0) and not any(torch.equal(found[0] != 0, y != 0) for y in found[2:])


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_attentions_dropout_drops_alike_in_both_passes(device, is_checkpointed):
    def layer(q, v):
        return functional.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    fast = compiled(lambda *xs: checkpoint(layer, *xs, use_reentrant=False) if is_checkpointed else layer(*xs))
    q, v = torch.randn(1, 2, 16, 16, device=device), torch.eye(16, device=device).repeat(1, 2, 1, 1).requires_grad_()
    probabilities = fast(q, v)
    assert 0.3 < (probabilities == 0).float().mean() < 0.7
    assert_close(torch.autograd.grad(probabilities, v, v.detach())[0], probabilities.mT)


@pytest.mark.parametrize("budget", [0.0, 0.05])
def test_a_memory_budget_repeats_no_draw(device, budget):
    x = torch.ones(16, 16, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = compiled(lambda x: functional.dropout(x, 0.5) * torch.rand_like(x))(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_relu_before_a_max_pool_is_not_saved(device):
    def pooled(x):
        return torch.nn.functional.max_pool2d(x.relu(), 3, 2, 1)

    x, sizes = randn(device, 2, 3, 9, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        y = compiled(pooled)(x - 1)
    assert max(sizes) == y.numel()
    gradient = torch.randn_like(y)
    torch.testing.assert_close(torch.autograd.grad(y, x, gradient), torch.autograd.grad(pooled(x - 1), x, gradient))


def test_a_checkpoint_saves_only_its_input(device):
    model, x = network(device).eval(), randn(device, 2, 3, 8, 8, requires_grad=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t.contiguous(), lambda t: t):
        y = compiled(lambda x: checkpoint(model, x, use_reentrant=False))(x)
    assert max(sizes) == x.numel()
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(model(x).sum(), x))


@pytest.mark.parametrize("mask", ["causal", "none", "window"])
def test_constant_masks_and_repeated_heads_reach_the_kernel_as_such(device, mask):
    def function(q, k, v):
        rows = torch.arange(8, device=q.device)
        gaps = rows[:, None] - rows
        keeps = {"causal": gaps >= 0, "none": gaps < 8, "window": gaps.abs() < 3}[mask]
        k, v = (x[:, :, None].expand(2, 2, 3, 8, 16).reshape(2, 6, 8, 16) for x in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, keeps)

    inputs = [torch.randn(2, heads, 8, 16, device=device, requires_grad=True) for heads in (6, 2, 2)]
    found = [(y := run(*inputs), *torch.autograd.grad(y.sin().sum(), inputs)) for run in (compiled(function), function)]
    assert_close(*found, atol=1e-4, rtol=1e-4)
    nodes = [node for each in programs(function, *inputs) for node in each.segments[0].graph.nodes]
    problems = [(op.causal, op.mask is None, op.keys.dims[1]) for op in (n.op for n in nodes) if op.kind == "sdpa"]
    assert problems == [("top_left" if mask == "causal" else None, mask != "window", 2)] * 2


def test_our_own_operators_on_constants(device):
    def function(x):
        grid = torch.arange(16.0, device=x.device, dtype=x.dtype).sin().view(1, 1, 4, 4)
        grid = functional.scaled_dot_product_attention(grid, grid, grid)
        return x + functional.interpolate(grid, scale_factor=2.0, mode="bilinear")

    x = randn(device, 8, 8)
    assert_close(compiled(function)(x), function(x))


def test_attentions_result_may_be_written_where_pytorchs_may(device):
    def function(x):
        return functional.scaled_dot_product_attention(x, x, x).mul_(2).sin()

    x = randn(device, 2, 5, 8, requires_grad=True)
    assert_close(*[torch.autograd.grad(run(x).sum(), x) for run in (compiled(function), function)])


def test_attention_with_a_learned_mask_and_inside_pytorchs_own_module(device):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).to(device, torch.float64)

    def function(x, bias):
        x = layer(x, x, x, need_weights=False)[0]
        return functional.scaled_dot_product_attention(x, x, x, bias).view(-1)

    inputs = randn(device, 3, 5, 16, requires_grad=True), randn(device, 5, 5, requires_grad=True)
    assert_close(
        *[(y := f(*inputs), torch.autograd.grad(y.sin().sum(), inputs)) for f in (compiled(function), function)]
    )
    assert [each.left for each in programs(function, *inputs)] == [[], []]


@torch.no_grad()
def test_attention_that_is_written_out_is_fused(device):
    def windows(qkv, bias, shifts):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        scores = ((q * 0.25) @ k.mT + bias).view(2, 3, 2, 9, 9) + shifts[:, None]
        return scores.view(6, 2, 9, 9).softmax(-1) @ v

    inputs = [torch.randn(dims, device=device).half() for dims in ((6, 9, 3, 2, 16), (2, 9, 9), (3, 9, 9))]
    assert_close(compiled(windows)(*inputs), windows(*[x.float() for x in inputs]).half(), atol=5e-3, rtol=5e-3)
    text = prims.torch.explain(windows, *inputs, target="sm_90a")
    assert ":sdpa" in text and ":matmul" not in text and "  mul  " not in text


def test_cross_entropy_saves_the_logits_in_their_own_type(device):
    def function(x, weights, labels):
        return functional.cross_entropy((x @ weights).float().view(-1, 50), labels)

    x, weights = (torch.randn(*dims, device=device).bfloat16().requires_grad_() for dims in ((2, 3, 8), (8, 50)))
    labels, saved = torch.tensor([1, 49, -100, 0, 7, 7], device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = compiled(function)(x, weights, labels)
    assert [each.dtype for each in saved if each.numel() == 300] == [torch.bfloat16]
    found = [(each, *torch.autograd.grad(each, (x, weights))) for each in (loss, function(x, weights, labels))]
    assert_close(*found, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("size", "options", "is_ours"),
    [
        (5, {"scale_factor": 2}, True),
        (5, {"size": (7, 3), "mode": "nearest-exact"}, True),
        (5, {"size": (9, 1), "mode": "bilinear", "align_corners": True}, True),
        (6, {"scale_factor": 1.5, "mode": "bilinear"}, True),
        (5, {"scale_factor": 1.5, "mode": "bilinear"}, False),  # the factor is not the ratio of the sizes
        (2, {"size": 82}, False),  # 41 times the float nearest to 1 / 41 is less than 1
    ],
)
def test_interpolation_samples_where_pytorch_does(device, size, options, is_ours):
    def function(x):
        return functional.interpolate(x, **options)

    x = randn(device, 2, 3, size, size, requires_grad=True)
    traced = torch.compile(function, backend="aot_eager") if not is_ours else function
    assert_close(*[(y := run(x), torch.autograd.grad(y.sin().sum(), x)) for run in (compiled(function), traced)])
    kinds = [node.op.kind for each in programs(function, x) for part in each.segments for node in part.graph.nodes]
    assert kinds.count("resampling") == 2 * is_ours


def test_a_backward_pass_frees_what_was_saved_as_it_goes(device, monkeypatch):
    monkeypatch.setattr(partition, "_LEAST_GRADIENT_BYTES", 0)
    layers = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(4)]
    model, x, saved, alive = nn.Sequential(*layers).to(device, torch.float64), randn(device, 1, 8, 4, 4), [], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(weakref.ref(t.untyped_storage())) or t.detach(), lambda t: t
    ):
        loss = compiled(lambda x: model(x).sum())(x)
    load = Segment._load
    monkeypatch.setattr(
        Segment, "_load", lambda *args: alive.append(sum(s() is not None for s in saved)) or load(*args)
    )
    loss.backward()
    assert len(alive) == 4 and alive == sorted(set(alive), reverse=True)
    assert_close([p.grad for p in model.parameters()], torch.autograd.grad(model(x).sum(), [*model.parameters()]))


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this PyTorch has no grouped matmul")
def test_grouped_matmul_in_all_three_passes(device):
    inputs = [torch.randn(dims, device=device).bfloat16().requires_grad_() for dims in ((48, 16), (3, 16, 32))]
    ends = torch.tensor([16, 16, 48], dtype=torch.int32, device=device)

    def function(x, weights):
        return torch._grouped_mm(x, weights, ends)

    def loop(x, weights):
        return torch.cat([x[:16] @ weights[0], x[16:] @ weights[2]])

    found = [(y := run(*inputs), torch.autograd.grad(y, inputs, y.detach())) for run in (compiled(function), loop)]
    assert_close(*found, atol=0.5, rtol=0.02)
    assert [each.left for each in programs(function, *inputs)] == [[], []]


@pytest.mark.gpu
def test_an_operator_that_cannot_be_captured_after_all_still_runs(monkeypatch):
    run = fallback._Operator.__call__
    monkeypatch.setattr(
        fallback._Operator, "__call__", lambda *args: (run(*args), torch.cuda.current_stream().synchronize())
    )
    fast = compiled(lambda x: x.relu().cumsum(0).sin())
    for x in randn("cuda", 4, 8):
        assert_close(fast(x), x.relu().cumsum(0).sin())


def test_explain_changes_nothing(device):
    model, x = nn.Sequential(network(device), nn.Dropout()), randn(device, 2, 3, 8, 8)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    text = prims.torch.explain(model, x, target="sm_90a")
    assert "graph 1, forward" in text and "graph 2, backward" in text and "aten.randint" in text
    assert_close(model.state_dict(), before)
    assert torch.equal(state, torch.get_rng_state()) and all(p.grad is None for p in model.parameters())


def test_a_converted_model_is_lowered_too(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 2), nn.Linear(7, 6))
    eager = model.append(nn.LayerNorm(6)).to(device, torch.float64)
    ours, x = prims.torch.convert(copy.deepcopy(eager)), randn(device, 2, 4, 8, 8)
    for run in (eager, compiled(ours)):
        run(x).sin().sum().backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in eager.parameters()])
    assert [each.left for each in programs(ours, x)] == [[], []]


def test_distributed_data_parallel(device, tmp_path):
    distributed, backend = torch.distributed, "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        eager = nn.Sequential(*[nn.Sequential(nn.Linear(400, 400), nn.LayerNorm(400)) for _ in range(3)])
        ours, x = copy.deepcopy(eager.to(device, torch.float64)), randn(device, 4, 400)
        for run in (eager, compiled(nn.parallel.DistributedDataParallel(ours, bucket_cap_mb=1.1))):
            for _ in range(2):
                run(x).sin().sum().backward()
        assert_close([p.grad for p in ours.parameters()], [p.grad for p in eager.parameters()])
    finally:
        distributed.destroy_process_group()


@pytest.mark.gpu
@torch.no_grad()
def test_it_nests_in_the_callers_cuda_graph():
    model, x = network("cuda").eval(), randn("cuda", 2, 3, 8, 8)
    fast, graph = compiled(lambda x: model(x).cumsum(1).relu()), torch.cuda.CUDAGraph()
    fast(x), fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert_close(y, model(x).cumsum(1).relu())
