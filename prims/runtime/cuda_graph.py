"""Replaying launches as one CUDA graph, whose kernel nodes are updated in place when the arguments move.

The graph is built by stream capture, which turns each programmatic dependent launch (PDL) into a programmatic edge.
Another library's work is a child graph, whose parameters we cannot patch: it is captured again when its arguments move.
"""

import contextlib
import ctypes
import itertools
import operator
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

from prims.errors import EngineError
from prims.runtime import cuda_driver, tensor_map
from prims.runtime.backend import Launcher, LaunchShape
from prims.runtime.cuda_driver import check

_NON_BLOCKING = 1  # a stream's flag
_RELAXED = 2  # a capture's mode, in which it forbids nothing to other threads
_SET = 1  # replace the capture's dependencies, rather than add to them

# A caching allocator hands a loop the same few sets of addresses in turn. Each set that returns gets an instantiation
# of its own, if updating one would take long.
_MAX_INSTANCES, _QUICK_UPDATE, _REMEMBERED = 4, 16, 64
_CHILD_COST = 100  # capturing a child graph again, in updates of a kernel node

_pack_address = struct.Struct("=Q").pack_into

Addresses = tuple[int, ...]


class Hole(NamedTuple):
    """A pointer or a tensor map in a parameter image, which holds the address of an argument plus `offset`."""

    position: int
    argument: int
    offset: int
    is_map: bool


class BoundLaunch(NamedTuple):
    launch: Launcher
    image: bytes
    shape: LaunchShape
    holes: Sequence[Hole]


class BoundCall(NamedTuple):
    """`run(addresses, stream)` enqueues another library's work, which is captured inside each of `contexts`."""

    run: Callable[[Addresses, int], None]
    contexts: Sequence[Callable[[], contextlib.AbstractContextManager]]
    arguments: Sequence[int]  # that it touches


Groups = Sequence[Sequence[BoundLaunch | BoundCall]]
"""The launches of a group run in order."""


