"""The fusions of a decode step, and the kernels of the kinds that they make."""

import numpy
import pytest

import prims
from prims import ops, testing
from prims.impls.graph.fusions import decode
from prims.impls.indexing.rope import RopeQkvCatchAll, RopeQkvVectorized
from prims.impls.linear.projection import ProjectionCatchAll, StreamedProjection

RNG = numpy.random.default_rng(0)


@pytest.fixture(autouse=True)
def small_matrices_count(monkeypatch):
    monkeypatch.setattr(decode, "_MANY_WEIGHTS", 0)


def normal(*shape):
    return (RNG.standard_normal(shape) / 4).astype("f2")


def kinds(engine, function, *arrays):
    """Those of the plan's steps, once it has given what the calls give one by one."""
    pd = prims.jit(function, engine=engine).primitive_desc(*arrays)
    report = testing.check(pd, inputs=dict(zip(pd.op.inputs, arrays, strict=True)))
    assert report, report.message
    return [step.pd.op.kind for step in pd.plan.schedule.steps]


def mlp(x, scale, gate, up, down):
    return x + ops.gated_mlp(ops.layer_normalization(x, scale, rms=True), gate.T, up.T, down.T)


def test_a_norm_and_a_gated_mlp_of_a_few_rows_are_two_launches(sm90_engine):
    weights = normal(64), normal(128, 64), normal(128, 64), normal(64, 128)
    assert kinds(sm90_engine, mlp, normal(3, 64), *weights) == ["projection"] * 2


def int4(k, columns):
    values = prims.Memory(
        prims.MemoryDesc((k, columns), "s4", "ba"), RNG.integers(256, size=k * columns // 2, dtype="u1")
    )
    return prims.constant(prims.QuantizedWeights(values, abs(normal(k // 128, columns)) / 8))


def test_quantized_products_are_gated_in_one_launch_on_the_weights_that_a_prompt_reads(sm90_engine):
    gate, up, down = int4(256, 256), int4(256, 256), int4(256, 256)

    def block(x):
        y = ops.layer_normalization(x, rms=True)
        return (ops.eltwise(y @ gate, "gelu_tanh") * (y @ up)) @ down

    assert kinds(sm90_engine, block, normal(2, 256)) == ["projection"] * 2
    plans = [prims.jit(block, engine=sm90_engine).primitive_desc(normal(rows, 256)).plan for rows in (2, 99)]
    assert len({pd.desc("weights") for plan in plans for pd in plan.nested() if "weights" in pd.parameters}) == 1


def test_weights_are_read_early_only_behind_a_projection_and_if_the_graph_does_not_compute_them():
    x, w = prims.MemoryDesc((1, 64), "f16"), prims.MemoryDesc((64, 64), "f16", "ba")
    graph = prims.Graph.trace(lambda x, w: x @ w @ w @ ops.eltwise(w, "relu"), x=x, w=w)
    steps = prims.PrimitiveDesc(graph, prims.Target.named("sm_90a")).plan.nested()
    assert [pd.op.is_settled for pd in steps if pd.op.kind == "projection"] == [False, True, False]


def test_the_projection_before_an_attention_fetches_for_a_later_one(sm90_engine, monkeypatch):
    def layer(x, query, cache, output, up):
        return ops.sdpa((x @ query).reshape(1, 1, 1, 64), cache, cache).reshape(1, 64) @ output @ up.T

    monkeypatch.setattr("prims.impls.linear.projection._PIECE_BYTES", 256)
    arrays = normal(1, 64), normal(64, 64).T, normal(1, 1, 5, 64), normal(64, 64).T, normal(200, 64)
    assert kinds(sm90_engine, layer, *arrays) == ["projection", "sdpa", "projection", "projection"]
    steps = prims.jit(layer, engine=sm90_engine).primitive_desc(*arrays).plan.schedule.steps
    assert steps[0].pd.op.upcoming.dims == (200, 64)


@pytest.mark.parametrize(("rows", "target"), [(9, "sm_90a"), (1, "gfx942")])
def test_other_sizes_and_targets_keep_their_kernels(rows, target):
    names = {"x": (rows, 64), "scale": (64,), "gate": (128, 64), "up": (128, 64), "down": (64, 128)}
    graph = prims.Graph.trace(mlp, **{name: prims.MemoryDesc(dims, "f16") for name, dims in names.items()})
    assert "projection" not in [
        pd.op.kind for pd in prims.PrimitiveDesc(graph, prims.Target.named(target)).plan.nested()
    ]


def append(qkv, cos, sin, positions, slots, keys, values, *, returns_keys=False, **quantized):
    q, k = (ops.rope(part, cos, sin, positions=positions) for part in (qkv[:, :4], qkv[:, 4:6]))
    ops.scatter(qkv[:, 6:], slots, out=values, **quantized)
    ops.scatter(k, slots, out=keys, **quantized)
    return (q, k) if returns_keys else q


@pytest.mark.parametrize(
    ("tokens", "options"),
    [(5, {}), (40, {"returns_keys": True, "attr": prims.Attr(scales={"dst": prims.Scale()}), "dst_scale": 0.25})],
)
def test_rope_and_the_cache_share_a_launch(kernel_engine, tokens, options):
    """Some slots repeat, and some are negative."""
    cache = normal(12, 2, 256).astype(prims.MemoryDesc((), "f8_e4m3" if options else "f16").dtype.numpy)
    indices = RNG.integers(9, size=tokens), RNG.integers(-2, 12, tokens)
    arrays = normal(tokens, 8, 256), normal(9, 8), normal(9, 8), *indices, cache, cache.copy()
    assert kinds(kernel_engine, lambda *args: append(*args, **options), *arrays) == ["rope_qkv"]


def test_a_rotation_of_a_rotation_and_a_second_write_to_one_cache_stay_apart(kernel_engine):
    def twice(x, cos, sin, slots, cache):
        ops.scatter(ops.rope(ops.rope(x, cos, sin), cos, sin), slots, out=cache)
        ops.scatter(x, slots[::-1], out=cache)

    arrays = normal(3, 2, 16), normal(3, 8), normal(3, 8), numpy.array([4, 0, 1]), normal(5, 2, 16)
    assert kinds(kernel_engine, twice, *arrays) == ["rope", "rope_qkv", "scatter"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("impl", [StreamedProjection, ProjectionCatchAll, RopeQkvVectorized, RopeQkvCatchAll])
def test_conformance(sm90_engine, impl):
    testing.check_impl(impl, sm90_engine, count=12)
