"""benchdnn's conv, deconv and ip drivers."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from prims.errors import InvalidArguments
from prims.harness.readers.benchdnn import attributes, descriptors, driver
from prims.harness.readers.benchdnn.driver import Dims, Driver, Option, Values

# For each backward pass: the tensors whose gradients it reads or writes, and the one that it computes.
_GRADIENTS = {"backward_data": (("src", "dst"), "src"), "backward_weights": (("weights", "bias", "dst"), "weights")}
# benchdnn's own meta-tags take a group axis for the output channels. These mean the same with it and without.
_WEIGHTS_TAGS = {"oix": ("abx", "abx"), "oxi": ("axb", "abxc")}
# They all ask for the same values, which are computed directly.
_ALGORITHMS = ("direct", "auto", "wino", "winograd")
_FUSED = "attr_post_op_dw_"  # begins the names of a depthwise post-op's tensors


class _Problem(NamedTuple):
    images: int
    groups: int | None  # None if the weights have no group axis
    inputs: int
    outputs: int
    axes: list[descriptors.Axis]


def _parse_filter(is_transposed: bool, descriptor: str) -> _Problem:
    keys = descriptors.read(descriptor, ["g", "mb", "ic", "oc", *descriptors.per_axis("iokspd")], needs=("ic", "oc"))
    return _Problem(keys["mb"], keys.get("g"), keys["ic"], keys["oc"], descriptors.windows(keys, is_transposed))


def _filter(kind: str, problem: _Problem, values: Values) -> dict[str, Any]:
    images, groups, inputs, outputs, axes = problem
    if groups and (inputs % groups or outputs % groups):
        raise InvalidArguments(f"g{groups} must divide both ic{inputs} and oc{outputs}")
    sizes, reached, filter, *_ = zip(*axes, strict=True)
    channels = (groups, outputs // groups, inputs // groups) if groups else (outputs, inputs)
    images = values["mb"] or images
    dims = {"src": (images, inputs, *sizes), "weights": (*channels, *filter), "dst": (images, outputs, *reached)}
    chain, is_forward = values["attr-post-ops"], values["dir"].startswith("fwd")
    places = [index for index, post_op in enumerate(chain) if isinstance(post_op, attributes.Depthwise)]
    if places and kind == "convolution" and is_forward and len(axes) == 2:
        if (groups or 1) > 1 or sizes != reached or filter != (1, 1):
            raise InvalidArguments("a depthwise post-op follows a 1x1 convolution with no groups, stride or padding")
        return _with_depthwise(dims | {"weights": (outputs, inputs, 1, 1)}, values, places[0])
    return _layer(kind, dims, values, descriptors.window_fields(axes))


def _with_depthwise(dims: Mapping[str, Dims], values: Values, place: int) -> dict[str, Any]:
    """What benchdnn calls dst is the middle. The result has ceil(size / stride) pixels, whatever the padding."""
    chain, (images, channels, *sizes) = values["attr-post-ops"], dims["dst"]
    taps, stride, low, dtype = chain[place]
    counts = [-(-size // stride) for size in sizes]
    forms = {name: values[name] for name in ("attr-scales", "attr-zero-points")}
    early = {name: [form for form in each if not form.argument.startswith(_FUSED)] for name, each in forms.items()}
    fields = _layer("pointwise_depthwise", dims, {**values, **early, "attr-post-ops": chain[:place]}, {})
    first = fields.pop("attr", {})
    if "dst" in first.get("zero_points", ()) or (middle := first.get("scales", {}).pop("dst", None) or {}).get("axes"):
        raise InvalidArguments("before a depthwise post-op, dst has one scale at most, and no zero point")

    dst, filter = (images, channels, *counts), (channels, 1, taps, taps)
    quantizable = {f"{_FUSED}wei": attributes.Quantizable("depthwise_weights", filter, {"per_oc": 1})}
    quantizable[f"{_FUSED}dst"] = attributes.Quantizable("dst", dst)
    late = {name: [form for form in each if form not in early[name]] for name, each in forms.items()}
    attr = attributes.attributes({**values, **late, "attr-post-ops": chain[place + 1 :]}, quantizable, dst).get(
        "attr", {}
    )
    attr |= {name: first[name] | attr.get(name, {}) for name in ("scales", "zero_points") if name in first}

    fields |= {"between": first.get("post_ops", []), "middle_dtype": values["dt"][2], "stride": stride, "attr": attr}
    fields["padding"] = [
        [low, (count - 1) * stride + taps - size - low] for count, size in zip(counts, sizes, strict=True)
    ]
    fields["depthwise_weights"] = driver.tensor(filter, values["dt"][1], "any")
    fields |= {"depthwise_bias": fields["bias"]} if "bias" in fields else {}
    fields |= {"middle_scale": "1:f32"} if middle else {}
    return fields | {"dst": driver.tensor(dst, dtype, values["dtag"])}


def _parse_inner_product(descriptor: str) -> tuple[Dims, int]:
    keys = descriptors.read(descriptor, ["mb", "ic", "oc", *descriptors.per_axis("i")], needs=("ic", "oc"))
    return descriptors.image(keys), keys["oc"]


def _inner_product(problem: tuple[Dims, int], values: Values) -> dict[str, Any]:
    src, outputs = driver.with_batch(problem[0], values), problem[1]
    dims = {"src": src, "weights": (outputs, *src[1:]), "dst": (src[0], outputs)}
    return _layer("inner_product", dims, values, {})


def _layer(kind: str, dims: Mapping[str, Dims], values: Values, window: Mapping[str, Any]) -> dict[str, Any]:
    direction, has_groups = values["dir"], len(dims["weights"]) > len(dims["src"])
    if (prop := driver.PROPS[direction]) == "backward":
        raise InvalidArguments(f"a {kind} has no direction {direction.upper()}")
    gradients, computed = _GRADIENTS.get(prop, ((), "dst"))
    layout = _WEIGHTS_TAGS[values["wtag"]][has_groups] if values["wtag"] in _WEIGHTS_TAGS else values["wtag"]
    tensors = driver.gemm_tensors(dims, {**values, "wtag": layout})
    bias = ("f64" if values["dt"][1] == "f64" else "f32") if direction in ("fwd_b", "bwd_wb") else values["bia-dt"]
    if bias != "undef" and computed != "src":
        tensors["bias"] = driver.tensor(dims["dst"][1:2], bias)
    tensors |= {f"diff_{name}": tensors[name] for name in gradients if name in tensors}

    policies = {"weights": {"per_oc": 3 if has_groups else 1}}
    quantizable = {
        theirs: attributes.Quantizable("diff_" * (ours in gradients) + ours, dims[ours], policies.get(ours, {}))
        for theirs, ours in driver.GEMM_TENSORS.items()
    }
    attr = attributes.attributes(values, quantizable, dims[computed])
    return {"kind": kind, "prop": prop, **tensors, **window, **attr}


def _filter_driver(name: str, kind: str) -> Driver:
    parse, build = functools.partial(_parse_filter, name == "deconv"), functools.partial(_filter, kind)
    algorithm = {"alg": Option(driver.algorithm(f"{kind}_", _ALGORITHMS), "direct")}
    return attributes.driver_with(name, parse, build, _OPTIONS, algorithm)


_OPTIONS = {**driver.direction("FWD_B"), **driver.GEMM_OPTIONS, **driver.BATCH}
DRIVERS = (
    _filter_driver("conv", "convolution"),
    _filter_driver("deconv", "deconvolution"),
    attributes.driver_with("ip", _parse_inner_product, _inner_product, _OPTIONS),
)
