"""GGUF, through the `gguf` package. A tensor in one of its block types counts as the f32 values that it decodes to."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import numpy

from prims.errors import InvalidArguments
from prims.io.entry import Bytes, Contents, Encoded, Entry, library, read_bytes, reading

_ELEMENTS = {"BF16": "bfloat16"} | {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_ELEMENTS |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_BLOCKS_AT_ONCE = 4096  # the decoders make many temporaries


def read(path: Path) -> Contents:
    """Any part of a split model stands for all of them."""
    paths = [path]
    if (part := _PART.fullmatch(path.name)) and (count := int(part[2])):
        paths = [path.with_name(f"{part[1]}-{index + 1:05}-of-{part[2]}{part[3]}") for index in range(count)]
    entries, config = [], dict[str, Any]()
    for each in paths:
        with reading(each):
            tensors, fields = _read_header(each)
        entries += tensors
        config = fields | config
    metadata = {key: str(value) for key, value in config.items() if not isinstance(value, list)}
    return Contents(entries, metadata, paths, config=config)


def _read_header(path: Path) -> tuple[list[Entry], dict[str, Any]]:
    gguf = library("gguf")
    with path.open("rb") as file:
        if not b"GGUF".startswith(file.read(4)):
            raise InvalidArguments("it is not a GGUF file")
    try:
        reader = gguf.GGUFReader(path)
        fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    except (ValueError, LookupError, OverflowError) as error:
        raise InvalidArguments(f"it is truncated or damaged, or needs a newer gguf package ({error})") from None
    if reader.byte_order != "I":
        raise InvalidArguments("it is big-endian: convert it with gguf-convert-endian")
    return [_entry(path, tensor) for tensor in reader.tensors], fields


def _entry(path: Path, tensor: Any) -> Entry:
    kind, shape = tensor.tensor_type, tuple(int(size) for size in reversed(tensor.shape))
    stored = functools.partial(read_bytes, path, int(tensor.data_offset))
    nbytes = int(tensor.n_bytes)
    if kind.name in _ELEMENTS:
        return Entry.of_span(tensor.name, _ELEMENTS[kind.name], shape, nbytes, stored, path)
    gguf = library("gguf")
    values, length = gguf.GGML_QUANT_SIZES[kind]

    def span(start: int, count: int) -> Bytes:
        first, end = start // (4 * values), -(-(start + count) // (4 * values))
        blocks = stored(first * length, (end - first) * length).reshape(-1, length)
        result = numpy.empty((len(blocks), values), numpy.float32)
        for at in range(0, len(blocks), _BLOCKS_AT_ONCE):
            try:
                result[at : at + _BLOCKS_AT_ONCE] = gguf.dequantize(blocks[at : at + _BLOCKS_AT_ONCE], kind)
            except NotImplementedError:
                raise InvalidArguments(f"cannot read {path}: the gguf package cannot decode {kind.name}") from None
        return result.ravel().view(numpy.uint8)[start - 4 * values * first :][:count]

    encoded = Encoded(kind.name, nbytes, functools.partial(stored, 0, nbytes))
    return Entry.of_span(tensor.name, "float32", shape, 4 * math.prod(shape), span, path, encoded)
