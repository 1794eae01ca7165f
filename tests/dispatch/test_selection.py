import pickle

import numpy
import pytest

import prims
from prims import Attr, InvalidArguments, MemoryDesc, Plan, Primitive, PrimitiveDesc, Unimplemented
from prims.dispatch import registry

RELU = prims.Eltwise(MemoryDesc((2, 3), "f32"), "relu")
X = numpy.array([[1, -2, 3], [-4, 5, -6]], "f4")


def chain(pd):
    return [] if pd is None else [pd.instance_name, *chain(pd.next_impl())]


def declines(self, op, attr, target):
    prims.require(op.src.dtype.name == "f16", "src is {}, needs f16", op.src.dtype)


@pytest.fixture
def tiled(add_impl):
    def instances(self, op, attr, target):
        for name, scratch in (("big", 256), ("small", 64), ("none", 0)):
            yield Plan([], scratchpad_bytes=scratch, name=name)

    add_impl("t:tiled", lambda self, *problem: next(self.instances(*problem)), instances=instances)


def test_first_to_accept_runs(add_impl):
    add_impl("t:c", fills=3), add_impl("t:b", fills=2), add_impl("t:a", declines)
    pd = PrimitiveDesc(RELU, "cpu")
    assert chain(pd) == ["t:b", "t:c", "reference:eltwise"]
    assert [Primitive(each).execute(src=X)["dst"][0, 0] for each in pd.alternatives()] == [2, 3, 1]


def test_explain_gives_every_verdict_with_its_values(add_impl):
    add_impl("t:a", declines), add_impl("t:b"), add_impl("t:c", engines=("gpu",)), add_impl("t:d")
    lines = {" ".join(line.split()) for line in PrimitiveDesc(RELU, "cpu", skip="t:d").explain().splitlines()}
    assert lines >= {
        *("src 2x3:f32:ab dst 2x3:f32:ab", "t:a declined src is f32, needs f16", "t:b chosen"),
        *("t:c not offered runs on gpu engines, not on cpu", "t:d excluded skip='t:d'"),
        "reference:eltwise also accepts",
    }


def test_unimplemented_lists_every_refusal(add_impl):
    add_impl("t:a", declines)
    with pytest.raises(Unimplemented, match=r"(?s)t:a .*needs f16.*reference:eltwise .*skip="):
        PrimitiveDesc(RELU, "cpu", skip="reference:*")


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"impl": "t:*"}, ["t:a", "t:b"]),
        ({"impl": "reference:*, t:b"}, ["t:b", "reference:eltwise"]),
        ({"impl": ["t:?"], "skip": ("t:a",)}, ["t:b"]),
        ({"skip": "t:*"}, ["reference:eltwise"]),
    ],
)
def test_impl_and_skip_hold_for_the_whole_walk(add_impl, limits, expected):
    add_impl("t:a"), add_impl("t:b")
    pd = PrimitiveDesc(RELU, "cpu", **limits)
    assert chain(pd) == [each.impl_name for each in pd.alternatives()] == expected


def test_before_and_after_place_a_plugin(add_impl):
    add_impl("t:z"), add_impl("t:y", after="reference:*"), add_impl("t:x", after="reference:*")
    add_impl("t:b", before="reference:*"), add_impl("t:a", before="reference:*"), add_impl("t:0", after="t:a")
    assert chain(PrimitiveDesc(RELU, "cpu")) == ["t:z", "t:a", "t:0", "t:b", "reference:eltwise", "t:x", "t:y"]


