"""The command line's grammar."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import prims
from prims.errors import InvalidArguments
from prims.harness.readers.benchdnn import DRIVERS
from prims.harness.readers.command_lines import with_commands_joined

_COMMANDS = {
    "info": "show the engines, versions, caches, plugins and each kind's list",
    "explain": "show who accepts each problem, who declines it and why",
    "check": "compare with the reference, element by element; with no PROBLEM, a sample of every implementation",
    "bench": "check, then time beside the peer and the floor",
    "tune": "time every instance, check the fastest and record it in the tuning table",
    "calibrate": "on a new GPU: check a sample, refit the cost models, time beside the vendor, and write a report",
    "compile": "compile every kernel instance with no GPU, and report registers and spills",
    "inspect": "list a checkpoint's tensors, with their shapes, types, layouts, quantization and sizes",
    "convert": "reorder, cast, quantize or pack the tensors of a checkpoint",
}
_PROBLEM = """a PROBLEM is one of:
  a built-in suite      gemm
  a file                a YAML suite, a PRIMS_VERBOSE or ONEDNN_VERBOSE log, or a log with such command lines as below
  one case              '{kind: matmul, src: 16x64:f16, weights: 64x32:f16}'
  benchdnn arguments    --matmul --dt=bf16 16x64:64x32 --batch=FILE
  a command line        'MIOpenDriver convfp16 -n 8 -c 64 -k 64 -F 1', or one of benchdnn, hipblaslt-bench,
                        rocblas-bench, ckProfiler or conv_sample"""
_CHECKPOINT = "a Hugging Face folder or its index, or a .safetensors, .npy, .npz, .bin, .pt or .gguf file"
_SCHEMES = ("int8", "int4", "fp8", "mxfp4", "mxfp8", "nvfp4")
_EPILOG = """examples:
  prims explain gemm_llm --target sm_90a
  prims check conv_sample --sample 5 --all-impls
  prims bench conv_sample gemm --filter f16 --json results.json

