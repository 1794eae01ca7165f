"""The primitive cache with arrays that live on the engine."""

import numpy
import pytest

import prims
from prims import ops, primitive_cache
from prims.runtime.compilers import compile_count


@pytest.mark.parametrize("step", [1, -1])
def test_calls_that_differ_in_one_field_get_their_own_primitives(any_library, step):
    def product(alg=None, is_transposed=False, dtype="f4"):
        a, identity = (any_library.array(numpy.array(x, dtype)) for x in ([[1, -2], [3, -4]], numpy.eye(2)))
        attr = prims.Attr([prims.post_ops.Eltwise(*alg)] if alg else [])
        result = ops.matmul(a.T if is_transposed else a, identity, attr=attr, engine=any_library.engine)
        return prims.Memory.of(result).to_numpy()

    calls = [
        ({}, [[1, -2], [3, -4]]),
        ({"alg": ["relu"]}, [[1, 0], [3, 0]]),
        ({"alg": ["abs"]}, [[1, 2], [3, 4]]),
        ({"is_transposed": True}, [[1, 3], [-2, -4]]),
        ({"dtype": "f2"}, [[1, -2], [3, -4]]),
        *[({"alg": ["linear", n]}, [[n, -2 * n], [3 * n, -4 * n]]) for n in (-1, -2)],  # these hash alike
        *[({"alg": ["linear", z, -0.0]}, [[z, -z], [z, -z]]) for z in (0.0, -0.0)],  # and these are equal
    ]
    primitive_cache.clear()
    for fields, expected in calls[::step] * 2:
        assert product(**fields).tobytes() == numpy.array(expected, fields.get("dtype", "f4")).tobytes(), fields


def test_500_widths_in_a_cache_of_8(any_library, monkeypatch):
    monkeypatch.setattr(primitive_cache, "capacity", 8)
    ones, compiles = any_library.array(numpy.ones((1, 1, 502), "f4")), compile_count()
    used = any_library.device_bytes()[0]
    for width in range(3, 503):
        values = ops.convolution(ones[..., :width], ones[..., :3], engine=any_library.engine).tolist()
        assert values == [[[3] * (width - 2)]] and len(primitive_cache) <= 8
    assert compile_count() - compiles <= 8 and any_library.device_bytes()[0] <= used
