"""The references against real oneDNN, on the same bytes in and comparing the raw bytes out, padding included."""

import contextlib
import importlib.util
import json
import re
from collections import Counter
from pathlib import Path

import numpy
import pytest

import prims
from prims import testing
from prims.harness import read_problems
from prims.harness.readers.benchdnn import DRIVERS
from prims.harness.readers.problems import Problems
from prims.harness.selection import sample
from prims.kinds.cases import case_line, from_case, to_case
from prims.kinds.catalog import BUILT_IN
from prims.memory import MemoryDesc, host
from prims.memory.rounding import convert, limits

spec = importlib.util.spec_from_file_location("dnnl_calls", Path(__file__).with_name("dnnl_calls.py"))
spec.loader.exec_module(dnnl := importlib.util.module_from_spec(spec))

CPU = prims.Engine("cpu")
KINDS = [kind for kind in BUILT_IN if hasattr(dnnl.Calls, kind)]
STOCK = Path(__file__).parents[3] / "shared" / "benchdnn_inputs"
LINES = [
    "--reorder --sdt=f32 --ddt=f32,s8 --stag=abx,aBx8b --dtag=ABcd4b16a4b,ABcd16b16a,aBx16b,cdba 19x21x2x3",
    "--reorder --sdt=f32 --ddt=s4,u4 --dtag=abx,bax 2x6x2x2",
    "--reorder --sdt=u8 --ddt=s8 --attr-scales=src:per_dim_1+dst:common:2 --attr-zero-points=src:common:1+dst:common:2 "
    "--attr-post-ops=,sum:0.5 2x5x3",
    "--eltwise --tag=aBx16b --alg=exp,logistic --dir=FWD_D,BWD_D 2x3x2x2",
    "--eltwise --alg=soft_relu,swish,hardswish,hardsigmoid,pow,clip,clip_v2_dst --alpha=-0.5 --beta=2 --dir=BWD_D 3x17",
    "--concat --stag=aBx8b --dtag=aBx8b 2x3x2:2x7x2:2x1x2",
    "--binary --sdt=s8:u8 --ddt=s8 --alg=div,sub,select --attr-scales=,src:common:1+src1:common:1 4x5x6:4x1x6",
    "--conv --stag=aBx8b --dtag=aBx8b --dir=FWD_B,BWD_D,BWD_WB g2ic6oc10ih9oh3kh2sh3dh1ph0 ic3iw56oc4ow28kw1sw2",
    "--conv --dt=u8:s8:s8 --attr-scales=src:common:1+wei:per_oc+dst:common:2 --attr-post-ops=sum:0.5:3+prelu:per_oc "
    "--attr-zero-points=src:per_dim_1+dst:common:1 g2ic4oc6ih5kh3ph1",
    "--deconv --dir=FWD_B,BWD_D,BWD_WB g2ic4oc6ih4oh8kh3sh2 ic3iw4oc5kw3dw1pw1",
    "--ip --stag=axb --wtag=abx --dir=FWD_B,BWD_D,BWD_WB ic3ih2oc5",
    "--matmul --bia-dt=f32 --bia_mask=2,5 --attr-post-ops=add:f32:per_oc,prelu:6 3x4x5:1x5x6",
    "--reorder --sdt=f32 --ddt=f4_e2m1 --dtag=abx,bax 2x6x2x2",
    "--reorder --sdt=f4_e2m1 --ddt=f32 --stag=abx,bax 2x6x2x2",
    "--matmul --dt=f32:s8:f32 --attr-scales=wei:mx:e8m0:32x1,wei:3:f8_e4m3:16x1 4x64:64x6",
    "--matmul --dt=f32:f32:f8_e4m3,f32:f32:f4_e2m1 --attr-post-ops=,linear:3,linear:100 "
    "--attr-scales=dst:mx:e8m0:1x32,dst:dynamic_fp:f8_e4m3:1x16 6x32:32x64",
    "--matmul --dt=s8:u8:f32 --attr-scales=src:per_ocic:f32:1x32 --attr-zero-points=wei:per_oc:u8,wei:per_ocic:u8:64x1 "
    "--attr-precomputed-reductions=src:per_tensor:s32:1x32 4x128:128x6",
    "--reduction --alg=norm_lp_max,norm_lp_sum,norm_lp_power_p_max,norm_lp_power_p_sum --p=3 --eps=9 3x4x5:3x1x5",
    "--softmax --dir=FWD_I --sdt=s8 --ddt=f32 --attr-scales=src:common:2+dst:common:2 --attr-post-ops=linear:2:1 3x5",
    "--lnorm --dir=FWD_I --dt=s8:f32 --flags=CH --attr-scales=src:common:2 --attr-post-ops=add:f32:per_oc 2x3x6",
    "--lnorm --dir=FWD_D,BWD_DW --flags=CH,GCH,CM,GCM --stat_tag=ba 2x3x6",
    "--gnorm --dir=FWD_I --dt=u8:s8 --flags=CH --attr-scales=src:common:2+dst:common:2 g2ic6iw5",
    "--bnorm --tag=aBx8b --dir=FWD_D,BWD_DW --flags=CH,GCH,CHR ic3ih4",
    "--lrn --alg=across,within --dir=FWD_D,BWD_D ic7ih5ls4alpha0.5k2 ic3ls3alpha1",
    "--pool --alg=max,avg_p,avg_np --dir=FWD_D,BWD_D ic2iw7ow3kw3sw3pw0 ic2ih7kh2dh1ph1",
    "--resampling --alg=nearest,linear --dir=FWD_D,BWD_D ic2iw4ow2 ic2ih5oh7iw7ow3",
    "--shuffle --group=2 --dir=FWD_D,BWD_D 2x6x3",
    "--prelu --dir=FWD_D,BWD_DW 2x3x4:1x3x1 2x3x4:2x1x4",
    "--rnn --prop=FWD_I,BWD_DW --alg=vanilla_rnn,vanilla_gru,lbr_gru --direction=right2left,concat,sum l2t3sic4",
    "--rnn --prop=FWD_I,BWD_DW --alg=vanilla_augru,lbr_augru t3sic4slc5",
    "--rnn --prop=FWD_I,BWD_DW --alg=vanilla_lstm --with-peephole=true --with-projection=true t3sic4slc5dhc6dic4",
]
FILLER = 0x3C  # a modest number in every type
UNCOMMON_FLOATS = re.compile(r"\b(f64|b?f16|f8_\w+)\b")  # for which oneDNN has kernels only on some processors
STEPS = {"f64": 0, "f32": 0, "f16": 2.0**-10, "bf16": 2.0**-7, "f8_e4m3": 2.0**-3, "f8_e5m2": 2.0**-2}
STEPS |= {"f4_e2m1": 0, "e8m0": 0}