exit status: 0, or 1 if a case failed, or 2 for bad usage"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArguments(f"{message}. See `{self.prog} --help`")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="prims", description=prims.__doc__, epilog=_EPILOG, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"prims {prims.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    flags = {"--", "--help", "--batch", *(f"--{name}" for name in DRIVERS)}
    caseless = {"calibrate": _add_calibrate_options, "inspect": _add_inspect_options, "convert": _add_convert_options}
    for name, summary in _COMMANDS.items():
        if add_options := caseless.get(name):
            add_options(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
            continue
        usage = {"info": "", "check": " [PROBLEM ...]", "compile": " [PROBLEM ...]"}.get(name, " PROBLEM [PROBLEM ...]")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"prims {name} [options]{usage}",
            epilog=_PROBLEM if usage else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        flags.update(_add_options(name, command))
    # The problems are whatever is left, because argparse would not keep benchdnn's options in order among them.
    words = with_commands_joined(sys.argv[1:] if argv is None else argv, flags)
    arguments, rest = parser.parse_known_args(words)
    if arguments.command in ("info", *caseless):
        return parser.parse_args(argv)
    arguments.problems = [word for word in rest if word != "--"]
    if not arguments.problems and arguments.command not in ("check", "compile"):
        commands.choices[arguments.command].error("the following arguments are required: PROBLEM")
    return arguments


def _add_options(command: str, parser: argparse.ArgumentParser) -> list[str]:
    """Returns their flags."""
    flags = []

    def option(flag: str, commands: str = "explain check bench tune compile", **settings: Any) -> None:
        if command in commands.split():
            parser.add_argument(flag, **settings)
            flags.append(flag)

    parser.set_defaults(engine=None, target=None, all_impls=False, no_peer=False, plot=None, tuned=command != "tune")
    parser.set_defaults(with_relu=False)
    option("--json", command, type=Path, metavar="FILE", help="also write the results there")
    option(
        "--engine",
        "explain check bench tune",
        help="gpu, gpu:1, gpu:ARCH (an earlier target through PTX), cpu, emulator[:ARCH]; default: gpu, else cpu",
    )
    option("--target", "explain compile", help="a GPU that need not be there, such as sm_90a or gfx942")
    option(
        "--all-impls", "check bench", action="store_true", help="every instance of every implementation that accepts"
    )
    option("--no-peer", "bench", action="store_true", help="time only prims")
    option("--with-relu", "bench", action="store_true", help="time a PyTorch relu after each call, ours and the peers'")
    option("--tuned", "bench", action="store_true", default=False, help="let the tuning table decide")
    option("--plot", "bench", type=Path, metavar="FILE", help="draw a chart, as .png, .svg or .pdf")
    for flag, text in (
        ("--impl", "admit only these implementations, such as 'hopper:*'"),
        ("--skip", "exclude these implementations"),
        ("--filter", "keep the cases whose names contain this; * and ? are wildcards"),
    ):
        option(flag, action="append", default=[], metavar="PATTERN", help=text)
    option("--sample", type=_count, metavar="N", help="take a seeded sample of N cases")
    option("--shapes", type=_count, metavar="N", help="take a seeded sample of N benchdnn shapes, with all their cases")
    option("--resume", action="store_true", help="keep the cases that the --json file has already")
    return flags


def _add_calibrate_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", help="gpu, gpu:1, or gpu:ARCH for an earlier target through PTX")
    parser.add_argument("--budget", type=_count, default=180, metavar="SECONDS", help="the time to take; default: 180")
    parser.add_argument("--seed", type=int, default=0, help="of the samples")
    parser.add_argument(
        "--report", type=Path, default=Path("prims-report.md"), metavar="FILE", help="default: prims-report.md"
    )


def _add_inspect_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, nargs="?", metavar="CHECKPOINT", help=_CHECKPOINT)
    _add_report_option(parser, "the list")


def _add_report_option(parser: argparse.ArgumentParser, what: str) -> None:
    text = f"also write {what} there; with no FILE, print only that"
    parser.add_argument("--json", nargs="?", const=Path("-"), type=Path, metavar="FILE", help=text)


def _add_convert_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="IN", help=_CHECKPOINT)
    parser.add_argument(
        "target", type=Path, metavar="OUT", help="a folder, a .safetensors, or a .npy with its OUT.json"
    )
    parser.add_argument("--format", metavar="TAG", help="the new layout, such as nhwc or nChw16c")
    parser.add_argument("--dtype", metavar="T", help="the new type, such as f16")
    parser.add_argument(
        "--select", action="append", default=[], metavar="PATTERN", help="convert only these, such as 'conv*.weight'"
    )
    parser.add_argument("--exclude", action="append", default=[], metavar="PATTERN", help="convert all but these")
    parser.add_argument(
        "--quantize", type=str.lower, choices=_SCHEMES, metavar="SCHEME", help=f"one of {', '.join(_SCHEMES)}"
    )
    parser.add_argument("--group", type=_group, metavar="N", help="inputs that share a scale, such as 128, or all")
    parser.add_argument("--engine", help="where to quantize, such as gpu:1 or cpu; default: gpu, else cpu")
    parser.add_argument("--pack-for", metavar="TARGET", help="give weights the layout for a GPU, such as sm_90a")
    parser.add_argument("--shard-size", type=_size, metavar="SIZE", help="the most in one file of a folder, as in 2GB")
    _add_report_option(parser, "each tensor's form and error")
    parser.add_argument("--allow-loss", action="store_true", help="let a cast overflow, or drop fractions")
    parser.add_argument("--from-format", metavar="TAG", help="the layout of a file that records none")
    parser.add_argument("--from-dtype", metavar="T", help="the type whose bits such a file holds")
    parser.add_argument("--from-dims", type=_dims, metavar="DIMS", help="its dims without padding, such as 8x3x32x32")


def _dims(text: str) -> list[int]:
    if not all(size.isdecimal() for size in text.split("x")):
        raise argparse.ArgumentTypeError(f"{text!r} is not dims such as 8x3x32x32")
    return [int(size) for size in text.split("x")]


def _group(text: str) -> int:
    """GPTQ's settings write -1 for all."""
    return -1 if text.lower() in ("all", "-1") else _count(text)


def _size(text: str) -> int:
    if match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.lower()):
        unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        if size := int(float(match[1]) * unit):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive count")
    return int(text)
