"""The exceptions and warnings that prims raises."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every prims exception."""


class InvalidArguments(Error, ValueError):
    """A descriptor, attribute or array is inconsistent, whichever implementation would run it."""


class Unimplemented(Error):
    """The request is valid, but no implementation accepts it. The message lists every refusal."""


class CompileError(Error):
    """A kernel did not compile. `log` is the compiler's output and `source_path` a saved copy of its input."""

    log: str
    source_path: str | None

    def __init__(self, message: str, log: str = "", source_path: str | None = None) -> None:
        super().__init__(message)
        self.log = log
        self.source_path = source_path


class EngineError(Error):
    """The machine cannot do what was asked: no CuPy, no driver, no compiler, no memory, or a failed launch."""


class KernelFault(EngineError):
    """The emulator stopped a kernel: an access out of bounds or misaligned, or a barrier that cannot complete."""


class PerformanceWarning(UserWarning):
    """A large problem runs on a catch-all kernel."""


class PluginWarning(UserWarning):
    """A plugin failed and is skipped."""


class SelfTestWarning(UserWarning):
    """An implementation gave a wrong result in its first-use self-test, and is skipped from then on."""


class TuningWarning(UserWarning):
    """The tuning table is damaged or from a newer version, and is ignored."""


def unknown(what: str, value: object, known: Iterable[str]) -> InvalidArguments:
    """The error for a name that is not among `known`, with a suggestion for a near miss."""
    from difflib import get_close_matches

    names = list(known)
    near = get_close_matches(str(value).lower(), names, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return InvalidArguments(f"unknown {what} {value!r}.{hint} Known: {', '.join(names)}")
