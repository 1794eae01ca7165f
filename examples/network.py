"""What resnet50.py and gpt2.py share: weights that are packed once, a recorded list of layers, and model files."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

import prims
from prims import Memory, MemoryDesc


class BadInput(Exception):
    """Something that the user can put right. Its message is one line."""


class Constant:
    """Host values that go to the engine once, in the layout that their primitive asks for."""

    def __init__(self, values: NDArray, dtype: str, tag: str | None = None) -> None:
        self.desc = MemoryDesc(values.shape, dtype, tag)
        self._values = values
        self._packed: dict[tuple[MemoryDesc, prims.Engine], Memory] = {}

    def packed(self, desc: MemoryDesc, engine: prims.Engine) -> Memory:
        if (desc, engine) not in self._packed:
            # NumPy does it on the host, so no kernel is compiled for a copy that happens once.
            memory = self._packed[desc, engine] = Memory.empty(desc, engine)
            memory.assign(self._values.astype(desc.dtype.numpy, copy=False))
        return self._packed[desc, engine]


class Network:
    """Primitives bound to their memory. An NVIDIA GPU replays them as one CUDA graph from the second run on."""

    def __init__(self, engine: prims.Engine) -> None:
        self.engine = engine
        self.layers: list[tuple[prims.PrimitiveDesc, dict[str, Memory]]] = []
        self._primitives: list[prims.Primitive] = []
        self._unused: list[Memory] = []
        self._replay: Callable[[], None] | None = None

    def add(self, op: prims.Operation, *post_ops: Any, **arguments: Memory | Constant) -> Memory:
        """Appends a layer and returns its dst, which it allocates unless that is among the arguments."""
        pd = prims.PrimitiveDesc(op, self.engine, prims.Attr(post_ops))
        bound = {
            name: value.packed(pd.desc(name), self.engine) if isinstance(value, Constant) else value
            for name, value in arguments.items()
        }
        if "dst" not in bound:
            bound["dst"] = self._allocate(pd.desc("dst"))
        self.layers.append((pd, bound))
        self._primitives, self._replay = [], None
        return bound["dst"]

    def release(self, *results: Memory) -> None:
        """Lets later layers overwrite these. Memory that is reused may still be in the cache."""
        self._unused += results

    def run(self) -> None:
        """Enqueues every layer on the current stream."""
        if self._replay:
            self._replay()
            return
        self.execute()
        if self.engine.kind == "gpu" and self.engine.target.vendor == "nvidia":
            self._replay = self._capture()

    def execute(self, stream: int | None = None) -> None:
        """`run` without the graph."""
        if not self._primitives:
            pds = [pd for pd, _ in self.layers]
            prims.precompile(pds)
            self._primitives = [prims.Primitive(pd) for pd in pds]
        for primitive, (_, arguments) in zip(self._primitives, self.layers, strict=True):
            primitive.execute(stream=stream, **arguments)

    def _allocate(self, desc: MemoryDesc) -> Memory:
        for memory in reversed(self._unused):
            if memory.buffer.nbytes >= desc.nbytes:
                self._unused.remove(memory)
                return Memory(desc, memory.buffer)
        return Memory.empty(desc, self.engine)

    def _capture(self) -> Callable[[], None]:
        import cupy

        device = self.engine.device
        # The default stream cannot be captured.
        with cupy.cuda.Device(device), cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                self.execute()
            finally:
                graph = stream.end_capture()

        def replay() -> None:
            with cupy.cuda.Device(device):
                graph.launch()

        return replay


def add_model_options(parser: argparse.ArgumentParser, model: str) -> None:
    parser.add_argument("--model", default=model, help="a folder, or a repository on Hugging Face (%(default)s)")
    parser.add_argument("--engine", help="the default is the first GPU, else the CPU")
    parser.add_argument("--dtype", choices=["f16", "f32"], help="the default is f16 on a GPU, else f32")


def default_dtype(engine: prims.Engine) -> str:
    return "f16" if engine.kind == "gpu" else "f32"


def model_file(model: str, name: str) -> Path:
    """A file of `model`, which is a folder or a repository on Hugging Face."""
    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise BadInput(f"the folder {model} has no {name}")
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise BadInput(f"{model} is no folder, and to download it needs `pip install huggingface_hub`") from None
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the hub's client lets through those of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BadInput(f"{model} is no folder, and its {name} did not download: {reason}") from None


class Weights(dict[str, NDArray]):
    """A model's tensors by name."""

    @classmethod
    def load(cls, model: str) -> "Weights":
        path = model_file(model, "model.safetensors")
        try:
            return cls(safetensors.numpy.load_file(path))
        except (OSError, safetensors.SafetensorError) as error:
            raise BadInput(f"cannot read {path}: {error}") from None

    def __missing__(self, name: str) -> NDArray:
        raise BadInput(f"the weights have no tensor {name}, so they are for another architecture")
