import gc
import pickle

import numpy
import pytest
import torch

from prims import EngineError, InvalidArguments, Memory, MemoryDesc, as_memory


def counting(shape, dtype="f4"):
    return numpy.arange(numpy.prod(shape)).astype(dtype).reshape(shape)


def on_host(array):
    return array.get() if hasattr(array, "get") else array


@pytest.mark.parametrize(
    "text",
    [
        *["2x5x3:f32:cab", "2x5x3:bf16:aBc4b", "6x5:f8_e4m3:BA2a4b2a", "2x3:s8:strides=-8,2:offset=9", "scalar:f64"],
        *["3x5:s4", "3x5:u4:Ba2b", "3x3:s4:strides=5,1:offset=3", "3:u4:strides=-1:offset=2", "0x3:f16", "4:bool"],
        "2x3:f32:strides=-3,-1",
        "3:s4:strides=-1",
    ],
)
def test_values_survive_assign_read_and_pickle(engine, text):
    desc = MemoryDesc.parse(text)
    values = numpy.asarray(counting(desc.dims, int) % 8 - 4 * (desc.dtype.name[0] != "u")).astype(desc.dtype.numpy)
    memory = Memory.empty(desc, engine)
    memory.assign(values)
    for copy in (memory, pickle.loads(pickle.dumps(memory))):
        assert (copy.desc, copy.device, copy.to_numpy().dtype) == (desc, engine.device, values.dtype)
        assert numpy.array_equal(copy.to_numpy(), values)


def test_empty_zeroes_the_padding_and_assign_keeps_it_so(engine):
    memory = Memory.empty(MemoryDesc((1, 3, 1, 1), "f32", "nChw16c"), engine)
    assert not on_host(memory.physical())[..., 3:].any()
    memory.assign(numpy.ones((1, 3, 1, 1), "f4"))
    assert on_host(memory.physical()).tolist() == [[[[[1] * 3 + [0] * 13]]]]


def test_buffer_is_shared_and_gaps_are_left_alone():
    buffer = numpy.full(8, -1, "i1")
    Memory(MemoryDesc((2, 2), "s8", strides=(4, 1), offset=1), buffer).assign(counting((2, 2), "i1"))
    assert buffer.tolist() == [-1, 0, 1, -1, -1, 2, 3, -1]


def test_even_index_is_the_low_nibble():
    assert Memory(MemoryDesc((4,), "u4"), b"\x21\xf8").to_numpy().tolist() == [1, 2, 8, 15]
    assert Memory(MemoryDesc((4,), "s4"), b"\x21\xf8").to_numpy().tolist() == [1, 2, -8, -1]
    buffer = bytearray(b"\xaa\xaa")
    Memory(MemoryDesc((2,), "s4", offset=1), buffer).assign(numpy.array([1, -1], "i1"))
    assert buffer == b"\x1a\xaf"


def test_views_keep_their_buffer_alive():
    view = Memory(MemoryDesc((1000, 100), "f32", "ba"), counting((100_000,))).physical()
    gc.collect()
    numpy.zeros(100_000, "f4").fill(7)
    assert numpy.array_equal(view, counting((100, 1000)))


def test_read_only_stays_read_only():
    memory = Memory(MemoryDesc((2,), "u8"), b"ab")
    assert not any(view.flags.writeable for view in (memory.to_numpy(), memory.physical(), memory.to_array()))
    with pytest.raises(InvalidArguments, match="read-only"):
        memory.assign(numpy.zeros(2, "u1"))


