"""The reference recurrent network. Nothing is rounded between steps or layers."""

from collections.abc import Mapping

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference
from .pointwise import eltwise_forward

Arrays = dict[str, NDArray]


class Rnn(Reference):
    name = "reference:rnn"

    def compute(self, op: prims.Rnn, args: Arguments) -> Arrays:
        inputs = {row.name: args.load(row.name) for row in op.table() if not row.is_output}
        found = _forward(op, inputs) if op.is_forward else _backward(op, inputs)
        return {row.name: found[row.name] for row in op.table() if row.is_output}


def _forward(op: prims.Rnn, given: Arrays) -> Arrays:
    size = op.sizes
    states = (size.layers, size.directions, size.batch)
    dims = {"workspace": op.workspace_dims, "dst_iter": (*states, size.outputs), "dst_iter_c": (*states, size.hidden)}
    found = {name: numpy.zeros(shape) for name, shape in dims.items()}
    for layer, direction in numpy.ndindex(size.layers, size.directions):
        cell = _Cell(op, given, layer, direction, found["workspace"])
        h, c = cell.initial_h, cell.initial_c
        sums = numpy.tensordot(cell.src, cell.weights_layer, 1) + cell.bias[: op.traits.gates]
        for t in cell.times:
            *saved, h, c = cell.step(t, sums[t], h, c)
            found["workspace"][layer, direction, t] = numpy.concatenate([*saved, h], axis=1)
        found["dst_iter"][layer, direction], found["dst_iter_c"][layer, direction] = h, c
    return found | {"dst_layer": _merged(op, _states(op, found["workspace"][-1]))}


def _backward(op: prims.Rnn, given: Arrays) -> Arrays:
    size = op.sizes
    found = {row.name: numpy.zeros(getattr(op, row.name).dims) for row in op.table() if row.is_output}
    above = _shares(op, given["diff_dst_layer"])
    for layer in reversed(range(size.layers)):
        below = []
        for direction in range(size.directions):
            cell, at = _Cell(op, given, layer, direction, given["workspace"]), (layer, direction)
            own = {name: x[at] for name, x in found.items() if name not in ("diff_src_layer", "diff_attention")}
            dh, dc = cell.optional("diff_dst_iter", size.outputs), cell.optional("diff_dst_iter_c", size.hidden)
            dz = numpy.zeros((size.steps, size.batch, op.traits.biases, size.hidden))
            for t in reversed(cell.times):
                dz[t], dh, dc = cell.step_back(t, dh + above[direction][t], dc, found | own)
            for name, value in (("diff_src_iter", dh), ("diff_src_iter_c", dc), ("diff_bias", dz.sum((0, 1)))):
                if name in own:
                    own[name][...] = value
            dz = dz[:, :, : op.traits.gates]
            own["diff_weights_layer"][: op.input_width(layer)] = numpy.tensordot(cell.src, dz, ((0, 1), (0, 1)))
            below.append(numpy.tensordot(dz, cell.weights_layer, ((2, 3), (1, 2))))
        if layer == 0:
            found["diff_src_layer"] = numpy.sum(below, axis=0)
        else:
            above = _shares(op, numpy.sum(below, axis=0)) if op.merge_each_layer else below
    return found


