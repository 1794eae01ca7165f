"""Recurrent networks: stacks of layers of one cell, run along a sequence in one direction or both."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice, eltwise_name
from prims.kinds.attr import Attr
from prims.kinds.frozen import flag, real
from prims.kinds.operation import (
    Argument,
    Operation,
    first_float_dtype,
    given_or,
    gradient_like,
    product_dtype,
    real_dtype_for,
    tensor,
)
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes
from prims.memory.derived import derived


class Cell(NamedTuple):
    """`biases` counts the vectors of the bias, and `saved` those that precede the hidden state in the workspace."""

    family: str
    gates: int
    biases: int
    saved: int
    has_attention: bool = False


CELLS = {
    "vanilla_rnn": Cell("rnn", 1, 1, 0),
    "vanilla_lstm": Cell("lstm", 4, 4, 5),
    "vanilla_gru": Cell("gru", 3, 3, 3),
    "lbr_gru": Cell("lbr_gru", 3, 4, 4),
    "vanilla_augru": Cell("gru", 3, 3, 3, has_attention=True),
    "lbr_augru": Cell("lbr_gru", 3, 4, 4, has_attention=True),
}
DIRECTIONS = ("left2right", "right2left", "bidirectional_concat", "bidirectional_sum")
ACTIVATIONS = ("tanh", "relu", "logistic")

REQUIRED_INPUTS = ("src_layer", "weights_layer", "weights_iter")
OPTIONAL_INPUTS = ("bias", "src_iter", "src_iter_c", "attention", "weights_peephole", "weights_projection")
INPUTS = REQUIRED_INPUTS + OPTIONAL_INPUTS
_INT8_OPERANDS = {"f16": dtypes.f16, "bf16": dtypes.bf16, "any": dtypes.f16}  # by fpmath
FINAL_STATES = ("dst_iter", "dst_iter_c")


class Sizes(NamedTuple):
    """With oneDNN's letters."""

    layers: int  # L
    directions: int  # D
    steps: int  # T
    batch: int  # N
    inputs: int  # SLC
    initial: int  # SIC
    hidden: int  # DHC
    outputs: int  # DIC

    @property
    def units(self) -> int:
        """The channels of the widest state."""
        return max(self.initial, self.hidden, self.outputs)


def _rows(names: tuple[str, ...], prefix: str = "", is_output: bool = False) -> tuple[Argument, ...]:
    required = (*REQUIRED_INPUTS, "dst_layer")
    return tuple(Argument(prefix + name, is_output, optional=name not in required) for name in names)


OUTPUTS = ("dst_layer", *FINAL_STATES)
_FORWARD = _rows(INPUTS) + _rows(OUTPUTS, is_output=True)
_WORKSPACE = Argument("workspace")


