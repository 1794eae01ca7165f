import numpy
import pytest

import prims
from prims import MemoryDesc, testing
from prims.impls.indexing.sparse_matmul import SparseMatmul, SparseMatmulCatchAll


@pytest.mark.parametrize("impl", [SparseMatmul, SparseMatmulCatchAll])
def test_random_problems(impl, exhaustive):
    if exhaustive:
        testing.check_impl(impl)
    for op, attr, _ in testing.problems("sparse_matmul", 3, dtypes=["f32", "s8"], plain=True):
        testing.assert_correct(op, "emulator", attr, impl=impl.name, every_instance=False)


BAD = [("csr", [0, 1, 2, 3], [0, 4, 1]), ("csr", [0, 1, 9, 3], [0, 2, 1]), ("coo", [0, 1, -1], [0, 2, 1])]


def bad_problem(engine, encoding, rows):
    descs = [MemoryDesc.parse(text) for text in ("3:f32", "4x8:f32", f"{len(rows)}:s32", "3:s32")]
    op = prims.SparseMatmul(*descs, shape=(3, 4), encoding=encoding)
    return [prims.PrimitiveDesc(op, prims.Engine(engine), impl=c.name) for c in (SparseMatmul, SparseMatmulCatchAll)]


@pytest.mark.parametrize(("encoding", "rows", "columns"), BAD)
def test_the_emulator_names_a_bad_index(encoding, rows, columns):
    for pd in bad_problem("emulator", encoding, rows):
        with pytest.raises((prims.Error, AssertionError), match=r"index (4|9|-1)"):
            testing.run(pd, src=1, weights=1, rows=rows, columns=columns)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "spoilt"), list(zip(BAD, ([1], [1, 2], [2]), strict=True)))
def test_a_gpu_gives_nan_in_the_lines_of_a_bad_index(case, spoilt):
    encoding, rows, columns = case
    expected = numpy.ones((3, 8))
    expected[spoilt] = numpy.nan
    for pd in bad_problem("gpu", encoding, rows):
        numpy.testing.assert_array_equal(testing.run(pd, src=1, weights=1, rows=rows, columns=columns)["dst"], expected)
