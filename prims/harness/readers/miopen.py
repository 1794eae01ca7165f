"""The command lines of MIOpenDriver: an operation with its type as a suffix, then that operation's own flags."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prims.errors import InvalidArguments, Unimplemented, unknown
from prims.harness.readers import flags, miopen_conv
from prims.harness.readers.benchdnn.driver import dims, tensor
from prims.harness.readers.flags import Values, choice, whole
from prims.harness.readers.products import Matrix, matmul
from prims.kinds.rnn import CELLS

Passes = Iterator[tuple[str, dict[str, Any]]]
"""A label and the fields of each pass that a line asks for."""

_SUFFIXES = {"": "f32", "fp16": "f16", "bfp16": "bf16", "fp64": "f64"}
_LAYOUTS = dict.fromkeys(("", "NW", "NCW", "NCHW", "NCDHW"), "abx") | dict.fromkeys(("NWC", "NHWC", "NDHWC"), "axb")
_IMAGE: dict[str, Any] = {"forw,F": 0, "batchsize,n": 100, "in_channels,c": 3, "in_h,H": 32, "in_w,W": 32}
_BLEND = {"alpha,A": 1.0, "beta,B": 0.0}
_RELU = 3  # of miopenActivationMode_t


def problems(words: Sequence[str]) -> Passes:
    if not words or words[0].startswith("-"):
        raise InvalidArguments(f"MIOpenDriver needs an operation before its flags: conv, {', '.join(_OPERATIONS)}")
    operation, *rest = words
    if operation in miopen_conv.OPERATIONS:
        return miopen_conv.problems(operation, rest)
    if match := re.fullmatch(r"bnorm(b?fp16)fp32", operation):
        return _batch_normalization(_SUFFIXES[match[1]], rest, has_narrow_scale=True)
    if match := re.fullmatch(f"({'|'.join(_OPERATIONS)})({'|'.join(_SUFFIXES)})", operation):
        return _OPERATIONS[match[1]](_SUFFIXES[match[2]], rest)
    if operation.lower().startswith("conv"):
        raise unknown("MIOpenDriver operation", operation, miopen_conv.OPERATIONS)
    raise Unimplemented(f"of MIOpenDriver's operations, only conv, {', '.join(_OPERATIONS)} are read, not {operation}")


def _parse(words: Sequence[str], defaults: Values, ignored: str = "") -> dict[str, Any]:
    return flags.parse("MIOpenDriver", words, defaults, f"{miopen_conv.STEERING} {ignored}")


def _sizes(values: Values) -> list[int]:
    """A spatial size of 0 is an axis that the tensor lacks."""
    spatial = (values.get(f"in_{axis}") for axis in "dhw")
    return [values["batchsize"], values["in_channels"], *filter(None, spatial)]


def _layout(values: Values) -> str:
    return choice("--layout", values["layout"].upper(), _LAYOUTS)


def _require_no_blend(values: Values) -> None:
    if (values["alpha"], values["beta"]) != (1, 0):
        raise Unimplemented("this operation is read only with --alpha 1 and --beta 0")


def _passes(values: Values, fields: dict[str, Any], backward: str = "backward_data") -> Passes:
    forward, back = ("fwd", "forward_inference"), ("bwd", backward)
    for label, prop in choice("-F", values["forw"], {0: [("fwd", "forward_training"), back], 1: [forward], 2: [back]}):
        yield label, fields | {"prop": prop}


def _batch_normalization(dtype: str, words: Sequence[str], has_narrow_scale: bool = False) -> Passes:
    own = {"batchsize,n": 32, "in_d,D": 0, "layout,L": "", "back,b": 0, "mode,m": 0, "activ_mode,f": 0}
    ignored = "printconv,P save,s run,r activ_alpha,x activ_beta,y activ_gamma,z inverse_variance,I ping_pong_buffers,Q"
    values = _parse(words, _IMAGE | _BLEND | own, ignored)
    _require_no_blend(values)
    if values["activ_mode"] not in (0, _RELU):
        raise Unimplemented(f"batch normalization fuses only a ReLU, -f {_RELU}, not -f {values['activ_mode']}")
    sizes, layout = _sizes(values), _layout(values)
    if not choice("--mode", values["mode"], {0: False, 1: True}):  # each activation of an image is a channel
        sizes, layout = [sizes[0], math.prod(sizes[1:])], "abx"
    props = {0: "backward" if values["back"] else "forward_training", 1: "forward_training", 2: "forward_inference"}
    prop, scale = choice("--forw", values["forw"], props), tensor(sizes[1:2], dtype if has_narrow_scale else "f32")
    fields = {"kind": "batch_normalization", "prop": prop, "src": tensor(sizes, dtype, layout)}
    if has_narrow_scale and prop == "backward":
        fields |= dict.fromkeys(("diff_src", "diff_dst"), tensor(sizes, "f32", layout))
    options = {"global_stats": prop == "forward_inference", "relu": values["activ_mode"] == _RELU}
    yield "bwd" if prop == "backward" else "fwd", {**fields, "scale": scale, "shift": scale, **options}


def _layer_normalization(dtype: str, words: Sequence[str]) -> Passes:
    own = {"in_d,D": 0, "layout,L": "", "eps,e": 1e-5, "normalized_dim,o": 3, "mode,m": 0, "input,X": ""}
    renamed = {"-N": "-n", "--in_n": "-n", "-C": "-c", "--in_c": "-c"}  # releases spell the sizes in three ways
    values = _parse([renamed.get(word, word) for word in words], _IMAGE | own, "mt,u")
    sizes = list(dims(values["input"])) if values["input"] else [size for size in _sizes(values) if size]
    if (first := values["normalized_dim"]) >= len(sizes):
        raise InvalidArguments(f"--normalized_dim is {first}, but the tensor has {len(sizes)} dims")
    row = math.prod(sizes[first:])
    src = tensor([*sizes[:first], row], dtype, _layout(values) if first > 1 else "abx")
    fields = {"kind": "layer_normalization", "src": src, **_affine(values, row, dtype)}
    return _passes(values, fields, "backward")


def _rms_normalization(dtype: str, words: Sequence[str]) -> Passes:
    values = _parse(words, {"forw,F": 0, "input,X": "100x3x32x32", "eps,e": 1e-5, "mode,m": 5}, "mt,u")
    fields = {
        "kind": "layer_normalization",
        "src": _described(values["input"], dtype),
        "eps": values["eps"],
        "rms": True,
    }
    scale = tensor(dims(values["input"].partition(",")[0])[-1:], dtype)
    return _passes(values, fields | choice("--mode", values["mode"], {5: {}, 6: {"scale": scale}}), "backward")


def _group_normalization(dtype: str, words: Sequence[str]) -> Passes:
    own = {"forw,F": 1, "batchsize,n": 32, "in_channels,c": 32, "in_d,D": 14, "in_h,H": 14, "in_w,W": 14}
    values = _parse(words, own | {"eps,e": 1e-5, "num_groups,g": 4, "mode,m": 0}, "mt,u")
    fields = {"kind": "group_normalization", "src": tensor(_sizes(values), dtype), "groups": values["num_groups"]}
    yield "fwd", fields | {"prop": "forward_training"} | _affine(values, values["in_channels"], dtype)


def _affine(values: Values, channels: int, dtype: str) -> dict[str, Any]:
    names = choice("--mode", values["mode"], {0: (), 1: ("scale", "shift")})
    return {"eps": values["eps"], **dict.fromkeys(names, tensor([channels], dtype))}


def _pooling(dtype: str, words: Sequence[str]) -> Passes:
    own: dict[str, Any] = {"forw,F": 0, "mode,m": "max", "pad_mode,z": "default", "pad_val,r": 0}
    for name, letters, default in (("win", "Zyx", 3), ("pool_stride", "svu", 1), ("pad", "opq", 0)):
        own |= {f"{name}_{axis},{letter}": default for axis, letter in zip("dhw", letters, strict=True)}
    ignored = "index_position,M index_type,I print,P in_data,j out_data,k dump_root,l mt,U"
    if {"-n", "-c", "--batchsize", "--in_channels"} & set(words):  # early releases have a flag for each size
        values = _parse(words, _IMAGE | own | {"in_d,D": 0}, f"{ignored} spatial_dim,S")
        sizes = _sizes(values)
        fields = {"src": tensor(sizes, dtype)}
    else:
        others = {"output,O": "dst", "dinput,D": "diff_src", "doutput,H": "diff_dst"}
        values = _parse(words, own | {"input,W": "100x3x32x32"} | dict.fromkeys(others, ""), ignored)
        sizes = list(dims(values["input"].partition(",")[0]))
        given = {"src": values["input"]} | {name: values[key.partition(",")[0]] for key, name in others.items()}
        fields = {name: _described(text, dtype) for name, text in given.items() if text}
    if len(sizes) not in (4, 5):
        raise InvalidArguments(f"pooling needs a tensor of 4 or 5 dims, not {len(sizes)}")
    axes = "dhw"[2 - len(sizes) :]
    kernel, stride, pads = ([values[f"{name}_{axis}"] for axis in axes] for name in ("win", "pool_stride", "pad"))
    alg = choice(
        "--mode", values["mode"], {"max": "max", "avg": "avg_exclude_padding", "avg_in": "avg_include_padding"}
    )
    padding = miopen_conv.padded(values["pad_mode"], pads, sizes[2:], kernel, stride)
    window = {"kind": "pooling", "alg": alg, "kernel": kernel, "stride": stride, "padding": padding}
    for label, each in _passes(values, window | fields):
        yield label, {name: value for name, value in each.items() if label == "bwd" or not name.startswith("diff_")}


def _described(text: str, dtype: str) -> str:
    """Sizes, then a layout or strides, as in 8x3x5x5,NHWC or 8x3x5x5,75x25x5x1."""
    sizes, _, layout = text.partition(",")
    if layout[:1].isdigit():
        return tensor(dims(sizes), dtype, strides=dims(layout))
    return tensor(dims(sizes), dtype, _layout({"layout": layout}))


def _activation(dtype: str, words: Sequence[str]) -> Passes:
    values = _parse(words, _IMAGE | {"mode,m": _RELU, "alpha,A": 1.0, "beta,B": 1.0, "gamma,G": 1.0}, "mt,u")
    alpha, beta, mode = values["alpha"], values["beta"], values["mode"]
    if (mode == 2 and (alpha, beta) != (1, 1)) or (mode == 6 and values["gamma"] != 1):
        raise Unimplemented("prims has no one eltwise algorithm for beta * tanh(alpha * x) or (alpha + beta * x)^gamma")
    modes: list[tuple] = [("linear",), ("logistic",), ("tanh",), ("relu",), ("soft_relu",), ("abs",)]
    modes += [("linear", beta, alpha), ("clip", 0, alpha), ("relu", alpha), ("elu", alpha), ("clip", alpha, beta)]
    function = dict(zip(("alg", "alpha", "beta"), choice("--mode", mode, dict(enumerate(modes))), strict=False))
    return _passes(values, {"kind": "eltwise", "src": tensor(_sizes(values), dtype), **function})


def _prelu(dtype: str, words: Sequence[str]) -> Passes:
    """MIOpen has only the backward pass."""
    values = _parse(words, {"input,D": "256x4x1x1x8723", "NumParameters,P": 1}, "forw,F")
    sizes = dims(values["input"].partition(",")[0])
    weights = tensor([values["NumParameters"] if axis == 1 else 1 for axis in range(len(sizes))], dtype)
    yield "bwd", {"kind": "prelu", "prop": "backward", "src": tensor(sizes, dtype), "weights": weights}


def _concat(dtype: str, words: Sequence[str]) -> Passes:
    inputs = {f"input{index},{index}": "2x32x128x128x128" * (index < 3) for index in range(1, 9)}
    values = _parse(words, {**inputs, "dim,d": 0}, "forw,F mt,u")
    sources = [_described(text, dtype) for index in range(1, 9) if (text := values[f"input{index}"])]
    yield "fwd", {"kind": "concat", "srcs": sources, "axis": values["dim"]}


def _softmax(dtype: str, words: Sequence[str]) -> Passes:
    values = _parse(words, _IMAGE | _BLEND | {"layout,L": "", "algorithm,a": 1, "mode,m": 1})
    _require_no_blend(values)
    sizes, layout = _sizes(values), _layout(values)
    whole_images = tensor([sizes[0], math.prod(sizes[1:])], dtype)
    src = choice("--mode", values["mode"], {0: whole_images, 1: tensor(sizes, dtype, layout)})
    log = choice("--algorithm", values["algorithm"], {0: False, 1: False, 2: True})
    return _passes(values, {"kind": "softmax", "src": src, "axis": 1, "log": log})


def _lrn(dtype: str, words: Sequence[str]) -> Passes:
    own = {"lrnN,N": 5, "alpha,A": 0.001, "beta,B": 0.75, "lrnK,K": 1.0, "mode,m": "within"}
    values = _parse(words, _IMAGE | own, "printconv,P")
    alg = choice("--mode", values["mode"], {"within": "within_channel", "cross": "across_channels"})
    constants = {"local_size": values["lrnN"], "alpha": values["alpha"], "beta": values["beta"], "k": values["lrnK"]}
    return _passes(values, {"kind": "lrn", "src": tensor(_sizes(values), dtype), "alg": alg, **constants})


def _reduction(dtype: str, words: Sequence[str]) -> Passes:
    own = {"DimLengths,D": "100,60,16,240", "DimsToReduce,R": "0,2", "ReduceOp,O": 0, "IndicesUsed,I": 0}
    values = _parse(words, own | _BLEND, "forw,F CompType,C NanPropagation,N dump_output,o in_data,d multithreaded,m")
    _require_no_blend(values)
    if values["ReduceOp"] == 4 or (values["IndicesUsed"] and values["ReduceOp"] in (2, 3)):
        raise Unimplemented("a reduction in prims gives neither indices nor the largest magnitude")
    algorithms: dict[int, dict] = {op: {"alg": alg} for op, alg in enumerate(("sum", "mul", "min", "max"))}
    algorithms |= {5: {"alg": "mean"}, 6: {"alg": "norm_lp_sum", "p": 1}, 7: {"alg": "norm_lp_sum", "p": 2}}
    sizes, axes = ([whole(f"--{n}", text) for text in values[n].split(",")] for n in ("DimLengths", "DimsToReduce"))
    fields = {"kind": "reduction", "src": tensor(sizes, dtype), "axis": axes, "keepdims": True}
    yield "fwd", fields | choice("--ReduceOp", values["ReduceOp"], algorithms)


def _tensor_operation(dtype: str, words: Sequence[str]) -> Passes:
    own = {"batchsize,n": 64, "alpha1,A": 1.0, "alpha2,B": 1.0, "beta,G": 0.0, "tensor_op,o": 0, "tensor_val,v": 1.0}
    values = _parse(words, _IMAGE | own)
    src, operation = tensor(_sizes(values), dtype), values["tensor_op"]
    if operation == 0 or (operation > 1 and (values["alpha1"], values["alpha2"]) != (1, 1)):
        raise Unimplemented("tensorop is read only with -o 1 to 5, and with --alpha1 and --alpha2 at 1")
    if (
        alg := choice("--tensor_op", operation, dict(enumerate(("linear", "add", "mul", "min", "max"), 1)))
    ) == "linear":
        yield "fwd", {"kind": "eltwise", "src": src, "alg": alg, "alpha": values["tensor_val"]}
    else:
        attr = {"post_ops": [{"sum": {"scale": values["beta"]}}] if values["beta"] else []}
        yield "fwd", {"kind": "binary", "src0": src, "src1": src, "alg": alg, "attr": attr}


def _rnn(dtype: str, words: Sequence[str]) -> Passes:
    """Our layers share one input width, so a first layer with another is a problem of its own."""
    own = {"forw,F": 0, "num_layer,l": 1, "seq_len,k": 1, "bidirection,r": 0, "batchsize,n": "4", "hid_h,H": 32}
    own |= {"in_h,W": 32, "bias,b": 0, "mode,m": "tanh", "inputmode,p": 0, "fwdtype,c": 0, "use_dropout,U": 0}
    values = _parse(words, own, "dump_output,o rnnalgo,a datatype,f dropout,P seed_low,L seed_high,M use_padding,q")
    batch, *others = {whole("--batchsize", text) for text in values["batchsize"].rstrip(",").split(",")}
    if others or values["inputmode"] or values["use_dropout"]:
        raise Unimplemented("an rnn is read only with one batch size for all steps, a linear input and no dropout")
    cells = {"relu": "vanilla_rnn", "tanh": "vanilla_rnn", "lstm": "vanilla_lstm", "gru": "lbr_gru"}
    cell, directions = choice("--mode", values["mode"], cells), choice("-r", values["bidirection"], {0: 1, 1: 2})
    layers, inputs, hidden, gates = values["num_layer"], values["in_h"], values["hid_h"], CELLS[cell].gates
    fields: dict[str, Any] = {"kind": "rnn", "cell": cell, "final_state": True}
    fields |= {"activation": values["mode"]} if cell == "vanilla_rnn" else {}
    fields |= {"direction": "bidirectional_concat", "merge_each_layer": True} if directions == 2 else {}
    passes = {"fwd": "forward_inference" if values["fwdtype"] else "forward_training"} if values["forw"] % 2 else {}
    passes |= {"bwd": "backward"} if values["forw"] > 1 else {}
    is_even = layers < 2 or inputs == directions * hidden
    for count, width in [(layers, inputs)] if is_even else [(1, inputs), (layers - 1, directions * hidden)]:
        weights = {"weights_layer": (width, gates, hidden), "weights_iter": (hidden, gates, hidden)}
        vectors = dict.fromkeys(("src_iter", "src_iter_c")[: 1 + (cell == "vanilla_lstm")], (batch, hidden))
        vectors |= {"bias": (CELLS[cell].biases, hidden)} if values["bias"] else {}
        tensors = {name: tensor((count, directions, *sizes), dtype) for name, sizes in (weights | vectors).items()}
        tensors["src_layer"] = tensor((values["seq_len"], batch, width), dtype)
        for label, prop in (passes or {"fwd": "forward_training", "bwd": "backward"}).items():
            yield label, fields | tensors | {"prop": prop}


def _gemm(dtype: str, words: Sequence[str]) -> Passes:
    own = {
        "a_h,m": 256,
        "a_w,k": 256,
        "b_w,n": 256,
        "batch_count,b": 1,
        "isColMajor,C": 0,
        "transA,u": 0,
        "transB,v": 0,
    }
    values = _parse(words, own | _BLEND, "forw,F parallel,p")
    m, n, (a, b) = values["a_h"], values["b_w"], (Matrix(dtype, bool(values[f"trans{name}"])) for name in "AB")
    if values["isColMajor"]:  # the same memory holds the transposed product in row-major order
        m, n, a, b = n, m, b, a
    matrices = a, b, Matrix(dtype)
    yield "fwd", matmul(m, n, values["a_w"], matrices, values["batch_count"], values["alpha"], values["beta"])


_OPERATIONS: dict[str, Callable[[str, Sequence[str]], Passes]] = {
    "activ": _activation,
    "bnorm": _batch_normalization,
    "cat": _concat,
    "gemm": _gemm,
    "groupnorm": _group_normalization,
    "layernorm": _layer_normalization,
    "lrn": _lrn,
    "pool": _pooling,
    "prelu": _prelu,
    "reduce": _reduction,
    "rnn": _rnn,
    "softmax": _softmax,
    "t5layernorm": _rms_normalization,
    "tensorop": _tensor_operation,
}
