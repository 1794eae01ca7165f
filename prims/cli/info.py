"""`prims info`: what this installation can do on this machine."""

import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import prims
from prims import files, settings
from prims.dispatch import registry, tuning_table
from prims.errors import EngineError
from prims.harness.readers import suites
from prims.harness.report import results
from prims.harness.report.text import printable
from prims.runtime import disk_cache
from prims.runtime.engine import Engine

_PACKAGES = ("numpy", "ml-dtypes", "cupy", "cuda-bindings", "nvidia-cuda-nvrtc", "torch", "ziglang")


def show_info(path: Path | None) -> None:
    if path is not None:
        files.require_writable(path)
    sections = {
        "engines": _engines(),
        "versions": versions(),
        "caches": _caches(),
        "plugins": {p.name: f"{p.origin}, broken: {p.error}" if p.error else p.origin for p in registry.entry_points()},
        "lists": {kind: [each.name for each in entries] for (kind, _), entries in registry.all_lists().items()},
        "suites": {name: f"{len(suites.built_in(name))} cases" for name in suites.BUILT_IN},
    }
    for title, rows in sections.items():
        print(title.capitalize() + ("" if rows else ": none"))
        for name, value in rows.items():
            text = " ".join((", ".join(value) if isinstance(value, list) else value).splitlines())
            print(printable(f"  {name:{max(map(len, rows))}}  {text}"))
    if path is not None:
        document = {"version": results.VERSION, "device": Engine().description, **sections}
        with files.replacing(path) as file:
            file.write(json.dumps(document, indent=1).encode() + b"\n")


def _engines() -> dict[str, Any]:
    found = {}
    if reason := Engine.why_no_gpu():
        found["gpu"] = f"not available: {reason}"
    else:
        from prims.memory.libraries import import_cupy

        for index in range(import_cupy().cuda.runtime.getDeviceCount()):
            found |= _engine(f"gpu:{index}")
    return found | _engine("cpu") | _engine("emulator")


def _engine(name: str) -> dict[str, str]:
    try:
        engine = Engine(name)
    except EngineError as error:
        return {name: f"not available: {error}"}
    target = engine.target
    hardware = f", {target.arch}, {target.sm_count} SMs" if engine.kind == "gpu" else ""
    return {name: engine.description + hardware + (" (the default)" if engine is Engine() else "")}


def versions() -> dict[str, Any]:
    found = {"prims": prims.__version__, "python": platform.python_version()}
    for distribution in metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        if name in _PACKAGES or name.startswith(("cupy-", "nvidia-cuda-nvrtc-")):
            found.setdefault(name, distribution.version)
    return found


def _caches() -> dict[str, Any]:
    usage, table = disk_cache.usage(), settings.tuning_table()
    winners = len(tuning_table.entries(Engine().description))
    models = len(tuning_table.calibrated(Engine()).costs)
    contents = f"{winners} winners{f' and {models} refitted cost models' if models else ''} for {Engine().description}"
    return {
        "disk": f"{usage.folder}: {usage.entries} kernels, {usage.bytes / 1e6:.1f} MB",
        "primitive": f"up to {prims.primitive_cache.capacity} entries in each process",
        "tuning": f"{table}: {contents}" if table else "turned off",
    }
