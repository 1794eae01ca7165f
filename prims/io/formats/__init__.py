"""The formats of checkpoints, and choosing one by a path's name.

Each module's `read` checks a file and lists its tensors, without reading their data. Each `write` writes all of it or
nothing.
"""

from pathlib import Path

from prims.errors import InvalidArguments
from prims.io.entry import Contents, reading
from prims.io.formats import folder, gguf_file, npy_file, npz_file, safetensors_file, torch_file

READERS = {
    ".safetensors": safetensors_file.read,
    ".npy": npy_file.read,
    ".npz": npz_file.read,
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), torch_file.read),
    ".gguf": gguf_file.read,
}
_LFS_POINTER = b"version https://git-lfs"


def read(path: Path) -> Contents:
    with reading(path):
        path.stat()
    if path.is_dir() or path.name.lower().endswith(folder.INDEX_SUFFIX):
        return folder.read(path, _read_file)
    return _read_file(path)


def _read_file(path: Path) -> Contents:
    if path.suffix.lower() not in READERS:
        raise InvalidArguments(f"{path} is no folder, so its name must end in {', '.join(READERS)} or .index.json")
    with reading(path):
        if not path.is_file():
            raise InvalidArguments("it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InvalidArguments("it is only a pointer to a file that was not downloaded: run git lfs pull")
    return READERS[path.suffix.lower()](path)
