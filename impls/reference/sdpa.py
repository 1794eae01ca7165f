"""The reference attention. It forms the scores of a few queries at a time, so its memory too grows linearly."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

import prims
from prims.kinds import dropout
from prims.kinds.sdpa import FACTORS
from prims.kinds.sequences import INDICES, by_rows, put_rows, sequences, take_rows

from .base import Arguments, Reference

_SCORES_AT_ONCE = 2**22
_BY_KEYS = ("keys", "values", "diff_keys", "diff_values")


class Sdpa(Reference):
    name = "reference:sdpa"

    def compute(self, op: prims.Sdpa, args: Arguments) -> dict[str, NDArray]:
        names = FACTORS if op.is_forward else (*FACTORS, "diff_dst", "dst", "workspace")
        inputs = {name: args.load(name) for name in names}
        if op.is_ragged:
            found = _by_sequence(op, args, inputs)
        else:
            whole = Batch(op, args, slice(None), op.sizes.queries, op.sizes.keys, 0)
            found = whole.run(inputs)
        return {name: found[name].reshape(desc.dims) for name, desc in op.tensors().items() if name in found}


def _by_sequence(op: prims.Sdpa, args: Arguments, inputs: Mapping[str, NDArray]) -> dict[str, NDArray]:
    """What belongs to no sequence keeps the results of a query that sees no key, and of a key that no query sees."""
    outputs = {row.name: numpy.zeros(op.tensors()[row.name].dims) for row in op.table() if row.is_output}
    if op.is_forward:
        sinks = args.load("sinks") if op.sinks else numpy.full(op.queries.dims[1], -numpy.inf)
        outputs["dst"][:, sinks == -numpy.inf] = 0 if op.inf_as_zero else numpy.nan
        outputs.get("workspace", numpy.empty((len(sinks), 0)))[...] = sinks[:, None]

    def view(name: str, tensor: NDArray) -> NDArray:
        return by_rows(op, tensor) if name == "workspace" else tensor

    for sequence in sequences(op, {name: args.stored(name) for name in INDICES if getattr(op, name)}):
        index, queries, keys, first_key, query_rows, key_rows = sequence
        rows = {name: key_rows if name in _BY_KEYS else query_rows for name in op.tensors()}
        own = {name: take_rows(view(name, tensor), rows[name])[None] for name, tensor in inputs.items()}
        for name, values in Batch(op, args, slice(index, index + 1), queries, keys, first_key).run(own).items():
            if name == "diff_sinks":
                outputs[name] += values
            elif name in outputs:
                put_rows(view(name, outputs[name]), rows[name], values[0])
    return outputs


class Strip(NamedTuple):
    """The scores of a few queries."""

    rows: tuple
    scores: NDArray
    slopes: NDArray | float  # the derivative of the soft cap
    kept: NDArray | float  # what dropout multiplies each probability by


class Batch(NamedTuple):
    """Sequences of equal lengths, whose tensors are [B, H, length, columns] and have the keys from `first_key` on."""

    op: prims.Sdpa
    args: Arguments
    batches: slice
    queries: int
    keys: int
    first_key: int

    def run(self, inputs: Mapping[str, NDArray]) -> dict[str, NDArray]:
        grouped = {name: self._by_group(x if x.ndim == 4 else x[..., None]) for name, x in inputs.items()}
        found = self._forward(**grouped) if self.op.is_forward else self._backward(**grouped)
        merged = {name: x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]) for name, x in found.items()}
        return {name: x.sum((0, 2, 3)) if name == "diff_sinks" else x for name, x in merged.items()}

    def _forward(self, queries: NDArray, keys: NDArray, values: NDArray) -> dict[str, NDArray]:
        dst, lse = numpy.empty((*queries.shape[:-1], values.shape[-1])), numpy.empty((*queries.shape[:-1], 1))
        for rows, scores, _, kept in self._strips(queries, keys):
            probabilities, lse[rows] = self._softmax(scores)
            dst[rows] = (probabilities * kept) @ values
        return {"dst": dst if self.op.inf_as_zero else numpy.where(lse == -numpy.inf, numpy.nan, dst), "workspace": lse}

    def _backward(
        self, queries: NDArray, keys: NDArray, values: NDArray, diff_dst: NDArray, dst: NDArray, workspace: NDArray
    ) -> dict[str, NDArray]:
        lse = numpy.where(workspace == -numpy.inf, numpy.inf, workspace)
        deltas = (diff_dst * dst).sum(-1, keepdims=True)
        diff_queries, diff_keys, diff_values = (numpy.zeros(tensor.shape) for tensor in (queries, keys, values))
        for rows, scores, slopes, kept in self._strips(queries, keys):
            probabilities = numpy.exp(scores - lse[rows])
            diff_probabilities, delta = diff_dst[rows] @ values.swapaxes(-1, -2) * kept, deltas[rows]
            is_coarse = (abs(workspace[rows]) >= self.op.COARSE_LSE) & (workspace[rows] != -numpy.inf)
            if is_coarse.any():
                probabilities = numpy.where(is_coarse, self._softmax(scores)[0], probabilities)
                delta = numpy.where(is_coarse, (probabilities * diff_probabilities).sum(-1, keepdims=True), delta)
            diff_scores = self.op.scale * slopes * probabilities * (diff_probabilities - delta)
            diff_queries[rows] = diff_scores @ keys
            diff_keys += (diff_scores.swapaxes(-1, -2) @ queries[rows]).sum(2, keepdims=True)
            diff_values += ((probabilities * kept).swapaxes(-1, -2) @ diff_dst[rows]).sum(2, keepdims=True)
        found = {"diff_queries": diff_queries, "diff_keys": diff_keys, "diff_values": diff_values}
        if self.op.sinks:
            found["diff_sinks"] = numpy.where(self.keys > 0, -numpy.exp(self._per_head("sinks") - lse) * deltas, 0)
        return found

    def _softmax(self, scores: NDArray) -> tuple[NDArray, NDArray]:
        """The probabilities, which are zeros in a row that sees no key, and the LSE."""
        sinks = self._per_head("sinks") if self.op.sinks else -numpy.inf
        row_max = numpy.maximum(scores.max(-1, keepdims=True, initial=-numpy.inf), sinks)
        base = numpy.where(row_max == -numpy.inf, 0, row_max)
        unnormalized = numpy.exp(scores - base)
        row_sum = unnormalized.sum(-1, keepdims=True) + numpy.exp(sinks - base)
        return unnormalized / numpy.where(row_sum == 0, 1, row_sum), row_max + numpy.log(row_sum)

    def _strips(self, queries: NDArray, keys: NDArray) -> Iterator[Strip]:
        op, band, columns = self.op, self.op.band(self.queries, self.keys), numpy.arange(self.first_key, self.keys)
        mask = None
        if op.mask is not None:
            mask = numpy.broadcast_to(self.args.stored("mask"), op.score_dims)
            mask = mask[self.batches, :, : self.queries, self.first_key : self.keys]
        step = max(1, _SCORES_AT_ONCE // max(1, len(queries) * op.score_dims[1] * len(columns)))
        for first in range(0, self.queries, step):
            rows = numpy.s_[..., first : first + step, :]
            positions = numpy.arange(first, min(first + step, self.queries))[:, None]
            scores, slopes = op.scale * (queries[rows] @ keys.swapaxes(-1, -2)), 1.0
            is_seen = band.sees(positions, columns)
            if op.softcap:
                capped = numpy.tanh(scores / op.softcap)
                scores, slopes = op.softcap * capped, numpy.where(is_seen, 1 - capped**2, 0)  # type: ignore[assignment]
            if op.alibi_slopes:
                scores = scores - self._per_head("alibi_slopes") * abs(positions + band.centre - columns)
            if mask is not None:
                part = self._by_group(mask[rows])
                scores = scores + part.astype(numpy.float64) if op.adds_mask else numpy.where(part, scores, -numpy.inf)
            kept = self._dropout_gains(positions, columns) if self.args.attr.dropout else 1.0
            yield Strip(rows, numpy.where(is_seen, scores, -numpy.inf), slopes, kept)

    def _dropout_gains(self, positions: NDArray, columns: NDArray) -> NDArray:
        batch, heads, length, key_count = self.op.score_dims
        probability, seed, offset = (self.args.stored(name).item() for name in dropout.SCALARS)
        numbers = numpy.arange(batch * heads).reshape(batch, heads, 1, 1)[self.batches] * length + positions
        kept = dropout.keeps(numbers * key_count + columns, probability, seed, offset)
        return self._by_group(kept * dropout.gain(probability))

    def _per_head(self, name: str) -> NDArray:
        values = numpy.broadcast_to(self.args.load(name), self.op.score_dims[:2])
        return self._by_group(values[self.batches, :, None, None])

    def _by_group(self, tensor: NDArray) -> NDArray:
        """Splits the heads into [Hkv, group]. Keys and values have a group of 1, which broadcasts."""
        batch, heads, *rest = tensor.shape
        kv_heads = self.op.sizes.kv_heads
        return tensor.reshape(batch, kv_heads, heads // max(kv_heads, 1), *rest)
