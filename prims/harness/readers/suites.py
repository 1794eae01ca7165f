"""YAML suites, the built-in ones among them.

    version: 1
    cases:
      - name: "{dtype} {m}x{k}"
        kind: matmul
        src: "{m}x{k}:{dtype}"
        weights: "{k}x64:{dtype}"
        vary: {dtype: [f16, f32], "m, k": [[1, 128], [16, 4096]]}

An entry stands for one case for each combination of the rows of `vary`, the last key changing fastest.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prims.errors import InvalidArguments, unknown
from prims.harness.case import Case, summary
from prims.plain_yaml import load_yaml

VERSION = 1
BUILT_IN = (
    *("conv_sample", "conv_sample_int8", "conv_sample_dgrad", "conv2d_training", "conv3d_bwd_data"),
    *("conv_nchw", "deconv"),
    *("gemm", "gemm_llm", "gemm_scaled", "gemm_batched", "gemm_int8", "gemm_block_scaled", "gemm_quantized"),
    *("bandwidth", "backward", "permutations", "fused", "fused_more", "grouped", "moe"),
    *("tokens", "sparse", "pointwise_depthwise"),
    *("attention_packed", "attention_windows", "attention_packed_backward", "attention_paged", "attention_compressed"),
)

MAX_CASES = 100_000  # of one suite, which is held whole
MAX_EXPANDED = 100_000_000  # characters, were each case written out
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def built_in(name: str) -> list[Case]:
    if name not in BUILT_IN:
        raise unknown("suite", name, BUILT_IN)
    return packaged(name)


def packaged(name: str) -> list[Case]:
    return parse_suite(name, (Path(__file__).with_name("builtin") / f"{name}.yaml").read_text(encoding="utf-8"))


def parse_suite(name: str, text: str) -> list[Case]:
    document = load_yaml(text)
    if not isinstance(document, Mapping) or "version" not in document:
        raise InvalidArguments(f"a suite is a mapping with 'version: {VERSION}' and a list of 'cases'")
    if document["version"] != VERSION:
        raise InvalidArguments(f"the suite has version {document['version']!r}, but this prims reads version {VERSION}")
    for key in document.keys() - {"version", "cases"}:
        raise unknown("suite key", key, ("version", "cases"))
    if not isinstance(document.get("cases"), list) or not document["cases"]:
        raise InvalidArguments("the suite needs a list of one or more 'cases'")
    entries = []
    for number, entry in enumerate(document["cases"], 1):
        try:
            entries.append(_Entry.of(entry))
        except InvalidArguments as error:
            raise InvalidArguments(f"entry {number} of 'cases': {error}") from None
    return _cases(name, entries)


def expand(suite: str, entry: Any) -> list[Case]:
    """The cases that one entry stands for."""
    return _cases(suite, [_Entry.of(entry)])


class _Entry(NamedTuple):
    template: dict[str, Any]
    tables: list[list[dict[str, Any]]]
    number: int  # of its cases
    length: int  # in characters, which no case exceeds

    @staticmethod
    def of(entry: Any) -> "_Entry":
        if not isinstance(entry, Mapping):
            raise InvalidArguments(f"a case is a mapping with a 'kind', not {entry!r:.80}")
        template = dict(entry)
        tables, text = _tables(template.pop("vary", {})), repr(template)
        longest = {name: max(len(str(row[name])) for row in table) for table in tables for name in table[0]}
        _fill(template, dict.fromkeys(longest, ""))  # finds a name that is not there
        length = len(text) + len(longest) + sum(longest.get(name, 0) for name in _PLACEHOLDER.findall(text))
        return _Entry(template, tables, math.prod(map(len, tables)), length)

    def cases(self, suite: str) -> Iterator[Case]:
        for rows in itertools.product(*self.tables):
            fields = _fill(self.template, {name: value for row in rows for name, value in row.items()})
            name, form = fields.pop("name", None), fields.pop("form", "")
            yield Case(suite, summary(fields) if name is None else str(name), fields, str(form))


def _cases(suite: str, entries: Sequence[_Entry]) -> list[Case]:
    if (count := sum(entry.number for entry in entries)) > MAX_CASES:
        many = f"{count:,}" if count < 10**18 else "too many"
        raise InvalidArguments(f"it makes {many} cases, but the most is {MAX_CASES:,}. A batch file has no such limit")
    if sum(entry.number * entry.length for entry in entries) > MAX_EXPANDED:
        raise InvalidArguments(f"its cases come to more than {MAX_EXPANDED:,} characters once 'vary' is filled in")
    return [case for entry in entries for case in entry.cases(suite)]


def _tables(vary: Any) -> list[list[dict[str, Any]]]:
    if not isinstance(vary, Mapping):
        raise InvalidArguments(f"'vary' maps names to lists of values, as in {{m: [1, 16]}}, but is {vary!r:.80}")
    tables, counts = [], Counter[str]()
    for key, rows in vary.items():
        names = [name.strip() for name in str(key).split(",")]
        if not isinstance(rows, list) or not rows:
            raise InvalidArguments(f"'vary' needs a list of one or more values for {key!r}, not {rows!r:.80}")
        rows = [[row] for row in rows] if len(names) == 1 else rows
        for row in rows:
            if not isinstance(row, list) or len(row) != len(names):
                raise InvalidArguments(f"each row of {key!r} needs {len(names)} values, but one is {row!r:.80}")
        tables.append([dict(zip(names, row, strict=True)) for row in rows])
        counts.update(names)
        if repeated := [name for name in names if counts[name] > 1]:
            raise InvalidArguments(f"'vary' has the name {repeated[0]!r:.80} twice")
    return tables


def _fill(template: Any, values: Mapping[str, Any]) -> Any:
    """`template` with each "{name}" replaced. One that stands alone keeps its value's type."""

    def value_of(match: re.Match) -> Any:
        if match[1] not in values:
            raise InvalidArguments(f"{match[0]} is not among the names under 'vary' ({', '.join(values) or 'none'})")
        return values[match[1]]

    if isinstance(template, Mapping):
        return {str(key): _fill(value, values) for key, value in template.items()}
    if isinstance(template, list):
        return [_fill(item, values) for item in template]
    if not isinstance(template, str):
        return template
    if alone := _PLACEHOLDER.fullmatch(template):
        return value_of(alone)
    return _PLACEHOLDER.sub(lambda match: str(value_of(match)), template)
