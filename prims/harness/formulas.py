"""Each kind's problem as a PyTorch user would write it. Importing this loads PyTorch."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from prims.dispatch.impl import require
from prims.harness import (
    channel_formulas,
    torch_attention,
    torch_filters,
    torch_normalizations,
    torch_rnn,
    torch_windows,
)
from prims.kinds import post_ops
from prims.kinds.attr import Attr, Quantization
from prims.memory import MemoryDesc, dtypes
from prims.memory.tags import Tag, channels_last

Tensors = Mapping[str, Any]
Descs = dict[str, MemoryDesc]


class Formula(NamedTuple):
    """`function` gives the result's values from the arguments, all in logical order."""

    name: str
    function: Callable[[Tensors], Any]
    worth_compiling: bool = True  # False for a single call into a vendor's library
    prepare: Callable[[Tensors], Tensors] = dict  # what a user would do to the arguments ahead of time


def formulas(op: Any, attr: Attr, descs: Descs) -> list[Formula]:
    """The ways to compute a problem, or a refusal through `require`.

    `descs` has the layouts that we use. Where the problem says `any`, it is changed to what PyTorch is fastest on.
    """
    require(op.kind in _KINDS, "none is written for {}", op.kind)
    is_filter = op.kind in ("convolution", "deconvolution")
    takes_blend = op.kind == "gemm" or op.blend == (1, 0) or (is_filter and op.beta == 0)
    require(takes_blend and not attr.dropout, "none takes these attributes")
    require(op.kind == "matmul" or not attr.zero_points, "none takes zero points on a {}", op.kind)
    require(op.kind in ("matmul", "reorder") or not attr.scales, "none takes scales on a {}", op.kind)
    require(op.is_forward or op.kind != "rnn", "none is written for this pass")
    return list(_KINDS[op.kind](op, attr, descs))


