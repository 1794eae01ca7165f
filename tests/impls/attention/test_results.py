"""The attention kernels against the reference."""

import numpy as np
import pytest

import prims
from prims import Attr, Scale, ZeroPoint, post_ops, testing
from prims.dispatch import self_test
from prims.impls.attention.mma import trial

D = prims.MemoryDesc
PASSES = ["forward_training", "backward"]


def some(always, rest):
    return always + [
        pytest.param(*case if isinstance(case, tuple) else (case,), marks=pytest.mark.exhaustive) for case in rest
    ]


def problem(heads, lengths, size, dtype="f16", *, value_size=None, kv_dtype=None, layout=None, mask=None, **fields):
    """`heads` is (B, H, Hkv), and `lengths` is (Sq, Skv)."""
    (batch, query_heads, kv_heads), (queries, keys) = heads, lengths
    return prims.Sdpa(
        D((batch, query_heads, queries, size), dtype, layout),
        D((batch, kv_heads, keys, size), kv_dtype or dtype, layout),
        D((batch, kv_heads, keys, value_size or size), kv_dtype or dtype, layout),
        mask and D.parse(mask),
        **fields,
    )


@pytest.fixture
def check(exhaustive):
    def run(op, engine, attr=None, impl="mma:*", **options):
        return testing.assert_correct(op, engine, attr, impl=impl, **{"every_instance": exhaustive} | options)

    return run


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("arch", "dtype", "fpmath", "prop"),
    some(
        [
            ("sm_80", "bf16", "strict", "backward"),
            ("sm_80", "f32", "strict", "forward_training"),
            ("sm_80", "f32", "tf32", "forward_training"),
            ("gfx942", "f16", "strict", "backward"),
            ("gfx1100", "f16", "strict", "forward_training"),
            ("gfx1201", "bf16", "strict", "forward_training"),
        ],
        [
            (arch, dtype, "strict", prop)
            for arch in ("sm_89", "gfx90a", "gfx950", "gfx1100", "gfx1201")
            for dtype in ("f16", "f32")
            for prop in PASSES
        ],
    ),
)
def test_every_atom_with_a_mask_and_dropout(arch, dtype, fpmath, prop, check):
    op = problem((1, 4, 2), (77, 171), 40, dtype, value_size=24, mask="77x171:f32", causal="bottom_right", prop=prop)
    check(op, f"emulator:{arch}", Attr(dropout=True, fpmath=fpmath))


def test_every_forward_instance(kernel_engine, check):
    op = problem((2, 3, 1), (70, 333), 32, layout="acbd", causal="bottom_right")
    assert len(check(op, kernel_engine, every_instance=True)) == 4


@pytest.mark.parametrize("lengths", [(1, 1000), (3, 700)])
def test_split_kv_is_combined(kernel_engine, lengths, check):
    op = problem((1, 4, 2), lengths, 32, causal="bottom_right", mask=f"{lengths[1]}:bool", prop="forward_training")
    attr = Attr([post_ops.Eltwise("relu")])
    assert [launch.entry for launch in prims.PrimitiveDesc(op, kernel_engine, attr).plan.launches()] == [
        "sdpa",
        "combine",
    ]
    check(op, kernel_engine, attr, "hopper:*,mma:*")


@pytest.mark.parametrize(
    ("kv_dtype", "group", "size"),
    some([("s4", 16, 32), ("u8", 4, 32), ("u4", 32, 352)], [("s8", 32, 32), ("u4", 32, 32), ("f8_e4m3", 32, 32)]),
)
def test_quantized_keys_and_values(kernel_engine, kv_dtype, group, size, check):
    form = {"axes": (0, 1, 2, 3), "groups": (1, 1, 1, group)}
    zero_points = {"keys": ZeroPoint(**form, dtype=kv_dtype)} if kv_dtype.startswith("u") else None
    attr = Attr(scales={"keys": Scale(**form, dtype="f16"), "values": Scale((2,))}, zero_points=zero_points)
    check(problem((1, 4, 2), (2, 150), size, kv_dtype=kv_dtype), kernel_engine, attr)


@pytest.mark.parametrize("prop", some(["forward_inference"], ["backward"]))
def test_the_largest_head_in_one_slice(kernel_engine, prop, check):
    check(problem((1, 1, 1), (20, 50), 256, "bf16", causal="top_left", prop=prop), kernel_engine)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("arch", "dtype", "size", "value_size", "prop"),
    some(
        [
            ("sm_90a", "bf16", 576, 520, "forward_training"),
            ("sm_90a", "f16", 328, 600, "backward"),
            ("sm_80", "bf16", 328, 264, "backward"),
            ("gfx942", "f16", 520, 328, "forward_training"),
        ],
        [
            (arch, dtype, *sizes, prop)
            for arch in ("sm_90a", "sm_80", "gfx942", "gfx1100", "gfx1201")
            for dtype in ("f16", "f32")
            for sizes in ((512, 512), (296, 312), (576, 40), (24, 700))
            for prop in PASSES
        ],
    ),
)
def test_wide_heads(arch, dtype, size, value_size, prop, check):
    """The forward pass splits the keys too."""
    lengths = (40, 90) if prop == "backward" else (40, 290)
    op = problem((1, 2, 1), lengths, size, dtype, value_size=value_size, mask=f"{lengths[1]}:f32", prop=prop)
    check(op, f"emulator:{arch}", Attr(dropout=True), "hopper:*,mma:*")