class Rnn(Operation):
    """Runs `cell` over src_layer [T, N, SLC], with weights_layer [L, D, SLC, G, DHC] and weights_iter
    [L, D, SIC, G, DHC]. docs/kinds/rnn.md has every tensor and each cell's formulas.

    Absent initial states are zero. `final_state` asks for dst_iter, and an LSTM's dst_iter_c, without describing them.
    Two directions are separate stacks that merge after the last layer, or with `merge_each_layer` after every one.
    A backward descriptor states the forward problem, and has a gradient for each input of that.
    """

    kind = "rnn"
    DST = "dst_layer"
    DTYPES = dtypes.IN_PRODUCTS
    _ANY_PRECISION = ()
    ARGUMENTS = {  # noqa: RUF012
        "forward_inference": _FORWARD,
        "forward_training": (*_FORWARD, _WORKSPACE._replace(is_output=True)),
        "backward": (
            *_rows(OUTPUTS, "diff_"),
            *[row for row in _rows(INPUTS) if row.name != "bias"],
            _WORKSPACE,
            *_rows(INPUTS, "diff_", is_output=True),
        ),
    }

    src_layer: MemoryDesc
    weights_layer: MemoryDesc
    weights_iter: MemoryDesc
    bias: MemoryDesc | None
    cell: str
    direction: str
    activation: str | None
    alpha: float
    merge_each_layer: bool
    src_iter: MemoryDesc | None
    src_iter_c: MemoryDesc | None
    attention: MemoryDesc | None
    weights_peephole: MemoryDesc | None
    weights_projection: MemoryDesc | None
    dst_layer: MemoryDesc
    dst_dtype: DType | None
    dst_iter: MemoryDesc | None
    dst_iter_c: MemoryDesc | None
    workspace: MemoryDesc | None
    diff_dst_layer: MemoryDesc | None
    diff_dst_iter: MemoryDesc | None
    diff_dst_iter_c: MemoryDesc | None
    diff_src_layer: MemoryDesc | None
    diff_weights_layer: MemoryDesc | None
    diff_weights_iter: MemoryDesc | None
    diff_bias: MemoryDesc | None
    diff_src_iter: MemoryDesc | None
    diff_src_iter_c: MemoryDesc | None
    diff_attention: MemoryDesc | None
    diff_weights_peephole: MemoryDesc | None
    diff_weights_projection: MemoryDesc | None

    def __init__(
        self,
        src_layer: MemoryDesc,
        weights_layer: MemoryDesc,
        weights_iter: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        cell: str,
        direction: str = "left2right",
        activation: str | None = None,
        alpha: float = 0.0,
        merge_each_layer: bool = False,
        src_iter: MemoryDesc | None = None,
        src_iter_c: MemoryDesc | None = None,
        attention: MemoryDesc | None = None,
        weights_peephole: MemoryDesc | None = None,
        weights_projection: MemoryDesc | None = None,
        final_state: bool = False,
        prop: str = "forward_inference",
        dst_layer: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        dst_iter: MemoryDesc | None = None,
        dst_iter_c: MemoryDesc | None = None,
        workspace: MemoryDesc | None = None,
        diff_dst_layer: MemoryDesc | None = None,
        diff_dst_iter: MemoryDesc | None = None,
        diff_dst_iter_c: MemoryDesc | None = None,
        diff_src_layer: MemoryDesc | None = None,
        diff_weights_layer: MemoryDesc | None = None,
        diff_weights_iter: MemoryDesc | None = None,
        diff_bias: MemoryDesc | None = None,
        diff_src_iter: MemoryDesc | None = None,
        diff_src_iter_c: MemoryDesc | None = None,
        diff_attention: MemoryDesc | None = None,
        diff_weights_peephole: MemoryDesc | None = None,
        diff_weights_projection: MemoryDesc | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _TENSORS}
        self._set(prop=self._prop(prop), cell=choice("cell", cell, CELLS))
        self._set(direction=choice("direction", direction, DIRECTIONS))
        self._set(merge_each_layer=flag("merge_each_layer", merge_each_layer))
        self._set_activation(activation, real("alpha", alpha))
        self._set(**{n: d if d is None and n not in REQUIRED_INPUTS else tensor(n, d) for n, d in given.items()})
        self._check_presence()
        self._check_dims()
        self._set_outputs(flag("final_state", final_state), dst_dtype)

    @property
    def traits(self) -> Cell:
        return CELLS[self.cell]

    @derived
    def sizes(self) -> Sizes:
        layers, _, initial, _, hidden = self.weights_iter.dims
        outputs = hidden if self.weights_projection is None else self.weights_projection.dims[-1]
        steps, batch, inputs = self.src_layer.dims
        return Sizes(layers, 1 + self.direction.startswith("bi"), steps, batch, inputs, initial, hidden, outputs)

    @property
    def merged_width(self) -> int:
        """The channels of a layer's output, once its directions are merged."""
        return self.sizes.outputs * (2 if self.direction == "bidirectional_concat" else 1)

    @property
    def workspace_dims(self) -> tuple[int, ...]:
        """[L, D, T, N], then each step's saved vectors and its hidden state."""
        return *self.sizes[:4], self.traits.saved * self.sizes.hidden + self.sizes.outputs

    def input_width(self, layer: int) -> int:
        """The channels that a layer reads, and so how many of the rows of weights_layer it uses."""
        if layer == 0:
            return self.sizes.inputs
        return self.merged_width if self.merge_each_layer else self.sizes.outputs

    @property
    def factors(self) -> tuple[str, ...]:
        """The names of the arguments that are multiplied."""
        return REQUIRED_INPUTS + ("weights_projection",) * (self.weights_projection is not None)

    def operand_dtype(self, attr: Attr) -> DType:
        """The type to which states and gradients may be rounded as they enter a matrix product. All else is real."""
        types = {getattr(self, name).dtype for name in self.factors}
        is_quantized = any(name in attr.scales or name in attr.zero_points for name in self.factors)
        if all(dtype.is_integer and dtype.bits <= 8 for dtype in types) and self.real_dtype() == dtypes.f32:
            return _INT8_OPERANDS.get(attr.fpmath, dtypes.f32)
        is_half = types in ({dtypes.f16}, {dtypes.bf16}) and not is_quantized and self.real_dtype() == dtypes.f32
        return types.pop() if is_half else self.real_dtype()

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        """Matrices have their inputs innermost, as PyTorch's do. All else is row-major."""
        desc = self.tensors()[name]
        tags = {"weights_layer": "ldgoi", "weights_iter": "ldgoi", "weights_projection": "ldoi"}
        return MemoryDesc(desc.dims, desc.dtype, tags.get(name.removeprefix("diff_")))

    def typical_size(self, name: str) -> float:
        """With larger weights the recurrence is chaotic: two right results would soon have nothing in common."""
        if name in self.factors[1:]:
            return max(getattr(self, name).dims[2], 1) ** -0.5 / 2
        return 0.25 if name in ("workspace", "attention", "weights_peephole") else 1.0

    def operation_count(self) -> int:
        size = self.sizes
        rows = self.input_width(0) + (size.layers - 1) * self.input_width(1) + size.layers * size.initial
        weights = size.directions * rows * self.traits.gates * size.hidden
        weights += 0 if self.weights_projection is None else self.weights_projection.size
        return 2 * size.steps * size.batch * weights * (1 if self.is_forward else 2)

    def _set_activation(self, activation: Any, alpha: float) -> None:
        if self.cell == "vanilla_rnn":
            activation = choice("activation", "tanh" if activation is None else eltwise_name(activation), ACTIVATIONS)
        elif activation is not None:
            raise InvalidArguments(f"activation is {activation!r}, but only vanilla_rnn takes one, not {self.cell}")
        if alpha != 0 and activation != "relu":
            raise InvalidArguments(f"alpha is {alpha}, but it is the leak of relu, which this cell does not use")
        if not alpha >= 0:
            raise InvalidArguments(f"alpha is {alpha}, but the leak of relu must be at least 0")
        self._set(activation=activation, alpha=abs(alpha))

    def _check_presence(self) -> None:
        for name in [name for name in _TENSORS if getattr(self, name) is not None]:
            source = name.removeprefix("diff_")
            if name not in INPUTS + OUTPUTS:  # every pass states the forward problem
                self._check_in_pass(name, getattr(self, name))
            if name.endswith(("_c", "peephole", "projection")) and self.cell != "vanilla_lstm":
                raise InvalidArguments(f"{name} is given, but only vanilla_lstm has it, not {self.cell}")
            if source in INPUTS and getattr(self, source) is None:
                raise InvalidArguments(f"{name} is given, but the forward problem has no {source}")
        if self.traits.has_attention and self.attention is None:
            raise InvalidArguments(f"{self.cell} needs attention, with dims [T, N, 1]")
        if self.attention is not None and not self.traits.has_attention:
            raise InvalidArguments(f"attention is given, but only the AUGRU cells have it, not {self.cell}")

    def _check_dims(self) -> None:
        present = {name: desc.dims for name in INPUTS if (desc := getattr(self, name)) is not None}
        for name, dims in present.items():
            if len(dims) != len(_AXES[name].split()):
                raise InvalidArguments(f"{name} has dims {dims}, but needs the axes {_spelled(name)}")
        size, cell = self.sizes, self.traits
        for name, gates in (("weights_layer", cell.gates), ("weights_iter", cell.gates), ("bias", cell.biases)):
            if name in present and present[name][-2] != gates:
                raise InvalidArguments(
                    f"{name} has dims {present[name]}, with {present[name][-2]} gates on the G of {_spelled(name)}, "
                    f"but {self.cell} needs {gates}: {(*present[name][:-2], gates, present[name][-1])}"
                )
        if size.layers == 0:
            raise InvalidArguments(f"weights_iter has dims {present['weights_iter']}, but needs at least one layer")
        self._check_widths()

        letters = dict(zip(("L", "D", "T", "N", "SLC", "SIC", "DHC", "DIC"), size, strict=True)) | {"1": 1, "3": 3}
        letters["SLC"] = max(self.input_width(0), self.input_width(size.layers - 1))
        for name, dims in list(present.items())[1:]:
            needed = tuple(letters.get(axis, own) for axis, own in zip(_AXES[name].split(), dims, strict=True))
            if dims != needed:
                raise InvalidArguments(
                    f"{name} has dims {dims}, but needs {needed}, as {_spelled(name)}: src_layer is "
                    f"{present['src_layer']}, weights_iter {present['weights_iter']} and the direction {self.direction}"
                )

    def _check_widths(self) -> None:
        size = self.sizes
        if size.initial != size.outputs and (size.steps != 1 or self.traits.gates == 3):
            raise InvalidArguments(
                f"weights_iter has dims {self.weights_iter.dims}, so it takes a state of {size.initial} channels, but "
                f"each step gives one of {size.outputs}"
            )
        if size.layers > 1 and size.inputs != size.outputs and not self.merge_each_layer:
            raise InvalidArguments(
                f"src_layer has dims {self.src_layer.dims}, but a stack of {size.layers} layers needs as many channels "
                f"as each layer gives, {size.outputs}. With merge_each_layer=True they may differ"
            )

    def _quantized_dtype(self, has_scales: bool) -> DType:
        return first_float_dtype(self.src_layer.dtype, self.weights_layer.dtype)

    def _set_outputs(self, final_state: bool, dtype: DTypeLike) -> None:
        size, src = self.sizes, self.src_layer
        inferred = product_dtype(src.dtype, self.weights_layer.dtype)
        layout = src.like((size.steps, size.batch, self.merged_width), inferred if inferred.is_float else dtypes.f32)
        self._set_dst(self.dst_layer, dtype, layout, layout.dtype)

        for name, width in zip(FINAL_STATES, (size.outputs, size.hidden), strict=True):
            initial = getattr(self, name.replace("dst", "src"))
            state = MemoryDesc((size.layers, size.directions, size.batch, width), (initial or layout).dtype)
            is_wanted = final_state and (name == "dst_iter" or self.cell == "vanilla_lstm")
            for key in (name, f"diff_{name}"):
                if getattr(self, key) is not None or (is_wanted and key.startswith("dst") == self.is_forward):
                    self._set(**{key: given_or(key, getattr(self, key), state)})

        for name in (*INPUTS, "dst_layer") if not self.is_forward else ():
            if (model := getattr(self, name)) is not None:
                self._set_optional(f"diff_{name}", getattr(self, f"diff_{name}"), gradient_like(model))

        if self.prop != "forward_inference":
            types = [getattr(self, row.name).dtype for row in self.table()]
            saved = MemoryDesc(self.workspace_dims, real_dtype_for(types))
            self._set(workspace=given_or("workspace", self.workspace, saved))


_TENSORS = (*INPUTS, *OUTPUTS, "workspace", *[f"diff_{name}" for name in (*OUTPUTS, *INPUTS)])
_AXES = {
    "src_layer": "T N SLC",
    "weights_layer": "L D SLC G DHC",
    "weights_iter": "L D SIC G DHC",
    "bias": "L D G DHC",
    "src_iter": "L D N SIC",
    "src_iter_c": "L D N DHC",
    "attention": "T N 1",
    "weights_peephole": "L D 3 DHC",
    "weights_projection": "L D DHC DIC",
}


def _spelled(name: str) -> str:
    return f"[{', '.join(_AXES[name].split())}]"
