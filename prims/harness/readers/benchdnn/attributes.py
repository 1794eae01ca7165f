"""The --attr-* options. benchdnn's scale and zero point values are checked and dropped: the checker draws its own."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from prims.errors import InvalidArguments, unknown
from prims.harness.readers.benchdnn import driver
from prims.harness.readers.benchdnn.driver import Dims, Driver, Option, Values
from prims.kinds.algorithms import BINARY, ELTWISE, USE_DST
from prims.kinds.attr import ACCUMULATION_MODES, FPMATH_MODES

_EVERY_AXIS = -1
_POLICIES = {"common": 0, "host_scalar": 0, "per_oc": 2, "per_dim_01": 3, "per_ocic": 3}
_POLICIES |= {f"per_dim_{axis}": 1 << axis for axis in range(4)}
_POLICIES |= dict.fromkeys(("per_tensor", "mx", "dynamic_fp"), _EVERY_AXIS)
_DYNAMIC: Mapping[int | str, str] = {"mx": "floor", "dynamic_fp": "amax"}

Mask = int | str
"""A bit for each axis, or a policy, whose meaning may depend on the driver."""


class _Result(NamedTuple):
    dims: Dims
    channel_axis: int  # which the policy per_oc means


PostOp = Callable[[_Result], dict[str, Any]]
"""A post-op's entry in a case."""


class Depthwise(NamedTuple):
    """The post-op that the conv driver makes a kind of."""

    taps: int
    stride: int
    padding: int  # on the low side
    dtype: str  # of dst

    def __call__(self, dst: _Result) -> dict[str, Any]:
        raise InvalidArguments("one depthwise post-op may follow a forward 2-D convolution, and nothing else")


class Quantizable(NamedTuple):
    """One of a driver's tensors that can have scales and zero points."""

    name: str  # ours
    dims: Dims
    policies: Mapping[str, int | None] = {}  # where the driver departs from the usual masks; None is an error


class _Quantization(NamedTuple):
    argument: str
    mask: Mask
    dtype: str
    groups: Dims  # of the last axes


def driver_with(
    name: str,
    parse: Callable[[str], Any],
    build: Callable[[Any, Values], dict[str, Any]],
    *groups: Mapping[str, Option],
) -> Driver:
    """A driver with these groups of options, and those of the attributes, which every driver has."""
    return Driver(name, {key: option for group in (*groups, OPTIONS) for key, option in group.items()}, parse, build)


def quantizable(dims: Mapping[str, Dims], names: Mapping[str, str]) -> dict[str, Quantizable]:
    """`names` has ours for each of benchdnn's."""
    return {theirs: Quantizable(ours, dims[ours]) for theirs, ours in names.items()}


def of_unary(values: Values, src: Dims, dst: Dims | None = None, channel_axis: int = 1) -> dict[str, Any]:
    """`attributes` for a kind that makes dst of src."""
    dst, is_backward = dst or src, values.get("dir", "").startswith("bwd")
    tensors = quantizable({"src": src, "dst": dst}, {"src": "src", "dst": "dst"})
    return attributes(values, tensors, src if is_backward else dst, channel_axis)


def eltwise_algorithm(text: str) -> str:
    name = text.lower().removeprefix("eltwise_")
    name = "soft_relu" if name == "srelu" else name.removesuffix("_dst") + USE_DST * name.endswith("_dst")
    return driver.one_of("eltwise algorithm", ELTWISE)(name)


