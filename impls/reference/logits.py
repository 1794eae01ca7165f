"""The references of cross-entropy, top-k and sampling."""

import numpy
from numpy.typing import NDArray

import prims
from prims.kinds.logits.sample import INTEGERS, Draw

from .base import Arguments, Reference
from .indexing import require_in_range


class CrossEntropy(Reference):
    name = "reference:cross_entropy"

    def compute(self, op: prims.CrossEntropy, args: Arguments) -> dict[str, NDArray]:
        x, labels, classes = args.load("logits"), args.stored("labels").astype(numpy.int64), op.sum_length
        counts, smoothing = labels != op.ignore_index, float(op.constant(op.label_smoothing))
        require_in_range("labels", labels, counts & ((labels < 0) | (labels >= classes)), op.labels.ndim, classes)
        if op.row_max and not op.is_forward:
            row_max, row_sum = args.load("row_max"), args.load("row_sum")
        else:
            row_max = x.max(-1)
            row_sum = numpy.exp(x - row_max[..., None]).sum(-1)

        below = row_max - numpy.take_along_axis(x, numpy.where(counts, labels, 0)[..., None], -1)[..., 0]
        if smoothing:
            below = (1 - smoothing) * below + smoothing * (row_max - x.mean(-1))
        loss = numpy.where(counts, below + numpy.log(row_sum), 0)
        if op.is_forward:
            saved = {"row_max": numpy.where(counts, row_max, 0), "row_sum": numpy.where(counts, row_sum, 1)}
            return {"dst": loss, **(saved if op.row_max else {})}
        target = (1 - smoothing) * (labels[..., None] == numpy.arange(classes)) + smoothing / classes
        gradient = (numpy.exp(x - row_max[..., None]) / row_sum[..., None] - target) * args.load("diff_dst")[..., None]
        return {"diff_logits": numpy.where(counts[..., None], gradient, 0), **({"loss": loss} if op.loss else {})}


class TopK(Reference):
    name = "reference:top_k"

    def compute(self, op: prims.TopK, args: Arguments) -> dict[str, NDArray]:
        if not op.is_forward:
            indices, diff_dst = args.stored("indices"), args.load_bits("diff_dst")
            require_in_range("indices", indices, (indices < 0) | (indices >= op.row_length), op.axis, op.row_length)
            numpy.put_along_axis(diff_src := numpy.zeros(op.src.dims, diff_dst.dtype), indices, diff_dst, op.axis)
            return {"diff_src": diff_src}
        x = args.load_bits("src")
        # A stable sort of the reversed row ends with NaN, and with the lowest index of equal elements.
        ascending = numpy.flip(x if x.dtype.kind in "iO" else args.load("src"), op.axis).argsort(op.axis, "stable")
        indices = op.row_length - 1 - numpy.flip(ascending, op.axis).take(range(op.k), op.axis)
        return {"dst": numpy.take_along_axis(x, indices, op.axis), "indices": indices}


class Sample(Reference):
    name = "reference:sample"

    def compute(self, op: prims.Sample, args: Arguments) -> dict[str, NDArray]:
        names = op.tensors().keys() - {"dst"}
        draw = Draw(op, {name: args.stored(name) if name in INTEGERS else args.load(name) for name in names})
        return {"dst": draw.tokens(draw.kept())}
