"""A Hugging Face folder: shards, the index that says which holds each tensor, and other files such as config.json."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from prims import files
from prims.errors import InvalidArguments
from prims.io.entry import Contents, Entry, reading
from prims.io.formats import safetensors_file
from prims.io.streaming import Progress

INDEX_SUFFIX = ".index.json"
SHARD_BYTES = 5 * 10**9

# The first pattern that matches gives the weights. Where transformers has a preference, this is it.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"),
    *("pytorch_model.bin", "*.bin.index.json", "*model*.bin", "*.gguf", "*.pth", "*.pt", "*.npz"),
)
# Repositories often hold the same weights in several formats. Those would be stale beside the converted ones.
_OTHER_WEIGHTS = (
    *("*.safetensors", "*.index.json", "*.index.*.json", "*model*.bin", "*.gguf", "consolidated*.pt*", "*.h5"),
    *("*.msgpack", "*.ot", "*.onnx*", "*.tflite", "original", "onnx", "openvino", "coreml", "metal", "checkpoint-*"),
)
_NUMBERED = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)")
_MARK = "written_by"  # in an index's metadata


def read(path: Path, read_file: Callable[[Path], Contents]) -> Contents:
    """`path` is the folder, or an index in it."""
    root, first = (path, _find_weights(path)) if path.is_dir() else (path.parent, path)
    places = _read_index(first) if first.name.lower().endswith(INDEX_SUFFIX) else {}
    shards = sorted(set(places.values())) if places else [first] if first.suffix == ".gguf" else _numbered(first)
    if missing := [shard for shard in shards if not shard.is_file()]:
        others = f", and {len(missing) - 1} more" * (len(missing) > 1)
        raise InvalidArguments(f"cannot read {path}: the shard {missing[0].name} is missing{others}")
    entries, metadata, config, paths = dict[str, Entry](), dict[str, str](), dict[str, Any](), [first]
    for shard in shards:
        part = read_file(shard)
        metadata, config, paths = part.metadata | metadata, part.config | config, [*paths, *part.paths]
        for entry in (each for each in part.entries if places.get(each.name, shard) == shard):
            if (other := entries.setdefault(entry.name, entry)) is not entry:
                raise InvalidArguments(f"cannot read {path}: {entry.name!r} is in {other.file} and in {shard}")
    if lacking := [name for name in places if name not in entries]:
        raise InvalidArguments(f"cannot read {first}: it puts {lacking[0]!r} in {places[lacking[0]]}, which lacks it")
    config |= read_json(root / "config.json") if (root / "config.json").exists() else {}
    return Contents(list(entries.values()), metadata, paths, root, config)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        text = files.read_text(path)
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidArguments(f"it is truncated or no valid JSON ({error})") from None
        if not isinstance(document, dict):
            raise InvalidArguments("it is no JSON object")
    return document


def other_files(contents: Contents, target: Path) -> tuple[list[Path], list[Path]]:
    """What goes with the weights to `target`, and what stays behind as another copy of them, within their folder."""
    if (root := contents.folder) is None:
        return [], []

    def visible(folder: Path) -> list[Path]:
        found = (path for path in folder.iterdir() if not path.name.startswith(".") or path.name == ".gitattributes")
        return sorted(path for path in found if path not in contents.paths and path.resolve() != target.resolve())

    def walk(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if path.is_dir() and path.resolve() not in above and not _is_output(path):
            for each in visible(path):
                yield from walk(each, (*above, path.resolve()))
        elif path.is_file():
            yield path.relative_to(root)
        elif not path.exists():
            raise InvalidArguments(f"{path} is a link to nothing")

    with reading(root):
        copies = [path for path in visible(root) if any(fnmatchcase(path.name, each) for each in _OTHER_WEIGHTS)]
        kept = [file for path in visible(root) if path not in copies for file in walk(path, (root.resolve(),))]
    return kept, [path.relative_to(root) for path in copies if not _is_index_of_one(path, contents)]


def write(path: Path, contents: Contents, others: Sequence[Path], shard_bytes: int | None, progress: Progress) -> None:
    """An entry's `file` is the shard that it came from. `others` are copied from the folder of `contents`."""
    shards = _shards(contents, shard_bytes)
    index = f"{_stem(next(iter(shards)))}.safetensors{INDEX_SUFFIX}"
    places = {entry.name: name for name, entries in shards.items() for entry in entries}
    total = sum(entry.nbytes for entry in contents.entries)
    document = {"metadata": {"total_size": total, _MARK: "prims"}, "weight_map": dict(sorted(places.items()))}
    with files.replacing_folder(path, lambda: _require_replaceable(path, others)) as draft:
        for other in others:
            (draft / other).parent.mkdir(parents=True, exist_ok=True)
            with reading(source := (contents.folder or path) / other):
                original = source.open("rb")
            with original, (draft / other).open("wb") as copy:
                shutil.copyfileobj(original, copy)
        (draft / index).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        for name, entries in shards.items():
            with (draft / name).open("wb") as file:
                safetensors_file.dump(file, Contents(entries, contents.metadata), progress)