@pytest.mark.parametrize(
    ("tag", "shape", "to_logical", "layout"),
    [
        ("nhwc", (2, 3, 4, 5), lambda a: a.transpose(0, 3, 1, 2), "acdb"),
        ("channels_last", (2, 3, 5), lambda a: a.transpose(0, 2, 1), "acb"),
        ("nChw4c", (2, 3, 2, 2, 4), lambda a: a.transpose(0, 1, 4, 2, 3).reshape(2, 12, 2, 2), "aBcd4b"),
        ("BA2a3b2a", (2, 3, 2, 3, 2), lambda a: a.transpose(1, 2, 4, 0, 3).reshape(12, 6), "BA2a3b2a"),
        ("gndhwc", (3, 2, 2, 2, 2, 8), lambda a: a.transpose(1, 0, 5, 2, 3, 4).reshape(2, 24, 2, 2, 2), "Bacde8b"),
        ("GNHWK", (3, 2, 2, 2, 5), lambda a: a.transpose(1, 0, 4, 2, 3).reshape(2, 15, 2, 2), "Bacd5b"),
        ("gnhwc", (3, 2, 4, 5, 1), lambda a: a[..., 0].transpose(1, 0, 2, 3), "bacd"),
        ("gnhwc", (1, 2, 4, 5, 3), lambda a: a[0].transpose(0, 3, 1, 2), "acdb"),
        ("nhwgc", (2, 4, 5, 3, 2), lambda a: a.reshape(2, 4, 5, 6).transpose(0, 3, 1, 2), "acdb"),
        ("ngchw", (2, 3, 2, 4, 5), lambda a: a.reshape(2, 6, 4, 5), "abcd"),
        ("gkzyxc", (3, 2, 2, 3, 4, 5), lambda a: a.reshape(6, 2, 3, 4, 5).transpose(0, 4, 1, 2, 3), "acdeb"),
        ("gkcyx", (3, 2, 5, 3, 4), lambda a: a.reshape(6, 5, 3, 4), "abcd"),
        ("goihw", (3, 2, 5, 3, 4), lambda a: a, "abcde"),
    ],
)
def test_as_memory_names_the_physical_axes(tag, shape, to_logical, layout):
    array = counting(shape)
    memory = as_memory(array, tag)
    assert numpy.array_equal(memory.to_numpy(), to_logical(array))
    assert memory.desc.matches(layout)
    assert memory.address == array.ctypes.data


def test_as_memory_inverts_physical_when_axes_have_size_one():
    for text in ("2x1x3x3:f32:nhwc", "1x8x1x1:f32:nChw8c", "1x4x3x1:f32:nChw4c", "4x1:f32:bA4a"):
        desc = MemoryDesc.parse(text)
        memory = Memory(desc, counting((desc.size,)))
        again = as_memory(memory.physical(), str(desc.tag))
        assert (again.desc, again.physical().shape) == (desc, memory.physical().shape)


def test_as_memory_takes_a_block_of_one():
    assert as_memory(counting((2, 3, 4, 5, 1)), "nChw1c").desc == MemoryDesc((2, 3, 4, 5), "f32")


def test_as_memory_with_padding_gaps_and_other_types():
    assert as_memory(counting((1, 1, 2, 2, 16)), "nChw16c", dims=(1, 3, 2, 2)).to_numpy().shape == (1, 3, 2, 2)
    crop = counting((2, 6, 6, 3))[:, 1:4, ::2]
    assert numpy.array_equal(as_memory(crop, "nhwc").to_numpy(), crop.transpose(0, 3, 1, 2))
    assert as_memory(numpy.array([0x38], "u1"), "x", dtype="f8_e4m3").to_numpy().astype(float).tolist() == [1.0]
    assert as_memory(numpy.array([[0x21], [0x43]], "u1"), "ab", dtype="u4").to_numpy().tolist() == [[1, 2], [3, 4]]


