"""Loading a user's YAML as plain data, in bounded time and memory."""

import datetime
import re
from collections.abc import Iterable
from typing import Any

import yaml

from prims.errors import InvalidArguments
from prims.files import MAX_TEXT

MAX_VALUES = 1_000_000  # of YAML, aliases expanded. Each takes 500 bytes while it is loaded
MAX_DEPTH = 32

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INDENTATION = re.compile(r"^[ -]*\t[ \t-]*", re.MULTILINE)
_TOO_DEEP = f"it is nested too deeply: the most is {MAX_DEPTH} levels"
_SCALARS = (str, int, float, type(None))
_TAB_STOPS = (2, 4, 8)
_INTEGER_BITS = 4096  # Python refuses to print an integer much longer than this


def load_yaml(text: str) -> Any:
    """Plain data, which JSON can hold too, or an error of one line.

    YAML forbids indenting with tabs. Such a text is taken if it has one meaning only, whatever the editor's tab stops.
    """
    text = text.replace("\xa0", " ")  # as pasted from a web page
    if not _INDENTATION.search(text):
        return _load(text.replace("\t", " "))
    meanings, errors = [], []
    for width in _TAB_STOPS:
        try:
            meanings.append(_load(_without_tabs(text, width)))
        except InvalidArguments as error:
            errors.append(str(error))
    if not meanings:
        raise InvalidArguments(errors[0] if len(set(errors)) == 1 else f"{errors[0]}. Try spaces in place of its tabs")
    if any(repr(other) != repr(meanings[0]) for other in meanings[1:]):  # NaN is not equal to itself
        raise InvalidArguments("what the YAML means depends on the width of a tab: indent it with spaces")
    return meanings[0]


def _without_tabs(text: str, width: int) -> str:
    return _INDENTATION.sub(lambda match: match[0].expandtabs(width), text).replace("\t", " ")


def _load(text: str) -> Any:
    try:
        _require_within_limits(yaml.parse(text, _LOADER))
        document = yaml.load(text, _LOADER)
    except InvalidArguments:
        raise
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InvalidArguments(f"not valid YAML{where}: {error.problem}") from None
    except (LookupError, AttributeError):
        raise InvalidArguments("not valid YAML: a value is not of the type that its !!tag says") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArguments(f"not valid YAML: {str(error).splitlines()[0]}") from None
    return require_plain(document)


def _require_within_limits(events: Iterable[Any]) -> None:
    """Measures before anything is built, since loading expands merge keys and recurses on the C stack."""
    values = characters = 0  # so far, with aliases expanded
    extents: dict[str, tuple[int, int] | None] = {}  # the same of each anchor's node. None until that ends
    open_nodes = []
    for event in events:
        if (kind := type(event)) is yaml.ScalarEvent:
            values, characters = values + 1, characters + len(event.value)
            extents[event.anchor] = 1, len(event.value)
        elif kind is yaml.AliasEvent:
            if (extent := extents.get(event.anchor, (0, 0))) is None:
                raise InvalidArguments(f"it is nested too deeply: *{event.anchor} is inside what it stands for")
            values, characters = values + extent[0], characters + extent[1]
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            open_nodes.append((event.anchor, values, characters))
            values, extents[event.anchor] = values + 1, None
            if len(open_nodes) > MAX_DEPTH:
                raise InvalidArguments(_TOO_DEEP)
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            anchor, values_before, characters_before = open_nodes.pop()
            extents[anchor] = values - values_before, characters - characters_before
        if values > MAX_VALUES or characters > MAX_TEXT:
            excess = f"{MAX_VALUES:,} values" if values > MAX_VALUES else f"{MAX_TEXT:,} characters"
            raise InvalidArguments(f"the YAML has more than {excess}, with its aliases expanded")


def require_plain(value: Any, depth: int = 0) -> Any:
    """`value`, which must be data that can be printed, and that JSON can hold."""
    if isinstance(value, dict | list):
        if depth == MAX_DEPTH:
            raise InvalidArguments(_TOO_DEEP)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            require_plain(item, depth + 1)
    elif not isinstance(value, _SCALARS):
        shown = value if isinstance(value, datetime.date) else f"a {type(value).__name__}"
        raise InvalidArguments(f"{shown} is not text, a number, a list or a mapping: put it in quotes")
    elif isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
        raise InvalidArguments(f"it has an integer of {value.bit_length():,} bits: put it in quotes if it is text")
    return value
