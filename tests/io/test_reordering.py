import tracemalloc

import numpy
import pytest

from prims import InvalidArguments
from prims.io import reordering
from prims.io.casting import cast, cast_into, lost
from prims.memory import MemoryDesc, dtypes, host, rounding

TABLES = "f32>f16 f32>bf16 f32>f8_e4m3 f32>f4_e2m1 bf16>f16 f16>bf16 f16>f32 bf16>s8 f8_e4m3>f16 e8m0>f16 f4_e2m1>f32"
TAGS = ["abcd", "acdb", "dcba", "aBcd8b", "ABcd2b3a2b"]


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_boxes_give_what_whole_tensors_give(dtype, monkeypatch):
    monkeypatch.setattr(reordering, "_BOX_SIZE", 100)
    values = rounding.convert(numpy.random.default_rng(0).normal(0, 4, (7, 19, 3, 5)).round(), dtype)
    packed = {}
    for desc in (MemoryDesc(values.shape, dtype, tag) for tag in TAGS):
        host.write(packed.setdefault(desc, numpy.zeros(desc.nbytes, "u1")), desc, values)
    for src in packed:
        for dst in packed:
            assert reordering.reorder(packed[src], src, dst).tobytes() == packed[dst].tobytes(), (src, dst)


def every_value(dtype):
    if dtype.bits == 4 or dtype == dtypes.boolean:
        return rounding.convert(numpy.arange(-8, 16), dtype)
    if dtype.bits <= 16:
        return numpy.arange(2**dtype.bits, dtype=f"u{dtype.itemsize}").view(dtype.numpy)
    return numpy.random.default_rng(0).integers(0, 256, 80_000, "u1").view(dtype.numpy)


@pytest.mark.parametrize("old", dtypes.ALL[1:], ids=str)
def test_widening_and_back_keeps_every_bit(old):
    values = every_value(old)
    for wide in (dtype for dtype in (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64) if dtype.bits > old.bits):
        if (old, wide) != (dtypes.e8m0, dtypes.f16):  # beyond its range
            assert cast(cast(values, old, wide), wide, old).tobytes() == values.tobytes(), wide


@pytest.mark.parametrize("old", dtypes.ALL, ids=str)
def test_casts_round_as_the_kernels_do(old):
    values = every_value(old)[:: 7 if old.bits == 16 else 1]
    with numpy.errstate(invalid="ignore"):
        for new in set(dtypes.ALL) - {old}:
            given = values[~numpy.isinf(values)] if new == dtypes.f8_e5m2 else values
            numpy.testing.assert_array_equal(cast(given, old, new).astype("f8"), rounding.nearest(given, new))


@pytest.mark.parametrize("old, new", [pair.split(">") for pair in TABLES.split()])
def test_a_table_gives_what_a_cast_gives_and_misses_no_loss(old, new):
    old, new = dtypes.as_dtype(old), dtypes.as_dtype(new)
    values = numpy.resize(every_value(old), 1 << 16)
    if old == dtypes.f32:  # every tie of 16 bits, and its neighbours
        ties = numpy.arange(1 << 20, dtype="u4") << 12
        values = numpy.concatenate([values.view("u4"), ties - 1, ties, ties + 1]).view("f4")
    expected = cast(values, old, new)
    cast_into(out := numpy.empty_like(expected), values, old, new, allow_loss=True)
    assert out.tobytes() == expected.tobytes()
    if (wrong := values[lost(values, expected, old, new)]).size:
        least = wrong[(wrong.view(f"u{old.itemsize}") << 1).argmin()]
        with pytest.raises(InvalidArguments, match="would become"):
            cast_into(out, numpy.full_like(values, least), old, new, allow_loss=False)


@pytest.mark.parametrize("src, dst", [("f32:ab", "bf16:ba"), ("f16:aB16b", "f16:BA8b8a"), ("s4:ab", "s4:ba")])
def test_temporaries_are_small(src, dst):
    src, dst = (MemoryDesc.parse(f"3001x3003:{text}") for text in (src, dst))
    raw = numpy.zeros(src.nbytes, "u1")
    tracemalloc.start()
    reordering.reorder(raw, src, dst)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < dst.nbytes + 3_000_000
