"""oneDNN's own ONEDNN_VERBOSE lines. A benchdnn driver reads a line's sizes, algorithm and attributes, and then each
tensor takes the type and the layout that the line gives it, which is more than a driver's options can say."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from prims.errors import InvalidArguments, Unimplemented
from prims.harness.case import Case
from prims.harness.readers.benchdnn import Interpreter
from prims.harness.readers.benchdnn.driver import dims, tensor

_DRIVERS = {name: name for name in ("binary", "concat", "eltwise", "lrn", "matmul", "prelu", "reduction", "reorder")}
_DRIVERS |= {name: name for name in ("resampling", "rnn", "sdpa", "shuffle", "softmax", "sum")}
_DRIVERS |= {f"{over}_normalization": f"{over[0]}norm" for over in ("batch", "group", "layer")}
_DRIVERS |= {"convolution": "conv", "deconvolution": "deconv", "inner_product": "ip", "gemm_api": "matmul"}
_DRIVERS |= {"pooling": "pool", "zero_pad": "zeropad", "logsoftmax": "softmax"}
_DIRECTIONS = {"forward_training": "FWD_D", "forward_inference": "FWD_I", "backward": "BWD_DW"}
_DIRECTIONS |= {"backward_data": "BWD_D", "backward_weights": "BWD_W"}
# Ours for the parts of a tensor's name.
_NAMES = {"wei": "weights", "bia": "bias", "proj": "projection", "data": "src"}
_NAMES |= {"query": "queries", "key": "keys", "val": "values", "msk": "mask"}
_NEEDED = {driver: {"src", "weights", "dst"} for driver in ("conv", "deconv", "ip", "matmul")}
_NEEDED |= {"rnn": {"src_layer", "weights_layer", "dst_layer"}, "sdpa": {"queries", "keys", "values", "dst"}}

# The format's version, the timestamp and the component came in later releases.
_LINE = re.compile(
    r"(?P<library>onednn|dnnl|mkldnn)_verbose,(?:v\d+,)?(?:[\d.]+,)?(?:(?P<component>[a-z_]+),)?"
    r"(?P<event>exec(?::external)?|create(?::\w*(?:hit|miss|blob))?)(?:,|\s*$)"
    r"(?P<rest>(?:(?!onednn_verbose,).)*)"  # threads and processes may print into one another's lines
)
_RELEASE = re.compile(r"_verbose,(?:v\d+,)?info,[\w() -]+ v(\d{1,4})\.")
# name, type, properties, format kind, tag, strides (in later releases), flags
_TENSOR = re.compile(r"(\w+?)[:_](undef|[a-z]+\d\w*):(\w*):(\w+):(\w*):(?:([\dx*]*):)?(\S*)")


class _Tensor(NamedTuple):
    name: str  # ours
    dtype: str
    tag: str
    strides: str
    flags: str  # or "encoding:" and a sparse tensor's

    def like(self, other: str) -> str:
        """With the dims of another tensor's text."""
        return tensor(dims(other.partition(":")[0]), self.dtype, self.tag, dims(self.strides) if self.strides else ())


def holds_exec_line(text: str) -> bool:
    return _LINE.search(text) is not None


def read_log(lines: Iterable[str], file: str | None = None, suite: str = "onednn") -> list[Case]:
    """The distinct problems that ran, or if none did, that were created. An unreadable one has its reason."""
    events: dict[str, dict[str, tuple[int, re.Match[str]]]] = {"e": {}, "c": {}}  # exec and create, less their times
    release = None
    for number, line in enumerate(lines, 1):
        if "_verbose," in line:
            release = int(found[1]) if (found := _RELEASE.search(line)) else release
            for match in _LINE.finditer(line):
                events[match["event"][0]].setdefault(match["rest"].rpartition(",")[0], (number, match))

    cases: dict[str, Case] = {}
    for statement, (number, match) in (events["e"] or events["c"]).items():
        where, fields = f"line {number}: " if file else "", match["rest"].split(",")
        try:
            case = _case(match["component"], fields)
            cases.setdefault(case.identity, case._replace(suite=suite, name=where + case.name))
        except (InvalidArguments, Unimplemented) as error:
            reason = f"{file}:{number}: {error}" if file else str(error)
            if not match["component"] and (match["library"] != "onednn" or release is None or release < 3):
                reason += (
                    ". The line has the form of oneDNN before 3.0, which is read only in part: log with 3.0 or later"
                )
            name = " ".join(fields[1:2] + fields[7:8]) or "onednn_verbose"
            cases[statement] = Case(suite, where + name, {}, refusal=type(error)(reason))
    return list(cases.values())


