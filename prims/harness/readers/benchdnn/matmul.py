"""benchdnn's matmul driver."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

from prims.errors import InvalidArguments, Unimplemented
from prims.harness.readers.benchdnn import attributes, driver
from prims.harness.readers.benchdnn.driver import Dims, Driver, Option, Values


def _build(problem: list[Dims], values: Values) -> dict[str, Any]:
    if values["grouped"]:
        return _build_grouped(problem, values)
    src, weights = problem
    if len(src) < 2 or len(src) != len(weights):
        raise InvalidArguments(f"src {src} and weights {weights} need the same number of dims, two or more")
    dst = (*(b if a == 1 else a for a, b in zip(src[:-2], weights[:-2], strict=True)), src[-2], weights[-1])

    last = 1 << len(dst) - 1
    policies: dict[str, int | None] = {"per_oc": last, "per_dim_1": last, "per_ocic": last | last >> 1}
    policies |= dict.fromkeys(("per_dim_0", "per_dim_2", "per_dim_3", "per_dim_01"))
    dims = {"src": src, "weights": weights, "dst": dst}
    fields = {"kind": "matmul", **driver.gemm_tensors(dims, values)}
    if any(values["encoding"]):
        fields |= _sparse_fields(dims, values)
    quantizable = {key: attributes.Quantizable(n, dims[n], policies) for key, n in driver.GEMM_TENSORS.items()}
    if values["bia-dt"] != "undef":
        fields["bias"] = driver.tensor(driver.masked(dst, values["bia_mask"]), values["bia-dt"])
    return fields | attributes.attributes(values, quantizable, dst)


def _encoding(text: str) -> tuple[str, float] | None:
    """A sparse encoding, and the share of the matrix that is zero."""
    name, sparsity = driver.fields(text, 1, 2, "+")
    if name in ("", "undef"):
        return None
    if not 0 <= (share := driver.real(sparsity or "0.9")) <= 1:
        raise InvalidArguments(f"a sparsity is from 0 to 1, not {sparsity}")
    return driver.one_of("encoding", ("csr", "coo", "packed"))(name), share


def _sparse_fields(dims: Mapping[str, Dims], values: Values) -> dict[str, Any]:
    """oneDNN's COO matrices have their rows in order."""
    (index, (encoding, sparsity)), *others = [(i, each) for i, each in enumerate(values["encoding"]) if each]
    name = list(dims)[index]
    if others or name == "dst":
        raise InvalidArguments("only one of src and weights can be sparse")
    if encoding == "packed":
        raise Unimplemented("the encoding packed is an opaque format of oneDNN's CPU kernels")
    count = max(1, int(math.prod(dims[name]) * (1 - sparsity))) * all(dims[name])
    fields = {"kind": "sparse_matmul", "sparse": name, "encoding": encoding, "shape": list(dims[name])}
    fields |= {name: driver.tensor([count], values["dt"][index]), "columns": f"{count}:s32"}
    return fields | {"rows": f"{dims[name][0] + 1 if encoding == 'csr' else count}:s32", "is_sorted": encoding == "coo"}


def _groups(text: str) -> tuple[int, list[int]] | None:
    """Which axis of src the groups divide, and their sizes. A fourth field bounds those, which no kernel here needs."""
    if not text:
        return None
    axis, count, sizes, most = driver.fields(text, 3, 4)
    found = [driver.count(size) for size in sizes.split("+")]
    if len(found) != driver.count(count) or max(found) > driver.count(most or str(max(found))):
        raise InvalidArguments(f"{text!r:.80} needs {count} sizes" + f" of at most {most}" * bool(most))
    return int(driver.one_of("grouped axis", ("0", "1"))(axis)), found


def _build_grouped(problem: list[Dims], values: Values) -> dict[str, Any]:
    (src, weights), (axis, sizes) = problem, values["grouped"]
    if (len(src), len(weights)) != (2, 3 - axis) or sum(sizes) != src[axis]:
        needed = "MxK:KxN, and sizes that sum to K" if axis else "MxK:GxKxN, and sizes that sum to M"
        raise InvalidArguments(f"src is {src}, weights {weights} and the groups sum to {sum(sizes)}: it needs {needed}")
    count, columns = len(sizes), weights[-1]
    dims = {"src": src, "weights": weights, "dst": (count, src[0], columns)[1 - axis :]}
    fields: dict[str, Any] = {"kind": "grouped_matmul", **driver.gemm_tensors(dims, values), "offsets": f"{count}:s32"}
    if values["bia-dt"] != "undef":
        fields["bias"] = driver.tensor((count, *driver.masked((1, columns), values["bia_mask"])[1:]), values["bia-dt"])
    fields |= attributes.attributes(values, attributes.quantizable(dims, driver.GEMM_TENSORS), dims["dst"])
    for post_op in fields.get("attr", {}).get("post_ops", ()):  # here a mask of 0 means a value for each group
        if (operand := post_op.get("binary")) and operand["desc"].startswith("1x1:"):
            operand["desc"] = f"{count}x1x{operand['desc'][2:]}"
    return fields | {"pinned": {"offsets": list(itertools.accumulate(sizes))}}


MATMUL = Driver(
    "matmul",
    {
        **driver.GEMM_OPTIONS,
        "bia_mask": Option(driver.integer, "2"),
        # Every size is a launch argument here, so a problem with run-time dims is the same problem.
        "runtime_dims_masks": Option(driver.one_or_each(driver.integer, 2), "0"),
        "encoding": Option(lambda text: [_encoding(field) for field in driver.fields(text, 1, 3)]),
        "grouped": Option(_groups),
        **attributes.OPTIONS,
    },
    functools.partial(driver.dims_of_tensors, count=2, may_grow=True),  # ragged groups give the weights one more dim
    _build,
    old_spellings={"bia_dt": "bia-dt"},
)
