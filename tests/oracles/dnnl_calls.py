"""A problem of ours as calls of oneDNN's C API, in the form that dnnl_process.py takes.

Only the spelling is translated here. A blocked layout goes by its tag, so that oneDNN alone says where its bytes lie.
"""

import re

from prims import MemoryDesc, post_ops
from prims.kinds.algorithms import USE_DST


class Inexpressible(Exception):
    """oneDNN's API cannot state the problem."""


# DNNL_ARG_*. A gradient has 128 more, but for those of the scale and the shift.
NUMBERS = {"src": 1, "src0": 1, "src1": 2, "src2": 3, "dst": 17, "weights": 33, "bias": 41}
NUMBERS |= {"mean": 49, "variance": 50, "scale": 51, "shift": 52}
NUMBERS |= {
    "src_layer": 1,
    "src_iter": 2,
    "src_iter_c": 3,
    "attention": 4,
    "dst_layer": 17,
    "dst_iter": 18,
    "dst_iter_c": 19,
}
NUMBERS |= {"weights_layer": 33, "weights_iter": 34, "weights_peephole": 35, "weights_projection": 36}
NUMBERS |= {f"diff_{name}": number + 128 for name, number in NUMBERS.items()} | {"diff_scale": 255, "diff_shift": 256}
_MULTIPLE_SRC, _SCALES, _ZERO_POINTS, _POST_OP = 1024, 4096, 8192, 32768
_ROUNDING_SEED, _REDUCTIONS = 508, 512
_MODES = {"floor": 2, "amax": 3}  # dnnl_quantization_mode_t
_OVERWRITE = 1  # dnnl_rnn_flags_diff_weights_overwrite
HINT, ENGINE = ["hint"], ["engine"]


def need(condition):
    if not condition:
        raise Inexpressible


def spelled(desc):
    need(desc.ndim and desc.size and not desc.offset and not desc.may_overlap_itself and min(desc.strides) >= 0)
    need(desc.is_plain or desc.matches(desc.tag))
    return ["desc", desc.dims, desc.dtype.name, desc.strides if desc.is_plain and not desc.is_dense else str(desc.tag)]


def dims(values):
    return ["dims", list(values)]


def algorithm(name):
    need(name.removeprefix("eltwise_") not in ("cos", "erf", "floor", "rsqrt", "sin"))
    return ["alg_kind", name]


def backward_weights(desc):
    """The layout in which an rnn's backward pass reads a matrix."""
    return desc.with_format("abdec" if desc.ndim == 5 else "abdc")


