"""The GEMM and grouped convolution lines of Composable Kernel's ckProfiler. Its arguments are numbers, by position.

They start with the types and the layout. Then come four that steer the program: verify, initialize, print and time.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from prims.errors import InvalidArguments, Unimplemented
from prims.harness.readers.benchdnn.driver import integer, tensor
from prims.harness.readers.flags import choice, whole
from prims.harness.readers.products import Matrix, matmul, packed
from prims.kinds.window import output_sizes, per_axis

Types = Mapping[int, str]
"""By the line's number: the types of A, B and C, or of src, weights and dst. A fourth is the type to compute in."""

_F8, _BF8 = "f8_e4m3", "f8_e5m2"
_FLOATS = {0: "f32 f32 f32", 1: "f16 f16 f16", 2: "bf16 bf16 bf16"}
_PLAIN = _FLOATS | {3: "s8 s8 s8"}
_WITH_F8 = _PLAIN | {4: f"{_F8} {_F8} {_F8}"}
_MIXED = _PLAIN | {4: f"{_F8} f16 f16", 5: f"f16 {_F8} f16", 6: f"f16 f16 f16 {_F8}"}
_UNIVERSAL = _MIXED | {7: f"{_F8} {_F8} bf16", 8: "f16 s4 f16", 9: "bf16 s4 bf16"}
_SCALED = _MIXED | {7: f"{_F8} {_F8} bf16", 8: "s8 s8 bf16", 9: "s8 s8 f16", 10: f"{_F8} {_F8} f16"}
_FORWARD = _WITH_F8 | {5: f"{_BF8} {_BF8} {_F8}", 6: f"{_F8} {_BF8} {_F8}", 7: f"{_BF8} {_F8} {_F8}"}
_FORWARD |= {8: "f32 f32 f32 tf32"}
_BACKWARD_DATA = _FLOATS | {3: "f32 f32 f32 tf32"}
_BACKWARD_WEIGHTS = _FLOATS | {2: "bf16 f32 bf16", 3: f"f16 f16 f16 {_F8}", 4: "s8 s8 s8", 5: "bf16 bf16 bf16"}
_BACKWARD_WEIGHTS |= {6: "f32 f32 f32 tf32"}

_COLUMN_MAJOR = {0: (False, False), 1: (False, True), 2: (True, False), 3: (True, True)}  # A and B
_LAYOUTS = ("GNHWC GKYXC", "NHWGC GKYXC", "NGCHW GKYXC", "NGCHW GKCYX")  # of the images and the filter
_TAGS = {"NHWGC": "axb", "NGCHW": "abx", "GKYXC": "axb", "GKCYX": "abx"}


