"""The references of cross-entropy, top-k and sampling."""

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference
from .indexing import require_in_range


class CrossEntropy(Reference):
    name = "reference:cross_entropy"
    kind = "cross_entropy"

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