@pytest.mark.parametrize("lengths", [(70, 90), (2, 1100)], ids=["prompt", "decode"])
def test_without_inf_as_zero_a_query_that_sees_no_key_gives_nan(sm90_engine, lengths, check):
    op = problem((1, 2, 1), lengths, 64, mask=f"{lengths[0]}x1:bool", inf_as_zero=False)
    is_seen = np.arange(lengths[0])[:, None] != 1
    for impl in ("hopper:*", "mma:*", "generic:*"):
        dst = testing.run(prims.PrimitiveDesc(op, sm90_engine, impl=impl), queries=1, keys=1, values=1, mask=is_seen)
        np.testing.assert_array_equal(dst["dst"][0, 1], np.where(is_seen, np.ones(64), np.nan))
        check(op, sm90_engine, impl=impl)


def test_huge_scores_and_masks_do_not_overflow(kernel_engine):
    op = problem((1, 1, 1), (2, 200), 8, mask="2x200:f32")
    keys, values = np.linspace(1, 60000, 200)[:, None], np.arange(200)[:, None]
    mask = np.array([[0], [np.finfo(np.float32).min]])
    for pd in prims.PrimitiveDesc(op, kernel_engine, skip="*/*_unaligned,*/*128x*,*/*64x*_w*").alternatives():
        found = testing.run(pd, queries=[[60000], [0]], keys=keys, values=values, mask=mask)["dst"]
        assert found[0, 0, :, 0].tolist() == [199, 99.5], pd.instance_name


@pytest.mark.parametrize("impl", ["generic:*", "mma:*"])
def test_random_problems(kernel_engine, impl, check, exhaustive):
    for op, attr, _ in testing.problems("sdpa", 60 if exhaustive else 2, seed=3, dtypes=["f16", "f32", "s8", "u4"]):
        try:
            check(op, kernel_engine, attr, impl)
        except prims.Unimplemented:
            assert impl != "generic:*"


@pytest.mark.parametrize("prop", PASSES)
def test_the_catch_all_with_spans_and_dropout(prop, check):
    op = problem((1, 2, 1), (3, 5), 600, "f64", value_size=520, mask="3x5:bool", prop=prop)
    check(op, "emulator:gfx942", Attr(dropout=True), "generic:*")


def test_hard_cases(kernel_engine, check, exhaustive):
    """In the emulator, CI takes the small f16 cases, and gives the FlashAttention kernels only those of inference."""
    is_thorough = exhaustive or kernel_engine.kind == "gpu"
    for op, attr, inputs in testing.hard_cases("sdpa"):
        if is_thorough or (op.queries.dtype.name == "f16" and op.queries.size < 10_000):
            impl = "*" if is_thorough or (op.is_forward and op.workspace is None) else "generic:*"
            check(op, kernel_engine, attr, impl, inputs=inputs)


@pytest.mark.parametrize(("arch", "dtype"), some([("gfx942", "bf16")], [("sm_80", "f32"), ("gfx1100", "f16")]))
def test_the_self_test_is_exact(arch, dtype):
    assert self_test._run(trial(D((), dtype).dtype, "strict"), prims.Engine(f"emulator:{arch}")) is None


@pytest.mark.parametrize("prop", PASSES)
@pytest.mark.parametrize(
    ("size", "value_size", "mask", "attr"),
    [
        (64, 64, None, None),
        (128, 128, None, None),
        (80, 40, None, Attr([post_ops.Eltwise("relu")])),
        (192, 128, "333:bool", None),
        (256, 256, None, None),
        (320, 320, None, None),
        (512, 512, None, None),
        (576, 512, "333:bool", Attr(dropout=True)),
        (64, 520, None, Attr([post_ops.Eltwise("relu")])),
        (128, 128, "301x333:bf16", Attr(dropout=True)),
    ],
)
def test_every_hopper_instance(prop, size, value_size, mask, attr, check, hopper):
    for heads, causal in (((2, 6, 2), "bottom_right"), ((1, 1, 1), None)):
        fields = {"value_size": value_size, "mask": mask, "causal": causal, "prop": prop, "layout": "acbd"}
        check(problem(heads, (301, 333), size, "bf16", **fields), hopper, attr, "hopper:*", every_instance=True)


@pytest.mark.hopper
@pytest.mark.parametrize("prop", PASSES)
@pytest.mark.parametrize(("lengths", "causal"), [((640, 640), "top_left"), ((400, 130), "bottom_right")])
def test_blocks_that_take_many_tiles(prop, lengths, causal, check):
    check(problem((9, 40, 20), lengths, 64, "bf16", causal=causal, prop=prop), "gpu", impl="hopper:*")
