"""Converting a checkpoint: which tensors change, and into what."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy

from prims import files
from prims.errors import InvalidArguments
from prims.io import formats, linear, packing
from prims.io.entry import Contents, Entry, reading
from prims.io.formats import folder, npy_file, safetensors_file
from prims.io.quantized import schemes
from prims.io.quantized.quantizing import SCHEMES, Quantizer
from prims.io.reordering import reordered
from prims.io.streaming import Progress
from prims.memory import DType, MemoryDesc, as_memory
from prims.memory.tags import Tag, parse_tag
from prims.runtime.engine import Engine
from prims.runtime.target import Target


@dataclass(frozen=True)
class Request:
    """The options of `prims convert`. None keeps what a tensor has."""

    format: str | None = None
    dtype: DType | None = None
    select: Sequence[str] = ()
    exclude: Sequence[str] = ()
    from_format: str | None = None
    from_dtype: DType | None = None
    from_dims: Sequence[int] | None = None
    allow_loss: bool = False
    quantize: str | None = None
    group: int | None = None
    engine: str | None = None
    pack_for: Target | None = None
    shard_bytes: int | None = None

    def __post_init__(self) -> None:
        if not self.quantize and (self.group or self.engine):
            raise InvalidArguments(f"{'--group' if self.group else '--engine'} is an option of --quantize")
        if self.format is not None and self.pack_for:
            raise InvalidArguments("--format and --pack-for both choose the layout: leave one out")
        if self.quantize and (self.format is not None or self.is_described):
            raise InvalidArguments("--quantize goes with neither --format nor the --from options: convert in two steps")

    @property
    def is_described(self) -> bool:
        return any(option is not None for option in (self.from_format, self.from_dtype, self.from_dims))


class Change(NamedTuple):
    old: Entry
    new: Entry
    error: float | None  # of a tensor that was quantized, relative, in the Frobenius norm


class Report(NamedTuple):
    changes: list[Change]  # one for each tensor of the input that was written
    copied: list[Path]  # other files of the folder
    left_out: list[Path]


def convert(
    source: Path, target: Path, request: Request, progress: Callable[[str, int, int], None] = lambda *_: None
) -> Report:
    """Writes `target`. An error leaves it as it was. `progress` gets a tensor's name, the bytes done and the total."""
    contents = formats.read(source)
    write, copied, left_out = _writer(contents, target, request)
    is_single = target.suffix.lower() == ".npy"
    selected = _select(contents.entries, request)
    if is_single and len(selected) != 1:
        raise InvalidArguments(f"a .npy file holds one tensor, not {len(selected)}: choose one with --select")
    if is_single and (request.quantize or selected[0].quantization):
        raise InvalidArguments("a .npy file has no room for the scales of quantized weights: write a .safetensors")

    with reading(source):
        frozen, unpackable = _quantized_parts(contents, source, request)
    k_first = linear.k_first_names(contents.entries)
    quantizers = _quantizers(contents.entries, selected, unpackable, k_first, request) if request.quantize else {}
    if quantizers:  # then the patterns have chosen what to quantize, and a cast is for all the rest
        rest = [entry for entry in contents.entries if entry.name not in quantizers]
        planned = _plan(rest, frozen, Request(dtype=request.dtype, allow_loss=request.allow_loss), is_rest=True)
    else:
        planned = _plan(selected, frozen, request)
    kept = selected if is_single else contents.entries
    pairs = {entry.name: planned.get(entry.name, (entry, entry)) for entry in kept}
    entries = [
        each for name, (_, new) in pairs.items() for each in (quantizers[name].entries if name in quantizers else [new])
    ]
    if request.pack_for:
        names = {entry.name for entry in selected} - unpackable
        entries = packing.packed(entries, names, bool(request.select) or len(selected) == 1, k_first, request.pack_for)

    done, total = 0, sum(entry.nbytes for entry in entries)

    def advance(name: str, count: int) -> None:
        nonlocal done
        progress(name, done := done + count, total)

    metadata = contents.metadata if copied else schemes.with_settings(contents, source)
    write(replace(contents, entries=entries, metadata=metadata), advance)
    written, errors = {entry.name: entry for entry in entries}, {name: it.error for name, it in quantizers.items()}
    return Report([Change(old, written[name], errors.get(name)) for name, (old, _) in pairs.items()], copied, left_out)


def _writer(
    contents: Contents, target: Path, request: Request
) -> tuple[Callable[[Contents, Progress], None], list[Path], list[Path]]:
    """With the files that it copies, and those that it leaves out. A folder's name may have a dot, as in Qwen2.5."""
    suffix = target.suffix.lower()
    if suffix in (".npy", ".safetensors"):
        if request.shard_bytes:
            raise InvalidArguments(f"--shard-size needs a folder to write, but {target} is one file")
        for output in npy_file.paths(target) if suffix == ".npy" else [target]:
            files.require_writable(output)
            if output.exists() and any(path.exists() and output.samefile(path) for path in contents.paths):
                raise InvalidArguments(f"{output} would overwrite the input: choose another name")
        write = npy_file.write if suffix == ".npy" else safetensors_file.write
        return lambda new, progress: write(target, new, progress), [], []

    is_file_name = suffix in (*formats.READERS, ".json") or (
        not contents.folder and re.fullmatch(r"\.[a-z]\w*", suffix)
    )
    if is_file_name and not target.is_dir():
        raise InvalidArguments(f"the name {target} must end in .npy or .safetensors, or be that of a folder")
    homes = [place for path in contents.paths for place in (path.resolve(), path.parent.resolve())]
    if any(place.is_relative_to(target.resolve()) for place in homes):
        raise InvalidArguments(f"{target} would overwrite the input: choose another name")
    copied, left_out = folder.other_files(contents, target)
    return lambda new, progress: folder.write(target, new, copied, request.shard_bytes, progress), copied, left_out


