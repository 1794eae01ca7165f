"""Finding other programs' command lines in pasted text: bug reports, logs and shell scripts."""

import itertools
import re
from collections.abc import Container, Iterable, Iterator, Sequence

from prims.errors import InvalidArguments, Unimplemented
from prims.files import MAX_LINE
from prims.harness.case import Case
from prims.harness.readers import blas_bench, ck_profiler, conv_sample, miopen
from prims.harness.readers.benchdnn import DRIVERS, Interpreter

PROGRAMS = "benchdnn, MIOpenDriver, hipblaslt-bench, rocblas-bench, ckProfiler and conv_sample"
MAX_CASES = 100_000  # of one benchdnn line in a log, which are all kept

_PARSERS = {"miopendriver": miopen.problems, "conv_sample": conv_sample.problems, "ckprofiler": ck_profiler.problems}
_PARSERS |= {"hipblaslt-bench": blas_bench.hipblaslt, "rocblas-bench": blas_bench.rocblas}
_AFTER = r"""(?:\.exe)?["']?\s+"""
# A program counts only before a flag or an operation, or as ./NAME, so that a mention of it is passed over.
# The group that matches is its name. With none, the line is a result of benchdnn.
_COMMAND = re.compile(
    rf"(?<![\w-])(?:(MIOpenDriver){_AFTER}(?=-|\w+\s+-|conv(?:b?fp\d+|int8)?(?:\s*$|\s.*\s-\w))"
    r"|(?<=/)(MIOpenDriver)\s+(?=\w+\s*$)|(?<=\./)(conv_sample)\s*$"
    rf"|(ckProfiler){_AFTER}(?=\w+\s+\d)"
    rf"|(benchdnn|conv_sample|\w{{1,40}}[-_]?bench|\w{{1,40}}_profiler|cudnnTest|tile_example_\w{{1,40}}){_AFTER}(?=--?[A-Za-z])"
    r"|(MKL_VERBOSE)\s+(?=\w+\()"
    r"|(?:__REPRO:|^run:|^create:)\s+(?=--)|^perf,(?:[^,]*,){3}(?=--))",
    re.IGNORECASE,
)
_HINTS = ("miopendriver", "conv_sample", "bench", "profiler", "cudnntest", "tile_example", "mkl_verbose", "--")
# In a log, benchdnn's arguments may also stand alone: a driver, an option or a problem at the start of a line.
_ARGUMENTS = re.compile(
    rf"\s*(?=--(?:(?:{'|'.join(DRIVERS)}|reset)(?:\s|$)|[a-z][\w-]*=)|(?:\d+(?:x\d+)+:\d|(?:g\d+)?(?:mb\d+_?)?ic\d)\S*$)"
)
_CONTINUED = ("\\", " `", " ^")  # as in sh, PowerShell and cmd
_END = re.compile(r"\s#|\s[0-9]?>|[|;`<>)]|(?<!-)(?<!-\\)&")  # a comment, a redirection, a pipe or Markdown
_TIMES = re.compile(r"(?:,[^,\s]*)+$")  # after the problem in a line of benchdnn's performance report
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# What editors and web pages make of spaces, dashes and quotes.
_PLAIN = str.maketrans("\u2010\u2011\u2013\u2212\u2018\u2019\u201c\u201d", "----''\"\"", "\u200b\ufeff")


def holds_command(text: str) -> bool:
    return any(_commands(text.splitlines()))


def benchdnn_tokens(word: str) -> list[str] | None:
    """The arguments, if `word` is one command or result line of benchdnn, or only the program's path."""
    if re.fullmatch(r"(?:\S*[/\\])?benchdnn(?:\.exe)?", word):
        return []
    found = list(itertools.islice(_commands(word.splitlines(), is_log=True), 2)) if holds_command(word) else []
    return found[0][2] if len(found) == 1 and found[0][1] == "benchdnn" and "_verbose," not in word else None