class CudaGraph:
    """Safe from any thread. An update does not change the launches that are already queued."""

    def __init__(
        self, device: int, groups: Groups, addresses: Addresses, dependencies: Callable[[], Sequence[Sequence[int]]]
    ) -> None:
        """The images hold `addresses`. `dependencies` gives the groups that each must follow."""
        self._device, self._groups, self._addresses, self._dependencies = device, groups, addresses, dependencies
        self._driver, self._lock = cuda_driver.driver(), threading.Lock()
        self._graph, self._context, self._current, self._status = c_void_p(), c_void_p(), c_void_p(), c_int()
        self._current_reference, self._status_reference = byref(self._current), byref(self._status)
        self._aside = c_void_p()  # the stream that captures child graphs, and that their pools' memory belongs to
        self._is_uncapturable = False
        self._handles: list[c_void_p] = []
        self._instances: list[_Instance] = []
        self._seen: set[Addresses] = set()
        with cuda_driver.context_of(device):
            check(self._driver.cuCtxGetCurrent(byref(self._context)), "finding the CUDA context")

    def launch(self, addresses: Addresses, stream: int) -> bool:
        """False, with nothing enqueued, if a call cannot be captured, or if the stream itself is being captured."""
        with self._lock:
            self._driver.cuCtxGetCurrent(self._current_reference)
            if self._current.value == self._context.value:
                return self._launch(addresses, c_void_p(stream))
            with cuda_driver.context_of(self._device):
                return self._launch(addresses, c_void_p(stream))

    def _launch(self, addresses: Addresses, stream: c_void_p) -> bool:
        if status := self._driver.cuStreamIsCapturing(stream, self._status_reference):
            check(status, "asking whether the stream is captured")
        if self._status.value:
            return False
        for instance in self._instances:
            if instance.addresses == addresses:
                break
        else:
            if self._is_uncapturable:
                return False
            try:
                instance = self._nearest(addresses)
                instance.update(addresses)
            except (EngineError, RuntimeError):  # a library may wait for the GPU, or pick other kernels than before
                if not self._aside:
                    raise
                self._is_uncapturable = True
                return False
        if status := self._driver.cuGraphLaunch(instance.executable, stream):
            check(status, "launching a graph")
        return True

    def _nearest(self, addresses: Addresses) -> "_Instance":
        """The instantiation to update."""
        instances = self._instances
        if not instances:
            return self._instantiate()
        nearest = instances[0] if len(instances) == 1 else min(instances, key=lambda each: each.distance(addresses))
        if len(instances) == _MAX_INSTANCES or nearest.distance(addresses) <= _QUICK_UPDATE:
            return nearest
        if addresses in self._seen:
            return self._instantiate()
        if len(self._seen) == _REMEMBERED:
            self._seen.clear()
        self._seen.add(addresses)
        return nearest

    def _instantiate(self) -> "_Instance":
        if not self._handles:
            self._record()
        pairs = zip(self._handles, itertools.chain(*self._groups), strict=True)
        nodes = [
            _KernelNode(h, each) if isinstance(each, BoundLaunch) else _ChildNode(h, each, self._aside)
            for h, each in pairs
        ]
        self._instances.append(_Instance(self._graph, nodes, self._addresses))
        return self._instances[-1]

    def _record(self) -> None:
        stream, graph = self._new_stream(), c_void_p()
        if any(isinstance(each, BoundCall) for each in itertools.chain(*self._groups)):
            self._aside = self._new_stream()
        try:
            with _capturing(stream, graph):
                handles = self._capture(stream)
        finally:
            if graph:
                weakref.finalize(self, self._driver.cuGraphDestroy, graph).atexit = False  # the nodes belong to it
        self._graph, self._handles = graph, handles

    def _new_stream(self) -> c_void_p:
        check(self._driver.cuStreamCreate(byref(stream := c_void_p()), _NON_BLOCKING), "creating a stream")
        weakref.finalize(self, self._driver.cuStreamDestroy_v2, stream).atexit = False
        return stream

    def _capture(self, stream: c_void_p) -> list[c_void_p]:
        """The node of each launch."""
        handles: list[c_void_p] = []
        tails: list[list[int | None]] = []  # what to follow in order to follow a group, which may have no launch
        for group, earlier in zip(self._groups, dependencies := self._dependencies(), strict=True):
            tail = list(dict.fromkeys(node for index in earlier for node in tails[index]))
            self._follow(tail, stream)
            for each in group:
                if isinstance(each, BoundLaunch):
                    each.launch(each.image, stream.value or 0, ())
                else:
                    self._add_child(each, stream)
                handles.append(self._last_node(stream))
            tails.append([handles[-1].value] if group else tail)
        followed = {index for earlier in dependencies for index in earlier}
        self._follow(list({node for i, tail in enumerate(tails) if i not in followed for node in tail}), stream)
        return handles

    def _add_child(self, call: BoundCall, stream: c_void_p) -> None:
        node = c_void_p()
        with _child_graph(call, self._addresses, self._aside) as child:
            status = self._driver.cuGraphAddChildGraphNode(byref(node), *self._frontier(stream), child)
        check(status, "adding a child graph")
        self._follow([node.value], stream)

    def _follow(self, nodes: Sequence[int | None], stream: c_void_p) -> None:
        array = (c_void_p * len(nodes))(*nodes) if nodes else None
        status = self._driver.cuStreamUpdateCaptureDependencies(stream, array, c_size_t(len(nodes)), _SET)
        check(status, "ordering a graph's nodes")

    def _frontier(self, stream: c_void_p) -> tuple[c_void_p, Any, c_size_t]:
        """The graph that is being captured, the nodes that the next one will follow, and their count."""
        graph, nodes, count = c_void_p(), ctypes.POINTER(c_void_p)(), c_size_t()
        results = byref(c_int()), None, byref(graph), byref(nodes), byref(count)
        check(self._driver.cuStreamGetCaptureInfo_v2(stream, *results), "reading a capture")
        return graph, nodes, count

    def _last_node(self, stream: c_void_p) -> c_void_p:
        _, nodes, count = self._frontier(stream)
        return c_void_p(nodes[count.value - 1])


