"""`Workload`: the input sets of one timed problem, which all runnables share."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from prims import ops
from prims.dispatch.primitive import Primitive
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.program import SCRATCHPAD
from prims.errors import EngineError
from prims.kinds.attr import Attr
from prims.kinds.conv.convolution import Convolution
from prims.kinds.elementwise.reorder import Reorder
from prims.kinds.gemm.grouped_matmul import GroupedMatmul
from prims.kinds.gemm.moe import Moe
from prims.kinds.indexing.indexed import Indexed
from prims.kinds.indexing.scatter import Scatter
from prims.kinds.operation import Operation
from prims.kinds.sdpa import Sdpa
from prims.kinds.sequences import typical_lengths
from prims.kinds.signature import signature
from prims.memory import HOST, DType, Memory, MemoryDesc, dtypes
from prims.memory.libraries import default_library
from prims.runtime.engine import Engine
from prims.tuning import gpu_lock
from prims.tuning.timer import Runnable, input_set_count
from prims.tuning.workers import compile_plan

_POOL_SIZE = 2_097_143  # a prime, so that no two rows or tiles of a tensor line up
_WEIGHTS = ("weights", "weights_gate", "weights_up", "weights_down", "b")
_STREAMING_SHARE = 0.9  # of the bytes, which the weights exceed in a product of a few rows


class Workload:
    """Every layout of an argument holds the same values, so runnables that resolve `any` differently agree."""

    def __init__(self, pd: PrimitiveDesc, engine: Engine, pinned: Mapping[str, Sequence[int]] | None = None) -> None:
        self._op, self._parameters, self._engine = pd.op, pd.parameters, engine
        self._pinned = pinned or {}
        self._memories: dict[tuple[str, MemoryDesc], list[Memory]] = {}
        self._random = numpy.random.default_rng(0)
        moved = bytes_moved(pd.op, pd.attr)
        weights = sum(desc.size * desc.dtype.bits // 8 for name, desc in pd.op.tensors().items() if name in _WEIGHTS)
        weights *= pd.op.kind not in ("grouped_matmul", "moe")  # those are many times the cache
        self.set_count = input_set_count(moved, engine, streams_weights=weights > _STREAMING_SHARE * moved)

    def sets(self, name: str, desc: MemoryDesc) -> list[Memory]:
        """The argument's memory in each set, in the layout `desc`."""
        if (name, desc) not in self._memories:
            self._memories[name, desc] = self._make(name, desc)
        return self._memories[name, desc]

    def runnable(self, pd: PrimitiveDesc) -> Runnable:
        primitive, scratchpad = Primitive(pd), {}
        if primitive.impl_name != pd.impl_name:
            raise EngineError(f"{pd.impl_name} failed its self-test")
        if pd.scratchpad_bytes:
            scratchpad[SCRATCHPAD] = Memory.empty(MemoryDesc((pd.scratchpad_bytes,), dtypes.u8), self._engine)
        memories = {name: self.sets(name, parameter.desc) for name, parameter in pd.parameters.items()}

        def call(index: int, stream: int) -> Memory:
            primitive.execute(stream=stream, **{name: sets[index] for name, sets in memories.items()}, **scratchpad)
            return memories[pd.op.result][index]

        return Runnable([functools.partial(call, index) for index in range(self.set_count)])

    def _make(self, name: str, desc: MemoryDesc) -> list[Memory]:
        parameter = self._parameters[name]
        if parameter.is_output and not parameter.accumulates:
            return [Memory.empty(desc, self._engine) for _ in range(self.set_count)]
        original = parameter.desc
        if original.padded_dims != original.dims:  # random bytes would not leave the padding zero
            original = MemoryDesc(original.dims, original.dtype)
        if desc != original:
            return reordered(self.sets(name, original), desc, self._engine)
        if isinstance(self._op, Sdpa) and name == "values" and self._op.is_latent:
            return [memory.reinterpret(desc) for memory in self.sets("keys", self._op.keys)]
        if (valid := self._op.index_range(name)) is not None:
            return [self._indices(name, desc, max(valid.stop, 1)) for _ in range(self.set_count)]
        if (value := self._op.typical_value(name)) is not None:
            (memory := Memory.empty(desc, self._engine)).assign(numpy.full(desc.dims, value, desc.dtype.numpy))
            return [memory] * self.set_count
        is_near_one = parameter.is_quantization or name == "variance"
        ranged = self._parameters[name.removesuffix("_zero_point")].desc.dtype  # a zero point's tensor
        bits = min(desc.dtype.bits, ranged.bits, 8)
        pool = _pool(desc.dtype, is_near_one, self._op.typical_size(name), bits, self._engine.device)
        if _share_read(self._op, name) < 1 / 2:  # each set's routing reads other experts
            return [self._filled(desc, pool)] * self.set_count
        return [self._filled(desc, pool) for _ in range(self.set_count)]

    def _indices(self, name: str, desc: MemoryDesc, limit: int) -> Memory:
        memory = Memory.empty(desc, self._engine)
        may_repeat = desc.size > limit or not isinstance(self._op, Scatter)  # a peer may pick any of equal ones
        if name in self._pinned:
            indices = numpy.asarray(self._pinned[name])
        elif (drawn := self._op.draw_indices(name, self._random, True)) is not None:
            indices = drawn
        else:
            indices = numpy.asarray(self._random.choice(limit, desc.dims, may_repeat))
        memory.assign(indices.astype(desc.dtype.numpy))
        return memory

    def _filled(self, desc: MemoryDesc, pool: Any) -> Memory:
        """Copies the pool, round and round from a random start. That runs at copy speed and compiles nothing."""
        memory = Memory.empty(desc, self._engine)
        start, done = int(self._random.integers(pool.size // desc.dtype.itemsize)) * desc.dtype.itemsize, 0
        with memory.library.on_stream(memory.device, None):
            while count := min(pool.size - start, memory.buffer.size - done):
                memory.buffer[done : done + count] = pool[start : start + count]
                start, done = 0, done + count
        return memory


def reordered(memories: Sequence[Memory], desc: MemoryDesc, engine: Engine) -> list[Memory]:
    """Copies of `memories`, which share a layout, in another."""
    compile_plan(PrimitiveDesc(Reorder(memories[0].desc, desc), engine))
    return [ops.reorder(memory, desc) for memory in memories]


def bytes_moved(op: Operation, attr: Attr) -> int:
    """Each input read once and each output written once."""
    total = 0
    for name, parameter in signature(op, attr).items():
        desc = parameter.desc
        elements = desc.size if desc.is_any else min(desc.size, desc.reach[1] - desc.reach[0])  # it may broadcast
        if isinstance(op, Convolution) and name == "src" and elements:  # a stride beyond the filter skips pixels
            for size, outputs, taps in zip(op.src.dims[2:], op.dst.dims[2:], op.filter, strict=True):
                elements = elements * min(size, outputs * taps) // size
        if isinstance(op, Sdpa) and name in ("keys", "values") and elements:
            elements = 0 if name == "values" and op.is_latent else min(elements, _seen_keys(op) * desc.dims[-1])
        if isinstance(op, Indexed) and name in ("src", "dst"):  # only the chosen slices are touched
            elements = min(elements, op.slices.size)
        if (share := _share_read(op, name)) < 1:
            elements = round(elements * share)
        total += elements * desc.dtype.bits // 8 * (1 + (parameter.accumulates and not isinstance(op, Scatter)))
    return total


def _share_read(op: Operation, name: str) -> float:
    """Of the experts' weights, under a typical routing. Of any other argument, it is all."""
    if isinstance(op, Moe) and name.startswith("weights") and op.experts:
        return 1 - (1 - min(1, op.top_k / op.experts)) ** op.sizes[0]
    if isinstance(op, GroupedMatmul) and name.startswith("weights") and op.groups and not op.groups_k:
        return 1 - (1 - 1 / op.groups) ** op.total
    return 1


def _seen_keys(op: Sdpa) -> int:
    """In all heads, of the sequences on which it is timed."""
    lengths = zip(*[counts.tolist() for counts in typical_lengths(op)], strict=True)
    return op.sizes.kv_heads * sum(keys - max(op.band(queries, keys).lower, 0) for queries, keys in lengths)


@functools.lru_cache(maxsize=32)
def _pool(dtype: DType, is_quantization: bool, size: float, bits: int, device: int) -> Any:
    """The bytes of normally distributed values, on the device. Integers span a range of `bits`.

    Scales are near 1, and zero points near the middle of that range.
    """
    with gpu_lock.released():
        memory = _normal_values(dtype, is_quantization, size, bits)
    return memory.to(device).buffer


def _normal_values(dtype: DType, is_quantization: bool, size: float, bits: int) -> Memory:
    values: NDArray = numpy.random.default_rng(0).standard_normal(_POOL_SIZE, numpy.float32)
    if dtype.is_complex:
        values = (values + 1j * values[::-1]) * size
    elif dtype.is_float:
        values = numpy.exp(values / 4) if is_quantization else values * size
    elif dtype.is_integer:
        half = 2 ** (bits - 1)
        values = numpy.rint(values if is_quantization else values * half / 4).clip(-half, half - 1)
        values += half * dtype.name.startswith("u")
    else:
        values = values > 0
    memory = Memory.allocate(MemoryDesc(values.shape, dtype), default_library(HOST), HOST)
    memory.assign(values.astype(dtype.numpy))
    return memory