def passes_of(op, attr):
    """A backward pass comes after the forward one that gives it its workspace, statistics and results."""
    if op.kind == "rnn":  # oneDNN takes only row-major weights
        op, _ = from_case(json.loads(case_line(op).replace(":any", "")))
        names = [name for name in op.tensors() if "weights" in name]
        op = op.with_tensors({name: op.tensors()[name].with_format("row_major") for name in names})
    pd = prims.PrimitiveDesc(op, CPU, attr)
    if op.is_forward:
        return [pd]
    concrete = {name.removeprefix("diff_"): p.desc for name, p in pd.parameters.items() if name in op.tensors()}
    fields = {key: value for key, value in to_case(op).items() if not key.startswith("diff_")}
    fields |= {name: str(desc) for name, desc in concrete.items() if ":any" in str(fields.get(name))}
    dnnl.need(not any(desc.may_overlap_itself for desc in concrete.values()))  # some are the forward pass's outputs
    forward, _ = from_case(fields | {"prop": "forward_training"})
    return [prims.PrimitiveDesc(forward, CPU), pd]


def inputs_of(pd):
    """The checker's data, kept away from what oneDNN itself gets wrong."""
    op, inputs, rng = pd.op, testing.make_inputs(pd), numpy.random.default_rng(0)
    if op.kind == "deconvolution" and "weights" in inputs and op.weights.dtype.name == "s8":
        inputs["weights"] = inputs["weights"] // 2  # with no VNNI, it saturates pairs of products in 16 bits
    if op.kind.endswith("normalization"):
        for name in [name for name in ("src", "diff_dst") if name in inputs and pd.desc(name).dtype.is_float]:
            inputs[name] = convert(rng.normal(0.5, 1, op.src.dims), pd.desc(name).dtype)  # so that little cancels
    if getattr(op, "rms", False) and op.prop != "forward_inference":
        # Its RMS gradient subtracts the mean of scale * diff_dst as if the forward pass had, so that is made 0.
        dnnl.need(op.channels % 2 == 0)
        for name, signs in (("scale", [1, 1]), ("diff_dst", [1, -1])):
            if name in inputs:
                pairs = inputs[name][..., ::2, None].astype("f8") * signs
                inputs[name] = convert(pairs.reshape(inputs[name].shape), pd.desc(name).dtype)
    if "attention" in inputs and op.prop != "forward_inference":
        inputs["attention"] = inputs["attention"] * 0  # with any other, its AUGRU gradients fail a finite difference
    if op.kind == "pooling" and op.alg == "max" and pd.attr.post_ops:  # they would blur the difference allowed below
        dnnl.need(all(max(pair) < extent for pair, extent in zip(op.padding, op.extents, strict=True)))
    # With no spatial dims, its group normalization counts each term of the parameters' gradients C times.
    dnnl.need(not (op.kind == "group_normalization" and op.prop == "backward" and op.src.ndim == 2))
    return inputs


