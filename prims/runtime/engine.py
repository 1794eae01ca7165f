"""`Engine`: a device, and the kernels loaded on it."""

import functools
import importlib

from prims.errors import EngineError, InvalidArguments, unknown
from prims.locks import fork_safe_lock
from prims.runtime.backend import Backend, Kernel
from prims.runtime.source import KernelSource
from prims.runtime.target import Target

KINDS = ("gpu", "cpu", "emulator")  # each is a module of this package

_engines: dict[str, "Engine"] = {}
_opening = fork_safe_lock()


class Engine:
    """Where primitives run: "gpu", "gpu:1", "cpu", "emulator" or "emulator:gfx942".

    The default is the first GPU, or the CPU if there is none. There is one `Engine` object for each device.
    "gpu:sm_75" and "gpu:1:sm_75" run the plans and the PTX of that target on a later NVIDIA GPU.
    """

    backend: Backend
    name: str
    target: Target
    device: int  # where its arrays live: a GPU's index, or -1 for the host
    _kernels: dict[tuple[KernelSource, str], Kernel]

    def __new__(cls, name: "str | Engine | None" = None) -> "Engine":
        if isinstance(name, Engine):
            return name
        if name is None:
            name = "cpu" if cls.why_no_gpu() else "gpu"
        if not isinstance(name, str):
            raise InvalidArguments(f"an engine is named by text such as 'gpu:0' or 'cpu', not {name!r}")
        if name not in _engines:
            with _opening:
                backend = _open_backend(name)
                if backend.name not in _engines:
                    engine = _engines[backend.name] = super().__new__(cls)
                    engine.backend, engine._kernels = backend, {}
                    engine.name, engine.target, engine.device = backend.name, backend.target, backend.device
                _engines[name] = _engines[backend.name]
        return _engines[name]

    @staticmethod
    @functools.cache
    def why_no_gpu() -> str | None:
        """Why `Engine("gpu")` fails and what to do about it, or None if it works."""
        try:
            Engine("gpu")
        except EngineError as error:
            return str(error)
        return None

    @property
    def kind(self) -> str:
        """One of "gpu", "cpu" and "emulator"."""
        return self.target.engine

    @property
    def description(self) -> str:
        return self.backend.description

    def load(self, source: KernelSource, entry: str) -> Kernel:
        """A kernel, compiled at most once. It stays loaded, since a captured graph may refer to it."""
        if (source, entry) not in self._kernels:
            from prims.runtime.compilers import background

            background.claim(source.unit(entry, self.target), self.target)
            self._kernels.setdefault((source, entry), self.backend.load(source, entry))
        return self._kernels[source, entry]

    def has_loaded(self, source: KernelSource, entry: str) -> bool:
        return (source, entry) in self._kernels

    def synchronize(self) -> None:
        """Waits for all work on the device."""
        self.backend.synchronize()

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Engine({self.name!r})"

    def __reduce__(self) -> tuple:
        return Engine, (self.name,)


def _open_backend(name: str) -> Backend:
    kind, _, argument = name.strip().lower().partition(":")
    kind = "gpu" if kind in ("cuda", "rocm") else kind
    if kind not in KINDS:
        raise unknown("engine", name, KINDS)
    return importlib.import_module(f"prims.runtime.{kind}").open_backend(argument)
