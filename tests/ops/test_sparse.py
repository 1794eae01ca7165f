import numpy
import pytest

import prims
from prims import ops

sparse, torch = pytest.importorskip("scipy.sparse"), pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

RNG = numpy.random.default_rng(0)
A = RNG.standard_normal((7, 9)).astype("f4") * (RNG.random((7, 9)) < 0.3)
X, Y, BIAS = (RNG.standard_normal(dims).astype("f4") for dims in ((9, 5), (4, 7), (5,)))


def close(got, wanted):
    numpy.testing.assert_allclose(numpy.asarray(got), wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["csr_array", "csc_array", "coo_array", "csr_matrix"])
def test_scipy(name):
    a = getattr(sparse, name)(A)
    close(ops.matmul(a, X, BIAS), A @ X + BIAS)
    close(ops.matmul(Y, a), Y @ A)
    close(ops.matmul(X.T, prims.SparseMatrix.of(a).T), X.T @ A.T)


@pytest.mark.parametrize("layout", ["sparse_csr", "sparse_csc", "sparse_coo"])
def test_torch(layout):
    a = torch.from_numpy(A).to_sparse(layout=getattr(torch, layout))
    result = ops.matmul(a, torch.from_numpy(X))
    assert isinstance(result, torch.Tensor)
    close(result, A @ X)
    close(ops.matmul(torch.from_numpy(X).T, a.t()), X.T @ A.T)


def test_entries_in_one_place_add_up_and_no_others_are_multiplied():
    a = sparse.coo_array(([1.0, 2.0, 4.0], ([1, 0, 1], [2, 1, 2])), shape=(2, 3))
    assert ops.matmul(a, numpy.array([[numpy.nan], [1], [10]])).tolist() == [[2], [50]]


def test_jit_reads_the_matrix_at_every_call():
    layer = prims.jit(lambda a, x: ops.eltwise(ops.matmul(a, x) + BIAS, "relu"))
    for dense in (A, -A[::-1]):
        close(layer(prims.SparseMatrix.of(sparse.csr_array(dense)), X), numpy.maximum(dense @ X + BIAS, 0))


@pytest.mark.parametrize(
    ("rows", "columns", "fields", "message"),
    [
        ([0, 2, 1], [0, 1], {}, r"rows\[2\] is 1, but these pointers must rise from 0 to 2"),
        ([1, 1, 2], [0, 1], {}, r"rows\[0\] is 1"),
        ([0, 1, 2], [0, 9], {}, r"columns\[1\] is 9, but the sparse matrix has 9 columns"),
        ([0, 2], [0, 1], {}, "needs 3: its rows and one"),
        ([1, 0], [0, 1], {"encoding": "coo", "is_sorted": True}, r"rows\[1\] is 0, but is_sorted"),
    ],
)
def test_bad_indices(rows, columns, fields, message):
    a = prims.SparseMatrix(numpy.ones(2, "f4"), numpy.array(rows), numpy.array(columns), (2, 9), **fields)
    with pytest.raises(prims.InvalidArguments, match=message):
        ops.matmul(a, X)


def test_bad_operands():
    a = sparse.csr_array(A)
    for factors, message in (((a, a.T), "both are"), ((a.tolil(), X), "format lil"), ((a, Y), "K differs")):
        with pytest.raises(prims.InvalidArguments, match=message):
            ops.matmul(*factors)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["csr_matrix", "csc_matrix", "coo_matrix"])
def test_cupy(name):
    import cupy
    import cupyx.scipy.sparse

    a = getattr(cupyx.scipy.sparse, name)(cupy.asarray(A))
    close(ops.matmul(a, cupy.asarray(X)).get(), A @ X)
    close(ops.matmul(cupy.asarray(X).T, a.T).get(), X.T @ A.T)
    close(ops.matmul(cupy.asarray(Y), a).get(), Y @ A)
