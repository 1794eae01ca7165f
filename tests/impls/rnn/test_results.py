"""Every implementation of the recurrent networks against the reference, and how they are chosen."""

import dataclasses

import numpy
import pytest

import prims
from prims import MemoryDesc as Desc
from prims import post_ops, testing
from prims.dispatch.program import kernel_source
from prims.impls.rnn import cooperative, persistent
from prims.kinds.rnn import CELLS
from prims.runtime.compilers import compile_kernel
from prims.testing.kinds import rnn as rnn_cases

H100 = prims.Target.named("sm_90a")
TUNED_AND_CATCH_ALL = {"generic:rnn_resident", "nested:rnn", "generic:rnn"}


def network(cell, hidden, dtype="f16", *, steps=3, batch=9, layers=1, outputs=None, layout="any", **fields):
    """With every optional tensor that the cell can have. `outputs` gives an LSTM a projection."""
    traits, width = CELLS[cell], outputs or hidden
    stack = (layers, 1 + fields.get("direction", "").startswith("bi"))
    rows = width * (2 if fields.get("merge_each_layer") and fields["direction"] == "bidirectional_concat" else 1)
    shapes = {"bias": (*stack, traits.biases, hidden), "src_iter": (*stack, batch, width)}
    shapes |= {"attention": (steps, batch, 1)} if traits.has_attention else {}
    shapes |= {"weights_projection": (*stack, hidden, width)} if outputs else {}
    if traits.family == "lstm":
        shapes |= {"src_iter_c": (*stack, batch, hidden), "weights_peephole": (*stack, 3, hidden)}
    return prims.Rnn(
        Desc((steps, batch, width), dtype),
        Desc((*stack, rows, traits.gates, hidden), dtype, layout),
        Desc((*stack, width, traits.gates, hidden), dtype, layout),
        cell=cell,
        final_state=True,
        **{name: Desc(dims, dtype) for name, dims in shapes.items()} | fields,
    )


@pytest.fixture
def checked(exhaustive):
    def run(op, engine, attr=None, **options):
        names = testing.assert_correct(op, engine, attr, **{"every_instance": exhaustive} | options)
        return {name.partition("/")[0] for name in names}

    return run


