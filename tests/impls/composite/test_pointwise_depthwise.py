import pytest

import prims
from prims import MemoryDesc, testing
from prims.harness import read_problems
from prims.impls.composite.pointwise_depthwise import Fused, OneByOne

CHANNELS_LAST = "--conv --stag=axb --dtag=axb"
SCALES = "--attr-scales=src:common:1+wei:per_oc+dst:common:1+attr_post_op_dw_wei:per_oc+attr_post_op_dw_dst:common:1"
LINES = {
    "sm_80": "--dt=f16 --attr-post-ops=add:f32:per_tensor:axb+dw:k3s1p1:f16+sum+relu mb2ic24oc72ih19iw9kh1kw1",
    "gfx942": f"--dt=u8:s8:u8 {SCALES} --attr-post-ops=relu+dw:k5s2p1:s8 mb1ic80oc36ih11iw14kh1kw1",
    "gfx1100": "--dt=bf16 --attr-post-ops=linear:2:1+dw:k3s2p0 mb1ic8oc8ih8kh1",
}


@pytest.mark.parametrize("target", LINES)
def test_the_fused_kernel(target, exhaustive):
    op, attr = read_problems([f"{CHANNELS_LAST} {LINES[target]}"])[0].problem()
    testing.assert_correct(op, f"emulator:{target}", attr, impl=Fused.name, every_instance=exhaustive)


@pytest.mark.exhaustive
@pytest.mark.parametrize("impl", [Fused, OneByOne])
def test_random_problems(impl):
    testing.check_impl(impl, count=12)


def test_the_reference_is_within_its_own_rule():
    for op, attr, _ in testing.problems("pointwise_depthwise", 30):
        testing.assert_correct(op, "cpu", attr)


def test_the_rule_sees_padding_that_holds_the_first_bias():
    tensors = [MemoryDesc(dims, "f16") for dims in ((1, 8, 4, 4), (8, 8, 1, 1), (8, 1, 3, 3), (8,))]
    pd = prims.PrimitiveDesc(prims.PointwiseDepthwise(*tensors, padding=1), "cpu")

    def padded_first(primitive, t):
        middle = prims.ops.convolution(t["src"], t["weights"], t["bias"], padding=1)
        return {"dst": prims.ops.convolution(middle, t["depthwise_weights"], groups=8)}

    assert not testing.Checker(pd).check(pd, execute=padded_first)


def test_a_large_middle_stays_on_chip_and_its_chunks_share_a_block():
    small, large = (
        read_problems([f"{CHANNELS_LAST} --dt=f16 --attr-post-ops=dw:k3s2p1:f16 mb{n}ic8oc136ih{size}kh1"])[0].problem()
        for n, size in ((450, 2), (300, 28))
    )
    chosen = [prims.PrimitiveDesc(op, prims.Target.named("sm_90a"), attr).impl_name for op, attr in (small, large)]
    assert chosen == ["nested:pointwise_depthwise", Fused.name]
    pd = prims.PrimitiveDesc(small[0], "emulator:sm_80", small[1], impl=Fused.name)
    assert next(pd.plan.launches()).grid in (450, (450,)) and testing.check(pd)


def test_a_misaligned_pointer_falls_back_to_two_convolutions():
    op, attr = read_problems([f"{CHANNELS_LAST} --dt=f16 --attr-post-ops=dw:k3s1p1 mb300ic8oc136ih28kh1"])[0].problem()
    pd = prims.PrimitiveDesc(op, prims.Target.named("sm_90a"), attr)
    assert pd.impl_name == Fused.name != pd.for_addresses(dict.fromkeys(pd.parameters, 0) | {"src": 2}).impl_name