def test_instances_are_chosen_by_name_and_by_scratchpad(tiled):
    def chosen(attr=None, **limits):
        return PrimitiveDesc(RELU, "cpu", attr, **limits).instance_name

    assert chosen() == "t:tiled/big"
    assert chosen(impl="t:tiled/none") == chosen(impl="t:*/n*") == chosen(Attr(max_scratchpad=0)) == "t:tiled/none"
    assert chosen(skip="t:tiled/big") == chosen(Attr(max_scratchpad=255)) == "t:tiled/small"
    assert [pd.scratchpad_bytes for pd in PrimitiveDesc(RELU, "cpu").alternatives()] == [256, 64, 0, 0]
    with pytest.raises(Unimplemented, match="no instance of it"):
        chosen(impl="t:tiled/huge")
    with pytest.raises(Unimplemented, match="needs 256 bytes of scratchpad, but the limit is 8"):
        chosen(Attr(max_scratchpad=8), impl="t:tiled/big")


def test_an_implementation_sees_only_what_it_declares(add_impl):
    add_impl("t:plain"), add_impl("t:steady", attrs=("deterministic",))
    assert PrimitiveDesc(RELU, "cpu", Attr(fpmath="tf32")).impl_name == "t:plain"
    assert PrimitiveDesc(RELU, "cpu", Attr(deterministic=True)).impl_name == "t:steady"
    assert PrimitiveDesc(RELU, "cpu", Attr([prims.post_ops.Eltwise("abs")])).impl_name == "reference:eltwise"
    assert PrimitiveDesc(prims.Eltwise(MemoryDesc((0,), "f32"), "relu"), "cpu").impl_name == "reference:eltwise"


def test_a_target_dispatches_with_no_gpu_but_cannot_run(add_impl):
    add_impl("t:amd", lambda *_: Plan([]), engines=("gpu",), archs=("gfx9*",))
    assert PrimitiveDesc(RELU, prims.Target.named("gfx942")).impl_name == "t:amd"
    pd = PrimitiveDesc(RELU, prims.Target.named("sm_80"))
    assert pd.refusals[0].reason == "runs on gfx9*, not on sm_80"
    with pytest.raises(InvalidArguments, match="needs an Engine"):
        Primitive(pd)


def test_a_plugin_that_raises_costs_one_warning(add_impl, recwarn):
    add_impl("t:broken", lambda *_: 1 / 0)
    for _ in range(2):
        assert "ZeroDivisionError" in PrimitiveDesc(RELU, "cpu").explain()
    assert [warning.category for warning in recwarn] == [prims.PluginWarning]


def test_every_list_ends_in_a_catch_all_and_a_reference():
    for key, entries in registry.all_lists().items():
        *_, catch_all, reference = (entry.load() for entry in entries if not entry.is_plugin)
        assert catch_all.catch_all and "gpu" in catch_all.engines and "cpu" in reference.engines, key


def test_pickling_keeps_the_choice(tiled):
    first = PrimitiveDesc(RELU, "cpu")
    for pd in (first, first.next_impl(), *first.alternatives()):
        copy = pickle.loads(pickle.dumps(pd))
        assert (copy.op, copy.engine, chain(copy)) == (RELU, pd.engine, chain(pd))
    primitive = pickle.loads(pickle.dumps(Primitive(first.next_impl())))
    assert primitive.execute(src=X)["dst"].tolist() == [[1, 0, 3], [0, 5, 0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PrimitiveDesc(X, "cpu"), "takes an operation"),
        (lambda: PrimitiveDesc(RELU, Attr()), "engine is named by text"),
        (lambda: PrimitiveDesc(RELU, "cpu", {"fpmath": "tf32"}), "dict"),
        (lambda: PrimitiveDesc(RELU, "tpu"), "unknown engine"),
        (lambda: PrimitiveDesc(RELU, "cpu", impl=3), "name pattern"),
        (lambda: PrimitiveDesc(RELU, "cpu").desc("scr"), "Did you mean 'src'"),
        (lambda: Primitive(RELU), "takes a prims.PrimitiveDesc"),
        (lambda: prims.register(int), "not a subclass"),
    ],
)
def test_bad_request_names_its_fault(make, message):
    with pytest.raises(InvalidArguments, match=message):
        make()
