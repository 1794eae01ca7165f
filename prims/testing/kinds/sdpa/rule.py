"""Attention's rule: its data, and how it falls apart into excerpts that "bounds" can judge."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.kinds import sequences
from prims.kinds.attr import Attr
from prims.kinds.operation import Argument, Operation
from prims.kinds.sdpa import Sdpa
from prims.kinds.sequences import INDICES
from prims.memory.rounding import limits
from prims.testing.estimate import Estimate, magnitude
from prims.testing.expected import Expectations, Expected
from prims.testing.kinds.sdpa.bounds import Bounds, Place
from prims.testing.rule import TYPICAL, Data, Rule, register_rule
from prims.testing.sampling import Indices, Part, Picks, Tensor, broadcast_picks, everything, scattered

_SAMPLES, _SAMPLED_SCORES = 4, 2**18
_BY_QUERIES = ("queries", "dst", "diff_dst", "diff_queries")
_BY_KEYS = ("keys", "values", "diff_keys", "diff_values")


class Excerpt(Operation):
    """The arguments of a problem that have `picks`, and where they lie in the score matrix."""

    whole: Sdpa
    picks: Mapping[str, Picks]
    place: Place | None

    def __init__(self, whole: Sdpa, picks: Mapping[str, Picks], place: Place | None = None) -> None:
        self._set(prop=whole.prop, whole=whole, picks=picks, place=place)

    def table(self) -> Sequence[Argument]:
        return [row for row in self.whole.table() if row.name in self.picks]


@register_rule
class SdpaRule(Rule):
    """A sample is some queries of one group of heads and, for the gradients of keys and values, some of its keys."""

    kind = "sdpa"
    op: Sdpa

    def datasets(self) -> list[dict[str, Data]]:
        """Scores are a few units apart. A second forward pass spreads them, so that the running maximum leaps."""
        return [self._dataset(spread) for spread in ((2, 12) if self.op.is_forward else (1.5,))]

    def _dataset(self, spread: float) -> dict[str, Data]:
        """`spread` is about the scores' standard deviation."""
        signed = [limits(self.descs[n].dtype).lowest < 0 or n in self.attr.zero_points for n in ("queries", "keys")]
        growth = 0.44 * abs(self.op.scale or 1) * max(self.op.sizes.head_size, 1) ** (0.5 if any(signed) else 1)
        sizes = dict.fromkeys(self.descs, 1.0) | {"mask": 3.0, "sinks": 6.0}
        sizes["keys"] = self.fit("keys", math.sqrt(spread / growth), math.inf)
        sizes["queries"] = self.fit("queries", spread / growth / sizes["keys"], math.inf)
        sizes["values"] = sizes["dst"] = self.fit(
            "values", min(self.capacity(), 100) if self.op.is_forward else TYPICAL
        )
        data = {name: Data(size / 4, size) for name, size in sizes.items()}
        # The backward pass trusts an LSE that is not coarse. This is about what the forward pass would give.
        spread = growth * sizes["queries"] * sizes["keys"]
        lse = math.log(self.op.sizes.keys + 1) + spread * min(spread / 2, 4)
        return data | {"workspace": Data(lse, lse + 1, sign=1), "alibi_slopes": Data(1 / 256, 1 / 16, sign=1)}

    def cost(self, op: Any) -> float:
        depth = 2 * max(op.sizes.head_size + op.sizes.value_size, 1)
        scores = 2 * op.operation_count() / depth if op.is_ragged else math.prod(op.score_dims)
        return max(super().cost(op), scores / 2 ** (21 if op.is_forward else 20))

    def samples(self, rng: numpy.random.Generator) -> list[Picks]:
        batch, kv_heads, group, queries, keys, *_ = self.op.sizes
        count, dims = max(4, _SAMPLED_SCORES // max(group * keys, 1)), self.descs[self.op.result].dims
        found: list[Picks] = []
        for index, kv_head in (divmod(int(n), kv_heads) for n in scattered(batch * kv_heads, _SAMPLES, rng)):
            heads, columns = range(kv_head * group, (kv_head + 1) * group), range(dims[-1])
            if self.op.cu_seqlens_q:
                found.append([scattered(dims[0], count, rng), heads, columns])
            else:
                found.append([range(index, index + 1), heads, scattered(queries, count, rng), columns])
        return found

    def in_pieces(self, inputs: Mapping[str, Tensor], picks: Picks) -> list[Expected]:
        op = self.op
        rules: Sequence[Rule] = [_Dense(op, self.attr)]
        indices = {name: numpy.asarray(inputs[name]) for name in INDICES if name in inputs}
        found = sequences.sequences(op, indices) if op.is_ragged or op.diff_sinks else []
        if op.is_ragged:
            rules = [rule for rule in _by_sequence(op, self.attr, found, inputs) if rule.is_among(picks)]
        return [
            expected
            for rule in [*rules, *[_Sinks(op, self.attr, found)] * bool(op.diff_sinks)]
            for expected in Expectations(rule, inputs).at(picks)
            if expected.estimate.value.size
        ]


class _Dense(Rule):
    """Sequences of the greatest lengths."""

    op: Sdpa

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        shapes = {name: [len(indices) for indices in picks] for name, picks in op.picks.items()}
        found = self._bounds(op, inputs)
        return {name: Estimate(*[part.reshape(shapes[name]) for part in x]) for name, x in found.items()}

    def part(self, picks: Picks) -> Part:
        _, _, _, queries, keys, *_ = self.op.sizes
        place = self._place(picks[0], picks[1], picks[2], queries, range(keys))
        lines = dict.fromkeys((*_BY_QUERIES, "workspace"), (place.heads, place.queries))
        lines |= dict.fromkeys(_BY_KEYS, (self._groups(place.heads), place.keys))
        if not self.op.is_forward:
            lines["diff_queries"] = place.heads, place.rows
            lines |= dict.fromkeys(("diff_keys", "diff_values"), (self._groups(place.heads), place.columns))
        present = {name: desc for name, desc in self.descs.items() if name in lines}
        return self._part(place, {n: [picks[0], *lines[n], *everything(desc.dims[3:])] for n, desc in present.items()})

    def _place(self, batches: Indices, heads: Indices, rows: Indices, queries: int, keys: range) -> Place:
        """It has whole groups and whole rows. The backward pass has all their queries too, for the sums over them."""
        group, groups = self.op.sizes.group, self._groups(heads)
        count = -(-len(keys) * len(rows) // queries) if queries else len(keys)
        columns = scattered(len(keys), count, numpy.random.default_rng(int(sum(rows[:2]))))
        heads, loaded = range(groups.start * group, groups.stop * group), rows if self.op.is_forward else range(queries)
        return Place(batches, heads, loaded, keys, self.op.band(queries, keys.stop), rows, columns)

    def _groups(self, heads: Indices) -> range:
        _, kv_heads, group, *_ = self.op.sizes
        return range(heads[0] // group, heads[-1] // group + 1) if len(heads) else range(kv_heads)

    def _part(self, place: Place, chosen: dict[str, Picks]) -> Part:
        spaces = {"mask": place[:4], "sinks": place[1:2], "alibi_slopes": place[:2]}
        chosen |= {n: broadcast_picks(space, self.descs[n].dims) for n, space in spaces.items() if n in self.descs}
        return Part(Excerpt(self.op, chosen, place), chosen)

    def _bounds(self, op: Excerpt, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        assert op.place is not None
        bounds = Bounds(self.op, self.attr, self.math, op.place, inputs)
        found = bounds.forward() if self.op.is_forward else bounds.backward()
        return {name: x for name, x in found.items() if name in self.descs}


class _Ragged(_Dense):
    """One sequence, which owns the rows `queries` and `key_slots` of its tensors."""

    def __init__(self, op: Sdpa, attr: Attr, sequence: sequences.Sequence, queries: range, key_slots: range) -> None:
        super().__init__(op, attr)
        self._sequence, self._queries, self._key_slots = sequence, queries, key_slots
        self._batches = range(sequence.batch, sequence.batch + 1)

    def is_among(self, picks: Picks) -> bool:
        if self.op.cu_seqlens_q:
            return len(picks[0]) == self.op.queries.dims[0] or len(self._own(picks[0])) > 0
        return self._sequence.batch in picks[0]

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        found = self._bounds(op, {name: self._dense(op, name, x) for name, x in inputs.items()})
        return {name: Estimate(*[self._stored(op, name, part) for part in x]) for name, x in found.items()}

    def part(self, picks: Picks) -> Part:
        op, (_, queries, keys, first_key, _, key_rows) = self.op, self._sequence
        rows = self._own(picks[0]) if op.cu_seqlens_q else numpy.asarray(picks[2], numpy.int64)[:queries]
        place = self._place(self._batches, picks[1], rows, queries, range(first_key, keys))
        groups, chosen = self._groups(place.heads), {}
        for name, desc in self.descs.items():
            if name in _BY_QUERIES or name == "workspace":
                positions = place.rows if name == "diff_queries" else place.queries
                chosen[name] = self._picks(name, place.heads, self._queries.start + numpy.asarray(positions, int))
            elif name in _BY_KEYS and op.page_table:
                chosen[name] = [numpy.unique(key_rows[0]), groups, *everything(desc.dims[2:])]
            elif name in _BY_KEYS:
                slots = self._slots(place) if name.startswith("diff") else numpy.asarray(place.keys, int)
                chosen[name] = self._picks(name, groups, self._key_slots.start + slots)
        return self._part(place, chosen)

    def _own(self, rows: Indices) -> NDArray:
        positions = numpy.asarray(rows, numpy.int64) - self._queries.start
        return positions[(positions >= 0) & (positions < len(self._queries))]

    def _slots(self, place: Place) -> NDArray:
        """The keys whose gradients are compared: the chosen ones, between those that no query sees."""
        chosen = place.keys.start + numpy.asarray(place.columns, int)
        return numpy.r_[: place.keys.start, chosen, place.keys.stop : len(self._key_slots)]

    def _picks(self, name: str, heads: Indices, rows: Indices) -> Picks:
        columns = range(self.descs[name].dims[-1])
        if name == "workspace":
            return [heads, rows] if self.op.cu_seqlens_q else [self._batches, heads, rows]
        if self.descs[name].ndim == 3:
            return [rows, heads, columns]
        return [self._batches, heads, rows, columns]

    def _dense(self, op: Excerpt, name: str, x: Estimate) -> Estimate:
        """An input as [1, head, row, column]."""
        if name not in (*_BY_QUERIES, *_BY_KEYS, "workspace"):
            return x
        parts = numpy.broadcast_arrays(*x)
        if name in _BY_KEYS and self.op.page_table:
            pages, slots = self._sequence.key_rows
            rows = numpy.searchsorted(op.picks[name][0], pages), slots
            return Estimate(*[sequences.take_rows(part, rows)[None] for part in parts])
        if name != "workspace" and self.descs[name].ndim == 3:
            return Estimate(*[part.swapaxes(0, 1)[None] for part in parts])
        return Estimate(*[part.reshape(1, *part.shape[-2 if name == "workspace" else 1 :]) for part in parts])

    def _stored(self, op: Excerpt, name: str, result: NDArray) -> NDArray:
        """The inverse, for a result."""
        assert op.place is not None
        result = result.reshape(result.shape[1] * result.shape[2], *result.shape[3:])
        if name in _BY_KEYS:
            unseen = op.place.keys.start, len(self._key_slots) - op.place.keys.stop
            result = numpy.pad(result, [(0, 0), unseen, (0, 0)])
        result = result.swapaxes(0, 1) if name != "workspace" and self.descs[name].ndim == 3 else result
        return result.reshape([len(indices) for indices in op.picks[name]])


def _by_sequence(
    op: Sdpa, attr: Attr, found: Sequence[sequences.Sequence], inputs: Mapping[str, Tensor]
) -> Iterator[_Ragged]:
    """The rows after the last sequence of a packed tensor come as one more, which has no keys."""

    def spans(offsets: str, name: str) -> list[range]:
        dims = op.tensors()[name].dims
        if offsets not in inputs:
            return [range(dims[2])] * len(found) + [range(0)]
        ends = [*numpy.asarray(inputs[offsets]).tolist(), dims[0]]
        return [range(*pair) for pair in itertools.pairwise(ends)]

    queries, slots = spans("cu_seqlens_q", "queries"), spans("cu_seqlens_k", "keys")
    for sequence in found:
        yield _Ragged(op, attr, sequence, queries[sequence.batch], slots[sequence.batch])
    if found and (queries[-1] or slots[-1]):
        # A mask or dropout changes nothing without keys, and has no place for these rows.
        plain, nothing = op.replace(mask=None), numpy.zeros(0, numpy.int64)
        rest = sequences.Sequence(0, len(queries[-1]), 0, 0, (), (nothing, nothing))
        yield _Ragged(plain, attr, rest, queries[-1], slots[-1])


class _Sinks(Rule):
    """Their gradients, which are sums over every query that has keys."""

    op: Sdpa

    def __init__(self, op: Sdpa, attr: Attr, found: Sequence[sequences.Sequence]) -> None:
        super().__init__(op, attr)
        self._rows = [sequence.query_rows for sequence in found if sequence.keys]

    def part(self, picks: Picks) -> Part:
        chosen = {name: list(everything(self.descs[name].dims)) for name in ("dst", "diff_dst", "workspace")}
        for name, own in chosen.items():
            own[name != "workspace" or not self.op.cu_seqlens_q] = picks[1]
        chosen |= {"sinks": [picks[1]], "diff_sinks": [picks[1]]}
        return Part(Excerpt(self.op, chosen), chosen)

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        sinks, count = inputs["sinks"].value, 0
        value, sizes, error = numpy.zeros((3, len(sinks)))
        saved = inputs["dst"].value * inputs["diff_dst"].value, sequences.by_rows(self.op, inputs["workspace"].value)
        for rows in self._rows:
            products, lse = (sequences.take_rows(tensor, rows) for tensor in saved)
            p = numpy.exp(sinks[:, None, None] - numpy.where(lse == -numpy.inf, numpy.inf, lse))
            slip = 4 * self.math.unit * (magnitude(sinks)[:, None, None] + magnitude(lse) + 4)
            terms, count = p * products, count + products[0].size
            value, sizes = value - terms.sum((1, 2)), sizes + magnitude(terms).sum((1, 2))
            error = error + (slip * magnitude(terms) + 2.0**-126 * magnitude(products)).sum((1, 2))
        return {"diff_sinks": Estimate(value, error + self.math.summation(count, sizes, value))}
