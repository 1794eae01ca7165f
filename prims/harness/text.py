"""Reading the text files that users hand to the command."""

import codecs
from pathlib import Path

from prims.errors import InvalidArguments


def read_text(path: Path) -> str:
    """A file as any editor or shell writes it: UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidArguments(f"cannot read it: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(b"\0", 0, 2), "utf-8-sig")
    return data.decode(encoding, errors="replace").replace("\r\n", "\n")
