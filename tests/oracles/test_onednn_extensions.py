"""Against real oneDNN, what its API states in another way: sparse memory, the depthwise post-op, int8 rnn."""

import importlib.util
from pathlib import Path

import numpy
import pytest

import prims
from prims import MemoryDesc, testing
from prims.harness import read_problems

spec = importlib.util.spec_from_file_location("dnnl_calls", Path(__file__).with_name("dnnl_calls.py"))
spec.loader.exec_module(dnnl := importlib.util.module_from_spec(spec))

CPU = prims.Engine("cpu")
SRC, SRC_1, DST, WEIGHTS, BIAS, SCALES, DEPTHWISE, POST_OP = 1, 2, 17, 33, 41, 4096, 16384, 32768


def hexed(values):
    return numpy.ascontiguousarray(values).tobytes().hex()


def dense(values):
    values = numpy.array(values, ndmin=1, order="C")
    return {"desc": dnnl.spelled(MemoryDesc(values.shape, values.dtype)), "bytes": hexed(values)}


def results(onednn, step, memories, outputs):
    """oneDNN's values in place of ours, which `outputs` has by argument number."""
    memories = memories | {number: dense(numpy.zeros_like(values)) for number, values in outputs.items()}
    reply = onednn({"steps": [step], "memories": memories})
    assert "refused" not in reply, reply
    data = {number: bytes.fromhex(reply["memories"][str(number)]) for number in outputs}
    return {number: numpy.frombuffer(data[number], ours.dtype).reshape(ours.shape) for number, ours in outputs.items()}


def described(line):
    return [case.describe(CPU) for case in read_problems([line])]


@pytest.mark.parametrize("encoding", ["csr+0.8::", "coo+0.8::", ":csr+0.8:", ":coo+0.5:"])
def test_sparse_matmul(onednn, encoding):
    (pd,) = described(f"--matmul --encoding={encoding} 13x40:40x17")
    op, inputs = pd.op, testing.make_inputs(pd)
    inputs |= {name: op.draw_indices(name, None, True).astype("i4") for name in ("rows", "columns")}
    ours = testing.run(pd, **inputs)["dst"]

    order = ("columns", "rows") if op.encoding == "csr" else ("rows", "columns")
    matrix = {"desc": ["sparse", op.shape, "f32", op.encoding, op.count]}
    matrix["bytes"] = [hexed(inputs[name]) for name in (op.sparse, *order)]
    src, weights = (matrix if name == op.sparse else dense(inputs[name]) for name in op.factors)
    arguments = [src["desc"], weights["desc"], None, dense(ours)["desc"]]
    step = {"create": "matmul_primitive_desc_create", "arguments": arguments, "attr": []}
    theirs = results(onednn, step, {SRC: src, WEIGHTS: weights}, {DST: ours})
    assert abs(ours).max() > 0.1
    numpy.testing.assert_allclose(ours, theirs[DST], atol=1e-5)


SCALED = "--attr-scales=src:common:1+wei:per_oc+dst:common:1+attr_post_op_dw_wei:per_oc+attr_post_op_dw_dst:common:1"