class Calls:
    """The step that runs a `PrimitiveDesc`'s problem, and the number and oneDNN's descriptor of each argument."""

    def __init__(self, pd):
        self.op, self.attr = op, attr = pd.op, pd.attr
        self.descs = {name: parameter.desc for name, parameter in pd.parameters.items() if name != "workspace"}
        self.numbers = {name: NUMBERS.get(name) for name in op.tensors() if name in self.descs}
        if op.kind in ("concat", "sum"):
            self.numbers |= {f"src{index}": _MULTIPLE_SRC + index for index in range(len(op.srcs))}
        need(op.blend == (1, 0) and not attr.dropout)
        self.prop = ["prop_kind", op.prop]
        function, *arguments = getattr(self, op.kind)()
        name, _, version = function.partition("/")
        create = f"{name}_primitive_desc_create{version and '_'}{version}"
        self.step = {"create": create, "arguments": arguments, "attr": [*self._post_ops(), *self._quantization()]}

    def tensors(self, names):
        return [spelled(self.descs[name]) if name in self.descs else None for name in names.split()]

    def at_rank_of_result(self, *names):
        rank = self.descs[self.op.result].ndim
        self.descs |= {name: self.descs[name].expand_rank(rank) for name in names if name in self.descs}

    def _post_ops(self):
        self.at_rank_of_result(*self.attr.operands())
        for index, post_op in enumerate(self.attr.post_ops):
            base, name = _POST_OP * (index + 1), getattr(post_op, "name", None)
            match post_op:
                case post_ops.Eltwise(alg=alg):
                    yield "post_ops_append_eltwise", algorithm(f"eltwise_{alg}"), post_op.alpha, post_op.beta
                case post_ops.Sum(dtype=dtype):
                    yield "post_ops_append_sum", post_op.scale, post_op.zero_point, ["dt", dtype.name] if dtype else 0
                case post_ops.Binary(alg=alg):
                    self.numbers[name] = base + NUMBERS["src1"]
                    self.numbers |= {f"{name}_condition": base + NUMBERS["src2"]} if alg == "select" else {}
                    yield (
                        "post_ops_append_binary_v2",
                        algorithm(f"binary_{alg}"),
                        *self.tensors(f"{name} {name}_condition"),
                    )
                case post_ops.Prelu():
                    slopes, self.numbers[name] = self.descs[name], base + NUMBERS["weights"]
                    need(slopes == MemoryDesc(slopes.dims, "f32", "channels_last"))
                    yield "post_ops_append_prelu", sum(1 << axis for axis, size in enumerate(slopes.dims) if size > 1)

    def _quantization(self):
        for forms, flag, what in (
            (self.attr.scales, _SCALES, "scales"),
            (self.attr.zero_points, _ZERO_POINTS, "zero_points"),
        ):
            for name, form in forms.items():
                need(name in self.op.tensors())
                ours, theirs, values = self.op.tensors()[name], self.descs[name], name + form.SUFFIX
                groups = form.groups_by_axis(name, ours)
                need(
                    not groups
                    or ours.dims == theirs.dims
                    or (self.op.kind.endswith("convolution") and [*groups] == [0])
                )
                mask = sum(1 << axis for axis in groups) if ours.dims == theirs.dims else 3 * len(groups)
                need(all(size == 1 or axis >= ours.ndim - 2 for axis, size in groups.items()))
                blocks = [groups.get(ours.ndim + axis, 1) for axis in (-2, -1)] if set(groups.values()) - {1} else []
                self.numbers[values] = flag + self.numbers[name]
                self.descs[values] = MemoryDesc((self.descs[values].size,), form.dtype)
                arguments = self.numbers[name], mask, len(blocks), dims(blocks), ["dt", form.dtype.name]
                if rule := getattr(form, "dynamic", None):
                    need(rule in _MODES)
                    yield "primitive_attr_set_scales_v3", *arguments, 0, _MODES[rule]
                else:
                    yield f"primitive_attr_set_{what}", *arguments
        if self.attr.rounding == "stochastic":
            self.numbers["rounding_seed"], self.descs["rounding_seed"] = _ROUNDING_SEED, MemoryDesc((1,), "s32")
            yield "primitive_attr_set_rounding", self.numbers[self.op.result], 1
        if group := self.attr.precomputed_reductions:
            self.numbers["src_reductions"] = _REDUCTIONS + self.numbers["src"]
            self.descs["src_reductions"] = MemoryDesc((self.descs["src_reductions"].size,), "s32")
            form = 2 ** self.descs["src"].ndim - 1, 2, dims((1, group)), ["dt", "s32"]
            yield "primitive_attr_set_precomputed_reductions", self.numbers["src"], *form
        factors = [self.descs[name].dtype for name in getattr(self.op, "factors", ())]
        if factors and factors[0].is_float and factors[1].is_integer:
            yield "primitive_attr_set_fpmath_mode_v2", 0, 1  # strict, and apply_to_int

    def _window(self):
        low, high = zip(*self.op.padding, strict=True)
        return dims(gap - 1 for gap in self.op.dilation), dims(low), dims(high)

    def _layer(self, head, tail):
        kind = self.op.kind
        if self.op.is_forward:
            return f"{kind}_forward", self.prop, *head, *self.tensors("src weights bias dst"), *tail
        names = "diff_src weights" if self.op.prop == "backward_data" else "src diff_weights diff_bias"
        return f"{kind}_{self.op.prop}", *head, *self.tensors(f"{names} diff_dst"), *tail, HINT

    def convolution(self):
        op = self.op
        need(not op.flip and op.border == "constant")
        for name in {"weights", "diff_weights"} & self.descs.keys() if op.groups > 1 and not op.has_group_axis else ():
            need((desc := self.descs[name]).is_plain)
            self.descs[name] = desc.reshape(op.groups, desc.dims[0] // op.groups, *desc.dims[1:])
        return self._layer([algorithm(f"{op.kind}_direct")], [dims(op.stride), *self._window()])

    deconvolution = convolution

    def inner_product(self):
        return self._layer([], [])

    def matmul(self):
        self.at_rank_of_result("src", "weights", "bias")
        return "matmul", *self.tensors("src weights bias dst")

    def _unary(self, head, tail, saved=""):
        if self.op.is_forward:
            return f"{self.op.kind}_forward", self.prop, *head, *self.tensors("src dst"), *tail
        return f"{self.op.kind}_backward", *head, *self.tensors(f"diff_src diff_dst {saved}"), *tail, HINT

    def eltwise(self):
        op = self.op
        return self._unary([algorithm(f"eltwise_{op.alg}")], [op.alpha, op.beta], "dst" if USE_DST in op.alg else "src")

    def softmax(self):
        return self._unary([algorithm("softmax_log" if self.op.log else "softmax_accurate")], [self.op.axis], "dst")

    def shuffle(self):
        return self._unary([], [self.op.axis, ["dim", self.op.group_size]])

    def pooling(self):
        op = self.op
        need(not op.ceil_mode)
        return self._unary([algorithm(f"pooling_{op.alg}")], [dims(op.stride), dims(op.kernel), *self._window()])

    def lrn(self):
        op = self.op
        return self._unary([algorithm(f"lrn_{op.alg}")], [["dim", op.local_size], op.alpha, op.beta, op.k], "src")

    def resampling(self):
        need(self.op.coordinates == "half_pixel")
        return self._unary([algorithm(f"resampling_{self.op.alg}"), None], [])

    def prelu(self):
        self.at_rank_of_result("weights", "diff_weights")
        if self.op.is_forward:
            return "prelu_forward", self.prop, *self.tensors("src weights dst")
        return "prelu_backward", *self.tensors("src weights diff_src diff_weights diff_dst"), HINT

    def binary(self):
        self.at_rank_of_result("src0", "src1", "src2")
        return "binary/v2", algorithm(f"binary_{self.op.alg}"), *self.tensors("src0 src1 src2 dst")

    def reduction(self):
        op = self.op
        need(op.sum_length > 1 and (op.keepdims or (not self.attr.operands() and op.dst.is_plain)))
        kept = [1 if axis in op.axis else size for axis, size in enumerate(op.src.dims)]
        self.descs["dst"] = self.descs["dst"] if op.keepdims else self.descs["dst"].reshape(kept)
        return "reduction", algorithm(f"reduction_{op.alg}"), *self.tensors("src dst"), op.p, op.eps

    def reorder(self):
        src, dst = self.tensors("src dst")
        return "reorder", src, ENGINE, dst, ENGINE

    def _sources(self):
        return ["descs", self.tensors(" ".join(name for name in self.descs if re.fullmatch(r"src\d+", name)))]

    def concat(self):
        return "concat", *self.tensors("dst"), len(self.op.srcs), self.op.axis, self._sources()

    def sum(self):
        return "sum", *self.tensors("dst"), len(self.op.srcs), ["floats", self.op.scales], self._sources()

    def _normalization(self, middle, version=""):
        op = self.op
        has_scale, has_shift = (op.scale or op.diff_scale) is not None, (op.shift or op.diff_shift) is not None
        adds = getattr(op, "src1", None) is not None
        need(has_scale == (op.scale is not None) and has_shift == (op.shift is not None) and (op.relu or not adds))
        bits = (op.global_stats, has_scale, has_shift, op.relu and not adds, adds, op.rms)
        flags = sum(bit << index for index, bit in enumerate(bits))

        # oneDNN takes no descriptors for these, but assumes them.
        vectors = [
            desc for name, desc in self.descs.items() if name.endswith(("scale", "shift")) and name in op.tensors()
        ]
        statistics = [self.descs[name] for name in ("mean", "variance") if name in self.descs]
        need(len(set(vectors)) <= 1 and len(set(statistics)) <= 1)
        need(all(desc == MemoryDesc(desc.dims, desc.dtype if version else "f32") for desc in vectors))
        need(all(desc.dtype.name == "f32" and (version or desc.matches("row_major")) for desc in statistics))
        need(self.descs.get("src1", self.descs["src"]) == self.descs["src"])
        need(self.descs.get("diff_src1") in (None, self.descs.get("diff_src")))
        types = [["dt", vectors[0].dtype.name if vectors else "f32"]] * bool(version)
        if op.is_forward:
            return f"{op.kind}_forward/{version}", self.prop, *self.tensors("src dst"), *middle, *types, op.eps, flags
        tensors = self.tensors("diff_src diff_dst src")
        return f"{op.kind}_backward/{version}", self.prop, *tensors, *middle, *types * 2, op.eps, flags, HINT

    def batch_normalization(self):
        return self._normalization([])

    def group_normalization(self):
        return self._normalization([["dim", self.op.groups]])

    def layer_normalization(self):
        return self._normalization(self.tensors("variance"), "v2")

    def rnn(self):
        op = self.op
        need(not op.merge_each_layer and op.bias and not self.attr.demands)
        cell = op.cell if op.cell == "vanilla_rnn" else op.cell.removeprefix("vanilla_")
        names = {"lstm": "src_iter_c weights_layer weights_iter weights_peephole weights_projection"}.get(
            cell, "attention " * cell.endswith("augru") + "weights_layer weights_iter"
        )
        names = f"src_layer src_iter {names} bias dst_layer dst_iter{' dst_iter_c' * (cell == 'lstm')}".split()
        descs = {name: getattr(op, name) for name in names} | self.descs
        if not op.is_forward:
            descs |= {name: backward_weights(descs[name]) for name in op.factors[1:]}
            need(all((descs[name] is None) == (f"diff_{name}" not in descs) for name in names))
            names += [f"diff_{name}" for name in names]
        tensors = [descs.get(name) and spelled(descs[name]) for name in names]
        direction = ["rnn_direction", op.direction if "_" in op.direction else f"unidirectional_{op.direction}"]
        head, tail = ([algorithm(f"eltwise_{op.activation}")], [op.alpha, 0.0]) if op.activation else ([], [])
        if op.is_forward:
            return f"{cell}_forward", self.prop, *head, direction, *tensors, 0, *tail
        return f"{cell}_backward", self.prop, *head, direction, *tensors, _OVERWRITE, *tail, HINT
