"""Checking implementations against the references, as docs/checking.md describes."""

from prims.testing.checker import Checker, Report, assert_correct, check, make_inputs, run
from prims.testing.conformance import check_impl
from prims.testing.estimate import Estimate
from prims.testing.generators import Dice, Problem, problems, register_generator
from prims.testing.hard_cases import hard_cases
from prims.testing.kinds import (  # noqa: F401 (they register themselves)
    convolution,
    cross_entropy,
    filter,
    fused,
    gated_mlp,
    graph,
    grouped,
    indexing,
    matmul,
    pointwise,
    projection,
    reduce,
    reorder,
    rnn,
    rope,
    sdpa,
    selection,
    softmax,
    stencil,
)
from prims.testing.rule import Data, Rule, register_rule

__all__ = [
    "Checker",
    "Data",
    "Dice",
    "Estimate",
    "Problem",
    "Report",
    "Rule",
    "assert_correct",
    "check",
    "check_impl",
    "hard_cases",
    "make_inputs",
    "problems",
    "register_generator",
    "register_rule",
    "run",
]
