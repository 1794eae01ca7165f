"""The convolution command lines of MIOpenDriver."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prims.errors import InvalidArguments, Unimplemented
from prims.harness.readers import flags
from prims.harness.readers.benchdnn.driver import one_of, tensor
from prims.kinds.window import padding_pairs, per_axis
from prims.memory.tags import Block, Tag

# The types of the operands, the bias and the result.
OPERATIONS = {
    "conv": ("f32", "f32", "f32"),
    "convfp16": ("f16", "f16", "f16"),
    "convbfp16": ("bf16", "bf16", "bf16"),
    "convint8": ("s8", "s32", "s32"),
    "convfp8": ("f8_e4m3", "f32", "f8_e4m3"),
    "convbfp8": ("f8_e5m2", "f32", "f8_e5m2"),
}

_FLAGS: dict[str, Any] = {"batchsize,n": 100, "in_channels,c": 3, "out_channels,k": 32, "group_count,g": 1}
_FLAGS |= {"spatial_dim,_": 2, "forw,F": 0, "bias,b": 0, "pad_val,r": 0, "tensor_vect,Z": 0, "vector_length,L": 1}
_FLAGS |= {
    f"{name}_{axis},{letter}": default
    for letters, name, default in (
        *(("!HW", "in", 32), ("@yx", "fil", 3), ("$pq", "pad", 0)),
        *(("#uv", "conv_stride", 1), ("^lj", "dilation", 1), ("%YX", "trans_output_pad", 0)),
    )
    for letter, axis in zip(letters, "dhw", strict=True)
}
_FLAGS |= {"in_cast_type,U": "-1", "wei_cast_type,R": "-1", "out_cast_type,T": "-1", "math_type,M": "-1"}
_FLAGS |= {"mode,m": "conv", "pad_mode,z": "default", "in_layout,I": "", "fil_layout,f": "", "out_layout,O": ""}
STEERING = "verify,V time,t iter,i wall,w gpubuffer_check,~ use_hip_graph,J tuning_policy,&"  # of every operation
_STEERING = f"""{STEERING} search,s solution,S printconv,P dump_output,o gpualloc,G verification_cache,C in_data,d
    weights,e in_bias,a dout_data,D init_output_nan,N"""

# The bit in -F, then the label, the pass and the tensor that it computes.
_PASSES = {1: ("fwd", "forward_inference", "dst"), 2: ("bwd", "backward_data", "src")}
_PASSES |= {4: ("wrw", "backward_weights", "weights")}


def problems(operation: str, words: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A label and the fields of each pass that the line asks for."""
    values, (operand, bias, result) = flags.parse("MIOpenDriver", words, _FLAGS, _STEERING), OPERATIONS[operation]
    if any(values[f"{name}_cast_type"] != "-1" for name in ("in", "wei", "out")) or values["pad_val"]:
        raise Unimplemented("prims takes no cast types, and pads only with zeros")
    if values["forw"] > sum(_PASSES):
        raise InvalidArguments(f"-F is {values['forw']}, but it is a sum of 1 (forward), 2 (data) and 4 (weights)")

    tensors, window = _geometry(values)
    if flags.choice("--math_type", values["math_type"], {"-1": False, "0": True, "1": False}) and operand == "f32":
        window["attr"] = {"fpmath": "tf32"}
    for bit, (label, prop, computed) in _PASSES.items():
        if values["forw"] & bit or not values["forw"]:
            fields = {n: tensor(dims, result if n == computed else operand, tag) for n, (dims, tag) in tensors.items()}
            if values["bias"] and computed != "src":
                fields["bias"] = tensor([values["out_channels"]], bias)
            yield label, {**window, "prop": prop, **fields}


def _geometry(values: Mapping[str, Any]) -> tuple[dict[str, tuple[list[int], str]], dict[str, Any]]:
    """The dims and tag of each tensor, and the fields that all passes share."""
    rank, groups = values["spatial_dim"], values["group_count"]
    images, inputs, outputs = (values[name] for name in ("batchsize", "in_channels", "out_channels"))
    if rank not in (2, 3):
        raise InvalidArguments(f"--spatial_dim is {rank}, but the choices are 2 and 3")
    if not groups or inputs % groups or outputs % groups:
        raise InvalidArguments(f"-g {groups} must divide both -c {inputs} and -k {outputs}")
    sizes, filter, pads, stride, dilation, extra = (
        [values[f"{name}_{axis}"] for axis in "dhw"[-rank:]]
        for name in ("in", "fil", "pad", "conv_stride", "dilation", "trans_output_pad")
    )
    per_axis("stride", stride, rank)
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(filter, per_axis("dilation", dilation, rank), strict=True)]
    is_transposed = one_of("--mode", ("conv", "trans"))(values["mode"]) == "trans"
    if not is_transposed and (max(dilation) == 1 or max(filter) == 1):  # elsewhere the driver ignores --pad_mode
        pads = padded(values["pad_mode"], pads, sizes, filter, stride)

    padding = [[pad, pad - more * is_transposed] for pad, more in zip(pads, extra, strict=True)]
    axes = zip(sizes, extents, stride, padding, strict=True)
    reached = [(n - 1) * s + e - sum(p) if is_transposed else (n + sum(p) - e) // s + 1 for n, e, s, p in axes]
    weights, roles = [outputs, inputs // groups, *filter], [[0], [1]]
    if is_transposed:  # MIOpen stores [C, K / g]
        weights, roles = (
            (weights, [[1], [0]]) if groups == 1 else ([groups, outputs // groups, *weights[1:]], [[0, 2], [1]])
        )
    tensors = {
        "src": ([images, inputs, *sizes], _tag(values, "in_layout", [[0], [1]])),
        "weights": (weights, _tag(values, "fil_layout", roles)),
        "dst": ([images, outputs, *reached], _tag(values, "out_layout", [[0], [1]])),
    }
    if min(reached) < 1:  # left to infer it, the descriptor names the axis and the numbers
        del tensors["dst"]
    kind = "deconvolution" if is_transposed else "convolution"
    return tensors, {"kind": kind, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def padded(mode: str, pads: list[int], sizes: Sequence[int], taps: Sequence[int], stride: Sequence[int]) -> list[int]:
    """The padding under a --pad_mode, which keeps it symmetric."""
    if (mode := one_of("--pad_mode", ("default", "same", "valid"))(mode)) == "default":
        return pads
    return [low for low, _ in padding_pairs(mode, sizes, taps, per_axis("stride", stride, len(sizes)))]


def _tag(values: Mapping[str, Any], name: str, roles: Sequence[Sequence[int]]) -> str:
    """A layout such as NHWC or NCHWc4. `roles` has our axes that its N and its C stand for."""
    spatial, first = "DHW"[-values["spatial_dim"] :], sum(map(len, roles))
    axes = {"N": roles[0], "C": roles[1]} | {letter: [first + index] for index, letter in enumerate(spatial)}
    match = re.fullmatch(r"([A-Z]+)(?:C([1-9][0-9]{0,3}))?", (values[name] or f"NC{spatial}").upper())
    if not match or sorted(match[1]) != sorted(axes):
        raise InvalidArguments(f"--{name} {values[name]} is not an order of the letters NC{spatial}")
    vector = int(match[2] or (values["vector_length"] if values["tensor_vect"] else 1))
    blocks = (Block(roles[1][0], vector),) if vector > 1 else ()
    return str(Tag(tuple(axis for letter in match[1] for axis in axes[letter]), blocks))
