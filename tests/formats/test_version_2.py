"""Quantized weights as they were first written, which every later release must open. Never change those in v2/.

nvfp4.safetensors   prims convert IN nvfp4.safetensors --quantize nvfp4
int4/               prims convert IN int4 --quantize int4 --pack-for sm_90a --shard-size 1kB
"""

from pathlib import Path

import numpy

import prims

SAMPLES = Path(__file__).with_name("v2")


def test_nvfp4():
    magnitudes = numpy.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = numpy.outer(numpy.tile([*magnitudes, *-magnitudes], 2), [1, 2, 0.5])
    ((name, weights),) = prims.Checkpoint(SAMPLES / "nvfp4.safetensors").items()
    assert (name, weights.dtype.name, weights.scales.desc) == (
        "fc.weight",
        "f4_e2m1",
        prims.MemoryDesc((2, 3), "f8_e4m3"),
    )
    numpy.testing.assert_allclose(weights.dequantize(), expected, rtol=1e-6)


def test_packed_int4_in_shards():
    checkpoint = prims.Checkpoint(SAMPLES / "int4")
    weights = checkpoint["h.0.attn.c_attn.weight"]
    assert weights.values.desc == prims.MemoryDesc((32, 96), "s4", "Ba32b")
    assert numpy.array_equal(weights.dequantize(), (numpy.add.outer(range(32), range(96)) % 15 - 7) / 4)
    assert checkpoint["h.0.attn.c_attn.bias"].to_numpy().tolist() == list(range(96))