def _select(entries: Sequence[Entry], request: Request) -> list[Entry]:
    def matching(patterns: Sequence[str]) -> set[str]:
        names: set[str] = set()
        for pattern in patterns:
            matches = {entry.name for entry in entries if entry.name == pattern or fnmatchcase(entry.name, pattern)}
            if not matches:
                known = ", ".join(entry.name for entry in entries[:5]) + ", ..." * (len(entries) > 5)
                raise InvalidArguments(f"no tensor matches {pattern!r}. The file has: {known}")
            names |= matches
        return names

    names, excluded = matching(request.select), matching(request.exclude)
    return [entry for entry in entries if (entry.name in names or not request.select) and entry.name not in excluded]


def _quantized_parts(contents: Contents, source: Path, request: Request) -> tuple[set[str], set[str]]:
    """The tensors that a cast would part from their meaning, and those that are not for quantizing or packing.

    Another library's tensors keep their layout, since it would not know ours. Its integers take scales of any type.
    """
    frozen, unpackable = set[str](), set[str]()
    for item in schemes.assembled(contents, source, is_strict=False).values():
        if not isinstance(item, Entry) and not item.parts[0].encoded:
            names, is_ours = [part.name for part in item.parts], item.parts[0].quantization is not None
            frozen.update(names if is_ours or (item.dtype.is_float and not request.select) else ())
            unpackable.update(names[1:] if is_ours else names)
    return frozen, unpackable


def _quantizers(
    entries: Sequence[Entry], selected: Sequence[Entry], taken: set[str], k_first: set[str], request: Request
) -> dict[str, Quantizer]:
    if not request.select and len(entries) > 1:
        names = linear.names(entries) - taken
        selected = [entry for entry in selected if entry.name in names]
    if not selected:
        cause = "it is quantized already" if taken else "none is named as a linear layer's weights: use --select"
        raise InvalidArguments(f"there is no tensor to quantize: {cause}")
    scheme, engine, quantizers = SCHEMES[str(request.quantize)], Engine(request.engine), {}
    group, existing = scheme.checked(request.group), {entry.name for entry in entries}
    for entry in selected:
        with _about(entry):
            quantizers[entry.name] = quantizer = Quantizer(entry, scheme, group, entry.name in k_first, engine)
            if clash := existing.intersection(part.name for part in quantizer.entries[1:]):
                raise InvalidArguments(f"its scales would replace the tensor {min(clash)!r}")
    return quantizers


def _plan(
    selected: Sequence[Entry], frozen: set[str], request: Request, is_rest: bool = False
) -> Mapping[str, tuple[Entry, Entry]]:
    """With no pattern, the options pass over tensors that they do not fit, provided that they fit one."""
    changes, refusals = {}, []
    is_named = bool(request.select or request.from_dtype) or (len(selected) == 1 and not is_rest)

    def change(entry: Entry, src: MemoryDesc, tag: Tag | None) -> None:
        if request.dtype and is_named and entry.name in frozen:
            raise InvalidArguments("it is part of quantized weights, which a cast would ruin")
        # A checkpoint's integers are indices, masks or packed bits, which a float type is not meant for. Nor is
        # any type meant for the elements or scales of a block format, or for complex numbers.
        is_exempt = entry.name in frozen or src.dtype.name in ("f4_e2m1", "e8m0") or src.dtype.is_complex
        applies = request.dtype and (is_named or (not is_exempt and (src.dtype.is_float or not request.dtype.is_float)))
        dst = MemoryDesc(src.dims, request.dtype if applies else src.dtype, tag)
        old = replace(entry, record=src)
        changes[entry.name] = old, reordered(old, dst, request.allow_loss)

    for entry in selected:
        try:
            src = _source(entry, request)
            change(entry, src, src.tag if request.format is None else parse_tag(request.format, src.ndim))
        except InvalidArguments as error:
            refusals.append((entry, error))
    if refusals and (request.select or not (changes or is_rest)):
        with _about(refusals[0][0]):
            raise refusals[0][1]
    for entry, _ in refusals:  # a cast applies at any rank
        if request.dtype and not request.from_dtype and (desc := entry.desc):
            change(entry, desc, desc.tag)
    is_cast = any(new.desc and new.desc.dtype == request.dtype for _, new in changes.values())
    if request.dtype and changes and not (is_cast or is_rest):
        cause = "only quantized ones" if frozen else "none: name tensors with --select"
        raise InvalidArguments(f"{request.dtype} applies to floats, and the file has {cause}")
    return changes


def _source(entry: Entry, request: Request) -> MemoryDesc:
    """What the file says of a tensor, or else what the `from_` options say."""
    if entry.record and request.is_described:
        raise InvalidArguments("the file records its layout and type, so leave out the --from options")
    if entry.desc and not request.is_described:
        return entry.desc
    bits = re.fullmatch(r"(?:uint|void)(8|16|32|64)", entry.bits_element)
    if entry.desc is None and not (bits and request.from_dtype):
        hint = ". If it holds another type's bits, name that with --from-dtype" if bits else ""
        raise InvalidArguments(f"prims has no such type or rank{hint}")
    untouched = numpy.empty(entry.shape, f"uint{bits[1]}" if bits else entry.element)  # so it takes no memory
    dtype = request.from_dtype or entry.element
    return as_memory(untouched, request.from_format or "row_major", dims=request.from_dims, dtype=dtype).desc


@contextlib.contextmanager
def _about(entry: Entry) -> Iterator[None]:
    try:
        yield
    except InvalidArguments as error:
        raise InvalidArguments(f"tensor {entry.name!r} ({entry}): {error}") from None
