"""Just enough of 64-bit little-endian ELF to read a compiler's output."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SYMBOL_TABLE, _NOTES = 2, 7  # section types
_FUNCTION = 2  # a symbol type


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class _Symbol(NamedTuple):
    name: str
    type: int
    section: int  # 0 if the symbol is undefined
    address: int
    size: int


def undefined_symbols(image: bytes) -> list[str]:
    """The names that `image` uses and leaves to the linker."""
    return [symbol.name for symbol in _symbols(image) if symbol.name and symbol.section == 0]


def functions(image: bytes) -> dict[str, bytes]:
    """The machine code of each function that `image` defines."""
    sections, code = _sections(image), {}
    for symbol in _symbols(image):
        if symbol.type == _FUNCTION and symbol.section != 0:
            section = sections[symbol.section]
            start = section.offset + symbol.address - section.address
            code[symbol.name] = image[start : start + symbol.size]
    return code


def notes(image: bytes, owner: bytes) -> Iterator[bytes]:
    """The contents of each note that `owner` left."""
    for section in _sections(image):
        position = section.offset
        while section.type == _NOTES and position < section.offset + section.size:
            name_bytes, content_bytes, _ = struct.unpack_from("<III", image, position)
            name, content = position + 12, position + 12 + _padded(name_bytes)
            if image[name : name + name_bytes].rstrip(b"\0") == owner:
                yield image[content : content + content_bytes]
            position = content + _padded(content_bytes)


def _padded(size: int) -> int:
    return (size + 3) // 4 * 4


def _sections(image: bytes) -> list[_Section]:
    table, stride, count = struct.unpack_from("<Q10xHH", image, 0x28)
    return [_Section(*struct.unpack_from("<IIQQQQI", image, table + i * stride)) for i in range(count)]


def _symbols(image: bytes) -> Iterator[_Symbol]:
    sections = _sections(image)
    for table in (section for section in sections if section.type == _SYMBOL_TABLE):
        names = sections[table.link].offset
        for name, info, *rest in struct.iter_unpack("<IBxHQQ", image[table.offset : table.offset + table.size]):
            yield _Symbol(image[names + name : image.index(0, names + name)].decode(), info & 0xF, *rest)