def _find_weights(folder: Path) -> Path:
    with reading(folder):
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        for pattern in _WEIGHTS:
            found = {_stem(name): name for name in reversed(names) if fnmatchcase(name, pattern)}
            if len(found) > 1:
                raise InvalidArguments(
                    f"it holds several checkpoints, so name one: {', '.join(sorted(found.values()))}"
                )
            if found:
                return folder / found.popitem()[1]
        below = sorted({path.parent.name for path in folder.glob("*/config.json")})
        raise InvalidArguments("it holds no weights" + f". Name one of its folders: {', '.join(below)}" * bool(below))


def _read_index(path: Path) -> dict[str, Path]:
    """Names are judged as they are written: the files of a download cache are links that lead out of their folder."""
    places = read_json(path).get("weight_map")
    with reading(path):
        if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
            raise InvalidArguments("it has no weight_map from the names of tensors to those of files")
        for name in set(places.values()):
            if (strictest := PureWindowsPath(name)).anchor or ".." in strictest.parts or "\0" in name:
                raise InvalidArguments(f"it points to {name!r}, which is outside its folder")
    return {tensor: path.parent / PurePosixPath(name.replace("\\", "/")) for tensor, name in places.items()}


def _numbered(first: Path) -> list[Path]:
    """All the shards that a name such as model-00001-of-00003.safetensors speaks of."""
    if not (match := _NUMBERED.fullmatch(first.name)) or not int(match[2]):
        return [first]
    return [first.with_name(f"{match[1]}-{index + 1:05}-of-{match[2]}{match[3]}") for index in range(int(match[2]))]


def _stem(name: str) -> str:
    return match[1] if (match := _NUMBERED.fullmatch(name)) else name.rpartition(".")[0]


def _shards(contents: Contents, shard_bytes: int | None) -> dict[str, list[Entry]]:
    """Those of the input, unless it is one file or a size is asked for. Scales stay with their weights."""
    sources = sorted({entry.file for entry in contents.entries if entry.file})
    is_native = contents.folder and {(file.parent, file.suffix) for file in sources} == {
        (contents.folder, ".safetensors")
    }
    groups = [[entry for entry in contents.entries if entry.file == file] for file in sources]
    if is_native and not shard_bytes:
        return {file.name: group for file, group in zip(sources, groups, strict=True)}
    if shard_bytes or len(groups) < 2:
        groups = _filled(contents.entries, shard_bytes or SHARD_BYTES)
    stem = _stem(sources[0].name) if is_native else "model"
    numbers = [f"-{index + 1:05}-of-{len(groups):05}" for index in range(len(groups))] if len(groups) > 1 else [""]
    return {f"{stem}{number}.safetensors": group for number, group in zip(numbers, groups, strict=True)}


def _filled(entries: Sequence[Entry], limit: int) -> list[list[Entry]]:
    owners = {part: each.name for each in entries if each.quantization for part in each.quantization.parts.values()}
    units: dict[str, list[Entry]] = {}
    for entry in entries:
        units.setdefault(owners.get(entry.name, entry.name), []).append(entry)
    groups, used = [list[Entry]()], 0
    for unit in units.values():
        size = sum(entry.nbytes for entry in unit)
        if groups[-1] and used + size > limit:
            groups, used = [*groups, []], 0
        groups[-1] += unit
        used += size
    return groups


def _own_files(folder: Path) -> set[Path]:
    """The index and the shards, if `write` made them."""
    for index in folder.glob(f"*.safetensors{INDEX_SUFFIX}"):
        try:
            if isinstance(metadata := read_json(index).get("metadata"), dict) and metadata.get(_MARK) == "prims":
                return {index, *_read_index(index).values()}
        except InvalidArguments:
            continue
    return set()


def _is_output(folder: Path) -> bool:
    return bool(_own_files(folder))


def _is_index_of_one(path: Path, contents: Contents) -> bool:
    return path.name == contents.paths[0].name + INDEX_SUFFIX


def _require_replaceable(folder: Path, others: Sequence[Path]) -> None:
    """A folder is replaced as a whole, so it must hold nothing but an earlier output."""
    own = _own_files(folder)
    replaced = own and own | {folder / other for other in others}
    for path in sorted(folder.rglob("*")):
        if path not in replaced and (path.is_symlink() or not path.is_dir()):
            raise InvalidArguments(
                f"cannot write {folder}: that would delete {path.relative_to(folder)}, which is not from an earlier "
                "conversion of this checkpoint. Choose a new or empty folder"
            )
