"""Finding the quantized weights among a checkpoint's tensors, whichever library stored them."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prims.errors import InvalidArguments
from prims.io.entry import Contents, Entry
from prims.io.formats.folder import read_json
from prims.io.quantized import blocks, compressed, qweight, stored
from prims.io.quantized.stored import Layer, StoredWeights
from prims.io.reordering import reordered

# Each recognizes its own by the tensor that holds the values, and gives None for any other.
_SCHEMES = (qweight.find, compressed.find, blocks.find_mxfp4, blocks.find_gguf)
_SETTINGS_FILES = ("config.json", "quantize_config.json", "quant_config.json")
_KEY = "quantization_config"


def assembled(contents: Contents, path: Path, is_strict: bool = True) -> dict[str, Entry | StoredWeights]:
    """Each tensor by its name, with one item in place of the tensors of each layer's quantized weights.

    Unless `is_strict`, another library's tensors that make no whole layer, as in a single shard, stay as they are.
    """
    entries = {entry.name: entry for entry in contents.entries}
    row_major = {name: _row_major(entry) for name, entry in entries.items()}
    settings = _settings(contents, path)
    found = {}
    for entry in contents.entries:
        if entry.quantization:
            found[entry.name] = stored.recorded(entry, entry.quantization, entries)
            continue
        layer = Layer(row_major[entry.name], row_major, settings)
        with contextlib.suppress(*() if is_strict else (InvalidArguments,)):
            if weights := next(filter(None, (find(layer) for find in _SCHEMES)), None):
                found[entry.name] = weights
    parts = {part.name for weights in found.values() for part in weights.parts}
    items: dict[str, Entry | StoredWeights] = {}
    for name, entry in entries.items():
        item = found.get(name, None if name in parts else entry)
        if item and items.setdefault(item.name, item) is not item:
            raise InvalidArguments(f"it has {item.name!r} twice, plain and quantized")
    return items


def _row_major(entry: Entry) -> Entry:
    """As its library wrote it, if it has been through `convert --format`."""
    desc = entry.record
    return entry if desc is None or entry.is_plain else reordered(entry, desc.with_format("row_major"))


def with_settings(contents: Contents, path: Path) -> dict[str, str]:
    """The metadata for an output that gets no config.json. Without its settings, gptq_v2 would be read as gptq."""
    settings = _settings(contents, path)
    return contents.metadata | ({_KEY: json.dumps(settings)} if settings else {})


def _settings(contents: Contents, path: Path) -> Mapping[str, Any]:
    """Those of another library's quantizer, which older tools keep in a file beside the model's."""
    if not any(
        entry.name.endswith(("qweight", "_packed", "weight_scale_inv", "weight_scale")) for entry in contents.entries
    ):
        return {}
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        if isinstance(stored := json.loads(contents.metadata[_KEY]), dict):
            return stored
    folder, settings = contents.folder or path.parent, dict[str, Any]()
    for name in reversed(_SETTINGS_FILES):
        document = read_json(folder / name) if (folder / name).is_file() else {}
        part = document.get(_KEY) if name == "config.json" else document
        settings |= part if isinstance(part, dict) else {}
    return settings
