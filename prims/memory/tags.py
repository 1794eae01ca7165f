"""Format tags: `acdb`, `nhwc`, `nChw16c`, `ABcd4b16a4b`.

The head of a tag lists the axes from outermost to innermost, with a capital for each blocked one. The tail lists the
inner blocks, outermost first, as a size and a letter.
"""

import functools
import re
from typing import NamedTuple

from prims.errors import InvalidArguments

MAX_RANK = 12
LETTERS = "abcdefghijkl"

# Other alphabets, each in logical order. A tag may use any one of them, in any arrangement.
ALPHABETS = (
    *("x", "nc", "ncw", "nchw", "ncdhw", "nkw", "nkhw", "nkdhw"),
    *("oi", "oiw", "oihw", "oidhw", "goiw", "goihw", "goidhw", "kcx", "kcyx", "kczyx", "kcrs", "kctrs"),
    *("tn", "tnc", "ldnc", "ldgo", "ldio", "ldigo"),
)
_TAG = re.compile(r"([a-zA-Z]*)((?:[0-9]{1,9}[a-z])*)")


class Block(NamedTuple):
    """`size` consecutive indices of logical axis `axis`, kept together inside the tile."""

    axis: int
    size: int


class Tag(NamedTuple):
    """A parsed tag."""

    order: tuple[int, ...]  # logical axes, outermost first
    blocks: tuple[Block, ...] = ()

    def __str__(self) -> str:
        blocked = {block.axis for block in self.blocks}
        head = "".join(LETTERS[axis].upper() if axis in blocked else LETTERS[axis] for axis in self.order)
        return head + "".join(f"{size}{LETTERS[axis]}" for axis, size in self.blocks)


def channels_last(rank: int) -> Tag:
    """Axis 1 innermost, the others in logical order."""
    return Tag((0, *range(2, rank), 1) if rank > 1 else tuple(range(rank)))


@functools.lru_cache(maxsize=1024)
def parse_tag(tag: str | Tag, rank: int | None = None) -> Tag:
    """Parses a tag, or checks a parsed one, for a tensor of `rank` dims or of whatever rank the tag has."""
    text = str(tag)
    word = text.strip().lower().replace("-", "_")
    if rank is not None and word in ("channels_last", "nxc"):
        return channels_last(rank)
    if rank is not None and word in ("channels_first", "ncx", "row_major", "contiguous"):
        return Tag(tuple(range(rank)))

    match = _TAG.fullmatch(text.strip())
    if not match:
        raise _not_a_tag(text)
    head, tail = match.groups()
    alphabet = next((a for a in (LETTERS[: len(head)], *ALPHABETS) if sorted(a) == sorted(head.lower())), None)
    if alphabet is None:
        raise _not_a_tag(text)
    if rank is not None and len(head) != rank:
        raise InvalidArguments(f"format {text!r} has {len(head)} axes, but the tensor has {rank}")

    blocks = [(letter, int(size)) for size, letter in re.findall(r"([0-9]+)([a-z])", tail)]
    capitals = {letter.lower() for letter in head if letter.isupper()}
    if capitals != {letter for letter, _ in blocks} and not (head.isupper() and not blocks):  # NHWC is nhwc
        raise InvalidArguments(f"format {text!r}: the capitals must be exactly the blocked axes, as in 'nChw16c'")
    if any(size == 0 for _, size in blocks):
        raise InvalidArguments(f"format {text!r} has a block of size 0")
    order = tuple(alphabet.index(letter) for letter in head.lower())
    return Tag(order, tuple(Block(alphabet.index(letter), size) for letter, size in blocks if size > 1))


def _not_a_tag(text: str) -> InvalidArguments:
    from difflib import get_close_matches

    if text.strip().lower() == "any":
        return InvalidArguments("format 'any' is not a tag, and this needs a layout such as 'nhwc'")
    common = ("any", "nchw", "nhwc", "ncdhw", "ndhwc", "oihw", "ohwi", "channels_last", "channels_first")
    near = get_close_matches(text.lower(), common, n=1)
    return InvalidArguments(
        f"format {text!r} is not a tag.{f' Did you mean {near[0]!r}?' if near else ''} A tag names each axis once, "
        "outermost first, then any inner blocks: 'acdb', 'nhwc', 'nChw16c'"
    )