def memories_of(pds):
    memories = {}
    for pd in pds:
        inputs = inputs_of(pd)
        for name, parameter in pd.parameters.items():
            if name not in memories:
                memory = memories[name] = prims.Memory.empty(parameter.desc, CPU)
                memory.raw()[:] = FILLER if parameter.desc.is_plain else 0
                if name in inputs:
                    memory.assign(inputs[name])
            dnnl.need(memories[name].desc == parameter.desc)
    return memories


def as_request(memories, descs, numbers):
    return {
        n: {"desc": descs[name], "bytes": memories[name].host_bytes().tobytes().hex()} for name, n in numbers.items()
    }


def compare(onednn, op, attr):
    """Returns "agreed" or why there was no comparison, and fails if the two differ."""
    try:
        dnnl.need(attr.rounding == "nearest")  # the random numbers differ
        pds = passes_of(op, attr)
        calls, memories = [dnnl.Calls(pd) for pd in pds], memories_of(pds)
        numbers = {name: number for each in calls for name, number in each.numbers.items()}
        descs = {name: dnnl.spelled(desc) for each in calls for name, desc in each.descs.items()}
    except dnnl.Inexpressible:
        return "inexpressible"
    given = as_request(memories, descs, numbers)
    steps = [each.step for each in calls]
    if op.kind == "rnn" and not op.is_forward:  # oneDNN's two passes each insist on their own layout of the weights
        for name in op.factors[1:]:
            other = prims.ops.reorder(memories[name], dnnl.backward_weights(memories[name].desc))
            given[-numbers[name]] = {"desc": dnnl.spelled(other.desc), "bytes": other.host_bytes().tobytes().hex()}
            steps[1]["instead"] = [*steps[1].get("instead", ()), (numbers[name], -numbers[name])]
    reply = onednn({"steps": steps, "memories": given})
    line = case_line(op, attr.replace(fpmath="strict", accumulation="strict"))
    rounds_midway = op.kind == "rnn"  # on a CPU with bf16, oneDNN rounds each step's state, and the reference does not
    if (reply.get("refused") == "unimplemented" or rounds_midway) and UNCOMMON_FLOATS.search(line):
        return compare(onednn, *from_case(json.loads(UNCOMMON_FLOATS.sub("f32", line))))
    if "refused" in reply:
        return reply["refused"]
    theirs = {name: numpy.frombuffer(bytes.fromhex(reply["memories"][str(n)]), "u1") for name, n in numbers.items()}
    theirs.pop("diff_attention", None)  # that one fails it even so
    for pd in pds:
        prims.Primitive(pd).execute(**{name: memories[name] for name in pd.parameters})
        for name in [name for name, parameter in pd.parameters.items() if parameter.is_output and name in theirs]:
            assert_close(memories[name], theirs[name], pd, f"{name} of {pd.case_line()}")
            memories[name].raw()[:] = theirs[name]  # so that a backward pass starts from the same roundings
    return "agreed"