def read_commands(lines: Iterable[str], file: str | None = None, suite: str | None = None) -> list[Case]:
    """The distinct problems of the commands in `lines`. A line that cannot be read is one case, with the reason.

    In a `file`, cases and reasons name their line, and a line that starts with # is a comment.
    """
    cases: dict[str, Case] = {}
    seen = set()
    for line, program, words in _commands(lines, is_log=True, skips_comments=file is not None):
        if (statement := (program, *words)) in seen:
            continue
        seen.add(statement)
        try:
            found = _cases(program, words)
        except (InvalidArguments, Unimplemented) as error:
            found = [Case(program, " ".join(words), {}, refusal=error)]
        for case in found:
            refusal = case.refusal and file and type(case.refusal)(f"{file}:{line}: {case.refusal}")
            name = f"line {line}: {case.name}" if file else case.name
            cases.setdefault(
                case.identity, case._replace(suite=suite or program, name=name, refusal=refusal or case.refusal)
            )
    return list(cases.values())


def _cases(program: str, words: list[str]) -> list[Case]:
    if program in _PARSERS:
        line = " ".join(words)
        return [Case(program, f"{label} {line}".lstrip(), fields) for label, fields in _PARSERS[program](words)]
    if program != "benchdnn":
        raise Unimplemented(f"prims does not read the lines of {program}. It reads those of {PROGRAMS}")
    interpreter, advice = Interpreter(), "Each line of a log stands alone: a batch file needs --batch=FILE"
    found = (case for word in words for case in interpreter.read(word))
    try:
        cases = list(itertools.islice(found, MAX_CASES + 1))
    except InvalidArguments as error:
        raise error if interpreter.driver else InvalidArguments(f"{error}. {advice}") from None
    if not 0 < len(cases) <= MAX_CASES:
        raise InvalidArguments(f"the line has {f'over {MAX_CASES:,} cases' if cases else 'no problem'}. {advice}")
    return [case._replace(name=f"--{case.suite.removeprefix('benchdnn_')} {case.name}") for case in cases]


def with_commands_joined(arguments: Sequence[str], options: Container[str]) -> list[str]:
    """Makes one word of a command line that was typed without quotes. It ends before any of the long `options`."""
    for start, word in enumerate(arguments):
        own = list(itertools.takewhile(lambda word: word.partition("=")[0] not in options, arguments[start + 1 :]))
        line, end = " ".join([word, *own]), start + 1 + len(own)
        match = _COMMAND.search(line)
        if match and match.end() == len(word) + 1 and own != ["-h"]:
            return [*arguments[:start], line, *with_commands_joined(arguments[end:], options)]
    return list(arguments)


def _commands(
    lines: Iterable[str], is_log: bool = False, skips_comments: bool = False
) -> Iterator[tuple[int, str, list[str]]]:
    """The first line, the program and the arguments of each command."""
    for number, line in _logical_lines(map(_plain, lines)):
        if skips_comments and line.lstrip().startswith("#"):
            continue
        lowered = line.lower()
        # The hints are many times quicker than the pattern on the other lines of a long log.
        matches = list(_COMMAND.finditer(line)) if any(hint in lowered for hint in _HINTS) else []
        if is_log and not matches and (bare := _ARGUMENTS.match(line)):
            matches = [bare]
        for match in matches:
            text = _END.split(line[match.end() :], maxsplit=1)[0].rstrip()
            words = (_TIMES.sub("", text) if match[0].startswith("perf,") else text).rstrip(".,").split()
            words = [re.sub(r"""["']|\\(?=\W|$)""", "", word) for word in words]  # as around -! and -$
            program = match[match.lastindex].lower() if match.lastindex else "benchdnn"
            if program == "benchdnn":  # its lists go on after a continuation
                words = " ".join(words).replace(", ", ",").split()
            yield number, program, [word for word in words if word]


def _plain(line: str) -> str:
    line = _COLOUR.sub("", line).replace("\t", " ")
    return (line if line.isascii() else line.translate(_PLAIN).replace("\u2014", "--").replace("\xa0", " ")).rstrip()


def _logical_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """A command goes on past blank lines, which a paste from a web page or a mail puts after every line."""
    start, parts, length = 1, list[str](), 0
    for number, line in enumerate(lines, 1):
        is_continued = line.endswith(_CONTINUED) and not line.lstrip().startswith("#")
        start = start if parts else number
        if line:
            parts.append(line[:-1] if is_continued else line)
            if (length := length + len(line)) > MAX_LINE:
                raise InvalidArguments(f"line {start} and those that continue it have over {MAX_LINE:,} characters")
            if not is_continued:
                yield start, " ".join(parts)
                parts, length = [], 0
    yield start, " ".join(parts)
