"""What an AMD code object says about its kernels, in a note that is encoded as MessagePack."""

import io
from typing import Any

from prims.runtime.compilers import elf

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}

# A tag names a kind of value and holds a small number, which is its value or its length: first tag, last tag, kind.
_SHORT_FORMS = ((0x00, 0x7F, "integer"), (0x80, 0x8F, "map"), (0x90, 0x9F, "array"), (0xA0, 0xBF, "string"))

# Or that number follows the tag, in this many bytes.
_LONG_FORMS = {
    **{0xCC + i: ("integer", 1 << i) for i in range(4)},
    **{0xD9 + i: ("string", 1 << i) for i in range(3)},
    **{0xDC + i: ("array", 2 << i) for i in range(2)},
    **{0xDE + i: ("map", 2 << i) for i in range(2)},
}


def kernels(image: bytes) -> dict[str, dict[str, Any]]:
    """Each kernel's fields, such as ".vgpr_count", by the kernel's name."""
    notes = (_decode(io.BytesIO(note)) for note in elf.notes(image, b"AMDGPU"))
    return {kernel[".name"]: kernel for note in notes for kernel in note["amdhsa.kernels"]}


def _decode(stream: io.BytesIO) -> Any:
    """Reads one value. The metadata has no floats and no negative numbers."""
    tag = stream.read(1)[0]
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in _LONG_FORMS:
        kind, width = _LONG_FORMS[tag]
        number = int.from_bytes(stream.read(width), "big")
    else:
        ((kind, number),) = ((kind, tag - first) for first, last, kind in _SHORT_FORMS if first <= tag <= last)
    if kind == "string":
        return stream.read(number).decode()
    if kind == "array":
        return [_decode(stream) for _ in range(number)]
    if kind == "map":
        return {_decode(stream): _decode(stream) for _ in range(number)}
    return number
