"""Layer normalization, and RMS normalization."""

from prims.kinds.frozen import flag
from prims.kinds.reduce.normalization import Normalization
from prims.memory import DTypeLike, MemoryDesc, dtypes


class LayerNormalization(Normalization):
    """Normalizes along the last axis. With `rms` the mean is taken as 0, so the variance is the mean of the squares."""

    kind = "layer_normalization"
    SCALES_RESULT = True
    DTYPES = (*dtypes.GENERAL, dtypes.f4_e2m1)

    rms: bool

    def __init__(
        self,
        src: MemoryDesc,
        scale: MemoryDesc | None = None,
        shift: MemoryDesc | None = None,
        *,
        rms: bool = False,
        mean: MemoryDesc | None = None,
        variance: MemoryDesc | None = None,
        eps: float = 1e-5,
        global_stats: bool | None = None,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        diff_src: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
        diff_scale: MemoryDesc | None = None,
        diff_shift: MemoryDesc | None = None,
    ) -> None:
        self._set_src(src, 1, prop)
        self._set(rms=flag("rms", rms))
        self._set_rest(scale, shift, mean, variance, eps, global_stats, dst, dst_dtype)
        self._set_gradients(diff_src, diff_dst, diff_scale, diff_shift)

    @property
    def channel_axis(self) -> int:
        return self.src.ndim - 1

    @property
    def statistics_axes(self) -> tuple[int, ...]:
        return tuple(range(self.src.ndim - 1))
