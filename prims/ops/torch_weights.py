"""Converting between the parameters of PyTorch's recurrent modules and the weights of `rnn`. It imports no PyTorch."""

from collections.abc import Iterator, Mapping
from typing import Any

from prims.errors import InvalidArguments

# By a module's `mode`: our keywords, and which of its gates each of ours is.
_TORCH_CELLS: dict[str, tuple[dict[str, str], tuple[int, ...]]] = {
    "RNN_TANH": ({"cell": "vanilla_rnn", "activation": "tanh"}, (0,)),
    "RNN_RELU": ({"cell": "vanilla_rnn", "activation": "relu"}, (0,)),
    "LSTM": ({"cell": "vanilla_lstm"}, (0, 1, 2, 3)),
    "GRU": ({"cell": "lbr_gru"}, (1, 0, 2)),
}


def rnn_from_torch(module: Any) -> dict[str, Any]:
    """The keywords with which `rnn` and `rnn_backward` compute an nn.LSTM, nn.GRU or nn.RNN.

    The weights are copies, on the module's device. Its two biases are added, in f32 at least.
    """
    settings, order = _torch_cell(module)
    if module.training and module.dropout and module.num_layers > 1:
        raise InvalidArguments(
            f"the module has dropout {module.dropout} between its layers, which rnn does not: call module.eval()"
        )
    first, hidden = module.weight_ih_l0.detach(), module.hidden_size
    stack, outputs = (module.num_layers, 1 + module.bidirectional), module.proj_size or hidden
    rows = max(module.input_size, stack[1] * outputs if stack[0] > 1 else 0)
    weights = {
        name: first.new_zeros((*stack, len(order), hidden, width)).permute(0, 1, 4, 2, 3)
        for name, width in (("weights_layer", rows), ("weights_iter", outputs))
    }
    if module.proj_size:
        weights["weights_projection"] = first.new_zeros((*stack, outputs, hidden)).transpose(2, 3)
    if module.bias:
        bias = first.new_zeros((*stack, len(order) + (module.mode == "GRU"), hidden))
        weights["bias"] = bias if first.element_size() > 2 else bias.float()
    for _, parameter, parts in _matching_parts(module, weights):
        for ours, theirs in zip(parts, parameter.detach().chunk(len(parts)), strict=True):
            ours += theirs
    direction = "bidirectional_concat" if module.bidirectional else "left2right"
    return {**weights, **settings, "direction": direction, "merge_each_layer": True}


def rnn_gradients_to_torch(module: Any, gradients: Any) -> dict[str, Any]:
    """What `rnn_backward` returned, as the gradient of each of the module's parameters, by its name."""
    weights = {name.removeprefix("diff_"): gradient for name, gradient in gradients._asdict().items()}
    return as_torch_parameters(module, weights)


def as_torch_parameters(module: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors of our weights' shapes in those of the module's parameters. Both of its biases get ours."""
    found = {}
    for name, parameter, parts in _matching_parts(module, weights):
        found[name] = parameter.detach().new_empty(parameter.shape)
        for ours, theirs in zip(parts, found[name].chunk(len(parts)), strict=True):
            theirs.copy_(ours)
    return found


def _torch_cell(module: Any) -> tuple[dict[str, str], tuple[int, ...]]:
    if getattr(module, "mode", None) not in _TORCH_CELLS:
        raise InvalidArguments(f"module must be a torch.nn.LSTM, GRU or RNN, not a {type(module).__name__}")
    return _TORCH_CELLS[module.mode]


def _matching_parts(module: Any, weights: Mapping[str, Any]) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each parameter's name and value, and for each gate that its rows hold, the view of `weights` that matches."""
    _, order = _torch_cell(module)
    gates = [order.index(gate) for gate in range(len(order))]
    roles = {"weight_ih": "weights_layer", "weight_hh": "weights_iter", "weight_hr": "weights_projection"}
    roles = {role: name for role, name in roles.items() if role != "weight_hr" or module.proj_size}
    roles |= {"bias_ih": "bias", "bias_hh": "bias"} if module.bias else {}
    if missing := [name for name in roles.values() if name not in weights]:
        raise InvalidArguments(f"the module has {missing[0]}, but nothing is given for it")
    for layer in range(module.num_layers):
        for direction, suffix in enumerate(("", "_reverse")[: 1 + module.bidirectional]):
            for role, name in roles.items():
                parameter, ours = getattr(module, key := f"{role}_l{layer}{suffix}"), weights[name][layer, direction]
                if name == "weights_projection":
                    yield key, parameter, [ours.T]
                elif name == "bias":  # a GRU's last recurrent bias is inside the reset, so it stays apart
                    is_split = (module.mode, role) == ("GRU", "bias_hh")
                    yield key, parameter, [ours[gate + (is_split and gate == 2)] for gate in gates]
                else:
                    yield key, parameter, [ours[: parameter.shape[1], gate].T for gate in gates]
