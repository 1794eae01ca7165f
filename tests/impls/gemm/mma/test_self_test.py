"""The first-use self-test, with the emulator standing in for hardware that has never been tried."""

import dataclasses
import warnings

import numpy as np
import pytest

import prims
from prims import MemoryDesc
from prims.dispatch import blocklist, self_test
from prims.dispatch.cache import primitive_cache
from prims.impls.conv.implicit_gemm.mma import Convolution
from prims.impls.gemm.mma import self_test as trials
from prims.impls.gemm.mma.matmul import Matmul
from prims.impls.gemm.mma.preshuffled import Preshuffled
from prims.runtime import disk_cache
from prims.testing import check

ENGINE = "emulator:gfx942"
OP = prims.Matmul(MemoryDesc((5, 64), "f16"), MemoryDesc((64, 24), "f16", "any"))
SWAPPED_LANES = ("arch/mma_atoms.cuh", "slot / 4 * 8 + lane / kSize * 4", "slot / 4 * 8 + (lane / kSize ^ 1) * 4")


def new_process():
    primitive_cache.clear()
    self_test._passed.clear()
    blocklist._failed_here.clear()
    blocklist._failure_on_disk.cache_clear()


@pytest.fixture
def executions(monkeypatch):
    """Makes the emulator unproven, with a disk of its own for the outcomes. Lists what the self-test executes."""
    disk, seen = {}, []
    cache = {"load": disk.get, "store": disk.__setitem__, "make_key": disk_cache.make_key, "folder": lambda: "CACHE"}
    for module in (self_test, blocklist):
        monkeypatch.setattr(module, "disk_cache", type("Cache", (), {k: staticmethod(v) for k, v in cache.items()}))
    monkeypatch.setattr(trials, "is_proven", lambda target: False)
    execute = self_test._execute
    monkeypatch.setattr(self_test, "_execute", lambda pd, *rest: seen.append(pd.impl_name) or execute(pd, *rest))
    new_process()
    yield seen
    new_process()


def test_only_real_hardware_other_than_hopper_is_tested():
    def has_trial(target):
        return trials.trial_for(prims.PrimitiveDesc(OP, target, impl="mma:*")) is not None

    targets = [prims.Target.named(arch) for arch in ("sm_80", "sm_90a", "sm_120", "gfx942", "gfx1201")]
    assert [has_trial(target) for target in targets] == [True, False, True, True, True]
    assert not has_trial(dataclasses.replace(targets[0], engine="emulator"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_every_trial_is_accepted_by_the_atom_that_it_is_for(arch):
    target = prims.Target.named(arch)
    for impl in [impl for impl in (Preshuffled(), Matmul(), Convolution()) if not impl.why_not_on(target)]:
        for op, attr in impl.examples(target):
            trial = impl.self_test(prims.PrimitiveDesc(op, target, attr, impl=impl.name))
            tried = prims.PrimitiveDesc(trial.op, target, trial.attr, impl=trial.impl)
            assert tried.impl_name == impl.name
            assert impl.self_test(tried) == trial


def test_a_pass_is_remembered_on_disk(executions):
    with warnings.catch_warnings(action="error"):
        assert prims.Primitive(prims.PrimitiveDesc(OP, ENGINE)).impl_name == "mma:preshuffled"
    assert executions == ["mma:preshuffled", "reference:matmul"]
    new_process()
    assert prims.Primitive(prims.PrimitiveDesc(OP, ENGINE)).impl_name == "mma:preshuffled"
    assert len(executions) == 2


def test_a_convolution_proves_itself_too(executions):
    op = prims.Convolution(MemoryDesc((1, 16, 4), "s8", "nwc"), MemoryDesc((16, 16, 1), "s8", "any"))
    assert prims.Primitive(prims.PrimitiveDesc(op, "emulator:gfx1100")).impl_name == "mma:conv"
    assert executions == ["mma:conv", "reference:conv"]


def test_after_a_failure_the_next_one_runs_on_the_same_layouts(executions, with_fault):
    pd = prims.PrimitiveDesc(OP, ENGINE)
    with with_fault(*SWAPPED_LANES), pytest.warns(prims.SelfTestWarning) as caught:
        primitive = prims.Primitive(pd)
    assert [str(warning.message).split()[0] for warning in caught] == ["mma:preshuffled", "mma:matmul"]
    assert "values of dst wrong" in str(caught[0].message)
    assert (pd.impl_name, primitive.impl_name) == ("mma:preshuffled", "generic:matmul_tiled")

    x, w = (
        np.arange(5 * 64, dtype=np.float16).reshape(5, 64) % 3,
        np.arange(64 * 24, dtype=np.float16).reshape(64, 24) % 5,
    )
    packed = prims.ops.reorder(w, pd.desc("weights"))
    np.testing.assert_array_equal(primitive.execute(src=x, weights=packed)["dst"], x @ w)

    new_process()
    with warnings.catch_warnings(action="error"):
        later = prims.PrimitiveDesc(OP, ENGINE)
        assert later.impl_name == prims.Primitive(pd).impl_name == "generic:matmul_tiled"
        assert check(later)
    assert later.explain().count("failed its self-test") == 2
    assert prims.PrimitiveDesc(OP, "emulator:gfx950").impl_name == "mma:preshuffled"


def test_a_kernel_that_does_not_compile_fails_its_self_test(executions, with_fault):
    with (
        with_fault("gemm/mma/contraction.cu", "using Word =", "#error no such builtin\nusing Word ="),
        pytest.warns(prims.SelfTestWarning, match="could not compile"),
    ):
        assert prims.Primitive(prims.PrimitiveDesc(OP, "emulator")).impl_name == "generic:matmul_tiled"


def test_a_trial_may_leave_its_weights_layout_to_the_implementation(executions):
    op = prims.Matmul(MemoryDesc((19, 128), "f16"), MemoryDesc((128, 32), "f16", "any"), dst_dtype="f32")
    assert prims.PrimitiveDesc(op, ENGINE).desc("weights").blocks
    assert self_test._run(trials.Trial(op, prims.Attr(), "mma:preshuffled"), prims.Engine(ENGINE)) is None
