import gc
import weakref

import ml_dtypes
import numpy
import pytest
import torch

from prims import InvalidArguments, Memory, MemoryDesc, as_memory, load, ops, save


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack:
    """A producer from before DLPack 1.0, which knows no `max_version`."""

    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class CudaInterfaceOnly:
    def __init__(self, array):
        self._array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


BASE = numpy.arange(60, dtype="f4").reshape(3, 4, 5)
VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.swapaxes(0, 2),
    "sliced": lambda a: a[1:, ::2, 1:4],
    "size-one axis": lambda a: a[:, None, 2],
    "scalar": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0],
}
views = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


@views
@pytest.mark.parametrize("wrap", [lambda a: a, DLPackOnly, OldDLPack])
@pytest.mark.parametrize("library", [numpy.asarray, torch.from_numpy])
def test_host_array_is_read_in_place(library, wrap, view):
    values = Memory.of(wrap(view(library(BASE)))).to_numpy()
    assert numpy.array_equal(values, view(BASE))
    assert numpy.shares_memory(values, BASE) or not values.size


def test_negative_and_zero_strides():
    for array in (BASE[::-1, :, ::-2], numpy.broadcast_to(BASE[0, 0], (7, 5))):
        assert numpy.array_equal(Memory.of(array).to_numpy(), array)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float16", "int8"])
def test_libraries_agree_on_types(name):
    tensor = torch.tensor([1.0, -2.0]).to(getattr(torch, name))
    array = numpy.array([1, -2]).astype(getattr(ml_dtypes, name, name))
    for other in (tensor, DLPackOnly(tensor)):
        assert Memory.of(other).desc == Memory.of(array).desc
        assert Memory.of(other).to_numpy().tobytes() == array.tobytes()


@pytest.mark.parametrize("wrap", [lambda a: a, DLPackOnly])
def test_pytorchs_block_format_types_come_and_go(wrap):
    codes = torch.tensor([[0x21, 0xF7], [0x80, 0x7F]], dtype=torch.uint8)
    values = numpy.array([[0.5, 1, 6, -6], [0, 0, -6, 6]])
    for view in (lambda a: a, lambda a: a.T):
        memory = Memory.of(wrap(view(codes.view(torch.float4_e2m1fn_x2))))
        assert numpy.array_equal(memory.to_numpy().astype("f8"), view(values))
        back = torch.from_dlpack(memory)
        assert back.dtype == torch.float4_e2m1fn_x2 and torch.equal(back.view(torch.uint8), view(codes))
    scales = Memory.of(wrap(codes.view(torch.float8_e8m0fnu)))
    assert numpy.array_equal(scales.to_numpy().astype("f8"), 2.0 ** (codes.int().numpy() - 127))
    assert torch.from_dlpack(scales).dtype == torch.float8_e8m0fnu


def test_views_of_a_tensor_are_tensors():
    tensor = torch.zeros(2, 3, 4, 5)[1:]
    memory = as_memory(tensor, "nhwc")
    memory.to_array()[0, 4, 1, 2] = 7
    assert tensor[0, 1, 2, 4] == memory.physical()[0, 1, 2, 4] == 7
    assert Memory.of(tensor.contiguous(memory_format=torch.channels_last)).desc.matches("nhwc")


def test_dlpack_keeps_the_producer_alive_no_longer_than_needed():
    array = BASE.copy()
    alive, memory = weakref.ref(array), Memory.of(DLPackOnly(array))
    del array
    assert alive() is not None
    del memory
    gc.collect()
    assert alive() is None


def test_dlpack_carries_read_only():
    array = numpy.broadcast_to(numpy.float32(1), (1,))
    assert not Memory.of(DLPackOnly(array)).writable


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (numpy.zeros(2, "u8"), "uint64"),
        (numpy.zeros(2, "u4"), "uint32"),
        (DLPackOnly(numpy.zeros(2, "u8")), "not a prims dtype"),
        (DLPackOnly(torch.zeros(2, requires_grad=True)), "detach"),
        (numpy.zeros(2, ml_dtypes.int4), "not packed"),
        (numpy.zeros(2, "f4,u1")["f0"], "not whole f32 elements"),
        (numpy.ma.masked_equal(BASE, 0), "mask"),
        (torch.zeros(2, device="meta"), "not a dense"),
        (torch.eye(2).to_sparse(), "not a dense"),
        (torch.zeros(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        ("text", "str is not an array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_array_is_refused(array, message):
    ops.eltwise(BASE, "relu")  # a plain array of the same shape has been seen before
    for use in (Memory.of, lambda array: ops.eltwise(array, "relu")):
        with pytest.raises(InvalidArguments, match=message):
            use(array)


@pytest.mark.gpu
@views
@pytest.mark.parametrize("wrap", [lambda a: a, DLPackOnly, OldDLPack, CudaInterfaceOnly])
def test_gpu_array_is_read_and_written_in_place(to_gpu, wrap, view):
    array = to_gpu(BASE)
    memory = Memory.of(wrap(view(array)))
    assert memory.device == 0
    assert numpy.array_equal(memory.to_numpy(), view(BASE))
    ops.eltwise(memory, "square", out=memory)
    expected = BASE.copy()
    view(expected)[...] **= 2
    assert array.tolist() == expected.tolist()


@pytest.mark.gpu
def test_results_that_cupy_cannot_express_are_memories():
    import cupy

    ones = cupy.asarray(numpy.ones((2, 4), "f4"))
    result = ops.eltwise(ones, "relu", dtype="f8_e4m3")
    assert result.desc == MemoryDesc((2, 4), "f8_e4m3")
    assert result.physical().tolist() == [[0x38] * 4] * 2


class Immutable(DLPackOnly):
    __module__ = "jaxlib._jax"

    def __array_namespace__(self):
        return torch


class Copying:
    """NumPy flags the capsule as a copy."""

    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self._array.__dlpack__(copy=True, **options)


@pytest.mark.parametrize("wrap", [Immutable, Copying])
def test_an_output_that_cannot_take_the_write_is_refused(wrap):
    array = BASE.copy()
    assert ops.eltwise(wrap(array), "square").tolist() == (BASE**2).tolist()
    with pytest.raises(InvalidArguments, match="immutable or a copy"):
        ops.eltwise(BASE, "square", out=wrap(array))
    assert numpy.array_equal(array, BASE)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float32", "int64", "uint8", "bool"])
def test_another_library_gets_a_result_of_any_type(name):
    result = ops.reorder(Immutable(torch.tensor([0.0, 1.0])), dtype=name)
    assert result.dtype == getattr(torch, name) and result.float().tolist() == [0, 1]


@views
def test_a_memory_is_a_dlpack_producer(view):
    for consume in (torch.from_dlpack, numpy.from_dlpack):
        values = numpy.asarray(consume(Memory.of(view(BASE))))
        assert numpy.array_equal(values, view(BASE)) and (numpy.shares_memory(values, BASE) or not values.size)
    assert not hasattr(Memory.of(BASE), "__cuda_array_interface__")


def test_dlpack_has_no_blocked_layouts():
    with pytest.raises(BufferError, match="plain layout"):
        torch.from_dlpack(ops.reorder(BASE[None], "nChw16c"))


def test_a_model_loads_what_prims_saved(tmp_path):
    def model():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).bfloat16()

    saved, loaded = model().to(memory_format=torch.channels_last), model()
    save(tmp_path / "model.safetensors", saved.state_dict())
    loaded.load_state_dict(load(tmp_path / "model.safetensors"))
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
