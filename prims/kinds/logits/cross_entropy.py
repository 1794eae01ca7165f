"""The loss of a classifier or a language model."""

from prims.errors import InvalidArguments
from prims.kinds.frozen import integer, real
from prims.kinds.indexing.indexed import index_tensor
from prims.kinds.operation import Argument, Operation, forward_table, gradient_like, require_broadcasts, tensor
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes

STATISTICS = ("row_max", "row_sum")

_INPUTS = Argument("logits"), Argument("labels", quantizable=False)
_DST = Argument("dst", is_output=True)


class CrossEntropy(Operation):
    """dst = -log(softmax(logits))[labels], for each row. The classes are the last axis of `logits`.

    With `label_smoothing`, that share of the target is spread evenly over the classes. A row whose label is
    `ignore_index` has a loss and a gradient of 0, whatever its logits are.

    Training saves `row_max` and `row_sum`, the sum of exp(logits - row_max). A backward pass that is not given them
    finds them itself, and can then write each row's `loss` too.
    """

    kind = "cross_entropy"
    FIXED_TYPES = STATISTICS
    _ANY_PRECISION = ("labels",)
    ARGUMENTS = forward_table(*_INPUTS, _DST) | {
        "forward_training": (*_INPUTS, _DST, *[Argument(name, True, quantizable=False) for name in STATISTICS]),
        "backward_data": (
            Argument("diff_dst"),
            Argument("logits", may_alias="diff_logits"),
            _INPUTS[1],
            *[Argument(name, optional=True, quantizable=False) for name in STATISTICS],
            Argument("diff_logits", is_output=True),
            Argument("loss", is_output=True, optional=True, quantizable=False),
        ),
    }

    logits: MemoryDesc
    labels: MemoryDesc
    ignore_index: int
    label_smoothing: float
    dst: MemoryDesc
    dst_dtype: DType | None
    row_max: MemoryDesc | None
    row_sum: MemoryDesc | None
    diff_dst: MemoryDesc | None
    diff_logits: MemoryDesc | None
    loss: MemoryDesc | None

    def __init__(
        self,
        logits: MemoryDesc,
        labels: MemoryDesc,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        row_max: MemoryDesc | None = None,
        row_sum: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
        diff_logits: MemoryDesc | None = None,
        loss: MemoryDesc | None = None,
    ) -> None:
        self._set(prop=self._prop(prop), logits=tensor("logits", logits), labels=index_tensor("labels", labels))
        if not logits.ndim or labels.dims != logits.dims[:-1]:
            raise InvalidArguments(
                f"labels has dims {labels.dims}, but needs those of logits {logits.dims} without the last, the classes"
            )
        if not 0 < logits.dims[-1] < 2**31:
            raise InvalidArguments(f"logits has {logits.dims[-1]} classes, but needs from 1 to 2**31 - 1")
        self._set(ignore_index=integer("ignore_index", ignore_index))
        self._set(label_smoothing=real("label_smoothing", label_smoothing))
        if not -(2**63) <= self.ignore_index < 2**63:
            raise InvalidArguments(f"ignore_index is {ignore_index}, which is beyond the range of s64")
        if not 0 <= self.label_smoothing <= 1:
            raise InvalidArguments(f"label_smoothing must be from 0 to 1, not {label_smoothing}")

        rows = MemoryDesc(labels.dims, dtypes.f64 if logits.dtype == dtypes.f64 else dtypes.f32)
        self._set_dst(dst, dst_dtype, rows, rows.dtype)
        self._set_statistics(rows, row_max, row_sum)
        self._set_optional("loss", loss, loss and rows)
        if self.loss and self.row_max:
            raise InvalidArguments("a backward pass that is given row_max and row_sum does not compute the loss again")
        self._set(diff_dst=None)
        if self._check_in_pass("diff_dst", diff_dst):
            given = self.dst.like() if diff_dst is None else tensor("diff_dst", diff_dst)
            require_broadcasts("diff_dst", given.dims, "dst", rows.dims)
            self._set(diff_dst=given)
        self._set_optional("diff_logits", diff_logits, gradient_like(logits))

    @property
    def sum_length(self) -> int:
        """The number of classes."""
        return self.logits.dims[-1]

    def index_range(self, name: str) -> range | None:
        return range(self.sum_length) if name == "labels" else None

    def _set_statistics(self, rows: MemoryDesc, row_max: MemoryDesc | None, row_sum: MemoryDesc | None) -> None:
        if not self.is_forward and (row_max is None) != (row_sum is None):
            raise InvalidArguments("row_max and row_sum go together: pass both or neither")
        for name, given in zip(STATISTICS, (row_max, row_sum), strict=True):
            self._set_optional(name, given, rows if self.is_forward or given else None)
            if given and given.dtype not in (dtypes.f32, dtypes.f64):
                raise InvalidArguments(f"{name} must be f32 or f64, not {given.dtype}")
