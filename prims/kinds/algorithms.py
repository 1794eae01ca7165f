"""The eltwise and binary algorithms, which are both kinds and post-ops."""

import math
from collections.abc import Iterable
from typing import Any

from prims.errors import InvalidArguments, unknown
from prims.kinds.frozen import real

USE_DST = "_use_dst_for_bwd"

# Default alpha and beta. None marks a constant that the algorithm does not use.
ELTWISE: dict[str, tuple[float | None, float | None]] = {
    "abs": (None, None),
    "clip": (-math.inf, math.inf),
    "clip_v2": (-math.inf, math.inf),
    "cos": (None, None),
    "elu": (1.0, None),
    "erf": (None, None),
    "exp": (None, None),
    "floor": (None, None),
    "gelu_erf": (None, None),
    "gelu_tanh": (None, None),
    "hardsigmoid": (1 / 6, 0.5),
    "hardswish": (1 / 6, 0.5),
    "linear": (1.0, 0.0),
    "log": (None, None),
    "logistic": (None, None),
    "mish": (None, None),
    "pow": (1.0, 1.0),
    "relu": (0.0, None),
    "round": (None, None),
    "rsqrt": (None, None),
    "sin": (None, None),
    "soft_relu": (1.0, None),
    "sqrt": (None, None),
    "square": (None, None),
    "swish": (1.0, None),
    "tanh": (None, None),
}
ELTWISE |= {alg + USE_DST: ELTWISE[alg] for alg in ("clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh")}

# Those that "common/eltwise/coarse.cuh" has in fewer instructions, for results of 16 bits.
COARSE = ("gelu_erf", "gelu_erf_backward", "gelu_tanh", "logistic", "swish", "swish_backward")

BINARY = ("add", "sub", "mul", "div", "max", "min", "ge", "gt", "le", "lt", "eq", "ne", "select")

COMPLEX_ONLY = ("angle", "conj", "imag", "real")  # eltwise algorithms with no constants and no gradient
REAL_VALUED = ("abs", "angle", "imag", "real", "eq", "ne")
ON_COMPLEX = (
    *("abs", *COMPLEX_ONLY, "cos", "exp", "linear", "log", "logistic", "pow", "rsqrt", "sin", "sqrt", "square", "tanh"),
    *("add", "sub", "mul", "div", "eq", "ne", "select"),
)

_OTHER_NAMES = {"sigmoid": "logistic", "silu": "swish", "gelu": "gelu_erf", "softplus": "soft_relu"}


def choice(what: str, value: Any, known: Iterable[str]) -> str:
    """`value` in lower case, which must be among `known`."""
    name = value.strip().lower() if isinstance(value, str) else None
    if name is None or name not in known:
        raise unknown(what, value, known)
    return name


def is_integer_valued(alg: str, alpha: float, beta: float) -> bool:
    """Whether an eltwise algorithm, and its gradient, give integers for integers."""
    alg = alg.removesuffix(USE_DST)
    if alg.startswith("clip"):
        return (alpha.is_integer() or alpha == -math.inf) and (beta.is_integer() or beta == math.inf)
    is_polynomial = alg in ("abs", "floor", "linear", "relu", "round", "square") or (alg == "pow" and 0 <= beta <= 64)
    return is_polynomial and alpha.is_integer() and beta.is_integer()


def eltwise_name(alg: Any) -> Any:
    """Our name for an algorithm that PyTorch calls something else. Anything else is returned as it is."""
    return _OTHER_NAMES.get(str(alg).strip().lower(), alg)


def eltwise_constants(alg: Any, alpha: Any, beta: Any) -> tuple[str, float, float]:
    """The algorithm's name and its two constants, with defaults filled in and unused ones set to 0."""
    alg = choice("eltwise algorithm", eltwise_name(alg), (*ELTWISE, *COMPLEX_ONLY))
    default_alpha, default_beta = ELTWISE.get(alg, (None, None))
    alpha = 0.0 if default_alpha is None else real("alpha", default_alpha if alpha is None else alpha)
    beta = 0.0 if default_beta is None else real("beta", default_beta if beta is None else beta)
    if alg.startswith("clip") and not alpha <= beta:
        raise InvalidArguments(f"{alg} needs alpha <= beta, but alpha is {alpha} and beta is {beta}")
    if alg == "soft_relu" and alpha == 0:
        raise InvalidArguments("soft_relu divides by alpha, which is 0")
    if alg in ("relu" + USE_DST, "elu" + USE_DST) and alpha < 0:
        raise InvalidArguments(f"{alg} needs alpha >= 0, so that dst keeps the sign of src, but alpha is {alpha}")
    return alg, alpha, beta
