"""benchdnn's rnn driver. Its problems have every initial and final state, and a bias."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from prims.errors import InvalidArguments
from prims.harness.readers.benchdnn import attributes, descriptors, driver
from prims.harness.readers.benchdnn.driver import Dims, Option, Values, tensor
from prims.kinds.rnn import CELLS
from prims.memory import MemoryDesc

_DIRECTIONS = {name: name for name in ("left2right", "right2left")}
_DIRECTIONS |= {name: f"bidirectional_{name}" for name in ("concat", "sum")}
# The type of most tensors, and that of the bias and the cell state.
_CONFIGURATIONS = {name: (name, name) for name in ("f32", "bf16", "f16")}
_CONFIGURATIONS |= {f"{name}f32": (name, "f32") for name in ("bf16", "f16")}
# The types of src_iter, src_layer, dst_iter and dst_layer. The weights are s8, and all else f32.
_INT8 = {
    "".join(types): dict(zip(("src_iter", "src_layer", "dst_iter", "dst_layer"), types, strict=True))
    for q in ("u8", "s8")
    for types in ((q, q, q, q), (q, q, q, "f32"), ("f32", q, "f32", q), ("f32", q, "f32", "f32"))
}
_MATRICES = {"weights_layer": ("scaling", [3, 4]), "weights_iter": ("scaling", [3, 4])}
_MATRICES["weights_projection"] = ("scaling-proj", [3])  # the option for its scales, and the axes of per_oc
_LEAK = 0.9  # of relu


class _Problem(NamedTuple):
    layers: int
    steps: int
    batch: int
    initial: int
    inputs: int
    hidden: int
    outputs: int


def _parse(descriptor: str) -> _Problem:
    keys = descriptors.read(descriptor, ["l", "t", "mb", "sic", "slc", "dhc", "dic"], needs=("sic",))
    hidden = keys.get("dhc", keys["sic"])
    channels = keys["sic"], keys.get("slc", keys["sic"]), hidden, keys.get("dic", hidden)
    return _Problem(keys.get("l", 1), keys.get("t", 1), keys["mb"], *channels)


def _build(problem: _Problem, values: Values) -> dict[str, Any]:
    cell, direction, prop = values["alg"], _DIRECTIONS[values["direction"]], driver.PROPS[values["prop"]]
    fields: dict[str, Any] = {"kind": "rnn", "prop": prop, "cell": cell, "direction": direction}
    if cell == "vanilla_rnn":
        if (activation := values["activation"]) == "undef":
            raise InvalidArguments("vanilla_rnn needs an activation")
        fields |= {"activation": activation, "alpha": _LEAK if activation == "relu" else 0.0}

    (dtype, wide), (src_tag, weights_tag, dst_tag) = _CONFIGURATIONS.get(values["cfg"], ("f32", "f32")), values["tag"]
    types = {"bias": wide, "src_iter_c": wide, "dst_iter_c": wide, "weights_peephole": "f32"}
    if is_int8 := values["cfg"] in _INT8:
        if prop != "forward_inference":
            raise InvalidArguments(f"the configuration {values['cfg']} is for inference, not for {prop}")
        types |= _INT8[values["cfg"]] | dict.fromkeys(_MATRICES, "s8")
    tags = {"src_layer": src_tag, "dst_layer": dst_tag, "weights_layer": weights_tag, "weights_iter": weights_tag}
    all_dims = _dims(problem, values)
    for name, dims in all_dims.items():
        has_gaps = name.startswith(("src", "dst")) and not values["trivial-strides"]
        spell, tag = _with_gaps if has_gaps else tensor, tags.get(name, "abx")
        fields[name] = spell(dims, types.get(name, dtype), tag)
        if prop == "backward":
            fields[f"diff_{name}"] = spell(dims, "f32" if dtype == "bf16" else types.get(name, dtype), tag)
    fields |= attributes.attributes(values, {}, all_dims["dst_layer"])
    if is_int8:
        fields["attr"] = fields.get("attr", {}) | _quantization({name: types.get(name) for name in all_dims}, values)
    return fields


def _quantization(types: Mapping[str, str | None], values: Values) -> dict[str, Any]:
    """oneDNN's q = scale * x + shift is a scale of 1 / scale, and for u8 a zero point, on each 8-bit tensor."""
    scales: dict[str, Any] = {name: {} for name, dtype in types.items() if dtype in ("s8", "u8")}
    for name, (option, axes) in _MATRICES.items():
        scales |= {name: {"axes": axes}} if name in scales and values[option] == "per_oc" else {}
    return {"scales": scales, "zero_points": {name: {} for name, dtype in types.items() if dtype == "u8"}}


def _dims(problem: _Problem, values: Values) -> dict[str, Dims]:
    layers, steps, batch, initial, inputs, hidden, outputs = problem
    layers, steps, batch = values["l"] or layers, values["t"] or steps, values["mb"] or batch
    stack, cell = (layers, 2 if values["direction"] in ("concat", "sum") else 1), CELLS[values["alg"]]
    dims = {
        "src_layer": (steps, batch, inputs),
        "src_iter": (*stack, batch, initial),
        "weights_layer": (*stack, inputs, cell.gates, hidden),
        "weights_iter": (*stack, initial, cell.gates, hidden),
        "bias": (*stack, cell.biases, hidden),
        "dst_layer": (steps, batch, outputs * (2 if values["direction"] == "concat" else 1)),
        "dst_iter": (*stack, batch, outputs),
    }
    optional = (
        (values["alg"] == "vanilla_lstm", dict.fromkeys(("src_iter_c", "dst_iter_c"), (*stack, batch, hidden))),
        (values["alg"].endswith("augru"), {"attention": (steps, batch, 1)}),
        (values["with-peephole"], {"weights_peephole": (*stack, 3, hidden)}),
        (values["with-projection"], {"weights_projection": (*stack, hidden, outputs)}),
    )
    return dims | {name: sizes for is_there, more in optional if is_there for name, sizes in more.items()}


def _with_gaps(dims: Dims, dtype: str, tag: str) -> str:
    """One unused element follows each row."""
    whole = MemoryDesc.parse(tensor((*dims[:-1], dims[-1] + 1), dtype, "abx" if tag in ("any", "undef") else tag))
    return tensor(dims, dtype, strides=whole.strides)


_OPTIONS = {
    "prop": driver.direction("FWD_I")["dir"],
    "cfg": Option(driver.one_of("configuration", (*_CONFIGURATIONS, *_INT8)), "f32"),
    "tag": Option(driver.one_or_each(driver.tag, 3), "any"),
    "alg": Option(driver.one_of("cell", CELLS), "vanilla_rnn"),
    "direction": Option(driver.one_of("direction", _DIRECTIONS), "left2right"),
    "activation": Option(driver.one_of("activation", ("relu", "tanh", "logistic", "undef")), "relu"),
    **dict.fromkeys(("with-peephole", "with-projection"), Option(driver.boolean, "false")),
    "trivial-strides": Option(driver.boolean, "true"),
    **dict.fromkeys(("l", "t", "mb"), driver.BATCH["mb"]),
    **dict.fromkeys(("scaling", "scaling-proj"), Option(driver.one_of("scaling", ("common", "per_oc")), "common")),
    # These change nothing: gradients always overwrite, and the checker needs no linear mode.
    "flags": Option(lambda text: text and driver.one_of("flag", ("o",))(text)),
    "skip-nonlinear": Option(driver.boolean, "false"),
}
RNN = attributes.driver_with("rnn", _parse, _build, _OPTIONS)