def test_as_memory_takes_an_odd_number_of_nibbles():
    assert as_memory(numpy.array([0x21, 0x03], "u1"), "a", dims=(3,), dtype="u4").to_numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Memory(MemoryDesc((4,), "f32"), bytearray(15)), "needs 16 bytes, but the buffer has 15"),
        (lambda: Memory(MemoryDesc((2,), "f32"), counting((8,))[::2]), "contiguous"),
        (lambda: Memory(MemoryDesc((2,), "u8"), memoryview(b"abcd")[::2]), "contiguous"),
        (lambda: Memory(MemoryDesc((2,), "f32", strides=(-1,)), counting((8,))), "offset of 1"),
        (lambda: Memory(MemoryDesc((2,), "f32", "any"), bytearray(8)), "pd.desc"),
        (lambda: Memory.empty(MemoryDesc((2,), "f32"), "cpu"), "must be a prims.Engine"),
        (lambda: Memory((2,), bytearray(8)), "must be a prims.MemoryDesc"),
        (lambda: Memory(MemoryDesc((2,), "f32"), [1.0, 2.0]), "list is not an array"),
        (lambda: Memory.of(counting((2,))).assign(counting((3,))), "cannot assign"),
        (lambda: as_memory(counting((2, 3)), "nhwc"), "4 axes"),
        (lambda: as_memory(counting((1, 1, 1, 1, 8)), "nChw16c"), r"tile of shape \(16,\)"),
        (lambda: as_memory(counting((1, 1, 1, 1, 8)), "nChw8c", dims=(1, 9, 1, 1)), "do not fill"),
        (lambda: as_memory(counting((2, 2)), "ab", dtype="f16"), "sizes differ"),
        (lambda: as_memory(counting((2, 2)), "any"), "not a tag"),
    ],
)
def test_bad_memory_names_its_fault(make, message):
    with pytest.raises(InvalidArguments, match=message):
        make()


def test_buffer_may_be_of_a_type_that_prims_lacks():
    assert Memory(MemoryDesc((2,), "u8"), numpy.array([0x0201], "<u2")).to_numpy().tolist() == [1, 2]
    for bits in (numpy.array([0x3F80, 0x4000], "u2"), torch.tensor([0x3F80, 0x4000], dtype=torch.int16)):
        assert as_memory(bits, "a", dtype="bf16").to_numpy().astype(float).tolist() == [1, 2]


def test_out_of_memory_is_an_engine_error(engine):
    with pytest.raises(EngineError, match="out of memory"):
        Memory.empty(MemoryDesc((2**60,), "u8"), engine)


def test_views_follow_their_descriptors():
    values = counting((4, 6))
    whole = Memory.of(values)
    box = whole.view(whole.desc.submemory((2, 4), (1, 2)))
    inner = box.view(box.desc.submemory((1, 2), (1, 1)).permute())
    assert (box.to_numpy() == values[1:3, 2:]).all() and inner.to_numpy().tolist() == [[15], [16]]
    inner.assign(numpy.zeros((2, 1), "f4"))
    assert values[2].tolist() == [12, 13, 14, 0, 0, 17]
    assert Memory.of(values[::-1]).view(MemoryDesc((4,), "f32", strides=(-6,))).to_numpy().tolist() == [18, 12, 6, 0]

    nibbles = Memory(MemoryDesc((4,), "u4"), bytes([0x21, 0x43]))
    assert nibbles.view(nibbles.desc.submemory((2,), (1,))).to_numpy().tolist() == [2, 3]
    assert nibbles.view(MemoryDesc((1,), "u8", offset=1)).to_numpy().tolist() == [0x43]
    assert not nibbles.view(nibbles.desc).writable


@pytest.mark.parametrize(
    "text", ["5:f32:offset=2", "4:f32:offset=3", "4:f32:offset=1", "4:f64:offset=1", "2:f32:strides=-1:offset=2"]
)
def test_a_view_cannot_reach_beyond_its_memory(text):
    with pytest.raises(InvalidArguments, match=r"is no view of 4:f32:a:offset=2: .* outside 8 to 24"):
        Memory(MemoryDesc((4,), "f32", offset=2), bytearray(64)).view(MemoryDesc.parse(text))


def test_memory_goes_to_an_engine_or_its_device(engine):
    memory = Memory.of(counting((2, 3)))
    for place in (engine, engine.device):
        assert memory.to(place).device == engine.device and (memory.to(place).to_numpy() == counting((2, 3))).all()
    with pytest.raises(InvalidArguments, match=r"must be a prims\.Engine"):
        memory.to("cpu")
