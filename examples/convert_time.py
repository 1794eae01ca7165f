"""Times the transposition inside `prims convert` beside NumPy's `ascontiguousarray`."""

import timeit

import numpy

from prims import MemoryDesc
from prims.io.reordering import reorder

CASES = (
    "4096x4096:f32:ba",
    "4097x4099:f16:ba",
    "32x64x112x112:f32:acdb",
    "64x3x512x512:u8:acdb",
    "32x512x16x128:f16:acbd",
)


def compare(dst: MemoryDesc) -> str:
    src, array = MemoryDesc(dst.dims, dst.dtype), numpy.ones(dst.dims, dst.dtype.numpy)
    raw, view = array.ravel().view(numpy.uint8), array.transpose(dst.tag.order)
    calls = (lambda: reorder(raw, src, dst), lambda: numpy.ascontiguousarray(view))
    ours, theirs = (1e3 * min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
    return f"{dst}: {ours:.0f} ms, NumPy {theirs:.0f} ms, ratio {ours / theirs:.2f}"


if __name__ == "__main__":
    for case in CASES:
        print(compare(MemoryDesc.parse(case)))