def attributes(values: Values, tensors: Mapping[str, Quantizable], dst: Dims, channel_axis: int = 1) -> dict[str, Any]:
    """The `attr` entry of a case, or nothing. `tensors` is keyed by benchdnn's names."""
    attr = {
        "post_ops": [post_op(_Result(dst, channel_axis)) for post_op in values["attr-post-ops"]],
        "scales": dict(_quantization(form, tensors) for form in values["attr-scales"]),
        "zero_points": dict(_quantization(form, tensors) for form in values["attr-zero-points"]),
        "fpmath": values["attr-fpmath"],
        "accumulation": values["attr-acc-mode"],
        "deterministic": values["attr-deterministic"],
        "dropout": values["attr-dropout"],
        "rounding": "stochastic" * ((_rounded_argument(values), "stochastic") in values["attr-rounding-mode"]),
        "precomputed_reductions": _reduction_group(values["attr-precomputed-reductions"]),
    }
    attr = {name: value for name, value in attr.items() if value and value != "strict"}
    return {"attr": attr} if attr else {}


def _quantization(form: _Quantization, tensors: Mapping[str, Quantizable]) -> tuple[str, dict[str, Any]]:
    if form.argument not in tensors:
        raise unknown("quantized argument", form.argument, tensors)
    name, sizes, policies = tensors[form.argument]
    bits = form.mask if isinstance(form.mask, int) else policies.get(form.mask, _POLICIES[form.mask])
    if bits is None:
        raise InvalidArguments(f"the policy {form.mask} has no meaning for this driver's {form.argument}")
    axes = [axis for axis in range(len(sizes)) if bits >> axis & 1]
    groups = dict(zip(reversed(range(len(sizes))), reversed(form.groups), strict=False))
    entry: dict[str, Any] = {"axes": axes, "groups": [groups.get(axis, 1) for axis in axes]}
    if form.argument == "dst" and form.mask in _DYNAMIC:  # on an input, these are only masks
        entry["dynamic"] = _DYNAMIC[form.mask]
    return name, entry | ({"dtype": driver.supported(form.dtype)} if form.dtype else {})


def _rounded_argument(values: Values) -> str:
    """benchdnn's name for the result of this pass. The rounding modes of other arguments do nothing."""
    return {"bwd_d": "diff_src", "bwd_w": "diff_weights", "bwd_wb": "diff_weights"}.get(values.get("dir", ""), "dst")


def _reduction_group(forms: list[_Quantization]) -> int | None:
    for form in forms:
        if form.argument != "src" or form.dtype != "s32" or form.groups[:-1] != (1,):
            raise InvalidArguments("precomputed reductions are s32 sums of src along K, as in src:per_tensor:s32:1x128")
    return forms[-1].groups[-1] if forms else None


def _mask(text: str) -> Mask:
    return driver.integer(text) if text[:1].isdigit() else driver.one_of("mask policy", _POLICIES)(text)


def _entries(parse: Callable[[str], Any]) -> Callable[[str], list]:
    return lambda text: [parse(entry) for entry in text.split("+")] if text else []


def _form(parse_value: Callable[[str], Any], text: str) -> _Quantization:
    argument, mask_text, *rest = driver.fields(text, 2, 5)
    mask = _mask(mask_text)
    if mask in (0, "common", "host_scalar") and (value := rest.pop(0)):
        parse_value(value)
    dtype, groups, *surplus = rest
    if any(surplus):
        raise InvalidArguments(f"{text!r} has too many fields: only a mask of one value is followed by that value")
    argument = "src" if argument == "src0" else argument
    return _Quantization(argument, mask, dtype and driver.data_type(dtype), driver.dims(groups) if groups else ())


def _scale(text: str) -> None:
    if driver.real(text) < 0:
        raise InvalidArguments(f"a scale cannot be negative, but is {text}")


def _operand(dtype: str, mask: str = "", tag: str = "", strides: str = "") -> Callable[[_Result], str]:
    dtype, parsed, layout = driver.data_type(dtype), _mask(mask or "0"), driver.tag(tag or "any")
    layout = "abx" if layout == "grouped" else layout  # a grouped matmul's own, whose rows are plain
    bits, steps = _POLICIES[parsed] if isinstance(parsed, str) else parsed, driver.dims(strides) if strides else ()

    def operand(dst: _Result) -> str:
        sizes = driver.masked(dst.dims, 1 << dst.channel_axis if parsed == "per_oc" else bits)
        return driver.tensor(sizes, dtype, layout, steps)

    return operand