class _Cell:
    """One direction of one layer. The workspace holds the layers below it, and in a backward pass its own steps."""

    def __init__(self, op: prims.Rnn, given: Arrays, layer: int, direction: int, workspace: NDArray) -> None:
        self.op, self._given, self._at, self._saved = op, given, (layer, direction), workspace[layer, direction]
        size = op.sizes
        self.times = range(size.steps)[:: -1 if direction or op.direction == "right2left" else 1]
        below = _states(op, workspace[layer - 1])
        self.src = given["src_layer"] if layer == 0 else _merged(op, below) if op.merge_each_layer else below[direction]
        self.weights_layer = given["weights_layer"][layer, direction, : op.input_width(layer)]
        self.bias = given["bias"][self._at] if "bias" in given else numpy.zeros((op.traits.biases, size.hidden))
        self.initial_h, self.initial_c = (
            self.optional("src_iter", size.initial),
            self.optional("src_iter_c", size.hidden),
        )
        self._recurrent = numpy.ascontiguousarray(given["weights_iter"][self._at].transpose(1, 0, 2))  # by gate
        self._peephole, self._projection = (
            given[name][self._at] if name in given else None for name in ("weights_peephole", "weights_projection")
        )

    def optional(self, name: str, width: int) -> NDArray:
        """A state or its gradient, which is zero where it is absent."""
        return self._given[name][self._at] if name in self._given else numpy.zeros((self.op.sizes.batch, width))

    def step(self, t: int, sums: NDArray, h: NDArray, c: NDArray) -> tuple[NDArray, ...]:
        """What the workspace keeps, then the new h and c. `sums` [N, G, DHC] has the input's share and the bias."""
        op, x, recurrent = self.op, sums.transpose(1, 0, 2), self._recurrent
        if op.traits.family == "rnn":
            return eltwise_forward(str(op.activation), x[0] + h @ recurrent[0], op.alpha, 0), c
        if op.traits.family == "lstm":
            z = x + h @ recurrent
            i, f, candidate = _sigmoid(z[0] + self._peek(0, c)), _sigmoid(z[1] + self._peek(1, c)), numpy.tanh(z[2])
            c = f * c + i * candidate
            o = _sigmoid(z[3] + self._peek(2, c))
            h = o * numpy.tanh(c)
            return i, f, candidate, o, c, h if self._projection is None else h @ self._projection, c
        u, r = _sigmoid(x[:2] + h @ recurrent[:2])
        linear = [h @ recurrent[2] + self.bias[3]] if op.traits.family == "lbr_gru" else []
        o = numpy.tanh(x[2] + (r * linear[0] if linear else (r * h) @ recurrent[2]))
        kept = u * self._inattention(t)
        return u, r, o, *linear, kept * h + (1 - kept) * o, c

    def step_back(self, t: int, dh: NDArray, dc: NDArray, totals: Arrays) -> tuple[NDArray, NDArray, NDArray]:
        """The gradients of the gates' sums, and of the previous h and c. It adds this step's terms to `totals`."""
        family, recurrent = self.op.traits.family, self._recurrent
        *saved, new_h = self._parts(t)
        before = None if t == self.times[0] else self._parts(t - self.times.step)
        h = self.initial_h if before is None else before[-1]
        direct: NDArray | float = 0.0
        if family == "rnn":
            dz = through = [dh * self._slope(new_h)]
        elif family == "lstm":
            dz, dc = self._lstm_back(saved, self.initial_c if before is None else before[4], dh, dc, totals)
            through = dz
        else:
            u, r, o, *linear = saved
            kept, d_kept = u * self._inattention(t), dh * (h - o)
            if "diff_attention" in totals:
                totals["diff_attention"][t] -= (d_kept * u).sum(axis=1, keepdims=True)
            du, do, direct = d_kept * kept * (1 - u), dh * (1 - kept) * (1 - o * o), dh * kept
            if linear:
                dz = [du, do * linear[0] * r * (1 - r), do, do * r]
                through = [*dz[:2], dz[3]]
            else:
                d_reset = do @ recurrent[2].T
                dz = [du, d_reset * h * r * (1 - r), do]
                through, direct = dz[:2], direct + d_reset * r
                totals["diff_weights_iter"][:, 2] += (r * h).T @ do
        for gate, gradient in enumerate(through):
            totals["diff_weights_iter"][:, gate] += h.T @ gradient
            direct = direct + gradient @ recurrent[gate].T
        return numpy.stack(dz, axis=1), numpy.asarray(direct), dc

    def _lstm_back(
        self, saved: list[NDArray], old_c: NDArray, dh: NDArray, dc: NDArray, totals: Mapping[str, NDArray]
    ) -> tuple[list[NDArray], NDArray]:
        i, f, candidate, o, c = saved
        squashed = numpy.tanh(c)
        if self._projection is not None:
            totals["diff_weights_projection"][...] += (o * squashed).T @ dh
            dh = dh @ self._projection.T
        do = dh * squashed * o * (1 - o)
        dc = dc + dh * o * (1 - squashed * squashed) + self._peek(2, do)
        di, df = dc * candidate * i * (1 - i), dc * old_c * f * (1 - f)
        if self._peephole is not None:
            totals["diff_weights_peephole"][...] += numpy.sum([di * old_c, df * old_c, do * c], axis=1)
        return [di, df, dc * i * (1 - candidate * candidate), do], dc * f + self._peek(0, di) + self._peek(1, df)

    def _parts(self, t: int) -> list[NDArray]:
        hidden = self.op.sizes.hidden
        return numpy.split(self._saved[t], [hidden * (n + 1) for n in range(self.op.traits.saved)], axis=1)

    def _peek(self, gate: int, x: NDArray) -> NDArray | float:
        return 0.0 if self._peephole is None else self._peephole[gate] * x

    def _inattention(self, t: int) -> NDArray | float:
        return 1 - self._given["attention"][t] if "attention" in self._given else 1.0

    def _slope(self, h: NDArray) -> NDArray:
        """The derivative of the activation, from its result."""
        if self.op.activation == "relu":
            return numpy.where(h > 0, 1, self.op.alpha)
        return 1 - h * h if self.op.activation == "tanh" else h * (1 - h)


def _states(op: prims.Rnn, saved: NDArray) -> NDArray:
    """The hidden states [D, T, N, DIC] in one layer's part of the workspace."""
    return saved[..., op.traits.saved * op.sizes.hidden :]


def _merged(op: prims.Rnn, states: NDArray) -> NDArray:
    return states.sum(axis=0) if op.direction == "bidirectional_sum" else numpy.concatenate(list(states), axis=-1)


def _shares(op: prims.Rnn, gradient: NDArray) -> list[NDArray]:
    """Each direction's part of the gradient of a merged output."""
    return [gradient] * 2 if op.direction == "bidirectional_sum" else numpy.split(gradient, op.sizes.directions, -1)


def _sigmoid(x: NDArray) -> NDArray:
    return eltwise_forward("logistic", x, 0, 0)