def problems(words: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    operation, *arguments = list(takewhile(lambda word: not word.startswith("--"), words)) or ["nothing"]
    if operation not in _OPERATIONS:
        raise Unimplemented(f"of ckProfiler's operations, only {', '.join(_OPERATIONS)} are read, not {operation}")
    yield "", _OPERATIONS[operation](arguments)


def _types(word: str, table: Types) -> tuple[list[str], dict[str, Any]]:
    """And the attributes that they imply."""
    names = choice("the data type", whole("the data type", word), table).split()
    if names[3:] not in ([], ["tf32"]):
        raise Unimplemented(f"prims does not cast operands to {names[3]} before the product")
    return names[:3], {"fpmath": "tf32"} if names[3:] else {}


def _gemm(table: Types, words: Sequence[str], more: str = "StrideC", optional: int = 0) -> dict[str, Any]:
    """`more` names the arguments after B's stride, and `optional` counts the tuning and timing ones after those."""
    names = f"M N K StrideA StrideB {more}".split()
    if not 0 <= len(words) - 6 - len(names) <= optional:
        raise InvalidArguments(
            f"it has {len(words)} numbers, but needs type, layout, verify, init, print, time, {', '.join(names)}"
            + f" and at most {optional} more" * bool(optional)
        )
    given = dict(zip(names, words[6:], strict=False))
    m, n, k, batch = (whole(name, given.get(name, "1")) for name in ("M", "N", "K", "BatchCount"))
    orders = (*choice("the layout", whole("the layout", words[1]), _COLUMN_MAJOR), False)
    matrices = []
    for letter, dtype, order in zip("ABC", _types(words[0], table)[0], orders, strict=True):
        leading, step = (integer(given.get(name + letter, "-1")) for name in ("Stride", "BatchStride"))
        matrices.append(Matrix(dtype, order, leading if leading > 0 else None, step if step >= 0 else None))
    return matmul(m, n, k, matrices, batch)


def _batched_gemm(words: Sequence[str]) -> dict[str, Any]:
    strides = "BatchStrideA BatchStrideB BatchStrideC" if len(words) != 13 else ""  # early releases have none
    return _gemm(_PLAIN, words, f"StrideC {strides} BatchCount")


def _scaled_gemm(table: Types, words: Sequence[str]) -> dict[str, Any]:
    """D0 and D1 multiply the product. With strides of 0 they are a scale for each column and one for each row."""
    fields = _gemm(table, words, "StrideD0 StrideD1 StrideC", optional=4)
    if list(words[11:13]) != ["0", "0"]:
        raise Unimplemented("D0 and D1 are read only as vectors of scales, with strides of 0")
    return fields | {"attr": {"scales": {"src": {"axes": [0]}, "weights": {"axes": [1]}}}}


def _preshuffled_gemm(words: Sequence[str]) -> dict[str, Any]:
    """Its one layout is a row-major A. B's stride means nothing."""
    if len(words) > 10:
        words = [words[0], choice("the layout", words[1], {"0": "1"}), *words[2:10], "-1", *words[11:]]
    fields = _scaled_gemm({0: f"{_F8} {_F8} f16", 1: f"{_F8} {_F8} bf16"}, words)
    return fields | {"weights": packed(fields["weights"])}


def _convolution(prop: str, table: Types, layouts: Sequence[str], words: Sequence[str]) -> dict[str, Any]:
    """Releases differ by one argument: the index type of the forward pass, and split-K at the end of the others."""
    if (len(words) - 12) % 6 == 0:
        words = [*words[:2], *words[3:]] if prop == "forward_inference" else words[:-1]
    if len(words) < 7 or (rank := whole("the rank", words[6])) not in (1, 2, 3) or len(words) != 11 + 6 * rank:
        raise InvalidArguments(
            "it needs type, layout, verify, init, print, time, the rank (1 to 3), G, N, K and C, then for each axis the"
            " filter, the image, the stride, the dilation, and the left and right padding"
        )
    groups, images, outputs, inputs, *rest = (whole("a size", word) for word in words[7:])
    filter, sizes, stride, dilation, left, right = (rest[start : start + rank] for start in range(0, len(rest), rank))
    (src, weights, dst), attr = _types(words[0], table)
    layout, filter_layout = choice("the layout", whole("the layout", words[1]), dict(enumerate(layouts))).split()
    if layout == "GNCHW":
        raise Unimplemented("prims has no layout GNCHW")

    def image(channels: int, spatial: Sequence[int], dtype: str) -> str:
        by_group = "axb" if groups == 1 else "bax" if channels == 1 else f"Bax{channels}b"
        return tensor([images, groups * channels, *spatial], dtype, _TAGS.get(layout, by_group))

    padding = list(zip(left, right, strict=True))
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(filter, per_axis("dilation", dilation, rank), strict=True)]
    return {
        "kind": "convolution",
        "prop": prop,
        "src": image(inputs, sizes, src),
        "weights": tensor([groups * outputs, inputs, *filter], weights, _TAGS[filter_layout]),
        "dst": image(outputs, output_sizes(sizes, extents, per_axis("stride", stride, rank), padding), dst),
        "stride": stride,
        "padding": list(map(list, padding)),
        "dilation": dilation,
        "groups": groups,
        "attr": attr,
    }


_OPERATIONS: dict[str, Callable[[Sequence[str]], dict[str, Any]]] = {
    "gemm": functools.partial(_gemm, _WITH_F8, optional=2),
    "gemm_splitk": functools.partial(_gemm, _MIXED, more="StrideC KBatch", optional=2),
    "gemm_universal": functools.partial(_gemm, _UNIVERSAL, more="StrideC KBatch", optional=3),
    "gemm_universal_streamk": functools.partial(_gemm, _UNIVERSAL, more="StrideC StreamK Grid", optional=3),
    "gemm_multiply_multiply": functools.partial(_scaled_gemm, _SCALED),
    "gemm_multiply_multiply_weight_preshuffle": _preshuffled_gemm,
    "batched_gemm": _batched_gemm,
    "grouped_conv_fwd": functools.partial(_convolution, "forward_inference", _FORWARD, _LAYOUTS),
    "grouped_conv_bwd_data": functools.partial(_convolution, "backward_data", _BACKWARD_DATA, _LAYOUTS),
    "grouped_conv_bwd_weight": functools.partial(
        _convolution, "backward_weights", _BACKWARD_WEIGHTS, ("GNCHW GKCYX", *_LAYOUTS)
    ),
}