NETWORKS = {
    "rnn": ("vanilla_rnn", {"activation": "relu", "alpha": 0.25, "direction": "right2left"}),
    "lstm": ("vanilla_lstm", {"outputs": 5, "layers": 2, "direction": "bidirectional_sum"}),
    "augru": ("vanilla_augru", {"layers": 2, "direction": "bidirectional_concat", "merge_each_layer": True}),
    "lbr_augru": ("lbr_augru", {"layers": 2, "direction": "bidirectional_sum", "merge_each_layer": True}),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("prop", ["forward_training", "backward"])
@pytest.mark.parametrize("name", NETWORKS)
def test_each_family_of_cells(name, prop, kernel_engine, checked, exhaustive):
    cell, fields = NETWORKS[name]
    op = network(cell, 7, "f32", prop=prop, **fields)
    assert checked(op, kernel_engine, skip=() if exhaustive else "generic:rnn") >= {
        "generic:rnn_resident",
        "nested:rnn",
    }


@pytest.mark.zig
def test_sixteen_bits_on_64_lanes(checked):
    assert checked(network("vanilla_lstm", 24, "bf16"), "emulator:gfx942") == TUNED_AND_CATCH_ALL


@pytest.mark.parametrize(("cell", "expected"), [("lbr_gru", 0.940399), ("vanilla_gru", 0.976287)])
def test_the_order_of_a_grus_gates_and_the_place_of_its_reset(cell, expected, engine):
    op, _, inputs = rnn_cases.gate_order(cell, "f32")
    for pd in prims.PrimitiveDesc(op, engine).alternatives():
        assert testing.run(pd, **inputs)["dst_layer"].item() == pytest.approx(expected, abs=1e-6), pd.instance_name


@pytest.mark.parametrize("prop", ["forward_training", "backward"])
def test_no_steps_pass_the_state_through(prop, kernel_engine, checked):
    cell, fields = NETWORKS["rnn"]
    assert checked(network(cell, 7, "f32", steps=0, prop=prop, **fields), kernel_engine) == {"generic:rnn"}


def test_quantized_and_blocked_tensors_with_post_ops(kernel_engine, checked):
    src, weights = Desc((3, 2, 5), "u8", "ntc"), Desc((1, 1, 5, 1, 5), "s8")
    op = prims.Rnn(src, weights, weights, cell="vanilla_rnn", dst_layer=Desc((3, 2, 5), "s8", "abC4c"))
    scales = dict.fromkeys(("weights_layer", "weights_iter"), prims.Scale((4,)))
    scales |= dict.fromkeys(("src_layer", "dst_layer"), prims.Scale())
    attr = prims.Attr([post_ops.Binary("add", Desc((5,), "f32"), "src")], scales, {"src_layer": prims.ZeroPoint()})
    assert checked(op, kernel_engine, attr) >= TUNED_AND_CATCH_ALL


@pytest.mark.exhaustive
def test_random_problems_and_hard_cases(kernel_engine, checked):
    for op, attr, inputs in [*testing.problems("rnn", 40), *testing.hard_cases("rnn")]:
        emulated = kernel_engine.kind == "emulator" and op.sizes.batch > 1000
        checked(op, kernel_engine, attr, inputs=inputs, every_instance=False, skip="*resident" if emulated else None)


@pytest.mark.parametrize("prop", ["forward_inference", "backward"])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_the_bounds_of_sixteen_bits_notice_one_lost_weight(dtype, prop):
    pd = prims.PrimitiveDesc(network("vanilla_lstm", 16, dtype, steps=20, prop=prop), "cpu")
    inputs = testing.make_inputs(pd)
    rule = testing.rule.rule_for(pd.op, pd.attr)
    expected, *_ = testing.expected.Expectations(rule, inputs).at(
        testing.sampling.everything(pd.desc(pd.op.result).dims)
    )
    assert (
        numpy.median(expected.estimate.error)
        < 16 * prims.memory.rounding.limits(pd.op.src_layer.dtype).roundoff * expected.estimate.value.std()
    )
    inputs["weights_iter"][0, 0, 3, 2, 5] = 0
    spoiled = testing.run(pd, **inputs)[pd.op.result]
    assert ((spoiled < expected.low) | (spoiled > expected.high)).any()


# Dispatch


@pytest.mark.parametrize(
    ("target", "op", "expected"),
    [
        ("sm_90a", network("vanilla_lstm", 512, steps=20, batch=64), "hopper:rnn"),
        ("sm_90a", network("vanilla_lstm", 512, steps=1, batch=64), "nested:rnn"),
        ("sm_90a", network("vanilla_lstm", 512, steps=20, batch=4096), "nested:rnn"),
        ("sm_90a", network("vanilla_gru", 500, "bf16", layout="ldigo", prop="backward"), "hopper:rnn"),
        ("sm_90a", network("vanilla_lstm", 256, "f32"), "hopper:rnn"),
        ("sm_90a", network("vanilla_lstm", 1024), "nested:rnn"),
        ("sm_90a", network("vanilla_lstm", 1024, steps=200, batch=2), "generic:rnn_resident"),
        ("sm_90a", network("vanilla_lstm", 1024, "f32", steps=200, batch=2, prop="backward"), "generic:rnn_resident"),
        ("sm_90a", network("vanilla_lstm", 1024, steps=200, batch=64), "nested:rnn"),
        ("sm_90a", network("vanilla_lstm", 2048, steps=200, batch=2), "nested:rnn"),
        ("sm_80", network("vanilla_lstm", 768, steps=200, batch=2), "generic:rnn_resident"),
        ("gfx942", network("vanilla_lstm", 1024, steps=200, batch=2), "nested:rnn"),
        ("sm_80", network("vanilla_lstm", 128), "generic:rnn_resident"),
        ("gfx942", network("vanilla_lstm", 128), "nested:rnn"),
        ("gfx942", network("vanilla_lstm", 64), "generic:rnn_resident"),
    ],
)
def test_weights_stay_on_chip_where_they_fit(target, op, expected):
    assert prims.PrimitiveDesc(op, prims.Target.named(target)).impl_name == expected


@pytest.mark.parametrize(("batch", "loop"), [(1, "grid"), (2, "grid"), (64, "cluster8")])
def test_a_few_sequences_take_the_whole_gpu(batch, loop):
    pd = prims.PrimitiveDesc(network("vanilla_lstm", 512, steps=200, batch=batch), H100)
    assert pd.instance_name == f"hopper:rnn/{loop}"
    assert "hopper:rnn/cluster8" in [each.instance_name for each in pd.alternatives()]


@pytest.mark.parametrize("sm_count", [1, 2, 7, 8])
@pytest.mark.parametrize("hidden", [128, 512])
def test_no_cluster_is_larger_than_a_slice_of_a_gpu(sm_count, hidden):
    pd = prims.PrimitiveDesc(
        network("vanilla_lstm", hidden, steps=200, batch=8), dataclasses.replace(H100, sm_count=sm_count)
    )
    loops = [step for each in pd.alternatives() for step in each.plan.steps if isinstance(step, prims.Launch)]
    assert max(step.cluster for step in loops) <= sm_count
    assert (pd.impl_name == "hopper:rnn") == (hidden == 128 or sm_count == 8)


def test_the_input_is_projected_once_and_new_sizes_compile_nothing():
    def plan(steps, batch):
        return prims.PrimitiveDesc(network("lbr_gru", 512, steps=steps, batch=batch), H100).plan

    projection, loop = plan(100, 64).steps
    assert projection.pd.op.mnk == (6400, 1536, 512)
    assert kernel_source(loop) == kernel_source(plan(17, 3).steps[1])


@pytest.mark.parametrize("impl", ["nested:rnn", "generic:rnn"])
def test_a_plan_does_not_grow_with_the_sequence(impl):
    pds = [prims.PrimitiveDesc(network("vanilla_gru", 1024, steps=steps), H100, impl=impl) for steps in (500, 50_000)]
    assert len({len(pd.plan.flat()) for pd in pds}) == 1
    assert max(len(pd.program.steps) for pd in pds) < 12


@pytest.mark.parametrize("skip", ["hopper:*", "mma:*", "hopper:*,mma:*"])
def test_skipping_a_family_leaves_a_tuned_plan(skip):
    pd = prims.PrimitiveDesc(network("lbr_gru", 1024, batch=64), H100, skip=skip)
    families = {inner.impl_name.partition(":")[0] + ":*" for inner in pd.plan.nested()}
    assert pd.impl_name == "nested:rnn" and not families & set(skip.split(","))


def test_misaligned_pointers_have_a_tuned_plan():
    pd = prims.PrimitiveDesc(network("vanilla_lstm", 256), H100)
    for name in ("src_layer", "weights_layer", "weights_iter", "dst_layer"):
        addresses = dict.fromkeys(pd.parameters, 0) | {name: 2}
        fallback = pd.for_addresses(addresses)
        assert fallback.impl_name != "generic:rnn" and fallback.plan.alignments()[name] <= 2


def test_layers_at_odd_offsets_keep_their_matmuls_alignment():
    weights = Desc((2, 1, 64, 1, 64), "f16", strides=(4097, 0, 64, 64, 1))
    pd = prims.PrimitiveDesc(prims.Rnn(Desc((4, 8, 64), "f16"), weights, weights, cell="vanilla_rnn"), H100)
    for step in [step for step in pd.plan.flat() if isinstance(step, prims.Nested)]:
        assert all(step.args[name].offset % align == 0 for name, align in step.pd.plan.alignments().items())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("prop", ["forward_training", "backward"])
@pytest.mark.parametrize(("hidden", "batch"), [(512, 9), (1024, 2)])
def test_the_largest_lstm_on_chip_does_not_spill(hidden, batch, prop):
    pytest.importorskip("cuda.bindings.nvrtc")
    op = network("vanilla_lstm", hidden, steps=20, batch=batch, prop=prop)
    op = op.replace(weights_peephole=None, diff_weights_peephole=None)
    (loop,) = [step for step in prims.PrimitiveDesc(op, H100).plan.steps if isinstance(step, prims.Launch)]
    assert compile_kernel(kernel_source(loop), H100).resources(loop.entry).spill_bytes == 0


# A cooperative grid


@pytest.mark.parametrize(
    ("name", "prop"),
    [
        pytest.param(
            name, prop, marks=() if (name, prop[0]) in (("lstm", "f"), ("rnn", "b")) else pytest.mark.exhaustive
        )
        for name in NETWORKS
        for prop in ("forward_training", "backward")
    ],
)
def test_a_grid_of_a_few_blocks(name, prop, kernel_engine, checked, monkeypatch):
    """The emulator's 8 blocks hold no layer that one block could not, so the loop is asked for directly."""
    if not kernel_engine.target.cooperative_blocks:
        pytest.skip("no cooperative launch")
    monkeypatch.setattr(persistent, "_in_blocks", cooperative.in_grid)
    (cell, fields), (hidden, dtype) = NETWORKS[name], (75, "f32") if name in ("rnn", "augru") else (43, "f16")
    op = network(cell, hidden, dtype, steps=12, batch=3, prop=prop, **fields)
    assert any(step.cooperative for step in prims.PrimitiveDesc(op, kernel_engine, impl="*resident").plan.launches())
    checked(op, kernel_engine, impl="*resident")


@pytest.mark.gpu
@pytest.mark.parametrize("prop", ["forward_training", "backward"])
@pytest.mark.parametrize(("cell", "hidden", "dtype"), [("vanilla_lstm", 1024, "bf16"), ("vanilla_gru", 701, "f32")])
def test_a_wide_layer_gives_the_same_bits_on_every_run(cell, hidden, dtype, prop):
    pd = prims.PrimitiveDesc(network(cell, hidden, dtype, steps=30, batch=2, prop=prop), "gpu")
    inputs = testing.make_inputs(pd)
    assert testing.check(pd, inputs=inputs)
    assert len({testing.run(pd, **inputs)[pd.op.result].tobytes() for _ in range(5)}) == 1


# Clusters


@pytest.mark.parametrize("prop", ["forward_training", "backward"])
@pytest.mark.parametrize(("hidden", "dtype"), [(40, "f16"), (100, "f32"), (203, "bf16"), (384, "f16")])
@pytest.mark.parametrize("name", NETWORKS)
def test_clusters(name, hidden, dtype, prop, checked, hopper):
    cell, fields = NETWORKS[name]
    assert checked(network(cell, hidden, dtype, batch=19, prop=prop, **fields), hopper, impl="hopper:rnn")


@pytest.mark.hopper
def test_more_clusters_than_the_gpu_holds_give_the_same_bits_on_every_run():
    pd = prims.PrimitiveDesc(network("vanilla_lstm", 512, steps=30, batch=300), "gpu", impl="hopper:rnn")
    inputs = testing.make_inputs(pd)
    assert testing.check(pd, inputs=inputs)
    assert len({testing.run(pd, **inputs)["dst_layer"].tobytes() for _ in range(5)}) == 1