class _Instance:
    """An instantiation of the graph, with the parameter images that it holds. Only what moved is written again."""

    def __init__(self, graph: c_void_p, nodes: Sequence["_KernelNode | _ChildNode"], addresses: Addresses) -> None:
        driver, self.executable, self.addresses = cuda_driver.driver(), c_void_p(), addresses
        status = driver.cuGraphInstantiateWithFlags(byref(self.executable), graph, ctypes.c_uint64(0))
        check(status, "instantiating a graph")
        weakref.finalize(self, driver.cuGraphExecDestroy, self.executable).atexit = False  # once its launches have run
        self._set_parameters = driver.cuGraphExecKernelNodeSetParams_v2
        self._replace_address, self._address = getattr(driver, "cuTensorMapReplaceAddress", None), c_void_p()
        # By argument:
        self._pointers: list[list[tuple[ctypes.Array, int, int]]] = [[] for _ in addresses]
        self._maps: list[list[tuple[Any, int]]] = [[] for _ in addresses]
        self._users: list[set[_KernelNode]] = [set() for _ in addresses]
        self._children = [node for node in nodes if isinstance(node, _ChildNode)]
        for node in [node for node in nodes if isinstance(node, _KernelNode)]:
            for position, argument, offset, is_map in node.holes:
                self._users[argument].add(node)
                if is_map:
                    self._maps[argument].append((byref(node.image, position), offset))
                else:
                    self._pointers[argument].append((node.image, position, offset))
        self._costs = [*map(len, self._users)]
        for argument in [argument for child in self._children for argument in child.call.arguments]:
            self._costs[argument] += _CHILD_COST

    def distance(self, addresses: Addresses) -> int:
        """About how many nodes an update would touch."""
        return sum(itertools.compress(self._costs, map(operator.ne, addresses, self.addresses)))

    def update(self, addresses: Addresses) -> None:
        held, self.addresses = self.addresses, (-1,) * len(addresses)  # should it fail, none counts as current
        changed: set[_KernelNode] = set()
        for argument in itertools.compress(itertools.count(), map(operator.ne, addresses, held)):
            address = addresses[argument]
            for image, position, offset in self._pointers[argument]:
                _pack_address(image, position, address + offset)
            for encoded, offset in self._maps[argument]:
                self._address.value = address + offset
                if status := self._replace_address(encoded, self._address):  # type: ignore[misc]
                    check(status, "moving a tensor map")
            changed |= self._users[argument]
        for node in changed:
            if status := self._set_parameters(self.executable, node.handle, node.reference):
                check(status, "updating a graph's kernel node")
        for child in self._children:
            if any(addresses[argument] != held[argument] for argument in child.call.arguments):
                with _child_graph(child.call, addresses, child.stream) as graph:
                    status = cuda_driver.driver().cuGraphExecChildGraphNodeSetParams(
                        self.executable, child.handle, graph
                    )
                check(status, "updating a child graph")
        self.addresses = addresses


class _ChildNode(NamedTuple):
    handle: c_void_p
    call: BoundCall
    stream: c_void_p


@contextlib.contextmanager
def _child_graph(call: BoundCall, addresses: Addresses, stream: c_void_p) -> Iterator[c_void_p]:
    graph = c_void_p()
    try:
        with contextlib.ExitStack() as stack:
            for context in call.contexts:
                stack.enter_context(context())
            with _capturing(stream, graph):
                call.run(addresses, stream.value or 0)
        yield graph
    finally:
        if graph:
            cuda_driver.driver().cuGraphDestroy(graph)


@contextlib.contextmanager
def _capturing(stream: c_void_p, graph: c_void_p) -> Iterator[None]:
    """Sets `graph` to what the block enqueued."""
    check(cuda_driver.driver().cuStreamBeginCapture_v2(stream, _RELAXED), "beginning a capture")
    try:
        yield
    finally:
        status = cuda_driver.driver().cuStreamEndCapture(stream, byref(graph))
    check(status, "ending a capture")


class _KernelNodeParams(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid_block_and_shared_bytes", c_uint * 7),
        ("parameters", c_void_p),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class _KernelNode:
    def __init__(self, handle: c_void_p, launch: BoundLaunch) -> None:
        self.handle, self.holes, self._params = handle, launch.holes, _KernelNodeParams()
        self.reference = byref(self._params)
        check(cuda_driver.driver().cuGraphKernelNodeGetParams_v2(handle, self.reference), "reading a graph's node")
        storage = ctypes.create_string_buffer(len(launch.image) + tensor_map.ALIGNMENT)
        lead = -ctypes.addressof(storage) % tensor_map.ALIGNMENT  # the driver edits a map where it lies
        self.image = (ctypes.c_char * len(launch.image)).from_buffer(storage, lead)
        self.image.raw = launch.image
        starts = [ctypes.addressof(self.image) + offset for offset in launch.shape.offsets]
        self._table = (c_void_p * len(starts))(*starts)
        self._params.parameters, self._params.extra = ctypes.addressof(self._table), None