def _matmul(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    _use_default_layouts(op, descs, *op.factors)
    if op.src.dtype.bits == 8:
        require(not attr.zero_points, "none takes zero points with 8-bit activations")
        yield _with_post_ops(_scaled_matmul(op, attr, descs) if op.src.dtype.is_float else _int8_matmul(op, attr), attr)
        return
    prepare: Callable[[Tensors], Tensors] = dict
    if op.weights.dtype.bits <= 8:
        prepare = _decoding_weights(op, attr, descs)
    else:
        require(not (attr.scales or attr.zero_points), "none takes scales or zero points with wide factors")
        _require_one_float_type(op)
    is_column_major = op.dst.ndim == 2 and descs["dst"].axis_order == (1, 0)

    def product(t: Tensors) -> Any:
        if op.bias is not None and op.dst.ndim == 2 and not is_column_major:
            return torch.addmm(t["bias"], t["src"], t["weights"])
        result = (t["weights"].T @ t["src"].T).T if is_column_major else t["src"] @ t["weights"]
        return result if op.bias is None else result + t["bias"]

    yield _with_post_ops(Formula("cuBLAS", product, worth_compiling=False, prepare=prepare), attr)


def _decoding_weights(op: Any, attr: Attr, descs: Descs) -> Callable[[Tensors], Tensors]:
    """The peer of quantized weights is the model that was never quantized: it gets them decoded, in src's type."""
    require({*attr.scales, *attr.zero_points} <= {"weights"}, "none takes scales or zero points on these arguments")
    for name in ("weights", "weights_zero_point"):
        if name in descs and descs[name].dtype.bits == 4:
            descs[name] = descs[name].with_dtype(dtypes.s8)
    dims = op.weights.dims

    def spread(t: Tensors, form: Quantization) -> Any:
        groups = form.groups_by_axis("weights", op.weights)
        values = t["weights" + form.SUFFIX].reshape([size // groups.get(axis, size) for axis, size in enumerate(dims)])
        for axis, group in groups.items():
            values = values.float().repeat_interleave(group, axis)
        return values.float()

    def decode(t: Tensors) -> Tensors:
        weights = t["weights"].to(torch.float32, copy=True)  # which keeps the layout
        if attr.zero_points:
            weights -= spread(t, attr.zero_points["weights"])
        if attr.scales:
            weights *= spread(t, attr.scales["weights"])
        return {**t, "weights": weights.to(t["src"].dtype)}

    return decode


def _int8_matmul(op: Any, attr: Attr) -> Formula:
    is_plain = op.dst.ndim == 2 and op.bias is None and not attr.scales
    require(is_plain and op.src.dtype == op.weights.dtype == dtypes.s8, "torch._int_mm takes two s8 matrices alone")
    return Formula("cuBLASLt", lambda t: torch._int_mm(t["src"], t["weights"]), worth_compiling=False)


def _scaled_matmul(op: Any, attr: Attr, descs: Descs) -> Formula:
    require(op.dst.ndim == 2, "only 2-D fp8 products with scales have one")
    forms = {name: scale.groups_by_axis(name, descs[name]) for name, scale in attr.scales.items()}
    in_blocks = forms == {"src": {0: 1, 1: 128}, "weights": {0: 128, 1: 128}}
    require(
        in_blocks or forms in ({"src": {0: 1}, "weights": {1: 1}}, {"src": {}, "weights": {}}),
        "torch._scaled_mm needs a scale for each factor, for each row and column, or for 1x128 and 128x128 blocks",
    )
    m, _, k = op.mnk
    require(not in_blocks or (m % 4, k % 512) == (0, 0), "cuBLASLt's block scales need M % 4 == 0 and K % 512 == 0")

    def arrange_scales(t: Tensors) -> Tensors:
        """cuBLASLt reads both tables of block scales column by column."""
        rows, columns = t["src_scale"], t["weights_scale"]
        if in_blocks:
            return {**t, "src_scale": rows.T.contiguous().T, "weights_scale": columns.T.contiguous().T}
        return {**t, "src_scale": rows.view(-1, 1), "weights_scale": columns.view(1, -1)}

    def product(t: Tensors) -> Any:
        return torch._scaled_mm(
            t["src"],
            t["weights"],
            t["src_scale"],
            t["weights_scale"],
            bias=t.get("bias"),
            out_dtype=getattr(torch, op.dst.dtype.long_name),
            use_fast_accum=attr.accumulation in ("relaxed", "any") and not in_blocks,
        )

    return Formula("torch._scaled_mm", product, worth_compiling=False, prepare=arrange_scales)


def _gemm(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    _require_one_float_type(op)
    require(op.dst.ndim == 2, "torch.addmm takes no batch")
    require(op.beta == 0 or (op.bias is None and not attr.post_ops), "torch.addmm adds a bias or dst, and no more")
    _use_default_layouts(op, descs, *op.factors)
    alpha, beta, transa, transb, has_bias = op.alpha, op.beta, op.transa, op.transb, op.bias is not None
    dims, strides = descs["dst"].dims, descs["dst"].strides

    def product(t: Tensors) -> Any:
        a, b = t["a"].T if transa else t["a"], t["b"].T if transb else t["b"]
        if has_bias:
            return torch.addmm(t["bias"], a, b, alpha=alpha, beta=alpha)
        return (t["dst"] if beta != 0 else a.new_empty_strided(dims, strides)).addmm_(a, b, alpha=alpha, beta=beta)

    def with_old_dst(t: Tensors) -> Tensors:
        """It starts as zero, as ours does when the two are compared."""
        return {**t, "dst": t["a"].new_empty_strided(dims, strides).zero_()} if beta != 0 else t

    yield _with_post_ops(Formula("cuBLAS", product, worth_compiling=False, prepare=with_old_dst), attr)


def _inner_product(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """Features are flattened in the order in which the weights, or their gradient, store them."""
    _require_one_float_type(op)
    name = "diff_weights" if op.prop == "backward_weights" else "weights"
    if op.tensors()[name].is_any and op.src.ndim == 2:
        _use_default_layouts(op, descs, name)
    order = [0, *[axis for axis in descs[name].axis_order if axis]]
    sizes, back = [op.src.dims[axis] for axis in order[1:]], [order.index(axis) for axis in range(len(order))]

    def flat(tensor: Any) -> Any:
        return tensor.permute(order).flatten(1)

    def forward(t: Tensors) -> Any:
        return functional.linear(flat(t["src"]), flat(t["weights"]), t.get("bias"))

    def backward_data(t: Tensors) -> Any:
        return (t["diff_dst"] @ flat(t["weights"])).unflatten(1, sizes).permute(back)

    def backward_weights(t: Tensors) -> Any:
        if op.diff_bias is not None:
            t["diff_dst"].sum(0)  # timed, though only the result is compared
        return (t["diff_dst"].T @ flat(t["src"])).unflatten(1, sizes).permute(back)

    require(op.diff_bias is None or not attr.post_ops, "a compiler would drop diff_bias from a fused formula")
    function = {"backward_data": backward_data, "backward_weights": backward_weights}.get(op.prop, forward)
    yield _with_post_ops(Formula("cuBLAS", function, worth_compiling=False), attr)


def _gated_mlp(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """Weights given as `any` have the layout of a Linear layer's, whose transpose they are."""
    _require_one_float_type(op)
    _use_default_layouts(op, descs, *op.factors)
    activation = _activation(op.gate)

    def mlp(t: Tensors) -> Any:
        return (activation(t["src"] @ t["weights_gate"]) * (t["src"] @ t["weights_up"])) @ t["weights_down"]

    yield _with_post_ops(Formula(EAGER, mlp), attr)


def _convolution(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    _require_one_float_type(op)
    # PyTorch converts every tensor to channels-last if the strides of any one suggest it, even on size-1 axes.
    rank, first = op.src.ndim, op.factors[0]
    layout = channels_last(rank) if descs[first].axis_order[-1] == 1 else Tag(tuple(range(rank)))
    for name, desc in op.tensors().items():
        if desc.ndim == rank and (desc.is_any or desc.matches(layout)):
            descs[name] = desc.with_format(layout)
    window = (op.stride, [low for low, _ in op.padding], op.dilation)
    geometry = (*window, op.is_transposed, torch_filters.output_padding(op), op.groups)
    prepare, gradient = functools.partial(torch_filters.prepared, op, layout), descs[op.result]
    if op.prop == "backward_weights" and (op.flip or op.has_group_axis or op.is_transposed):
        natural, gradient = torch_filters.gradient_layout(op, layout), torch_filters.weights_desc(op, layout)
        descs |= {op.result: natural} if op.diff_weights.is_any else {}

    def forward(t: Tensors) -> Any:
        return torch.convolution(t["src"], t["weights"], t.get("bias"), *geometry)

    def backward(t: Tensors) -> Any:
        # The gradient takes its shape and layout from the tensor that it is the gradient of, which is not read.
        model = t["diff_dst"].new_empty_strided(gradient.dims, gradient.strides)
        wanted = [op.prop == "backward_data", op.prop == "backward_weights", op.diff_bias is not None]
        tensors = (t["diff_dst"], t.get("src", model), t.get("weights", model))
        gradients = torch.ops.aten.convolution_backward(*tensors, [op.dst.dims[1]], *geometry, wanted)
        return gradients[0] if wanted[0] else torch_filters.our_gradient(op, gradients[1])

    yield _with_post_ops(Formula("cuDNN", forward if op.is_forward else backward, False, prepare), attr)

    ends_in_relu = attr.post_ops[-1:] == (post_ops.Eltwise("relu"),)
    if op.is_forward and ends_in_relu and not op.is_transposed and torch.cuda.is_available():
        for formula in _fused_by_cudnn(op, attr.post_ops[:-1], (*window, op.groups)):
            yield formula._replace(prepare=prepare)


def _fused_by_cudnn(op: Any, before_relu: tuple, window: tuple) -> Iterator[Formula]:
    def relu(t: Tensors) -> Any:
        return torch.cudnn_convolution_relu(t["src"], t["weights"], t.get("bias"), *window)

    def add_relu(t: Tensors) -> Any:
        return torch.cudnn_convolution_add_relu(
            t["src"], t["weights"], t[before_relu[0].name], 1, t.get("bias"), *window
        )

    match before_relu:
        case ():
            yield Formula("cuDNN fused", relu, worth_compiling=False)
        case (post_ops.Binary(alg="add", desc=desc),) if desc.dims == op.dst.dims:
            yield Formula("cuDNN fused", add_relu, worth_compiling=False)


def _windows(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    _require_one_float_type(op)
    has_one_output = op.kind != "pooling" or not op.is_forward or op.workspace is None
    require(has_one_output or not attr.post_ops, "a compiler would drop the workspace from a fused formula")
    function, prepare = torch_windows.steps(op, descs[op.result])
    yield _with_post_ops(Formula(EAGER, function, has_one_output, prepare), attr)


def _sdpa(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require(not attr.post_ops, "none takes post-ops on an sdpa")
    return (Formula(name, function, False, prepare) for name, function, prepare in torch_attention.ways(op))


def _rnn(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    torch_rnn.require_module(op)
    require(not attr.post_ops, "none takes post-ops")
    yield Formula("cuDNN", torch_rnn.forward, worth_compiling=False, prepare=functools.partial(torch_rnn.prepared, op))


def _plain(function: Callable[[Any], Callable[[Tensors], Any]]) -> Callable[[Any, Attr, Descs], Iterator[Formula]]:
    """For a kind that PyTorch computes with its own kernels."""

    def build(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
        _require_one_float_type(op)
        has_one_output = op.prop != "backward"  # a compiler would drop the gradient that is not returned
        require(has_one_output or not attr.post_ops, "none takes post-ops in this pass")
        yield _with_post_ops(Formula(EAGER, function(op), worth_compiling=has_one_output), attr)

    return build


def _eltwise(op: Any) -> Callable[[Tensors], Any]:
    if not op.is_forward:
        return channel_formulas.eltwise_gradient(op)
    function = _activation(op)
    return lambda t: function(t["src"])


def _binary(op: Any) -> Callable[[Tensors], Any]:
    function = _operator(op.alg)
    return lambda t: function(t["src0"], t["src1"])


def _softmax(op: Any) -> Callable[[Tensors], Any]:
    if not op.is_forward:
        gradient = torch._log_softmax_backward_data if op.log else torch._softmax_backward_data
        return lambda t: gradient(t["diff_dst"], t["dst"], op.axis, t["dst"].dtype)
    function = torch.log_softmax if op.log else torch.softmax
    if op.inf_as_zero:
        zero = -torch.inf if op.log else 0
        return lambda t: function(t["src"], op.axis).masked_fill(t["src"].isneginf().all(op.axis, keepdim=True), zero)
    return lambda t: function(t["src"], op.axis)


def _normalization(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    for library, function in torch_normalizations.functions(op):
        prepare = functools.partial(torch_normalizations.prepared, op)
        yield _with_post_ops(Formula(library or EAGER, function, not library, prepare), attr)


def _reduction(op: Any) -> Callable[[Tensors], Any]:
    functions = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
    require(op.alg in functions and op.axis, "none is written for {} over the axes {}", op.alg, op.axis)
    function = functions[op.alg]
    return lambda t: function(t["src"], op.axis)


def _sum(op: Any) -> Callable[[Tensors], Any]:
    require(len(op.srcs) > 1, "a sum of one tensor has none")

    def total(t: Tensors) -> Any:
        result = t["src0"] if op.scales[0] == 1 else t["src0"] * op.scales[0]
        for index in range(1, len(op.scales)):
            result = torch.add(result, t[f"src{index}"], alpha=op.scales[index])
        return result

    return total


def _concat(op: Any) -> Callable[[Tensors], Any]:
    return lambda t: torch.cat([t[f"src{index}"] for index in range(len(op.srcs))], op.axis)


def _reorder(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """The change of layout and type is the last step of every formula, so only the arithmetic is here."""
    require(op.src.dtype.is_float and op.dst.dtype.bits > 4 and not attr.post_ops, "none converts these types")
    require(all(name == "dst" and not scale.axes for name, scale in attr.scales.items()), "none takes these scales")
    limits = torch.iinfo(getattr(torch, op.dst.dtype.long_name)) if op.dst.dtype.is_integer else None
    bounds = limits and (limits.min, limits.max)

    def convert(t: Tensors) -> Any:
        values = t["src"] / t["dst_scale"] if "dst_scale" in t else t["src"]
        return values.round().clamp(*bounds) if bounds else values

    yield Formula(EAGER, convert)


def _with_post_ops(formula: Formula, attr: Attr) -> Formula:
    if not attr.post_ops:
        return formula
    steps: list[tuple[Callable, str | None]] = []
    for post_op in attr.post_ops:
        if isinstance(post_op, post_ops.Binary):
            steps.append((_operator(post_op.alg), post_op.name))
        else:
            require(isinstance(post_op, post_ops.Eltwise), "none is written for a {} post-op", type(post_op).__name__)
            steps.append((_activation(post_op), None))
    first = formula.function

    def fused(t: Tensors) -> Any:
        result = first(t)
        for step, operand in steps:
            result = step(result) if operand is None else step(result, t[operand])
        return result

    return Formula(EAGER, fused, prepare=formula.prepare)


def _activation(op: Any) -> Callable[[Any], Any]:
    functions = {name: getattr(torch, name) for name in ("abs", "exp", "log", "relu", "sqrt", "square", "tanh")}
    functions |= {"gelu_erf": functional.gelu, "gelu_tanh": functools.partial(functional.gelu, approximate="tanh")}
    functions |= {"logistic": torch.sigmoid, "swish": functional.silu, "elu": functional.elu, "mish": functional.mish}
    require(op.alg in functions, "none is written for {}", op.alg)
    require(op.alpha == post_ops.Eltwise(op.alg).alpha, "none is written for {} with alpha {}", op.alg, op.alpha)
    return functions[op.alg]


def _operator(alg: str) -> Callable[[Any, Any], Any]:
    require(alg != "select", "none is written for select")
    return getattr(torch, {"max": "maximum", "min": "minimum"}.get(alg, alg))


def _use_default_layouts(op: Any, descs: Descs, *names: str) -> None:
    descs |= {name: op.default_layout(name, {}) for name in names if op.tensors()[name].is_any}


def _require_one_float_type(op: Any) -> None:
    types = {desc.dtype for name, desc in op.tensors().items() if name != "workspace"}
    require(
        len(types) == 1 and types <= {dtypes.f64, dtypes.f32, dtypes.f16, dtypes.bf16},
        "PyTorch has no {} in {}",
        op.kind,
        " and ".join(sorted(map(str, types))),
    )


EAGER = "PyTorch eager"
_KINDS: dict[str, Callable[[Any, Attr, Descs], Iterator[Formula]]] = {
    "batch_normalization": _normalization,
    "binary": _plain(_binary),
    "concat": _plain(_concat),
    "convolution": _convolution,
    "deconvolution": _convolution,
    "eltwise": _plain(_eltwise),
    "gated_mlp": _gated_mlp,
    "gemm": _gemm,
    "group_normalization": _normalization,
    "inner_product": _inner_product,
    "layer_normalization": _normalization,
    "lrn": _windows,
    "matmul": _matmul,
    "pooling": _windows,
    "prelu": _plain(channel_formulas.prelu),
    "reduction": _plain(_reduction),
    "reorder": _reorder,
    "resampling": _windows,
    "rnn": _rnn,
    "sdpa": _sdpa,
    "shuffle": _plain(channel_formulas.shuffle),
    "softmax": _plain(_softmax),
    "sum": _plain(_sum),
}