@pytest.mark.parametrize(
    "options",
    [
        "--attr-post-ops=dw:k3s1p1,relu+dw:k3s2p1+tanh,dw:k3s2p0,dw:k5s1p1,dw:k7s1p3",
        "--dir=FWD_I --attr-post-ops=add:f32:per_oc+linear:2:1+dw:k3s2p1+mul:f32:per_oc",
        f"--dt=u8:s8:u8 {SCALED} --attr-post-ops=relu+dw:k3s1p1:s8+linear:0.5:0.25,dw:k3s2p1",
    ],
    ids=["windows", "operands", "int8"],
)
def test_the_depthwise_post_op(onednn, options):
    for pd in described(f"--conv {options} mb2ic16oc32ih9iw8kh1kw1"):
        op, inputs = pd.op, testing.make_inputs(pd)
        if op.weights.dtype.is_integer:  # with no VNNI, oneDNN saturates pairs of products in 16 bits
            inputs["weights"] = inputs["weights"] // 2
        ours = testing.run(pd, **inputs)["dst"]
        numbers = {"src": SRC, "weights": WEIGHTS, "bias": BIAS, "middle": DST}
        numbers |= {"depthwise_weights": DEPTHWISE + WEIGHTS, "depthwise_bias": DEPTHWISE + BIAS}
        scales = {f"{name}_scale": SCALES + number for name, number in (numbers | {"dst": DEPTHWISE + DST}).items()}
        masks = {"weights_scale": 1, "depthwise_weights_scale": 3}
        calls = [("primitive_attr_set_scales_mask", scales[n] - SCALES, masks.get(n, 0)) for n in scales if n in inputs]

        types = [["dt", desc.dtype.name] if desc else 0 for desc in (op.depthwise_weights, op.depthwise_bias, op.dst)]
        window = [["dim", n] for n in (op.depthwise_weights.dims[-1], op.stride[0], op.padding[0][0])]
        for index, post_op in enumerate([*op.between, None, *pd.attr.post_ops]):
            if post_op is None:
                calls.append(("post_ops_append_dw", *types, *window))
            elif isinstance(post_op, prims.post_ops.Eltwise):
                alg = dnnl.algorithm(f"eltwise_{post_op.alg}")
                calls.append(("post_ops_append_eltwise", alg, post_op.alpha, post_op.beta))
            else:
                numbers[post_op.name] = POST_OP * (index + 1) + SRC_1
                operand = dense(inputs[post_op.name])["desc"]
                calls.append(("post_ops_append_binary", dnnl.algorithm(f"binary_{post_op.alg}"), operand))

        inputs["depthwise_weights"] = inputs["depthwise_weights"][:, None]
        memories = {(numbers | scales)[name]: dense(values) for name, values in inputs.items()}
        middle = op.layers(pd.attr)[0].op.dst
        tensors = [["desc", desc.dims, desc.dtype.name, "any"] for desc in (op.src, op.weights, middle)]
        tensors.insert(2, op.bias and memories[BIAS]["desc"])
        geometry = [dnnl.dims([n, n]) for n in (1, 0, 0, 0)]
        arguments = [["prop_kind", "forward_inference"], dnnl.algorithm("convolution_direct"), *tensors, *geometry]
        step = {"create": "convolution_forward_primitive_desc_create", "arguments": arguments, "attr": calls}
        step["chosen"] = [SRC, WEIGHTS, DEPTHWISE + WEIGHTS, DST]
        theirs = results(onednn, step, memories, {DST: ours})[DST]
        is_near = abs(ours.astype("f8") - theirs) <= 1e-4 * abs(theirs.astype("f8")).max()
        assert len(numpy.unique(ours)) > 20
        assert is_near.mean() > 0.99 if op.middle_scale else is_near.all(), pd.case_line()  # a middle may be a near tie


@pytest.mark.parametrize("cfg", ["u8u8u8u8", "u8u8u8f32", "f32u8f32u8", "f32u8f32f32"])
@pytest.mark.parametrize("cell", ["vanilla_lstm", "vanilla_gru"])
def test_int8_rnn(onednn, cell, cfg):
    """oneDNN rounds the state to 8 bits at every step, and prims does not, so they are a step or two apart."""
    scale, shift, rng = 100.0, 128, numpy.random.default_rng(0)
    for pd in described(
        f"--rnn --alg={cell} --cfg={cfg} --scaling=common,per_oc --direction=right2left,concat l2t3mb3sic16"
    ):
        op, inputs = pd.op, {}
        steps = rng.uniform(1, 2, pd.desc("weights_layer_scale").dims).astype("f4") / 300
        for name, parameter in pd.parameters.items():
            dims, dtype = parameter.desc.dims, parameter.desc.dtype
            if parameter.is_quantization:
                inputs[name] = shift if name.endswith("point") else steps if "weights" in name else 1 / scale
            elif not parameter.is_output:
                codes = rng.integers(-63, 64, dims)  # with no VNNI, oneDNN saturates pairs of products in 16 bits
                inputs[name] = {"u8": codes + shift, "s8": codes, "f32": codes / scale}[dtype.name].astype(dtype.numpy)
        ours = {dnnl.NUMBERS[name]: values for name, values in testing.run(pd, **inputs).items()}

        is_lstm = cell == "vanilla_lstm"
        names = f"src_layer src_iter{' src_iter_c' * is_lstm} weights_layer weights_iter{' - -' * is_lstm} bias"
        names = f"{names} dst_layer dst_iter{' dst_iter_c' * is_lstm}".split()
        descs = [op.tensors().get(name) for name in names]
        tensors = [d and ["desc", d.dims, d.dtype.name, "any" if d.ndim == 5 else "abcd"[: d.ndim]] for d in descs]
        direction = ["rnn_direction", op.direction if "_" in op.direction else f"unidirectional_{op.direction}"]
        factors = ["dim", steps.size], 0b11000 * (steps.size > 1), ["floats", (1 / steps).ravel().tolist()]
        step = {
            "create": f"{cell.removeprefix('vanilla_')}_forward_primitive_desc_create",
            "arguments": [["prop_kind", "forward_inference"], direction, *tensors, 0],
            "attr": [
                ("primitive_attr_set_rnn_data_qparams", scale, float(shift)),
                ("primitive_attr_set_rnn_weights_qparams", *factors),
            ],
            "chosen": [dnnl.NUMBERS[name] for name in op.factors[1:]],
        }
        memories = {dnnl.NUMBERS[name]: dense(inputs[name]) for name in names if name in inputs}
        for number, theirs in results(onednn, step, memories, ours).items():
            in_steps = [x.astype("f8") * (scale if x.dtype.kind == "f" else 1) for x in (ours[number], theirs)]
            assert in_steps[0].std() > 5
            numpy.testing.assert_allclose(*in_steps, atol=2, rtol=0)