def assert_close(ours, their_bytes, pd, what):
    """oneDNN computes in f32, so a result may be a step of its type away, or what f32 loses on the largest one."""
    dtype = ours.desc.dtype
    flat = MemoryDesc((their_bytes.size * 8 // dtype.bits,), dtype)
    with numpy.errstate(all="ignore"):
        got, wanted = (host.read(data, flat).astype("f8") for data in (ours.host_bytes(), their_bytes))
        allowed = 1e-4 * abs(wanted[numpy.isfinite(wanted)]).max(initial=0) + 1e-7
        if dtype.is_float:
            allowed = allowed + numpy.maximum(STEPS[dtype.name] * abs(wanted), limits(dtype).least)
        elif (got != wanted).sum() < 3 + got.size / 8:  # with a factor of 0.3, a tenth of the sums are nearly ties
            allowed += 1
        is_right = (abs(got - wanted) <= allowed) | (got == wanted) | (numpy.isnan(got) & numpy.isnan(wanted))
        algs = {getattr(step, "alg", None) for step in pd.attr.post_ops}
        if algs & {"log", "sqrt", "pow"} and algs & {"relu", "clip", "clip_v2", "max", "min"}:  # prims passes NaN on
            is_right |= numpy.isnan(got)
        if pd.op.kind == "pooling" and dtype.is_float:  # a window wholly in the padding: prims starts from -inf
            is_right |= (got == -numpy.inf) & (wanted <= max(limits(dtype).lowest, -3e38))
        if dtype.is_float and dtype.bits == 8:  # prims saturates
            is_right |= ~numpy.isfinite(wanted) & (abs(got) == limits(dtype).highest)
    at = numpy.argmin(is_right)
    assert is_right.all(), (
        f"{what}: element {at} is {got[at]}, oneDNN's {wanted[at]}; {(~is_right).sum()} of {got.size}"
    )


@pytest.fixture
def count(exhaustive):
    return 1000 if exhaustive else 60


@pytest.mark.parametrize("kind", KINDS)
def test_random_problems(onednn, kind, count):
    mixes = (["f32"], ["f32", "f32", "f32", "s8", "u8", "bf16"])  # for many others, oneDNN has no kernel
    problems = [problem for types in mixes for problem in testing.problems(kind, count // 2, dtypes=types)]
    outcomes = Counter(compare(onednn, op, attr) for op, attr, _ in problems)
    assert outcomes["agreed"] >= count // 20, outcomes


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[2:60])
def test_what_is_easy_to_misread(onednn, line):
    for case in read_problems([line]):
        assert compare(onednn, *case.problem()) == "agreed", case.name


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f8_e4m3"])
def test_stochastic_rounding_chooses_between_the_same_neighbours(onednn, dtype):
    """Each row is one value. Only ours is unbiased: oneDNN 3.13 seldom rounds up, unless the value is nearly there."""
    op, attr = read_problems([f"--matmul --dt=f32:f32:{dtype} --attr-rounding-mode=dst:stochastic 8x2:2x4096"])[
        0
    ].problem()
    pd, step = prims.PrimitiveDesc(op, CPU, attr), STEPS[dtype]
    calls, memories = dnnl.Calls(pd), memories_of([pd])
    sign, shares = numpy.resize([1, -1], 8)[:, None], 1 - 2.0 ** -numpy.array([0, 0.5, 1, 2, 3, 8, 9, 10])
    memories["src"].assign(convert(sign * numpy.stack([numpy.ones(8), shares * step], 1), op.src.dtype))
    memories["weights"].assign(numpy.ones(op.weights.dims, op.weights.dtype.numpy))
    descs = {name: dnnl.spelled(desc) for name, desc in calls.descs.items()}
    reply = onednn({"steps": [calls.step], "memories": as_request(memories, descs, calls.numbers)})
    raw = numpy.frombuffer(bytes.fromhex(reply["memories"][str(calls.numbers["dst"])]), "u1")
    prims.Primitive(pd).execute(**memories)
    for result in (host.read(raw, pd.desc("dst")), memories["dst"].to_numpy()):
        ups = (sign * result.astype("f8") - 1) / step
        assert set(ups.flat) == {0, 1} and not ups[0].any()
    numpy.testing.assert_allclose(ups.mean(1), shares, atol=0.03)


@pytest.mark.skipif(not STOCK.exists(), reason="benchdnn's input files are not beside this checkout")
@pytest.mark.parametrize("driver", sorted(DRIVERS.keys() - {"sdpa", "zeropad"}))
def test_benchdnns_own_cases(onednn, driver, count):
    outcomes = Counter()
    for path in sorted((STOCK / driver).glob("test_*_smoke")) or (STOCK / driver).glob("test_[agl]*_ci"):
        for case in sample(Problems([f"--batch={path}"]), count // 6):
            with contextlib.suppress(prims.InvalidArguments, prims.Unimplemented):
                op, attr = case.problem()
                if op.operation_count() < 10**7 and max(desc.size for desc in op.tensors().values()) < 250_000:
                    outcomes[compare(onednn, op, attr)] += 1
    assert outcomes["agreed"] > outcomes.total() // 2, outcomes


def plain(*dims):
    return dnnl.spelled(MemoryDesc(dims, "f32"))


TRAINING, FORWARDS = ["prop_kind", "forward_training"], ["rnn_direction", "unidirectional_left2right"]
X, STATE = plain(1, 1, 2), plain(1, 1, 1, 2)
INVALID = {
    "--eltwise --dir=BWD_D --alg=round 1x1x2": (
        "eltwise_backward",
        dnnl.algorithm("eltwise_round"),
        X,
        X,
        X,
        0.0,
        0.0,
        None,
    ),
    "--pool --alg=avg_np mb1ic1iw2ow4kw1pw1": (
        *("pooling_forward", TRAINING, dnnl.algorithm("pooling_avg_exclude_padding"), X, plain(1, 1, 4)),
        *(dnnl.dims([value]) for value in (1, 1, 0, 1, 1)),
    ),
    "--rnn --alg=vanilla_gru mb1sic2dhc3": (
        *("gru_forward", TRAINING, FORWARDS, X, STATE, plain(1, 1, 2, 3, 3), plain(1, 1, 2, 3, 3), plain(1, 1, 3, 3)),
        *(plain(1, 1, 3), plain(1, 1, 1, 3), 0),
    ),
    "--rnn --alg=vanilla_lstm mb1sic2dic3": (
        *("lstm_forward", TRAINING, FORWARDS, X, STATE, STATE, plain(1, 1, 2, 4, 2), plain(1, 1, 2, 4, 2), None, None),
        *(plain(1, 1, 4, 2), plain(1, 1, 3), plain(1, 1, 1, 3), STATE, 0),
    ),
}


@pytest.mark.parametrize("line", INVALID)
def test_each_sort_of_invalid_case_in_benchdnns_files_is_invalid_to_onednn(onednn, line):
    with pytest.raises(prims.InvalidArguments):
        read_problems([line])[0].problem()
    function, *arguments = INVALID[line]
    step = {"create": f"{function}_primitive_desc_create", "arguments": arguments, "attr": []}
    assert onednn({"steps": [step], "memories": {}}) == {"refused": "invalid_arguments"}


@pytest.mark.parametrize(
    "line",
    [
        "--conv --dir=FWD_B,BWD_D,BWD_WB --stag=aBx8b --wtag=abx --dtag=axb g2ic16ih7oc16kh3dh1ph1sh2",
        "--deconv --dir=FWD_I --stag=axb --wtag=abx --dtag=axb ic3iw4oc5ow8kw3sw2",
        "--ip --dir=FWD_B,BWD_W --stag=abx --wtag=abx --dtag=abx ic4ih2oc3",
        "--matmul --dt=u8:s8:f32 --bia-dt=f32 --bia_mask=1 --strides=9x1:5x1:5x1 --attr-zero-points=src:common:1 "
        "--attr-scales=src:common:2+wei:per_oc --attr-post-ops=sum:0.5+linear:2:1+mul:f32:3:ba+prelu:2 4x8:8x5",
        "--matmul --dt=f32:s8:f32 --stag=ab --wtag=ba --dtag=ab --attr-scales=wei:3:f32:32x1 4x64:64x5",
        "--matmul --dt=f32:f32:f8_e4m3 --stag=ab --wtag=ab --dtag=ab --attr-scales=dst:mx:e8m0:1x32 6x32:32x64",
        "--reorder --sdt=u8 --ddt=s8 --dtag=aBx8b --attr-scales=src:per_dim_1 --attr-zero-points=dst:common:2 2x5x3",
        "--eltwise --tag=aBx16b --alg=hardswish --alpha=-0.5 --beta=2 --dir=FWD_D,BWD_D 2x3x2x2",
        "--binary --sdt=s8:u8 --ddt=s8 --stag=abx:axb --dtag=abx --alg=sub,select 4x5x6:4x1x6",
        "--concat --stag=aBx8b:axb --dtag=abx --axis=2 2x3x2:2x3x5",
        "--sum --sdt=f32:s8:f32 --stag=ab:ba:ab --dtag=ab 2x3",
        "--reduction --dtag=abx --alg=norm_lp_max --p=3 --eps=9 3x4x5:3x1x5",
        "--softmax --dir=FWD_I,BWD_D --dtag=abx --alg=logsoftmax --axis=0 3x5",
        "--lnorm --dir=FWD_D,BWD_DW --tag=abx:abx --flags=CH,GCM --stat_tag=ba 2x3x6",
        "--gnorm --dir=FWD_I,BWD_DW --tag=axb:axb --flags=CH g2ic6iw5",
        "--bnorm --tag=aBx8b --dir=FWD_D,BWD_DW --flags=GCH,CHR ic3ih4",
        "--lrn --alg=within --dir=FWD_D,BWD_D ic7ih5ls3beta0.5",
        "--pool --tag=axb --alg=max,avg_np --dir=FWD_D,BWD_D ic2ih7kh2dh1ph1",
        "--resampling --alg=linear --dir=FWD_D,BWD_D ic2ih5oh7iw7ow3",
        "--shuffle --group=2 --dir=FWD_D,BWD_D 2x6x3",
        "--prelu --stag=axb:abx --dir=FWD_D,BWD_DW 2x3x4:1x3x1",
        "--rnn --tag=abx --alg=lbr_gru --direction=right2left,concat l2t3sic4",
        "--rnn --tag=abx --alg=vanilla_lstm --with-peephole=true --with-projection=true t3sic4slc5dhc6dic4",
    ],
    ids=lambda line: line[2:40],
)
def test_onednns_log_replays_as_the_problem_that_it_ran(onednn, line):
    for case in read_problems([line]):
        onednn.log.clear()
        assert compare(onednn, *case.problem()) == "agreed"
        replayed = read_problems(["".join(onednn.log)])[-1]
        ran, read = (each.describe(CPU) for each in (case, replayed))
        assert (read.op, read.parameters) == (ran.op, ran.parameters), onednn.log
        assert read.attr.with_operands(ran.attr.operands()) == ran.attr
