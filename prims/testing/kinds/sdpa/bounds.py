"""The bounds of attention's results. Errors are carried through both GEMMs and the softmax."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from prims.kinds import dropout
from prims.kinds.attr import Attr
from prims.kinds.sdpa import Sdpa
from prims.kinds.sequences import Band
from prims.memory import dtypes
from prims.memory.rounding import limits, nearest
from prims.testing.estimate import Arithmetic, Estimate, magnitude
from prims.testing.sampling import Indices

_DEVIATIONS = 3.5  # of `noise`. A rounding's deviation is at most 0.58 of its bound, so this is six of them or more
_TANH_ERROR = 2.0**-17  # relative, of a soft cap's where the factors have 16 bits
_TF32_ROUNDOFF = 2.0**-11


class Place(NamedTuple):
    """Where an excerpt lies in the score matrix, on which masks and dropout depend. It has whole groups of heads."""

    batches: Indices
    heads: Indices
    queries: Indices
    keys: range
    band: Band
    rows: Indices  # of its queries, those whose gradients are wanted
    columns: Indices  # likewise of its keys


class Noisy(NamedTuple):
    """A value with two errors. `bound` adds up in a sum. `noise` bounds roundings, which add as a random walk.

    Where there is noise, the bound is not 0 either.
    """

    value: NDArray
    bound: NDArray
    noise: NDArray

    @property
    def transposed(self) -> "Noisy":
        return Noisy(*[part.swapaxes(-1, -2) for part in self])

    def rows(self, rows: Indices) -> "Noisy":
        return Noisy(*[part[..., rows, :] for part in self])

    def first_columns(self, count: int) -> "Noisy":
        return Noisy(*[part[..., :count] for part in self])

    def times(self, factor: NDArray | float) -> "Noisy":
        return Noisy(self.value * factor, self.bound * magnitude(factor), self.noise * magnitude(factor))


class Bounds(NamedTuple):
    """Of an excerpt, whose tensors are [batch, head, row, column]. Results have their heads split into groups."""

    op: Sdpa
    attr: Attr
    math: Arithmetic
    place: Place
    inputs: Mapping[str, Estimate]

    def forward(self) -> dict[str, Estimate]:
        queries, keys, values = (self._factor(name) for name in ("queries", "keys", "values"))
        rows, columns = range(queries.value.shape[-2]), range(keys.value.shape[-2])
        scores, _, gains = self._scores(queries, keys, rows, columns)
        scores = self._with_sinks(scores)
        row_max = scores.value.max(-1, keepdims=True, initial=-numpy.inf)
        p = self._exp(scores, numpy.where(row_max == -numpy.inf, 0, row_max))
        row_sum = p.value.sum(-1, keepdims=True)
        share = 1 / numpy.where(row_sum == 0, 1, row_sum)

        drift = share * (p.bound.sum(-1, keepdims=True) + _DEVIATIONS * _norm(p.noise))
        drift = magnitude(drift) + self.math.summation(len(columns), numpy.ones(()), numpy.ones(()))
        p = p.first_columns(len(columns))
        dst, error = self._settled(self._product(self._rounded(p).times(share * gains), values))
        dst = dst if self.op.inf_as_zero else numpy.where(row_sum == 0, numpy.nan, dst)
        lse = row_max + numpy.log(row_sum)
        lse_error = drift + 8 * self.math.unit * (magnitude(row_max) + magnitude(lse) + 1)
        return {"dst": Estimate(dst, error + drift * magnitude(dst)), "workspace": Estimate(lse, lse_error)}

    def backward(self) -> dict[str, Estimate]:
        inputs, names = self.inputs, ("queries", "keys", "values", "diff_dst")
        queries, keys, values, diff_dst = (self._factor(name) for name in names)
        terms = self._by_group(inputs["diff_dst"].value * inputs["dst"].value)
        deltas = terms.sum(-1, keepdims=True)
        delta_errors = self.math.summation(terms.shape[-1], magnitude(terms).sum(-1, keepdims=True), deltas)
        lse = self._by_group(inputs["workspace"].value[..., None])
        is_coarse = (abs(lse) >= Sdpa.COARSE_LSE) & (lse != -numpy.inf)
        lse = numpy.where(lse == -numpy.inf, numpy.inf, lse)
        all_rows, all_columns = range(len(self.place.queries)), range(len(self.place.keys))

        def operands(rows: Indices, columns: Indices) -> tuple[Noisy, Noisy]:
            """P and dS, as the last GEMMs take them."""
            coarse = is_coarse[..., rows, :]
            if coarse.any() and len(columns) < len(all_columns):  # its softmax needs the whole row
                p, ds = (x.transposed.rows(columns).transposed for x in operands(rows, all_columns))
                return p, ds
            scores, slopes, gains = self._scores(queries, keys, rows, columns)
            p = self._exp(scores, lse[..., rows, :])
            dp = self._product(diff_dst.rows(rows), values.rows(columns).transposed).times(gains)
            delta, delta_error = deltas[..., rows, :], delta_errors[..., rows, :]
            if coarse.any():  # delta may come from dst, or be recomputed
                exact = self._softmax(self._with_sinks(scores)).first_columns(len(columns))
                p = Noisy(*[numpy.where(coarse, *parts) for parts in zip(exact, p, strict=True)])
                column = Noisy(*[part[..., None] for part in dp])
                mean, error = self._settled(self._product(Noisy(*[part[..., None, :] for part in p]), column))
                delta_error = delta_error + numpy.where(coarse, error[..., 0] + magnitude(mean[..., 0] - delta), 0)
                delta = numpy.where(coarse, mean[..., 0], delta)
            change, size = dp.value - delta, magnitude(p.value)
            bound = p.bound * magnitude(change) + (size + coarse * p.bound) * (dp.bound + delta_error)
            ds = Noisy(p.value * change, bound, numpy.hypot(p.noise * magnitude(change), size * dp.noise))
            if slopes is not None:
                reach = magnitude(ds.value) + ds.bound + _DEVIATIONS * ds.noise
                ds = ds.times(slopes.value)
                ds = ds._replace(bound=ds.bound + reach * slopes.error)
            return self._rounded(p).times(gains), self._rounded(ds).times(self.op.scale)

        def over_queries(factor: Noisy, other: Noisy) -> Estimate:
            """A group's heads are one long sum."""
            first, second = (
                Noisy(*[x.reshape(*x.shape[:2], 1, x.shape[2] * x.shape[3], x.shape[4]) for x in side])
                for side in (factor, other)
            )
            return self._settled(self._product(first.transposed, second))

        rows, columns = self.place.rows, self.place.columns
        by_queries = operands(rows, all_columns)
        is_whole = len(rows) == len(all_rows) and len(columns) == len(all_columns)
        probabilities, gradients = by_queries if is_whole else operands(all_rows, columns)
        return {
            "diff_queries": self._settled(self._product(by_queries[1], keys)),
            "diff_keys": over_queries(gradients, queries),
            "diff_values": over_queries(probabilities, diff_dst),
        }

    def _scores(
        self, queries: Noisy, keys: Noisy, rows: Indices, columns: Indices
    ) -> tuple[Noisy, Estimate | None, NDArray | float]:
        """The masked scores of these rows and columns, the derivative of any soft cap, and dropout's factors."""
        op, place, inputs, slopes = self.op, self.place, self.inputs, None
        value, bound, noise = self._product(queries.rows(rows), keys.rows(columns).transposed).times(op.scale)
        batches, heads, positions, seen = (numpy.asarray(indices, numpy.int64) for indices in place[:4])
        index = numpy.ix_(batches, heads, positions[rows], seen[columns])
        is_seen = place.band.sees(index[2], index[3])
        if op.softcap:
            error = _TANH_ERROR if op.factor_dtype.bits == 16 else 8 * self.math.unit
            capped = numpy.tanh(value / op.softcap)
            slip = numpy.minimum((bound + _DEVIATIONS * noise) / op.softcap + error, 1)
            slopes = Estimate(numpy.where(is_seen, 1 - capped**2, 0), 2 * slip)
            value, bound = op.softcap * capped, bound + error * op.softcap * magnitude(capped)
        if op.alibi_slopes:
            bias = self._per_head("alibi_slopes") * abs(index[2] + place.band.centre - index[3])
            value, bound = value - bias, bound + 4 * self.math.unit * (magnitude(bias) + magnitude(value))
        if op.mask:
            mask = numpy.broadcast_to(inputs["mask"].value, (len(batches), len(heads), len(positions), len(seen)))
            mask = self._by_group(mask[..., rows, :][..., columns])
            value = value + mask if op.adds_mask else numpy.where(mask, value, -numpy.inf)
        scores = Noisy(numpy.where(is_seen, value, -numpy.inf), bound, noise)
        if not self.attr.dropout:
            return scores, slopes, 1.0
        probability, seed, offset = (inputs[name].value.item() for name in dropout.SCALARS)
        _, head_count, length, key_count = self.op.score_dims
        numbers = ((index[0] * head_count + index[1]) * length + index[2]) * key_count + index[3]
        kept = dropout.keeps(numbers, probability, int(seed), int(offset))
        return scores, slopes, self._by_group(kept * dropout.gain(probability))

    def _exp(self, scores: Noisy, base: NDArray) -> Noisy:
        """exp(scores - base). Both may be scaled and rounded before they are subtracted."""
        value = numpy.exp(scores.value - base)
        slip = scores.bound + 4 * self.math.unit * (magnitude(scores.value) + magnitude(base) + 2)
        highest = magnitude(numpy.exp(scores.value - base + slip))
        bound = numpy.where(slip < 2.0**-20, 1.001 * slip * magnitude(value), highest - magnitude(value))
        return Noisy(value, abs(bound) + self._flushed, highest * numpy.expm1(numpy.minimum(scores.noise, 1)))

    def _softmax(self, scores: Noisy) -> Noisy:
        """Of scores that may be huge. A probability is highest if its score errs upwards and all the others downwards.

        A score beside which its product's error is rounded away, as under a mask of the lowest float, is exact.
        """
        value, slip = scores.value, scores.bound + _DEVIATIONS * scores.noise
        is_exact = (nearest(value - slip, self.math.real) == value) & (nearest(value + slip, self.math.real) == value)
        slip = numpy.where(is_exact, 0, slip + 4 * self.math.unit * magnitude(value))
        row_max = value.max(-1, keepdims=True, initial=-numpy.inf)
        value = value - numpy.where(row_max == -numpy.inf, 0, row_max)
        slip = slip + 4 * self.math.unit * (magnitude(value) + 8)
        slip += self.math.summation(value.shape[-1], numpy.ones(()), numpy.ones(()))
        p, low, high = (_against_others(value + error, value - error) for error in (0, -slip, slip))
        bound = magnitude(numpy.maximum(high - p, p - low)) + 4 * self.math.unit * magnitude(p) + self._flushed
        return Noisy(p, bound, numpy.zeros_like(p))

    @property
    def _flushed(self) -> float:
        return 2.0**-126 if self.math.real == dtypes.f32 else self.math.underflow

    def _product(self, a: Noisy, b: Noisy) -> Noisy:
        """Additions round to nearest, except that matrix instructions truncate, once for every few terms."""
        size_a, size_b, length = magnitude(a.value), magnitude(b.value), a.value.shape[-1]
        value, sizes = a.value @ b.value, size_a @ size_b
        bound = self.math.unit * (2 + (length / 4 if self._roundoff else 0)) * sizes
        squares = (self.math.summation(length, sizes, value) / _DEVIATIONS) ** 2
        if a.bound.any():
            bound, squares = bound + a.bound @ size_b, squares + a.noise**2 @ size_b**2
        if b.bound.any():
            bound, squares = bound + size_a @ b.bound, squares + size_a**2 @ b.noise**2
        return Noisy(value, bound, numpy.sqrt(squares))

    def _settled(self, x: Noisy) -> Estimate:
        """Equal probabilities round alike, which shifts the whole sum."""
        return Estimate(
            x.value, x.bound + _DEVIATIONS * x.noise + self._roundoff * magnitude(x.value) + self.math.underflow
        )

    @property
    def _roundoff(self) -> float:
        """Of the type that is multiplied, or 0 if that is the arithmetic's own."""
        if self.op.factor_dtype.bits == 16:
            return limits(self.op.factor_dtype).roundoff
        return _TF32_ROUNDOFF if self.attr.fpmath != "strict" and self.math.real == dtypes.f32 else 0.0

    def _rounded(self, x: Noisy) -> Noisy:
        """As a factor. Beyond that type's range it may have become infinite."""
        _, highest, _, least = limits(self.op.factor_dtype)
        size = magnitude(x.value)
        bound = numpy.where(size > highest / 2, numpy.inf, x.bound + numpy.minimum(least, size))
        return Noisy(x.value, bound, numpy.hypot(x.noise, self._roundoff * size))

    def _factor(self, name: str) -> Noisy:
        value, error = (self._by_group(part) for part in numpy.broadcast_arrays(*self.inputs[name]))
        exact = Noisy(value, error, numpy.zeros_like(value))
        is_tf32 = self._roundoff and self.op.factor_dtype.bits > 16
        is_kept = not (is_tf32 or error.any()) and numpy.array_equal(nearest(value, self.op.factor_dtype), value, True)
        return exact if is_kept else self._rounded(exact)

    def _per_head(self, name: str) -> NDArray:
        values = numpy.broadcast_to(self.inputs[name].value, (len(self.place.batches), len(self.place.heads)))
        return self._by_group(values[..., None, None])

    def _with_sinks(self, scores: Noisy) -> Noisy:
        """As one more column."""
        if "sinks" not in self.inputs:
            return scores
        sinks = numpy.broadcast_to(self._per_head("sinks"), (*scores.value.shape[:-1], 1))
        column = sinks, self.math.unit * magnitude(sinks), numpy.zeros(sinks.shape)
        return Noisy(*[numpy.concatenate(parts, -1) for parts in zip(scores, column, strict=True)])

    def _by_group(self, tensor: NDArray) -> NDArray:
        """Splits the heads into [key/value head, member]. Keys and values have one member, which broadcasts."""
        (batch, heads, *rest), groups = tensor.shape, len(self.place.heads) // max(self.op.sizes.group, 1)
        return tensor.reshape(batch, groups, heads // max(groups, 1), *rest)


def _norm(values: NDArray) -> NDArray:
    return numpy.sqrt((values**2).sum(-1, keepdims=True))


def _against_others(own: NDArray, others: NDArray) -> NDArray:
    """Each key's probability if its score is from `own`, and the rest of its row from `others`."""
    padded = numpy.pad(others, [(0, 0)] * (others.ndim - 1) + [(1, 1)], constant_values=-numpy.inf)
    before = numpy.logaddexp.accumulate(padded, -1)[..., :-2]
    after = numpy.logaddexp.accumulate(padded[..., ::-1], -1)[..., ::-1][..., 2:]
    return numpy.where(own == -numpy.inf, 0, 1 / (1 + numpy.exp(numpy.logaddexp(before, after) - own)))