def _post_op(text: str) -> PostOp | Depthwise:
    name = text.partition(":")[0].lower().removeprefix("eltwise_").removeprefix("binary_")
    if name == "sum":
        _, scale, zero_point, dtype = driver.fields(text, 1, 4)
        fields = {"scale": driver.real(scale or "1"), "zero_point": driver.integer(zero_point or "0")}
        fields_and_type = fields | ({"dtype": driver.data_type(dtype)} if dtype else {})
        return lambda dst: {"sum": fields_and_type}
    if name == "prelu":
        slopes = _operand("f32", driver.fields(text, 1, 2)[1], "axb")
        return lambda dst: {"prelu": {"desc": slopes(dst)}}
    if name == "select":
        _, first, second = driver.fields(text, 2, 3)
        other = _operand(*driver.fields(first, 1, 3, "."))
        condition = _operand("s8", *driver.fields(second or "per_tensor", 1, 2, "."))
        return lambda dst: {"binary": {"alg": name, "desc": other(dst), "condition": condition(dst)}}
    if name in BINARY:
        operand = _operand(*driver.fields(text, 2, 5)[1:])
        return lambda dst: {"binary": {"alg": name, "desc": operand(dst)}}
    if name == "dw":
        _, window, dtype = driver.fields(text, 2, 3)
        if not (match := re.fullmatch(r"k([1-9][0-9]{0,8})s([1-9][0-9]{0,8})p([0-9]{1,9})", window)):
            raise InvalidArguments(f"{window!r} is no window of a depthwise post-op, such as k3s2p1")
        return Depthwise(int(match[1]), int(match[2]), int(match[3]), driver.data_type(dtype or "f32"))
    name = "soft_relu" if name == "srelu" else name.removesuffix("_dst").removesuffix(USE_DST)
    if name not in ELTWISE:
        raise unknown("post-op", name, ["sum", "prelu", "dw", *BINARY, *(alg for alg in ELTWISE if USE_DST not in alg)])
    alpha, beta = (driver.real(value or "0") for value in driver.fields(text, 1, 4)[1:3])
    return lambda dst: {"eltwise": {"alg": name, "alpha": alpha, "beta": beta}}


def _fpmath(text: str) -> str:
    """Float activations with integer weights need no flag here, so `apply_to_int` changes nothing."""
    mode, apply_to_int = driver.fields(text, 1, 2)
    driver.boolean(apply_to_int or "false")
    return driver.one_of("fpmath mode", FPMATH_MODES)(mode)


def _rounding(text: str) -> tuple[str, str]:
    argument, mode = driver.fields(text, 2, 2)
    argument = driver.one_of("rounded argument", ("dst", "diff_src", "diff_weights", "diff_wei"))(argument)
    mode = driver.one_of("rounding mode", ("environment", "stochastic"))(mode)
    return "diff_weights" if argument == "diff_wei" else argument, mode


OPTIONS = {
    "attr-scales": Option(_entries(functools.partial(_form, _scale))),
    "attr-zero-points": Option(_entries(functools.partial(_form, driver.integer))),
    "attr-precomputed-reductions": Option(_entries(functools.partial(_form, driver.integer))),
    "attr-post-ops": Option(_entries(_post_op)),
    "attr-fpmath": Option(_fpmath, "strict"),
    "attr-acc-mode": Option(driver.one_of("accumulation", ACCUMULATION_MODES), "strict"),
    "attr-rounding-mode": Option(_entries(_rounding)),
    "attr-deterministic": Option(driver.boolean, "false"),
    "attr-scratchpad": Option(driver.one_of("scratchpad mode", ("library", "user")), "library"),
    "attr-dropout": Option(lambda text: driver.real(driver.fields(text, 1, 5)[0]) > 0, "0"),
}