def _case(component: str | None, fields: list[str]) -> Case:
    if component == "graph":
        raise Unimplemented("a partition of oneDNN's graph API is not read. Its primitives have lines of their own")
    if len(fields) < 9:
        raise InvalidArguments("the line is cut short")
    _, kind, _, prop, memories, attributes, auxiliary, problem, *_ = (field.strip() for field in fields)
    if (driver := _DRIVERS.get(kind.removesuffix("_v2"))) is None:
        raise Unimplemented(f"prims does not read oneDNN's primitive {kind}")
    if "*" in problem:
        raise Unimplemented(f"the sizes {problem} are known only at run time: log the exec lines too")
    if not re.fullmatch(r"\w[\w:.+-]*", sizes := problem.partition(" ")[0]):  # early releases add dst's
        raise InvalidArguments(f"cannot read the sizes {problem!r}")
    tensors = _tensors(driver, memories)
    if kind == "gemm_api":
        tensors, attributes = _with_blas_arguments(tensors, attributes)

    tokens = [f"--{driver}", *_options(driver, tensors, auxiliary), *_attributes(attributes)]
    tokens += ["--alg=logsoftmax"] * (kind == "logsoftmax")
    if prop != "undef" and driver != "matmul":
        tokens.append(f"--{'prop' if driver == 'rnn' else 'dir'}={_DIRECTIONS.get(prop, prop)}")
    sources = sizes.split(":")
    interpreter, descriptor = Interpreter(), ":".join(sources[:2]) if driver == "binary" else sizes
    (case,) = [case for token in (*tokens, descriptor) for case in interpreter.read(token)]
    if case.refusal:
        raise case.refusal
    found = dict(case.fields) | ({"src2": sources[2]} if driver == "binary" and len(sources) > 2 else {})
    forms = " ".join(f"{each.dtype}:{each.strides or each.tag}" for each in tensors[:3])
    return case._replace(name=f"--{driver} {case.name} {forms}", fields=_with_tensors(found, tensors))


def _tensors(driver: str, memories: str) -> list[_Tensor]:
    """A layout that oneDNN chose is `any` again."""
    found = []
    for text in memories.split():
        if not (match := _TENSOR.fullmatch(text)):
            raise InvalidArguments(f"cannot read the tensor {text!r}")
        name, dtype, properties, format, tag, strides, flags = match.groups("")
        is_opaque = format != "blocked" or not re.match(r"f0|$", flags)  # such as weights with compensation
        if is_opaque and driver == "reorder":
            raise Unimplemented("prims has no compensation reorders, nor oneDNN's other opaque formats")
        if format == "sparse":
            flags = f"encoding:{tag}"
        tag = "any" if is_opaque or "a" in properties else tag
        strides = strides if tag.islower() and tag != "any" and "*" not in strides else ""
        if dtype != "undef":
            found.append(
                _Tensor("_".join(_NAMES.get(part, part) for part in name.split("_")), dtype, tag, strides, flags)
            )
    if missing := _NEEDED.get(driver, {"src"}) - {each.name.removeprefix("diff_") for each in found}:
        raise InvalidArguments(f"cannot find {min(missing)} among the tensors {memories!r}")
    return found


def _with_blas_arguments(tensors: list[_Tensor], attributes: str) -> tuple[list[_Tensor], str]:
    """sgemm and its like put their leading dimensions, alpha and beta among the attributes."""
    given = dict(re.findall(r"(ld[abc]|oscale|sum)(?::common)?:(\S+)", attributes))
    for index, (each, name) in enumerate(zip(tensors, ("lda", "ldb", "ldc"), strict=False)):
        if name in given:
            tensors[index] = each._replace(strides=f"{given[name]}x1" if each.tag == "ab" else f"1x{given[name]}")
    steps = [f"{step}:{given[name]}" for name, step in (("oscale", "linear"), ("sum", "sum")) if name in given]
    return tensors, f"attr-post-ops:{'+'.join(steps)}"


def _options(driver: str, tensors: list[_Tensor], auxiliary: str) -> Iterator[str]:
    """Those that decide what is computed, and which tensors there are."""
    named = {each.name.removeprefix("diff_"): each for each in reversed(tensors)}
    if driver == "sum":
        yield f"--sdt={':'.join(each.dtype for each in tensors if each.name == 'src')}"
    elif driver == "lnorm" and "stats" in named:
        yield f"--stat_tag={named['stats'].tag}"
    elif driver == "rnn":
        yield from (f"--with-{name}=true" for name in ("peephole", "projection") if f"weights_{name}" in named)
        if (quantized := named["src_layer"].dtype) in ("u8", "s8"):
            state = named.get("src_iter", named.get("dst_iter", named["src_layer"])).dtype
            yield f"--cfg={state}{quantized}{state}{named['dst_layer'].dtype}"
    elif driver == "sdpa":  # the driver exchanges the last axes of the keys
        yield f"--ktag={named['keys'].tag}"
        if mask := re.search(r"msk:(\S+)", auxiliary):
            yield f"--mask={re.sub(r'^(?=[12]d)', 'buffer_', mask[1]).replace(':', '_')}"
        return
    elif "bias" in named:
        yield f"--bia-dt={named['bias'].dtype}"
        yield from (f"--bia_mask={mask}" for mask in re.findall(r"_mask(\d+)", named["bias"].flags))
    if driver in ("conv", "matmul"):
        operands = named["src"], named["weights"], named.get("src_fused", named["dst"])  # before a depthwise post-op
        encodings = [each.flags.partition("encoding:")[2] for each in operands]
        if any(encodings) or "src_fused" in named:
            yield f"--dt={':'.join(each.dtype for each in operands)}"
            yield from [f"--encoding={':'.join(encodings)}"] * any(encodings)
    for name, _, value in (word.partition(":") for word in auxiliary.split()):
        if driver == "rnn" and name in ("direction", "activation"):
            yield f"--{name}={value.rpartition('_')[2]}"
        elif not (driver in ("conv", "deconv") or (driver, name) == ("rnn", "flags")):
            yield f"--{name}={value}"


