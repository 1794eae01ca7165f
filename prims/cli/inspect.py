"""`prims inspect`: what a checkpoint's headers say."""

import json
import math
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from prims import files
from prims.errors import InvalidArguments
from prims.io import formats
from prims.io.entry import Entry, reading
from prims.io.quantized.schemes import assembled
from prims.io.quantized.stored import StoredWeights

STDOUT = Path("-")


def run_inspect(path: Path | None, json_path: Path | None) -> None:
    if path is None:  # as in `--json CHECKPOINT`
        path, json_path = json_path, STDOUT
    if path is None or path == STDOUT:
        raise InvalidArguments("the following arguments are required: CHECKPOINT. See `prims inspect --help`")
    require_report_path(json_path, path)
    contents = formats.read(path)
    with reading(path):
        tensors = [described(item) for item in assembled(contents, path, is_strict=False).values()]
    totals = {
        "parameters": sum(math.prod(each["shape"]) for each in tensors),
        "bytes": sum(each["bytes"] for each in tensors),
    }
    shards = sorted({entry.file.name for entry in contents.entries if entry.file})
    if json_path:
        write_json(json_path, {"tensors": tensors, **totals, "files": shards, "metadata": contents.metadata})
    if json_path == STDOUT:
        return
    rows = [["name", "shape", "type", "layout", "quantization", "size"], *map(_row, tensors)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, size in rows:
        print(
            *(cell.ljust(width) for cell, width in zip(cells, widths, strict=False)), size.rjust(widths[-1]), sep="  "
        )
    counts = (len(tensors), "tensor"), (totals["parameters"], "parameter"), (len(shards), "file")
    print(*(f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in counts), decimal(totals["bytes"]), sep=", ")


def described(item: Entry | StoredWeights) -> dict[str, Any]:
    """Quantized weights have the shape that they had before, and the size of all their tensors."""
    parts = (item,) if isinstance(item, Entry) else item.parts
    first, desc = parts[0], parts[0].desc
    shape, dtype = (desc.dims, desc.dtype.name) if desc else (first.shape, first.element)
    quantization: dict[str, Any] | None = None
    if isinstance(item, StoredWeights):
        shape, dtype = item.plain_dims, item.dtype.name
        quantization = {"scheme": item.scheme, "group": item.group, "tensors": [part.name for part in parts]}
    elif first.encoded:
        quantization = {"scheme": first.encoded.name, "group": None, "tensors": [first.name]}
    return {
        "name": item.name,
        "shape": list(shape),
        "dtype": dtype,
        "layout": str(desc.tag) if desc and desc.dims == shape else None,
        "quantization": quantization,
        "bytes": sum((part.encoded or part).nbytes for part in parts),
        "file": first.file and first.file.name,
    }


def require_report_path(path: Path | None, *checkpoints: Path) -> None:
    """A slip such as `--json model.safetensors` must not cost a file of the checkpoint."""
    if path is None or path == STDOUT:
        return
    files.require_writable(path)
    if path.suffix.lower() in formats.READERS or path.resolve() in [each.resolve() for each in checkpoints]:
        raise InvalidArguments(f"--json takes the file to write, but {path} is a checkpoint's name")
    try:
        if path.exists() and path.stat().st_size and json.loads(files.read_text(path))["tensors"][:0] != []:
            raise ValueError
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InvalidArguments(
            f"--json would destroy {path}, which is no earlier report: choose another name"
        ) from None


def write_json(path: Path, document: dict[str, Any]) -> None:
    text = json.dumps(document, indent=1)
    if path == STDOUT:
        print(text)
        return
    with files.replacing(path) as file:
        file.write(f"{text}\n".encode())


def shown(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _row(tensor: dict[str, Any]) -> list[str]:
    form = tensor["quantization"]
    scheme = "" if form is None else shown(form["scheme"]) + f", groups of {form['group']}" * bool(form["group"])
    shape = "x".join(map(str, tensor["shape"])) or "scalar"
    return [shown(tensor["name"]), shape, tensor["dtype"], tensor["layout"] or "", scheme, decimal(tensor["bytes"])]