def _attributes(attributes: str) -> Iterator[str]:
    """The log has no values, but benchdnn's notation needs one wherever the mask is 0."""
    for text in attributes.split():
        name, _, value = text.partition(":")
        if name == "attr-scratchpad" or name.startswith("rnn_"):
            continue
        if not name.startswith("attr-"):
            raise InvalidArguments(f"cannot read the attribute {text!r}")
        if name in ("attr-scales", "attr-zero-points"):
            value = re.sub(r"(^|\+)(\w+):0(?=:|\+|$)", r"\1\2:0:1", value.replace(":host_scalar", ""))
            value = re.sub(r":\d+(:\w+:[\dx]+):dynamic_(mx|fp)", r":dynamic_\2\1", value).replace("dynamic_mx", "mx")
        value = re.sub(r"binary_select:([^+]*)", lambda match: "select:" + ".".join(match[1].split(":")[:3]), value)
        yield f"--{'attr-acc-mode' if name == 'attr-acc' else name}={'0.5' if name == 'attr-dropout' else value}"


def _with_tensors(fields: dict[str, Any], tensors: list[_Tensor]) -> dict[str, Any]:
    sources = [each for each in tensors if each.name == "src"]
    named = {each.name: each for each in tensors}
    if "srcs" in fields:
        if len(sources) != len(fields["srcs"]):
            raise InvalidArguments(f"the line has {len(sources)} sources, and the sizes of {len(fields['srcs'])}")
        fields["srcs"] = [each.like(text) for each, text in zip(sources, fields["srcs"], strict=True)]
    elif fields["kind"] == "binary":
        named |= {f"src{index}": each for index, each in enumerate(sources)}
    elif fields["kind"] == "rnn":
        fields, named = _rnn(fields, named)
    elif fields["kind"] == "sdpa" and "keys" in named:
        sizes, _, layout = fields["keys"].split(":")
        fields["keys"] = f"{sizes}:{named.pop('keys').dtype}:{layout}"
    elif fields["kind"] == "sparse_matmul":
        del named[fields["sparse"]]
    elif fields["kind"] == "pointwise_depthwise":
        fields.pop("depthwise_bias", None)
        fields |= (
            {"depthwise_bias": named["bias_fused"].like(fields["dst"].split("x")[1])} if "bias_fused" in named else {}
        )
    elif "src" in named:  # one descriptor may stand for both sides
        named = dict.fromkeys(("dst", "src1"), named["src"]) | named
    if gradient := named.pop("diff", None):
        named |= {"diff_src": gradient, "diff_dst": gradient}
    if "dst_dtype" in fields and "src" in named:
        fields["dst_dtype"] = named["src"].dtype

    for name in [name for name in named if name.startswith("diff_") and fields.get("prop", "").startswith("backward")]:
        if text := fields.get(name.removeprefix("diff_"), fields.get("src") if name == "diff_dst" else None):
            fields.setdefault(name, text)
    for name, text in fields.items():  # a pass names a tensor or its gradient, and seldom both
        each = named.get(name) or named.get(name.removeprefix("diff_")) or named.get(f"diff_{name}")
        if each and isinstance(text, str):
            fields[name] = each.like(text)
    return fields


def _rnn(fields: dict[str, Any], named: Mapping[str, _Tensor]) -> tuple[dict[str, Any], dict[str, _Tensor]]:
    """The driver has every state and a bias. The log omits a leak, attention, and the cell states beside the others."""
    logged = {name.removeprefix("diff_") for name in named}
    absent = [name for name in ("src_iter", "dst_iter", "bias") if name not in logged]
    kept = {
        name: value for name, value in fields.items() if name.removeprefix("diff_").removesuffix("_c") not in absent
    }
    for forms in (kept.get("attr", {}).get(name, {}) for name in ("scales", "zero_points")):
        for name in absent:
            forms.pop(name, None)
    layers = {name: each._replace(tag="abx", strides="") for name, each in named.items() if name.endswith("src_layer")}
    attention = {name.replace("src_layer", "attention"): each for name, each in layers.items()}
    return kept | {"alpha": 0.0}, {**named, **attention}
